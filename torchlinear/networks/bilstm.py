"""A BiLSTM over each word's embedding and a convolution of its characters (Ma and Hovy 2016). B sentences, T words."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from torchlinear.text.vectors.table import WordVectors

_PADDING, _UNKNOWN, _FIRST = 0, 1, 2
_LETTERS = 16  # A longer word keeps both its ends.
_LETTER_SIZE, _SIZE, _DROPOUT = 24, 100, 0.4


class BiLSTM(nn.Module):
    """It knows these lower-cased `words` and these `characters`. Static `vectors` are a further input, not trained."""

    width = 2 * _SIZE

    def __init__(self, words: Sequence[str], characters: Sequence[str], vectors: WordVectors | None = None) -> None:
        super().__init__()
        self._words, self._characters = (
            {key: at for at, key in enumerate(keys, _FIRST)} for keys in (words, characters)
        )
        self._vectors = vectors
        self.words = nn.Embedding(_FIRST + len(words), _SIZE, _PADDING)
        nn.init.normal_(self.words.weight, std=0.1)
        self.characters = nn.Embedding(_FIRST + len(characters), _LETTER_SIZE, _PADDING)
        self.convolution = nn.Conv1d(_LETTER_SIZE, _SIZE, 3, padding=1)
        inputs = 2 * _SIZE + (0 if vectors is None else vectors.width)
        self.rightwards, self.leftwards = (nn.LSTM(inputs, _SIZE, batch_first=True) for _ in range(2))
        self.dropout = nn.Dropout(_DROPOUT)

    def encode(self, words: list[str]) -> tuple[Tensor, Tensor, Tensor]:
        """Return the numbers of the words [T] and of their characters [T,16], and their static vectors [T,D]."""
        numbers = [self._words.get(word.lower(), _UNKNOWN) for word in words]
        cut = (word if len(word) <= _LETTERS else word[: _LETTERS // 2] + word[-_LETTERS // 2 :] for word in words)
        known = self._characters.get
        letters = [[known(letter, _UNKNOWN) for letter in word] + [_PADDING] * (_LETTERS - len(word)) for word in cut]
        static = torch.zeros(len(words), 0) if self._vectors is None else torch.from_numpy(self._vectors.vectors(words))
        return torch.tensor(numbers), torch.tensor(letters, dtype=torch.int32), static

    def forward(self, words: Tensor, letters: Tensor, static: Tensor, mask: Tensor) -> Tensor:
        """Return the vectors [B,T,width] of sentences that are padded on the right."""
        spelling = self.convolution(self.characters(letters.flatten(0, 1)).transpose(1, 2)).max(2).values
        inputs = [self.words(words), spelling.unflatten(0, words.shape), static.to(spelling.dtype)]
        vectors = self.dropout(torch.cat(inputs, 2))
        # Reversing each sentence within its length keeps padding out of both passes, at less cost than packing.
        mirror = (mask.sum(1, keepdim=True) - 1 - torch.arange(mask.shape[1], device=mask.device)).clamp(0)[..., None]
        backward = self.leftwards(vectors.take_along_dim(mirror, 1))[0].take_along_dim(mirror, 1)
        result: Tensor = self.dropout(torch.cat([self.rightwards(vectors)[0], backward], 2))
        return result
