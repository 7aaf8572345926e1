"""A MEMM's loss and scores, as `kernels.local` defines them. No token waits for another, so rows are shared out."""

import triton.language as tl

from torchlinear.kernels.cuda.launch import Doubles, Floats, Ints, Kernel, Longs, device_function
from torchlinear.kernels.cuda.listing import read_slots
from torchlinear.kernels.cuda.reduction import ROWS, divisor_of, program_slots
from torchlinear.kernels.cuda.sweeps import load_stops
from torchlinear.kernels.cuda.tiles import (
    INF,
    exp,
    given,
    load_rows,
    load_vector,
    log_sum_exp,
    safe_shift,
    softmax,
    surprise,
)


@Kernel
def differentiate_softmaxes(
    scores: tl.tensor,
    transitions: Floats,
    offsets: Longs,
    order: Ints,
    owners: Ints,
    gold: Ints,
    scales: Floats,
    shares: Floats,
    parts: Doubles,
    score_gradient: Floats,
    partial_counts: Floats,
    paired: tl.int32,
    num_rows: tl.int64,
    num_sequences: tl.int64,
    num_splits: tl.int32,
    reduction: tl.int32,
    num_labels: tl.int32,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """As `differentiate_rows`, with tile q of the previous labels. A paired `score_gradient` comes as zeros."""
    slot, end = program_slots(offsets, num_rows, num_splits, reduction)
    size, first = num_labels, tl.program_id(1) * TILE
    lanes, histories = tl.arange(0, BLOCK), first + tl.arange(0, TILE)
    divisor = divisor_of(shares, num_sequences, reduction)
    may_stop = load_stops(transitions, size, BLOCK) > -INF
    counts, starts = tl.zeros((TILE, BLOCK), tl.float32), tl.zeros((BLOCK,), tl.float32)
    losses = tl.zeros((ROWS,), tl.float64)
    while slot < end:
        slots = slot + tl.arange(0, ROWS)
        rows, owner, before, after = read_slots(order, owners, slots, end, num_rows)
        live = owner >= 0
        scale, label = tl.load(scales + owner, mask=live, other=0.0), tl.load(gold + slots, mask=live, other=-1)
        previous = tl.maximum(tl.load(gold + slots - 1, mask=before >= 0, other=size), 0)
        places = tl.where(paired != 0, rows * (size + 1) + previous, rows) * size
        moves = load_rows(transitions, previous * (size + 1), live, lanes, size)
        moves += tl.where((after >= 0)[:, None] | may_stop[None, :], 0.0, -INF)
        own = load_rows(scores, places, live, lanes, size)
        logits = (own - safe_shift(tl.max(tl.where(moves > -INF, own, -INF), 1, keep_dims=True))) + moves
        terms = surprise(logits, label, BLOCK) * tl.where(scale == 0, 1.0, scale)
        losses += tl.where(live, terms, 0.0).to(tl.float64)
        if given(partial_counts):
            slopes = (scale / divisor)[:, None] * (
                softmax(logits, 1) - (label[:, None] == lanes[None, :]).to(tl.float32)
            )
            inside = (slots < end)[:, None] & (lanes < size)[None, :] & (first == 0)
            tl.store(score_gradient + places[:, None] + lanes[None, :], slopes, mask=inside)
            starts += tl.sum(tl.where((before < 0)[:, None], slopes, 0.0), 0)
            counts = tl.dot(
                (histories[:, None] == previous[None, :]).to(tl.float32), slopes, counts, input_precision="ieee"
            )
        slot += ROWS

    program = tl.program_id(0).to(tl.int64)
    tl.store(parts + program, tl.sum(losses, 0), mask=first == 0)
    if given(partial_counts):
        table, known = partial_counts + program * (size + 1) * (size + 1), histories < size
        tl.store(table + histories[:, None] * (size + 1) + lanes, counts, mask=known[:, None] & (lanes < size))
        tl.store(table + histories * (size + 1) + size, 0.0, mask=known)
        tl.store(table + size * (size + 1) + lanes, starts, mask=(lanes < size) & (first == 0))
        tl.store(table + size * (size + 1) + size, 0.0, mask=first == 0)


@device_function
def _peaks(scores: tl.tensor, rows: tl.tensor, depth: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """[ROWS,1]: the best of the `depth` vectors of each row."""
    best = tl.full((ROWS, BLOCK), -INF, tl.float32)
    index = 0
    while index < depth:
        best = tl.maximum(best, load_rows(scores, (rows * depth + index) * size, rows >= 0, tl.arange(0, BLOCK), size))
        index += 1
    return safe_shift(tl.max(best, 1, keep_dims=True))


@Kernel
def fold_normalisers(
    scores: tl.tensor,
    transitions: Floats,
    order: Ints,
    owners: Ints,
    result: Floats,
    depth: tl.int32,
    num_rows: tl.int64,
    num_labels: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    """Write ROWS rows of the `result`. A row of scores holds `depth` vectors: 1, or K+1 if they are paired."""
    size, lanes = num_labels, tl.arange(0, BLOCK)
    slots = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    rows, owner, before, after = read_slots(order, owners, slots, num_rows, num_rows)
    live, inside = owner >= 0, (lanes < size)[None, :]
    is_next_last = (read_slots(order, owners, slots + 1, num_rows, num_rows)[3] < 0)[:, None]

    # The next token's normaliser after each label of this one, summed a label at a time about a running maximum.
    next_peaks = _peaks(scores, after, depth, size, BLOCK)
    next_scores = scores + (after[:, None] * depth + tl.where(depth > 1, lanes, 0)[None, :]) * size
    top, total = tl.full((ROWS, BLOCK), -INF, tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
    label = 0
    while label < size:
        term = tl.load(next_scores + label, mask=(after >= 0)[:, None] & inside, other=-INF).to(tl.float32) - next_peaks
        term += tl.load(transitions + lanes * (size + 1) + label, mask=lanes < size, other=-INF)[None, :]
        term += tl.where(is_next_last & (tl.load(transitions + label * (size + 1) + size) == -INF), -INF, 0.0)
        higher = tl.maximum(top, term)
        total = total * exp(top - safe_shift(higher)) + exp(term - safe_shift(higher))
        top = higher
        label += 1
    # A history that no label may follow is on no legal path, whatever is subtracted for it.
    folded = safe_shift(safe_shift(top) + tl.log(total))

    peaks = _peaks(scores, tl.where(live, rows, -1), depth, size, BLOCK)
    closing = tl.where((after >= 0)[:, None] | (load_stops(transitions, size, BLOCK) > -INF)[None, :], 0.0, -INF)
    opening = load_rows(scores, (rows * depth + depth - 1) * size, live & (before < 0), lanes, size) - peaks + closing
    opening += load_vector(transitions + size * (size + 1), lanes, size)[None, :]
    change = closing - safe_shift(log_sum_exp(opening, 1))[:, None] - folded
    index = 0
    while index < depth:
        places = (rows * depth + index) * size
        values = tl.where(live[:, None], load_rows(scores, places, live, lanes, size) - peaks + change, 0.0)
        tl.store(result + places[:, None] + lanes[None, :], values, mask=(rows >= 0)[:, None] & inside)
        index += 1
