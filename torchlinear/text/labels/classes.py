"""The label codes of classifiers: one label an example, perhaps from a list of candidates. B examples."""

import re
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchlinear.text.chunks import Chunk
from torchlinear.text.errors import InputTypeError, quote
from torchlinear.text.features.rows import Rows, rows_from_lengths
from torchlinear.text.labels.code import LabelCode

_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,99}")


class Classes(LabelCode):
    """A state is the number of a label. Its name is the label as a string.

    Args:
        label_type: "int" or "bool" if the user's labels are of that type.
    """

    def __init__(self, names: Sequence[str] = (), label_type: str | None = None) -> None:
        super().__init__(names, order=0)
        self._type = label_type

    @property
    def labels(self) -> list[Any]:
        return self.names if self._type is None else list(map(self.label_of, self.names))

    def label_of(self, name: str) -> Any:
        """A name as the user's type of label, if it spells one."""
        if self._type == "int" and _WHOLE_NUMBER.fullmatch(name):
            return int(name)
        return {"True": True, "False": False}.get(name, name) if self._type == "bool" else name

    def choices(self, chunk: Chunk) -> list[Sequence[Any]]:
        """For each example, the label that each of its states stands for."""
        return [self.labels] * len(chunk.examples)

    def learn(self, chunk: Chunk) -> tuple[NDArray[np.int32], Rows | None]:
        for index, example in enumerate(chunk.examples):
            if (name := str(example.label)) in self._numbers:
                continue
            if isinstance(self.label_of(name), str) if self._type else not isinstance(example.label, str):
                cause = f"the label {quote(example.label)} is not of the type of the others, {self._type or 'str'}"
                raise chunk.error(cause, index, kind=InputTypeError)
        gold = self.number(str(example.label) for example in chunk.examples)
        candidates = [example.allowed or () for example in chunk.examples]
        if not any(candidates):
            return gold, None
        for index, (example, own) in enumerate(zip(chunk.examples, candidates)):
            if own and str(example.label) not in own:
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

    def decode(self, states: list[int], chunk: Chunk) -> list[Any]:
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
