"""Features that the user computes: dicts given as tokens, or returned by a function.

They flatten as in python-crfsuite, and arrays are added:

    {"word": "a"}          word:a = 1             {"tags": ["x", "y"]}   tags:x = tags:y = 1
    {"length": 3}          length = 3             {"up": {"word": "a"}}  up:word:a = 1
    {"upper": False}       upper = 0              {"vector": array}      vector:0, vector:1, ... = its numbers
    ["x", "y"]             x = y = 1
"""

import copy
import zlib
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np

from torchlinear.text.errors import notify, quote
from torchlinear.text.examples import MISSING_NUMBER
from torchlinear.text.features import flattening
from torchlinear.text.features.rows import Rows
from torchlinear.text.features.source import Attributes, Source, stored
from torchlinear.text.features.strings import Strings
from torchlinear.text.features.tokens import Tokens, compose
from torchlinear.text.features.vocabulary import Vocabulary

_PROBE_SAMPLE, _PROBE_TOKENS, _PROBE_CHARACTERS = 1000, 40, 200


class DictSource(Source):
    """A source that has a dict or a list of features for each token."""

    normalize = True

    @abstractmethod
    def dicts(self, chunk: Tokens) -> list[Any]:
        """The features of each token, before they are flattened."""

    def extract(self, chunk: Tokens) -> tuple[Attributes, None]:
        """The `dicts`, flattened."""
        return flattening.flatten(self.dicts(chunk), chunk, self.normalize), None

    def find(self, chunk: Tokens, vocabulary: Vocabulary) -> Rows:
        """The rows that a linear model needs to score the chunk."""
        return flattening.find(self.dicts(chunk), chunk, self.normalize, vocabulary)


class Dicts(DictSource):
    """Each token or example is already its features: a dict, or a list of strings.

    Args:
        skip: keys to leave out, such as a text that `WordNgrams` reads.
        normalize: give composed and decomposed accents the same attribute. CRFsuite does not.
    """

    _typical: Mapping[str, float] = {}  # By key, the value that stands in for a missing number.

    def __init__(self, *, skip: Iterable[str] = (), normalize: bool = True) -> None:
        self.skip = frozenset([skip] if isinstance(skip, str) else skip)
        if not all(isinstance(key, str) for key in self.skip):
            raise TypeError(f"skip must list keys, which are strings, got {quote(skip)}")
        self.normalize = bool(normalize)

    def dicts(self, chunk: Tokens) -> list[Any]:
        """The tokens themselves."""
        if not (self.skip or self._typical):
            return chunk.tokens
        return [self._edited(token) if isinstance(token, Mapping) else token for token in chunk.tokens]

    def _edited(self, token: Mapping[str, Any]) -> dict[str, Any]:
        kept = {key: value for key, value in token.items() if key not in self.skip}
        for key, value in self._typical.items():
            if _is_missing(kept.get(key)):
                kept |= {key: value, f"{key}:{MISSING_NUMBER}": 1.0}
        return kept

    def with_typical_numbers(self, chunk: Tokens) -> "Dicts":
        """A copy in which a missing number is its column's mean in `chunk`, where 0 lies far outside the column.

        The attribute `time:missing` could undo a Unix time of 0 only with a weight that no penalty allows.
        """
        examples = [token for token in chunk.tokens if isinstance(token, Mapping)]
        examples = examples[:: 1 + len(examples) // _PROBE_SAMPLE]
        typical = {}
        for key in examples[0] if examples else ():
            numbers: list[Any] = [each.get(key) for each in examples if not _is_missing(each.get(key))]
            if isinstance(key, str) and numbers and all(map(_is_number, numbers)):
                mean, spread = np.mean(numbers, dtype=float), np.std(numbers, dtype=float)
                if 0 < 3 * spread < abs(mean):
                    typical[key] = float(mean)
        filling = copy.copy(self)
        filling._typical = typical
        return filling

    def state(self) -> dict[str, Any]:
        """The options."""
        typical = {"typical": list(map(list, self._typical.items()))} if self._typical else {}
        return {"skip": Strings.pack(sorted(self.skip)), "normalize": self.normalize, **typical}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "Dicts":
        """The source whose `state` this is."""
        source = cls(skip=stored(state, "skip", Strings).unpack(), normalize=stored(state, "normalize", bool))
        source._typical = dict(msgspec.convert(state.get("typical", []), list[tuple[str, float]]))
        return source


class Function(DictSource):
    """Features from ``function(sentence, position)``, or ``function(example)`` for a classifier.

    It returns a dict or a list of strings, as `Dicts` reads them, and sees its words with composed accents. A model
    file holds no code, only `name` (by default the function's own), so the function is given again on loading.

    To tell whether it is still the same function, a model keeps a probe, which is a few training words in alphabetical
    order, and a checksum of the features that the function gave them.
    """

    _probe: dict[str, Any] | None = None

    def __init__(self, function: Callable[..., Any], *, name: str | None = None) -> None:
        if not callable(function):
            raise TypeError(f"function must be callable, got {quote(function)}")
        self.function = function
        self.name = str(getattr(function, "__name__", type(function).__name__) if name is None else name)

    def dicts(self, chunk: Tokens) -> list[Any]:
        """What the function returns at each token."""
        function = self.function
        results: list[Any] = []
        try:
            for given in chunk.sentences:
                sentence = list(map(_composed, given))
                for position in range(len(sentence)):
                    results.append(function(sentence, position) if chunk.sequences else function(sentence[0]))
        except Exception as error:
            error.add_note(f"in the feature function {self.name}, at {chunk.error(len(results), '').place}")
            raise
        return results

    def state(self) -> dict[str, Any]:
        """The name, and any probe."""
        return {"name": self.name, **(self._probe or {})}

    def with_probe(self, chunk: Tokens) -> "Function":
        """A copy with a probe from this chunk; or with none, if its tokens are not words or its features are random."""
        tokens = chunk.tokens[:_PROBE_SAMPLE]
        rows: set[tuple[str, ...]] = {(word,) for token in tokens if isinstance(token, str) for word in token.split()}
        form = "words" if chunk.sequences else "text"
        if chunk.sequences and not rows:
            rows = {token for token in tokens if type(token) is tuple and all(isinstance(cell, str) for cell in token)}
            form = "tuples"
        short = [list(row) for row in sorted(rows) if len("".join(row)) <= _PROBE_CHARACTERS]
        probe = {"probe": short[:: 1 + len(short) // _PROBE_TOKENS], "probe_form": form}
        probed, checksum = copy.copy(self), self._checksum(probe) if short else None
        repeats = checksum is not None and checksum == self._checksum(probe)
        probed._probe = probe | {"checksum": checksum} if repeats else None
        return probed

    def with_stored_probe(self, state: Mapping[str, Any]) -> "Function":
        """A copy with a stored model's probe, after a warning if this function gives it other features."""
        probed = copy.copy(self)
        probed._probe = (
            {key: state.get(key) for key in ("probe", "probe_form", "checksum")} if "probe" in state else None
        )
        if probed._probe is not None and self._checksum(probed._probe) != state.get("checksum"):
            notify(
                f"the feature function {quote(self.name)} gives other features than when the model was trained, so "
                "predictions will be worse; pass the old function, or train again"
            )
        return probed

    def _checksum(self, probe: Mapping[str, Any]) -> int | None:
        try:
            rows, form = [tuple(map(str, row)) for row in probe["probe"]], probe["probe_form"]
            words = [row[0] for row in rows]
            given = {"text": " ".join(words), "words": words, "tuples": rows}[form]
            names, found = self.extract(Tokens([given], sequences=form != "text"))[0]
        except Exception:  # The user's function may raise anything, since the probe is no real sentence.
            return None
        texts = names.unpack()
        values = [1.0] * len(found.indices) if found.values is None else found.values.tolist()
        entries = [f"{texts[index]}={value:.3g}" for index, value in zip(found.indices.tolist(), values)]
        return zlib.crc32(
            ascii([sorted(entries[first:end]) for first, end in pairwise(found.offsets.tolist())]).encode()
        )


def _is_number(value: object) -> bool:
    return isinstance(value, int | float | np.integer | np.floating) and bool(-1e38 < value < 1e38)


def _is_missing(value: object) -> bool:
    return isinstance(value, str) and value == MISSING_NUMBER


def _composed(token: Any) -> Any:
    if type(token) is tuple:
        return tuple(map(_composed, token))
    return compose(token) if isinstance(token, str) else token
