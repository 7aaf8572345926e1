"""The legal transitions of a chain as a graph, for the kernels of `lockstep`, whose work grows with its edges.

At order 1 a *state* is a token's label. At order 2 it is that label and the next one, `label * (K + 1) + next`, where
the stop counts as a label. Either way a state is a history, and a column of the transitions reshaped to [K+1,-1].
There are S states, and number S is a spare one for padding, which no path reaches.

The states are cut into *bands* of four, whose sums are made together. States with the same neighbours are put side by
side, since then one read of a neighbour serves all four. Schemes such as BIOES, nested spans and second order consist
almost wholly of such bands.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from torchlinear.kernels.cpu.batch import Array, Batch

BAND = 4


class Bands(NamedTuple):
    """Each state's edges in one direction. An *entry* is one edge for each state of a band."""

    states: Array  # [bands,4]
    starts: Array  # [bands+1]: each band's first entry
    shared: Array  # bool [bands]: whether its states have the same neighbours
    neighbours: Array  # [entries,4], in rising order for each state
    places: Array  # [S]: where each state is in `states`, flattened


class Graph(NamedTuple):
    """Which transitions are legal. It does not change in training, so it is built once."""

    incoming: Bands
    outgoing: Bands
    twins: Array  # [entries,4]: each outgoing edge's place among the incoming ones, flattened; -1 for padding


def legal_edges(batch: Batch) -> Array:
    """Return bool [K,S]: which labels may come before each state. NaN counts as legal, so that it is noticed."""
    legal: Array = batch.transitions.reshape(batch.transitions.shape[1], -1)[:-1, : count_states(batch)] != -math.inf
    return legal


def count_states(batch: Batch) -> int:
    size: int = batch.scores.shape[2]
    return size if batch.order == 1 else size * (size + 1)


def graph_of(legal: Array) -> Graph:
    """Return the graph with these `legal_edges`."""
    return _build(np.packbits(legal).tobytes(), *legal.shape)


@functools.lru_cache(maxsize=8)
def _build(bits: bytes, size: int, count: int) -> Graph:
    legal = np.unpackbits(np.frombuffer(bits, np.uint8), count=size * count).reshape(size, count)
    earlier, targets = legal.nonzero()
    sources = earlier if count == size else earlier * (size + 1) + targets // (size + 1)
    (incoming, places), (outgoing, own_places) = _bands(targets, sources, count), _bands(sources, targets, count)
    twins = np.full(outgoing.neighbours.shape, -1, np.int32)
    twins.flat[own_places] = places
    return Graph(incoming, outgoing, twins)


def _bands(owners: Array, others: Array, count: int) -> tuple[Bands, Array]:
    """Arrange the edges between `owners` and `others` by owner. Also return each edge's place among the neighbours."""
    degrees = np.bincount(owners, minlength=count + 1)
    # Any number that tells most sets of neighbours apart will do: a clash costs only time.
    signatures = np.bincount(owners, np.sqrt(others + math.pi), count + 1)
    ranked = np.lexsort((signatures[:-1], degrees[:-1]))
    places = np.argsort(ranked)
    states = np.pad(ranked, (0, -count % BAND), constant_values=count).reshape(-1, BAND)
    lengths = degrees[states].max(1)
    starts = np.concatenate([[0], lengths.cumsum()])

    rank = np.argsort(np.argsort(owners, kind="stable")) - (degrees.cumsum() - degrees)[owners]
    slots = (starts[places[owners] // BAND] + rank) * BAND + places[owners] % BAND
    neighbours = np.full((starts[-1], BAND), count, np.uint32)
    neighbours.flat[slots] = others

    bands = np.arange(len(states)).repeat(lengths)
    differs = ((neighbours != neighbours[:, :1]) & (states[bands] != count)).any(1)
    shared = np.bincount(bands[differs], minlength=len(states)) == 0
    return Bands(states.astype(np.uint32), starts, shared, neighbours, places), slots
