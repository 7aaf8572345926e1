"""A chain read from left to right, by its forward and backward messages alpha and beta (Rabiner 1989).

    p(state after token t)       ~ exp(alpha_t + beta_t)
    p(y_t | y_1 .. y_t-1, x)     ~ exp(scores[t, y_t] + transitions[y_t-1, y_t] + beta_t)

A state is the last one or two labels. All stays in log space, so what is improbable is still finite. The `scores` are
packed and centred, in the dtype of the transitions, with 0 in dead rows.
"""

import math

import torch
from torch import Tensor

from torchlinear.inference.layout import Layout
from torchlinear.kernels import lattice, rows
from torchlinear.kernels.messages import messages


def alphas(scores: Tensor, transitions: Tensor, layout: Layout) -> Tensor:
    """Return [N,*state]: the log weight of the paths that reach each state after each token, less a constant a row."""
    return messages(scores, transitions, layout.offsets, layout.mask, layout.length, False)


def betas(scores: Tensor, transitions: Tensor, layout: Layout) -> Tensor:
    """Return [N,*state]: the log weight of the ways on from each state after each token, less a constant a row."""
    return messages(scores, transitions, layout.offsets, layout.mask, layout.length, True)


def label_logits(scores: Tensor, transitions: Tensor, layout: Layout) -> Tensor:
    """Return [N,K]: log p(y_t = k), less a constant a row."""
    states = (alphas(scores, transitions, layout) + betas(scores, transitions, layout))[..., :-1]
    return states if states.dim() == 2 else lattice.normalise(states, 1)[0]


def looking_ahead(scores: Tensor, transitions: Tensor, layout: Layout) -> Tensor:
    """Return scores with the weight of the later tokens added, so that a softmax at each step gives the chain."""
    return add_scores(scores, betas(scores, transitions, layout)[..., :-1])


def step_log_probs(scores: Tensor, transitions: Tensor, layout: Layout) -> Tensor:
    """Return [N,*state,K]: log p(y_t = k | the state before t), for every state."""
    return log_softmax(lattice.local_scores(looking_ahead(scores, transitions, layout), transitions[None]))


def step_marginals(scores: Tensor, transitions: Tensor, layout: Layout) -> Tensor:
    """Return [N,*state,K]: p(the state before t, y_t = k). Dead rows hold no meaning."""
    previous, exists = rows.neighbours(layout.offsets, rows.live_rows(scores, layout.mask), -1)
    before = lattice.where_live(exists, alphas(scores, transitions, layout)[previous], lattice.start(1, transitions))
    steps = before[..., None] + lattice.local_scores(looking_ahead(scores, transitions, layout), transitions[None])
    return lattice.normalise(steps.flatten(1), 1)[1].view(steps.shape)


def add_scores(first: Tensor, second: Tensor) -> Tensor:
    """Add scores of which either or both may be [N,K], or have axes for earlier labels."""
    return rows.widened(first, second.dim()) + rows.widened(second, first.dim())


def log_softmax(logits: Tensor) -> Tensor:
    """Normalise the last axis. Entries of -inf stay so, even if all are, and pass on no gradient."""
    logits = logits - lattice.peak(logits, -1)
    return torch.where(logits == -math.inf, -math.inf, logits - lattice.normalise(logits, -1)[0][..., None])
