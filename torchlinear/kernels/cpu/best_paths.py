"""The k best paths of any chain: either order, plain or paired scores.

One Viterbi sweep gives the best way into every state. Any other path is a better one with one more detour: at some step
it takes a worse way, at a known cost, and from there back it takes the best. So the next path is always the cheapest
detour from a path already found (Lawler 1972; Eppstein 1998), and each costs only a walk back.
"""

import math

import numpy as np

from torchlinear.compiler import empty, helper, integer, jit_unexpanded
from torchlinear.kernels.cpu.batch import (
    Array,
    Batch,
    find_rows,
    most_rows,
    padded,
    top_transition,
)
from torchlinear.kernels.cpu.lanes import (
    Lanes,
    blank,
    fill,
    flag_bits,
    lane_count,
    lane_numbers,
    largest,
    load,
    load_some,
    lowest_bit,
    maximum,
    repeat,
    store,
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
    state_scores,
    targets,
)

_TILE = (0, 0)
# A detour is five numbers: its path's score, the rank of the path it leaves, the step, and the state it goes to.
_SCORE, _PARENT, _STEP, _ROW, _LABEL = range(5)


@jit_unexpanded
def search(part: int, start: int, stop: int, batch: Batch, paths: Array, totals: Array, pairs: bool | None) -> None:
    """Write `paths` [k,N] and their scores `totals` [B,k], which hold -100 and -inf beforehand.

    `pairs` is True at order 2. At order 1 it is None, so that Numba leaves out the code for pairs of labels.
    """
    size, zero = batch.scores.shape[2], blank(batch.transitions, _TILE)
    lattice, ways = new_lattice(size, most_rows(batch, start, stop)), new_ways(len(batch.transitions))
    best = empty((most_states(batch, lattice), padded(size + 1, zero)), batch.transitions.dtype)
    detours = empty((len(paths), 5), np.float64)
    leads, slots = empty((size + 1, best.shape[1]), best.dtype), empty(size + 1, np.int64)
    if pairs is not None:
        _set_leads(zero, leads, math.inf)
    # Finding the leads costs about as much as visiting every state twice, which a tag dictionary may never do.
    unpruned = 2.0 * size * size
    sound = top_transition(zero, batch) < math.inf
    for sequence in range(start, stop):
        length = find_rows(batch, sequence, lattice.rows)
        if length == 0:
            totals[sequence, 0] = 0.0
        elif not (sound and find_labels(zero, batch, lattice, length)):
            for rank in range(len(paths)):
                totals[sequence, rank] = math.nan
        else:
            unpruned -= lattice.starts[length + 2] ** 2 / length
            if pairs is not None and unpruned < 0:
                _find_leads(zero, batch, leads)
                unpruned = math.inf
            subtracted = _forward(zero, batch, lattice, length, best, leads, slots, pairs)
            if subtracted > -math.inf:
                for rank in range(_walk_back(batch, lattice, length, best, ways, detours, paths)):
                    totals[sequence, rank] = subtracted + detours[rank, _SCORE]


@helper
def _set_leads(zero: Lanes, leads: Array, value: float) -> None:
    for oldest in range(len(leads)):
        for column in range(0, leads.shape[1], lane_count(zero)):
            store(leads, (oldest, column), fill(zero, value))


@helper
def _find_leads(zero: Lanes, batch: Batch, leads: Array) -> None:
    """At order 2, leads[a,b] is the most by which a transition out of (a, b) beats the same one out of any (a', b).

    A state further behind the best one with the same last label is on no best path into the next token.
    """
    size, lowest = batch.scores.shape[2], fill(zero, -math.inf)
    _set_leads(zero, leads, 0.0)
    for middle in range(size):
        for column in range(0, size, lane_count(zero)):
            deficit = lowest
            for oldest in range(size):
                place = oldest * (size + 1) + middle, column
                deficit = maximum(deficit, zero - load_some(lowest, batch.transitions, place, size - column))
            for oldest in range(size):
                place = oldest * (size + 1) + middle, column
                # What is forbidden for all gives NaN here, and `maximum` passes over that.
                lead = largest(maximum(zero, load_some(lowest, batch.transitions, place, size - column) + deficit))
                if lead > leads[oldest, middle]:
                    leads[oldest, middle] = lead


@helper
def _forward(
    zero: Lanes,
    batch: Batch,
    lattice: Lattice,
    length: int,
    best: Array,
    leads: Array,
    slots: Array,
    pairs: bool | None,
) -> float:
    """Fill `best`, recentred at each step, and return what was subtracted, or -inf if no path gets through."""
    size, lowest = batch.scores.shape[2], fill(zero, -math.inf)
    shift = top = subtracted = 0.0
    for column in range(0, size + 1, lane_count(zero)):
        store(best, (0, column), where(lane_numbers(zero) == size - column, 0.0, lowest))
    for step in range(length):
        for attempt in range(2):
            if pairs is None:
                _first_order_step(zero, batch, lattice, step, best)
            else:
                _second_order_step(zero, batch, lattice, step, best, leads, slots)
            high = lowest
            for target in targets(batch, lattice, step):
                for column in range(0, size, lane_count(zero)):
                    values = load(zero, best, (target, column)) - shift
                    values += state_scores(zero, batch, lattice, step, lattice.peaks[step], target, column)
                    high = maximum(high, values)
                    store(best, (target, column), values)
            top = largest(high)
            if attempt or not lower_peak(batch, lattice, step, top):
                break
        if top == -math.inf:
            return top
        subtracted += shift + lattice.peaks[step]
        shift = top
    return subtracted


@helper
def _first_order_step(zero: Lanes, batch: Batch, lattice: Lattice, step: int, best: Array) -> None:
    for column in range(0, batch.scores.shape[2], lane_count(zero)):
        values = fill(zero, -math.inf)
        for entry in entries(lattice, step + 1):
            previous = integer(lattice.labels[entry])
            edges = edge_scores(zero, batch, lattice.rows[step], lattice.peaks[step], previous, previous, column)
            values = maximum(values, edges + best[step, previous])
        store(best, (step + 1, column), values)


@helper
def _second_order_step(
    zero: Lanes, batch: Batch, lattice: Lattice, step: int, best: Array, leads: Array, slots: Array
) -> None:
    """Push each state that can still win along its row of transitions. `slots` [K+1] finds a label's target row."""
    size, lowest = batch.scores.shape[2], fill(zero, -math.inf)
    for target in entries(lattice, step + 1):
        slots[lattice.labels[target]] = target
        for column in range(0, size + 1, lane_count(zero)):
            store(best, (target, column), lowest)
    for first in range(0, size + 1, lane_count(zero)):
        high = lowest
        for row in entries(lattice, step):
            high = maximum(high, load(zero, best, (row, first)))
        for row in entries(lattice, step):
            oldest, values = lattice.labels[row], load(zero, best, (row, first))
            beaten = flag_bits(values + load(zero, leads, (oldest, first)) < high)
            bits = flag_bits(values > -math.inf) & ~beaten
            while bits:
                middle = first + lowest_bit(bits)
                target, history, value = slots[middle], oldest * (size + 1) + middle, repeat(zero, best, (row, middle))
                for column in range(0, size, lane_count(zero)):
                    edges = load_some(lowest, batch.transitions, (history, column), size - column)
                    store(best, (target, column), maximum(load(zero, best, (target, column)), edges + value))
                bits &= bits - 1


@helper
def _walk_back(
    batch: Batch, lattice: Lattice, length: int, best: Array, ways: Ways, detours: Array, paths: Array
) -> int:
    """Write the paths, best first, and return how many there are. `detours` [k,5] is kept in order of score."""
    count, first = find_ways(batch, lattice, best, length, 0, batch.scores.shape[2], ways)
    found = 0
    for way in range(count):
        found = _offer(detours, found, ways.weights[way], 0, length, ways.rows[way], ways.labels[way])
    rank = 0
    while rank < found:
        score, parent = detours[rank, _SCORE], integer(detours[rank, _PARENT])
        fork, row, label = integer(detours[rank, _STEP]), integer(detours[rank, _ROW]), integer(detours[rank, _LABEL])
        for step in range(fork, length):
            paths[rank, lattice.rows[step]] = paths[parent, lattice.rows[step]]
        for step in range(fork - 1, -1, -1):
            paths[rank, lattice.rows[step]] = label
            count, first = find_ways(batch, lattice, best, step, row, label, ways)
            for way in range(count if rank + 1 < len(paths) else 0):
                if way != first:
                    worse = score - (ways.weights[first] - ways.weights[way])
                    found = _offer(detours, found, worse, rank, step, ways.rows[way], ways.labels[way])
            row, label = ways.rows[first], ways.labels[first]
        rank += 1
    return found


@helper
def _offer(detours: Array, found: int, score: float, parent: int, step: int, row: int, label: int) -> int:
    """Insert a detour after all that are as good, if it is among the k best. Return how many there now are."""
    if found == len(detours):
        if score <= detours[found - 1, _SCORE]:
            return found
        found -= 1
    place = found
    while place and detours[place - 1, _SCORE] < score:
        for field in range(5):
            detours[place, field] = detours[place - 1, field]
        place -= 1
    detours[place, _SCORE], detours[place, _PARENT], detours[place, _STEP] = score, parent, step
    detours[place, _ROW], detours[place, _LABEL] = row, label
    return found + 1
