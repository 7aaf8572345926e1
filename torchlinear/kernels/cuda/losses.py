"""The launches of the Triton back end's losses, of log Z, and of their backward pass."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchlinear.kernels.cuda.gradients import differentiate_rows
from torchlinear.kernels.cuda.launch import ABSENT, workspace
from torchlinear.kernels.cuda.local import differentiate_softmaxes
from torchlinear.kernels.cuda.plan import REDUCTIONS, Plan, chunks_for, list_rows, plan_for, sweep
from torchlinear.kernels.cuda.reduction import ROWS, reduce_results, scale_results

WARPS_WANTED = 2048
"""Work that can be shared out freely is cut for about this many warps, which fills a large card."""
_ROWS: int = ROWS.value

Results = tuple[Tensor, Tensor, Tensor]


def _sum_tile(num_labels: int) -> tuple[int, int]:
    """How many tables, and entries of each, a program adds up at a time. Small tables come in greater numbers."""
    return (128, 32) if num_labels <= 64 else (4, 1024)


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
) -> Results:
    """Return log Z, or the NLL of `labels` [N], weighted and reduced, and its gradients if asked (else empty)."""
    plan = plan_for(scores, transitions)
    sides = [plan.converted(scores)]
    return evaluate(plan, sides, transitions, offsets, mask, labels, weights, length, reduction, gradients)


def partial_loss(
    scores: Tensor,
    transitions: Tensor,
    offsets: Tensor,
    mask: Tensor | None,
    allowed: Tensor,
    weights: Tensor | None,
    length: int,
    reduction: str,
    gradients: bool,
) -> Results:
    """Return the NLL of the paths within bool `allowed` [N,K], and its gradients, as `forward_backward` does."""
    plan = plan_for(scores, transitions)
    scores = scores.detach().float()
    scores = scores - scores.amax((1, 2) if plan.paired else 1, keepdim=True).nan_to_num_(math.nan, math.inf, 0)
    sides = [torch.where(allowed[:, None] if plan.paired else allowed, scores, -math.inf), scores]
    return evaluate(plan, sides, transitions, offsets, mask, None, weights, length, reduction, gradients)


def local_loss(
    scores: Tensor,
    transitions: Tensor,
    offsets: Tensor,
    mask: Tensor | None,
    labels: Tensor,
    weights: Tensor | None,
    length: int,
    reduction: str,
    gradients: bool,
) -> Results:
    """Return a MEMM's NLL of `labels` [N], and its gradients, as `forward_backward` does."""
    plan = plan_for(scores, transitions)
    sides = [plan.converted(scores)]
    return evaluate(plan, sides, transitions, offsets, mask, labels, weights, length, reduction, gradients, local=True)


class Shares(NamedTuple):
    """How the work on a loss is cut up, and the sizes of its working space."""

    chunks: tuple[int, int]
    groups: int
    splits: int
    tiles: int
    num_parts: int  # of a group's value
    entries: int  # of the table, if its gradient is wanted
    space: tuple[int, ...]


@functools.lru_cache(maxsize=1024)
def share_out(
    plan: Plan, num_rows: int, batch: int, length: int, apart: bool, labelled: bool, gradients: bool, sweeps: int
) -> Shares:
    """Plan a loss that runs so many `sweeps`."""
    groups, tiles = batch if apart else 1, -(-plan.num_labels // plan.roomy[1]) if gradients else 1
    room = WARPS_WANTED // (plan.roomy_warps * tiles * (groups or 1))
    splits = max(1, min(room, -(-(length if apart else num_rows) // _ROWS)))
    chunks = chunks_for(plan, batch, length)
    num_parts = splits if labelled else (1 if apart else batch) * chunks[1] * sweeps
    # A part of size 0 counts as not given, so those that are wanted get a spare word.
    entries, messages = (plan.num_labels + 1) ** 2 * gradients, num_rows * plan.num_labels + 1 if sweeps else 0
    listing = num_rows, batch, num_rows, (num_rows + 1) * labelled, batch, batch
    space = *listing, messages, messages * gradients, 2 * groups * num_parts, groups * splits * entries
    return Shares(chunks, groups, splits, tiles, num_parts, entries, space)


def evaluate(
    plan: Plan,
    sides: list[Tensor],
    transitions: Tensor,
    offsets: Tensor,
    mask: Tensor | None,
    labels: Tensor | None,
    weights: Tensor | None,
    length: int,
    reduction: str,
    gradients: bool,
    local: bool = False,
) -> Results:
    """Return the value of the last scores of `sides`, less that of any before, and the gradients.

    With `labels`, the rows may also have the two axes of a padded batch.
    """
    scores, size, code, apart = sides[0], plan.num_labels, REDUCTIONS[reduction], reduction == "none"
    num_rows = scores.shape[0] if labels is None else labels.numel()
    num_sequences, labelled = offsets.shape[0] - 1, labels is not None
    chunks, groups, splits, tiles, num_parts, entries, space = share_out(
        plan, num_rows, num_sequences, length, apart, labelled, gradients, 0 if local else len(sides)
    )
    _memory, *listing, alpha, beta, parts, partial_counts = workspace(transitions, *space)
    order, _, owners, gold, scales, shares = listing
    values = transitions.new_empty((groups,) if apart else ())
    if gradients:
        by_row = (torch.zeros_like if local and plan.paired else torch.empty_like)(scores, dtype=torch.float32)
        counts = transitions.new_empty(groups, size + 1, size + 1) if apart else torch.empty_like(transitions)
    else:
        by_row, counts = transitions.new_empty(0), transitions.new_empty(0)

    list_rows(plan, scores, transitions, offsets, mask, listing, labels, weights, code)
    grid, sizes = (groups * splits, tiles), (num_rows, num_sequences, splits, code, size)
    shared = transitions, offsets, order, owners, gold, scales, shares
    if local:
        differentiate_softmaxes(
            grid,
            *(scores, *shared, parts, by_row, partial_counts, int(plan.paired), *sizes),
            constants=plan.roomy[:2],
            warps=plan.roomy_warps,
        )
    else:
        for side, scores in enumerate(sides):
            totals = scales, ABSENT if labelled else parts, side, len(sides)
            sweep(
                plan, scores, transitions, offsets, listing, chunks, (alpha, beta if gradients else None), size, totals
            )
            if gradients or labelled:
                differentiate_rows(
                    grid,
                    # Plain scores are not read again, so their dtype needs no variant.
                    scores if plan.paired else transitions,
                    *(*shared, alpha, beta, parts, by_row, partial_counts, side, len(sides), *sizes),
                    constants=plan.roomy,
                    warps=plan.roomy_warps,
                )
    sum_tile = _sum_tile(size)
    reduce_results(
        (groups, -(-entries // sum_tile[1]) or 1),
        *(values, counts, parts, shares, partial_counts),
        *(num_parts, num_sequences, splits * gradients, entries, code, len(sides) - 1),
        constants=sum_tile,
        warps=4,
    )
    return values, by_row, counts


def scale_gradients(
    by_row: Tensor, by_table: Tensor, offsets: Tensor, on_value: Tensor, dtype: torch.dtype, last_use: bool = False
) -> tuple[Tensor, Tensor]:
    """Carry the gradient `on_value`, [B] or 0-dim, through `forward_backward`'s gradients, in one launch.

    Returns the gradients of the scores, in their `dtype`, and of the transitions. At the `last_use` of a reduced
    loss's gradients they are scaled in place, where the dtype allows.
    """
    groups, apart, shape = on_value.numel(), on_value.dim(), by_row.shape
    to_scores = by_row if last_use and dtype == torch.float32 else torch.empty_like(by_row, dtype=dtype)
    to_transitions = by_table if last_use else by_table.new_empty(by_table.shape[apart:])
    entries, row_size, sum_tile = (shape[-1] + 1) ** 2, by_row.numel() // (shape[0] or 1), _sum_tile(shape[-1])
    splits = min(WARPS_WANTED, shape[0] * row_size // (sum_tile[0] * sum_tile[1])) // (groups or 1) or 1
    scale_results(
        (groups * splits - (-entries // sum_tile[1]), 1),
        *(to_scores, to_transitions, by_row, by_table, offsets, on_value),
        *(shape[0], groups, on_value.stride(0) if apart else 0, row_size, splits, entries, apart),
        constants=sum_tile,
        warps=4,
    )
    return to_scores, to_transitions
