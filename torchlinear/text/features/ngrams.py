"""Word n-grams of a text, for classifiers."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from torchlinear.text.errors import InputTypeError, quote
from torchlinear.text.features.rows import rows_from_lengths
from torchlinear.text.features.source import Attributes, Source, stored, whole_number
from torchlinear.text.features.strings import Strings
from torchlinear.text.features.template_syntax import MAX_COLUMN
from torchlinear.text.features.tokens import Tokens, compose, distinct

MAX_N = 8
# Scripts written without spaces go a character at a time. Stored models depend on this pattern.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = rf"(?V1)[\w--[{_UNSPACED}]]+|\S\p{{M}}*"


def split_words(text: str) -> list[str]:
    """The words of a text, as `WordNgrams` finds them."""
    return _word_finder()(text)


@cache
def _word_finder() -> Callable[[str], list[str]]:
    import regex

    find: Callable[[str], list[str]] = regex.compile(_WORD).findall
    return find


class WordNgrams(Source):
    """Every run of 1 to `n` words of a text, as ``words=how many``.

    A word is a run of letters and digits, one other visible character, or one character of a script that is written
    without spaces.

    Args:
        n: the longest run.
        column: where the text is, if an example is a tuple (a number) or a dict (a key, which then replaces
            ``words`` in the names).
        lower: fold case.
        binary: count a repeated n-gram once.
    """

    def __init__(self, n: int = 2, *, column: int | str = 0, lower: bool = True, binary: bool = False) -> None:
        self.n = whole_number("n", n, 1, MAX_N)
        self.column = column if isinstance(column, str) else whole_number("column", column, 0, MAX_COLUMN)
        self.lower = bool(lower)
        self.binary = bool(binary)

    def extract(self, chunk: Tokens) -> tuple[Attributes, None]:
        """The n-grams of each example."""
        split = _word_finder()
        grams: list[str] = []
        lengths = []
        for text in self._texts(chunk):
            words = split(text.lower() if self.lower else text)
            found = words.copy()
            for length in range(2, self.n + 1):
                found += map(" ".join, zip(*(words[start:] for start in range(length))))
            found = list(dict.fromkeys(found)) if self.binary else found
            grams += found
            lengths.append(len(found))
        different, indices = distinct(grams)
        prefix = f"{self.column}=" if isinstance(self.column, str) else f"words{self.column or ''}="
        names = Strings.pack([prefix + gram for gram in different])
        return Attributes(names, rows_from_lengths(lengths, indices, None, len(names))), None

    def _texts(self, chunk: Tokens) -> list[str]:
        if isinstance(self.column, int):
            texts, types = chunk.column(self.column)
            return [texts[place] for place in types.tolist()]
        for row, example in enumerate(chunk.tokens):
            if not isinstance(example, Mapping) or not isinstance(example.get(self.column), str):
                cause = f"expected a dict with a text under the key {self.column!r}, got {quote(example)}"
                raise chunk.error(row, cause, InputTypeError)
        return [compose(example[self.column]) for example in chunk.tokens]

    def state(self) -> dict[str, Any]:
        """The options."""
        return {"n": self.n, "column": self.column, "lower": self.lower, "binary": self.binary}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "WordNgrams":
        """The source whose `state` this is."""
        lower, binary = stored(state, "lower", bool), stored(state, "binary", bool)
        return cls(stored(state, "n", int), column=state.get("column", -1), lower=lower, binary=binary)
