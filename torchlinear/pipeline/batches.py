"""From the blocks of an encoded corpus to the batches that a Trainer reads."""

from collections.abc import Iterator, Sequence
from typing import Any, overload

import numpy as np
import torch

from torchlinear.inference.layout import Layout
from torchlinear.pipeline.adapter import Adapter
from torchlinear.pipeline.blocks import Array, Block
from torchlinear.text.features.strings import offsets_of
from torchlinear.training.batches import Batch

# A chunk of full-batch training holds about this many scores, and at most this many features.
CHUNK_SCORES = 1 << 23
CHUNK_ENTRIES = 1 << 23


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
            share.append(block.cut(int(start), int(stop)))
        before += len(block.labels)
    return share


class Batches(Sequence[Batch]):
    """The batches of some blocks, the first of whose sentences or examples is number `first` in the corpus.

    With `batch_size` sequences to a batch, they are drawn from all the blocks in an order that `seed` fixes. Without,
    a batch is a large run of consecutive sequences. Batches are built once and kept on the device `hold_on`; with
    None they are built at each use, so that nothing but the blocks takes memory.
    """

    def __init__(
        self,
        adapter: Adapter,
        blocks: Sequence[Block],
        *,
        sequences: bool,
        batch_size: int | None,
        seed: int,
        first: int = 0,
        hold_on: torch.device | None = None,
    ) -> None:
        self._adapter, self._blocks, self._sequences, self._first = adapter, blocks, sequences, first
        self._lengths = np.concatenate([np.zeros(0, np.int64), *(block.lengths for block in blocks)])
        self._firsts = offsets_of(np.array([len(block.lengths) for block in blocks], np.int64))
        count, width = len(self._lengths), adapter.scores_per_token()
        costs = np.concatenate([np.zeros(0), *(_costs(block, width) for block in blocks)])
        # Examples often come sorted by label, and online solvers shuffle only within a batch.
        self._shuffled = batch_size is not None or (not sequences and hold_on is not None and costs.sum() > 1)
        self._order = np.random.default_rng(seed).permutation(count) if self._shuffled else np.arange(count)
        if batch_size is None:
            marks = np.linspace(0, costs.sum(), int(costs.sum()) + 2)[1:-1]
            self._bounds = np.unique([0, *np.searchsorted(costs[self._order].cumsum(), marks), count])
        else:
            self._bounds = np.append(np.arange(0, count, batch_size), count)
        self._held: list[Batch] | None = None
        if hold_on is not None:
            self._held, self._blocks = [batch.to(hold_on) for batch in self], ()

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __iter__(self) -> Iterator[Batch]:
        return map(self.__getitem__, range(len(self)))

    @overload
    def __getitem__(self, number: int) -> Batch: ...
    @overload
    def __getitem__(self, number: slice) -> list[Batch]: ...
    def __getitem__(self, number: int | slice) -> Batch | list[Batch]:
        if self._held is not None:
            return self._held[number]
        if isinstance(number, slice):
            return [self[at] for at in range(len(self))[number]]
        chosen = self._members(range(len(self))[number])
        homes = np.searchsorted(self._firsts, chosen, side="right") - 1
        parts = []
        for home in np.unique(homes):
            block, local = self._blocks[home], chosen[homes == home] - self._firsts[home]
            parts.append(block.take(local) if self._shuffled else block.cut(int(local[0]), int(local[-1]) + 1))
        return self._collate(Block.join(parts))

    def origin(self, number: int, row: int) -> str:
        """Where in the corpus a row of a batch comes from, for the Trainer's error messages."""
        chosen = self._members(number)
        if self._adapter.stateless:
            chosen = np.repeat(chosen, self._lengths[chosen])
        return f"{'sentence' if self._sequences else 'example'} {self._first + chosen[row]}"

    def _members(self, number: int) -> Array:
        return np.sort(self._order[self._bounds[number] : self._bounds[number + 1]])

    def _collate(self, block: Block) -> Batch:
        mask: Any = None
        weights = block.weights
        if self._sequences and not self._adapter.stateless:
            mask = Layout.from_lengths(torch.from_numpy(block.lengths))
        else:
            weights = None if weights is None else np.repeat(weights, block.lengths)
            if block.candidates is not None:
                mask = torch.from_numpy(block.candidates.to_mask(getattr(self._adapter.model, "num_labels")))  # noqa: B009
        labels = torch.from_numpy(block.labels.astype(np.int64))
        inputs = self._adapter.tensors(block.rows)
        return Batch(inputs, labels, mask, None if weights is None else torch.from_numpy(weights))


def _costs(block: Block, width: int) -> Array:
    """The share of a chunk that each sequence fills: [B]."""
    bounds = offsets_of(block.lengths)
    entries = sum(np.diff(rows.offsets[bounds]) for rows in block.rows)
    costs: Array = np.maximum(block.lengths * (width / CHUNK_SCORES), entries / CHUNK_ENTRIES)
    return costs
