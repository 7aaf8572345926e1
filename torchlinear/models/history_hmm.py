"""An HMM whose states are histories of labels, of any length: see `text.histories`.

    p(x, y) = prod_t p(y_t | the state before t) p(x_t | y_t)  *  p(stop | the last state)

It is a first-order `HMM` over S states, of which K can follow each. Witten-Bell smoothing falls back from a history
on ever shorter ones. A state that longer ones refine is reached only when none of those fits, so it is estimated from
those cases, and falls back on all the cases of its history.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from torchlinear.models.emissions import assign, log_shares
from torchlinear.models.hmm import HMM, TransitionProbabilities, back_off, witten_bell
from torchlinear.text.histories import LONGEST, Histories


class StateEmissions(nn.Module):
    """Lets each state emit what its last label does under `emissions`."""

    last: Tensor

    def __init__(self, emissions: Any, histories: Histories) -> None:
        super().__init__()
        self.emissions = emissions
        self.register_buffer("last", torch.from_numpy(histories.last), persistent=False)

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the log-likelihoods [..., S]."""
        scores: Tensor = self.emissions(inputs)
        return scores.index_select(-1, self.last)

    def count(self, inputs: Tensor, states: Tensor, weights: Tensor) -> dict[str, Tensor]:
        """The counts of `emissions`."""
        counts: dict[str, Tensor] = self.emissions.count(inputs, self.last.to(states)[states], weights)
        return counts

    def estimate(self, counts: Mapping[str, Tensor]) -> None:
        """Set `emissions` from its counts."""
        self.emissions.estimate(counts)


class HistoryTransitions(nn.Module):
    """`weight` [S+1,K+1] has the logits of the next label and the stop. Calling it gives the table [S+1,S+1]."""

    following: Tensor
    allowed: Tensor

    def __init__(self, single: TransitionProbabilities, histories: Histories) -> None:
        super().__init__()
        if single.smoothing == "deleted-interpolation":
            raise ValueError("with histories, transition_smoothing must be 'witten-bell' or a number")
        self.histories, self.smoothing = histories, single.smoothing
        allowed = single.normalized().isfinite()[[run[-1] for run in histories.runs]]
        self.weight = nn.Parameter(torch.zeros(allowed.shape))
        self.register_buffer("following", torch.from_numpy(histories.following), persistent=False)
        self.register_buffer("allowed", allowed, persistent=False)

    def forward(self) -> Tensor:
        """Return the table of log-probabilities."""
        logs = self.weight.masked_fill(~self.allowed, -torch.inf).log_softmax(1)
        return logs.new_full((len(logs), len(logs)), -torch.inf).scatter(1, self.following, logs)

    @torch.no_grad()
    def estimate(self, counts: Tensor) -> None:
        """Set the weights from the `counts` [S+1,S+1] of pairs of states."""
        own, allowed = counts.gather(1, self.following.to(counts.device)), self.allowed.to(counts.device)
        smoothed = self._witten_bell(own) if isinstance(self.smoothing, str) else own + self.smoothing
        assign(self.weight, log_shares(smoothed * allowed, 1).masked_fill(~allowed, 0))

    def _witten_bell(self, own: Tensor) -> Tensor:
        parents = torch.from_numpy(self.histories.parents).to(own.device)
        lengths = parents.new_tensor(list(map(len, self.histories.runs)))
        levels, totals = [lengths == length for length in range(2, LONGEST + 1)], own.clone()
        for level in reversed(levels):
            totals.index_add_(0, parents[level], totals[level])
        shares = back_off(totals, witten_bell(own.sum(0)))
        for level in levels:
            shares[level] = back_off(totals[level], shares[parents[level]])
        refined = parents[parents >= 0].unique()
        shares[refined] = back_off(own[refined], shares[refined])
        return shares


class HistoryHMM(HMM):
    """The first-order HMM `single`, with `histories` of its labels as states. Its own labels are those states."""

    def __init__(self, single: HMM, histories: Histories) -> None:
        super().__init__(len(histories.last), StateEmissions(single.encoder, histories))
        self.transitions = HistoryTransitions(single.transitions, histories)  # type: ignore[assignment]
