"""A chain that is normalised at each token, as a MEMM is. Arguments are as in `reference`.

    p(y) = prod_t softmax(scores[t] + transitions[y_t-1])[y_t]

Stop weights play no part, but that a label which may never stop is left out of the last token's softmax. The functions
here, in plain torch, define the results. A back end may have a fused kernel of the same name: see `fused`.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from torchlinear.kernels import lattice, ops, rows
from torchlinear.kernels.log_matmul import log_matmul


def local_loss(
    scores: Tensor,
    transitions: Tensor,
    offsets: Tensor,
    mask: Tensor | None,
    labels: Tensor,
    weights: Tensor | None,
    length: int,
    reduction: str,
) -> Tensor:
    """Return the NLL of `labels` [N], weighted and reduced. A sequence whose loss is infinite has no gradient.

    A label out of range gives NaN on the CPU in eager mode, and elsewhere the error of `cross_entropy`.
    """
    live = rows.live_rows(scores, mask, labels)
    logits = local_logits(scores, transitions, offsets, live, labels)
    bad = live & ((labels < 0) | (labels >= scores.shape[-1])) & ops.readable(labels)
    labels = torch.where(live & ~bad, labels, 0)
    forbidden = live & (logits.detach().gather(1, labels[:, None])[:, 0] == -math.inf)
    terms = functional.cross_entropy(lattice.where_live(live & ~forbidden, logits, 0), labels, reduction="none")
    terms = torch.where(bad, math.nan, torch.where(forbidden, math.inf, torch.where(live, terms, 0)))
    losses = rows.sum_by_sequence(terms, offsets)
    factors = rows.shares(rows.live_counts(offsets, live), weights, reduction, losses.dtype)
    return rows.reduce(torch.where(losses == math.inf, math.inf, losses), factors, reduction)


def local_logits(scores: Tensor, transitions: Tensor, offsets: Tensor, live: Tensor, labels: Tensor) -> Tensor:
    """Return [N,K]: the input of each token's softmax, after the `labels` [N] before it, less the row's best score."""
    scores = _before_softmax(scores, transitions, live, rows.neighbours(offsets, live, 1)[1])
    return given_history(scores, transitions, offsets, live, labels)


def given_history(scores: Tensor, transitions: Tensor, offsets: Tensor, live: Tensor, labels: Tensor) -> Tensor:
    """Return [N,K]: each label's score and transition, after the `labels` [N] of the tokens before."""
    size = scores.shape[-1]
    history = rows.histories(labels.clamp(0, size - 1), offsets, live, size, transitions.dim() - 1)
    if scores.dim() == 3:
        scores = scores.gather(1, history[-1][:, None, None].expand(-1, 1, size))[:, 0]
    return scores + transitions[..., :-1].reshape(-1, size).index_select(0, rows.flat_index(history, size + 1))


def local_scores(scores: Tensor, transitions: Tensor, offsets: Tensor, mask: Tensor | None, length: int) -> Tensor:
    """Return the scores of an ordinary chain with these transitions and the same probabilities, so with log Z = 0.

    The normaliser of a history is subtracted from the score of the token before, which ends that history. At second
    order the result is paired. A live row with NaN or +inf gives NaN, and a dead row holds no meaning.
    """
    live = rows.live_rows(scores, mask)
    following, continues = rows.neighbours(offsets, live, 1)
    scores = _before_softmax(scores, transitions, live, continues)
    # A history that no label may follow is on no legal path, whatever is subtracted for it.
    normalisers = _normalisers(scores, transitions).nan_to_num(math.nan, math.inf, 0.0)
    folded = normalisers[following, ..., :-1].masked_fill_(rows.column(~continues, normalisers.dim()), 0)
    opening = torch.where(rows.neighbours(offsets, live, -1)[1], 0, normalisers.flatten(1)[:, -1])
    scores = scores - rows.column(opening, scores.dim())
    if scores.dim() != folded.dim():
        scores, folded = (part if part.dim() == 3 else part[:, None] for part in (scores, folded))
    return scores - folded


def _before_softmax(scores: Tensor, transitions: Tensor, live: Tensor, continues: Tensor) -> Tensor:
    """Return the scores less each row's best, with -inf at each last token for the labels that may not stop."""
    scores = lattice.where_live(live, scores.to(transitions.dtype), 0)
    scores = scores - lattice.peak(scores, tuple(range(1, scores.dim())))
    may_stop = transitions[..., :-1, -1] > -math.inf
    allowed = (continues | ~live)[:, None] | (may_stop if may_stop.dim() == 1 else may_stop.any(0))
    return scores + torch.where(allowed if scores.dim() == 2 else allowed[:, None], 0, -math.inf)


def _normalisers(scores: Tensor, transitions: Tensor) -> Tensor:
    """Return [N,K+1] or [N,K+1,K+1]: each token's log normaliser after every history."""
    table = transitions[..., :-1]
    if scores.dim() == 2:
        return torch.unflatten(log_matmul(scores, table.flatten(0, -2)), 1, table.shape[:-1])
    if table.dim() == 2:
        return lattice.normalise(scores + table, 2)[0]
    return torch.stack([log_matmul(part, table[:, previous]) for previous, part in enumerate(scores.unbind(1))], 2)
