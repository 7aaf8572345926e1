"""Tables with a sentence a row, whose cells hold lists: `['Ana', 'left']`, `["Ana", "left"]` or `Ana left`."""

import ast
import json
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from torchlinear.text.errors import quote
from torchlinear.text.examples import Example
from torchlinear.text.readers.corpus import TITLE_ROWS, Request, cell_text, check_width, fold_name, notice_title
from torchlinear.text.readers.dialect import Row, guess_dialect
from torchlinear.text.readers.grid import are_spans, split_blanks
from torchlinear.text.readers.json_lines import TAG_KEYS, TOKEN_KEYS, JsonCorpus
from torchlinear.text.readers.lines import TextFile

# NumPy, and so the `datasets` library, writes no commas between the items. Python's parser would join them.
_ITEM = r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+"|-?\d++"""
_LIST = re.compile(rf"\[\s*+(?:(?:{_ITEM})\s*+,?\s*+)*+\]")


class ListsCorpus(JsonCorpus):
    """Sentences from a table. Each row is read as a JSON object with the columns' names as its keys would be."""

    _format = "lists"

    def __init__(self, file: TextFile, request: Request) -> None:
        self._dialect = guess_dialect(file)[0]
        rows = self._dialect.sample(file)
        self._start, self._header, body = _split_header(rows, request)
        if any(row.line < self._start and not row.names_separator for row in rows):
            notice_title(file, self._start)
        self._names = self._header or [str(column) for column in range(len(body[0]) if body else 0)]
        if rows:
            check_width(file, rows[0].line, len(self._names))
        columns = list(zip(*body))
        self._bracketed = {index for index, cells in enumerate(columns) if _are_bracketed(cells)}
        spaced = {index for index, cells in enumerate(columns) if any(" " in cell for cell in cells)}
        self._lists = self._bracketed if len(self._bracketed) > request.labelled else self._bracketed | spaced
        super().__init__(file, replace(request, sequences=True))

    def annotate(self, record: Example, columns: Sequence[Sequence[Any]], names: Sequence[str]) -> str:
        if record.input is None:
            is_header = any(
                cells == self._header for _, _, cells in self._dialect.rows(self.file, record.lines) if cells
            )
            return self._dialect.extend(record.lines, names) if is_header else "\n".join(record.lines) + "\n"
        if self._bracketed:
            return self._dialect.extend(
                record.lines, [json.dumps(list(cells), ensure_ascii=False) for cells in columns]
            )
        return self._dialect.extend(record.lines, [" ".join(map(cell_text, cells)) for cells in columns])

    def _objects(self, lines: Iterable[str]) -> Iterator[tuple[int, list[str], dict[str, Any]]]:
        for number, row_lines, cells in self._dialect.rows(self.file, lines):
            if not any(cells) or cells == self._header or number < self._start:
                yield number, row_lines, {}
                continue
            if len(cells) != len(self._names):
                raise self.file.error(
                    number, f"expected {len(self._names)} cells like the first row, found {len(cells)}"
                )
            values = [self._value(number, column, cell) for column, cell in enumerate(cells)]
            yield number, row_lines, dict(zip(self._names, values))

    def _value(self, number: int, column: int, cell: str) -> str | list[str]:
        if column not in self._bracketed:
            return split_blanks(cell) if column in self._lists else cell
        try:
            return _parse_list(cell)
        except (ValueError, SyntaxError):
            raise self.file.error(number, f"expected a whole list such as ['a', 'b'], got {quote(cell)}") from None


def has_lists(file: TextFile, request: Request) -> bool:
    """Whether a table has a list of labels in each row, and a list of as many words; or, to be tagged, the words."""
    dialect, share = guess_dialect(file)
    _, header, body = _split_header(dialect.sample(file), request)
    names, columns = [fold_name(name) for name in header], list(zip(*body))
    if request.sequences and not request.labelled:
        like = request.like
        if (
            like is not None
            and like.format == "lists"
            and like.inputs
            and fold_name(like.names[like.inputs[0]]) in names
        ):
            return True
        if any(name in TOKEN_KEYS and _are_bracketed(cells) for name, cells in zip(names, columns)):
            return True
    if share < 0.8 or len(columns) < 2 or not (header or request.labelled):  # Text to be tagged has commas too.
        return False
    asked = TAG_KEYS if request.label_column is None else [fold_name(str(request.label_column))]
    label = next((index for index, name in enumerate(names) if name in asked), len(columns) - 1)
    lists = [
        [re.findall(_ITEM, cell) if _LIST.fullmatch(cell) else cell.split() for cell in cells] for cells in columns
    ]
    labels = lists.pop(label)
    tags = {tag for row in labels for tag in row}
    longest = max(map(len, labels))
    beside = [words for words in lists if sum(len(a) == len(b) for a, b in zip(words, labels)) >= 0.8 * len(labels)]
    are_lists = _are_bracketed(columns[label]) or (longest > 1 and "O" in tags and bool(header))
    if are_lists and are_spans(tag.strip("'\"") for tag in tags):
        return True  # These are no classes, so words that do not fit them are an error.
    if _are_bracketed(columns[label]) or are_spans(tags):
        return longest > 1 and bool(beside)
    # A class such as "very good" is no list of labels, even beside a cell of as many words.
    return longest > 3 and any(len({word for row in words for word in row}) > 1.5 * len(tags) for words in beside)


def _split_header(rows: Sequence[Row], request: Request) -> tuple[int, list[str], list[list[str]]]:
    """The line on which the table starts; its header, if it has one; and the rows below that are as wide."""
    rows = [row for row in rows if not row.names_separator]
    if not rows:
        return 1, [], []
    known = {*TOKEN_KEYS, *TAG_KEYS, *map(fold_name, request.like.names if request.like else ())}
    bracketed = [any(map(_LIST.fullmatch, cells)) for _, _, cells in rows[:TITLE_ROWS]]
    named = [sum(fold_name(cell) in known and not cell.isdigit() for cell in row.cells) for row in rows[:TITLE_ROWS]]
    if request.header is False:
        first = 0
    elif any(bracketed):
        first = max(0, bracketed.index(True) - 1)
    else:
        first = next((index for index, count in enumerate(named) if count > 1), 0)
    has_header = request.header
    if has_header is None:
        has_header = not bracketed[first] and (named[first] > 0 or any(bracketed))
    table = [cells for _, _, cells in rows[first:] if len(cells) == len(rows[first].cells)]
    return (rows[first].line, table[0], table[1:]) if has_header else (rows[first].line, [], table)


def _are_bracketed(cells: Sequence[str]) -> bool:
    return sum(1 for cell in cells if _LIST.fullmatch(cell)) > len(cells) / 2


def _parse_list(cell: str) -> list[str]:
    if not _LIST.fullmatch(cell):
        raise ValueError(cell)
    items = [_parse_item(item) for item in re.findall(_ITEM, cell)]
    "".join(items).encode()  # Half of a surrogate pair can be written as an escape, but is no character.
    return items


def _parse_item(item: str) -> str:
    if "\\" not in item:
        return item[1:-1] if item[0] in "'\"" else item
    try:
        return str(json.loads(item))
    except ValueError:
        with warnings.catch_warnings(action="ignore"):  # Python warns of an unknown escape, and keeps it.
            return str(ast.literal_eval(item))
