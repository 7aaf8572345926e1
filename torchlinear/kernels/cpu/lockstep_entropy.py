"""The entropy of each sequence and its gradient, in `lockstep`.

    H = log Z - E[score]          its gradient = -Cov(score, counts)

Both come from the derivative of the sweeps along the scores and transitions themselves (compare Li and Eisner 2009).
A *slope* is such a derivative. A weight's slope is weight * log(weight), and products follow the product rule. At each
step the mean slope is taken out and added up apart, so that precision does not fall with length.
"""

import math

import numpy as np

from torchlinear.compiler import helper, integer, jit_unexpanded
from torchlinear.kernels.cpu.batch import Array, Batch, Results, hand_over
from torchlinear.kernels.cpu.graph import Bands, Graph
from torchlinear.kernels.cpu.lanes import Lanes, blank, lane_count, load, repeat, store, where
from torchlinear.kernels.cpu.lockstep import (
    TILE,
    WEIGHT,
    Backward,
    Forward,
    Group,
    Plan,
    clear,
    close_lane,
    count_edges,
    count_ends,
    ending,
    fill_group,
    new_backward,
    new_forward,
    new_group,
    product,
    scatter,
    step_back,
    sweep_forward,
)
from torchlinear.kernels.cpu.weighing import FIRST, STOP, Weights, exponentiated, log_weights

# Something, and its slope. The slope of a `Forward` keeps each step's mean in `peaks`, and uses `reached` for products.
Forwards = tuple[Forward, Forward]
Backwards = tuple[Backward, Backward]


@jit_unexpanded
def sweep(part: int, start: int, stop: int, batch: Batch, plan: Plan, lines: Array, results: Results) -> None:
    """Do the planned sequences from `start` to `stop`, each apart, leaving NaN for any that fails the guard."""
    zero, size, graph, longest = blank(lines, TILE), batch.scores.shape[2], plan.graph, plan.lengths[start]
    logs, count = log_weights(batch, graph, lines, np.bool_(True)), len(graph.incoming.places)
    weights, opening = exponentiated(logs), logs.states[FIRST].copy()
    _turn_into_slopes(logs, weights)
    group, lines = new_group(lines, plan.room)
    forward, lines = new_forward(lines, size, count, longest, longest)
    rising, lines = new_forward(lines, size, count, longest, 1)
    backward, lines = new_backward(lines, size, count, plan.block)
    falling, shape = new_backward(lines, size, count, plan.block)[0], results.counts.shape
    counts = np.zeros((lane_count(zero), shape[1] * (results.gradient.size > 0), shape[2]), np.float64)
    for first in range(start, stop, lane_count(zero)):
        sequences = plan.sequences[first:stop][: lane_count(zero)]
        longest = fill_group(batch, sequences, group)
        sweep_forward(zero, batch.scores, group, graph.incoming, weights, opening, forward)
        _slope_forward(zero, graph.incoming, weights, logs, forward, rising, longest)
        for lane in range(len(sequences)):
            entropy = close_lane(group, weights, forward, lane) - _close_slope(
                group, weights, logs, forward, rising, lane
            )
            if math.isfinite(entropy):
                results.values[sequences[lane]], group.values[WEIGHT, lane] = entropy if entropy > 0 else 0.0, -1
            else:
                group.lengths[lane] = 0
        if results.gradient.size:
            _backward(
                zero,
                batch,
                group,
                graph,
                (weights, logs),
                (forward, rising),
                (backward, falling),
                longest,
                results.gradient,
                counts,
            )
            for lane in range(len(sequences)):
                hand_over(zero, counts[lane], results.tables[sequences[lane]])


@helper
def _turn_into_slopes(logs: Weights, weights: Weights) -> None:
    """Edges get their slopes, and states keep their logarithms, with 0 for what vanishes. Shifts change no entropy."""
    for values, factors in (logs.incoming, weights.incoming), (logs.outgoing, weights.outgoing):
        for entry in range(len(values)):
            for column in range(values.shape[1]):
                values[entry, column] = values[entry, column] * factors[entry, column] if factors[entry, column] else 0
    for row in range(3):
        weights.shifts[row] = 0
        for state in range(logs.states.shape[1]):
            if weights.states[row, state] == 0:
                logs.states[row, state] = 0


@helper
def _product_rule(
    zero: Lanes, bands: Bands, edges: tuple[Array, Array], vectors: tuple[Array, Array], terms: Array
) -> None:
    """Write the two `terms` [2,S+1,L] of the slope of a product."""
    for term in range(2):
        product(zero, bands, edges[term], vectors[1 - term], terms[term], False)


@helper
def _slope_forward(
    zero: Lanes, incoming: Bands, weights: Weights, slopes: Weights, forward: Forward, rising: Forward, longest: int
) -> None:
    size, count, terms = forward.scores.shape[1], weights.states.shape[1], rising.reached
    clear(zero, terms[0])
    clear(zero, terms[1])
    for step in range(longest):
        if step:
            vectors = forward.states[step - 1], rising.states[step - 1]
            _product_rule(zero, incoming, (weights.incoming, slopes.incoming), vectors, terms)
        mass, state = zero, 0
        for label in range(size):
            emission, score = (
                load(zero, forward.emissions, (step, label, 0)),
                load(zero, forward.scores, (step, label, 0)),
            )
            for _ in range(count // size):
                alpha, place = load(zero, forward.states, (step, state, 0)), (step > 0, state)
                slope = load(zero, terms, (0, state, 0)) + load(zero, terms, (1, state, 0))
                slope *= emission * repeat(zero, weights.states, place)
                slope = where(alpha > 0.0, slope + alpha * (score + repeat(zero, slopes.states, place)), 0.0)
                store(rising.states, (step, state, 0), slope)
                mass += slope
                state += 1
        norm = load(zero, forward.norms, (step, 0))
        mean = where(norm > 0.0, mass / norm, 0.0)
        store(rising.peaks, (step, 0), mean)
        for state in range(count):
            own = step, state, 0
            store(rising.states, own, load(zero, rising.states, own) - mean * load(zero, forward.states, own))
        store(rising.states, (step, count, 0), zero)


@helper
def _close_slope(
    group: Group, weights: Weights, slopes: Weights, forward: Forward, rising: Forward, lane: int
) -> float:
    """Return a lane's expected score, less the peaks and shifts. The stop's part of it is left in `rising.norms[0]`."""
    length, mass, slope = group.lengths[lane], 0.0, 0.0
    for state in range(weights.states.shape[1]):
        alpha, stop = forward.states[length - 1, state, lane], weights.states[STOP, state]
        mass += alpha * stop
        slope += (rising.states[length - 1, state, lane] + alpha * slopes.states[STOP, state]) * stop
    rising.norms[0, lane] = expected = slope / mass
    for step in range(length):
        expected += rising.peaks[step, lane]
    return expected


@helper
def _backward(
    zero: Lanes,
    batch: Batch,
    group: Group,
    graph: Graph,
    both: tuple[Weights, Weights],
    forwards: Forwards,
    backwards: Backwards,
    longest: int,
    gradient: Array,
    counts: Array,
) -> None:
    (weights, slopes), (forward, rising), (backward, falling) = both, forwards, backwards
    correction, drift, shares = zero, zero, load(zero, group.values, (WEIGHT, 0))
    clear(zero, backward.ratios[longest % len(falling.ratios)])
    clear(zero, falling.ratios[longest % len(falling.ratios)])
    for step in range(longest - 1, -1, -1):
        vectors = backward.ratios[(step + 1) % len(falling.ratios)], falling.ratios[(step + 1) % len(falling.ratios)]
        _product_rule(zero, graph.outgoing, (weights.outgoing, slopes.outgoing), vectors, rising.reached)
        following = step_back(zero, group, graph.outgoing, weights, forward, backward, step, correction)
        drift = _slope_back(zero, group, both, forwards, backward.beta, falling, step, correction, drift)
        correction = following
        scatter(falling.marginals, group, step, gradient)
        if step % len(falling.ratios) == 0:
            skip = integer(step == 0)
            for edges, left, right in (
                (slopes.incoming, forward.states, backward.ratios),
                (weights.incoming, rising.states, backward.ratios),
                (weights.incoming, forward.states, falling.ratios),
            ):
                count_edges(
                    shares,
                    graph.incoming,
                    edges,
                    left[step + skip - 1 :],
                    right[skip : longest - step],
                    batch.transitions.shape[1],
                    counts,
                )
    count_ends(shares, batch, group, falling.ratios[0], gradient, counts)


@helper
def _slope_back(
    zero: Lanes,
    group: Group,
    both: tuple[Weights, Weights],
    forwards: Forwards,
    betas: Array,
    falling: Backward,
    step: int,
    correction: Lanes,
    drift: Lanes,
) -> Lanes:
    """The slope of `step_back`. Return the marginals' summed slope: it is 0 but for rounding, and the next `drift`."""
    (weights, slopes), (forward, rising) = both, forwards
    size, count, terms = len(falling.marginals), weights.states.shape[1], rising.reached
    closing, weight = ending(zero, group, step), load(zero, group.values, (WEIGHT, 0))
    mean, stop_mean = load(zero, rising.peaks, (step, 0)), load(zero, rising.norms, (0, 0))
    mass, state = zero, 0
    for label in range(size):
        emission, score = load(zero, forward.emissions, (step, label, 0)), load(zero, forward.scores, (step, label, 0))
        marginal = zero
        for _ in range(count // size):
            alpha, beta, place = (
                load(zero, forward.states, (step, state, 0)),
                load(zero, betas, (state, 0)),
                (step > 0, state),
            )
            slope = (load(zero, terms, (0, state, 0)) + load(zero, terms, (1, state, 0))) * correction - drift * beta
            stopping = closing * repeat(zero, weights.states, (STOP, state))
            slope += where(stopping > 0.0, stopping * (repeat(zero, slopes.states, (STOP, state)) - stop_mean), 0.0)
            marginal += load(zero, rising.states, (step, state, 0)) * beta + alpha * slope
            slope += beta * (score + repeat(zero, slopes.states, place) - mean)
            slope *= emission * repeat(zero, weights.states, place)
            store(falling.ratios, (step % len(falling.ratios), state, 0), where(alpha > 0.0, slope, 0.0))
            state += 1
        store(falling.marginals, (label, 0), marginal * weight)
        mass += marginal
    store(falling.ratios, (step % len(falling.ratios), count, 0), zero)
    return mass
