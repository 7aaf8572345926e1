"""A CRF whose features see the whole label history, so that only a beam can search it.

    p(y | x) ~ exp(sum_t scores(x)[t, y_t] + transitions[y_t-1, y_t] + sum_r weight_r[f_r(y_1 .. y_t-1, x), y_t])

Each history feature f_r sorts a prefix into one of a few contexts. The likelihood is normalised over the beam and the
gold path (Andor et al. 2016). A sequences, W hypotheses, t labels so far, C columns of keys.
"""

import itertools
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from torchlinear.inference import arguments, diagnosis
from torchlinear.inference.beam import Beam, History
from torchlinear.inference.chain import Chain
from torchlinear.inference.losses import reduced
from torchlinear.kernels import rows
from torchlinear.models.base import Mask, Model
from torchlinear.models.encoders import with_mask
from torchlinear.models.transitions import Table, Transitions

__all__ = ["EarlierLabel", "HistoryFeature", "LabelBeforeRun", "NonMarkovCRF"]


class HistoryFeature(Protocol):
    """What `NonMarkovCRF` asks of a feature of the label history."""

    def size(self, num_labels: int) -> int:
        """The number of contexts. Each has a weight for every next label."""

    def __call__(self, prefixes: Tensor, keys: Tensor, num_labels: int) -> Tensor:
        """The context [A,W] of each of `prefixes` [A,W,t+1], which open with the start label K.

        `keys` [A,t+1,C] are those of the t labelled tokens and, last, of the token to label.
        """


class EarlierLabel:
    """The label that the nearest earlier token with the same key got: with word ids as keys, the same word.

    Args:
        column: which column of the keys to compare. A negative key matches nothing.
        before: a column of the keys with the label that the key got before this sequence began, as in an earlier
            sentence of its document, or -1. It counts where the sequence itself has no such token.
    """

    before: int | None = None  # for the pickles of version 0.1.0

    def __init__(self, column: int = 0, before: int | None = None) -> None:
        self.column, self.before = column, before

    def size(self, num_labels: int) -> int:
        """One context for each label, and one for a key that is new."""
        return num_labels + 1

    def __call__(self, prefixes: Tensor, keys: Tensor, num_labels: int) -> Tensor:
        """Return the contexts [A,W]."""
        outside = None if self.before is None else keys[:, -1:, self.before]
        keys = keys[..., self.column]
        # Rolled, the keys line up with the prefixes; the token itself falls on the start label, which means "new".
        latest = _last_true((keys.roll(1, 1) == keys[:, -1:]) & (keys[:, -1:] >= 0))
        found = prefixes.gather(2, latest[:, None, None].expand(-1, prefixes.shape[1], 1))[..., 0]
        return found if outside is None else torch.where((found == num_labels) & (outside >= 0), outside, found)


class LabelBeforeRun:
    """The previous label, joined with the label before its whole run: after "B-LOC O O O", O and B-LOC."""

    def size(self, num_labels: int) -> int:
        """One context for each pair of labels."""
        return (num_labels + 1) ** 2

    def __call__(self, prefixes: Tensor, keys: Tensor, num_labels: int) -> Tensor:
        """Return the contexts [A,W]."""
        last = prefixes[..., -1:]
        return (prefixes.gather(2, _last_true(prefixes != last)[..., None]) * (num_labels + 1) + last)[..., 0]


def _last_true(flags: Tensor) -> Tensor:
    """The last index along the last axis at which `flags` holds, or 0."""
    return (flags * torch.arange(flags.shape[-1], dtype=torch.int32, device=flags.device)).amax(-1).long()


class NonMarkovCRF(Model):
    """A CRF with features of the label history: `loss` trains it, `decode` labels, and calling it gives a `Beam`.

    Its inputs are a pair: what the encoder takes (with no encoder, scores [B,T,K]), and integer keys [B,T] or [B,T,C]
    for the history features to read, such as word ids. The loss jumps where the beam changes, so train it with
    `MiniBatch`, not with a line search.

    Args:
        num_labels: K.
        encoder, boundaries, constraints: as for `CRF`.
        history: the features. Not given: `EarlierLabel()` and `LabelBeforeRun()`.
        width: how many prefixes survive each step.
        early_update: end a sequence's loss at the step where the beam loses the gold prefix (Collins and Roark 2004).

    Attributes:
        history_weight: [contexts, K]: the contexts of the first feature, then those of the next.
    """

    def __init__(
        self,
        num_labels: int,
        *,
        encoder: nn.Module | None = None,
        history: Sequence[HistoryFeature] | None = None,
        width: int = 8,
        early_update: bool = True,
        boundaries: bool = True,
        constraints: Table | None = None,
    ) -> None:
        super().__init__(num_labels, encoder)
        self.history: Sequence[HistoryFeature] = (EarlierLabel(), LabelBeforeRun()) if history is None else history
        if not self.history:
            raise ValueError("history lists no feature; without any, CRF is the same model and is exact")
        self.width, self.early_update = width, early_update
        self.transitions = Transitions(self.num_labels, start=boundaries, stop=boundaries, constraints=constraints)
        self._sizes = [feature.size(self.num_labels) for feature in self.history]
        self.history_weight = nn.Parameter(torch.zeros(sum(self._sizes), self.num_labels))

    def forward(self, inputs: tuple[Any, Tensor], mask: Mask = None) -> Beam:
        """Return the beam, for `inputs` (scores or the encoder's input, keys) and `mask` [B,T]."""
        if not isinstance(inputs, tuple | list) or len(inputs) != 2 or not isinstance(inputs[1], Tensor):
            raise TypeError("inputs must be a pair: the scores or the encoder's input, and keys such as word ids [B,T]")
        chain, keys = Chain(self.encode(with_mask(self.encoder, inputs[0], mask)), self.transitions(), mask), inputs[1]
        axes = len(chain.shape)
        arguments.expect("keys", keys, (*chain.shape, *keys.shape[axes : axes + 1]), chain.scores)
        keys = (keys if keys.dim() > axes else keys[..., None]).flatten(0, -2)
        firsts = keys.new_tensor([0, *itertools.accumulate(self._sizes[:-1])], dtype=torch.long)
        sizes = firsts.new_tensor(self._sizes)

        def contexts(prefixes: Tensor, visited: Tensor) -> Tensor:
            seen = keys[visited]
            found = torch.stack([feature(prefixes, seen, self.num_labels) for feature in self.history], -1)
            # A context out of range would silently take the weights of another feature.
            if (wrong := (found < 0) | (found >= sizes)).any():
                feature = self.history[int(wrong.nonzero()[0, -1])]
                raise ValueError(f"{type(feature).__name__} gave context {int(found[wrong][0])}, beyond its size")
            return found + firsts

        history = History(self.history_weight.to(chain.transitions.dtype), contexts)
        scores = chain.scores.reshape(*chain.shape, *chain.scores.shape[1:])
        return Beam(scores, chain.transitions, mask, width=self.width, history=history)

    def decode(self, inputs: tuple[Any, Tensor], mask: Mask = None) -> Tensor:
        """Return the best labels that the beam finds [B,T], -100 where masked."""
        beam: Beam = self(inputs, mask)
        return beam.viterbi()

    def terms(self, inputs: tuple[Any, Tensor], labels: Tensor, mask: Mask = None) -> tuple[Tensor, Tensor]:
        """Return `gold` [B] and `log_norm` [B], which sums over the beam and the gold path: NLL = log_norm - gold."""
        beam: Beam = self(inputs, mask)
        return beam.terms(labels, early_update=self.early_update)

    def loss(
        self,
        inputs: tuple[Any, Tensor],
        labels: Tensor,
        mask: Mask = None,
        *,
        reduction: str = "mean",
        weights: Tensor | None = None,
    ) -> Tensor:
        """Return the beam-normalised negative log-likelihood of `labels` [B,T]. The options are `CRF.loss`'s."""
        beam: Beam = self(inputs, mask)
        weights = arguments.loss_weights(weights, reduction, len(beam.layout), beam.transitions)
        gold = arguments.label_rows(labels, beam.shape, beam.scores)
        live = rows.live_rows(gold, beam.layout.mask, gold)
        losses = beam.nll(labels, early_update=self.early_update)
        # An early update may end before an illegal step, so the loss alone would not always show one.
        counted = live if weights is None else live & (rows.spread(weights, beam.layout.offsets, live) != 0)
        diagnosis.check_gold(beam.scores.detach(), beam.transitions.detach(), beam.layout, counted, gold)
        return reduced(losses, beam.layout, live, reduction, weights)
