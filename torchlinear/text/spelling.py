"""What an HMM's states emit for a word, so that a word never seen still says something about its tag.

Both models learn the spelling of unknown words from the rare words of the training data.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

UNKNOWN = "<unknown>"

_MISSING = -1
_LONGEST_ENDING = 3
_WORDS_PER_ENDING = 10


class WordCodes:
    """A word as categorical codes, after Weischedel et al. (1993). For a frequent word p(w | t) is one table; otherwise

        p(w | t) = p(rare | t) * p(capitals | t) * p(hyphen, digit | t) * p(ending | t) * p(w | rare, t)

    and the last factor is left out for an unknown word. The endings are those of up to three letters that many rare
    words share, in the place of the paper's English list.

    Args:
        counts: how often each word came in training.
        rare_count: a word is rare if it came at most this often.
        spelling: False leaves out the three factors in the middle, so that all unknown words are alike.

    Attributes:
        columns: the number of categories of each code.
    """

    def __init__(self, counts: Mapping[str, int], *, rare_count: int, spelling: bool = True) -> None:
        frequent = [word for word, count in counts.items() if count > rare_count]
        rare = [word for word, count in counts.items() if count <= rare_count]
        endings = Counter(ending for word in rare for ending in _endings(word))
        shared = [ending for ending, count in endings.items() if count >= _WORDS_PER_ENDING]
        self._frequent, self._rare, self._endings = map(_numbered, (frequent, rare, shared))
        self._spelling = spelling
        self.columns = [len(frequent) + 1, max(len(rare), 1), *([6, 4, len(shared) + 1] if spelling else [])]

    def encode(self, words: Sequence[str], first: Sequence[bool]) -> NDArray[np.int32]:
        """The codes [N, len(columns)] of words, given whether each opens its sentence; -1 where one does not apply."""
        codes = np.full((len(words), len(self.columns)), _MISSING, np.int32)
        find, other = self._frequent.get, len(self._frequent)
        codes[:, 0] = [find(word, other) for word in words]
        if len(places := np.flatnonzero(codes[:, 0] == other)):
            codes[places, 1:] = [self._spell(words[place], first[place]) for place in places.tolist()]
        return codes

    def names(self) -> list[str]:
        """A name for each category of each code, in order."""
        frequent, rare = ([f"word={word}" for word in words] for words in (self._frequent, self._rare))
        names = [*frequent, "a rare word", *(f"rare {name}" for name in rare or [f"word={UNKNOWN}"])]
        if self._spelling:
            names += [
                f"capitals={case}{place}" for place in ("", ", first word") for case in ("none", "initial", "all")
            ]
            names += [f"marks={marks}" for marks in ("none", "hyphen", "digit", "hyphen and digit")]
            names += [*(f"ending=-{ending}" for ending in self._endings), "ending=other"]
        return names

    def decode(self, codes: NDArray[np.int64]) -> list[str]:
        """The words that the first two columns of `codes` name."""
        frequent, rare = list(self._frequent), list(self._rare) or [UNKNOWN]
        return [frequent[word] if word < len(frequent) else rare[other] for word, other in codes[:, :2].tolist()]

    def _spell(self, word: str, first: bool) -> tuple[int, ...]:
        identity = self._rare.get(word, _MISSING)
        if not self._spelling:
            return (identity,)
        capitals = (2 if word.isupper() and len(word) > 1 else _is_capitalized(word)) + 3 * first
        marks = ("-" in word) + 2 * any(map(str.isdigit, word))
        ending = next((self._endings[end] for end in _endings(word) if end in self._endings), len(self._endings))
        return identity, capitals, marks, ending


class SuffixTree:
    """The known words, and the suffixes of the rare ones, kept apart by capitalisation (Brants 2000, section 2.3).

    Each is a row. Rows 0 and 1 are the empty suffixes of lower-case and capitalised words. A word is encoded as its
    own row; failing that as the row of the same word in another case; failing that as its longest known suffix.

    Attributes:
        parents: [R] the next shorter suffix, and for a word its longest one; -1 for rows 0 and 1.
        levels: the rows of the suffixes of each length, from 0, and last those of the words.
        capitalized: [R] bool.
        rare: [R] bool, the words whose counts also go to their suffixes.
    """

    def __init__(self, counts: Mapping[str, int], *, rare_count: int, max_suffix: int) -> None:
        self._max_suffix = max_suffix
        self._suffixes = ({"": 0}, {"": 1})
        parents, capitalized = [_MISSING, _MISSING], [False, True]
        rare = [(word, _is_capitalized(word)) for word, count in counts.items() if count <= rare_count]
        self.levels = [slice(0, 2)]
        for length in range(1, max_suffix + 1):
            if not (rare := [(word, capital) for word, capital in rare if len(word) >= length]):
                break
            for suffix, capital in dict.fromkeys((word[-length:], capital) for word, capital in rare):
                self._suffixes[capital][suffix] = len(parents)
                parents.append(self._suffixes[capital][suffix[1:]])
                capitalized.append(capital)
            self.levels.append(slice(self.levels[-1].stop, len(parents)))
        self.levels.append(slice(len(parents), len(parents) + len(counts)))
        self._words = {word: row for row, word in enumerate(counts, len(parents))}
        self.rare = np.array([False] * len(parents) + [count <= rare_count for count in counts.values()])
        self.parents = np.array([*parents, *map(self._longest_suffix, counts)], np.int64)
        self.capitalized = np.array([*capitalized, *map(_is_capitalized, counts)])

    def encode(self, words: Sequence[str], first: Sequence[bool]) -> NDArray[np.int32]:
        """The row [N,1] of each word, given whether it opens its sentence."""
        find = self._words.get
        rows = [find(word) or self._guess(word, opens) for word, opens in zip(words, first)]
        return np.array(rows, np.int32)[:, None]

    def names(self) -> list[str]:
        """A name for each row."""
        names = {row: f"word={word}" for word, row in self._words.items()}
        for suffixes, case in zip(self._suffixes, ("", ", capitalised")):
            names |= {row: f"unknown word{case}: -{suffix}" for suffix, row in suffixes.items()}
        return [names[row] for row in range(len(names))]

    def decode(self, rows: NDArray[np.int64]) -> list[str]:
        """The known words that have these rows [N]."""
        words = list(self._words)
        return [words[row - self.levels[-1].start] for row in rows.tolist()]

    def _guess(self, word: str, first: bool) -> int:
        # Within a sentence an initial capital is evidence of a name, and the lower-case word would mislead.
        forms = (word.lower(), word.capitalize()) if first or word.isupper() or word.islower() else ()
        return next((self._words[form] for form in forms if form in self._words), None) or self._longest_suffix(word)

    def _longest_suffix(self, word: str) -> int:
        known = self._suffixes[_is_capitalized(word)]
        starts = range(max(len(word) - self._max_suffix, 0), len(word) + 1)
        return next(known[word[start:]] for start in starts if word[start:] in known)


def _is_capitalized(word: str) -> bool:
    return word[:1].istitle()


def _endings(word: str) -> list[str]:
    """The word's endings in lower case, longest first."""
    return [word[-length:].lower() for length in range(min(_LONGEST_ENDING, len(word)), 0, -1)]


def _numbered(names: Sequence[str]) -> dict[str, int]:
    return {name: number for number, name in enumerate(names)}
