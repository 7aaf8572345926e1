"""Running a transformer on sequences of any length, in overlapping windows.

A sequence longer than the limit is cut into full windows, evenly spaced, that overlap by at least a quarter. Each
window also holds the sequence's first and last piece, which are the special tokens of most encoders. A piece takes its
state from the window whose middle is nearest. The windows depend on the sequence alone, never on its batch.
"""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_USUAL_LIMIT = 512  # for encoders with relative positions, which state none
_SHORTEST_WINDOW = 4
_WINDOWS_AT_ONCE = 16  # bounds the memory of prediction


class States(NamedTuple):
    """An encoder's results. `last` is [B,T,H]; `layers` (the embeddings first) and `attentions` come on request."""

    last: Tensor
    layers: tuple[Tensor, ...] | None
    attentions: tuple[Tensor, ...] | None


def window_size(encoder: "PreTrainedModel", wanted: int | None = None) -> int:
    """Return the most pieces that `encoder` is given at once: `wanted`, or by default all that it can take."""
    limit: int = getattr(encoder.config.get_text_config(), "max_position_embeddings", None) or 0
    positions = getattr(getattr(encoder, "embeddings", None), "position_embeddings", None)
    if (padding := getattr(positions, "padding_idx", None)) is not None:
        limit -= padding + 1  # RoBERTa and its relatives count positions from there
    if wanted is None:
        return limit if limit > 0 else _USUAL_LIMIT
    if wanted < _SHORTEST_WINDOW or 0 < limit < wanted:
        most = f" and at most the encoder's {limit}" if limit > 0 else ""
        raise ValueError(f"window must be at least {_SHORTEST_WINDOW} pieces{most}, not {wanted}")
    return wanted


def encode(encoder: "PreTrainedModel", window: int, inputs: Mapping[str, object]) -> States:
    """Run `encoder` on its keyword `inputs`, whose tensors are [B,T,...], giving it `window` pieces at most."""
    given = {name: value for name, value in inputs.items() if value is not None}
    pieces = given.get("input_ids", given.get("inputs_embeds"))
    if not isinstance(pieces, Tensor) or pieces.dim() < 2:
        raise TypeError("input_ids must be a tensor [B,T]; tokenise with return_tensors='pt'")
    if pieces.shape[1] <= window:
        return _run(encoder, given)

    for name in ("position_ids", "output_attentions"):
        if given.get(name, False) is not False:
            raise ValueError(f"{name} cannot go with {pieces.shape[1]} pieces, which are cut into windows of {window}")
    mask = given.pop("attention_mask", None)
    live = mask.bool() if isinstance(mask, Tensor) else torch.ones(pieces.shape[:2], dtype=torch.bool)
    sources, filled, homes = (part.to(pieces.device) for part in _cut(live.cpu(), window))
    tensors = {name: value.flatten(0, 1) for name, value in given.items() if isinstance(value, Tensor)}
    parts = []
    for places, attended in zip(sources.split(_WINDOWS_AT_ONCE), filled.split(_WINDOWS_AT_ONCE)):
        windows = {name: value[places] for name, value in tensors.items()}
        parts.append(_run(encoder, given | windows | {"attention_mask": attended}))

    def joined(states: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(states)).flatten(0, 1)[homes]

    layers = tuple(map(joined, zip(*(part.layers or () for part in parts))))
    return States(joined([part.last for part in parts]), layers or None, None)


def _run(encoder: "PreTrainedModel", inputs: Mapping[str, object]) -> States:
    output = encoder(**inputs, return_dict=True)
    last, pooled = output[0], output.get("pooler_output")
    if pooled is not None and pooled.requires_grad:
        last = last + 0 * pooled.mean()  # DDP fails on a parameter that is not in the graph, as BERT's pooler is not
    return States(last, output.get("hidden_states"), output.get("attentions"))


def _cut(live: Tensor, window: int) -> tuple[Tensor, Tensor, Tensor]:
    """Plan the windows of a batch whose pieces are `live` [B,T].

    Returns:
        sources: [W,window], the place in the flattened batch of each piece of each window.
        filled: [W,window], the windows' attention mask.
        homes: [B,T], the place in the flattened windows from which each piece takes its state.
    """
    windows: list[np.ndarray] = []
    homes = np.zeros(live.numel(), dtype=np.int64)
    for row, flags in enumerate(live.numpy()):
        places = row * len(flags) + np.flatnonzero(flags)
        beyond = max(0, len(places) - window)
        shifts = np.linspace(0, beyond, 1 + math.ceil(beyond / ((window - 2) * 3 // 4))).round().astype(np.int64)
        ranks = np.arange(len(places))
        nearest = np.searchsorted((shifts[:-1] + shifts[1:] + window - 1) / 2, ranks)
        homes[places] = (len(windows) + nearest) * window + ranks - shifts[nearest]
        if beyond:
            windows += [np.r_[places[0], places[shift + 1 : shift + window - 1], places[-1]] for shift in shifts]
        else:  # filled with its own padding, since encoders with convolutions read past the mask
            windows.append(np.r_[places, row * len(flags) + np.flatnonzero(~flags)][:window])
    sources = torch.from_numpy(np.stack(windows))
    return sources, live.flatten()[sources].long(), torch.from_numpy(homes).view(live.shape)
