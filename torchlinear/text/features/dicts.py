"""Features that the user computes: dicts given as tokens, or returned by a function.

They flatten as in python-crfsuite, and arrays are added:

    {"word": "a"}          word:a = 1             {"tags": ["x", "y"]}   tags:x = tags:y = 1
    {"length": 3}          length = 3             {"up": {"word": "a"}}  up:word:a = 1
    {"upper": False}       upper = 0              {"vector": array}      vector:0, vector:1, ... = its numbers
    ["x", "y"]             x = y = 1
"""

import copy
import math
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from itertools import chain, pairwise
from typing import Any

import numpy as np

from torchlinear.text.errors import InputError, InputTypeError, notify, quote
from torchlinear.text.features.rows import Rows, merge_rows, rows_from_lengths
from torchlinear.text.features.source import Attributes, Source, stored
from torchlinear.text.features.strings import Strings
from torchlinear.text.features.tokens import FEW_WORDS, Tokens, compose, distinct

MAX_DEPTH = 32
_PROBE_SAMPLE, _PROBE_TOKENS, _PROBE_CHARACTERS = 1000, 40, 200
_LARGEST = float(np.finfo(np.float32).max)
_NUMBERS = (int, float, np.integer, np.floating, np.bool_)


class Dicts(Source):
    """Each token or example is already its features: a dict, or a list of strings.

    Args:
        skip: keys to leave out, such as a text that `WordNgrams` reads.
        normalize: give composed and decomposed accents the same attribute. CRFsuite does not.
    """

    def __init__(self, *, skip: Iterable[str] = (), normalize: bool = True) -> None:
        self.skip = frozenset([skip] if isinstance(skip, str) else skip)
        if not all(isinstance(key, str) for key in self.skip):
            raise TypeError(f"skip must list keys, which are strings, got {quote(skip)}")
        self.normalize = bool(normalize)

    def extract(self, chunk: Tokens) -> tuple[Attributes, None]:
        """The tokens, flattened."""
        tokens = chunk.tokens
        if self.skip:
            tokens = [
                {key: value for key, value in token.items() if key not in self.skip}
                if isinstance(token, Mapping)
                else token
                for token in tokens
            ]
        return _flatten(tokens, chunk, self.normalize), None

    def state(self) -> dict[str, Any]:
        """The options."""
        return {"skip": Strings.pack(sorted(self.skip)), "normalize": self.normalize}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "Dicts":
        """The source whose `state` this is."""
        return cls(skip=stored(state, "skip", Strings).unpack(), normalize=stored(state, "normalize", bool))


class Function(Source):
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

    def extract(self, chunk: Tokens) -> tuple[Attributes, None]:
        """What the function returns at each token, flattened."""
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
        return _flatten(results, chunk, normalize=True), None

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


def _composed(token: Any) -> Any:
    if type(token) is tuple:
        return tuple(map(_composed, token))
    return compose(token) if isinstance(token, str) else token


def _flatten(tokens: Sequence[Any], chunk: Tokens, normalize: bool) -> Attributes:
    names, rows = (len(tokens) > FEW_WORDS and _flatten_simple(tokens)) or _flatten_any(tokens, chunk)
    if rows.values is not None and (rows.values == 1).all():
        rows = Rows(rows.offsets, rows.indices, None, rows.num_attributes)
    return Attributes(Strings.pack(list(map(compose, names)) if normalize else names), rows)


def _flatten_simple(tokens: Sequence[Any]) -> tuple[list[str], Rows] | None:
    """Lists of strings, or flat dicts of strings and numbers, with no Python step per entry. None for all else."""
    kinds = set(map(type, tokens))
    try:
        if kinds == {dict}:
            pairs, indices = distinct(chain.from_iterable(map(dict.items, tokens)))
            names = [key + ":" + value if isinstance(value, str) else key + "" for key, value in pairs]
            numbers = [1 if isinstance(value, str) else value for _, value in pairs]
            if not all(issubclass(kind, _NUMBERS) for kind in set(map(type, numbers))):
                return None
            exact = np.array(numbers, np.float64)
            if not (np.abs(exact) <= _LARGEST).all():
                return None
            values = exact.astype(np.float32)[indices]
        elif kinds <= {list, tuple}:
            names, indices = distinct(chain.from_iterable(tokens))
            if not all(isinstance(name, str) for name in names):
                return None
            values = None
        else:
            return None
    except (TypeError, OverflowError):
        return None
    return names, rows_from_lengths(list(map(len, tokens)), indices, values, len(names))


def flat_entries(sentence: Sequence[Any]) -> tuple[list[str], list[float], list[int]]:
    """The names and unrounded values of all of a sentence's features, and where each token's begin and end."""
    entries = _Entries(sentence, Tokens([sentence], sequences=True), whole_arrays=False)
    return entries.names, entries.values, entries.bounds


def _flatten_any(tokens: Sequence[Any], chunk: Tokens) -> tuple[list[str], Rows]:
    entries = _Entries(tokens, chunk, whole_arrays=True)
    if len(tokens) <= FEW_WORDS:
        names, indices = entries.names, np.arange(len(entries.names), dtype=np.int32)
    else:
        names, indices = distinct(entries.names)
    rows = Rows(np.array(entries.bounds, np.int64), indices, np.array(entries.values, np.float32), len(names))
    if not entries.arrays:
        return names, rows
    columns = {}
    for prefix, size in dict.fromkeys(entries.array_keys):
        columns[prefix, size] = np.arange(len(names), len(names) + size, dtype=np.int32)
        names += [f"{prefix}{place}" for place in range(size)]
    dense = Rows(
        np.array(entries.array_bounds, np.int64),
        np.concatenate([columns[key] for key in entries.array_keys]),
        np.concatenate(entries.arrays, dtype=np.float32),
        len(names),
    )
    return names, merge_rows([rows, dense], len(tokens), len(names))


class _Entries:
    """The flattened entries of many tokens. With `whole_arrays`, arrays stay apart and cost no Python step a number."""

    def __init__(self, tokens: Sequence[Any], chunk: Tokens, *, whole_arrays: bool) -> None:
        self.names: list[str] = []
        self.values: list[float] = []
        self.array_keys: list[tuple[str, int]] = []
        self.arrays: list[Any] = []
        self.bounds, self.array_bounds = [0], [0]
        self._whole_arrays, self._array_size = whole_arrays, 0
        try:
            for token in tokens:
                if type(token) is dict:
                    self._add_mapping("", token, 0)
                elif isinstance(token, (str, bytes, *_NUMBERS)) or token is None:
                    remedy = "; put it in a list, or use features that read words" if isinstance(token, str) else ""
                    raise TypeError(f"expected a feature dict or a list of strings, got {quote(token)}{remedy}")
                else:
                    self.add("", token, 0)
                self.bounds.append(len(self.names))
                self.array_bounds.append(self._array_size)
        except (TypeError, ValueError) as error:
            kind = InputTypeError if isinstance(error, TypeError) else InputError
            raise chunk.error(len(self.bounds) - 1, str(error), kind) from None

    def add(self, prefix: str, value: Any, depth: int) -> None:
        """Add what `value` holds. `prefix` is empty or its key and a colon."""
        if isinstance(value, str | bytes):
            self.names.append(prefix + _text(value, prefix))
            self.values.append(1.0)
        elif isinstance(value, _NUMBERS):
            if not abs(value if isinstance(value, int) else float(value)) <= _LARGEST:
                shown = "a number too large for float32" if isinstance(value, int) or math.isfinite(value) else value
                raise ValueError(f"{_key(prefix)} is {shown}; leave out a value that is missing")
            self.names.append(prefix[:-1])
            self.values.append(float(value))
        elif isinstance(value, Mapping):
            self._add_mapping(prefix, value, depth)
        elif isinstance(value, list | tuple | Set):
            if all(isinstance(item, _NUMBERS) for item in value) and value and not isinstance(value, Set):
                self._add_array(prefix, np.array(value), depth)
                return
            items = [prefix + _text(item, prefix) for item in value]
            self.names += sorted(items) if isinstance(value, Set) else items
            self.values += [1.0] * len(items)
        elif hasattr(value, "__array__"):
            self._add_array(prefix, np.asarray(value), depth)
        else:
            raise TypeError(
                f"{_key(prefix)} is {quote(value)}; expected a string, number, list, dict or array, or no such key"
            )

    def _add_mapping(self, prefix: str, mapping: Mapping[Any, Any], depth: int) -> None:
        """Most of the time of tagging goes here, so the common kinds of value do not pass through `add`."""
        if depth == MAX_DEPTH:
            raise ValueError(f"{_key(prefix)} nests dicts more than {MAX_DEPTH} deep")
        names, values = self.names, self.values
        for key, value in mapping.items():
            if type(key) is not str:
                key = _text(key, prefix)
            if (kind := type(value)) is bool:
                names.append(prefix + key)
                values.append(1.0 if value else 0.0)
            elif kind is str:
                names.append(f"{prefix}{key}:{value}")
                values.append(1.0)
            elif kind is dict:
                self._add_mapping(f"{prefix}{key}:", value, depth + 1)
            elif (kind is float or kind is int) and abs(value) <= _LARGEST:
                names.append(prefix + key)
                values.append(float(value))
            else:
                self.add(f"{prefix}{key}:", value, depth + 1)

    def _add_array(self, prefix: str, array: Any, depth: int) -> None:
        if array.dtype.kind in "US" or (array.ndim == 0 and array.dtype.kind in "biuf"):
            self.add(prefix, array.tolist(), depth)
            return
        if array.ndim != 1 or array.dtype.kind not in "biuf":
            raise TypeError(f"{_key(prefix)} should be a vector of numbers, got {array.dtype} of shape {array.shape}")
        array = array.astype(np.float64)
        if not (fine := np.abs(array) <= _LARGEST).all():
            at = int(fine.argmin())
            raise ValueError(f"{_key(prefix)} holds {array[at]} at index {at}; values must be finite in float32")
        if self._whole_arrays:
            self.array_keys.append((prefix, len(array)))
            self.arrays.append(array.astype(np.float32))
            self._array_size += len(array)
        else:
            self.names += [f"{prefix}{place}" for place in range(len(array))]
            self.values += array.tolist()


def _key(prefix: str) -> str:
    return f"key {quote(prefix[:-1])}" if prefix else "the token"


def _text(value: object, prefix: str) -> str:
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, bytes):
        # Escaping keeps different bytes different, whatever their encoding.
        return value.decode("utf-8", "surrogateescape")
    raise TypeError(f"{_key(prefix)} holds {quote(value)} where a string is expected")
