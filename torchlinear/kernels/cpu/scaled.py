"""What the three fast sweeps share. They multiply exponentiated scores (Rabiner 1989) instead of adding logarithms.

That is exact until something underflows: a state that is e^-90 behind may be the only way to one that is e^200
ahead. So the forward sweep proves its own accuracy. All its factors are at most 1, hence underflow changes a term of

    incoming(j) = sum_i forward(i) * exp(transition(i, j))

by at most a few times `tiny`, the smallest normal number. If every incoming(j) is at least `floor` = tiny^(2/3), or is
zero because no legal path leads there, each has a relative error under K * tiny^(1/3) from that source, far below
rounding, and by induction so has log Z. The backward sweep carries marginal(j) / incoming(j) <= 1 / floor, so it cannot
overflow, and what underflows in it is a marginal below tiny^(1/3). A sequence that fails the test is left for
`log_space`.
"""

import math
from typing import Any

import numpy as np

from torchlinear.compiler import helper
from torchlinear.kernels.cpu.batch import Array
from torchlinear.kernels.cpu.lanes import Lanes, doubles, flag_bits, lane_count, lane_numbers, load, store, total, where

# Below this loss, log Z - gold would be mostly rounding error, and the loss is computed from `odds` instead.
SMALL_LOSS = 1.0
_FLOOR_32, _FLOOR_64 = (math.pow(np.finfo(kind).tiny, 2 / 3) for kind in (np.float32, np.float64))
# Tokens whose counts are added up in the compute dtype before they go into float64.
_BLOCK = 256


@helper
def floor_of(array: Array) -> float:
    return _FLOOR_32 if array.itemsize == 4 else _FLOOR_64


@helper
def odds(zero: Lanes, forward: Array, row: int, backward: Array, into: int, gold: int) -> Any:
    """The odds against `gold` among the terms forward[row,:] * backward[into,:] of one incoming sum.

    The loss is the sum of log(1 + odds) along the gold path, with no cancellation however small it is.
    """
    others = zero
    for column in range(0, forward.shape[1], lane_count(zero)):
        terms = load(zero, forward, (row, column)) * load(zero, backward, (into, column))
        others += where(lane_numbers(zero) == gold - column, 0.0, terms)
    return np.float64(total(others)) / (forward[row, gold] * backward[into, gold])


@helper
def add_counts(
    zero: Lanes,
    left: Array,
    right: Array,
    picks: Array,
    table: Array,
    weight: float,
    counts: Array,
    first: int,
    gap: int,
) -> None:
    """counts[first + i * gap, j] += weight * table[i,j] * sum over p in `picks` of left[p,i] * right[p,j].

    This is a matrix product, done three rows at a time so that the sums stay in registers.
    """
    last = len(table) - 1
    for begin in range(0, len(picks), _BLOCK):
        block = picks[begin : begin + _BLOCK]
        for column in range(0, right.shape[1], lane_count(zero)):
            for row in range(0, last + 1, 3):
                second, third = row + (row < last), row + 2 * (row + 1 < last)
                upper = middle = lower = zero
                for index in range(len(block)):
                    pick = block[index]
                    values = load(zero, right, (pick, column))
                    upper += values * left[pick, row]
                    middle += values * left[pick, second]
                    lower += values * left[pick, third]
                for target in range(row, last + 1 if last < row + 3 else row + 3):
                    if flag_bits(upper > 0.0):
                        expected = doubles(upper * load(zero, table, (target, column))) * weight
                        place = first + target * gap, column
                        store(counts, place, load(expected, counts, place) + expected)
                    upper, middle = middle, lower
