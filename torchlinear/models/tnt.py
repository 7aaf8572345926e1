"""The TnT tagger (Brants 2000): an HMM with states split by capitalisation, and the suffix model.

    P(t | row)    = (n(row, t) + b * P(t | parent)) / (n(row) + b)
    p(row | t, c) = P(t | row) * n(row) / n(t, c)                         by Bayes' rule

A row is a known word, whose parent is its longest suffix, or a suffix, whose parent is one letter shorter; c is
whether it is capitalised. Suffixes count only rare words. Brants has b = 0 for words and b = theta * n(row) for
suffixes, theta being the deviation of the tags' frequencies; a constant b trusts a frequent suffix more.

State 2t + c is tag t on a word of capitalisation c. As c is observed, half the states of a token have probability 0,
and so have most tags of a known word; the second-order kernels skip them. R rows, K tags.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from torchlinear.models.emissions import assign, check_smoothing, draw, log_shares
from torchlinear.models.hmm import HMM, TransitionProbabilities
from torchlinear.models.transitions import Table
from torchlinear.text.spelling import SuffixTree

# A tag that a row never had is impossible there if it is this much less likely than the best one.
_PRUNE_BELOW = 1e-3


class SuffixEmissions(nn.Module):
    """Maps rows of a `SuffixTree` [...] to log p(row | state) [..., 2K]. `weight` [R,K] is for the row's own case.

    Args:
        num_tags: K.
        tree: the words and suffixes.
        smoothing: b for words.
        suffix_smoothing: b for suffixes, or "theta".
        prune: drop the unlikeliest tags of each row, which makes tagging several times faster.
    """

    parents: Tensor
    capitalized: Tensor
    rare: Tensor

    def __init__(
        self, num_tags: int, tree: SuffixTree, *, smoothing: float, suffix_smoothing: float | str, prune: bool
    ) -> None:
        super().__init__()
        self.smoothing = check_smoothing("smoothing", smoothing)
        self.suffix_smoothing = (
            None if suffix_smoothing == "theta" else check_smoothing("suffix_smoothing", suffix_smoothing)
        )
        self.prune = prune
        self.weight = nn.Parameter(torch.zeros(len(tree.parents), num_tags))
        self.levels = tree.levels
        self.register_buffer("parents", torch.from_numpy(tree.parents), persistent=False)
        self.register_buffer("capitalized", torch.from_numpy(tree.capitalized).long(), persistent=False)
        self.register_buffer("rare", torch.from_numpy(tree.rare), persistent=False)

    def forward(self, rows: Tensor) -> Tensor:
        """Return the log-likelihoods [..., 2K]."""
        tags = self.weight.index_select(0, rows.flatten())
        if tags.requires_grad:
            tags.register_hook(_refuse_gradients)
        scores = tags.new_full((*tags.shape, 2), -torch.inf)
        scores[torch.arange(len(tags), device=tags.device), :, self.capitalized[rows.flatten()]] = tags
        return scores.view(*rows.shape, 2 * self.weight.shape[1])

    def count(self, rows: Tensor, states: Tensor, weights: Tensor) -> dict[str, Tensor]:
        """The weighted count [R,K] of each word with each tag."""
        places = rows.flatten().to(states) * self.weight.shape[1] + states // 2
        return {"words": weights.new_zeros(self.weight.numel()).index_add_(0, places, weights).view(self.weight.shape)}

    @torch.no_grad()
    def estimate(self, counts: Mapping[str, Tensor]) -> None:
        """Pass the counts of rare words up to their suffixes, and the smoothed distributions back down."""
        table = counts["words"].clone()
        parents, capitalized, rare = (part.to(table.device) for part in (self.parents, self.capitalized, self.rare))
        prior = log_shares(table.sum(0), 0).exp()
        states = table.new_zeros(2, len(prior)).index_add_(0, capitalized, table) + prior
        roots, *suffixes, words = self.levels
        table.index_add_(0, parents[words], table[words] * rare[words, None])
        for level in reversed(suffixes):
            table.index_add_(0, parents[level], table[level].clone())
        totals = table.sum(1, keepdim=True)
        strengths = totals * (prior.std() if len(prior) > 1 else 0)
        if self.suffix_smoothing is not None:
            strengths.fill_(self.suffix_smoothing)
        strengths[words] = self.smoothing
        strengths[totals == 0] = 1
        shares = torch.empty_like(table)
        shares[roots] = (table[roots] + prior) / (totals[roots] + 1)
        for level in (*suffixes, words):
            borrowed = strengths[level] * shares[parents[level]]
            shares[level] = (table[level] + borrowed) / (totals[level] + strengths[level])
        if self.prune:
            shares[(shares < _PRUNE_BELOW * shares.amax(1, keepdim=True)) & (table == 0)] = 0
        joint = shares * torch.where(totals > 0, totals, 1)
        assign(self.weight, (joint / states[capitalized]).nan_to_num().log())

    @torch.no_grad()
    def sample(self, states: Tensor, *, generator: torch.Generator | None = None) -> Tensor:
        """Draw the row [N] of a known word for each of `states`; in the other case, if a tag has none in this one."""
        words = torch.arange(self.levels[-1].start, len(self.weight), device=self.weight.device)
        logs = self(words)
        logs = torch.where(logs.isfinite().any(0), logs, self.weight[words].repeat_interleave(2, 1))
        # Only a tag whose sentences all had the weight 0 has no word at all.
        return words[draw(torch.where(logs.isfinite().any(0), logs, 0), states, generator)]

    def to_linear(self) -> nn.Embedding:
        """The same scores as a table of weights."""
        rows = torch.arange(len(self.weight), device=self.weight.device)
        table: nn.Embedding = nn.Embedding.from_pretrained(self(rows).detach(), freeze=False)
        return table


class CountedTransitions(TransitionProbabilities):
    """Holds the log-probabilities themselves. No gradient moves them, and normalising would cost more than tagging."""

    def forward(self) -> Tensor:  # type: ignore[override]
        """Return the table."""
        return self.weight

    @torch.no_grad()
    def estimate(self, counts: Tensor) -> None:
        """Set the table from `counts`, which has its shape."""
        super().estimate(counts)
        self.weight.copy_(self.normalized())


class TnT(HMM):
    """An `HMM` over 2K states whose inputs are rows of `tree`. `constraints` [K+1,K+1] are over tags."""

    def __init__(
        self,
        num_tags: int,
        tree: SuffixTree,
        *,
        order: int,
        smoothing: float,
        suffix_smoothing: float | str,
        transition_smoothing: float | str,
        constraints: Table | None,
    ) -> None:
        # Under constraints every word must admit every tag, or a sentence could be left with no legal path.
        prune = constraints is None
        emissions = SuffixEmissions(num_tags, tree, smoothing=smoothing, suffix_smoothing=suffix_smoothing, prune=prune)
        super().__init__(2 * num_tags, emissions)
        if constraints is not None:
            tags = torch.arange(2 * num_tags + 1) // 2
            constraints = torch.as_tensor(constraints)[tags][:, tags]
        self.order = order
        self.transitions = CountedTransitions(2 * num_tags, order, constraints, transition_smoothing)


def _refuse_gradients(gradient: Tensor) -> None:
    raise ValueError(
        "TnT's suffix model is estimated by counting, not by gradients; use the Counting solver, "
        "or unknown='weischedel' to train an HMM by conditional likelihood"
    )
