"""A chain with no transitions. Its common questions take K steps a token, where a chain's take K squared."""

import torch
from torch import Tensor

from torchlinear.inference import arguments
from torchlinear.inference.chain import Chain
from torchlinear.inference.layout import Layout
from torchlinear.kernels import lattice, rows
from torchlinear.kernels.rows import IGNORE


class IndependentChain(Chain):
    """A softmax over `scores` [B,T,K] at each token."""

    def __init__(self, scores: Tensor, num_labels: int, mask: Tensor | Layout | None = None) -> None:
        arguments.floating_scores(scores)
        zero = scores.new_zeros((), dtype=torch.promote_types(scores.dtype, torch.float32))
        super().__init__(scores, zero.expand(num_labels + 1, num_labels + 1), mask)
        if self.scores.dim() != 2:
            raise ValueError("Softmax cannot take scores that depend on the previous label; use MEMM or CRF")

    def log_partition(self) -> Tensor:
        normalisers = torch.where(self.live, lattice.normalise(self._clean_scores(), 1)[0], 0)
        self._refuse_nan(normalisers)
        return rows.sum_by_sequence(normalisers, self.layout.offsets)

    def marginals(self) -> Tensor:
        normalisers, marginals = lattice.normalise(self._clean_scores(), 1)
        self._refuse_infinite(normalisers)
        return self._unpack(lattice.where_live(self.live, marginals, 0))

    def viterbi(self) -> Tensor:
        best, labels = self.scores.detach().max(1)
        best = torch.where(self.live, best, 0)
        self._refuse_infinite(best)
        return torch.where(self.live & best.isfinite(), labels, IGNORE).view(*self.shape)

    def posterior_decode(self) -> Tensor:
        return self.viterbi()

    def _label_logits(self) -> Tensor:
        return self._clean_scores()
