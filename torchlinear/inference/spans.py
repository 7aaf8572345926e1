"""The probability that a stretch of a sequence has given labels: a restricted sum over paths, divided by the full sum.

Culotta and McCallum 2004 call it constrained forward-backward. Both sums need only a *window*: the stretch and its two
neighbours, with the forward message standing in for all before it and the backward message for all after it. So the
spans of a long text together cost about what the text does.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchlinear.inference import stepwise
from torchlinear.inference.layout import Layout
from torchlinear.kernels import lattice, ops, rows
from torchlinear.text.labels.windows import Span, cut_windows

_SCORES_AT_ONCE = 1 << 21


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
    row_size = num_labels ** max(order, scores.dim() - 1)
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
        part = torch.where(rows.widened(allowed, whole.dim()), whole, -math.inf)
        some, every = (ops.forward_backward(x, inner, packed.offsets, None, packed.length)[0] for x in (part, whole))
        results.append(torch.where((some == -math.inf) & every.isfinite(), -math.inf, some - every))
    return torch.cat(results)


def windows(queries: Sequence[Span], scores: Tensor, layout: Layout, rows_at_once: int) -> Iterator[Windows]:
    """Check the `queries`, and yield their windows in order, in groups of about `rows_at_once` rows."""
    offsets, live = layout.offsets.tolist(), rows.live_rows(scores, layout.mask).nonzero()[:, 0].tolist()
    for index, allowed, lengths in cut_windows(queries, offsets, live, scores.shape[-1], rows_at_once):
        yield Windows(
            torch.tensor(index, device=scores.device),
            torch.from_numpy(allowed).to(scores.device),
            Layout.from_lengths(lengths).to(scores.device),
        )
