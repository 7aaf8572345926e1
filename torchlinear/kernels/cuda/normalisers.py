"""A matrix product in log space, which gives a MEMM's local normalisers, and its gradient.

    result[n, h] = logsumexp_k (scores[n, k] + table[h, k])

Each entry is summed about its own maximum, so the result is exact where a product of exponentials would underflow.
"""

import triton.language as tl

from torchlinear.kernels.cuda.launch import Floats, Kernel
from torchlinear.kernels.cuda.tiles import INF, exp, safe_shift


@Kernel
def multiply_logs(
    scores: Floats,
    table: Floats,
    result: Floats,
    num_rows: tl.int64,
    num_histories: tl.int32,
    num_labels: tl.int32,
    SIDE: tl.constexpr,
) -> None:
    """Write one SIDE by SIDE tile of `result` [N,H], from `scores` [N,K] and `table` [H,K]."""
    rows = tl.program_id(0).to(tl.int64) * SIDE + tl.arange(0, SIDE)[:, None]
    histories = tl.program_id(1).to(tl.int64) * SIDE + tl.arange(0, SIDE)[None, :]
    top = tl.full((SIDE, SIDE), -INF, tl.float32)
    total = tl.zeros((SIDE, SIDE), tl.float32)
    label = 0
    while label < num_labels:
        left = tl.load(scores + rows * num_labels + label, mask=rows < num_rows, other=0.0)
        right = tl.load(table + histories * num_labels + label, mask=histories < num_histories, other=0.0)
        term = left + right
        higher = tl.maximum(top, term)
        shift = safe_shift(higher)
        total = total * exp(top - shift) + exp(term - shift)
        top = higher
        label += 1
    inside = (rows < num_rows) & (histories < num_histories)
    tl.store(result + rows * num_histories + histories, safe_shift(top) + tl.log(total), mask=inside)


@Kernel
def differentiate_factor(
    own: Floats,
    other: Floats,
    result: Floats,
    gradient: Floats,
    partial_sums: Floats,
    num_own: tl.int64,
    num_other: tl.int64,
    own_stride: tl.int64,
    other_stride: tl.int64,
    others_each: tl.int64,
    num_labels: tl.int32,
    SIDE: tl.constexpr,
) -> None:
    """The gradient for either factor, `own` [A,K], given the `other` [C,K]:

        sum_c gradient[a, c] * exp(own[a, k] + other[c, k] - result[a, c])

    The strides say how `result` and `gradient` hold a and c. Program (p, s) takes tile p of [A,K] and split s of the
    sum, and writes to `partial_sums` [splits,A,K].
    """
    tile = tl.program_id(0).to(tl.int64)
    split = tl.program_id(1).to(tl.int64)
    tiles_across = (num_labels + SIDE - 1) // SIDE
    rows = (tile // tiles_across) * SIDE + tl.arange(0, SIDE)[:, None]
    labels = (tile % tiles_across) * SIDE + tl.arange(0, SIDE)[None, :]
    inside = (rows < num_own) & (labels < num_labels)
    left = tl.load(own + rows * num_labels + labels, mask=inside, other=0.0)
    total = tl.zeros((SIDE, SIDE), tl.float32)
    index = split * others_each
    end = tl.minimum(index + others_each, num_other)
    while index < end:
        right = tl.load(other + index * num_labels + labels, mask=labels < num_labels, other=0.0)
        places = rows * own_stride + index * other_stride
        normaliser = safe_shift(tl.load(result + places, mask=rows < num_own, other=0.0))
        total += tl.load(gradient + places, mask=rows < num_own, other=0.0) * exp(left + right - normaliser)
        index += 1
    tl.store(partial_sums + (split * num_own + rows) * num_labels + labels, total, mask=inside)
