"""Choosing the tokenizer that suits the annotations of the training documents.

An entity that cuts a token, or crosses the end of a sentence, can never be predicted. Within that limit fewer tokens
and shorter sentences are better, since they leave the model fewer ways to go wrong.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from torchlinear.text.documents.alignment import CROSSES_SENTENCES, CUTS_TOKEN, labelled_examples
from torchlinear.text.documents.document import Document
from torchlinear.text.documents.notes import Notes
from torchlinear.text.documents.tokenizer import DEFAULT_TOKENIZER, PARAGRAPHS, tokens_of
from torchlinear.text.errors import notify
from torchlinear.text.examples import Example

_CHARACTERS_LOOKED_AT = 300_000
_FEW_CROSSING, _SHARE_CROSSING = 3, 0.005
_MANY_COMPOUNDS, _SHARE_PARTED = 30, 0.02


def choose_tokenizer(examples: Iterable[Example]) -> tuple[str | None, Iterator[Example]]:
    """The tokenizer for this training data, or None if it is not documents; and the examples, with none used up."""
    rest, opening, documents, characters = iter(examples), [], [], 0
    for example in rest:
        opening.append(example)
        if not isinstance(document := example.input, Document):
            break
        documents.append(document)
        if (characters := characters + len(document.text) + 1) > _CHARACTERS_LOOKED_AT:
            break
    return _choose([each for each in documents if each.sentences is None]) if documents else None, chain(opening, rest)


def _choose(documents: Sequence[Document]) -> str:
    texts = [entity.text for document in documents for entity in document.entities]
    tokenizer, notes, reasons = DEFAULT_TOKENIZER, _misfits(documents, DEFAULT_TOKENIZER), []
    whole = sum(len(tokens_of(text, "compounds")) < len(tokens_of(text)) for text in texts)
    if whole >= _MANY_COMPOUNDS:
        coarse = _misfits(documents, "compounds")
        if (parted := coarse.counts[CUTS_TOKEN] - notes.counts[CUTS_TOKEN]) <= _SHARE_PARTED * whole:
            tokenizer, notes = "compounds", coarse
            reasons.append(f"{whole:,} hold a whole compound such as Coca-Cola and {parted:,} part one")
    if (crossing := notes.counts[CROSSES_SENTENCES]) >= max(_FEW_CROSSING, _SHARE_CROSSING * len(texts)):
        tokenizer = PARAGRAPHS[tokenizer]
        reasons.append(f"{crossing:,} cross the end of a sentence")
    if reasons:
        notify(
            f"of the first {len(texts):,} entities, {', and '.join(reasons)}, so the tokenizer is {tokenizer!r} and "
            f"not {DEFAULT_TOKENIZER!r}"
        )
    return tokenizer


def _misfits(documents: Iterable[Document], tokenizer: str) -> Notes:
    notes = Notes()
    for document in documents:
        labelled_examples(document, tokenizer, notes)
    return notes
