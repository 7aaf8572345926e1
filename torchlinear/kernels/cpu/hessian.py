"""The Hessian of log Z times a direction: the derivative of both log-space sweeps along that direction.

Read the direction as a second score d(y) of each path. The product is then the covariance of d with each count:

    mean(state)  = E[d of the path so far | state]
    change(edge) = share * (change(state) + marginal(state) * (mean(source) + d(edge) - E[the same | state]))

where `share` is the probability of the edge given the state it enters (compare Li and Eisner 2009).
"""

import math

import numpy as np

from torchlinear.compiler import empty, helper, jit_unexpanded
from torchlinear.kernels.cpu.batch import Array, Batch, find_rows, hand_over, top_transition
from torchlinear.kernels.cpu.lanes import blank, lane_count, load, store, total, where
from torchlinear.kernels.cpu.lattice import edge_scores, source, sources, state_scores, targets
from torchlinear.kernels.cpu.log_space import (
    TILE,
    Workspace,
    clear_states,
    credit_edges,
    credit_states,
    forward,
    new_workspace,
    shares,
    spoil,
    weigh_ways,
)


@jit_unexpanded
def multiply(
    part: int,
    start: int,
    stop: int,
    batch: Batch,
    along_scores: Array,
    along_transitions: Array,
    by_row: Array,
    by_table: Array,
) -> None:
    """Write the products into zeros: `by_row` like the scores, and `by_table` [B,H,K+1]."""
    work = new_workspace(batch, start, stop)
    rows, width = work.alpha.shape
    arriving, means = empty((rows, width), work.alpha.dtype), empty((rows, width), work.alpha.dtype)
    changes = empty((rows, width), work.alpha.dtype)
    counts = np.zeros((len(batch.transitions), width), np.float64)
    sound = top_transition(blank(work.alpha, TILE), batch) < math.inf
    for sequence in range(start, stop):
        length = find_rows(batch, sequence, work.lattice.rows)
        if length == 0:
            continue
        log_z = forward(batch, work, length) if sound else math.nan
        if math.isnan(log_z):
            spoil(work.lattice.rows, length, by_row, counts)
        elif log_z > -math.inf:
            direction = Batch(
                along_scores, along_transitions[sequence], batch.offsets, batch.mask, batch.labels, batch.order
            )
            _find_means(batch, direction, work, length, arriving, means)
            _start_backward(batch, direction, work, length, means, changes, counts)
            _backward(batch, direction, work, length, arriving, means, changes, by_row, counts)
        hand_over(blank(counts, TILE), counts, by_table[sequence])


@helper
def _find_means(batch: Batch, direction: Batch, work: Workspace, length: int, arriving: Array, means: Array) -> None:
    """Each state's mean, before (`arriving`) and after the state's own part of the direction."""
    lattice, size, zero = work.lattice, batch.scores.shape[2], blank(means, TILE)
    means[0, size] = 0.0
    for step in range(length):
        for target in targets(batch, lattice, step):
            for column in range(0, size, lane_count(zero)):
                mean = zero
                for entry in sources(batch, lattice, step):
                    row, previous, history = source(batch, lattice, step, target, entry)
                    share = shares(zero, batch, work, step, target, entry, column)
                    slope = edge_scores(zero, direction, lattice.rows[step], 0.0, previous, history, column)
                    mean += where(share > 0.0, share * (slope + means[row, previous]), 0.0)
                store(arriving, (target, column), mean)
                store(means, (target, column), mean + state_scores(zero, direction, lattice, step, 0.0, target, column))


@helper
def _start_backward(
    batch: Batch, direction: Batch, work: Workspace, length: int, means: Array, changes: Array, counts: Array
) -> None:
    """The marginals of the last token's states, and their changes."""
    ways, size, zero = work.ways, batch.scores.shape[2], blank(means, TILE)
    clear_states(zero, batch, work.lattice, length, work.marginals)
    clear_states(zero, batch, work.lattice, length, changes)
    count, overall = weigh_ways(batch, work, length, 0, size)[0], 0.0
    for way in range(count):
        state = ways.rows[way], ways.labels[way]
        work.marginals[state] = ways.weights[way]
        changes[state] = means[state] + direction.transitions[ways.histories[way], size]
        overall += ways.weights[way] * changes[state]
    for way in range(count):
        state = ways.rows[way], ways.labels[way]
        changes[state] = ways.weights[way] * (changes[state] - overall)
        counts[ways.histories[way], size] = changes[state]


@helper
def _backward(
    batch: Batch,
    direction: Batch,
    work: Workspace,
    length: int,
    arriving: Array,
    means: Array,
    changes: Array,
    by_row: Array,
    counts: Array,
) -> None:
    lattice, size, zero = work.lattice, batch.scores.shape[2], blank(means, TILE)
    for step in range(length - 1, -1, -1):
        token = lattice.rows[step]
        credit_states(zero, batch, lattice, step, changes, by_row)
        for target in targets(batch, lattice, step):
            for entry in sources(batch, lattice, step):
                row, previous, history = source(batch, lattice, step, target, entry)
                mass = moved = zero
                for column in range(0, size, lane_count(zero)):
                    share = shares(zero, batch, work, step, target, entry, column)
                    flow = share * load(zero, work.marginals, (target, column))
                    slope = edge_scores(zero, direction, token, 0.0, previous, history, column) + means[row, previous]
                    surplus = slope - load(zero, arriving, (target, column))
                    change = share * load(zero, changes, (target, column)) + where(flow > 0.0, flow * surplus, 0.0)
                    credit_edges(batch, token, previous, history, column, change, by_row, counts)
                    mass += flow
                    moved += change
                work.marginals[row, previous], changes[row, previous] = total(mass), total(moved)
