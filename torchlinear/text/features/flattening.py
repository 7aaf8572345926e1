"""Feature dicts and lists as the names and values of attributes, by the rules that `dicts` lists."""

import math
from collections.abc import Mapping, Sequence, Set
from itertools import chain
from typing import Any

import numpy as np

from torchlinear.text.errors import InputError, InputTypeError, quote
from torchlinear.text.features.rows import Rows, merge_rows, rows_from_lengths
from torchlinear.text.features.source import Attributes
from torchlinear.text.features.strings import Strings
from torchlinear.text.features.tokens import Tokens, compose, distinct
from torchlinear.text.features.vocabulary import Vocabulary

MAX_DEPTH = 32
_LARGEST = float(np.finfo(np.float32).max)
_NUMBERS = (int, float, np.integer, np.floating, np.bool_)
# Beyond this many tokens, it pays to merge equal features before their names are spelled.
_FEW_TOKENS = 512


def flatten(tokens: Sequence[Any], chunk: Tokens, normalize: bool) -> Attributes:
    """The features of a chunk's tokens, which are `tokens`. With `normalize`, names have composed accents."""
    names, rows = _flatten_simple(tokens) or _flatten_any(tokens, chunk)
    if rows.values is not None and (rows.values == 1).all():
        rows = Rows(rows.offsets, rows.indices, None, rows.num_attributes)
    return Attributes(Strings.pack(list(map(compose, names)) if normalize else names), rows)


def find(tokens: Sequence[Any], chunk: Tokens, normalize: bool, vocabulary: Vocabulary) -> Rows:
    """`flatten` for prediction: the ids of the attributes that the vocabulary has. Those of value 0 may be left out."""
    from torchlinear.text.features import loops

    if len(tokens) <= _FEW_TOKENS:
        entries = _Entries(tokens, chunk, whole_arrays=True, with_false=False)
        joined, count = "\0".join(entries.names), len(entries.names)
        if not entries.arrays and joined.count("\0") == count - 1:
            text = np.frombuffer((compose(joined) if normalize else joined).encode("utf-8", "surrogatepass"), np.uint8)
            offsets, indices = np.array(entries.bounds, np.int64), np.empty(count, np.int32)
            values = np.array(entries.values, np.float32)
            kept = loops.find_joined(vocabulary.table, text, offsets, indices, values)
            return Rows(offsets, indices[:kept], values[:kept], len(vocabulary))
    names, rows = flatten(tokens, chunk, normalize)
    return rows.renumbered(vocabulary.find(names), len(vocabulary))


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

    def __init__(self, tokens: Sequence[Any], chunk: Tokens, *, whole_arrays: bool, with_false: bool = True) -> None:
        self.names: list[str] = []
        self.values: list[float] = []
        self.array_keys: list[tuple[str, int]] = []
        self.arrays: list[Any] = []
        self.bounds, self.array_bounds = [0], [0]
        self._whole_arrays, self._with_false, self._array_size = whole_arrays, with_false, 0
        try:
            for token in tokens:
                if type(token) is dict:
                    self._add_mapping("", token, 0)
                elif type(token) is list and set(map(type, token)) == {str}:
                    self.names += token
                    self.values += [1.0] * len(token)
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
        names, values, with_false = self.names, self.values, self._with_false
        for key, value in mapping.items():
            if value is False and not with_false:
                continue
            if type(key) is not str:
                key = _text(key, prefix)
            if (kind := type(value)) is str:
                names.append(f"{prefix}{key}:{value}")
                values.append(1.0)
            elif kind is bool:
                names.append(prefix + key)
                values.append(1.0 if value else 0.0)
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
