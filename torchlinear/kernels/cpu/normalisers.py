"""Fold a MEMM's local normalisers into its scores, as `kernels.local.local_scores` defines it.

    normaliser_t(history) = log sum_k exp(scores_t(k) - peak) * exp(transitions(history, k) - best) + best

For plain scores that is a matrix product. A sum so small that underflow could have changed it (see `scaled`) is
redone in log space, as all are for paired scores.
"""

import math
from typing import NamedTuple

import numpy as np

from torchlinear.compiler import empty, helper, integer, jit_unexpanded
from torchlinear.kernels.cpu.batch import Array, Batch, find_rows, most_rows, padded, token_peak
from torchlinear.kernels.cpu.exponential import exp, log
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
    store_some,
    total,
    where,
)
from torchlinear.kernels.cpu.local_loss import TILE, fill_closings
from torchlinear.kernels.cpu.scaled import floor_of

# This many tokens share each read of the table.
_TOGETHER = 4


class Workspace(NamedTuple):
    """One thread's buffers. A history is one of A earlier labels (1 at order 1) and a last one.

    W is K, rounded up to whole vectors of L lanes.
    """

    table: Array  # [(earlier,W/L,k),L]: the exponentiated transitions, with L last labels along a row
    best: Array  # [A,W]: each history's largest transition
    closings: Array  # [2,W]: what `fill_closings` gives
    centred: Array  # [T,W]: the scores less their peaks
    powers: Array  # [T+3,W]: their exponentials
    sums: Array  # [T+3,L]: the peaks, and then the products with one vector of last labels
    rows: Array  # [T]


@jit_unexpanded
def fold(part: int, start: int, stop: int, batch: Batch, result: Array) -> None:
    """Write the live rows of `result` [N,A,K] for the sequences from `start` to `stop`."""
    like, (_, earlier, size), zero = batch.transitions, result.shape, blank(result, TILE)
    width, longest = padded(size, zero), most_rows(batch, start, stop)
    work = Workspace(
        empty((earlier * size * width // lane_count(zero), lane_count(zero)), like.dtype),
        empty((earlier, width), like.dtype),
        empty((2, width), like.dtype),
        empty((longest, width), like.dtype),
        empty((longest + _TOGETHER - 1, width), like.dtype),
        empty((longest + _TOGETHER - 1, lane_count(zero)), like.dtype),
        empty(longest, np.int64),
    )
    fill_closings(batch, work.closings[0], work.closings[1])
    _fill_table(zero, like, work)
    for sequence in range(start, stop):
        length = find_rows(batch, sequence, work.rows)
        if length:
            _centre(zero, batch.scores, work, length)
            opening = _normaliser(zero, like, work.centred[0], len(like) - 1)
            for label in range(size):
                work.centred[0, label] -= opening
            for oldest in range(earlier):
                for column in range(0, size, lane_count(zero)):
                    _multiply(zero, work, length, _table_row(zero, work, size, oldest, column), size)
                    _fold_column(zero, like, work, length, oldest, column, result)


@jit_unexpanded
def fold_paired(part: int, start: int, stop: int, batch: Batch, result: Array) -> None:
    """Like `fold`, for paired scores: `result` is [N,K+1,K]."""
    table, size, zero = batch.transitions, result.shape[2], blank(result, TILE)
    rows, closings = empty(most_rows(batch, start, stop), np.int64), empty((2, size), table.dtype)
    fill_closings(batch, closings[0], closings[1])
    for sequence in range(start, stop):
        length = find_rows(batch, sequence, rows)
        for step in range(length):
            scores, centred = batch.scores[rows[step]], result[rows[step]]
            peak, closing = token_peak(zero, batch, rows[step], step), closings[integer(step == length - 1)]
            for previous in range(size if step == 0 else 0, size + (step == 0)):
                for label in range(size):
                    score = scores[previous, label]
                    centred[previous, label] = score - peak + closing[label] if score < math.inf else math.nan
            if step == 0:
                opening = _normaliser(zero, table, centred[size], len(table) - 1)
                for label in range(size):
                    centred[size, label] -= opening
                continue
            for last in range(size):
                normaliser = 0.0
                for oldest in range(size + 1):
                    if batch.order == 2 or oldest == 0:
                        normaliser = _normaliser(zero, table, centred[last], oldest * (size + 1) + last)
                    result[rows[step - 1], oldest, last] -= normaliser


@helper
def _table_row(zero: Lanes, work: Workspace, size: int, oldest: int, column: int) -> int:
    """Where the K rows of `table` for one vector of last labels begin."""
    row: int = (oldest * work.best.shape[1] + column) // lane_count(zero) * size
    return row


@helper
def _fill_table(zero: Lanes, transitions: Array, work: Workspace) -> None:
    size = transitions.shape[1] - 1
    for oldest in range(len(work.best)):
        for column in range(0, size, lane_count(zero)):
            table, high = work.table[_table_row(zero, work, size, oldest, column) :], fill(zero, -math.inf)
            for last in range(column, column + lane_count(zero)):
                history = oldest * (size + 1) + last
                for label in range(size):
                    table[label, last - column] = transitions[history, label] if last < size else -math.inf
            for label in range(size):
                high = maximum(high, load(zero, table, (label, 0)))
            store(work.best, (oldest, column), high)
            for label in range(size):
                store(table, (label, 0), exp(load(zero, table, (label, 0)) - where(high > -math.inf, high, 0.0)))


@helper
def _centre(zero: Lanes, scores: Array, work: Workspace, length: int) -> None:
    """Fill in `centred` and `powers`. A score that is NaN or +inf becomes NaN."""
    size, lowest = scores.shape[2], fill(zero, -math.inf)
    for step in range(length):
        high, closing = lowest, step == length - 1
        for column in range(0, size, lane_count(zero)):
            values = load_some(lowest, scores, (work.rows[step], 0, column), size - column)
            values += load(zero, work.closings, (closing, column))
            high = maximum(high, values)
            store(work.centred, (step, column), values)
        peak = largest(high)
        work.sums[step, 0] = peak if peak > -math.inf else 0
    # With the peaks found first, no token's exponentials wait for its maximum.
    for step in range(length):
        for column in range(0, size, lane_count(zero)):
            values = load(zero, work.centred, (step, column)) - repeat(zero, work.sums, (step, 0))
            store(work.centred, (step, column), values)
            store(work.powers, (step, column), exp(values))
    for step in range(length, length + _TOGETHER - 1):
        for column in range(0, size, lane_count(zero)):
            store(work.powers, (step, column), zero)


@helper
def _normaliser(zero: Lanes, transitions: Array, scores: Array, history: int) -> float:
    """One normaliser, in log space. A history that no label may follow is on no legal path, and gets 0."""
    size, lowest, top, mass = transitions.shape[1] - 1, fill(zero, -math.inf), total(zero), zero
    for adding in range(2):
        high = lowest
        for column in range(0, size, lane_count(zero)):
            logits = load_some(lowest, scores, (column,), size - column)
            logits += load_some(lowest, transitions, (history, column), size - column)
            high = maximum(high, logits)
            if adding:
                mass += exp(logits - top)
        top = largest(high)
        if top == -math.inf:
            return 0.0
    return float(top + math.log(total(mass)))


@helper
def _multiply(zero: Lanes, work: Workspace, length: int, row: int, size: int) -> None:
    """Fill in `sums`, from the second token on, with the K rows of `table` from `row`."""
    for step in range(1, length, _TOGETHER):
        first = second = third = fourth = zero
        for label in range(size):
            weights = load(zero, work.table, (row + label, 0))
            first += weights * repeat(zero, work.powers, (step, label))
            second += weights * repeat(zero, work.powers, (step + 1, label))
            third += weights * repeat(zero, work.powers, (step + 2, label))
            fourth += weights * repeat(zero, work.powers, (step + 3, label))
        store(work.sums, (step, 0), first)
        store(work.sums, (step + 1, 0), second)
        store(work.sums, (step + 2, 0), third)
        store(work.sums, (step + 3, 0), fourth)


@helper
def _fold_column(
    zero: Lanes, transitions: Array, work: Workspace, length: int, oldest: int, column: int, result: Array
) -> None:
    """Write one vector of each token's result: its scores, less the next token's normalisers."""
    size, floor, best = result.shape[2], floor_of(result), load(zero, work.best, (oldest, column))
    weak = 0
    for step in range(length):
        values = load(zero, work.centred, (step, column))
        if step + 1 < length:
            sums = load(zero, work.sums, (step + 1, 0))
            values -= where(best > -math.inf, log(sums) + best, 0.0)
            weak |= flag_bits((best > -math.inf) & (sums < floor))
        store_some(result, (work.rows[step], oldest, column), values, size - column)
    # This has a loop of its own, since a call in the loop above would push its vectors out of the registers.
    while weak:
        lane = lowest_bit(weak)
        for step in range(1, length):
            if work.sums[step, lane] < floor:
                exact = _normaliser(zero, transitions, work.centred[step], oldest * (size + 1) + column + lane)
                result[work.rows[step - 1], oldest, column + lane] = work.centred[step - 1, column + lane] - exact
        weak &= weak - 1
