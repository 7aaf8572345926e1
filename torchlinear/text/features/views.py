"""Views of a word: what a template macro makes of it. Each is computed once a word type, for a list of types at once.

A view is a tuple of steps, applied in turn. Stored templates name these steps: add steps, never change one.
"""

import re
import time
import unicodedata
from collections.abc import Callable, Set
from functools import lru_cache
from typing import Any, NamedTuple

from torchlinear.text.errors import quote
from torchlinear.text.features import usage
from torchlinear.text.features.line_tests import FURTHER_LINE_TESTS, LINE_TESTS
from torchlinear.text.features.tokens import FEW_WORDS, Column, distinct

# The processor time that one pattern may take over a chunk: a fixed part, and a part for each word type.
PATTERN_SECONDS = 2.0
PATTERN_SECONDS_PER_WORD = 2e-4


class Pattern(NamedTuple):
    """The step of Wapiti's %t and %m macros: `expression` is `written` in the syntax of the `regex` package."""

    written: str
    expression: str
    extracts: bool


View = tuple[str | Pattern, ...]

_CATEGORY_SHAPES = {"Lu": "X", "Lt": "X", "Ll": "x", "Lo": "c", "Lm": "c", "Mn": "m", "Mc": "m", "Me": "m", "So": "S"}
_SCRIPT_SHAPES = ((0x3040, 0x309F, "h"), (0x30A0, 0x30FF, "k"), (0x3400, 0x9FFF, "H"), (0x20000, 0x323AF, "H"))


class _Shapes(dict[int, str]):
    """A table for `str.translate` that learns characters as it meets them, up to a bound."""

    def __missing__(self, code: int) -> str:
        category = unicodedata.category(chr(code))
        shape = "d" if category[0] == "N" else _CATEGORY_SHAPES.get(category, chr(code))
        if shape == "c":
            shape = next((mark for low, high, mark in _SCRIPT_SHAPES if low <= code <= high), shape)
        if len(self) < 1 << 16:
            self[code] = shape
        return shape


_SHAPES = _Shapes()
_REPEATED = re.compile(r"(.)(?=\1)")
_FAR_REPEATED = re.compile(r"(.)(?=\1{4})")
_DIGIT = re.compile(r"\d")


def _joined(change: Callable[[str], str]) -> Callable[[list[str]], list[str]]:
    """Apply a character-by-character change to all the words in one call."""

    def step(words: list[str]) -> list[str]:
        changed = change("\n".join(words)).split("\n")
        return changed if len(changed) == len(words) else list(map(change, words))

    return step


def _flag(test: Callable[[str], object]) -> Callable[[list[str]], list[str]]:
    return lambda values: ["yes" if test(value) else "" for value in values]


_SHAPE_TESTS = {
    "capitalized": re.compile("^X").search,
    "all-capitals": re.compile(r"^[^xX]*+X[^x]*+\Z").search,
    "inner-capital": re.compile("xX").search,
    "has-capital": re.compile("X").search,
    "has-digit": re.compile("d").search,
    "all-digits": re.compile(r"^d+\Z").search,
    "has-hyphen": re.compile("[-\u2010-\u2015]").search,
    "has-punctuation": re.compile(r"[^\w\s]|_").search,
    "all-punctuation": re.compile(r"^(?:[^\w\s]|_)+\Z").search,
}

_STEPS: dict[str, Callable[[list[str]], list[str]]] = {
    "lower": lambda words: list(map(str.lower, words)),
    "zero-digits": _joined(lambda text: _DIGIT.sub("0", text)),
    "length": lambda words: [str(min(len(word), 12)) for word in words],
    "characters": _joined(lambda text: text.translate(_SHAPES)),
    "shape": _joined(lambda shape: _FAR_REPEATED.sub("", shape)),
    "short-shape": _joined(lambda shape: _REPEATED.sub("", shape)),
    **{name: _flag(test) for name, test in (_SHAPE_TESTS | LINE_TESTS | FURTHER_LINE_TESTS).items()},
}
# These read each character's class, which they share, rather than the word.
_ON_CHARACTERS = {"shape", "short-shape", *_SHAPE_TESTS}
FLAGS = frozenset({*_SHAPE_TESTS, *LINE_TESTS, *FURTHER_LINE_TESTS})
BY_FREQUENCY = frozenset({"rare", "frequent"})
STEP_NAMES = ("word", *sorted(BY_FREQUENCY), *usage.VIEWS, *(name for name in _STEPS if name != "characters"))


def named_view(names: list[str]) -> View:
    """The view that a %f macro spells with these names, all from `STEP_NAMES`."""
    steps: list[str] = []
    for name in names:
        if name != "word":
            steps += ["characters", name] if name in _ON_CHARACTERS else [name]
    return tuple(steps)


def apply_view(view: View, stages: dict[View, Column], frequent: Set[str]) -> Column:
    """The view of the column ``stages[()]``. `stages` keeps every step's result, for the views that share it."""
    if view not in stages:
        (values, types), step = apply_view(view[:-1], stages, frequent), view[-1]
        if isinstance(step, Pattern):
            values = _search(step, values)
        elif step in BY_FREQUENCY:
            wanted = step == "frequent"
            values = [word if (word in frequent) == wanted else "" for word in values]
        else:
            values = _STEPS[step](values)
        # Many words share a shape.
        if len(values) > FEW_WORDS and (isinstance(step, Pattern) or step in ("characters", "short-shape")):
            values, places = distinct(values)
            types = places[types]
        stages[view] = values, types
    return stages[view]


@lru_cache(maxsize=1024)
def _compile(expression: str) -> Any:
    import regex

    return regex.compile(expression, regex.DOTALL)


def _search(pattern: Pattern, words: list[str]) -> list[str]:
    search = _compile(pattern.expression).search
    deadline = time.thread_time() + PATTERN_SECONDS + PATTERN_SECONDS_PER_WORD * len(words)
    results = []
    for word in words:
        try:
            match = search(word, timeout=PATTERN_SECONDS)
            if time.thread_time() > deadline:
                raise TimeoutError
        except TimeoutError:
            raise ValueError(
                f'the template pattern "{pattern.written}" is too slow, at the word {quote(word)}; use fewer * and ?'
            ) from None
        if pattern.extracts:
            results.append(match[0] if match else "")
        else:
            results.append("true" if match else "false")
    return results
