"""The functions of kernels/vector_reference.py for long float32 vectors on the CPU, each as one pass over memory.

Memory bandwidth is the limit. So the history is kept as bfloat16, which costs no iterations, and each kernel works in
blocks that stay in the cache while all the rows of the history go by. Sums are float32 within a block and
float64 across blocks.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchlinear.compiler import helper, jit_reordering
from torchlinear.kernels.cpu.threads import run_parts, split_evenly
from torchlinear.kernels.vector_reference import DECAY, TINY

Array = NDArray[Any]
_BLOCK = 8192
_ZERO = np.float32(0)


def history_dtype(weights: Tensor) -> torch.dtype:
    """See the reference, here and below."""
    return torch.bfloat16


def move(
    weights: Tensor, direction: Tensor, slope: Tensor, trial: Tensor, size: float, penalized: int, orthant: bool
) -> Tensor:
    return _run(_move, 3, weights, direction, slope, trial, np.float32(size), penalized, orthant)


def penalize(weights: Tensor, gradient: Tensor, slope: Tensor, penalized: int, l1: float, l2: float) -> Tensor:
    return _run(
        _penalize, 1, weights, gradient, slope, penalized, np.float32(l1), np.float32(l2), slope is not gradient
    )


def remember(
    weights: Tensor,
    trial: Tensor,
    gradient: Tensor,
    trial_gradient: Tensor,
    slope: Tensor,
    steps: Tensor,
    changes: Tensor,
    slot: int,
) -> Tensor:
    arguments = weights, trial, gradient, trial_gradient, slope, steps, changes, slot
    return _run(_remember, 2 * len(steps), *arguments).view(2, -1)


def precondition(
    slope: Tensor,
    steps: Tensor,
    changes: Tensor,
    amounts: Tensor,
    squares: Tensor,
    direction: Tensor,
    slot: int,
    share: float,
    knee: float,
) -> Tensor:
    arguments = slope, steps, changes, amounts.float(), squares, direction, slot, np.float32(share), knee
    return _run(_precondition, len(steps) + 1, *arguments)


def descend(
    weights: Tensor, slope: Tensor, steps: Tensor, amounts: Tensor, direction: Tensor, penalized: int, orthant: bool
) -> None:
    _run(_descend, 0, weights, slope, steps, amounts.float(), direction, penalized if orthant else 0)


def _run(kernel: Any, num_sums: int, *arguments: Any) -> Tensor:
    arrays = [
        (value.view(torch.uint16) if value.dtype == torch.bfloat16 else value).numpy()
        if isinstance(value, Tensor)
        else value
        for value in arguments
    ]
    bounds = split_evenly(len(arrays[0]), len(arrays[0]) * (1 + num_sums / 16))
    # The padding keeps each thread's sums on cache lines of its own.
    sums = np.zeros((len(bounds) - 1, num_sums + 8))
    run_parts(kernel, bounds, sums, *arrays)
    return torch.from_numpy(sums.sum(0)[:num_sums])


@helper
def _widen(half: Any) -> Any:
    return np.uint32(np.uint32(half) << np.uint32(16)).view(np.float32)


@helper
def _narrow(value: Any) -> Any:
    """Round a float32 to the nearest bfloat16."""
    return np.uint16((np.float32(value).view(np.uint32) + np.uint32(0x8000)) >> np.uint32(16))


@helper
def _block(first: int, stop: int) -> Any:
    """Unsigned indices spare Numba the test for a negative one, which would stop a loop from vectorising."""
    return range(np.uint64(first), np.uint64(max(first, min(first + _BLOCK, stop))))


@helper
def _add_products(sums: Array, history: Array, first: int, vector: Array) -> None:
    """sums += history[:, first:] @ vector. Reading four rows side by side keeps the memory bus twice as busy."""
    last = len(history) - 1
    for row in range(0, len(history), 4):
        a, b = history[row, first:], history[min(row + 1, last), first:]
        c, d = history[min(row + 2, last), first:], history[min(row + 3, last), first:]
        with_a = with_b = with_c = with_d = _ZERO
        for i in range(len(vector)):
            with_a += _widen(a[i]) * vector[i]
            with_b += _widen(b[i]) * vector[i]
            with_c += _widen(c[i]) * vector[i]
            with_d += _widen(d[i]) * vector[i]
        for offset in range(min(4, len(history) - row)):
            sums[row + offset] += (with_a, with_b, with_c, with_d)[offset]


@helper
def _subtract_rows(vector: Array, amounts: Array, history: Array, first: int) -> None:
    """vector -= amounts @ history[:, first:], four rows at a time too."""
    whole = len(history) // 4 * 4
    for row in range(0, whole, 4):
        a, b, c, d = history[row, first:], history[row + 1, first:], history[row + 2, first:], history[row + 3, first:]
        of_a, of_b, of_c, of_d = amounts[row], amounts[row + 1], amounts[row + 2], amounts[row + 3]
        for i in range(len(vector)):
            vector[i] -= of_a * _widen(a[i]) + of_b * _widen(b[i]) + of_c * _widen(c[i]) + of_d * _widen(d[i])
    for row in range(whole, len(history)):
        a, of_a = history[row, first:], amounts[row]
        for i in range(len(vector)):
            vector[i] -= of_a * _widen(a[i])


@jit_reordering
def _move(
    part: int,
    start: int,
    stop: int,
    sums: Array,
    weights: Array,
    direction: Array,
    slope: Array,
    trial: Array,
    size: np.float32,
    penalized: int,
    orthant: bool,
) -> None:
    for first in range(start, stop, _BLOCK):
        absolute = square = gain = _ZERO
        for i in _block(first, min(stop, penalized)):
            value = weights[i] + size * direction[i]
            crossed = ((value < 0) & (weights[i] > 0)) | ((value > 0) & (weights[i] < 0))
            trial[i] = value = _ZERO if orthant & crossed else value
            absolute += abs(value)
            square += value * value
        for i in _block(max(first, penalized), min(stop, first + _BLOCK)):
            trial[i] = weights[i] + size * direction[i]
        for i in _block(first, stop):
            gain += slope[i] * (trial[i] - weights[i])
        sums[part, 0] += absolute
        sums[part, 1] += square
        sums[part, 2] += gain


@jit_reordering
def _penalize(
    part: int,
    start: int,
    stop: int,
    sums: Array,
    weights: Array,
    gradient: Array,
    slope: Array,
    penalized: int,
    l1: np.float32,
    l2: np.float32,
    separate: bool,
) -> None:
    for first in range(start, stop, _BLOCK):
        for i in _block(first, min(stop, penalized)):
            gradient[i] += (l2 + l2) * weights[i]
        if separate:
            for i in _block(first, min(stop, penalized)):
                smooth, weight = gradient[i], weights[i]
                at_zero = -min(max(smooth, -l1), l1)
                slope[i] = smooth + (l1 if weight > 0 else -l1 if weight < 0 else at_zero)
            for i in _block(max(first, penalized), min(stop, first + _BLOCK)):
                slope[i] = gradient[i]
        square = _ZERO
        for i in _block(first, stop):
            square += slope[i] * slope[i]
        sums[part, 0] += square


@jit_reordering
def _remember(
    part: int,
    start: int,
    stop: int,
    sums: Array,
    weights: Array,
    trial: Array,
    gradient: Array,
    trial_gradient: Array,
    slope: Array,
    steps: Array,
    changes: Array,
    slot: int,
) -> None:
    change = np.empty(_BLOCK, np.float32)
    for first in range(start, stop, _BLOCK):
        for i in _block(first, stop):
            steps[slot, i] = _narrow(trial[i] - weights[i])
            changes[slot, i] = _narrow(trial_gradient[i] - gradient[i] if trial[i] != weights[i] else _ZERO)
        stored = changes[slot, first : min(first + _BLOCK, stop)]
        for j in range(len(stored)):
            change[j] = _widen(stored[j])
        _add_products(sums[part], steps, first, change[: len(stored)])
        _add_products(sums[part, len(steps) :], steps, first, slope[first : first + len(stored)])


@jit_reordering
def _precondition(
    part: int,
    start: int,
    stop: int,
    sums: Array,
    slope: Array,
    steps: Array,
    changes: Array,
    amounts: Array,
    squares: Array,
    direction: Array,
    slot: int,
    share: np.float32,
    knee: float,
) -> None:
    decay, tiny, beyond = np.float32(DECAY), np.float32(TINY), np.float32(knee**-0.5)
    for first in range(start, stop, _BLOCK):
        for i in _block(first, stop):
            direction[i] = slope[i]
        block = direction[first : min(first + _BLOCK, stop)]
        _subtract_rows(block, amounts, changes, first)
        curvature = _ZERO
        for i in _block(first, stop):
            step, change = _widen(steps[slot, i]), _widen(changes[slot, i])
            squares[0, i] = moved = decay * squares[0, i] + tiny + share * step * step
            squares[1, i] = changed = decay * squares[1, i] + tiny + share * change * change
            estimate = np.sqrt(changed) / np.sqrt(moved)
            scale = np.float32(1) / max(np.sqrt(estimate), estimate * beyond)
            direction[i] *= scale
            curvature += change * change * scale
        sums[part, len(changes)] += curvature
        _add_products(sums[part], changes, first, block)


@jit_reordering
def _descend(
    part: int,
    start: int,
    stop: int,
    sums: Array,
    weights: Array,
    slope: Array,
    steps: Array,
    amounts: Array,
    direction: Array,
    constrained: int,
) -> None:
    scale = -amounts[len(steps)]
    for first in range(start, stop, _BLOCK):
        for i in _block(first, stop):
            direction[i] *= scale
        _subtract_rows(direction[first : min(first + _BLOCK, stop)], amounts, steps, first)
        for i in _block(first, min(stop, constrained)):
            downhill = ((direction[i] > 0) & (slope[i] < 0)) | ((direction[i] < 0) & (slope[i] > 0))
            direction[i] = direction[i] if downhill | (weights[i] != 0) else _ZERO
