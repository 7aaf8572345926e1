"""Telling a file's format, and opening it with the right reader."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import PurePath

from torchlinear.text.errors import notify
from torchlinear.text.readers.attributes import CrfsuiteCorpus, SvmlightCorpus
from torchlinear.text.readers.columns import ColumnCorpus
from torchlinear.text.readers.corpus import WORD_NAMES, Column, Corpus, Request, Schema, fold_name
from torchlinear.text.readers.fields import LIKELY_LABEL_NAMES, SURE_LABEL_NAMES, TEXT_NAMES
from torchlinear.text.readers.grid import SPAN_LABEL, sample_lines, split_blanks
from torchlinear.text.readers.json_lines import JsonCorpus
from torchlinear.text.readers.lines import Source, TextFile
from torchlinear.text.readers.numbers import readings
from torchlinear.text.readers.plain import FASTTEXT_PREFIX, LINE_LABEL, LabelFirstCorpus, LinesCorpus, TextCorpus
from torchlinear.text.readers.tables import TableCorpus, guess_dialect

_READERS: dict[str, Callable[[TextFile, Request], Corpus]] = {
    "conll": ColumnCorpus,
    "conllu": partial(ColumnCorpus, conllu=True),
    "crfsuite": CrfsuiteCorpus,
    "lines": LinesCorpus,
    "jsonl": JsonCorpus,
    "text": TextCorpus,
    "csv": TableCorpus,
    "tsv": TableCorpus,
    "svmlight": SvmlightCorpus,
    "label-first": LabelFirstCorpus,
}
FORMATS = tuple(_READERS)

_SUFFIXES = {
    **dict.fromkeys((".conll", ".iob", ".iob2", ".bio"), "conll"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".svm", ".svmlight", ".libsvm"), "svmlight"),
    ".conllu": "conll",
    ".csv": "csv",
}
_SVMLIGHT_LINE = re.compile(r"\s*+(?:[^\s:]++\s++)?(?:(?:\d++|qid):[^\s:]++\s*+)++(?:#.*)?")
_JSON_LINE = re.compile(r'\s*+(?:\[\s*+)?\{\s*+"')


def read(
    source: Source | TextFile,
    *,
    format: str | None = None,
    encoding: str | None = None,
    word_column: Column | None = None,
    label_column: Column | None = None,
    feature_columns: Sequence[Column] | None = None,
    text_columns: Sequence[Column] = (),
    categorical_columns: Sequence[Column] = (),
    header: bool | None = None,
    decimal: str | None = None,
    tokenize: bool = False,
    labelled: bool = True,
    sequences: bool | None = None,
    like: Schema | None = None,
    known_labels: Collection[str] = (),
) -> Corpus:
    """Open a file of sentences or examples. What is left as None is told from the file.

    A column is a number from 0, a name from the header, a CoNLL-U name such as "xpos", or a JSON key. An assumption
    that might be wrong is reported as a `ReadingNotice` warning; an ambiguous file raises `ValueError`.

    Args:
        source: a path, or a binary stream; gzipped or not.
        format: conll, conllu, crfsuite, lines, jsonl, text, csv, tsv, svmlight or label-first.
        encoding: a codec's name.
        word_column: the words of a sentence; by default the first column, or FORM.
        label_column: the gold labels; by default the last column, or UPOS, or one named "label".
        feature_columns: the further inputs; by default those between word and label, none in CoNLL-U, all in a table.
        text_columns: columns of a table to read as text, whatever they seem to be.
        categorical_columns: columns of a table to read as categories, whatever they seem to be.
        header: whether the first row names the columns.
        decimal: "." or ",", the decimal mark of a table's numbers.
        tokenize: whether punctuation in plain text is set apart from the words.
        labelled: False to read inputs only, from a file that need have no labels.
        sequences: True if sentences are expected, False if examples are.
        like: the schema of a training file, whose columns are looked for in this one.
        known_labels: the labels of a model, which help to tell whether the file has any.
    """
    if format is not None and format not in _READERS:
        raise ValueError(f"unknown format {format!r}; choose from {', '.join(FORMATS)}")
    if decimal not in (None, ".", ","):
        raise ValueError(f"the decimal mark must be '.' or ',', got {decimal!r}")
    if any(isinstance(columns, str) for columns in (feature_columns, text_columns, categorical_columns)):
        raise TypeError("feature_columns, text_columns and categorical_columns take a list of columns, not a string")
    file = source if isinstance(source, TextFile) else TextFile(source, encoding=encoding)
    request = Request(
        word_column=word_column,
        label_column=label_column,
        feature_columns=feature_columns,
        text_columns=text_columns,
        categorical_columns=categorical_columns,
        header=header,
        decimal=decimal,
        tokenize=tokenize,
        labelled=labelled,
        sequences=sequences,
        like=like,
        known_labels=frozenset(known_labels),
    )
    file.head(wait=labelled)  # A missing or binary file is reported now, not at the first use.
    corpus = _READERS[format or guess_format(file, request)](file, request)
    found = corpus.schema.format
    if sequences is not None and corpus.sequences != sequences:
        held, wanted = ("sentences", "a classifier") if corpus.sequences else ("separate examples", "a tagger")
        raise file.error(0, f"this is read as {found}, which holds {held}, but the model is {wanted}; see --format")
    if found not in ("csv", "jsonl") and (text_columns or categorical_columns):
        raise file.error(0, f"this is read as {found}, which has no text or categorical columns; see --format")
    if found not in ("conll", "conllu", "csv", "jsonl") and {word_column, label_column} != {None}:
        raise file.error(0, f"this is read as {found}, which has no columns to choose from; see --format")
    if word_column is not None and not corpus.sequences:
        raise file.error(0, "this is read as a table of examples, which has no word column; see --format")
    return corpus


def guess_format(file: TextFile, request: Request) -> str:
    """The name of the format that the file's name and first lines point to."""
    suffix = PurePath(file.name.lower().removesuffix(".gz")).suffix
    like = request.like.format if request.like else None
    lines = [line for _, line in sample_lines(file)]
    if like == "lines":
        return like
    if suffix == ".csv" and (request.sequences or (request.sequences is None and _has_spans(lines))):
        return "conll"
    if suffix in _SUFFIXES:
        return _SUFFIXES[suffix]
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
    width = like.width if like is not None and like.format == "conll" else 2
    if like is not None and len(like.inputs) > 1:
        return False
    rows = [split_blanks(line) for line in lines]
    if _most(lines, lambda line: split_blanks(line)[-1] in request.known_labels):
        return False
    if sum(len(row) > width for row in rows) <= len(rows) / 2:
        return False
    if len(rows) > 1 and _agreement(lines) > 0.8 and len(rows[0]) < 5:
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
    filled = [number for number, line in enumerate(file.head()) if line.strip()]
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
