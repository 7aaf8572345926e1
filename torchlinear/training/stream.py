"""One rank's batches, epoch after epoch, from a position that a checkpoint can hold.

Nothing is read ahead of training. The first epoch is counted and checksummed as it goes by. To resume, the epoch is
read again from the random state at its start, which gives the same order, and the batches that are done are skipped.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import torch

from torchlinear.training.batches import Batch, DataSize
from torchlinear.training.checkpoint import check_unchanged
from torchlinear.training.objective import Objective
from torchlinear.training.randomness import parts_of

Numbered = tuple[int, Batch]


class BatchStream:
    """Hands out the batches of the next step, `group_size` at a time.

    Attributes:
        epoch: how many epochs are complete.
        position: how many batches of this epoch have been used.
        waiting: the next step's batches, each with its number in the source; none at the end of an epoch.
        first_epoch: the size of what has been used of the first epoch, unless the objective has counted the data.
    """

    def __init__(self, objective: Objective, group_size: int, *, shuffle: bool) -> None:
        self.objective, self.group_size, self.shuffle = objective, group_size, shuffle
        self.epoch = self.position = 0
        self.waiting: list[Numbered] = []
        self.first_epoch = DataSize()
        self._items: Iterator[tuple[int, object]] | None = None
        self._first_random: Mapping[str, Any] | None = None
        self._epoch_random: Mapping[str, Any] | None = None

    def open(self) -> None:
        """Begin an epoch, unless one is under way."""
        if self._items is None:
            self._epoch_random = self.objective.randomness.state()
            self._first_random = self._first_random or self._epoch_random
            self._items = self._read(self.epoch)
            self.read_next()

    def take(self) -> list[Numbered]:
        """Use up the waiting batches."""
        self.position += len(self.waiting)
        if self.epoch == 0 and not self.objective.counted:
            for _, batch in self.waiting:
                self.first_epoch.add(batch, checksum=self.objective.checksum)
        return self.waiting

    def read_next(self) -> None:
        """Fill `waiting`."""
        items = islice(self._items or (), self.group_size)
        self.waiting = [(number, self.objective.read(item)) for number, item in items]

    def close(self) -> None:
        """End the epoch."""
        self.epoch, self.position, self._items, self._epoch_random = self.epoch + 1, 0, None, None

    def _read(self, epoch: int, skip: int = 0) -> Iterator[tuple[int, object]]:
        source = self.objective.source
        for holder in parts_of(source):
            if callable(set_epoch := getattr(holder, "set_epoch", None)):
                set_epoch(epoch)
        if isinstance(source, Sequence) and self.shuffle:
            return ((number, source[number]) for number in torch.randperm(len(source)).tolist()[skip:])
        return islice(_apart_from_dropout(enumerate(source), epoch), skip, None)

    def state_dict(self) -> dict[str, Any]:
        """Every rank's position. All ranks must call this."""
        own = [self.position, vars(self.first_epoch), self._first_random, self._epoch_random]
        return {"epoch": self.epoch, "ranks": self.objective.ranks.gather(own)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go to the position that `state_dict` gave, and refuse other data. This draws random numbers."""
        objective = self.objective
        self.epoch = state["epoch"]
        self.position, size, self._first_random, self._epoch_random = state["ranks"][objective.ranks.rank]
        self.first_epoch, found = DataSize(**size), DataSize()
        if not objective.counted and self._first_random is not None:
            objective.randomness.restore(self._first_random)
            self._items = self._read(0)
            for _, item in islice(self._items, None if self.epoch else self.position):
                found.add(objective.read(item), checksum=True)
        saved, present = (DataSize.summed(objective.ranks.gather(size)) for size in (self.first_epoch, found))
        check_unchanged({"data": vars(saved)}, {"data": vars(present)})
        if self._epoch_random is None:
            self._items = None
        elif self.epoch or objective.counted:
            objective.randomness.restore(self._epoch_random)
            self._items = self._read(self.epoch, skip=self.position)
        self.read_next()


def _apart_from_dropout(items: Iterator[tuple[int, object]], epoch: int) -> Iterator[tuple[int, object]]:
    """Give a source its own run of torch's random numbers after its first batch.

    One that shuffles or adds noise as it goes would otherwise take turns with dropout, and could not be read again.
    """
    yield from islice(items, 1)
    shared = torch.default_generator
    own = torch.Generator().manual_seed(hash((shared.initial_seed(), epoch)) % 2**63).get_state()
    while True:
        others = shared.get_state()
        shared.set_state(own)
        try:
            item = next(items, None)
        finally:
            own = shared.get_state()
            shared.set_state(others)
        if item is None:
            return
        yield item
