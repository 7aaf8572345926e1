"""Partly labelled sentences, in which a token may have a set of labels, or none. N tokens, S states.

Training raises the summed probability of all the paths that such labels allow (Tsuboi et al. 2008). The labels
are kept as the example's pins. The label code learns only whole sentences, so it is shown one way of completing each;
no weight is trained on that.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from torchlinear.text import schemes
from torchlinear.text.chunks import Chunk
from torchlinear.text.errors import InputError, notify
from torchlinear.text.examples import Example
from torchlinear.text.features.rows import Rows, rows_from_lengths
from torchlinear.text.labels.code import LabelCode
from torchlinear.text.labels.tags import Tags

UNKNOWN = -1  # The state of a token that has no one label.


def is_partial(chunk: Chunk) -> bool:
    """Whether some sentence of this training data is partly labelled."""
    return chunk.sequences and any(example.allowed for example in chunk.examples)


def settled_labels(example: Example) -> Sequence[str | None]:
    """Each token's label, or None if it has none or several."""
    if not example.allowed:
        return cast(Sequence[str], example.label)
    return [pin[0] if pin is not None and len(pin) == 1 else None for pin in example.allowed]


def completed(chunks: Iterable[Chunk]) -> Iterator[Chunk]:
    """The chunks, with a label for every token. The completion is legal in the scheme, and brings no new type."""
    labelled: Chunk | None = None
    for chunk in chunks:
        if not chunk.sequences or any(_choices(example) for example in chunk.examples):
            labelled = chunk
        if is_partial(chunk):
            if labelled is None:
                raise chunk.error("the data opens with no label at all; leave out sentences that have none", 0)
            scheme, filler = _scheme_and_filler(labelled)
            examples = [_completed(example, scheme, filler) for example in chunk.examples]
            chunk = Chunk(examples, sequences=True, start=chunk.start)
        yield chunk


def _choices(example: Example) -> Sequence[str]:
    return [label for pin in example.allowed for label in pin or ()] if example.allowed else example.label


def _scheme_and_filler(chunk: Chunk) -> tuple[str | None, str]:
    """The filler is the commonest label outside the spans, or else the commonest of all as a span of one token."""
    scheme = schemes.detect(map(_without_fragments, chunk.examples))
    ranked = [label for label, _ in Counter(c for example in chunk.examples for c in _choices(example)).most_common()]
    filler = next((label for label in ranked if schemes.split_label(label) == ("O", "")), ranked[0])
    return scheme, filler if scheme is None else schemes.convert([filler], scheme, ignore_plain=True)[0]


def _without_fragments(example: Example) -> list[str]:
    """A span whose start is not known says nothing about the scheme, so it counts as O."""
    kept, after_unknown = [], False
    for label in settled_labels(example):
        after_unknown = label is None or (after_unknown and schemes.continues(label))
        kept.append("O" if label is None or after_unknown else label)
    return kept


def _completed(example: Example, scheme: str | None, filler: str) -> Example:
    if not example.allowed:
        return example
    labels = [filler if pin is None else pin[0] for pin in example.allowed]
    return example._replace(label=labels if scheme is None else schemes.convert(labels, scheme, ignore_plain=True))


class PartialLabels:
    """Collects the pins of the training data. They become states at the end, when the label code knows them all."""

    def __init__(self, code: LabelCode) -> None:
        self._code = cast(Tags, code)
        # Each distinct pin, with its number and the first place that has it. None allows every state.
        self._pins: dict[Any, tuple[int, InputError]] = {}
        self._chunks: list[NDArray[np.int32] | None] = []

    def __bool__(self) -> bool:
        return bool(self._pins)

    def add(self, chunk: Chunk, states: NDArray[np.int32]) -> NDArray[np.int32]:
        """Take the next chunk. Return the `states` [N] of its completion, with `UNKNOWN` where labels are not given."""
        numbers = np.full(len(states), UNKNOWN, np.int32) if is_partial(chunk) else None
        self._chunks.append(numbers)
        if numbers is None:
            return states
        states = states.copy()
        for index, (example, first) in enumerate(zip(chunk.examples, chunk.offsets)):
            for token, pin in enumerate(example.allowed or ()):
                key = None if pin is None else tuple(pin)
                if key not in self._pins:
                    self._pins[key] = len(self._pins), chunk.error("", index, token)
                    self._code.number(name for label in key or () for name in self._code.possible_names(label))
                numbers[first + token] = self._pins[key][0]
                if key is None or len(key) > 1:
                    states[first + token] = UNKNOWN
        return states

    def allowed(self, states: Iterable[NDArray[np.int32]]) -> Iterator[Rows]:
        """For each chunk, given what `add` returned, the states that each token may take. An empty row allows all."""
        count = len(self._code.state_names)
        rows = [[state] for state in range(count)] + [self._states(pin) for pin in self._pins]
        table = rows_from_lengths(
            list(map(len, rows)), np.array([s for row in rows for s in row], np.int32), None, count
        )
        spans = [schemes.split_label(label) or ("O", "") for label in self._code.labels]
        if self._code.data_scheme is not None and all(kind for _, kind in spans):
            notify("no token is labelled O, so the model will find an entity at every token; label some that are O")
        for gold, pins in zip(states, self._chunks):
            yield table[(gold if pins is None else np.where(pins == UNKNOWN, gold, count + pins)).astype(np.int64)]

    def error(self, cause: str) -> InputError:
        """An error that points to the first token that has no one label."""
        error = next((place for pin, (_, place) in self._pins.items() if pin is None or len(pin) > 1), InputError(""))
        error.cause = cause
        return error

    def _states(self, pin: Sequence[str] | None) -> list[int]:
        if pin is None:
            return []
        try:
            return np.flatnonzero(self._code.pinned_states(pin)).tolist()
        except InputError as error:
            place = self._pins[pin][1]
            place.cause = error.cause
            raise place from None
