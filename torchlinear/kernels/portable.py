"""The sweeps as `scan`s over time, which export to ONNX loops with dynamic batch and length.

They take the steps of `lattice` and the arguments of `reference`, and serve inference only.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchlinear.kernels import lattice, rows
from torchlinear.kernels.lattice import where_live


def _scan(step: Callable[..., Any], carry: Any, *inputs: Tensor) -> Any:
    from torch._higher_order_ops.scan import scan

    with torch.no_grad():
        return scan(step, carry, inputs)


def _by_time(scores: Tensor, offsets: Tensor, mask: Tensor | None, length: int) -> tuple[Tensor, ...]:
    """Return scores [T,B,...], which of them are live [T,B], and where each row went among the T*B [N].

    Each row's best score is taken out, so that it cannot round the transitions away. Their sums [B] come last.
    """
    size, batch = scores.shape[0], offsets.shape[0] - 1
    row = offsets[:-1] + torch.arange(length, device=scores.device)[:, None]
    source = torch.where(row < offsets[1:], row, 0)
    live = (row < offsets[1:]) & rows.live_rows(scores, mask)[source]
    owner = rows.owners(offsets, size)
    place = (torch.arange(size, device=scores.device) - offsets[owner]) * batch + owner
    by_time = scores.detach()[source]
    peaks = lattice.peak(by_time, tuple(range(2, by_time.dim())))
    return by_time - peaks, live, place, torch.where(live, peaks.flatten(2).sum(2), 0).sum(0)


def forward_backward(
    scores: Tensor,
    transitions: Tensor,
    offsets: Tensor,
    mask: Tensor | None,
    labels: Tensor | None,
    weights: Tensor | None,
    length: int,
    reduction: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return log Z [B], the marginals and the expected transition counts [B,...]."""
    if labels is not None:
        raise NotImplementedError("a loss or log_prob does not export to ONNX; use score(labels) - log_partition()")
    table = transitions.detach()
    by_time, live, place, peaks = _by_time(scores.to(table.dtype), offsets, mask, length)

    def forwards(alpha: Tensor, inputs: tuple[Tensor, Tensor]) -> Any:
        step, present = inputs
        following, shift = lattice.recentre(lattice.advance(alpha, lattice.local_scores(step, table[None]))[0])
        return where_live(present, following, alpha), (alpha.clone(), torch.where(present, shift, 0))

    alpha, (alphas, shifts) = _scan(forwards, lattice.start(live.shape[1], table), by_time, live)
    remainder, last = lattice.finish(alpha, table)

    def backwards(carry: tuple[Tensor, Tensor], inputs: tuple[Tensor, Tensor, Tensor]) -> Any:
        (occupancy, moves), (step, present, alpha) = carry, inputs
        posterior = lattice.advance(alpha, lattice.local_scores(step, table[None]))[1]
        edges = where_live(present, lattice.retreat(occupancy, posterior), 0)
        marginals = lattice.onto_scores(edges, step.dim()).clone()
        return (where_live(present, edges.sum(-1), occupancy), moves + edges), marginals

    empty = last.new_zeros(*last.shape, scores.shape[-1])
    (_, moves), marginals = _scan(backwards, (last, empty), by_time.flip(0), live.flip(0), alphas.flip(0))
    counts = torch.cat([moves, where_live(live.any(0), last, 0).unsqueeze(-1)], -1)
    return shifts.sum(0) + remainder + peaks, marginals.flip(0).flatten(0, 1)[place], counts


def viterbi(
    scores: Tensor, transitions: Tensor, offsets: Tensor, mask: Tensor | None, length: int
) -> tuple[Tensor, Tensor]:
    """Return the best labels [N] and their score [B]."""
    table = transitions.detach()
    size, order = table.shape[0], table.dim() - 1
    by_time, live, place, peaks = _by_time(scores.to(table.dtype), offsets, mask, length)

    def forwards(alpha: Tensor, inputs: tuple[Tensor, Tensor]) -> Any:
        step, present = inputs
        best, oldest = (alpha.unsqueeze(-1) + lattice.local_scores(step, table[None])).max(1)
        following, shift = lattice.recentre(lattice.as_states(best, -math.inf))
        pointers = lattice.as_states(oldest, 0).flatten(1)
        return where_live(present, following, alpha), (pointers, torch.where(present, shift, 0))

    def backwards(state: Tensor, inputs: tuple[Tensor, Tensor]) -> Any:
        pointers, present = inputs
        oldest = pointers.gather(1, state[:, None])[:, 0]
        earlier = oldest if order == 1 else oldest * size + state // size
        return torch.where(present, earlier, state), torch.where(present, state % size, rows.IGNORE)

    alpha, (pointers, shifts) = _scan(forwards, lattice.start(live.shape[1], table), by_time, live)
    best, state = (alpha + lattice.stop_scores(table)).transpose(1, -1).flatten(1).max(1)
    if order == 2:
        state = state % size * size + state // size
    _, labels = _scan(backwards, state, pointers.flip(0), live.flip(0))
    best = best + shifts.sum(0) + peaks
    return torch.where(best.isfinite(), labels.flip(0), rows.IGNORE).flatten()[place], best
