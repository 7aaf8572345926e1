"""The best path (Viterbi 1967): the forward sweep with max for sum, then the backtrace.

A sequence of one chunk takes one program for all of it. With more, each chunk traces every label back to its start.
Those maps then lead from the last label to the end of each chunk, and `trace_chunks` traces all chunks at once.
"""

import triton.language as tl

from torchlinear.kernels.cuda.launch import Doubles, Flags, Floats, Ints, Kernel, Longs, Shorts, device_function
from torchlinear.kernels.cuda.listing import list_rows
from torchlinear.kernels.cuda.scan import Chunk, carry, find_chunk
from torchlinear.kernels.cuda.step import BEST, Walk, take_steps
from torchlinear.kernels.cuda.sweeps import first_state, load_stops
from torchlinear.kernels.cuda.tiles import IGNORE, INF, add_up, first_maximum

_SPAN = tl.constexpr(128)


@device_function
def _trace(
    chunk: Chunk,
    order: tl.tensor,
    pointers: tl.tensor,
    label: tl.tensor,
    total: tl.tensor,
    labels: tl.tensor,
    best_score: tl.tensor,
    end: tl.tensor,
    chunk_size: tl.tensor,
    num_labels: tl.tensor,
) -> None:
    """Write a chunk's labels from its last `label` back, -100 in its share of the other rows, and the best score."""
    best = total.to(tl.float32)
    tl.store(best_score, tl.where(best < INF, best, float("nan")), mask=chunk.index == 0)
    # Only a finite score vouches for the back pointers: along its path each one is a real label.
    found = tl.abs(best) < INF
    steps = tl.where(found & (chunk.index < chunk.used), chunk.steps, -1)
    lowest = tl.where(chunk.index == 0, 0, 1)  # the chunk before writes the slot that they share
    row = tl.load(order + chunk.slot + steps, mask=steps >= 0, other=0).to(tl.int64)
    while steps >= lowest:
        earlier = tl.load(order + chunk.slot + steps - 1, mask=steps > 0, other=0)
        tl.store(labels + row, label.to(tl.int64))
        label = tl.load(pointers + row * num_labels + label, mask=steps > 0, other=0).to(tl.int32)
        row = earlier.to(tl.int64)
        steps -= 1

    start = tl.maximum(chunk.slot, chunk.begin + tl.where(found, chunk.count, 0))
    end = tl.minimum(end, chunk.slot + chunk_size)
    while start < end:
        slots = start + tl.arange(0, _SPAN)
        tl.store(labels + tl.load(order + slots, mask=slots < end, other=0), IGNORE, mask=slots < end)
        start += _SPAN


@Kernel
def decode_chunks(
    scores: tl.tensor,
    transitions: Floats,
    offsets: Longs,
    mask: Flags,
    order: Ints,
    pointers: Shorts,
    counts: Ints,
    crossings: Floats,
    levels: Doubles,
    maps: Ints,
    parts: Doubles,
    labels: Longs,
    best_scores: Floats,
    chunk_size: tl.int32,
    num_chunks: tl.int32,
    num_labels: tl.int32,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
    PAIRED: tl.constexpr,
) -> None:
    """With one chunk, list the rows and write `labels` [N] and `best_scores` [B]. With more, the rows come listed.

    Then write each chunk's part of the score, and `maps` [B,chunks+1,K]. After the last chunk's comes the last label.
    """
    program, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    sequence = program // num_chunks
    begin, end = tl.load(offsets + sequence), tl.load(offsets + sequence + 1)
    count = tl.load(counts + sequence, mask=num_chunks > 1, other=0)
    if num_chunks == 1:
        count = list_rows(order, mask, None, begin, end, _SPAN)
    chunk = find_chunk(begin, count, tl.program_id(0) % num_chunks, chunk_size)
    total, label, is_end = tl.zeros((), tl.float64), tl.zeros((), tl.int32), chunk.index == chunk.used - 1
    if chunk.index < chunk.used:
        walk = Walk(scores, order, transitions, num_labels + 1, True, True, num_labels)
        state, shift = first_state(walk, begin, BLOCK, PAIRED)
        state = carry(walk, state, chunk, crossings, levels, BEST, TILE)
        state, total, _ = take_steps(walk, state, chunk.slot, chunk.steps, pointers, num_labels, BEST, TILE, PAIRED)
        top, label = first_maximum(
            state + tl.where(is_end, load_stops(transitions, num_labels, BLOCK), 0.0), lanes, BLOCK
        )
        total += top.to(tl.float64) + tl.where(chunk.index == 0, shift, 0.0).to(tl.float64)
    tl.debug_barrier()  # threads are about to read back pointers that other threads wrote

    if num_chunks == 1:
        _trace(chunk, order, pointers, label, total, labels, best_scores + sequence, end, chunk_size, num_labels)
    else:
        sources, steps = lanes, tl.where(chunk.index < chunk.used, chunk.steps, 0)
        while steps > 0:
            here = pointers + tl.load(order + chunk.slot + steps).to(tl.int64) * num_labels
            sources = tl.load(here + sources, mask=sources < num_labels, other=0).to(tl.int32)
            steps -= 1
        own = maps + (program + sequence) * num_labels
        tl.store(own + lanes, sources, mask=(lanes < num_labels) & (chunk.index < chunk.used))
        tl.store(own + num_labels, label, mask=is_end)
        tl.store(parts + program, total)


@Kernel
def trace_chunks(
    best_scores: Floats,
    labels: Longs,
    offsets: Longs,
    order: Ints,
    pointers: Shorts,
    counts: Ints,
    maps: Ints,
    parts: Doubles,
    chunk_size: tl.int32,
    num_chunks: tl.int32,
    num_labels: tl.int32,
) -> None:
    """Finish what `decode_chunks` began, in one program a chunk."""
    sequence = tl.program_id(0).to(tl.int64) // num_chunks
    chunk = find_chunk(
        tl.load(offsets + sequence), tl.load(counts + sequence), tl.program_id(0) % num_chunks, chunk_size
    )
    total = add_up(parts + sequence * num_chunks, num_chunks)
    label, index = tl.zeros((), tl.int32), tl.where(tl.abs(total) < INF, chunk.used, 0)
    while index > chunk.index:
        label = tl.load(maps + (sequence * (num_chunks + 1) + index) * num_labels + label)
        index -= 1
    end = tl.load(offsets + sequence + 1)
    _trace(chunk, order, pointers, label, total, labels, best_scores + sequence, end, chunk_size, num_labels)
