"""A template's attribute ids in prediction, without spelling or hashing any attribute's name.

A name's key in the vocabulary follows from the keys of its pieces. So the first time that a word comes, its views are
computed and kept as keys. A line that reads one word then keeps its id with that word, and a line that reads several
combines their keys. W words kept, S slots (a view with its cut), N tokens.
"""

import threading
from collections.abc import Sequence
from itertools import repeat
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchlinear.text.features.rows import Rows
from torchlinear.text.features.strings import Strings
from torchlinear.text.features.template_syntax import Line, Macro, parse
from torchlinear.text.features.templates import Template, paddings
from torchlinear.text.features.tokens import Column, Tokens, compose
from torchlinear.text.features.usage import VIEWS
from torchlinear.text.features.views import View, apply_view
from torchlinear.text.features.vocabulary import Vocabulary

# When the words kept take more memory than this, all are forgotten.
MAX_BYTES = 1 << 25
_BYTES_PER_ENTRY = 150  # Of a dict, and of a string without its characters.


class _Input:
    """What the macros read of one column of the tokens, or of one of the usage views.

    Attributes:
        slots: the number of each (view, cut, style).
        own_lines: how many lines read nothing but one of its words.
    """

    def __init__(self, source: int | str) -> None:
        self.source = source
        self.slots: dict[tuple[View, int, str], int] = {}
        self.own_lines = 0


class _Words:
    """The words that have come: the row of each in `parts` and `known`, which `loops.look_up` describes."""

    def __init__(self, num_inputs: int, num_slots: int, num_own_lines: int) -> None:
        self.rows: list[dict[str, int]] = [{} for _ in range(num_inputs)]
        self.parts = np.zeros((0, num_slots, 2), np.uint64)
        self.known = np.zeros((0, num_own_lines), np.int32)
        self.usage_starts: dict[int, int] = {}  # By input, the row of the first usage class.
        self.count = self.bytes = 0

    def reserve(self, count: int) -> int:
        """Make room for more rows, and return the first."""
        from torchlinear.text.features.loops import NOT_LOOKED_UP

        first, self.count = self.count, self.count + count
        if (missing := self.count - len(self.parts)) > 0:
            more = max(missing, first // 2, 256)
            self.parts = np.concatenate([self.parts, np.zeros((more, *self.parts.shape[1:]), np.uint64)])
            self.known = np.concatenate([self.known, np.full((more, self.known.shape[1]), NOT_LOOKED_UP, np.int32)])
        self.bytes += count * (self.parts.strides[0] + self.known.strides[0] + _BYTES_PER_ENTRY)
        return first


class TemplateFinder:
    """Gives the rows of a template's plain lines, or of its paired ones. Threads may share it."""

    def __init__(self, template: Template, vocabulary: Vocabulary, *, paired: bool) -> None:
        self._template, self._vocabulary = template, vocabulary
        lines = [line for line in parse(template.text, "the template")[0] if (line.paired if paired else line.plain)]
        self._inputs: list[_Input] = []
        self._reach = max([1, *(abs(macro.row) for line in lines for macro in _macros(line))])
        self._compile(lines)
        self._lock = threading.Lock()
        self._words: _Words | None = None

    def __call__(self, chunk: Tokens) -> Rows:
        from torchlinear.text.features import loops

        rows = np.empty((len(self._inputs), len(chunk.tokens)), np.int32)
        usage = self._template.usage
        classes = usage.look_up(chunk) if usage is not None and self._reads_usage else None
        with self._lock:
            if self._words is None or self._words.bytes > MAX_BYTES:
                self._words = self._new_words()
            words = self._words
            for number, each in enumerate(self._inputs):
                if isinstance(each.source, int):
                    rows[number] = self._rows_of(words, number, each.source, chunk)
                else:
                    rows[number] = words.usage_starts[number] + (
                        0 if classes is None else classes[VIEWS.index(each.source)]
                    )
            parts, known = words.parts, words.known
        offsets = np.empty(len(chunk.tokens) + 1, np.int64)
        indices = np.empty(len(self._lines) * len(chunk.tokens), np.int32)
        program = self._lines, self._macros, self._literals
        loops.look_up(
            *program, parts, known, rows, chunk.offsets, self._reach, self._vocabulary.table, offsets, indices
        )
        return Rows(offsets, indices[: offsets[-1]], None, len(self._vocabulary))

    def _compile(self, lines: Sequence[Line]) -> None:
        """Make the arrays `lines`, `macros` and `literals` of `loops.look_up`."""
        numbers: dict[int | str, int] = {}
        table, macros, openings, afters = [], list[tuple[int, ...]](), [], []
        for line in lines:
            first, texts = len(macros), [""]
            for piece in line.pieces:
                if isinstance(piece, str):
                    texts[-1] += piece
                    continue
                of_usage = piece.view[:1] in [(name,) for name in VIEWS]
                source = str(piece.view[0]) if of_usage else piece.column
                if numbers.setdefault(source, len(numbers)) == len(self._inputs):
                    self._inputs.append(_Input(source))
                slots = self._inputs[numbers[source]].slots
                slot = slots.setdefault((piece.view[of_usage:], piece.cut, piece.style), len(slots))
                macros.append((numbers[source], piece.row, piece.absolute, slot))
                texts.append("")
            memo = -1
            if len({macro[:3] for macro in macros[first:]}) == 1:
                own = self._inputs[macros[first][0]]
                memo, own.own_lines = own.own_lines, own.own_lines + 1
            table.append((first, len(macros), memo))
            openings.append(texts[0])
            afters += texts[1:]
        self._lines, self._macros = np.array(table, np.int64).reshape(-1, 3), np.array(macros, np.int64).reshape(-1, 4)
        self._reads_usage = any(isinstance(source, str) for source in numbers)
        parts = np.zeros((len(openings) + len(afters), 1, 2), np.uint64)
        _describe(openings + afters, np.arange(len(parts))[None], [(0, 0, 0)], parts)
        self._literals = parts.reshape(-1, 2)

    def _new_words(self) -> _Words:
        """Only the paddings, and the values of the usage views."""
        inputs, size = self._inputs, 2 * self._reach
        widths = max([1, *(len(each.slots) for each in inputs)]), max([1, *(each.own_lines for each in inputs)])
        words = _Words(len(inputs), *widths)
        for each in inputs:
            texts = [text for view, _, style in each.slots for text in paddings(view, style, self._reach)]
            cuts = [(slot, 0, _is_required(style)) for slot, (_, _, style) in enumerate(each.slots)]
            first = words.reserve(size)
            _describe(texts, np.arange(len(texts)).reshape(-1, size), cuts, words.parts[first : first + size])
        usage = self._template.usage
        for number, each in enumerate(inputs):
            if isinstance(each.source, str):
                words.usage_starts[number] = self._add(words, each, [""] if usage is None else usage.classes)
        words.bytes = 0
        return words

    def _rows_of(self, words: _Words, number: int, column: int, chunk: Tokens) -> Sequence[int]:
        """The row of each token's word, after adding the new ones."""
        rows = words.rows[number]
        try:
            if column >= max(chunk.width, 1):
                raise TypeError
            cells = list(map(itemgetter(column), chunk.tokens)) if chunk.width else chunk.tokens
            found = list(map(rows.get, cells, repeat(-1)))
            if -1 not in found:
                return found
            new = [word for word in dict.fromkeys(cells) if word not in rows]
            composed = list(map(compose, new))
        except TypeError:
            chunk.column(column)  # It raises the error that names the token.
            raise
        first = self._add(words, self._inputs[number], composed)
        rows.update(zip(new, range(first, first + len(new))))
        words.bytes += sum(map(len, new))
        return list(map(rows.__getitem__, cells))

    def _add(self, words: _Words, source: _Input, values: list[str]) -> int:
        """Describe some words, and return the row of the first."""
        stages: dict[View, Column] = {(): (values, np.arange(len(values), dtype=np.int32))}
        views = {view: place for place, view in enumerate(dict.fromkeys(view for view, _, _ in source.slots))}
        texts: list[str] = []
        strings = np.empty((len(views), len(values)), np.int64)
        for view, place in views.items():
            found, strings[place] = apply_view(view, stages, self._template.frequent)
            strings[place] += len(texts)
            texts += found
        first = words.reserve(len(values))
        cuts = [(views[view], cut, _is_required(style)) for view, cut, style in source.slots]
        _describe(texts, strings, cuts, words.parts[first : first + len(values)])
        return first


def _macros(line: Line) -> list[Macro]:
    return [piece for piece in line.pieces if isinstance(piece, Macro)]


def _is_required(style: str) -> int:
    return style in ("named", "flag")


def _describe(
    texts: list[str], strings: NDArray[Any], cuts: Sequence[tuple[int, int, int]], parts: NDArray[Any]
) -> None:
    from torchlinear.text.features import loops

    packed = Strings.pack(texts)
    loops.describe_words(packed.text, packed.bounds, strings, np.array(cuts, np.int64), parts)
