"""The one form of a batch that solvers see, and the size and checksum of a pass over such batches."""

import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchlinear.inference.layout import Layout
from torchlinear.kernels.rows import IGNORE
from torchlinear.models.calling import mask_arguments, signature_of
from torchlinear.models.sparse_features import SparseFeatures

LabelSets = Mapping[str, Tensor] | Sequence[Tensor]


@dataclass(frozen=True)
class Batch:
    """One batch. `batch_forms.as_batch` makes it from what a user has.

    Attributes:
        inputs: what the model takes. For a model whose `forward` returns the loss, all its arguments by name.
        labels: [B], [B,T] or [N]; if partial or soft, [...,K]. Of several label sets, the first.
        mask: a tensor, a `Layout` or None.
        weights: [B], or None.
        label_sets: all the label sets, if there are several.
        options: further keyword arguments of the model's `loss`.
        words: a list of strings for each sequence, to show in examples.
        for_classifier: whether real-valued labels [B,K] are soft targets, and not a number for each token.
    """

    inputs: Any
    labels: Tensor
    mask: Any = None
    weights: Tensor | None = None
    label_sets: LabelSets | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    words: Sequence[Sequence[str]] | None = None
    for_classifier: bool = False

    def __iter__(self) -> Iterator[Any]:
        return iter((self.inputs, self.labels, self.mask, self.weights))

    def to(self, device: torch.device) -> "Batch":
        """This batch on `device`."""
        parts = (*self, self.label_sets, self.options)
        return Batch(*_move(parts, device), words=self.words, for_classifier=self.for_classifier)  # type: ignore[misc]

    def loss(self, model: nn.Module, reduction: str = "sum") -> Tensor:
        """The model's loss, summed or for each sequence. A `forward` gives only the sum."""
        if not has_loss_method(model):
            return self.summed_loss(model(**self.inputs))
        function: Any = model.loss
        labels = self.labels if self.label_sets is None else self.label_sets
        weights = {} if self.weights is None else {"weights": self.weights}
        mask = self.mask_argument(function, 2, self.mask)
        loss: Tensor = function(self.inputs, labels, *mask, reduction=reduction, **weights, **self.options)
        return loss

    def summed_loss(self, output: Any) -> Tensor:
        """The sum behind the loss in a `forward`'s output, which is taken to be a mean over the labels."""
        loss = output[0] if isinstance(output, tuple | list) else getattr(output, "loss", output)
        loss = loss.get("loss") if isinstance(loss, Mapping) else loss
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"a tensor {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise TypeError(
                f"the model has no loss method, so its forward must return a loss, but it gave {found} for the "
                f"arguments {', '.join(self.inputs)}; pass labels, or {WRAP_IT}"
            )
        count = self.tokens_by_sequence().sum().to(loss.device)
        # The mean over no labels is NaN.
        return torch.where(count > 0, loss.reshape(()).to(torch.promote_types(loss.dtype, torch.float32)) * count, 0)

    def mask_argument(self, function: Any, position: int, mask: Any) -> tuple[Any, ...]:
        """`mask` as the argument of `function` at `position`; nothing, if it is None and may be left out."""
        signature = signature_of(function)
        name = signature.positional[position] if position < len(signature.positional) else "reduction"
        if mask is None:
            if name not in signature.required or name == "reduction":
                return ()
            mask = self.live() if self.live().dim() > 1 else None
        if name == "lengths" and isinstance(mask, Tensor) and mask.dim() == 2:
            return tuple(mask_arguments([name], mask).values())
        return (mask,)

    def by_label_set(self) -> dict[str, "Batch"]:
        """A batch for each label set, by its name or number. The only set of a plain batch is named ""."""
        if self.label_sets is None:
            return {"": self}
        return {name: replace(self, labels=labels, label_sets=None) for name, labels in named(self.label_sets).items()}

    def live(self) -> Tensor:
        """Which labels count: bool [B], [B,T] or [N]."""
        labels = self.labels
        mask = self.mask if isinstance(self.mask, Tensor) else getattr(self.mask, "mask", None)
        soft = labels.is_floating_point() and (labels.dim() > 2 or self.for_classifier or isinstance(self.mask, Layout))
        if labels.dim() > 1 and (soft or labels.dtype == torch.bool):
            live = labels.new_ones(labels.shape[:-1], dtype=torch.bool)
        else:
            live = labels != IGNORE
        # A classifier's mask is [B,K] and marks candidates, not positions.
        return live & (mask != 0) if mask is not None and mask.shape == live.shape else live

    def mask_for_decoding(self) -> Any:
        """The mask under which decoding sees the chain that the loss sees: without the positions labelled -100."""
        if self.label_sets is not None or bool((self.labels != IGNORE).all()):
            return self.mask
        if isinstance(self.mask, Layout):
            return replace(self.mask, mask=self.live())
        return self.mask if self.labels.dim() == 1 else self.live()

    def tokens_by_sequence(self) -> Tensor:
        """The number of live labels in each sequence, in the label set that has the most: [B]."""
        if self.label_sets is not None:
            return torch.stack([batch.tokens_by_sequence() for batch in self.by_label_set().values()]).amax(0)
        live = self.live()
        if isinstance(self.mask, Layout):
            return nn.functional.pad(live.flatten().cumsum(0), (1, 0))[self.mask.offsets].diff()
        return live.flatten(1).sum(1) if live.dim() > 1 else live.long()


WRAP_IT = "wrap a bare network as LogLinear(num_labels, encoder=network) or CRF(num_labels, encoder=network)"


def has_loss_method(model: nn.Module) -> bool:
    """Whether the model has a `loss` to call. A criterion such as `self.loss = nn.CrossEntropyLoss()` is not one."""
    loss = getattr(model, "loss", None)
    return callable(loss) and not type(loss).__module__.startswith("torch.nn")


def named(sets: LabelSets) -> dict[str, Tensor]:
    """Label sets by name, or by number if they have no names."""
    return {str(name): labels for name, labels in (sets.items() if isinstance(sets, Mapping) else enumerate(sets))}


def _move(value: Any, device: torch.device) -> Any:
    if isinstance(value, Tensor | SparseFeatures):
        # A plain copy would wait for the device to finish the last step. On Apple's GPUs only that one is safe.
        return value.to(device, non_blocking=device.type not in ("cpu", "mps"))
    if isinstance(value, Layout):
        return replace(value, offsets=_move(value.offsets, device), mask=_move(value.mask, device))
    if hasattr(value, "to"):
        return value.to(device)
    if isinstance(value, Mapping):
        # pack_padded_sequence takes lengths only on the CPU.
        return {key: part if key == "lengths" else _move(part, device) for key, part in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*(_move(part, device) for part in value))
    if isinstance(value, tuple | list):
        return type(value)(_move(part, device) for part in value)
    return value


@dataclass
class DataSize:
    """How much data has been read, and a checksum that tells it from other data."""

    batches: int = 0
    sequences: int = 0
    tokens: int = 0
    weight: float = 0.0
    """The summed weights of the sequences that are not empty."""
    checksum: int = 0

    def add(self, batch: Batch, *, checksum: bool) -> None:
        """Count one more batch."""
        tokens = batch.tokens_by_sequence().cpu()
        counted = tokens > 0
        if batch.weights is None:
            self.weight += int(counted.sum())
        elif (weights := torch.as_tensor(batch.weights)).shape == tokens.shape:
            self.weight += float(weights.cpu().double()[counted].sum())
        else:
            raise ValueError(
                f"the weights of batch {self.batches} must have one entry for each of its {len(tokens)} "
                f"sequences, got shape {list(weights.shape)}"
            )
        self.batches += 1
        self.sequences += len(tokens)
        self.tokens += int(tokens.sum())
        if checksum:
            parts = (*batch, batch.label_sets or (), batch.options)
            self.checksum = checksum_of(parts, self.checksum)

    @classmethod
    def summed(cls, sizes: Iterable["DataSize"]) -> "DataSize":
        """The size of several shares of the data together."""
        return cls(*map(sum, zip(*(vars(size).values() for size in sizes))))


def checksum_of(value: object, running: int, depth: int = 0) -> int:
    """CRC-32 of the numbers and strings in `value`. Of an object it reads the public attributes, not the caches."""
    if isinstance(value, Tensor):
        if value.layout != torch.strided:
            sparse = value.to_sparse_coo().coalesce()
            return checksum_of((sparse.indices(), sparse.values()), running, depth)
        return zlib.crc32(value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data, running)
    if isinstance(value, np.ndarray):
        return (
            checksum_of(value.tolist(), running, depth)
            if value.dtype.hasobject
            else zlib.crc32(value.tobytes(), running)
        )
    if value is None or isinstance(value, str | bytes | int | float):
        return zlib.crc32(ascii(value).encode(), running)
    parts: Iterable[object] = ()
    if isinstance(value, Mapping):
        parts = value.items()
    elif isinstance(value, tuple | list):
        parts = value
    elif depth < 4:
        kind = type(value)
        names = [*getattr(value, "__dict__", ()), *getattr(kind, "__slots__", ())]
        # A name that the class defines as a cached property is in __dict__ only after its first use.
        parts = [
            getattr(value, name) for name in names if name[0] != "_" and not hasattr(getattr(kind, name, 0), "func")
        ]
        depth += 1
    for part in parts:
        running = checksum_of(part, running, depth)
    return running
