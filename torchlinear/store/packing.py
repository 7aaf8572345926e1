"""Compressing a model's arrays without loss, so that they are quick to restore.

Integers that never fall are replaced by their differences, and all integers are narrowed to the fewest bytes that hold
them. The first bytes of all the numbers are then written together, then the second bytes, and so on, which puts similar
bytes side by side. Zstandard compresses the result.
"""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from torchlinear.store.description import Arrays

SUFFIX = ".zst"
# No array may unpack to more than this many times its size in the file. One that would is padded.
MAX_RATIO = 256
_LEAST_BYTES = 1 << 10
_SAMPLE = 1 << 16
_WORTHWHILE = 0.75

_Type = Literal[
    "bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64", "float16", "float32", "float64"
]


class Packing(msgspec.Struct, frozen=True):
    """How to restore one array from the numbers of type `stored` that were compressed."""

    dtype: _Type
    shape: list[Annotated[int, msgspec.Meta(ge=0)]]
    stored: _Type
    differences: bool


def pack(arrays: Arrays) -> tuple[Arrays, dict[str, Packing]]:
    """The arrays as they go in the file, and how each of those that gain by it was packed."""
    written, packings = {}, {}
    for name, array in sorted(arrays.items()):
        if _gains(array):
            written[name + SUFFIX], packings[name] = _packed(array)
        else:
            written[name] = array
    return written, packings


def unpack(written: Arrays, packings: Mapping[str, Packing]) -> Arrays:
    """The arrays that were given to `pack`, or a ValueError."""
    arrays = dict(written)
    for name, packing in packings.items():
        arrays[name] = _unpacked(name, arrays.pop(name + SUFFIX), packing)
    return arrays


def _gains(array: NDArray[Any]) -> bool:
    """A network's weights hardly shrink, and a sample shows that in less time than the whole."""
    if array.nbytes < _LEAST_BYTES:
        return False
    sample = array.reshape(-1)[max(0, array.size - _SAMPLE) // 2 :][:_SAMPLE]
    return len(_packed(sample)[0]) < _WORTHWHILE * sample.nbytes


def _packed(array: NDArray[Any]) -> tuple[NDArray[np.uint8], Packing]:
    import zstandard

    numbers, differences = np.ascontiguousarray(array).reshape(-1), False
    if array.dtype.kind == "i" and numbers.min() >= 0:
        if differences := bool((numbers[1:] >= numbers[:-1]).all()):
            numbers = np.diff(numbers, prepend=array.dtype.type(0))
        numbers = numbers.astype(np.min_scalar_type(numbers.max()))
    planes = np.ascontiguousarray(numbers.view(np.uint8).reshape(-1, numbers.itemsize).T).reshape(-1)
    content = zstandard.compress(planes.data, 3).ljust(-(-array.nbytes // MAX_RATIO), b"\0")
    types: Any = array.dtype.name, numbers.dtype.name
    return np.frombuffer(content, np.uint8), Packing(types[0], list(array.shape), types[1], differences)


def _unpacked(name: str, content: NDArray[Any], packing: Packing) -> NDArray[Any]:
    import zstandard

    count, dtype, stored = math.prod(packing.shape), np.dtype(packing.dtype), np.dtype(packing.stored)
    if count * max(dtype.itemsize, stored.itemsize) > MAX_RATIO * content.nbytes:
        raise ValueError(f"the array {name!r} claims {count:,} numbers, more than it holds")
    if (dtype != stored or packing.differences) and (dtype.kind, stored.kind) != ("i", "u"):
        raise ValueError(f"the array {name!r} cannot be {dtype} stored as {stored}")
    planes = np.empty((stored.itemsize, count), np.uint8)
    try:
        size = zstandard.ZstdDecompressor().stream_reader(content.tobytes()).readinto(planes.reshape(-1).data)
    except zstandard.ZstdError as error:
        raise ValueError(f"the array {name!r} cannot be unpacked ({error})") from None
    if size != planes.size:
        raise ValueError(f"the array {name!r} unpacks to {size:,} bytes, not {planes.size:,}")
    numbers = (planes[0] if len(planes) == 1 else np.stack(list(planes), axis=1)).view(stored).reshape(-1)
    numbers = numbers.astype(dtype, copy=False)
    return (np.cumsum(numbers, out=numbers) if packing.differences else numbers).reshape(packing.shape)
