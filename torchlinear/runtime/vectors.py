"""Scores that are linear in static word vectors, on NumPy arrays. N tokens, K labels, V rows of D numbers.

The scores of a row of the table are computed when it is first met, and then only added up, so the cost of a token does
not depend on D.
"""

import numpy as np

from torchlinear.kernels.cpu.batch import Array
from torchlinear.kernels.cpu.row_scores import NO_PAIRS, multiply
from torchlinear.text.chunks import Chunk
from torchlinear.text.features import Rows

# Above this, as with millions of words and hundreds of labels, scores are kept only for one chunk.
_MOST_KEPT = 1 << 28


class VectorWeights:
    """`weight` [K,3,D] is for the word before, the word and the word after; a classifier's is [K,1,D].

    It shares its memory with `weight`, and so follows changes to it. Threads may share it.
    """

    def __init__(self, table: Array, weight: Array) -> None:
        self._table, self._weight = table, weight
        self._width = weight.shape[0] * weight.shape[1]
        self._kept: tuple[Array, Array, Array] | None = None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_kept": None}

    def scores(self, rows: Rows, chunk: Chunk) -> Array:
        """Return [N,K] for the chunk's tokens, whose vectors are the weighted sums of these `rows` of the table."""
        by_row, indices = self._scores_of_rows(rows.indices)
        nothing = np.zeros(self._width, by_row.dtype)
        scores = multiply((rows.offsets, indices, rows.values), by_row, NO_PAIRS, NO_PAIRS, nothing)
        if not chunk.sequences:
            return scores
        size, offsets = len(self._weight), np.array(chunk.offsets)
        for_next, own, for_previous = scores[:, :size], scores[:, size:-size], scores[:, -size:]
        for_previous[offsets[offsets < len(scores)]] = for_next[offsets[offsets > 0] - 1] = 0
        total = own.copy()
        total[1:] += for_next[:-1]
        total[:-1] += for_previous[1:]
        return total

    def _scores_of_rows(self, indices: Array) -> tuple[Array, Array]:
        """A table of scores, and the place in it of each of these rows."""
        if len(self._table) * self._width > _MOST_KEPT:
            used, places = np.unique(indices, return_inverse=True)
            return self._project(used), places.astype(np.int32)
        kept, count = self._kept, len(self._table)
        if kept is None or not np.array_equal(kept[0], self._weight):
            unset = np.zeros((count, self._width), self._weight.dtype)
            kept = self._kept = self._weight.copy(), unset, np.ones(count, bool)
        _, scores, missing = kept
        if (is_new := missing[indices]).any():  # Threads that race here write the same scores, before the flags.
            new = np.unique(indices[is_new])
            scores[new] = self._project(new)
            missing[new] = False
        return scores, indices

    def _project(self, rows: Array) -> Array:
        weight = self._weight.transpose(1, 0, 2).reshape(self._width, -1)
        scores: Array = self._table[rows].astype(weight.dtype) @ weight.T
        return scores
