"""Derivatives of the sweeps: the gradient of their messages, and the Hessian of log Z times a direction.

A step makes each target's message from the sources' in proportion to their `shares`, a softmax. So a gradient on the
targets flows back through the edges in those proportions, and what an edge carries is its score's gradient. For the
Hessian, the messages' slopes along the direction go forwards first (Pearlmutter 1994), and each edge then adds

    p(edge) * (its slope - the mean slope of the edges into its target)

One program takes a sequence. Vectors pass from step to step through memory, with a barrier between.
"""

import triton.language as tl

from torchlinear.kernels.cuda.gradients import load_marginals
from torchlinear.kernels.cuda.launch import Floats, Ints, Kernel, Longs, device_function
from torchlinear.kernels.cuda.reduction import store_sum
from torchlinear.kernels.cuda.step import Walk, load_pairs, recentre
from torchlinear.kernels.cuda.tiles import INF, centred, load_tile, load_vector, softmax, tile_places


@device_function
def _load(pointer: tl.tensor, lanes: tl.tensor, size: tl.tensor) -> tl.tensor:
    return tl.load(pointer + lanes, mask=lanes < size, other=0.0)


@device_function
def _shares(
    walk: Walk, state: tl.tensor, row: tl.tensor, first: tl.tensor, TILE: tl.constexpr, PAIRED: tl.constexpr
) -> tl.tensor:
    BLOCK: tl.constexpr = state.shape[0]
    moves = load_tile(walk.table, walk.width, walk.upright, first, walk.num_labels, BLOCK, TILE)
    if PAIRED:
        moves += centred(load_pairs(walk, row, first, BLOCK, TILE), 0)
    return softmax(state[:, None] + moves, 0)


@device_function
def _credit(
    walk: Walk,
    edges: tl.tensor,
    by_row: tl.tensor,
    table: tl.tensor,
    row: tl.tensor,
    first: tl.tensor,
    PAIRED: tl.constexpr,
) -> None:
    """Add a tile of `edges` to the gradient of the transitions, and store it as that of a row of paired scores."""
    BLOCK: tl.constexpr = edges.shape[0]
    TILE: tl.constexpr = edges.shape[1]
    size, flat = walk.num_labels, tl.reshape(edges, (BLOCK * TILE,))
    places, inside = tile_places(size + 1, walk.forwards, first, size, BLOCK, TILE)
    store_sum(table + places, flat, inside, True)
    if PAIRED:
        tl.store(
            by_row + row * ((size + 1) * size) + tile_places(size, walk.forwards, first, size, BLOCK, TILE)[0],
            flat,
            mask=inside,
        )


@device_function
def _credit_start(
    flow: tl.tensor, by_row: tl.tensor, table: tl.tensor, row: tl.tensor, size: tl.tensor, PAIRED: tl.constexpr
) -> None:
    lanes = tl.arange(0, flow.shape[0])
    tl.store(by_row + (row * (size + 1) + size if PAIRED else row) * size + lanes, flow, mask=lanes < size)
    tl.store(table + size * (size + 1) + lanes, flow, mask=lanes < size)


@Kernel
def pull_messages(
    scores: tl.tensor,
    transitions: Floats,
    offsets: Longs,
    order: Ints,
    counts: Ints,
    messages: Floats,
    gradient: Floats,
    flows: Floats,
    by_row: Floats,
    tables: Floats,
    backwards: tl.int32,
    num_labels: tl.int32,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
    PAIRED: tl.constexpr,
) -> None:
    """Carry the `gradient` of alpha, or `backwards` of beta, to `by_row` and `tables` [B,K+1,K+1], which hold zeros.

    It runs against the sweep that made the `messages` [N,K+1]. `flows` [N,K] is working space.
    """
    sequence, size, lanes = tl.program_id(0).to(tl.int64), num_labels, tl.arange(0, BLOCK)
    begin, remaining, forwards = tl.load(offsets + sequence), tl.load(counts + sequence), backwards == 0
    walk = Walk(scores, order, transitions, size + 1, forwards, forwards, size)
    table = tables + sequence * (size + 1) * (size + 1)
    slot = tl.where(forwards, begin + remaining - 1, begin)
    flow = tl.zeros((BLOCK,), tl.float32)
    while remaining > 0:
        row = tl.load(order + slot).to(tl.int64)
        if not PAIRED:
            tl.store(by_row + row * size + lanes, flow, mask=(lanes < size) & ~forwards)
        flow += _load(gradient + row * (size + 1), lanes, size)
        flow = tl.where(load_vector(messages + row * (size + 1), lanes, size) == -INF, 0.0, flow)
        if not PAIRED:
            tl.store(by_row + row * size + lanes, flow, mask=(lanes < size) & forwards)
        remaining -= 1
        if remaining > 0:
            tl.store(flows + row * size + lanes, flow, mask=lanes < size)
            tl.debug_barrier()
            slot += tl.where(forwards, -1, 1)
            source = tl.load(order + slot).to(tl.int64)
            state, scored = load_vector(messages + source * (size + 1), lanes, size), tl.maximum(row, source)
            if not PAIRED:  # noqa: SIM102 (the first test is made while compiling)
                if not forwards:
                    state, _ = recentre(state, load_vector(scores + source * size, lanes, size))
            passed = tl.zeros((BLOCK, TILE), tl.float32)
            first = 0
            while first < size:
                edges = _shares(walk, state, scored, first, TILE, PAIRED)
                edges *= _load(flows + row * size, first + tl.arange(0, TILE), size)[None, :]
                _credit(walk, edges, by_row, table, scored, first, PAIRED)
                passed += edges
                first += TILE
            flow = tl.sum(passed, 1)
        elif forwards:
            _credit_start(flow, by_row, table, row, size, PAIRED)
        else:
            tl.store(table + lanes * (size + 1) + size, flow, mask=lanes < size)


@device_function
def _slopes(
    tangent: tl.tensor,
    along: tl.tensor,
    across: tl.tensor,
    row: tl.tensor,
    first: tl.tensor,
    size: tl.tensor,
    TILE: tl.constexpr,
    PAIRED: tl.constexpr,
) -> tl.tensor:
    """The slope of the way through each edge, less that of its emission."""
    BLOCK: tl.constexpr = tangent.shape[0]
    slopes = load_tile(across, size + 1, True, first, size, BLOCK, TILE, 0.0)
    if PAIRED:
        slopes += load_tile(along + row * ((size + 1) * size), size, True, first, size, BLOCK, TILE, 0.0)
    return tangent[:, None] + slopes


@device_function
def _state_and_tangent(
    alpha: tl.tensor, tangents: tl.tensor, row: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr
) -> tl.tuple:
    """Only differences between labels matter in a tangent, so its mean is removed to keep precision."""
    lanes = tl.arange(0, BLOCK)
    state, tangent = load_vector(alpha + row * size, lanes, size), _load(tangents + row * size, lanes, size)
    return state, tangent - tl.sum(softmax(state, 0) * tangent, 0)


@Kernel
def multiply_hessian(
    scores: tl.tensor,
    transitions: Floats,
    offsets: Longs,
    order: Ints,
    counts: Ints,
    alpha: Floats,
    beta: Floats,
    along: Floats,
    directions: Floats,
    tangents: Floats,
    flows: Floats,
    by_row: Floats,
    tables: Floats,
    num_labels: tl.int32,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
    PAIRED: tl.constexpr,
) -> None:
    """Write the product with `along` (like the scores) and `directions` [B,K+1,K+1] over zeros of the same shapes.

    `tangents` and `flows` [N,K] are working space.
    """
    sequence, size, lanes = tl.program_id(0).to(tl.int64), num_labels, tl.arange(0, BLOCK)
    begin, count = tl.load(offsets + sequence), tl.load(counts + sequence)
    if count == 0:
        return
    walk = Walk(scores, order, transitions, size + 1, True, True, size)
    across, table = directions + sequence * (size + 1) * (size + 1), tables + sequence * (size + 1) * (size + 1)
    row = tl.load(order + begin).to(tl.int64)
    opening = _load(along + (row * (size + 1) + size if PAIRED else row) * size, lanes, size)
    tl.store(tangents + row * size + lanes, opening + _load(across + size * (size + 1), lanes, size), mask=lanes < size)
    tl.debug_barrier()
    state, tangent = _state_and_tangent(alpha, tangents, row, size, BLOCK)
    slot = begin + 1
    while slot < begin + count:
        row = tl.load(order + slot).to(tl.int64)
        first = 0
        while first < size:
            targets = first + tl.arange(0, TILE)
            slopes = _slopes(tangent, along, across, row, first, size, TILE, PAIRED)
            mean = tl.sum(_shares(walk, state, row, first, TILE, PAIRED) * slopes, 0)
            if not PAIRED:
                mean += _load(along + row * size, targets, size)
            tl.store(tangents + row * size + targets, mean, mask=targets < size)
            first += TILE
        tl.debug_barrier()
        state, tangent = _state_and_tangent(alpha, tangents, row, size, BLOCK)
        slot += 1

    last = softmax(state + load_vector(beta + row * size, lanes, size), 0)
    tangent += tl.load(across + lanes * (size + 1) + size, mask=lanes < size, other=0.0)
    flow = last * (tangent - tl.sum(last * tangent, 0))
    tl.store(table + lanes * (size + 1) + size, flow, mask=lanes < size)
    slot -= 1
    while slot > begin:
        tl.store(flows + row * size + lanes, flow, mask=lanes < size)
        if not PAIRED:
            tl.store(by_row + row * size + lanes, flow, mask=lanes < size)
        tl.debug_barrier()
        source = tl.load(order + slot - 1).to(tl.int64)
        state, tangent = _state_and_tangent(alpha, tangents, source, size, BLOCK)
        passed = tl.zeros((BLOCK, TILE), tl.float32)
        first = 0
        while first < size:
            targets = first + tl.arange(0, TILE)
            shares = _shares(walk, state, row, first, TILE, PAIRED)
            slopes = _slopes(tangent, along, across, row, first, size, TILE, PAIRED)
            slopes -= tl.sum(shares * slopes, 0, keep_dims=True)
            marginals = load_marginals(alpha, beta, tl.full((1,), row, tl.int64), targets, size, BLOCK)
            edges = shares * (marginals * slopes + _load(flows + row * size, targets, size)[None, :])
            _credit(walk, edges, by_row, table, row, first, PAIRED)
            passed += edges
            first += TILE
        flow, row = tl.sum(passed, 1), source
        slot -= 1
    _credit_start(flow, by_row, table, row, size, PAIRED)
