"""Long sequences in parallel: a scan over chunks of time (Hassan, Särkkä and García-Fernández, arXiv 2102.05743).

A sequence's steps are cut into chunks, of about the square root of its length. `cross_chunks` sweeps each chunk once
from every label, which gives a matrix that takes the state across the chunk in one step. The usual sweeps then run
on all chunks at once: each first crosses the chunks before its own. A short sequence is one chunk, and crosses none.
"""

from typing import NamedTuple

import triton.language as tl

from torchlinear.kernels.cuda.launch import Doubles, Floats, Ints, Kernel, Longs, device_function
from torchlinear.kernels.cuda.step import BEST, Walk, advance, sum_steps, take_steps
from torchlinear.kernels.cuda.tiles import INF, centred, load_tile


class Chunk(NamedTuple):
    """`steps` steps on from `slot`. It is number `index` of the `used` chunks of a sequence of `count` tokens."""

    index: tl.tensor
    used: tl.tensor
    slot: tl.tensor
    steps: tl.tensor
    begin: tl.tensor
    count: tl.tensor


@device_function
def find_chunk(begin: tl.tensor, count: tl.tensor, index: tl.tensor, chunk_size: tl.tensor) -> Chunk:
    """A chunk of the sequence whose slots start at `begin`."""
    used = tl.where(count > 1, (count - 2) // chunk_size + 1, count)
    return Chunk(
        index, used, begin + index * chunk_size, tl.minimum(chunk_size, count - 1 - index * chunk_size), begin, count
    )


@Kernel
def cross_chunks(
    scores: tl.tensor,
    transitions: Floats,
    offsets: Longs,
    order: Ints,
    counts: Ints,
    crossings: Floats,
    levels: Doubles,
    chunk_size: tl.int32,
    num_chunks: tl.int32,
    num_labels: tl.int32,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
    PAIRED: tl.constexpr,
    MAXIMISE: tl.constexpr,
) -> None:
    """Program (chunk, i) writes the log weight of crossing from label i to each j, as `levels[i] + crossings[i,j]`."""
    program, source = tl.program_id(0).to(tl.int64), tl.program_id(1)
    sequence, lanes = program // num_chunks, tl.arange(0, BLOCK)
    chunk = find_chunk(
        tl.load(offsets + sequence), tl.load(counts + sequence), tl.program_id(0) % num_chunks, chunk_size
    )
    if chunk.index < chunk.used:
        walk = Walk(scores, order, transitions, num_labels + 1, True, True, num_labels)
        state = tl.where(lanes == source, 0.0, -INF)
        if MAXIMISE:
            state, total, _ = take_steps(walk, state, chunk.slot, chunk.steps, None, 0, BEST, TILE, PAIRED)
        else:
            state, total = sum_steps(walk, state, chunk.slot, chunk.steps, None, 0, TILE, PAIRED)
        place = program * num_labels + source
        tl.store(levels + place, total + tl.max(state, 0).to(tl.float64))
        tl.store(crossings + place * num_labels + lanes, centred(state, 0), mask=lanes < num_labels)


@device_function
def _raised(state: tl.tensor, levels: tl.tensor, num_labels: tl.tensor) -> tl.tensor:
    lanes = tl.arange(0, state.shape[0])
    total = state.to(tl.float64) + tl.load(levels + lanes, mask=lanes < num_labels, other=0.0)
    return centred(total, 0).to(tl.float32)


@device_function
def carry(
    walk: Walk,
    state: tl.tensor,
    chunk: Chunk,
    crossings: tl.tensor,
    levels: tl.tensor,
    MODE: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Take alpha from the first token, or beta from the last, to the near end of the chunk of this program."""
    size = walk.num_labels
    remaining = tl.where(walk.forwards, chunk.index, chunk.used - 1 - chunk.index)
    while remaining > 0:
        place = (tl.program_id(0).to(tl.int64) + tl.where(walk.forwards, -remaining, remaining)) * size
        across = Walk(walk.scores, walk.order, crossings + place * size, size, walk.forwards, walk.forwards, size)
        tile = load_tile(across.table, size, walk.forwards, 0, size, state.shape[0], TILE)
        if walk.forwards:
            state = _raised(state, levels + place, size)
        state, _ = advance(across, state, tile, None, 0, None, MODE)
        state = centred(state, 0)
        if not walk.forwards:
            state = _raised(state, levels + place, size)
        remaining -= 1
    return state
