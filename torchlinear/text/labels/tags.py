"""The label code of a tagger that learns its labels as they are. N tokens, K names, S states, L labels."""

from collections.abc import Collection, Sequence
from functools import partial
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from torchlinear.text import schemes
from torchlinear.text.chunks import Chunk
from torchlinear.text.documents.notes import Notes
from torchlinear.text.errors import InputError, quote
from torchlinear.text.examples import UNTYPED, Example, TokenSpan
from torchlinear.text.labels.code import LabelCode
from torchlinear.text.labels.entities import entities_of
from torchlinear.text.labels.posterior import Entity, Floats, PathPosterior

NOT_FLAT = "entities that have gaps, or lie in or across a longer one, and are not learnt without nested=True"


class Tags(LabelCode):
    """A name for each token. If the names spell spans, their scheme is detected.

    Args:
        copies: how many states in a row stand for each name. TnT has two, one of them for capitalised words.
            `split_states` gives each name a number of its own.
    """

    def __init__(self, names: Sequence[str], order: int, data_scheme: str | None = None, copies: int = 1) -> None:
        super().__init__(names, order)
        self.data_scheme = data_scheme
        self.copies: int | list[int] = copies
        self._counts, self._notes = schemes.SpanCounts(), Notes()

    @property
    def scheme(self) -> str | None:
        """The span scheme of the names."""
        return self.data_scheme

    @property
    def state_names(self) -> list[str]:
        return self.names if self.copies == 1 else np.array(self.names, object).repeat(self.copies).tolist()

    @property
    def numbers_per_marginal(self) -> int:
        """How many numbers `marginals` needs in memory for each state of each token."""
        return 1

    def learn(self, chunk: Chunk) -> tuple[NDArray[np.int32], None]:
        names = []
        for index, example in enumerate(chunk.examples):
            spelled = self._counts.add(example.label, partial(chunk.error, "", index))
            for span in example.spans or ():
                if len(span.parts) > 1 or (span.start, span.end, span.type) not in spelled:
                    self._notes.add(NOT_FLAT, place_of(span, chunk, index))
            names.append(self._gold_names(example.label, spelled))
        return self.number(chain.from_iterable(names)), None

    def finish(self) -> None:
        # Data for further training may be too little to show its scheme, so the earlier one stands if it fits.
        if self.data_scheme is None or not self._counts.fit(self.data_scheme):
            self.data_scheme = self._new_data_scheme(self._counts.scheme())
        if self.scheme is not None:
            self._counts.notify_plain()
        self._tell()

    def split_states(self, copies: list[int]) -> None:
        """Let so many states in a row stand for each name, as an HMM's histories that end in it do."""
        self.copies = copies

    def allowed_transitions(self) -> NDArray[np.bool_]:
        """Which name may follow which: [K+1,K+1] by [previous, next], where index K is the start or the stop."""
        if self.scheme is None:
            raise ValueError(
                f"constraints need span labels such as B-PER and I-PER, got {self.names[:5]}; pass constraints=False"
            )
        return schemes.allowed_transitions(self.names, self.scheme, ignore_plain=True)

    def allowed_states(self, chunk: Chunk, default: NDArray[np.bool_] | None) -> NDArray[np.bool_] | None:
        allowed = default
        for index, example in enumerate(chunk.examples):
            for token, pin in enumerate(example.allowed or ()):
                if pin is None:
                    continue
                if allowed is None:
                    allowed = np.ones((chunk.offsets[-1], len(self.state_names)), bool)
                try:
                    allowed[chunk.offsets[index] + token] = self.pinned_states(pin)
                except InputError as error:
                    raise chunk.error(error.cause, index, token) from None
        return allowed

    def decode(self, states: list[int], chunk: Chunk) -> list[list[str]]:
        return chunk.split(list(map(self.state_names.__getitem__, states)))

    def gold_labels(self, example: Example) -> Sequence[str]:
        """An example's labels, in the form in which `decode` gives them."""
        labels: Sequence[str] = example.label
        return labels

    def names_of(self, labels: Sequence[str]) -> Sequence[str] | None:
        """A sentence's labels as names, or None if no path of the model is written so."""
        return labels

    def marginals(self, posterior: PathPosterior) -> Floats:
        """The probability [N,L] of each label at each token."""
        single = posterior.marginals()
        if self.copies == 1:
            return single
        copies = np.broadcast_to(self.copies, len(self.names))
        summed: Floats = np.add.reduceat(single, copies.cumsum() - copies, axis=1)
        return summed

    def entities(self, posterior: PathPosterior, chunk: Chunk) -> list[list[Entity]]:
        """The entities of each sentence's best path, with their probabilities."""
        return entities_of(posterior.best(), chunk.offsets, self.state_names, posterior.span_log_probs)

    def spans(self, states: list[int], chunk: Chunk) -> list[list[TokenSpan]]:
        """The entities that each sentence's states spell. Where labels are not spans, each token but O is one."""
        sentences = self.decode(states, chunk)
        if self.data_scheme is None:
            return [
                [TokenSpan(((at, at + 1),), label) for at, label in enumerate(row) if label != "O"] for row in sentences
            ]
        return [[_token_span(*span) for span in schemes.spans(row, ignore_plain=True)] for row in sentences]

    def spans_with_probabilities(self, posterior: PathPosterior, chunk: Chunk) -> list[list[tuple[TokenSpan, float]]]:
        """The `spans` of each sentence's best path, each with its probability."""
        if self.data_scheme is not None:
            return [
                [(_token_span(*entity[:3]), entity.probability) for entity in row]
                for row in self.entities(posterior, chunk)
            ]
        marginals, columns = self.marginals(posterior).clip(max=1), {label: at for at, label in enumerate(self.labels)}
        return [
            [(span, float(marginals[first + span.start, columns[span.type]])) for span in row]
            for first, row in zip(chunk.offsets, self.spans(posterior.best(), chunk))
        ]

    def _tell(self) -> None:
        """Give the notes on the training data, and forget its counts."""
        self._notes.tell()
        self._counts, self._notes = schemes.SpanCounts(), Notes()

    def _gold_names(self, labels: Sequence[str], spelled: dict[schemes.Span, schemes.Spelling]) -> Sequence[str]:
        return labels

    def _new_data_scheme(self, detected: str | None) -> str | None:
        if detected is not None and self.data_scheme not in (None, "io"):
            raise ValueError(
                f"the model was trained on labels in scheme {self.data_scheme!r}, and these are in {detected!r}; "
                "convert them with torchlinear.text.schemes.convert"
            )
        # A model that already has plain labels keeps them plain.
        earlier = [name for name in self.names if name not in self._counts.plain]
        fits = detected is not None and all(schemes.has_label(detected, label) for label in earlier)
        return detected if fits else None

    def possible_names(self, label: str) -> Sequence[str]:
        """The names that a token with this label may have, whatever the labels beside it are."""
        return [label]

    def pinned_states(self, pin: Collection[str]) -> NDArray[np.bool_]:
        """Which of the S states are written as one of these labels."""
        if not pin:
            raise InputError("the pin allows no label")
        if unknown := [label for label in pin if label not in self.labels]:
            raise InputError(f"the pin {quote(unknown[0])} is not a label of this model: {quote(list(self.labels))}")
        return self._states_written_as(set(pin))

    def _states_written_as(self, labels: set[str]) -> NDArray[np.bool_]:
        return np.array([name in labels for name in self.state_names])


class PlainTags(Tags):
    """Names that are never read as spans, though a part of them may look like a span label."""

    def _new_data_scheme(self, detected: str | None) -> None:
        return None


def place_of(span: TokenSpan, chunk: Chunk, index: int) -> str:
    """The words of an entity of `chunk.examples[index]`, and where they are."""
    example = chunk.examples[index]
    tokens = example.input[span.start : span.end]
    words = quote(" ".join(str(token[0] if isinstance(token, tuple) and token else token) for token in tokens))
    if example.offsets:
        return f"{words} at offset {example.offsets[span.start][0]} of {example.origin() or 'its document'}"
    return f"{words} at {chunk.error('', index, span.start).place}"


def _token_span(start: int, end: int, kind: str) -> TokenSpan:
    """Labels that are only a prefix, as in word segmentation, have no type, and a document's entities need one."""
    return TokenSpan(((start, end),), kind or UNTYPED)
