"""A question about a stretch of a sequence, and its *window*: the stretch with its two neighbours."""

import bisect
import operator
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Choice = int | Collection[int]


class Span(NamedTuple):
    """A question for `Chain.span_log_prob`.

    Attributes:
        sequence: the index in the batch.
        start: the position of the first label.
        labels: for each token from there on, its label, or a set of labels that it may have. Masked positions are
            passed over.
        before: the labels that the token before may have, if there is one; None allows all.
        after: likewise for the token after. Leaving out I-X here makes a BIO entity end where the span does.
    """

    sequence: int
    start: int
    labels: Sequence[Choice]
    before: Collection[int] | None = None
    after: Collection[int] | None = None


def cut_windows(
    queries: Sequence[Span], offsets: Sequence[int], live: Sequence[int], num_labels: int, rows_at_once: int
) -> Iterator[tuple[list[int], NDArray[np.bool_], list[int]]]:
    """Check the `queries`, and yield their windows in order, packed into groups of about `rows_at_once` rows.

    `live` lists the rows that are not masked. A group is its M rows, the labels [M,K] that each allows, and the length
    of each window.
    """
    sets = _LabelSets(num_labels)
    index: list[int] = []
    choices: list[int] = []
    lengths: list[int] = []
    for number, query in enumerate(queries, 1):
        if not 0 <= query.sequence < len(offsets) - 1:
            raise ValueError(f"{query} is outside the batch of {len(offsets) - 1} sequences")
        row = offsets[query.sequence] + query.start
        low, first, high = (
            bisect.bisect_left(live, at) for at in (row - query.start, row, offsets[query.sequence + 1])
        )
        end = first + len(query.labels)
        if not low <= first < end <= high or live[first] != row:
            raise ValueError(f"{query} must start at a token, have at least one label and end within its sequence")
        numbers = [sets.number(choice, query) for choice in (query.before, *query.labels, query.after)]
        start, stop = max(low, first - 1), min(high, end + 1)
        index += live[start:stop]
        choices += numbers[start - first + 1 : stop - first + 1]
        lengths.append(stop - start)
        if len(index) >= rows_at_once or number == len(queries):
            yield index, np.stack(sets.flags)[choices], lengths
            index, choices, lengths = [], [], []


class _LabelSets:
    """Numbers the different sets of labels that the queries name, so that each is checked and spelt out once."""

    def __init__(self, num_labels: int) -> None:
        self.num_labels = num_labels
        self.numbers: dict[frozenset[int] | None, int] = {None: 0}
        self.flags = [np.ones(num_labels, np.bool_)]

    def number(self, choice: Choice | None, query: Span) -> int:
        labels = choice if choice is None or isinstance(choice, frozenset) else _as_set(choice)
        if labels is not None and labels not in self.numbers:
            if not all(0 <= label < self.num_labels for label in labels):
                raise ValueError(f"{query} has a label out of range: expected 0 to {self.num_labels - 1}")
            self.numbers[labels] = len(self.flags)
            self.flags.append(np.zeros(self.num_labels, np.bool_))
            self.flags[-1][list(labels)] = True
        return self.numbers[labels]


def _as_set(choice: Choice) -> frozenset[int]:
    choice = choice.tolist() if hasattr(choice, "tolist") else choice
    return frozenset(map(operator.index, choice if isinstance(choice, Collection) else [choice]))
