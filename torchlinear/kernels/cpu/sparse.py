"""The sparse product and its transpose in Numba. kernels/sparse_reference.py defines the results and the arguments.

With all pairs, a row's scores are a sum of rows of the weight table, held in vector registers.

With listed pairs, a few attributes have weights for most outputs and make up most entries, while most attributes have
one or two weights. A loop over each attribute's pairs mispredicts a branch at nearly every entry, so it serves only
small inputs. Larger ones get a `_Plan`: the *wide* attributes are summed through a small dense table, as above, and the
others are written out as one flat list of (weight, cell of the scores). Making a plan costs about two products, and
the caller's `memo` keeps it for the next.
"""

import math
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchlinear.compiler import helper, jit
from torchlinear.kernels.cpu.lanes import LINE_BYTES, blank, lane_count, load, load_some, store, store_some
from torchlinear.kernels.cpu.threads import run_parts, split_rows

Array = NDArray[Any]
Rows = tuple[Array, Array, Array | None]  # offsets, indices, values
Moves = tuple[Array, Array, Array | None]  # each is a pair, a cell of a matrix, and a factor

_FEWEST_PLANNED_ENTRIES = 4096
# An attribute with more pairs than this, and than an eighth of the outputs, is wide.
_NARROW = 4
# An unsigned index spares Numba's test for counting from the end.
_U = np.uint64


class _Plan(NamedTuple):
    """How one thread multiplies its rows by listed pairs."""

    wide: Rows  # the entries of wide attributes, as rows of the table
    table_shape: tuple[int, int]
    to_table: Moves
    to_scores: Moves


def supports(operand: Tensor) -> bool:
    """Whether these kernels serve a weight, or scores, of this device and dtype."""
    return operand.is_cpu and operand.dtype in (torch.float32, torch.float64)


def product(
    weight: Tensor,
    offsets: Tensor,
    indices: Tensor,
    values: Tensor | None,
    pair_offsets: Tensor | None,
    pair_outputs: Tensor | None,
    num_attributes: int,
    num_outputs: int,
    *,
    memo: dict[str, Any] | None = None,
) -> Tensor:
    """Return the scores [N,O] of rows (offsets [N+1], indices [E], values [E]) under weight [A,O] or [P].

    `memo` is a dict that belongs to these rows, in which what speeds up their next product may be left.
    """
    rows, weights = _rows(offsets, indices, values), weight.numpy(force=True)
    result = weight.new_empty(len(rows[0]) - 1, num_outputs)
    scores, bounds = result.numpy(), split_rows(rows[0], _cost(rows, num_outputs))
    plans = _plans(rows, bounds, pair_offsets, pair_outputs, scores, memo)
    pairs = None if pair_offsets is None or pair_outputs is None else (pair_offsets.numpy(), pair_outputs.numpy())

    def run(part: int, start: int, stop: int) -> None:
        own = scores[start:stop]
        if plans is None:
            multiply(_cut(rows, start, stop), weights, pairs, own)
        else:
            plan = plans[part]
            table = _aligned_zeros(plan.table_shape, weights.dtype)
            _scatter(*plan.to_table, weights, table.ravel())
            _sum_table_rows(_tile(own), *plan.wide, table, own)
            _scatter(*plan.to_scores, weights, own.ravel())

    run_parts(run, bounds)
    return result


def multiply(rows: Rows, weights: Array, pairs: tuple[Array, Array] | None, scores: Array) -> None:
    """Write the `scores` [N,O] of some rows on this thread, with no plan. `pairs` is their offsets and outputs."""
    if pairs is None:
        _sum_table_rows(_tile(scores), *rows, weights, scores)
    else:
        _sum_pairs(*rows, *pairs, weights, scores)


def transposed(
    scores: Tensor,
    offsets: Tensor,
    indices: Tensor,
    values: Tensor | None,
    pair_offsets: Tensor | None,
    pair_outputs: Tensor | None,
    num_attributes: int,
    num_outputs: int,
    *,
    memo: dict[str, Any] | None = None,
    total: Tensor | None = None,
) -> Tensor:
    """Return the gradient, [A,O] or [P], of `sum(product(weight) * scores)`, added to a contiguous `total` if given."""
    if total is None:
        total = scores.new_zeros((num_attributes, num_outputs) if pair_outputs is None else pair_outputs.shape)
    rows, source = _rows(offsets, indices, values), scores.numpy(force=True)
    cost = _cost(rows, num_outputs)
    bounds = split_rows(rows[0], cost)
    plans = _plans(rows, bounds, pair_offsets, pair_outputs, source, memo)
    # Each further thread sums into its own copy of the gradient, to be cleared and added: use as many as that repays.
    share = math.ceil((len(bounds) - 1) / (1 + 2 * cost // max(1, total.numel())))
    groups = [*range(0, len(bounds) - 1, share), len(bounds) - 1]
    sums = [total, *(torch.empty_like(total) for _ in groups[2:])]

    def run(group: int, first: int, last: int) -> None:
        gradient = sums[group].numpy(force=True)
        if group > 0:
            gradient.fill(0)
        for part in range(first, last):
            own, own_rows = source[bounds[part] : bounds[part + 1]], _cut(rows, bounds[part], bounds[part + 1])
            if pair_offsets is None or pair_outputs is None:
                _add_to_table_rows(_tile(own), *own_rows, own, gradient)
            elif plans is None:
                _add_to_pairs(*own_rows, pair_offsets.numpy(), pair_outputs.numpy(), own, gradient)
            else:
                plan = plans[part]
                table = _aligned_zeros(plan.table_shape, gradient.dtype)
                _add_to_table_rows(_tile(own), *plan.wide, own, table)
                for (pairs, cells, factors), matrix in (plan.to_table, table), (plan.to_scores, own):
                    _scatter(cells, pairs, factors, matrix.ravel(), gradient)

    run_parts(run, groups)
    for other in sums[1:]:
        total += other
    return total


def _rows(offsets: Tensor, indices: Tensor, values: Tensor | None) -> Rows:
    return offsets.numpy(), indices.numpy(), None if values is None else values.numpy()


def _cut(rows: Rows, start: int, stop: int) -> Rows:
    return rows[0][start : stop + 1], rows[1], rows[2]


def _cost(rows: Rows, num_outputs: int) -> float:
    return len(rows[1]) * (2 + num_outputs / 32)


def _tile(scores: Array) -> tuple[int, ...]:
    """One cache line of outputs at a time if that is all of them, or else two."""
    return (0,) if scores.shape[1] * scores.itemsize <= LINE_BYTES else (0, 0)


def _aligned_zeros(shape: tuple[int, int], dtype: np.dtype[Any]) -> Array:
    size = shape[0] * shape[1]
    memory = np.zeros(size + LINE_BYTES, dtype)
    skip = -memory.ctypes.data % LINE_BYTES // dtype.itemsize
    return memory[skip : skip + size].reshape(shape)


def _plans(
    rows: Rows,
    bounds: list[int],
    pair_offsets: Tensor | None,
    pair_outputs: Tensor | None,
    scores: Array,
    memo: dict[str, Any] | None,
) -> dict[int, _Plan] | None:
    """A plan for each part of the rows, or None if they are not worth one or too many for its 32-bit cells."""
    if pair_offsets is None or pair_outputs is None or len(rows[1]) < _FEWEST_PLANNED_ENTRIES:
        return None
    num_outputs, line = scores.shape[1], LINE_BYTES // scores.itemsize
    if max(scores.size, len(pair_outputs) * line) >= 2**32:
        return None
    # The memo holds on to the tensors, so that no others can take their ids.
    pairs = pair_offsets, pair_outputs
    key = bounds, scores.shape, scores.dtype, [(id(part), part.is_inference() or part._version) for part in pairs]
    kept = None if memo is None else memo.get("plans")
    if kept is not None and kept[0] == key:
        return cast(dict[int, _Plan], kept[1])
    plans: dict[int, _Plan] = {}
    width = math.ceil(num_outputs / line) * line
    shift = max(_NARROW, num_outputs // 8).bit_length() - 1

    def run(part: int, start: int, stop: int) -> None:
        (offsets, indices, values), firsts, outputs = _cut(rows, start, stop), pairs[0].numpy(), pairs[1].numpy()
        given = np.empty(0, scores.dtype) if values is None else values
        wide, narrow = _split(offsets, indices, given, firsts, outputs, num_outputs, shift)
        if values is None:
            wide, narrow = (*wide[:2], None), (*narrow[:2], None)
        height, table_pairs, table_cells = _tabulate(wide[1], firsts, outputs, width, shift)
        plans[part] = _Plan(wide, (height, width), (table_pairs, table_cells, None), narrow)

    run_parts(run, bounds)
    if memo is not None:
        memo["plans"] = key, plans, pairs
    return plans


@jit
def _split(
    offsets: Array,
    indices: Array,
    values: Array,
    pair_offsets: Array,
    pair_outputs: Array,
    num_outputs: int,
    shift: int,
) -> tuple[Rows, Moves]:
    """Separate the entries whose attribute has more than 2 ** shift pairs from the pairs of the others.

    Every entry is written to both lists, and the end of only one moves on, so that no branch depends on the attribute.
    `values` is empty for ones, and then so are those returned.
    """
    most, valued = 1 << shift, values.size > 0
    num_wide = num_narrow = 0
    for entry in range(offsets[0], offsets[-1]):
        attribute = _U(indices[_U(entry)])
        count = pair_offsets[attribute + _U(1)] - pair_offsets[attribute]
        num_wide += count > most
        num_narrow += count * (count <= most)
    wide_offsets, attributes = np.zeros(len(offsets), np.int64), np.empty(num_wide + 1, np.int32)
    pairs, cells = np.empty(num_narrow + _NARROW, np.uint32), np.empty(num_narrow + _NARROW, np.uint32)
    wide_values, factors = np.empty(valued * len(attributes), values.dtype), np.empty(valued * len(pairs), values.dtype)
    num_wide = num_narrow = 0
    for row in range(len(offsets) - 1):
        cell = row * num_outputs
        for entry in range(offsets[row], offsets[row + 1]):
            attribute = _U(indices[_U(entry)])
            first = pair_offsets[attribute]
            count = pair_offsets[attribute + _U(1)] - first
            attributes[_U(num_wide)] = attribute
            if valued:
                wide_values[_U(num_wide)] = values[_U(entry)]
            num_wide += count > most
            end = num_narrow + count * (count <= most)
            while True:
                for step in range(_NARROW):
                    pairs[_U(num_narrow + step)], cells[_U(num_narrow + step)] = first + step, cell
                if valued:
                    for step in range(_NARROW):
                        factors[_U(num_narrow + step)] = values[_U(entry)]
                first, num_narrow = first + _NARROW, num_narrow + _NARROW
                if num_narrow >= end:
                    break
            num_narrow = end
        wide_offsets[row + 1] = num_wide
    for move in range(num_narrow):
        cells[move] += pair_outputs[pairs[move]]
    return (wide_offsets, attributes[:num_wide], wide_values), (pairs[:num_narrow], cells[:num_narrow], factors)


@jit
def _tabulate(
    wide: Array, pair_offsets: Array, pair_outputs: Array, width: int, shift: int
) -> tuple[int, Array, Array]:
    """Replace each attribute in `wide` by its row of the table. Return the table's height, pairs and cells."""
    # Wide attributes have more than 2 ** shift pairs, so no two share `first pair >> shift`.
    known = np.zeros((len(pair_outputs) >> shift) + 1, np.int32)
    attributes = np.empty(min(len(wide), len(known)), np.int32)
    height = size = 0
    for item in range(len(wide)):
        attribute = wide[item]
        key = _U(pair_offsets[_U(attribute)] >> shift)
        if known[key] == 0:
            attributes[height] = attribute
            size += pair_offsets[attribute + 1] - pair_offsets[attribute]
            height += 1
            known[key] = height
        wide[item] = known[key] - 1
    pairs, cells = np.empty(size, np.uint32), np.empty(size, np.uint32)
    move = 0
    for slot in range(height):
        for pair in range(pair_offsets[attributes[slot]], pair_offsets[attributes[slot] + 1]):
            pairs[move], cells[move] = pair, slot * width + pair_outputs[pair]
            move += 1
    return height, pairs, cells


@helper
def _times(term: Any, values: Array | None, entry: int) -> Any:
    if values is None:
        return term
    return term * values[_U(entry)]


@jit
def _scatter(sources: Array, targets: Array, factors: Array | None, source: Array, target: Array) -> None:
    for move in range(len(sources)):
        target[targets[move]] += _times(source[sources[move]], factors, move)


@helper
def _roomy_rows(matrix: Array, column: int, lanes: int) -> int:
    """How many first rows have `lanes` elements from `column` on, counting those of the rows that follow.

    There a whole vector can be moved. Moving part of one takes up to ten times as long on processors without AVX-512.
    """
    return int((matrix.size - column - lanes) // matrix.shape[1] + 1)


@jit
def _sum_table_rows(
    tile: tuple[int, ...], offsets: Array, indices: Array, values: Array | None, table: Array, scores: Array
) -> None:
    """Lanes past the end of a row hold nonsense, which goes to rows of `scores` that are written later."""
    zero = blank(scores, tile)
    last = (scores.shape[1] - 1) // lane_count(zero) * lane_count(zero)
    readable, writable = _roomy_rows(table, last, lane_count(zero)), _roomy_rows(scores, last, lane_count(zero))
    for row in range(len(scores)):
        for column in range(0, scores.shape[1], lane_count(zero)):
            sums, count = zero, table.shape[1] - column
            for entry in range(offsets[row], offsets[row + 1]):
                place = indices[_U(entry)], column
                line = load(zero, table, place) if place[0] < readable else load_some(zero, table, place, count)
                sums += _times(line, values, entry)
            if row < writable:
                store(scores, (row, column), sums)
            else:
                store_some(scores, (row, column), sums, scores.shape[1] - column)


@jit
def _add_to_table_rows(
    tile: tuple[int, ...], offsets: Array, indices: Array, values: Array | None, scores: Array, table: Array
) -> None:
    """Lanes past the end of a row hold zeros, which are added to the rows of `table` that follow."""
    zero = blank(scores, tile)
    writable = _roomy_rows(table, (scores.shape[1] - 1) // lane_count(zero) * lane_count(zero), lane_count(zero))
    for row in range(len(scores)):
        for column in range(0, scores.shape[1], lane_count(zero)):
            line, count = load_some(zero, scores, (row, column), scores.shape[1] - column), table.shape[1] - column
            for entry in range(offsets[row], offsets[row + 1]):
                place, term = (indices[_U(entry)], column), _times(line, values, entry)
                if place[0] < writable:
                    store(table, place, load(zero, table, place) + term)
                else:
                    store_some(table, place, load_some(zero, table, place, count) + term, count)


@jit
def _sum_pairs(
    offsets: Array, indices: Array, values: Array | None, firsts: Array, outputs: Array, weight: Array, scores: Array
) -> None:
    for row in range(len(scores)):
        for output in range(scores.shape[1]):
            scores[row, output] = 0
        for entry in range(offsets[row], offsets[row + 1]):
            for pair in range(firsts[indices[entry]], firsts[indices[entry] + 1]):
                scores[row, _U(outputs[_U(pair)])] += _times(weight[_U(pair)], values, entry)


@jit
def _add_to_pairs(
    offsets: Array, indices: Array, values: Array | None, firsts: Array, outputs: Array, scores: Array, gradient: Array
) -> None:
    for row in range(len(scores)):
        for entry in range(offsets[row], offsets[row + 1]):
            for pair in range(firsts[indices[entry]], firsts[indices[entry] + 1]):
                gradient[_U(pair)] += _times(scores[row, _U(outputs[_U(pair)])], values, entry)
