"""The words of the training data, how often each came, and with which labels.

It tells known words from unknown ones, and it is the tag dictionary of Ratnaparkhi (1996), section "Search".
"""

import json
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, repeat
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchlinear.text.features.rows import Rows
from torchlinear.text.features.strings import offsets_of

Array = NDArray[Any]

_LABEL_BITS = 24


class Lexicon:
    """V words; number V stands for any unknown one. Tokens that are feature dicts or lists have no word."""

    def __init__(self) -> None:
        self.words: dict[str, int] = {}
        self.counts: Array = np.zeros(0, np.int64)
        self._added: Array = np.zeros(0, np.int64)
        self._pairs: list[Array] = []
        self._labels = Rows(np.zeros(2, np.int64), np.zeros(0, np.int32), None, 0)

    def add(self, sentences: Iterable[Sequence[Any]], labels: Array) -> None:
        """Count the words of the sentences, whose packed labels are `labels` [N]. Call `finish` after the last.

        A token with a negative label has none, and is not counted.
        """
        known, words = self.words, words_of(sentences)
        for token in np.flatnonzero(labels < 0).tolist():
            words[token] = None
        for word in dict.fromkeys(words):
            if word is not None and word not in known:
                known[word] = len(known)
        ids = self._numbers(words, -1)
        labels, ids = labels[ids >= 0], ids[ids >= 0]
        if len(known) > len(self._added):
            self._added = np.pad(self._added, (0, 2 * len(known) - len(self._added)))
        np.add.at(self._added, ids, 1)
        self._pairs.append(distinct([ids << _LABEL_BITS | labels]))
        if sum(map(len, self._pairs)) > 2 * len(self._pairs[0]):
            self._pairs = [distinct(self._pairs)]

    def renumber(self, numbers: Array) -> None:
        """Give each label that was added its new number."""
        low = (1 << _LABEL_BITS) - 1
        self._pairs = [pairs & ~low | numbers[pairs & low] for pairs in self._pairs]

    def finish(self) -> None:
        """Make what was added available.

        Further training may bring the same sentences again, so a word keeps the larger of its two counts.
        """
        size = len(self.words)
        self.counts = np.maximum(*(np.pad(each, (0, size))[:size] for each in (self.counts, self._added)))
        self._added = np.zeros(0, np.int64)
        pairs = distinct(self._pairs)
        self._pairs = [pairs]
        sizes = np.bincount(pairs >> _LABEL_BITS, minlength=len(self.words) + 1)
        self._labels = Rows(offsets_of(sizes), (pairs & (1 << _LABEL_BITS) - 1).astype(np.int32), None, 0)

    def ids(self, sentences: Iterable[Sequence[Any]]) -> Array:
        """The number of each token's word, or V if it is unknown: [N]."""
        return self._numbers(words_of(sentences), len(self.words))

    def word_counts(self) -> dict[str, int]:
        """How often each word came."""
        return dict(zip(self.words, self.counts.tolist()))

    def unknown(self, sentences: Iterable[Sequence[Any]]) -> Array:
        """Which tokens' words never came in training: bool [N]. A lexicon with no words calls none unknown."""
        if not self.words:
            return np.zeros(sum(map(len, sentences)), bool)
        unknown: Array = self.ids(sentences) == len(self.words)
        return unknown

    def allowed(self, sentences: Iterable[Sequence[Any]], min_count: int, num_labels: int) -> Array:
        """Bool [N,K]: the labels seen with each word that came at least `min_count` times, and all for other words."""
        ids = self.ids(sentences)
        allowed = self._labels[ids].to_mask(num_labels)
        allowed[~self._frequent(ids, min_count)] = True
        return allowed

    def hide_unambiguous(
        self, columns: Mapping[str, Rows], sentences: Iterable[Sequence[Any]], min_count: int
    ) -> dict[str, Rows]:
        """Sparse rows, empty for the words that came at least `min_count` times and always with one label."""
        ids, offsets = self.ids(sentences), self._labels.offsets
        hidden = (offsets[ids + 1] - offsets[ids] == 1) & self._frequent(ids, min_count)
        return {name: rows.emptied(hidden) for name, rows in columns.items()}

    def _numbers(self, words: list[Any], unknown: int) -> Array:
        return np.fromiter(map(self.words.get, words, repeat(unknown)), np.int64, len(words))

    def _frequent(self, ids: Array, min_count: int) -> Array:
        frequent: Array = ids < len(self.words)
        frequent[frequent] = self.counts[ids[frequent]] >= min_count
        return frequent

    def state(self) -> dict[str, Array]:
        """The lexicon as arrays."""
        words = np.frombuffer(json.dumps(list(self.words), separators=(",", ":")).encode(), np.uint8)
        return {"words": words, "counts": self.counts, "pairs": distinct(self._pairs)}

    @classmethod
    def from_state(cls, arrays: Mapping[str, Array], num_labels: int) -> "Lexicon":
        """Rebuild a lexicon, raising ValueError if the arrays do not agree."""
        words, counts, pairs = json.loads(arrays["words"].tobytes()), arrays["counts"], arrays["pairs"]
        if not isinstance(words, list) or not all(isinstance(word, str) for word in words):
            raise ValueError("the lexicon's words are not a list of strings")
        lexicon = cls()
        lexicon.words = {word: number for number, word in enumerate(words)}
        if len(lexicon.words) != len(words) or counts.shape != (len(words),) or counts.dtype != np.int64:
            raise ValueError("the lexicon does not have one count for each word")
        if pairs.ndim != 1 or pairs.dtype != np.int64 or (pairs & (1 << _LABEL_BITS) - 1 >= num_labels).any():
            raise ValueError("the lexicon names a label that the model lacks")
        if not np.array_equal(distinct([pairs >> _LABEL_BITS]), np.arange(len(words))):
            raise ValueError("the lexicon does not have a label for each word")
        lexicon.counts, lexicon._pairs = counts, [pairs]
        lexicon.finish()
        return lexicon


def words_of(sentences: Iterable[Sequence[Any]]) -> list[str | None]:
    """The word of each token, with accents composed; None for a token that is a dict or list of features."""
    words = list(chain.from_iterable(sentences))
    if set(map(type, words)) == {tuple} and all(words):
        words = list(map(itemgetter(0), words))
    try:
        if unicodedata.is_normalized("NFC", "\n".join(words)):
            return words
    except TypeError:
        words = [token[0] if isinstance(token, tuple) and token else token for token in words]
    return [unicodedata.normalize("NFC", word) if isinstance(word, str) else None for word in words]


def distinct(parts: Iterable[Array]) -> Array:
    """The distinct integers of all the parts, sorted. Time and memory stay near linear however many parts come."""
    merged = np.zeros(0, np.int64)
    waiting: list[Array] = []
    for part in parts:
        waiting.append(_distinct(part))
        if sum(map(len, waiting)) > len(merged):
            merged, waiting = _distinct(np.concatenate([merged, *waiting])), []
    return _distinct(np.concatenate([merged, *waiting])) if waiting else merged


def _distinct(values: Array) -> Array:
    # np.unique hashes before it sorts, which is several times slower on integers.
    values = np.sort(values)
    return values[np.concatenate([[True], values[1:] != values[:-1]])] if len(values) else values
