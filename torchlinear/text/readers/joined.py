"""Labels that take several columns of a file of tokens: layers of entities, or the parts of one label."""

from collections.abc import Sequence
from dataclasses import replace

from torchlinear.text.errors import notify
from torchlinear.text.examples import KEYED_COLUMNS, SEPARATOR
from torchlinear.text.readers.corpus import LABEL_NAMES, Request, Schema, fold_name
from torchlinear.text.readers.roles import choose_columns
from torchlinear.text.readers.sample import Sample

_EMPTY = ("_", "-")
_MOST_LAYERS = 32


def choose_joined_columns(sample: Sample, request: Request) -> Schema:
    """What `choose_columns` gives, with the label in several columns if they are asked for or are plainly layers."""
    if isinstance(request.label_column, str) and len(names := sample.listed(request.label_column)) > 1:
        joined = tuple(map(sample.find, names))
        layers = _hold_spans(sample, joined)
    elif request.label_column is not None or request.like is not None:
        return _as_trained(sample, request)
    elif joined := _layer_columns(sample, request):
        layers = True
    else:
        return choose_columns(sample, request)
    first = min(joined)
    label = first if first < sample.grid.width else sample.names[first]
    schema = choose_columns(sample, replace(request, label_column=label))
    if request.label_column is None:
        notify(
            f"{sample.file.name}: columns {', '.join(map(str, joined))} are taken as layers of nested entities; "
            "--label-column chooses one, or several such as 1,2"
        )
    return _checked(sample, request, replace(schema, joined=joined, layers=layers or None))


def join(columns: Sequence[Sequence[str]], schema: Schema) -> list[str]:
    """The label of each token from its cells. Inner layers that are empty are left out."""
    labels = []
    for row in zip(*columns):
        cells = ["O" if schema.layers and cell in _EMPTY else cell for cell in row]
        while schema.layers and cells[1:] and cells[-1] == "O":
            cells.pop()
        labels.append(SEPARATOR.join(cells))
    return labels


def split(label: str, schema: Schema) -> list[str]:
    """The cell of each label column. Raises ValueError if the label does not divide among them."""
    if schema.joined is None:
        return [label]
    parts, count = label.split(SEPARATOR), len(schema.joined)
    if schema.layers:
        parts += ["O"] * (count - len(parts))
    names = [fold_name(schema.names[column]) for column in schema.joined if schema.names]
    wide = [place for place, name in enumerate(names) if name in KEYED_COLUMNS] or [count - 1]
    if len(parts) > count and len(wide) == 1 and not schema.layers:
        merged = slice(wide[0], wide[0] + len(parts) - count + 1)
        if all("=" in part for part in parts[merged]):
            parts[merged] = [SEPARATOR.join(parts[merged])]
    if len(parts) != count:
        raise ValueError(f"it is not clear how --fill should write {label!r} into {count} columns; leave it out")
    return parts


def _as_trained(sample: Sample, request: Request) -> Schema:
    """The columns, with those of the label joined again if this file has them as the training file did."""
    schema, like = choose_columns(sample, request), request.like
    if like is None or like.joined is None or request.label_column is not None or schema.label is None:
        return schema
    named = [sample.named([fold_name(like.names[column])]) for column in like.joined if like.names]
    if named and None not in named:
        joined = tuple(column for column in named if column is not None)
    elif sample.width == like.width:
        joined = like.joined
    elif request.labelled and sample.names:
        raise sample.file.error(0, "it lacks a column of the labels that the model was trained on; see --label-column")
    else:
        return schema
    return _checked(sample, request, replace(schema, joined=joined, layers=like.layers))


def _checked(sample: Sample, request: Request, schema: Schema) -> Schema:
    joined = schema.joined or ()
    if len(set(joined)) < len(joined):
        raise sample.file.error(0, "--label-column names a column twice")
    if request.labelled and (both := set(joined) & {*schema.inputs, schema.sentence}):
        raise sample.file.error(sample.line, f"column {min(both)} cannot be both a label and an input")
    return schema


def _hold_spans(sample: Sample, columns: Sequence[int]) -> bool:
    """Whether the columns have span labels, but for empty cells and a few mistakes."""
    from torchlinear.text.labels.layers import has_span_labels  # It loads NumPy, which `--help` does without.

    for cells in map(sample.cells, columns):
        plain = {cell for cell in set(cells) if cell not in _EMPTY and not has_span_labels([cell])}
        if 10 * sum(cell in plain for cell in cells) > len(cells):
            return False
    return any(len(cell) > 2 for column in columns for cell in sample.cells(column))


def _layer_columns(sample: Sample, request: Request) -> tuple[int, ...]:
    """The last columns, if two or more of them are layers and nothing says that they are not."""
    from torchlinear.text.labels.layers import are_layers, has_span_labels

    if not request.labelled or sample.conllu or request.feature_columns or sample.named(LABEL_NAMES) is not None:
        return ()
    word, width = 0 if request.word_column is None else sample.find(request.word_column), sample.grid.width
    first = width
    while first > max(word + 1, width - _MOST_LAYERS) and has_span_labels(sample.cells(first - 1)):
        first -= 1
    runs = (tuple(range(start, width)) for start in range(first, width - 1))
    return next((run for run in runs if are_layers(list(map(sample.cells, run)))), ())
