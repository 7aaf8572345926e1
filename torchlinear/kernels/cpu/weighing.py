"""Lay a chain's transitions out along its `graph`.

Each state's best incoming edge is moved into a *gain* of that state, for the reason that `first_order` gives.
"""

import math
from typing import NamedTuple

import numpy as np

from torchlinear.compiler import allocating_helper, empty, helper
from torchlinear.kernels.cpu.batch import Array, Batch
from torchlinear.kernels.cpu.exponential import exp
from torchlinear.kernels.cpu.graph import BAND, Bands, Graph
from torchlinear.kernels.cpu.lanes import blank, lane_count, load_some, store_some

# The rows of `Weights.states`: the gains at the first token and at later ones, and the stop weights.
FIRST, LATER, STOP = range(3)


class Weights(NamedTuple):
    """The weights of a graph, or their logarithms."""

    incoming: Array  # [entries,4]
    outgoing: Array  # [entries,4]
    states: Array  # [3,S]
    shifts: Array  # float64 [3]: what was taken from the logarithms in each row of `states`


@allocating_helper
def log_weights(batch: Batch, graph: Graph, like: Array, shifted: np.bool_) -> Weights:
    """Return the logarithms in the dtype of `like`: `shifted` so that none is above 0, or else as they are."""
    table, size, count = batch.transitions, batch.scores.shape[2], len(graph.incoming.places)
    states, shifts = empty((3, count), like.dtype), empty(3, np.float64)
    for state in range(count):
        label, following = (state, 0) if batch.order == 1 else divmod(state, size + 1)
        states[FIRST, state], states[LATER, state] = table[len(table) - 1, label], -math.inf if shifted else 0
        if batch.order == 1:
            states[STOP, state] = table[state, size]
        else:
            states[FIRST, state] += table[len(table) - 1 - size + label, following]
            states[STOP, state] = 0 if following == size else -math.inf
    incoming = empty((len(graph.incoming.neighbours), BAND), like.dtype)
    outgoing = empty((len(graph.outgoing.neighbours) * shifted, BAND), like.dtype)
    _copy_edges(table, graph.incoming, incoming)
    if shifted:
        _move_best_edges(graph.incoming, incoming, states[LATER])
        for entry in range(len(outgoing)):
            for column in range(BAND):
                twin = graph.twins[entry, column]
                outgoing[entry, column] = incoming[twin >> 2, twin & 3] if twin >= 0 else -math.inf
    for row in range(3):
        shifts[row] = _subtract_best(states[row]) if shifted else 0.0
    return Weights(incoming, outgoing, states, shifts)


@helper
def _copy_edges(table: Array, bands: Bands, edges: Array) -> None:
    spare = len(bands.places)
    for band in range(len(bands.shared)):
        for column in range(BAND):
            label = bands.states[band, column] % table.shape[1]
            for entry in range(np.uint64(bands.starts[band]), np.uint64(bands.starts[band + 1])):
                source = bands.neighbours[entry, column]
                edges[entry, column] = table[source, label] if source != spare else -math.inf


@helper
def _move_best_edges(bands: Bands, edges: Array, gains: Array) -> None:
    """A NaN or +inf among a state's edges leaves NaN in them."""
    for state in range(len(gains)):
        band, column = bands.places[state] >> 2, bands.places[state] & 3
        gains[state] = _subtract_best(edges[bands.starts[band] : bands.starts[band + 1], column])


@helper
def _subtract_best(values: Array) -> float:
    best = -math.inf
    for place in range(len(values)):
        if values[place] > best:
            best = values[place]
    for place in range(len(values) if best > -math.inf else 0):
        values[place] -= best
    return best


@allocating_helper
def exponentiated(logs: Weights) -> Weights:
    """Return the weights that have these shifted logarithms."""
    return Weights(_exp(logs.incoming), _exp(logs.outgoing), _exp(logs.states), logs.shifts)


@allocating_helper
def _exp(values: Array) -> Array:
    result, zero = empty((len(values), values.shape[1]), values.dtype), blank(values, (0,))
    for place in range(0, values.size, lane_count(zero)):
        count = values.size - place
        store_some(result, (0, place), exp(load_some(zero, values, (0, place), count)), count)
    return result
