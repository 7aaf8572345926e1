"""Forward-backward for second-order chains with plain scores, by guarded scaled products (see `scaled`).

For labels a, b, c at three tokens in a row, with E = exp(transitions) and e = exp(scores) shifted to be at most 1:

    incoming[b,c] = sum_a forward[b,a] * E[a,b,c]
    forward[c,b]  = incoming[b,c] * e(b) / (the sum of the last step's forward)

So each live b is a first-order step with its own matrix. A label's score joins one step late, just before the label is
summed out: otherwise an unlikely b would make a whole row of `incoming` tiny and trip the guard for no reason.
Rows are numbered as in `lattice`. Two more steps than tokens bring the stop, and sum out the last label.
"""

import math
from typing import NamedTuple

import numpy as np

from torchlinear.compiler import empty, helper, jit_unexpanded
from torchlinear.kernels.cpu.batch import (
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
    top_transition,
    used_columns,
)
from torchlinear.kernels.cpu.exponential import exp
from torchlinear.kernels.cpu.lanes import (
    Lanes,
    blank,
    fill,
    flag_bits,
    lane_count,
    lane_numbers,
    load,
    load_some,
    maximum,
    store,
    total,
    where,
)
from torchlinear.kernels.cpu.lattice import Lattice, entries, find_labels, new_lattice
from torchlinear.kernels.cpu.scaled import SMALL_LOSS, add_counts, floor_of, odds


class Workspace(NamedTuple):
    """One thread's buffers. W is K + 1 rounded up to whole vectors, and R counts the lattice's entries."""

    table: Array  # [(b,a),W]: E
    transposed: Array  # [(b,c),W]: E along a; the last row is ones, for summing out the last label
    forward: Array  # [R,W]
    incoming: Array  # [R,W], which the backward sweep turns into ratios: marginal / incoming
    factors: Array  # [1,R]: what turns an entry's row of `incoming` into `forward`
    beta: Array  # [1,W]


@jit_unexpanded
def sweep(part: int, start: int, stop: int, batch: Batch, results: Results, tile: Tile) -> None:
    """Do the sequences from `start` to `stop`, leaving NaN for any that fails the guard or is not finite."""
    like, size = batch.transitions, batch.scores.shape[2]
    zero = blank(like, tile)
    lattice = new_lattice(size, most_rows(batch, start, stop))
    width, capacity = padded(size + 1, zero), len(lattice.labels)
    work = Workspace(
        empty((len(like), width), like.dtype),
        empty((len(like), width), like.dtype),
        empty((capacity, width), like.dtype),
        empty((capacity, width), like.dtype),
        empty((1, capacity), like.dtype),
        empty((1, width), like.dtype),
    )
    picks, ends = empty(capacity, np.uint32), empty(size + 2, np.int64)
    top = top_transition(zero, batch)
    _fill_tables(zero, batch, top, work)
    for sequence in range(start, stop):
        length = find_rows(batch, sequence, lattice.rows)
        if results.values[sequence] == 0 or not find_labels(zero, batch, lattice, length):
            continue
        value = _forward(zero, batch, lattice, work, length) + top * (length + 1)
        value -= gold_score(batch, lattice.rows, lattice.peaks, length)
        if batch.labels.size and value < SMALL_LOSS:
            value = _small_loss(zero, batch, lattice, work, length)
        if not math.isfinite(value):
            continue
        results.values[sequence] = value
        if results.gradient.size:
            weight, counts = results.weights[sequence], results.counts[part]
            _backward(zero, lattice, work, length, weight, results.gradient)
            if results.separate and not results.tables.size:
                continue
            _group_by_label(lattice, length, picks, ends)
            for label in range(size + 1):
                group = picks[ends[label - 1] if label else 0 : ends[label]]
                table = work.table[label * (size + 1) : (label + 1) * (size + 1)]
                add_counts(zero, work.forward, work.incoming, group, table, weight, counts, label, size + 1)
            subtract_gold(batch, lattice.rows, length, weight, results.gradient, counts)
            if results.separate:
                hand_over(zero, counts, results.tables[sequence])


@helper
def _fill_tables(zero: Lanes, batch: Batch, top: float, work: Workspace) -> None:
    span, lowest = batch.scores.shape[2] + 1, fill(zero, -math.inf)
    for middle in range(span):
        for oldest in range(span):
            history, row = oldest * span + middle, middle * span + oldest
            for column in range(0, span, lane_count(zero)):
                values = load_some(lowest, batch.transitions, (history, column), used_columns(batch, history) - column)
                store(work.table, (row, column), exp(values - top))
                store(work.transposed, (row, column), zero)
        for newest in range(span):
            for oldest in range(span):
                work.transposed[middle * span + newest, oldest] = work.table[middle * span + oldest, newest]
    for oldest in range(span):
        work.transposed[span * span - 1, oldest] = 1.0


@helper
def _product(zero: Lanes, vector: Array, live: Array, table: Array, first: int, column: int) -> Lanes:
    """One vector of the sum over i in `live` of vector[i] * table[first + i]. Two sums, so that neither waits."""
    even = odd = zero
    for pair in range(len(live) >> 1):
        one, other = live[2 * pair], live[2 * pair + 1]
        even += load(zero, table, (first + one, column)) * vector[one]
        odd += load(zero, table, (first + other, column)) * vector[other]
    if len(live) & 1:
        last = live[len(live) - 1]
        even += load(zero, table, (first + last, column)) * vector[last]
    return even + odd


@helper
def _forward(zero: Lanes, batch: Batch, lattice: Lattice, work: Workspace, length: int) -> float:
    """Return log Z less the peaks and the transitions' shift, or NaN if the guard fails. Start the ratios."""
    size, floor, lowest = batch.scores.shape[2], floor_of(batch.scores), fill(zero, -math.inf)
    log_z, norm = 0.0, 1.0
    work.incoming[0, size] = 1.0
    for step in range(length + 2):
        first, last = lattice.starts[step], lattice.starts[step + 1]
        live, mass = lattice.labels[first:last], zero
        _fill_factors(batch, lattice, work, step, norm)
        incoming, factors = work.incoming[first:last], work.factors[0][first:last]
        for target in entries(lattice, step + 1):
            middle, forward = lattice.labels[target], work.forward[target]
            for column in range(0, size + 1, lane_count(zero)):
                store(forward, (column,), zero)
            for index in range(len(live)):
                forward[live[index]] = incoming[index, middle] * factors[index]
            for column in range(0, size + 1, lane_count(zero)):
                sums = _product(zero, forward, live, work.table, middle * (size + 1), column)
                if step < length:
                    wanted = load_some(lowest, batch.scores, (lattice.rows[step], 0, column), size - column) > -math.inf
                else:
                    wanted = lane_numbers(zero) == size - column
                weak = flag_bits(wanted & (sums < floor)) if step <= length else 0
                if weak and weak & _reachable(zero, batch, incoming, live, middle, column):
                    return math.nan
                store(work.incoming, (target, column), where(wanted, sums, 0.0))
                mass += load(zero, forward, (column,))
        norm = total(mass)
        if not norm > floor:
            return math.nan
        log_z += math.log(norm)
    work.incoming[lattice.starts[length + 2], size] = 1 / norm
    return log_z


@helper
def _fill_factors(batch: Batch, lattice: Lattice, work: Workspace, level: int, norm: float) -> None:
    """Exponentiate the scores of a level's labels, less their peak, over `norm`."""
    if level < 2:
        work.factors[0, level] = 1 / norm
        return
    scores = batch.scores[lattice.rows[level - 2], 0]
    for entry in entries(lattice, level):
        work.factors[0, entry] = math.exp(scores[lattice.labels[entry]] - lattice.peaks[level - 2]) / norm


@helper
def _reachable(zero: Lanes, batch: Batch, incoming: Array, live: Array, middle: int, column: int) -> int:
    """A bit for each label from `column` on that may follow `middle` on a path that has come this far."""
    lowest = high = fill(zero, -math.inf)
    span = batch.scores.shape[2] + 1
    for index in range(len(live)):
        if incoming[index, middle] > 0:
            place = live[index] * span + middle, column
            high = maximum(high, load_some(lowest, batch.transitions, place, span - column))
    bits: int = flag_bits(high > -math.inf)
    return bits


@helper
def _small_loss(zero: Lanes, batch: Batch, lattice: Lattice, work: Workspace, length: int) -> float:
    size, excess = batch.scores.shape[2], 0.0
    middle = newest = size
    for token in range(length - 1, -1, -1):
        oldest = batch.labels[lattice.rows[token]]
        for target in entries(lattice, token + 3):
            if lattice.labels[target] == middle:
                into = middle * (size + 1) + newest
                excess += (1 + excess) * odds(zero, work.forward, target, work.transposed, into, oldest)
        middle, newest = oldest, middle
    return math.log1p(excess)


@helper
def _backward(zero: Lanes, lattice: Lattice, work: Workspace, length: int, weight: float, gradient: Array) -> None:
    """Write the weighted marginals, and turn `incoming` into ratios."""
    span, beta, drift = gradient.shape[2] + 1, work.beta[0], 1.0
    for step in range(length + 1, 0, -1):
        first, last = lattice.starts[step], lattice.starts[step + 1]
        live, following = (
            lattice.labels[first:last],
            lattice.labels[lattice.starts[step + 2] : lattice.starts[step + 3]],
        )
        ratios, factors = work.incoming[first:last], work.factors[0][first:last]
        # Rounding makes the marginals' sum drift from 1; each step undoes the drift of the one before.
        correction, drift = 1 / drift, 0.0
        for target in entries(lattice, step + 1):
            middle, mass = lattice.labels[target], zero
            for column in range(0, span, lane_count(zero)):
                sums = _product(zero, work.incoming[target], following, work.transposed, middle * span, column)
                sums *= correction
                store(beta, (column,), sums)
                mass += sums * load(zero, work.forward, (target, column))
            for index in range(len(live)):
                ratios[index, middle] = factors[index] * beta[live[index]] if ratios[index, middle] > 0 else 0
            marginal = total(mass)
            drift += marginal
            if step <= length:
                gradient[lattice.rows[step - 1], 0, middle] = marginal * weight


@helper
def _group_by_label(lattice: Lattice, length: int, picks: Array, ends: Array) -> None:
    """Sort the rows of steps 0 to T by their label, into `picks`; each label's rows end at `ends[label]`."""
    for label in range(len(ends)):
        ends[label] = 0
    for entry in range(1, lattice.starts[length + 2]):
        ends[lattice.labels[entry] + 1] += 1
    for label in range(1, len(ends)):
        ends[label] += ends[label - 1]
    for entry in range(1, lattice.starts[length + 2]):
        picks[ends[lattice.labels[entry]]] = entry
        ends[lattice.labels[entry]] += 1
