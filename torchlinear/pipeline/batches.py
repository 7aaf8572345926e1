"""From the blocks of an encoded corpus to the batches that a Trainer reads."""

from collections.abc import Iterator, Sequence
from typing import overload

import numpy as np
import torch

from torchlinear.inference.layout import Layout
from torchlinear.models.encoders import WithMargins
from torchlinear.networks.grouping import by_length
from torchlinear.pipeline.blocks import Array, Block
from torchlinear.pipeline.dataset import Origins
from torchlinear.pipeline.parts import Parts
from torchlinear.text.features.rows import Rows
from torchlinear.text.features.strings import offsets_of
from torchlinear.training.batches import Batch

# A batch of full-batch training holds about this many scores, and at most this many features.
BATCH_SCORES = 1 << 23
BATCH_ENTRIES = 1 << 23
# A network's mini-batch has fewer sequences if they take more positions than this, to bound its memory.
_LONG = 256


def shard(blocks: Sequence[Block], rank: int, ranks: int) -> list[Block]:
    """The consecutive sequences that fall to one rank when the tokens are shared out evenly. There may be none."""
    if ranks == 1:
        return list(blocks)
    total = sum(len(block.labels) for block in blocks)
    share, before = [], 0
    for block in blocks:
        middles = 2 * (before + offsets_of(block.lengths)[:-1]) + block.lengths
        owners = np.minimum(middles * ranks // (2 * total), ranks - 1)
        start, stop = np.searchsorted(owners, [rank, rank + 1])
        if start < stop:
            share.append(block[start:stop])
        before += len(block.labels)
    return share


class Batches(Sequence[Batch]):
    """The batches of some blocks.

    Args:
        first: the number in the corpus of the blocks' first sequence.
        batch_size: the sequences of a batch, which are drawn from all the blocks in an order that `seed` fixes, or
            for a network by their length. With None, a batch is a large run of consecutive sequences.
        in_memory: build the batches once and keep them on the model's device. Otherwise each is built when it is
            used, so that nothing but the blocks takes memory.
        margins: [K,O], by how much the parts of each gold state are lowered.
    """

    def __init__(
        self,
        parts: Parts,
        blocks: Sequence[Block],
        origins: Origins,
        *,
        first: int = 0,
        batch_size: int | None = None,
        seed: int = 0,
        in_memory: bool = False,
        margins: Array | None = None,
    ) -> None:
        self._margins = None if margins is None else torch.from_numpy(margins)
        self._parts, self._blocks, self._origins, self._first = parts, blocks, origins, first
        self._lengths = np.concatenate([np.zeros(0, np.int64), *(block.lengths for block in blocks)])
        self._block_starts = offsets_of(np.array([len(block.lengths) for block in blocks], np.int64))
        count = len(self._lengths)
        entries = np.concatenate([np.zeros(0), *(block.entries() for block in blocks)])
        # The share of a full batch that each sequence fills.
        width = parts.head.scores_in_training(parts.encoding)
        costs = np.maximum(self._lengths * (width / BATCH_SCORES), entries / BATCH_ENTRIES)
        # A classifier's examples often come sorted by label, and online solvers shuffle only within a batch.
        self._shuffled = batch_size is not None or (not origins.sequences and in_memory and costs.sum() > 1)
        self._order = np.random.default_rng(seed).permutation(count) if self._shuffled else np.arange(count)
        if batch_size is None:
            marks = np.linspace(0, costs.sum(), int(costs.sum()) + 2)[1:-1]
            self._bounds = np.unique([0, *np.searchsorted(costs[self._order].cumsum(), marks), count])
        elif sizes := [size for block in blocks if (size := parts.encoding.padded_sizes(block)) is not None]:
            groups = by_length(np.concatenate(sizes)[self._order], batch_size * _LONG, batch_size)
            self._order = self._order[np.concatenate(groups)]
            self._bounds = offsets_of(np.array(list(map(len, groups)), np.int64))
        else:
            self._bounds = np.append(np.arange(0, count, batch_size), count)
        self._built: list[Batch] | None = None
        if in_memory:
            self._built, self._blocks = [batch.to(parts.device) for batch in self], ()

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __iter__(self) -> Iterator[Batch]:
        return map(self.__getitem__, range(len(self)))

    @overload
    def __getitem__(self, number: int) -> Batch: ...
    @overload
    def __getitem__(self, number: slice) -> list[Batch]: ...
    def __getitem__(self, number: int | slice) -> Batch | list[Batch]:
        if self._built is not None:
            return self._built[number]
        if isinstance(number, slice):
            return [self[at] for at in range(len(self))[number]]
        chosen = self._members(range(len(self))[number])
        homes = np.searchsorted(self._block_starts, chosen, side="right") - 1
        pieces = []
        for home in np.unique(homes):
            block, local = self._blocks[home], chosen[homes == home] - self._block_starts[home]
            pieces.append(block[local] if self._shuffled else block[local[0] : local[-1] + 1])
        return self._collate(Block.join(pieces))

    def origin(self, number: int, row: int) -> str:
        """Where in the corpus a row of a batch comes from, for the Trainer's error messages."""
        chosen = self._members(number)
        if not self._parts.head.chained:
            chosen = np.repeat(chosen, self._lengths[chosen])
        return self._origins.error("", self._first + int(chosen[row])).place

    def _members(self, number: int) -> Array:
        return np.sort(self._order[self._bounds[number] : self._bounds[number + 1]])

    def _collate(self, block: Block) -> Batch:
        encoding = self._parts.encoding
        mask: Layout | torch.Tensor | None = None
        inputs, labels = encoding.collate(block.columns, block.lengths), torch.from_numpy(block.labels.astype(np.int64))
        if self._margins is not None:
            inputs = WithMargins(inputs, labels, self._margins)
        if self._parts.head.chained:
            mask, weights = Layout.from_lengths(torch.from_numpy(block.lengths)), block.weights
            labels = labels if block.allowed is None else _flags(block.allowed, len(encoding.code.state_names))
        else:
            weights = block.token_weights
            mask = None if block.allowed is None else _flags(block.allowed, encoding.num_outputs)
        return Batch(inputs, labels, mask, None if weights is None else torch.from_numpy(weights))


def _flags(allowed: Rows, width: int) -> torch.Tensor:
    """Bool [N,width], in which an empty row allows all."""
    flags = allowed.to_mask(width)
    return torch.from_numpy(flags | ~flags.any(1, keepdims=True))
