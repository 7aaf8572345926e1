"""A tagger that sees the labels on both sides: the cyclic dependency network of Toutanova et al. (2003).

    p(y_t | y_t-1, y_t+1, x) = softmax(scores(x)[t] + left[y_t-1, :] + right[:, y_t+1] + both[y_t-1, :, y_t+1])[y_t]
    score(y)                 = sum_t log p(y_t | y_t-1, y_t+1, x)

Training needs no dynamic program, as the gold labels give both neighbours. For inference, the normaliser of token t
goes to the row of token t+1, where a second-order chain knows both neighbours. So the search is exact. The product of
the factors does not sum to 1 over the paths, and the chain divides it by that sum.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from torchlinear.inference import losses
from torchlinear.inference.chain import Chain
from torchlinear.inference.targets import Targets
from torchlinear.kernels import lattice, rows
from torchlinear.kernels.log_matmul import log_matmul
from torchlinear.models.base import ChainModel, Mask
from torchlinear.models.encoders import with_mask
from torchlinear.models.transitions import Table, Transitions

MAX_LABELS = 80  # A token's scores are then 2 MB.


class Neighbours(nn.Module):
    """The weights of a label with its neighbours. Calling it gives [K+1,K+1,K+1] by previous, own and next label."""

    def __init__(self, num_labels: int) -> None:
        super().__init__()
        self.left, self.right = Transitions(num_labels, stop=False), Transitions(num_labels, start=False)
        self.both = nn.Parameter(torch.zeros(num_labels + 1, num_labels, num_labels + 1))

    def forward(self) -> Tensor:
        """Return the table. Index K is the start or the stop, which has no factor of its own."""
        return functional.pad(self.left()[:, :-1, None] + self.right()[:-1] + self.both, (0, 0, 0, 1))


class DependencyNetwork(ChainModel):
    """A model with the calls of `CRF`, whose `loss` is the pseudo-likelihood: -score(y).

    Its chain has (K+1)^2 K scores a token, and runs on the reference kernels.

    Args:
        num_labels: K, at most 80.
        encoder: a module from inputs to scores [B,T,K], or to [B,T,K+1,K] for features of the previous label.
        constraints: bool [K+1,K+1], False where a transition is forbidden. They act only in inference: inside a
            softmax, the two neighbours would often leave one legal label and nothing to learn.
    """

    def __init__(self, num_labels: int, *, encoder: nn.Module | None = None, constraints: Table | None = None) -> None:
        super().__init__(num_labels, encoder)
        if self.num_labels > MAX_LABELS:
            raise ValueError(
                f"a model that sees the labels on both sides takes at most {MAX_LABELS} labels, got {num_labels}; "
                "use a MEMM or a CRF"
            )
        self.transitions = Neighbours(self.num_labels)
        self._forbidden = Transitions(self.num_labels, constraints=constraints).fixed

    def forward(self, inputs: Any, mask: Mask = None) -> Chain:
        """Return the distribution over labels, for scores [B,T,K] (after the encoder) and `mask` [B,T]."""
        chain = self._unnormalised(inputs, mask).centred()
        normalisers = _normalisers(chain.scores, chain.transitions)
        previous, follows = rows.neighbours(chain.layout.offsets, chain.live, -1)
        continues = rows.neighbours(chain.layout.offsets, chain.live, 1)[1]
        carried = lattice.where_live(follows, normalisers[previous, :, :-1], 0)
        own = rows.widened(chain.scores, 3) - lattice.where_live(~continues, normalisers[:, :, -1:], 0)
        return chain.with_scores(
            own[:, None] - carried[:, :, None], chain.transitions + self._forbidden.to(chain.transitions)
        )

    def loss(self, inputs: Any, labels: Tensor, mask: Mask = None, **options: Any) -> Tensor:
        """Return -score(`labels`), for labels [B,T]. The options are those of `CRF.loss`."""
        if isinstance(labels, Tensor) and (labels.is_floating_point() or labels.dtype == torch.bool):
            raise ValueError("a DependencyNetwork needs each token's neighbours, so no soft or partial labels")
        return super().loss(inputs, labels, mask, **options)

    def _unnormalised(self, inputs: Any, mask: Mask) -> Chain:
        return Chain(self.encode(with_mask(self.encoder, inputs, mask)), self.transitions(), mask)

    def _logits(self, chain: Chain, labels: Tensor, live: Tensor) -> Tensor:
        """Return [N,K]: the input of each token's softmax, given its gold neighbours."""
        size, scores = self.num_labels, chain.masked(live).centred().scores
        sides = (rows.neighbours(chain.layout.offsets, live, step) for step in (-1, 1))
        before, after = (torch.where(exists, labels[row].clamp(0, size - 1), size) for row, exists in sides)
        if scores.dim() == 3:
            scores = scores.gather(1, before[:, None, None].expand(-1, 1, size))[:, 0]
        return scores + _by_neighbours(chain.transitions).flatten(0, 1).index_select(0, before * (size + 1) + after)

    def _log_norm(self, chain: Chain, labels: Tensor) -> Tensor:
        normalisers = lattice.normalise(self._logits(chain, labels, chain.live), 1)[0] + chain.split_scores()[1]
        return rows.sum_by_sequence(torch.where(chain.live, normalisers, 0), chain.layout.offsets)

    def _nll(self, chain: Chain, labels: Tensor, reduction: str, weights: Tensor | None) -> Tensor:
        live = rows.live_rows(labels, chain.layout.mask, labels)
        return losses.local_nll(self._logits(chain, labels, live), chain, labels, reduction, weights)

    def _losses(self, chain: Chain, targets: Targets) -> Tensor:
        return self._token_losses(chain, targets)


def _by_neighbours(table: Tensor) -> Tensor:
    """Return the table as [K+1,K+1,K], by previous, next and own label."""
    return table[:, :-1].transpose(1, 2)


def _normalisers(scores: Tensor, table: Tensor) -> Tensor:
    """Return [N,K+1,K+1]: each token's log normaliser between every two neighbours; 0 where no label fits there."""
    table = _by_neighbours(table)
    if scores.dim() == 2:
        found = torch.unflatten(log_matmul(scores, table.flatten(0, 1)), 1, table.shape[:2])
    else:
        found = torch.stack([log_matmul(part, own) for part, own in zip(scores.unbind(1), table)], 1)
    return torch.where(found == -torch.inf, 0, found)
