"""Rows of named attributes, held as compressed sparse rows."""

import copy
import math
import mmap
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from torchlinear.kernels.rows import owners

MAX_INDEX = 2**31 - 1
_LARGE_VALUE = 64


class SparseFeatures:
    """N rows (tokens or examples), each a few attributes with values: the input of `SparseLinear`.

    The arrays are checked here, once, and must not be changed afterwards. int64 offsets, int32 indices and float32 or
    float64 values are used as they are, memory-mapped ones too. To speed up training, the rows may keep a rearranged
    copy about twice their size, unless `indices` is a memory-mapped numpy array.

    Args:
        offsets: [N+1], from 0 to E. Row n is the entries `offsets[n]` to `offsets[n+1]`, and may be empty.
        indices: [E], each entry's attribute. One that occurs twice in a row counts twice.
        values: [E], finite. None means that all are 1.
        num_attributes: how many attributes there are.
        shape: folds the rows, such as (B, T) for a padded batch. The default is (N,).
    """

    _has_large_values = False

    def __init__(
        self,
        offsets: Tensor | ArrayLike,
        indices: Tensor | ArrayLike,
        values: Tensor | ArrayLike | None = None,
        *,
        num_attributes: int,
        shape: Sequence[int] | None = None,
    ) -> None:
        if not 0 <= num_attributes <= MAX_INDEX:
            raise ValueError(f"num_attributes must be from 0 to {MAX_INDEX}, got {num_attributes}")
        self._memo: dict[str, Any] | None = None if _is_mapped(indices) else {}
        offsets, indices = integer_tensor(offsets, "offsets"), integer_tensor(indices, "indices")
        values = None if values is None else _shared_tensor(values)
        _check_rows(offsets, indices, values, num_attributes)
        if values is not None and len(values):
            self._has_large_values = _largest_value(offsets, indices, values) > _LARGE_VALUE
        if values is not None and values.dtype != torch.float64:
            values = values.float()
        self.offsets = offsets.long().contiguous()
        self.indices = indices.int().contiguous()
        self.values = None if values is None else values.contiguous()
        self.num_attributes = int(num_attributes)
        self.shape = (self.num_rows,) if shape is None else tuple(shape)
        if not self.shape or min(self.shape) < 0 or math.prod(self.shape) != self.num_rows:
            raise ValueError(f"shape {self.shape} must hold exactly the {self.num_rows} rows that offsets describes")

    @property
    def num_rows(self) -> int:
        """N, however the rows are folded."""
        return self.offsets.shape[0] - 1

    @property
    def device(self) -> torch.device:
        """Where the arrays are."""
        return self.offsets.device

    def to(self, device: torch.device | str, *, non_blocking: bool = False) -> "SparseFeatures":
        """Return these rows on a device."""
        offsets = self.offsets.to(device=device, non_blocking=non_blocking)
        if offsets is self.offsets:
            return self
        indices = self.indices.to(device, non_blocking=non_blocking)
        values = None if self.values is None else self.values.to(device, non_blocking=non_blocking)
        return self._with_rows(offsets, indices, values, self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: slice | Tensor | ArrayLike) -> "SparseFeatures":
        """Select along the first axis by a slice, which shares memory, or by a list of positions."""
        inner = math.prod(self.shape[1:])
        if isinstance(key, slice) and key.step in (None, 1):
            start, stop, _ = key.indices(len(self))
            stop = max(start, stop)
            offsets = self.offsets[start * inner : stop * inner + 1]
            entries: slice | Tensor = slice(int(offsets[0]), int(offsets[-1]))
            offsets, count = offsets - offsets[0], stop - start
        else:
            rows = torch.arange(self.num_rows, device=self.device).view(len(self), inner)
            rows = rows[key if isinstance(key, slice) else _positions(key)].view(-1, inner)
            count, rows = len(rows), rows.view(-1)
            starts = self.offsets[rows]
            lengths = self.offsets[rows + 1] - starts
            offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
            entries = (starts - offsets[:-1]).repeat_interleave(lengths)
            entries += torch.arange(len(entries), device=self.device)
        values = None if self.values is None else self.values[entries]
        return self._with_rows(offsets, self.indices[entries], values, (count, *self.shape[1:]))

    def to_dense(self) -> Tensor:
        """Return the matrix [*shape, num_attributes]."""
        values = torch.ones(len(self.indices), device=self.device) if self.values is None else self.values
        matrix = values.new_zeros(self.num_rows, self.num_attributes)
        matrix.index_put_((owners(self.offsets, len(self.indices)), self.indices.long()), values, accumulate=True)
        return matrix.view(*self.shape, self.num_attributes)

    def __repr__(self) -> str:
        return f"SparseFeatures(shape={self.shape}, entries={len(self.indices)}, num_attributes={self.num_attributes})"

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_memo": None if self._memo is None else {}}

    def _with_rows(
        self, offsets: Tensor, indices: Tensor, values: Tensor | None, shape: tuple[int, ...]
    ) -> "SparseFeatures":
        """Rows taken from checked ones need no second check."""
        result = copy.copy(self)
        result.offsets, result.indices, result.values, result.shape = offsets, indices, values, shape
        return result


def integer_tensor(array: Tensor | ArrayLike, name: str) -> Tensor:
    """Return the array as an int32 or int64 tensor, without a copy if it is one already."""
    tensor = _shared_tensor(array)
    if tensor.dtype in (torch.int32, torch.int64):
        return tensor
    if tensor.numel() and (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool):
        raise TypeError(f"{name} must be integers, got {tensor.dtype}")
    return tensor.long()


def _is_mapped(array: object) -> bool:
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array.obj if isinstance(array, memoryview) else array, mmap.mmap)


def _positions(key: Tensor | ArrayLike) -> Tensor:
    positions = _shared_tensor(key)
    if positions.dim() != 1:
        raise TypeError(f"SparseFeatures takes a slice or a list of positions, got {key!r}; for one row use [n:n+1]")
    return positions if positions.dtype == torch.bool else integer_tensor(positions, "positions")


def _shared_tensor(array: Any) -> Tensor:
    if isinstance(array, Tensor):
        return array
    array = np.asarray(array, order="C")
    if array.flags.writeable:
        return torch.from_numpy(array)
    with warnings.catch_warnings():
        # torch has no read-only tensors and warns of that, but these are never written.
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array)


def _check_rows(offsets: Tensor, indices: Tensor, values: Tensor | None, num_attributes: int) -> None:
    if offsets.dim() != 1 or indices.dim() != 1 or offsets.shape[0] == 0:
        raise ValueError(f"expected offsets [N+1] and indices [E], got {list(offsets.shape)} and {list(indices.shape)}")
    if values is not None and values.shape != indices.shape:
        raise ValueError(f"values must have the shape of indices, {list(indices.shape)}, got {list(values.shape)}")
    if values is not None and (values.requires_grad or values.is_complex()):
        raise ValueError("values must be real constants; for learned inputs add a dense encoder with Sum")
    if indices.device != offsets.device or (values is not None and values.device != offsets.device):
        raise ValueError("offsets, indices and values must be on one device")

    # numpy's calls cost a fraction of torch's, which matters when one sentence is tagged at a time.
    bounds, attributes = offsets.numpy(force=True), indices.numpy(force=True)
    if bounds[0] != 0 or bounds[-1] != len(attributes):
        raise ValueError(f"offsets must run from 0 to the {len(attributes)} indices, got {bounds[0]} to {bounds[-1]}")
    falls = bounds[1:] < bounds[:-1]
    if falls.any():
        row = falls.argmax()
        raise ValueError(f"offsets must not decrease, but row {row} runs from {bounds[row]} to {bounds[row + 1]}")
    if len(attributes) == 0:
        return
    # Read as unsigned, a negative index is a huge one, so one pass finds both faults.
    unsigned = attributes.view(f"u{attributes.itemsize}")
    if unsigned.max() >= num_attributes:
        entry = (unsigned >= num_attributes).argmax()
        row = bounds.searchsorted(entry, side="right") - 1
        raise ValueError(f"row {row} has attribute {attributes[entry]}, but there are {num_attributes} attributes")


def _largest_value(offsets: Tensor, indices: Tensor, values: Tensor) -> float:
    """The largest absolute value. All must be finite."""
    least, most = map(float, torch.aminmax(values))
    if not (math.isfinite(least) and math.isfinite(most)):
        entry = int(values.isfinite().numpy(force=True).argmin())
        row = offsets.numpy(force=True).searchsorted(entry, side="right") - 1
        raise ValueError(f"values must be finite, but attribute {int(indices[entry])} of row {row} is {values[entry]}")
    return max(-least, most)
