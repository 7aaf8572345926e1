"""The best path of a first-order chain with plain scores (Viterbi 1967).

    best_t(j) = scores_t(j) + max_i (best_t-1(i) + transitions(i, j))

The sweep keeps no back-pointers, which would double its cost. Going back, the one that is needed is found again.
"""

import math

import numpy as np

from torchlinear.compiler import empty, helper, jit_unexpanded
from torchlinear.kernels.cpu.batch import (
    FAR,
    IGNORE,
    Array,
    Batch,
    Tile,
    find_rows,
    most_rows,
    padded,
    top_transition,
    zigzag,
)
from torchlinear.kernels.cpu.lanes import (
    Lanes,
    blank,
    fill,
    flag_bits,
    lane_count,
    largest,
    load,
    load_some,
    lowest_bit,
    maximum,
    repeat,
    store,
    total,
    where,
)


@jit_unexpanded
def decode(part: int, start: int, stop: int, batch: Batch, paths: Array, totals: Array, tile: Tile) -> None:
    """Write the labels `paths` [N] and scores `totals` [B] of the sequences from `start` to `stop`."""
    like, size = batch.transitions, batch.scores.shape[2]
    zero = blank(like, tile)
    width, longest = padded(size, zero), most_rows(batch, start, stop)
    table, transposed = empty((size + 1, width), like.dtype), empty((size + 1, width), like.dtype)
    best, rows = empty((longest, width), like.dtype), empty(longest, np.int64)
    _fill_tables(zero, like, table, transposed)
    sound = top_transition(zero, batch) < math.inf
    for sequence in range(start, stop):
        for row in range(batch.offsets[sequence], batch.offsets[sequence + 1]):
            paths[row] = IGNORE
        length, score = find_rows(batch, sequence, rows), 0.0
        if length:
            score = _forward(zero, batch, table, rows, length, best) if sound else math.nan
        label = size
        for step in range(length - 1, -1, -1):
            if not math.isfinite(score):
                break
            label, top = _best_source(zero, best, step, transposed, label)
            if step == length - 1:
                score += top
            if top > -math.inf:
                paths[rows[step]] = label
        totals[sequence] = score


@helper
def _fill_tables(zero: Lanes, transitions: Array, table: Array, transposed: Array) -> None:
    """Both are [K+1,W], padded with -inf. Row K holds the start in `table`, and the stop in `transposed`."""
    size, lowest = len(transitions) - 1, fill(zero, -math.inf)
    for label in range(size + 1):
        for column in range(0, size, lane_count(zero)):
            store(table, (label, column), load_some(lowest, transitions, (label, column), size - column))
            store(transposed, (label, column), lowest)
        for previous in range(size):
            transposed[label, previous] = transitions[previous, label]


@helper
def _max_product(zero: Lanes, best: Array, step: int, table: Array, column: int) -> Lanes:
    """One vector of max_i (best[step,i] + table[i,:]). Two maxima, so that one need not wait for the other."""
    even = odd = fill(zero, -math.inf)
    # With K odd, the last pair has the start's row, and the padding of `best` turns that to -inf.
    pairs = len(table) >> 1
    label, stride = zigzag(0, 2 * pairs - 2, step), -2 if step & 1 else 2
    for _ in range(pairs):
        even = maximum(even, load(zero, table, (label, column)) + repeat(zero, best, (step, label)))
        odd = maximum(odd, load(zero, table, (label + 1, column)) + repeat(zero, best, (step, label + 1)))
        label += stride
    return maximum(even, odd)


@helper
def _forward(zero: Lanes, batch: Batch, table: Array, rows: Array, length: int, best: Array) -> float:
    """Fill `best`, recentred at each step, and return what was subtracted: NaN if a score is NaN or +inf."""
    size, lowest = batch.scores.shape[2], fill(zero, -math.inf)
    faults, subtracted = zero, 0.0
    shift = top = total(zero)
    for step in range(length):
        high = lowest
        for column in range(0, size, lane_count(zero)):
            scores = load_some(lowest, batch.scores, (rows[step], 0, column), size - column)
            faults += where(scores < math.inf, zero, math.nan)
            high = maximum(high, scores)
        peak = largest(high)
        for attempt in range(2):
            high = lowest
            for offset in range(0, size, lane_count(zero)):
                column = zigzag(offset, table.shape[1] - lane_count(zero), step)
                inflow = (
                    _max_product(zero, best, step - 1, table, column) if step else load(zero, table, (size, column))
                )
                scores = load_some(lowest, batch.scores, (rows[step], 0, column), size - column)
                values = inflow - shift + where(scores > -math.inf, scores - peak, lowest)
                high = maximum(high, values)
                store(best, (step, column), values)
            # This maximum is not needed until the next step's product is done, so the two overlap.
            top = largest(high)
            if attempt or not -math.inf < top < -FAR:
                break
            peak += top
        subtracted += np.float64(shift) + peak
        shift = top
    return float(subtracted + total(faults))


@helper
def _best_source(zero: Lanes, best: Array, step: int, transposed: Array, label: int) -> tuple[int, float]:
    """The lowest label at `step` that is best before `label`, and its score."""
    choice, top = 0, -math.inf
    for column in range(0, best.shape[1], lane_count(zero)):
        values = load(zero, best, (step, column)) + load(zero, transposed, (label, column))
        high = largest(values)
        if high > top:
            choice, top = column + lowest_bit(flag_bits(values == high)), high
    return choice, top
