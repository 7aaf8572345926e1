"""CSV and TSV, an example a row, as programs and spreadsheets save them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any

from torchlinear.text.errors import notify, quote
from torchlinear.text.examples import Example
from torchlinear.text.readers.corpus import (
    MAX_COLUMNS,
    Corpus,
    Request,
    Schema,
    cell_text,
    find_column,
    fold_name,
    unguard_formula,
)
from torchlinear.text.readers.dialect import TITLE_ROWS, Dialect, Row, guess_dialect
from torchlinear.text.readers.fields import (
    LIKELY_LABEL_NAMES,
    SURE_LABEL_NAMES,
    TEXT_NAMES,
    Profile,
    choose_fields,
    input_keys,
)
from torchlinear.text.readers.lines import TextFile
from torchlinear.text.readers.numbers import MISSING, parse_number, readings


class TableCorpus(Corpus):
    """Examples in rows. An input is a text if that is the only input column, and otherwise a feature dict."""

    sequences = False

    def __init__(self, file: TextFile, request: Request) -> None:
        self.file = file
        self._dialect, share = guess_dialect(file)
        if share < 0.5 and not (request.like and request.like.takes_text):
            spaced = Dialect(" ", literal=True)
            if len({len(cells) for _, _, cells in spaced.sample(file)}) == 1:
                self._dialect = spaced
        elif share < 0.5:
            self._dialect = Dialect("\t", literal=True)
        self._labelled = request.labelled
        rows = self._dialect.sample(file)
        self._width = Counter(len(cells) for _, _, cells in rows).most_common(1)[0][0] if rows else 0
        if self._width > MAX_COLUMNS:
            raise file.error(rows[0][0], f"{self._width:,} columns are beyond the limit of {MAX_COLUMNS:,}")
        self._start, self._header = self._find_start(rows, request)
        names = (self._header + [""] * self._width)[: self._width] if self._header else []
        profiles = [Profile() for _ in range(self._width)]
        whole_file = file.repeatable and not (request.like and request.like.kinds)
        for number, _, cells in self._dialect.rows(file, file) if whole_file else rows:
            if self._is_example(number, cells):
                for profile, cell in zip(profiles, self._fitted(number, cells)):
                    profile.add(number, cell)
        if not rows or not (profiles[0].cells or not whole_file):
            self.schema = self._meaning = Schema("csv")
        elif request.like is not None and request.like.kinds:
            self.schema, self._meaning = self._like(request.like, names, request), request.like
        else:
            self.schema = self._meaning = choose_fields(file, "csv", names, profiles, request)
        # A column's decimal mark is the one that its own numbers show, else the table's, else the training file's.
        shown = set().union(*(profiles[column].marks for column in self.schema.inputs))
        shown = shown or ({request.like.decimal} if request.like and request.like.decimal else set())
        choices = [profiles[column].marks or shown for column in self.schema.inputs]
        self._marks = [request.decimal or (min(marks) if len(marks) == 1 else None) for marks in choices]

    def records(self) -> Iterator[Example]:
        fields = list(zip(self.schema.inputs, input_keys(self._meaning), self.schema.kinds, self._marks))
        label = self.schema.label if self._labelled else None
        for number, lines, cells in self._dialect.rows(self.file, self.file):
            if not self._is_example(number, cells):
                yield Example(None, None, number, lines, file=self.file.name)
                continue
            cells = self._fitted(number, cells)
            if label is not None and not cells[label]:
                raise self.file.error(number, f"the label (column {label}) is empty; fill it in or remove the row")
            example: dict[str, Any] = {}
            for column, key, kind, mark in fields:
                cell = cells[column]
                if kind == "text":
                    example[key] = cell
                elif kind == "categorical":
                    if cell:
                        example[key] = " ".join(cell.split())
                elif cell.casefold() in MISSING:
                    example[key] = "missing"  # An attribute of its own: leaving it out would claim that it is 0.
                else:
                    try:
                        example[key] = parse_number(cell, mark)
                    except ValueError as error:
                        raise self.file.error(number, f"{quote(cell)} in column {quote(key)}: {error}") from None
            value = example[fields[0][1]] if self.schema.takes_text else example
            answer = None if label is None else unguard_formula(" ".join(cells[label].split()))
            yield Example(value, answer, number, lines, (0,), file=self.file.name)

    def annotate(self, record: Example, columns: Sequence[Sequence[Any]], names: Sequence[str]) -> str:
        if record.input is not None:
            return self._dialect.extend(record.lines, [cell_text(column[0]) for column in columns])
        if self._header and record.line == self._start:
            return self._dialect.extend(record.lines, names)
        return "\n".join(record.lines) + "\n"

    def _is_example(self, number: int, cells: list[str]) -> bool:
        """False for the title, empty rows, and the header, which joined files repeat."""
        return number >= self._start and any(cells) and cells != self._header

    def _fitted(self, number: int, cells: list[str]) -> list[str]:
        if len(cells) < self._width or any(cells[self._width :]):
            raise self.file.error(
                number,
                f"expected {self._width} cells like the other rows, found {len(cells)}; "
                + (
                    f"a cell that holds {self._dialect.delimiter!r} needs quotes"
                    if len(cells) > self._width
                    else "add the missing cells or remove the row"
                ),
            )
        return cells

    def _find_start(self, rows: list[Row], request: Request) -> tuple[int, list[str]]:
        """The line on which the table begins, below any title; and its header, if it has one."""
        if not rows:
            return 1, []
        asked = (request.label_column, *(request.feature_columns or ()), *request.text_columns)
        known = {fold_name(name) for name in asked if isinstance(name, str) and not name.lstrip("-").isdigit()}
        known |= {fold_name(name) for name in request.like.names if name} if request.like else set()
        known |= SURE_LABEL_NAMES | TEXT_NAMES | (LIKELY_LABEL_NAMES - {"y"})
        first, has_header = None, False
        for index, (_, _, cells) in enumerate(rows[:TITLE_ROWS] if request.header is not False else []):
            filled = sum(map(bool, cells))
            if filled > min(1, self._width - 1) and filled >= self._width / 2 and len(cells) <= self._width + 1:
                later = {cell for row in rows[index + 1 :] if row[2] != cells for cell in row[2]}
                if any(fold_name(cell) in known and cell not in later for cell in cells) and (
                    first is None or self._looks_like_header(cells, rows[index + 1 :])
                ):
                    first, has_header = index, True
                    break
                if first is None and len(cells) >= self._width:
                    first = index
        if first is None:
            first = next(index for index, row in enumerate(rows) if len(row[2]) == self._width)
        number, _, cells = rows[first]
        if not has_header:
            has_header = self._looks_like_header(cells, rows[first + 1 :]) if request.header is None else request.header
            if request.header is None and request.like is not None and request.like.kinds:
                # A header would have shown the model's names.
                has_header &= len(rows) >= 20 and request.like.header is not False
            if has_header and request.header is None:
                notify(f"{self.file.name}, line {number}: taken as the header; --no-header reads it as an example")
        if not has_header:  # With no header below it, only a lone cell can pass for a title.
            first = next((index for index in range(first) if sum(map(bool, rows[index][2])) > 1), first)
            number = rows[first][0]
        if any(not lines[0].lstrip('"').startswith("sep=") for _, lines, _ in rows[:first]):
            notify(f"{self.file.name}: the table starts on line {number}; what is above is taken as a title")
        if has_header and not any(cells[self._width :]) and len(cells) > self._width and len(rows) > 1:
            return number, cells
        if has_header and len(cells) != self._width and any(chain(cells[self._width :], *_beyond(rows, len(cells)))):
            raise self.file.error(number, f"the header has {len(cells)} cells, but most rows have {self._width}")
        return number, cells if has_header else []

    def _looks_like_header(self, cells: list[str], below: list[Row]) -> bool:
        """Whether a row stands out: a word above numbers, or in every column of classes a value that never recurs."""
        columns = list(zip(*(row[2] for row in below if len(row[2]) == len(cells) and row[2] != cells)))
        standing_out = []
        for cell, column in zip(cells, columns):
            values = [value for value in islice(column, 50) if value.casefold() not in MISSING]
            if values and all(map(readings, values)):
                if readings(cell):
                    return False
                standing_out.append(cell.casefold() not in MISSING | {"nan"})
            elif values and len(set(column)) <= len(column) / 2:
                if cell in column:
                    return False
                standing_out.append(len(set(column)) <= len(column) / 3 or len(column) < 20)
        return any(standing_out) and not any(cell.count(" ") > 4 for cell in cells)

    def _like(self, like: Schema, names: Sequence[str], request: Request) -> Schema:
        """Where this file has the columns that a model was trained on: by name if both have names, else by place."""
        width, label = self._width, None
        if request.feature_columns is not None:
            inputs = [find_column(self.file, column, width, names) for column in request.feature_columns]
            if len(inputs) != len(like.inputs):
                raise self.file.error(0, f"the model takes {len(like.inputs)} feature columns, got {len(inputs)}")
            label = like.label if width == like.width else None
        elif names and like.names and [fold_name(name) for name in names] != [fold_name(n) for n in like.names]:
            inputs = [find_column(self.file, like.names[column] or column, width, names) for column in like.inputs]
            if request.labelled and request.label_column is None and like.label is not None:
                label = find_column(self.file, like.names[like.label] or like.label, width, names)
        elif width == like.width:
            inputs, label = list(like.inputs), like.label
        elif width == like.width - 1 and like.label is not None and not request.labelled:
            inputs = [column - (column > like.label) for column in like.inputs]
        elif width == len(like.inputs) and not request.labelled:
            inputs = list(range(width))
        else:
            raise self.file.error(
                self._start,
                f"found {width} columns, but the model was trained on {like.width}, the label included; "
                "give the table the same header, or use --feature-columns",
            )
        if request.label_column is not None:
            label = find_column(self.file, request.label_column, width, names)
        if request.labelled and label is None:
            raise self.file.error(self._start, "it is not clear which column is the label; give --label-column")
        return Schema("csv", width, tuple(inputs), label, tuple(names), like.kinds)


def _beyond(rows: list[Row], width: int) -> Iterator[list[str]]:
    return (cells[width:] for _, _, cells in rows)
