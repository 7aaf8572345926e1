"""A text with its entities. Offsets count the code points of the text as it was given, and an end is exclusive."""

import numbers
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torchlinear.text.documents.highlighting import notebook_view
from torchlinear.text.documents.tokenizer import Sentence, given_sentences
from torchlinear.text.errors import InputError, InputTypeError, Origin, quote
from torchlinear.text.examples import Parts


class Mention(NamedTuple):
    """An entity of a document.

    Attributes:
        start: the offset of its first character.
        end: the offset after its last character.
        type: such as "PER".
        text: the document's text from `start` to `end`, with any gaps.
        probability: the model's probability of exactly this entity; None if no model gave it.
        parts: the (start, end) of each part if it has gaps, and otherwise empty.
    """

    start: int
    end: int
    type: str
    text: str
    probability: float | None = None
    parts: Parts = ()

    @property
    def ranges(self) -> Parts:
        """The (start, end) of each part, whether it has gaps or not."""
        return self.parts or ((self.start, self.end),)

    def as_dict(self) -> dict[str, object]:
        """The fields that apply, as JSON values."""
        fields: dict[str, object] = {"start": self.start, "end": self.end, "type": self.type, "text": self.text}
        if self.probability is not None:
            fields["probability"] = self.probability
        if self.parts:
            fields["parts"] = [list(part) for part in self.parts]
        return fields


class Document:
    """Raw text with entities at character offsets. Entities may nest, overlap and have gaps.

    Args:
        text: the text. It is never changed, so offsets count its code points, as Python's slices do.
        entities: each is `(start, end, type)`; or `([(start, end), ...], type)` if it has gaps; or a dict with the keys
            `start`, `end` and `type`; or an entity of another document.
        tokens: your own tokens, in place of the tagger's: a list of words or of (start, end) pairs, or a list of
            sentences that are such lists.
        data: other keys, such as an id, which are written out with the document.
        origin: the file and line that it came from, for messages.

    Attributes:
        entities: a list in the order of the text, outer before inner, with no repeats. Each has `start`, `end`,
            `type`, `text`, `probability`, and `parts` if it has gaps.
        sentences: the sentences that `tokens` make; None if the tagger is to cut the text.
    """

    def __init__(
        self,
        text: str,
        entities: Iterable[Any] = (),
        *,
        tokens: Sequence[Any] | None = None,
        data: Mapping[str, object] | None = None,
        origin: Origin | None = None,
    ) -> None:
        if not isinstance(text, str):
            raise InputTypeError(f"a document's text must be a string, got {quote(text)}", origin=origin)
        if isinstance(entities, str | Mapping) or not isinstance(entities, Iterable):
            raise InputTypeError(f"expected a list of (start, end, type), got {quote(entities)}", origin=origin)
        self.text = text
        self.data = dict(data or {})
        self.origin = origin
        try:
            distinct = {(found.ranges, found.type): found for found in (_mention(text, item) for item in entities)}
            self.sentences: list[Sentence] | None = None if tokens is None else given_sentences(text, tokens)
        except InputError as error:
            error.origin = origin
            raise
        self.entities = sorted(distinct.values(), key=lambda found: (found.start, -found.end, found.parts, found.type))

    def with_entities(self, entities: Iterable[Any]) -> "Document":
        """The same document with these entities in place of its own."""
        document = Document(self.text, entities, data=self.data, origin=self.origin)
        document.sentences = self.sentences
        return document

    def as_dict(self) -> dict[str, object]:
        """Its other keys, `text` and `entities`, as JSON values."""
        return {**self.data, "text": self.text, "entities": [entity.as_dict() for entity in self.entities]}

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Document):
            return NotImplemented
        return self.text == other.text and self.entities == other.entities

    def __repr__(self) -> str:
        shown = [(list(e.parts), e.type) if e.parts else (e.start, e.end, e.type) for e in self.entities[:20]]
        more = f" and {len(self.entities) - len(shown):,} more" if len(self.entities) > len(shown) else ""
        return f"Document({quote(self.text)}, {shown}{more})"

    def _repr_html_(self) -> str:
        return notebook_view(self.text, self.entities)


def _mention(text: str, given: Any) -> Mention:
    """Check an entity in any of the forms that `Document` takes."""
    probability = None
    try:
        if isinstance(given, Mention):
            ranges, kind, probability = given.ranges, given.type, given.probability
        elif isinstance(given, Mapping):
            ranges = given.get("parts") or ((given["start"], given["end"]),)
            kind, probability = given["type" if "type" in given else "label"], given.get("probability")
        elif len(given) == 2:
            ranges, kind = given
        else:
            start, end, kind = given
            ranges = ((start, end),)
        ordered = sorted((operator.index(start), operator.index(end)) for start, end in ranges)
    except (TypeError, ValueError, KeyError):
        ordered = []
    if not ordered:
        raise InputTypeError(f"expected an entity as (start, end, type) with whole numbers, got {quote(given)}")
    if not isinstance(kind, str) or not kind.strip():
        raise InputError(f"the type of an entity must be a name such as 'PER', got {quote(kind)}")
    if probability is not None and not (isinstance(probability, numbers.Real) and 0 <= float(probability) <= 1):
        raise InputError(f"the probability of an entity must be from 0 to 1, got {quote(probability)}")
    parts: list[tuple[int, int]] = []
    for start, end in ordered:
        if start < 0 or end > len(text):
            raise InputError(
                f"the entity {quote(kind)} at {start} to {end} lies outside the text, which has {len(text):,} "
                "characters; offsets count code points from 0"
            )
        if start >= end:
            raise InputError(f"the entity {quote(kind)} at {start} to {end} is empty; the end is exclusive")
        if parts and start <= parts[-1][1]:
            parts[-1] = (parts[-1][0], max(end, parts[-1][1]))
        else:
            parts.append((start, end))
    start, end = parts[0][0], parts[-1][1]
    probability = None if probability is None else float(probability)
    return Mention(start, end, kind, text[start:end], probability, tuple(parts) if len(parts) > 1 else ())
