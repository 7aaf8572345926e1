"""Beam search: left to right, keep the `width` best prefixes.

    score(y) = sum_t scores[t, y_t] + transitions[y_t-1, y_t] + history(y_1 .. y_t-1)[y_t]

The last term may look at the whole prefix, which rules out dynamic programming. Probabilities are normalised over the
paths that survive (Andor et al. 2016); with early update, over the prefixes at the step where the gold one is first
pruned (Collins and Roark 2004). A beam as wide as the number of paths is exact.

All sequences advance together, longest first, so a step is a few operations on A sequences by W hypotheses.
"""

import copy
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from torchlinear.inference import arguments, diagnosis, spans
from torchlinear.inference.chain import Chain
from torchlinear.inference.layout import Layout
from torchlinear.kernels import rows
from torchlinear.kernels.rows import IGNORE
from torchlinear.text.errors import InputError
from torchlinear.text.labels.windows import Span

__all__ = ["Beam", "History"]


class History(NamedTuple):
    """Features of a whole prefix. Each of R features picks a row of `weight`, which scores the next label.

    Attributes:
        weight: [C,K].
        contexts: maps the prefixes [A,W,t+1] (the start label K, then t labels) and the packed rows [A,t+1] of their
            tokens (the one about to be labelled last) to rows of `weight` [A,W,R].
    """

    weight: Tensor
    contexts: Callable[[Tensor, Tensor], Tensor]


class _Schedule(NamedTuple):
    """The M live rows in the order they are visited: by position, then by falling length of their sequence."""

    rows: Tensor  # [M]
    sequences: Tensor  # [M]
    previous: Tensor  # [M] the visit before this one in its sequence; M for the first
    final: Tensor  # [M] whether the sequence ends here
    active: list[int]  # sequences at each position


class _Trace(NamedTuple):
    """What each of S hypotheses did at each visit. With gold labels, the last one follows them and is never pruned."""

    parents: Tensor  # [M,S]
    labels: Tensor  # [M,S]
    totals: Tensor  # [M,S]
    contexts: Tensor  # [M,S,R] those that scored the label
    is_gold: Tensor  # [M,W]


class Beam:
    """The best paths that a beam search finds, as a distribution with the main methods of a `Chain`.

    Args:
        scores: [B,T,K] or paired [B,T,K+1,K]; packed [N,K] or [N,K+1,K] when `mask` is a `Layout`.
        transitions: [K+1,K+1] or [K+1,K+1,K+1]; index K is start or stop.
        mask: [B,T], or a `Layout`. Masked positions do not exist.
        width: how many prefixes survive each step.
        local: take a softmax over the labels at each step and use no stop weights, as a MEMM does.
        history: features of the whole prefix.

    Only `log_prob`, `nll` and `terms` are differentiable.
    """

    def __init__(
        self,
        scores: Tensor,
        transitions: Tensor,
        mask: Tensor | Layout | None = None,
        *,
        width: int,
        local: bool = False,
        history: History | None = None,
    ) -> None:
        if isinstance(width, bool) or not isinstance(width, int) or width < 1:
            raise ValueError(f"width must be a whole number, at least 1, got {width!r}")
        chain = Chain(scores, transitions, mask)
        self.layout, self.shape, self.num_labels = chain.layout, chain.shape, chain.num_labels
        self.scores, self.transitions = chain.scores.to(chain.transitions.dtype), chain.transitions
        self.live = rows.live_rows(self.scores, self.layout.mask)
        # The search runs on centred scores, so that a large constant on a token cannot drown the transitions.
        self._centred, self._constants = chain.split_scores()
        self._width, self._local, self._history = width, local, history
        self._allowed: Tensor | None = None
        self._found: tuple[Tensor, Tensor] | None = None

    def restrict(self, labels: Tensor) -> "Beam":
        """A new search over only some labels, in either form that `Chain.restrict` takes. It acts after any softmax."""
        restricted, allowed = copy.copy(self), arguments.allowed_rows(labels, self.shape, self.scores, self.layout)
        restricted._allowed = allowed if self._allowed is None else allowed & self._allowed
        restricted._found = None
        return restricted

    def viterbi(self) -> Tensor:
        """The best path found [B,T]; -100 where masked."""
        return self._paths()[0][:, 0].reshape(self.shape)

    def topk(self, k: int) -> tuple[Tensor, Tensor]:
        """The best paths [B,k,T] (packed: [k,N]) and their log-probabilities [B,k]; -100 and -inf beyond the beam."""
        if k < 1:
            raise ValueError(f"k must be at least 1, got {k}")
        paths, totals = self._paths()
        paths = functional.pad(paths, (0, k - self._width), value=IGNORE).T.reshape(k, *self.shape)
        log_probs = functional.pad(totals.log_softmax(-1), (0, k - self._width), value=-torch.inf)
        return paths.movedim(0, -2), log_probs.to(self.scores.dtype)

    def log_partition(self) -> Tensor:
        """The log of the summed weight of the paths found [B]: a lower bound on log Z."""
        return (self._paths()[1].logsumexp(-1) + self._constant(self.live)).to(self.scores.dtype)

    def marginals(self) -> Tensor:
        """The share [B,T,K] of the beam's weight that gives each token each label; zero where masked."""
        paths, totals = self._paths()
        shares = totals.softmax(-1).repeat_interleave(self.layout.offsets.diff(), dim=0) * (paths != IGNORE)
        marginals = shares.new_zeros(len(paths), self.num_labels).scatter_add_(1, paths.clamp(min=0), shares)
        return marginals.reshape(*self.shape, self.num_labels).to(self.scores.dtype)

    def log_prob(self, labels: Tensor) -> Tensor:
        """The log-probability [B] of `labels` [B,T] among the paths found and itself."""
        return -self.nll(arguments.complete_rows(labels, self.shape, self.scores, self.layout).view(self.shape))

    def span_log_prob(self, queries: Sequence[Span]) -> Tensor:
        """The log of the share [S] of the beam's weight that agrees with each `Span`."""
        paths, totals = self._paths()
        missed = [paths[:0]]
        for index, allowed, packed in spans.windows(queries, self.scores, self.layout, len(self.scores)):
            misses = (~allowed.gather(1, paths[index].clamp(min=0))).float()
            missed.append(rows.sum_by_sequence(misses, packed.offsets).long())
        log_probs = totals.log_softmax(-1)[[query.sequence for query in queries]]
        return log_probs.masked_fill(torch.cat(missed) > 0, -torch.inf).logsumexp(-1).to(self.scores.dtype)

    def terms(self, labels: Tensor, *, early_update: bool = False) -> tuple[Tensor, Tensor]:
        """The gold score [B] and the log of the summed weight [B] of the beam and the gold path.

        Args:
            labels: [B,T]; a position labelled -100 does not exist.
            early_update: end each sequence at the step where the search loses its gold prefix.
        """
        totals, counted = self._rivals(labels, early_update)
        totals = totals + self._constant(counted)[:, None]
        return totals[:, -1].to(self.scores.dtype), totals.logsumexp(-1).to(self.scores.dtype)

    def nll(self, labels: Tensor, *, early_update: bool = False) -> Tensor:
        """The second of `terms` minus the first [B], without their rounding; inf for an illegal path."""
        totals = self._rivals(labels, early_update)[0]
        illegal = totals[:, -1].isneginf()
        losses = -totals.masked_fill(illegal[:, None], 0).log_softmax(-1)[:, -1]
        return losses.masked_fill(illegal, torch.inf).to(self.scores.dtype)

    def _constant(self, counted: Tensor) -> Tensor:
        """What centring took [B] from the score of every path over the `counted` [N] rows."""
        return rows.sum_by_sequence(torch.where(counted & (not self._local), self._constants, 0), self.layout.offsets)

    def _rivals(self, labels: Tensor, early_update: bool) -> tuple[Tensor, Tensor]:
        """The centred scores [B,W+1] of the beam's paths and last of the gold path, and the rows [N] that count."""
        labels = arguments.label_rows(labels, self.shape, self.scores)
        live = rows.live_rows(labels, self.layout.mask, labels)
        diagnosis.check_labels(labels, live, self.layout, self.num_labels)
        plan = _schedule(self.layout.offsets, live)
        trace = self._search(plan, self._allowed, labels[plan.rows])
        survived = trace.is_gold.any(-1)
        counted = _before(survived, plan, True) if early_update else torch.ones_like(survived)
        ends = counted & (plan.final | ~survived if early_update else plan.final)
        paths, contexts = _follow(trace, plan, counted)
        steps = self._path_scores(plan, paths, contexts).masked_fill(~counted[:, None], 0)
        # The gold path is counted once, in its own place.
        spare = functional.pad(trace.is_gold | trace.totals[:, :-1].isneginf(), (0, 1))
        absent = self._by_sequence(plan, ends, spare, torch.arange(self._width + 1) < self._width)
        totals = trace.totals.new_zeros(absent.shape).index_add(0, plan.sequences, steps.to(trace.totals.dtype))
        return totals.masked_fill(absent, -torch.inf), torch.zeros_like(live).index_put((plan.rows,), counted)

    def _paths(self) -> tuple[Tensor, Tensor]:
        """The labels [N,W] and scores [B,W] of the final beam, best first."""
        if self._found is None:
            paths, totals = self._decode(self._allowed)
            if totals[:, 0].isneginf().any():
                paths, totals = self._decode(self._completable())
            if (failed := ~totals[:, 0].isfinite()).any():
                raise InputError(
                    "there is no legal path within the beam", example=int(failed.nonzero()[0]), noun="sequence"
                )
            self._found = paths, totals
        return self._found

    def _decode(self, allowed: Tensor | None) -> tuple[Tensor, Tensor]:
        plan = _schedule(self.layout.offsets, self.live)
        trace = self._search(plan, allowed, None)
        labels, _ = _follow(trace, plan, torch.ones_like(plan.final))
        empty = torch.tensor([0] + [-torch.inf] * (self._width - 1))
        totals = self._by_sequence(plan, plan.final, trace.totals, empty)
        paths = labels.new_full((len(self.scores), self._width), IGNORE)
        paths[plan.rows] = labels.masked_fill(totals[plan.sequences].isneginf(), IGNORE)
        return paths, totals

    def _completable(self) -> Tensor:
        """The labels [N,K] that lie on some legal path. A search kept to these avoids the dead ends of constraints."""
        flat = (table.detach().masked_fill(table.isfinite(), 0) for table in (self.scores, self.transitions))
        chain = Chain(next(flat), next(flat), self.layout)
        return (chain if self._allowed is None else chain.restrict(labels=self._allowed)).marginals() > 0

    def _by_sequence(self, plan: _Schedule, ends: Tensor, values: Tensor, empty: Tensor) -> Tensor:
        """Each sequence's row [B,S] of `values` [M,S] at its visit marked in `ends`; `empty` [S] if it has none."""
        table = empty.to(values).repeat(len(self.layout.offsets) - 1, 1)
        table[plan.sequences[ends]] = values[ends]
        return table

    def _visited_scores(self, plan: _Schedule) -> Tensor:
        """The scores of each visit. As in a MEMM, a label that may not stop is kept out of the last softmax."""
        scores = self._centred.index_select(0, plan.rows)
        may_stop = self.transitions[..., :-1, -1].isfinite().view(-1, self.num_labels).any(0)
        if self._local and not may_stop.all():
            return scores.masked_fill(rows.column(plan.final, scores.dim()) & ~may_stop, -torch.inf)
        return scores

    def _state_index(self, before: Tensor, last: Tensor) -> Tensor:
        """The row of the flattened transitions that follows these two labels."""
        return last if self.transitions.dim() == 2 else before * (self.num_labels + 1) + last

    def _next_scores(self, scores: Tensor, before: Tensor, last: Tensor, contexts: Tensor) -> Tensor:
        """The score [A,S,K] of each next label, from a token's `scores` and the two last labels [A,S]."""
        table = self.transitions.flatten(0, -2)[:, :-1]
        if scores.dim() == 3:
            following = scores.gather(1, last[..., None].expand(-1, -1, self.num_labels))
        else:
            following = scores[:, None]
        following = following + functional.embedding(self._state_index(before, last), table)
        if contexts.numel() and self._history is not None:
            summed = functional.embedding_bag(contexts.flatten(0, 1), self._history.weight, mode="sum")
            following = following + summed.view_as(following)
        if self._local:
            dead = following.isneginf().all(-1, keepdim=True)
            following = following.masked_fill(dead, 0).log_softmax(-1).masked_fill(dead, -torch.inf)
        return following

    def _stop_scores(self, before: Tensor, last: Tensor) -> Tensor:
        return self.transitions[..., -1].flatten()[self._state_index(before, last)]

    def _path_scores(self, plan: _Schedule, paths: Tensor, contexts: Tensor) -> Tensor:
        """The score [M,S] of every step of `paths` [M,S] at once, for autograd."""
        last = _before(paths, plan, self.num_labels)
        before = _before(last, plan, self.num_labels)
        following = self._next_scores(self._visited_scores(plan), before, last, contexts)
        if self._allowed is not None:
            following = following.masked_fill(~self._allowed[plan.rows, None], -torch.inf)
        steps = following.gather(2, paths[..., None])[..., 0]
        if self._local:
            return steps
        return steps.index_add(0, plan.final.nonzero()[:, 0], self._stop_scores(last[plan.final], paths[plan.final]))

    @torch.no_grad()
    def _search(self, plan: _Schedule, allowed: Tensor | None, gold: Tensor | None) -> _Trace:
        scores = self._visited_scores(plan)
        if not (scores.sum() < torch.inf and self.transitions.sum() < torch.inf):
            visited = torch.zeros_like(self.live).index_fill(0, plan.rows, True)
            diagnosis.check_values(self.scores, self.transitions, self.layout, visited)
        forbidden = None if allowed is None else ~allowed[plan.rows, None]
        width, size, start = self._width, self.num_labels, 0
        count, slots = max(plan.active, default=0), width + (gold is not None)
        # Totals grow with the length; in float32 they would soon hide the differences between hypotheses.
        totals = scores.new_zeros(
            count, slots, dtype=torch.float64 if rows.has_float64(scores.device) else torch.float32
        )
        totals[:, 1:width] = -torch.inf
        before = last = plan.rows.new_full((count, slots), size)
        prefixes, visited, contexts = last[..., None], last[:, :0], last.new_zeros(count, slots, 0)
        is_gold = totals[:, :width] == 0
        every_label = torch.arange(size, device=scores.device)
        steps = []
        for active, continuing in zip(plan.active, [*plan.active[1:], 0]):
            here = slice(start, start := start + active)
            totals, before, last, is_gold = totals[:active], before[:active], last[:active], is_gold[:active]
            if self._history is None:
                contexts = contexts[:active]
            else:
                prefixes, visited = prefixes[:active], torch.cat([visited[:active], plan.rows[here, None]], 1)
                contexts = self._history.contexts(prefixes, visited)
            candidates = totals[..., None] + self._next_scores(scores[here], before, last, contexts)
            if forbidden is not None:
                candidates.masked_fill_(forbidden[here], -torch.inf)
            if continuing < active and not self._local:
                candidates[continuing:] += self._stop_scores(last[continuing:, :, None], every_label)
            candidates = candidates.flatten(1)
            chosen = candidates[:, : width * size].topk(width).indices
            if gold is not None:
                chosen = torch.cat([chosen, gold[here, None] + width * size], 1)
            totals, parents, labels = candidates.gather(1, chosen), chosen // size, chosen % size
            before, last = last.gather(1, parents), labels
            if gold is not None:
                is_gold = is_gold.gather(1, parents[:, :width]) & (labels[:, :width] == gold[here, None])
            if self._history is not None:
                prefixes = torch.cat([_reorder(prefixes, parents), labels[..., None]], 2)
            steps.append((parents, labels, totals, contexts, is_gold))
        trace = _Trace(*map(torch.cat, zip(*steps or [(last, last, totals, contexts, is_gold)])))
        return trace._replace(contexts=_reorder(trace.contexts, trace.parents))


def _schedule(offsets: Tensor, live: Tensor) -> _Schedule:
    kept = live.nonzero()[:, 0]
    bounds = torch.searchsorted(kept, offsets)
    lengths = bounds.diff()
    sequences = torch.repeat_interleave(lengths)
    positions = torch.arange(len(kept), device=kept.device) - bounds[sequences]
    active = torch.bincount(positions)
    ranks = lengths.argsort(descending=True, stable=True).argsort()
    visits = (active.cumsum(0) - active)[positions] + ranks[sequences]
    previous = torch.where(positions == 0, len(kept), visits.roll(1))
    final = positions == lengths[sequences] - 1
    order = torch.empty_like(visits).index_put_((visits,), torch.arange(len(kept), device=kept.device))
    return _Schedule(kept[order], sequences[order], previous[order], final[order], active.tolist())


def _before(values: Tensor, plan: _Schedule, first: int) -> Tensor:
    """`values` [M,...] at the previous visit of the same sequence, or `first` where there is none."""
    return torch.cat([values, values.new_full((1, *values.shape[1:]), first)])[plan.previous]


def _reorder(values: Tensor, slots: Tensor) -> Tensor:
    """The rows of `values` [A,S,R] that `slots` [A,S] pick."""
    return values.gather(1, slots[..., None].expand_as(values))


def _follow(trace: _Trace, plan: _Schedule, counted: Tensor) -> tuple[Tensor, Tensor]:
    """The labels [M,S] and contexts [M,S,R] of the hypotheses alive at each sequence's last `counted` visit."""
    identity = torch.arange(trace.parents.shape[1], device=counted.device)
    parents = torch.where(counted[:, None], trace.parents, identity).split(plan.active)
    slots = identity.repeat(len(counted), 1)
    by_position = slots.split(plan.active)
    for position in range(len(plan.active) - 1, 0, -1):
        by_position[position - 1][: plan.active[position]] = parents[position].gather(1, by_position[position])
    return trace.labels.gather(1, slots), _reorder(trace.contexts, slots)
