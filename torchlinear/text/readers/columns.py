"""CoNLL columns and CoNLL-U: a token a line, a blank line between sentences.

The first lines settle the separator and the number of columns. Every later line must agree, or be a comment.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any

from torchlinear.text.errors import notify, quote
from torchlinear.text.examples import Example
from torchlinear.text.readers.corpus import (
    LABEL_NAMES,
    MAX_COLUMNS,
    WORD_NAMES,
    Corpus,
    Request,
    Schema,
    cell_text,
    fold_name,
    paragraphs,
)
from torchlinear.text.readers.grid import DOCUMENT_START, METADATA, SPAN_LABEL, Grid, sample_lines, split_blanks
from torchlinear.text.readers.lines import HEAD_LINES, TextFile
from torchlinear.text.readers.roles import Sample, choose_columns

CONLLU_NAMES = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")

_CONLLU_ID = re.compile(r"[0-9]+([-.][0-9]+)?")

_Cells = tuple[Sequence[int], Sequence[Sequence[str]]]  # Which lines of a sentence hold tokens, and their columns.


class ColumnCorpus(Corpus):
    """Sentences in CoNLL columns or CoNLL-U. A token is its word, or a tuple of the word and the feature columns."""

    sequences = True

    def __init__(self, file: TextFile, request: Request, *, conllu: bool | None = None) -> None:
        self.file = file
        self._labelled = request.labelled
        sample = sample_lines(file)
        first_line = sample[0][0] if sample else 1
        self._grid = grid = Grid.guess([line for _, line in sample])
        if grid.width > MAX_COLUMNS:
            raise file.error(first_line, f"{grid.width:,} columns are beyond the limit of {MAX_COLUMNS:,}")
        rows = [grid.split(line) for _, line in sample]
        names: tuple[str, ...] = ()
        self._header_line = 0
        if rows and len(rows[0]) == grid.width and _is_header(rows[0], request):
            names, self._header_line = tuple(rows.pop(0)), first_line
            if request.header is None:
                notify(f"{file.name}, line {first_line}: taken as a header; --no-header reads it as a token")
        rows = [row for row in rows if len(row) == grid.width and any(row)]
        self._last_cells = {row[-1] for row in rows}
        numbered = 2 * sum(bool(_CONLLU_ID.fullmatch(row[0])) for row in rows) > len(rows)
        # Columns beyond the tenth are what `tag` appends.
        self._conllu = (numbered and 10 <= grid.width <= 12) if conllu is None else conllu
        if self._conllu and sample:
            if grid.width < 10:
                raise file.error(first_line, f"CoNLL-U has 10 columns, found {grid.width}")
            names = (*CONLLU_NAMES, *map(str, range(10, grid.width)))
        seen = Sample(file, first_line, grid.width, names, rows, self._conllu)
        head = file.head()
        if request.labelled and len(head) >= HEAD_LINES and all(line.strip().strip(grid.separator) for line in head):
            notify(
                f"{file.name}: no blank line ends a sentence in the first {HEAD_LINES:,} lines; "
                "if each row is an example of its own, give --format csv"
            )
        self.schema = choose_columns(seen, request) if sample else Schema("conll")

    def records(self) -> Iterator[Example]:
        inputs, label = self.schema.inputs, self.schema.label if self._labelled else None
        for start, lines in paragraphs(self.file, self._grid.separator):
            for line, part in _documents(start, lines):
                rows, columns = self._regular(line, part) or self._irregular(line, part)
                if not rows:
                    yield Example(None, None, line, part, file=self.file.name)
                    continue
                for column, role in ((inputs[0], "word"), (label, "label")):
                    if column is not None and "" in columns[column]:
                        row = rows[columns[column].index("")]
                        raise self.file.error(line + row, f"the {role} (column {column}) is empty")
                tokens = columns[inputs[0]] if len(inputs) == 1 else zip(*[columns[column] for column in inputs])
                yield Example(
                    list(tokens), None if label is None else list(columns[label]), line, part, rows, file=self.file.name
                )

    def annotate(self, record: Example, columns: Sequence[Sequence[Any]], names: Sequence[str]) -> str:
        added: dict[int, Sequence[str]] = dict(zip(record.rows, zip(*(map(cell_text, column) for column in columns))))
        written = []
        for index, line in enumerate(record.lines):
            cells = added.get(index)
            if record.line + index == self._header_line:
                cells = names
            elif cells is None and self._conllu and line[:1].isdigit():
                cells = ["_"] * len(names)
            elif cells is None and line.startswith(DOCUMENT_START):
                cells = ["O"] * len(names) if len(split_blanks(line)) == self._grid.width else None
            if cells is not None:
                line = self._grid.extend(line, cells)
            written.append(line)
        return "\n".join(written) + "\n\n"

    def _regular(self, start: int, lines: list[str]) -> _Cells | None:
        """Rows and columns of a sentence with one separator between cells and nothing odd, by one split; else None."""
        separator, width, first = self._grid.separator, self._grid.width, 0
        if self._grid.quoted or start <= self._header_line:
            return None
        while separator == "\t" and first < len(lines) and lines[first].startswith("# ") and "\t" not in lines[first]:
            first += 1
        rows: Sequence[int] = range(first, len(lines))
        end = f"{separator}\n{separator}"  # The end of a line becomes a cell, which shows whether the rows line up.
        text = end + end.join(lines[first:]) + end
        if (" " if separator == "\t" else "\t") in text or end + "#" in text or DOCUMENT_START in text:
            return None
        cells = text.split(separator)[2:-1]
        if (
            len(cells) != len(rows) * (width + 1)
            or cells[width :: width + 1].count("\n") != len(rows)
            or not all(cells)
        ):
            return None
        columns = [cells[column :: width + 1] for column in range(width)]
        if self._conllu and not "".join(columns[0]).isdecimal():
            if not all(map(_CONLLU_ID.fullmatch, columns[0])):
                return None
            words = list(map(str.isdecimal, columns[0]))
            rows, columns = list(compress(rows, words)), [list(compress(column, words)) for column in columns]
        return rows, columns

    def _irregular(self, start: int, lines: list[str]) -> _Cells:
        """Rows and columns of any sentence, a line at a time."""
        rows, table = list[int](), []
        for index, line in enumerate(lines):
            number, bare = start + index, line.lstrip(" \t")
            cells = self._grid.split(line)
            if number == self._header_line or bare.startswith(DOCUMENT_START):
                continue
            if bare[0] == "#" and self._is_comment(number, bare, cells, opening=not rows):
                continue
            if self._grid.width == 1 < len(cells) and "\t" not in line.strip():
                cells = [line.strip(" \t")]
                notify(f"{self.file.name}, line {number}: {quote(line)} is taken as one word, as the other lines are")
            if len(cells) != self._grid.width:
                spaces = len(cells) > self._grid.width and self._grid.separator == " "
                raise self.file.error(
                    number,
                    f"expected {self._grid.width} columns like the other lines, found {len(cells)} in {quote(line)}; "
                    + ("if a word holds a space, separate the columns with tabs" if spaces else "mend the line"),
                )
            if self._conllu and not cells[0].isdecimal():
                if not _CONLLU_ID.fullmatch(cells[0]):
                    raise self.file.error(number, f"expected a CoNLL-U ID such as 3, 3-4 or 3.1, got {quote(cells[0])}")
                continue  # A multiword token or an empty node: the words have lines of their own.
            rows.append(index)
            table.append(cells)
        return rows, list(zip(*table))

    def _is_comment(self, number: int, line: str, cells: list[str], *, opening: bool) -> bool:
        """Tell a comment from the token "#" or a hashtag. Doubtful cases get a notice."""
        fits = len(cells) == self._grid.width
        if fits and self._grid.separator != " " and not self._conllu and not line.startswith("# "):
            return False
        if self._conllu or METADATA.match(line):
            return True
        spaced = line.lstrip("#")[:1] in ("", " ")
        if fits:
            last = cells[-1]
            like_label = last in self._last_cells or last == last.upper() or bool(SPAN_LABEL.match(last))
            if self._grid.separator != " " or len(cells) == 1 or not (spaced and opening) or like_label:
                return False
        elif cells[0] == "#" and len(cells) == self._grid.width - 1 > 1 and cells[-1] in self._last_cells:
            return False  # The token "#", short of a column.
        elif opening and spaced:
            return True
        elif not spaced and not (opening and " " in line.rstrip()):
            return False
        notify(f"{self.file.name}, line {number}: {quote(line)} is taken as a comment, not as a token")
        return True


def _is_header(cells: list[str], request: Request) -> bool:
    if request.header is not None:
        return request.header
    names = {fold_name(cell) for cell in cells}
    if request.like and len(names) > 1 and names <= {fold_name(name) for name in request.like.names}:
        return True
    # POS in capitals is left out: it is the tag of the possessive.
    return bool(names & WORD_NAMES) and (bool(names & (LABEL_NAMES - {"y"})) or "pos" in cells)


def _documents(start: int, lines: list[str]) -> Iterator[tuple[int, list[str]]]:
    """Cut a run of lines where a document starts with no blank line before it."""
    first = 0
    if DOCUMENT_START in "".join(lines):
        for index, line in enumerate(lines):
            if index and line.lstrip(" \t").startswith(DOCUMENT_START):
                yield start + first, lines[first:index]
                first = index
    yield start + first, lines[first:]
