"""What the first lines of a file of tokens show: how they divide into cells, and the names of the columns."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from torchlinear.text.errors import notify, quote
from torchlinear.text.readers.corpus import (
    WORD_NAMES,
    Column,
    Request,
    check_width,
    find_column,
    fold_name,
    is_token_header,
    notice_title,
)
from torchlinear.text.readers.grid import (
    CONLLU_WIDTH,
    SEPARATOR_HINT,
    SPAN_LABEL,
    Grid,
    are_spans,
    sample_lines,
    title_length,
)
from torchlinear.text.readers.lines import TextFile

CONLLU_NAMES = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
CONLLU_ID = re.compile(r"[0-9]+([-.][0-9]+)?")
_DECLARED_NAMES = re.compile(r"#\s*global\.columns\s*=(.*)")  # The first line of CoNLL-U Plus.


class KeyColumn(NamedTuple):
    """One key of a column whose cells are like `SpaceAfter=No|name=B-PER`, read as a column of its own."""

    source: int
    key: str
    missing: str = "_"

    def read(self, cell: str) -> str:
        """The key's value in a cell."""
        pairs = (pair.partition("=") for pair in cell.split("|"))
        return next((value for key, _, value in pairs if key.casefold() == self.key.casefold()), self.missing)

    def write(self, cell: str, value: str) -> str:
        """The cell with this value under the key. A new key is sorted in, as CoNLL-U asks of FEATS."""
        pairs = [] if cell == "_" else cell.split("|")
        keys = [pair.partition("=")[0].casefold() for pair in pairs]
        new = [] if value == "_" else [f"{self.key}={value}"]
        if self.key.casefold() in keys:
            place = keys.index(self.key.casefold())
            pairs[place : place + 1] = new
        elif new:
            pairs = sorted(pairs + new, key=str.casefold)
        return "|".join(pairs) or "_"


class Sample:
    """The beginning of a file of tokens.

    Attributes:
        grid: how its lines divide into cells.
        line: the number of its first line with cells.
        title_length: how many lines stand above the table.
        header: the text of its header, which files that were joined repeat; None if it has none.
        rows: the cells of its first tokens, and after them those of `key_columns`.
        names: a name for each of those cells, or none.
        key_columns: the columns such as `misc.name` that were asked for.
        conllu: whether it is CoNLL-U.
        has_ids: whether its first column holds CoNLL-U's IDs, as that of CoNLL-U Plus may.
    """

    def __init__(self, file: TextFile, request: Request, *, conllu: bool | None = None) -> None:
        lines = sample_lines(file)
        self.file, self.line = file, lines[0][0] if lines else 1
        self.title_length = title_length(file)
        if any(line.strip() and not SEPARATOR_HINT.fullmatch(line) for line in file.head()[: self.title_length]):
            notice_title(file, self.line)
        self.header: str | None = None
        self.grid = grid = Grid.guess([line for _, line in lines])
        check_width(file, self.line, grid.width)
        rows = [grid.split(line) for _, line in lines]
        self.rows = [row for row in rows if len(row) == grid.width and any(row)]
        self.names: tuple[str, ...] = ()
        if self.rows and self.rows[0] is rows[0] and _is_header(rows[0], self.rows[1:], request):
            self.names, self.header = tuple(rows[0]), lines[0][1]
            self.rows = [row for row in self.rows if row != rows[0]]
            if request.header is None:
                notify(f"{file.name}, line {self.line}: taken as a header; --no-header reads it as a token")
        numbered = 2 * sum(bool(CONLLU_ID.fullmatch(row[0])) for row in self.rows) > len(self.rows)
        # Columns beyond the tenth are what `tag` appends.
        self.conllu = (numbered and 0 <= grid.width - CONLLU_WIDTH <= 2) if conllu is None else conllu
        declared = _DECLARED_NAMES.match(file.head()[0]) if lines else None
        names = tuple(declared[1].lower().split()) if declared else ()
        if names and len(names) <= grid.width:
            self.conllu = names[:CONLLU_WIDTH] == CONLLU_NAMES
        else:
            names = CONLLU_NAMES if self.conllu and lines else ()
        if len(names) > grid.width:
            raise file.error(self.line, f"CoNLL-U has {CONLLU_WIDTH} columns, found {grid.width}")
        if names:
            self.names = (*names, *map(str, range(len(names), grid.width)))
        self.has_ids = names[:1] == ("id",)
        self.key_columns: list[KeyColumn] = []
        labels = self.listed(request.label_column) if isinstance(request.label_column, str) else ()
        asked = (request.word_column, *labels, *(request.feature_columns or ()))
        self._add_key_columns((name for name in asked if isinstance(name, str)), required=request.labelled)
        self._add_key_columns(request.like.names if request.like else (), required=False)

    @property
    def width(self) -> int:
        """The number of columns, with the key columns."""
        return self.grid.width + len(self.key_columns)

    def find(self, column: Column) -> int:
        """The index of a column. Numbers count only the file's own."""
        return find_column(self.file, column, self.grid.width, self.names)

    def listed(self, text: str) -> list[str]:
        """The columns of a list such as "upos,feats". A column's own name may have a comma."""
        return [text] if self.named([fold_name(text)]) is not None else [name.strip() for name in text.split(",")]

    def named(self, names: Iterable[str]) -> int | None:
        """The first column that has one of these names, which are folded."""
        return next((index for index, name in enumerate(self.names) if fold_name(name) in names), None)

    def cells(self, column: int) -> list[str]:
        """The cells of a column."""
        return [row[column] for row in self.rows]

    def _add_key_columns(self, names: Iterable[str], *, required: bool) -> None:
        for name in names:
            column_name, _, key = name.partition(".")
            source = self.named([fold_name(column_name)])
            if not key or source is None or self.named([fold_name(name)]) is not None:
                continue
            column = KeyColumn(source, key)
            values = set(map(column.read, self.cells(source))) - {column.missing}
            if required and not values:
                raise self.file.error(0, f"no cell of {column_name} in its first lines has the key {quote(key)}")
            if are_spans(values):
                column = column._replace(missing="O")
            self.key_columns.append(column)
            self.names += (name,)
            for row in self.rows:
                row.append(column.read(row[source]))


def _is_header(cells: list[str], below: list[list[str]], request: Request) -> bool:
    if request.header is not None:
        return request.header
    names = {fold_name(cell) for cell in cells}
    if request.like and len(names) > 1 and names <= {fold_name(name) for name in request.like.names}:
        return True
    if request.like and request.like.header is False:
        return False
    if is_token_header(cells):
        return True
    below = [row for row in below if row != cells]
    columns = list(zip(cells, zip(*below)))
    if any(len(cell) > 2 and not SPAN_LABEL.match(cell) and are_spans(column) for cell, column in columns):
        return bool(names & WORD_NAMES) or (len(below) > 2 and not any(cell in column for cell, column in columns))
    return bool(names & WORD_NAMES) and len(below) >= 50 and not any(cell in column for cell, column in columns)
