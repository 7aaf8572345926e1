"""The words and texts that vectors and networks read. B examples, N tokens."""

from collections.abc import Mapping
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from torchlinear.text.chunks import Chunk
from torchlinear.text.errors import InputTypeError, quote
from torchlinear.text.features.ngrams import split_words
from torchlinear.text.features.rows import Rows
from torchlinear.text.features.strings import offsets_of
from torchlinear.text.features.tokens import compose
from torchlinear.text.lexicon import words_of
from torchlinear.text.vectors.table import WordVectors


def texts_of(chunk: Chunk) -> list[str]:
    """The text of each of the N tokens, with accents composed: a word, or all strings of a classifier's example."""
    texts = words_of(chunk.inputs) if chunk.sequences else list(map(_text, chunk.inputs))
    if None in texts:
        index, token = chunk.locate(texts.index(None))
        found, needed = (chunk.inputs[index][token], "word") if chunk.sequences else (chunk.inputs[index], "text")
        cause = f"an encoder or vectors need a {needed}, got {quote(found)}; give strings, and features as features="
        raise chunk.error(cause, index, token if chunk.sequences else None, InputTypeError)
    return texts  # type: ignore[return-value]


def sequences_of(chunk: Chunk) -> list[list[str]]:
    """What a transformer reads: the words of each sentence, or each text as a sequence of one."""
    texts = texts_of(chunk)
    return chunk.split(texts) if chunk.sequences else [[text] for text in texts]


def token_rows(vectors: WordVectors, chunk: Chunk) -> Rows:
    """The rows of the table, with weights, that add up to the vector of each of the N tokens.

    A classifier's token is its whole text: the sum of its words' vectors, over the root of their number.
    """
    words, counts = words_in(chunk)
    rows = vectors.rows(words)
    if chunk.sequences:
        return rows
    offsets = rows.offsets[offsets_of(counts)]
    values = np.repeat(counts.clip(1) ** -0.5, np.diff(offsets)) * (1 if rows.values is None else rows.values)
    return Rows(offsets, rows.indices, values.astype(np.float32), rows.num_attributes)


def words_in(chunk: Chunk) -> tuple[list[str], NDArray[np.int64]]:
    """The words of a chunk, and how many each example has [B]. A classifier's texts are split into words."""
    if chunk.sequences:
        return texts_of(chunk), chunk.lengths
    texts = list(map(split_words, texts_of(chunk)))
    return list(chain.from_iterable(texts)), np.array(list(map(len, texts)), np.int64)


def _text(example: object) -> str | None:
    if isinstance(example, Mapping):
        example = tuple(example[key] for key in sorted(example, key=str))
    strings = [part for part in (example if isinstance(example, tuple) else [example]) if isinstance(part, str)]
    return compose(" ".join(strings)) if strings else None
