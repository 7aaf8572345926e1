"""The Triton back end: first-order chains on NVIDIA GPUs. reference.py defines the arguments and the results.

Every question takes a few launches, whatever the length. Nothing here waits for the device or reads a value from it,
except the check on first use, so every call can be captured in a CUDA graph.
"""

import sys

from torch import Tensor

from torchlinear.kernels.cuda import self_check
from torchlinear.kernels.cuda.derivatives import multiply_hessian, pull_messages
from torchlinear.kernels.cuda.launch import ABSENT, Pointer, workspace
from torchlinear.kernels.cuda.local import fold_normalisers
from torchlinear.kernels.cuda.losses import WARPS_WANTED, forward_backward, local_loss, partial_loss, scale_gradients
from torchlinear.kernels.cuda.normalisers import differentiate_factor, multiply_logs
from torchlinear.kernels.cuda.paths import draw_paths, rank_paths
from torchlinear.kernels.cuda.plan import Plan, chunks_for, cross, list_rows, plan_for, plan_or_obstacle, sweep
from torchlinear.kernels.cuda.reduction import ROWS
from torchlinear.kernels.cuda.viterbi import decode_chunks, trace_chunks
from torchlinear.kernels.rows import IGNORE

__all__ = ["forward_backward", "local_loss", "partial_loss", "scale_gradients"]  # and all that is defined here

_DRAWS = 4  # samples that a program draws together
_SIDE = 32  # the tile of the log-space product
_ROWS_AT_LEAST = 8  # for a program of its gradient, so that it does more than write its partial sums


def _ceiling(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def supports(scores: Tensor, transitions: Tensor, function: str) -> bool:
    """Whether `function` is here and serves the input. The first call for each variant compiles it and checks it."""
    backend, plan = sys.modules[__name__], plan_or_obstacle(scores, transitions)
    if isinstance(plan, str) or not hasattr(backend, function):
        return False
    return self_check.passes(backend, function, scores, plan.sweep)


def viterbi(
    scores: Tensor, transitions: Tensor, offsets: Tensor, mask: Tensor | None, length: int
) -> tuple[Tensor, Tensor]:
    """Return the best labels [N] and their score [B]. Ties go to the lowest label, from the last position back."""
    plan, labels = plan_for(scores, transitions), offsets.new_empty(scores.shape[0])
    return labels, search(plan, plan.converted(scores), transitions, offsets, mask, length, labels)


def search(
    plan: Plan, scores: Tensor, transitions: Tensor, offsets: Tensor, mask: Tensor | None, length: int, labels: Tensor
) -> Tensor:
    """Write the best `labels` and return their score. The rows may have one axis, or the two of a padded batch."""
    size, num_rows, num_sequences = plan.num_labels, labels.numel(), offsets.shape[0] - 1
    chunks = chunks_for(plan, num_sequences, length)
    programs = num_sequences * chunks[1]
    _memory, order, pointers = workspace(transitions, num_rows, (num_rows * size + 1) // 2)
    best_scores = transitions.new_empty(num_sequences)
    scanned: list[Pointer] = [ABSENT] * 5
    if chunks[1] > 1:
        _more, counts, maps, parts = workspace(
            transitions, num_sequences, (programs + num_sequences) * size, 2 * programs
        )
        list_rows(plan, scores, transitions, offsets, mask, [order, counts])
        crossed = cross(plan, scores, transitions, offsets, [order, counts], chunks, maximise=True)
        scanned = [counts, *crossed[1:], maps, parts]
    decode_chunks(
        (programs, 1),
        *(scores, transitions, offsets, ABSENT if mask is None else mask, order, pointers, *scanned),
        *(labels, best_scores, *chunks, size),
        constants=plan.sweep,
        warps=plan.sweep_warps,
    )
    if chunks[1] > 1:
        arguments = best_scores, labels, offsets, order, pointers, counts, maps, parts, *chunks, size
        trace_chunks((programs, 1), *arguments, constants=(), warps=1)
    return best_scores


def _listed(
    plan: Plan, scores: Tensor, transitions: Tensor, offsets: Tensor, mask: Tensor | None, *sizes: int
) -> tuple[Pointer, list[Pointer], list[Pointer]]:
    """List the live rows. Return the memory, `order` and `counts`, and working space of these `sizes`."""
    memory, order, counts, *rest = workspace(transitions, scores.shape[0], offsets.shape[0] - 1, *sizes)
    list_rows(plan, scores, transitions, offsets, mask, [order, counts])
    return memory, [order, counts], rest


def topk(
    scores: Tensor, transitions: Tensor, offsets: Tensor, mask: Tensor | None, length: int, k: int
) -> tuple[Tensor, Tensor]:
    """Return the k best paths [k,N] and their scores [B,k]: -100 and -inf where there are fewer."""
    plan, scores, k = plan_for(scores, transitions), scores.float(), int(k)
    size, num_rows, num_sequences = plan.num_labels, scores.shape[0], offsets.shape[0] - 1
    _memory, listing, space = _listed(
        plan, scores, transitions, offsets, mask, num_sequences * 2 * size * (k + 1), num_rows * size * k
    )
    paths, best_scores = offsets.new_full((k, num_rows), IGNORE), transitions.new_empty(num_sequences, k)
    arguments = scores, transitions, offsets, *listing, *space, paths, best_scores, k, num_rows, size
    rank_paths((num_sequences, 1), *arguments, constants=plan.roomy, warps=plan.roomy_warps)
    return paths, best_scores


def sample(
    scores: Tensor, transitions: Tensor, offsets: Tensor, mask: Tensor | None, length: int, uniforms: Tensor
) -> Tensor:
    """Draw paths [S,N], turning each of the float64 `uniforms` [S,N] into one label."""
    plan, scores = plan_for(scores, transitions), scores.float()
    size, (num_draws, num_rows), num_sequences = plan.num_labels, uniforms.shape, offsets.shape[0] - 1
    _memory, listing, (alpha,) = _listed(plan, scores, transitions, offsets, mask, num_rows * size)
    sweep(plan, scores, transitions, offsets, listing, chunks_for(plan, num_sequences, length), (alpha, None), size)
    paths = offsets.new_full(uniforms.shape, IGNORE)
    draw_paths(
        (num_sequences * _ceiling(num_draws, _DRAWS), 1),
        *(scores, transitions, offsets, *listing, alpha, uniforms.double(), paths, num_draws, num_rows, size),
        constants=(plan.sweep[0], _DRAWS, plan.paired),
        warps=4,
    )
    return paths


def hessian_product(
    scores: Tensor,
    transitions: Tensor,
    offsets: Tensor,
    mask: Tensor | None,
    length: int,
    score_direction: Tensor,
    transition_direction: Tensor,
) -> tuple[Tensor, Tensor]:
    """Multiply each sequence's Hessian of log Z by a direction: like the scores, and [B,K+1,K+1]."""
    plan, scores = plan_for(scores, transitions), scores.float()
    size, num_sequences = plan.num_labels, offsets.shape[0] - 1
    _memory, listing, (alpha, beta, *space) = _listed(
        plan, scores, transitions, offsets, mask, *[scores.shape[0] * size] * 4
    )
    sweep(plan, scores, transitions, offsets, listing, chunks_for(plan, num_sequences, length), (alpha, beta), size)
    by_row, tables = transitions.new_zeros(scores.shape), transitions.new_zeros(transition_direction.shape)
    multiply_hessian(
        (num_sequences, 1),
        *(scores, transitions, offsets, *listing, alpha, beta, score_direction.float(), transition_direction.float()),
        *(*space, by_row, tables, size),
        constants=plan.roomy,
        warps=plan.roomy_warps,
    )
    return by_row, tables


def messages(
    scores: Tensor, transitions: Tensor, offsets: Tensor, mask: Tensor | None, length: int, backwards: bool
) -> Tensor:
    """Return alpha after each row, or `backwards` beta, as [N,K+1], less a constant a row. No token is the start."""
    plan, scores = plan_for(scores, transitions), scores.float()
    _memory, listing, _ = _listed(plan, scores, transitions, offsets, mask)
    result = transitions.new_zeros(scores.shape[0], plan.num_labels + 1)
    result[:, -1].fill_(-float("inf"))
    chunks, wanted = chunks_for(plan, offsets.shape[0] - 1, length), (None, result) if backwards else (result, None)
    sweep(plan, scores, transitions, offsets, listing, chunks, wanted, plan.num_labels + 1)
    return result


def messages_backward(
    scores: Tensor,
    transitions: Tensor,
    offsets: Tensor,
    mask: Tensor | None,
    length: int,
    backwards: bool,
    result: Tensor,
    gradient: Tensor,
) -> tuple[Tensor, Tensor]:
    """Carry the `gradient` of the messages `result` back to the scores and the transitions."""
    plan, scores = plan_for(scores, transitions), scores.float()
    size, num_sequences = plan.num_labels, offsets.shape[0] - 1
    _memory, listing, (flows,) = _listed(plan, scores, transitions, offsets, mask, scores.shape[0] * size)
    by_row, tables = transitions.new_zeros(scores.shape), transitions.new_zeros(num_sequences, size + 1, size + 1)
    arguments = scores, transitions, offsets, *listing, result, gradient, flows, by_row, tables, int(backwards), size
    pull_messages((num_sequences, 1), *arguments, constants=plan.roomy, warps=plan.roomy_warps)
    return by_row, tables.sum(0)


def local_scores(scores: Tensor, transitions: Tensor, offsets: Tensor, mask: Tensor | None, length: int) -> Tensor:
    """Return the scores of the chain that has a MEMM's probabilities."""
    plan = plan_for(scores, transitions)
    scores = plan.converted(scores)
    size, num_rows, num_sequences = plan.num_labels, scores.shape[0], offsets.shape[0] - 1
    _memory, *listing = workspace(transitions, num_rows, num_sequences, num_rows, 0, num_sequences, num_sequences)
    list_rows(plan, scores, transitions, offsets, mask, listing)
    result = transitions.new_empty(scores.shape)
    fold_normalisers(
        (_ceiling(num_rows, ROWS.value), 1),
        *(scores, transitions, listing[0], listing[2], result, size + 1 if plan.paired else 1, num_rows, size),
        constants=plan.roomy[:1],
        warps=plan.roomy_warps,
    )
    return result


def log_matmul(scores: Tensor, table: Tensor) -> Tensor:
    """Return [N,H]: the log of sum_k exp(scores[n,k] + table[h,k])."""
    plan_for(scores, table)
    (num_rows, num_labels), num_histories = scores.shape, table.shape[0]
    result = table.new_empty(num_rows, num_histories)
    grid = _ceiling(num_rows, _SIDE), _ceiling(num_histories, _SIDE)
    scores = scores.float()
    multiply_logs(grid, scores, table, result, num_rows, num_histories, num_labels, constants=(_SIDE,), warps=4)
    return result


def log_matmul_backward(scores: Tensor, table: Tensor, result: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """Carry the `gradient` [N,H] of `log_matmul`'s result back to the scores and the table."""
    plan_for(scores, table)
    num_histories, num_labels = table.shape
    scores = scores.float()

    def differentiate(own: Tensor, other: Tensor, strides: tuple[int, int], shared_out: bool) -> Tensor:
        tiles = _ceiling(len(own), _SIDE) * _ceiling(num_labels, _SIDE)
        splits = max(1, min(WARPS_WANTED // (4 * tiles), len(other) // _ROWS_AT_LEAST)) if shared_out else 1
        sums = table.new_empty((splits, *own.shape) if shared_out else own.shape)
        differentiate_factor(
            (tiles, splits),
            *(own, other, result, gradient, sums),
            *(len(own), len(other), *strides, _ceiling(len(other), splits), num_labels),
            constants=(_SIDE,),
            warps=4,
        )
        return sums.sum(0) if shared_out else sums

    to_scores = differentiate(scores, table, (num_histories, 1), shared_out=False)
    return to_scores, differentiate(table, scores, (1, num_histories), shared_out=True)
