"""The maximum-entropy Markov model (McCallum, Freitag and Pereira 2000; Ratnaparkhi 1996).

    p(y | x) = prod_t softmax(scores(x)[t] + transitions[y_t-1])[y_t]

Training needs no dynamic program, as the gold labels give each history. For inference, the normaliser of a
history is subtracted from the score of the token before, which ends that history: an ordinary chain with log Z = 0.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from torchlinear.inference import stepwise
from torchlinear.inference.chain import Chain
from torchlinear.inference.targets import Targets
from torchlinear.kernels import lattice, ops, rows
from torchlinear.kernels.log_matmul import log_matmul
from torchlinear.models.base import ChainModel, Mask
from torchlinear.models.encoders import with_mask
from torchlinear.models.softmax import local_nll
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
        self._limits_stopping = bool(self.transitions.fixed[..., -1].isinf().any())

    def forward(self, inputs: Any, mask: Mask = None) -> Chain:
        """Return the distribution over labels, for scores [B,T,K] (after the encoder) and `mask` [B,T]."""
        return self._normalised(self._unnormalised(inputs, mask))

    def _normalised(self, chain: Chain) -> Chain:
        chain = chain.centred()
        live, offsets = chain.live, chain.layout.offsets
        scores = self._before_softmax(chain, live)
        normalisers = _normalisers(scores, chain.transitions)  # [N,*history]
        if ops.readable(scores) and not (scores.detach().flatten(1).amax(1) < math.inf).all():
            chain.check()
        # A history that no label may follow is on no legal path, whatever is subtracted for it.
        normalisers = normalisers.nan_to_num(math.nan, math.inf, 0.0)
        following, continues = rows.neighbours(offsets, live, 1)
        folded = normalisers[following, ..., :-1].masked_fill_(rows.column(~continues, normalisers.dim()), 0)
        opening = torch.where(rows.neighbours(offsets, live, -1)[1], 0, normalisers.flatten(1)[:, -1])
        scores = scores - rows.column(opening, scores.dim())
        if scores.dim() != folded.dim():
            scores, folded = (part if part.dim() == 3 else part[:, None] for part in (scores, folded))
        return chain.with_scores(scores - folded)

    def _unnormalised(self, inputs: Any, mask: Mask) -> Chain:
        return Chain(self.encode(with_mask(self.encoder, inputs, mask)), self.transitions(), mask)

    def _before_softmax(self, chain: Chain, live: Tensor) -> Tensor:
        """Return the scores, with -inf at each last token for the labels that may not stop."""
        scores = lattice.where_live(live, chain.scores.to(chain.transitions.dtype), 0)
        if not self._limits_stopping:
            return scores
        may_stop = chain.transitions[..., :-1, -1] > -math.inf
        _, continues = rows.neighbours(chain.layout.offsets, live, 1)
        allowed = continues[:, None] | (may_stop if self.order == 1 else may_stop.any(0))
        return torch.where(allowed if scores.dim() == 2 else allowed[:, None], scores, -math.inf)

    def _logits(self, chain: Chain, labels: Tensor, live: Tensor) -> Tensor:
        """Return [N,K]: the input of each token's softmax, given the gold history."""
        scores = self._before_softmax(chain, live)
        return stepwise.given_history(scores, chain.transitions, chain.layout.offsets, live, labels)

    def _log_norm(self, chain: Chain, labels: Tensor) -> Tensor:
        live = chain.live
        normalisers = lattice.normalise(self._logits(chain, labels, live), 1)[0]
        return rows.sum_by_sequence(torch.where(live, normalisers, 0), chain.layout.offsets)

    def _nll(self, chain: Chain, labels: Tensor, reduction: str, weights: Tensor | None) -> Tensor:
        live = rows.live_rows(labels, chain.layout.mask, labels)
        return local_nll(self._logits(chain.centred(), labels, live), chain, labels, reduction, weights)

    def _losses(self, chain: Chain, targets: Targets) -> Tensor:
        if targets.probabilities is None:
            return self._token_losses(chain, targets)
        return super()._losses(self._normalised(chain), targets)


def _normalisers(scores: Tensor, transitions: Tensor) -> Tensor:
    """Return [N,K+1] or [N,K+1,K+1]: each token's log normaliser after every history."""
    table = transitions[..., :-1]
    if scores.dim() == 2:
        return torch.unflatten(log_matmul(scores, table.flatten(0, -2)), 1, table.shape[:-1])
    if table.dim() == 2:
        return lattice.normalise(scores + table, 2)[0]
    return torch.stack([log_matmul(part, table[:, previous]) for previous, part in enumerate(scores.unbind(1))], 2)
