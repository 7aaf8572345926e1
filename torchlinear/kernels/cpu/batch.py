"""What all chain kernels share: their arguments, the mask rule, the gold path and the reduction.

K is the number of labels, and index K is start or stop. A *history* is the one or two labels before a token, as one
number: `previous`, or `earlier * (K + 1) + previous`. It is a row of the transitions, flattened to [H,K+1].

A token's *peak* is its largest score. Every kernel subtracts it before it adds anything to a score, and keeps the sum
of the peaks apart. So a constant added to all of a token's scores, however large, cannot round away what matters.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchlinear.compiler import helper, jit_unexpanded
from torchlinear.kernels.cpu.lanes import (
    Lanes,
    fill,
    lane_count,
    largest,
    load,
    load_some,
    maximum,
    store,
    store_some,
    total,
    where,
)

Array = NDArray[Any]
Tile = tuple[int, ...]
IGNORE = -100
NONE, SUM, MEAN, TOKEN_MEAN = range(4)
# If the best legal state is this far below the peak, the peak belongs to an illegal one, and another must be chosen.
FAR = 256.0
NO_MASK, NO_LABELS = np.empty(0, np.bool_), np.empty(0, np.int64)


class Batch(NamedTuple):
    """A kernel's inputs. Absent ones are empty, so that one compiled variant serves every combination."""

    scores: Array  # [N,1,K], or paired [N,K+1,K]
    transitions: Array  # [H,K+1]
    offsets: Array  # [B+1]
    mask: Array  # [N]
    labels: Array  # [N]
    order: int


class Results(NamedTuple):
    """What a sweep writes. A sweep takes up only the sequences whose value is NaN, and may leave them so."""

    values: Array  # float64 [B], before weighting
    weights: Array  # float64 [B], the reduction's divisor included
    gradient: Array  # like the scores, zeros at first; empty if gradients are not wanted
    counts: Array  # float64 [parts,H,more than K], zeros at first: each thread's sum of the transitions' gradient
    tables: Array  # [B or 1,H,K+1], zeros at first: that gradient as it is returned; B may be 0 instead
    separate: bool  # whether each sequence has a value and a table of its own


@helper
def padded(size: int, zero: Lanes) -> int:
    """`size` rounded up to whole vectors."""
    lanes: int = lane_count(zero)
    return (size + lanes - 1) // lanes * lanes


@helper
def zigzag(index: int, last: int, step: int) -> int:
    """Count up from 0 at even steps and down from `last` at odd ones.

    When a table does not quite fit in the first-level cache, each step then starts on the part that is still there.
    """
    return last - index if step & 1 else index


@helper
def most_rows(batch: Batch, start: int, stop: int) -> int:
    longest = 0
    for sequence in range(start, stop):
        if batch.offsets[sequence + 1] - batch.offsets[sequence] > longest:
            longest = batch.offsets[sequence + 1] - batch.offsets[sequence]
    return longest


@helper
def is_live(batch: Batch, row: int) -> bool:
    """The one mask rule."""
    return (batch.mask.size == 0 or batch.mask[row]) and (batch.labels.size == 0 or batch.labels[row] != IGNORE)


@helper
def find_rows(batch: Batch, sequence: int, rows: Array) -> int:
    """List the live rows of a sequence in `rows`, and return their number."""
    length = 0
    for row in range(batch.offsets[sequence], batch.offsets[sequence + 1]):
        rows[length] = row
        length += is_live(batch, row)
    return length


@helper
def score_row(batch: Batch, previous: int) -> int:
    """The index on the scores' middle axis for a token that follows the label `previous`."""
    return previous if batch.scores.shape[1] > 1 else 0


@helper
def used_columns(batch: Batch, history: int) -> int:
    """How many entries of a row of the transitions mean something: no stop follows the start, nor a start a label."""
    size: int = batch.scores.shape[2]
    if history == len(batch.transitions) - 1:
        return size
    return 0 if history % (size + 1) == size else size + 1


@helper
def top_transition(zero: Lanes, batch: Batch) -> Any:
    """The largest transition, or NaN if any is NaN or +inf."""
    lowest = high = fill(zero, -math.inf)
    faults = zero
    for history in range(len(batch.transitions)):
        used = used_columns(batch, history)
        for column in range(0, used, lane_count(zero)):
            values = load_some(lowest, batch.transitions, (history, column), used - column)
            high = maximum(high, values)
            faults += where(values < math.inf, zero, math.nan)
    return largest(high) + total(faults)


@helper
def token_peak(zero: Lanes, batch: Batch, row: int, step: int) -> Any:
    """The largest score that a path can use at the token `step`, or 0 if all are -inf. NaN may go unnoticed."""
    size = batch.scores.shape[2]
    lowest = high = fill(zero, -math.inf)
    first, last = (size, size) if step == 0 else (0, size - 1)
    for previous in range(score_row(batch, first), score_row(batch, last) + 1):
        for column in range(0, size, lane_count(zero)):
            high = maximum(high, load_some(lowest, batch.scores, (row, previous, column), size - column))
    peak = largest(high)
    return peak if peak > -math.inf else total(zero)


@helper
def gold_score(batch: Batch, rows: Array, peaks: Array, length: int) -> float:
    """The score of the labelled path, or 0 without labels, less the peaks. NaN if a label is out of range."""
    size = batch.scores.shape[2]
    previous, history, score = size, len(batch.transitions) - 1, 0.0
    if batch.labels.size == 0:
        for step in range(length):
            score -= peaks[step]
        return score
    for step in range(length):
        label = batch.labels[rows[step]]
        if label < 0 or label >= size:
            return math.nan
        score += batch.scores[rows[step], score_row(batch, previous), label] - peaks[step]
        score += batch.transitions[history, label]
        previous, history = label, (batch.order - 1) * previous * (size + 1) + label
    return float(score + batch.transitions[history, size])


@helper
def subtract_gold(batch: Batch, rows: Array, length: int, weight: float, gradient: Array, counts: Array) -> None:
    """Take the labelled path, if there is one, out of expected counts: `gradient` like the scores, `counts` [H,K+1]."""
    if batch.labels.size == 0:
        return
    size = batch.scores.shape[2]
    previous, history = size, len(batch.transitions) - 1
    for step in range(length):
        label = batch.labels[rows[step]]
        gradient[rows[step], score_row(batch, previous), label] -= weight
        counts[history, label] -= weight
        previous, history = label, (batch.order - 1) * previous * (size + 1) + label
    counts[history, size] -= weight


@jit_unexpanded
def prepare(batch: Batch, weights: Array, reduction: int, results: Results) -> None:
    """Give each sequence its share of the reduced value, and a value: NaN, or 0 if it is empty or has no weight."""
    divisor = 0.0
    for sequence in range(len(results.values)):
        length = 0
        for row in range(batch.offsets[sequence], batch.offsets[sequence + 1]):
            length += is_live(batch, row)
        weight = 0.0 if length == 0 else weights[sequence] if weights.size else 1.0
        results.weights[sequence] = weight
        results.values[sequence] = 0.0 if weight == 0 else math.nan
        divisor += weight * length if reduction == TOKEN_MEAN else weight
    if reduction >= MEAN and divisor != 0:
        for sequence in range(len(results.values)):
            results.weights[sequence] /= divisor


@helper
def hand_over(zero: Lanes, counts: Array, gradient: Array) -> None:
    """Move one sequence's float64 `counts` into its own `gradient` [H,K+1], and clear them for the next."""
    span = gradient.shape[1]
    for history in range(len(gradient)):
        for column in range(0, span, lane_count(zero)):
            store_some(gradient, (history, column), load(zero, counts, (history, column)), span - column)
            store(counts, (history, column), zero)


@jit_unexpanded
def finish(results: Results, value: Array) -> float:
    """Write the weighted `value` [B or 1], and add up the parts' counts if they are reduced. Return the total."""
    summed = 0.0
    for sequence in range(len(results.values)):
        weighted = results.values[sequence] * results.weights[sequence]
        summed += weighted
        if results.separate:
            value[sequence] = weighted
    if not results.separate:
        value[0] = summed
        for history in range(results.tables.shape[1] if len(results.tables) else 0):
            for label in range(results.tables.shape[2]):
                count = 0.0
                for part in range(len(results.counts)):
                    count += results.counts[part, history, label]
                results.tables[0, history, label] = count
    return summed
