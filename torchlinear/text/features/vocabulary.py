"""Attribute names and their ids, with no Python object per name.

Names are told apart by 64-bit keys. Among n names, two share one with a probability of about n^2 / 2^65: one in
37 million for a million names.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchlinear.text.features.strings import Strings

MAX_ATTRIBUTES = 2**31 - 1


class Vocabulary:
    """Numbers names from 0, in the order they are first added. `find` is thread-safe.

    Attributes:
        table: the keys and their ids, as `loops.probe` reads them.
    """

    def __init__(self, names: Strings | None = None) -> None:
        self._parts: list[Strings] = []
        self._size = 0
        self.table = np.zeros((16, 2), np.int64)
        if names is not None and len(names):
            self._rehash(len(names))
            self.add(names)

    def __len__(self) -> int:
        return self._size

    def __reduce__(self) -> tuple[Any, ...]:
        return Vocabulary, (self.names,)

    @property
    def names(self) -> Strings:
        """All the names, by id."""
        if len(self._parts) > 1:
            self._parts = [Strings.concatenate(self._parts)]
        return self._parts[0] if self._parts else Strings.pack([])

    def find(self, names: Strings) -> NDArray[np.int32]:
        """The id of each name, or -1."""
        from torchlinear.text.features import loops

        keys = names.keys()
        ids = np.empty(len(keys), np.int32)
        loops.probe(self.table, keys, ids, self._size, -1, keys)
        return ids

    def add(self, names: Strings) -> NDArray[np.int32]:
        """The id of each name, numbering those that are new."""
        from torchlinear.text.features import loops

        keys = names.keys()
        ids = np.empty(len(keys), np.int32)
        firsts = np.empty(len(keys), np.int64)
        done = 0
        while True:
            room = min(len(self.table) // 2, MAX_ATTRIBUTES) - self._size
            read, added = loops.probe(self.table, keys[done:], ids[done:], self._size, room, firsts)
            if added:
                self._parts.append(names if added == len(names) else names.select(firsts[:added] + done))
            self._size += added
            done += read
            if done == len(keys):
                return ids
            if self._size == MAX_ATTRIBUTES:
                raise ValueError(f"more than {MAX_ATTRIBUTES:,} attributes; set hash_size to hash them")
            self._rehash(max(2 * self._size, len(keys) // 8))

    def _rehash(self, size: int) -> None:
        """Make room for `size` names in a table that stays half empty."""
        from torchlinear.text.features import loops

        filled = self.table[self.table[:, 1] != 0]
        keys = np.empty(self._size, np.int64)
        keys[filled[:, 1] - 1] = filled[:, 0]
        self.table = np.zeros((1 << (2 * size - 1).bit_length(), 2), np.int64)
        loops.probe(self.table, keys, np.empty(len(keys), np.int32), 0, len(keys), np.empty_like(keys))
