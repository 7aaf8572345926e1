"""A text file as lines, whatever its line ends, and in NFC."""

import os
import re
import unicodedata
from collections.abc import Iterator
from itertools import chain, islice

from torchlinear.text.errors import InputError, Origin
from torchlinear.text.readers.decoding import ByteStream, decode, unpack

MAX_LINE_LENGTH = 10_000_000
HEAD_LINES = 2000
_HEAD_CHARACTERS = 1 << 22
_BLOCKS_CHECKED = 1000
_MARK_AT_LINE_START = re.compile("^\ufeff+(?![ \t])", re.MULTILINE)  # Files that were joined have one each.

Source = str | os.PathLike[str] | ByteStream


class TextFile:
    """The lines of a file, without their ends. A file on disk can be iterated again and again, a pipe once.

    Args:
        source: a path, or a binary stream. Gzip is recognised by its content.
        encoding: a codec's name. By default UTF-8, UTF-16, UTF-32 or, with a notice, Windows-1252.
        legacy: the encoding to take in the place of Windows-1252, for a file that is not Unicode.
        normalize: whether lines are put in NFC.
    """

    def __init__(
        self, source: Source, *, encoding: str | None = None, legacy: str | None = None, normalize: bool = True
    ) -> None:
        if (name := legacy if encoding is None else encoding) is not None:
            try:
                "a".encode(name).decode(name)
            except (LookupError, UnicodeError):
                raise ValueError(f"unknown encoding {name!r}; expected a name such as utf-8 or cp1252") from None
        if isinstance(source, str | os.PathLike):
            self.name, self.repeatable = os.fspath(source), os.path.isfile(source) or not os.path.exists(source)
        elif hasattr(source, "read1"):
            self.name, self.repeatable = str(getattr(source, "name", "input")), False
        else:
            raise TypeError(f"expected a path or a file opened in binary mode, got {type(source).__name__}")
        self.source, self.encoding, self._legacy = source, encoding, legacy
        self._normalize = normalize
        self._head: list[str] | None = None
        self._rest: Iterator[list[str]] | None = None

    def head(self, *, wait: bool = False) -> list[str]:
        """The first few thousand lines, for telling the format. Of a pipe, unless `wait`, those that have arrived."""
        if self._head is None:
            if self.repeatable:  # Unpacking is quick and parsing is not, so this refuses a gzip bomb in good time.
                all(islice(self._bytes(), _BLOCKS_CHECKED))
            blocks, lines, size, has_data = self._lines(), list[str](), 0, False
            wanted = HEAD_LINES if wait or self.repeatable else 0
            for block in blocks:
                lines += block
                size += len(block) + sum(map(len, block))
                has_data = has_data or any(line.strip() and not line.startswith(("#", "-DOCSTART-")) for line in block)
                if size > _HEAD_CHARACTERS or (has_data and len(lines) >= wanted):
                    break
            self._head = lines
            self._rest = None if self.repeatable else blocks
        return self._head

    def __iter__(self) -> Iterator[str]:
        return chain.from_iterable(self.blocks())

    def blocks(self) -> Iterator[list[str]]:
        """The lines, many at a time."""
        if self.repeatable:
            return self._lines()
        head = self.head()
        rest, self._rest = self._rest, None
        if rest is None:
            raise self.error(0, "this is a pipe, which can be read only once; save it to a file first")
        return chain([head], rest)

    def pieces(self) -> Iterator[str]:
        """The text in blocks as it was saved: without a byte-order mark, but with its own line ends and accents."""
        for number, text in enumerate(decode(self._bytes(), self.name, self.encoding, self._legacy)):
            yield text if number else text.removeprefix("\ufeff")

    def error(self, line: int, message: str) -> InputError:
        """An error that names this file and a line of it, counted from 1; 0 stands for the whole file."""
        return InputError(message, origin=Origin(self.name, line))

    def _lines(self) -> Iterator[list[str]]:
        """Whole lines, as many at a time as one read delivers."""
        count, unfinished, after_return = 0, "", False
        for piece in self.pieces():
            text = re.sub(r"\A\r*\n", "", piece) if after_return else piece  # A read may cut a line end in two.
            after_return = piece.endswith("\r")
            if "\r" in text:  # Python's csv module on Windows is known for "\r\r\n", which is one line end.
                text = re.sub(r"(?<!\r)\r++\n", "\n", text).replace("\r", "\n")
            if len(unfinished) + len(text.partition("\n")[0]) > MAX_LINE_LENGTH:
                raise self.error(count + 1, f"longer than the limit of {MAX_LINE_LENGTH:,} characters")
            finished, newline, rest = text.rpartition("\n")
            if newline:
                lines = self._split(unfinished + finished)
                count, unfinished = count + len(lines), ""
                yield lines
            unfinished += rest
        if last := unfinished.removesuffix("\x1a"):  # DOS ends a file with Ctrl-Z.
            yield self._split(last)

    def _split(self, text: str) -> list[str]:
        if "\ufeff" in text:
            text = _MARK_AT_LINE_START.sub("", text)
        return (unicodedata.normalize("NFC", text) if self._normalize else text).split("\n")

    def _bytes(self) -> Iterator[bytes]:
        if not isinstance(self.source, str | os.PathLike):
            yield from unpack(self.source, self.name)
        elif os.path.isdir(self.source):
            raise IsADirectoryError(f"{self.name} is a folder; give one file, or join its files into one")
        else:
            with open(self.source, "rb") as stream:
                yield from unpack(stream, self.name)


def read_lines(source: Source, *, encoding: str | None = None) -> Iterator[str]:
    """Stream the lines of a text file, however it was saved, in NFC and without their ends.

    Args:
        source: a path, or a binary stream; gzipped or not.
        encoding: a codec's name. By default UTF-8, UTF-16, UTF-32 or, with a notice, Windows-1252.
    """
    return iter(TextFile(source, encoding=encoding))
