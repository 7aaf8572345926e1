"""Paths from sweeps in `lockstep`: the best one at first order, and samples."""

import math

import numpy as np

from torchlinear.compiler import empty, helper, integer, jit_unexpanded
from torchlinear.kernels.cpu.batch import FAR, Array, Batch
from torchlinear.kernels.cpu.graph import Bands
from torchlinear.kernels.cpu.lanes import (
    Lanes,
    blank,
    doubles,
    fill,
    flag_bits,
    lane_count,
    load,
    maximum,
    repeat,
    store,
    where,
)
from torchlinear.kernels.cpu.lockstep import (
    LENGTH,
    TILE,
    Group,
    Plan,
    close_lane,
    edges_of,
    fill_group,
    gather,
    new_forward,
    new_group,
    product,
    sweep_forward,
)
from torchlinear.kernels.cpu.scratch import take
from torchlinear.kernels.cpu.weighing import FIRST, STOP, Weights, exponentiated, log_weights


@jit_unexpanded
def decode(
    part: int, start: int, stop: int, batch: Batch, plan: Plan, lines: Array, paths: Array, totals: Array
) -> None:
    """Write the labels `paths` [N], which hold -100 beforehand, and the float64 scores `totals` [B].

    The transitions must hold no NaN or +inf. The arithmetic is that of `viterbi`, so both settle near ties alike.
    """
    zero, size, incoming = blank(lines, TILE), batch.scores.shape[2], plan.graph.incoming
    weights, (group, lines) = log_weights(batch, plan.graph, lines, np.bool_(False)), new_group(lines, plan.room)
    best = take(lines, plan.lengths[start] + 2, size + 1)[0]
    labels, sums = empty(lane_count(zero), np.int64), empty(lane_count(zero), np.float64)
    for first in range(start, stop, lane_count(zero)):
        sequences = plan.sequences[first:stop][: lane_count(zero)]
        longest = fill_group(batch, sequences, group)
        store(sums, (0,), _forward(zero, batch.scores, group, incoming, weights, best, best[-1][:size], best[-2]))
        for step in range(longest - 1, -1, -1):
            for lane in range(len(sequences)):
                if step == group.lengths[lane] - 1:
                    labels[lane], top = _best_stop(best[step], weights.states[STOP], lane)
                    totals[sequences[lane]] = sums[lane] + top
                    if not math.isfinite(sums[lane] + top):
                        group.lengths[lane] = 0
                elif step < group.lengths[lane]:
                    labels[lane] = _best_source(best[step], incoming, weights.incoming, labels[lane], lane)
                if step < group.lengths[lane]:
                    paths[group.rows[lane, step]] = labels[lane]


@helper
def _forward(
    zero: Lanes, scores: Array, group: Group, incoming: Bands, weights: Weights, best: Array, lines: Array, into: Array
) -> Lanes:
    """Fill `best`, recentred at each step, and return what was subtracted: NaN if a score is NaN or +inf."""
    size, lowest = len(lines), fill(zero, -math.inf)
    shift = top = faults = zero
    subtracted = doubles(zero)
    for label in range(size):
        store(into, (label, 0), repeat(zero, weights.states, (FIRST, label)))
    for step in range(group.lengths[0]):
        peak = gather(zero, scores, group, step, lines)
        if step:
            product(lowest, incoming, weights.incoming, best[step - 1], into, True)
        for attempt in range(2):
            top = lowest
            for label in range(size):
                values = load(zero, lines, (label, 0))
                faults += where(values < math.inf, zero, math.nan)
                values = load(zero, into, (label, 0)) - shift + (values - peak)
                top = maximum(top, values)
                store(best, (step, label, 0), values)
            far = (top > -math.inf) & (top < -FAR)
            if attempt or not flag_bits(far):
                break
            peak += where(far, top, 0.0)
        store(best, (step, size, 0), lowest)
        subtracted += doubles(where(load(zero, group.values, (LENGTH, 0)) > step, shift, 0.0)) + peak
        shift = where(top > -math.inf, top, 0.0)
    return subtracted + faults


@helper
def _best_stop(best: Array, stops: Array, lane: int) -> tuple[int, float]:
    choice, top = 0, best[0, lane] + stops[0]
    for label in range(1, len(stops)):
        if best[label, lane] + stops[label] > top:
            choice, top = label, best[label, lane] + stops[label]
    return choice, top


@helper
def _best_source(best: Array, incoming: Bands, edges: Array, label: int, lane: int) -> int:
    """The lowest label that is best before `label`."""
    entries, column = edges_of(incoming, label)
    choice, top = 0, best[len(best) - 1, lane]
    for entry in entries:
        source = incoming.neighbours[entry, column]
        value = best[source, lane] + edges[entry, column]
        if value > top:
            choice, top = integer(source), value
    return choice


@jit_unexpanded
def draw(
    part: int,
    start: int,
    stop: int,
    batch: Batch,
    plan: Plan,
    lines: Array,
    uniforms: Array,
    paths: Array,
    totals: Array,
) -> None:
    """Turn `uniforms` [S,N] into `paths` [S,N], from the stop back. `totals` [B] keeps NaN where the guard fails."""
    zero, size, count = blank(lines, TILE), batch.scores.shape[2], len(plan.graph.incoming.places)
    logs, incoming = log_weights(batch, plan.graph, lines, np.bool_(True)), plan.graph.incoming
    weights, (group, lines), per_label = exponentiated(logs), new_group(lines, plan.room), count // size
    work = new_forward(lines, size, count, plan.lengths[start], 1)[0]
    states, sums = empty(lane_count(zero), np.int64), empty(count, np.float64)
    carried = empty(lane_count(zero), np.float64)
    for first in range(start, stop, lane_count(zero)):
        sequences = plan.sequences[first:stop][: lane_count(zero)]
        longest = fill_group(batch, sequences, group)
        sweep_forward(zero, batch.scores, group, incoming, weights, logs.states[FIRST], work)
        for lane in range(len(sequences)):
            totals[sequences[lane]] = close_lane(group, weights, work, lane)
            if math.isnan(totals[sequences[lane]]):
                group.lengths[lane] = 0
        for path in range(len(paths)):
            for step in range(longest - 1, -1, -1):
                for lane in range(len(sequences)):
                    remaining, forward = group.lengths[lane] - step, work.states[step]
                    if remaining <= 0:
                        continue
                    row = group.rows[lane, step]
                    # As in `sampling`, at order 2 one number draws the last two labels, and the others move up a row.
                    uniform = uniforms[path, row] if batch.order == 1 or remaining == 1 else carried[lane]
                    if remaining == 1:
                        state, carried[lane] = _draw_stop(forward, weights.states[STOP], lane, uniform, sums)
                    else:
                        state = _draw_source(forward, incoming, weights.incoming, states[lane], lane, uniform, sums)
                        carried[lane] = uniforms[path, row]
                    states[lane], paths[path, row] = state, state if per_label == 1 else state // per_label


@helper
def _draw_stop(forward: Array, stops: Array, lane: int, uniform: float, sums: Array) -> tuple[int, float]:
    """Return the last state, and a new uniform number: where in that state's share `uniform` fell."""
    mass = 0.0
    for state in range(len(stops)):
        mass += forward[state, lane] * stops[state]
        sums[state] = mass
    state = _find(sums, len(stops), mass, uniform)
    before = sums[state - 1] if state else 0.0
    return state, (uniform * mass - before) / (sums[state] - before)


@helper
def _draw_source(
    forward: Array, incoming: Bands, edges: Array, state: int, lane: int, uniform: float, sums: Array
) -> int:
    entries, column = edges_of(incoming, state)
    mass, count = 0.0, np.uint64(0)
    for entry in entries:
        mass += forward[incoming.neighbours[entry, column], lane] * edges[entry, column]
        sums[count] = mass
        count += np.uint64(1)
    found = integer(entries.start) + _find(sums, integer(count), mass, uniform)
    return integer(incoming.neighbours[found, column])


@helper
def _find(sums: Array, count: int, mass: float, uniform: float) -> int:
    """The first of `count` rising `sums` that passes the share `uniform` of the last. Its own term is never 0."""
    passed = 0
    for place in range(count):
        passed += (sums[place] <= uniform * mass) & (sums[place] < mass)
    return passed
