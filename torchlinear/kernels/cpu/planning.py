"""Decide whether sweeping in `lockstep` beats another kernel on a batch, and if so run it on groups of sequences.

A group takes as long as its longest sequence, however many lanes are idle. So lockstep wins when there are enough
sequences of similar length, or few legal transitions. Costs are rough nanoseconds on one core.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from torchlinear.compiler import jit_unexpanded
from torchlinear.kernels.cpu import graph, scratch
from torchlinear.kernels.cpu.batch import Array, Batch, is_live, most_rows
from torchlinear.kernels.cpu.lanes import LINE_BYTES
from torchlinear.kernels.cpu.lockstep import Plan, count_lines
from torchlinear.kernels.cpu.threads import count_parts, run_parts, split_into

# What planning itself costs.
_OVERHEAD = 30_000
_BLOCK = 32
# Limits on memory: the edges of a graph, and the bytes of one thread's forward states.
_MOST_EDGES, _MOST_BYTES = 1 << 21, 1 << 27


class Lockstep(NamedTuple):
    """A kernel(part, start, stop, batch, plan, lines, ...), and what one step of a group costs it."""

    kernel: Callable[..., None]
    edge_cost: float
    state_cost: float
    label_cost: float
    copies: int = 1  # how many sets of the sweeps' buffers it takes from `lines`


def try_lockstep(way: Lockstep, batch: Batch, rival: float, parts: int, values: Array, *arguments: object) -> bool:
    """Run a kernel on at most `parts` threads, unless one that costs `rival` a token would be quicker.

    It is given the sequences whose entry in `values` [B] is NaN, but for empty ones, whose value becomes 0.
    """
    (size, previous, labels), dtype = batch.scores.shape, batch.scores.dtype
    count, states, lanes = len(values), graph.count_states(batch), LINE_BYTES // dtype.itemsize
    least = way.state_cost * states + way.label_cost * labels
    if previous > 1 or rival * size < 5 * _OVERHEAD or least >= rival * min(count, lanes):
        return False
    table, steps = np.empty((2, count), np.int64), np.empty(-(-count // lanes) + 1, np.int64)
    count, tokens, room, longest, total = _sort(batch, values, lanes, table, steps)
    legal = graph.legal_edges(batch)
    edges = np.count_nonzero(legal)
    if not count or edges > _MOST_EDGES or longest * states * LINE_BYTES > _MOST_BYTES:
        return False
    step = least + way.edge_cost * edges
    if _OVERHEAD + step * max(longest, total / parts) >= rival * tokens / parts:
        return False
    groups = split_into(steps[: -(-count // lanes) + 1], min(parts, count_parts(step * total)))
    plan = Plan(table[0], table[1], room, graph.graph_of(legal), _BLOCK)

    def run(part: int, start: int, stop: int) -> None:
        lines = scratch.borrow(way.copies * count_lines(labels, states, int(table[1, start]), plan.block))
        way.kernel(part, start, stop, batch, plan, lines.view(dtype), *arguments)
        scratch.give_back(lines)

    run_parts(run, sorted({min(group * lanes, count) for group in groups}))
    return True


@jit_unexpanded
def _sort(batch: Batch, values: Array, lanes: int, table: Array, steps: Array) -> tuple[int, int, int, int, int]:
    """List the sequences to do and their lengths in `table` [2,B], longest first, and each group's start in `steps`.

    Return how many there are, their tokens, the most rows and the most tokens of any, and the steps of all groups.
    """
    room = most_rows(batch, 0, len(values))
    lengths, places = np.zeros(len(values), np.int64), np.zeros(room + 1, np.int64)
    for sequence in range(len(values)):
        if math.isnan(values[sequence]):
            for row in range(batch.offsets[sequence], batch.offsets[sequence + 1]):
                lengths[sequence] += is_live(batch, row)
            places[lengths[sequence]] += 1
            if lengths[sequence] == 0:
                values[sequence] = 0
    count = tokens = steps[0] = total = 0
    for length in range(room, 0, -1):
        places[length], count = count, count + places[length]
    for sequence in range(len(values)):
        length = lengths[sequence]
        if length:
            table[0, places[length]], table[1, places[length]] = sequence, length
            places[length] += 1
            tokens += length
    for group in range((count + lanes - 1) // lanes):
        total += table[1, group * lanes]
        steps[group + 1] = total
    return count, tokens, room, table[1, 0], total
