"""Encoders that need no sparse kernel: sums of encoders and of labels' parts, and joint features f(x, c)."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from torchlinear.models.calling import Masked, call_encoder, is_packed, mask_names

__all__ = ["JointLinear", "Sum"]


class Sum(nn.Module):
    """Adds the scores of several encoders, each on its own input: named features beside a neural network, say.

    Scores [..., K] are added to scores [..., K+1, K] for every previous label alike.
    """

    def __init__(self, *encoders: nn.Module) -> None:
        super().__init__()
        if not encoders:
            raise ValueError("Sum needs at least one encoder")
        self.encoders = nn.ModuleList(encoders)

    def forward(self, inputs: Sequence[Any]) -> Tensor:
        """Return the summed scores, given a tuple with one input for each encoder."""
        parts: list[Tensor] = [call_encoder(encoder, part) for encoder, part in self.pair_up(inputs)]
        # The narrow ones come first, so that they are added before they are broadcast.
        total, *others = sorted(parts, key=lambda part: part.dim())
        for part in others:
            if part.shape == (*total.shape[:-1], total.shape[-1] + 1, total.shape[-1]):
                total = total.unsqueeze(-2)
            elif part.shape != total.shape:
                shapes = ", ".join(str(list(part.shape)) for part in parts)
                raise ValueError(f"the encoders of a Sum must give [..., K] or [..., K+1, K] alike, got {shapes}")
            total = total + part
        return total

    def pair_up(self, inputs: Sequence[Any]) -> list[tuple[nn.Module, Any]]:
        """Return each encoder with its input."""
        if not isinstance(inputs, (tuple, list)):
            raise TypeError(f"Sum takes a tuple with one input for each encoder, got {type(inputs).__name__}")
        if len(inputs) != len(self.encoders):
            raise ValueError(f"Sum has {len(self.encoders)} encoders but got {len(inputs)} inputs")
        return list(zip(self.encoders, inputs))


class WithMargins(NamedTuple):
    """The `inputs` of a `SumOfParts` in training, whose gold `labels` [N] must win by `margins` [K,P].

    Lowering the gold label's parts is the softmax-margin loss (Gimpel and Smith 2010) with a cost for each of them that
    a rival lacks. It spares the table [N,K] that the `costs` of a loss need.
    """

    inputs: Any
    labels: Tensor
    margins: Tensor


class SumOfParts(nn.Module):
    """Scores each of K labels as the sum of its parts, so that labels with a common part share its weights.

    Args:
        encoder: gives scores [..., P] for the parts.
        sums: [P,K], how often each label has each part. It is not in the state dict.
    """

    sums: Tensor

    def __init__(self, encoder: nn.Module, sums: ArrayLike) -> None:
        super().__init__()
        self.encoder = encoder
        self.register_buffer("sums", torch.as_tensor(sums), persistent=False)

    def forward(self, inputs: Any) -> Tensor:
        """Return the scores [..., K]."""
        if isinstance(inputs, WithMargins):
            scores = call_encoder(self.encoder, inputs.inputs) - inputs.margins[inputs.labels]
        else:
            scores = call_encoder(self.encoder, inputs)
        return scores @ self.sums.to(scores.dtype)


def takes_mask(encoder: nn.Module | None) -> bool:
    """Whether the encoder, or one in a `Sum`, takes a mask or lengths."""
    if isinstance(encoder, Sum):
        return any(takes_mask(summand) for summand in encoder.encoders)
    return encoder is not None and bool(mask_names(encoder))


def with_mask(encoder: nn.Module | None, inputs: Any, mask: object) -> Any:
    """Return the inputs for `Model.encode`: with the mask [B,T], if the encoder takes one or they are packed."""
    if encoder is None and isinstance(inputs, Tensor):
        return inputs
    if isinstance(inputs, Masked) or not (mask is None or isinstance(mask, Tensor)):
        return inputs
    if isinstance(encoder, Sum):
        return tuple(with_mask(summand, part, mask) for summand, part in encoder.pair_up(inputs))
    return Masked(inputs, mask) if takes_mask(encoder) or is_packed(inputs) else inputs


class JointLinear(nn.Module):
    """Scores each candidate c of an input x as `weight . f(x, c)`, with one `weight` [F] for all candidates."""

    def __init__(self, num_features: int) -> None:
        super().__init__()
        if num_features < 1:
            raise ValueError(f"num_features must be at least 1, got {num_features}")
        self.num_features = num_features
        self.weight = nn.Parameter(torch.zeros(num_features))

    def reset_parameters(self) -> None:
        """Set all weights to zero."""
        nn.init.zeros_(self.weight)

    def forward(self, features: Tensor) -> Tensor:
        """Return the scores [..., K] of joint features [..., K, F], which may be boolean or integer."""
        if features.dim() < 2 or features.shape[-1] != self.num_features:
            raise ValueError(f"expected joint features [..., K, {self.num_features}], got {list(features.shape)}")
        return features.to(self.weight.dtype) @ self.weight

    def extra_repr(self) -> str:
        """Describe the size."""
        return str(self.num_features)
