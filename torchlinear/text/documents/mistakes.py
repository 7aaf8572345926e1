"""Sorting a model's wrong entities into four kinds, each kept with its context."""

import os
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from torchlinear.text import schemes
from torchlinear.text.documents.alignment import document_of
from torchlinear.text.documents.document import Document, Mention
from torchlinear.text.documents.highlighting import highlight
from torchlinear.text.documents.scores import Key, keyed
from torchlinear.text.documents.tokenizer import is_blank
from torchlinear.text.examples import UNTYPED, Example, TokenSpan
from torchlinear.text.labels.layers import spans_of
from torchlinear.text.metrics import Report

KINDS = {
    "Missed": "A gold entity that no wrong prediction touches.",
    "Spurious": "A predicted entity that touches no gold entity that was lost.",
    "Wrong type": "The right characters, with another type.",
    "Wrong boundary": "A gold entity that the predictions overlap, with other edges.",
}
KEPT_OF_EACH_KIND = 500
CONTEXT_CHARACTERS = 60
_LONGEST_EXCERPT = 1000


class Mistake(NamedTuple):
    """The gold and the predicted entities of one mistake, each in its context as HTML; and where it is."""

    gold: str
    predicted: str
    place: str
    offset: int


class Mistakes:
    """Counts every mistake and keeps the first of each kind, so that memory has a bound.

    Attributes:
        counts: the number of each of `KINDS`.
        kept: the first mistakes of each.
        confusions: the count of each (gold type, predicted type), for entities with the right characters.
    """

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.kept: dict[str, list[Mistake]] = {kind: [] for kind in KINDS}
        self.confusions: Counter[tuple[str, str]] = Counter()

    def add(self, gold: Document, predicted: Document, place: str) -> None:
        """Compare two annotations of one text."""
        wanted, given = keyed(gold), keyed(predicted)
        lost = [key for key in wanted if key not in given]
        wrong = sorted(key for key in given if key not in wanted)
        unexplained = dict.fromkeys(wrong)
        starts = [parts[0][0] for parts, _ in wrong]
        reach = list(accumulate((parts[-1][1] for parts, _ in wrong), max))
        exact = {parts for parts, _ in lost}

        def keep(kind: str, golden: Sequence[Key], found: Sequence[Key]) -> None:
            self.counts[kind] += 1
            if len(self.kept[kind]) < KEPT_OF_EACH_KIND:
                self.kept[kind].append(
                    _excerpt(gold.text, [wanted[k] for k in golden], [given[k] for k in found], place)
                )

        for key in lost:
            parts, kind = key
            near = wrong[bisect_right(reach, parts[0][0]) : bisect_left(starts, parts[-1][1])]
            retyped = [other for other in near if other[0] == parts]
            touching = retyped or [other for other in near if other[0] not in exact and _overlap(key, other)]
            self.confusions.update((kind, other) for _, other in retyped)
            keep("Wrong type" if retyped else "Wrong boundary" if touching else "Missed", [key], touching)
            for other in touching:
                unexplained.pop(other, None)
        for key in unexplained:
            keep("Spurious", [], [key])


def mistakes_of(wrong: Iterable[tuple[Example, Any]], report: Report) -> Mistakes:
    """Sort examples with the wrong answers that they got: a `Document`, a sentence's labels, or a class."""
    mistakes = Mistakes()

    def spans(labels: Sequence[str]) -> list[TokenSpan]:
        if report.of_layers:
            return spans_of(labels)
        if report.scheme is None:
            return [TokenSpan(((token, token + 1),), label) for token, label in enumerate(labels)]
        found = schemes.spans(labels, report.scheme, strict=report.strict, ignore_plain=True)
        return [TokenSpan(((start, end),), kind or UNTYPED) for start, end, kind in found]

    for example, answer in wrong:
        origin = example.origin()
        place = "" if origin is None else str(origin._replace(file=os.path.basename(origin.file)))
        if isinstance(answer, Document):
            mistakes.add(example.document, answer, place)
        elif isinstance(answer, str):
            text = example.as_text()
            shown = [text if len(text) < _LONGEST_EXCERPT else f"{text[: _LONGEST_EXCERPT - 2]} …"]
            mistakes.add(document_of(shown, spans([example.label])), document_of(shown, spans([answer])), place)
        else:
            words = [str(token[0] if isinstance(token, tuple | list) and token else token) for token in example.input]
            mistakes.add(document_of(words, spans(example.label)), document_of(words, spans(answer)), place)
    return mistakes


def _overlap(one: Key, other: Key) -> bool:
    return any(start < last and first < end for start, end in one[0] for first, last in other[0])


def _excerpt(text: str, gold: Sequence[Mention], predicted: Sequence[Mention], place: str) -> Mistake:
    first, last = min(entity.start for entity in (*gold, *predicted)), max(entity.end for entity in (*gold, *predicted))
    start, end = max(first - CONTEXT_CHARACTERS, 0), min(last + CONTEXT_CHARACTERS, first + _LONGEST_EXCERPT, len(text))
    # Words are kept whole, where there are spaces to tell them by.
    start = next((at + 1 for at in range(start - 1, first - 20) if start and is_blank(text[at])), start)
    end = next((at for at in range(end, last + 20, -1) if end < len(text) and is_blank(text[at])), end)
    before, after = "… " * (start > 0), " …" * (end < len(text))
    sides = (before + highlight(text, entities, start, end) + after for entities in (gold, predicted))
    return Mistake(next(sides), next(sides), place, first)
