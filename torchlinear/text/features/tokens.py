"""The tokens of a chunk of input, checked once and shared by the sources that read it."""

import unicodedata
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Set
from functools import partial
from itertools import chain, count, repeat
from operator import itemgetter
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from torchlinear.text.errors import InputError, InputTypeError, quote
from torchlinear.text.features.strings import bounds_of

Item = TypeVar("Item", bound=Hashable)
# Some strings, and which of them each token has [N].
Column = tuple[list[str], NDArray[np.int32]]
# Merging equal strings spares the later work on them, but a sentence has too few to gain.
FEW_WORDS = 64

compose = partial(unicodedata.normalize, "NFC")


def distinct(items: Iterable[Item]) -> tuple[list[Item], NDArray[np.int32]]:
    """The different items in order of appearance, and each item's place among them."""
    places: dict[Item, int] = defaultdict(count().__next__)
    ids = np.fromiter(map(places.__getitem__, items), np.int32)
    return list(places), ids


class Tokens:
    """Sentences, or a classifier's examples as sentences of one token. `start` numbers the first, for errors."""

    def __init__(self, inputs: Iterable[Any], *, sequences: bool, start: int = 0) -> None:
        if type(inputs) is not list and isinstance(inputs, str | bytes | Mapping):
            expected = "sentences" if sequences else "examples"
            raise TypeError(f"expected a list of {expected}, got {quote(inputs)}; put it in a list")
        self.sequences = sequences
        self.start = start
        if sequences:
            self.sentences = [
                sentence if type(sentence) is list else self._listed(sentence, number)
                for number, sentence in enumerate(inputs, start)
            ]
        else:
            self.sentences = [[example] for example in inputs]
        self.tokens: list[Any] = list(chain.from_iterable(self.sentences))
        self.offsets = bounds_of(self.sentences)
        self.lengths = self.offsets[1:] - self.offsets[:-1]
        self._columns: dict[int, Column] = {}
        self._width: int | None = None

    @staticmethod
    def _listed(sentence: Any, number: int) -> list[Any]:
        if isinstance(sentence, str | bytes | Mapping | Set) or not isinstance(sentence, Iterable):
            remedy = "; split it into words" if isinstance(sentence, str) else ""
            raise InputTypeError(f"expected a list of tokens, got {quote(sentence)}{remedy}", example=number)
        return list(sentence)

    def error(self, row: int, cause: str, kind: type[InputError] = InputError) -> InputError:
        """An error about one of the rows."""
        if not self.sequences:
            return kind(cause, example=self.start + row, noun="example")
        sentence = int(np.searchsorted(self.offsets, row, side="right")) - 1
        return kind(cause, example=self.start + sentence, token=row - int(self.offsets[sentence]))

    @property
    def width(self) -> int:
        """How many columns the tokens have; 0 if they are plain strings."""
        if self._width is None:
            self._width = self._measure()
        return self._width

    def _measure(self) -> int:
        kinds = set(map(type, self.tokens))
        if kinds == {str} or all(map(issubclass, kinds, repeat(str))):
            return 0
        if all(map(issubclass, kinds, repeat((tuple, list)))):
            widths = set(map(len, self.tokens))
            if len(widths) == 1 and 0 not in widths:
                return widths.pop()
        first = self.tokens[0]
        for row, token in enumerate(self.tokens):
            if not isinstance(token, str | tuple | list) or token in ((), []):
                cause = f"these features read a string or a tuple of strings, got {quote(token)}"
                raise self.error(row, f"{cause}; feature dicts need features=Dicts()", InputTypeError)
            if isinstance(token, str) != isinstance(first, str) or (
                not isinstance(token, str) and len(token) != len(first)
            ):
                break
        raise self.error(row, f"{quote(token)} does not have the columns of the first, {quote(first)}")

    def cells(self, column: int) -> Iterable[Any]:
        """What each token has in a column, which may not be a string."""
        width = self.width
        if self.tokens and column >= max(width, 1):
            raise self.error(
                0,
                f"the features read column {column} (from 0), but {quote(self.tokens[0])} has "
                f"only {max(width, 1)}; give the columns that they were written for or trained on",
            )
        return map(itemgetter(column), self.tokens) if width else self.tokens

    def column(self, column: int) -> Column:
        """A column's word types, with composed accents, and each token's type [N]. A type may be listed twice."""
        if column not in self._columns:
            cells, few = self.cells(column), len(self.tokens) <= FEW_WORDS
            try:
                types, ids = (cells, np.arange(len(self.tokens), dtype=np.int32)) if few else distinct(cells)
                self._columns[column] = list(map(compose, types)), ids
            except TypeError:
                row = next(row for row, token in enumerate(self.tokens) if not isinstance(token[column], str))
                cause = f"column {column} should be a string, got {quote(self.tokens[row][column])}"
                raise self.error(row, f"{cause}; numbers go in feature dicts", InputTypeError) from None
        return self._columns[column]
