"""Encoded examples: compact arrays, in blocks of whole sequences.

B sequences, N tokens. An example of a classifier is a sequence of one token.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchlinear.text.features.rows import Rows, gather_runs, stack_rows
from torchlinear.text.features.strings import offsets_of

Array = NDArray[Any]
# What encodings make of N tokens, by name: sparse rows, or arrays [N,...].
Columns = dict[str, Any]


@dataclass
class Block:
    """The `columns` of whole sequences, with their gold states `labels` [N] and their `lengths` [B].

    Attributes:
        weights: [B], or None where all are 1.
        allowed: the states that each token may choose from, or None. An empty row allows all. They are a classifier's
            candidates, or a tagger's partial labels; `labels` is then negative where a token has no one label.
    """

    columns: Columns
    labels: Array
    lengths: Array
    weights: Array | None = None
    allowed: Rows | None = None

    @classmethod
    def join(cls, parts: Sequence["Block"]) -> "Block":
        """The sequences of all the parts, which come from one dataset, in order."""
        if len(parts) == 1:
            return parts[0]
        return cls(
            {name: _stack([part.columns[name] for part in parts]) for name in parts[0].columns},
            _stack([part.labels for part in parts]),
            _stack([part.lengths for part in parts]),
            _stack([part.weights for part in parts]),
            _stack([part.allowed for part in parts]),
        )

    def __getitem__(self, sequences: slice | Array) -> "Block":
        """Some of the sequences. A slice shares its arrays with this block, and a list of numbers copies them."""
        offsets = offsets_of(self.lengths)
        tokens: slice | Array
        if isinstance(sequences, slice):
            tokens = slice(offsets[sequences.start], offsets[sequences.stop])
        else:
            tokens = gather_runs(offsets, sequences)[1]
        return Block(
            {name: column[tokens] for name, column in self.columns.items()},
            self.labels[tokens],
            self.lengths[sequences],
            None if self.weights is None else self.weights[sequences],
            None if self.allowed is None else self.allowed[tokens],
        )

    @property
    def token_weights(self) -> Array | None:
        """The weight of each token's sequence: [N], or None where all are 1."""
        return None if self.weights is None else np.repeat(self.weights, self.lengths)

    def entries(self) -> Array:
        """How many numbers the columns hold for each sequence: [B]."""
        offsets, total = offsets_of(self.lengths), np.zeros(len(self.lengths), np.int64)
        for column in self.columns.values():
            sparse = isinstance(column, Rows)
            total += np.diff(column.offsets[offsets]) if sparse else self.lengths * int(np.prod(column.shape[1:]))
        return total


def previous_labels(labels: Array, lengths: Array, start: int) -> Array:
    """The label before each of `labels` [N] in its sequence, and `start` at the first token: [N]."""
    previous = np.roll(labels, 1)
    previous[offsets_of(lengths)[:-1][lengths > 0]] = start
    return previous


def _stack(parts: Sequence[Any]) -> Any:
    if parts[0] is None:
        return None
    return stack_rows(parts) if isinstance(parts[0], Rows) else np.concatenate(parts)
