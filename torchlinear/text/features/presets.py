"""Ready-made features: named groups of template lines.

A model stores the lines, never the preset's name, so a preset can improve without changing any stored model.
"""

from collections.abc import Callable, Iterable
from itertools import combinations
from math import comb

from torchlinear.text.errors import quote
from torchlinear.text.features.dicts import Dicts
from torchlinear.text.features.line_tests import FURTHER_LINE_TESTS, LINE_TESTS
from torchlinear.text.features.ngrams import WordNgrams
from torchlinear.text.features.source import Recipe, Source, whole_number
from torchlinear.text.features.template_syntax import MAX_LINES, MAX_MACROS_PER_LINE
from torchlinear.text.features.templates import Template
from torchlinear.text.features.tokens import Tokens
from torchlinear.text.readers.corpus import Schema
from torchlinear.text.readers.fields import input_keys

# A part is a row, a view and a column; a feature joins parts; a preset maps group names to features.
Part = tuple[int, str, int]
Feature = list[Part]
Groups = dict[str, list[Feature]]

_WINDOW = (-2, -1, 0, 1, 2)


def _each(view: str, rows: Iterable[int] = (0,), column: int = 0) -> list[Feature]:
    """One feature for each of the rows."""
    return [[(row, view, column)] for row in rows]


def _runs(view: str, length: int, starts: Iterable[int], column: int = 0) -> list[Feature]:
    """One feature for each run of `length` rows."""
    return [[(start + step, view, column) for step in range(length)] for start in starts]


def _here(*views: str) -> list[Feature]:
    return [[(0, view, 0)] for view in views]


def _joined(*parts: tuple[int, str]) -> Feature:
    """One feature of several rows and views of the words."""
    return [(row, view, 0) for row, view in parts]


def _affixes(view: str, prefixes: int, suffixes: int) -> list[Feature]:
    return _here(
        *(f"{view}|prefix{length}" for length in range(1, prefixes + 1)),
        *(f"{view}|suffix{length}" for length in range(1, suffixes + 1)),
    )


def _tag_window(column: int) -> list[Feature]:
    """The values of a column two rows either way, with their bigrams and trigrams."""
    return (
        _each("word", _WINDOW, column) + _runs("word", 2, _WINDOW[:-1], column) + _runs("word", 3, _WINDOW[:-2], column)
    )


def _auto(num_columns: int) -> Groups:
    """Chosen on dev data. Words come in several forms, since overlapping forms share a weight's penalty."""
    return {
        "bias": [[]],
        "words": _here("word", "lower", "lower|zero-digits"),
        "shapes": _here("shape", "short-shape", "length"),
        "affixes": _affixes("lower", 6, 6),
        "capitals": _here("capitalized", "all-capitals"),
        "digits": _here("has-digit"),
        "punctuation": _here("has-hyphen"),
        "neighbours": [
            *_each("lower", (-2, -1, 1, 2)),
            *_each("word", (-1, 1)),
            *_runs("lower", 2, (-2, -1, 0, 1)),
            *_runs("word", 2, (-1, 0)),
            *_each("short-shape", (-2, -1, 1, 2)),
            *_runs("short-shape", 2, (-1, 0)),
            *_runs("short-shape", 3, (-1,)),
            *_each("lower|suffix3", (-1, 1)),
            _joined((-1, "lower"), (1, "lower")),
            *(_joined((0, "short-shape"), (row, "lower")) for row in (-1, 1)),
            *(_joined((0, "lower"), (row, "short-shape")) for row in (-1, 1)),
        ],
        "usage": [
            *_each("usual-labels", (-1, 0, 1, 2)),
            _joined((0, "lower"), (1, "usual-labels")),
            _joined((0, "short-shape"), (0, "usual-labels")),
            _joined((0, "short-shape"), (0, "usual-case")),
            _joined((-1, "short-shape"), (0, "short-shape"), (0, "usual-case")),
        ],
        "columns": [
            feature
            for column in range(1, num_columns)
            for feature in _each("word", _WINDOW, column) + _runs("word", 2, (-1, 0), column)
        ],
    }


def _word(num_columns: int) -> Groups:
    return {"words": _here("word")}


def _chunking(num_columns: int) -> Groups:
    """The features of Sha and Pereira (2003), as CRF++'s example has them."""
    return {
        "words": _here("word"),
        "neighbours": _each("word", (-2, -1, 1, 2)) + _runs("word", 2, (-1, 0)),
        "columns": [feature for column in range(1, max(num_columns, 2)) for feature in _tag_window(column)],
    }


def _ratnaparkhi(num_columns: int) -> Groups:
    """Ratnaparkhi (1996), table 1: a word seen under 5 times is known only by its spelling."""
    return {
        "words": _here("frequent"),
        "affixes": _affixes("rare", 4, 4),
        "capitals": _here("rare|has-capital"),
        "digits": _here("rare|has-digit"),
        "punctuation": _here("rare|has-hyphen"),
        "neighbours": _each("word", (-2, -1, 1, 2)),
    }


def _toutanova(num_columns: int) -> Groups:
    """After Toutanova et al. (2003). A left-to-right model cannot see the next label, so it reads more endings."""
    groups = _auto(num_columns)
    groups["neighbours"] += _each("lower|suffix2", (-1, 1)) + _each("lower|suffix1", (-1, 1))
    return groups


def _lines(num_columns: int) -> Groups:
    """The 24 features of McCallum, Freitag and Pereira (2000), where a token is a line of text."""
    return {
        "bias": [[]],
        "line": _here(*LINE_TESTS),
        "neighbours": _each("blank", (-1,)) + _each("begins-with-ordinal", (-1,)),
    }


def _more_lines(num_columns: int) -> Groups:
    return _lines(num_columns) | {"layout": _here(*FURTHER_LINE_TESTS)}


_TEMPLATES: dict[str, Callable[[int], Groups]] = {
    "auto": _auto,
    "word": _word,
    "chunking": _chunking,
    "ratnaparkhi": _ratnaparkhi,
    "toutanova": _toutanova,
    "lines": _lines,
    "lines+": _more_lines,
}
_FOR_EXAMPLES = ("unigrams", "bigrams", "tuples")
PRESETS = (*_TEMPLATES, *_FOR_EXAMPLES)
TABLE_PRESETS = ("auto", "unigrams", "bigrams")


def table_features(schema: Schema, preset: str) -> str | list[Source]:
    """One of `TABLE_PRESETS` for the rows of a table: n-grams of each text column, and the others as they are."""
    texts = [key for key, kind in zip(input_keys(schema), schema.kinds) if kind == "text"]
    if not texts:
        return "auto"
    return [Dicts(skip=texts), *(WordNgrams(1 if preset == "unigrams" else 2, column=key) for key in texts)]


def _written(feature: Feature) -> str:
    """A feature as a template line after its first letter, such as ``:lower[-1],lower=%f[...]|%f[...]``."""
    names, macros = [], []
    for row, view, column in feature:
        name = f"column{column}" if column else view.replace("|", ".")
        names.append(f"{name}[{row:+}]" if row else name)
        macros.append(f"%x[{row},{column}]" if view == "word" else f'%f[{row},{column},"{view}"]')
    return f":{','.join(names)}={'|'.join(macros)}" if feature else ":bias"


class Preset(Recipe):
    """Ready-made features, by a name from `PRESETS`.

    Args:
        name: "auto" suits the first input: words and any further columns for a tagger; n-grams of a text or tuples of
            columns for a classifier; feature dicts as they are.
        without: groups to leave out, from `groups`. Leaving out "words" or "affixes" does not touch "neighbours".
        paired: weigh each attribute by the previous label and the label together, as McCallum's MEMM does.
    """

    def __init__(self, name: str = "auto", *, without: Iterable[str] = (), paired: bool = False) -> None:
        if name not in PRESETS:
            raise ValueError(
                f"unknown features {quote(name)}; choose from {', '.join(PRESETS)}, or give a template as "
                "Template(text) or Template.read(path)"
            )
        self.name = name
        self.without = (without,) if isinstance(without, str) else tuple(without)
        self.has_paired = bool(paired)
        for group in self.without:
            if group not in self.groups:
                raise ValueError(f"{name!r} has no group {quote(group)}; it has {', '.join(self.groups) or 'none'}")
        if paired and name in _FOR_EXAMPLES:
            raise ValueError(f"{name!r} is for classifiers, which have no previous label to pair with")
        self.needs_usage = "usage" in self.groups and "usage" not in self.without
        self.needs_word_counts = name == "ratnaparkhi" and self.template().needs_word_counts

    def __repr__(self) -> str:
        return f"Preset({self.name!r}, without={list(self.without)}, paired={self.has_paired})"

    @property
    def groups(self) -> tuple[str, ...]:
        """The names of the groups that `without` can take."""
        return tuple(_TEMPLATES[self.name](1)) if self.name in _TEMPLATES else ()

    def template(self, num_columns: int = 1) -> Template:
        """A tagger's preset written out for tokens of that many columns; its `text` can be saved and edited."""
        if self.name not in _TEMPLATES:
            raise ValueError(f"{self.name!r} is not a template; those are {', '.join(_TEMPLATES)}")
        lines = []
        for group, features in _TEMPLATES[self.name](num_columns).items():
            if features and group not in self.without:
                lines.append(f"# {group}")
                lines += [("B" if self.has_paired and feature else "U") + _written(feature) for feature in features]
                lines.append("")
        if len(lines) > MAX_LINES:
            raise ValueError(f"{num_columns} columns are too many for {self.name!r}; choose fewer, or write a template")
        return Template("\n".join([*lines, "B\n"]))

    def sources(self, chunk: Tokens) -> list[Source]:
        """The preset for input like this chunk."""
        name, has_columns = self.name, isinstance(chunk.tokens[0], str | tuple)
        if name == "auto" and not (has_columns and chunk.sequences):
            if self.without or self.has_paired:
                raise ValueError("without= and paired= apply to a tagger's words, not to feature dicts or examples")
            if not has_columns:
                return [Dicts()]
            name = "bigrams" if chunk.width <= 1 else "tuples"
        if name == "tuples":
            return ColumnTuples().sources(chunk)
        if name in _FOR_EXAMPLES:
            return [WordNgrams(1 if name == "unigrams" else 2, column=column) for column in range(chunk.width or 1)]
        return [self.template(chunk.width or 1)]


class ColumnTuples(Recipe):
    """Every combination of up to `size` columns of an example, as one attribute.

    By default `size` is the largest that gives at most 100 attributes an example: all 15 tuples of four columns.
    """

    def __init__(self, size: int | None = None) -> None:
        self.size = None if size is None else whole_number("size", size, 1, MAX_MACROS_PER_LINE)

    def sources(self, chunk: Tokens) -> list[Source]:
        """The template for this many columns."""
        width = chunk.width or 1
        tuples: list[tuple[int, ...]] = []
        for size in range(1, min(self.size or width, width) + 1):
            total = len(tuples) + comb(width, size)
            if self.size is None and size > 1 and total > 100:
                break
            if total > MAX_LINES:
                raise ValueError(f"{width} columns have more than {MAX_LINES:,} tuples of up to {size}; choose fewer")
            tuples += combinations(range(width), size)
        lines = [
            f"U:{','.join(f'column{column}' for column in columns)}={'|'.join(f'%x[0,{column}]' for column in columns)}"
            for columns in tuples
        ]
        return [Template("\n".join([*lines, "B\n"]))]
