"""The columns of a generative model's input, and the linear function of them that such a model converts into.

N rows, F columns, A discrete attributes (a categorical column has one for each value), G Gaussian columns, K labels.
"""

import itertools
from collections.abc import Sequence
from numbers import Integral
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torchlinear.kernels.rows import owners
from torchlinear.models.sparse import SparseFeatures, SparseLinear

Inputs = Tensor | SparseFeatures | tuple[SparseFeatures, Tensor]

_KINDS = ("bernoulli", "multinomial", "gaussian")
_CATEGORICAL = len(_KINDS)


class Run(NamedTuple):
    """Adjacent attributes: independent coins, or else the outcomes of one distribution."""

    size: int
    bernoulli: bool


class Columns(nn.Module):
    """Splits an input into discrete attributes and real numbers, and checks both.

    Args:
        columns: the kind of each column: "bernoulli", "multinomial", "gaussian", or a number n for a categorical
            column of codes 0 to n-1. Adjacent multinomial columns are the counts of one distribution. A bare n stands
            for one categorical column and inputs without a column axis, such as word ids [B,T].

    The input is a tensor [..., F]; or `SparseFeatures` over the A attributes in the order of the columns, paired in a
    tuple with a tensor [..., G] if there are Gaussian columns. A Bernoulli attribute is present if it is above zero.
    NaN in a categorical or Gaussian column, or a negative code, is a missing value: it counts for no label.
    """

    kinds: Tensor
    sizes: Tensor
    bernoulli: Tensor

    def __init__(self, columns: int | Sequence[str | int]) -> None:
        super().__init__()
        self.bare = isinstance(columns, Integral)
        listed = [columns] if isinstance(columns, Integral | int) else columns
        if isinstance(listed, str) or len(listed) == 0:
            raise ValueError(f"columns must give the kind of each column, as in ['gaussian'] * 4, got {columns!r}")
        kinds, sizes = [], []
        self.runs: list[Run] = []
        for kind, group in itertools.groupby(listed):
            count = len(list(group))
            if isinstance(kind, Integral | int) and not isinstance(kind, bool) and int(kind) > 0:
                kinds += [_CATEGORICAL] * count
                sizes += [int(kind)] * count
                self.runs += [Run(int(kind), False)] * count
            elif isinstance(kind, str) and kind in _KINDS:
                kinds += [_KINDS.index(kind)] * count
                sizes += [int(kind != "gaussian")] * count
                self.runs += [] if kind == "gaussian" else [Run(count, kind == "bernoulli")]
            else:
                raise ValueError(f"column {len(kinds)} is {kind!r}; expected a number of categories or one of {_KINDS}")
        self.num_attributes, self.num_gaussians = sum(sizes), sizes.count(0)
        self.register_buffer("kinds", torch.tensor(kinds), persistent=False)
        self.register_buffer("sizes", torch.tensor(sizes), persistent=False)
        coins = (self.kinds == _KINDS.index("bernoulli")).repeat_interleave(self.sizes)
        self.register_buffer("bernoulli", coins, persistent=False)

    def forward(self, inputs: Inputs) -> tuple[SparseFeatures, Tensor]:
        """Return the attributes, and the numbers [..., G]."""
        if isinstance(inputs, Tensor):
            features, numbers = self._split(inputs[..., None] if self.bare else inputs)
        elif isinstance(inputs, SparseFeatures):
            features, numbers = inputs, torch.zeros(*inputs.shape, 0, device=inputs.device)
        elif isinstance(inputs, tuple | list) and len(inputs) == 2 and isinstance(inputs[0], SparseFeatures):
            features, numbers = inputs
        else:
            raise TypeError(f"inputs must be a tensor, SparseFeatures or a pair of them, got {type(inputs).__name__}")
        if features.num_attributes != self.num_attributes or numbers.shape != (*features.shape, self.num_gaussians):
            raise ValueError(
                f"expected {self.num_attributes} attributes and numbers {[*features.shape, self.num_gaussians]}, "
                f"got {features.num_attributes} and {list(numbers.shape)}"
            )
        if self.num_gaussians and numbers.isinf().any():
            raise ValueError(f"the Gaussian value at {numbers.isinf().nonzero()[0].tolist()} is infinite")
        if features.values is not None and (features.values < 0).any():
            row = owners(features.offsets, len(features.indices))[features.values < 0][0]
            raise ValueError(f"row {int(row)} has a negative value, but only Gaussian columns can hold one")
        return self._binarized(features) if any(run.bernoulli for run in self.runs) else features, numbers

    def is_categorical(self, column: int) -> bool:
        """Whether a column holds codes."""
        return bool(self.kinds[column] == _CATEGORICAL)

    def _split(self, table: Tensor) -> tuple[SparseFeatures, Tensor]:
        if table.dim() < 2 or table.shape[-1] != len(self.kinds):
            raise ValueError(f"inputs must be [..., {len(self.kinds)}], a value a column, got {list(table.shape)}")
        table = table if table.is_floating_point() else table.long()
        flat, coded, gaussian = table.flatten(0, -2), self.kinds == _CATEGORICAL, self.sizes == 0
        rows, columns = torch.where(coded, flat >= 0, (flat != 0) & ~gaussian).nonzero().unbind(1)
        values, coded = flat[rows, columns], coded[columns]
        wrong = torch.where(coded, (values >= self.sizes[columns]) | (values % 1 != 0), ~values.isfinite())
        if wrong.any():
            row, column, value = (part[wrong][0].item() for part in (rows, columns, values))
            expected = f"a code from 0 to {self.sizes[int(column)] - 1}" if coded[wrong][0] else "a finite count"
            raise ValueError(f"row {row}, column {column} holds {value}; expected {expected}")
        features = SparseFeatures(
            torch.searchsorted(rows.contiguous(), torch.arange(len(flat) + 1, device=flat.device)),
            (self.sizes.cumsum(0) - self.sizes)[columns] + values.masked_fill(~coded, 0).long(),
            values.detach().masked_fill(coded, 1),
            num_attributes=self.num_attributes,
            shape=table.shape[:-1],
        )
        return features, table[..., gaussian]

    def _binarized(self, features: SparseFeatures) -> SparseFeatures:
        """The same rows with each Bernoulli attribute at most once, at value 0 or 1."""
        keys = owners(features.offsets, len(features.indices)) * self.num_attributes + features.indices
        values = torch.ones_like(keys, dtype=torch.float32) if features.values is None else features.values
        if (keys.diff() <= 0).any():
            keys, places = keys.unique(return_inverse=True)
            values = values.new_zeros(len(keys)).index_add_(0, places, values)
        indices = keys % self.num_attributes
        return SparseFeatures(
            torch.searchsorted(keys, torch.arange(features.num_rows + 1, device=keys.device) * self.num_attributes),
            indices,
            torch.where(self.bernoulli[indices], values.sign(), values),
            num_attributes=self.num_attributes,
            shape=features.shape,
        )

    def extra_repr(self) -> str:
        """Describe the sizes."""
        return f"attributes={self.num_attributes}, gaussians={self.num_gaussians}"


class ColumnLinear(nn.Module):
    """An encoder that is linear in the attributes, and in each number, its square and whether it is present.

    Attributes:
        discrete: a `SparseLinear` with a bias.
        powers: the weights [3,G,K] of x^0 (presence), x and x^2, or None without Gaussian columns.
    """

    powers: nn.Parameter | None

    def __init__(self, columns: Columns, num_labels: int) -> None:
        super().__init__()
        self.columns = columns
        self.discrete = SparseLinear(columns.num_attributes, num_labels, bias=True)
        powers = torch.zeros(3, columns.num_gaussians, num_labels)
        self.register_parameter("powers", nn.Parameter(powers) if columns.num_gaussians else None)

    def forward(self, inputs: Inputs) -> Tensor:
        """Return the scores [..., K]."""
        features, numbers = self.columns(inputs)
        scores: Tensor = self.discrete(features)
        if self.powers is None:
            return scores
        return scores + powers_of(numbers.to(self.powers.dtype)) @ self.powers.flatten(0, 1)


def powers_of(numbers: Tensor) -> Tensor:
    """1, x and x^2 side by side [..., 3G], for `numbers` [..., G]; all three are 0 where x is NaN."""
    filled = numbers.nan_to_num()
    return torch.cat([~numbers.isnan(), filled, filled**2], -1)
