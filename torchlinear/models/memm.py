"""The maximum-entropy Markov model (McCallum, Freitag and Pereira 2000; Ratnaparkhi 1996).

    p(y | x) = prod_t softmax(scores(x)[t] + transitions[y_t-1])[y_t]

Training needs no dynamic program, as the gold labels give each history. For inference, the normaliser of a
history is subtracted from the score of the token before, which ends that history: an ordinary chain with log Z = 0.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from torchlinear.inference.chain import Chain
from torchlinear.inference.targets import Targets
from torchlinear.kernels import fused, lattice, local, ops, rows
from torchlinear.models.base import ChainModel, Mask
from torchlinear.models.encoders import with_mask
from torchlinear.models.transitions import Table, Transitions


class MEMM(ChainModel):
    """A locally normalised chain, with the arguments and calls of `CRF`.

    It has no stop weights. Constraints act before each softmax, those on stopping at the last token.
    """

    def __init__(
        self,
        num_labels: int,
        *,
        order: int = 1,
        encoder: nn.Module | None = None,
        boundaries: bool = True,
        constraints: Table | None = None,
        pairs: Table | None = None,
    ) -> None:
        super().__init__(num_labels, encoder)
        self.order = order
        self.transitions = Transitions(
            self.num_labels, order, start=boundaries, stop=False, constraints=constraints, pairs=pairs
        )

    def forward(self, inputs: Any, mask: Mask = None) -> Chain:
        """Return the distribution over labels, for scores [B,T,K] (after the encoder) and `mask` [B,T]."""
        return self._normalised(self._unnormalised(inputs, mask))

    def decode(self, inputs: Any, mask: Mask = None) -> Tensor:
        """Return the most probable labels [B,T], -100 where masked."""
        with torch.no_grad():  # so that one kernel can normalise the scores
            return super().decode(inputs, mask)

    def _normalised(self, chain: Chain) -> Chain:
        scores = fused.local_scores(*chain.kernel_inputs())
        if ops.readable(scores) and scores.numel() and not scores.detach().max().item() < math.inf:
            chain.check()
        return chain.with_scores(scores)

    def _unnormalised(self, inputs: Any, mask: Mask) -> Chain:
        return Chain(self.encode(with_mask(self.encoder, inputs, mask)), self.transitions(), mask)

    def _logits(self, chain: Chain, labels: Tensor, live: Tensor) -> Tensor:
        """Return [N,K]: the input of each token's softmax, given the gold history."""
        return local.local_logits(chain.scores, chain.transitions, chain.layout.offsets, live, labels)

    def _log_norm(self, chain: Chain, labels: Tensor) -> Tensor:
        live = chain.live
        normalisers = lattice.normalise(self._logits(chain, labels, live), 1)[0] + chain.split_scores()[1]
        return rows.sum_by_sequence(torch.where(live, normalisers, 0), chain.layout.offsets)

    def _nll(self, chain: Chain, labels: Tensor, reduction: str, weights: Tensor | None) -> Tensor:
        return fused.loss(local.local_loss, *chain.kernel_inputs(), labels, weights, reduction)

    def _losses(self, chain: Chain, targets: Targets) -> Tensor:
        if targets.probabilities is None:
            return self._token_losses(chain, targets)
        return super()._losses(self._normalised(chain), targets)
