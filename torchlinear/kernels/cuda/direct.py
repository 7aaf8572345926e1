"""A CRF's usual loss and its decoding, straight from the padded batch to the launches.

Up to some dozens of labels these calls take longer on the host than on the card, and half of that would go on packing
the batch into a `Chain`. The kernels need no packing: contiguous [B,T,K] is already rows [N,K].

Both functions return None for any other input, which a `Chain` then serves or refuses. That includes the first call
for each variant, so that the kernels are checked in one place.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchlinear.kernels import backends, ops
from torchlinear.kernels.cuda import self_check
from torchlinear.kernels.cuda.chain import search
from torchlinear.kernels.cuda.losses import evaluate, scale_gradients
from torchlinear.kernels.cuda.plan import MAX_ROWS, Plan, can_reach, plan_of

_REDUCTIONS = ("mean", "token_mean", "sum")


def decode(scores: Tensor, mask: object, num_labels: int, table: Callable[[], Tensor]) -> Tensor | None:
    """Return the best labels [B,T]. `table` gives the transitions."""
    if not (inputs := _prepare("viterbi", scores, mask, num_labels, table)):
        return None
    plan, transitions, offsets, flags, (batch, length) = inputs
    labels = offsets.new_empty(batch, length)
    search(plan, plan.converted(scores).contiguous(), transitions, offsets, flags, length, labels)
    return labels


def nll(
    scores: Tensor, labels: object, mask: object, reduction: str, num_labels: int, table: Callable[[], Tensor]
) -> Tensor | None:
    """Return the reduced NLL of `labels` [B,T]."""
    if type(labels) is not Tensor or labels.dtype != torch.long or reduction not in _REDUCTIONS:
        return None
    if labels.shape != scores.shape[:2] or labels.device != scores.device:
        return None
    if not (inputs := _prepare("forward_backward", scores, mask, num_labels, table)):
        return None
    plan, transitions, offsets, flags, (_, length) = inputs
    rest = offsets, flags, labels.contiguous(), None, length, reduction
    if not ops.recorded(scores, transitions):
        return evaluate(plan, [plan.converted(scores).contiguous()], transitions, *rest, False)[0]
    value: Tensor = _Loss.apply(scores, transitions, (plan, rest))  # type: ignore[no-untyped-call]
    return value


def _prepare(
    function: str, scores: Tensor, mask: object, num_labels: int, table: Callable[[], Tensor]
) -> tuple[Plan, Tensor, Tensor, Tensor | None, tuple[int, int]] | None:
    """Return the plan, the transitions, the offsets, the mask as flags, and (B,T); or None."""
    shape, device = scores.shape, scores.device
    if len(shape) != 3 or shape[2] != num_labels or not 0 < shape[0] * shape[1] <= MAX_ROWS or not can_reach(scores):
        return None
    size, plan = (shape[0], shape[1]), plan_of((num_labels,), scores.dtype, 1, torch.float32)
    if isinstance(plan, str) or not self_check.has_passed(function, scores, plan.sweep):
        return None
    if mask is not None and (type(mask) is not Tensor or mask.shape != size or mask.device != device):
        return None
    transitions = table()
    dtype = transitions.dtype
    if transitions.shape != (num_labels + 1, num_labels + 1) or transitions.device != device or dtype == torch.float64:
        return None
    flags = None if mask is None else (mask if mask.dtype == torch.bool else mask != 0).contiguous()
    # A graph would outlive offsets that are kept here, and would fill new ones only when it is replayed.
    if scores.is_cuda and not torch.cuda.is_current_stream_capturing():
        offsets = _kept_offsets(size, device, torch._C._cuda_getCurrentRawStream(scores.get_device()))
    else:
        offsets = _offsets(size, device)
    return plan, (transitions if dtype == torch.float32 else transitions.float()).contiguous(), offsets, flags, size


def _offsets(size: tuple[int, int], device: torch.device) -> Tensor:
    return torch.arange(0, (size[0] + 1) * size[1], size[1], device=device)


@functools.lru_cache(maxsize=1024)
def _kept_offsets(size: tuple[int, int], device: torch.device, stream: int) -> Tensor:
    """Each stream has its own, since another could read them before they are written or after they are freed."""
    with torch.inference_mode(False):
        return _offsets(size, device)


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scores: Tensor, transitions: Tensor, others: tuple[Plan, tuple[Any, ...]]) -> Tensor:
        plan, rest = others
        arguments: tuple[Any, ...] = (*rest, True)
        value, *gradients = evaluate(plan, [plan.converted(scores).contiguous()], transitions, *arguments)
        ctx.save_for_backward(scores, transitions, *rest[:3], *gradients)
        ctx.reduction, ctx.backend = rest[-1], backends.forced.get()
        ctx.checked = self_check.has_passed("scale_gradients", scores, plan.sweep)
        return value

    @staticmethod
    def backward(ctx: Any, on_value: Tensor) -> Any:
        if not (ctx.checked and ops.plain_gradient(on_value)):
            return _unusual_backward(ctx, on_value)
        scores, _, offsets, _, _, by_row, by_table = ctx.saved_tensors
        last_use = not torch._C._autograd._get_current_graph_task_keep_graph()
        return *scale_gradients(by_row, by_table, offsets, on_value, scores.dtype, last_use), None


@backends.as_in_forward
def _unusual_backward(ctx: Any, on_value: Tensor) -> Any:
    scores, transitions, offsets, mask, labels, by_row, by_table = ctx.saved_tensors
    chain = scores.flatten(0, 1), transitions, offsets, None if mask is None else mask.flatten(), scores.shape[1]
    if torch.is_grad_enabled():  # sweep again, for gradients that are part of the graph
        _, by_row, by_table = ops.forward_backward(*chain, labels.flatten(), None, ctx.reduction)
        by_row = by_row.view(scores.shape)
    elif ops.plain_gradient(on_value) and backends.own_kernel("scale_gradients", *chain[:2]):  # which checks it
        return *scale_gradients(by_row, by_table, offsets, on_value, scores.dtype), None
    return *ops.scaled(by_row, by_table, offsets, on_value), None
