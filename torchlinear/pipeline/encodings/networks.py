"""Networks that are trained with the head: a pretrained transformer, the BiLSTM, or the user's module.

Each gives a vector for a word, or for a classifier's text, and one linear layer turns that into scores.
N tokens, K labels, B sequences.
"""

import copy
import json
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from torchlinear.networks.bilstm import BiLSTM
from torchlinear.networks.grouping import Groups, positions_at_once
from torchlinear.networks.padded import PaddedVectors
from torchlinear.networks.pieces import WordSplitter
from torchlinear.networks.transformer import TransformerVectors
from torchlinear.pipeline.blocks import Array, Block, Columns
from torchlinear.pipeline.dataset import Dataset
from torchlinear.pipeline.encodings.base import Encoding
from torchlinear.pipeline.encodings.vectors import load_vectors
from torchlinear.store.description import ENCODING, Arrays, Json, StoredModel, with_prefix
from torchlinear.text.chunks import Chunk
from torchlinear.text.features import Function
from torchlinear.text.features.ngrams import split_words
from torchlinear.text.features.rows import rows_from_lengths
from torchlinear.text.features.strings import offsets_of
from torchlinear.text.vectors.table import WordVectors
from torchlinear.text.vectors.words import sequences_of, texts_of, words_in

_LEAST_COUNT = 2  # Rarer words teach the BiLSTM what to do with unknown ones.


class NetworkScores(nn.Module):
    """A network, run on groups of sequences, under a linear layer. If `pooled`, a sequence has one row of scores."""

    def __init__(
        self, network: TransformerVectors | PaddedVectors, num_labels: int, *, pooled: bool, dropout: float = 0.0
    ) -> None:
        super().__init__()
        self.network, self.pooled = network, pooled
        self.dropout, self.output = nn.Dropout(dropout), nn.Linear(network.width, num_labels)

    def forward(self, inputs: Groups) -> Tensor:
        """Return the scores [N,K]."""
        run = self.network.texts if self.pooled else self.network
        scores = [self._score(run(group)) for group in inputs.groups]  # type: ignore[arg-type]
        nothing = self._score(self.output.weight.new_zeros(0, self.network.width))
        return torch.cat([nothing, *scores]).index_select(0, inputs.order)

    def _score(self, vectors: Tensor) -> Tensor:
        # Under mixed precision the scores keep all their digits, as the head sums them over a sequence.
        with torch.autocast(vectors.device.type, enabled=False):
            scores: Tensor = self.output(self.dropout(vectors.to(self.output.weight.dtype)))
        return scores


class NetworkEncoding(Encoding):
    """The base of the three. Its one column has a row of numbers for each token."""

    title = "encoder"
    _device = torch.device("cpu")

    def to(self, device: torch.device) -> None:
        self._device = device


class TransformerEncoding(NetworkEncoding):
    """A transformer to fine-tune. Its column "pieces" has the word pieces of each token."""

    _loaded: tuple[TransformerVectors, WordSplitter] | None = None

    @property
    def loaded(self) -> tuple[TransformerVectors, WordSplitter]:
        """The network and its tokenizer, which are loaded when they are first needed."""
        if self._loaded is None:
            from torchlinear.networks import pretrained

            encoder, splitter = pretrained.load(str(self.options.encoder))
            self._loaded = TransformerVectors(encoder), splitter
        return self._loaded

    def encode(self, chunk: Chunk) -> Columns:
        return {"pieces": self.loaded[1].by_word(sequences_of(chunk))}

    def padded_sizes(self, block: Block) -> Array:
        starts: Array = block.columns["pieces"].offsets
        return np.diff(starts[offsets_of(block.lengths)])

    def collate(self, columns: Columns, lengths: Array) -> object:
        splitter = self.loaded[1]
        pieces, most = splitter.join(columns["pieces"], lengths), positions_at_once(self._device)
        return Groups.of(pieces.lengths, lengths, most, lambda numbers: pieces.collate(numbers, splitter.padding_id))

    def module(self) -> nn.Module:
        network = self.loaded[0]
        # A corpus would move few of them, and they can be most of the weights and of the optimiser's work.
        network.encoder.get_input_embeddings().requires_grad_(False)
        return NetworkScores(network, self.num_outputs, pooled=not self.options.sequences, dropout=0.1)

    def state(self) -> tuple[Json, Arrays]:
        from torchlinear.networks import pretrained

        network, splitter = self.loaded
        description = pretrained.describe(network.encoder, splitter)
        return {}, {"encoder.description": np.frombuffer(description.encode(), np.uint8)}

    def restore(self, stored: StoredModel, functions: Sequence[Function]) -> None:
        from torchlinear.networks import pretrained

        description = stored.arrays[f"{ENCODING}.encoder.description"].tobytes().decode()
        encoder, splitter = pretrained.rebuild(description, most_layers=len(stored.arrays))
        self._loaded = TransformerVectors(encoder), splitter


class PaddedEncoding(NetworkEncoding):
    """For a module that reads words itself. Its column "text" has the code points of each token."""

    _network: PaddedVectors

    def encode(self, chunk: Chunk) -> Columns:
        texts = texts_of(chunk)
        code_points = np.frombuffer("".join(texts).encode("utf-32-le", "surrogatepass"), "<i4")
        return {"text": rows_from_lengths(list(map(len, texts)), code_points, None, 0)}

    def padded_sizes(self, block: Block) -> Array:
        return np.array(list(map(len, self._sentences(block.columns, block.lengths))), np.int64)

    def collate(self, columns: Columns, lengths: Array) -> object:
        sentences, most = self._sentences(columns, lengths), 2 * positions_at_once(self._device)
        sizes = np.array(list(map(len, sentences)), np.int64)
        return Groups.of(sizes, lengths, most, lambda numbers: self._network.collate([sentences[n] for n in numbers]))

    def module(self) -> nn.Module:
        return NetworkScores(self._network, self.num_outputs, pooled=not self.options.sequences)

    def _sentences(self, columns: Columns, lengths: Array) -> list[list[str]]:
        whole = columns["text"].indices.tobytes().decode("utf-32-le", "surrogatepass")
        texts = [whole[start:end] for start, end in pairwise(columns["text"].offsets.tolist())]
        if not self.options.sequences:
            return [split_words(text) or [""] for text in texts]
        return [texts[first:end] for first, end in pairwise(offsets_of(lengths).tolist())]


class ModuleEncoding(PaddedEncoding):
    """A copy of the user's module, so that training and loading leave theirs as it was."""

    def finish(self, dataset: Dataset) -> None:
        if not hasattr(self, "_network"):
            self._network = PaddedVectors(copy.deepcopy(self.options.module))

    def functions(self) -> list[Function]:
        return [Function(self.options.module)]

    def restore(self, stored: StoredModel, functions: Sequence[Function]) -> None:
        self.options = self.options.replace(module=functions[-1].function)
        self._network = PaddedVectors(copy.deepcopy(self.options.module))


class BiLSTMEncoding(PaddedEncoding):
    """The BiLSTM, with the words and characters of the training data. Further training adds to them."""

    _words: Sequence[str] = ()
    _characters: Sequence[str] = ()
    _counts: Counter[str] | None = None
    _vectors: WordVectors | None = None

    def observe(self, chunk: Chunk) -> Columns:
        if self._vectors is None and self.options.vectors is not None:
            self._vectors = load_vectors(self.options.vectors)
        self._counts = self._counts or Counter()
        self._counts.update(words_in(chunk)[0])
        return self.encode(chunk)

    def finish(self, dataset: Dataset) -> None:
        counts, self._counts = self._counts or Counter(), None
        lowered: Counter[str] = Counter()
        for word, count in counts.items():
            lowered[word.lower()] += count
        self._words = list(dict.fromkeys([*self._words, *(w for w, count in lowered.items() if count >= _LEAST_COUNT)]))
        self._characters = list(dict.fromkeys([*self._characters, *"".join(counts)]))

    def module(self) -> nn.Module:
        self._network = PaddedVectors(BiLSTM(self._words, self._characters, self._vectors))
        return super().module()

    def state(self) -> tuple[Json, Arrays]:
        arrays = {} if self._vectors is None else with_prefix("vectors", self._vectors.state())
        vocabulary = json.dumps([self._words, self._characters], separators=(",", ":")).encode()
        return {}, arrays | {"encoder.vocabulary": np.frombuffer(vocabulary, np.uint8)}

    def restore(self, stored: StoredModel, functions: Sequence[Function]) -> None:
        self._words, self._characters = json.loads(stored.arrays[f"{ENCODING}.encoder.vocabulary"].tobytes())
        stored.check_size(len(self._words) + len(self._characters))
        if self.options.vectors is not None:
            self._vectors = WordVectors.from_state(stored.under(f"{ENCODING}.vectors"))
