"""A sequence of feature dicts, flattened once."""

import sys
from array import array
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

from torchlinear.text.features.flattening import flat_entries
from torchlinear.text.streams import as_sentence


class ItemSequence:
    """The features of one sequence: for each token a dict, which may be nested, or a list of strings.

    They are checked and copied, and take less memory than dicts.
    """

    def __init__(self, pyseq: Iterable[Any]) -> None:
        names, values, self._bounds = flat_entries(as_sentence(items_of(pyseq)))
        self._names, self._values = list(map(sys.intern, names)), array("d", values)

    def items(self) -> list[dict[str, float]]:
        """For each token, the value of each attribute."""
        return [dict(zip(self._names[first:end], self._values[first:end])) for first, end in pairwise(self._bounds)]

    def __iter__(self) -> Iterator[dict[str, float]]:
        """Like `items`, but an attribute that a token has twice counts twice, as it does in a model."""
        for token, (first, end) in zip(self.items(), pairwise(self._bounds)):
            if len(token) < end - first:
                token = dict.fromkeys(token, 0.0)
                for name, value in zip(self._names[first:end], self._values[first:end]):
                    token[name] += value
            yield token

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __repr__(self) -> str:
        return f"<ItemSequence of size {len(self)}>"


def items_of(xseq: Any) -> Any:
    """A sequence as it is, but python-crfsuite's own `ItemSequence`, which cannot be iterated, as its dicts."""
    return xseq.items() if type(xseq).__name__ == "ItemSequence" and not isinstance(xseq, Iterable) else xseq
