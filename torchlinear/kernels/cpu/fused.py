"""The operations of `torchlinear.kernels.fused` on NumPy arrays. Those that may return None then leave it to torch."""

import math

import numpy as np

from torchlinear.compiler import empty, jit
from torchlinear.kernels.cpu import arrays, local_loss, lockstep_entropy
from torchlinear.kernels.cpu.arrays import Gradients
from torchlinear.kernels.cpu.batch import Array, Batch, find_rows, most_rows, token_peak
from torchlinear.kernels.cpu.lanes import blank
from torchlinear.kernels.cpu.planning import Lockstep, try_lockstep
from torchlinear.kernels.cpu.threads import count_parts, run_parts, split_into

_LOCKSTEP_ENTROPY = Lockstep(lockstep_entropy.sweep, 4, 30, 20, copies=2)
# Rough nanoseconds that the entropy's definition takes for each transition at each token.
_ENTROPY_COST = 4.0


def softmax_loss(batch: Batch, weights: Array | None, reduction: str, gradients: bool) -> Gradients:
    """Return the loss of a softmax at each token, after the gold history unless the transitions are [1,1]."""
    parts = count_parts(len(batch.scores) * (30 + batch.scores.shape[2]))
    results = arrays.new_results(batch, weights, reduction, gradients, parts)
    run_parts(local_loss.sweep, split_into(batch.offsets, parts), batch, results)
    return arrays.unpack(batch, results, arrays.reduce(results), gradients)


def entropy(batch: Batch, gradients: bool) -> Gradients | None:
    """Return each sequence's entropy and its gradients, if a sweep in lockstep can do all of them."""
    rival = _ENTROPY_COST * arrays.per_token(batch)
    if batch.scores.shape[1] > 1:
        return None
    results, parts = arrays.new_results(batch, None, "none", gradients, 1), count_parts(rival * len(batch.scores))
    if not try_lockstep(_LOCKSTEP_ENTROPY, batch, rival, parts, results.values, results):
        return None
    if batch.scores.itemsize == 4 and np.isnan(results.values).any():
        arrays.retry_in_float64(_LOCKSTEP_ENTROPY, batch, rival, parts, results)
    return None if np.isnan(results.values).any() else arrays.unpack(batch, results, arrays.reduce(results), gradients)


def partial_loss(batch: Batch, allowed: Array, weights: Array | None, reduction: str, gradients: bool) -> Gradients:
    """Return log Z less the log Z within `allowed` [N,K], by one sweep over the batch and its restricted copy."""
    size, count = len(batch.scores), len(batch.offsets) - 1
    results = arrays.new_results(batch, weights, reduction, False, 0)
    scores = np.zeros((2, *batch.scores.shape), batch.scores.dtype)
    _centre_and_restrict(batch, allowed, scores[0], scores[1])
    both = batch._replace(
        scores=scores.reshape(2 * size, *scores.shape[2:]),
        offsets=np.concatenate([batch.offsets, batch.offsets[1:] + size]),
        mask=np.concatenate([batch.mask, batch.mask]),
    )
    inner = "none" if results.separate else "sum"
    swept = arrays.sweep(both, np.concatenate([results.weights, -results.weights]), inner, gradients)[0]
    log_z, log_sum = swept.values[:count], swept.values[count:]
    impossible = (log_sum == -math.inf) & ~np.isnan(log_z)
    results.values[:] = np.maximum(np.where(impossible, math.inf, log_z) - log_sum, 0)
    value = arrays.reduce(results)
    if gradients:
        if impossible.any():  # an infinite loss has no gradient
            kept = np.where(impossible, 0, results.weights)
            swept = arrays.sweep(both, np.concatenate([kept, -kept]), inner, gradients)[0]
        tables = swept.tables[:count] + swept.tables[count:] if results.separate else swept.tables
        results = results._replace(gradient=swept.gradient[:size] + swept.gradient[size:], tables=tables)
    return arrays.unpack(batch, results, value, gradients)


@jit
def _centre_and_restrict(batch: Batch, allowed: Array, centred: Array, restricted: Array) -> None:
    """Copy the live scores less their peaks, twice: the second time with -inf for the labels that are not allowed."""
    (_, previous, size), zero = batch.scores.shape, blank(centred, (0,))
    rows = empty(most_rows(batch, 0, len(batch.offsets) - 1), np.int64)
    for sequence in range(len(batch.offsets) - 1):
        for step in range(find_rows(batch, sequence, rows)):
            row, peak = rows[step], token_peak(zero, batch, rows[step], step)
            for middle in range(previous):
                source, first, second, flags = (
                    batch.scores[row, middle],
                    centred[row, middle],
                    restricted[row, middle],
                    allowed[row],
                )
                for label in range(size):
                    first[label] = score = source[label] - peak
                    second[label] = score if flags[label] else -np.float32(math.inf)
