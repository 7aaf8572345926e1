"""The states of one sequence, at either order, leaving out labels whose score is -inf.

The live labels are listed level by level: two levels holding only the start, one for each token, and two for the stop.
A *state* is a row and a label. At order 1 each token has one row. At order 2 it has one for each live label of the
token before, numbered by that label's entry in the list. So a step costs the product of the live labels at two
tokens, times a row of vectors, and a tag dictionary saves time. Row 0 with label K is the start.

Step t, for t < T, leads to the states of token t. Step T leads to the stop.
"""

import math
from typing import NamedTuple

import numpy as np

from torchlinear.compiler import allocating_helper, empty, helper, integer
from torchlinear.kernels.cpu.batch import FAR, Array, Batch, score_row
from torchlinear.kernels.cpu.lanes import (
    Lanes,
    fill,
    flag_bits,
    lane_count,
    largest,
    load_some,
    lowest_bit,
    maximum,
    total,
    where,
)


class Lattice(NamedTuple):
    rows: Array  # [T]: the live rows of the scores
    peaks: Array  # float64 [T]
    labels: Array  # the live labels of all levels; token t is level t + 2
    starts: Array  # [T+5]: each level's first entry in `labels`


class Ways(NamedTuple):
    """The ways into one state, as `find_ways` lists them."""

    weights: Array  # float64: forward score of the source, plus the edge
    rows: Array
    labels: Array
    histories: Array


@allocating_helper
def new_lattice(size: int, longest: int) -> Lattice:
    labels = empty(longest * size + 4, np.uint32)
    return Lattice(empty(longest, np.int64), empty(longest, np.float64), labels, empty(longest + 5, np.int64))


@allocating_helper
def new_ways(count: int) -> Ways:
    return Ways(empty(count, np.float64), empty(count, np.int64), empty(count, np.int64), empty(count, np.int64))


@helper
def most_states(batch: Batch, lattice: Lattice) -> int:
    """The most rows of states that a sequence can need. Memory that a dictionary leaves unused is never touched."""
    return len(lattice.labels) if batch.order == 2 else len(lattice.rows) + 2


@helper
def find_labels(zero: Lanes, batch: Batch, lattice: Lattice, length: int) -> bool:
    """List the live labels and the peaks of the tokens in `lattice.rows`. Return False if a score is NaN or +inf."""
    size, lowest, faults = batch.scores.shape[2], fill(zero, -math.inf), zero
    entry = 0
    for level in range(length + 4):
        lattice.starts[level] = entry
        if level < 2 or level >= length + 2:
            lattice.labels[entry] = size
            entry += 1
            continue
        first, last = (size, size) if level == 2 else (0, size - 1)
        peak = lowest
        for column in range(0, size, lane_count(zero)):
            high = lowest
            for previous in range(score_row(batch, first), score_row(batch, last) + 1):
                values = load_some(lowest, batch.scores, (lattice.rows[level - 2], previous, column), size - column)
                high = maximum(high, values)
                faults += where(values < math.inf, zero, 1.0)
            peak, bits = maximum(peak, high), flag_bits(high > -math.inf)
            while bits:
                lattice.labels[entry] = column + lowest_bit(bits)
                entry += 1
                bits &= bits - 1
        lattice.peaks[level - 2] = largest(peak) if entry > lattice.starts[level] else 0.0
    lattice.starts[length + 4] = entry
    clean: bool = total(faults) == 0
    return clean


@helper
def lower_peak(batch: Batch, lattice: Lattice, step: int, top: float) -> bool:
    """If a step's best state, at `top`, is far below the token's peak, move the peak there. Say whether it moved."""
    moves: bool = -math.inf < top < -FAR
    if moves:
        # A peak must be exact in the scores' dtype, since that is the dtype in which it may be subtracted.
        lattice.peaks[step] = batch.scores.dtype.type(lattice.peaks[step] + top)
    return moves


@helper
def entries(lattice: Lattice, level: int) -> range:
    return range(lattice.starts[level], lattice.starts[level + 1])


@helper
def targets(batch: Batch, lattice: Lattice, step: int) -> range:
    """The rows of the states that a step leads to."""
    return entries(lattice, step + 1) if batch.order == 2 else range(step + 1, step + 2)


@helper
def sources(batch: Batch, lattice: Lattice, step: int) -> range:
    """The entries of the label that a step forgets. Each is one way into each target."""
    return entries(lattice, step + 2 - batch.order)


@helper
def source(batch: Batch, lattice: Lattice, step: int, target: int, entry: int) -> tuple[int, int, int]:
    """The row, label and history of the state that leads to the row `target` through `entry`."""
    forgotten = integer(lattice.labels[entry])
    if batch.order == 1:
        return step, forgotten, forgotten
    previous = integer(lattice.labels[target])
    return entry, previous, forgotten * (batch.scores.shape[2] + 1) + previous


@helper
def scores_on_edges(batch: Batch) -> bool:
    """Whether scores differ between the ways into a state. At order 2 the state itself knows the previous label."""
    return batch.order == 1 and batch.scores.shape[1] > 1


@helper
def edge_scores(zero: Lanes, batch: Batch, token: int, peak: float, previous: int, history: int, column: int) -> Lanes:
    """What the edges out of a state add, for the labels from `column` on, at the row `token` of the scores."""
    lowest, count = fill(zero, -math.inf), batch.scores.shape[2] - column
    values = load_some(lowest, batch.transitions, (history, column), count)
    if scores_on_edges(batch):
        values += load_some(lowest, batch.scores, (token, previous, column), count) - peak
    return values


@helper
def state_row(batch: Batch, lattice: Lattice, target: int) -> int:
    """The index on the scores' middle axis for the states of the row `target`, if the scores are not on the edges."""
    return score_row(batch, integer(lattice.labels[target])) if batch.order == 2 else 0


@helper
def state_scores(
    zero: Lanes, batch: Batch, lattice: Lattice, step: int, peak: float, target: int, column: int
) -> Lanes:
    """What the states of the row `target` add, whichever way leads to them."""
    if scores_on_edges(batch):
        return zero
    place = lattice.rows[step], state_row(batch, lattice, target), column
    return load_some(fill(zero, -math.inf), batch.scores, place, batch.scores.shape[2] - column) - peak


@helper
def find_ways(
    batch: Batch, lattice: Lattice, alpha: Array, step: int, row: int, label: int, ways: Ways
) -> tuple[int, int]:
    """List the legal ways into the state (`row`, `label`), or into the stop if the label is K.

    `alpha` [rows,K+1] holds the forward scores. Return their number and the first best one. Lower labels come
    first, and later tokens count for more in that order.
    """
    stops = label == batch.scores.shape[2]
    count, best, top = 0, 0, -math.inf
    for target in targets(batch, lattice, step) if stops else range(row, row + 1):
        for entry in sources(batch, lattice, step):
            origin, previous, history = source(batch, lattice, step, target, entry)
            weight = np.float64(alpha[origin, previous]) + batch.transitions[history, label]
            if scores_on_edges(batch) and not stops:
                weight += batch.scores[lattice.rows[step], previous, label] - lattice.peaks[step]
            if weight > top:
                best, top = count, weight
            ways.weights[count], ways.rows[count] = weight, origin
            ways.labels[count], ways.histories[count] = previous, history
            count += weight > -math.inf
    return count, best
