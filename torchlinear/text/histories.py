"""Histories of labels of any length, as the states of a first-order chain (Schütze and Singer 1994).

A history h is worth a state as far as it predicts the next label better than h', which is h without its first label:

    gain(h) = sum_y n(h, y) log(p(y | h) / p(y | h'))

The state after a token is the longest history kept that the labels so far end in. K labels, S states. Label K is the
start, which only opens a history, and state S is the start alone.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchlinear.text.features.strings import offsets_of

Array = NDArray[Any]
History = tuple[int, ...]

LONGEST = 6
_LEAST_GAIN = 1e-6  # Less is rounding.


class Histories:
    """Every single label, and some `longer` histories.

    With a history come the same without its first label, on which it falls back, and without its last, so that a
    state and the next label settle the next state.

    Attributes:
        runs: the labels of each of the S+1 states. Those that end in the same label stand together.
        last: [S], the last label of each state.
        following: [S+1,K+1], the state after each state and label; S after the stop.
        parents: [S+1], the state of the history without its first label; -1 for a single label.
    """

    def __init__(self, num_labels: int, longer: Iterable[History]) -> None:
        kept = {(label,) for label in range(num_labels)}.union(*map(_parts, longer))
        self.runs = [*sorted(kept, key=lambda run: run[::-1]), (num_labels,)]
        numbers = {run: number for number, run in enumerate(self.runs)}
        self.last = np.array([run[-1] for run in self.runs[:-1]], np.int64)
        self.parents = np.array([numbers.get(run[1:], -1) for run in self.runs], np.int64)
        singles = np.array([numbers[label,] for label in range(num_labels + 1)], np.int64)
        self.following = np.tile(singles, (len(self.runs), 1))
        extended: dict[History, list[History]] = {}
        for run in self.runs:
            extended.setdefault(run[:-1], []).append(run)
        for run in sorted(self.runs, key=len):
            if len(run) > 1:
                self.following[numbers[run]] = self.following[numbers[run[1:]]]
            for more in extended.get(run, ()):
                self.following[numbers[run], more[-1]] = numbers[more]

    @classmethod
    def choose(cls, num_labels: int, most: int, labels: Array, lengths: Array, weights: Array) -> "Histories":
        """At most `most` longer histories, by their gain on packed `labels` [N] with `lengths` and `weights` [B]."""
        kept: set[History] = set()
        for _, run in sorted(_gains(num_labels, most, labels, lengths, weights), key=lambda pair: -pair[0]):
            if len(kept) + len(new := _parts(run) - kept) <= most:
                kept |= new
        return cls(num_labels, kept)

    def states(self, labels: Array, lengths: Array) -> Array:
        """The state after each of the packed `labels` [N]."""
        following, given, found = self.following.tolist(), labels.tolist(), []
        for first, end in pairwise(offsets_of(lengths).tolist()):
            state = len(self.last)
            for label in given[first:end]:
                state = following[state][label]
                found.append(state)
        return np.array(found, np.int32)

    def as_array(self) -> Array:
        """The longer histories as rows of `LONGEST` labels, filled with -1 on the right."""
        rows = [[*run, *[-1] * (LONGEST - len(run))] for run in self.runs if len(run) > 1]
        return np.array(rows, np.int32).reshape(-1, LONGEST)

    @classmethod
    def from_array(cls, num_labels: int, most: int, array: Array) -> "Histories":
        """Rebuild the histories, raising ValueError if the array cannot have come from `as_array`."""
        if array.dtype == np.int32 and array.shape[1:] == (LONGEST,) and len(array) <= most:
            runs = {tuple(label for label in row if label >= 0) for row in array.tolist()}
            in_range = (array[:, 0] <= num_labels).all() and (array[:, 1:] < num_labels).all()
            if in_range and all(len(run) > 1 and _parts(run) <= runs for run in runs):
                return cls(num_labels, runs)
        raise ValueError("the array 'histories' does not list histories of this model's labels")


def _parts(run: History) -> set[History]:
    """Every stretch of two labels or more within a history, itself included."""
    return {run[first:end] for end in range(len(run) + 1) for first in range(end - 1)}


def _gains(size: int, most: int, labels: Array, lengths: Array, weights: Array) -> Iterator[tuple[float, History]]:
    """The `most` best histories of each length, with their gains. A place is a label or a start, and what follows."""
    starts = offsets_of(lengths)[:-1]
    labels = labels.astype(np.int64)
    own, after = np.insert(labels, starts, size), np.insert(labels, starts + lengths, size)
    depths = np.arange(len(own)) - np.repeat(starts + np.arange(len(starts)), lengths + 1)
    weights = np.repeat(weights * (lengths > 0), lengths + 1).astype(float)
    places = np.flatnonzero(weights > 0)

    def log_shares(contexts: Array) -> Array:
        pairs = np.unique(contexts * (size + 1) + after[places], return_inverse=True)[1]
        counts = (np.bincount(numbers, weights[places])[numbers] for numbers in (pairs, contexts))
        logs: Array = np.log(next(counts) / next(counts))
        return logs

    contexts = own[places]
    logs = log_shares(contexts)
    for back in range(1, LONGEST):
        deep = depths[places] >= back
        places, shorter = places[deep], logs[deep]
        longer = contexts[deep] * (size + 1) + own[places - back]
        _, firsts, contexts = np.unique(longer, return_index=True, return_inverse=True)
        logs = log_shares(contexts)
        gains = np.bincount(contexts, weights[places] * (logs - shorter))
        for best in np.argsort(-gains, kind="stable")[:most]:
            if gains[best] > _LEAST_GAIN:
                end = places[firsts[best]] + 1
                yield float(gains[best]), tuple(own[end - back - 1 : end].tolist())
