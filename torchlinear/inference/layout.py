"""Where the sequences of a batch lie among its rows."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

_WRAPPED_INTEGERS = (np.integer, Tensor)


@dataclass(frozen=True, eq=False)
class Layout:
    """Sequences packed end to end, with no padding. Pass one wherever a mask is taken.

    Scores are then [N,K] or [N,K+1,K], and labels, paths and marginals have N where they had B,T.
    `Layout.from_lengths` is the usual way to make one.

    Attributes:
        offsets: int64 [B+1], rising from 0 to N; sequence b is rows offsets[b] to offsets[b+1].
        length: at least the number of rows of the longest sequence.
        mask: bool [N], False at rows that do not exist; or None.
    """

    offsets: Tensor
    length: int
    mask: Tensor | None = None
    # N, once the offsets are known to be sound. It spares each later call a check, on a GPU ten launches.
    _rows: int | None = field(default=None, repr=False, kw_only=True)

    def __post_init__(self) -> None:
        if isinstance(self.length, _WRAPPED_INTEGERS):  # GPU kernels take only Python's own integers
            object.__setattr__(self, "length", int(self.length))

    @classmethod
    def from_lengths(cls, lengths: Iterable[int] | Tensor) -> "Layout":
        """Lay out sequences of these `lengths` [B], on the CPU."""
        sizes = lengths.tolist() if hasattr(lengths, "tolist") else list(lengths)
        offsets = torch.tensor([0, *itertools.accumulate(sizes)], device="cpu")
        if offsets.dtype != torch.long or min(sizes, default=0) < 0:
            raise ValueError("lengths must be whole numbers that are not negative")
        return cls(offsets, int(max(sizes, default=0)), _rows=int(offsets[-1]))

    def to(self, device: torch.device | str) -> "Layout":
        """Return this layout on `device`."""
        mask = None if self.mask is None else self.mask.to(device)
        return Layout(self.offsets.to(device), self.length, mask, _rows=self._rows)

    def __len__(self) -> int:
        return self.offsets.shape[0] - 1
