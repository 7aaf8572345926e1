"""Scores of entities that may nest and have gaps. An entity is correct if its type and every one of its parts are."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from torchlinear.text.documents.alignment import flat_labels, mentions
from torchlinear.text.documents.document import Document, Mention
from torchlinear.text.documents.tokenizer import is_blank
from torchlinear.text.errors import InputError
from torchlinear.text.examples import Example, Parts, TokenSpan
from torchlinear.text.labels import layers
from torchlinear.text.metrics import Report, Scorer, Scores
from torchlinear.text.schemes import NOT_A_SPAN_LABEL, SpanCounts

Key = tuple[Parts, str]  # An entity's parts, over characters or over tokens, and its type.


def keyed(document: Document) -> dict[Key, Mention]:
    """A document's entities, by what is compared of them.

    White space at the edge of a part, which a mouse easily takes in, is not compared; nor is a gap of white space.
    """
    return {(_trimmed(document.text, entity.ranges), entity.type): entity for entity in document.entities}


def _trimmed(text: str, ranges: Parts) -> Parts:
    parts: list[tuple[int, int]] = []
    for start, end in ranges:
        while start < end and is_blank(text[start]):
            start += 1
        while start < end and is_blank(text[end - 1]):
            end -= 1
        if start < end and parts and all(map(is_blank, text[parts[-1][1] : start])):
            parts[-1] = (parts[-1][0], end)
        elif start < end:
            parts.append((start, end))
    return tuple(parts) or ranges


class EntityScorer:
    """Counts entities, a document or a sentence at a time, in constant memory."""

    def __init__(self) -> None:
        # Each is the counts of the correct, the predicted and the gold.
        self._types: list[Counter[str]] = [Counter(), Counter(), Counter()]
        self._with_gaps = [0, 0, 0]
        self._parts = [0, 0, 0]

    def add(self, gold: Collection[Key], predicted: Collection[Key]) -> None:
        """Count the entities of one text."""
        for side, entities in enumerate((set(gold) & set(predicted), set(predicted), set(gold))):
            self._types[side].update(kind for _, kind in entities)
            self._with_gaps[side] += sum(len(parts) > 1 for parts, _ in entities)
        wanted, given = ({(part, kind) for parts, kind in entities for part in parts} for entities in (gold, predicted))
        for side, pieces in enumerate((wanted & given, given, wanted)):
            self._parts[side] += len(pieces)

    @property
    def total(self) -> Scores:
        """All entities, each taken whole."""
        return Scores(*(counts.total() for counts in self._types))

    @property
    def by_type(self) -> dict[str, Scores]:
        """The same for each type."""
        kinds = sorted({*self._types[1], *self._types[2]})
        return {kind: Scores(*(counts[kind] for counts in self._types)) for kind in kinds}

    @property
    def with_gaps(self) -> Scores | None:
        """Only the entities that have gaps, each taken whole; None if there are none."""
        return Scores(*self._with_gaps) if any(self._with_gaps) else None

    @property
    def parts(self) -> Scores | None:
        """All entities taken apart, so that each part counts by itself; None if none has gaps."""
        return Scores(*self._parts) if any(self._with_gaps) else None

    def added_to(self, report: Report) -> Report:
        """A report on the tokens, with these scores of the entities."""
        return replace(report, spans=self.total, by_type=self.by_type, with_gaps=self.with_gaps, parts=self.parts)


class DocumentScorer:
    """Scores the sentences of documents: entities by their characters, and tokens by their BIO labels."""

    def __init__(self) -> None:
        self._entities, self._labels = EntityScorer(), Scorer(scheme="bio")

    def add(self, example: Example, spans: Sequence[TokenSpan], unknown: Sequence[bool]) -> Document:
        """Count the spans found in one of `scoring_examples`, and return them as entities of its document."""
        gold: Document = example.document
        found = gold.with_entities(mentions(gold.text, example, ((span, None) for span in spans)))
        self._entities.add(keyed(gold), keyed(found))
        self._labels.add(example.label, flat_labels(spans, len(example.input)), unknown)
        return found

    def report(self) -> Report:
        """The scores of all that has been added."""
        return replace(self._entities.added_to(self._labels.report()), of_characters=True)


class LayerScorer:
    """Scores sentences whose labels have layers: entities in whichever layer they are, and tokens as for documents."""

    def __init__(self) -> None:
        self._entities, self._labels = EntityScorer(), Scorer(scheme="bio")
        self._gold, self._sentences = SpanCounts(), 0

    def add(
        self,
        gold: Sequence[str],
        predicted: Sequence[str],
        unknown: Sequence[bool] | None = None,
        *,
        example: Example | None = None,
    ) -> None:
        """Count one sentence, as `Scorer.add` does."""

        def place(token: int) -> InputError:
            return InputError(
                "", example=self._sentences, token=token, origin=example.origin(token) if example else None
            )

        layers.count(self._gold, gold, place)
        self._sentences += 1
        wanted, given = layers.spans_of(gold), layers.spans_of(predicted)
        self._entities.add(wanted, given)
        self._labels.add(flat_labels(wanted, len(gold)), flat_labels(given, len(predicted)), unknown, example=example)

    def report(self) -> Report:
        """The scores of all that has been added."""
        if self._gold.are_plain():
            raise self._gold.plain_error(f"{NOT_A_SPAN_LABEL}; scheme=None (--scheme none) scores labels as plain")
        self._gold.notify_plain()
        return replace(self._entities.added_to(self._labels.report()), of_layers=True)
