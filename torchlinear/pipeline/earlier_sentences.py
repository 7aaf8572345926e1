"""What the non-Markov CRF knows of the earlier sentences of a document: the label that each name last got there.

A document is decoded a sentence at a time, and each sentence sees the best labels of those before it. In training it
sees their gold labels. N tokens.
"""

from collections.abc import Callable
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from torchlinear.inference.layout import Layout
from torchlinear.kernels import rows
from torchlinear.pipeline.blocks import Array
from torchlinear.text.chunks import Chunk


def earlier_rows(chunk: Chunk, keys: Array) -> Array:
    """For each of `keys` [N], the last row with the same key in an earlier sentence of its document, or -1."""
    own, found, latest = keys.tolist(), list[int](), dict[int, int]()
    for index, (first, end) in enumerate(pairwise(chunk.offsets)):
        if index and not chunk.examples[index].continues(chunk.examples[index - 1]):
            latest.clear()
        found += [latest.get(key, -1) for key in own[first:end]]
        latest.update((key, row) for row, key in enumerate(own[first:end], first) if key >= 0)
    return np.array(found, np.int32)


def earlier_labels(decode: Callable[[Tensor, Layout], Tensor], earlier: Tensor, layout: Layout) -> Tensor:
    """The predicted labels [N] of the `earlier` rows, or -1. `decode` gives the best labels [N], given such labels.

    All sentences are decoded together, and then again those for which an earlier label has changed. A sentence is
    right once all before it are, so this ends in the answer of one sentence at a time, and usually in a few rounds.
    """
    known, labels = torch.full_like(earlier, -1), earlier.new_full((len(earlier) + 1,), -1)
    owners = rows.owners(layout.offsets, len(earlier))
    stale = torch.full_like(owners, bool((earlier >= 0).any()), dtype=torch.bool)
    while stale.any():
        labels[:-1] = torch.where(stale, decode(known, Layout(layout.offsets, layout.length, stale)), labels[:-1])
        stale = torch.isin(owners, owners[labels[earlier] != known])
        known = labels[earlier]
    return known
