"""The sparse product and its transpose in plain torch: for any device, with no host sync.

    product     scores[n, o]   = sum over entries e of row n of values[e] * weight[indices[e], o]
    transposed  gradient[a, o] = sum over entries e with indices[e] = a of values[e] * scores[row of e, o]

N rows, E entries, A attributes, O outputs, P pairs. Without pairs the weight is the table [A,O]. With them it is [P]:
attribute a has the weights pair_offsets[a] to pair_offsets[a+1], for the outputs that pair_outputs lists.

Both are sums of rows of a table, which add in a fixed order on CUDA too. Training repeats them on the same rows, so
given those rows' `memo` they keep what does not depend on the weights: the entries sorted by attribute, and a table.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag
from torch.utils.weak import WeakIdKeyDictionary

from torchlinear.kernels.rows import owners

# Outputs are taken a band of columns at a time, so that no temporary has many more elements than this.
_BAND_ELEMENTS = 1 << 26
# A GPU thread adds one bag's entries one after another, so an attribute's entries are first summed in runs this long.
_RUN = 256


class _Transpose(NamedTuple):
    """The entries in the order of their attributes, cut into R runs."""

    rows: Tensor  # [E]
    values: Tensor | None  # [E]
    run_starts: Tensor  # [R]
    runs: Tensor  # [R] 0, 1, 2, ...
    first_runs: Tensor  # [A]


class _Band(NamedTuple):
    """Where the listed pairs are in the table of some outputs."""

    cells: Tensor  # [P]; those outside the band share a last, spare cell, since their number is not on the host
    table: Tensor  # [A * width + 1], 0 where there is no pair


# By `pair_outputs`: all chunks of a corpus share one band, which lives as long as the encoder does.
_kept_bands = WeakIdKeyDictionary()


def product(
    weight: Tensor,
    offsets: Tensor,
    indices: Tensor,
    values: Tensor | None,
    pair_offsets: Tensor | None,
    pair_outputs: Tensor | None,
    num_attributes: int,
    num_outputs: int,
    *,
    memo: dict[str, Any] | None = None,
) -> Tensor:
    """Return the scores [N,O] of rows (offsets [N+1], indices [E], values [E]) under weight [A,O] or [P]."""
    if len(indices) == 0:
        return weight.new_zeros(len(offsets) - 1, num_outputs)

    def sum_rows(table: Tensor) -> Tensor:
        return embedding_bag(indices.long(), table, offsets[:-1], mode="sum", per_sample_weights=values)

    if pair_offsets is None or pair_outputs is None:
        return sum_rows(weight)
    bands = [
        sum_rows(band.table.scatter_(0, band.cells, weight)[:-1].view(num_attributes, width))
        for _, width, band in _pair_bands(weight, pair_offsets, pair_outputs, num_outputs, keep=memo is not None)
    ]
    return bands[0] if len(bands) == 1 else torch.cat(bands, dim=1)


def transposed(
    scores: Tensor,
    offsets: Tensor,
    indices: Tensor,
    values: Tensor | None,
    pair_offsets: Tensor | None,
    pair_outputs: Tensor | None,
    num_attributes: int,
    num_outputs: int,
    *,
    memo: dict[str, Any] | None = None,
    total: Tensor | None = None,
) -> Tensor:
    """Return the gradient, [A,O] or [P], of `sum(product(weight) * scores)`, added to `total` if that is given."""
    if total is None:
        total = scores.new_zeros((num_attributes, num_outputs) if pair_outputs is None else pair_outputs.shape)
    if len(indices) == 0:
        return total
    kept, key = {} if memo is None else memo, f"transpose in {scores.dtype}"
    if key not in kept:
        kept[key] = _transpose(offsets, indices, values, num_attributes)
    by = kept[key]

    def sum_attributes(first: int, width: int) -> Tensor:
        band = scores[:, first : first + width].contiguous()
        partial = embedding_bag(by.rows, band, by.run_starts, mode="sum", per_sample_weights=by.values)
        return embedding_bag(by.runs, partial, by.first_runs, mode="sum")

    if pair_offsets is None or pair_outputs is None:
        for first, width in _bands(num_outputs, num_attributes):
            total[:, first : first + width] += sum_attributes(first, width)
        return total
    for first, width, band in _pair_bands(scores, pair_offsets, pair_outputs, num_outputs, keep=memo is not None):
        sums = sum_attributes(first, width).view(-1)
        total += (sums if width == num_outputs else torch.nn.functional.pad(sums, (0, 1)))[band.cells]
    return total


def _transpose(offsets: Tensor, indices: Tensor, values: Tensor | None, num_attributes: int) -> _Transpose:
    attributes, order = indices.sort(stable=True)
    starts = torch.searchsorted(attributes, torch.arange(num_attributes, dtype=indices.dtype, device=indices.device))
    run_starts = torch.cat([starts, torch.arange(0, len(indices), _RUN, device=indices.device)]).sort().values
    runs = torch.arange(len(run_starts), device=indices.device)
    rows, values = owners(offsets, len(indices))[order], None if values is None else values[order]
    return _Transpose(rows, values, run_starts, runs, torch.searchsorted(run_starts, starts))


def _pair_bands(
    like: Tensor, pair_offsets: Tensor, pair_outputs: Tensor, num_outputs: int, *, keep: bool
) -> Iterator[tuple[int, int, _Band]]:
    """Each band with its first output and width. If one holds all the outputs, `keep` keeps it for the next call."""
    height = len(pair_offsets) - 1
    for first, width in _bands(num_outputs, height):
        key = None
        if keep and width == num_outputs and not (pair_offsets.is_inference() or pair_outputs.is_inference()):
            key = like.dtype, width, id(pair_offsets), pair_offsets._version, pair_outputs._version
        # Taking the band out while it is in use keeps two threads from writing to one table.
        kept_key, band = (None, None) if key is None else _kept_bands.pop(pair_outputs, (None, None))
        if band is None or kept_key != key:
            inside = (pair_outputs >= first) & (pair_outputs < first + width)
            cells = owners(pair_offsets, len(pair_outputs)) * width + (pair_outputs - first)
            band = _Band(torch.where(inside, cells, height * width), like.new_zeros(height * width + 1))
        yield first, width, band
        if key is not None:
            _kept_bands[pair_outputs] = key, band


def _bands(num_outputs: int, height: int) -> Iterator[tuple[int, int]]:
    step = max(1, _BAND_ELEMENTS // max(1, height))
    for first in range(0, num_outputs, step):
        yield first, min(step, num_outputs - first)
