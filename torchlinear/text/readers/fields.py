"""What the columns of a table, or the keys of JSON objects, hold; and which of them are the label and the inputs."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from torchlinear.text.errors import notify, quote
from torchlinear.text.examples import MISSING_NUMBER
from torchlinear.text.readers.corpus import Request, Schema, find_column, fold_name
from torchlinear.text.readers.lines import TextFile
from torchlinear.text.readers.numbers import MISSING, NOT_FINITE, parse_number, readings

SURE_LABEL_NAMES = frozenset({"label", "class", "target", "gold"})
LIKELY_LABEL_NAMES = frozenset({"labels", "category", "tag", "y", "sentiment", "intent", "topic"})
TEXT_NAMES = frozenset({"text", "sentence", "question", "review", "message", "body", "content", "document", "tweet"})

_IDENTIFIER_NAMES = frozenset({"id", "idx", "index", "unnamed:_0"})
_DISTINCT_KEPT = 2000
# Thai, Lao, Myanmar, Khmer, Japanese and Chinese put no spaces between words, so a few characters count as a word.
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")
_WORD_LENGTH = 4


@dataclass
class Profile:
    """A summary of one column's cells, in bounded memory."""

    cells: int = 0
    filled: int = 0
    numbers: int = 0
    words: int = 0
    codes: bool = False
    counts_rows: bool = True
    marks: set[str] = field(default_factory=set)
    # Each distinct cell, and whether it is a number.
    distinct: dict[str, bool] = field(default_factory=dict)
    first_word: tuple[int, str] | None = None
    _previous: float | None = None

    def add(self, line: int, cell: str) -> None:
        """Count a cell of text."""
        self.cells += 1
        if cell.casefold() in MISSING:
            self.counts_rows = False
            return
        self.filled += 1
        self.words += len(cell.split()) + (0 if cell.isascii() else len(_UNSPACED.findall(cell)) // _WORD_LENGTH)
        is_number = self.distinct.get(cell)
        if is_number is None:
            values = readings(cell)
            is_number = bool(values) or cell.casefold() in NOT_FINITE
            if len(values) == 1:
                self.marks.update(values)
            self.codes |= len(cell) > 1 and cell[0] == "0" and cell.isdigit()  # Such as a postcode.
            if self.counts_rows:
                value = values.get(".")
                self.counts_rows = value in ((0, 1) if self._previous is None else (self._previous + 1,))
                self._previous = value
            if len(self.distinct) < _DISTINCT_KEPT:
                self.distinct[cell] = is_number
        else:
            self.counts_rows = False
        self.numbers += is_number
        if not is_number and self.first_word is None:
            self.first_word = (line, cell)

    @property
    def varied(self) -> bool:
        """Whether most cells differ, as texts and measurements do and classes do not."""
        return len(self.distinct) > min(self.filled, _DISTINCT_KEPT) / 2

    @property
    def prose(self) -> bool:
        """Whether the cells are texts."""
        return self.numbers < self.filled / 2 and self.words >= (2 if self.varied else 4) * self.filled


def input_keys(schema: Schema) -> list[str]:
    """The key of each input column in an example's feature dict."""
    names = [schema.names[column] if schema.names else "" for column in schema.inputs]
    return [
        name if name and names.count(name) == 1 else f"{name or 'column'}_{column}"
        for name, column in zip(names, schema.inputs)
    ]


def column_kind(name: str, profile: Profile) -> str | None:
    """What a column of this folded name holds: "text", "categorical", "numeric", or None for a mixture."""
    if name in TEXT_NAMES or profile.prose:
        return "text"
    if profile.codes or profile.numbers < 0.8 * profile.filled or not profile.filled:
        return "categorical"
    return "numeric" if profile.first_word is None else None


def cell_value(cell: str, kind: str, mark: str | None) -> str | float | None:
    """What a cell is in an example's feature dict, or None if it is left out. `mark` is as in `parse_number`."""
    if kind == "text":
        return cell
    if kind == "categorical":
        return " ".join(cell.split()) or None
    # A missing number is an attribute of its own: leaving it out would claim that it is 0.
    return MISSING_NUMBER if cell.casefold() in MISSING else parse_number(cell, mark)


def choose_fields(
    file: TextFile, format: str, names: Sequence[str], profiles: Sequence[Profile], request: Request
) -> Schema:
    """Settle the label, the inputs and their kinds, from what was asked and what the cells show."""
    width = len(profiles)

    def find(columns: Sequence[int | str]) -> list[int]:
        return [find_column(file, column, width, names) for column in columns]

    def show(column: int) -> str:
        return f"column {quote(names[column])}" if names and names[column] else f"column {column}"

    folded = [fold_name(name) for name in names] or [""] * width
    used = [column for column in range(width) if profiles[column].filled or folded[column]]
    label = None if request.label_column is None else find([request.label_column])[0]
    if label is None and request.labelled:
        label = _label_column(file, folded, profiles, used)
        if folded[label] not in SURE_LABEL_NAMES | LIKELY_LABEL_NAMES:
            notify(f"{file.name}: the last, {show(label)}, is taken as the label; --label-column overrides this")
    elif label is None:
        label = next((column for column in used if folded[column] in SURE_LABEL_NAMES), None)
    text, categorical = find(request.text_columns), find(request.categorical_columns)
    takes_text = request.like is not None and request.like.takes_text
    if request.feature_columns is not None:
        inputs = find(request.feature_columns)
    else:
        inputs = []
        for column in used:
            profile = profiles[column]
            counter = column == used[0] and profile.counts_rows and profile.cells >= (20 if folded[column] else 3)
            if column == label:
                continue
            if column not in text + categorical and (counter or folded[column] in _IDENTIFIER_NAMES):
                notify(f"{file.name}: {show(column)} only names the rows and is left out; see --feature-columns")
            else:
                inputs.append(column)
    if takes_text:
        texts = [column for column in inputs if folded[column] in TEXT_NAMES] or inputs
        text = inputs = texts if len(texts) == 1 else [column for column in texts if profiles[column].prose]
        if len(inputs) != 1:
            raise file.error(1, "the model reads one text, and it is not clear in which column; give --feature-columns")
    if label in inputs:
        raise file.error(0, f"{show(label)} cannot be both the label and an input")
    if not inputs:
        raise file.error(0, "no column is left as an input; expected a label and at least one other")
    kinds = []
    for column in inputs:
        profile = profiles[column]
        if column in text + categorical:
            kinds.append("text" if column in text else "categorical")
        elif kind := column_kind(folded[column], profile):
            kinds.append(kind)
        elif profile.first_word is not None:
            line, cell = profile.first_word
            raise file.error(
                line,
                f"{show(column)} holds numbers, but here {quote(cell)}; mend the cell, leave it empty, "
                "or name the column in --categorical-columns",
            )
    return Schema(format, width, tuple(inputs), label, tuple(names), tuple(kinds))


def _label_column(file: TextFile, folded: Sequence[str], profiles: Sequence[Profile], used: Sequence[int]) -> int:
    if len(used) < 2:
        raise file.error(0, "found one column, but expected a label and at least one other")
    last = profiles[used[-1]]
    named = [column for column in used if folded[column] in SURE_LABEL_NAMES]
    if not named:
        measured = last.numbers == last.filled and bool(last.marks)
        if not (last.varied and (last.filled >= 20 or last.prose or measured)) and folded[used[-1]] not in TEXT_NAMES:
            return used[-1]
        named = [column for column in used if folded[column] in LIKELY_LABEL_NAMES]
    if len(named) == 1:
        return named[0]
    cause = (
        f"{' and '.join(quote(folded[column]) for column in named)} could each be it"
        if named
        else "none is named 'label', and the last does not hold classes"
    )
    raise file.error(1, f"it is not clear which column is the label: {cause}; give --label-column")
