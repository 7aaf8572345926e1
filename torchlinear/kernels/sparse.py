"""The sparse product and its transpose as torch operators.

Both are linear and each is the other's derivative, so together they can be differentiated any number of times.
sparse_reference.py defines the results and the arguments. Nothing here checks an index: models/sparse.py does, once.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchlinear.kernels import backends, ops, sparse_reference


class Pattern(NamedTuple):
    """All that a product needs but the weights: the rows, and the pairs that have a weight if not all do."""

    offsets: Tensor  # [N+1] int64
    indices: Tensor  # [E] int32
    values: Tensor | None  # [E] in the weight's dtype; None means ones
    pair_offsets: Tensor | None  # [A+1] int32
    pair_outputs: Tensor | None  # [P] int32
    num_attributes: int
    num_outputs: int


def product(
    weight: Tensor, pattern: Pattern, *, memo: dict[str, Any] | None = None, total: Tensor | None = None
) -> Tensor:
    """Return the scores [N,O] of the pattern's rows under weight [A,O] or [P].

    Args:
        memo: a dict that belongs to these rows, where a kernel may leave what speeds up their next product.
        total: like `weight`. If given, the backward pass may add the weight's gradient to it and return none.
    """
    scores: Tensor
    if not ops.eager(weight):
        scores = (_TransformedProduct.apply if _is_transformed() else _product)(weight, *pattern)
    elif (torch.is_grad_enabled() and weight.requires_grad) or torch.autograd.forward_ad._current_level >= 0:
        scores = _EagerProduct.apply(weight, (pattern, {} if memo is None else memo, total))  # type: ignore[no-untyped-call]
    elif _is_compiled(weight):
        scores = _compiled().product(weight.contiguous(), *pattern, memo=memo)
    else:
        scores = sparse_reference.product(weight.detach().contiguous(), *pattern)
    return scores


def transposed(scores: Tensor, pattern: Pattern) -> Tensor:
    """Return the sums, [A,O] or [P], of scores [N,O] over the rows that hold each attribute, times its value there."""
    gradient: Tensor = (_TransformedTransposed.apply if _is_transformed() else _transposed)(scores, *pattern)
    return gradient


def _is_transformed() -> bool:
    return ops.transformed() or (not torch.compiler.is_compiling() and torch.autograd.forward_ad._current_level >= 0)


@functools.cache
def _compiled() -> Any:
    from torchlinear.kernels.cpu import sparse

    return sparse


def _is_compiled(operand: Tensor) -> bool:
    return backends.numba_serves(operand) and _compiled().supports(operand)


def _back_end(operand: Tensor) -> Any:
    return _compiled() if _is_compiled(operand) else sparse_reference


def _run_product(weight: Tensor, *pattern: Any) -> Any:
    return _back_end(weight).product(weight.contiguous(), *pattern)


def _run_transposed(scores: Tensor, *pattern: Any) -> Any:
    return _back_end(scores).transposed(scores.contiguous(), *pattern)


def _empty_scores(weight: Tensor, *arguments: Any) -> Tensor:
    pattern = Pattern(*arguments)
    return weight.new_empty(pattern.offsets.shape[0] - 1, pattern.num_outputs)


def _empty_gradient(scores: Tensor, *arguments: Any) -> Tensor:
    pattern = Pattern(*arguments)
    if pattern.pair_outputs is None:
        return scores.new_empty(pattern.num_attributes, pattern.num_outputs)
    return scores.new_empty(pattern.pair_outputs.shape)


def _save_pattern(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    # The pattern's tensors are constants that may have been made in inference mode, which save_for_backward refuses.
    ctx.pattern = Pattern(*inputs[1:])


def _product_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return transposed(gradient, ctx.pattern), *[None] * len(Pattern._fields)


def _transposed_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return product(gradient, ctx.pattern), *[None] * len(Pattern._fields)


def _define(name: str, run: Any, fake: Any, backward: Any) -> Any:
    qualified = f"torchlinear::{name}"
    torch.library.define(
        qualified,
        "(Tensor operand, Tensor offsets, Tensor indices, Tensor? values, Tensor? pair_offsets, Tensor? pair_outputs,"
        " SymInt num_attributes, SymInt num_outputs) -> Tensor",
    )
    torch.library.impl(qualified, "default", run)
    torch.library.register_fake(qualified, fake)
    torch.library.register_autograd(qualified, backward, setup_context=_save_pattern)

    def one_by_one(info: Any, dimensions: tuple[int | None, ...], *arguments: Any) -> tuple[Tensor, int]:
        if any(dimension is not None for dimension in dimensions[1:]):
            raise ValueError("vmap can map over the weights of a sparse product, not over its features or pairs")
        return torch.stack([operator(one, *arguments[1:]) for one in arguments[0].unbind(dimensions[0])]), 0

    operator = getattr(torch.ops.torchlinear, name).default
    torch.library.register_vmap(qualified, one_by_one)
    return operator


_product = _define("sparse_product", _run_product, _empty_scores, _product_backward)
_transposed = _define("sparse_transposed", _run_transposed, _empty_gradient, _transposed_backward)


class _TransformedProduct(torch.autograd.Function):
    """For `torch.func`. It also makes `jvp` raise, where the bare operator would return zeros."""

    generate_vmap_rule = True
    setup_context = staticmethod(_save_pattern)
    backward = staticmethod(_product_backward)

    @staticmethod
    def forward(*arguments: Any) -> Any:
        return _product(*arguments)


class _TransformedTransposed(torch.autograd.Function):
    generate_vmap_rule = True
    setup_context = staticmethod(_save_pattern)
    backward = staticmethod(_transposed_backward)

    @staticmethod
    def forward(*arguments: Any) -> Any:
        return _transposed(*arguments)


class _EagerProduct(torch.autograd.Function):
    """Calls the kernels directly, with their memo. For one sentence the dispatcher would cost more than they do."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, constants: tuple[Pattern, dict[str, Any], Tensor | None]) -> Any:
        ctx.pattern, ctx.memo, ctx.total = constants
        ctx.back_end = _back_end(weight)
        return ctx.back_end.product(weight.detach().contiguous(), *ctx.pattern, memo=ctx.memo)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        if torch.is_grad_enabled() or not ops.eager(gradient):
            return transposed(gradient, ctx.pattern), None
        total = ctx.back_end.transposed(gradient.contiguous(), *ctx.pattern, memo=ctx.memo, total=ctx.total)
        return total if ctx.total is None else None, None
