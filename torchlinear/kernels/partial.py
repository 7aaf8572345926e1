"""The loss of partial labels (Tsuboi et al. 2008): log Z less the log Z of the paths that they allow.

The function here defines the result. A back end may have a fused kernel of the same name: see `fused`.
"""

import math

import torch
from torch import Tensor

from torchlinear.kernels import lattice, ops, rows


def partial_loss(
    scores: Tensor,
    transitions: Tensor,
    offsets: Tensor,
    mask: Tensor | None,
    allowed: Tensor,
    weights: Tensor | None,
    length: int,
    reduction: str,
) -> Tensor:
    """Return the NLL of all the paths within bool `allowed` [N,K], weighted and reduced.

    A sequence that has no such path has an infinite loss and no gradient. The other arguments are as in `reference`.
    """
    live = rows.live_rows(scores, mask)
    scores = lattice.where_live(live, scores.to(transitions.dtype), 0)
    scores = scores - lattice.peak(scores, tuple(range(1, scores.dim())))
    restricted = torch.where(allowed if scores.dim() == 2 else allowed[:, None], scores, -math.inf)
    log_z, log_sum = (
        ops.forward_backward(part, transitions, offsets, mask, length)[0] for part in (scores, restricted)
    )
    losses = torch.where((log_sum == -math.inf) & ~log_z.isnan(), math.inf, log_z - log_sum)
    factors = rows.shares(rows.live_counts(offsets, live), weights, reduction, losses.dtype)
    return rows.reduce(losses - losses.detach().clamp(max=0), factors, reduction)
