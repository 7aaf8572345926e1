"""Scores that are linear in static word vectors. N tokens, K labels, V rows of D numbers.

A tagger sees a window of three words, and a classifier the sum of its text's words. The module here is for training,
and for other devices; on the CPU, `runtime/vectors.py` predicts.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from torchlinear.pipeline.blocks import Array, Columns
from torchlinear.pipeline.encodings.base import Encoding
from torchlinear.store.description import ENCODING, Arrays, Json, StoredModel, with_prefix
from torchlinear.text.chunks import Chunk
from torchlinear.text.features import Function
from torchlinear.text.vectors import reading
from torchlinear.text.vectors.table import WordVectors
from torchlinear.text.vectors.words import token_rows


class VectorEncoding(Encoding):
    """Its column "vectors" has the rows of the table that make up each token, with their weights."""

    title = "vectors"
    _vectors: WordVectors | None = None

    @property
    def vectors(self) -> WordVectors:
        """The table, which is read when it is first needed."""
        if self._vectors is None:
            self._vectors = load_vectors(str(self.options.vectors))
        return self._vectors

    def encode(self, chunk: Chunk) -> Columns:
        return {"vectors": token_rows(self.vectors, chunk)}

    def collate(self, columns: Columns, lengths: Array) -> object:
        rows = columns["vectors"]
        values = np.ones(len(rows.indices), np.float32) if rows.values is None else rows.values
        ends = lengths[lengths > 0].cumsum()
        return tuple(map(torch.from_numpy, (rows.indices.astype(np.int64), rows.offsets, values, ends)))

    def module(self) -> nn.Module:
        return VectorScores(torch.from_numpy(self.vectors.table), self.num_outputs, window=self.options.sequences)

    def state(self) -> tuple[Json, Arrays]:
        return {}, with_prefix("vectors", self.vectors.state())

    def restore(self, stored: StoredModel, functions: Sequence[Function]) -> None:
        self._vectors = WordVectors.from_state(stored.under(f"{ENCODING}.vectors"))
        stored.check_size(self.num_outputs * self._vectors.width)


class VectorScores(nn.Module):
    """`weight` [K,3,D] has the weights of the word before, the word and the word after; with no `window`, [K,1,D]."""

    table: Tensor

    def __init__(self, table: Tensor, num_labels: int, *, window: bool) -> None:
        super().__init__()
        self.register_buffer("table", table, persistent=False)
        self.weight = nn.Parameter(torch.zeros(num_labels, 3 if window else 1, table.shape[1]))

    def forward(self, rows: Tensor, offsets: Tensor, values: Tensor, ends: Tensor) -> Tensor:
        """Return [N,K] for tokens that are sums of `rows` times `values`, in sentences that stop before `ends`."""
        used, rows = rows.unique(return_inverse=True)
        by_row = self.table[used].to(self.weight.dtype) @ self.weight.transpose(0, 1).flatten(0, 1).T
        scores = nn.functional.embedding_bag(
            rows, by_row, offsets, mode="sum", per_sample_weights=values.to(by_row.dtype), include_last_offset=True
        )
        if self.weight.shape[1] == 1:
            return scores
        for_next, own, for_previous = scores.tensor_split(3, 1)
        joined = own.new_ones(len(own), 1).index_fill_(0, ends - 1, 0)[:-1]  # 0 between two sentences
        total = own.clone()
        total[1:].addcmul_(for_next[:-1], joined)
        total[:-1].addcmul_(for_previous[1:], joined)
        return total


def load_vectors(source: str) -> WordVectors:
    """The vectors in a file, or the input embeddings of a pretrained model."""
    if reading.is_file(source):
        words, table = reading.read_vectors(source)
        return WordVectors.scaled(table, words)
    from torchlinear.networks import pretrained

    encoder, splitter = pretrained.load(source)
    return WordVectors.scaled(encoder.get_input_embeddings().weight.numpy(force=True), splitter.tokenizer)
