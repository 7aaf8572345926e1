"""The chain kernels on NumPy arrays, without torch. `torchlinear.kernels.reference` defines the results.

    batch = make_batch(scores, transitions, offsets)
    paths, totals = viterbi(batch)

This file picks a kernel and shares the sequences out among threads:

    forward_backward   first_order, paired or second_order; log_space for paired scores at second order,
                       and for the sequences that the other three decline
    viterbi            viterbi at first order with plain scores, else best_paths
    topk               best_paths
    sample             sampling
    hessian_product    hessian

A kernel is compiled when it is first called, once for each dtype and tile.
"""

import functools
import math

import numpy as np
from numba import config
from numba.core.codegen import get_host_cpu_features

from torchlinear.kernels.cpu import best_paths, first_order, hessian, log_space, paired, sampling, second_order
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
from torchlinear.kernels.cpu.lanes import LINE_BYTES
from torchlinear.kernels.cpu.threads import run_parts, split_rows
from torchlinear.kernels.cpu.viterbi import decode

_REDUCTIONS = {"none": NONE, "sum": SUM, "mean": MEAN, "token_mean": TOKEN_MEAN}
_NO_WEIGHTS = np.empty(0, np.float64)
_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
# Two sums of this many cache lines must fit in the vector registers, with room to spare.
_MOST_LINES = 4 if "+avx512f" in _FEATURES else 2
# Rough nanoseconds for each transition at each token, to decide how many threads are worth waking.
_VITERBI_COST, _LOG_SPACE_COST = 0.03, 2.0
# By order, and whether the scores are plain: the sweep to try first, and its cost.
_SWEEPS = {
    (1, True): (first_order.sweep, 0.06),
    (1, False): (paired.sweep, 0.5),
    (2, True): (second_order.sweep, 0.15),
    (2, False): (None, _LOG_SPACE_COST),
}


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
) -> tuple[Array, Array, Array]:
    """Return log Z, or the NLL of the batch's labels, weighted and reduced, and its gradients if asked (else empty).

    The gradients of log Z are the marginals, shaped like the scores, and the expected counts of the transitions.
    """
    (histories, span), dtype, sequences = batch.transitions.shape, batch.scores.dtype, len(batch.offsets) - 1
    plain, separate = batch.scores.shape[1] == 1, reduction == "none"
    sweep, cost = _SWEEPS[batch.order, plain]
    tile = tile_for(span - 1 if batch.order == 1 else span, dtype.itemsize)
    bounds = _split(batch, cost)
    outputs, lanes = sequences if separate else 1, len(tile) * LINE_BYTES // dtype.itemsize
    results = Results(
        np.empty(sequences),
        np.empty(sequences),
        np.zeros(batch.scores.shape if gradients else (0, 0, 0), dtype),
        np.zeros(((len(bounds) - 1) * gradients, histories, -(-span // lanes) * lanes)),
        np.zeros((outputs * gradients, histories, span), dtype),
        separate,
    )
    value = np.empty(outputs, dtype)
    prepare(batch, _NO_WEIGHTS if weights is None else weights.astype(np.float64), _REDUCTIONS[reduction], results)
    if sweep is not None:
        run_parts(sweep, bounds, batch, results, tile)
    if sweep is None or math.isnan(finish(results, value)):
        run_parts(log_space.sweep, bounds, batch, results)
        finish(results, value)
    total = value if separate else value.reshape(())
    if not gradients:
        return total, np.empty(0, dtype), np.empty(0, dtype)
    by_row = results.gradient.reshape(len(batch.scores), span - 1) if plain else results.gradient
    return total, by_row, results.tables.reshape((sequences,) * separate + (span,) * (batch.order + 1))


def viterbi(batch: Batch) -> tuple[Array, Array]:
    """Return the best labels [N] and their score [B]. Ties go to the lowest label, from the last position back."""
    size, previous, labels = batch.scores.shape
    if batch.order == 1 and previous == 1:
        paths, totals = np.empty(size, np.int64), np.empty(len(batch.offsets) - 1, batch.scores.dtype)
        run_parts(decode, _split(batch, _VITERBI_COST), batch, paths, totals, tile_for(labels, totals.itemsize))
        return paths, totals
    paths, totals = topk(batch, 1)
    return paths.ravel(), totals.ravel()


def topk(batch: Batch, k: int) -> tuple[Array, Array]:
    """Return the k best paths [k,N] and their scores [B,k]: -100 and -inf where there are fewer."""
    paths = np.full((k, len(batch.scores)), IGNORE, np.int64)
    totals = np.full((len(batch.offsets) - 1, k), -math.inf, batch.scores.dtype)
    if k:
        tile = tile_for(batch.scores.shape[2], totals.itemsize)
        run_parts(best_paths.search, _split(batch, 2 * _VITERBI_COST * k), batch, paths, totals, tile)
    return paths, totals


def sample(batch: Batch, uniforms: Array) -> Array:
    """Draw paths [S,N], turning each of the float64 `uniforms` [S,N] into one label."""
    paths = np.full(uniforms.shape, IGNORE, np.int64)
    run_parts(sampling.draw, _split(batch, _LOG_SPACE_COST * (1 + len(paths))), batch, uniforms, paths)
    return paths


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


def _split(batch: Batch, cost: float) -> list[int]:
    # Each token also costs about as much as 600 transitions, however few labels there are.
    return split_rows(batch.offsets, cost * len(batch.scores) * (600 + batch.transitions.size))
