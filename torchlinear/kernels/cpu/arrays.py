"""The chain kernels on NumPy arrays, without torch. `torchlinear.kernels.reference` defines the results.

    batch = make_batch(scores, transitions, offsets)
    paths, totals = viterbi(batch)

This file picks a kernel and shares the sequences out among threads. With plain scores, `planning` first says whether
the kernel on the left, which sweeps several sequences at once along the legal transitions only, would be quicker:

    forward_backward   lockstep_loss    first_order, paired or second_order
    viterbi            lockstep_paths   viterbi at first order with plain scores, else best_paths
    topk                                best_paths
    sample             lockstep_paths   sampling
    hessian_product                     hessian
    local_scores                        normalisers

A sum over paths declines a sequence on which it would underflow. That is tried again in lockstep in float64, if there
are many labels, and last in `log_space`, which also serves paired scores at second order.

A kernel is compiled when it is first called, once for each dtype, and some for each tile.
"""

import functools
import math

import numpy as np

from torchlinear.kernels.cpu import (
    best_paths,
    first_order,
    hessian,
    lockstep_loss,
    lockstep_paths,
    log_space,
    messages,
    normalisers,
    paired,
    sampling,
    second_order,
)
from torchlinear.kernels.cpu.batch import (
    IGNORE,
    MEAN,
    NO_LABELS,
    NO_MASK,
    NONE,
    SUM,
    TOKEN_MEAN,
    Array,
    Batch,
    Results,
    Tile,
    finish,
    prepare,
)
from torchlinear.kernels.cpu.lanes import HAS_AVX512, LINE_BYTES
from torchlinear.kernels.cpu.planning import Lockstep, try_lockstep
from torchlinear.kernels.cpu.threads import count_parts, run_parts, split_into, split_rows
from torchlinear.kernels.cpu.viterbi import decode

Gradients = tuple[Array, Array, Array]  # a value, and its gradients by the scores and the transitions
_REDUCTIONS = {"none": NONE, "sum": SUM, "mean": MEAN, "token_mean": TOKEN_MEAN}
_NO_WEIGHTS = np.empty(0, np.float64)
# Two sums of this many cache lines must fit in the vector registers, with room to spare.
_MOST_LINES = 4 if HAS_AVX512 else 2
# Rough nanoseconds for each transition at each token, to choose a kernel and the number of threads.
_VITERBI_COST, _LOG_SPACE_COST = 0.05, 2.0
# By order, and whether the scores are plain: the sweep that takes one sequence at a time, and its cost.
_SWEEPS = {
    (1, True): (first_order.sweep, 0.1),
    (1, False): (paired.sweep, 0.5),
    (2, True): (second_order.sweep, 0.2),
    (2, False): (None, _LOG_SPACE_COST),
}
_LOCKSTEP_SWEEP = Lockstep(lockstep_loss.sweep, 1.75, 20, 30)
_LOCKSTEP_VITERBI = Lockstep(lockstep_paths.decode, 0.8, 5, 15)
_LOCKSTEP_SAMPLE = Lockstep(lockstep_paths.draw, 0.4, 5, 10)
# With fewer transitions than this, a quicker kernel would not repay compiling it for a prediction or a second try.
_MANY_TRANSITIONS = 1000


def make_batch(
    scores: Array, transitions: Array, offsets: Array, mask: Array | None = None, labels: Array | None = None
) -> Batch:
    """Gather a chain's arrays. Nothing is checked: all must be C-contiguous, and the offsets must fit the rows.

    Args:
        scores: float32 or float64 [N,K], or paired [N,K+1,K].
        transitions: [K+1,K+1] or [K+1,K+1,K+1], of the same dtype.
        offsets: int64 [B+1].
        mask: bool [N].
        labels: int64 [N].
    """
    return Batch(
        scores if scores.ndim == 3 else scores[:, None],
        transitions if transitions.ndim == 2 else transitions.reshape(-1, len(transitions)),
        offsets,
        NO_MASK if mask is None else mask,
        NO_LABELS if labels is None else labels,
        transitions.ndim - 1,
    )


def forward_backward(
    batch: Batch, weights: Array | None = None, reduction: str = "none", gradients: bool = True
) -> Gradients:
    """Return log Z, or the NLL of the batch's labels, weighted and reduced, and its gradients if asked (else empty).

    The gradients of log Z are the marginals, shaped like the scores, and the expected counts of the transitions.
    """
    return unpack(batch, *sweep(batch, weights, reduction, gradients), gradients)


def marginals(batch: Batch) -> tuple[Array, Array]:
    """Return log Z [B] and the marginals, shaped like the scores, of a batch without labels. It spares the counts."""
    results, log_z = sweep(batch, None, "none", True, tables=False)
    return log_z, _by_row(results)


def log_sums(scores: Array, transitions: Array, offsets: Array) -> Array:
    """Return log Z [B] of a chain with no mask. For few labels, the one small kernel of `messages` is quick enough."""
    batch = make_batch(scores, transitions, offsets)
    if _is_large(batch):
        return forward_backward(batch, gradients=False)[0]
    return messages.log_sums(scores, transitions, offsets)


def sweep(
    batch: Batch, weights: Array | None, reduction: str, gradients: bool, tables: bool = True
) -> tuple[Results, Array]:
    """Run kernels until each sequence has a value. Return all results, and the reduced value."""
    (kernel, cost), visited = _SWEEPS[batch.order, batch.scores.shape[1] == 1], per_token(batch)
    parts = count_parts(cost * visited * len(batch.scores))
    results = new_results(batch, weights, reduction, gradients, parts, tables)
    worth_trying = (gradients and tables) or _is_large(batch)
    done = worth_trying and try_lockstep(_LOCKSTEP_SWEEP, batch, cost * visited, parts, results.values, results)
    if not done and kernel is not None:
        run_parts(kernel, split_into(batch.offsets, parts), batch, results, _sweep_tile(batch))
    value = np.empty(len(results.values) if results.separate else 1, batch.scores.dtype)
    if math.isnan(finish(results, value)):
        if batch.scores.itemsize == 4 and _is_large(batch):
            retry_in_float64(_LOCKSTEP_SWEEP, batch, _LOG_SPACE_COST * visited, parts, results)
        if np.isnan(results.values).any():
            run_parts(log_space.sweep, split_into(batch.offsets, parts), batch, results)
        finish(results, value)
    return results, value


def new_results(
    batch: Batch, weights: Array | None, reduction: str, gradients: bool, parts: int, tables: bool = True
) -> Results:
    """Return prepared results for a kernel that runs in so many `parts`. Without `tables` there are no counts."""
    (histories, span), dtype, sequences = batch.transitions.shape, batch.scores.dtype, len(batch.offsets) - 1
    lanes, separate = len(_sweep_tile(batch)) * LINE_BYTES // dtype.itemsize, reduction == "none"
    results = Results(
        np.empty(sequences),
        np.empty(sequences),
        np.zeros(batch.scores.shape if gradients else (0, 0, 0), dtype),
        np.zeros((parts * gradients, histories, -(-span // lanes) * lanes)),
        np.zeros(((sequences if separate else 1) * (gradients and tables), histories, span), dtype),
        separate,
    )
    prepare(batch, _NO_WEIGHTS if weights is None else weights.astype(np.float64), _REDUCTIONS[reduction], results)
    return results


def reduce(results: Results) -> Array:
    """Finish the results, and return their weighted value [B or 1]."""
    value = np.empty(len(results.values) if results.separate else 1, results.gradient.dtype)
    finish(results, value)
    return value


def unpack(batch: Batch, results: Results, value: Array, gradients: bool) -> Gradients:
    """Return the value and both gradients in the shapes that the caller gave."""
    total = value if results.separate else value.reshape(())
    if not gradients:
        return total, np.empty(0, value.dtype), np.empty(0, value.dtype)
    return (
        total,
        _by_row(results),
        results.tables.reshape(total.shape + batch.transitions.shape[1:] * (batch.order + 1)),
    )


def retry_in_float64(way: Lockstep, batch: Batch, rival: float, parts: int, results: Results) -> None:
    """Add to float32 `results` the sequences that were declined, and that a sweep in float64 can do."""
    wide = results._replace(gradient=np.zeros(results.gradient.shape), tables=np.zeros(results.tables.shape))
    if try_lockstep(way, _widened(batch), rival, parts, results.values, wide):
        results.gradient[...] += wide.gradient
        results.tables[...] += wide.tables


def _widened(batch: Batch) -> Batch:
    return batch._replace(scores=batch.scores.astype(np.float64), transitions=batch.transitions.astype(np.float64))


def _is_large(batch: Batch) -> bool:
    return batch.transitions.size >= _MANY_TRANSITIONS


def _by_row(results: Results) -> Array:
    return results.gradient[:, 0] if results.gradient.shape[1] == 1 else results.gradient


def _sweep_tile(batch: Batch) -> Tile:
    return tile_for(batch.transitions.shape[1] - (batch.order == 1) or 1, batch.scores.itemsize)


def viterbi(batch: Batch) -> tuple[Array, Array]:
    """Return the best labels [N] and their score [B]. Ties go to the lowest label, from the last position back."""
    (size, previous, labels), dtype = batch.scores.shape, batch.scores.dtype
    if batch.order > 1 or previous > 1:
        paths, totals = topk(batch, 1)
        return paths.ravel(), totals.ravel()
    paths, bounds, count = np.empty(size, np.int64), _split(batch, _VITERBI_COST), len(batch.offsets) - 1
    if _is_large(batch) and batch.transitions.max() < math.inf:
        paths.fill(IGNORE)
        totals, rival = np.full(count, math.nan), _VITERBI_COST * per_token(batch)
        if try_lockstep(_LOCKSTEP_VITERBI, batch, rival, len(bounds) - 1, totals, paths, totals):
            return paths, totals.astype(dtype)
    totals = np.empty(count, dtype)
    run_parts(decode, bounds, batch, paths, totals, tile_for(labels, dtype.itemsize))
    return paths, totals


def topk(batch: Batch, k: int) -> tuple[Array, Array]:
    """Return the k best paths [k,N] and their scores [B,k]: -100 and -inf where there are fewer."""
    paths = np.full((k, len(batch.scores)), IGNORE, np.int64)
    totals = np.full((len(batch.offsets) - 1, k), -math.inf, batch.scores.dtype)
    if k:
        pairs = True if batch.order == 2 else None
        run_parts(best_paths.search, _split(batch, 2 * _VITERBI_COST * k), batch, paths, totals, pairs)
    return paths, totals


def sample(batch: Batch, uniforms: Array) -> Array:
    """Draw paths [S,N], turning each of the float64 `uniforms` [S,N] into one label."""
    paths = np.full(uniforms.shape, IGNORE, np.int64)
    # NaN marks the sequences that are still to be done.
    totals, bounds = np.full(len(batch.offsets) - 1, math.nan), _split(batch, _LOG_SPACE_COST)
    rival, arguments = _LOG_SPACE_COST * per_token(batch), (len(bounds) - 1, totals, uniforms, paths, totals)
    tried = try_lockstep(_LOCKSTEP_SAMPLE, batch, rival, *arguments)
    if tried and batch.scores.itemsize == 4 and _is_large(batch) and np.isnan(totals).any():
        try_lockstep(_LOCKSTEP_SAMPLE, _widened(batch), rival, *arguments)
    if np.isnan(totals).any():
        run_parts(sampling.draw, bounds, batch, uniforms, paths, totals)
    return paths


def local_scores(batch: Batch) -> Array:
    """Return a MEMM's scores as those of an ordinary chain. They are paired if these are, and at order 2."""
    count, previous, size = batch.scores.shape
    plain = previous == 1 and batch.order == 1
    result = np.zeros((count, 1 if plain else size + 1, size), batch.scores.dtype)
    kernel, cost = (normalisers.fold, _VITERBI_COST) if previous == 1 else (normalisers.fold_paired, _LOG_SPACE_COST)
    run_parts(kernel, _split(batch, cost), batch, result)
    return result[:, 0] if plain else result


def hessian_product(batch: Batch, score_direction: Array, transition_direction: Array) -> tuple[Array, Array]:
    """Multiply each sequence's Hessian of log Z by a direction: like the scores, and [B,*transitions.shape]."""
    along_scores = score_direction.reshape(batch.scores.shape)
    along_transitions = transition_direction.reshape(len(batch.offsets) - 1, *batch.transitions.shape)
    by_row, by_table = (np.zeros(like.shape, like.dtype) for like in (along_scores, along_transitions))
    bounds = _split(batch, 2 * _LOG_SPACE_COST)
    run_parts(hessian.multiply, bounds, batch, along_scores, along_transitions, by_row, by_table)
    return by_row.reshape(score_direction.shape), by_table.reshape(transition_direction.shape)


@functools.cache
def tile_for(size: int, itemsize: int) -> Tile:
    """The vector for rows of `size` numbers, as a tuple with an item for each cache line that it fills.

    Numba compiles for the tuple's length. Wider rows take several vectors, of a length that wastes little.
    """
    if itemsize == 8:
        return (0, 0)
    lines = -(-size * itemsize // LINE_BYTES)
    if lines <= _MOST_LINES:
        return (0,) * lines
    return (0,) * min(_MOST_LINES, max(2, _MOST_LINES - 1), key=lambda choice: -lines % choice)


def per_token(batch: Batch) -> float:
    """How many transitions a kernel that takes one sequence at a time visits at each token."""
    visited: float = batch.transitions.size
    if batch.order == 2 and batch.scores.size:
        # Those kernels pass over labels that a tag dictionary rules out. Some rows are enough to tell.
        some = batch.scores[:: len(batch.scores) // 16 + 1]
        visited *= (np.count_nonzero(some != -math.inf) / some.size) ** 2
    # Each token also costs about as much as 600 transitions, however few labels there are.
    return 600 + visited


def _split(batch: Batch, cost: float) -> list[int]:
    return split_rows(batch.offsets, cost * len(batch.scores) * per_token(batch))
