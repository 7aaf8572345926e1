"""Working memory that is kept between calls, since the first touch of fresh pages can cost more than a kernel does."""

import contextlib

import numpy as np

from torchlinear.compiler import allocating_helper
from torchlinear.kernels.cpu.batch import Array
from torchlinear.kernels.cpu.lanes import LINE_BYTES

# One buffer is kept for each thread that has worked at the same time as the others, unless it is larger than this.
_MOST_KEPT = 1 << 26
_spare: list[Array] = []


def borrow(lines: int) -> Array:
    """Return at least so many uninitialised cache lines, as bytes [lines,64]."""
    with contextlib.suppress(IndexError):
        if len(buffer := _spare.pop()) >= lines:
            return buffer
    buffer = np.empty((lines + 1) * LINE_BYTES, np.uint8)
    return buffer[-buffer.ctypes.data % LINE_BYTES :][: lines * LINE_BYTES].reshape(lines, LINE_BYTES)


def give_back(buffer: Array) -> None:
    if buffer.size <= _MOST_KEPT:
        _spare.append(buffer)


@allocating_helper
def take(lines: Array, rows: int, count: int) -> tuple[Array, Array]:
    """Cut [rows,count,L] off the front of `lines` [any,L], and return it and the rest. Too few lines raise an error."""
    return lines[: rows * count].reshape(rows, count, lines.shape[1]), lines[rows * count :]
