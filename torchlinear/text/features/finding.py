"""A template's attribute ids in prediction, without spelling or hashing any attribute's name.

A name's key in the vocabulary follows from the keys of its pieces. So the first time that a word comes, its views are
computed and kept as keys. A line that reads one word then keeps its id with that word, and a line that reads several
combines their keys. W words kept, N tokens. A slot is a view with its cut, and a place is where a macro looks.
"""

import threading
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import count, islice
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
_LEAST_SHARED = 3  # Fewer lines of one word are as quickly added up at each token.

Array = NDArray[Any]
_Source = int | str  # A column of the tokens, or one of the usage views.
_Slot = tuple[View, int, str]
_Place = tuple[_Source, int, bool]


class _Input:
    """What the macros read of one source. `cuts` and `lines` are those of `loops.describe_words`."""

    def __init__(self, source: _Source, slots: list[_Slot], lines: list[tuple[int, int, int]]) -> None:
        self.source, self.slots, self.lines = source, slots, _table(lines, 3)
        self.views = list(dict.fromkeys(view for view, _, _ in slots))
        self.cuts = _table([(self.views.index(view), cut, style in ("named", "flag")) for view, cut, style in slots], 3)


class _Words:
    """The words that have come: for each input, the row of each word in `parts`, `known` and `usage`."""

    def __init__(self, num_inputs: int, num_slots: int, num_lines: int) -> None:
        self.rows = [defaultdict[str, int]() for _ in range(num_inputs)]
        self.parts: Array = np.zeros((0, num_slots, 2), np.uint64)
        self.known: Array = np.zeros((0, num_lines), np.int32)
        self.usage: Array = np.zeros(0, np.int32)
        self.usage_starts: dict[int, int] = {}  # By input, the row of the first usage class.
        self.count = self.bytes = 0

    def reserve(self, count: int) -> slice:
        """Make room for more rows. The arrays are replaced, never resized, as other threads may be reading them."""
        first, self.count = self.count, self.count + count
        if (missing := self.count - len(self.parts)) > 0:
            more = max(missing, first // 2, 256)
            self.parts, self.known, self.usage = (
                np.concatenate([array, np.zeros((more, *array.shape[1:]), array.dtype)])
                for array in (self.parts, self.known, self.usage)
            )
        self.bytes += count * (self.parts.strides[0] + self.known.strides[0] + _BYTES_PER_ENTRY)
        return slice(first, self.count)


class TemplateFinder:
    """Gives the rows of a template's plain lines, or of its paired ones. Threads may share it."""

    def __init__(self, template: Template, vocabulary: Vocabulary, *, paired: bool) -> None:
        from torchlinear.text.features import loops

        self._loops, self._template, self._vocabulary = loops, template, vocabulary
        lines = [line for line in parse(template.text, "the template")[0] if (line.paired if paired else line.plain)]
        self._reach = max([1, *(abs(macro.row) for line in lines for macro in _macros(line))])
        self._compile(lines)
        self._lock = threading.Lock()
        self._words: _Words | None = None

    def __call__(self, chunk: Tokens, share: bool) -> Rows:
        """With `share`, the attributes that depend on one word are listed once for all its tokens."""
        with self._lock:
            # After an error the words may be half described, so they are kept only if all goes well.
            words, self._words = self._words, None
            if words is None or words.bytes > MAX_BYTES:
                words = self._new_words()
            rows = self._rows_of(words, chunk)
            self._words, parts, known = words, words.parts, words.known
        (terms, num_groups, num_grouped), size = self._terms[share], len(chunk.tokens)
        offsets, indices = np.empty(size + 1, np.int64), np.empty(len(terms) * size, np.int32)
        shared = np.empty(num_groups * size + 1, np.int64), np.empty(num_grouped * size, np.int32)
        program = terms, self._places, self._macros, self._literals
        table, num_attributes = self._vocabulary.table, len(self._vocabulary)
        num_shared = self._loops.look_up(
            *program, parts, known, rows, chunk.offsets, self._reach, table, num_attributes, offsets, indices, *shared
        )
        used = (shared[0][: num_shared + 1], shared[1][: shared[0][num_shared]]) if num_shared else None
        return Rows(offsets, indices[: offsets[-1]], None, num_attributes, used)

    def _compile(self, lines: Sequence[Line]) -> None:
        """Make the arrays of `loops.look_up` that describe the template."""
        macros = [macro for line in lines for macro in _macros(line)]
        places = list(dict.fromkeys(map(_place, macros)))
        numbers_of_places = {place: number for number, place in enumerate(places)}
        sources = [source for source, _, _ in places]
        self._reads_usage = any(isinstance(source, str) for source in sources)
        # The usage views are found through the words, so those come first.
        sources = sorted({*sources, *[0] * self._reads_usage}, key=lambda source: (isinstance(source, str), source))
        # A line without macros is the same for every word, so it can go with those of any place.
        read = [{numbers_of_places[_place(macro)] for macro in _macros(line)} or {0} for line in lines]
        own = [min(each) if places and len(each) == 1 else -1 for each in read]
        joined = [macro for line, place in zip(lines, own) if place < 0 for macro in _macros(line)]
        ends = np.cumsum([0, *(len(_macros(line)) for line in lines)]).tolist()
        ranges = [(ends[number], ends[number + 1], len(macros) + number) for number in range(len(lines))]

        self._inputs, columns = list[_Input](), dict[int, int]()
        for source in sources:
            # Only the slots of the lines that join several words are kept, so they come first.
            slots = list(dict.fromkeys(_slot(macro) for macro in joined + macros if _place(macro)[0] == source))
            numbers = [number for number, place in enumerate(own) if place >= 0 and places[place][0] == source]
            numbers.sort(key=own.__getitem__)
            columns |= {number: column for column, number in enumerate(numbers)}
            self._inputs.append(_Input(source, slots, [ranges[number] for number in numbers]))
        slot_numbers = {(each.source, slot): at for each in self._inputs for at, slot in enumerate(each.slots)}
        rows = [(numbers_of_places[_place(macro)], slot_numbers[_place(macro)[0], _slot(macro)]) for macro in macros]
        self._macros = _table(rows, 2)
        self._places = _table([(sources.index(source), row, absolute) for source, row, absolute in places], 3)
        self._num_slots = max([0, *(1 + slot_numbers[_place(macro)[0], _slot(macro)] for macro in joined)])
        self._terms = [_terms(own, ranges, columns, least) for least in (len(lines) + 1, _LEAST_SHARED)]

        texts = [_texts(line) for line in lines]
        literals = [text for each in texts for text in each[1:]] + [each[0] for each in texts]
        self._literals, whole = np.zeros((0, 2), np.uint64), _Input(0, [((), 0, "")], [])
        parts, known = np.zeros((len(literals), 1, 2), np.uint64), np.zeros((len(literals), 0), np.int32)
        self._describe(literals, np.arange(len(literals))[None], whole.cuts, whole.lines, parts, known)
        self._literals = parts.reshape(-1, 2)

    def _new_words(self) -> _Words:
        """Only the paddings, and the values of the usage views."""
        inputs, size, usage = self._inputs, 2 * self._reach, self._template.usage
        words = _Words(len(inputs), self._num_slots, max([0, *(len(each.lines) for each in inputs)]))
        for each in inputs:
            texts = [text for view, _, style in each.slots for text in paddings(view, style, self._reach)]
            cuts = _table([(slot, 0, required) for slot, required in enumerate(each.cuts[:, 2])], 3)
            rows, strings = words.reserve(size), np.arange(len(texts)).reshape(-1, size)
            self._describe(texts, strings, cuts, each.lines, words.parts[rows], words.known[rows])
        for number, each in enumerate(inputs):
            if isinstance(each.source, str):
                words.usage_starts[number] = self._add(words, each, [""] if usage is None else usage.classes).start
        words.bytes = 0
        return words

    def _rows_of(self, words: _Words, chunk: Tokens) -> NDArray[np.int32]:
        """The row [inputs,N] of each token's word, after adding the new ones."""
        size, usage = len(chunk.tokens), self._template.usage if self._reads_usage else None
        found, classes = np.empty((len(self._inputs), size), np.int32), None
        for number, (each, rows) in enumerate(zip(self._inputs, words.rows)):
            if isinstance(each.source, str):
                found[number] = words.usage_starts[number] + (
                    0 if classes is None else classes[VIEWS.index(each.source)]
                )
                continue
            before, rows.default_factory = len(rows), count(words.count).__next__
            try:
                found[number] = np.fromiter(map(rows.__getitem__, chunk.cells(each.source)), np.int32, size)
                new = list(map(compose, islice(reversed(rows), len(rows) - before)))[::-1] if len(rows) > before else []
            except TypeError:
                chunk.column(each.source)  # It raises the error that names the token.
                raise
            if new:
                added = self._add(words, each, new)
                words.bytes += sum(map(len, new))
                if usage is not None and each.source == 0:
                    words.usage[added] = usage.rows_of(new)
            if usage is not None and each.source == 0:
                classes = usage.look_up(words.usage[found[number]], chunk)
        return found

    def _add(self, words: _Words, source: _Input, values: list[str]) -> slice:
        """Describe some words, and return their rows."""
        stages: dict[View, Column] = {(): (values, np.arange(len(values), dtype=np.int32))}
        texts: list[str] = []
        types, firsts = [], []
        for view in source.views:
            found, own = apply_view(view, stages, self._template.frequent)
            types.append(own)
            firsts.append([len(texts)])
            texts += found
        merged = len(texts) < len(types) * len(values)  # Else each word has its own string in every view.
        strings = np.add(types, firsts, dtype=np.int64) if merged else np.arange(len(texts)).reshape(-1, len(values))
        rows = words.reserve(len(values))
        self._describe(texts, strings, source.cuts, source.lines, words.parts[rows], words.known[rows])
        return rows

    def _describe(
        self, texts: list[str], strings: Array, cuts: Array, lines: Array, parts: Array, known: Array
    ) -> None:
        packed, program = Strings.pack(texts), (lines, self._macros, self._literals, self._vocabulary.table)
        self._loops.describe_words(packed.text, packed.bounds, strings, cuts, *program, parts, known)


def _terms(
    own: list[int], ranges: list[tuple[int, int, int]], columns: dict[int, int], least: int
) -> tuple[Array, int, int]:
    """The `terms` of `loops.look_up`, in which `least` or more lines of one place are one term.

    Also returns how many such terms there are, and how many lines they hold. `own` is each line's one place, or -1.
    """
    terms, groups, sizes = [], dict[int, int](), Counter(own)
    for number, place in enumerate(own):
        if place < 0:
            terms.append((*ranges[number], -1))
        elif place not in groups:
            size = sizes[place] if sizes[place] >= least else 1
            terms.append((columns[number], columns[number] + size, 0, place))
            groups |= {place: size} if size > 1 else {}
    return _table(terms, 4), len(groups), sum(groups.values())


def _macros(line: Line) -> list[Macro]:
    return [piece for piece in line.pieces if isinstance(piece, Macro)]


def _texts(line: Line) -> list[str]:
    """The text before a line's first macro, and after each."""
    texts = [""]
    for piece in line.pieces:
        texts[-1:] = [texts[-1] + piece] if isinstance(piece, str) else [texts[-1], ""]
    return texts


def _reads_usage(macro: Macro) -> bool:
    return bool(macro.view) and macro.view[0] in VIEWS


def _place(macro: Macro) -> _Place:
    return str(macro.view[0]) if _reads_usage(macro) else macro.column, macro.row, macro.absolute


def _slot(macro: Macro) -> _Slot:
    return macro.view[_reads_usage(macro) :], macro.cut, macro.style


def _table(rows: Sequence[tuple[int, ...]], width: int) -> Array:
    return np.array(rows, np.int64).reshape(-1, width)
