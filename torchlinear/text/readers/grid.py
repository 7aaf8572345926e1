"""How the lines of a file of tokens divide into cells."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice

from torchlinear.text.readers.corpus import TITLE_ROWS, WORD_NAMES, fold_name, guard_formula, is_token_header
from torchlinear.text.readers.lines import HEAD_LINES, TextFile

SPAN_LABEL = re.compile(r"[Oo]$|(?i:[BIESLUMW])[-_]\S|\S+[-_][BIESLU]$")
CONLLU_WIDTH = 10
DOCUMENT_START = "-DOCSTART-"
METADATA = re.compile(r"#+ *(?:[\w.:-]+(?: id)? =(?: |$)|new(?:doc|par)\b|sent_id\b)")
SEPARATOR_HINT = re.compile(r'"?sep=([^"\s]|\t)"?')  # Excel's first line.
_WIDE_GAP = re.compile(r"[ \t]{2,}|\t")
_QUOTED = re.compile(r'"(?:[^"]|"")++"')


def split_blanks(line: str) -> list[str]:
    """Split at runs of spaces and tabs. `str.split` would also cut words at no-break spaces."""
    return [cell for cell in line.replace("\t", " ").split(" ") if cell]


def _split_tabs(line: str) -> list[str]:
    return [stripped for cell in line.split("\t") if (stripped := cell.strip(" "))]


def title_length(file: TextFile) -> int:
    """How many lines stand above a table of tokens: Excel's `sep=;`, or a title that a header follows."""
    lines = list(islice(_uncommented(file.head()), TITLE_ROWS))
    for index, (number, line) in enumerate(lines):
        for separator in "\t;,":
            if is_token_header(names := _split_quoted(line[:1000], separator)):
                rows = [list(filter(None, _split_quoted(text, separator))) for _, text in lines]
                has_spans = are_spans(row[-1] for row in rows[index + 1 :] if row)
                width = sum(map(bool, names))
                # A row that could be a token is never dropped.
                is_title = all(
                    len(row) < width or (has_spans and not SPAN_LABEL.match(row[-1])) for row in rows[:index]
                )
                return number - 1 if is_title and any(rows[:index]) else 0
    return int(bool(lines and SEPARATOR_HINT.fullmatch(file.head()[0])))


def _uncommented(lines: Sequence[str]) -> Iterator[tuple[int, str]]:
    numbered = enumerate(lines, 1)
    return (pair for pair in numbered if pair[1].strip() and not pair[1].lstrip().startswith(("#", DOCUMENT_START)))


def below_title(file: TextFile) -> list[str]:
    """The first lines, with those of a title made blank, so that the others keep their numbers."""
    length = title_length(file)
    return [""] * length + file.head()[length:]


def sample_lines(file: TextFile) -> list[tuple[int, str]]:
    """The first lines that surely hold tokens, with their numbers; failing those, the ones that may."""
    bare = ((number, line, line.strip()) for number, line in enumerate(below_title(file), 1))
    lines = [row for row in bare if row[2] and not row[2].startswith(DOCUMENT_START)]
    sure = [row for row in lines if row[2][0] != "#"] or [row for row in lines if not METADATA.match(row[2])]
    return [(number, line) for number, line, _ in sure[:HEAD_LINES]]


def are_spans(cells: Iterable[str]) -> bool:
    """Whether all cells are labels such as B-PER and O, and not all of them O."""
    different = set(cells)
    return all(map(SPAN_LABEL.match, different)) and bool(different - {"O", "o"})


def names_sentences(cells: Sequence[str]) -> bool:
    """Whether a column could say which sentence each row is in: its values come in runs, and none comes back."""
    runs = [cell for cell, _ in groupby(filter(None, cells))]
    return 1 < len(runs) == len(set(runs)) <= len(cells) / 2


def count_runs(file: TextFile) -> int:
    """Into how many runs the blank lines, or empty rows, cut the first lines."""
    return sum(filled for filled, _ in groupby(bool(line.strip().strip(",;")) for line in below_title(file)))


@dataclass(frozen=True)
class Grid:
    """How lines divide into `width` cells.

    Attributes:
        separator: " " for any run of spaces and tabs; else a tab, comma or semicolon, and then words may hold spaces.
        quoted: whether cells are quoted as a spreadsheet does it. Otherwise a quote is a token like any other.
    """

    separator: str
    width: int
    quoted: bool = False

    @classmethod
    def guess(cls, lines: Sequence[str]) -> "Grid":
        """The grid that most of these lines fit."""
        if not lines:
            return cls(" ", 0)
        blank_width, blank_count = _commonest(len(split_blanks(line)) for line in lines)
        has_header = WORD_NAMES & set(map(fold_name, re.split('"?[,;]"?', lines[0].strip('"'))))
        if blank_width == 1 or has_header:
            for separator in ";,":
                rows = [cells for line in lines if any(cells := _split_quoted(line, separator))]
                width, count = _commonest(map(len, rows))
                if width > 1 and count > 0.9 * len(rows) and (count > 1 or has_header):
                    return cls(separator, width, quoted=True)
        rows = [_split_tabs(line) for line in lines]
        tab_width, tab_count = _commonest(map(len, rows))
        cells = [cell for row in rows for cell in row]
        quoted = all(map(_QUOTED.fullmatch, cells)) or ('""""' in cells and '"' not in cells)
        if tab_count < len(lines) and len({line.count("\t") for line in lines}) == 1 and "\t" in lines[0]:
            return cls("\t", max(line.rstrip(" \t").count("\t") for line in lines) + 1, quoted)  # With empty cells.
        # "word POS<TAB>label" on every line is three columns; a space in only some lines is part of a word.
        spaces_divide = blank_count == len(lines) > 1 and blank_width > tab_width and tab_width < CONLLU_WIDTH
        if tab_width > 1 and tab_count >= blank_count and not spaces_divide:
            return cls("\t", tab_width, quoted)
        return cls(" ", blank_width)

    def split(self, line: str) -> list[str]:
        """The cells of a line: `width` of them if any reading of it gives that many."""
        if self.quoted:
            cells = _split_quoted(line, self.separator)
            return cells if any(cells[self.width :]) else cells[: self.width]
        cells = split_blanks(line) if self.separator == " " else _split_tabs(line)
        if len(cells) == self.width:
            return cells
        if self.separator == " ":  # Perhaps aligned, with a space in a word.
            other = _WIDE_GAP.split(line.strip(" \t")) if self.width > 1 else cells
        else:  # Perhaps a cell is empty, or is a space.
            other = [cell.strip(" ") or cell for cell in line.split("\t")]
            other = other if "".join(other[self.width :]).strip() else other[: self.width]
        return other if len(other) == self.width else cells

    def extend(self, line: str, cells: Sequence[str]) -> str:
        """A line with more cells at its end."""
        separator = self.separator
        if separator == " " and (self.width == 1 or "\t" in line or " " in "".join(cells)):
            separator = "\t"
        kept = line if line.count(separator) == self.width - 1 and separator != " " else line.rstrip(" \t")
        return separator.join([kept, *map(self._quote, map(guard_formula, cells) if self.quoted else cells)])

    def join(self, cells: Sequence[str]) -> str:
        """A line that has these cells."""
        return self.separator.join(map(self._quote, cells))

    def _quote(self, cell: str) -> str:
        return '"' + cell.replace('"', '""') + '"' if self.quoted and {self.separator, '"'} & set(cell) else cell


def _commonest(widths: Iterable[int]) -> tuple[int, int]:
    """The commonest width, and how many lines have it."""
    return next(iter(Counter(widths).most_common(1)), (0, 0))


def _split_quoted(line: str, separator: str) -> list[str]:
    try:
        return [cell.strip(" ") for cell in next(csv.reader([line], delimiter=separator, strict=True))]
    except csv.Error:
        return line.split(separator)
