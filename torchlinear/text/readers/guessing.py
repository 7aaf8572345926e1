"""Telling a file's format from its name and its first lines."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import dropwhile, pairwise
from pathlib import PurePath

from torchlinear.text.errors import notify
from torchlinear.text.readers.corpus import SENTENCE_NAME, WORD_NAMES, Request, fold_name
from torchlinear.text.readers.dialect import guess_dialect
from torchlinear.text.readers.fields import LIKELY_LABEL_NAMES, SURE_LABEL_NAMES, TEXT_NAMES
from torchlinear.text.readers.grid import (
    SPAN_LABEL,
    below_title,
    count_runs,
    names_sentences,
    sample_lines,
    split_blanks,
    title_length,
)
from torchlinear.text.readers.lines import TextFile
from torchlinear.text.readers.lists import has_lists
from torchlinear.text.readers.numbers import readings
from torchlinear.text.readers.plain import FASTTEXT_PREFIX, LINE_LABEL
from torchlinear.text.readers.word_tags import tag_separator

_SUFFIXES = {
    **dict.fromkeys((".conll", ".iob", ".iob2", ".bio"), "conll"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".svm", ".svmlight", ".libsvm"), "svmlight"),
    ".conllu": "conll",
    ".csv": "csv",
}
_SVMLIGHT_LINE = re.compile(r"\s*+(?:[^\s:]++\s++)?(?:(?:\d++|qid):[^\s:]++\s*+)++(?:#.*)?")
_JSON_LINE = re.compile(r'\s*+(?:\[\s*+)?\{\s*+"')


def guess_format(file: TextFile, request: Request) -> str:
    """The name of the format that the file's name and first lines point to."""
    suffix = PurePath(file.name.lower().removesuffix(".gz")).suffix
    like = request.like.format if request.like else None
    lines = [line for _, line in sample_lines(file)]
    if like == "lines":
        return like
    if request.word_column is None and "".join(file.head()[:1]).startswith("#FORMAT=WebAnno"):
        raise file.error(1, "WebAnno TSV is not read; export the project as CoNLL 2002 or CoNLL-U")
    format = _SUFFIXES.get(suffix)
    if lines and format in (None, "csv") and not _JSON_LINE.match(lines[0]) and not request.tokenize:
        if like == "label-first" and _is_like_label_first(lines, request):
            return like
        if request.sequences is not False and (found := _sentence_format(file, lines, request)):
            return found
    if format == "csv" and (request.sequences or (request.sequences is None and _has_spans(lines))):
        return "conll"
    if format == "conll" and request.sequences is False and like is not None:
        format = None  # The model was trained on such a file, with --format.
    format = format or _format_by_content(file, lines, suffix, request)
    if format == "csv" and request.sequences is None:
        _refuse_table_of_tokens(file)
    return format


def _format_by_content(file: TextFile, lines: Sequence[str], suffix: str, request: Request) -> str:
    like = request.like.format if request.like else None
    if request.tokenize:
        return "text"
    if not lines:
        return "conll" if request.sequences is not False else "csv"
    if _JSON_LINE.match(lines[0]):
        return "jsonl"
    if suffix == ".arff":
        raise file.error(0, "Weka's ARFF format is not read; save the data as CSV")
    if request.sequences is not True and _most(lines, _SVMLIGHT_LINE.fullmatch):
        return "svmlight"
    if request.sequences is not False:
        if like == "crfsuite" or (like is None and _has_attributes(lines)):
            return "crfsuite"
        if len(lines) > 2 and _most(lines, LINE_LABEL.match) and not _most(lines, lambda line: "\t" in line):
            return "lines"
    if request.sequences or request.word_column is not None:
        return "text" if _is_running_text(file, lines, request) else "conll"
    if request.sequences is None and (_has_spans(lines) or not _is_table(file, lines, suffix)):
        return "label-first" if _has_labels_first(lines) else "conll"
    return _example_format(file, lines, suffix, request)


def _sentence_format(file: TextFile, lines: Sequence[str], request: Request) -> str | None:
    """The format of sentences whose layout could be mistaken for a classifier's examples."""
    if request.sentence_column is not None:
        return "conll"
    if has_lists(file, request):
        return "lists"
    if _most(lines, lambda line: " " in line.strip()) and not _has_attributes(lines) and tag_separator(lines):
        return "word/tag"
    rows = [re.split(r'"?[,;\t]"?', line[:1000].strip('"')) for line in lines]
    names = set(map(fold_name, rows[0]))
    has_sentences = 2 < count_runs(file) < len(lines) / 1.5
    if names & WORD_NAMES and (has_sentences or any(SENTENCE_NAME.fullmatch(name) for name in names - {"sentence"})):
        return "conll"
    return "conll" if count_runs(file) > 1 and _numbers_tokens(rows) else None


def _numbers_tokens(rows: Sequence[Sequence[str]]) -> bool:
    """Whether the first cells count 1, 2, 3, 1, 2 and words follow them."""
    if not all(len(row) > 2 and row[0].isdecimal() and len(row[0]) < 9 for row in rows):
        return False
    steps = list(pairwise(int(row[0]) for row in rows))
    restarts = [before for before, after in steps if after != before + 1 and after <= 1]
    counted = sum(after == before + 1 for before, after in steps)
    words = sum(row[1].isalpha() for row in rows)
    return max(restarts, default=0) > 1 and counted + len(restarts) == len(steps) and words > len(rows) / 2


def _refuse_table_of_tokens(file: TextFile) -> None:
    """Ask about a table that may hold a token a row. A classifier would train on it without complaint."""
    title = title_length(file)
    below = (row for row in guess_dialect(file)[0].sample(file) if row.line > title)
    rows = [row.cells for row in dropwhile(lambda row: row.filled < 2, below)]  # A title with no header below it.
    columns = list(zip(*(cells for cells in rows if len(cells) == len(rows[0]))))
    if len(rows) < 6 or sum(any(cell.count(" ") > 1 for cell in cells) for cells in rows) > len(rows) / 10:
        return
    for index, cells in enumerate(columns[:-1]):
        if sum(map(str.isalpha, cells)) < 0.6 * len(cells) or len(set(cells)) < max(5, len(cells) / 5):
            continue
        numbered = fold_name(cells[0]) in WORD_NAMES and any(names_sentences(other[1:]) for other in columns[:index])
        if numbered or {".", "。", "।"} & set(cells) or 3 < count_runs(file) < len(rows) / 1.5:
            raise file.error(
                0,
                f"column {index} looks like the words of sentences, a token a row. If it is, give --format conll, and "
                "--sentence-column if a column numbers the sentences; if each row is an example, give --format csv",
            )


def _is_like_label_first(lines: Sequence[str], request: Request) -> bool:
    """Whether the lines start with labels, as those of the training file did. They might pass for a table."""
    firsts, lasts = ([split_blanks(line)[end] for line in lines] for end in (0, -1))
    if request.label_column is not None or request.feature_columns is not None:
        return False
    if request.known_labels:
        return firsts[0] in request.known_labels and _most(firsts, request.known_labels.__contains__)
    return request.labelled and firsts.count(firsts[0]) > 1 and len(set(firsts)) < len(set(lasts))


def _most(lines: Sequence[str], test: Callable[[str], object]) -> bool:
    return sum(1 for line in lines if test(line)) > len(lines) / 2


def _agreement(lines: Sequence[str]) -> float:
    """The share of lines that have the commonest number of blank-separated fields."""
    return Counter(len(split_blanks(line)) for line in lines).most_common(1)[0][1] / len(lines)


def _has_spans(lines: Sequence[str]) -> bool:
    """Whether the lines end in labels such as B-PER and O, which only the tokens of sentences have."""
    ends = [re.split(r"[ \t,;]", line[-100:].rstrip(" \t,;"))[-1].strip('"') for line in lines]
    spans = [end for end in ends if SPAN_LABEL.match(end)]
    return len(spans) > 0.8 * len(list(filter(None, ends))) and set(spans) != {"O"}


def _has_attributes(lines: Sequence[str]) -> bool:
    """Whether the lines are CRFsuite's: after the label, fields such as w[0]=the, down to the last."""
    if lines[0].startswith("@weight:"):
        return True
    rows = [line.rstrip().split("\t") for line in lines[:200]]
    fields = [field for row in rows for field in row[1:]]
    named = sum("=" in field or bool(re.search(r"[^\W\d]\S*:[-\d.]", field[:80])) for field in fields)
    spaced = sum(" " in field for field in fields)
    return (
        named > 0.6 * len(fields)
        and spaced < len(fields) / 4
        and len({row[0] for row in rows}) <= max(10, len(rows) / 3)
    )


def _is_running_text(file: TextFile, lines: Sequence[str], request: Request) -> bool:
    """Whether lines that are to be tagged are too long and too uneven to be the model's columns."""
    like = request.like
    if request.labelled or request.word_column is not None or any("\t" in line for line in lines):
        return False
    width = {"conll": like.width, "word/tag": 1}.get(like.format, 2) if like is not None else 2
    if like is not None and len(like.inputs) > 1:
        return False
    rows = [split_blanks(line) for line in lines]
    if _most(lines, lambda line: split_blanks(line)[-1] in request.known_labels):
        return False
    if sum(len(row) > width for row in rows) <= len(rows) / 2:
        return False
    if len(rows) > 1 and _agreement(lines) > 0.8 and len(rows[0]) < 5 and width > 1:
        return False
    notify(f"{file.name} is read as plain text, a sentence a line; --format overrides this")
    return True


def _has_labels_first(lines: Sequence[str]) -> bool:
    if _most(lines, lambda line: line.startswith(FASTTEXT_PREFIX)):
        return True
    rows = [split_blanks(line) for line in lines]
    firsts, lasts = Counter(row[0] for row in rows), Counter(row[-1] for row in rows)
    repeated = sum(count for count in firsts.values() if count > 1) >= 0.9 * len(rows) > 3
    uneven = _agreement(lines) < 0.7 or (len(lasts) > len(firsts) and len(rows[0]) > 3)
    return repeated and uneven and not _has_spans(lines)


def _is_table(file: TextFile, lines: Sequence[str], suffix: str) -> bool:
    """Tell rows of examples from columns of tokens, which may have the same separator."""
    filled = [number for number, line in enumerate(below_title(file)) if line.strip()]
    unbroken = filled[-1] - filled[0] + 1 == len(filled)
    even = _agreement(lines) > 0.9
    dialect, share = guess_dialect(file)
    delimited = share > 0.8
    if delimited and dialect.delimiter != "\t":
        return unbroken or not even or _most(lines, lambda line: len(split_blanks(line)) == 1)
    rows = [line.split("\t") if delimited else split_blanks(line) for line in lines]
    if len(rows[0]) >= 10 and rows[0][0].startswith("1") and "_" in rows[0]:
        return False  # CoNLL-U.
    if delimited:
        for row in rows[:5]:
            names = [fold_name(cell.strip('"')) for cell in row]
            known = [name for name in names if name in SURE_LABEL_NAMES | LIKELY_LABEL_NAMES | TEXT_NAMES]
            if len(row) > 1 and known and not WORD_NAMES & set(names):  # noqa: SIM102
                if len(known) > 1 or unbroken or names[-1] in SURE_LABEL_NAMES:
                    return True
        if sum(any(len(cell.split()) > 2 for cell in row) for row in rows) > len(rows) / 2:
            return unbroken or not even
        if unbroken and suffix in (".tsv", ".tab"):
            return True
    cells = [cell for row in rows[:50] for cell in row[:-1]]
    if even and len(rows) > 5 and sum(bool(readings(cell)) for cell in cells) > 0.9 * len(cells) > 0:
        return unbroken or delimited
    return False


def _example_format(file: TextFile, lines: Sequence[str], suffix: str, request: Request) -> str:
    """The format of a file that is known to hold a classifier's examples."""
    like = request.like
    if like is not None and like.format == "svmlight":
        return "svmlight"
    if _most(lines, lambda line: line.startswith(FASTTEXT_PREFIX)):
        return "label-first"
    dialect, share = guess_dialect(file)
    if like is not None and not like.takes_text:
        return "csv"
    if share > 0.8 and (dialect.delimiter == "\t" or suffix in (".tsv", ".tab")):
        return "csv"
    if _most(lines, lambda line: split_blanks(line)[0] in request.known_labels):
        return "label-first"
    if request.labelled:
        return "csv" if share > 0.8 or not _has_labels_first(lines) else "label-first"
    # A sentence may well have a comma, so only a header or the labels prove that this is a table.
    rows = [cells for _, _, cells in dialect.sample(file)]
    names = TEXT_NAMES | {fold_name(name) for name in (like.names if like else ())}
    if any(fold_name(cell) in names for row in rows[:1] for cell in row):
        return "csv"
    return "csv" if sum(bool(request.known_labels & set(row)) for row in rows) > len(lines) / 2 else "text"
