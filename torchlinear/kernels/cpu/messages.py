"""Forward and backward messages and their gradient, in log space and on NumPy arrays. `reference` defines them.

A history is the last one or two labels as one number, and so a row of the transitions flattened to [H,K+1]. An edge
adds a label to a history. Forwards, it carries weight from its history to the next one; backwards, the other way.
The edges from one history to eight neighbouring labels are a group, which fills one vector. Only the G groups in which
the transitions allow some edge are visited.

An edge's weight is a product of three exponentials in float64: of a message, a transition and a score. A token at
which that product could underflow takes an exponential for each edge instead.
"""

import math
from typing import NamedTuple

import numpy as np

from torchlinear.compiler import helper, jit
from torchlinear.kernels.cpu.batch import Array
from torchlinear.kernels.cpu.exponential import exp
from torchlinear.kernels.cpu.lanes import LINE_BYTES, blank, load, repeat, store, total

_SAFE = 220.0  # a product of three exponentials of numbers up to this size is a normal float64
_GROUP = LINE_BYTES // 8


class _Graph(NamedTuple):
    histories: Array  # [G] the history that the group's edges leave
    following: Array  # [G] the history that its first edge leads to
    entries: Array  # [G] the place of its first edge among a token's flattened scores
    moves: Array  # [G,8] the transitions, with -inf past the last label
    factors: Array  # [G,8] their exponentials; empty if some transition is not safe
    first: Array  # [H] the message that opens a sweep: the start, or backwards the scores of stopping


def send(scores: Array, transitions: Array, offsets: Array, rows: Array, backwards: bool) -> Array:
    """Return the messages [N,*state] of a chain whose live rows are `rows`."""
    return _sweep(scores, transitions, offsets, rows, backwards)[0]


def log_sums(scores: Array, transitions: Array, offsets: Array) -> Array:
    """Return log Z [B] in float64, from the forward messages of a chain with no mask."""
    messages, shifts = _sweep(scores, transitions, offsets, np.arange(len(scores)), False)
    filled = offsets[1:] > offsets[:-1]
    closed = _flat(messages)[offsets[1:][filled] - 1] + transitions[..., -1].ravel().astype(np.float64)
    with np.errstate(invalid="ignore"):
        shifts[filled] += np.logaddexp.reduce(closed, 1)
    return shifts


def _sweep(scores: Array, transitions: Array, offsets: Array, rows: Array, backwards: bool) -> tuple[Array, Array]:
    """Return the messages, and what centring took from each sequence's last one [B]."""
    result, shifts = np.zeros((len(scores), *transitions.shape[1:]), transitions.dtype), np.zeros(len(offsets) - 1)
    graph, flat = _graph(scores, transitions, backwards)[0], _flat(scores)
    _send(flat, graph, rows, np.searchsorted(rows, offsets), backwards, _flat(result), shifts, *_buffers(flat, graph))
    return result, shifts


def send_back(
    scores: Array, transitions: Array, offsets: Array, rows: Array, backwards: bool, result: Array, gradient: Array
) -> tuple[Array, Array]:
    """Carry the `gradient` of the messages `result` back to the scores and the transitions."""
    (graph, kept), flat = _graph(scores, transitions, backwards), _flat(scores)
    by_row, by_group, by_first = np.zeros_like(flat), np.zeros_like(graph.moves), np.zeros_like(graph.first)
    chain = flat, graph, rows, np.searchsorted(rows, offsets), backwards
    _send_back(*chain, _flat(result), _flat(gradient), by_row, by_group, by_first, *_buffers(flat, graph))
    by_edge = np.zeros((*kept.shape, _GROUP))
    by_edge[kept] = by_group
    stops = np.where(backwards & (graph.first != -math.inf), by_first, 0)
    by_table = np.column_stack([_flat(by_edge)[:, : len(transitions) - 1], stops])
    return by_row.reshape(scores.shape), by_table.reshape(transitions.shape).astype(scores.dtype)


def _flat(values: Array) -> Array:
    return np.ascontiguousarray(values).reshape(len(values), math.prod(values.shape[1:]))


def _graph(scores: Array, transitions: Array, backwards: bool) -> tuple[_Graph, Array]:
    """Return the groups, and which of all groups [H,K/8] they are."""
    table, span = transitions.reshape(-1, len(transitions)), len(transitions)
    padded = np.full((len(table), math.ceil((span - 1) / _GROUP), _GROUP), -math.inf)
    _flat(padded)[:, : span - 1] = table[:, :-1]
    kept = (padded != -math.inf).any(2)
    histories, labels = np.divmod(np.flatnonzero(kept), kept.shape[1])
    labels *= _GROUP
    following = labels if transitions.ndim == 2 else histories % span * span + labels
    entries = labels if scores.ndim == 2 else histories % span * (span - 1) + labels
    moves = padded[kept]
    factors = np.exp(moves if ((np.abs(moves) < _SAFE) | (moves == -math.inf)).all() else moves[:0])
    first = table[:, -1] if backwards else np.where(np.arange(len(table)) == len(table) - 1, 0.0, -math.inf)
    return _Graph(histories, following, entries, moves, factors, first.astype(np.float64)), kept


# The rows of the two buffers: `by_score` has a column for each of a token's scores, `by_history` for each history.
_CENTRED, _EXPONENTIAL, _GRADIENT, _MESSAGE, _TOPS, _SUMS = range(6)


def _buffers(scores: Array, graph: _Graph) -> tuple[Array, Array, Array]:
    """Return `by_score`, `by_history` and the edges' `weights`. A group may reach past the last column in use."""
    by_score, by_history = np.zeros((3, scores.shape[1] + _GROUP)), np.zeros((6, len(graph.first) + _GROUP))
    return by_score, by_history, np.empty_like(graph.moves)


@helper
def _centre(values: Array, centred: Array) -> tuple[float, bool]:
    """Write `values` less their maximum. Return that, and whether all are then safe or -inf."""
    peak, safe = -math.inf, True
    for index in range(len(values)):
        peak = np.float64(values[index]) if values[index] > peak else peak
    for index in range(len(values)):
        centred[index] = values[index] - (0.0 if peak == -math.inf else peak)
        safe &= (centred[index] > -_SAFE) | (centred[index] == -math.inf)
    return peak, safe


@helper
def _copy(source: Array, target: Array) -> None:
    for index in range(len(source) if len(source) < len(target) else len(target)):
        target[index] = source[index]


@helper
def _fill(target: Array, value: float) -> None:
    for index in range(len(target)):
        target[index] = value


@helper
def _exponentiate(buffer: Array) -> None:
    zero = blank(buffer, (0,))
    for column in range(0, buffer.shape[1] - _GROUP, _GROUP):
        store(buffer, (_EXPONENTIAL, column), exp(load(zero, buffer, (_CENTRED, column))))


@helper
def _weigh(scores: Array, graph: _Graph, backwards: bool, by_score: Array, by_history: Array, weights: Array) -> float:
    """Write the `weights` of a token's edges after the message, and return the peak that was taken from its scores.

    The edges that meet weigh exp(tops) * sums together.
    """
    zero, tops, sums = blank(weights, (0,)), by_history[_TOPS], by_history[_SUMS]
    own, incoming = by_score[_CENTRED], by_history[_CENTRED]
    _fill(sums, 0.0)
    peak, safe = _centre(scores, own)
    if safe & _centre(by_history[_MESSAGE, : len(graph.first)], incoming)[1] & (len(graph.factors) > 0):
        _fill(tops, 0.0)
        _exponentiate(by_score)
        _exponentiate(by_history)
        for group in range(len(weights)):
            history, following = graph.histories[group], graph.following[group]
            product = load(zero, graph.factors, (group, 0)) * load(zero, by_score, (_EXPONENTIAL, graph.entries[group]))
            if backwards:
                product *= load(zero, by_history, (_EXPONENTIAL, following))
                sums[history] += total(product)
            else:
                product *= repeat(zero, by_history, (_EXPONENTIAL, history))
                store(by_history, (_SUMS, following), load(zero, by_history, (_SUMS, following)) + product)
            store(weights, (group, 0), product)
        return peak
    _fill(tops, -math.inf)
    for group in range(len(weights)):
        for edge in range(_GROUP):
            history, following, weight = graph.histories[group], graph.following[group] + edge, graph.moves[group, edge]
            if weight != -math.inf:
                weight += incoming[following if backwards else history] + own[graph.entries[group] + edge]
            weights[group, edge], target = weight, history if backwards else following
            if weight > tops[target]:
                tops[target] = weight
    for group in range(len(weights)):
        for edge in range(_GROUP):
            weight, target = (
                weights[group, edge],
                graph.histories[group] if backwards else graph.following[group] + edge,
            )
            weights[group, edge] = 0.0 if weight == -math.inf else math.exp(weight - tops[target])
            sums[target] += weights[group, edge]
    return peak


@jit
def _send(
    scores: Array,
    graph: _Graph,
    rows: Array,
    bounds: Array,
    backwards: bool,
    result: Array,
    shifts: Array,
    by_score: Array,
    by_history: Array,
    weights: Array,
) -> None:
    message, tops, sums = by_history[_MESSAGE], by_history[_TOPS, : len(graph.first)], by_history[_SUMS]
    for sequence in range(len(bounds) - 1):
        _copy(graph.first, message)
        for step in range(bounds[sequence + 1] - bounds[sequence]):
            row = rows[bounds[sequence + 1] - 1 - step if backwards else bounds[sequence] + step]
            if backwards:
                _copy(message, result[row])
            shifts[sequence] += _weigh(scores[row], graph, backwards, by_score, by_history, weights)
            for history in range(len(tops)):
                tops[history] = -math.inf if sums[history] == 0 else tops[history] + math.log(sums[history])
            shifts[sequence] += _centre(tops, message)[0]
            if not backwards:
                _copy(message, result[row])


@jit
def _send_back(
    scores: Array,
    graph: _Graph,
    rows: Array,
    bounds: Array,
    backwards: bool,
    sent: Array,
    given: Array,
    by_row: Array,
    by_group: Array,
    by_first: Array,
    by_score: Array,
    by_history: Array,
    weights: Array,
) -> None:
    """From the gradient `given` for the messages `sent`, fill in those of the scores, the groups and `first`."""
    zero, message, sums = blank(weights, (0,)), by_history[_MESSAGE], by_history[_SUMS]
    carried = by_history[_GRADIENT]  # the gradient of the message that leaves this token
    for sequence in range(len(bounds) - 1):
        first, end = bounds[sequence], bounds[sequence + 1]
        _fill(carried, 0.0)
        for step in range(end - first):
            rank = first + step if backwards else end - 1 - step
            row = rows[rank]
            if backwards or rank > first:
                _copy(sent[row if backwards else rows[rank - 1]], message)
            else:
                _copy(graph.first, message)
            _weigh(scores[row], graph, backwards, by_score, by_history, weights)
            for history in range(len(by_first)):
                arriving = carried[history] + (0.0 if backwards else given[row, history])
                sums[history] = 0.0 if sums[history] == 0 else arriving / sums[history]
                carried[history] = given[row, history] if backwards else 0.0
            _fill(by_score[_GRADIENT], 0.0)
            for group in range(len(weights)):
                history, following, entry = graph.histories[group], graph.following[group], graph.entries[group]
                share = load(zero, weights, (group, 0))
                if backwards:
                    share *= repeat(zero, by_history, (_SUMS, history))
                    store(by_history, (_GRADIENT, following), load(zero, by_history, (_GRADIENT, following)) + share)
                else:
                    share *= load(zero, by_history, (_SUMS, following))
                    carried[history] += total(share)
                store(by_score, (_GRADIENT, entry), load(zero, by_score, (_GRADIENT, entry)) + share)
                store(by_group, (group, 0), load(zero, by_group, (group, 0)) + share)
            _copy(by_score[_GRADIENT], by_row[row])
        for history in range(len(by_first)):
            by_first[history] += carried[history]
