"""Forward-backward in float64 log space: either order, plain or paired scores, and no underflow that matters.

    alpha(state) = its score + log sum over the ways into it of exp(alpha(source) + edge)

The backward sweep needs no second set of messages: it hands each state's marginal back to its sources, in proportion
to their terms in that sum. This serves paired scores at second order, and whatever the scaled sweeps decline.
"""

import math
from typing import NamedTuple

import numpy as np

from torchlinear.compiler import allocating_helper, empty, helper, jit_unexpanded
from torchlinear.kernels.cpu.batch import (
    Array,
    Batch,
    Results,
    find_rows,
    gold_score,
    hand_over,
    most_rows,
    padded,
    subtract_gold,
    top_transition,
)
from torchlinear.kernels.cpu.exponential import exp
from torchlinear.kernels.cpu.lanes import (
    Lanes,
    blank,
    fill,
    lane_count,
    load,
    load_some,
    maximum,
    store,
    store_some,
    total,
    where,
)
from torchlinear.kernels.cpu.lattice import (
    Lattice,
    Ways,
    edge_scores,
    entries,
    find_labels,
    find_ways,
    lower_peak,
    most_states,
    new_lattice,
    new_ways,
    scores_on_edges,
    source,
    sources,
    state_row,
    state_scores,
    targets,
)

TILE = (0, 0)
# Below this loss, log Z - gold has lost digits even in float64.
_SMALL_LOSS = 1e-4


class Workspace(NamedTuple):
    """One thread's buffers: float64 [rows of states,W], where W is K + 1 rounded up to whole vectors."""

    lattice: Lattice
    ways: Ways
    alpha: Array  # recentred at each step
    maxima: Array  # the largest term of each state's sum
    inverses: Array  # 1 / the sum of exp(term - maximum), or 0 if no way leads there
    marginals: Array


@allocating_helper
def new_workspace(batch: Batch, start: int, stop: int) -> Workspace:
    size = batch.scores.shape[2]
    lattice, ways = new_lattice(size, most_rows(batch, start, stop)), new_ways(len(batch.transitions))
    shape = most_states(batch, lattice), padded(size + 1, blank(ways.weights, TILE))
    alpha, maxima = empty(shape, np.float64), empty(shape, np.float64)
    return Workspace(lattice, ways, alpha, maxima, empty(shape, np.float64), empty(shape, np.float64))


@jit_unexpanded
def sweep(part: int, start: int, stop: int, batch: Batch, results: Results) -> None:
    """Do those of the sequences from `start` to `stop` that have no value yet."""
    work = new_workspace(batch, start, stop)
    rows, sound = work.lattice.rows, top_transition(blank(work.alpha, TILE), batch) < math.inf
    for sequence in range(start, stop):
        if not math.isnan(results.values[sequence]):
            continue
        length = find_rows(batch, sequence, rows)
        log_z = forward(batch, work, length) if sound else math.nan
        gold = gold_score(batch, rows, work.lattice.peaks, length)
        value = log_z - (0.0 if gold == -math.inf else gold)
        if gold == -math.inf and value < math.inf:  # NaN stays
            value = math.inf
        if batch.labels.size and value < _SMALL_LOSS:
            value = _small_loss(batch, work, length)
        results.values[sequence] = value
        if results.gradient.size and not math.isinf(value):
            weight, counts = results.weights[sequence], results.counts[part]
            if math.isnan(value):
                spoil(rows, length, results.gradient, counts)
            else:
                _backward(batch, work, length, weight, results.gradient, counts)
                subtract_gold(batch, rows, length, weight, results.gradient, counts)
            if results.separate and results.tables.size:
                hand_over(blank(counts, TILE), counts, results.tables[sequence])


@helper
def spoil(rows: Array, length: int, gradient: Array, counts: Array) -> None:
    """A value of NaN has gradients of NaN, which is how loss scaling notices an overflow."""
    for label in range(gradient.shape[2]):
        for history in range(len(counts)):
            counts[history, label] = math.nan
        for step in range(length):
            for previous in range(gradient.shape[1]):
                gradient[rows[step], previous, label] = math.nan


@helper
def forward(batch: Batch, work: Workspace, length: int) -> float:
    """Build the lattice of the rows in `work.lattice.rows`, sweep it, and return log Z less the peaks."""
    size, zero = batch.scores.shape[2], blank(work.alpha, TILE)
    if not find_labels(zero, batch, work.lattice, length):
        return math.nan
    log_z = shift = top = work.alpha[0, size] = 0.0
    for step in range(length):
        for attempt in range(2):
            top = _advance(zero, batch, work, step, shift)
            if attempt or not lower_peak(batch, work.lattice, step, top):
                break
        if top == -math.inf:
            return top
        log_z, shift = log_z + shift, top
    return log_z + weigh_ways(batch, work, length, 0, size)[1]


@helper
def _advance(zero: Lanes, batch: Batch, work: Workspace, step: int, shift: float) -> float:
    """Fill in the states of one token, less `shift`, and return the best."""
    lattice, alpha, top = work.lattice, work.alpha, -math.inf
    for target in targets(batch, lattice, step):
        for column in range(0, batch.scores.shape[2], lane_count(zero)):
            high, sums = fill(zero, -math.inf), zero
            for entry in sources(batch, lattice, step):
                high = maximum(high, _terms(zero, batch, work, step, target, entry, column))
            high = where(high > -math.inf, high, 0.0)
            for entry in sources(batch, lattice, step):
                sums += exp(_terms(zero, batch, work, step, target, entry, column) - high)
            store(work.maxima, (target, column), high)
            store(work.inverses, (target, column), where(sums > 0.0, 1.0 / sums, 0.0))
            scores = state_scores(zero, batch, lattice, step, lattice.peaks[step], target, column)
            store(alpha, (target, column), where(sums > 0.0, high - shift + scores, -math.inf))
        for entry in entries(lattice, step + 2):
            label = lattice.labels[entry]
            if alpha[target, label] > -math.inf:
                alpha[target, label] -= math.log(work.inverses[target, label])
                if alpha[target, label] > top:
                    top = alpha[target, label]
    return top


@helper
def _terms(zero: Lanes, batch: Batch, work: Workspace, step: int, target: int, entry: int, column: int) -> Lanes:
    """For the states of the row `target` from `column` on: the log weight of the paths that come by way of `entry`."""
    lattice = work.lattice
    row, previous, history = source(batch, lattice, step, target, entry)
    edges = edge_scores(zero, batch, lattice.rows[step], lattice.peaks[step], previous, history, column)
    return edges + work.alpha[row, previous]


@helper
def weigh_ways(batch: Batch, work: Workspace, step: int, row: int, label: int) -> tuple[int, float]:
    """List the ways into a state with their probabilities as weights. Return their number and the log of their sum."""
    weights = work.ways.weights
    count, best = find_ways(batch, work.lattice, work.alpha, step, row, label, work.ways)
    if count == 0:
        return count, -math.inf
    peak, mass = weights[best], 0.0
    for way in range(count):
        weights[way] = math.exp(weights[way] - peak)
        mass += weights[way]
    for way in range(count):
        weights[way] /= mass
    return count, peak + math.log(mass)


@helper
def shares(zero: Lanes, batch: Batch, work: Workspace, step: int, target: int, entry: int, column: int) -> Lanes:
    """For the states of the row `target` from `column` on: the probability of having come by way of `entry`."""
    terms = _terms(zero, batch, work, step, target, entry, column)
    return exp(terms - load(zero, work.maxima, (target, column))) * load(zero, work.inverses, (target, column))


@helper
def clear_states(zero: Lanes, batch: Batch, lattice: Lattice, length: int, states: Array) -> None:
    for row in range(targets(batch, lattice, length).start):
        for column in range(0, states.shape[1], lane_count(zero)):
            store(states, (row, column), zero)


@helper
def credit_edges(
    batch: Batch, token: int, previous: int, history: int, column: int, amounts: Lanes, gradient: Array, counts: Array
) -> None:
    """Add `amounts` to the gradients of what `edge_scores` read."""
    store(counts, (history, column), load(amounts, counts, (history, column)) + amounts)
    if scores_on_edges(batch):
        store_some(gradient, (token, previous, column), amounts, gradient.shape[2] - column)


@helper
def credit_states(zero: Lanes, batch: Batch, lattice: Lattice, step: int, amounts: Array, gradient: Array) -> None:
    """Add the `amounts` of a step's states to the gradients of what `state_scores` read."""
    size = gradient.shape[2]
    if not scores_on_edges(batch):
        for target in targets(batch, lattice, step):
            for column in range(0, size, lane_count(zero)):
                place = lattice.rows[step], state_row(batch, lattice, target), column
                sums = load_some(zero, gradient, place, size - column) + load(zero, amounts, (target, column))
                store_some(gradient, place, sums, size - column)


@helper
def _small_loss(batch: Batch, work: Workspace, length: int) -> float:
    """The loss as a sum of -log P(gold way | gold state) from the stop back, which has no cancellation."""
    lattice, ways, size = work.lattice, work.ways, batch.scores.shape[2]
    row, label, loss = 0, size, 0.0
    for step in range(length, 0, -1):
        count, _ = weigh_ways(batch, work, step, row, label)
        label = batch.labels[lattice.rows[step - 1]]
        earlier = batch.labels[lattice.rows[step - 2]] if step > 1 else size
        gold = others = 0.0
        for way in range(count):
            if ways.histories[way] == (batch.order - 1) * earlier * (size + 1) + label:
                gold, row = ways.weights[way], ways.rows[way]
            else:
                others += ways.weights[way]
        if gold == 0:
            return math.inf
        loss += math.log1p(others / gold)
    return loss


@helper
def _backward(batch: Batch, work: Workspace, length: int, weight: float, gradient: Array, counts: Array) -> None:
    lattice, ways, marginals, size = work.lattice, work.ways, work.marginals, batch.scores.shape[2]
    zero = blank(marginals, TILE)
    clear_states(zero, batch, lattice, length, marginals)
    for way in range(weigh_ways(batch, work, length, 0, size)[0]):
        marginals[ways.rows[way], ways.labels[way]] = ways.weights[way] * weight
        counts[ways.histories[way], size] += ways.weights[way] * weight
    for step in range(length - 1, -1, -1):
        credit_states(zero, batch, lattice, step, marginals, gradient)
        for target in targets(batch, lattice, step):
            for entry in sources(batch, lattice, step):
                row, previous, history = source(batch, lattice, step, target, entry)
                mass = zero
                for column in range(0, size, lane_count(zero)):
                    flow = shares(zero, batch, work, step, target, entry, column)
                    flow *= load(zero, marginals, (target, column))
                    credit_edges(batch, lattice.rows[step], previous, history, column, flow, gradient, counts)
                    mass += flow
                marginals[row, previous] = total(mass)
