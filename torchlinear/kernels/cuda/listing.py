"""List each sequence's live rows, so that no other kernel needs to look at a mask.

A sequence has as many *slots* as rows, with the same numbers. `order` [N] gives each slot's row: the live rows come
first, in their order, and `counts` [B] says how many there are. So the token before is always in the slot before.
"""

import triton.language as tl

from torchlinear.kernels.cuda.launch import Flags, Floats, Ints, Kernel, Longs, device_function
from torchlinear.kernels.cuda.tiles import IGNORE, INF, given

# What a reduction does. Any other code is a plain sum.
PER_SEQUENCE, BY_SEQUENCES, BY_TOKENS = tl.constexpr(0), tl.constexpr(2), tl.constexpr(3)


@device_function
def list_rows(
    order: tl.tensor, mask: tl.tensor, labels: tl.tensor, begin: tl.tensor, end: tl.tensor, SPAN: tl.constexpr
) -> tl.tensor:
    """Fill in one sequence's part of `order`, SPAN rows at a time, and return its number of live rows."""
    count = tl.zeros((), tl.int32)
    start = begin
    while start < end:
        rows = start + tl.arange(0, SPAN)
        inside = rows < end
        live = inside & (tl.load(mask + rows, mask=inside & given(mask), other=1) != 0)
        if labels is not None:
            live &= tl.load(labels + rows, mask=inside & given(labels), other=0) != IGNORE
        through = count + tl.cumsum(live.to(tl.int32), 0)
        slots = tl.where(live, begin + through - 1, end - 1 - (rows - begin - through))
        tl.store(order + slots, rows.to(tl.int32), mask=inside)
        count += tl.sum(live.to(tl.int32), 0)
        start += SPAN
    tl.debug_barrier()  # threads are about to read slots that other threads wrote
    return count


@Kernel
def list_sequences(
    scores: tl.tensor,
    transitions: Floats,
    offsets: Longs,
    mask: Flags,
    labels: Longs,
    weights: Floats,
    order: Ints,
    counts: Ints,
    owners: Ints,
    gold: Ints,
    scales: Floats,
    shares: Floats,
    reduction: tl.int32,
    num_labels: tl.int32,
    paired: tl.int32,
    SPAN: tl.constexpr,
) -> None:
    """One program a sequence writes `order` and `counts`, and, if `scales` is given, what a loss needs.

    For each slot that is its sequence (-1 if it is dead), and its `gold` label (-1 if that is out of range). For each
    sequence it is the factor on its gradients, which is 0 for an illegal path, and its share of the mean's divisor.
    A sequence of weight 0 counts as empty.
    """
    sequence = tl.program_id(0).to(tl.int64)
    begin, end = tl.load(offsets + sequence), tl.load(offsets + sequence + 1)
    count = list_rows(order, mask, labels, begin, end, SPAN)
    weight = tl.load(weights + sequence, mask=given(weights) & (count > 0), other=(count > 0).to(tl.float32))
    tl.store(counts + sequence, tl.where(weight == 0, 0, count))
    if given(scales):
        illegal = tl.zeros((SPAN,), tl.int1)
        start = begin
        while start < end:
            slots = start + tl.arange(0, SPAN)
            live = slots < begin + count
            tl.store(owners + slots, tl.where(live & (weight != 0), sequence, -1).to(tl.int32), mask=slots < end)
            live &= given(labels)
            rows = tl.load(order + slots, mask=live, other=0).to(tl.int64)
            label = tl.load(labels + rows, mask=live, other=0)
            good = (label >= 0) & (label < num_labels)
            tl.device_assert(good, "a label is out of range: labels must be from 0 to num_labels - 1, or -100")
            tl.store(gold + slots, tl.where(good, label, -1).to(tl.int32), mask=live)

            follows = live & (slots > begin)
            previous = tl.load(labels + tl.load(order + slots - 1, mask=follows, other=0), mask=follows, other=0)
            live &= good & (previous >= 0) & (previous < num_labels)
            previous = tl.where(follows, previous, num_labels)
            entry = tl.where(paired != 0, rows * (num_labels + 1) + previous, rows) * num_labels + label
            stop = transitions + label * (num_labels + 1) + num_labels
            illegal |= tl.load(scores + entry, mask=live, other=0.0).to(tl.float32) == -INF
            illegal |= tl.load(transitions + previous * (num_labels + 1) + label, mask=live, other=0.0) == -INF
            illegal |= tl.load(stop, mask=live & (slots == begin + count - 1), other=0.0) == -INF
            start += SPAN
        tl.store(scales + sequence, tl.where(tl.max(illegal.to(tl.int32), 0) > 0, 0.0, weight))
        tl.store(shares + sequence, tl.where(reduction == BY_TOKENS, weight * count.to(tl.float32), weight))


@device_function
def read_slots(order: tl.tensor, owners: tl.tensor, slots: tl.tensor, end: tl.tensor, num_rows: tl.tensor) -> tl.tuple:
    """For the `slots` below `end`: their rows, their sequences, and the rows before and after, or -1."""
    rows = tl.load(order + slots, mask=slots < end, other=-1).to(tl.int64)
    owner = tl.load(owners + slots, mask=slots < end, other=-1)
    follows = tl.load(owners + slots - 1, mask=(owner >= 0) & (slots > 0), other=-2) == owner
    continues = tl.load(owners + slots + 1, mask=(owner >= 0) & (slots + 1 < num_rows), other=-2) == owner
    before = tl.load(order + slots - 1, mask=follows, other=-1).to(tl.int64)
    return rows, owner, before, tl.load(order + slots + 1, mask=continues, other=-1).to(tl.int64)
