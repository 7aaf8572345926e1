"""The inner loop of the online solvers: for one sequence after another, score it, infer, and move the weights.

Every rule moves along one direction, features(predicted) - features(gold), or expected features in place of the
predicted ones. training/solvers/online.py and l2sgd.py give the formulas. Inference is that of the chain kernels.

W weights in one flat vector, N rows, T tokens in a sequence, K labels, H histories, O outputs.
"""

import math
from typing import NamedTuple

import numpy as np

from torchlinear.compiler import helper, integer, jit
from torchlinear.kernels.cpu import best_paths, first_order, log_space
from torchlinear.kernels.cpu.batch import Array, Batch, Results, Tile, gold_score, score_row, subtract_gold
from torchlinear.kernels.cpu.lanes import LINE_BYTES, blank, lane_count, load_some, store_some
from torchlinear.kernels.cpu.viterbi import decode
from torchlinear.kernels.online import (
    AROW,
    DESCENT,
    LOSS,
    PERCEPTRON,
    SCALE,
    STEPS,
    WRONG_SEQUENCES,
    WRONG_TOKENS,
    Chunk,
    Learner,
    Rule,
    Structure,
    Term,
)

# An unsigned index spares Numba's test for counting from the end.
_U = np.uint64
# The loop is compiled for each tile and each number of terms, so it uses one tile and a multiple of this many terms.
_TILE, _TERMS = (0, 0), 3


class _Workspace(NamedTuple):
    """One sequence as the chain kernels see it: `batch.scores` is [T,1 or K+1,K], and the gold path its labels."""

    batch: Batch
    results: Results
    scores: Array  # [T,O]: those of `batch`, flat
    gradient: Array  # [T,O]: that of `results`, flat
    plain: Array  # [T,K]: in a paired model, the scores or gradient of the terms that are not paired
    counts: Array  # [H,more than K]: those of `results`
    best: Array  # [1,T]
    top: Array  # [1,1]: the score of `best`
    steps: Array  # 0 to T-1
    no_peaks: Array  # [T]: zeros


def learn(chunk: Chunk, structure: Structure, rule: Rule, learner: Learner, sequences: Array) -> bool:
    """Learn from the listed sequences of a chunk, in turn. Return False, at once, if a loss is not finite."""
    dtype, none = learner.weights.dtype, np.empty(0, np.int32)
    nothing = Term(np.empty(0, np.int64), none, np.empty(0, dtype), none, none, 0, 0, 0, 0, 0)
    chunk = chunk._replace(terms=chunk.terms + (nothing,) * (-len(chunk.terms) % _TERMS if chunk.terms else _TERMS))
    longest = int((chunk.offsets[sequences + 1] - chunk.offsets[sequences]).max(initial=0))
    work = _new_workspace(structure, longest, chunk.num_outputs)

    def run(sequences: Array, kernel: str) -> int:
        tiles = (_TILE if kernel == name else None for name in ("viterbi", "search", "scaled", "log"))
        pairs = True if kernel == "search" and structure.order == 2 else None
        return _learn(chunk, structure, rule, learner, work, sequences, pairs, *tiles)

    is_plain = structure.order == 1 and chunk.num_outputs == len(structure.closing)
    if structure.local:
        kernel = "local"
    elif rule.kind == DESCENT:
        kernel = "scaled" if is_plain else "log"
    else:
        kernel = "viterbi" if is_plain else "search"
    while (done := run(sequences, kernel)) < len(sequences):
        # Scaled products decline a sequence that would underflow.
        if kernel != "scaled" or rule.tentative or not run(sequences[done : done + 1], "log"):
            return False
        sequences = sequences[done + 1 :]
    return True


def _new_workspace(structure: Structure, length: int, num_outputs: int) -> _Workspace:
    dtype, size = structure.table.dtype, len(structure.closing)
    scores, gradient = np.empty((2, length, num_outputs), dtype)
    shape, lanes = (length, num_outputs // size, size), len(_TILE) * LINE_BYTES // dtype.itemsize
    table = structure.table.copy() if structure.cells.size else structure.table
    counts = np.zeros((1, len(table), math.ceil((size + 1) / lanes) * lanes))
    gold, no_mask = np.empty(length, np.int64), np.empty(0, np.bool_)
    return _Workspace(
        Batch(scores.reshape(shape), table, np.zeros(2, np.int64), no_mask, gold, structure.order),
        Results(np.empty(1), np.ones(1), gradient.reshape(shape), counts, np.empty((0, 0, 0), dtype), False),
        scores,
        gradient,
        np.empty((length, size), dtype),
        counts[0],
        np.empty((1, length), np.int64),
        np.empty((1, 1), dtype),
        np.arange(length),
        np.zeros(length),
    )


@jit
def _learn(
    chunk: Chunk,
    structure: Structure,
    rule: Rule,
    learner: Learner,
    work: _Workspace,
    sequences: Array,
    pairs: bool | None,
    viterbi_tile: Tile | None,
    search_tile: Tile | None,
    scaled_tile: Tile | None,
    log_tile: Tile | None,
) -> int:
    """Return how many of the sequences were done: the next one, if any, had a loss that is not finite.

    At most one tile is given. It picks the chain kernel, and the others are not compiled. `pairs` is for the search.
    """
    batch, results, first, last = work.batch, work.results, integer(0), integer(1)
    for done in range(len(sequences)):
        sequence = sequences[done]
        rows, weight = chunk.rows[chunk.offsets[sequence] : chunk.offsets[sequence + 1]], chunk.weights[sequence]
        batch.offsets[1] = length = len(rows)
        if length == 0 or weight == 0:
            continue
        _fill_scores(chunk, structure, rule, learner, work, rows)
        loss, wrong = -gold_score(batch, work.steps, work.no_peaks, length), 0
        if not math.isfinite(loss):
            return done
        results.values[0], work.top[0, 0] = math.nan, -math.inf
        if viterbi_tile is not None:
            decode(first, first, last, batch, work.best[0], work.top[0], viterbi_tile)
            loss, wrong = _compare_paths(work, length, -loss)
        elif search_tile is not None:
            best_paths.search(first, first, last, batch, work.best, work.top, pairs)
            loss, wrong = _compare_paths(work, length, -loss)
        elif scaled_tile is not None:
            first_order.sweep(first, first, last, batch, results, scaled_tile)
            loss = results.values[0]
        elif log_tile is not None:
            log_space.sweep(first, first, last, batch, results)
            loss = results.values[0]
        else:
            loss, wrong = _choose_locally(work, structure, rule.kind == DESCENT, length)
        if not math.isfinite(loss):
            return done
        if rule.kind == DESCENT or wrong:
            _update(chunk, structure, rule, learner, work, rows, weight, loss, wrong)
        learner.totals[STEPS] += 1
    return len(sequences)


@helper
def _descent(rule: Rule, learner: Learner) -> tuple[float, float]:
    """This step's learning rate, and the weights' scale once it has shrunk them. Other rules shrink nothing."""
    rate = rule.rate / (1 + rule.rate * rule.decay * (learner.totals[STEPS] - 1))
    return rate, learner.totals[SCALE] * (1 - rate * rule.decay)


@helper
def _fill_scores(
    chunk: Chunk, structure: Structure, rule: Rule, learner: Learner, work: _Workspace, rows: Array
) -> None:
    """Write one sequence's scores, transitions and gold labels, and clear its gradient."""
    weights, scale, scores, plain = learner.weights, _descent(rule, learner)[1], work.scores, work.plain
    size = plain.shape[1]
    is_paired = chunk.num_outputs > size
    for step in range(len(rows)):
        work.batch.labels[step] = chunk.labels[rows[step]]
        for output in range(chunk.num_outputs):
            scores[step, output] = work.gradient[step, output] = 0
        for label in range(size * is_paired):
            plain[step, label] = 0
    for term in chunk.terms:
        target = scores if term.width * term.fold == chunk.num_outputs else plain
        _add_scores(term, weights, scale if term.base < rule.num_penalized else 1.0, rows, target)
    for step in range(len(rows)):
        for previous in range((size + 1) * is_paired):
            for label in range(size):
                work.batch.scores[step, previous, label] += plain[step, label]
        for output in range(chunk.constants.shape[1]):
            constant = chunk.constants[rows[step], output]
            scores[step, output] = constant if constant == -math.inf else scores[step, output] + constant
        if structure.reference >= 0 and scores[step, structure.reference] != -math.inf:
            scores[step, structure.reference] = 0
    table, cells = work.batch.transitions, structure.cells
    for cell in range(len(cells)):
        table[cells[cell, 0], cells[cell, 1]] = structure.table[cells[cell, 0], cells[cell, 1]]
    for cell in range(len(cells)):
        slot = cells[cell, 2]
        table[cells[cell, 0], cells[cell, 1]] += weights[slot] * (scale if slot < rule.num_penalized else 1.0)


@helper
def _add_scores(term: Term, weights: Array, scale: float, rows: Array, scores: Array) -> None:
    zero = blank(weights, (0,))
    for step in range(len(rows)):
        for part in range(term.fold):
            row, first = rows[step] * term.fold + part, part * term.width
            for entry in range(term.offsets[row], term.offsets[row + 1]):
                attribute = term.indices[_U(entry)]
                value = weights.dtype.type(scale * term.values[_U(entry)] if term.values.size else scale)
                start = term.base + attribute * term.attribute_stride
                count, is_dense = term.width, term.output_stride == 1
                if term.pair_offsets.size:
                    start = term.base + term.pair_offsets[_U(attribute)]
                    count = term.base + term.pair_offsets[_U(attribute + 1)] - start
                    is_dense = count == term.width
                if is_dense:
                    for output in range(0, count, lane_count(zero)):
                        place, rest = (step, first + output), count - output
                        added = load_some(zero, weights, (start + output,), rest) * value
                        store_some(scores, place, load_some(zero, scores, place, rest) + added, rest)
                elif term.pair_offsets.size:
                    for slot in range(start, start + count):
                        scores[step, _U(first + term.pair_outputs[_U(slot - term.base)])] += weights[_U(slot)] * value
                else:
                    for output in range(count):
                        scores[step, _U(first + output)] += weights[_U(start + output * term.output_stride)] * value


@helper
def _choose_locally(work: _Workspace, structure: Structure, soft: bool, length: int) -> tuple[float, int]:
    """Take the softmax, or the best label, at each token. Return the NLL or the margin, and the wrong tokens."""
    batch, gradient, counts, size = work.batch, work.results.gradient, work.counts, len(structure.closing)
    previous, history, loss, wrong = size, len(batch.transitions) - 1, 0.0, 0
    for step in range(length):
        gold, row, best = batch.labels[step], score_row(batch, previous), 0
        logits, shares = batch.scores[step, row], gradient[step, row]
        for label in range(size):
            logits[label] += batch.transitions[history, label] + (structure.closing[label] if step == length - 1 else 0)
            if not logits[label] < math.inf:
                return math.nan, 0
            if logits[label] > logits[best]:
                best = label
        loss += logits[best] - logits[gold]
        wrong += best != gold
        mass = 0.0
        for label in range(size):
            shares[label] = math.exp(logits[label] - logits[best]) if soft else label == best
            mass += shares[label]
        loss += math.log(mass)
        for label in range(size):
            shares[label] = shares[label] / mass - (label == gold)
            counts[history, label] += shares[label]
        previous, history = gold, (batch.order - 1) * previous * (size + 1) + gold
    return loss, wrong


@helper
def _compare_paths(work: _Workspace, length: int, gold: float) -> tuple[float, int]:
    """Add the best path and subtract the gold one. Return the difference of their scores, and the wrong tokens."""
    batch, wrong = work.batch, 0
    if not math.isfinite(work.top[0, 0]):
        return math.nan, 0
    for step in range(length):
        wrong += work.best[0, step] != batch.labels[step]
    if wrong == 0:
        return 0.0, 0
    predicted = Batch(batch.scores, batch.transitions, batch.offsets, batch.mask, work.best[0], batch.order)
    subtract_gold(predicted, work.steps, length, -1.0, work.results.gradient, work.counts)
    subtract_gold(batch, work.steps, length, 1.0, work.results.gradient, work.counts)
    return gold_score(predicted, work.steps, work.no_peaks, length) - gold, wrong


@helper
def _update(
    chunk: Chunk,
    structure: Structure,
    rule: Rule,
    learner: Learner,
    work: _Workspace,
    rows: Array,
    weight: float,
    loss: float,
    wrong: int,
) -> None:
    """Carry the gradients of the scores and the transitions back to the weights, and apply the rule."""
    totals, flat, plain, cells = learner.totals, work.gradient, work.plain, structure.cells
    # Descent touches every weight of every attribute, and needs no length: it skips the direction and its list.
    target, free_step, penalized_step = learner.direction, 1.0, 1.0
    if rule.kind == DESCENT:
        rate, totals[SCALE] = _descent(rule, learner)
        target, free_step, penalized_step = learner.weights, -rate * weight, -rate * weight / totals[SCALE]
    for step in range(len(rows) * (chunk.num_outputs > plain.shape[1])):
        for label in range(plain.shape[1]):
            plain[step, label] = 0
            for previous in range(plain.shape[1] + 1):
                plain[step, label] += work.results.gradient[step, previous, label]
    if structure.reference >= 0:
        flat[0, structure.reference] = 0
    size = integer(0)
    for term in chunk.terms:
        source = flat if term.width * term.fold == chunk.num_outputs else plain
        factor = penalized_step if term.base < rule.num_penalized else free_step
        size = _add_features(term, source, factor, rows, target, learner, size)
    for cell in range(len(cells)):
        factor = penalized_step if cells[cell, 2] < rule.num_penalized else free_step
        size = _add(target, integer(cells[cell, 2]), work.counts[cells[cell, 0], cells[cell, 1]], factor, learner, size)
    for cell in range(len(cells)):
        work.counts[cells[cell, 0], cells[cell, 1]] = 0
    if rule.kind != DESCENT:
        loss = wrong / len(rows) if rule.kind == PERCEPTRON else loss + float(wrong) ** rule.error_power
        _move(rule, learner, size, weight, loss)
        totals[WRONG_SEQUENCES] += 1
        totals[WRONG_TOKENS] += wrong
    totals[LOSS] += weight * loss


@helper
def _add_features(
    term: Term, source: Array, factor: float, rows: Array, target: Array, learner: Learner, size: int
) -> int:
    for step in range(len(rows)):
        for part in range(term.fold):
            row, first, moved = rows[step] * term.fold + part, part * term.width, False
            for output in range(term.width):
                moved |= source[step, _U(first + output)] != 0
            if not moved:
                continue
            for entry in range(term.offsets[row], term.offsets[row + 1]):
                attribute = term.indices[_U(entry)]
                value = factor * term.values[_U(entry)] if term.values.size else factor
                if term.pair_offsets.size:
                    for pair in range(term.pair_offsets[_U(attribute)], term.pair_offsets[_U(attribute + 1)]):
                        amount = source[step, _U(first + term.pair_outputs[_U(pair)])]
                        size = _add(target, term.base + pair, amount, value, learner, size)
                else:
                    for output in range(term.width):
                        slot = term.base + attribute * term.attribute_stride + output * term.output_stride
                        size = _add(target, slot, source[step, _U(first + output)], value, learner, size)
    return size


@helper
def _add(target: Array, slot: int, amount: float, factor: float, learner: Learner, size: int) -> int:
    """Add to one entry of `target`, list it if the learner keeps a list, and return the list's `size`."""
    if amount != 0:
        target[_U(slot)] += amount * factor
        if learner.marks.size and not learner.marks[_U(slot)]:
            learner.marks[_U(slot)] = True
            learner.touched[_U(size)] = slot
            size += 1
    return size


@helper
def _move(rule: Rule, learner: Learner, size: int, weight: float, loss: float) -> None:
    """Step against the direction, and clear it."""
    direction, variances = learner.direction, learner.variances
    length, step = rule.damping, weight
    # In AROW a sequence's weight scales its features; in the others, the step.
    stretch = weight * weight if rule.kind == AROW else 1.0
    if rule.kind != PERCEPTRON:
        for item in range(size):
            slot = learner.touched[item]
            length += stretch * direction[slot] * direction[slot] * (variances[slot] if rule.kind == AROW else 1.0)
        step = weight * min(rule.limit, loss / length) if length > 0 else 0.0
    for item in range(size):
        slot = learner.touched[item]
        change = -step * direction[slot]
        if rule.kind == AROW:
            change *= variances[slot]
            variances[slot] = 1 / (1 / variances[slot] + stretch * direction[slot] * direction[slot] / rule.damping)
        learner.weights[slot] += change
        if learner.lags.size:
            learner.lags[slot] += change * learner.totals[STEPS]
        direction[slot], learner.marks[slot] = 0, False
