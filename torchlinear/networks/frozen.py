"""A pretrained transformer that is never trained: from words to vectors. N words, B sequences, W numbers."""

import hashlib
import json
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray

from torchlinear.networks.cache import VectorCache
from torchlinear.networks.grouping import by_length, positions_at_once
from torchlinear.networks.pieces import Pieces, WordSplitter
from torchlinear.networks.transformer import TransformerVectors
from torchlinear.store.model_file import checksum
from torchlinear.text.features.rows import gather_runs
from torchlinear.text.features.strings import offsets_of

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class FrozenTransformer:
    """An encoder with its tokenizer. `layers` are those of `TransformerVectors`; by default, `useful_layers`."""

    def __init__(self, encoder: "PreTrainedModel", splitter: WordSplitter, layers: Sequence[int] | None = None) -> None:
        layers = useful_layers(encoder.config.get_text_config().num_hidden_layers) if layers is None else layers
        self.vectors = TransformerVectors(encoder, layers).eval().requires_grad_(False)
        self.splitter = splitter

    @property
    def description(self) -> str:
        """What `pretrained.rebuild` takes."""
        from torchlinear.networks import pretrained

        return pretrained.describe(self.vectors.encoder, self.splitter)

    @cached_property
    def fingerprint(self) -> str:
        """Differs between encoders that give different vectors for the same pieces."""
        config = json.loads(self.description)["config"] | {"transformers_version": None}
        weights = {name: value.numpy(force=True) for name, value in self.vectors.state_dict().items()}
        return f"{config['model_type']}-{checksum(json.dumps([config, self.vectors.layers], sort_keys=True), weights)}"

    @torch.inference_mode()
    def encode(
        self,
        sequences: Sequence[Sequence[str]],
        *,
        pooled: bool = False,
        cache: VectorCache | None = None,
        report: Callable[[int], None] = lambda done: None,
    ) -> NDArray[np.float32]:
        """Return a vector for each word [N,W], or if `pooled` for each sequence [B,W].

        Only sequences that are not in the `cache` are computed, and are then added to it. `report` is told how many
        sequences are done.
        """
        pieces = self.splitter.split(sequences)
        lengths = np.array([1 if pooled else len(words) for words in sequences], np.int64)
        offsets, needed = offsets_of(lengths), lengths > 0
        states = np.empty((offsets[-1], self.vectors.width), np.float32)
        keys = [] if cache is None else [_key(pieces, number, pooled) for number in range(len(pieces))]
        for number, kept in enumerate(() if cache is None else cache.read(keys)):
            if kept is not None and len(kept) == (place := states[offsets[number] : offsets[number + 1]]).size:
                place[:], needed[number] = kept.reshape(place.shape), False

        device, waiting = self.vectors.encoder.device, np.flatnonzero(needed)
        report(done := len(sequences) - len(waiting))
        for group in by_length(pieces.lengths[waiting], positions_at_once(device)):
            numbers = waiting[group]
            batch = pieces.collate(numbers, self.splitter.padding_id).to(device)
            found = self.vectors.texts(batch) if pooled else self.vectors(batch)
            states[gather_runs(offsets, numbers)[1]] = found.numpy(force=True)
            if cache is not None:
                cache.write((keys[number], states[offsets[number] : offsets[number + 1]]) for number in numbers)
            report(done := done + len(numbers))
        return states


def useful_layers(depth: int) -> list[int]:
    """The middle layer and the last. The last alone has lost some of what a word looks like."""
    return sorted({depth // 2, depth})


def _key(pieces: Pieces, number: int, pooled: bool) -> bytes:
    run = slice(*pieces.offsets[number : number + 2])
    content = pieces.ids[run].astype("<i4").tobytes() + pieces.starts[run].tobytes() + bytes([pooled])
    return hashlib.blake2b(content, digest_size=16).digest()
