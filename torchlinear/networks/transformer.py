"""A pretrained transformer as a module from word pieces to one vector a word, or one a text."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from torchlinear.networks import windows
from torchlinear.networks.pieces import PieceBatch

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class TransformerVectors(nn.Module):
    """The states of an encoder's chosen layers, side by side, in float32 or wider.

    Args:
        encoder: a transformers model with no head.
        layers: 0 is the embeddings, 1 the first layer, and -1 the last.
        window: the most pieces that the encoder sees at once; by default, its limit.

    Attributes:
        width: the size of a vector.
    """

    def __init__(self, encoder: "PreTrainedModel", layers: Sequence[int] = (-1,), window: int | None = None) -> None:
        super().__init__()
        config = encoder.config.get_text_config()
        depth = config.num_hidden_layers
        if not layers or not all(-depth - 1 <= layer <= depth for layer in layers):
            raise ValueError(f"layers must be some of 0 to {depth}, or -1 for the last, not {list(layers)}")
        self.encoder = encoder
        self.layers = tuple(-1 if layer == depth else layer for layer in layers)
        self.window = windows.window_size(encoder, window)
        self.width: int = config.hidden_size * len(layers)
        self.train(encoder.training)

    def forward(self, batch: PieceBatch) -> Tensor:
        """Return [N,width]: the state of each word's first piece, in the layout `batch.offsets`."""
        return _widened(torch.cat([layer.flatten(0, 1).index_select(0, batch.words) for layer in self._run(batch)], 1))

    def texts(self, batch: PieceBatch) -> Tensor:
        """Return [B,width]: the mean state of each sequence's pieces, special tokens included."""
        live = batch.mask.bool()[..., None]
        sums = [_widened(layer).where(live, 0).sum(1) for layer in self._run(batch)]
        return torch.cat(sums, 1) / live.sum(1).clamp(min=1)

    def _run(self, batch: PieceBatch) -> list[Tensor]:
        inner = any(layer != -1 for layer in self.layers)
        inputs = {"input_ids": batch.ids, "attention_mask": batch.mask, "output_hidden_states": inner}
        states = windows.encode(self.encoder, self.window, inputs)
        return [states.last if layer == -1 else (states.layers or ())[layer] for layer in self.layers]


def _widened(states: Tensor) -> Tensor:
    return states.to(torch.promote_types(states.dtype, torch.float32))
