"""Sweep a group of sequences in step, one in each lane of a vector, along the legal transitions only.

The other kernels put a token's labels in the lanes, so they must visit every pair of labels. Here an edge of `graph`
is one multiplication for the whole group, a forbidden transition is none, and no lane is idle for want of labels.
This serves plain scores at either order. It is the guarded recursion of `first_order` and `scaled`, over states:

    forward_t = (forward_t-1 @ weights) * gains * emission_t     emission_t = exp(scores_t - peak) / sum(forward_t-1)
    beta_t    = weights @ ratio_t+1                              ratio_t = beta_t * gains * emission_t

This file has the steps, and the files named `lockstep_*` have the kernels. L is the number of lanes.
"""

import math
from typing import NamedTuple

import numpy as np

from torchlinear.compiler import allocating_helper, empty, helper
from torchlinear.kernels.cpu.batch import Array, Batch, find_rows
from torchlinear.kernels.cpu.exponential import exp
from torchlinear.kernels.cpu.graph import BAND, Bands, Graph
from torchlinear.kernels.cpu.lanes import Lanes, fill, flag_bits, load, maximum, pick, repeat, store, total, where
from torchlinear.kernels.cpu.scaled import floor_of
from torchlinear.kernels.cpu.scratch import take
from torchlinear.kernels.cpu.transposing import lanes_to_rows, rows_to_lanes
from torchlinear.kernels.cpu.weighing import FIRST, LATER, STOP, Weights

TILE = (0,)
# The rows of `Group.values`: each lane's length, 1 / its last sum, and its weight. They are 0 in an idle lane.
LENGTH, CLOSING, WEIGHT = range(3)


class Plan(NamedTuple):
    """What `planning` gives a kernel."""

    sequences: Array  # those to do, longest first; none is empty
    lengths: Array  # their numbers of live rows
    room: int  # the most rows of a sequence, live or not
    graph: Graph
    block: int  # the backward sweep keeps this many steps, and adds up their transition counts together


class Group(NamedTuple):
    """The sequences in the lanes."""

    rows: Array  # [L,T]: their live rows
    lengths: Array  # [L]: 0 for a lane that is idle, or whose sequence was declined
    starts: Array  # [L]: where their scores at one step begin among all scores, or -1
    values: Array  # [3,L]


class Forward(NamedTuple):
    """What the forward sweep leaves."""

    scores: Array  # [T or 1,K,L], less their peaks
    peaks: Array  # [T,L]
    emissions: Array  # [T,K,L]
    states: Array  # [T,S+1,L]
    norms: Array  # [T,L]: the sums of `states`, or NaN where the guard failed
    reached: Array  # [2,S+1,L]: positive where a legal path arrives, for this token and the last


class Backward(NamedTuple):
    """The backward sweep's buffers."""

    beta: Array  # [S+1,L]
    ratios: Array  # [block,S+1,L]: step t is at t % block
    marginals: Array  # [K,L]


def count_lines(size: int, count: int, longest: int, block: int) -> int:
    """The most lines that `new_group`, `new_forward` and `new_backward` take together, for K = `size`, S = `count`."""
    return (longest + block + 3) * (count + 2 * size + 3)


@allocating_helper
def new_group(lines: Array, room: int) -> tuple[Group, Array]:
    """Like the next two, this takes its buffers from `lines`, and also returns the rest of them."""
    (values, lines), lanes = take(lines, 1, 3), lines.shape[1]
    lengths, starts = empty(lanes, np.int64), empty(lanes, np.int64)
    return Group(empty((lanes, room), np.int64), lengths, starts, values[0]), lines


@allocating_helper
def new_forward(lines: Array, size: int, count: int, longest: int, kept_scores: int) -> tuple[Forward, Array]:
    sums, lines = take(lines, 2, longest)
    by_label, lines = take(lines, kept_scores + longest, size)
    by_state, lines = take(lines, 2 + longest, count + 1)
    return Forward(by_label[:kept_scores], sums[0], by_label[kept_scores:], by_state[2:], sums[1], by_state[:2]), lines


@allocating_helper
def new_backward(lines: Array, size: int, count: int, block: int) -> tuple[Backward, Array]:
    by_state, lines = take(lines, block + 1, count + 1)
    marginals, lines = take(lines, 1, size)
    return Backward(by_state[0], by_state[1:], marginals[0]), lines


@helper
def fill_group(batch: Batch, sequences: Array, group: Group) -> int:
    """Put the first of `sequences` in the lanes. They come longest first; return that length."""
    for lane in range(len(group.lengths)):
        length = find_rows(batch, sequences[lane], group.rows[lane]) if lane < len(sequences) else 0
        group.lengths[lane] = group.values[LENGTH, lane] = length
        group.values[CLOSING, lane] = group.values[WEIGHT, lane] = 0
    longest: int = group.lengths[0]
    return longest


@helper
def _find_starts(group: Group, step: int, size: int) -> None:
    for lane in range(len(group.starts)):
        group.starts[lane] = group.rows[lane, step] * size if step < group.lengths[lane] else -1


@helper
def gather(zero: Lanes, scores: Array, group: Group, step: int, lines: Array) -> Lanes:
    """Copy the lanes' scores at one step into `lines` [K,L], with -inf after a sequence's end. Return the peaks."""
    size, high = len(lines), fill(zero, -math.inf)
    _find_starts(group, step, size)
    if size < 4:
        for label in range(size):
            rows_to_lanes(lines, label, scores, group.starts, (0,))
    for label in range(0, size * (size >= 4), 4):
        rows_to_lanes(lines, label if label + 4 < size else size - 4, scores, group.starts, (0, 0, 0, 0))
    for label in range(size):
        high = maximum(high, load(zero, lines, (label, 0)))
    return where(high > -math.inf, high, 0.0)


@helper
def scatter(lines: Array, group: Group, step: int, gradient: Array) -> None:
    """Copy `lines` [K,L] to the lanes' rows of `gradient` at one step."""
    size = len(lines)
    _find_starts(group, step, size)
    if size < 4:
        for label in range(size):
            lanes_to_rows(lines, label, gradient, group.starts, (0,))
    for label in range(0, size * (size >= 4), 4):
        lanes_to_rows(lines, label if label + 4 < size else size - 4, gradient, group.starts, (0, 0, 0, 0))


@helper
def _extend(best: bool, sums: Lanes, values: Lanes, weight: Lanes) -> Lanes:
    return maximum(sums, values + weight) if best else sums + values * weight


@helper
def product(nothing: Lanes, bands: Bands, weights: Array, vectors: Array, result: Array, best: bool) -> None:
    """Multiply `vectors` [S+1,L] by the graph. `nothing` is 0, or -inf if `best` asks for a maximum of sums."""
    neighbours = bands.neighbours
    for band in range(len(bands.shared)):
        first = second = third = fourth = nothing
        entries = range(np.uint64(bands.starts[band]), np.uint64(bands.starts[band + 1]))
        if bands.shared[band]:
            for entry in entries:
                values = load(nothing, vectors, (neighbours[entry, 0], 0))
                first = _extend(best, first, values, repeat(nothing, weights, (entry, 0)))
                second = _extend(best, second, values, repeat(nothing, weights, (entry, 1)))
                third = _extend(best, third, values, repeat(nothing, weights, (entry, 2)))
                fourth = _extend(best, fourth, values, repeat(nothing, weights, (entry, 3)))
        else:
            for entry in entries:
                values = load(nothing, vectors, (neighbours[entry, 0], 0))
                first = _extend(best, first, values, repeat(nothing, weights, (entry, 0)))
                values = load(nothing, vectors, (neighbours[entry, 1], 0))
                second = _extend(best, second, values, repeat(nothing, weights, (entry, 1)))
                values = load(nothing, vectors, (neighbours[entry, 2], 0))
                third = _extend(best, third, values, repeat(nothing, weights, (entry, 2)))
                values = load(nothing, vectors, (neighbours[entry, 3], 0))
                fourth = _extend(best, fourth, values, repeat(nothing, weights, (entry, 3)))
        store(result, (bands.states[band, 0], 0), first)
        store(result, (bands.states[band, 1], 0), second)
        store(result, (bands.states[band, 2], 0), third)
        store(result, (bands.states[band, 3], 0), fourth)
    store(result, (len(result) - 1, 0), nothing)


@helper
def edges_of(bands: Bands, state: int) -> tuple[range, int]:
    """The entries that hold a state's edges, and its column in them."""
    place = bands.places[state]
    return range(np.uint64(bands.starts[place >> 2]), np.uint64(bands.starts[(place >> 2) + 1])), place & (BAND - 1)


@helper
def sweep_forward(
    zero: Lanes, scores: Array, group: Group, incoming: Bands, weights: Weights, opening: Array, work: Forward
) -> None:
    """Fill `work`. `opening` [S] is -inf for the states that may not come first."""
    size, floor = scores.shape[2], floor_of(work.states)
    per_label, scale = len(opening) // size, zero + 1.0
    for parity in range(2):
        store(work.reached, (parity, len(opening), 0), zero)
    for step in range(group.lengths[0]):
        lines, states = work.scores[step % len(work.scores)], work.states[step]
        peak = gather(zero, scores, group, step, lines)
        if step:
            product(zero, incoming, weights.incoming, work.states[step - 1], states, False)
        else:
            for state in range(len(states)):
                store(states, (state, 0), fill(zero, state < len(opening) and opening[state] > -math.inf))
        mass, state = zero, 0
        for label in range(size):
            centred = load(zero, lines, (label, 0)) - peak
            emission = exp(centred) * scale
            store(lines, (label, 0), centred)
            store(work.emissions, (step, label, 0), emission)
            for _ in range(per_label):
                arriving = load(zero, states, (state, 0))
                weak = (centred > -math.inf) & (arriving < floor)
                if flag_bits(weak) and step:
                    reachable = _reachable(zero, incoming, work.reached[(step - 1) & 1], state)
                    mass += where(weak & (reachable > 0.0), math.nan, zero)
                forward = arriving * (emission * repeat(zero, weights.states, (step > 0, state)))
                store(work.reached, (step & 1, state, 0), where(centred > -math.inf, arriving, 0.0))
                store(states, (state, 0), forward)
                mass += forward
                state += 1
        store(work.peaks, (step, 0), peak)
        store(work.norms, (step, 0), mass)
        scale = where(mass > floor, 1.0 / mass, 0.0)


@helper
def _reachable(zero: Lanes, incoming: Bands, reached: Array, state: int) -> Lanes:
    """Positive in the lanes where a state may follow one that was reached."""
    entries, column = edges_of(incoming, state)
    found = zero
    for entry in entries:
        found = maximum(found, load(zero, reached, (incoming.neighbours[entry, column], 0)))
    return found


@helper
def close_lane(group: Group, weights: Weights, work: Forward, lane: int) -> float:
    """Return a lane's log Z, less the peaks, or NaN if the guard failed."""
    length, floor = group.lengths[lane], floor_of(work.states)
    stops, last = weights.states[STOP], 0.0
    for state in range(len(stops)):
        last += work.states[length - 1, state, lane] * stops[state]
    if not (last > floor and work.norms[length - 1, lane] > floor):
        return math.nan
    log_z, scale = weights.shifts[FIRST] + weights.shifts[STOP], last
    for step in range(length - 1):
        if not work.norms[step, lane] > floor:
            return math.nan
        if not 1e-100 < scale < 1e100:
            log_z, scale = log_z + math.log(scale), 1.0
        log_z, scale = log_z + weights.shifts[LATER], scale * work.norms[step, lane]
    group.values[CLOSING, lane] = 1 / last
    return float(log_z + math.log(scale))


@helper
def ending(zero: Lanes, group: Group, step: int) -> Lanes:
    """What turns the stop weights into beta, in the lanes whose last token is `step`; 0 in the others."""
    return where(load(zero, group.values, (LENGTH, 0)) == step + 1, load(zero, group.values, (CLOSING, 0)), 0.0)


@helper
def step_back(
    zero: Lanes,
    group: Group,
    outgoing: Bands,
    weights: Weights,
    forward: Forward,
    work: Backward,
    step: int,
    correction: Lanes,
) -> Lanes:
    """Find one step's beta, ratios and weighted marginals.

    Rounding makes the marginals' sum drift from 1. Each step returns the `correction` with which the next undoes that.
    """
    size, slot = len(work.marginals), step % len(work.ratios)
    per_label, closing = weights.states.shape[1] // size, ending(zero, group, step)
    weight = load(zero, group.values, (WEIGHT, 0))
    product(zero, outgoing, weights.outgoing, work.ratios[(step + 1) % len(work.ratios)], work.beta, False)
    mass, state = zero, 0
    for label in range(size):
        emission, marginal = load(zero, forward.emissions, (step, label, 0)), zero
        for _ in range(per_label):
            beta = load(zero, work.beta, (state, 0)) * correction + closing * repeat(
                zero, weights.states, (STOP, state)
            )
            ratio = beta * (emission * repeat(zero, weights.states, (step > 0, state)))
            alpha = load(zero, forward.states, (step, state, 0))
            marginal += alpha * beta
            store(work.beta, (state, 0), beta)
            store(work.ratios, (slot, state, 0), where(alpha > 0.0, ratio, 0.0))
            state += 1
        store(work.marginals, (label, 0), marginal * weight)
        mass += marginal
    store(work.ratios, (slot, state, 0), zero)
    return where(mass > 0.0, 1.0 / mass, 0.0)


@helper
def clear(zero: Lanes, lines: Array) -> None:
    for line in range(len(lines)):
        store(lines, (line, 0), zero)


@helper
def count_edges(
    shares: Lanes, incoming: Bands, weights: Array, left: Array, right: Array, span: int, counts: Array
) -> None:
    """Add each edge's weight * sum over t of left[t,source] * right[t,target] to `counts`, times the lanes' `shares`.

    `counts` is [L,H,more than K] to keep the lanes apart, or [1,H,more than K] to add them up.
    """
    zero, neighbours = fill(shares, 0.0), incoming.neighbours
    for band in range(len(incoming.shared)):
        states = incoming.states[band]
        one, two, three, four = states[0], states[1], states[2], states[3]
        labels = one % span, two % span, three % span, four % span
        for entry in range(np.uint64(incoming.starts[band]), np.uint64(incoming.starts[band + 1])):
            first = second = third = fourth = zero
            sources = neighbours[entry]
            if incoming.shared[band]:
                for step in range(len(right)):
                    values = load(zero, left, (step, sources[0], 0))
                    first += values * load(zero, right, (step, one, 0))
                    second += values * load(zero, right, (step, two, 0))
                    third += values * load(zero, right, (step, three, 0))
                    fourth += values * load(zero, right, (step, four, 0))
            else:
                for step in range(len(right)):
                    first += load(zero, left, (step, sources[0], 0)) * load(zero, right, (step, one, 0))
                    second += load(zero, left, (step, sources[1], 0)) * load(zero, right, (step, two, 0))
                    third += load(zero, left, (step, sources[2], 0)) * load(zero, right, (step, three, 0))
                    fourth += load(zero, left, (step, sources[3], 0)) * load(zero, right, (step, four, 0))
            credit(first * weights[entry, 0], shares, counts, sources[0], labels[0])
            credit(second * weights[entry, 1], shares, counts, sources[1], labels[1])
            credit(third * weights[entry, 2], shares, counts, sources[2], labels[2])
            credit(fourth * weights[entry, 3], shares, counts, sources[3], labels[3])


@helper
def credit(amounts: Lanes, shares: Lanes, counts: Array, history: int, label: int) -> None:
    """Add to one cell of `counts`, as `count_edges` does. A lane with no share may hold NaN."""
    amounts = where(shares == 0.0, 0.0, amounts * shares)
    if len(counts) == 1:
        counts[0, np.uint64(history), np.uint64(label)] += total(amounts)
    else:
        for lane in range(len(counts)):
            counts[lane, np.uint64(history), np.uint64(label)] += pick(amounts, lane)


@helper
def count_ends(shares: Lanes, batch: Batch, group: Group, firsts: Array, gradient: Array, counts: Array) -> None:
    """Add the start and the stop to `counts`. `firsts` [S+1,L] has the first token's amounts for each state."""
    size = batch.scores.shape[2]
    start = counts.shape[1] - 1
    for state in range(len(firsts) - 1):
        amounts, label = load(shares, firsts, (state, 0)), state if batch.order == 1 else state // (size + 1)
        credit(amounts, shares, counts, start, label)
        if batch.order == 2:
            credit(amounts, shares, counts, start - size + label, state % (size + 1))
    for lane in range(len(group.lengths) if batch.order == 1 else 0):
        for label in range(size if group.lengths[lane] else 0):
            counts[lane % len(counts), label, size] += gradient[group.rows[lane, group.lengths[lane] - 1], 0, label]
