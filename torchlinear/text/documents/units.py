"""What an annotation tool's offsets count, and how they become code points of the text.

Python counts code points. Tools that run in a browser may count UTF-16 units, of which an emoji has two, and some count
the line end CR LF as one character. A file does not say which. So a tool's usual unit is taken unless the document
shows it to be wrong and another of that tool's units to be right: by the quoted text, or else by the edges of words.
"""

import contextlib
import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import regex

from torchlinear.text.documents.document import Document, Mention
from torchlinear.text.documents.notes import Notes
from torchlinear.text.documents.tokenizer import is_blank, split
from torchlinear.text.errors import InputError, Origin, quote
from torchlinear.text.examples import Parts


class Unit(NamedTuple):
    """A way to count, by how it differs from code points."""

    name: str
    utf16: bool = False
    crlf_as_one: bool = False
    composed: bool = False  # The text was annotated in NFC, and its accents were decomposed later.
    first: int = 0  # The offset of the text's first character.


CODE_POINTS = Unit("code points")
UTF16 = Unit("UTF-16 units", utf16=True)
CRLF_AS_ONE = Unit("code points, with CR LF as one", crlf_as_one=True)
UTF16_CRLF_AS_ONE = Unit("UTF-16 units, with CR LF as one", utf16=True, crlf_as_one=True)
AFTER_MARK = Unit("code points, with a byte-order mark before the text", first=1)

_ONLY = "documents whose offsets fit only as {}, and are read so"
_WIDE = re.compile("[\U00010000-\U0010ffff]")
_COUNTED_OTHERWISE = regex.compile(r"\r\n|.[\p{M}\u1160-\u11ff]+|[\U00010000-\U0010ffff]")  # With Hangul's vowels.
_IN_WORD = regex.compile(r"[\p{Lu}\p{Ll}][\p{Ll}\p{M}]")


class Annotation(NamedTuple):
    """An entity as a file has it: in the tool's unit, and perhaps with the text that it is said to cover."""

    ranges: Parts
    type: str
    origin: Origin
    quoted: str | None = None
    probability: float | None = None


def utf16_offsets(text: str) -> Callable[[int], int]:
    """A function from an offset in this text to the number of UTF-16 units before it."""
    wide = [match.start() for match in _WIDE.finditer(text)]
    return lambda offset: offset + bisect_left(wide, offset)


def place(
    text: str, annotations: Sequence[Annotation], units: Sequence[Unit], notes: Notes, shown: set[Unit]
) -> list[Mention]:
    """The entities of one document in code points.

    Args:
        units: those that its tool may use, the usual one first.
        shown: those that the file's documents have shown to be right, which settle a doubt. It is added to.
    """
    if not annotations:
        return []
    usual, *others = units
    others += [unit._replace(name=f"{unit.name}, with accents composed", composed=True) for unit in units]
    others = [unit for unit in others if _differences(text, unit) != _differences(text, usual)]
    readings = _readings(text, annotations, [usual, *others] if others else [])
    origin = annotations[0].origin
    if all(annotation.quoted is not None for annotation in annotations):
        unit, found = next(readings, None) or (usual, _placed(text, annotations, usual))
        if unit != usual:
            notes.add(_ONLY.format(unit.name), origin)
        return found
    placed = dict(readings)
    fitting = _fitting_words(text, placed) if placed else {}
    unit = next((unit for unit in fitting if unit in shown), next(iter(fitting), usual))
    found = placed[unit] if unit in placed else _placed(text, annotations, unit)
    if unit != usual and found != placed.get(usual):
        notes.add(_ONLY.format(unit.name), origin)
    if rival := next((other for other in fitting if fitting[other] != found), None):
        if unit not in shown:
            notes.add(f"documents whose offsets are read as {unit.name}, but would also fit as {rival.name}", origin)
    elif fitting and any(placed.get(other) != found for other in (usual, *others)):
        shown.update(fitting)
    cutting = sum(any(edge and _IN_WORD.match(text, edge - 1) for edge in entity[:2]) for entity in found)
    if 2 * cutting >= len(found):
        what = "documents where half the entities or more start or end inside a word, as if the text was changed"
        notes.add(what, origin)
    return found


def _readings(
    text: str, annotations: Sequence[Annotation], units: Sequence[Unit]
) -> Iterator[tuple[Unit, list[Mention]]]:
    """The entities under each unit that puts them inside the text and on what they quote."""
    for unit in units:
        with contextlib.suppress(InputError):
            yield unit, _placed(text, annotations, unit)


def _differences(text: str, unit: Unit) -> tuple[bool, bool, bool, int]:
    """The ways in which the unit differs from code points, as far as they matter for this text."""
    composes = unit.composed and not unicodedata.is_normalized("NFC", text)
    return unit.utf16 and bool(_WIDE.search(text)), unit.crlf_as_one and "\r\n" in text, composes, unit.first


def _width(piece: str, unit: Unit) -> int:
    if piece == "\r\n" and unit.crlf_as_one:
        return 1
    piece = unicodedata.normalize("NFC", piece) if unit.composed else piece
    return len(piece) + (len(_WIDE.findall(piece)) if unit.utf16 else 0)


def _placed(text: str, annotations: Sequence[Annotation], unit: Unit) -> list[Mention]:
    # From each of the unit's offsets in `marks` on, the number in `shifts` must be added to give a code point.
    marks, shifts = [0], [-unit.first]
    for match in _COUNTED_OTHERWISE.finditer(text) if any(_differences(text, unit)) else ():
        shifts.append(shifts[-1] + len(match[0]) - _width(match[0], unit))
        marks.append(match.end() - shifts[-1])

    def code_point(offset: int) -> int:
        return offset + shifts[max(bisect_right(marks, offset) - 1, 0)]

    found = []
    for ranges, kind, origin, quoted, probability in annotations:
        parts = [(code_point(start), code_point(end)) for start, end in ranges]
        [entity] = Document(text, [{"parts": parts, "type": kind, "probability": probability}], origin=origin).entities
        covered = " ".join(text[start:end] for start, end in parts)
        if (
            quoted is not None
            and quoted != entity.text
            and _plain(quoted) not in (_plain(covered), _plain(entity.text))
        ):
            raise InputError(
                f"the text at offsets {ranges[0][0]} to {ranges[-1][1]} is {quote(covered)}, but the annotation quotes "
                f"{quote(quoted)}; was the text changed after it was annotated?",
                origin=origin,
            )
        found.append(entity)
    return found


def _plain(text: str) -> str:
    """Text as far as a quotation keeps it. Label Studio quotes a line break as a backslash and an n."""
    return " ".join(unicodedata.normalize("NFC", text).replace("\\n", " ").split())


def _fitting_words(text: str, readings: dict[Unit, list[Mention]]) -> dict[Unit, list[Mention]]:
    """The readings in which every entity starts where a token does, and ends where one does or a space later."""
    offsets = [token for sentence in split(text) for token in sentence.offsets]
    starts, ends = {start for start, _ in offsets}, {end for _, end in offsets}

    def fits(entity: Mention) -> bool:
        return entity.start in starts and (entity.end in ends or (entity.end - 1 in ends and is_blank(entity.text[-1])))

    return {unit: entities for unit, entities in readings.items() if all(map(fits, entities))}
