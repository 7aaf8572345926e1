"""The sparse product for prediction, on NumPy arrays: it needs no plan, and adds values up in float64.

N rows, A attributes, O outputs, P pairs.
"""

import numpy as np

from torchlinear.compiler import jit
from torchlinear.kernels.cpu.batch import Array
from torchlinear.kernels.cpu.threads import run_parts, split_rows

NO_PAIRS = np.empty(0, np.int32)
_NO_VALUES = np.empty(0, np.float32)
# The most frequent attributes come first and have weights for most outputs. For many rows they get a dense table.
_MOST_DENSE_CELLS = 1 << 15
_ENTRIES_PER_DENSE_ROW = 64
_NANOSECONDS_PER_ENTRY = 10


def multiply(
    rows: tuple[Array, Array, Array | None], weight: Array, pair_offsets: Array, pair_outputs: Array, bias: Array
) -> Array:
    """Return the scores [N,O] of rows (offsets, indices, values), under `weight` [A,O] or [P] and `bias` [O].

    A large value times its weight may cancel against the bias, so both are added before the result is rounded.
    """
    (offsets, indices, values), size = rows, len(bias)
    scores = np.empty((len(offsets) - 1, size), weight.dtype)
    if weight.ndim == 2:
        dense = weight
    else:
        count = min(len(pair_offsets) - 1, len(indices) // _ENTRIES_PER_DENSE_ROW, _MOST_DENSE_CELLS // size)
        dense = np.zeros((count, size), weight.dtype)
        if count > 16:
            ends = pair_offsets[: count + 1]
            dense[np.arange(count).repeat(np.diff(ends)), pair_outputs[: ends[-1]]] = weight[: ends[-1]]
        else:
            dense = dense[:0]
    bounds = split_rows(offsets, _NANOSECONDS_PER_ENTRY * len(indices))
    values = _NO_VALUES if values is None else values
    run_parts(
        _add_up, bounds, offsets, indices, values, dense, weight.ravel(), pair_offsets, pair_outputs, bias, scores
    )
    return scores


@jit
def _add_up(
    part: int,
    start: int,
    stop: int,
    offsets: Array,
    indices: Array,
    values: Array,
    dense: Array,
    weights: Array,
    pair_offsets: Array,
    pair_outputs: Array,
    bias: Array,
    scores: Array,
) -> None:
    total = np.empty(len(bias))
    for row in range(start, stop):
        for output in range(len(bias)):
            total[output] = bias[output]
        for entry in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
            attribute, value = np.uint64(indices[entry]), np.float64(values[entry]) if len(values) else 1.0
            if attribute < np.uint64(len(dense)):
                for output in range(len(bias)):
                    total[output] += value * dense[attribute, output]
            else:
                for pair in range(
                    np.uint64(pair_offsets[attribute]), np.uint64(pair_offsets[attribute + np.uint64(1)])
                ):
                    total[np.uint64(pair_outputs[pair])] += value * weights[pair]
        for output in range(len(bias)):
            scores[row, output] = total[output]
