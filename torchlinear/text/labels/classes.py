"""The label codes of classifiers: one label an example, perhaps from a list of candidates. B examples."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from torchlinear.text.chunks import Chunk
from torchlinear.text.errors import quote
from torchlinear.text.features.rows import Rows, rows_from_lengths
from torchlinear.text.labels.code import LabelCode


class Classes(LabelCode):
    """A state is the number of a label."""

    def __init__(self, names: Sequence[str] = ()) -> None:
        super().__init__(names, order=0)

    def choices(self, chunk: Chunk) -> list[Sequence[str]]:
        """For each example, the label that each of its states stands for."""
        return [self.names] * len(chunk.examples)

    def learn(self, chunk: Chunk) -> tuple[NDArray[np.int32], Rows | None]:
        gold = self.number(example.label for example in chunk.examples)
        candidates = [example.allowed or () for example in chunk.examples]
        if not any(candidates):
            return gold, None
        for index, (example, own) in enumerate(zip(chunk.examples, candidates)):
            if own and example.label not in own:
                raise chunk.error(f"the label {quote(example.label)} is not among its candidates", index)
        numbers = self.number(chain.from_iterable(candidates))
        return gold, rows_from_lengths(list(map(len, candidates)), numbers, None, len(self.names))

    def allowed_states(self, chunk: Chunk, default: NDArray[np.bool_] | None) -> NDArray[np.bool_] | None:
        if not any(example.allowed for example in chunk.examples):
            return default
        allowed = np.zeros((len(chunk.examples), len(self.names)), bool)
        for index, example in enumerate(chunk.examples):
            if unknown := [name for name in example.allowed or () if name not in self._numbers]:
                raise chunk.error(
                    f"training never met the candidate {quote(unknown[0])}; "
                    "only a classifier with joint_features can score new labels",
                    index,
                )
            allowed[index, [self._numbers[name] for name in example.allowed or self.names]] = True
        return allowed

    def decode(self, states: list[int], chunk: Chunk) -> list[str]:
        return [labels[state] for labels, state in zip(self.choices(chunk), states)]


class Candidates(Classes):
    """A state is a place in the example's own list of candidates, which training need not have met.

    Where an example has no such list, every label is a candidate.
    """

    def choices(self, chunk: Chunk) -> list[Sequence[str]]:
        return [list(example.allowed) if example.allowed else self.names for example in chunk.examples]

    def learn(self, chunk: Chunk) -> tuple[NDArray[np.int32], Rows]:
        super().learn(chunk)
        choices = self.choices(chunk)
        gold = [labels.index(example.label) for labels, example in zip(choices, chunk.examples)]
        allowed = self.allowed_states(chunk, None)
        places = allowed.nonzero()[1].astype(np.int32)
        return np.array(gold, np.int32), rows_from_lengths(list(map(len, choices)), places, None, allowed.shape[1])

    def allowed_states(self, chunk: Chunk, default: NDArray[np.bool_] | None) -> NDArray[np.bool_]:
        counts = np.array(list(map(len, self.choices(chunk))))
        return np.arange(counts.max()) < counts[:, None]
