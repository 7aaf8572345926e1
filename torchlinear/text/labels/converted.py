"""The label code of a tagger that learns spans in a scheme of its own, and reads and writes that of its data.

What a name becomes in another scheme can depend on the names beside it, but only on those of its own span type. With
a, b, c three states in a row, a first-order chain has p(a, b, c) = p(a, b) p(b, c) / p(b), which gives exact marginals
of the labels written. N tokens, S states, L labels.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchlinear.text import schemes
from torchlinear.text.chunks import Chunk
from torchlinear.text.errors import InputError
from torchlinear.text.labels.posterior import Floats, PathPosterior
from torchlinear.text.labels.tags import Tags

_OTHER = -1
_convert = partial(schemes.convert, ignore_plain=True)


class _Context(NamedTuple):
    """The `label` of a state between two others. `_OTHER` is any of another type, the start or the stop."""

    before: int
    after: int
    label: str


class ConvertedTags(Tags):
    """Names are in `scheme`, and labels in `data_scheme`. Converting also repairs badly written spans.

    Args:
        constrained: whether the model gives only paths that are legal in `scheme`.
    """

    def __init__(
        self,
        names: Sequence[str],
        order: int,
        data_scheme: str | None = None,
        copies: int = 1,
        *,
        scheme: str,
        constrained: bool,
    ) -> None:
        super().__init__(names, order, data_scheme, copies)
        self._scheme, self._constrained = scheme, constrained
        self._find_contexts()

    @property
    def scheme(self) -> str:
        return self._scheme

    @property
    def labels(self) -> list[str]:
        return list(self._label_numbers)

    @property
    def numbers_per_marginal(self) -> int:
        return 1 if self._context_free else len(self._contexts)

    def finish(self) -> None:
        counts = self._counts
        if counts.are_plain():
            raise counts.plain_error(
                f"cannot be put in scheme {self._scheme!r}, as it is not a span label such as O or B-PER; to take the "
                "labels as they are, give no scheme and constraints=False (--no-constraints)"
            )
        super().finish()
        counts.notify_badly_written(self.data_scheme or self._scheme, "repaired")
        self._find_contexts()

    def split_states(self, copies: list[int]) -> None:
        super().split_states(copies)
        self._find_contexts()

    def decode(self, states: list[int], chunk: Chunk) -> list[list[str]]:
        if self._target is None or (self._context_free and self._constrained):
            return chunk.split(list(map(self._first_labels.__getitem__, states)))
        return [_convert(names, self._target) for names in super().decode(states, chunk)]

    def names_of(self, labels: Sequence[str]) -> Sequence[str] | None:
        if self._target is None:
            return labels
        if not all(label in self._label_numbers for label in labels):
            return None
        names = _convert(labels, self._scheme)
        return names if _convert(names, self._target) == list(labels) else None

    def marginals(self, posterior: PathPosterior) -> Floats:
        single = posterior.marginals()
        found = np.zeros((len(single), len(self._label_numbers)), single.dtype)
        if self._context_free:
            for state, label in enumerate(self._first_labels):
                found[:, self._label_numbers[label]] += single[:, state]
            return found
        behind = None if self.order == 2 and self._looks_both_ways() else posterior.pairwise_marginals()
        if behind is None:
            raise ValueError(
                "probabilities of single labels are not available for this model in the scheme of its data; "
                "use predict_entities or predict_nbest, or train with scheme=None"
            )
        ahead = np.roll(behind, -1, 0)  # At a first token, only the start's row of `behind` is not 0.
        for state, contexts in enumerate(self._contexts):
            others = self._same_type(state)
            left, right, own = behind[:, others, state], ahead[:, state, others], single[:, state]
            for before, after, label in contexts:
                first = (own - left.sum(1)).clip(min=0) if before == _OTHER else left[:, others.index(before)]
                second = (own - right.sum(1)).clip(min=0) if after == _OTHER else right[:, others.index(after)]
                found[:, self._label_numbers[label]] += first * (second / np.where(own > 0, own, np.inf))
        return found

    def possible_names(self, label: str) -> Sequence[str]:
        return schemes.labels_of_type(label, self._scheme)

    def _gold_names(self, labels: Sequence[str], spelled: dict[schemes.Span, schemes.Spelling]) -> Sequence[str]:
        return schemes.rewrite(labels, spelled, self._scheme)

    def _new_data_scheme(self, detected: str | None) -> str | None:
        return detected

    def _states_written_as(self, labels: set[str]) -> NDArray[np.bool_]:
        written = [{context.label for context in contexts} for contexts in self._contexts]
        if any(own & labels and own - labels for own in written):
            raise InputError(
                f"{sorted(labels)} cannot be pinned: the model was trained in scheme {self._scheme!r}, where that "
                "depends on the neighbouring labels; pin all the labels of a type, or train with scheme=None"
            )
        return np.array([own <= labels for own in written])

    def _find_contexts(self) -> None:
        """Work out how each state is written."""
        self._target = None if self.data_scheme == self._scheme else self.data_scheme
        if self._target is None:
            self._contexts = [[_Context(_OTHER, _OTHER, name)] for name in self.state_names]
        else:
            allowed, names = (
                schemes.allowed_transitions(self.state_names, self._scheme, ignore_plain=True),
                [*self.state_names, "O"],
            )
            self._contexts = [
                [
                    _Context(before, after, _convert([names[before], name, names[after]], self._target)[1])
                    for before, after in product([_OTHER, *self._same_type(state)], repeat=2)
                    if allowed[before, state] and allowed[state, after]
                ]
                for state, name in enumerate(self.state_names)
            ]
        labels = dict.fromkeys(context.label for contexts in self._contexts for context in contexts)
        self._label_numbers = {label: number for number, label in enumerate(labels)}
        self._context_free = all(len({context.label for context in contexts}) == 1 for contexts in self._contexts)
        self._first_labels = [contexts[0].label if contexts else "O" for contexts in self._contexts]

    def _same_type(self, state: int) -> list[int]:
        """The states of the same span type."""
        parts = [schemes.split_label(name) or ("O", "") for name in self.state_names]
        types = [None if prefix == "O" else kind for prefix, kind in parts]
        return [other for other, kind in enumerate(types) if kind is not None and kind == types[state]]

    def _looks_both_ways(self) -> bool:
        """Whether the label of some state depends on both of its neighbours."""

        def is_ambiguous(pairs: Iterable[tuple[int, str]]) -> bool:
            distinct = set(pairs)
            return len(distinct) > len({neighbour for neighbour, _ in distinct})

        return any(
            is_ambiguous((c.before, c.label) for c in contexts) and is_ambiguous((c.after, c.label) for c in contexts)
            for contexts in self._contexts
        )
