"""From a user's lists and streams to checked examples."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Set
from itertools import zip_longest
from numbers import Integral, Real
from typing import Any

import numpy as np

from torchlinear.text.documents.document import Document
from torchlinear.text.errors import InputError, InputTypeError, quote
from torchlinear.text.examples import Example

_LARGEST_WEIGHT = 3.4e38  # Weights are kept in float32.
_MISSING = object()
_NOT_LISTS = (str, bytes, Mapping, Set)


class Examples:
    """Inputs, with their labels and other lists beside them, as `Example`s. Each pass reads the lists again.

    An input that is already an `Example`, as a reader gives it, is taken as it is.

    Args:
        inputs: sentences or a classifier's examples. If labels are needed and not given, (input, label) tuples.
        sequences: True for sentences.
        labelled: whether labels are needed.
        allowed: for each sentence its pins, or for each example its candidates.
        partial: whether a token's label may be None or a set. Such a sentence has its labels as pins.
        convert: makes a classifier's example of each input.

    Attributes:
        repeatable: False if one of the lists is a stream that can be read only once.
        weighted: whether weights were given.
    """

    def __init__(
        self,
        inputs: Iterable[Any],
        labels: Iterable[Any] | None = None,
        *,
        sequences: bool,
        labelled: bool = True,
        weights: Iterable[float] | None = None,
        allowed: Iterable[Any] | None = None,
        partial: bool = False,
        convert: Callable[[Any], Any] | None = None,
    ) -> None:
        self.sequences, self._labelled, self._partial, self._convert = sequences, labelled, partial, convert
        self._name = name = "sentences" if sequences else "inputs"
        check_list(name, inputs, "a list of sentences, each a list of tokens" if sequences else "a list of examples")
        self._inputs = inputs
        self._beside = {"labels": labels, "weights": weights, "pinned" if sequences else "candidates": allowed}
        self._given = {name: inputs} | {key: values for key, values in self._beside.items() if values is not None}
        for key, values in self._given.items():
            check_list(key, values, f"a list with an entry for each of the {name}")
        self.repeatable = not any(isinstance(values, Iterator) for values in self._given.values())
        self.weighted = weights is not None

    def __iter__(self) -> Iterator[Example]:
        for number, row in enumerate(self._rows()):
            try:
                example = self._example(*row)
            except InputError as error:
                error.example, error.noun = number, "sentence" if self.sequences else "example"
                raise
            yield example

    def _rows(self) -> Iterator[tuple[Any, ...]]:
        """Each input with its entry of each list beside it, or None where there is no such list."""
        if len(self._given) == 1:
            return zip(self._inputs)
        rows = (dict(zip(self._given, row)) for row in side_by_side(self._given))
        return ((row[self._name], *map(row.get, self._beside)) for row in rows)

    def _example(self, item: Any, label: Any = None, weight: Any = None, allowed: Any = None) -> Example:
        if isinstance(item, Example):
            return item
        if isinstance(item, Document):
            self._check_document(label)
            return Example(item, weight=_weight(weight) if self.weighted else 1.0)
        if self._labelled and "labels" not in self._given:
            if not isinstance(item, tuple) or len(item) != 2:
                raise InputTypeError("no labels were given, and this is not an (input, label) tuple; pass labels")
            item, label = item
        if self.sequences:
            item = as_sentence(item)
            allowed = None if allowed is None else _pins(allowed, len(item))
            if self._labelled:
                label, allowed = _sentence_labels(label, len(item), self._partial)
        else:
            item = item if self._convert is None else self._convert(item)
            label = _class_label(label) if self._labelled else None
            allowed = None if allowed is None else _candidates(allowed)
        return Example(item, label, weight=_weight(weight) if self.weighted else 1.0, allowed=allowed)

    def _check_document(self, label: object) -> None:
        if not self.sequences:
            raise InputTypeError("a Document is for a Tagger; give a Classifier its text")
        if not self._labelled:
            raise InputTypeError("this takes lists of tokens; for a Document or raw text, call annotate")
        if label is not None:
            raise InputTypeError("a Document holds its own entities; leave out the labels")


def side_by_side(lists: Mapping[str, Iterable[Any]]) -> Iterator[tuple[Any, ...]]:
    """Like `zip`, with an error that names a list that ends early."""
    for number, row in enumerate(zip_longest(*lists.values(), fillvalue=_MISSING)):
        if short := [name for name, value in zip(lists, row) if value is _MISSING]:
            long = next(name for name in lists if name not in short)
            raise InputError(f"{short[0]} has only {number} entries, and {long} has more; they must be equally long")
        yield row


def check_list(name: str, items: object, expected: str) -> None:
    """Refuse what is not an ordered collection or a stream. A string would be read as its characters."""
    if type(items) is list:
        return
    if isinstance(items, _NOT_LISTS) or not isinstance(items, Iterable):
        raise InputTypeError(f"{name} must be {expected}, got the {type(items).__name__} {quote(items)}")
    if is_frame(items):
        raise InputTypeError(
            f"{name} is a data frame, which is only for the inputs of a Classifier that is trained on a table; "
            f"pass one column, or {name}.to_dict('records')"
        )


def is_frame(items: object) -> bool:
    """Whether this is a data frame, such as one of pandas."""
    return hasattr(items, "columns") and hasattr(items, "to_dict")


def as_sentence(sentence: object) -> Sequence[Any]:
    """A sentence as a list or tuple of tokens."""
    if isinstance(sentence, (list, tuple)):
        return sentence
    if isinstance(sentence, _NOT_LISTS) or not isinstance(sentence, Iterable):
        raise InputTypeError(
            f"a sentence must be a list of tokens, got the {type(sentence).__name__} {quote(sentence)}; "
            "split text into tokens, and put a single sentence in a list; for raw text, see Document and annotate"
        )
    return list(sentence)


def _class_label(label: object) -> str | int:
    if isinstance(label, str):
        return label
    if isinstance(label, bool | np.bool_):
        return bool(label)
    if isinstance(label, Integral):
        return int(label)
    remedy = "leave out the examples that have none, and make int or str of the others"
    raise InputTypeError(f"the label must be a string, a whole number or a bool, got {quote(label)}; {remedy}")


def _sentence_labels(labels: Any, length: int, partial: bool) -> tuple[list[str], list[list[str] | None] | None]:
    """The labels; and the pins that they stand for, if they are partial."""
    check_list("the labels", labels, "a list of strings, one for each token")
    listed: list[str] = labels if isinstance(labels, list) else list(labels)
    if len(listed) != length:
        raise InputError(f"there are {length} tokens and {len(listed)} labels; they must be equally many")
    try:
        "".join(listed)  # The fastest test that all are strings.
    except TypeError:
        return listed, [_label_as_pin(label, token, partial) for token, label in enumerate(listed)]
    return listed, None


def _label_as_pin(label: object, token: int, partial: bool) -> list[str] | None:
    if isinstance(label, str):
        return [label]
    if label is not None and not isinstance(label, Set):
        raise InputTypeError(f"the label must be a string, got {quote(label)}; convert it with str()", token=token)
    if not partial:
        raise InputTypeError(f"the label must be a string, got {quote(label)}, which only `fit` takes", token=token)
    if label is not None and not (label and all(isinstance(each, str) for each in label)):
        raise InputTypeError(f"a set of labels must have one or more strings, got {quote(label)}", token=token)
    return None if label is None else sorted(label)


def _pins(pins: Any, length: int) -> list[Collection[str] | None]:
    check_list("the pins", pins, "a list with None, a label or a set for each token")
    if len(pins := list(pins)) != length:
        raise InputError(f"there are {length} tokens and {len(pins)} pins; use None for a free token")
    for token, pin in enumerate(pins):
        if pin is not None and not isinstance(pin, Iterable):
            raise InputError(f"a pin must be None, a label or a set of labels, got {quote(pin)}", token=token)
    return [None if pin is None else [pin] if isinstance(pin, str) else list(pin) for pin in pins]


def _candidates(candidates: Any) -> list[str]:
    if isinstance(candidates, set | frozenset):
        candidates = sorted(candidates, key=str)
    check_list("the candidates", candidates, "a list of labels")
    names = list(candidates)
    if not names or not all(isinstance(name, str | Integral | np.bool_) for name in names):
        raise InputError(f"the candidates must be one or more strings or whole numbers, got {quote(names)}")
    return list(dict.fromkeys(map(str, names)))


def _weight(weight: object) -> float:
    if not isinstance(weight, Real) or not 0 <= float(weight) <= _LARGEST_WEIGHT:
        raise InputError(f"the weight must be a finite number, at least 0, got {quote(weight)}")
    return float(weight)
