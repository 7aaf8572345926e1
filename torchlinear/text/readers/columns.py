"""CoNLL columns and CoNLL-U: a token a line, a blank line between sentences.

The first lines settle the separator and the number of columns. Every later line must agree, or be a comment.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any

from torchlinear.text.errors import notify, quote
from torchlinear.text.examples import Example
from torchlinear.text.readers import joined
from torchlinear.text.readers.corpus import (
    Corpus,
    Request,
    Schema,
    cell_text,
    check_length,
    fold_name,
    paragraphs,
    unguard_formula,
)
from torchlinear.text.readers.grid import DOCUMENT_START, METADATA, SPAN_LABEL, count_runs, split_blanks
from torchlinear.text.readers.lines import TextFile
from torchlinear.text.readers.sample import CONLLU_ID, Sample

_Cells = tuple[Sequence[int], Sequence[Sequence[str]]]  # Which lines of a sentence hold tokens, and their columns.
_DOCUMENT_NAME = re.compile(
    r"(?:doc|document|file|article|text|par|para|paragraph)_?(?:#|id|idx|index|no|nr|num|number|name)|doc|document|file"
)
_OPENS_DOCUMENT = (DOCUMENT_START, "# newdoc", "#newdoc")


class ColumnCorpus(Corpus):
    """Sentences in CoNLL columns or CoNLL-U. A token is its word, or a tuple of the word and the feature columns."""

    sequences = True

    def __init__(self, file: TextFile, request: Request, *, conllu: bool | None = None) -> None:
        self.file = file
        self._labelled = request.labelled
        sample = Sample(file, request, conllu=conllu)
        self.schema = joined.choose_joined_columns(sample, request) if sample.width else Schema("conll")
        self._grid, self._header, self._key_columns = sample.grid, sample.header, sample.key_columns
        self._has_ids, self._title_length, self._first_line = sample.has_ids, sample.title_length, sample.line
        self._last_cells = set(sample.cells(sample.grid.width - 1))
        # Where the first column numbers the tokens, no line that starts with "#" is a token.
        self._numbered = sample.has_ids or (0 not in self.schema.inputs and "".join(sample.cells(0)).isdecimal())
        has_numbers = self.schema.sentence is not None and any(sample.cells(self.schema.sentence))
        is_unbroken = request.labelled and self.schema.inputs and not has_numbers and count_runs(file) == 1
        if is_unbroken and sample.cells(self.schema.inputs[0])[:-1].count(".") > 1:
            notify(
                f"{file.name}: the first lines have several full stops and no blank line, so they are read as one "
                "sentence; put a blank line between sentences, or give --sentence-column"
            )

    def records(self) -> Iterator[Example]:
        inputs, gold = self.schema.inputs, self.schema.labels if self._labelled else ()
        position = step = 0  # Sentences are counted once a line has opened a document.
        for line, lines in self._paragraphs() if self.schema.sentence is None else self._runs(self.schema.sentence):
            tidy = self._split_at_once(lines) if line > self._title_length else None
            rows, columns = tidy or self._split_each_line(line, lines)
            if any(text.lstrip(" \t").startswith(_OPENS_DOCUMENT) for text in (lines[: rows[0]] if rows else lines)):
                position, step = 0, 1
            if not rows:
                yield Example(None, None, line, lines, file=self.file.name)
                continue
            columns = [*columns, *(list(map(column.read, columns[column.source])) for column in self._key_columns)]
            for column, role in ((inputs[0], "word"), *((column, "label") for column in gold)):
                if "" in columns[column]:
                    raise self._error(line + rows[columns[column].index("")], f"the {role} (column {column}) is empty")
            tokens = columns[inputs[0]] if len(inputs) == 1 else zip(*[columns[column] for column in inputs])
            labels = list(columns[gold[0]]) if gold else None
            if gold[1:]:
                labels = joined.join([columns[column] for column in gold], self.schema)
            if labels and self._grid.quoted:
                labels = list(map(unguard_formula, labels))
            yield Example(list(tokens), labels, line, lines, rows, file=self.file.name, position=position)
            position += step

    def annotate(self, record: Example, columns: Sequence[Sequence[Any]], names: Sequence[str]) -> str:
        added: dict[int, Sequence[str]] = dict(zip(record.rows, zip(*(map(cell_text, column) for column in columns))))
        written = []
        for index, line in enumerate(record.lines):
            cells = added.get(index)
            if line == self._header:
                cells = names
            elif cells is None and self._has_ids and line[:1].isdigit():
                cells = ["_"] * len(names)
            elif cells is None and line.startswith(DOCUMENT_START):
                cells = ["O"] * len(names) if len(split_blanks(line)) == self._grid.width else None
            if cells is not None:
                line = self._grid.extend(line, cells)
            written.append(line)
        return "\n".join(written) + ("\n\n" if self.schema.sentence is None else "\n")

    def fill(self, record: Example, labels: Sequence[str]) -> str:
        if self._grid.separator != "\t":
            return super().fill(record, labels)
        if self.schema.label is None or self.schema.label in self.schema.inputs:
            raise self.file.error(0, "it is not clear which column --fill should write; give --label-column")
        lines = list(record.lines)
        for row, label in zip(record.rows, labels):
            cells = self._grid.split(lines[row])
            for column, value in zip(self.schema.labels, joined.split(label, self.schema)):
                if column < self._grid.width:
                    cells[column] = value
                else:
                    key = self._key_columns[column - self._grid.width]
                    cells[key.source] = key.write(cells[key.source], value)
            lines[row] = self._grid.join(cells)
        return "\n".join(lines) + ("\n\n" if self.schema.sentence is None else "\n")

    def header_apart(self, record: Example) -> list[Example]:
        if not record.rows or self._header not in record.lines[: record.rows[0]]:
            return [record]
        count = record.lines.index(self._header) + 1
        rest = record._replace(
            line=record.line + count, lines=record.lines[count:], rows=[r - count for r in record.rows]
        )
        return [Example(None, None, record.line, record.lines[:count], file=record.file), rest]

    def _error(self, number: int, cause: str) -> ValueError:
        remedy = "; if this line is a title, remove it" if number == self._first_line else ""
        return self.file.error(number, cause + remedy)

    def _paragraphs(self) -> Iterator[tuple[int, list[str]]]:
        """The first line's number and the lines of each sentence, which a blank line or a new document ends."""
        for start, lines in paragraphs(self.file, self._grid.separator):
            first = 0
            if DOCUMENT_START in "".join(lines):
                for index, line in enumerate(lines):
                    if index and line.lstrip(" \t").startswith(DOCUMENT_START):
                        yield start + first, lines[first:index]
                        first = index
            yield start + first, lines[first:]

    def _runs(self, column: int) -> Iterator[tuple[int, list[str]]]:
        """The same, where only a new value in `column`, or in one that names the document, starts a sentence."""
        names = self.schema.names[: self._grid.width]
        watched = [column, *(at for at, name in enumerate(names) if _DOCUMENT_NAME.fullmatch(fold_name(name)))]
        start, lines, previous = 1, list[str](), [""] * len(watched)
        for number, line in enumerate(self.file, 1):
            cells = self._grid.split(line)
            values = [cells[at] for at in watched] if len(cells) == self._grid.width and any(cells) else previous
            if lines and any(value not in ("", before) for value, before in zip(values, previous)):
                yield start, lines
                start, lines = number, []
            previous = values
            lines.append(line)
            check_length(self.file, start, len(lines))
        if lines:
            yield start, lines

    def _split_at_once(self, lines: list[str]) -> _Cells | None:
        """The rows and columns of a tidy sentence, quickly; None if it has comments, quotes or uneven gaps."""
        separator, width, first = self._grid.separator, self._grid.width, 0
        if self._grid.quoted or (self._header is not None and self._header in lines):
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
        if self._has_ids and not "".join(columns[0]).isdecimal():
            if not all(map(CONLLU_ID.fullmatch, columns[0])):
                return None
            words = list(map(str.isdecimal, columns[0]))
            rows, columns = list(compress(rows, words)), [list(compress(column, words)) for column in columns]
        return rows, columns

    def _split_each_line(self, start: int, lines: list[str]) -> _Cells:
        """Rows and columns of any sentence, a line at a time."""
        rows, table = list[int](), []
        for index, line in enumerate(lines):
            number, bare = start + index, line.lstrip(" \t")
            cells = self._grid.split(line)
            if number <= self._title_length:
                continue
            if line == self._header or not "".join(cells).strip() or bare.startswith(DOCUMENT_START):
                continue
            if bare[0] == "#" and self._is_comment(number, bare, cells, opening=not rows):
                continue
            if self._grid.width == 1 < len(cells) and "\t" not in line.strip():
                cells = [line.strip(" \t")]
                notify(f"{self.file.name}, line {number}: {quote(line)} is taken as one word, as the other lines are")
            if len(cells) != self._grid.width:
                spaces = len(cells) > self._grid.width and self._grid.separator == " "
                raise self._error(
                    number,
                    f"expected {self._grid.width} columns like the other lines, found {len(cells)} in {quote(line)}; "
                    + ("if a word holds a space, separate the columns with tabs" if spaces else "mend the line"),
                )
            if self._has_ids and not cells[0].isdecimal():
                if not CONLLU_ID.fullmatch(cells[0]):
                    raise self.file.error(number, f"expected a CoNLL-U ID such as 3, 3-4 or 3.1, got {quote(cells[0])}")
                continue  # A multiword token or an empty node: the words have lines of their own.
            rows.append(index)
            table.append(cells)
        return rows, list(zip(*table))

    def _is_comment(self, number: int, line: str, cells: list[str], *, opening: bool) -> bool:
        """Tell a comment from the token "#" or a hashtag. Doubtful cases get a notice."""
        fits = len(cells) == self._grid.width
        if fits and self._grid.separator != " " and not self._numbered and not line.startswith("# "):
            return False
        if self._numbered or METADATA.match(line):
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
