"""From the sweeps' messages to the loss and the gradients.

    p(y_t = j)                 = softmax_j(alpha[t, j] + beta[t, j])
    p(y_{t-1} = i, y_t = j)    = softmax_i(alpha[t - 1, i] + transitions[i, j]) * p(y_t = j)

Each row is normalised by itself, so errors do not build up along a sequence and rows can be shared out freely. Summed
over rows, the second line is a matrix product. There are no atomic additions: programs write partial counts, which are
then added in a fixed order, so results repeat.

The NLL is not taken as log Z - gold, which cancels badly. The path's probability is a product of softmaxes, read
backwards, so the NLL is a sum of terms that are each accurate and never negative:

    NLL = sum_t -log softmax_i(alpha[t, i] + transitions[i, y_{t+1}])[y_t]        y_{T+1} = stop
"""

import triton.language as tl

from torchlinear.kernels.cuda.launch import Doubles, Floats, Ints, Kernel, Longs, device_function
from torchlinear.kernels.cuda.listing import read_slots
from torchlinear.kernels.cuda.reduction import ROWS, divisor_of, program_slots, store_sum
from torchlinear.kernels.cuda.tiles import (
    INF,
    centred,
    exp,
    given,
    load_rows,
    load_tile,
    load_vector,
    safe_shift,
    softmax,
    surprise,
    tile_places,
)

# The product loses terms below 2^-126. They cannot matter unless a marginal is this many times their sum.
_LARGEST_RATIO = tl.constexpr(2.0**60)


@device_function
def logits_before(
    scores: tl.tensor,
    transitions: tl.tensor,
    alpha: tl.tensor,
    rows: tl.tensor,
    next_rows: tl.tensor,
    next_labels: tl.tensor,
    num_labels: tl.tensor,
    BLOCK: tl.constexpr,
    PAIRED: tl.constexpr,
) -> tl.tensor:
    """The log odds of each label at `rows`, given the `next_labels`. A next row of -1 means that the sequence stops."""
    lanes = tl.arange(0, BLOCK)[None, :]
    inside = (rows >= 0)[:, None] & (lanes < num_labels)
    columns = tl.where(next_rows >= 0, next_labels, num_labels)[:, None]
    logits = tl.load(transitions + lanes * (num_labels + 1) + columns, mask=inside, other=-INF)
    if PAIRED:
        places = (next_rows[:, None] * (num_labels + 1) + lanes) * num_labels + columns
        pairs = tl.load(scores + places, mask=inside & (next_rows >= 0)[:, None], other=-INF)
        logits += tl.where((next_rows >= 0)[:, None], centred(pairs, 1), 0.0)
    return logits + tl.load(alpha + rows[:, None] * num_labels + lanes, mask=inside, other=-INF)


@device_function
def load_marginals(
    alpha: tl.tensor,
    beta: tl.tensor,
    rows: tl.tensor,
    targets: tl.tensor,
    num_labels: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The probability of the labels `targets` at each of the `rows`; 0 at a row of -1, or if there is no path."""
    lanes, starts, live = tl.arange(0, BLOCK), rows * num_labels, rows >= 0
    joint = load_rows(alpha, starts, live, lanes, num_labels) + load_rows(beta, starts, live, lanes, num_labels)
    if targets.shape[0] == BLOCK:
        marginals = softmax(joint, 1)
    else:
        top = safe_shift(tl.max(joint, 1, keep_dims=True))
        total = tl.sum(exp(joint - top), 1, keep_dims=True)
        own = load_rows(alpha, starts, live, targets, num_labels) + load_rows(beta, starts, live, targets, num_labels)
        marginals = exp(own - top) / tl.where(total == 0, 1.0, total)
    return marginals


@Kernel
def differentiate_rows(
    scores: tl.tensor,
    transitions: Floats,
    offsets: Longs,
    order: Ints,
    owners: Ints,
    gold: Ints,
    scales: Floats,
    shares: Floats,
    alpha: Floats,
    beta: Floats,
    parts: Doubles,
    score_gradient: Floats,
    partial_counts: Floats,
    side: tl.int32,
    num_sides: tl.int32,
    num_rows: tl.int64,
    num_sequences: tl.int64,
    num_splits: tl.int32,
    reduction: tl.int32,
    num_labels: tl.int32,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
    PAIRED: tl.constexpr,
) -> None:
    """Program (p, q) takes its `program_slots`, and tile q of the labels.

    Given `gold`, it writes its part of the NLL in `parts`. Given `beta`, it writes `score_gradient` (like the scores)
    and `partial_counts` [programs,K+1,K+1]. Any side but the first adds to them, and any but the last is negated.
    """
    slot, end = program_slots(offsets, num_rows, num_splits, reduction)
    size, first, adding = num_labels, tl.program_id(1) * TILE, side > 0
    sources, targets = tl.arange(0, BLOCK), first + tl.arange(0, TILE)
    per_scale = tl.where(side + 1 < num_sides, -1.0, 1.0) / divisor_of(shares, num_sequences, reduction)
    MULTIPLIES: tl.constexpr = not PAIRED and BLOCK <= 128
    if MULTIPLIES:
        odds = exp(centred(load_tile(transitions, size + 1, True, first, size, BLOCK, TILE), 0))
    counts = tl.zeros((BLOCK, TILE), tl.float32)
    starts, stops = tl.zeros((TILE,), tl.float32), tl.zeros((TILE,), tl.float32)
    losses = tl.zeros((ROWS,), tl.float64)

    while slot < end:
        slots = slot + tl.arange(0, ROWS)
        rows, owner, before, after = read_slots(order, owners, slots, end, num_rows)
        live = tl.where(owner >= 0, rows, -1)
        scale = tl.load(scales + owner, mask=owner >= 0, other=0.0)
        label = tl.load(gold + slots, mask=given(gold) & (owner >= 0), other=-1)
        if given(gold) & (first == 0):
            next_labels = tl.maximum(tl.load(gold + slots + 1, mask=after >= 0, other=0), 0)
            terms = surprise(
                logits_before(scores, transitions, alpha, live, after, next_labels, size, BLOCK, PAIRED), label, BLOCK
            )
            # The terms of an illegal path, whose scale is 0, must still add up to infinity.
            losses += tl.where(owner >= 0, terms * tl.where(scale == 0, 1.0, scale), 0.0).to(tl.float64)

        if given(beta):
            factors = (scale * per_scale)[:, None]
            marginals = load_marginals(alpha, beta, live, targets, size, BLOCK)
            is_gold = (label[:, None] == targets[None, :]).to(tl.float32)
            singles = factors * (marginals - is_gold)
            starts += tl.sum(tl.where((before < 0)[:, None], singles, 0.0), 0)
            stops += tl.sum(tl.where((after < 0)[:, None], singles, 0.0), 0)
            if PAIRED:
                singles, rows = tl.where((before < 0)[:, None], singles, 0.0), rows * (size + 1) + size
            inside = (slots < end)[:, None] & (targets < size)[None, :]
            store_sum(score_gradient + rows[:, None] * size + targets[None, :], singles, inside, adding)

            remaining = tl.minimum(end - slot, ROWS).to(tl.int32)
            if MULTIPLIES:
                earlier = exp(centred(load_rows(alpha, before * size, before >= 0, sources, size), 1))
                reach = tl.dot(earlier, odds, input_precision="ieee")
                wanted = tl.where((before >= 0)[:, None], marginals, 0.0)
                if tl.max((wanted > reach * _LARGEST_RATIO).to(tl.int32)) == 0:
                    ratios = factors * wanted / tl.where(reach == 0, 1.0, reach)
                    previous = tl.load(gold + slots - 1, mask=given(gold) & (before >= 0), other=-1)
                    was_gold = (sources[:, None] == previous[None, :]).to(tl.float32)
                    counts += odds * tl.dot(tl.trans(earlier), ratios, input_precision="ieee")
                    counts = tl.dot(was_gold, -factors * is_gold, counts, input_precision="ieee")
                    remaining *= 0

            # What the product could not do is done in log space, a row at a time.
            while remaining > 0:
                remaining -= 1
                own = slot + remaining
                row, sequence, prior, _ = read_slots(order, owners, own, end, num_rows)
                pairs = tl.zeros((BLOCK, TILE), tl.float32)
                if prior >= 0:
                    logits = load_tile(transitions, size + 1, True, first, size, BLOCK, TILE)
                    if PAIRED:
                        logits += centred(
                            load_tile(scores + row * ((size + 1) * size), size, True, first, size, BLOCK, TILE), 0
                        )
                    logits += load_vector(alpha + prior * size, sources, size)[:, None]
                    pairs = softmax(logits, 0) * load_marginals(
                        alpha, beta, tl.full((1,), row, tl.int64), targets, size, BLOCK
                    )
                    from_gold = sources == tl.load(gold + own - 1, mask=given(gold), other=-1)
                    to_gold = targets == tl.load(gold + own, mask=given(gold), other=-1)
                    pairs -= (from_gold[:, None] & to_gold[None, :]).to(tl.float32)
                    pairs *= tl.load(scales + sequence) * per_scale
                    counts += pairs
                if PAIRED:
                    places, there = tile_places(size, True, first, size, BLOCK, TILE)
                    flat = tl.reshape(pairs, (BLOCK * TILE,))
                    store_sum(score_gradient + row * ((size + 1) * size) + places, flat, there, adding)
        slot += ROWS

    program = tl.program_id(0).to(tl.int64)
    tl.store(parts + program, tl.sum(losses, 0), mask=given(gold) & (first == 0))
    if given(beta):
        table, known = partial_counts + program * (size + 1) * (size + 1), targets < size
        store_sum(table + sources[:, None] * (size + 1) + targets, counts, (sources < size)[:, None] & known, adding)
        store_sum(table + size * (size + 1) + targets, starts, known, adding)
        store_sum(table + targets * (size + 1) + size, stops, known, adding)
        tl.store(table + size * (size + 1) + size, 0.0, mask=first == 0)
