"""Bytes to text: gzip unpacks them, and chardet names their encoding. Both work on pipes, a block at a time."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, Protocol

from torchlinear.text.errors import InputError, Origin, notify

MAX_EXPANSION = 200  # Text shrinks under gzip by a factor of 3 to 30, a bomb by 1,000.
EXPANSION_ALLOWANCE = 16 << 20
BLOCK_BYTES = 1 << 16

_SAMPLE_BYTES = BLOCK_BYTES + 1000
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252", "iso8859-1")
# Windows-1252 leaves five bytes undefined; giving them their Latin-1 meaning lets one table serve both encodings.
_WESTERN = "".join(bytes([byte]).decode("cp1252", "ignore") or chr(byte) for byte in range(256))
# Bytes that are everyday UTF-8, and nonsense such as "Ã©" in Windows-1252.
_SURELY_UTF8 = re.compile(
    rb"[\xc2\xc3][\x80-\xbf]|\xe2\x80[\x80-\xbf]|(?:[\xc4-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}){2}"
)


class ByteStream(Protocol):
    """An open binary file or pipe, such as `sys.stdin.buffer`."""

    def read1(self, size: int, /) -> bytes:
        """Return up to `size` bytes, waiting only if there are none; b"" at the end."""


class _CountingReader(io.RawIOBase):
    def __init__(self, stream: ByteStream) -> None:
        self.stream, self.count = stream, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self.stream.read1(len(buffer))
        buffer[: len(data)] = data
        self.count += len(data)
        return len(data)


def unpack(stream: ByteStream, name: str) -> Iterator[bytes]:
    """The bytes of a stream as they arrive, unpacked if they are gzip."""
    packed, size = _CountingReader(stream), 0
    buffered = io.BufferedReader(packed, BLOCK_BYTES)
    unpacked = gzip.open(buffered) if buffered.peek(2)[:2] in (b"\x1f\x8b", b"\x1f") else buffered  # noqa: SIM115
    try:
        while data := unpacked.read1(BLOCK_BYTES):
            size += len(data)
            if size > EXPANSION_ALLOWANCE + MAX_EXPANSION * packed.count:
                cause = f"expands to more than {MAX_EXPANSION} times its size, as a gzip bomb does"
                raise InputError(f"{cause}; if you trust it, unpack it first", origin=Origin(name))
            yield data
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        cause = f"the gzip file is damaged or was cut ({error}); fetch it again"
        raise InputError(cause, origin=Origin(name)) from None


def decode(blocks: Iterator[bytes], name: str, encoding: str | None, legacy: str | None) -> Iterator[str]:
    """The text of some blocks of bytes, in the given `encoding` or else in the one that chardet finds.

    `legacy` is what bytes that are not Unicode are taken to be; by default Windows-1252, with a notice.
    """
    decoder, line = None if encoding is None else _decoder(encoding), 1
    for data in chain(blocks, [b""]):
        if decoder is None and (len(data) == 1 or not _is_ascii(data)):
            data = _to_line_end(data, blocks)
        if decoder is None and not _is_ascii(data):  # ASCII is the same in UTF-8 and Windows-1252, so it tells nothing.
            before = re.split(rb"[\x80-\xff]", data, maxsplit=1)[0]
            decoder = _detect(data, Origin(name, line + _count_lines(before)), legacy)
        try:
            text = data.decode("ascii") if decoder is None else decoder(data)
        except UnicodeDecodeError as error:
            cause = f"byte 0x{error.object[error.start]:02x} is not valid {error.encoding}"
            if decoder is _decode_western:
                cause = "the file is neither UTF-8 nor Windows-1252"
            raise InputError(
                f"{cause}; {_hint(data) or 'the file is damaged or mixes encodings'}. "
                "Save it all as UTF-8, or name its encoding with --encoding",
                origin=Origin(name, line + _count_lines(error.object[: error.start])),
            ) from None
        except UnicodeError as error:
            raise InputError(f"not valid {encoding} ({error}); see --encoding", origin=Origin(name)) from None
        if "\0" in text:
            cause = "a NUL character, so this is not text; save it as CSV or plain text, or give --encoding"
            raise InputError(cause, origin=Origin(name, line + text.count("\n", 0, text.index("\0"))))
        line += _count_lines(data)
        if text:
            yield text


def _detect(sample: bytes, origin: Origin, legacy: str | None) -> Callable[[bytes], str]:
    import chardet

    if b"\0" in sample:  # A pipe may cut UTF-16 or UTF-32 before the zero bytes of a line end.
        sample += bytes(-len(sample) % 4)
    found = chardet.detect(sample, max_bytes=_SAMPLE_BYTES, include_encodings=_ENCODINGS, compat_names=False)
    if found["encoding"] is None and found["mime_type"] != "application/octet-stream":
        kind = re.split(r"[/.]|\bx-", str(found["mime_type"]))[-1]
        raise InputError(
            f"this is not text but a file of the type {kind} ({found['mime_type']}); "
            "unpack it, or save its data as CSV or JSON lines",
            origin=Origin(origin.file),
        )
    if found["encoding"] not in ("cp1252", "iso8859-1"):
        return _decoder("utf-8" if found["encoding"] in (None, "ascii") else str(found["encoding"]))
    if legacy is not None:
        return _decoder(legacy)
    if not (sample.isascii() or _SURELY_UTF8.search(sample)):
        notify(
            f"{origin.file} is not UTF-8 (line {origin.line}), so it is read as Windows-1252 or Latin-1; "
            + "; ".join(filter(None, [_hint(sample), "--encoding overrides this"]))
        )
    return _decode_western


def _decoder(encoding: str) -> Callable[[bytes], str]:
    decoder = codecs.getincrementaldecoder(encoding)()
    return lambda data: decoder.decode(data, final=not data)


def _decode_western(data: bytes) -> str:
    if found := _SURELY_UTF8.search(data):
        raise UnicodeDecodeError("Windows-1252", data, found.start(), found.end(), "UTF-8")
    return codecs.charmap_decode(data, "strict", _WESTERN)[0]


def _hint(sample: bytes) -> str:
    """Name an encoding that is not read unasked. chardet's free guess is too often wrong on short files to act on."""
    import chardet

    found = chardet.detect(sample, no_match_encoding=None)
    encoding = found["encoding"] or "utf-8"
    if encoding.lower().startswith("utf") or sample.decode(encoding, "replace") == sample.decode("cp1252", "replace"):
        return ""
    return f"it looks like {encoding}" if found["confidence"] > 0.1 else ""


def _to_line_end(data: bytes, blocks: Iterator[bytes]) -> bytes:
    """Add blocks until a line ends, so that chardet sees whole characters."""
    while len(data) <= _SAMPLE_BYTES and not data.rstrip(b"\0").endswith((b"\n", b"\r")):
        if not (more := next(blocks, b"")):
            break
        data += more
    return data


def _is_ascii(data: bytes) -> bool:
    return data.isascii() and b"\0" not in data


def _count_lines(data: bytes) -> int:
    return data.count(b"\n") or data.count(b"\r")
