"""How the training data uses each word: its usual labels (its ambiguity class; Cutting et al. 1992) and its usual case.

Counted on the very sentence that they describe, these would give its labels away, and a model would learn to trust them
too far. So the counted sentences are cut into `FOLDS` consecutive parts, and each sees only what the other parts say.
A sentence is recognised by a checksum, so it has the same features in training and in prediction.

V words in lower case, S counted sentences, N tokens.
"""

import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, pairwise, repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchlinear.text.features.source import stored
from torchlinear.text.features.strings import Strings
from torchlinear.text.features.tokens import Column, Tokens, compose
from torchlinear.text.schemes import split_label

VIEWS = ("usual-labels", "usual-case")
FOLDS = 10
# A label or a case is usual for a word that has it at least this often.
_LEAST_SHARE = 0.1
_UNSEEN = "?"

Labels = Sequence[Sequence[str | None]]  # None where a token's label is not known.
_Tally = dict[tuple[str, int], int]  # By value and fold.


class Usage:
    """A table of each word's usual labels and case.

    Args:
        words: the V words.
        classes: the different values of the views. The first is that of a word that was never seen.
        table: [2,V+1,FOLDS+1], places in `classes`. Row V is any other word. Column f leaves fold f out.
        folds: the fold of each counted sentence, by its checksum.
    """

    def __init__(self, words: Sequence[str], classes: list[str], table: NDArray[np.int32], folds: dict[int, int]):
        self._rows = {word: row for row, word in enumerate(words)}
        self._classes, self._table, self._folds = classes, table, folds

    @classmethod
    def count(
        cls, chunk: Tokens, labels: Labels, earlier: "Usage | None", earlier_counts: Mapping[str, int]
    ) -> "Usage":
        """Count the words of labelled sentences. A repeated sentence counts once, and B-PER counts as PER.

        An `earlier` table stays, unless all its sentences come again. It keeps no counts, so a word's usual values
        share equally what `earlier_counts` has for the word.
        """
        if [len(row) for row in labels] != chunk.lengths.tolist():
            raise ValueError("labels must have a string for each token of each sentence")
        chunk.column(0)  # It refuses words that are not strings.
        firsts = dict[int, int]()
        for number, checksum in enumerate(_checksums(chunk)):
            firsts.setdefault(checksum, number)
        if earlier is None or earlier._folds.keys() <= firsts.keys():
            earlier = cls([], [_UNSEEN], np.zeros((len(VIEWS), 1, FOLDS + 1), np.int32), {})
        firsts = {checksum: number for checksum, number in firsts.items() if checksum not in earlier._folds}
        folds = {checksum: rank * FOLDS // len(firsts) for rank, checksum in enumerate(firsts)}
        tallies = _tally(chunk, labels, {number: folds[checksum] for checksum, number in firsts.items()})
        return earlier._with(tallies, folds, earlier_counts)

    def _with(self, tallies: Mapping[str, list[_Tally]], folds: dict[int, int], counts: Mapping[str, int]) -> "Usage":
        """This table with more evidence."""
        weights: Counter[str] = Counter()
        for word, count in counts.items():
            weights[word.lower()] += count
        words = list(dict.fromkeys([*self._rows, *tallies]))
        rows = {word: row for row, word in enumerate(words)}
        places = {value: place for place, value in enumerate(self._classes)}
        table = np.pad(self._table, ((0, 0), (0, len(words) - len(self._rows)), (0, 0)))
        alike: dict[object, NDArray[np.int32]] = {}  # Most words are rare, and so share their tally with others.
        for word, both in tallies.items():
            for view, tally in enumerate(both):
                cells = table[view, rows[word]]
                if word not in self._rows and (same := alike.setdefault(tuple(tally.items()), cells)) is not cells:
                    cells[:] = same
                    continue
                if word in self._rows:
                    known = [_shares(self._classes[place], weights[word] or 1) for place in cells.tolist()]
                    changed = set(range(FOLDS))
                else:
                    known, changed = [{}] * (FOLDS + 1), {fold for _, fold in tally}
                cells[:] = places.setdefault(_usual(tally, FOLDS, known[FOLDS]), len(places))
                for fold in changed:
                    cells[fold] = places.setdefault(_usual(tally, fold, known[fold]), len(places))
        return Usage(words, list(places), table, self._folds | folds)

    def columns(self, chunk: Tokens) -> list[Column]:
        """The value of each of `VIEWS` at each token."""
        words, types = chunk.column(0)
        used, places = np.unique(self.look_up(np.array(self.rows_of(words))[types], chunk), return_inverse=True)
        values = [self._classes[place] for place in used.tolist()]
        return [(values, view) for view in places.astype(np.int32).reshape(len(VIEWS), -1)]

    @property
    def classes(self) -> list[str]:
        """The different values of the views."""
        return self._classes

    def rows_of(self, words: Iterable[str]) -> list[int]:
        """The row of each word in the table."""
        return list(map(self._rows.get, map(str.lower, words), repeat(len(self._rows))))

    def look_up(self, rows: NDArray[np.integer], chunk: Tokens) -> NDArray[np.int32]:
        """The place in `classes` of each of `VIEWS` at each token [2,N], given the `rows_of` the tokens' words."""
        folds = list(map(self._folds.get, _checksums(chunk), repeat(FOLDS)))
        return self._table[:, rows, folds[0] if len(set(folds)) == 1 else np.repeat(folds, chunk.lengths)]

    def state(self) -> dict[str, Any]:
        """The table as strings and arrays."""
        return {
            "usage_words": Strings.pack(list(self._rows)),
            "usage_classes": Strings.pack(self._classes),
            "usage_table": self._table,
            "usage_folds": np.array(list(self._folds.items()), np.int64).reshape(-1, 2),
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "Usage":
        """The table whose `state` this is, checked."""
        words, classes = (stored(state, key, Strings).unpack() for key in ("usage_words", "usage_classes"))
        table, folds = (stored(state, key, np.ndarray) for key in ("usage_table", "usage_folds"))
        shape = len(VIEWS), len(set(words)) + 1, FOLDS + 1
        if len(set(words)) != len(words) or table.shape != shape or not _within(table, np.int32, len(classes)):
            raise ValueError("the table of usual labels does not match its words and classes")
        if folds.shape[1:] != (2,) or not _within(folds[:, 1], np.int64, FOLDS):
            raise ValueError(f"the counted sentences must each have a fold from 0 to {FOLDS - 1}")
        return cls(words, classes, table.copy(), dict(folds.tolist()))


def _tally(chunk: Tokens, labels: Labels, folds: Mapping[int, int]) -> dict[str, list[_Tally]]:
    """For each word in lower case, a tally for each of `VIEWS`, over the sentences whose number has a fold."""
    words, types = chunk.column(0)
    seen: Counter[tuple[int, str | None, int, bool]] = Counter()
    for number, fold in folds.items():
        own = types[chunk.offsets[number] : chunk.offsets[number + 1]].tolist()
        seen.update(zip(own, labels[number], repeat(fold), chain([True], repeat(False))))
    tallies: dict[str, list[_Tally]] = defaultdict(lambda: [defaultdict(int) for _ in VIEWS])
    for (word, label, fold, opens), count in seen.items():
        by_label, by_case = tallies[words[word].lower()]
        if label is not None:
            by_label[(split_label(label) or ("", ""))[1] or label, fold] += count
        # Any word may have a capital at the start of a sentence.
        if words[word].islower() or not opens:
            by_case["lower" if words[word].islower() else "other", fold] += count
    return tallies


def _shares(usual: str, weight: int) -> dict[str, float]:
    values = [] if usual == _UNSEEN else usual.split("/")
    return {value: weight / len(values) for value in values}


def _usual(tally: _Tally, left_out: int, known: Mapping[str, float]) -> str:
    counts = defaultdict(float, known)
    for (value, fold), count in tally.items():
        if fold != left_out:
            counts[value] += count
    least = _LEAST_SHARE * sum(counts.values())
    return "/".join(sorted(value for value, count in counts.items() if count >= least)) if counts else _UNSEEN


def _checksums(chunk: Tokens) -> Iterable[int]:
    """Of each sentence's words, which must be known to be strings."""
    tokens = list(chunk.cells(0))
    for start, stop in pairwise(chunk.offsets.tolist()):
        yield zlib.crc32(compose("\n".join(tokens[start:stop])).encode("utf-8", "surrogatepass"))


def _within(array: NDArray[Any], dtype: type, size: int) -> bool:
    return array.dtype == dtype and bool(((array >= 0) & (array < size)).all())
