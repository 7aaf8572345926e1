"""Operations that are defined in plain, differentiable torch, and for which a back end may have one fused kernel.

    local.local_loss, partial.partial_loss    The kernel takes one more argument, `gradients`, and returns the value
                                              and its two gradients, as `reference.forward_backward` does.
    Softmax's and Chain's own                 Likewise: `softmax_loss`, and `entropy`, which has no targets.
    local.local_scores, marginals             The kernel serves only calls that need no gradient.

A kernel returns None for an input that it leaves to the definition. Compiled and transformed code, learnt weights and
second derivatives always use the definition.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from torchlinear.kernels import backends, local, ops


def loss(
    definition: Callable[..., Tensor],
    scores: Tensor,
    transitions: Tensor,
    offsets: Tensor,
    mask: Tensor | None,
    length: int,
    targets: Tensor | None,
    weights: Tensor | None,
    reduction: str,
) -> Tensor:
    """Return the value of `definition`, or of the kernel that has its name."""
    inputs = scores, transitions, offsets, mask, targets, weights, length, reduction
    if not _may_fuse(scores) or (weights is not None and weights.requires_grad):
        return definition(*inputs)
    recorded = ops.recorded(scores, transitions)
    results = backends.run_fused(definition.__name__, *inputs, recorded)
    if results is None:
        return definition(*inputs)
    value: Tensor = _Loss.apply(definition, results, *inputs) if recorded else results[0]  # type: ignore[no-untyped-call]
    return value


def local_scores(scores: Tensor, transitions: Tensor, offsets: Tensor, mask: Tensor | None, length: int) -> Tensor:
    """Return what `local.local_scores` returns."""
    inputs = scores, transitions, offsets, mask, length
    fuse = _may_fuse(scores) and not ops.recorded(scores, transitions)
    result: Tensor | None = backends.run_fused("local_scores", *inputs) if fuse else None
    return local.local_scores(*inputs) if result is None else result


def marginals(
    scores: Tensor, transitions: Tensor, offsets: Tensor, mask: Tensor | None, length: int
) -> tuple[Tensor, ...]:
    """Return log Z [B] and the marginals. A kernel for them is spared each sequence's expected transitions."""
    inputs = scores, transitions, offsets, mask, length
    fuse = _may_fuse(scores) and not ops.recorded(scores, transitions)
    results: tuple[Tensor, ...] | None = backends.run_fused("marginals", *inputs) if fuse else None
    return ops.forward_backward(*inputs, marginals=True)[:2] if results is None else results


def direct_route(scores: Tensor) -> ModuleType | None:
    """Return `cuda.direct`, which fuses all of a CRF's usual calls, if it may serve these padded `scores`."""
    route = None if torch.compiler.is_compiling() else backends.direct_route(scores)
    return route if route and _may_fuse(scores) else None


def _may_fuse(scores: Tensor) -> bool:
    return ops.eager(scores) and torch.autograd.forward_ad._current_level < 0


class _Loss(torch.autograd.Function):
    """Joins the results of a kernel to the graph."""

    @staticmethod
    def forward(ctx: Any, definition: Callable[..., Tensor], results: tuple[Tensor, ...], *inputs: Any) -> Tensor:
        ctx.save_for_backward(*inputs[:6], *results[1:])
        ctx.definition, ctx.length, ctx.reduction = definition, *inputs[6:]
        ctx.backend = backends.forced_now()
        return results[0]

    @staticmethod
    @backends.as_in_forward
    def backward(ctx: Any, on_value: Tensor) -> Any:
        if torch.is_grad_enabled():
            scores, transitions, *rest, _, _ = ctx.saved_tensors
            pull = torch.func.vjp(
                lambda *both: ctx.definition(*both, *rest, ctx.length, ctx.reduction), scores, transitions
            )[1]
            return None, None, *pull(on_value), *[None] * 6
        return None, None, *ops.scale_gradients(ctx, on_value), *[None] * 6
