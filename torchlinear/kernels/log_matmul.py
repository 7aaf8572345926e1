"""The matrix product in log space, which gives all of a MEMM's local normalisers at once.

result[n,h] = log sum_k exp(scores[n,k] + table[h,k])
"""

import math
from typing import Any

import torch
from torch import Tensor

from torchlinear.kernels import backends, lattice, ops, reference

_BLOCK = 1 << 22  # elements of the largest temporary


def log_matmul(scores: Tensor, table: Tensor) -> Tensor:
    """Return [N,H] from `scores` [N,K] and `table` [H,K] of one dtype, exactly, -inf included."""
    if not ops.eager(scores):
        return _broadcast(scores, table)  # a compiler fuses this into one reduction
    if backends.backend_for(scores, table, "log_matmul") == "numba":
        return _scaled_product(scores, table)
    result: Tensor = _Kernel.apply(scores, table)  # type: ignore[no-untyped-call]
    return result


def _broadcast(scores: Tensor, table: Tensor) -> Tensor:
    return lattice.normalise(scores[:, None] + table, -1)[0]


def _scaled_product(scores: Tensor, table: Tensor) -> Tensor:
    """Multiply exponentials, then redo in log space the entries so small that lost terms could matter."""
    row_peak, table_peak = lattice.peak(scores, 1), table.detach().amax(1)
    impossible = table_peak == -math.inf
    with torch.autocast("cpu", enabled=False):
        product = (scores - row_peak).exp() @ torch.where(impossible[:, None], 0, table - table_peak[:, None]).exp().T
    floor = math.sqrt(torch.finfo(product.dtype).tiny)
    if not product.numel() or product.min() >= floor:
        return product.log().add_(row_peak).add_(table_peak)
    row, history = ((product < floor) & ~impossible).nonzero().unbind(1)
    size = max(1, _BLOCK // scores.shape[1])
    exact = [lattice.normalise(scores[r] + table[h], 1)[0] for r, h in zip(row.split(size), history.split(size))]
    return (product.clamp(min=floor).log() + row_peak + table_peak).index_put((row, history), torch.cat(exact))


class _Kernel(torch.autograd.Function):
    """A back end's own kernel, for devices where the check for underflow would be a host sync."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor, table: Tensor) -> Any:
        result = backends.run("log_matmul", scores, table)
        ctx.save_for_backward(scores, table, result)
        ctx.backend = backends.forced_now()
        return result

    @staticmethod
    @backends.as_in_forward
    def backward(ctx: Any, gradient: Tensor) -> Any:
        scores, table, result = ctx.saved_tensors
        if torch.is_grad_enabled():
            return reference.log_matmul_backward(scores, table, result, gradient)
        return backends.run("log_matmul_backward", scores, table, result, gradient)
