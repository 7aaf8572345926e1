"""Index arithmetic on packed rows: who owns a row, and which live rows are its neighbours.

Nothing here reads a value on the host, so all of it runs on any device, compiles and exports.
"""

import torch
from torch import Tensor

IGNORE = -100
"""The label of a position that does not exist."""
WITHOUT_FLOAT64 = {"mps"}


def has_float64(device: torch.device) -> bool:
    """Whether tensors on `device` may be float64. Those of Apple's GPUs may not."""
    return device.type not in WITHOUT_FLOAT64


def live_rows(like: Tensor, mask: Tensor | None, labels: Tensor | None = None) -> Tensor:
    """Return bool [N]: the rows of `like` [N,...] that are neither masked nor labelled -100."""
    if labels is not None:
        return labels != IGNORE if mask is None else mask & (labels != IGNORE)
    return torch.ones(like.shape[0], dtype=torch.bool, device=like.device) if mask is None else mask


def owners(offsets: Tensor, rows: int) -> Tensor:
    """Return [N]: the sequence of each row, from `offsets` [B+1] that end at N; likewise each sparse entry's row."""
    ends = offsets[1:].long()
    return ends.new_zeros(rows + 1).scatter_add(0, ends, torch.ones_like(ends)).cumsum(0)[:rows]


def live_counts(offsets: Tensor, live: Tensor) -> Tensor:
    """Return [B]: the number of live rows in each sequence."""
    before = torch.cat([offsets.new_zeros(1), live.long().cumsum(0)])[offsets]
    return before[1:] - before[:-1]


def neighbours(offsets: Tensor, live: Tensor, step: int) -> tuple[Tensor, Tensor]:
    """Find, for each live row, the live row `step` places on in its sequence (back, if negative).

    Returns that row [N], which is a valid index in any case, and whether it exists [N].
    """
    rows = live.shape[0]
    before = torch.cat([offsets.new_zeros(1), live.long().cumsum(0)])
    rank = before[:-1]
    row_of_rank = offsets.new_zeros(rows + 1).scatter(
        0, torch.where(live, rank, rows), torch.arange(rows, device=live.device)
    )
    owner, wanted = owners(offsets, rows), rank + step
    exists = live & (wanted >= before[offsets][owner]) & (wanted < before[offsets][owner + 1])
    return row_of_rank[torch.where(exists, wanted, rows)], exists


def histories(labels: Tensor, offsets: Tensor, live: Tensor, num_labels: int, order: int) -> list[Tensor]:
    """Return the `order` labels before each row, each [N], earliest first; K stands for the start."""
    found = [neighbours(offsets, live, -back) for back in range(order, 0, -1)]
    return [torch.where(column(exists, labels.dim()), labels[row], num_labels) for row, exists in found]


def flat_index(labels: list[Tensor], size: int) -> Tensor:
    """Turn one index per axis into an index of the flattened table, whose axes all have `size` entries."""
    index = labels[0]
    for label in labels[1:]:
        index = index * size + label
    return index


def sum_by_sequence(values: Tensor, offsets: Tensor) -> Tensor:
    """Sum `values` [N,...] into [B,...], in float64 where the device has it."""
    wide = values.double() if has_float64(values.device) else values
    totals = wide.new_zeros(offsets.shape[0] - 1, *values.shape[1:]).index_add(
        0, owners(offsets, values.shape[0]), wide
    )
    return totals.to(values.dtype)


def spread(values: Tensor, offsets: Tensor, like: Tensor) -> Tensor:
    """Give each row of `like` [N,...] its sequence's entry of `values` [B], shaped to broadcast."""
    return column(values[owners(offsets, like.shape[0])], like.dim())


def column(values: Tensor, dimensions: int) -> Tensor:
    """Shape `values` [n] to broadcast along the first of `dimensions` axes."""
    return values.reshape(values.shape[0], *[1] * (dimensions - 1))


def widened(scores: Tensor, dimensions: int) -> Tensor:
    """Give `scores` [N,...,K] an axis of size 1 for each further earlier label, until they have `dimensions` axes."""
    while scores.dim() < dimensions:
        scores = scores.unsqueeze(1)
    return scores


def score_index(scores: Tensor, history: list[Tensor], labels: Tensor) -> Tensor:
    """Return where `labels` lie in their rows of `scores.flatten(1)`, after the labels `history`, earliest first."""
    if scores.dim() == 2:
        return labels
    return flat_index(history[2 - scores.dim() :], scores.shape[1]) * scores.shape[-1] + labels


def shares(counts: Tensor, weights: Tensor | None, reduction: str, dtype: torch.dtype) -> Tensor:
    """Return [B]: the factor of each sequence in a reduced loss, given its number of live rows."""
    factors = torch.ones_like(counts, dtype=dtype) if weights is None else weights
    if reduction in ("none", "sum"):
        return factors
    total = (factors * (counts > 0 if reduction == "mean" else counts)).sum()
    return factors / torch.where(total > 0, total, 1)


def reduce(values: Tensor, factors: Tensor, reduction: str) -> Tensor:
    """Weigh `values` [B] by `shares`. A factor of 0 removes even an infinite value."""
    weighted = factors * torch.where((factors == 0) & ~values.isfinite(), 0, values)
    return weighted if reduction == "none" else weighted.sum()


def path_terms(scores: Tensor, transitions: Tensor, offsets: Tensor, live: Tensor, labels: Tensor) -> Tensor:
    """Return what each row adds to the score of the path `labels` [N], or of S paths [N,S], the stop included."""
    num_labels, order = scores.shape[-1], transitions.dim() - 1
    paths = torch.where(live[:, None], labels[:, None] if labels.dim() == 1 else labels, 0)
    history = histories(paths, offsets, live, num_labels, order)
    emitted = scores.flatten(1).gather(1, score_index(scores, history, paths))
    moves = flat_index([*history, paths], num_labels + 1)
    stops = flat_index([*history[1:], paths], num_labels + 1) * (num_labels + 1) + num_labels
    moved, stopped = (transitions.reshape(-1).index_select(0, at.flatten()).view(at.shape) for at in (moves, stops))
    _, continues = neighbours(offsets, live, 1)
    terms = torch.where(live[:, None], emitted + moved + torch.where(continues[:, None], 0, stopped), 0)
    return terms.view(labels.shape)
