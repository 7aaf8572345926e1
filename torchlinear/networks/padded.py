"""Running a module that takes padded sentences, such as the user's. B sentences of up to T words, N words in all."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from torchlinear.models.calling import Masked, call_encoder

_INTERFACE = (
    "a module given as encoder needs `width`, the size of its vectors; `encode(words)`, which gives a tensor [T,...] "
    "or a tuple of such; and `forward(inputs, mask)`, which gives vectors [B,T,width]"
)


@dataclass(frozen=True)
class PaddedBatch:
    """The module's `inputs`, each [B,T,...] with zeros on the right, their `mask` [B,T], and its true places [N]."""

    inputs: tuple[Tensor, ...]
    mask: Tensor
    words: Tensor

    def to(self, device: torch.device | str) -> "PaddedBatch":
        """Return the batch on `device`."""
        return PaddedBatch(tuple(part.to(device) for part in self.inputs), self.mask.to(device), self.words.to(device))


class PaddedVectors(nn.Module):
    """Gives `module` the calls of `TransformerVectors`."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        for name, fits in ("width", lambda width: isinstance(width, int) and width > 0), ("encode", callable):
            if not fits(getattr(module, name, None)):
                raise TypeError(f"{type(module).__name__} has no usable `{name}`; {_INTERFACE}")
        self.module: Any = module
        self.width = cast(int, module.width)

    def collate(self, sentences: Sequence[list[str]]) -> PaddedBatch:
        """Return sentences, none of which is empty, as one batch."""
        padded = (pad_sequence(list(parts), batch_first=True) for parts in zip(*map(self._encode, sentences)))
        lengths = torch.tensor(list(map(len, sentences)))
        mask = torch.arange(int(lengths.max())) < lengths[:, None]
        return PaddedBatch(tuple(padded), mask, mask.flatten().nonzero()[:, 0])

    def forward(self, batch: PaddedBatch) -> Tensor:
        """Return [N,width]: the vector of each word."""
        return self._run(batch).flatten(0, 1).index_select(0, batch.words)

    def texts(self, batch: PaddedBatch) -> Tensor:
        """Return [B,width]: the mean vector of each sentence."""
        live = batch.mask[..., None]
        return self._run(batch).where(live, 0).sum(1) / live.sum(1)

    def _encode(self, words: list[str]) -> tuple[Tensor, ...]:
        encoded = self.module.encode(words)
        parts = encoded if isinstance(encoded, tuple) else (encoded,)
        for part in parts:
            if not isinstance(part, Tensor) or part.shape[:1] != (len(words),):
                raise self._error("encode", f"a tensor [{len(words)},...] for {len(words)} words", part)
        return tuple(part.detach() for part in parts)

    def _run(self, batch: PaddedBatch) -> Tensor:
        vectors = call_encoder(self.module, Masked(batch.inputs if batch.inputs[1:] else batch.inputs[0], batch.mask))
        if not isinstance(vectors, Tensor) or vectors.shape != (*batch.mask.shape, self.width):
            raise self._error("forward", f"a tensor {[*batch.mask.shape, self.width]}", vectors)
        return vectors

    def _error(self, method: str, expected: str, found: object) -> TypeError:
        got = list(found.shape) if isinstance(found, Tensor) else f"a {type(found).__name__}"
        return TypeError(f"{type(self.module).__name__}.{method} must give {expected}, got {got}; {_INTERFACE}")
