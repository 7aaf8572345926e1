"""From words to the word pieces of a transformer's tokenizer, and from those to padded batches.

The words of a sequence are joined by spaces and tokenised as running text, which is what the encoder was pretrained
on. Character offsets then say which word each piece belongs to. P counts pieces, N words and S sequences.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchlinear.networks.grouping import Integers, by_length
from torchlinear.text.features.rows import Rows
from torchlinear.text.features.strings import bounds_of, offsets_of

if TYPE_CHECKING:
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerBase

_TEXTS_AT_ONCE = 1024  # the tokenizer's own results take hundreds of bytes a piece


class PieceBatch(NamedTuple):
    """Sequences of pieces, padded on the right.

    Attributes:
        ids: [B,T].
        mask: [B,T], 1 at pieces and 0 at padding.
        words: [N], the place of each word's first piece in `ids.flatten()`.
        offsets: [B+1]; sequence b has the words from `offsets[b]` up to `offsets[b + 1]`.
    """

    ids: Tensor
    mask: Tensor
    words: Tensor
    offsets: Tensor

    def to(self, device: torch.device | str) -> "PieceBatch":
        """Return the batch on `device`."""
        return PieceBatch(*(tensor.to(device) for tensor in self))


@dataclass(frozen=True)
class Pieces:
    """Tokenised sequences, end to end, with their special tokens. No sequence is cut, however long.

    Attributes:
        ids: [P].
        starts: [P], True at the first piece of each word. Every word has one.
        offsets: [S+1]; sequence s has the pieces from `offsets[s]` up to `offsets[s + 1]`.
    """

    ids: NDArray[np.int32]
    starts: NDArray[np.bool_]
    offsets: Integers

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> Integers:
        """[S], the number of pieces in each sequence."""
        return np.diff(self.offsets)

    def by_length(self, max_pieces: int, max_sequences: int | None = None) -> list[Integers]:
        """Group the sequences' numbers as `grouping.by_length` does."""
        return by_length(self.lengths, max_pieces, max_sequences)

    def collate(self, rows: Sequence[int] | Integers, padding_id: int) -> PieceBatch:
        """Return the sequences numbered `rows` as one batch."""
        chosen = np.asarray(rows, dtype=np.int64)
        first = self.offsets[chosen]
        lengths = self.offsets[chosen + 1] - first
        columns = np.arange(lengths.max(initial=1))
        mask = columns < lengths[:, None]
        places = (first[:, None] + columns)[mask]
        ids, starts = np.full(mask.shape, padding_id, dtype=np.int64), np.zeros_like(mask)
        ids[mask], starts[mask] = self.ids[places], self.starts[places]
        arrays = ids, mask.astype(np.int64), np.flatnonzero(starts), offsets_of(starts.sum(1))
        return PieceBatch(*map(torch.from_numpy, arrays))


class WordSplitter:
    """Splits words into pieces. It pickles, and needs only the `tokenizers` library.

    Args:
        tokenizer: a `tokenizers.Tokenizer`.
        unknown_id: the piece for a word that gives none, such as an empty one or a zero-width space.
        padding_id: the piece that fills a batch.

    Attributes:
        opening, closing: the ids of the special tokens before and after every sequence.
    """

    def __init__(self, tokenizer: "Tokenizer", unknown_id: int, padding_id: int) -> None:
        self.tokenizer, self.unknown_id, self.padding_id = tokenizer, unknown_id, padding_id
        self._keep_lengths()
        example = tokenizer.encode("a")
        text = np.flatnonzero(np.equal(example.special_tokens_mask, 0))
        self.opening: list[int] = example.ids[: text[0]]
        self.closing: list[int] = example.ids[text[-1] + 1 :]

    @classmethod
    def of(cls, tokenizer: "PreTrainedTokenizerBase") -> Self:
        """Return the splitter of a transformers tokenizer. Nothing is copied, so it is quick."""
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise TypeError(
                f"{type(tokenizer).__name__} is not a fast tokenizer, so it cannot say which word a piece belongs to; "
                "use a model that has a tokenizer.json, and load it with AutoTokenizer.from_pretrained"
            )
        spare = [tokenizer.unk_token_id, tokenizer.pad_token_id, tokenizer.eos_token_id, 0]
        unknown_id, padding_id = (next(piece for piece in ids if piece is not None) for ids in (spare, spare[1:]))
        return cls(tokenizer.backend_tokenizer, unknown_id, padding_id)

    def split(self, sequences: Iterable[Sequence[str]]) -> Pieces:
        """Tokenise sequences of words. A whole text may be given as a sequence of one word."""
        stripped = [_stripped(words, number) for number, words in enumerate(sequences)]
        return self.join(self.by_word(stripped), np.array([len(words) for words in stripped], np.int64))

    def by_word(self, sequences: Sequence[Sequence[str]]) -> Rows:
        """Return a row of pieces for each of the N words, with no special tokens. No row is empty."""
        stripped = [_stripped(words, number) for number, words in enumerate(sequences)]
        word_offsets = bounds_of(stripped)
        found, owners = self._tokenise(stripped, word_offsets)
        counts = np.bincount(owners, minlength=word_offsets[-1])
        before = offsets_of(np.maximum(counts, 1))
        ids = np.full(before[-1], self.unknown_id, dtype=np.int32)
        ids[np.arange(len(found)) + (before - offsets_of(counts))[owners]] = found
        return Rows(before, ids, None, 0)

    def join(self, words: Rows, lengths: Integers) -> Pieces:
        """Return the rows of `by_word` as sequences of `lengths` [S] words, each between its special tokens."""
        word_offsets = offsets_of(lengths)
        specials = (len(self.opening) + len(self.closing)) * np.arange(len(word_offsets))
        offsets = words.offsets[word_offsets] + specials
        shifts = np.repeat(specials[:-1], lengths) + len(self.opening)  # [N], the special tokens before each word

        ids = np.empty(offsets[-1], dtype=np.int32)
        ids[np.arange(len(words.indices)) + np.repeat(shifts, np.diff(words.offsets))] = words.indices
        ids[offsets[:-1, None] + np.arange(len(self.opening))] = self.opening
        ids[offsets[1:, None] + np.arange(-len(self.closing), 0)] = self.closing
        starts = np.zeros(len(ids), dtype=np.bool_)
        starts[words.offsets[:-1] + shifts] = True
        return Pieces(ids, starts, offsets)

    def _tokenise(self, sequences: list[list[str]], word_offsets: Integers) -> tuple[Integers, Integers]:
        """Return the pieces of all the sequences as running text, and the number of the word that owns each."""
        sizes = np.fromiter(map(len, itertools.chain.from_iterable(sequences)), np.int64)
        bounds = offsets_of(sizes + (sizes > 0))  # of each word with the space before it, in all the texts end to end
        origins = bounds[word_offsets] + 1
        ids, owners = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
        self._keep_lengths()
        for first in range(0, len(sequences), _TEXTS_AT_ONCE):
            texts = [_running_text(words) for words in sequences[first : first + _TEXTS_AT_ONCE]]
            encodings = self.tokenizer.encode_batch(texts, add_special_tokens=False)
            sequence = first + np.repeat(np.arange(len(texts)), [len(encoding) for encoding in encodings])
            spans = np.fromiter((end for each in encodings for span in each.offsets for end in span), np.int64)
            # A piece's last character decides, as its first may be a space that a normaliser has moved.
            last = origins[sequence] + np.maximum(spans[0::2], spans[1::2] - 1)
            owners.append(np.searchsorted(bounds, np.minimum(last, origins[sequence + 1] - 2), side="right") - 1)
            ids.append(np.fromiter(itertools.chain.from_iterable(each.ids for each in encodings), np.int64))
        return np.concatenate(ids), np.maximum.accumulate(np.concatenate(owners))

    def _keep_lengths(self) -> None:
        # transformers leaves the settings of its last call in the tokenizer, and sets them again at its next.
        if self.tokenizer.truncation or self.tokenizer.padding:
            self.tokenizer.no_truncation()
            self.tokenizer.no_padding()


def _stripped(words: Sequence[str], number: int) -> list[str]:
    if isinstance(words, str):
        raise TypeError(f"sentence {number} must be a list of words, not a string; split it first")
    try:
        return list(map(str.strip, words))
    except TypeError:
        raise TypeError(f"sentence {number} must be a list of strings, not {repr(words)[:80]}") from None


def _running_text(words: list[str]) -> str:
    # The tokenizer refuses lone surrogates. Each becomes one "?", so that offsets hold.
    return " ".join(filter(None, words)).encode(errors="replace").decode()
