"""The forward and backward recursions (Rabiner 1989), each with its whole time loop in one program.

The two are one recursion run in opposite directions, over the table and its transpose. They do not depend on each
other, so they run side by side and the chain of dependent steps is T long, not 2T.
"""

import triton.language as tl

from torchlinear.kernels.cuda.launch import Doubles, Floats, Ints, Kernel, Longs, device_function
from torchlinear.kernels.cuda.scan import carry, find_chunk
from torchlinear.kernels.cuda.step import LOGS, Walk, recentre, start_emission, sum_steps
from torchlinear.kernels.cuda.tiles import INF, given, load_vector, log_sum_exp


@device_function
def first_state(walk: Walk, begin: tl.tensor, BLOCK: tl.constexpr, PAIRED: tl.constexpr) -> tl.tuple:
    """Alpha at a sequence's first token, and its shift."""
    size = walk.num_labels
    emission = start_emission(walk.scores, tl.load(walk.order + begin).to(tl.int64), size, BLOCK, PAIRED)
    return recentre(load_vector(walk.table + size * (size + 1), tl.arange(0, BLOCK), size), emission)


@device_function
def load_stops(transitions: tl.tensor, num_labels: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """The last column of the table."""
    lanes = tl.arange(0, BLOCK)
    return tl.load(transitions + lanes * (num_labels + 1) + num_labels, mask=lanes < num_labels, other=-INF)


@Kernel
def sweep_chunks(
    scores: tl.tensor,
    transitions: Floats,
    transposed: Floats,
    offsets: Longs,
    order: Ints,
    counts: Ints,
    crossings: Floats,
    levels: Doubles,
    alpha: Floats,
    beta: Floats,
    scales: Floats,
    parts: Doubles,
    side: tl.int32,
    num_sides: tl.int32,
    stride: tl.int32,
    chunk_size: tl.int32,
    num_chunks: tl.int32,
    num_labels: tl.int32,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
    PAIRED: tl.constexpr,
) -> None:
    """Program (chunk, d) sweeps forwards if d is 0 and `alpha` is given, and otherwise backwards.

    They write the live rows of `alpha` and `beta`, which are `stride` apart. A table that is read at every step comes
    `transposed` too. If `parts` [B,chunks,sides] is given, it gets each chunk's part of the weighted log Z, negated on
    any side but the last, and a sequence with no path loses its scale.
    """
    program, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    sequence, forwards = program // num_chunks, (tl.program_id(1) == 0) & given(alpha)
    chunk = find_chunk(
        tl.load(offsets + sequence), tl.load(counts + sequence), tl.program_id(0) % num_chunks, chunk_size
    )
    total = tl.zeros((), tl.float64)
    if chunk.index < chunk.used:
        table, outputs, slot = transitions, alpha, chunk.slot
        if not forwards:
            outputs, slot = beta, chunk.slot + chunk.steps
            if given(transposed):
                table = transposed
        walk = Walk(scores, order, table, num_labels + 1, forwards | given(transposed), forwards, num_labels)
        stops = load_stops(transitions, num_labels, BLOCK)
        state, is_end = stops, chunk.index == chunk.used - 1
        if forwards:
            state, shift = first_state(walk, chunk.begin, BLOCK, PAIRED)
            total += tl.where(chunk.index == 0, shift, 0.0).to(tl.float64)
        state = carry(walk, state, chunk, crossings, levels, LOGS, TILE)

        row = tl.load(order + slot).to(tl.int64)
        at_edge = tl.where(forwards, chunk.index == 0, is_end)  # any other row is stored by the chunk that reaches it
        tl.store(outputs + row * stride + lanes, state, mask=(lanes < num_labels) & at_edge)
        if not PAIRED:  # noqa: SIM102 (the first test is made while compiling)
            if not forwards:
                state, shift = recentre(state, load_vector(scores + row * num_labels, lanes, num_labels))
        state, shifts = sum_steps(walk, state, slot, chunk.steps, outputs, stride, TILE, PAIRED)
        total += shifts + tl.where(is_end, log_sum_exp(state + stops, 0), tl.max(state, 0)).to(tl.float64)

    if forwards & given(parts):
        scale = tl.load(scales + sequence)
        part = tl.where((scale == 0) & (total == -INF), 0.0, scale * total)
        tl.store(parts + program * num_sides + side, tl.where(side + 1 < num_sides, -part, part))
        # Only the last chunk may do this: it has read the scale, and its own part makes the sum infinite.
        tl.debug_barrier()
        tl.store(scales + sequence, 0.0, mask=(total == -INF) & (chunk.index == chunk.used - 1))
