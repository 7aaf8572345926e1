"""The baseline with no transitions: each token is classified alone (ME-Stateless in McCallum et al. 2000).

p(y | x) = prod_t softmax(scores(x)[t])[y_t]
"""

from typing import Any

from torch import Tensor, nn

from torchlinear.inference import losses
from torchlinear.inference.chain import Chain
from torchlinear.inference.independent import IndependentChain
from torchlinear.inference.targets import Targets
from torchlinear.kernels import fused, rows
from torchlinear.models.base import ChainModel, Mask
from torchlinear.models.encoders import with_mask


class Softmax(ChainModel):
    """A softmax at each token, with the calls and the mask rule of `CRF`, so that one can stand in for the other.

    Args:
        num_labels: K.
        encoder: a module from inputs to scores [B,T,K].
    """

    def __init__(self, num_labels: int, *, encoder: nn.Module | None = None) -> None:
        super().__init__(num_labels, encoder)

    def forward(self, inputs: Any, mask: Mask = None) -> Chain:
        """Return the distribution over labels, for scores [B,T,K] (after the encoder) and `mask` [B,T]."""
        return IndependentChain(self.encode(with_mask(self.encoder, inputs, mask)), self.num_labels, mask)

    def _logits(self, chain: Chain, labels: Tensor, live: Tensor) -> Tensor:
        return chain.scores.to(chain.transitions.dtype)

    def _nll(self, chain: Chain, labels: Tensor, reduction: str, weights: Tensor | None) -> Tensor:
        def softmax_loss(scores: Tensor, *_: object) -> Tensor:
            return losses.local_nll(scores.to(chain.transitions.dtype), chain, labels, reduction, weights)

        if not chain.scores.is_cpu:
            return softmax_loss(chain.scores)
        no_transitions = chain.transitions[:1, :1]
        return fused.loss(
            softmax_loss, chain.scores, no_transitions, *chain.kernel_inputs()[2:], labels, weights, reduction
        )

    def _losses(self, chain: Chain, targets: Targets) -> Tensor:
        return rows.sum_by_sequence(losses.token_losses(chain.scores, targets), chain.layout.offsets)
