"""The variables in which L-BFGS works when some inputs are out of scale. The objective stays as it is stated.

For a layer's bias and its D odd columns, X = QR gives the weights w = T v, with T = R^-1 diag(R) unit upper triangular.
In v, each column has lost its mean and what the columns before it explain, as an end time does its start time.
Each variable then gets a `unit`: the step that moves the scores as much as a step of 1 in a flag's weight.

With L1 a weight must be its own variable to stop at exactly 0, so T keeps only the means, which go to the bias, and
what nearly equal columns need. Without odd columns, v is w. O outputs of a layer, W weights.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torchlinear.kernels.rows import has_float64
from torchlinear.models.sparse import SparseLinear
from torchlinear.training.batches import Batch
from torchlinear.training.objective import Objective
from torchlinear.training.solvers import scales
from torchlinear.training.solvers.scales import Inputs, Layer, OddColumns

# The factorisation costs N D^2. Further columns, and rare ones, get a unit and no more.
_MOST_COLUMNS = 512
# A layer runs in float64 during training if its sums cancel to less than this share of their terms.
_CANCELLING = 1 / 32
# The share of the objective that rounding to the model's type may cost.
_HARMLESS = 1e-3


class _Block(NamedTuple):
    """The bias and the common odd columns of one layer."""

    places: Tensor  # [1+D,O] in the flat vector, or -1 where there is no weight
    shear: Tensor  # [1+D,1+D] T minus the identity
    sizes: Tensor  # [1+D] the usual size of each column's values

    def read(self, vector: Tensor) -> Tensor:
        return torch.where(self.places >= 0, vector[self.places], 0).to(self.shear.dtype)

    def write(self, vector: Tensor, part: Tensor) -> None:
        vector[self.places[self.places >= 0]] = part[self.places >= 0].to(vector.dtype)


class Basis:
    """Maps between a solver's variables [W] and the model's weights. Making one reads the data once or twice.

    Attributes:
        units: [W] powers of two, or None if no input is out of scale.
    """

    def __init__(self, objective: Objective) -> None:
        self.objective = objective
        self.units: Tensor | None = None
        self._blocks: list[_Block] = []
        self._cancelling: list[Layer] = []
        self._unresolved = False
        self._exact = torch.float64 if has_float64(objective.device) else torch.float32
        if found := scales.find_odd_columns(objective):
            units, factors = torch.ones(objective.size, dtype=torch.float64), _factorise(objective, found)
            for (layer, odd), factor in zip(found.items(), factors):
                self._add_layer(layer, odd, factor, units)
            self.units = units.log2().round().clamp(-100, 100).exp2().to(objective.dtype).to(objective.device)

    def _add_layer(self, layer: Layer, odd: OddColumns, factor: Tensor, units: Tensor) -> None:
        objective, size = self.objective, len(factor)
        places, penalty = _places(objective, layer, odd.columns), scales.stiffness(objective)
        counts = torch.cat([torch.tensor([float(odd.num_rows)]), odd.counts])
        norms = torch.cat([counts[:1].sqrt(), odd.norms])
        if (places[0] < 0).all():
            factor = _triangle(nn.functional.pad(factor[:, 1:], (1, 0, 1, 0)))
        # What is left of a column may be no more than the rounding of its values, and must not be magnified.
        left = factor.diagonal().abs() / norms[:size]
        lost = left < max(4 * torch.finfo(_at_least_float32(layer)).eps, 1e-13)
        self._unresolved |= bool((lost & (left > 1e-13)).any())
        ridge = (1e-3 * norms[:size] * lost).square() + penalty * (torch.arange(size) > 0)
        transform, lengths = _decorrelate(_triangle(torch.cat([factor, ridge.sqrt().diag()])), objective.penalty.l1 > 0)
        lengths = torch.cat([lengths, (norms[size:].square() + penalty).sqrt()])
        own = ((counts + penalty).sqrt() / lengths)[1:, None].expand_as(places[1:])
        units[places[1:][places[1:] >= 0]] = own[places[1:] >= 0]
        shear, sizes = transform - torch.eye(size), (norms / counts.sqrt())[:size]
        numbers = (part.to(self._exact).to(objective.device) for part in (shear, sizes))
        self._blocks.append(_Block(places[:size].to(objective.device), *numbers))
        if (lengths < _CANCELLING * norms)[1:].any():
            self._cancelling.append(layer)

    def variables(self, weights: Tensor) -> Tensor:
        """Turn `weights` [W] into variables, in place."""
        for block in self._blocks:
            part = block.read(weights)
            for row in reversed(range(len(part))):
                part[row] -= (block.places[row] >= 0) * (block.shear[row] @ part)
            block.write(weights, part)
        return weights

    def write(self, variables: Tensor) -> None:
        """Put the weights of these variables into the model."""
        self.objective.write_weights(self._weights(variables))

    def evaluate(self, variables: Tensor, gradient: Tensor) -> tuple[float, float]:
        """Return the NLL, and how much the weights' penalty exceeds the variables'. `gradient` gets that of the sum."""
        objective = self.objective
        if not self._blocks:
            objective.write_weights(variables)
            return objective.nll(gradient), 0.0
        weights, excess = self._weights(variables), 0.0
        with self._without_cancellation():
            exact = objective.zeros()
            objective.write_weights(weights)
            nll = objective.nll(exact)
        for block in self._blocks:
            (true, true_slope), (own, own_slope) = (self._penalty(block, vector) for vector in (weights, variables))
            slope = block.read(exact) + true_slope
            block.write(exact, slope + block.shear.T @ slope - own_slope)
            excess += true - own
        gradient.copy_(exact)
        return nll, excess

    def survives_rounding(self, nll: float, value: float) -> bool:
        """Whether the model, in its own type, keeps the NLL `nll` that is part of the objective `value`."""
        if self._unresolved or not self._blocks:
            return not self._unresolved
        weights = self.objective.read_weights()
        term = max(float((block.sizes @ block.read(weights).abs()).max()) for block in self._blocks)
        # Errors of this size in the scores, from rounded inputs too, add up like a random walk over the mistakes.
        error = term * torch.finfo(weights.dtype).eps / 8
        expected = error * math.sqrt(max(nll, 0)) + error**2 * nll / 2
        measured = abs(self.objective.nll() - nll) if self._cancelling else 0.0
        return max(expected, 2 * measured) <= _HARMLESS * value

    def _weights(self, variables: Tensor) -> Tensor:
        weights = variables.to(self._exact, copy=True) if self._blocks else variables
        for block in self._blocks:
            part = block.read(variables)
            block.write(weights, part + block.shear @ part)
        return weights

    def _penalty(self, block: _Block, vector: Tensor) -> tuple[float, Tensor]:
        """The penalty of a block's entries of `vector`, and its slope [1+D,O]."""
        l1, l2 = self.objective.penalty.l1, self.objective.penalty.l2
        part = block.read(vector) * (block.places < self.objective.num_penalized)
        return float(l1 * part.abs().sum() + l2 * part.square().sum()), l1 * part.sign() + 2 * l2 * part

    @contextmanager
    def _without_cancellation(self) -> Iterator[None]:
        """In this block, the layers whose sums cancel have float64 weights, and so has the objective's gradient."""
        objective, exact = self.objective, self._exact
        with ExitStack() as stack:
            for layer in self._cancelling:
                dtype = layer.weight.dtype
                stack.callback(setattr, objective, "dtype", objective.dtype)
                stack.callback(layer.to, dtype)
                layer.zero_grad()
                layer.to(exact)
                objective.dtype = exact
                stack.enter_context(layer.register_forward_pre_hook(lambda _, inputs: _cast(inputs, exact)))
                stack.enter_context(layer.register_forward_hook(lambda _, __, scores, dtype=dtype: scores.to(dtype)))
            yield


def _cast(arguments: tuple[object, ...], dtype: torch.dtype) -> tuple[object, ...]:
    return tuple(value.to(dtype) if isinstance(value, Tensor) else value for value in arguments)


def _at_least_float32(layer: Layer) -> torch.dtype:
    return torch.promote_types(layer.weight.dtype, torch.float32)


def _factorise(objective: Objective, found: dict[Layer, OddColumns]) -> list[Tensor]:
    """R [1+D,1+D] for each layer, of a column of ones and its common odd columns, over all ranks."""
    columns = [odd.columns[odd.counts >= odd.num_rows / 100][:_MOST_COLUMNS] for odd in found.values()]
    factors = [torch.zeros(1 + len(own), 1 + len(own), dtype=torch.float64) for own in columns]

    def add(number: int, inputs: Inputs, batch: Batch) -> None:
        for rows in scales.dense_rows(inputs, batch, columns[number]):
            factors[number] = _triangle(torch.cat([factors[number], rows]))

    scales.watch(objective, list(found), add)
    return [_triangle(torch.cat(shares)) for shares in zip(*objective.ranks.gather(factors))]


def _triangle(rows: Tensor) -> Tensor:
    factor: Tensor = torch.linalg.qr(rows, mode="r").R
    return factor


def _decorrelate(factor: Tensor, sparingly: bool) -> tuple[Tensor, Tensor]:
    """Return T, and the length of each column in the new variables, given R."""
    diagonal = factor.diagonal()
    transform = torch.linalg.solve_triangular(factor, diagonal.diag(), upper=True)
    if sparingly:
        needed = transform.abs() * factor[1:].norm(dim=0)[:, None] > 10 * diagonal.abs()
        transform = torch.where(needed, transform, torch.eye(len(factor)))
        transform[0, 1:] = -factor[0, 1:] @ transform[1:, 1:] / diagonal[0]
    return transform, (factor @ transform).norm(dim=0)


def _places(objective: Objective, layer: Layer, columns: Tensor) -> Tensor:
    """[1+D,O]: where the bias and each column's weights are in the flat vector. A bias counts if it is unpenalised."""
    parts = objective.split(torch.arange(objective.size))
    numbers: dict[object, Tensor] = {objective.parameters[name]: part for name, part in parts.items()}
    own = numbers[layer.weight]
    if isinstance(layer, SparseLinear) and (pairs := layer.pairs) is not None:
        attributes, outputs = pairs.cpu().unbind(1)
        slots = scales.slots_of(columns, layer.num_attributes)[attributes]
        table = torch.full((len(columns), layer.num_outputs), -1)
        table[slots[slots >= 0], outputs[slots >= 0]] = own[slots >= 0]
    else:
        table = (own.T if isinstance(layer, nn.Linear) else own.view(len(own), -1))[columns]
    bias = numbers.get(getattr(layer, "bias", None), torch.full_like(table[0], -1))
    return torch.cat([torch.where(bias >= objective.num_penalized, bias, -1)[None], table])
