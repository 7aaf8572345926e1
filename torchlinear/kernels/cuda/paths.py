"""Many paths of a sequence: the k best, and samples. Both come with `paths` filled with -100."""

import triton.language as tl

from torchlinear.kernels.cuda.gradients import logits_before
from torchlinear.kernels.cuda.launch import Doubles, Floats, Ints, Kernel, Longs
from torchlinear.kernels.cuda.step import Walk, load_pairs
from torchlinear.kernels.cuda.sweeps import first_state
from torchlinear.kernels.cuda.tiles import INF, centred, exp, first_maximum, load_tile, safe_shift

_RANKS = tl.constexpr(32)  # traced back at a time


@Kernel
def rank_paths(
    scores: tl.tensor,
    transitions: Floats,
    offsets: Longs,
    order: Ints,
    counts: Ints,
    lists: Floats,
    pointers: Ints,
    paths: Longs,
    best_scores: Floats,
    k: tl.int64,
    num_rows: tl.int64,
    num_labels: tl.int32,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
    PAIRED: tl.constexpr,
) -> None:
    """Write a sequence's part of `paths` [k,N] and `best_scores` [B,k], by keeping the k best ways into each label.

    Each label's ways are a sorted list, so a step merges K lists, taking the best of their heads k times. Stopping is
    one more step, into label 0. `lists` [B,2,K,k+1] holds those of two steps, each with its label's emission after it.
    `pointers` [N,K,k] holds, at the slot that a step leaves, the label * k + rank that each way comes from.
    """
    sequence, size, lanes = tl.program_id(0).to(tl.int64), num_labels, tl.arange(0, BLOCK)
    begin, count = tl.load(offsets + sequence), tl.load(counts + sequence)
    walk = Walk(scores, order, transitions, size + 1, True, True, size)
    old, new = lists + sequence * 2 * size * (k + 1), lists + (sequence * 2 + 1) * size * (k + 1)
    lifts, total = tl.zeros((BLOCK,), tl.float32), tl.zeros((), tl.float64)  # a way's score is its list's entry + lift
    if count > 0:
        lifts, shift = first_state(walk, begin, BLOCK, PAIRED)
        total += shift.to(tl.float64)
    tl.store(old + lanes * (k + 1), 0.0, mask=lanes < size)
    tl.debug_barrier()

    step = 1
    while step <= count:
        stopping, ranks = step == count, tl.where(step == 1, 1, k).to(tl.int32)
        row = tl.load(order + begin + step, mask=step < count, other=0).to(tl.int64)
        back = pointers + (begin + step - 1) * size * k
        first = 0
        while first < tl.where(stopping, 1, size):
            targets = first + tl.arange(0, TILE)
            moves = load_tile(transitions + tl.where(stopping, size, 0), size + 1, True, first, size, BLOCK, TILE)
            if PAIRED:
                pairs = tl.where(stopping, 0.0, load_pairs(walk, row, first, BLOCK, TILE))
                emission = safe_shift(tl.max(pairs, 0))
                moves += pairs - emission[None, :]
            else:
                emission = tl.load(scores + row * size + targets, mask=(targets < size) & (step < count), other=0.0)
            tl.store(new + targets * (k + 1) + k, emission, mask=targets < size)
            heads = tl.zeros((BLOCK, TILE), tl.int32)
            rank = 0
            while rank < k:
                places = tl.reshape(lanes[:, None] * (k + 1).to(tl.int32) + heads, (BLOCK * TILE,))
                there = tl.reshape((heads < ranks) & (lanes < size)[:, None], (BLOCK * TILE,))
                ways = tl.reshape(tl.load(old + places, mask=there, other=-INF), (BLOCK, TILE))
                top, best = first_maximum((ways + lifts[:, None]) + moves, lanes[:, None], BLOCK)
                taken = lanes[:, None] == best[None, :]
                tl.store(new + targets * (k + 1) + rank, top, mask=targets < size)
                tl.store(
                    back + targets * k + rank, best * k + tl.sum(tl.where(taken, heads, 0), 0), mask=targets < size
                )
                heads += taken.to(tl.int32)
                rank += 1
            first += TILE
        tl.debug_barrier()
        if step < count:
            emissions = tl.load(new + lanes * (k + 1) + k, mask=lanes < size, other=-INF)
            peak = safe_shift(tl.max(emissions + tl.load(new + lanes * (k + 1), mask=lanes < size, other=-INF), 0))
            lifts = emissions - peak
            total += peak.to(tl.float64)
        old, new = new, old
        step += 1

    spoilt = ~(total + tl.load(old).to(tl.float64) < INF)
    start = 0
    while start < k:
        entries = (start + tl.arange(0, _RANKS)).to(tl.int64)
        values = tl.load(old + entries, mask=(entries < k) & ((count > 0) | (entries == 0)), other=-INF)
        values = tl.where(spoilt, float("nan"), (total + values.to(tl.float64)).to(tl.float32))
        tl.store(best_scores + sequence * k + entries, values, mask=entries < k)
        found, own = (entries < k) & (tl.abs(values) < INF), paths + entries * num_rows
        slot = begin + count - 1
        while slot >= begin:
            entries = tl.load(pointers + slot * size * k + entries, mask=found, other=0).to(tl.int64)
            tl.store(own + tl.load(order + slot), (entries.to(tl.int32) // k.to(tl.int32)).to(tl.int64), mask=found)
            slot -= 1
        start += _RANKS


@Kernel
def draw_paths(
    scores: tl.tensor,
    transitions: Floats,
    offsets: Longs,
    order: Ints,
    counts: Ints,
    alpha: Floats,
    uniforms: Doubles,
    paths: Longs,
    num_draws: tl.int64,
    num_rows: tl.int64,
    num_labels: tl.int32,
    BLOCK: tl.constexpr,
    DRAWS: tl.constexpr,
    PAIRED: tl.constexpr,
) -> None:
    """Draw DRAWS paths of a sequence from the last label back, turning each of `uniforms` [S,N] into one label."""
    program, each = tl.program_id(0).to(tl.int64), (num_draws + DRAWS - 1) // DRAWS
    sequence, draws = program // each, program % each * DRAWS + tl.arange(0, DRAWS)
    lanes = tl.arange(0, BLOCK)[None, :]
    begin = tl.load(offsets + sequence)
    slot = begin + tl.load(counts + sequence) - 1
    found = draws < num_draws
    next_rows, labels = tl.full((DRAWS,), -1, tl.int64), tl.zeros((DRAWS,), tl.int32)
    while slot >= begin:
        rows = tl.full((DRAWS,), tl.load(order + slot).to(tl.int64), tl.int64)
        numbers = tl.load(uniforms + draws * num_rows + rows, mask=found, other=0.0).to(tl.float32)
        odds = exp(
            centred(logits_before(scores, transitions, alpha, rows, next_rows, labels, num_labels, BLOCK, PAIRED), 1)
        )
        total = tl.sum(odds, 1)
        found &= total > 0  # no path, and NaN, both show at the last token
        # Rounding may leave no sum above the number. Then it draws the last label that can be drawn.
        last = tl.max(tl.where(odds > 0, lanes, 0), 1)
        passed = (tl.cumsum(odds, 1) > (numbers * total)[:, None]) & (odds > 0)
        labels, next_rows = tl.min(tl.where(passed, lanes, last[:, None]), 1), rows
        tl.store(paths + draws * num_rows + rows, labels.to(tl.int64), mask=found)
        slot -= 1
