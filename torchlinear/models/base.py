"""What the Markov models share, and questions that can be asked of any model's parameters."""

from typing import Any

import torch
from torch import Tensor, nn

from torchlinear.inference import arguments, diagnosis, losses, stepwise
from torchlinear.inference.chain import Chain
from torchlinear.inference.layout import Layout
from torchlinear.inference.targets import LossOptions, Targets, is_soft, read_targets
from torchlinear.kernels import local, ops, rows
from torchlinear.models.calling import call_encoder, up_to_last
from torchlinear.models.encoders import takes_mask
from torchlinear.models.transitions import Transitions

Mask = Tensor | Layout | None


class Model(nn.Module):
    """K labels, and an encoder from inputs to their scores. With no encoder the inputs are the scores."""

    def __init__(self, num_labels: int, encoder: nn.Module | None) -> None:
        super().__init__()
        if isinstance(num_labels, bool) or not hasattr(num_labels, "__index__") or num_labels < 1:
            raise ValueError(f"num_labels must be a whole number, at least 1, not {num_labels!r}")
        self.num_labels = int(num_labels)
        self.encoder = encoder

    def encode(self, inputs: Any) -> Tensor:
        """Return the scores of `inputs`."""
        return call_encoder(self.encoder, inputs)

    def extra_repr(self) -> str:
        return f"num_labels={self.num_labels}"


class ChainModel(Model):
    """A model whose distribution is a `Chain`. A subclass gives `forward`, and may give a faster `_nll`."""

    def forward(self, inputs: Any, mask: Mask = None) -> Chain:
        """Return the distribution over labels, for scores [B,T,K] (after the encoder) and `mask` [B,T]."""
        raise NotImplementedError

    def decode(self, inputs: Any, mask: Mask = None) -> Tensor:
        """Return the most probable labels [B,T], -100 where masked."""
        chain: Chain = self(inputs, mask)
        return chain.viterbi()

    def loss(
        self,
        inputs: Any,
        labels: Tensor,
        mask: Mask = None,
        *,
        reduction: str = "mean",
        weights: Tensor | None = None,
        costs: Tensor | None = None,
        label_smoothing: float = 0,  # a float here would make torch.compile(dynamic=True) trace twice
        token_weights: Tensor | None = None,
        class_weights: Tensor | None = None,
        max_margin: bool = False,
    ) -> Tensor:
        """Return the negative conditional log-likelihood of `labels`, or the loss that the options make of it.

        Args:
            inputs: scores [B,T,K], or what the encoder takes.
            labels: [B,T], with -100 where there is no token. For soft targets, probabilities [B,T,K]. For partial
                labels, bool [B,T,K]: the labels that each token may have; the loss is that of all such paths together.
            mask: [B,T], zero where there is no token; or a `Layout`.
            reduction: "mean" over the sequences that are not empty, "token_mean", "sum", or "none" for [B].
            weights: [B]. A weight of 2 counts as the sequence twice.
            costs: for a softmax-margin loss (Gimpel and Smith 2010): [K], the cost of missing each gold label,
                or [K,K], the cost of [gold, predicted]. A right label costs nothing.
            label_smoothing: the share of each token's target that is spread over all labels. Illegal paths get none.
            token_weights: [B,T], the weight of each token's term, -log p(its label | the labels before it).
            class_weights: [K], a further factor of that term, by the token's label.
            max_margin: use the structured hinge loss, with `costs` as the margins; by default 1 for a wrong label.
        """
        mask = self._mask_for(labels, mask)
        usual = weights is costs is token_weights is class_weights is None and not (label_smoothing or max_margin)
        if usual and (loss := self._direct_loss(inputs, labels, mask, reduction)) is not None:
            return loss
        options = LossOptions(costs, label_smoothing, token_weights, class_weights, max_margin)
        partial = isinstance(labels, Tensor) and labels.dtype == torch.bool
        chain: Chain = self(inputs, mask) if partial else self._unnormalised(inputs, mask)
        weights = arguments.loss_weights(weights, reduction, len(chain.layout), chain.transitions)
        if partial:
            if given := options.given():
                raise ValueError(f"{given[0]} cannot go with partial labels, which give a token no one target")
            return losses.partial_nll(chain, labels, reduction, weights)
        if options.given() or is_soft(labels, chain.shape):
            return self._loss_with_options(chain, labels, options, reduction, weights)
        gold = arguments.label_rows(labels, chain.shape, chain.scores)
        return losses.checked(self._nll(chain, gold, reduction, weights), chain, labels, weights)

    def terms(self, inputs: Any, labels: Tensor, mask: Mask = None) -> tuple[Tensor, Tensor]:
        """Return `gold` [B], which is linear in the scores and weights, and `log_norm` [B]: NLL = log_norm - gold."""
        chain, gold = self._labelled(inputs, labels, mask)
        return chain.score(labels), self._log_norm(chain, gold)

    def next_label_logits(self, inputs: Any, labels: Tensor, mask: Mask = None) -> Tensor:
        """Return packed [N,K], whose softmax is p(y_t | the `labels` before t, x). Dead rows hold no meaning."""
        chain, gold = self._labelled(inputs, labels, mask)
        return self._logits(chain.centred(), gold, chain.live)

    def _labelled(self, inputs: Any, labels: Tensor, mask: Mask) -> tuple[Chain, Tensor]:
        """Return the unnormalised chain without the positions labelled -100, and the checked labels [N]."""
        chain = self._unnormalised(inputs, self._mask_for(labels, mask))
        gold = arguments.label_rows(labels, chain.shape, chain.scores)
        chain = chain.masked(gold != rows.IGNORE)
        if ops.readable(gold):
            diagnosis.check_labels(gold, chain.live, chain.layout, self.num_labels)
        return chain, gold

    def _mask_for(self, labels: Tensor, mask: Mask) -> Mask:
        """With no mask, an encoder that takes one is told that the -100 after a sequence's last label is padding."""
        if mask is None and takes_mask(self.encoder) and isinstance(labels, Tensor) and labels.dim() == 2:
            return up_to_last(labels != rows.IGNORE)
        return mask

    def _direct_loss(self, inputs: Any, labels: Tensor, mask: Mask, reduction: str) -> Tensor | None:
        """Return the loss with no options, if it can be had without making a chain."""
        return None

    def _loss_with_options(
        self, chain: Chain, labels: Tensor, options: LossOptions, reduction: str, weights: Tensor | None
    ) -> Tensor:
        targets = read_targets(labels, options, chain.shape, chain.layout.mask, self.num_labels, chain.transitions)
        if targets.gold is not None and ops.readable(targets.gold):
            diagnosis.check_labels(targets.gold, targets.live, chain.layout, self.num_labels)
        chain = chain.masked(targets.live).centred()
        if targets.margins is not None:
            chain = chain.with_scores(stepwise.add_scores(chain.scores, targets.margins))
        sizes = targets.sizes(chain.scores.dtype) if reduction == "token_mean" else targets.live
        loss = losses.reduced(self._losses(chain, targets), chain.layout, sizes, reduction, weights)
        if targets.gold is None:
            return losses.checked(loss, chain.restrict(labels != 0), None, weights)
        return losses.checked(loss, chain, labels, weights)

    def _unnormalised(self, inputs: Any, mask: Mask) -> Chain:
        """Return the chain whose path score is `gold`."""
        chain: Chain = self(inputs, mask)
        return chain

    def _log_norm(self, chain: Chain, labels: Tensor) -> Tensor:
        return chain.log_partition()

    def _logits(self, chain: Chain, labels: Tensor, live: Tensor) -> Tensor:
        """Return [N,K]: log p(y_t | the `labels` before t, x), less a constant a row."""
        scores = stepwise.looking_ahead(chain.scores, chain.transitions, chain.layout)
        return local.given_history(scores, chain.transitions, chain.layout.offsets, live, labels)

    def _nll(self, chain: Chain, labels: Tensor, reduction: str, weights: Tensor | None) -> Tensor:
        return losses.nll(chain, labels, reduction, weights)

    def _losses(self, chain: Chain, targets: Targets) -> Tensor:
        """Return the loss [B] of each sequence of a centred chain, whose scores hold the margins."""
        if targets.probabilities is not None:
            return losses.soft_nll(chain, targets.probabilities, targets)
        assert targets.gold is not None
        if targets.max_margin and targets.weighted:
            raise ValueError("a CRF's max_margin loss has no term for each token to weigh; use costs or weights")
        if targets.max_margin:
            return losses.hinge(chain, targets.gold)
        return self._token_losses(chain, targets) if targets.weighted else self._nll(chain, targets.gold, "none", None)

    def _token_losses(self, chain: Chain, targets: Targets) -> Tensor:
        assert targets.gold is not None
        by_token = losses.token_losses(self._logits(chain, targets.gold, targets.live), targets)
        return rows.sum_by_sequence(by_token, chain.layout.offsets)


def count_weights(model: nn.Module) -> int:
    """Return the number of trainable weights, leaving out entries that are fixed, such as unseen label pairs."""
    if not any(parameter.requires_grad for parameter in model.parameters()):
        return 0
    if hasattr(model, "num_weights"):
        return int(model.num_weights)  # type: ignore[arg-type]
    own = sum(parameter.numel() for parameter in model.parameters(recurse=False) if parameter.requires_grad)
    return own + sum(count_weights(child) for child in model.children())


def parameter_groups(model: nn.Module, *, transitions_lr: float) -> list[dict[str, Any]]:
    """Split a model's parameters for a `torch.optim` optimiser, so that transitions get their own learning rate.

    They start at zero and must grow to several units, which a rate fit for a pretrained encoder never allows.
    """
    tables = [module.weight for module in model.modules() if isinstance(module, Transitions)]
    if not tables and not any(isinstance(module, ChainModel) for module in model.modules()):
        raise ValueError(f"{type(model).__name__} has no torchlinear CRF or MEMM inside, so it has no transitions")
    rest = [parameter for parameter in model.parameters() if not any(parameter is table for table in tables)]
    groups: list[dict[str, Any]] = [{"params": rest}, {"params": tables, "lr": transitions_lr}]
    return [group for group in groups if group["params"]]
