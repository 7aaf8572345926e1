"""One time step of a chain in plain torch, for a whole batch and either order.

A state is the last one or two labels, with K for "before the start". `alpha` [B,*state] holds the log
weight of each state. An edge adds a label to a state; summing out the oldest label gives the next state.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from torchlinear.kernels.rows import column, widened


def start(batch: int, transitions: Tensor) -> Tensor:
    """Return alpha [B,*state] before the first token."""
    states = math.prod(transitions.shape[1:])
    is_start = torch.arange(states, device=transitions.device) == states - 1
    alpha = torch.where(is_start, 0.0, -math.inf).to(transitions.dtype)
    return alpha.reshape(transitions.shape[1:]).expand(batch, *transitions.shape[1:]).contiguous()


def local_scores(scores: Tensor, table: Tensor) -> Tensor:
    """Return [B,*state,K]: each edge's score, from one step's `scores` and the transitions `table` [B or 1,...]."""
    return widened(scores, table.dim()) + table[..., :-1]


def as_states(values: Tensor, fill: float) -> Tensor:
    """Give values per new label [...,K] their entry for the start, which no edge leads to."""
    return functional.pad(values, (0, 1), value=fill)


def where_live(live: Tensor, new: Tensor, old: Tensor | float) -> Tensor:
    """Take `new` [B,...] for the sequences that have a token at this step, and `old` for the others."""
    return torch.where(column(live, new.dim()), new, old)


def peak(values: Tensor, dim: int | tuple[int, ...]) -> Tensor:
    """Return the maximum along `dim`, kept, as a constant that is safe to subtract: 0 where all is -inf."""
    top = values.detach().amax(dim, keepdim=True)
    return torch.where(top == -math.inf, 0, top)


def normalise(values: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Return the log-sum-exp and the softmax along `dim`. Where all is -inf, they and their gradients hold no NaN."""
    shift = peak(values, dim)
    weights = (values - shift).exp()
    total = weights.sum(dim, keepdim=True)
    dead = total == 0
    total = torch.where(dead, 1, total)
    return torch.where(dead, -math.inf, total.log() + shift).squeeze(dim), weights / total


def recentre(alpha: Tensor) -> tuple[Tensor, Tensor]:
    """Subtract each sequence's best value from `alpha` [B,...], so that precision does not fall with length."""
    shift = peak(alpha, tuple(range(1, alpha.dim())))
    return alpha - shift, shift.flatten()


def advance(alpha: Tensor, local: Tensor) -> tuple[Tensor, Tensor]:
    """Return the next alpha, not yet recentred, and [B,*state,K]: P(oldest label | next state)."""
    total, posterior = normalise(alpha.unsqueeze(-1) + local, 1)
    return as_states(total, -math.inf), posterior


def stop_scores(transitions: Tensor) -> Tensor:
    """Return [*state]: the score of stopping. An empty sequence stops from the start state, for free."""
    return torch.where(start(1, transitions)[0] == 0, 0, transitions[..., -1])


def finish(alpha: Tensor, transitions: Tensor) -> tuple[Tensor, Tensor]:
    """Return what the last alpha adds to log Z [B], and the distribution of the last state [B,*state]."""
    total, last = normalise((alpha + stop_scores(transitions)).flatten(1), 1)
    return total, last.reshape(alpha.shape)


def retreat(occupancy: Tensor, posterior: Tensor) -> Tensor:
    """Return the edge marginals [B,*state,K] of a step, from the distribution of the state that it leads to."""
    # Dividing by a sum that is 1 but for rounding keeps the rounding from building up along the sequence.
    total = column(occupancy.detach().flatten(1).sum(1), occupancy.dim())
    return posterior * (occupancy / torch.where(total > 0, total, 1))[..., :-1].unsqueeze(1)


def onto_scores(edges: Tensor, dimensions: int) -> Tensor:
    """Sum edge values [B,*state,K] down to the shape of one step's scores, which have `dimensions` axes."""
    while edges.dim() > dimensions:
        edges = edges.sum(1)
    return edges
