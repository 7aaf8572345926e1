"""Forward and backward messages and their gradient, in log space and on NumPy arrays. `reference` defines them.

A history is the last one or two labels as one number, and so a row of the transitions flattened to [H,K+1]. An edge
adds a label to a history. Forwards, it carries weight from its history to the next one; backwards, the other way.
Only the E edges that the transitions allow are visited.

An edge's weight is a product of three exponentials in float64: of a message, a transition and a score. A token at
which that product could underflow takes an exponential for each edge instead.
"""

import math
from typing import NamedTuple

import numpy as np

from torchlinear.compiler import helper, jit
from torchlinear.kernels.cpu.batch import Array

_SAFE = 220.0  # a product of three exponentials of numbers up to this size is a normal float64


class _Graph(NamedTuple):
    sources: Array  # [E] the history whose message the edge reads
    targets: Array  # [E] the history whose message it adds to
    entries: Array  # [E] its place among a token's flattened scores
    moves: Array  # [E] its transition
    factors: Array  # [E] the exponential of that; empty if some transition is not safe
    first: Array  # [H] the message that opens a sweep: the start, or backwards the scores of stopping


def send(scores: Array, transitions: Array, offsets: Array, rows: Array, backwards: bool) -> Array:
    """Return the messages [N,*state] of a chain whose live rows are `rows`."""
    result = np.zeros((len(scores), *transitions.shape[1:]), transitions.dtype)
    graph = _graph(scores, transitions, backwards)[0]
    _send(_flat(scores), graph, rows, np.searchsorted(rows, offsets), backwards, _flat(result))
    return result


def send_back(
    scores: Array, transitions: Array, offsets: Array, rows: Array, backwards: bool, result: Array, gradient: Array
) -> tuple[Array, Array]:
    """Carry the `gradient` of the messages `result` back to the scores and the transitions."""
    (graph, edges), by_row = _graph(scores, transitions, backwards), np.zeros(scores.shape, scores.dtype)
    bounds, by_table = np.searchsorted(rows, offsets), np.zeros((len(graph.first), len(transitions)))
    by_table[edges], by_first = _send_back(
        _flat(scores), graph, rows, bounds, backwards, _flat(result), _flat(gradient), _flat(by_row)
    )
    by_table[:, -1] = by_first if backwards else 0
    return by_row, by_table.reshape(transitions.shape).astype(scores.dtype)


def _flat(values: Array) -> Array:
    return np.ascontiguousarray(values).reshape(len(values), math.prod(values.shape[1:]))


def _graph(scores: Array, transitions: Array, backwards: bool) -> tuple[_Graph, tuple[Array, Array]]:
    """Return the edges, and the history and the label of each."""
    table, span = transitions.reshape(-1, len(transitions)).astype(np.float64), len(transitions)
    histories, labels = np.divmod(np.flatnonzero(table[:, :-1] != -math.inf), span - 1)
    following = labels if transitions.ndim == 2 else histories % span * span + labels
    entries = labels if scores.ndim == 2 else histories % span * (span - 1) + labels
    moves = table[histories, labels]
    factors = np.exp(moves if (np.abs(moves) < _SAFE).all() else moves[:0])
    if backwards:
        return _Graph(following, histories, entries, moves, factors, table[:, -1].copy()), (histories, labels)
    start = np.where(np.arange(len(table)) == len(table) - 1, 0.0, -math.inf)
    return _Graph(histories, following, entries, moves, factors, start), (histories, labels)


@helper
def _centre(values: Array, centred: Array) -> bool:
    """Write `values` less their maximum, and return whether all are then safe or -inf."""
    peak, safe = -math.inf, True
    for index in range(len(values)):
        peak = max(peak, np.float64(values[index]))
    for index in range(len(values)):
        centred[index] = values[index] - (0.0 if peak == -math.inf else peak)
        safe &= centred[index] > -_SAFE or centred[index] == -math.inf
    return safe


@jit
def _weigh(scores: Array, message: Array, graph: _Graph, weights: Array) -> tuple[Array, Array]:
    """Write the `weights` [E] of one token's edges. Those that meet at a history weigh exp(tops) * sums together."""
    own, incoming, sums = np.empty(len(scores)), np.empty(len(message)), np.zeros(len(message))
    if _centre(scores, own) & _centre(message, incoming) & (len(graph.factors) > 0):
        own, incoming, tops = np.exp(own), np.exp(incoming), np.zeros(len(message))
        for edge in range(len(weights)):
            weights[edge] = incoming[graph.sources[edge]] * graph.factors[edge] * own[graph.entries[edge]]
            sums[graph.targets[edge]] += weights[edge]
        return tops, sums
    tops = np.full(len(message), -math.inf)
    for edge in range(len(weights)):
        weights[edge] = incoming[graph.sources[edge]] + graph.moves[edge] + own[graph.entries[edge]]
        if weights[edge] > tops[graph.targets[edge]]:
            tops[graph.targets[edge]] = weights[edge]
    for edge in range(len(weights)):
        weights[edge] = 0.0 if weights[edge] == -math.inf else math.exp(weights[edge] - tops[graph.targets[edge]])
        sums[graph.targets[edge]] += weights[edge]
    return tops, sums


@helper
def _copy(source: Array, target: Array) -> None:
    for index in range(len(source)):
        target[index] = source[index]


@jit
def _send(scores: Array, graph: _Graph, rows: Array, bounds: Array, backwards: bool, result: Array) -> None:
    message, weights = np.empty(len(graph.first)), np.empty(len(graph.moves))
    for sequence in range(len(bounds) - 1):
        _copy(graph.first, message)
        for step in range(bounds[sequence + 1] - bounds[sequence]):
            row = rows[bounds[sequence + 1] - 1 - step if backwards else bounds[sequence] + step]
            if backwards:
                _copy(message, result[row])
            tops, sums = _weigh(scores[row], message, graph, weights)
            for history in range(len(message)):
                tops[history] = -math.inf if sums[history] == 0 else tops[history] + math.log(sums[history])
            _centre(tops, message)
            if not backwards:
                _copy(message, result[row])


@jit
def _send_back(
    scores: Array, graph: _Graph, rows: Array, bounds: Array, backwards: bool, sent: Array, given: Array, by_row: Array
) -> tuple[Array, Array]:
    """From the gradient `given` for the messages `sent`, fill `by_row` and return those of the edges and of `first`."""
    size, count = len(graph.first), len(graph.moves)
    message, weights, by_edge, by_first = np.empty(size), np.empty(count), np.zeros(count), np.zeros(size)
    for sequence in range(len(bounds) - 1):
        first, end = bounds[sequence], bounds[sequence + 1]
        carried = np.zeros(size)  # the gradient of the message that leaves this token
        for step in range(end - first):
            rank = first + step if backwards else end - 1 - step
            row = rows[rank]
            if backwards or rank > first:
                _copy(sent[row if backwards else rows[rank - 1]], message)
            else:
                _copy(graph.first, message)
            sums = _weigh(scores[row], message, graph, weights)[1]
            for history in range(size):
                arriving = carried[history] + (0.0 if backwards else given[row, history])
                sums[history] = 0.0 if sums[history] == 0 else arriving / sums[history]
                carried[history] = given[row, history] if backwards else 0.0
            for edge in range(count):
                share = weights[edge] * sums[graph.targets[edge]]
                carried[graph.sources[edge]] += share
                by_row[row, graph.entries[edge]] += share
                by_edge[edge] += share
        for history in range(size):
            by_first[history] += carried[history]
    return by_edge, by_first
