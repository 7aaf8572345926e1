"""What every label code does. K names, S states, L labels, N tokens.

The user reads and writes *labels*. A code writes them as *names*, which are the labels themselves unless the model
learns them in another form. The model knows only *states*, which number the names. An encoding gives a score for each
of O *outputs*. These are the names, unless those have parts: then a name's score is the sum of its parts' scores.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchlinear.text.chunks import Chunk
from torchlinear.text.examples import Example
from torchlinear.text.features.rows import Rows, rows_from_lengths

MAX_LABELS = 100_000
MAX_TRANSITIONS = 1 << 26


class LabelCode(ABC):
    """Turns labels into states and back. It grows during training, and after `finish` it is only read.

    Args:
        names: those that a trained model already has.
        order: how many previous labels the model sees, which limits the number of names; 0 for a classifier.

    Attributes:
        data_scheme: the span scheme of the user's labels, or None if they are not spans.
        parts_of: gives the parts of a name, if names share weights through their parts.
        renumbered: if `finish` merged some states, the new number of each that `learn` gave.
    """

    data_scheme: str | None = None
    parts_of: Callable[[str], Sequence[str]] | None = None
    renumbered: NDArray[np.int32] | None = None

    def __init__(self, names: Sequence[str], order: int) -> None:
        self.order = order
        self.names: list[str] = []
        self._numbers: dict[str, int] = {}
        self.number(names)

    @property
    def labels(self) -> list[str]:
        """The L labels that can be predicted."""
        return self.names

    @property
    def state_names(self) -> list[str]:
        """The name of each of the S states."""
        return self.names

    @property
    def outputs(self) -> list[str]:
        """The name of each of the O outputs. Further training only adds to the end of it."""
        return self.names if self.parts_of is None else _parts(self.parts_of, tuple(self.names))[0]

    @property
    def name_parts(self) -> Rows | None:
        """The outputs of each name, as K rows; None if the outputs are the names."""
        return None if self.parts_of is None else _parts(self.parts_of, tuple(self.names))[1]

    def outputs_of(self, number: int) -> list[int]:
        """The outputs whose scores add up to that of the name of this number."""
        return [number] if (rows := self.name_parts) is None else list(map(int, rows[number : number + 1].indices))

    def sums(self) -> NDArray[np.float32] | None:
        """The table [O,K] that takes the scores of the outputs to those of the names, if they differ."""
        if (rows := self.name_parts) is None:
            return None
        table = np.zeros((rows.num_attributes, len(rows)), np.float32)
        np.add.at(table, (rows.indices, rows.row_of_entries()), 1)
        return table

    def word_classes(self, example: Example) -> Sequence[str]:
        """For each token of a labelled sentence, what is counted towards the usual labels of its word."""
        labels: Sequence[str] = example.label
        return labels

    def number(self, names: Iterable[str]) -> NDArray[np.int32]:
        """The number of each name. New names are added, in the order in which they come."""
        names = list(names)
        new = [str(name) for name in dict.fromkeys(names) if name not in self._numbers]
        self._check_count(len(self.names) + len(new))
        self._numbers.update({name: number for number, name in enumerate(new, len(self.names))})
        self.names.extend(new)
        return np.fromiter(map(self._numbers.__getitem__, names), np.int32, len(names))

    @abstractmethod
    def learn(self, chunk: Chunk) -> tuple[NDArray[np.int32], Rows | None]:
        """The gold state [N] of each token, and the states that each may choose from, if not all."""

    def finish(self) -> None:  # noqa: B027
        """Settle what depends on all the training data."""

    @abstractmethod
    def allowed_states(self, chunk: Chunk, default: NDArray[np.bool_] | None) -> NDArray[np.bool_] | None:
        """The states [N,S] that pins or candidates leave each token, and `default` elsewhere. None allows all."""

    @abstractmethod
    def decode(self, states: list[int], chunk: Chunk) -> list[Any]:
        """The answer for each example, from the state of each token [N]."""

    def _check_count(self, count: int) -> None:
        check_label_count(count, self.order)


@lru_cache(maxsize=8)
def _parts(parts_of: Callable[[str], Sequence[str]], names: tuple[str, ...]) -> tuple[list[str], Rows]:
    own = list(map(parts_of, names))
    numbers = {part: number for number, part in enumerate(dict.fromkeys(chain.from_iterable(own)))}
    if len(numbers) * len(names) > 2 * MAX_TRANSITIONS:
        raise ValueError(f"{len(names):,} labels with {len(numbers):,} parts are too many; check the labels")
    indices = np.array([numbers[part] for part in chain.from_iterable(own)], np.int32)
    return list(numbers), rows_from_lengths(list(map(len, own)), indices, None, len(numbers))


def check_label_count(count: int, order: int) -> None:
    """Refuse more labels than a classifier (order 0) or a chain of this order can hold."""
    limit = min(MAX_LABELS, math.floor(MAX_TRANSITIONS ** (1 / (order + 1)) + 1e-9) - 1)
    if count > limit:
        model = f"a tagger of order {order}" if order else "a classifier"
        raise ValueError(f"{model} takes at most {limit:,} labels, got {count:,}; check that these are the labels")
