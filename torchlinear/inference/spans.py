"""The probability that a stretch of a sequence has given labels: a restricted sum over paths, divided by the full sum.

Culotta and McCallum 2004 call it constrained forward-backward. Both sums need only a *window*: the stretch and its two
neighbours, with the forward message standing in for all before it and the backward message for all after it. So the
spans of a long text together cost about what the text does.
"""

import bisect
import math
import operator
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchlinear.inference import stepwise
from torchlinear.inference.layout import Layout
from torchlinear.kernels import lattice, ops, rows

_SCORES_AT_ONCE = 1 << 21

Choice = int | Collection[int]


class Span(NamedTuple):
    """A question for `Chain.span_log_prob`.

    Attributes:
        sequence: the index in the batch.
        start: the position of the first label.
        labels: for each token from there on, its label, or a set of labels that it may have. Masked positions are
            passed over.
        before: the labels that the token before may have, if there is one; None allows all.
        after: likewise for the token after. Leaving out I-X here makes a BIO entity end where the span does.
    """

    sequence: int
    start: int
    labels: Sequence[Choice]
    before: Collection[int] | None = None
    after: Collection[int] | None = None


class Windows(NamedTuple):
    """The windows of some spans, packed end to end into M rows."""

    rows: Tensor  # [M] the row of the chain that each stands for
    allowed: Tensor  # bool [M,K]
    layout: Layout


def log_probs(queries: Sequence[Span], scores: Tensor, transitions: Tensor, layout: Layout) -> Tensor:
    """Return [S] for a chain with centred `scores`; NaN for a span of a sequence that has no legal path."""
    order, num_labels = transitions.dim() - 1, scores.shape[-1]
    heads, tails = (sweep(scores, transitions, layout)[..., :-1] for sweep in (stepwise.alphas, stepwise.betas))
    # Inside a window, the messages hold the weights of starting and stopping.
    inner = torch.nn.functional.pad(transitions[:-1, ..., :-1], (0, 1, *[0, 0] * (order - 1), 0, 1))
    row_size = num_labels if order == 1 and scores.dim() == 2 else num_labels**2
    results = [transitions.new_zeros(0)]
    for index, allowed, packed in windows(queries, scores, layout, _SCORES_AT_ONCE // row_size):
        owner = rows.owners(packed.offsets, len(index))
        position, length = torch.arange(len(index), device=index.device) - packed.offsets[owner], packed.offsets.diff()
        # The forward message enters at the row that completes the window's first state.
        entry, last = length.clamp(max=order)[owner] - 1, length[owner] - 1
        whole = stepwise.add_scores(
            lattice.where_live(position > entry, scores[index], 0),
            lattice.where_live(position == entry, heads[index], 0)
            + lattice.where_live(position == last, tails[index], 0),
        )
        part = torch.where(allowed if whole.dim() == 2 else allowed[:, None], whole, -math.inf)
        some, every = (ops.forward_backward(x, inner, packed.offsets, None, packed.length)[0] for x in (part, whole))
        results.append(torch.where((some == -math.inf) & every.isfinite(), -math.inf, some - every))
    return torch.cat(results)


def windows(queries: Sequence[Span], scores: Tensor, layout: Layout, rows_at_once: int) -> Iterator[Windows]:
    """Check the `queries`, and yield their windows in order, in groups of about `rows_at_once` rows."""
    offsets, live = layout.offsets.tolist(), rows.live_rows(scores, layout.mask).nonzero()[:, 0].tolist()
    sets = _LabelSets(scores.shape[-1])
    index: list[int] = []
    choices: list[int] = []
    lengths: list[int] = []
    for number, query in enumerate(queries, 1):
        if not 0 <= query.sequence < len(layout):
            raise ValueError(f"{query} is outside the batch of {len(layout)} sequences")
        row = offsets[query.sequence] + query.start
        low, first, high = (
            bisect.bisect_left(live, at) for at in (row - query.start, row, offsets[query.sequence + 1])
        )
        end = first + len(query.labels)
        if not low <= first < end <= high or live[first] != row:
            raise ValueError(f"{query} must start at a token, have at least one label and end within its sequence")
        numbers = [sets.number(choice, query) for choice in (query.before, *query.labels, query.after)]
        start, stop = max(low, first - 1), min(high, end + 1)
        index += live[start:stop]
        choices += numbers[start - first + 1 : stop - first + 1]
        lengths.append(stop - start)
        if len(index) >= rows_at_once or number == len(queries):
            yield Windows(
                torch.tensor(index, device=scores.device),
                torch.from_numpy(np.stack(sets.flags)[choices]).to(scores.device),
                Layout.from_lengths(lengths).to(scores.device),
            )
            index, choices, lengths = [], [], []


class _LabelSets:
    """Numbers the different sets of labels that the queries name, so that each is checked and spelt out once."""

    def __init__(self, num_labels: int) -> None:
        self.num_labels = num_labels
        self.numbers: dict[frozenset[int] | None, int] = {None: 0}
        self.flags = [np.ones(num_labels, np.bool_)]

    def number(self, choice: Choice | None, query: Span) -> int:
        labels = choice if choice is None or isinstance(choice, frozenset) else _as_set(choice)
        if labels is not None and labels not in self.numbers:
            if not all(0 <= label < self.num_labels for label in labels):
                raise ValueError(f"{query} has a label out of range: expected 0 to {self.num_labels - 1}")
            self.numbers[labels] = len(self.flags)
            self.flags.append(np.zeros(self.num_labels, np.bool_))
            self.flags[-1][list(labels)] = True
        return self.numbers[labels]


def _as_set(choice: Choice) -> frozenset[int]:
    choice = choice.tolist() if hasattr(choice, "tolist") else choice
    return frozenset(map(operator.index, choice if isinstance(choice, Collection) else [choice]))
