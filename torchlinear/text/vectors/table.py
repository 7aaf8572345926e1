"""A table of static vectors. N words, V rows of D numbers.

A word's vector is the weighted sum of its rows: its own row if the table is from a file, or those of its word pieces
if the table is a pretrained model's input embeddings. A word with no row has the zero vector.
"""

import json
from collections.abc import Sequence
from itertools import filterfalse, pairwise, repeat
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from torchlinear.text.features.rows import Rows
from torchlinear.text.features.strings import offsets_of
from torchlinear.text.features.tokens import compose

if TYPE_CHECKING:
    from tokenizers import Tokenizer

# The length of a vector, beside sparse features of size 1 under the same penalty. It was chosen on dev data.
NORM = 3.0
_ROWS_AT_ONCE = 1 << 14
_MOST_REMEMBERED = 1 << 17  # words whose pieces are kept, as the tokenizer takes longer than all the rest


class WordVectors:
    """Finds the vectors of words. Threads may share it.

    Attributes:
        table: float16 [V,D].
    """

    def __init__(self, table: NDArray[np.float16], keys: "Sequence[str] | Tokenizer") -> None:
        self.table = table
        self._words = list(map(compose, keys)) if isinstance(keys, Sequence) else []
        self._tokenizer = None if isinstance(keys, Sequence) else keys
        self._numbers = dict(zip(reversed(self._words), reversed(range(len(self._words)))))  # The first of two counts.
        self._pieces: dict[str, bytes] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pieces": {}}

    @classmethod
    def scaled(cls, table: NDArray[np.float32], keys: "Sequence[str] | Tokenizer") -> Self:
        """Centre the rows of `table`, and give them the length `NORM`. `keys` are their words, or their tokenizer."""
        mean, result = table.mean(0, np.float64).astype(np.float32), np.empty(table.shape, np.float16)
        for first in range(0, len(table), _ROWS_AT_ONCE):
            rows = table[first : first + _ROWS_AT_ONCE] - mean
            result[first : first + _ROWS_AT_ONCE] = NORM * rows / np.linalg.norm(rows, axis=1)[:, None].clip(1e-30)
        return cls(result, keys)

    @property
    def width(self) -> int:
        """D."""
        return int(self.table.shape[1])

    def rows(self, words: Sequence[str]) -> Rows:
        """The rows of the table, with their weights, for each word."""
        if self._tokenizer is None:
            find = self._numbers.get
            numbers = np.fromiter(map(find, words, repeat(-1)), np.int32, len(words))
            missing = np.flatnonzero(numbers < 0)
            numbers[missing] = [find(words[at].lower(), -1) for at in missing.tolist()]
            return Rows(offsets_of(numbers >= 0), numbers[numbers >= 0], None, len(self.table))
        if len(known := self._pieces) > _MOST_REMEMBERED:
            known = self._pieces = {}
        if new := list(set(filterfalse(known.__contains__, words))):
            known.update(zip(new, _split(self._tokenizer, new)))
        pieces = list(map(known.__getitem__, words))
        counts = np.fromiter(map(len, pieces), np.int64, len(words)) // 4
        values = (1 / np.sqrt(counts.clip(1), dtype=np.float32)).repeat(counts)
        return Rows(offsets_of(counts), np.frombuffer(bytearray().join(pieces), np.int32), values, len(self.table))

    def vectors(self, words: Sequence[str]) -> NDArray[np.float32]:
        """The vector of each word: [N,D]."""
        rows = self.rows(words)
        parts, sums = self.table[rows.indices].astype(np.float32), np.zeros((len(rows), self.width), np.float32)
        np.add.at(sums, rows.row_of_entries(), parts if rows.values is None else parts * rows.values[:, None])
        return sums

    def state(self) -> dict[str, NDArray[Any]]:
        """The table, and its words or its tokenizer as JSON."""
        if self._tokenizer is None:
            return {"table": self.table, "words": np.frombuffer(json.dumps(self._words).encode(), np.uint8)}
        return {"table": self.table, "tokenizer": np.frombuffer(self._tokenizer.to_str().encode(), np.uint8)}

    @classmethod
    def from_state(cls, arrays: dict[str, NDArray[Any]]) -> Self:
        """Undo `state`, raising ValueError if the arrays do not agree."""
        table = arrays["table"]
        # NaN and the infinities have all bits of the exponent set. This test is ten times quicker than isfinite.
        if table.ndim != 2 or table.dtype != np.float16 or (table.view(np.uint16) & 0x7FFF).max() >= 0x7C00:
            raise ValueError("its vectors are not a table of finite float16 numbers")
        if "tokenizer" in arrays:
            tokenizer = _tokenizer_from(arrays["tokenizer"].tobytes().decode())
            if max(tokenizer.get_vocab().values(), default=0) >= len(table):
                raise ValueError("its tokenizer has more pieces than there are vectors")
            return cls(table, tokenizer)
        words = json.loads(arrays["words"].tobytes())
        if not isinstance(words, list) or len(words) != len(table) or set(map(type, words)) != {str}:
            raise ValueError("it does not have one word for each vector")
        return cls(table, words)


def _split(tokenizer: "Tokenizer", words: list[str]) -> list[bytes]:
    """The pieces of each word, as int32. A word is split alone, after a space, so its neighbours change nothing."""
    spaced = [" " + word.strip().encode(errors="replace").decode() for word in words]
    found = tokenizer.encode(spaced, is_pretokenized=True, add_special_tokens=False)
    ids = np.array(found.ids, np.int32).tobytes()
    bounds = 4 * np.searchsorted(np.array(found.word_ids), range(len(words) + 1))
    return [ids[start:end] for start, end in pairwise(bounds.tolist())]


def _tokenizer_from(text: str) -> "Tokenizer":
    try:
        from tokenizers import Tokenizer
    except ImportError as error:
        raise ImportError("this model splits words with a pretrained tokenizer: pip install tokenizers") from error
    try:
        return Tokenizer.from_str(text)
    except Exception as error:  # tokenizers raises nothing narrower
        raise ValueError(f"its tokenizer is not valid ({str(error)[:100]})") from error
