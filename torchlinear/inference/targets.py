"""What a loss is asked to fit: the labels and the options of `loss`, checked and packed into rows."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchlinear.inference import arguments
from torchlinear.kernels import lattice, ops, rows

_ROUNDING = 0.02  # how far from 1 a sum of probabilities in bfloat16 may be


class LossOptions(NamedTuple):
    """The arguments of `loss` that change its formula. `CRF.loss` describes them."""

    costs: Tensor | None = None
    label_smoothing: float = 0.0
    token_weights: Tensor | None = None
    class_weights: Tensor | None = None
    max_margin: bool = False

    def given(self) -> list[str]:
        """Return the names of those that are set."""
        return [name for name, value in zip(self._fields, self) if not _is_default(value)]


def _is_default(value: object) -> bool:
    return value is None or (isinstance(value, int | float) and value == 0)


class Targets(NamedTuple):
    """The targets of N rows.

    Attributes:
        live: bool [N], the rows that are tokens and have a target.
        gold: [N], with 0 at dead rows; None for soft targets.
        probabilities: [N,K], the soft or smoothed targets; None if there are only the gold labels.
        margins: [N,K], the costs to add to the scores, or None.
        token_weights: [N], or None.
        class_weights: [K], or None.
        max_margin: whether the best rival takes the place of the normaliser.
    """

    live: Tensor
    gold: Tensor | None
    probabilities: Tensor | None
    margins: Tensor | None
    token_weights: Tensor | None
    class_weights: Tensor | None
    max_margin: bool

    @property
    def weighted(self) -> bool:
        """Whether tokens or labels differ in weight."""
        return self.token_weights is not None or self.class_weights is not None

    def sizes(self, dtype: torch.dtype) -> Tensor:
        """Return [N]: what each row counts for in a mean over tokens, as in `cross_entropy`."""
        sizes = self.live.to(dtype) if self.token_weights is None else self.token_weights
        return sizes if self.class_weights is None or self.gold is None else sizes * self.class_weights[self.gold]


def is_soft(labels: Tensor, shape: tuple[int, ...]) -> bool:
    """Whether `labels` are probabilities [B,T,K], and not labels of this `shape`."""
    return isinstance(labels, Tensor) and labels.is_floating_point() and labels.dim() > len(shape)


def read_targets(
    labels: Tensor, options: LossOptions, shape: tuple[int, ...], mask: Tensor | None, num_labels: int, like: Tensor
) -> Targets:
    """Check and pack the targets, in the dtype of `like`. The caller checks that gold labels are in range."""
    costs, smoothing, token_weights, class_weights, max_margin = options
    if isinstance(smoothing, bool) or not 0 <= smoothing <= 1:
        raise ValueError(f"label_smoothing must be a number from 0 to 1, not {smoothing!r}")
    if not isinstance(max_margin, bool):
        raise TypeError(f"max_margin must be True or False, not {max_margin!r}; `costs` sets the size of the margins")
    if max_margin and smoothing:
        raise ValueError("max_margin has no probabilities to smooth, so it cannot go with label_smoothing")
    gold = probabilities = margins = None
    if is_soft(labels, shape):
        if costs is not None or max_margin:
            raise ValueError("costs and max_margin need one gold label a token, so they cannot go with soft targets")
        probabilities, live = _soft_rows(labels, shape, mask, num_labels, like)
    else:
        gold = arguments.label_rows(labels, shape, like)
        live = rows.live_rows(gold, mask, gold)
        gold = torch.where(live, gold, 0)
        if costs is not None or max_margin:
            margins = arguments.cost_rows(like.new_ones(num_labels) if costs is None else costs, gold, num_labels, like)
        if smoothing:
            probabilities = (gold[:, None] == torch.arange(num_labels, device=gold.device)).to(like.dtype)
    if smoothing and probabilities is not None:
        probabilities = (1 - smoothing) * probabilities + smoothing / num_labels
    if token_weights is not None:
        token_weights = arguments.checked_weights("token_weights", token_weights, shape, like, live).flatten()
    if class_weights is not None:
        class_weights = arguments.checked_weights("class_weights", class_weights, (num_labels,), like)
    return Targets(live, gold, probabilities, margins, token_weights, class_weights, max_margin)


def _soft_rows(
    labels: Tensor, shape: tuple[int, ...], mask: Tensor | None, num_labels: int, like: Tensor
) -> tuple[Tensor, Tensor]:
    """Return probabilities [N,K], and the live rows. A row of zeros is no token, as -100 is."""
    arguments.expect("soft targets", labels, (*shape, num_labels), like)
    probabilities = labels.flatten(0, -2).to(like.dtype)
    probabilities = probabilities if mask is None else lattice.where_live(mask, probabilities, 0)
    live = (probabilities != 0).any(1)
    if ops.readable(probabilities):
        sound = (probabilities >= 0).all(1) & ((probabilities.sum(1) - 1).abs() <= _ROUNDING)
        if (bad := live & ~sound).any():
            row, place = probabilities[bad][0].detach(), bad.view(shape).nonzero()[0].tolist()
            raise ValueError(
                f"soft targets must be probabilities that sum to 1, but those at {place} "
                f"sum to {row.sum():.3g} and the least is {row.min():.3g}; apply softmax to logits"
            )
    return probabilities, live
