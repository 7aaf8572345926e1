"""Forward-backward for first-order chains with paired scores, by guarded scaled products (see `scaled`).

This is the recursion of `first_order` with a matrix of its own for each token: E_t = exp(transitions + scores_t), each
column divided by its largest entry, which goes into `factor_t` instead. The marginal of an edge is

    forward_t-1(i) * E_t(i, j) * ratio_t(j)
"""

import math
from typing import NamedTuple

import numpy as np

from torchlinear.compiler import empty, helper, jit_unexpanded
from torchlinear.kernels.cpu.batch import (
    FAR,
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
    token_peak,
)
from torchlinear.kernels.cpu.exponential import exp
from torchlinear.kernels.cpu.lanes import (
    Lanes,
    blank,
    doubles,
    fill,
    flag_bits,
    lane_count,
    largest,
    load,
    maximum,
    store,
    store_some,
    total,
    where,
)
from torchlinear.kernels.cpu.lattice import edge_scores
from torchlinear.kernels.cpu.scaled import SMALL_LOSS, floor_of


class Workspace(NamedTuple):
    """One thread's buffers. W is K rounded up to whole vectors, and the padding holds zeros."""

    matrices: Array  # [(T,K),W]: E; the first token has none
    forward: Array  # [T,W]
    factors: Array  # [T,W], which the backward sweep turns into ratios
    reached: Array  # [2,W]: positive where a legal path arrives, for this token and the last
    stops: Array  # [1,W]: the stop weights
    rows: Array  # [T]
    peaks: Array  # float64 [T]


@jit_unexpanded
def sweep(part: int, start: int, stop: int, batch: Batch, results: Results, tile: Tile) -> None:
    """Do the sequences from `start` to `stop`, leaving NaN for any that fails the guard or is not finite."""
    like, size = batch.transitions, batch.scores.shape[2]
    zero = blank(like, tile)
    width, longest = padded(size, zero), most_rows(batch, start, stop)
    work = Workspace(
        empty((longest * size, width), like.dtype),
        empty((longest, width), like.dtype),
        empty((longest, width), like.dtype),
        empty((2, width), like.dtype),
        empty((1, width), like.dtype),
        empty(longest, np.int64),
        empty(longest, np.float64),
    )
    for label in range(width):
        work.stops[0, label] = like[label, size] if label < size else 0.0
    for sequence in range(start, stop):
        if results.values[sequence] == 0:
            continue
        length = find_rows(batch, sequence, work.rows)
        value = _forward(zero, batch, work, length) - gold_score(batch, work.rows, work.peaks, length)
        if batch.labels.size and value < SMALL_LOSS:
            value = _small_loss(batch, work, length)
        if not math.isfinite(value):
            continue
        results.values[sequence] = value
        if results.gradient.size:
            weight, counts = results.weights[sequence], results.counts[part]
            _backward(zero, work, length, weight, results.gradient, counts)
            subtract_gold(batch, work.rows, length, weight, results.gradient, counts)
            if results.separate and results.tables.size:
                hand_over(zero, counts, results.tables[sequence])


@helper
def _product(zero: Lanes, batch: Batch, work: Workspace, step: int, column: int) -> tuple[Lanes, Lanes, int]:
    """Make a token's matrix from `column` on. Return forward @ E, the columns' maxima, and which are reachable."""
    size, token = batch.scores.shape[2], work.rows[step]
    high = reachable = fill(zero, -math.inf)
    for previous in range(size):
        edges = edge_scores(zero, batch, token, work.peaks[step], previous, previous, column)
        store(work.matrices, (step * size + previous, column), edges)
        high = maximum(high, edges)
        if work.reached[(step - 1) & 1, previous] > 0:
            reachable = maximum(reachable, edges)
    incoming, shift = zero, where(high > -math.inf, high, 0.0)
    for previous in range(size):
        place = step * size + previous, column
        edges = exp(load(zero, work.matrices, place) - shift)
        store(work.matrices, place, edges)
        incoming += edges * work.forward[step - 1, previous]
    return incoming, high, flag_bits(reachable > -math.inf)


@helper
def _forward(zero: Lanes, batch: Batch, work: Workspace, length: int) -> float:
    """Return log Z less the peaks, or NaN if the guard fails."""
    size, floor = batch.scores.shape[2], floor_of(batch.scores)
    log_z, norm = 0.0, 1.0
    for step in range(length):
        high, mass = fill(zero, -math.inf), zero
        work.peaks[step] = token_peak(zero, batch, work.rows[step], step)
        for column in range(0, size, lane_count(zero)):
            if step:
                incoming, exponent, reachable = _product(zero, batch, work, step, column)
                if reachable & flag_bits(incoming < floor):
                    return math.nan
            else:
                exponent = edge_scores(zero, batch, work.rows[0], work.peaks[0], size, size, column)
                incoming = where(exponent > -math.inf, zero + 1.0, 0.0)
            if step == length - 1:
                exponent += load(zero, work.stops, (0, column))
            high = maximum(high, exponent)
            store(work.reached, (step & 1, column), incoming)
            store(work.factors, (step, column), exponent)
        top = largest(high)
        for column in range(0, size, lane_count(zero)):
            incoming = load(zero, work.reached, (step & 1, column))
            factor = exp(load(zero, work.factors, (step, column)) - top) / norm
            mass += incoming * factor
            store(work.forward, (step, column), incoming * factor)
            store(work.factors, (step, column), where(incoming > 0.0, factor, 0.0))
        norm = total(mass)
        if not (norm > floor and top > -FAR):
            return math.nan
        log_z += top + math.log(norm)
    return log_z


@helper
def _small_loss(batch: Batch, work: Workspace, length: int) -> float:
    """The sum of log(1 + odds) along the gold path, as in `scaled.odds`."""
    size, excess = batch.scores.shape[2], 0.0
    for step in range(length):
        label, gold, others = batch.labels[work.rows[step]], 0.0, 0.0
        for rival in range(size):
            term = np.float64(work.forward[step, rival])
            if step + 1 < length:
                term *= work.matrices[(step + 1) * size + rival, batch.labels[work.rows[step + 1]]]
            if rival == label:
                gold = term
            else:
                others += term
        excess += (1 + excess) * others / gold
    return math.log1p(excess)


@helper
def _backward(zero: Lanes, work: Workspace, length: int, weight: float, gradient: Array, counts: Array) -> None:
    size, mass = gradient.shape[2], 0.0
    for label in range(size):
        mass += work.forward[length - 1, label]
    for label in range(size):
        counts[label, size] += work.forward[length - 1, label] / mass * weight
    for step in range(length - 1, -1, -1):
        # `mass` is what the ratios are too large by: the last normaliser at first, and after that only rounding.
        for column in range(0, size, lane_count(zero)):
            store(work.factors, (step, column), load(zero, work.factors, (step, column)) / mass)
        mass = 0.0
        for previous in range(size if step else 0):
            forward, beta = work.forward[step - 1, previous], zero
            for column in range(0, size, lane_count(zero)):
                terms = load(zero, work.matrices, (step * size + previous, column))
                terms *= load(zero, work.factors, (step, column))
                beta += terms
                _credit(terms * forward * weight, work.rows[step], previous, column, gradient, counts)
            work.factors[step - 1, previous] *= total(beta)
            mass += forward * total(beta)
    # Nothing comes into the first token, so there the ratios are the marginals.
    for column in range(0, size, lane_count(zero)):
        _credit(load(zero, work.factors, (0, column)) * weight, work.rows[0], size, column, gradient, counts)


@helper
def _credit(marginals: Lanes, token: int, previous: int, column: int, gradient: Array, counts: Array) -> None:
    store_some(gradient, (token, previous, column), marginals, gradient.shape[2] - column)
    store(counts, (previous, column), load(doubles(marginals), counts, (previous, column)) + marginals)
