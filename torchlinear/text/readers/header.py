"""Where a table of examples starts, below any title, and whether its first row is a header."""

from itertools import islice

from torchlinear.text.errors import notify
from torchlinear.text.readers.corpus import TITLE_ROWS, Request, fold_name, is_token_header, notice_title
from torchlinear.text.readers.dialect import Row
from torchlinear.text.readers.fields import LIKELY_LABEL_NAMES, SURE_LABEL_NAMES, TEXT_NAMES
from torchlinear.text.readers.lines import TextFile
from torchlinear.text.readers.numbers import MISSING, readings

_ENOUGH_ROWS = 20


def find_start(file: TextFile, rows: list[Row], width: int, request: Request) -> tuple[int, list[str]]:
    """The line on which the table begins, and its header, which is empty if it has none. Most rows have `width`."""
    first, has_header = _first_row(rows, width, request)
    if not has_header and request.header is not None:
        has_header = request.header
    elif not has_header and _may_guess(rows, request) and _stands_out(rows[first], rows[first + 1 :]):
        has_header = True
        notify(f"{file.name}, line {rows[first].line}: taken as the header; --no-header reads it as an example")
    if not has_header:  # With no header below it, only a lone cell can pass for a title.
        first = next((index for index in range(first) if rows[index].filled > 1), first)
    line, _, cells = rows[first]
    is_alone = request.labelled and all(row.cells == cells for row in rows[first:])
    if is_alone and not has_header and request.header is None and not any(map(readings, cells)):
        notify(f"{file.name}, line {line}: its only row is taken as an example; if that is a header, the file is empty")
    if not all(row.names_separator for row in rows[:first]):
        notice_title(file, line)
    # A header may differ in width from the rows only by empty cells.
    too_short = len(cells) < width and any(any(row.cells[len(cells) :]) for row in rows)
    if has_header and (too_short or any(cells[width:])):
        raise file.error(line, f"the header has {len(cells)} cells, but most rows have {width}")
    return line, cells if has_header else []


def _first_row(rows: list[Row], width: int, request: Request) -> tuple[int, bool]:
    """The index of the first row that is no title, and whether it has a name that marks it as the header."""
    known, first = _known_names(request), None
    for index, row in enumerate(rows[:TITLE_ROWS] if request.header is not False else []):
        if row.filled < max(min(2, width), width / 2) or len(row.cells) > width + 1:
            continue
        below = rows[index + 1 :]
        later = {cell for other in below if other.cells != row.cells for cell in other.cells}
        names = [cell for cell in row.cells if cell not in later]
        is_named = is_token_header(names) or any(fold_name(name) in known for name in names)
        if is_named and (first is None or _stands_out(row, below)):
            return index, True
        if first is None and len(row.cells) >= width:
            first = index
    return next(index for index, row in enumerate(rows) if len(row.cells) == width) if first is None else first, False


def _known_names(request: Request) -> set[str]:
    """The names that the caller gave, those of the training file, and the usual ones."""
    asked = (request.label_column, *(request.feature_columns or ()), *request.text_columns)
    names = [name for name in asked if isinstance(name, str) and not name.lstrip("-").isdigit()]
    names += filter(None, request.like.names if request.like else ())
    return {*map(fold_name, names), *SURE_LABEL_NAMES, *TEXT_NAMES, *(LIKELY_LABEL_NAMES - {"y"})}


def _may_guess(rows: list[Row], request: Request) -> bool:
    """A file for a trained model would have the model's names in its header, so other names need strong evidence."""
    like = request.like
    return like is None or not like.kinds or (len(rows) >= _ENOUGH_ROWS and like.header is not False)


def _stands_out(row: Row, below: list[Row]) -> bool:
    """Whether a row has a word above numbers, or in every column of classes a value that never comes again."""
    columns = zip(*(other.cells for other in below if len(other.cells) == len(row.cells) and other.cells != row.cells))
    signs = []
    for cell, column in zip(row.cells, columns):
        values = [value for value in islice(column, 50) if value.casefold() not in MISSING]
        if values and all(map(readings, values)):
            if readings(cell):
                return False
            signs.append(cell.casefold() not in MISSING | {"nan"})
        elif values and len(set(column)) <= len(column) / 2:
            if cell in column:
                return False
            signs.append(len(set(column)) <= len(column) / 3 or len(column) < _ENOUGH_ROWS)
    return any(signs) and not any(cell.count(" ") > 4 for cell in row.cells)
