"""What every reader gives: a corpus of examples, and the schema by which it was read."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Self

from torchlinear.text.errors import notify, quote
from torchlinear.text.examples import Example
from torchlinear.text.readers.lines import TextFile
from torchlinear.text.readers.numbers import plain_number

MAX_SEQUENCE_LENGTH = 1_000_000
MAX_COLUMNS = 100_000
TITLE_ROWS = 20
SCHEMA_KEY = "columns"  # Where a model's metadata has the schema of its training data.

Column = int | str
WORD_NAMES = frozenset({"word", "words", "token", "tokens", "form"})
LABEL_NAMES = frozenset(
    {"label", "labels", "tag", "tags", "ner", "ner_tag", "ner_tags", "class", "category", "target", "y", "gold"}
)
SENTENCE_NAME = re.compile(r"sentence|sent(?:ence)?_?(?:#|id|idx|index|no|nr|num|number)")
_FORMULA = re.compile(r"[=+\-@].")


@dataclass(frozen=True)
class Schema:
    """How a file's columns became inputs and labels. A model keeps it, so that later files are read alike.

    Attributes:
        format: the name of the file format.
        width: the number of columns; 0 where the format has none.
        inputs: the columns that the model sees, in order; for sentences the word comes first.
        label: the gold column, if there is one.
        names: the name of every column, or the keys of JSON objects; empty if they have none.
        kinds: for a table, whether each input is "numeric", "categorical" or "text".
        sentence: the column that numbers the sentences, if blank lines do not part them.
        encoding, header: these options of `read`, if they were given.
        decimal: the decimal mark, if it was given or the table showed it.
        normalize: False for a model that tells composed accents from decomposed ones, as CRFsuite's do.
        joined: the gold columns, if a label is made of several.
        layers: True if those are layers of span labels, and not the parts of a label.
    """

    format: str
    width: int = 0
    inputs: tuple[int, ...] = ()
    label: int | None = None
    names: tuple[str, ...] = ()
    kinds: tuple[str, ...] = ()
    sentence: int | None = None
    encoding: str | None = None
    decimal: str | None = None
    header: bool | None = None
    normalize: bool | None = None
    joined: tuple[int, ...] | None = None
    layers: bool | None = None

    def __post_init__(self) -> None:
        columns = [column for column in (*self.inputs, *self.labels, self.sentence) if column is not None]
        if not 0 <= self.width <= MAX_COLUMNS or not all(0 <= column < self.width for column in columns):
            raise ValueError(f"the columns {quote(columns)} do not fit a width of {self.width}")
        if len(self.names) not in (0, self.width) or len(self.kinds) not in (0, len(self.inputs)):
            raise ValueError("expected a name for each column and a kind for each input")
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"the decimal mark must be '.' or ',', got {quote(self.decimal)}")

    @property
    def labels(self) -> tuple[int, ...]:
        """The gold columns."""
        return self.joined or (() if self.label is None else (self.label,))

    @property
    def takes_text(self) -> bool:
        """Whether an example is a bare text, and not a feature dict."""
        return self.kinds == ("text",) or self.format in ("label-first", "text")

    def to_dict(self) -> dict[str, Any]:
        """The schema as JSON values."""
        values = {key: value for key, value in asdict(self).items() if value is not None or key == "label"}
        return {key: list(value) if isinstance(value, tuple) else value for key, value in values.items()}

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, Any]) -> Self | None:
        """The schema that a model was trained on, if it has one."""
        stored = metadata.get(SCHEMA_KEY)
        return cls.from_dict(stored) if isinstance(stored, dict) and "format" in stored else None

    @classmethod
    def from_dict(cls, values: Any) -> Self:
        """Rebuild a schema from `to_dict`'s result, checking it, since it comes from a file."""
        import msgspec

        try:
            return msgspec.convert(values, cls)
        except msgspec.ValidationError as error:
            raise ValueError(f"the model's description of its columns is damaged ({error}): {quote(values)}") from None


@dataclass(frozen=True)
class Request:
    """What the caller asks of a reader; `read` describes the fields."""

    word_column: Column | None = None
    label_column: Column | None = None
    sentence_column: Column | None = None
    feature_columns: Sequence[Column] | None = None
    text_columns: Sequence[Column] = ()
    categorical_columns: Sequence[Column] = ()
    header: bool | None = None
    decimal: str | None = None
    tokenize: bool | str = False
    labelled: bool = True
    sequences: bool | None = None
    like: Schema | None = None
    known_labels: frozenset[str] = frozenset()


class Corpus(ABC):
    """A file of sentences or of examples. Iterating it streams (input, label) pairs, as often as you like.

    Attributes:
        file: the lines behind it.
        schema: how its columns are read.
        sequences: True for sentences with a label for each token, False for examples with one label.
    """

    file: TextFile
    schema: Schema
    sequences: bool

    @abstractmethod
    def records(self) -> Iterator[Example]:
        """Stream every part of the file, in order."""

    def annotate(self, record: Example, columns: Sequence[Sequence[Any]], names: Sequence[str]) -> str:
        """The text of a record with named columns added: each has a cell for every token, or one for the example."""
        cells = [] if record.input is None else [cell_text(column[0]) for column in columns]
        return "\t".join([record.lines[0], *cells]) + "\n"

    def fill(self, record: Example, labels: Sequence[str]) -> str:
        """The text of a record with these labels in its label column, and no column added."""
        raise self.file.error(0, "--fill needs CoNLL-U, or tokens in columns between tabs; leave it out")

    def header_apart(self, record: Example) -> list[Example]:
        """The record; or, if its lines open with the file's header, that and the rest as two records."""
        return [record]

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        return ((record.input, record.label) for record in self.records() if record.input is not None)

    @property
    def inputs(self) -> list[Any]:
        """Every input, read into memory."""
        return self._loaded[0]

    @property
    def labels(self) -> list[Any]:
        """Every label or list of labels, read into memory."""
        return self._loaded[1]

    @property
    def weights(self) -> list[float] | None:
        """The weight of each input, or None if the file gives none."""
        weights = self._loaded[2]
        return weights if any(weight != 1 for weight in weights) else None

    @cached_property
    def _loaded(self) -> tuple[list[Any], list[Any], list[float]]:
        inputs, labels, weights = [], [], []
        for record in self.records():
            if record.input is not None:
                inputs.append(record.input)
                labels.append(record.label)
                weights.append(record.weight)
        return inputs, labels, weights


def cell_text(value: object) -> str:
    """A label or a probability as it is written in a column."""
    return f"{value:.6f}" if isinstance(value, float) else str(value)


def notice_numbered_labels(file: TextFile, labels: Iterable[object]) -> None:
    """Say so if the labels of tokens are numbers, which often stand for span labels."""
    if (different := set(map(str, labels))) and all(map(str.isdecimal, different)):
        notify(
            f"{file.name}: the labels are numbers, so they get accuracy but no entities or F1; "
            "if they stand for labels such as B-PER, write those in their place"
        )


def guard_formula(cell: str) -> str:
    """A cell for a CSV file. An apostrophe in front keeps a spreadsheet from running text such as =1+1."""
    return f"'{cell}" if _FORMULA.match(cell) and plain_number(cell) is None else cell


def unguard_formula(cell: str) -> str:
    """The text that `guard_formula` was given."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell, 1) else cell


def fold_name(name: str) -> str:
    """A column's name without what people vary: case, and spaces against underscores and hyphens."""
    return "_".join(name.casefold().replace("_", " ").replace("-", " ").split())


def is_token_header(cells: Sequence[str]) -> bool:
    """Whether a row names a column of words, and one of labels or of sentence numbers."""
    names = set(map(fold_name, cells))
    # POS in capitals is left out: it is the tag of the possessive.
    has_labels = names & (LABEL_NAMES - {"y"}) or "pos" in cells or any(name.endswith("_tags") for name in names)
    return bool(names & WORD_NAMES and (has_labels or any(map(SENTENCE_NAME.fullmatch, names - {"sentence"}))))


def notice_title(file: TextFile, start: int) -> None:
    """Say that the lines above this one are not read."""
    notify(f"{file.name}: the table starts on line {start}; what is above is taken as a title")


def find_column(file: TextFile, column: Column, width: int, names: Sequence[str] = ()) -> int:
    """The index of a column given by name, or by number (from 0, or from the end if negative)."""
    if isinstance(column, str):
        matches = [index for index, name in enumerate(names) if fold_name(name) == fold_name(column)]
        if len(matches) > 1:
            raise file.error(0, f"columns {matches} are all named {quote(column)}; give a number instead")
        if matches:
            return matches[0]
        try:
            column = int(column)
        except ValueError:
            known = f"one of {quote(', '.join(names))} or " if names else ""
            raise file.error(
                0, f"no column is named {quote(column)}; give {known}a number from 0 to {width - 1}"
            ) from None
    if not -width <= column < width:
        raise file.error(0, f"there is no column {column}; it has {width}, numbered from 0 to {width - 1}")
    return column % width


def check_width(file: TextFile, line: int, columns: int) -> None:
    """Refuse a table, starting on this line, that has too many columns."""
    if columns > MAX_COLUMNS:
        raise file.error(line, f"{columns:,} columns are beyond the limit of {MAX_COLUMNS:,}")


def check_length(file: TextFile, line: int, tokens: int) -> None:
    """Refuse a sequence, starting on this line, that has too many tokens."""
    if tokens > MAX_SEQUENCE_LENGTH:
        raise file.error(
            line,
            f"a sequence longer than the limit of {MAX_SEQUENCE_LENGTH:,} tokens starts here; cut it into sentences",
        )


def paragraphs(file: TextFile, separator: str = " ") -> Iterator[tuple[int, list[str]]]:
    """Each run of lines that hold more than blanks and separators, with the number of its first line."""
    first, lines = 1, list[str]()
    for block in file.blocks():
        # No Python step is spent on a line: the blank ones are found by `index`, and the last "" ends the search.
        bare = [*map(str.strip, block), ""]
        if not separator.isspace():
            bare = [line.strip(separator) for line in bare]
        start = 0
        while start <= len(block):
            end = bare.index("", start)
            lines += block[start:end]
            check_length(file, first, len(lines))
            if end < len(block):
                if lines:
                    yield first, lines
                first, lines = first + len(lines) + 1, []
            start = end + 1
    if lines:
        yield first, lines
