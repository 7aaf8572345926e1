"""The differentiable forward and backward messages of a chain, in log space. Arguments are as in `reference`."""

from typing import Any

import torch
from torch import Tensor

from torchlinear.kernels import backends, library, ops, reference


def messages(
    scores: Tensor, transitions: Tensor, offsets: Tensor, mask: Tensor | None, length: int, backwards: bool
) -> Tensor:
    """Return [N,*state]: the log weight of all up to each row and its state, or, `backwards`, of all that follows.

    Each row lacks a constant, which has no gradient. So use a row only in ratios where that constant cancels.
    """
    result: Tensor = _Messages.apply(scores, transitions, offsets, mask, length, backwards)  # type: ignore[no-untyped-call]
    return result


def _call(name: str, *arguments: Any) -> Any:
    return backends.run(name, *arguments) if ops.eager(arguments[0]) else getattr(library, name)(*arguments)


class _Messages(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(
        scores: Tensor, transitions: Tensor, offsets: Tensor, mask: Tensor | None, length: int, backwards: bool
    ) -> Any:
        return _call("messages", scores, transitions, offsets, mask, length, backwards)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:4], output)
        ctx.length, ctx.backwards = inputs[4:]
        ctx.backend = backends.forced_now()

    @staticmethod
    @backends.as_in_forward
    def backward(ctx: Any, gradient: Tensor) -> Any:
        scores, transitions, offsets, mask, output = ctx.saved_tensors
        arguments = scores, transitions, offsets, mask, ctx.length, ctx.backwards, output, gradient
        if torch.is_grad_enabled():  # autograd finds second derivatives through the reference
            to_scores, to_transitions = reference.messages_backward(*arguments)
        else:
            to_scores, to_transitions = _call("messages_backward", *arguments)
        return to_scores, to_transitions, None, None, None, None


library.messages.register_autograd(_Messages.backward, setup_context=_Messages.setup_context)
