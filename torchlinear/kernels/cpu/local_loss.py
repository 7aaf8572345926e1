"""The loss of a softmax at each token, after the gold labels before it: that of `kernels.local`.

It serves either order and both kinds of scores. Transitions of shape [1,1] stand for none at all.
"""

import math

import numpy as np

from torchlinear.compiler import empty, helper, jit_unexpanded
from torchlinear.kernels.cpu.batch import (
    Array,
    Batch,
    Results,
    find_rows,
    hand_over,
    most_rows,
    padded,
    score_row,
)
from torchlinear.kernels.cpu.exponential import exp
from torchlinear.kernels.cpu.lanes import (
    Lanes,
    blank,
    doubles,
    fill,
    lane_count,
    lane_numbers,
    largest,
    load,
    load_some,
    maximum,
    store,
    store_some,
    total,
    where,
)

TILE = (0,)


@jit_unexpanded
def sweep(part: int, start: int, stop: int, batch: Batch, results: Results) -> None:
    """Do the sequences from `start` to `stop`."""
    size, zero = batch.scores.shape[2], blank(batch.scores, TILE)
    rows = empty(most_rows(batch, start, stop), np.int64)
    # Row 0 is a token's logits. Row 1 is what its labels add, and row 2 what they add at the last token.
    work = empty((3, padded(size, zero)), batch.transitions.dtype)
    fill_closings(batch, work[1], work[2])
    for sequence in range(start, stop):
        if results.values[sequence] == 0:
            continue
        length = find_rows(batch, sequence, rows)
        outcome = _check_gold(batch, rows, length, work[2])
        weight = results.weights[sequence] if results.gradient.size and outcome == 0 else 0.0
        if not math.isnan(outcome):
            loss = _sequence_loss(zero, batch, rows, length, work, weight, results.gradient, results.counts, part)
            outcome = loss if outcome == 0 or math.isnan(loss) else outcome
        results.values[sequence] = outcome
        if results.separate and weight != 0 and len(batch.transitions) > 1:
            hand_over(zero, results.counts[part], results.tables[sequence])


@helper
def fill_closings(batch: Batch, inside: Array, last: Array) -> None:
    """Write 0 for the labels that a token may have, and -inf for padding and, in `last`, for those that never stop."""
    size = batch.scores.shape[2]
    for label in range(len(inside)):
        inside[label] = 0 if label < size else -math.inf
        last[label] = inside[label] if len(batch.transitions) == 1 else -math.inf
        for history in range(
            label, len(batch.transitions) if label < size and len(batch.transitions) > 1 else 0, size + 1
        ):
            if batch.transitions[history, size] > -math.inf:
                last[label] = 0


@helper
def _check_gold(batch: Batch, rows: Array, length: int, last: Array) -> float:
    """Return NaN if a label is out of range, inf if the path is forbidden, and else 0."""
    size, outcome = batch.scores.shape[2], 0.0
    previous, history, label = size, len(batch.transitions) - 1, 0
    for step in range(length):
        label = batch.labels[rows[step]]
        if label < 0 or label >= size:
            return math.nan
        if batch.scores[rows[step], score_row(batch, previous), label] == -math.inf:
            outcome = math.inf
        if len(batch.transitions) > 1 and batch.transitions[history, label] == -math.inf:
            outcome = math.inf
        previous, history = label, (batch.order - 1) * previous * (size + 1) + label
    return math.inf if last[label] == -math.inf else outcome


@helper
def _sequence_loss(
    zero: Lanes,
    batch: Batch,
    rows: Array,
    length: int,
    work: Array,
    weight: float,
    gradient: Array,
    counts: Array,
    part: int,
) -> float:
    """Return the loss, and add its gradients unless `weight` is 0."""
    size, has_table = batch.scores.shape[2], len(batch.transitions) > 1
    previous, history, loss, excess = size, len(batch.transitions) - 1, 0.0, 0.0
    for step in range(length):
        row, middle, label = rows[step], score_row(batch, previous), batch.labels[rows[step]]
        top, faults = _fill_logits(zero, batch, row, middle, history, work, 2 if step == length - 1 else 1)
        loss += faults + (top - work[0, label] if work[0, label] > -math.inf else 0.0)
        rivals = zero
        for column in range(0, size, lane_count(zero)):
            terms = exp(load(zero, work, (0, column)) - top)
            store(work, (0, column), terms)
            rivals += where(lane_numbers(zero) == label - column, 0.0, terms)
        # The sums are multiplied as 1 + excess, so that a tiny loss keeps its digits, and one logarithm serves many.
        others, own = np.float64(total(rivals)), np.float64(work[0, label])
        if others + own > 0:
            excess += (1 + excess) * (others + (own - 1))
        if excess > 1e100:
            loss, excess = loss + math.log(excess), 0.0
        if weight != 0:
            scale = weight / (others + own) + faults
            for column in range(0, size, lane_count(zero)):
                shares = where(lane_numbers(zero) == label - column, -others, load(zero, work, (0, column))) * scale
                store_some(gradient, (row, middle, column), shares, size - column)
                if has_table:
                    place = part, history, column
                    store(counts, place, load(doubles(zero), counts, place) + shares)
        previous, history = label, (batch.order - 1) * previous * (size + 1) + label
    return loss + math.log1p(excess)


@helper
def _fill_logits(
    zero: Lanes, batch: Batch, row: int, middle: int, history: int, work: Array, closing: int
) -> tuple[float, float]:
    """Write a token's logits, less the peak of its legal labels. Return their maximum, and NaN for a bad score or 0."""
    size, has_table = batch.scores.shape[2], len(batch.transitions) > 1
    lowest = high = fill(zero, -math.inf)
    faults = zero
    for column in range(0, size, lane_count(zero)):
        scores, moves = (
            load_some(lowest, batch.scores, (row, middle, column), size - column),
            load(zero, work, (closing, column)),
        )
        if has_table:
            moves += load_some(lowest, batch.transitions, (history, column), size - column)
        store(work, (0, column), moves)
        faults += where(scores + moves < math.inf, zero, math.nan)
        high = maximum(high, where(moves > -math.inf, scores, lowest))
    peak, high = largest(high), lowest
    for column in range(0, size, lane_count(zero)):
        scores, moves = (
            load_some(lowest, batch.scores, (row, middle, column), size - column),
            load(zero, work, (0, column)),
        )
        logits = where(scores + moves > -math.inf, scores - peak + moves, lowest)
        store(work, (0, column), logits)
        high = maximum(high, logits)
    top = largest(high) if has_table else total(zero)
    return top if top > -math.inf else total(zero), total(faults)
