"""Training data on its way in: a stream of chunks that can be looked at ahead, and the blocks that it becomes."""

import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import TypeVar

import numpy as np

from torchlinear.pipeline.blocks import Array, Block, Columns
from torchlinear.pipeline.spill import Spill
from torchlinear.text.chunks import Chunk, cut
from torchlinear.text.documents.alignment import split_documents
from torchlinear.text.documents.choosing import choose_tokenizer
from torchlinear.text.documents.notes import Notes
from torchlinear.text.errors import InputError, Origin, quote
from torchlinear.text.examples import Example
from torchlinear.text.features.rows import Rows, rows_from_lengths
from torchlinear.text.labels.partial import completed
from torchlinear.text.streams import Examples

Column = TypeVar("Column", Rows, Array)


class ChunkStream:
    """The chunks of the training data, for one pass. What is looked at before that pass is not lost to it.

    With `whole`, the sentences of a document stay in one chunk.

    Attributes:
        tokenizer: what cuts documents into sentences. It is None if none was named and the data is not documents.
    """

    def __init__(
        self, examples: Examples, tokenizer: str | None = None, *, choose: bool = False, whole: bool = False
    ) -> None:
        self._examples, self._notes, self._whole = examples, Notes(), whole
        self._ahead: deque[Chunk] = deque()
        self.tokenizer, rest = choose_tokenizer(examples) if choose and not tokenizer else (tokenizer, iter(examples))
        self._rest = self._cut(rest, self._notes)

    def _cut(self, examples: Iterable[Example], notes: Notes) -> Iterator[Chunk]:
        sentences = split_documents(examples, self.tokenizer, notes)
        return completed(cut(sentences, sequences=self._examples.sequences, whole=self._whole))

    def first(self, count: int) -> list[Chunk]:
        """The first `count` chunks, which stay in memory until the pass reaches them."""
        self._ahead.extend(islice(self._rest, max(count - len(self._ahead), 0)))
        return list(islice(self._ahead, count))

    def preview(self) -> Iterator[Chunk]:
        """All the chunks, in a pass before the real one. Data that can be read only once is held in memory."""
        if self._examples.repeatable:
            return self._cut(self._examples, Notes())
        self._ahead.extend(self._rest)
        return iter(self._ahead)

    def count(self) -> int:
        """The number of examples, from a `preview`."""
        return sum(len(chunk.examples) for chunk in self.preview())

    def has_words(self) -> bool:
        """Whether the sentences of the first chunk hold words, and not feature dicts."""
        sentences = (sentence for chunk in self.first(1) for sentence in chunk.inputs)
        return all(isinstance(sentence[0], str | tuple) for sentence in sentences if len(sentence))

    def __iter__(self) -> Iterator[Chunk]:
        while self._ahead:
            yield self._ahead.popleft()
        yield from self._rest
        self._notes.tell()


class Dataset:
    """An encoded corpus, in memory or memory-mapped from files in `cache_dir`.

    Attributes:
        blocks: one for each chunk.
        origins: where each sequence came from.
    """

    def __init__(self, examples: Examples, cache_dir: str | os.PathLike[str] | None = None) -> None:
        self.blocks: list[Block] = []
        self.origins = Origins(examples.sequences)
        self._weighted = examples.weighted
        self._spill = None if cache_dir is None else Spill(cache_dir)

    @property
    def tokens(self) -> int:
        """The number of tokens."""
        return sum(len(block.labels) for block in self.blocks)

    def add(self, chunk: Chunk, columns: Columns, labels: Array, allowed: Rows | None) -> None:
        """Append a chunk, as its encoding and its label code have made it."""
        weights = np.array([example.weight for example in chunk.examples], np.float32)
        self._weighted |= bool((weights != 1).any())
        kept = {name: self.keep(column) for name, column in columns.items()}
        self.blocks.append(Block(kept, self.keep(labels), chunk.lengths, weights, allowed))
        self.origins.add(chunk)

    def weigh_classes(self, given: str | Mapping[str, float], names: Sequence[str]) -> None:
        """Multiply each example's weight by its label's. "balanced" gives all labels the same total weight."""
        if isinstance(given, str):
            totals = sum((np.bincount(b.labels, b.weights, len(names)) for b in self.blocks), np.zeros(len(names)))
            factors = totals.sum() / np.maximum(np.count_nonzero(totals) * totals, 1e-30)
        elif self.blocks and (unknown := sorted(given.keys() - set(names))):
            raise ValueError(f"class_weights names {quote(unknown[0])}, but the labels are {quote(list(names))}")
        else:
            factors = np.array([given.get(name, 1.0) for name in names])
        for block in self.blocks:
            block.weights = (factors[block.labels] * block.weights).astype(np.float32)
        self._weighted = True

    def finish(self) -> None:
        """Refuse data that teaches nothing, and give all blocks the same optional parts."""
        if not self.tokens:
            unit = "tokens" if self.origins.sequences else "examples"
            raise ValueError(f"there is nothing to train on: the data has no {unit}")
        if not any(block.lengths @ block.weights for block in self.blocks if block.weights is not None):
            raise ValueError("there is nothing to train on: every weight is 0")
        restricted = any(block.allowed is not None for block in self.blocks)
        for block in self.blocks:
            block.weights = block.weights if self._weighted else None
            if restricted and block.allowed is None:
                block.allowed = rows_from_lengths([0] * len(block.labels), np.zeros(0, np.int32), None, 0)

    def renumber(self, numbers: Array) -> None:
        """Give each gold state its new number."""
        for block in self.blocks:
            block.labels = self.keep(numbers[block.labels])

    def keep(self, column: Column) -> Column:
        """The column as it is, or a memory-mapped copy if there is a `cache_dir`."""
        if self._spill is None:
            return column
        if not isinstance(column, Rows):
            return self._spill.keep(column)
        values = None if column.values is None else self.keep(column.values)
        return replace(column, offsets=self.keep(column.offsets), indices=self.keep(column.indices), values=values)

    def close(self) -> None:
        """End the writing of arrays to disk."""
        if self._spill is not None:
            self._spill.close()


class Origins:
    """The file and the line of every sequence of a corpus, for errors that are found after it is encoded."""

    def __init__(self, sequences: bool) -> None:
        self.sequences = sequences
        self._files: list[str] = []
        self._lines: list[Array] = []

    def add(self, chunk: Chunk) -> None:
        """Remember those of the next chunk."""
        self._files += [example.file for example in chunk.examples]
        self._lines.append(np.array([example.line for example in chunk.examples], np.int64))

    def error(self, cause: str, number: int, token: int | None = None) -> InputError:
        """An error about the sequence of this number."""
        file = self._files[number]
        origin = Origin(file, int(np.concatenate(self._lines)[number])) if file else None
        noun = "sentence" if self.sequences else "example"
        return InputError(cause, example=number, token=token, origin=origin, noun=noun)
