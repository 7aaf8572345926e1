"""The losses of a chain, and of a softmax at each token. With token weights w and class weights c, all 1 by default:

    gold labels y       - sum_t w_t c[y_t] log p(y_t | y_1 .. y_t-1, x),  which with no weights is - log p(y | x)
    soft targets q      the mean of that over the legal paths, each with a probability in proportion to prod_t q[t, y_t]
    partial labels      - log of the summed probability of the paths that they allow
    max-margin          max_y' (score(y') + cost(y', y)) - score(y)

A path or label that is forbidden has an infinite loss.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from torchlinear.inference import arguments, diagnosis, stepwise
from torchlinear.inference.chain import Chain
from torchlinear.inference.layout import Layout
from torchlinear.inference.targets import Targets
from torchlinear.kernels import fused, lattice, ops, partial, rows


def nll(chain: Chain, labels: Tensor, reduction: str, weights: Tensor | None) -> Tensor:
    """Return the reduced negative log-likelihood of `labels` [N], where -100 is no token."""
    if weights is None or not (weights.requires_grad or ops.transformed()):
        return ops.forward_backward(*chain.kernel_inputs(), labels, weights, reduction)[0]
    live = rows.live_rows(labels, chain.layout.mask, labels)
    return reduced(ops.forward_backward(*chain.kernel_inputs(), labels)[0], chain.layout, live, reduction, weights)


def partial_nll(chain: Chain, allowed: Tensor, reduction: str, weights: Tensor | None) -> Tensor:
    """Return the reduced negative log-likelihood of all the paths that bool `allowed` [B,T,K] allows."""
    by_row = arguments.allowed_rows(allowed, chain.shape, chain.scores, chain.layout)
    loss = fused.loss(partial.partial_loss, *chain.kernel_inputs(), by_row, weights, reduction)
    if ops.readable(loss) and not math.isfinite(sum(loss.reshape(-1).tolist())):
        checked(loss, chain.restrict(allowed), None, weights)
        checked(loss, chain, None, weights)  # a bad score may belong to a label that is not allowed
    return loss


def soft_nll(chain: Chain, probabilities: Tensor, targets: Targets) -> Tensor:
    """Return [B]: the expected loss of a path that is drawn from `probabilities` [N,K], among the legal paths."""
    chain = chain.centred()
    possible = probabilities > 0
    target = chain._legal_paths(torch.where(possible, torch.where(possible, probabilities, 1).log(), -math.inf))
    log_sum, marginals, counts = ops.forward_backward(*target.kernel_inputs(), marginals=True)
    if targets.weighted:
        steps = stepwise.step_log_probs(chain.scores, chain.transitions, chain.layout)
        terms = stepwise.step_marginals(target.scores, target.transitions, chain.layout) * _finite(steps)
        by_token = torch.where(chain.live, -_weighted_sum(lattice.onto_scores(terms, 2), targets), 0)
        losses = rows.sum_by_sequence(by_token, chain.layout.offsets)
    else:
        losses = chain.log_partition() - chain._expected(marginals, counts, chain.scores, chain.transitions)
    illegal = log_sum == -math.inf
    if targets.gold is not None:  # smoothing must not hide an illegal gold path
        illegal = illegal | (chain.detach()._score(targets.gold) == -math.inf)
    return torch.where(illegal, math.inf, losses)


def hinge(chain: Chain, gold: Tensor) -> Tensor:
    """Return [B]: how far the best path scores above the path `gold` [N]. The costs are in the chain's scores."""
    best, total = ops.viterbi(*chain.kernel_inputs())
    terms = rows.path_terms(
        chain.scores, chain.transitions, chain.layout.offsets, chain.live, torch.stack([best.clamp(min=0), gold], 1)
    )
    illegal = rows.sum_by_sequence(terms[:, 1].detach(), chain.layout.offsets) == -math.inf
    gaps = rows.sum_by_sequence(terms[:, 0] - terms[:, 1], chain.layout.offsets).relu()
    return torch.where(total.isnan(), math.nan, torch.where(illegal, math.inf, gaps))


def token_losses(logits: Tensor, targets: Targets) -> Tensor:
    """Return [N]: the loss of a softmax over each row of `logits` [N,K], which hold any costs; 0 at dead rows."""
    live, gold, probabilities = targets.live, targets.gold, targets.probabilities
    logits = lattice.where_live(live, logits, 0)
    legal = logits != -math.inf
    forbidden = torch.zeros_like(live) if gold is None else ~legal.gather(1, gold[:, None])[:, 0]
    if probabilities is not None:
        shares = probabilities * legal
        total = shares.sum(1, keepdim=True)
        forbidden = forbidden | (total[:, 0] == 0)
        terms = shares / torch.where(total > 0, total, 1) * _finite(stepwise.log_softmax(logits))
        losses = -_weighted_sum(terms, targets)
    else:
        assert gold is not None
        logits = lattice.where_live(~forbidden, logits, 0)
        normalised = logits - logits.amax(1, keepdim=True) if targets.max_margin else logits.log_softmax(1)
        losses = -normalised.gather(1, gold[:, None])[:, 0] * targets.sizes(logits.dtype)
    return torch.where(live, torch.where(forbidden, math.inf, losses), 0)


def softmax_losses(logits: Tensor, labels: Tensor, live: Tensor) -> Tensor:
    """Return -log softmax(logits)[label] as [N]: 0 at dead rows, and inf with no gradient for a forbidden label."""
    labels = torch.where(live, labels, 0)
    forbidden = live & (logits.detach().gather(1, labels[:, None])[:, 0] == -math.inf)
    usable = live & ~forbidden
    if not (ops.readable(usable) and usable.all()):
        logits = lattice.where_live(usable, logits, 0)
    losses = functional.cross_entropy(logits, labels, reduction="none")
    return torch.where(forbidden, math.inf, torch.where(live, losses, 0))


def local_nll(logits: Tensor, chain: Chain, labels: Tensor, reduction: str, weights: Tensor | None) -> Tensor:
    """Return the reduced loss of a softmax over each row's `logits` [N,K], in the layout of `chain`."""
    live = rows.live_rows(labels, chain.layout.mask, labels)
    if ops.readable(labels):
        diagnosis.check_labels(labels, live, chain.layout, chain.num_labels)
    by_sequence = rows.sum_by_sequence(softmax_losses(logits, labels, live), chain.layout.offsets)
    return reduced(by_sequence, chain.layout, live, reduction, weights)


def reduced(losses: Tensor, layout: Layout, live: Tensor, reduction: str, weights: Tensor | None) -> Tensor:
    """Weigh and reduce `losses` [B]. `live` [N] is bool, or what each row counts for in a mean over tokens."""
    offsets = layout.offsets
    counts = rows.sum_by_sequence(live, offsets) if live.is_floating_point() else rows.live_counts(offsets, live)
    return rows.reduce(losses, rows.shares(counts, weights, reduction, losses.dtype), reduction)


def checked(loss: Tensor, chain: Chain, labels: Tensor | None, weights: Tensor | None = None) -> Tensor:
    """Return `loss`; but on the CPU in eager mode, if it is not finite, raise ValueError with the cause."""
    if ops.readable(loss) and not math.isfinite(sum(loss.tolist()) if loss.dim() else loss.item()):
        if weights is not None:  # a sequence of weight 0 cannot be the cause
            chain = chain.masked((weights != 0)[rows.owners(chain.layout.offsets, chain.scores.shape[0])])
        chain.check(labels)
    return loss


def _finite(log_probs: Tensor) -> Tensor:
    return torch.where(log_probs == -math.inf, 0, log_probs)


def _weighted_sum(terms: Tensor, targets: Targets) -> Tensor:
    """Sum `terms` [N,K] over the labels, with the class weights and the token weights."""
    sums = (terms if targets.class_weights is None else terms * targets.class_weights).sum(1)
    return sums if targets.token_weights is None else sums * targets.token_weights
