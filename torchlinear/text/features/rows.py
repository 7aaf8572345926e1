"""Sparse rows of attributes: one row a token or example. N rows, B sentences."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from torchlinear.text.features.strings import offsets_of


@dataclass(frozen=True, eq=False)
class Rows:
    """A CSR matrix [N, num_attributes].

    Row i has the attributes ``indices[offsets[i]:offsets[i + 1]]``, with those `values`, or with 1 if there are none.
    An index may occur twice in a row, and then counts twice.

    Rows made for prediction may have `shared`, the offsets and indices of lists of attributes that many rows have, such
    as all those of one word. The index ``num_attributes + j`` then stands for list j. `flat` writes such rows out.
    """

    offsets: NDArray[np.int64]
    indices: NDArray[np.int32]
    values: NDArray[np.float32] | None
    num_attributes: int
    shared: tuple[NDArray[np.int64], NDArray[np.int32]] | None = None

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, rows: slice | NDArray[np.int64]) -> "Rows":
        """Some of the rows. A slice shares its entries with this matrix, and a list of numbers copies them."""
        entries: slice | NDArray[np.int64]
        if isinstance(rows, slice):
            bounds = self.offsets[rows.start : rows.stop + 1]
            offsets, entries = bounds - bounds[0], slice(bounds[0], bounds[-1])
        else:
            offsets, entries = gather_runs(self.offsets, rows)
        values = None if self.values is None else self.values[entries]
        return Rows(offsets, self.indices[entries], values, self.num_attributes, self.shared)

    def flat(self) -> "Rows":
        """The same matrix with nothing shared."""
        if self.shared is None:
            return self
        (offsets, listed), is_list = self.shared, self.indices >= self.num_attributes
        # After the shared lists, each entry is a list of its own.
        pool = np.concatenate([offsets, np.arange(len(listed) + 1, len(listed) + len(self.indices) + 1)])
        own = np.arange(len(offsets) - 1, len(pool) - 1)
        bounds, entries = gather_runs(pool, np.where(is_list, self.indices - self.num_attributes, own))
        values = None if self.values is None else self.values.repeat(np.diff(bounds))
        return Rows(bounds[self.offsets], np.concatenate([listed, self.indices])[entries], values, self.num_attributes)

    def emptied(self, rows: NDArray[np.bool_]) -> "Rows":
        """This matrix with no entries in the rows that are flagged."""
        return replace(self[np.flatnonzero(~rows)], offsets=offsets_of(np.diff(self.offsets) * ~rows))

    def row_of_entries(self) -> NDArray[np.int64]:
        """The row that each entry of `indices` belongs to."""
        return np.repeat(np.arange(len(self)), np.diff(self.offsets))

    def to_mask(self, width: int) -> NDArray[np.bool_]:
        """Which entries exist: [N,width]."""
        mask = np.zeros((len(self), width), bool)
        mask[self.row_of_entries(), self.indices] = True
        return mask

    def renumbered(self, ids: NDArray[np.int32], num_attributes: int) -> "Rows":
        """These rows with each index i replaced by ``ids[i]``, or dropped where that is -1."""
        from torchlinear.text.features import loops

        offsets = np.empty(len(self.offsets), np.int64)
        indices = np.empty(len(self.indices), np.int32)
        loops.renumber(self.offsets, self.indices, ids, offsets, indices)
        values = self.values
        if offsets[-1] < len(indices):
            indices.resize(offsets[-1], refcheck=False)
            values = None if values is None else values[ids[self.indices] >= 0]
        return Rows(offsets, indices, values, num_attributes)


@dataclass(frozen=True, eq=False)
class Encoded:
    """A chunk of sentences as arrays.

    `lengths` [B] counts each sentence's rows (1 for a classifier's example). `paired` holds the attributes whose
    weights depend on the previous label too, under ids of their own; it is None if the features have no such kind.
    """

    lengths: NDArray[np.int64]
    rows: Rows
    paired: Rows | None

    @property
    def columns(self) -> dict[str, Rows]:
        """`rows` under the name "features", and "paired" if there is such a matrix."""
        return {"features": self.rows} if self.paired is None else {"features": self.rows, "paired": self.paired}


def gather_runs(offsets: NDArray[np.int64], chosen: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The offsets of the chosen runs laid end to end, and the old position of each of their entries."""
    starts = offsets[chosen]
    lengths = offsets[chosen + 1] - starts
    packed = offsets_of(lengths)
    return packed, np.repeat(starts - packed[:-1], lengths) + np.arange(packed[-1])


def stack_rows(parts: Sequence[Rows]) -> Rows:
    """The rows of all the parts, in order."""
    parts = [part.flat() for part in parts]
    values = None
    if any(part.values is not None for part in parts):
        values = np.concatenate(
            [np.ones(len(part.indices), np.float32) if part.values is None else part.values for part in parts]
        )
    offsets = offsets_of(np.concatenate([np.diff(part.offsets) for part in parts]))
    return Rows(offsets, np.concatenate([part.indices for part in parts]), values, parts[-1].num_attributes)


def merge_rows(parts: Sequence[Rows], num_rows: int, num_attributes: int) -> Rows:
    """Rows that hold, one after another, the entries that each of `parts` has in the same row."""
    if len(parts) == 1:
        return (
            parts[0] if parts[0].num_attributes == num_attributes else replace(parts[0], num_attributes=num_attributes)
        )
    from torchlinear.text.features import loops

    shared = next((part.shared for part in parts if part.shared is not None), None)
    parts = [part if part.shared is shared else part.flat() for part in parts]
    offsets = np.zeros(num_rows + 1, np.int64)
    for part in parts:
        offsets += part.offsets
    indices = np.empty(offsets[-1], np.int32)
    values = np.ones(offsets[-1], np.float32) if any(part.values is not None for part in parts) else None
    places = offsets[:-1].copy()
    for part in parts:
        lengths = part.offsets[1:] - part.offsets[:-1]
        loops.copy_runs(part.indices, part.offsets, indices, places, lengths)
        if part.values is not None and values is not None:
            loops.copy_runs(part.values, part.offsets, values, places, lengths)
        places += lengths
    return Rows(offsets, indices, values, num_attributes, shared)


def rows_from_lengths(
    lengths: Sequence[int], indices: NDArray[np.int32], values: NDArray[np.float32] | None, num_attributes: int
) -> Rows:
    """Rows that take their entries in turn from `indices` and `values`."""
    return Rows(offsets_of(np.array(lengths, np.int64)), indices, values, num_attributes)
