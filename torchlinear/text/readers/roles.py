"""Which columns of a file of tokens are the word, the further inputs and the label."""

from dataclasses import dataclass
from itertools import pairwise

from torchlinear.text.errors import notify, quote
from torchlinear.text.readers.corpus import LABEL_NAMES, WORD_NAMES, Column, Request, Schema, find_column, fold_name
from torchlinear.text.readers.grid import SPAN_LABEL
from torchlinear.text.readers.lines import TextFile

_FORM, _UPOS = 1, 3
_REMEDY = "give --word-column and --label-column, counting from 0"


@dataclass(frozen=True)
class Sample:
    """What the beginning of a file shows: `rows` of `width` cells from `line` on, and the columns' names if any."""

    file: TextFile
    line: int
    width: int
    names: tuple[str, ...]
    rows: list[list[str]]
    conllu: bool

    def find(self, column: Column) -> int:
        """The index of a column."""
        return find_column(self.file, column, self.width, self.names)

    def named(self, names: frozenset[str]) -> int | None:
        """The first column that has one of these names."""
        return next((index for index, name in enumerate(self.names) if fold_name(name) in names), None)

    def values(self, column: int) -> set[str]:
        """The different cells of a column."""
        return {row[column] for row in self.rows}


def choose_columns(sample: Sample, request: Request) -> Schema:
    """Settle the columns: as they are asked for, else as a model remembers them, else by the defaults."""
    word = None if request.word_column is None else sample.find(request.word_column)
    label = None if request.label_column is None else sample.find(request.label_column)
    features = None if request.feature_columns is None else tuple(map(sample.find, request.feature_columns))
    like = request.like if request.like is not None and request.like.inputs else None
    if like is not None and word is None:
        (word, *usual), usual_label = _as_trained(sample, like, request)
        label = usual_label if label is None else label
        features = tuple(usual) if features is None else features
        _notice_doubts(sample, features, label, request)
    elif sample.conllu:
        word, label, features = _FORM if word is None else word, _UPOS if label is None else label, features or ()
    else:
        word = _word_column(sample) if word is None else word
        if label is None and request.labelled:
            label = _label_column(sample, word)
        if features is None:
            end = sample.width if label is None else label
            features = tuple(range(min(word, end) + 1, max(word, end)))[
                : None if like is None else len(like.inputs) - 1
            ]
    if request.labelled and label in (word, *features):
        if sample.width == 1:
            raise sample.file.error(sample.line, "expected a word and a label, separated by tabs or spaces; found one")
        raise sample.file.error(sample.line, f"column {label} cannot be both the label and an input; {_REMEDY}")
    if like is not None and len(features) != len(like.inputs) - 1:
        raise sample.file.error(
            sample.line,
            f"the model takes {len(like.inputs) - 1} feature columns besides the word, got {len(features)}; "
            "give --feature-columns",
        )
    return Schema("conllu" if sample.conllu else "conll", sample.width, (word, *features), label, sample.names)


def _word_column(sample: Sample) -> int:
    """The column named so, else column 0 unless that plainly holds something else."""
    if (named := sample.named(WORD_NAMES)) is not None:
        return named
    cells = [row[0] for row in sample.rows]
    if sample.width > 2 and len(cells) > 2 and all(cell.isdecimal() and len(cell) < 9 for cell in cells):
        numbers = list(map(int, cells))
        if max(numbers) > 1 and all(after in (0, 1, before, before + 1) for before, after in pairwise(numbers)):
            raise sample.file.error(
                sample.line,
                f"column 0 only numbers the lines, so it is not clear which of {quote(sample.rows[0])} are the word "
                f"and the label; {_REMEDY}",
            )
    if len(cells) > 2 and len(set(cells)) > 1 and _spans(sample, 0) and not _spans(sample, -1):
        raise sample.file.error(sample.line, f"column 0 seems to hold labels, not words; {_REMEDY}")
    return 0


def _label_column(sample: Sample, word: int) -> int:
    """The column named so, else the last unless that is as varied as the words."""
    if (named := sample.named(LABEL_NAMES)) is not None:
        return named
    label = sample.width - 1
    different = len(sample.values(label))
    if label != word and different > max(100, 0.8 * len(sample.values(word))):
        raise sample.file.error(
            sample.line,
            f"column {label} has {different} different values in {len(sample.rows)} lines, so it seems to hold words, "
            f"not labels; {_REMEDY}",
        )
    return label


def _spans(sample: Sample, column: int) -> bool:
    return all(map(SPAN_LABEL.match, sample.values(column)))


def _as_trained(sample: Sample, like: Schema, request: Request) -> tuple[tuple[int, ...], int | None]:
    """Where this file has the inputs and the label that a model was trained on."""
    width, count = sample.width, len(like.inputs)
    needs_label = request.labelled and request.label_column is None
    own, trained = ([fold_name(name) for name in names] for names in (sample.names, like.names))
    if own and trained and all(trained[column] in own for column in like.inputs):
        label = own.index(trained[like.label]) if like.label is not None and trained[like.label] in own else None
        if label is not None or not needs_label:
            return tuple(own.index(trained[column]) for column in like.inputs), label
    if sample.conllu and count == 1:
        if needs_label:
            raise sample.file.error(0, "the model was not trained on CoNLL-U, so give --label-column")
        return (_FORM,), None
    if like.format in ("conll", "conllu"):
        if width == like.width:
            return like.inputs, like.label
        if width == like.width - 1 and like.label is not None and not request.labelled:
            return tuple(column - (column > like.label) for column in like.inputs), None
    if width == count + 1 and (request.labelled or sample.values(count) & request.known_labels):
        return tuple(range(count)), count
    if width == count and not request.labelled:
        return tuple(range(count)), None
    if request.labelled:
        expected, others = f"{like.width}", "--word-column, --feature-columns and --label-column"
    else:
        expected, others = f"{like.width} with the label", "--word-column and --feature-columns, or --format text"
    raise sample.file.error(
        sample.line, f"found {width} column{'s' * (width != 1)}, but the model was trained on {expected}; give {others}"
    )


def _notice_doubts(sample: Sample, features: tuple[int, ...], label: int | None, request: Request) -> None:
    """The right number of columns is no proof that they are the right ones."""
    known, name = request.known_labels, sample.file.name
    if request.labelled or sample.conllu or not known or not sample.rows:
        return
    if label is not None and not sample.values(label) & (known | {"_"}):
        notify(
            f"{name}: column {label} is taken as the gold label and not read, though it holds none of the model's "
            "labels; for a sentence a line, give --format text"
        )
    if label is None and features and sample.values(features[-1]) <= known:
        notify(f"{name}: column {features[-1]} is read as a feature, though it holds labels; is a column missing?")
