"""Running a network on many sequences in groups of like length, so that little of its work is padding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchlinear.text.features.rows import gather_runs
from torchlinear.text.features.strings import offsets_of

Integers = NDArray[np.int64]


class Group(Protocol):
    """A network's input for some sequences."""

    def to(self, device: torch.device | str) -> Self:
        """Return it on `device`."""


@dataclass(frozen=True)
class Groups:
    """Sequences in groups. The network's rows for all groups, end to end and indexed by `order` [N], are in order."""

    groups: Sequence[Group]
    order: Tensor

    @classmethod
    def of(cls, sizes: Integers, lengths: Integers, most: int, collate: Callable[[Integers], Group]) -> Self:
        """Group sequences that take `sizes` [B] positions and give `lengths` [B] rows. Those with none are left out."""
        live = np.flatnonzero(lengths)
        members = [live[group] for group in by_length(sizes[live], most)]
        places = gather_runs(offsets_of(lengths), np.concatenate([live[:0], *members]))[1]
        return cls([collate(numbers) for numbers in members], torch.from_numpy(places.argsort(kind="stable")))

    def to(self, device: torch.device | str) -> "Groups":
        """Return the groups on `device`."""
        return Groups([group.to(device) for group in self.groups], self.order.to(device))


def by_length(sizes: Integers, most_positions: int, most_sequences: int | None = None) -> list[Integers]:
    """Group the numbers of sequences of these `sizes` [B], the longest first.

    A group has at most `most_positions` with its padding, unless it is a single sequence.
    """
    order, groups, first = np.argsort(-sizes, kind="stable"), [], 0
    while first < len(order):
        count = max(1, min(most_positions // max(1, int(sizes[order[first]])), most_sequences or len(order)))
        groups.append(order[first : first + count])
        first += count
    return groups


def positions_at_once(device: torch.device) -> int:
    """The size of a group. A CPU is quickest while the states fit its cache, and an accelerator needs more work."""
    return 1024 if device.type == "cpu" else 8192
