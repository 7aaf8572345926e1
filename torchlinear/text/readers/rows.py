"""Tables that are already in memory: data frames, and rows as the `csv` module gives them.

They become the examples that the same table gives as a file, so a model answers alike in Python and on the command
line. A data frame is anything with `columns` whose columns have `to_list`, as those of pandas and Polars do.
"""

import datetime
from collections.abc import Iterator, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np

from torchlinear.text.errors import InputError, InputTypeError, notify, quote
from torchlinear.text.examples import MISSING_NUMBER
from torchlinear.text.readers.corpus import Schema, fold_name
from torchlinear.text.readers.fields import Profile, cell_value, column_kind, input_keys

_NO_VALUE = frozenset({"None", "nan", "<NA>", "NaT"})  # As Python and pandas print them.
_NESTED = (Mapping, list, tuple, set, np.ndarray)


def frame_schema(frame: Any, labels: Any) -> Schema:
    """What each column of a data frame holds. Labels that have a name count as a last column of that name."""
    names = list(map(str, frame.columns))
    if not names:
        raise InputError("the data frame has no columns")
    _check_distinct(list(map(fold_name, names)))
    kinds = tuple(_kind(name, frame[key]) for name, key in zip(names, frame.columns))
    label = getattr(labels, "name", None)
    if label in list(frame.columns) and frame[label].to_list() == labels.to_list():
        raise InputError(f"the labels are also the column {quote(label)} of the data frame; drop it from the inputs")
    inputs = tuple(range(len(names)))
    if isinstance(label, str) and label and fold_name(label) not in map(fold_name, names):
        return Schema("csv", len(names) + 1, inputs, len(names), (*names, label), kinds)
    return Schema("csv", len(names), inputs, None, tuple(names), kinds)


def _kind(name: str, column: Any) -> str:
    cells = [cell for cell in column.to_list() if not _is_missing(cell)]
    types = set(map(type, cells))
    if _is_declared_category(column):
        return "categorical"
    if types and all(map(_is_number, types)):
        return "numeric"
    if any(issubclass(each, (*_NESTED, datetime.date, datetime.timedelta)) for each in types):
        raise InputTypeError(
            f"the column {quote(name)} holds values such as {quote(cells[0])}; make numbers or strings of them"
        )
    profile = Profile()
    for cell in cells:
        profile.add(0, str(cell).strip())
    if (kind := column_kind(fold_name(name), profile)) is None:
        assert profile.first_word is not None
        raise InputError(
            f"the column {quote(name)} holds numbers, but also {quote(profile.first_word[1])}; "
            "mend that cell, or give the column the type 'category'"
        )
    return kind


class RowReader:
    """Makes examples of rows, for a model that was trained on a table of this schema."""

    def __init__(self, schema: Schema) -> None:
        self._schema, self._keys = schema, input_keys(schema)
        self._last: tuple[tuple[object, ...], list[int | None]] = (), [None] * len(self._keys)

    def rows(self, frame: Any) -> "FrameRows":
        """The rows of a data frame, with only the columns that the model reads. It must have them all."""
        names = list(frame.columns)
        columns = {}
        for key, kind, place in zip(self._keys, self._schema.kinds, self._places(names)):
            if place is None:
                raise InputError(f"the data frame has no column {quote(key)}, which the model reads")
            columns[key] = cells = (column := frame[names[place]]).to_list()
            is_read_as_numbers = kind == "categorical" and not _is_declared_category(column)
            if is_read_as_numbers and any(_is_number(type(cell)) and not _is_missing(cell) for cell in cells):
                notify(
                    f"the column {quote(key)} holds categories, and came as numbers, which have lost any leading "
                    "zeros; read it as strings"
                )
        return FrameRows(columns)

    def example(self, row: Any) -> Any:
        """The example of a dict from names to cells, or of a list of cells. An example that it gave stays as it is."""
        if isinstance(row, Mapping):
            cells, places = list(row.values()), self._places_in(row)
        elif isinstance(row, list | tuple | np.ndarray):
            cells, places = list(row), self._by_position(len(row))
            if not places:
                raise InputError(f"the model reads rows of {len(self._keys)} columns, got {quote(row)}")
        else:
            return row
        example = {}
        for key, kind, place in zip(self._keys, self._schema.kinds, places):
            if place is not None or kind == "text":
                try:
                    value = self._value(None if place is None else cells[place], kind)
                except ValueError as error:
                    raise InputError(f"{quote(cells[place or 0])} in column {quote(key)}: {error}") from None
                if value is not None:
                    example[key] = value
        return example[self._keys[0]] if self._schema.takes_text else example

    def _value(self, cell: Any, kind: str) -> Any:
        if _is_missing(cell):
            cell = ""
        elif isinstance(cell, _NESTED):
            return " ".join(map(str, cell)) if kind == "text" else cell
        elif kind == "numeric" and not isinstance(cell, str):
            return float(cell) if isinstance(cell, Number) else cell  # type: ignore[arg-type]
        elif kind == "numeric" and cell == MISSING_NUMBER:
            return cell
        elif isinstance(cell, bool) and self._schema.format == "jsonl":
            cell = str(cell).lower()
        elif isinstance(cell, float) and cell.is_integer() and self._schema.format != "jsonl":
            cell = int(cell)  # A missing value makes floats of a column of whole numbers.
        return cell_value(str(cell).strip(), kind, self._schema.decimal)

    def _places_in(self, row: Mapping[object, object]) -> Sequence[int | None]:
        names = tuple(row)
        if names != self._last[0]:
            places = self._places(names)
            if absent := [key for key, place in zip(self._keys, places) if place is None]:
                known = set(map(fold_name, (*self._keys, *self._schema.names)))
                if strange := [name for name in names if _folded(name) not in known]:
                    notify(f"a row has no column {quote(absent[0])}, and the model reads no {quote(strange[0])}")
            self._last = names, places
        return self._last[1]

    def _places(self, names: Sequence[object]) -> list[int | None]:
        """Where each input is among these names. Position decides if one side has no names."""
        folded = list(map(_folded, names))
        wanted = [fold_name(key) for key in self._keys]
        exact = {name: place for place, name in enumerate(names)}
        _check_distinct([own for name, own in zip(names, folded) if own in wanted and name not in self._keys])
        loose = {name: place for place, name in enumerate(folded)}
        places = [exact.get(key, loose.get(name)) for key, name in zip(self._keys, wanted)]
        if not names or any(place is not None for place in places):
            return places
        unnamed = not self._schema.names or not any(isinstance(name, str) for name in names)
        if unnamed and (positions := self._by_position(len(names))):
            return list(positions)
        raise InputError(f"the model reads the columns {quote(self._keys)}, and got only {quote(list(names))}")

    def _by_position(self, width: int) -> Sequence[int]:
        """The inputs of a whole row, of one without its label, or of one that has only them; else nothing."""
        schema = self._schema
        if width == schema.width:
            return schema.inputs
        if width == schema.width - 1 and schema.label is not None:
            return [column - (column > schema.label) for column in schema.inputs]
        return range(width) if width == len(schema.inputs) else ()


class FrameRows:
    """Columns as a dict for each row, as often as they are read."""

    def __init__(self, columns: dict[str, list[Any]]) -> None:
        self._columns = columns

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (dict(zip(self._columns, row)) for row in zip(*self._columns.values()))


def _is_missing(cell: object) -> bool:
    if isinstance(cell, float):
        return cell != cell
    return not isinstance(cell, (str, int, *_NESTED)) and str(cell) in _NO_VALUE


def _is_number(kind: type) -> bool:
    return kind is not bool and issubclass(kind, Number)


def _is_declared_category(column: Any) -> bool:
    return str(column.dtype).lower().startswith(("categor", "enum"))


def _folded(name: object) -> str:
    """`csv.DictReader` leaves a byte-order mark, and the quotes after it, in the first name."""
    return fold_name(str(name).lstrip("\ufeff").strip('"'))


def _check_distinct(names: Sequence[str]) -> None:
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise InputError(f"two columns are named {quote(twice)}, apart from case and spacing; rename one")
