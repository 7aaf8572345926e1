"""Lists of names, of one word or several, as features."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from torchlinear.text.errors import quote
from torchlinear.text.features.rows import Rows
from torchlinear.text.features.source import Attributes, Source, stored, whole_number
from torchlinear.text.features.strings import Strings, offsets_of
from torchlinear.text.features.template_syntax import MAX_COLUMN
from torchlinear.text.features.tokens import Tokens, compose

MAX_WORDS_PER_ENTRY = 100
_PARTS = ("single", "begin", "inside", "end")


class Gazetteer(Source):
    """Marks the tokens of every match of an entry: ``gazetteer:NAME=single``, ``=begin``, ``=inside`` or ``=end``.

    Matches may overlap, and stay within a sentence. The entries are stored in the model.

    Args:
        name: tells this list's attributes from another's.
        entries: each a string whose words are separated by white space, or a sequence of words. Blank ones are skipped.
        ignore_case: match whatever the case.
        column: the column that holds the words.
    """

    def __init__(
        self, name: str, entries: Iterable[str | Sequence[str]], *, ignore_case: bool = False, column: int = 0
    ) -> None:
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, got {quote(name)}; call Gazetteer(name, entries)")
        if isinstance(entries, str | bytes) or not isinstance(entries, Iterable):
            raise TypeError(f"gazetteer {name!r}: entries must be a list of names, got {quote(entries)}")
        self.name = name
        self.ignore_case = bool(ignore_case)
        self.column = whole_number("column", column, 0, MAX_COLUMN)
        # Every beginning of an entry, its words joined by spaces, and whether it is a whole entry.
        self._beginnings: dict[str, bool] = {}
        for number, entry in enumerate(entries):
            if not isinstance(entry, Sequence) or not all(isinstance(word, str) for word in entry):
                raise TypeError(f"gazetteer {name!r}, entry {number}: expected words, got {quote(entry)}")
            words = self._key(entry if isinstance(entry, str) else " ".join(entry)).split()
            if len(words) > MAX_WORDS_PER_ENTRY:
                raise ValueError(f"gazetteer {name!r}, entry {number}: more than {MAX_WORDS_PER_ENTRY} words")
            for length in range(1, len(words)):
                self._beginnings.setdefault(" ".join(words[:length]), False)
            if words:
                self._beginnings[" ".join(words)] = True
        if not self._beginnings:
            raise ValueError(f"gazetteer {name!r} has no entries")

    def also_split(self, split: Callable[[str], list[str]]) -> "Gazetteer":
        """A gazetteer that also matches each entry as this function cuts it into words."""
        entries = [phrase for phrase, whole in self._beginnings.items() if whole]
        finer = [words for words in map(split, entries) if len(words) <= MAX_WORDS_PER_ENTRY]
        return Gazetteer(self.name, [*entries, *finer], ignore_case=self.ignore_case, column=self.column)

    def _key(self, text: str) -> str:
        text = compose(text)
        return " ".join((compose(text.casefold()) if self.ignore_case else text).split())

    def extract(self, chunk: Tokens) -> tuple[Attributes, None]:
        """Which parts of a match each token is."""
        words, types = chunk.column(self.column)
        keys = list(map(self._key, words))
        starts = np.fromiter(map(self._beginnings.__contains__, keys), np.bool_, len(keys))[types].nonzero()[0]
        stops = chunk.offsets[np.searchsorted(chunk.offsets, starts, side="right")]
        marks = np.zeros((len(types), len(_PARTS)), np.bool_)
        for start, stop in zip(starts.tolist(), stops.tolist()):
            last, phrase = start, keys[types[start]]
            while (whole := self._beginnings.get(phrase)) is not None:
                if whole and last == start:
                    marks[start, 0] = True
                elif whole:
                    marks[start, 1] = marks[start + 1 : last, 2] = marks[last, 3] = True
                last += 1
                if last == stop:
                    break
                phrase += " " + keys[types[last]]
        used = np.unique(marks.nonzero()[1])
        names = Strings.pack([f"gazetteer:{self.name}={_PARTS[part]}" for part in used])
        indices = marks[:, used].nonzero()[1].astype(np.int32)
        return Attributes(names, Rows(offsets_of(marks.sum(axis=1)), indices, None, len(names))), None

    def state(self) -> dict[str, Any]:
        """The options and the entries."""
        entries = Strings.pack([phrase for phrase, whole in self._beginnings.items() if whole])
        return {"name": self.name, "entries": entries, "ignore_case": self.ignore_case, "column": self.column}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "Gazetteer":
        """The gazetteer whose `state` this is."""
        name, entries = stored(state, "name", str), stored(state, "entries", Strings).unpack()
        return cls(name, entries, ignore_case=stored(state, "ignore_case", bool), column=stored(state, "column", int))
