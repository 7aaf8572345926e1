"""Forward and backward messages and their gradient, in log space. Arguments and results are those of `reference`.

A history is the last one or two labels as one number, and so a row of the transitions flattened to [H,K+1]. An edge
adds a label to a history. Forwards, an edge carries weight from its history to the next one; backwards, the other way.
"""

import math

import numpy as np
import torch
from torch import Tensor

from torchlinear.compiler import helper, jit
from torchlinear.kernels.cpu.batch import Array
from torchlinear.kernels.rows import live_rows


def messages(
    scores: Tensor, transitions: Tensor, offsets: Tensor, mask: Tensor | None, length: int, backwards: bool
) -> Tensor:
    """Return the messages [N,*state]."""
    result = transitions.new_zeros(len(scores), *transitions.shape[1:])
    _send(*_arrays(scores, transitions, offsets, mask), backwards, result.flatten(1).numpy())
    return result


def messages_backward(
    scores: Tensor,
    transitions: Tensor,
    offsets: Tensor,
    mask: Tensor | None,
    length: int,
    backwards: bool,
    result: Tensor,
    gradient: Tensor,
) -> tuple[Tensor, Tensor]:
    """Carry the `gradient` of the messages `result` back to the scores and the transitions."""
    arrays = _arrays(scores, transitions, offsets, mask)
    by_row, by_table = np.zeros_like(arrays[0]), np.zeros(arrays[1].shape)
    _send_back(
        *arrays, backwards, *(part.flatten(1).numpy(force=True) for part in (result, gradient)), by_row, by_table
    )
    return torch.from_numpy(by_row).view(scores.shape), torch.from_numpy(by_table).view_as(transitions).to(scores.dtype)


def _arrays(
    scores: Tensor, transitions: Tensor, offsets: Tensor, mask: Tensor | None
) -> tuple[Array, Array, Array, Array]:
    """Return scores [N,1 or K+1,K], the table [H,K+1], the live rows, and where each sequence starts among those."""
    values = np.ascontiguousarray((scores if scores.dim() == 3 else scores[:, None]).numpy(force=True))
    rows = np.flatnonzero(live_rows(scores, mask).numpy())
    return values, transitions.flatten(0, -2).numpy(force=True), rows, np.searchsorted(rows, offsets.numpy())


@helper
def _successors(table: Array, history: int) -> int:
    """The history that label 0 leads to; those of the other labels follow it."""
    span: int = table.shape[1]
    return history % span * span if len(table) > span else 0


@helper
def _step(scores: Array, table: Array, backwards: bool, message: Array, edges: Array, tops: Array, sums: Array) -> None:
    """Weigh the `edges` [H,K] of one token. Those that meet at a history weigh exp(tops) * sums together."""
    peak = -math.inf
    for previous in range(len(scores)):
        for label in range(scores.shape[1]):
            peak = max(peak, np.float64(scores[previous, label]))
    peak = 0.0 if peak == -math.inf else peak
    for history in range(len(table)):
        tops[history], sums[history] = -math.inf, 0.0
    for history in range(len(table)):
        first, previous = _successors(table, history), history % len(scores)
        for label in range(scores.shape[1]):
            source, target = (first + label, history) if backwards else (history, first + label)
            edge = (scores[previous, label] - peak) + table[history, label] + message[source]
            edges[history, label] = edge
            if edge > tops[target]:
                tops[target] = edge
    for history in range(len(table)):
        first = _successors(table, history)
        for label in range(scores.shape[1]):
            target, edge = history if backwards else first + label, edges[history, label]
            weight = 0.0 if edge == -math.inf else math.exp(edge - tops[target])
            edges[history, label] = weight
            sums[target] += weight


@helper
def _open(table: Array, backwards: bool, message: Array) -> None:
    """Write the first message of a sweep: the start, or backwards the scores of stopping."""
    for history in range(len(table)):
        message[history] = table[history, -1] if backwards else 0.0 if history == len(table) - 1 else -math.inf


@helper
def _copy(source: Array, target: Array) -> None:
    for index in range(len(source)):
        target[index] = source[index]


@jit
def _send(scores: Array, table: Array, rows: Array, bounds: Array, backwards: bool, result: Array) -> None:
    size = len(table)
    message, tops, sums, edges = np.empty(size), np.empty(size), np.empty(size), np.empty((size, scores.shape[2]))
    for sequence in range(len(bounds) - 1):
        _open(table, backwards, message)
        for step in range(bounds[sequence + 1] - bounds[sequence]):
            row = rows[bounds[sequence + 1] - 1 - step if backwards else bounds[sequence] + step]
            if backwards:
                _copy(message, result[row])
            _step(scores[row], table, backwards, message, edges, tops, sums)
            peak = -math.inf
            for history in range(size):
                message[history] = -math.inf if sums[history] == 0 else tops[history] + math.log(sums[history])
                peak = max(peak, message[history])
            for history in range(size if peak > -math.inf else 0):
                message[history] -= peak
            if not backwards:
                _copy(message, result[row])


@jit
def _send_back(
    scores: Array,
    table: Array,
    rows: Array,
    bounds: Array,
    backwards: bool,
    result: Array,
    gradient: Array,
    by_row: Array,
    by_table: Array,
) -> None:
    size = len(table)
    message, tops, sums, edges = np.empty(size), np.empty(size), np.empty(size), np.empty((size, scores.shape[2]))
    for sequence in range(len(bounds) - 1):
        first, end = bounds[sequence], bounds[sequence + 1]
        carried = np.zeros(size)  # the gradient of the message that leaves this token
        for step in range(end - first):
            rank = first + step if backwards else end - 1 - step
            row = rows[rank]
            if backwards or rank > first:
                _copy(result[row if backwards else rows[rank - 1]], message)
            else:
                _open(table, backwards, message)
            _step(scores[row], table, backwards, message, edges, tops, sums)
            for history in range(size):
                arriving = carried[history] + (0.0 if backwards else gradient[row, history])
                sums[history] = 0.0 if sums[history] == 0 else arriving / sums[history]
                carried[history] = gradient[row, history] if backwards else 0.0
            for history in range(size):
                following, previous = _successors(table, history), history % scores.shape[1]
                for label in range(scores.shape[2]):
                    source, target = (following + label, history) if backwards else (history, following + label)
                    share = edges[history, label] * sums[target]
                    carried[source] += share
                    by_row[row, previous, label] += share
                    by_table[history, label] += share
        for history in range(size if backwards else 0):
            by_table[history, -1] += carried[history]
