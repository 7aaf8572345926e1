"""The conditional log-linear classifier, also called maximum entropy or multinomial logistic regression.

    p(c | x) = exp(scores(x)[c]) / sum_k exp(scores(x)[k])

Berger, Della Pietra and Della Pietra 1996.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Categorical

from torchlinear.inference import arguments
from torchlinear.inference.diagnosis import BatchError, LabelError
from torchlinear.inference.losses import softmax_losses, token_losses
from torchlinear.inference.targets import LossOptions, is_soft, read_targets
from torchlinear.kernels import lattice, ops, rows
from torchlinear.kernels.rows import IGNORE
from torchlinear.models.base import Model, count_weights
from torchlinear.models.sparse import SparseLinear


class LogLinear(Model):
    """A classifier: `loss` trains it, `decode` labels with it, and calling it gives a `Categorical`.

    In every call, `mask` [B,K] marks each example's candidate labels; the others' scores are never read.

    Args:
        num_labels: K.
        encoder: a module from inputs to scores [B,K].
        reference: a label whose score is fixed at 0, so that the others' are log-odds against it.
    """

    def __init__(self, num_labels: int, *, encoder: nn.Module | None = None, reference: int | None = None) -> None:
        super().__init__(num_labels, encoder)
        if reference is not None and not 0 <= reference < num_labels:
            raise ValueError(f"reference must be a label from 0 to {num_labels - 1}, not {reference}")
        self.reference = reference

    @property
    def num_weights(self) -> int:
        """The number of trainable weights. A `SparseLinear`'s for the reference label stay 0, and are not counted."""
        own = sum(weight.numel() for weight in self.parameters(recurse=False) if weight.requires_grad)
        count, linear = own + sum(map(count_weights, self.children())), self.encoder
        if self.reference is None or not isinstance(linear, SparseLinear) or not linear.weight.requires_grad:
            return count
        outputs = linear.pair_outputs
        fixed = linear.num_attributes if outputs is None else int((outputs == self.reference).sum())
        return count - fixed - (linear.bias is not None)

    def forward(self, inputs: Any, mask: Tensor | None = None) -> Categorical:
        """Return the distribution over labels, with batch shape [B]."""
        logits = self._logits(inputs, mask)
        _refuse_unless_finite(logits.detach().amax(1), logits)
        return Categorical(logits=logits - lattice.peak(logits, 1), validate_args=False)

    def decode(self, inputs: Any, mask: Tensor | None = None) -> Tensor:
        """Return the most probable labels [B]."""
        logits = self._logits(inputs, mask).detach()
        best, labels = logits.max(1)
        _refuse_unless_finite(best, logits)
        return torch.where(best.isfinite(), labels, IGNORE)

    def loss(
        self,
        inputs: Any,
        labels: Tensor,
        mask: Tensor | None = None,
        *,
        reduction: str = "mean",
        weights: Tensor | None = None,
        costs: Tensor | None = None,
        label_smoothing: float = 0,  # a float here would make torch.compile(dynamic=True) trace twice
        class_weights: Tensor | None = None,
        max_margin: bool = False,
    ) -> Tensor:
        """Return the negative log-likelihood of `labels` [B], passing over -100, or of soft targets [B,K].

        The options are `CRF.loss`'s. An example is one token, so "mean" and "token_mean" are the same.
        """
        logits = self._logits(inputs, mask)
        options, shape = LossOptions(costs, label_smoothing, None, class_weights, max_margin), (logits.shape[0],)
        weights = arguments.loss_weights(weights, reduction, shape[0], logits)
        soft = is_soft(labels, shape)
        if not soft:
            labels, sizes = self._gold(labels, logits)
        if soft or options.given():
            targets = read_targets(labels, options, shape, None, self.num_labels, logits)
            if targets.margins is not None:
                logits = logits - lattice.peak(logits, 1) + targets.margins
            losses, sizes = token_losses(logits, targets), targets.sizes(logits.dtype)
        else:
            losses = softmax_losses(logits, labels, sizes)
        factors = rows.shares(sizes, weights, "token_mean" if reduction == "mean" else reduction, losses.dtype)
        _refuse_unless_finite(torch.where(factors != 0, losses.detach(), 0), logits)
        return rows.reduce(losses, factors, reduction)

    def terms(self, inputs: Any, labels: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return `gold` [B], the score of `labels`, and `log_norm` [B]: NLL = log_norm - gold."""
        logits = self._logits(inputs, mask)
        labels, live = self._gold(labels, logits)
        logits = lattice.where_live(live, logits, 0)
        gold = logits.gather(1, torch.where(live, labels, 0)[:, None])[:, 0]
        log_norm = torch.where(live, lattice.normalise(logits, 1)[0], 0)
        _refuse_unless_finite((log_norm - gold).detach(), logits)
        return gold, log_norm

    def _logits(self, inputs: Any, mask: Tensor | None) -> Tensor:
        scores = self.encode(inputs)
        arguments.floating_scores(scores)
        if scores.dim() != 2 or scores.shape[1] != self.num_labels:
            raise ValueError(f"scores must have shape [B,{self.num_labels}], not {list(scores.shape)}")
        scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
        if self.reference is not None:
            scores = scores.masked_fill(torch.arange(self.num_labels, device=scores.device) == self.reference, 0)
        if mask is not None:
            arguments.expect("mask", mask, tuple(scores.shape), scores)
            scores = torch.where(mask != 0, scores, -math.inf)
        return scores

    def _gold(self, labels: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        labels = arguments.label_rows(labels, (logits.shape[0],), logits)
        live = labels != IGNORE
        if ops.readable(labels) and (bad := live & ((labels < 0) | (labels >= self.num_labels))).any():
            index = int(bad.nonzero()[0])
            raise LabelError(
                f"label {int(labels[index])}{{place}} is out of range: expected 0 to {self.num_labels - 1}", index
            )
        return labels, live


def _refuse_unless_finite(values: Tensor, logits: Tensor) -> None:
    """On the CPU in eager mode, name the first example whose entry of `values` [B] is not finite, and the cause."""
    if not ops.readable(values) or values.isfinite().all():
        return
    index = int((~values.isfinite()).nonzero()[0])
    best = logits[index].max().item()
    if best == -math.inf:
        raise BatchError("there is no candidate label{place}: every label is masked or has a score of -inf", index)
    if not math.isfinite(best):
        raise BatchError(f"a score{{place}} is {best}; only finite and -inf are allowed", index)
    raise BatchError("the gold label{place} is not among its candidates, or has a score of -inf", index)
