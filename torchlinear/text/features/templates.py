"""Templates, expanded over integer arrays.

Python computes each view once a word type. One compiled loop then spells the attribute names: once for each
combination of values where a line has few, and otherwise once a token.
"""

import copy
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchlinear.text.errors import quote
from torchlinear.text.features.rows import Rows
from torchlinear.text.features.source import Attributes, Source, stored, whole_number
from torchlinear.text.features.strings import Strings, offsets_of
from torchlinear.text.features.template_syntax import MAX_CHARACTERS, Line, Macro, parse
from torchlinear.text.features.tokens import Column, Tokens, distinct
from torchlinear.text.features.usage import VIEWS, Usage
from torchlinear.text.features.views import BY_FREQUENCY, View, apply_view
from torchlinear.text.readers import read_lines

# The names spelt for one chunk may take this many bytes, and this many more for each line at each token.
MAX_NAME_BYTES = 1 << 28
MAX_BYTES_PER_NAME = 128

_Inputs = tuple[Any, Any, Any, Any, Any, Any, Any, int]  # those of `loops.spell`, from `lines` to `reach`


class Template(Source):
    """Features written in the template language of CRF++ or Wapiti.

    Args:
        text: the template itself. `Template.read` takes a path.
        rare_below: the views "rare" and "frequent" divide words at this count in the training data.
    """

    def __init__(self, text: str, *, rare_below: int = 5) -> None:
        if not isinstance(text, str):
            raise TypeError(f"text must be a template as a string, got {quote(text)}; Template.read takes a path")
        self.text = text
        self.rare_below = whole_number("rare_below", rare_below, 1, 2**31 - 1)
        lines, self.transitions = parse(text, "the template")
        macros = [piece for line in lines for piece in line.pieces if isinstance(piece, Macro)]
        self.has_paired = any(line.paired for line in lines)
        self.needs_word_counts = any(BY_FREQUENCY.intersection(macro.view) for macro in macros)
        self.needs_usage = self._reads_usage = any(macro.view[:1] == (name,) for macro in macros for name in VIEWS)
        self._frequent: frozenset[str] = frozenset()
        self._usage: Usage | None = None
        self._reach = max([1, *(abs(macro.row) for macro in macros)])
        # The strings of a chunk are these literals, then for each block its paddings and the values of its view.
        self._literals = list(dict.fromkeys(p for line in lines for p in line.pieces if isinstance(p, str)))
        self._blocks = {
            (column, view, style): paddings(view, style, self._reach)
            for column, view, style in dict.fromkeys((macro.column, macro.view, macro.style) for macro in macros)
        }
        self._plain = self._compile([line for line in lines if line.plain])
        self._paired = self._compile([line for line in lines if line.paired])

    @classmethod
    def read(cls, path: str | os.PathLike[str], *, rare_below: int = 5, encoding: str | None = None) -> "Template":
        """The template in a file, decoded as corpora are."""
        lines, size = [], 0
        for line in read_lines(path, encoding=encoding):
            lines.append(line + "\n")
            size += len(line) + 1
            if size > MAX_CHARACTERS:
                break
        text = "".join(lines)
        parse(text, os.fspath(path))
        return cls(text, rare_below=rare_below)

    def __repr__(self) -> str:
        return f"Template({quote(self.text)})"

    @property
    def reads_word_counts(self) -> bool:
        """Whether it treats rare words apart, also if it already knows which they are."""
        return any(BY_FREQUENCY.intersection(view) for _, view, _ in self._blocks)

    @property
    def frequent(self) -> frozenset[str]:
        """The words that are not rare."""
        return self._frequent

    @property
    def usage(self) -> Usage | None:
        """Each word's usual labels and case, if it has learnt them."""
        return self._usage

    def with_word_counts(self, counts: Mapping[str, int], *, add: bool = False) -> "Template":
        """A copy that knows which words are rare. With `add`, a word that was frequent stays so."""
        frequent = {word for word, count in counts.items() if count >= self.rare_below}
        return self._with_frequent(frequent | self._frequent if add else frequent)

    def _with_frequent(self, words: Iterable[str]) -> "Template":
        template = copy.copy(self)
        template._frequent = frozenset(words)
        template.needs_word_counts = False
        return template

    def with_usage(self, usage: Usage | None) -> "Template":
        """A copy that knows each word's usual labels and case. With None, those views stay empty."""
        template = copy.copy(self)
        template._usage, template.needs_usage = usage, False
        return template

    def state(self) -> dict[str, Any]:
        """The text, and what it has learnt about words."""
        state = {"text": self.text, "rare_below": self.rare_below, "frequent": Strings.pack(sorted(self._frequent))}
        return state if self._usage is None else state | self._usage.state()

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "Template":
        """The template whose `state` this is."""
        template = cls(stored(state, "text", str), rare_below=stored(state, "rare_below", int))
        usage = Usage.from_state(state) if "usage_table" in state else None
        return template._with_frequent(stored(state, "frequent", Strings).unpack()).with_usage(usage)

    def _compile(self, lines: Sequence[Line]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The arrays `lines` and `pieces` of `loops.spell`."""
        numbers = {key: number for keys in (self._literals, self._blocks) for number, key in enumerate(keys)}
        pieces: list[tuple[int, ...]] = []
        for piece in (piece for line in lines for piece in line.pieces):
            if isinstance(piece, str):
                pieces.append((numbers[piece], -1, 0, 0, 0, 0))
            else:
                block, required = numbers[piece.column, piece.view, piece.style], piece.style in ("named", "flag")
                pieces.append((0, block, piece.row, piece.absolute, piece.cut, required))
        lengths = np.array([len(line.pieces) for line in lines], np.int64)
        return offsets_of(lengths), np.array(pieces, np.int64).reshape(-1, 6)

    def extract(self, chunk: Tokens) -> tuple[Attributes, Attributes | None]:
        """The attributes of the U lines, and of the B lines that have macros."""
        types = np.empty((len(self._blocks), len(chunk.tokens)), np.int32)
        stages: dict[int, dict[View, Column]] = {}
        if self._reads_usage:
            empty = [([""], np.zeros(len(chunk.tokens), np.int32))] * len(VIEWS)
            columns = empty if self._usage is None else self._usage.columns(chunk)
            stages[0] = {(): chunk.column(0), **{(name,): column for name, column in zip(VIEWS, columns)}}
        strings = self._literals.copy()
        firsts = [len(strings)]
        for block, ((column, view, _), beyond) in enumerate(self._blocks.items()):
            if column not in stages:
                stages[column] = {(): chunk.column(column)}
            values, types[block] = apply_view(view, stages[column], self._frequent)
            strings += beyond
            strings += values
            firsts.append(len(strings))
        packed = Strings.pack(strings)
        inputs = packed.text, packed.bounds, np.array(firsts, np.int64), types, chunk.offsets, self._reach
        plain = _spell(chunk, (*self._plain, *inputs))
        return plain, _spell(chunk, (*self._paired, *inputs)) if self.has_paired else None


def _spell(chunk: Tokens, inputs: _Inputs) -> Attributes:
    """Run `loops.spell`, with more room for names until they fit."""
    from torchlinear.text.features import loops

    most = (len(inputs[0]) - 1) * len(chunk.tokens)
    bounds = np.empty(most + 1, np.int64)
    offsets = np.empty(len(chunk.tokens) + 1, np.int64)
    indices = np.empty(most, np.int32)
    capacity, limit = 32 * most + 1024, MAX_BYTES_PER_NAME * most + MAX_NAME_BYTES
    while True:
        names = np.empty(capacity, np.uint8)
        count = loops.spell(*inputs, names, bounds, offsets, indices)
        if count >= 0:
            spelt = Strings(names[: bounds[count]], bounds[: count + 1])
            return Attributes(spelt, Rows(offsets, indices[: offsets[-1]], None, count))
        if capacity == limit:
            raise chunk.error(
                0,
                f"from here on, the template's attribute names take more than {limit:,} bytes; "
                "shorten the longest tokens or template lines",
            )
        capacity = min(8 * capacity, limit)


def paddings(view: View, style: str, reach: int) -> list[str]:
    """What a macro gives 1 to `reach` rows before a sentence, then as far after it."""
    steps = [(sign, distance) for sign in "-+" for distance in range(1, reach + 1)]
    if style == "wapiti":
        marks = [f"_x{sign}{distance if distance < 5 else '#'}" for sign, distance in steps]
        values, types = apply_view(view, {(): distinct(marks)}, frozenset())
        return [values[place] for place in types]
    form = {"crf++": "_B{}{}", "named": "<{}{}>", "flag": ""}[style]
    return [form.format(sign, distance) for sign, distance in steps]
