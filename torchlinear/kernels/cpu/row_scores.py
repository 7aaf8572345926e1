"""The sparse product for prediction, on NumPy arrays: it needs no plan, and adds values up in float64.

N rows, A attributes, O outputs, P pairs.
"""

import numpy as np

from torchlinear.compiler import empty, helper, integer, jit_unexpanded
from torchlinear.kernels.cpu.batch import Array
from torchlinear.kernels.cpu.lanes import LINE_BYTES, blank, load, load_some, store, store_some
from torchlinear.kernels.cpu.threads import run_parts, split_rows

NO_PAIRS = np.empty(0, np.int32)
_NO_VALUES = np.empty(0, np.float32)
_NOT_SHARED = np.zeros(1, np.int64), np.empty(0, np.int32)
# The most frequent attributes come first and have weights for most outputs. For many rows they get a dense table.
_MOST_CELLS = 1 << 15
_ENTRIES_PER_DENSE_ROW = 64
# With more outputs, adding a whole row of sums takes longer than adding the few weights that it came from.
_MOST_SHARED_OUTPUTS = 128
_NANOSECONDS_PER_ENTRY = 10
_LANES = LINE_BYTES // 8


def multiply(
    rows: tuple[Array, Array, Array | None],
    weight: Array,
    pair_offsets: Array,
    pair_outputs: Array,
    bias: Array,
    shared: tuple[Array, Array] | None = None,
) -> Array:
    """Return the scores [N,O] of rows (offsets, indices, values), under `weight` [A,O] or [P] and `bias` [O].

    An index A + j stands for list j of `shared` (offsets, indices), whose scores are added up only once.
    A large value times its weight may cancel against the bias, so both are added before the result is rounded.
    """
    (offsets, indices, values), size = rows, len(bias)
    scores = np.empty((len(offsets) - 1, size), weight.dtype)
    bounds = split_rows(offsets, _NANOSECONDS_PER_ENTRY * len(indices))
    entries = offsets, indices, _NO_VALUES if values is None else values, *(shared or _NOT_SHARED)
    run_parts(_add_up, bounds, *entries, weight.ravel(), pair_offsets, pair_outputs, bias, scores)
    return scores


@jit_unexpanded
def _add_up(
    part: int,
    start: int,
    stop: int,
    offsets: Array,
    indices: Array,
    values: Array,
    shared_offsets: Array,
    shared_indices: Array,
    weights: Array,
    pair_offsets: Array,
    pair_outputs: Array,
    bias: Array,
    scores: Array,
) -> None:
    size, listed = len(bias), len(pair_offsets) > 0
    num_attributes = len(pair_offsets) - 1 if listed else len(weights) // size
    width = -(-size // _LANES) * _LANES
    num_dense = min(num_attributes, (offsets[stop] - offsets[start]) // _ENTRIES_PER_DENSE_ROW, _MOST_CELLS // width)
    num_dense, num_kept = num_dense * listed, (len(shared_offsets) - 1) * (size <= _MOST_SHARED_OUTPUTS)
    # The most frequent attributes' weights, the sums of the shared lists once they are `ready`, and the row's total.
    sums, ready = empty((num_dense + num_kept + 1, width), np.float64), empty(num_kept, np.bool_)
    model, zero, total = (weights, pair_offsets, pair_outputs, size), blank(sums, (0,)), num_dense + num_kept
    for attribute in range(num_dense):
        _clear(sums, attribute)
        _add_attribute(sums, attribute, attribute, np.float64(1), model, 0)
    for kept in range(num_kept):
        ready[kept] = False
    longest = 0
    for row in range(start, stop):
        longest = max(longest, offsets[row + 1] - offsets[row])
    places, factors = empty(longest, np.int64), empty(longest, np.float64)
    _clear(sums, total)
    for row in range(start, stop):
        # Single weights go to the total at once. Whole rows of `sums` are listed, and then added up in registers.
        count = 0
        for entry in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
            value = np.float64(values[entry]) if len(values) else np.float64(1)
            index = integer(indices[entry])
            shared = index - num_attributes
            if index < num_dense:
                places[np.uint64(count)], factors[np.uint64(count)] = index, value
                count += 1
            elif shared < 0:
                _add_attribute(sums, total, index, value, model, 0)
            elif not num_kept:
                for member in range(shared_offsets[shared], shared_offsets[shared + 1]):
                    _add_attribute(sums, total, integer(shared_indices[member]), value, model, num_dense)
            else:
                place = num_dense + shared
                if not ready[shared]:
                    ready[shared] = True
                    _clear(sums, place)
                    for member in range(shared_offsets[shared], shared_offsets[shared + 1]):
                        _add_attribute(sums, place, integer(shared_indices[member]), np.float64(1), model, num_dense)
                places[np.uint64(count)], factors[np.uint64(count)] = place, value
                count += 1
        for at in range(0, size, _LANES):
            summed = load_some(zero, bias, (at,), size - at)
            for number in range(np.uint64(count)):
                summed = summed + load(zero, sums, (places[number], at)) * factors[number]
            store_some(scores, (row, at), summed + load(zero, sums, (total, at)), size - at)
            store(sums, (total, at), zero)


@helper
def _add_attribute(
    sums: Array, target: int, attribute: int, value: np.float64, model: tuple[Array, Array, Array, int], num_dense: int
) -> None:
    """Add an attribute's weights, times `value`, to a row of `sums`."""
    weights, pair_offsets, pair_outputs, size = model
    zero = blank(sums, (0,))
    if attribute < num_dense:
        for at in range(0, size, _LANES):
            store(sums, (target, at), load(zero, sums, (target, at)) + load(zero, sums, (attribute, at)) * value)
    elif len(pair_offsets):
        first, end = pair_offsets[np.uint64(attribute)], pair_offsets[np.uint64(attribute + 1)]
        for pair in range(np.uint64(first), np.uint64(end)):
            sums[np.uint64(target), np.uint64(pair_outputs[pair])] += value * weights[pair]
    else:
        for at in range(0, size, _LANES):
            own = load_some(zero, weights, (attribute * size + at,), size - at)
            store(sums, (target, at), load(zero, sums, (target, at)) + own * value)


@helper
def _clear(sums: Array, target: int) -> None:
    for at in range(0, sums.shape[1], _LANES):
        store(sums, (target, at), blank(sums, (0,)))
