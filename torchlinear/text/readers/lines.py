"""The one place where bytes become lines of text.

Whatever an editor or a spreadsheet did to a file is undone here, so that no parser has to know of it: gzip, byte-order
marks, UTF-16 and UTF-32, Windows-1252, the three kinds of line end, and decomposed accents (text comes out in NFC).
"""

import codecs
import os
import re
import unicodedata
import zlib
from collections.abc import Iterator
from itertools import chain
from typing import Protocol

from torchlinear.text.errors import InputError, Origin, notify

MAX_LINE_LENGTH = 10_000_000
MAX_EXPANSION = 200  # Text shrinks under gzip by a factor of 3 to 30, a bomb by 1,000.
EXPANSION_ALLOWANCE = 16 << 20
HEAD_LINES = 2000
_HEAD_CHARACTERS = 1 << 22
_CHUNK_BYTES = 1 << 16

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_CONTAINERS = (
    (re.compile(rb"PK\x03\x04"), "a zip archive or a spreadsheet; unpack it, or save the sheet as CSV"),
    (re.compile(rb"\xd0\xcf\x11\xe0"), "an Office document; save it as CSV or as plain text"),
    (re.compile(rb"BZh\d1AY&SY|\xfd7zXZ\x00|\x28\xb5\x2f\xfd"), "compressed, but not with gzip; unpack it first"),
)
# Bytes that are everyday UTF-8, and nonsense such as "Ã©" in Windows-1252.
_SURELY_UTF8 = re.compile(
    rb"[\xc2\xc3][\x80-\xbf]|\xe2\x80[\x80-\xbf]|(?:[\xc4-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}){2}"
)
# Windows-1252 leaves five bytes undefined; giving them their Latin-1 meaning lets one table serve both encodings.
_WESTERN = "".join(bytes([byte]).decode("cp1252", "ignore") or chr(byte) for byte in range(256))
_MARK_AT_LINE_START = re.compile("^\ufeff+(?![ \t])", re.MULTILINE)


class ByteStream(Protocol):
    """An open binary file or pipe, such as `sys.stdin.buffer`."""

    def read1(self, size: int, /) -> bytes:
        """Return up to `size` bytes, waiting only if there are none; b"" at the end."""


Source = str | os.PathLike[str] | ByteStream


class TextFile:
    """The lines of a file, without their ends. A file on disk can be iterated again and again, a pipe once.

    Args:
        source: a path, or a binary stream. Gzip is recognised by its content.
        encoding: a codec's name. By default: what a byte-order mark says, else UTF-8, else Windows-1252 with a notice.
    """

    def __init__(self, source: Source, *, encoding: str | None = None) -> None:
        if encoding is not None:
            try:
                "".join(codecs.iterdecode(["a".encode(encoding)], encoding))
            except (LookupError, UnicodeError):
                raise ValueError(f"unknown encoding {encoding!r}; expected a name such as utf-8 or cp1252") from None
        is_path = isinstance(source, str | os.PathLike)
        if not is_path and not hasattr(source, "read1"):
            raise TypeError(f"expected a path or a file opened in binary mode, got {type(source).__name__}")
        self.source = source
        self.encoding = encoding
        self.name = (
            os.fspath(source) if isinstance(source, str | os.PathLike) else str(getattr(source, "name", "input"))
        )
        self.repeatable = is_path and (os.path.isfile(self.name) or not os.path.exists(self.name))
        self._head: list[str] | None = None
        self._rest: Iterator[list[str]] | None = None

    def head(self, *, wait: bool = False) -> list[str]:
        """The first few thousand lines, for telling the format. Of a pipe, unless `wait`, those that have arrived."""
        if self._head is None:
            chunks, lines, size, has_data = self._chunks(), list[str](), 0, False
            wanted = HEAD_LINES if wait or self.repeatable else 0
            for chunk in chunks:
                lines += chunk
                size += len(chunk) + sum(map(len, chunk))
                has_data = has_data or any(line.strip() and not line.startswith(("#", "-DOCSTART-")) for line in chunk)
                if size > _HEAD_CHARACTERS or (has_data and len(lines) >= wanted):
                    break
            self._head = lines
            self._rest = None if self.repeatable else chunks
        return self._head

    def __iter__(self) -> Iterator[str]:
        return chain.from_iterable(self.blocks())

    def blocks(self) -> Iterator[list[str]]:
        """The lines, many at a time."""
        if self.repeatable:
            return self._chunks()
        head = self.head()
        rest, self._rest = self._rest, None
        if rest is None:
            raise self.error(0, "this is a pipe, which can be read only once; save it to a file first")
        return chain([head], rest)

    def error(self, line: int, message: str) -> InputError:
        """An error that names this file and a line of it, counted from 1; 0 stands for the whole file."""
        return InputError(message, origin=Origin(self.name, line))

    def _chunks(self) -> Iterator[list[str]]:
        """Whole lines, as many at a time as one read delivers."""
        decoder = _Decoder(self)
        count, unfinished, after_return = 0, "", False
        for data in chain(self._bytes(), [b""]):
            text = decoder.decode(data, count)
            if text:
                ends_in_return = text.endswith("\r")
                if after_return:  # The other half of a line end that the last read cut in two.
                    text = re.sub(r"\A\r*\n", "", text)
                after_return = ends_in_return
            if "\r" in text:
                # Python's csv module on Windows is known for "\r\r\n", which is one line end.
                text = re.sub(r"(?<!\r)\r++\n", "\n", text).replace("\r", "\n")
            if "\x00" in text:
                line = count + text.count("\n", 0, text.index("\x00")) + 1
                raise self.error(line, "a NUL character, so this is not text; if it is UTF-16, give the encoding")
            cut = text.rfind("\n") + 1
            if len(unfinished) + (text.find("\n") if cut else len(text)) > MAX_LINE_LENGTH:
                raise self.error(count + 1, f"longer than the limit of {MAX_LINE_LENGTH:,} characters")
            if not data and (last := (unfinished + text).removesuffix("\x1a")):  # DOS ends a file with Ctrl-Z.
                yield self._split(last.removesuffix("\n"), count)
            elif cut:
                lines = self._split(unfinished + text[: cut - 1], count)
                count, unfinished = count + len(lines), text[cut:]
                yield lines
            else:
                unfinished += text

    def _split(self, text: str, lines_before: int) -> list[str]:
        if not text.isascii():
            if "\ufeff" in text:  # Also in the middle, where files were joined.
                text = _MARK_AT_LINE_START.sub("", text.removeprefix("\ufeff") if lines_before == 0 else text)
            text = unicodedata.normalize("NFC", text)
        return text.split("\n")

    def _bytes(self) -> Iterator[bytes]:
        if isinstance(self.source, str | os.PathLike):
            with open(self.source, "rb") as stream:
                yield from self._unpacked(stream)
        else:
            yield from self._unpacked(self.source)

    def _unpacked(self, stream: ByteStream) -> Iterator[bytes]:
        start, rest = _opening(iter(lambda: stream.read1(_CHUNK_BYTES), b""))
        if start.startswith(b"\x1f\x8b"):
            start, rest = _opening(self._inflated(chain([start], rest)))
        if start:
            yield start
            yield from rest

    def _inflated(self, reads: Iterator[bytes]) -> Iterator[bytes]:
        inflater, packed, unpacked = zlib.decompressobj(wbits=31), 0, 0
        for data in reads:
            while True:
                if inflater.eof:  # Several members may follow each other, and padding may follow them.
                    if not (data := data.lstrip(b"\x00")):
                        break
                    inflater = zlib.decompressobj(wbits=31)
                try:
                    piece = inflater.decompress(data, _CHUNK_BYTES)
                except zlib.error as error:
                    raise self.error(0, f"the gzip data are damaged ({error}); fetch the file again") from None
                left = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
                packed, unpacked, data = packed + len(data) - len(left), unpacked + len(piece), left
                if unpacked > EXPANSION_ALLOWANCE + MAX_EXPANSION * packed:
                    raise self.error(
                        0,
                        f"expands to more than {MAX_EXPANSION} times its size, as a gzip bomb does; "
                        "if you trust it, unpack it first",
                    )
                if piece:
                    yield piece
                elif not data:
                    break
        if not inflater.eof:
            raise self.error(0, "the gzip data stop short, so the file was cut; fetch it again")


def _opening(reads: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    """Enough bytes to recognise a mark or a signature, without waiting beyond the first line; and the rest."""
    start = b""
    for data in reads:
        start += data
        if len(start) >= 10 or b"\n" in start:
            break
    return start, reads


class _Decoder:
    """Decodes a file piece by piece. With no mark and no given encoding, bytes beyond ASCII settle the matter."""

    def __init__(self, file: TextFile) -> None:
        self.file = file
        self.codec: codecs.IncrementalDecoder | None = None
        self.encoding = "utf-8"
        self.guessing = False
        self.western = False

    def decode(self, data: bytes, lines_before: int) -> str:
        """The text of `data`, which is empty at the end of the file."""
        if self.codec is None:
            declared = self.file.encoding or self._declared(data)
            self.encoding, self.guessing = declared or "utf-8", declared is None
            self.codec = codecs.getincrementaldecoder(self.encoding)()
        if self.western:
            if found := _SURELY_UTF8.search(data):
                line = lines_before + data.count(b"\n", 0, found.start()) + 1
                raise self.file.error(line, "UTF-8 in a file that began in another encoding; save it all as UTF-8")
            return codecs.charmap_decode(data, "strict", _WESTERN)[0]
        try:
            text = self.codec.decode(data, final=not data)
        except UnicodeDecodeError as error:
            return self._fall_back(error, lines_before)
        except UnicodeError as error:
            raise self.file.error(0, f"not valid {self.encoding} ({error}); give its encoding") from None
        self.guessing &= text.isascii()
        return text

    def _fall_back(self, error: UnicodeDecodeError, lines_before: int) -> str:
        data = error.object
        line = lines_before + data.count(b"\n", 0, error.start) + 1
        if not self.guessing or _SURELY_UTF8.search(data):
            raise self.file.error(
                line,
                f"byte 0x{data[error.start]:02x} is not valid {self.encoding}, so the file is damaged or mixes "
                "encodings; save it as UTF-8, or name the right encoding (--encoding)",
            ) from None
        self.western = True
        text = self.decode(data, lines_before)
        if "\x00" not in text:
            notify(
                f"{self.file.name} is not UTF-8 (line {line}), so it is read as Windows-1252 or Latin-1; "
                "--encoding overrides this"
            )
        return text

    def _declared(self, start: bytes) -> str | None:
        for signature, kind in _CONTAINERS:
            if signature.match(start):
                raise self.file.error(0, f"this is {kind}")
        for mark, encoding in _MARKS:
            if start.startswith(mark):
                return encoding
        # Without a mark, UTF-16 shows by the zero half of each ASCII character, always on the same side.
        even, odd = start[0:4096:2].count(0), start[1:4096:2].count(0)
        if max(even, odd) > 10 * min(even, odd) and max(even, odd) >= max(2, len(start[:4096]) // 20):
            return "utf-16-be" if even > odd else "utf-16-le"
        return None


def read_lines(source: Source, *, encoding: str | None = None) -> Iterator[str]:
    """Stream the lines of a text file, however it was saved, in NFC and without their ends.

    Args:
        source: a path, or a binary stream; gzipped or not.
        encoding: a codec's name. By default: what a byte-order mark says, else UTF-8, else Windows-1252 with a notice.
    """
    return iter(TextFile(source, encoding=encoding))
