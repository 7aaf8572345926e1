"""Check the shapes, types and devices of what callers pass, and bring it into the packed form of the kernels."""

import functools

import torch
from torch import Tensor

from torchlinear.inference import diagnosis
from torchlinear.inference.layout import Layout
from torchlinear.kernels import ops, rows

REDUCTIONS = ("mean", "token_mean", "sum", "none")
Index = int | slice | list[int] | Tensor


def expect(name: str, value: Tensor, shape: tuple[int, ...], like: Tensor) -> None:
    """Refuse a `value` that is not a tensor of this shape on the device of `like`."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor of shape {list(shape)}, not {type(value).__name__}")
    if value.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)} to match the scores, not {list(value.shape)}")
    if value.device != like.device:
        raise ValueError(f"{name} must be on {like.device} with the scores, not on {value.device}: move it with .to()")


def floating_scores(scores: Tensor) -> None:
    """Refuse scores that are not a floating-point tensor."""
    if not isinstance(scores, Tensor) or not scores.is_floating_point():
        found = scores.dtype if isinstance(scores, Tensor) else type(scores).__name__
        raise TypeError(f"scores must be a floating-point tensor, not {found}; other inputs need an encoder")


def pack(scores: Tensor, mask: Tensor | Layout | None, num_labels: int) -> tuple[Tensor, Layout, tuple[int, ...]]:
    """Return the scores as rows, their layout, and the shape that the caller's labels have: (B,T) or (N,)."""
    floating_scores(scores)
    packed = isinstance(mask, Layout)
    sizes = tuple(scores.shape)
    shape, rest = (sizes[:1], sizes[1:]) if packed else (sizes[:2], sizes[2:])
    if rest != (num_labels,) and rest != (num_labels + 1, num_labels):
        leading = "N" if packed else "B,T"
        raise ValueError(
            f"scores must have shape [{leading},{num_labels}], or [{leading},{num_labels + 1},{num_labels}] if they "
            f"depend on the previous label, for {num_labels} labels; got {list(sizes)}"
        )
    if isinstance(mask, Layout):
        _check_layout(mask, scores)
        return scores, mask, shape
    batch, length = shape
    if mask is not None:
        expect("mask", mask, shape, scores)
        mask = (mask if mask.dtype == torch.bool else mask != 0).flatten()
    offsets = _kept_offsets(batch, length) if ops.readable(scores) else _even_offsets(batch, length, scores.device)
    return scores.flatten(0, 1), Layout(offsets, length, mask), shape


def _even_offsets(batch: int, length: int, device: torch.device) -> Tensor:
    if torch.compiler.is_exporting() or not length:  # torch 2.11 cannot size a range with a symbolic step
        return torch.arange(batch + 1, device=device) * length
    return torch.arange(0, (batch + 1) * length, length, device=device)  # one launch fewer


@functools.lru_cache(maxsize=256)
def _kept_offsets(batch: int, length: int) -> Tensor:
    """Making these takes a tenth of the time of decoding one sentence."""
    with torch.inference_mode(False):
        return _even_offsets(batch, length, torch.device("cpu"))


def _check_layout(layout: Layout, scores: Tensor) -> None:
    offsets, size = layout.offsets, scores.shape[0]
    expect("the layout's offsets", offsets, (max(offsets.numel(), 1),), scores)
    if layout.mask is not None:
        expect("the layout's mask", layout.mask, (size,), scores)
    if offsets.dtype != torch.long or (layout.mask is not None and layout.mask.dtype != torch.bool):
        raise TypeError("a layout needs int64 offsets and a bool mask; Layout.from_lengths makes one")
    # The kernels index memory by the offsets.
    if not torch.compiler.is_compiling() and layout._rows is not None:
        if layout._rows != size:
            raise ValueError(f"the layout covers rows 0 to {layout._rows}, but the scores have {size} rows")
    elif ops.readable(offsets):
        ends = offsets.numpy()
        if ends[0] != 0 or ends[-1] != size:
            raise ValueError(f"the layout covers rows {ends[0]} to {ends[-1]}, but the scores have {size} rows")
        lengths = ends[1:] - ends[:-1]
        if lengths.size and not 0 <= lengths.min() <= lengths.max() <= layout.length:
            raise ValueError(f"the layout's offsets must rise by 0 to {layout.length} (its length) at each step")
    elif not offsets.is_meta and not ops.transformed():
        lengths = offsets[1:] - offsets[:-1]
        sound = ((lengths >= 0) & (lengths <= layout.length)).all() & (offsets[0] == 0) & (offsets[-1] == size)
        torch._assert_async(sound, "the layout does not match the rows of the scores")


def label_rows(labels: Tensor, shape: tuple[int, ...], like: Tensor) -> Tensor:
    """Return labels of any integer type as int64 [N]."""
    expect("labels", labels, shape, like)
    if labels.dtype != torch.long:
        if labels.is_floating_point() or labels.is_complex() or labels.dtype == torch.bool:
            raise TypeError(f"labels must be integers, not {labels.dtype}: convert them with .long()")
        labels = labels.long()
    return labels.flatten()


def complete_rows(labels: Tensor, shape: tuple[int, ...], scores: Tensor, layout: Layout) -> Tensor:
    """Return labels [N] that must name a label at every token."""
    labels = label_rows(labels, shape, scores)
    if ops.readable(labels):
        diagnosis.check_labels(labels, rows.live_rows(labels, layout.mask), layout, scores.shape[-1])
        return labels
    return torch.where(labels == rows.IGNORE, -1, labels)  # out of range, so the kernel refuses it if it is live


def has_many_paths(labels: Tensor, shape: tuple[int, ...]) -> bool:
    """Whether `labels` hold S paths for each sequence: [B,S,T], or packed [S,N]."""
    return isinstance(labels, Tensor) and labels.dim() == len(shape) + 1


def path_rows(labels: Tensor, shape: tuple[int, ...], scores: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
    """Return S paths for each sequence as int64 [N,S], and which [B,S] stand in for a path that was all -100."""
    expected = (*shape[:-1], labels.shape[-2], shape[-1])
    live, offsets = rows.live_rows(scores, layout.mask), layout.offsets
    paths = label_rows(labels, expected, scores).view(expected).transpose(-2, -1).flatten(0, -2)
    named = rows.sum_by_sequence(((paths != rows.IGNORE) & live[:, None]).float(), offsets)
    missing = (named == 0) & (rows.live_counts(offsets, live)[:, None] > 0)
    paths = torch.where(missing[rows.owners(offsets, paths.shape[0])], 0, paths)
    if ops.readable(paths) and paths.numel():
        for extreme in paths.aminmax(dim=1):
            diagnosis.check_labels(extreme, live, layout, scores.shape[-1])
    return paths, missing


def allowed_rows(labels: Tensor, shape: tuple[int, ...], scores: Tensor, layout: Layout) -> Tensor:
    """Return bool [N,K], from bool `labels` [B,T,K], or from integers [B,T] that pin a label unless they are -100."""
    num_labels = scores.shape[-1]
    if isinstance(labels, Tensor) and (labels.dtype == torch.bool or labels.dim() > len(shape)):
        expect("the allowed labels", labels, (*shape, num_labels), scores)
        if labels.dtype != torch.bool:
            raise TypeError(f"the allowed labels must be bool, not {labels.dtype}: convert them with .bool()")
        return labels.flatten(0, -2)
    pinned = label_rows(labels, shape, scores)
    if ops.readable(pinned):
        diagnosis.check_labels(pinned, rows.live_rows(pinned, layout.mask, pinned), layout, num_labels)
    return (pinned[:, None] == rows.IGNORE) | (pinned[:, None] == torch.arange(num_labels, device=pinned.device))


def select(index: Index, layout: Layout, shape: tuple[int, ...]) -> tuple[Tensor, Layout, tuple[int, ...]]:
    """Return the rows [M] of the sequences that `index` picks, their layout, and the shape of their labels."""
    if isinstance(index, tuple):
        raise IndexError("only the sequences of a batch can be indexed; use `restrict` or a mask for tokens")
    device = layout.offsets.device
    picked = torch.arange(layout.offsets.shape[0] - 1, device=device)[index].reshape(-1)
    if len(shape) == 2:
        kept = (picked[:, None] * shape[1] + torch.arange(shape[1], device=device)).flatten()
        offsets, shape = _even_offsets(picked.shape[0], shape[1], device), (picked.shape[0], shape[1])
    else:
        lengths = layout.offsets.diff()[picked]
        offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
        moves = (layout.offsets[picked] - offsets[:-1]).repeat_interleave(lengths)
        kept, shape = torch.arange(len(moves), device=device) + moves, (len(moves),)
    return kept, Layout(offsets, layout.length, None if layout.mask is None else layout.mask[kept]), shape


def loss_weights(weights: Tensor | None, reduction: str, batch: int, like: Tensor) -> Tensor | None:
    """Check a loss's options, and return its `weights` [B] in the dtype of `like`."""
    if reduction not in REDUCTIONS:
        raise ValueError(f"reduction must be one of {', '.join(REDUCTIONS)}, not {reduction!r}")
    return None if weights is None else checked_weights("weights", weights, (batch,), like)


def checked_weights(
    name: str, weights: Tensor, shape: tuple[int, ...], like: Tensor, live: Tensor | None = None
) -> Tensor:
    """Return `weights` of this shape in the dtype of `like`, with 0 at the rows that are not `live` [N]."""
    expect(name, weights, shape, like)
    weights = weights.to(like.dtype) if live is None else torch.where(live.view(shape), weights.to(like.dtype), 0)
    if ops.readable(weights) and not (sound := weights.isfinite() & (weights >= 0)).all():
        index, value = (~sound).nonzero()[0].tolist(), weights[~sound][0].item()
        raise ValueError(f"{name} must be finite and not negative, but {name}{index} is {value}")
    return weights


def cost_rows(costs: Tensor, labels: Tensor, num_labels: int, like: Tensor) -> Tensor:
    """Return [N,K]: the cost of each label in place of the gold one, from `costs` [K] or [K,K] (gold first)."""
    shape = (num_labels,) if isinstance(costs, Tensor) and costs.dim() == 1 else (num_labels, num_labels)
    expect("costs", costs, shape, like)
    gold = labels.clamp(0, num_labels - 1)
    wrong = gold[:, None] != torch.arange(num_labels, device=like.device)
    return torch.where(wrong, costs.to(like.dtype).reshape(num_labels, -1)[gold], 0)
