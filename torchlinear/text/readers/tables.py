"""CSV and TSV, an example a row, as programs and spreadsheets save them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from torchlinear.text.errors import quote
from torchlinear.text.examples import Example
from torchlinear.text.readers.corpus import (
    Corpus,
    Request,
    Schema,
    cell_text,
    check_width,
    find_column,
    fold_name,
    unguard_formula,
)
from torchlinear.text.readers.dialect import Dialect, guess_dialect
from torchlinear.text.readers.fields import Profile, cell_value, choose_fields, input_keys
from torchlinear.text.readers.header import find_start
from torchlinear.text.readers.lines import TextFile


class TableCorpus(Corpus):
    """Examples in rows. An input is a text if that is the only input column, and otherwise a feature dict."""

    sequences = False

    def __init__(self, file: TextFile, request: Request) -> None:
        self.file, self._labelled, self._dialect = file, request.labelled, _choose_dialect(file, request)
        rows = self._dialect.sample(file)
        self._width = Counter(len(row.cells) for row in rows).most_common(1)[0][0] if rows else 0
        if rows:
            check_width(file, rows[0].line, self._width)
        self._start, self._header = find_start(file, rows, self._width, request) if rows else (1, [])
        names = (self._header + [""] * self._width)[: self._width] if self._header else []
        trained = request.like if request.like is not None and request.like.kinds else None
        # What a column holds is decided from all of it, unless a model has decided or the file is a pipe.
        whole_file = file.repeatable and trained is None
        profiles = [Profile() for _ in range(self._width)]
        for number, _, cells in self._dialect.rows(file, file) if whole_file else rows:
            if self._is_example(number, cells):
                self._check_cells(number, cells)
                for profile, cell in zip(profiles, cells):
                    profile.add(number, cell)
        if not rows or (whole_file and not profiles[0].cells):
            self.schema = Schema("csv")
        elif trained is not None:
            self.schema = self._like(trained, names, request)
        else:
            self.schema = choose_fields(file, "csv", names, profiles, request)
        self._keys = input_keys(trained or self.schema)
        # A column's decimal mark is the one that its own numbers show, else the table's, else the training file's.
        shown = set().union(*(profiles[column].marks for column in self.schema.inputs))
        shown = shown or ({request.like.decimal} if request.like and request.like.decimal else set())
        self.schema = replace(self.schema, decimal=min(shown) if len(shown) == 1 else None)
        choices = [profiles[column].marks or shown for column in self.schema.inputs]
        self._marks = [request.decimal or (min(marks) if len(marks) == 1 else None) for marks in choices]

    def records(self) -> Iterator[Example]:
        fields = list(zip(self.schema.inputs, self._keys, self.schema.kinds, self._marks))
        label = self.schema.label if self._labelled else None
        for number, lines, cells in self._dialect.rows(self.file, self.file):
            if not self._is_example(number, cells):
                yield Example(None, None, number, lines, file=self.file.name)
                continue
            self._check_cells(number, cells)
            if label is not None and not cells[label]:
                raise self.file.error(number, f"the label (column {label}) is empty; fill it in or remove the row")
            example: dict[str, Any] = {}
            for column, key, kind, mark in fields:
                try:
                    if (cell := cell_value(cells[column], kind, mark)) is not None:
                        example[key] = cell
                except ValueError as error:
                    raise self.file.error(number, f"{quote(cells[column])} in column {quote(key)}: {error}") from None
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

    def _check_cells(self, number: int, cells: list[str]) -> None:
        if len(cells) < self._width:
            remedy = "add the missing cells or remove the row"
        elif any(cells[self._width :]):
            remedy = f"a cell that holds {self._dialect.delimiter!r} needs quotes"
        else:
            return
        raise self.file.error(number, f"expected {self._width} cells like the other rows, found {len(cells)}; {remedy}")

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


def _choose_dialect(file: TextFile, request: Request) -> Dialect:
    """The likeliest dialect. If no separator fits, the lines are whole texts, or cells with spaces between them."""
    dialect, share = guess_dialect(file)
    if share >= 0.5:
        return dialect
    if request.like and request.like.takes_text:
        return Dialect("\t", literal=True)
    spaced = Dialect(" ", literal=True)
    return spaced if len({len(row.cells) for row in spaced.sample(file)}) == 1 else dialect
