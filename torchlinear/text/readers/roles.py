"""Which columns of a file of tokens are the word, the further inputs and the label."""

from collections.abc import Sequence
from itertools import pairwise

from torchlinear.text.errors import notify, quote
from torchlinear.text.readers.corpus import (
    LABEL_NAMES,
    SENTENCE_NAME,
    WORD_NAMES,
    Request,
    Schema,
    fold_name,
    notice_numbered_labels,
)
from torchlinear.text.readers.grid import SPAN_LABEL, are_spans, below_title, count_runs, names_sentences
from torchlinear.text.readers.sample import Sample

_FORM, _UPOS = 1, 3
_LONG_SENTENCE = 200
_REMEDY = "give --word-column and --label-column, counting from 0"


def choose_columns(sample: Sample, request: Request) -> Schema:
    """Settle the columns: as they are asked for, else as a model remembers them, else by the defaults."""
    word = None if request.word_column is None else sample.find(request.word_column)
    label = None if request.label_column is None else sample.find(request.label_column)
    features = None if request.feature_columns is None else tuple(map(sample.find, request.feature_columns))
    sentence = _sentence_column(sample, request)
    like = request.like if request.like is not None and request.like.inputs else None
    if like is not None and word is None:
        (word, *usual), usual_label = _as_trained(sample, like, request)
        label = usual_label if label is None else label
        features = tuple(usual) if features is None else features
        _notice_doubts(sample, features, label, request)
    elif sample.conllu:
        word, label, features = _FORM if word is None else word, _UPOS if label is None else label, features or ()
    else:
        word = _word_column(sample, sentence) if word is None else word
        if label is None and request.labelled:
            label = _label_column(sample, word, sentence)
        if features is None:
            end = min(sample.grid.width, sample.width if label is None else label)
            between = [column for column in range(min(word, end) + 1, max(word, end)) if column != sentence]
            if label is not None and label >= sample.grid.width:
                between = []  # The label is a key of one of them.
            features = tuple(between if like is None else between[: len(like.inputs) - 1])
            _notice_second_labels(sample, features, request)
    if sentence in (word, label) and sentence is not None:
        if request.sentence_column is not None:
            raise sample.file.error(sample.line, f"column {sentence} cannot also number the sentences; {_REMEDY}")
        sentence = None
    if sentence is not None and request.sentence_column is None and _blank_lines_part(sample, sentence):
        sentence = None
    elif sentence is None and count_runs(sample.file) == 1 and not sample.has_ids:
        sentence = _unnamed_sentence_column(sample, [n for n in range(word) if n not in (label, *features)], request)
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
    if request.labelled and label is not None:
        notice_numbered_labels(sample.file, sample.cells(label))
    format = "conllu" if sample.conllu else "conll"
    return Schema(format, sample.width, (word, *features), label, sample.names, sentence=sentence)


def _sentence_column(sample: Sample, request: Request) -> int | None:
    """The column that is asked for, or named like `sentence_id`, or that numbered the training file's sentences."""
    if request.sentence_column is not None:
        return sample.find(request.sentence_column)
    names, like = list(filter(SENTENCE_NAME.fullmatch, map(fold_name, sample.names))), request.like
    if like is None or like.sentence is None:
        return sample.named(names)
    if sample.names and like.names:
        return sample.named([*names, fold_name(like.names[like.sentence])])
    return like.sentence if like.sentence < sample.grid.width and sample.width >= like.width - 1 else None


def _blank_lines_part(sample: Sample, column: int) -> bool:
    """Whether there are blank lines, and the sentence number changes only after one."""
    rows = [sample.grid.split(line) for line in below_title(sample.file) if line != sample.header]
    numbers = [row[column] if len(row) == sample.grid.width and any(row) else None for row in rows]
    has_blank = any(any(row) and not any(below) for row, below in pairwise(rows))
    return has_blank and all(before is None or after in (None, "", before) for before, after in pairwise(numbers))


def _unnamed_sentence_column(sample: Sample, unused: Sequence[int], request: Request) -> int | None:
    """For a file without blank lines, the last of the `unused` columns whose values come in runs."""
    found = [column for column in unused if names_sentences(sample.cells(column))]
    if found:
        notify(f"{sample.file.name}: column {found[-1]} is taken to number the sentences; see --sentence-column")
        return found[-1]
    if request.labelled and len(sample.rows) >= _LONG_SENTENCE:
        notify(
            f"{sample.file.name}: no blank line ends a sentence in the first {len(sample.rows):,} lines; give "
            "--sentence-column if a column numbers the sentences, or --format csv if each row is an example"
        )
    return None


def _word_column(sample: Sample, sentence: int | None) -> int:
    """The column named so, else the first unless that plainly holds something else."""
    if (named := sample.named(WORD_NAMES)) is not None:
        return named
    if sentence == 0 < sample.width - 1:
        return 1
    cells = sample.cells(0)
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


def _label_column(sample: Sample, word: int, sentence: int | None) -> int:
    """The column named so, else the last unless that is as varied as the words."""
    if (named := sample.named(LABEL_NAMES)) is not None:
        return named
    label = sample.grid.width - 1
    label -= label == sentence and label > 0
    spans = [column for column in range(word + 1, label) if are_spans(sample.cells(column))]
    if spans and (set(sample.cells(label)) <= {"_", "-"} or sample.named(["misc"]) == label):
        notify(
            f"{sample.file.name}: the last column holds no labels, so column {spans[0]} is taken; see --label-column"
        )
        return spans[0]
    different = len(set(sample.cells(label)))
    if label != word and different > max(100, 0.8 * len(set(sample.cells(word)))):
        raise sample.file.error(
            sample.line,
            f"column {label} has {different} different values in {len(sample.rows)} lines, so it seems to hold words, "
            f"not labels; {_REMEDY}",
        )
    return label


def _spans(sample: Sample, column: int) -> bool:
    return all(map(SPAN_LABEL.match, sample.cells(column)))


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
        if width == like.width - len(like.labels) and not request.labelled:
            return tuple(column - sum(column > label for label in like.labels) for column in like.inputs), None
    if width == count + 1 and (request.labelled or set(sample.cells(count)) & request.known_labels):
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
    is_joined = request.like is not None and request.like.joined
    if label is not None and not is_joined and not set(sample.cells(label)) & (known | {"_"}):
        notify(
            f"{name}: column {label} is taken as the gold label and not read, though it holds none of the model's "
            "labels; for a sentence a line, give --format text"
        )
    if label is None and features and set(sample.cells(features[-1])) <= known:
        notify(f"{name}: column {features[-1]} is read as a feature, though it holds labels; is a column missing?")


def _notice_second_labels(sample: Sample, features: Sequence[int], request: Request) -> None:
    """A second layer of gold labels makes a model look better than it will be on new text."""
    spans = [column for column in features if request.labelled and are_spans(sample.cells(column))]
    if spans:
        notify(
            f"{sample.file.name}: column {spans[0]} holds span labels but is read as a feature, so files to tag must "
            "have it too; --feature-columns leaves it out, and --label-column makes it the label"
        )
