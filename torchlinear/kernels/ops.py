"""The differentiable chain operations that the rest of the library calls. Arguments are as in `reference`.

The gradient of log Z is the marginals, which the forward pass has already made, so backward only scales
them. A gradient that arrives on the marginals themselves is a product with the Hessian of log Z.

Eager code calls the kernels directly, because on a short sentence the dispatcher costs more than they do.
Traced and transformed code goes through the operators of `library`. Both share the derivatives below.
"""

from typing import Any

import torch
from torch import Tensor

from torchlinear.kernels import backends, library, portable, reference, rows


def transformed() -> bool:
    """Whether a `torch.func` transform is running."""
    return torch._C._are_functorch_transforms_active()


def eager(tensor: Tensor) -> bool:
    """Whether `tensor` holds real values and nothing is recording or transforming what is done to it."""
    if torch.compiler.is_compiling() or transformed() or torch._C._get_tracing_state() is not None:
        return False
    plain = type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_meta
    return (plain and not torch._C._len_torch_dispatch_stack()) or backends.forced.get() is not None


def readable(tensor: Tensor) -> bool:
    """Whether values may be looked at, to report bad ones: on the CPU in eager mode, where that costs no sync."""
    return tensor.is_cpu and eager(tensor)


def recorded(scores: Tensor, transitions: Tensor) -> bool:
    """Whether autograd will want the gradient of a result."""
    return torch.is_grad_enabled() and (scores.requires_grad or transitions.requires_grad)


def _exporting_onnx() -> bool:
    return torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export()


def _save_sweep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:6], *output[1:])
    ctx.length, ctx.reduction, ctx.gradients = inputs[6:]
    ctx.backend = backends.forced_now()


def scaled(by_row: Tensor, by_table: Tensor, offsets: Tensor, on_value: Tensor) -> tuple[Tensor, Tensor]:
    """Carry the gradient `on_value`, [B] or 0-dim, through the two gradients of `forward_backward`."""
    if not on_value.dim():
        return by_row * on_value, by_table * on_value
    return by_row * rows.spread(on_value, offsets, by_row), (by_table * rows.column(on_value, by_table.dim())).sum(0)


def scale_gradients(ctx: Any, on_value: Tensor) -> tuple[Tensor, Tensor]:
    """Carry `on_value` through the two gradients that `ctx` saved last: one launch on a GPU, and often no work."""
    scores, transitions, offsets, *_, by_row, by_table = ctx.saved_tensors
    if plain_gradient(on_value):
        if scale := backends.own_kernel("scale_gradients", scores, transitions):
            both: tuple[Tensor, Tensor] = scale(by_row, by_table, offsets.contiguous(), on_value, scores.dtype)
            return both
        # Nobody else holds the gradients of a reduced loss, so a graph that is not kept can give them away.
        last_use = ctx.reduction != "none" and not torch._C._autograd._get_current_graph_task_keep_graph()
        if last_use and readable(on_value) and on_value.item() == 1:
            return by_row.detach(), by_table.detach()
    return scaled(by_row, by_table, offsets, on_value)


@backends.as_in_forward
def _sweep_backward(ctx: Any, on_value: Tensor | None, on_rows: Tensor | None, on_table: Tensor | None) -> Any:
    scores, transitions, offsets, mask, labels, weights, by_row, by_table = ctx.saved_tensors
    if not ctx.gradients:
        # An exported program that was traced without gradients is being trained.
        _, by_row, by_table = _sweep(
            scores, transitions, offsets, mask, labels, weights, ctx.length, ctx.reduction, True
        )
        on_rows = on_table = None
    to_scores, to_transitions = (None, None) if on_value is None else scaled(by_row, by_table, offsets, on_value)
    if on_rows is not None or on_table is not None:
        live = rows.live_rows(scores, mask, labels)
        factors = rows.shares(rows.live_counts(offsets, live), weights, ctx.reduction, transitions.dtype)
        along = torch.zeros_like(by_row) if on_rows is None else on_rows * rows.spread(factors, offsets, by_row)
        across = (torch.zeros_like(by_table) if on_table is None else on_table) * rows.column(
            factors, transitions.dim() + 1
        )
        curved_rows, curved_table = _hessian_product(scores, transitions, offsets, live, ctx.length, along, across)
        to_scores = curved_rows if to_scores is None else to_scores + curved_rows
        to_transitions = curved_table.sum(0) if to_transitions is None else to_transitions + curved_table.sum(0)
    return to_scores, to_transitions, None, None, None, None, None, None, None


def _save_product(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[:4], *inputs[5:])
    ctx.length = inputs[4]


def _product_backward(ctx: Any, on_rows: Tensor, on_table: Tensor) -> Any:
    """Third derivatives are rare, so autograd finds them through the reference."""
    scores, transitions, offsets, mask, along, across = ctx.saved_tensors

    def product(scores: Tensor, transitions: Tensor, along: Tensor, across: Tensor) -> tuple[Tensor, Tensor]:
        scores = scores.to(transitions.dtype)
        return reference.hessian_product(scores, transitions, offsets, mask, ctx.length, along, across)

    gradients = torch.func.vjp(product, scores, transitions, along, across)[1]((on_rows, on_table))
    return *gradients[:2], None, None, None, *gradients[2:]


library.forward_backward.register_autograd(_sweep_backward, setup_context=_save_sweep)
library.hessian_product.register_autograd(_product_backward, setup_context=_save_product)


class _EagerSweep(torch.autograd.Function):
    """The older style of Function, since one with `setup_context` inspects its signature at every call."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        output = backends.run("forward_backward", *inputs)
        _save_sweep(ctx, inputs, output)
        return output

    @staticmethod
    @backends.as_in_forward
    def backward(ctx: Any, on_value: Tensor | None, on_rows: Tensor | None, on_table: Tensor | None) -> Any:
        if on_value is None or on_rows is not None or on_table is not None:
            return _sweep_backward(ctx, on_value, on_rows, on_table)
        return *scale_gradients(ctx, on_value), *[None] * 7


def plain_gradient(gradient: Tensor) -> bool:
    """Whether a backward pass may hand `gradient` to a kernel that neither autograd nor vmap can see into."""
    batched = transformed() or torch._C._functorch.is_legacy_batchedtensor(gradient)
    return type(gradient) is Tensor and not batched and not torch.is_grad_enabled()


class _TransformedSweep(torch.autograd.Function):
    """For `torch.func`. It also makes `jvp` raise, where the bare operator would return zeros."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*inputs: Any) -> Any:
        return library.forward_backward(*inputs)

    setup_context = staticmethod(_save_sweep)
    backward = staticmethod(_sweep_backward)


class _TransformedProduct(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*inputs: Any) -> Any:
        return library.hessian_product(*inputs)

    setup_context = staticmethod(_save_product)
    backward = staticmethod(_product_backward)


def _hessian_product(*inputs: Any) -> Any:
    return _TransformedProduct.apply(*inputs) if transformed() else library.hessian_product(*inputs)  # type: ignore[no-untyped-call]


def _sweep(*inputs: Any) -> Any:
    return _TransformedSweep.apply(*inputs) if transformed() else library.forward_backward(*inputs)  # type: ignore[no-untyped-call]


def forward_backward(
    scores: Tensor,
    transitions: Tensor,
    offsets: Tensor,
    mask: Tensor | None,
    length: int,
    labels: Tensor | None = None,
    weights: Tensor | None = None,
    reduction: str = "none",
    marginals: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return log Z or the NLL, and its two gradients, which may be empty unless `marginals` is set.

    `weights` [B] are constants here: a caller that learns them applies them itself.
    """
    wanted = recorded(scores, transitions)
    inputs = scores, transitions, offsets, mask, labels, weights, length, reduction
    results: tuple[Tensor, Tensor, Tensor]
    if not eager(scores):
        if _exporting_onnx():
            return portable.forward_backward(*inputs)
        # Under vmap a tensor does not show whether it needs a gradient, and a trace must be the same without one.
        results = _sweep(*inputs, wanted or marginals or transformed() or torch._C._is_tracing())
    elif wanted or torch.autograd.forward_ad._current_level >= 0:
        results = _EagerSweep.apply(*inputs, True)  # type: ignore[no-untyped-call]
    else:
        results = backends.run("forward_backward", *inputs, marginals)
    return results


def _search(name: str, scores: Tensor, transitions: Tensor, *rest: Any) -> Any:
    """Run a kernel whose results have no gradient."""
    if not eager(scores):
        return getattr(library, name)(scores.detach(), transitions.detach(), *rest)
    return backends.run(name, scores, transitions, *rest)


def viterbi(
    scores: Tensor, transitions: Tensor, offsets: Tensor, mask: Tensor | None, length: int
) -> tuple[Tensor, Tensor]:
    """Return the best labels [N] and their score [B]."""
    if _exporting_onnx():
        return portable.viterbi(scores, transitions, offsets, mask, length)
    labels, best = _search("viterbi", scores, transitions, offsets, mask, length)
    return labels, best


def topk(
    scores: Tensor, transitions: Tensor, offsets: Tensor, mask: Tensor | None, length: int, k: int
) -> tuple[Tensor, Tensor]:
    """Return the k best paths [k,N] and their scores [B,k]."""
    paths, best = _search("topk", scores, transitions, offsets, mask, length, k)
    return paths, best


def sample(
    scores: Tensor, transitions: Tensor, offsets: Tensor, mask: Tensor | None, length: int, uniforms: Tensor
) -> Tensor:
    """Return paths [S,N], drawn with `uniforms` [S,N]."""
    paths: Tensor = _search("sample", scores, transitions, offsets, mask, length, uniforms)
    return paths
