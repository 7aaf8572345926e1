"""How the kernels are tiled and shared out for an input, and the launches that several questions begin with."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchlinear.kernels.cuda.launch import ABSENT, INTERPRETED, Pointer, workspace
from torchlinear.kernels.cuda.listing import list_sequences
from torchlinear.kernels.cuda.scan import cross_chunks
from torchlinear.kernels.cuda.sweeps import sweep_chunks

MAX_LABELS, MAX_ROWS = 512, 2**31 - 1
DTYPES = (torch.float32, torch.float16, torch.bfloat16)
REDUCTIONS = {"none": 0, "sum": 1, "mean": 2, "token_mean": 3}

SCAN_LENGTH = 1024
"""The length from which a sequence may be cut into chunks."""
# The scan does K times the work, so it pays only while the card would otherwise be nearly idle.
_SCAN_WARPS = 512
_SPAN = 512  # rows that a program lists at a time


class Tiling(NamedTuple):
    """A program of `warps` warps holds `block` >= K rows and `tile` columns of the table at a time."""

    block: int
    tile: int
    warps: int


# In a plain sweep a thread takes a column, so that its sum needs no other thread. A lone warp has none to wait for.
SWEEPS = (
    Tiling(16, 16, 1),
    Tiling(32, 32, 1),
    Tiling(64, 64, 2),
    Tiling(128, 32, 4),
    Tiling(256, 32, 8),
    Tiling(MAX_LABELS, 16, 8),
)
# For kernels that hold several tiles, and paired sweeps.
ROOMY = (
    Tiling(16, 16, 2),
    Tiling(32, 32, 4),
    Tiling(64, 64, 8),
    Tiling(128, 32, 8),
    Tiling(256, 16, 8),
    Tiling(MAX_LABELS, 16, 16),
)


class Plan(NamedTuple):
    """The variant of the kernels that serves an input. `sweep` and `roomy` are constants: BLOCK, TILE and PAIRED."""

    num_labels: int
    paired: bool
    sweep: tuple[int, int, bool]
    sweep_warps: int
    roomy: tuple[int, int, bool]
    roomy_warps: int
    reads_halves: bool  # beside a longer sweep, converting the scores costs less than compiling for each dtype

    def converted(self, scores: Tensor) -> Tensor:
        """Return the scores in a dtype that the kernels of the loss and of decoding read."""
        return scores if self.reads_halves else scores.float()


@functools.cache
def plan_of(row_shape: tuple[int, ...], dtype: torch.dtype, order: int, table_dtype: torch.dtype) -> Plan | str:
    """Return the plan for rows of this shape and dtype, or what the kernels need and they lack."""
    num_labels, paired = row_shape[-1], len(row_shape) == 2
    if order != 1:
        return "a first-order chain"
    if dtype not in DTYPES or table_dtype != torch.float32:
        return f"float32 or half precision, not {torch.promote_types(dtype, table_dtype)}"
    if not 0 < num_labels <= MAX_LABELS:
        return f"1 to {MAX_LABELS} labels, not {num_labels}"
    plain, roomy = next(pair for pair in zip(SWEEPS, ROOMY) if pair[0].block >= num_labels)
    sweep = roomy if paired else plain
    return Plan(
        num_labels,
        paired,
        (*sweep[:2], paired),
        sweep.warps,
        (*roomy[:2], paired),
        roomy.warps,
        not paired and num_labels <= 64,
    )


def can_reach(scores: Tensor) -> bool:
    """Whether the kernels can be launched on the device of `scores`."""
    return scores.is_cuda or scores.is_meta or INTERPRETED


def plan_or_obstacle(scores: Tensor, transitions: Tensor) -> Plan | str:
    """Return the plan for an input, or what the kernels need and it lacks."""
    shape = scores.shape
    if not can_reach(scores):
        return f"tensors on a CUDA device, not on {scores.device}"
    if shape[0] > MAX_ROWS:
        return f"fewer than 2^31 rows, not {shape[0]}"
    return plan_of(shape[1:], scores.dtype, transitions.dim() - 1, transitions.dtype)


def plan_for(scores: Tensor, transitions: Tensor) -> Plan:
    """Return the plan for an input. A back end that is forced is called without asking whether there is one."""
    plan = plan_or_obstacle(scores, transitions)
    if isinstance(plan, str):
        raise ValueError(f"the triton back end needs {plan}; leave it unforced, or force the reference")
    return plan


def chunks_for(plan: Plan, num_sequences: int, length: int) -> tuple[int, int]:
    """Return the steps in a chunk, and the chunks in a sequence."""
    if length < SCAN_LENGTH or num_sequences * plan.num_labels * plan.sweep_warps > _SCAN_WARPS:
        return MAX_ROWS, 1
    size = math.isqrt(length - 1) + 1
    return size, -(-length // size)


def list_rows(
    plan: Plan,
    scores: Tensor,
    transitions: Tensor,
    offsets: Tensor,
    mask: Tensor | None,
    listing: list[Pointer],
    labels: Tensor | None = None,
    weights: Tensor | None = None,
    reduction: int = 0,
) -> None:
    """Launch `list_sequences`. `listing` is its `order` and `counts`, and perhaps the four arrays after them."""
    list_sequences(
        (offsets.shape[0] - 1, 1),
        scores,
        transitions,
        offsets,
        ABSENT if mask is None else mask,
        ABSENT if labels is None else labels,
        ABSENT if weights is None else weights,
        *(*listing, ABSENT, ABSENT, ABSENT, ABSENT)[:6],
        *(reduction, plan.num_labels, int(plan.paired)),
        constants=(_SPAN,),
        warps=4,
    )


def cross(
    plan: Plan,
    scores: Tensor,
    transitions: Tensor,
    offsets: Tensor,
    listing: list[Pointer],
    chunks: tuple[int, int],
    maximise: bool,
) -> list[Pointer]:
    """Launch `cross_chunks`, and return its memory, `crossings` and `levels`."""
    size, programs = plan.num_labels, (offsets.shape[0] - 1) * chunks[1]
    space = workspace(transitions, programs * size * size, 2 * programs * size)
    cross_chunks(
        (programs, size),
        *(scores, transitions, offsets, *listing[:2], *space[1:], *chunks, size),
        constants=(*plan.sweep, maximise),
        warps=plan.sweep_warps,
    )
    return space


def sweep(
    plan: Plan,
    scores: Tensor,
    transitions: Tensor,
    offsets: Tensor,
    listing: list[Pointer],
    chunks: tuple[int, int],
    messages: tuple[Pointer | None, Pointer | None],
    stride: int,
    totals: tuple[Pointer, Pointer, int, int] = (ABSENT, ABSENT, 0, 1),
) -> None:
    """Write the `messages` alpha and beta that are not None. `totals` are the arguments of `sweep_chunks` for log Z."""
    alpha, beta = messages
    crossed = cross(plan, scores, transitions, offsets, listing, chunks, False) if chunks[1] > 1 else [ABSENT] * 3
    transposed = transitions.T.contiguous() if plan.num_labels > 128 and beta is not None else ABSENT
    sweep_chunks(
        ((offsets.shape[0] - 1) * chunks[1], 1 if alpha is None or beta is None else 2),
        *(scores, transitions, transposed, offsets, listing[0], listing[1], crossed[1], crossed[2]),
        *(
            ABSENT if alpha is None else alpha,
            ABSENT if beta is None else beta,
            *totals,
            stride,
            *chunks,
            plan.num_labels,
        ),
        constants=plan.sweep,
        warps=plan.sweep_warps,
    )
