"""A table of static vectors. N words, V rows of D numbers.

A word's vector is the weighted sum of its rows: its own row if the table is from a file, or those of its word pieces
if the table is a pretrained model's input embeddings. A word with no row has the zero vector.
"""

import json
from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from torchlinear.text.features.rows import Rows, stack_rows
from torchlinear.text.features.strings import offsets_of
from torchlinear.text.features.tokens import distinct

if TYPE_CHECKING:
    from tokenizers import Tokenizer

# The length of a vector, beside sparse features of size 1 under the same penalty. It was chosen on dev data.
NORM = 3.0
_ROWS_AT_ONCE = 1 << 14


class WordVectors:
    """Finds the vectors of words. It is only read, so threads may share it.

    Attributes:
        table: float16 [V,D].
    """

    def __init__(self, table: NDArray[np.float16], keys: "Sequence[str] | Tokenizer") -> None:
        self.table = table
        self._words = list(keys) if isinstance(keys, Sequence) else []
        self._tokenizer = None if isinstance(keys, Sequence) else keys
        # The words that are looked up, and their rows. The last row is empty. Of equal words the first counts.
        count = len(self._words)
        self._known = dict(zip(reversed(self._words), reversed(range(count))))
        self._rows = Rows(np.append(np.arange(count + 1), count), np.arange(count, dtype=np.int32), None, len(table))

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

    def expect(self, words: Iterable[str]) -> None:
        """Split these words into pieces now, so that `rows` need not. Call it before the vectors are shared."""
        if self._tokenizer is not None:
            self._known = {word: number for number, word in enumerate(dict.fromkeys(words))}
            self._rows = self._pieces(self._tokenizer, list(self._known))

    def rows(self, words: Iterable[str]) -> tuple[Rows, NDArray[np.int32]]:
        """The rows of the table, with their weights, for each distinct word; and which of those each word is [N]."""
        types, places = distinct(words)
        numbers = np.fromiter(map(self._known.get, types, repeat(-1)), np.int64, len(types))
        missing = np.flatnonzero(numbers < 0)
        unknown = [types[at] for at in missing.tolist()]
        if self._tokenizer is None:
            known, empty = self._known.get, len(self._words)
            numbers[missing] = [known(word, known(word.lower(), empty)) for word in unknown]
            return self._rows[numbers], places
        order = np.concatenate([np.flatnonzero(numbers >= 0), missing])
        found = stack_rows([self._rows[numbers[numbers >= 0]], self._pieces(self._tokenizer, unknown)])
        return found, order.argsort().astype(np.int32)[places]

    def vectors(self, words: Iterable[str]) -> NDArray[np.float32]:
        """The vector of each word: [N,D]."""
        rows, places = self.rows(words)
        parts, sums = self.table[rows.indices].astype(np.float32), np.zeros((len(rows), self.width), np.float32)
        np.add.at(sums, rows.row_of_entries(), parts if rows.values is None else parts * rows.values[:, None])
        return sums[places]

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

    def _pieces(self, tokenizer: "Tokenizer", words: list[str]) -> Rows:
        """Each word is split alone, after a space, so that its pieces do not depend on its neighbours."""
        spaced = [" " + word.strip().encode(errors="replace").decode() for word in words]
        found = tokenizer.encode(spaced, is_pretokenized=True, add_special_tokens=False) if words else None
        ids, owners = (np.array(part, np.int32) for part in ((found.ids, found.word_ids) if found else ((), ())))
        counts = np.bincount(owners, minlength=len(words))
        return Rows(offsets_of(counts), ids, (counts[owners] ** -0.5).astype(np.float32), len(self.table))


def _tokenizer_from(text: str) -> "Tokenizer":
    try:
        from tokenizers import Tokenizer
    except ImportError as error:
        raise ImportError(
            "this model splits words with a pretrained tokenizer: pip install 'torchlinear[huggingface]'"
        ) from error
    try:
        return Tokenizer.from_str(text)
    except Exception as error:  # tokenizers raises nothing narrower
        raise ValueError(f"its tokenizer is not valid ({str(error)[:100]})") from error
