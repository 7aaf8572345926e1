"""brat's standoff format: NAME.txt holds the text, and NAME.ann a line for each annotation.

    T1<tab>PER 0 3<tab>Ada
    T2<tab>CELL 10 13;23 28<tab>rod cells        an entity with a gap

Lines of other kinds (relations, events, attributes, notes) are passed over.
"""

import re
from collections.abc import Iterator
from pathlib import Path

from torchlinear.text.documents import units
from torchlinear.text.documents.document import Document, Mention
from torchlinear.text.documents.notes import Notes
from torchlinear.text.documents.units import Annotation
from torchlinear.text.errors import InputError, Origin, quote
from torchlinear.text.readers.lines import TextFile

_UNITS = (units.CODE_POINTS, units.CRLF_AS_ONE, units.UTF16, units.UTF16_CRLF_AS_ONE, units.AFTER_MARK)
_ENTITY = re.compile(r"T\S*+\s++(\S++)\s++(\d{1,12} +\d{1,12}(?: *; *\d{1,12} +\d{1,12})*+)(?:\s(.*))?", re.DOTALL)
_OTHER = re.compile(r"(?:[REAMN#]\S*|\*)\t|(?:[REAMN#]\d+|\*) ")
_LINE = re.compile(r"[^\n\r\v\f\x1c-\x1e\x85\u2028\u2029]+")


def read_pair(path: Path, encoding: str | None, notes: Notes) -> Document:
    """The document of this .ann file and the .txt file beside it."""
    if (text_path := beside(path, ".txt")) is None:
        raise InputError(f"its text, {path.stem}.txt, is not beside it", origin=Origin(str(path)))
    text = "".join(TextFile(text_path, encoding=encoding).pieces())
    entities = units.place(text, list(_annotations(TextFile(path, encoding=encoding))), _UNITS, notes, set())
    rejoined = [_rejoined(text, entity) for entity in entities]
    return Document(text, rejoined, data={"file": text_path.name}, origin=Origin(str(path)))


def beside(path: Path, suffix: str) -> Path | None:
    """The other file of a pair, if it exists. Its suffix may be in capitals."""
    return next(filter(Path.is_file, map(path.with_suffix, (suffix, suffix.upper()))), None)


def _annotations(file: TextFile) -> Iterator[Annotation]:
    for number, line in enumerate(file, 1):
        if match := _ENTITY.fullmatch(line.lstrip()):
            kind, offsets, quoted = match.groups("")
            ranges = tuple((int(start), int(end)) for start, end in map(str.split, offsets.split(";")))
            yield Annotation(ranges, kind, Origin(file.name, number), quoted if quoted.strip() else None)
        elif line.strip() and not _OTHER.match(line.lstrip()):
            raise file.error(number, f"expected a brat annotation, such as 'T1<tab>PER 0 3<tab>Ada', got {quote(line)}")


def _rejoined(text: str, entity: Mention) -> tuple[list[tuple[int, int]], str]:
    """brat cuts an entity at each line break, because it must quote it on one line. That is no gap."""
    parts = [entity.ranges[0]]
    for start, end in entity.ranges[1:]:
        gap = text[parts[-1][1] : start]
        if gap.isspace() and not _LINE.fullmatch(gap):
            parts[-1] = (parts[-1][0], end)
        else:
            parts.append((start, end))
    return parts, entity.type


def annotation_line(number: int, text: str, entity: Mention, shift: int) -> str:
    """The line of an entity of `text`, which starts at offset `shift` of its file; empty if it is only line breaks."""
    pieces = [piece for start, end in entity.ranges for piece in _LINE.finditer(text, start, end)]
    offsets = ";".join(f"{piece.start() + shift} {piece.end() + shift}" for piece in pieces)
    kind = "_".join(entity.type.split())
    return f"T{number}\t{kind} {offsets}\t{' '.join(piece[0] for piece in pieces)}\n" if pieces else ""
