"""Share rows out among programs, add up what they found in a fixed order, and scale it in the backward pass.

A *group* is a sequence if the reduction keeps sequences apart, and otherwise the whole batch. Its slots are cut into
*splits*, one for each program.
"""

import triton.language as tl

from torchlinear.kernels.cuda.launch import Doubles, Floats, Kernel, Longs, device_function
from torchlinear.kernels.cuda.listing import BY_SEQUENCES, BY_TOKENS, PER_SEQUENCE
from torchlinear.kernels.cuda.tiles import add_up

ROWS = tl.constexpr(16)
"""How many rows a program takes at a time: the least that a matrix product allows."""


@device_function
def program_slots(offsets: tl.tensor, num_rows: tl.tensor, num_splits: tl.tensor, reduction: tl.tensor) -> tl.tuple:
    """The first slot of this program's split, and the end."""
    program = tl.program_id(0).to(tl.int64)
    begin = tl.load(offsets + program // num_splits, mask=reduction == PER_SEQUENCE, other=0)
    end = tl.load(offsets + program // num_splits + 1, mask=reduction == PER_SEQUENCE, other=num_rows)
    each = (end - begin + num_splits - 1) // num_splits
    begin += program % num_splits * each
    return begin, tl.minimum(end, begin + each)


@device_function
def divisor_of(shares: tl.tensor, num_sequences: tl.tensor, reduction: tl.tensor) -> tl.tensor:
    """What the reduction divides by. Where the shares sum to 0 so does everything else, and 1 will do."""
    averages = (reduction == BY_SEQUENCES) | (reduction == BY_TOKENS)
    total = add_up(shares, tl.where(averages, num_sequences, 0)).to(tl.float32)
    return tl.where(total == 0, 1.0, total)


@device_function
def store_sum(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor, adding: tl.tensor) -> None:
    """Store `values`, on top of what is there if `adding`."""
    tl.store(pointers, values + tl.load(pointers, mask=mask & adding, other=0.0), mask=mask)


@Kernel
def reduce_results(
    values: Floats,
    counts: Floats,
    parts: Doubles,
    shares: Floats,
    partial_counts: Floats,
    num_parts: tl.int64,
    num_sequences: tl.int64,
    num_splits: tl.int32,
    num_entries: tl.int32,
    reduction: tl.int32,
    is_difference: tl.int32,
    SPLITS: tl.constexpr,
    ENTRIES: tl.constexpr,
) -> None:
    """Add `parts` [groups,parts] into `values` [groups], and `partial_counts` [groups,splits,entries] into `counts`."""
    group = tl.program_id(0).to(tl.int64)
    entries = tl.program_id(1) * ENTRIES + tl.arange(0, ENTRIES)
    totals = tl.zeros((SPLITS, ENTRIES), tl.float32)
    start = 0
    while start < num_splits:
        splits = start + tl.arange(0, SPLITS)[:, None]
        inside = (splits < num_splits) & (entries[None, :] < num_entries)
        places = (group * num_splits + splits) * num_entries + entries[None, :]
        totals += tl.load(partial_counts + places, mask=inside, other=0.0)
        start += SPLITS
    tl.store(counts + group * num_entries + entries, tl.sum(totals, 0), mask=entries < num_entries)
    if tl.program_id(1) == 0:
        value = add_up(parts + group * num_parts, num_parts).to(tl.float32) / divisor_of(
            shares, num_sequences, reduction
        )
        tl.store(values + group, tl.where((is_difference != 0) & (value < 0), 0.0, value))


@Kernel
def scale_results(
    to_scores: tl.tensor,
    to_transitions: Floats,
    by_row: Floats,
    by_table: Floats,
    offsets: Longs,
    factors: Floats,
    num_rows: tl.int64,
    num_groups: tl.int64,
    factor_stride: tl.int64,
    row_size: tl.int64,
    num_splits: tl.int32,
    num_entries: tl.int32,
    apart: tl.int32,
    SPLITS: tl.constexpr,
    ENTRIES: tl.constexpr,
) -> None:
    """The backward pass: multiply each group's gradients by its factor, and add up the groups' tables.

    The first groups * splits programs take the rows, and each of the others takes ENTRIES entries of the table.
    """
    program = tl.program_id(0).to(tl.int64)
    if program < num_groups * num_splits:
        group = program // num_splits
        factor = tl.load(factors + group * factor_stride)
        begin = tl.load(offsets + group, mask=apart != 0, other=0) * row_size
        end = tl.load(offsets + group + 1, mask=apart != 0, other=num_rows) * row_size
        begin += (program % num_splits) * SPLITS * ENTRIES
        while begin < end:
            places = begin + tl.arange(0, SPLITS * ENTRIES)
            tl.store(to_scores + places, factor * tl.load(by_row + places, mask=places < end), mask=places < end)
            begin += num_splits * SPLITS * ENTRIES
    else:
        entries = (program - num_groups * num_splits) * ENTRIES + tl.arange(0, ENTRIES)
        totals = tl.zeros((SPLITS, ENTRIES), tl.float32)
        start = tl.zeros((), tl.int64)
        while start < num_groups:
            groups = start + tl.arange(0, SPLITS)[:, None]
            inside = (groups < num_groups) & (entries[None, :] < num_entries)
            tables = tl.load(by_table + groups * num_entries + entries[None, :], mask=inside, other=0.0)
            totals += tables * tl.load(factors + groups * factor_stride, mask=groups < num_groups, other=0.0)
            start += SPLITS
        tl.store(to_transitions + entries, tl.sum(totals, 0), mask=entries < num_entries)
