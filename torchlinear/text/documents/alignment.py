"""From a document to examples, one a sentence, and from the spans found in those back to character offsets."""

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, chain, pairwise

from torchlinear.text import schemes
from torchlinear.text.documents.document import Document, Mention
from torchlinear.text.documents.notes import Notes
from torchlinear.text.documents.tokenizer import DEFAULT_TOKENIZER, Sentence, split, word_at
from torchlinear.text.errors import InputError, quote
from torchlinear.text.examples import Example, Parts, TokenSpan

CUTS_TOKEN = (
    "entities that start or end inside a token, which is cut there for training but stays whole in new text; "
    "if they are many, choose the tokenizer 'characters'"
)
CROSSES_SENTENCES = "entities that cross the end of a sentence, whose sentences are joined for training"
HAS_NO_TOKEN = "entities that cover no token, and cannot be learnt"


def split_documents(
    examples: Iterable[Example], tokenizer: str | None, notes: Notes | None = None
) -> Iterator[Example]:
    """The examples, with each that is a whole document cut into sentences: for training if there are `notes`."""
    tokenizer = tokenizer or DEFAULT_TOKENIZER
    for number, example in enumerate(examples):
        document = example.input
        if not isinstance(document, Document):
            yield example
        elif notes is None:
            yield from scoring_examples(document, tokenizer)
        else:
            for sentence in labelled_examples(document, tokenizer, notes, number):
                yield sentence._replace(weight=example.weight)


def sentences_of(document: Document, tokenizer: str) -> list[Sentence]:
    """The document's own sentences, or else those of the tokenizer."""
    return list(split(document.text, tokenizer)) if document.sentences is None else document.sentences


def unlabelled_examples(document: Document, tokenizer: str) -> list[Example]:
    """The sentences to tag; one with no tokens if there are none. The document's entities play no part."""
    file, line = document.origin or ("", 0)
    sentences = sentences_of(document, tokenizer) or [Sentence([], [])]
    return [
        Example(words, line=line, file=file, offsets=offsets, position=position)
        for position, (words, offsets) in enumerate(sentences)
    ]


def labelled_examples(document: Document, tokenizer: str, notes: Notes | None = None, number: int = 0) -> list[Example]:
    """The sentences with their entities, as `spans` and as BIO labels.

    With `notes` they are for training: tokens are cut and sentences joined to keep every entity, and each such change
    is counted. Without, they are for scoring: the sentences are those of `unlabelled_examples`, so that the answers
    cannot shape the question, and entities that do not fit them are left out.
    """
    sentences = sentences_of(document, tokenizer)
    offsets = [token for sentence in sentences for token in sentence.offsets]
    words = [word for sentence in sentences for word in sentence.words]
    breaks = list(accumulate((len(sentence.words) for sentence in sentences), initial=0))
    tokens = Tokens(offsets)

    def note(what: str, entity: Mention) -> None:
        if notes is not None:
            notes.add(
                what, f"{quote(entity.text)} at offset {entity.start} of {document.origin or f'document {number}'}"
            )

    cutting = [entity for entity in document.entities if tokens.cuts(entity)]
    if notes is not None and cutting:
        for entity in cutting:
            note(CUTS_TOKEN, entity)
        uncut, tokens = offsets, tokens.cut_at(edge for entity in cutting for edge in tokens.cuts(entity))
        offsets = list(zip(tokens.starts, tokens.ends))
        words = [word_at(document.text, start, end) for start, end in offsets]
        breaks = [*(bisect_left(tokens.starts, uncut[first][0]) for first in breaks[:-1]), len(offsets)]

    spans: dict[TokenSpan, Mention] = {}
    joined: set[int] = set()
    for entity in document.entities:
        span = TokenSpan(tokens.covered_by(entity.ranges), entity.type)
        if not span.parts:
            note(HAS_NO_TOKEN, entity)
            continue
        crossed = breaks[bisect_right(breaks, span.start) : bisect_left(breaks, span.end)]
        if notes is None and (crossed or tokens.cuts(entity)):
            continue
        if crossed:
            note(CROSSES_SENTENCES, entity)
            joined.update(crossed)
        spans[span] = entity
    breaks = [first for first in breaks if first not in joined]

    by_sentence: list[dict[TokenSpan, Mention]] = [{} for _ in breaks[1:]]
    for span, entity in spans.items():
        index = bisect_right(breaks, span.start) - 1
        parts = tuple((start - breaks[index], end - breaks[index]) for start, end in span.parts)
        by_sentence[index][TokenSpan(parts, span.type)] = entity
    file, line = document.origin or ("", 0)
    examples: list[Example] = []
    for (first, last), own in zip(pairwise(breaks), by_sentence):
        labels = flat_labels(own, last - first)
        examples.append(
            Example(
                words[first:last],
                labels,
                line,
                file=file,
                spans=list(own),
                offsets=offsets[first:last],
                position=len(examples),
            )
        )
    return examples


def scoring_examples(document: Document, tokenizer: str) -> list[Example]:
    """The labelled sentences, among which every entity of the document is shared out, so that each counts."""
    examples = labelled_examples(document, tokenizer) or [Example([], [], spans=[])]
    ends = [example.offsets[-1][1] for example in examples[:-1]]
    shares: list[list[Mention]] = [[] for _ in examples]
    for entity in document.entities:
        shares[bisect_right(ends, entity.start)].append(entity)
    return [example._replace(document=document.with_entities(own)) for example, own in zip(examples, shares)]


def flat_labels(spans: Iterable[TokenSpan], length: int) -> list[str]:
    """The BIO labels of the outermost spans."""
    return schemes.encode([(span.start, span.end, span.type) for span in outermost(spans)], length, "bio")


def outermost(spans: Iterable[TokenSpan]) -> set[TokenSpan]:
    """The spans that one label a token can spell: those with no gaps, and of any that overlap, the longest."""
    kept: set[TokenSpan] = set()
    taken: set[int] = set()
    for span in sorted(spans, key=lambda span: (span.start - span.end, span)):
        if len(span.parts) == 1 and taken.isdisjoint(range(span.start, span.end)):
            kept.add(span)
            taken.update(range(span.start, span.end))
    return kept


def mentions(text: str, example: Example, found: Iterable[tuple[TokenSpan, float | None]]) -> Iterator[Mention]:
    """The spans of one sentence of this text, each with its probability, at their character offsets."""
    for span, probability in found:
        parts = tuple((example.offsets[first][0], example.offsets[last - 1][1]) for first, last in span.parts)
        start, end = parts[0][0], parts[-1][1]
        yield Mention(start, end, span.type, text[start:end], probability, parts if len(parts) > 1 else ())


def annotated(
    texts: Iterable[str | Document],
    tokenizer: str,
    find: Callable[[Iterable[Example]], Iterator[Iterable[tuple[TokenSpan, float]]]],
) -> Iterator[Document]:
    """Each text with the entities that `find` gives its sentences. `find` may read ahead, to work in batches."""
    waiting: deque[tuple[Document, list[Example]]] = deque()

    def sentences() -> Iterator[Example]:
        for number, text in enumerate(texts):
            try:
                document = text if isinstance(text, Document) else Document(text)
            except InputError as error:
                error.example, error.noun = number, "document"
                raise
            examples = unlabelled_examples(document, tokenizer)
            waiting.append((document, examples))
            yield from examples

    answers = find(sentences())
    for first in answers:
        document, examples = waiting.popleft()
        own = zip(examples, chain([first], answers))
        yield document.with_entities(found for pair in own for found in mentions(document.text, *pair))


def document_of(words: Sequence[str], spans: Iterable[TokenSpan]) -> Document:
    """A sentence that came as tokens, as a text with a space between them."""
    words = [word or " " for word in words]
    starts = accumulate((len(word) + 1 for word in words), initial=0)
    example = Example(words, offsets=[(start, start + len(word)) for start, word in zip(starts, words)])
    text = " ".join(words)
    return Document(text, mentions(text, example, ((span, None) for span in spans)))


class Tokens:
    """The offsets of a document's tokens, for looking up by bisection."""

    def __init__(self, offsets: Sequence[tuple[int, int]]) -> None:
        self.starts = [start for start, _ in offsets]
        self.ends = [end for _, end in offsets]

    def cuts(self, entity: Mention) -> list[int]:
        """The entity's edges that fall inside a token."""
        edges = (edge for part in entity.ranges for edge in part)
        return [edge for edge in edges if bisect_left(self.starts, edge) > bisect_right(self.ends, edge)]

    def cut_at(self, edges: Iterable[int]) -> "Tokens":
        """These tokens, with those that hold an edge cut in two there."""
        distinct = set(edges)
        return Tokens(list(zip(sorted([*self.starts, *distinct]), sorted([*self.ends, *distinct]))))

    def covered_by(self, ranges: Parts) -> Parts:
        """The tokens that these characters touch. Parts with no token between them become one."""
        parts: list[tuple[int, int]] = []
        for start, end in ranges:
            first, last = bisect_right(self.ends, start), bisect_left(self.starts, end)
            if first < last and parts and first <= parts[-1][1]:
                parts[-1] = (parts[-1][0], last)
            elif first < last:
                parts.append((first, last))
        return tuple(parts)
