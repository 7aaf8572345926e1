"""Forward-backward for first-order chains with plain scores, by guarded scaled products (see `scaled`).

With E = exp(transitions), e_t = exp(scores_t), and both shifted to be at most 1:

    forward_t = (forward_t-1 @ E) * factor_t        factor_t = e_t / sum(forward_t-1)
    log Z     = sum_t log sum(forward_t) + the shifts
    beta_t    = E @ ratio_t+1                       ratio_t = factor_t * beta_t
    marginals = forward_t * beta_t                  counts = E * sum_t outer(forward_t, ratio_t+1)

Each column's largest transition, and the start and stop weights, join the scores before they are exponentiated. So a
label that is merely very unlikely, as with -1e4 standing for "forbidden", does not trip the guard.
"""

import math
from typing import NamedTuple

import numpy as np

from torchlinear.compiler import empty, helper, jit_unexpanded
from torchlinear.kernels.cpu.batch import (
    Array,
    Batch,
    Results,
    Tile,
    find_rows,
    gold_score,
    hand_over,
    most_rows,
    padded,
    subtract_gold,
    zigzag,
)
from torchlinear.kernels.cpu.exponential import exp
from torchlinear.kernels.cpu.lanes import (
    Lanes,
    blank,
    fill,
    flag_bits,
    lane_count,
    largest,
    load,
    load_some,
    maximum,
    repeat,
    store,
    store_some,
    total,
    where,
)
from torchlinear.kernels.cpu.scaled import SMALL_LOSS, add_counts, floor_of, odds

# A token's place is the sum of these flags.
_FIRST, _LAST = 1, 2
# Rounding makes the marginals' sum drift from 1; it is put right this often.
_RENORMALISE = 32


class Workspace(NamedTuple):
    """One thread's buffers. W is K rounded up to whole vectors, and the padding holds zeros."""

    table: Array  # [K+1,W]: E, and a row of zeros
    transposed: Array  # [K+1,W]: E transposed, and a row of ones for the stop
    biases: Array  # [4,W]: what joins the scores at each place, less its maximum
    shifts: Array  # float64 [4]: those maxima
    forward: Array  # [T,W]
    factors: Array  # [T,W], which the backward sweep turns into ratios
    reached: Array  # [2,W]: positive where a legal path arrives, for this token and the last
    rows: Array  # [T]
    peaks: Array  # float64 [T]


@jit_unexpanded
def sweep(part: int, start: int, stop: int, batch: Batch, results: Results, tile: Tile) -> None:
    """Do the sequences from `start` to `stop`, leaving NaN for any that fails the guard or is not finite."""
    like, size = batch.transitions, batch.scores.shape[2]
    zero = blank(like, tile)
    width, longest = padded(size, zero), most_rows(batch, start, stop)
    work = Workspace(
        empty((size + 1, width), like.dtype),
        empty((size + 1, width), like.dtype),
        empty((4, width), like.dtype),
        empty(4, np.float64),
        empty((longest, width), like.dtype),
        empty((longest, width), like.dtype),
        empty((2, width), like.dtype),
        empty(longest, np.int64),
        empty(longest, np.float64),
    )
    steps = empty(longest, np.uint32)
    for step in range(longest):
        steps[step] = step
    _fill_tables(zero, batch, work)
    for sequence in range(start, stop):
        if results.values[sequence] == 0:
            continue
        length = find_rows(batch, sequence, work.rows)
        value = _forward(zero, batch, work, length) - gold_score(batch, work.rows, work.peaks, length)
        if batch.labels.size and value < SMALL_LOSS:
            value = _small_loss(zero, batch, work, length)
        if not math.isfinite(value):
            continue
        results.values[sequence] = value
        if results.gradient.size:
            weight, counts = results.weights[sequence], results.counts[part]
            _backward(zero, work, length, weight, results.gradient)
            if results.separate and not results.tables.size:
                continue
            add_counts(
                zero, work.forward, work.factors[1:], steps[: length - 1], work.table[:size], weight, counts, 0, 1
            )
            for label in range(size):
                counts[size, label] += results.gradient[work.rows[0], 0, label]
                counts[label, size] += results.gradient[work.rows[length - 1], 0, label]
            subtract_gold(batch, work.rows, length, weight, results.gradient, counts)
            if results.separate:
                hand_over(zero, counts, results.tables[sequence])


@helper
def _fill_tables(zero: Lanes, batch: Batch, work: Workspace) -> None:
    transitions, size = batch.transitions, batch.scores.shape[2]
    lowest = fill(zero, -math.inf)
    for column in range(0, work.table.shape[1], lane_count(zero)):
        high = lowest
        for label in range(size):
            high = maximum(high, load_some(lowest, transitions, (label, column), size - column))
        for place in range(4):
            first = load_some(lowest, transitions, (size, column), size - column)
            store(work.biases, (place, column), first if place & _FIRST else high)
        high = where(high > -math.inf, high, 0.0)
        for label in range(size):
            values = load_some(lowest, transitions, (label, column), size - column)
            store(work.table, (label, column), exp(values - high))
            store(work.transposed, (label, column), zero)
        store(work.table, (size, column), zero)
        store(work.transposed, (size, column), zero + 1.0)
    for label in range(size):
        for previous in range(size):
            work.transposed[label, previous] = work.table[previous, label]
    for place in range(4):
        shift = -math.inf
        for label in range(size):
            if place & _LAST:
                work.biases[place, label] += transitions[label, size]
            if work.biases[place, label] > shift:
                shift = work.biases[place, label]
        work.shifts[place] = shift
        for column in range(0, work.table.shape[1], lane_count(zero)):
            store(work.biases, (place, column), load(zero, work.biases, (place, column)) - shift)


@helper
def _product(zero: Lanes, vectors: Array, row: int, table: Array, column: int) -> Lanes:
    """One vector of vectors[row,:K] @ table[:K]. Two sums, so that one need not wait for the other."""
    even = odd = zero
    pairs = len(table) >> 1
    label, stride = zigzag(0, 2 * pairs - 2, row), -2 if row & 1 else 2
    for _ in range(pairs):
        even += load(zero, table, (label, column)) * repeat(zero, vectors, (row, label))
        odd += load(zero, table, (label + 1, column)) * repeat(zero, vectors, (row, label + 1))
        label += stride
    return even + odd


@helper
def _forward(zero: Lanes, batch: Batch, work: Workspace, length: int) -> float:
    """Return log Z less the peaks, or NaN if the guard fails."""
    scores, size, floor = batch.scores, batch.scores.shape[2], floor_of(batch.scores)
    lowest, one = fill(zero, -math.inf), zero + 1.0
    log_z, product, scale = 0.0, 1.0, one
    for step in range(length):
        row, place = work.rows[step], _FIRST * (step == 0) + _LAST * (step == length - 1)
        high, mass = lowest, zero
        for column in range(0, size, lane_count(zero)):
            high = maximum(high, load_some(lowest, scores, (row, 0, column), size - column))
        work.peaks[step] = top = largest(high)
        for offset in range(0, size, lane_count(zero)):
            column = zigzag(offset, work.table.shape[1] - lane_count(zero), step)
            exponent = load_some(lowest, scores, (row, 0, column), size - column) - top
            exponent += load(zero, work.biases, (place, column))
            factor = exp(exponent) * scale
            incoming = _product(zero, work.forward, step - 1, work.table, column) if step else one
            weak = flag_bits((exponent > -math.inf) & (incoming < floor))
            if weak and weak & _reachable(zero, batch, work.reached[(step - 1) & 1], column):
                return math.nan
            forward = incoming * factor
            mass += forward
            store(work.forward, (step, column), forward)
            store(work.factors, (step, column), where(incoming > 0.0, factor, 0.0))
            store(work.reached, (step & 1, column), where(exponent > -math.inf, incoming, 0.0))
        norm = total(mass)
        if not norm > floor:
            return math.nan
        scale = one / norm
        log_z += work.shifts[place]
        product *= norm
        if not 1e-100 < product < 1e100:
            log_z += math.log(product)
            product = 1.0
    return log_z + math.log(product)


@helper
def _reachable(zero: Lanes, batch: Batch, reached: Array, column: int) -> int:
    """A bit for each label from `column` on that may follow a label that was reached."""
    lowest = high = fill(zero, -math.inf)
    size = batch.scores.shape[2]
    for previous in range(size):
        if reached[previous] > 0:
            high = maximum(high, load_some(lowest, batch.transitions, (previous, column), size - column))
    bits: int = flag_bits(high > -math.inf)
    return bits


@helper
def _small_loss(zero: Lanes, batch: Batch, work: Workspace, length: int) -> float:
    following, excess = batch.scores.shape[2], 0.0
    for step in range(length - 1, -1, -1):
        label = batch.labels[work.rows[step]]
        excess += (1 + excess) * odds(zero, work.forward, step, work.transposed, following, label)
        following = label
    return math.log1p(excess)


@helper
def _backward(zero: Lanes, work: Workspace, length: int, weight: float, gradient: Array) -> None:
    """Write the weighted marginals, and turn the factors into ratios."""
    size = gradient.shape[2]
    for done in range(length):
        step, mass = length - 1 - done, zero
        for offset in range(0, size, lane_count(zero)):
            column = zigzag(offset, work.table.shape[1] - lane_count(zero), step)
            beta = _product(zero, work.factors, step + 1, work.transposed, column) if done else zero + 1.0
            marginals = load(zero, work.forward, (step, column)) * beta
            mass += marginals
            store(work.factors, (step, column), load(zero, work.factors, (step, column)) * beta)
            store_some(gradient, (work.rows[step], 0, column), marginals * weight, size - column)
        if done % _RENORMALISE == 0:
            norm = total(mass)
            for column in range(0, size, lane_count(zero)):
                place = work.rows[step], 0, column
                store(work.factors, (step, column), load(zero, work.factors, (step, column)) / norm)
                store_some(gradient, place, load_some(zero, gradient, place, size - column) / norm, size - column)
