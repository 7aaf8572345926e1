"""The Triton back end: first-order chains on NVIDIA GPUs. reference.py defines the arguments and the results.

Whatever the length, forward-backward is three launches, its backward pass one, and Viterbi one. Nothing here waits for
the device or reads a value from it, except the check on first use, so every call can be captured in a CUDA graph.
"""

import functools
import math
import sys
from typing import NamedTuple

import torch
from torch import Tensor

from torchlinear.kernels.cuda import self_check
from torchlinear.kernels.cuda.gradients import differentiate_rows, reduce_results, scale_results
from torchlinear.kernels.cuda.launch import INTERPRETED
from torchlinear.kernels.cuda.normalisers import differentiate_factor, multiply_logs
from torchlinear.kernels.cuda.sweeps import sweep_sequences
from torchlinear.kernels.cuda.viterbi import decode_sequences

MAX_LABELS = 512
DTYPES = (torch.float32, torch.float16, torch.bfloat16)

_REDUCTIONS = {"none": 0, "sum": 1, "mean": 2, "token_mean": 3}
# Work that can be shared out freely is cut for about this many warps, which fills a large card, but into no fewer rows
# than this, so that a program does more than write its partial sums.
_WARPS_WANTED = 2048
_ROWS_AT_LEAST = 8
_SIDE = 32  # the tile of the log-space product


class Tiling(NamedTuple):
    """A program of `warps` warps holds `block` >= K rows and `tile` columns of the table at a time."""

    block: int
    tile: int
    warps: int


# At most 32 entries a thread, which keeps them in registers. A lone warp has no other to wait for.
TILINGS = (
    Tiling(16, 16, 1),
    Tiling(32, 32, 1),
    Tiling(64, 64, 4),
    Tiling(128, 64, 8),
    Tiling(256, 32, 8),
    Tiling(MAX_LABELS, 16, 8),
)


@functools.cache
def _tiling(num_labels: int, paired: bool) -> Tiling:
    tiling = next(tiling for tiling in TILINGS if tiling.block >= num_labels)
    return tiling._replace(warps=2 * tiling.warps) if paired else tiling  # room for a row's scores beside the table


@functools.cache
def _absent(dtype: torch.dtype, device: torch.device) -> Tensor:
    """Stands in for an optional tensor. A flag keeps kernels from reading it, so None needs no variant of its own."""
    return torch.empty(0, dtype=dtype, device=device)


def _sum_tile(num_labels: int) -> tuple[int, int]:
    """How many tables, and entries of each, a program adds up at a time. Small tables come in greater numbers."""
    return (128, 32) if num_labels <= 64 else (4, 1024)


def _ceiling(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def _obstacle(scores: Tensor, transitions: Tensor) -> str | None:
    """What the kernels need and this input lacks, if anything."""
    if transitions.dim() != 2:
        return "a first-order chain"
    if scores.dtype not in DTYPES or transitions.dtype != torch.float32:
        return f"float32 or half precision, not {torch.promote_types(scores.dtype, transitions.dtype)}"
    if not 0 < scores.shape[-1] <= MAX_LABELS:
        return f"1 to {MAX_LABELS} labels, not {scores.shape[-1]}"
    if not (scores.is_cuda or scores.is_meta or INTERPRETED):
        return f"tensors on a CUDA device, not on {scores.device}"
    return None


def _require(scores: Tensor, transitions: Tensor) -> None:
    """A back end that is forced is called without asking `supports`."""
    if obstacle := _obstacle(scores, transitions):
        raise ValueError(f"the triton back end needs {obstacle}; leave it unforced, or force the reference")


def supports(scores: Tensor, transitions: Tensor, function: str) -> bool:
    """Whether these kernels serve the input. On a GPU, the first call for each variant compiles and checks it."""
    # ROCm devices also call themselves "cuda", but the tilings are made for NVIDIA's warps of 32.
    if _obstacle(scores, transitions) or torch.version.hip is not None:
        return False
    variant = _tiling(scores.shape[-1], scores.dim() == 3), scores.dim(), scores.dtype
    return scores.is_meta or self_check.passes(sys.modules[__name__], scores, variant)


def forward_backward(
    scores: Tensor,
    transitions: Tensor,
    offsets: Tensor,
    mask: Tensor | None,
    labels: Tensor | None,
    weights: Tensor | None,
    length: int,
    reduction: str,
    gradients: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return log Z, or the NLL of `labels` [N], weighted and reduced, and its gradients if asked (else empty)."""
    _require(scores, transitions)
    num_rows, num_labels, num_sequences = scores.shape[0], scores.shape[-1], offsets.shape[0] - 1
    device, code, apart = scores.device, _REDUCTIONS[reduction], reduction == "none"
    paired = scores.dim() == 3
    block, tile, warps = _tiling(num_labels, paired)
    constants = block, tile, paired
    if paired or tile < block:
        scores = scores.float()  # beside so long a sweep, converting costs less than compiling for each dtype
    flags = int(mask is not None), int(labels is not None), int(weights is not None)
    mask = _absent(torch.bool, device) if mask is None else mask
    labels = _absent(torch.int64, device) if labels is None else labels
    weights = _absent(torch.float32, device) if weights is None else weights
    floats, integers = transitions.new_empty, offsets.new_empty

    alpha = floats(num_rows, num_labels)
    beta = floats(num_rows, num_labels) if gradients else alpha
    links = integers(num_rows), integers(num_rows), integers(num_sequences)
    values, scales, shares = floats(num_sequences), floats(num_sequences), floats(num_sequences)
    sweep_sequences(
        (num_sequences, 2 if gradients else 1),
        *(scores, transitions, floats(transitions.shape), offsets, mask, labels, weights),
        *(alpha, beta, *links, values, scales, shares),
        *(*flags, code, num_labels),
        constants=constants,
        warps=warps,
    )

    groups, splits, entries = num_sequences if apart else 1, 0, 0
    if gradients:
        tiles, entries = _ceiling(num_labels, tile), transitions.numel()
        warps *= 1 if paired else 2  # room for the counts beside the table; paired variants have it already
        room = _WARPS_WANTED // (warps * tiles * max(groups, 1))
        splits = max(1, min(room, (length if apart else num_rows) // _ROWS_AT_LEAST))
        score_gradient, partial_counts = floats(scores.shape), floats(groups, splits, entries)
        counts = floats((groups, *transitions.shape) if apart else transitions.shape)
        differentiate_rows(
            (groups * splits, tiles),
            *(scores, transitions, offsets, labels, alpha, beta, *links, scales, shares),
            *(score_gradient, partial_counts),
            *(num_rows, num_sequences, splits, flags[1], code, num_labels),
            constants=constants,
            warps=warps,
        )
    else:
        score_gradient, counts = floats(0), floats(0)
        partial_counts = counts

    value = values if apart else floats(())
    if gradients or not apart:
        sum_tile = _sum_tile(num_labels)
        reduce_results(
            (groups, max(1, _ceiling(entries, sum_tile[1]))),
            *(values, shares, partial_counts, value, counts, num_sequences, splits, entries, code),
            constants=sum_tile,
            warps=4,
        )
    return value, score_gradient, counts


def scale_gradients(
    by_row: Tensor, by_table: Tensor, offsets: Tensor, on_value: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Carry the gradient `on_value`, [B] or 0-dim, through `forward_backward`'s gradients, in one launch.

    Returns the gradients of the scores, in their `dtype`, and of the transitions.
    """
    groups, apart = on_value.numel(), on_value.dim()
    to_scores, to_transitions = torch.empty_like(by_row, dtype=dtype), by_table.new_empty(by_table.shape[-2:])
    entries, row_size = to_transitions.numel(), math.prod(by_row.shape[1:])
    sum_tile = _sum_tile(by_row.shape[-1])
    splits = max(1, min(_WARPS_WANTED, by_row.numel() // math.prod(sum_tile)) // max(groups, 1))
    scale_results(
        (groups * splits + _ceiling(entries, sum_tile[1]), 1),
        *(by_row, by_table, offsets, on_value, to_scores, to_transitions),
        *(len(by_row), groups, on_value.stride(0) if apart else 0, row_size, splits, entries, apart),
        constants=sum_tile,
        warps=4,
    )
    return to_scores, to_transitions


def viterbi(
    scores: Tensor, transitions: Tensor, offsets: Tensor, mask: Tensor | None, length: int
) -> tuple[Tensor, Tensor]:
    """Return the best labels [N] and their score [B]. Ties go to the lowest label, from the last position back."""
    _require(scores, transitions)
    num_rows, num_labels, num_sequences = scores.shape[0], scores.shape[-1], offsets.shape[0] - 1
    paired = scores.dim() == 3
    block, tile, warps = _tiling(num_labels, paired)
    back_pointers = offsets.new_empty(num_rows, num_labels, dtype=torch.int16)
    labels, best_scores = offsets.new_empty(num_rows), transitions.new_empty(num_sequences)
    decode_sequences(
        (num_sequences, 1),
        *(scores, transitions, offsets, _absent(torch.bool, scores.device) if mask is None else mask),
        *(back_pointers, labels, best_scores, int(mask is not None), num_labels),
        constants=(block, tile, paired),
        warps=warps,
    )
    return labels, best_scores


def log_matmul(scores: Tensor, table: Tensor) -> Tensor:
    """Return [N,H]: the log of sum_k exp(scores[n,k] + table[h,k])."""
    _require(scores, table)
    (num_rows, num_labels), num_histories = scores.shape, table.shape[0]
    result = table.new_empty(num_rows, num_histories)
    grid = _ceiling(num_rows, _SIDE), _ceiling(num_histories, _SIDE)
    scores = scores.float()
    multiply_logs(grid, scores, table, result, num_rows, num_histories, num_labels, constants=(_SIDE,), warps=4)
    return result


def log_matmul_backward(scores: Tensor, table: Tensor, result: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """Carry the `gradient` [N,H] of `log_matmul`'s result back to the scores and the table."""
    _require(scores, table)
    num_histories, num_labels = table.shape

    scores = scores.float()

    def differentiate(own: Tensor, other: Tensor, strides: tuple[int, int], shared_out: bool) -> Tensor:
        tiles = _ceiling(len(own), _SIDE) * _ceiling(num_labels, _SIDE)
        splits = max(1, min(_WARPS_WANTED // (4 * tiles), len(other) // _ROWS_AT_LEAST)) if shared_out else 1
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
