"""The chain kernels as `torch.library` operators, the form in which compile, export and vmap can hold them.

The arguments and results are those of `reference`.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchlinear.kernels import rows
from torchlinear.kernels.backends import run

_CHAIN = "Tensor scores, Tensor transitions, Tensor offsets, Tensor? mask"


def _forward_backward(*arguments: Any) -> Any:
    scores, _, _, mask, labels = arguments[:5]
    if labels is not None and labels.is_cpu:
        # Compiled code skips the callers' checks, so a bad label is refused here, as `cross_entropy` refuses it.
        bad = rows.live_rows(labels, mask, labels) & ((labels < 0) | (labels >= scores.shape[-1]))
        if bad.any():
            raise ValueError(f"label {int(labels[bad][0])} is out of range: expected 0 to {scores.shape[-1] - 1}")
    return run("forward_backward", *arguments)


def _forward_backward_shapes(scores: Tensor, transitions: Tensor, offsets: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    reduction, gradients = rest[-2:]
    batch = (offsets.shape[0] - 1,) if reduction == "none" else ()
    shapes = (scores.shape, (*batch, *transitions.shape)) if gradients else ((0,), (0,))
    return tuple(transitions.new_empty(shape) for shape in (batch, *shapes))


def _hessian_product_shapes(scores: Tensor, transitions: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return transitions.new_empty(scores.shape), transitions.new_empty(rest[-1].shape)


def _viterbi_shapes(scores: Tensor, transitions: Tensor, offsets: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return offsets.new_empty(scores.shape[0]), transitions.new_empty(offsets.shape[0] - 1)


def _topk_shapes(scores: Tensor, transitions: Tensor, offsets: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return offsets.new_empty(rest[-1], scores.shape[0]), transitions.new_empty(offsets.shape[0] - 1, rest[-1])


def _sample_shapes(scores: Tensor, transitions: Tensor, offsets: Tensor, *rest: Any) -> Tensor:
    return offsets.new_empty(rest[-1].shape)


def _messages_shapes(scores: Tensor, transitions: Tensor, *rest: Any) -> Tensor:
    return transitions.new_empty(scores.shape[0], *transitions.shape[1:])


def _messages_backward_shapes(scores: Tensor, transitions: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return transitions.new_empty(scores.shape), transitions.new_empty(transitions.shape)


def _define(name: str, schema: str, shapes: Callable[..., Any], kernel: Callable[..., Any] | None = None) -> Any:
    kernel = kernel or functools.partial(run, name)

    def body(*arguments: Any) -> Any:
        results = kernel(*arguments)
        # An operator's results must be laid out as its fake's are, and may share no memory.
        if isinstance(results, Tensor):
            return results.contiguous()
        return tuple(
            result.clone(memory_format=torch.contiguous_format)
            if result.storage_offset() or not result.is_contiguous()
            else result
            for result in results
        )

    operator = torch.library.custom_op(f"torchlinear::{name}", body, mutates_args=(), schema=schema)
    operator.register_fake(shapes)

    def mapped(info: Any, dimensions: tuple[int | None, ...], *arguments: Any) -> Any:
        # A call for each slice serves mapped transitions (an ensemble) as well as mapped scores.
        results = [
            operator(*(value if dim is None else value.select(dim, index) for value, dim in zip(arguments, dimensions)))
            for index in range(info.batch_size)
        ]
        if isinstance(results[0], Tensor):
            return torch.stack(results), 0
        return tuple(torch.stack(parts) for parts in zip(*results)), (0,) * len(results[0])

    operator.register_vmap(mapped)
    return operator


forward_backward = _define(
    "forward_backward",
    f"({_CHAIN}, Tensor? labels, Tensor? weights, SymInt length, str reduction, bool gradients)"
    " -> (Tensor, Tensor, Tensor)",
    _forward_backward_shapes,
    _forward_backward,
)
hessian_product = _define(
    "hessian_product",
    f"({_CHAIN}, SymInt length, Tensor score_direction, Tensor transition_direction) -> (Tensor, Tensor)",
    _hessian_product_shapes,
)
messages = _define("messages", f"({_CHAIN}, SymInt length, bool backwards) -> Tensor", _messages_shapes)
messages_backward = _define(
    "messages_backward",
    f"({_CHAIN}, SymInt length, bool backwards, Tensor result, Tensor gradient) -> (Tensor, Tensor)",
    _messages_backward_shapes,
)
viterbi = _define("viterbi", f"({_CHAIN}, SymInt length) -> (Tensor, Tensor)", _viterbi_shapes)
topk = _define("topk", f"({_CHAIN}, SymInt length, int k) -> (Tensor, Tensor)", _topk_shapes)
sample = _define("sample", f"({_CHAIN}, SymInt length, Tensor uniforms) -> Tensor", _sample_shapes)
