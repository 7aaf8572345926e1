"""The hidden Markov model with observed states, the generative partner of the CRF.

    p(x, y) = prod_t p(y_t | y_t-2, y_t-1) p(x_t | y_t)  *  p(stop | y_T-1, y_T)

Its `Chain` holds these logarithms, so a path's score is log p(x, y) and log Z is log p(x).
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchlinear.inference import arguments, diagnosis
from torchlinear.inference.chain import Chain
from torchlinear.inference.layout import Layout
from torchlinear.kernels import rows
from torchlinear.models.base import ChainModel, Mask
from torchlinear.models.crf import CRF
from torchlinear.models.emissions import Emissions, assign, check_smoothing, exact, log_shares
from torchlinear.models.transitions import Table, Transitions

__all__ = ["HMM"]

MAX_LENGTH = 10_000  # of a sample


def witten_bell(counts: Tensor) -> Tensor:
    """p(y | h) = (n(h, y) + d(h) p(y | shorter h)) / (n(h) + d(h)), where d(h) different labels have followed h."""
    if counts.dim() == 1:
        return log_shares(counts + 1, 0).exp()
    return back_off(counts, witten_bell(counts.sum(0)))


def back_off(counts: Tensor, shorter: Tensor) -> Tensor:
    """One step of `witten_bell`, from the probabilities after the `shorter` histories."""
    different = (counts > 0).sum(-1, keepdim=True).clamp(min=1)
    return (counts + different * shorter) / (counts.sum(-1, keepdim=True) + different)


def deleted_interpolation(counts: Tensor) -> Tensor:
    """Mix the frequencies of all orders by how often each best predicts a held-out n-gram (Brants 2000, figure 1).

    Each order starts with one vote and each label with one count, so that no transition is impossible.
    """
    tables = [counts]
    while tables[0].dim() > 1:
        tables.insert(0, tables[0].sum(0))
    held_out = [((table - 1) / (table.sum(-1, keepdim=True) - 1).clamp(min=1)).expand_as(counts) for table in tables]
    best = torch.stack([ratios[counts > 0] for ratios in held_out]).argmax(0)
    votes = counts.new_ones(len(tables)).index_add_(0, best, counts[counts > 0])
    tables[0] = tables[0] + 1
    mixture = torch.zeros_like(counts)
    for vote, table in zip(votes, tables):
        mixture += vote * (table / table.sum(-1, keepdim=True)).nan_to_num()
    return mixture / mixture.sum(-1, keepdim=True)


_BACKOFFS = {"witten-bell": witten_bell, "deleted-interpolation": deleted_interpolation}


class TransitionProbabilities(Transitions):
    """Transitions that are normalised over the next label and the stop."""

    def __init__(self, num_labels: int, order: int, constraints: Table | None, smoothing: float | str) -> None:
        super().__init__(num_labels, order, constraints=constraints)
        if isinstance(smoothing, str) and smoothing not in _BACKOFFS:
            raise ValueError(f"transition_smoothing must be a number or one of {list(_BACKOFFS)}, got {smoothing!r}")
        self.smoothing = smoothing if isinstance(smoothing, str) else check_smoothing("transition_smoothing", smoothing)
        if (stuck := self.normalized().isnan().any(-1)).any():
            raise ValueError(f"the constraints allow nothing after the labels {stuck.nonzero()[0].tolist()}")

    def forward(self) -> Tensor:  # type: ignore[override]
        """Return the table of log-probabilities."""
        return self.normalized()

    def normalized(self) -> Tensor:
        """The softmax of the weights. No sequence is empty, so the stop cannot follow the start."""
        logits = super().forward().clone()
        logits[..., -1, -1] = -torch.inf
        return logits.log_softmax(-1)

    @torch.no_grad()
    def estimate(self, counts: Tensor) -> None:
        """Set the weights from `counts`, which has their shape."""
        for weight in self.parameters():
            weight.zero_()
        allowed = self.normalized().isfinite().to(counts.device)
        smoothed = _BACKOFFS[self.smoothing](counts) if isinstance(self.smoothing, str) else counts + self.smoothing
        assign(self.weight, log_shares(smoothed * allowed, -1).masked_fill(~allowed, 0))


class HMM(ChainModel):
    """A generative tagger with the calls of `CRF`.

    `Trainer(Counting())` trains it by joint likelihood. `loss` is the conditional NLL, so a gradient solver trains
    the same model by conditional likelihood.

    Args:
        num_labels: K.
        emissions: what a state emits. A number V: one of V words, and the inputs are ids [B,T], negative for an
            unknown word. A list of columns as for `NaiveBayes`, and the inputs are [B,T,F]: ["multinomial"] * V emits
            a bag of tokens. Or a module from inputs to log p(x_t | y) [B,T,K], with `count` and `estimate` if it is
            to be trained by counting.
        order: how many earlier labels a transition sees, 1 or 2.
        smoothing: what counting adds to the count of each discrete emission.
        transition_smoothing: "witten-bell" or "deleted-interpolation", by which rare contexts fall back on shorter
            ones; or a number to add to each count.
        constraints: bool [K+1,K+1], False where a transition has probability 0.
    """

    encoder: Any

    def __init__(
        self,
        num_labels: int,
        emissions: int | Sequence[str | int] | nn.Module,
        *,
        order: int = 1,
        smoothing: float = 0.1,
        transition_smoothing: float | str = "witten-bell",
        constraints: Table | None = None,
    ) -> None:
        super().__init__(num_labels, None)
        self.order = order
        self.encoder = emissions if isinstance(emissions, nn.Module) else Emissions(num_labels, emissions, smoothing)
        self.transitions = TransitionProbabilities(self.num_labels, order, constraints, transition_smoothing)

    def forward(self, inputs: Any, mask: Mask = None) -> Chain:
        """Return p(y | x), for inputs [B,T] or [B,T,F] and `mask` [B,T]."""
        inputs = _without_padding(inputs, mask)
        chain = Chain(self.encode(inputs), self.transitions(), mask)
        constants = self.encoder.constants(inputs) if isinstance(self.encoder, Emissions) else None
        return chain.with_scores(chain.scores, constants=constants)

    def log_joint(self, inputs: Any, labels: Tensor, mask: Mask = None) -> Tensor:
        """Return log p(x, y) [B] for `labels` [B,T]."""
        chain, labels = self._labelled(inputs, labels, mask)
        return chain.score(labels.view(chain.shape))

    @torch.no_grad()
    def count(
        self, inputs: Any, labels: Tensor, mask: Mask = None, *, weights: Tensor | None = None
    ) -> dict[str, Tensor]:
        """Return the counts of one batch. They add up over batches, and `estimate` takes the sum."""
        if not hasattr(self.encoder, "count"):
            raise ValueError(f"{type(self.encoder).__name__} has no `count` method; train it with a gradient solver")
        chain, labels = self._labelled(inputs, labels, mask)
        amounts, size = exact(chain.live), self.num_labels + 1
        live, offsets, labels = (part.to(amounts.device) for part in (chain.live, chain.layout.offsets, labels))
        diagnosis.check_labels(labels, live, Layout(offsets, chain.layout.length), self.num_labels)
        labels = labels.masked_fill(~live, 0)
        if weights is not None:
            weights = arguments.checked_weights("weights", exact(weights), (len(chain),), amounts)
            amounts = amounts * rows.spread(weights, offsets, amounts)
        runs = [*rows.histories(labels, offsets, live, self.num_labels, self.order), labels]
        moves = amounts.new_zeros(size ** len(runs)).index_add_(0, rows.flat_index(runs, size), amounts)
        stops = rows.flat_index([*runs[1:], torch.full_like(labels, self.num_labels)], size)
        moves.index_add_(0, stops, amounts * ~rows.neighbours(offsets, live, 1)[1])
        emitted = self.encoder.count(_without_padding(inputs, mask), labels, amounts)
        return {**emitted, "transitions": moves.view(chain.transitions.shape)}

    def estimate(self, counts: Mapping[str, Tensor]) -> None:
        """Set the parameters to the smoothed relative frequencies of `counts`."""
        self.encoder.estimate(counts)
        self.transitions.estimate(counts["transitions"])

    @torch.no_grad()
    def sample(
        self, count: int, *, max_length: int = MAX_LENGTH, draws: int = 1, generator: torch.Generator | None = None
    ) -> tuple[Tensor, Tensor]:
        """Draw from p(x, y): inputs [count,T] or [count,T,F], and labels [count,T] that are -100 after the stop.

        A sequence that has not stopped after `max_length` tokens is cut there. `draws` is `NaiveBayes.sample`'s.
        """
        if not isinstance(self.encoder, Emissions):
            raise ValueError(f"sample needs emissions that are words or columns, not a {type(self.encoder).__name__}")
        labels = draw_paths(self.transitions(), count, max_length=max_length, generator=generator)
        emitted = self.encoder.sample(labels[labels >= 0], draws=draws, generator=generator)
        return emitted.new_zeros(*labels.shape, *emitted.shape[1:]).index_put((labels >= 0,), emitted), labels

    @torch.no_grad()
    def to_crf(self) -> CRF:
        """Return a `CRF` with the same inputs and the same p(y | x), and weights of its own.

        A transition of probability 0 becomes a constraint.
        """
        table = self.transitions()
        encoder = self.encoder.to_linear() if hasattr(self.encoder, "to_linear") else copy.deepcopy(self.encoder)
        crf = CRF(self.num_labels, order=self.order, encoder=encoder, constraints=table.isfinite()).to(table)
        crf.transitions.weight.copy_(table.nan_to_num(neginf=0))
        return crf


def draw_paths(table: Tensor, count: int, *, max_length: int = MAX_LENGTH, generator: torch.Generator | None) -> Tensor:
    """Draw labels [count,T], with -100 after the stop, from a `table` of log-probabilities of either order."""
    if count < 1 or max_length < 1:
        raise ValueError(f"count and max_length must be at least 1, got {count} and {max_length}")
    end, order, shares = len(table) - 1, table.dim() - 1, table.exp()
    steps, going = [torch.full((count,), end, device=table.device)] * order, torch.arange(count, device=table.device)
    for _ in range(max_length):
        drawn = torch.multinomial(shares[tuple(step[going] for step in steps[-order:])], 1, generator=generator)[:, 0]
        going, drawn = going[drawn != end], drawn[drawn != end]
        if not len(going):
            break
        steps.append(torch.full_like(steps[0], rows.IGNORE).index_put((going,), drawn))
    return torch.stack(steps[order:], 1)


def _without_padding(inputs: Any, mask: Mask) -> Any:
    """Zero the masked positions of a tensor, since padding may hold anything."""
    flags = mask.mask if isinstance(mask, Layout) else mask
    if not (isinstance(inputs, Tensor) and isinstance(flags, Tensor) and inputs.shape[: flags.dim()] == flags.shape):
        return inputs
    return inputs.masked_fill(flags.view(*flags.shape, *[1] * (inputs.dim() - flags.dim())) == 0, 0)
