"""Labels such as I-ORG|B-LOC, which hold several *layers* of span labels, as the columns of a file do.

Each layer is read by itself, in any scheme. G-ORG marks a token in a gap of the entity around it.
"""

from collections.abc import Iterable, Sequence
from itertools import combinations, zip_longest

from torchlinear.text import schemes
from torchlinear.text.examples import SEPARATOR, UNTYPED, TokenSpan
from torchlinear.text.labels import stacks

_GAP = "G-"


def layers_of(labels: Iterable[str]) -> list[Sequence[str]]:
    """The labels of each layer. A label that has too few layers has O in the others."""
    return list(zip_longest(*(label.split(SEPARATOR) for label in labels), fillvalue="O"))


def without_gaps(layer: Iterable[str]) -> list[str]:
    """A layer in which each entity runs through its gaps."""
    return [f"I-{label.removeprefix(_GAP)}" if label.startswith(_GAP) else label for label in layer]


def has_span_labels(labels: Iterable[str]) -> bool:
    """Whether every layer of every label is a span label."""
    return all(schemes.split_label(label) for layer in layers_of(set(labels)) for label in without_gaps(layer))


def count(counts: schemes.SpanCounts, labels: Iterable[str], place: schemes.Place) -> None:
    """Add each layer of a sentence to the `counts`."""
    for layer in layers_of(labels):
        counts.add(without_gaps(layer), place)


def spans_of(labels: Iterable[str]) -> list[TokenSpan]:
    """The entities of all the layers of one sentence."""
    found = []
    for layer in layers_of(labels):
        for start, end, kind in schemes.spans(without_gaps(layer), ignore_plain=True):
            if tokens := [token for token in range(start, end) if not layer[token].startswith(_GAP)]:
                found.append(TokenSpan(tuple(stacks.runs(tokens)), kind or UNTYPED))
    return stacks.in_order(found)


def are_layers(columns: Sequence[Sequence[str]]) -> bool:
    """Whether these columns seem to be layers of one annotation of entities.

    A column of chunks does not, nor does one that mostly repeats the spans of another, as a tagger's output does.
    """
    if len(columns) < 2 or not all(map(has_span_labels, columns)):
        return False
    layers = [spans_of(column) for column in columns]
    return bool(layers[0]) and all(_go_together(*pair) for pair in combinations(filter(None, layers), 2))


def _go_together(first: list[TokenSpan], second: list[TokenSpan]) -> bool:
    types, few = {span.type for span in first}, min(len(first), len(second)) / 5
    if types & {span.type for span in second}:
        return len(set(first) & set(second)) <= few
    covered = {token for span in first for token in range(span.start, span.end)}
    lie_inside = all(covered.issuperset(range(span.start, span.end)) for span in second)
    repeated = {span.parts for span in first} & {span.parts for span in second}
    return lie_inside and len(repeated) <= few and "NP" not in types
