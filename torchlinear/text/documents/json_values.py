"""The records of a JSON file, one at a time, whether they are its lines or the items of one list."""

import json
import re
from collections.abc import Iterator

from torchlinear.text.readers.lines import TextFile

MAX_RECORD_LENGTH = 200_000_000

_SPACE = re.compile(r"[\s\ufeff\x1a]*")
_DECODER = json.JSONDecoder()
_LONGEST_WORD = 16  # No number, escape or word such as "false" that a read cuts in two has more characters left over.


def json_records(file: TextFile, pieces: Iterator[str] | None = None) -> Iterator[tuple[int, object]]:
    """Each record, after the number of its first line. A list that opens with a string is itself a record.

    Args:
        pieces: the file's text, if it is already being read.
    """
    stream = _Stream(file, pieces or file.pieces())
    while first := stream.peek():
        if first != "[" or stream.peek(after=1) == '"':
            yield stream.line, stream.value()
            continue
        stream.advance(1)
        while stream.peek() != "]":
            yield stream.line, stream.value()
            if stream.peek() not in (",", "]"):
                raise file.error(stream.line, "expected a comma or the end of the JSON list; was the file cut short?")
            stream.advance(stream.peek() == ",")
        stream.advance(1)


class _Stream:
    """The text that has been read and not yet used."""

    def __init__(self, file: TextFile, pieces: Iterator[str]) -> None:
        self.file, self.pieces = file, pieces
        self.text, self.position, self.line = "", 0, 1

    def advance(self, count: int) -> None:
        self.line += self.text.count("\n", self.position, self.position + count)
        self.position += count

    def peek(self, after: int = 0) -> str:
        """The next character that is not white space, leaving out the first `after`; empty at the end of the file."""
        while True:
            match = _SPACE.match(self.text, self.position + after)
            end = match.end() if match else self.position
            if not after:
                self.advance(end - self.position)
            if end < len(self.text):
                return self.text[end]
            if not self._read_more():
                return ""

    def value(self) -> object:
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.position)
            except json.JSONDecodeError as error:
                unfinished = error.msg.startswith("Unterminated") or len(self.text) - error.pos < _LONGEST_WORD
                line = self.line + self.text.count("\n", self.position, error.pos)
                if not (unfinished and self._read_more()):
                    raise self.file.error(line, f"this is not valid JSON ({error.msg.removesuffix(' at')})") from None
            except (RecursionError, ValueError):
                raise self.file.error(self.line, "the JSON is nested too deeply, or has too long a number") from None
            else:
                self.advance(end - self.position)
                return value

    def _read_more(self) -> bool:
        """Double a long record's text before it is parsed again, so that the time stays linear."""
        held = [self.text[self.position :]]
        size = len(held[0])
        if size > MAX_RECORD_LENGTH:
            raise self.file.error(self.line, f"a record longer than the limit of {MAX_RECORD_LENGTH:,} characters")
        wanted = 2 * size if size > 1 << 16 else size + 1
        for piece in self.pieces:
            held.append(piece)
            size += len(piece)
            if size >= wanted:
                break
        self.text, self.position = "".join(held), 0
        return len(held) > 1
