"""How a table is punctuated, and its rows as lists of cells."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from torchlinear.text.readers.corpus import TITLE_ROWS, guard_formula
from torchlinear.text.readers.grid import SEPARATOR_HINT, split_blanks
from torchlinear.text.readers.lines import MAX_LINE_LENGTH, TextFile

_SAMPLE_LINES = 500
_QUOTED = re.compile(r'"((?:[^"]|"")*+)"')
_SINGLE_QUOTED = re.compile(r"'[^']*'[,;\t]")


class Row(NamedTuple):
    """A row of a table: the number of its first line, its lines, and its cells."""

    line: int
    lines: list[str]
    cells: list[str]

    @property
    def filled(self) -> int:
        """How many cells are not empty."""
        return sum(map(bool, self.cells))

    @property
    def names_separator(self) -> bool:
        """Whether it is Excel's line `sep=;`."""
        return self.lines[0].lstrip('"').startswith("sep=")


@dataclass(frozen=True)
class Dialect:
    """How a table is punctuated. With `literal`, a quote never hides a line end: programs write TSV that way."""

    delimiter: str
    quote: str = '"'
    literal: bool = False

    def rows(self, file: TextFile, lines: Iterable[str]) -> Iterator[Row]:
        """Divide lines into rows of stripped cells."""
        if self.literal:
            for number, line in enumerate(lines, 1):
                cells = split_blanks(line) if self.delimiter == " " else line.split(self.delimiter)
                yield Row(number, [line], [_unquote(cell.strip()) for cell in cells])
            return
        number, taken = 1, list[str]()

        def feed() -> Iterator[str]:
            for line in lines:
                taken.append(line)
                yield line.rstrip(" ") + "\n"

        # The csv module's own limit on a cell, which only this call can change, is below that of a long document.
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_LENGTH))
        reader = csv.reader(feed(), delimiter=self.delimiter, quotechar=self.quote, skipinitialspace=True, strict=True)
        try:
            for cells in reader:
                yield Row(number, taken, [cell.strip() for cell in cells])
                number, taken = number + len(taken), []
        except csv.Error as error:
            raise file.error(
                number, f"the quotes do not pair up ({error}); quote the whole cell, and double the quotes inside it"
            ) from None

    def extend(self, lines: Sequence[str], cells: Sequence[str]) -> str:
        """The text of a row with more cells at its end, and its line end."""
        added = io.StringIO()
        csv.writer(added, delimiter=self.delimiter, lineterminator="\n").writerow(map(guard_formula, cells))
        return "\n".join(lines) + self.delimiter + added.getvalue()

    def sample(self, file: TextFile) -> list[Row]:
        """The first rows that are not empty, up to any fault."""
        rows: list[Row] = []
        # The sample may end inside a quoted cell; a real fault is reported when the row is read.
        with suppress(ValueError):
            rows.extend(row for row in self.rows(file, file.head()[:_SAMPLE_LINES]) if any(row.cells))
        return rows


def guess_dialect(file: TextFile) -> tuple[Dialect, float]:
    """The dialect under which most rows have the same number of cells, above one; and the share that do.

    The share also tells tables from other files. `csv.Sniffer` and clevercsv give none, and miss more separators.
    """
    head = file.head()[:_SAMPLE_LINES]
    if head and (hint := SEPARATOR_HINT.fullmatch(head[0])):
        return Dialect(hint[1]), 1.0
    filled = sum(1 for line in head if line.strip())
    quote_mark = "'" if sum(1 for line in head if _SINGLE_QUOTED.match(line)) > filled / 2 else '"'
    best, best_share = Dialect(","), 0.0
    # On a tie the earlier wins: commas occur inside the cells of the others, as decimal marks or in text.
    for dialect in (Dialect("\t", literal=True), *(Dialect(mark, quote_mark) for mark in "\t;|,")):
        rows = dialect.sample(file)
        widths = Counter(len(cells) for _, _, cells in rows if len(cells) > 1)
        if widths:
            width = widths.most_common(1)[0][0]
            # Rows above the first of that width are a title, and count for little.
            first = next(index for index, row in enumerate(rows) if len(row.cells) == width)
            body = rows[first:] if first <= min(TITLE_ROWS, widths[width]) else rows
            share = widths[width] / len(body) - 0.001 * first - 0.5 * (len(rows) < filled / 20)
            if dialect.delimiter == "\t" and all(row.cells[0].endswith((",", ";")) for row in rows):
                share -= 0.5  # The tabs only align the cells.
            if share > best_share:
                best, best_share = dialect, share
    return best, best_share


def _unquote(cell: str) -> str:
    match = _QUOTED.fullmatch(cell)
    return match[1].replace('""', '"').strip() if match else cell
