"""Finds the numeric inputs of a model that are out of scale: prices, Unix times, postcodes, millionths.

It watches every trainable linear layer that reads the data itself, or the output of frozen modules.
N rows, F columns of a layer's input, D columns that are out of scale.
"""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torchlinear.kernels.rows import owners
from torchlinear.models.encoders import JointLinear
from torchlinear.models.sparse import SparseFeatures, SparseLinear
from torchlinear.training.batches import Batch
from torchlinear.training.objective import Objective

Layer = nn.Linear | SparseLinear | JointLinear
Inputs = Tensor | SparseFeatures

# The usual size of a column's values, where they are not 0, and the least spread beside that size.
_LARGE, _SMALL, _NARROW = 8.0, 0.01, 0.1
_SLICE_ELEMENTS = 1 << 22


class OddColumns(NamedTuple):
    """The columns [D] of one layer's input that are out of scale, the commonest first. All is on the CPU."""

    columns: Tensor
    counts: Tensor  # [D] the rows in which each is not 0
    norms: Tensor  # [D] the root of its sum of squares
    num_rows: int


def find_odd_columns(objective: Objective, large: float = _LARGE) -> dict[Layer, OddColumns]:
    """Read the data once. All ranks must call this, and all get the same answer."""
    layers = [
        module
        for module in objective.model.modules()
        if type(module) in (nn.Linear, SparseLinear, JointLinear)
        and isinstance(module, Layer)
        and isinstance(module.weight, nn.Parameter)
        and module.weight.requires_grad
    ]
    sums: dict[int, tuple[Tensor, int]] = {}

    def add(number: int, inputs: Inputs, batch: Batch) -> None:
        if isinstance(inputs, Tensor) or inputs.values is not None:
            moments, rows = sums.get(number, (torch.zeros(()), 0))
            live = _live_rows(inputs, batch)
            sums[number] = moments + _moments(inputs, live), rows + int(live.sum())

    watch(objective, layers, add)
    found, shares = {}, objective.ranks.gather(sums)
    for number, layer in enumerate(layers):
        if parts := [share[number] for share in shares if number in share]:
            moments, rows = zip(*parts)
            odd = _out_of_scale(torch.stack(moments).sum(0), sum(rows), stiffness(objective), large)
            if len(odd.columns):
                found[layer] = odd
    return found


def stiffness(objective: Objective) -> float:
    """The penalty, as the sum of squares of a column that would hold a weight about as firmly."""
    return 20 * objective.penalty.l2 + objective.penalty.l1**2


def watch(objective: Objective, layers: list[Layer], visit: Callable[[int, Inputs, Batch], None]) -> None:
    """Run the model on all batches, and show `visit` each layer's number and input, unless that input is learnt."""

    def before(number: int, batch: Batch, layer: nn.Module, arguments: tuple[object, ...]) -> None:
        for inputs in arguments[:1]:
            if isinstance(inputs, SparseFeatures) or (isinstance(inputs, Tensor) and _is_data(inputs)):
                visit(number, inputs, batch)

    def run(batch: Batch) -> Tensor:
        with ExitStack() as hooks, torch.enable_grad():
            for number, layer in enumerate(layers):
                hooks.enter_context(layer.register_forward_pre_hook(partial(before, number, batch)))
            return batch.loss(objective.model).detach()

    if layers:
        objective.accumulate(run)


def dense_rows(inputs: Inputs, batch: Batch, columns: Tensor) -> Iterator[Tensor]:
    """The live rows in slices [n,1+D], in float64 on the CPU: a column of ones, and then `columns`.

    Where each candidate of an example has a row, only differences matter, so the gold candidate's row is taken away.
    """
    shape = _row_shape(inputs)
    choices = shape[-1] if shape[:-1] == batch.labels.shape else 1
    step = choices * max(1, _SLICE_ELEMENTS // (choices * (1 + len(columns))))
    live, gold = _live_rows(inputs, batch), batch.labels.cpu().flatten().long().clamp(0, choices - 1)
    for first in range(0, len(live), step):
        rows = nn.functional.pad(_select(inputs, first, min(first + step, len(live)), columns), (1, 0), value=1.0)
        if choices > 1:
            table = rows.unflatten(0, (-1, choices))
            rows = (table - table[torch.arange(len(table)), gold[first // choices :][: len(table)], None]).flatten(0, 1)
        yield rows[live[first : first + step]]


def badly_scaled(cause: str) -> str:
    """Warn that a solver has stopped and cannot vouch for its result, and return the stop reason."""
    warnings.warn(f"training may have stopped far from the optimum: {cause}", RuntimeWarning, stacklevel=2)
    return "badly_scaled"


def converged_if_in_scale(objective: Objective, solver: str, *, any_size: bool = False) -> str:
    """The stop reason of a solver with one step size for all weights, once its own test is met.

    `any_size` says that the test holds for large features too, though not for tiny ones or offsets.
    """
    for odd in find_odd_columns(objective, math.inf if any_size else _LARGE).values():
        return badly_scaled(
            f"{solver} needs features of about size 1 around 0, but feature {int(odd.columns[0])} has values near "
            f"{float(odd.norms[0] / odd.counts[0].sqrt()):.3g}; standardise it, or use LBFGS"
        )
    return "converged"


def _is_data(inputs: Tensor) -> bool:
    return not inputs.requires_grad and inputs.layout == torch.strided and inputs.dim() > 1


def _row_shape(inputs: Inputs) -> tuple[int, ...]:
    return tuple(inputs.shape[:-1] if isinstance(inputs, Tensor) else inputs.shape)


def _live_rows(inputs: Inputs, batch: Batch) -> Tensor:
    """bool [N]: the rows that are not padding, nor candidates that are masked."""
    shape, live = _row_shape(inputs), batch.live().cpu()
    if shape[: live.dim()] != live.shape:
        return torch.ones(math.prod(shape), dtype=torch.bool)
    live = live.view(*live.shape, *[1] * (len(shape) - live.dim())).expand(shape)
    if isinstance(batch.mask, Tensor) and batch.mask.shape == shape:
        live = live & (batch.mask.cpu() != 0)
    return live.flatten()


def _moments(inputs: Inputs, live: Tensor) -> Tensor:
    """[3,F]: for each column the number of values that are not 0, their sum, and the sum of their squares."""
    if isinstance(inputs, Tensor):
        total = torch.zeros(3, inputs.shape[-1], dtype=torch.float64)
        step = max(1, _SLICE_ELEMENTS // max(1, inputs.shape[-1]))
        for part, kept in zip(inputs.flatten(0, -2).split(step), live.split(step)):
            rows = part.cpu()[kept].double()
            total += torch.stack([(rows != 0).sum(0), rows.sum(0), rows.square().sum(0)])
        return total
    assert inputs.values is not None
    indices, values = inputs.indices.cpu(), inputs.values.cpu().double()
    if not live.all():
        values = values * live.repeat_interleave(inputs.offsets.cpu().diff())
    powers = (values != 0).double(), values, values.square()
    return torch.stack([indices.bincount(power, inputs.num_attributes) for power in powers])


def _out_of_scale(moments: Tensor, num_rows: int, penalty: float, large: float) -> OddColumns:
    counts, sums, squares = moments
    sizes = (squares / counts).sqrt()
    small = (sizes < _SMALL) & (squares + penalty < 0.1)
    # A flag has no spread at all, and a rare column may have little by chance.
    variation = 1 - sums.square() / (counts * squares)
    no_flag = (variation > 1e-13) | (sizes > _LARGE)
    narrow = no_flag & (variation < _NARROW**2) & (counts >= max(10, num_rows / 100))
    columns = ((sizes > large) | small | narrow).nonzero()[:, 0]
    columns = columns[squares[columns].argsort(descending=True, stable=True)]
    columns = columns[counts[columns].argsort(descending=True, stable=True)]
    return OddColumns(columns, counts[columns], squares[columns].sqrt(), num_rows)


def _select(inputs: Inputs, start: int, stop: int, columns: Tensor) -> Tensor:
    """Some rows and columns of the input, as a matrix in float64 on the CPU."""
    if isinstance(inputs, Tensor):
        return inputs.flatten(0, -2)[start:stop, columns.to(inputs.device)].cpu().double()
    offsets = inputs.offsets[start : stop + 1].cpu()
    entries = slice(int(offsets[0]), int(offsets[-1]))
    slots = slots_of(columns, inputs.num_attributes)[inputs.indices[entries].cpu()]
    values = torch.ones(len(slots)) if inputs.values is None else inputs.values[entries].cpu()
    rows, kept = owners(offsets - offsets[0], len(slots)), slots >= 0
    matrix = torch.zeros(stop - start, len(columns), dtype=torch.float64)
    return matrix.index_put_((rows[kept], slots[kept]), values[kept].double(), accumulate=True)


def slots_of(columns: Tensor, num_columns: int) -> Tensor:
    """[F]: the place of each column in `columns` [D], or -1."""
    return torch.full((num_columns,), -1).index_copy_(0, columns, torch.arange(len(columns)))
