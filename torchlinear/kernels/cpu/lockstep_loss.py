"""Forward-backward in `lockstep`: log Z or the loss, the marginals and the transition counts."""

import math

import numpy as np

from torchlinear.compiler import empty, helper, integer, jit_unexpanded
from torchlinear.kernels.cpu.batch import Array, Batch, Results, gold_score, hand_over, subtract_gold
from torchlinear.kernels.cpu.graph import Bands, Graph
from torchlinear.kernels.cpu.lanes import Lanes, blank, lane_count, load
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
    edges_of,
    fill_group,
    new_backward,
    new_forward,
    new_group,
    scatter,
    step_back,
    sweep_forward,
)
from torchlinear.kernels.cpu.scaled import SMALL_LOSS
from torchlinear.kernels.cpu.weighing import FIRST, STOP, Weights, exponentiated, log_weights


@jit_unexpanded
def sweep(part: int, start: int, stop: int, batch: Batch, plan: Plan, lines: Array, results: Results) -> None:
    """Do the planned sequences from `start` to `stop`, leaving NaN for any that fails the guard or is not finite."""
    zero, size, count = blank(lines, TILE), batch.scores.shape[2], len(plan.graph.incoming.places)
    logs, incoming = log_weights(batch, plan.graph, lines, np.bool_(True)), plan.graph.incoming
    weights, excess = exponentiated(logs), empty(lane_count(zero), np.float64)
    group, lines = new_group(lines, plan.room)
    forward, lines = new_forward(lines, size, count, plan.lengths[start], 1)
    backward, counts = new_backward(lines, size, count, plan.block)[0], results.counts[part : part + 1]
    if results.separate and results.tables.size:
        counts = np.zeros((lane_count(zero), counts.shape[1], counts.shape[2]), np.float64)
    for first in range(start, stop, lane_count(zero)):
        sequences = plan.sequences[first:stop][: lane_count(zero)]
        longest, declined = fill_group(batch, sequences, group), 0
        sweep_forward(zero, batch.scores, group, incoming, weights, logs.states[FIRST], forward)
        for lane in range(len(sequences)):
            length = group.lengths[lane]
            value = close_lane(group, weights, forward, lane)
            value -= gold_score(batch, group.rows[lane], forward.peaks[:, lane], length)
            if math.isfinite(value):
                results.values[sequences[lane]], group.values[WEIGHT, lane] = value, results.weights[sequences[lane]]
            else:
                group.lengths[lane], declined = 0, declined + 1
            excess[lane] = 0.0 if batch.labels.size and -math.inf < value < SMALL_LOSS else -1.0
        _small_losses(batch, group, incoming, weights.incoming, weights.states[STOP], forward, longest, excess)
        for lane in range(len(sequences)):
            if excess[lane] >= 0:
                results.values[sequences[lane]] = math.log1p(excess[lane])
        if results.gradient.size and declined < len(sequences):
            _backward(zero, batch, group, plan.graph, weights, forward, backward, longest, results, counts)
            _subtract_gold(zero, batch, group, sequences, results, counts)
        # When float32 is too narrow for most sequences, the rest are better left to float64.
        if 2 * declined > len(sequences) and lines.itemsize == 4:
            return


@helper
def _backward(
    zero: Lanes,
    batch: Batch,
    group: Group,
    graph: Graph,
    weights: Weights,
    forward: Forward,
    work: Backward,
    longest: int,
    results: Results,
    counts: Array,
) -> None:
    """Write the weighted marginals, and add the expected transitions to `counts` if they are wanted."""
    correction, shares, span = zero, load(zero, group.values, (WEIGHT, 0)), batch.transitions.shape[1]
    clear(zero, work.ratios[longest % len(work.ratios)])
    for step in range(longest - 1, -1, -1):
        correction = step_back(zero, group, graph.outgoing, weights, forward, work, step, correction)
        scatter(work.marginals, group, step, results.gradient)
        if step % len(work.ratios) == 0 and results.tables.size:
            skip = integer(step == 0)
            left, right = forward.states[step + skip - 1 :], work.ratios[skip : longest - step]
            count_edges(shares, graph.incoming, weights.incoming, left, right, span, counts)
    if results.tables.size:
        count_ends(shares, batch, group, work.ratios[0], results.gradient, counts)


@helper
def _subtract_gold(zero: Lanes, batch: Batch, group: Group, sequences: Array, results: Results, counts: Array) -> None:
    for lane in range(len(sequences)):
        sequence, length = sequences[lane], group.lengths[lane]
        if length and results.tables.size:
            own = counts[lane % len(counts)]
            subtract_gold(batch, group.rows[lane], length, results.weights[sequence], results.gradient, own)
            if results.separate:
                hand_over(zero, own, results.tables[sequence])


@helper
def _gold_state(batch: Batch, rows: Array, length: int, step: int) -> int:
    size: int = batch.scores.shape[2]
    label: int = batch.labels[rows[step]]
    if batch.order == 1:
        return label
    return label * (size + 1) + (batch.labels[rows[step + 1]] if step + 1 < length else size)


@helper
def _small_losses(
    batch: Batch, group: Group, incoming: Bands, edges: Array, stops: Array, work: Forward, longest: int, excess: Array
) -> None:
    """Turn each 0 in `excess` [L] into the odds against that lane's gold path, as in `scaled.odds`."""
    for step in range(longest if batch.labels.size else 0):
        states = work.states[step]
        for lane in range(len(excess)):
            length = group.lengths[lane]
            if step >= length or excess[lane] < 0:
                continue
            gold, others, kept = _gold_state(batch, group.rows[lane], length, step), 0.0, 0.0
            # With the gold state's term set aside, the sum needs no test.
            own, states[gold, lane] = states[gold, lane], 0
            if step == length - 1:
                kept = stops[gold]
                for state in range(len(stops)):
                    others += states[state, lane] * stops[state]
            else:
                entries, column = edges_of(incoming, _gold_state(batch, group.rows[lane], length, step + 1))
                for entry in entries:
                    source, weight = incoming.neighbours[entry, column], edges[entry, column]
                    others += states[source, lane] * weight
                    kept = weight if source == gold else kept
            states[gold, lane] = own
            excess[lane] += (1 + excess[lane]) * others / (kept * own)
