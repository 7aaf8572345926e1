"""Scores that are linear in the vectors of a frozen transformer. N tokens, K labels, W numbers in a vector.

The transformer is no part of the trained module: it runs once on each sequence, and what is left is a convex model.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from torchlinear.networks.cache import VectorCache
from torchlinear.networks.frozen import FrozenTransformer
from torchlinear.pipeline.blocks import Array, Columns
from torchlinear.pipeline.dataset import Dataset
from torchlinear.pipeline.encodings.base import Encoding, Pass
from torchlinear.pipeline.weights import load_weights, weight_arrays
from torchlinear.store.description import ENCODING, Arrays, Json, StoredModel, with_prefix
from torchlinear.text.chunks import Chunk
from torchlinear.text.features import Function
from torchlinear.text.vectors.words import sequences_of
from torchlinear.training.progress import Report, progress_bar

# The usual length of a vector, beside sparse features of size 1 under the same penalty. It was chosen on dev data.
NORM = 4.0


class FrozenEncoding(Encoding):
    """Its column "states" [N,W] has the vector of each word, or of each text of a classifier."""

    title = "encoder"
    _transformer: FrozenTransformer | None = None
    _standard: Array | None = None  # [2,W]: what is subtracted from a vector, and what it is then multiplied by
    _pass: "_Shared | None" = None

    @property
    def transformer(self) -> FrozenTransformer:
        """The transformer, which is loaded when it is first needed."""
        if self._transformer is None:
            from torchlinear.networks import pretrained

            self._transformer = FrozenTransformer(*pretrained.load(str(self.options.encoder)))
        return self._transformer

    def to(self, device: torch.device) -> None:
        self.transformer.vectors.to(device)

    @contextmanager
    def passing(self, work: Pass) -> Iterator[None]:
        transformer = self.transformer
        cache = None if work.cache_dir is None else VectorCache(work.cache_dir, transformer.fingerprint)
        with progress_bar(f"Encoding {work.name}", work.count(), visible=work.ranks.leader and work.progress) as report:
            self._pass = _Shared(work, cache, report)
            try:
                yield
            finally:
                self._pass = None

    def encode(self, chunk: Chunk) -> Columns:
        sequences = sequences_of(chunk)
        if self._pass is None:
            return {"states": self.transformer.encode(sequences, pooled=not chunk.sequences)}
        return {"states": self._pass.encode(self.transformer, sequences, chunk)}

    def finish(self, dataset: Dataset) -> None:
        if self._standard is not None:  # Further training keeps the meaning of the weights.
            return
        states = [torch.from_numpy(block.columns["states"]) for block in dataset.blocks if len(block.labels)]
        shares = torch.tensor([len(part) / dataset.tokens for part in states])
        variances, means = map(torch.stack, zip(*(torch.var_mean(part, 0, correction=0) for part in states)))
        mean = shares @ means
        variance = shares @ (variances + (means - mean) ** 2)
        # A number that hardly varies in the training data is not magnified without bound.
        floor = 0.01 * variance.mean() + 1e-6 * (mean**2).mean() + 1e-30
        self._standard = torch.stack([mean, NORM * (len(mean) * variance.clamp(min=floor)).rsqrt()]).numpy()

    def collate(self, columns: Columns, lengths: Array) -> object:
        return torch.from_numpy(columns["states"])

    def module(self) -> nn.Module:
        assert self._standard is not None
        return StandardisedLinear(torch.from_numpy(self._standard), self.num_outputs)

    def state(self) -> tuple[Json, Arrays]:
        assert self._standard is not None
        transformer = self.transformer
        arrays = {"description": np.frombuffer(transformer.description.encode(), np.uint8), "standard": self._standard}
        arrays |= weight_arrays(transformer.vectors.encoder.state_dict(), "weights")
        return {"layers": list(transformer.vectors.layers)}, with_prefix("encoder", arrays)

    def restore(self, stored: StoredModel, functions: Sequence[Function]) -> None:
        from torchlinear.networks import pretrained

        arrays, name = stored.under(f"{ENCODING}.encoder"), f"{ENCODING}.encoder.weights"
        encoder, splitter = pretrained.rebuild(arrays["description"].tobytes().decode(), most_layers=len(arrays))
        load_weights(encoder, stored, name)
        self._transformer = FrozenTransformer(encoder, splitter, stored.description.encoding["layers"])
        self._standard = standard = arrays["standard"]
        if standard.shape != (2, self._transformer.vectors.width) or not np.isfinite(standard).all():
            raise ValueError("it does not have a mean and a scale for each number of the encoder's vectors")


class _Shared:
    """Encodes data for training: each rank takes a share, what is in the cache is not computed, and a bar moves."""

    def __init__(self, work: Pass, cache: VectorCache | None, report: Report) -> None:
        self._ranks, self._cache, self._report = work.ranks, cache, report

    def encode(self, transformer: FrozenTransformer, sequences: list[list[str]], chunk: Chunk) -> Array:
        ranks = self._ranks
        own = transformer.encode(
            sequences[ranks.rank :: ranks.size],
            pooled=not chunk.sequences,
            cache=self._cache,
            report=lambda done: self._report(chunk.start + min(done * ranks.size, len(sequences)), None),
        )
        if ranks.size == 1:
            return own
        owners = np.repeat(np.arange(len(sequences)) % ranks.size, chunk.lengths)
        states = np.empty((len(owners), own.shape[1]), np.float32)
        for rank, share in enumerate(ranks.gather(own)):
            if np.shape(share) != (np.count_nonzero(owners == rank), own.shape[1]):
                raise ValueError("the ranks have different data; give each the whole corpus, and fit shares it out")
            states[owners == rank] = share
        return states


class StandardisedLinear(nn.Module):
    """`((x - mean) * scale) @ weight.T + intercept` for x [N,W], with no copy of x. `standard` is [mean, scale]."""

    standard: Tensor

    def __init__(self, standard: Tensor, num_labels: int) -> None:
        super().__init__()
        self.register_buffer("standard", standard.float(), persistent=False)
        self.weight = nn.Parameter(torch.zeros(num_labels, standard.shape[1]))
        self.intercept = nn.Parameter(torch.zeros(num_labels))

    def forward(self, states: Tensor) -> Tensor:
        """Return the scores [N,K]."""
        mean, scale = self.standard
        weight = self.weight * scale
        return nn.functional.linear(states.to(weight.dtype), weight, self.intercept - weight @ mean)
