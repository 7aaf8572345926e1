"""log p(x | y) for columns that are independent given the label: what Naive Bayes and the HMM share.

    Bernoulli                    p(x_f = 1 | y) = (n_fy + a) / (n_y + 2a)
    multinomial, categorical     p(v | y)       = (n_vy + a) / sum_v' (n_v'y + a)
    Gaussian                     the mean and variance of x_f among the rows labelled y

The multinomial coefficient is the same for all labels and is left out. Parameters are unconstrained and normalised
on use, so gradient steps keep the model generative; at zero they say nothing about the label. Sizes as in columns.py.
"""

import copy
import math
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from torchlinear.kernels.rows import has_float64, owners
from torchlinear.kernels.sparse import Pattern, product
from torchlinear.models.columns import ColumnLinear, Columns, Inputs, Run, powers_of
from torchlinear.models.sparse import SparseFeatures

# The share of the largest variance that is added to all, as in scikit-learn's GaussianNB.
_VARIANCE_FLOOR = 1e-9


def check_smoothing(name: str, value: object) -> float:
    """Return a pseudo-count as a float, or raise."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise ValueError(f"{name} must be a finite number, at least 0, got {value!r}")
    return float(value)


def exact(values: Tensor) -> Tensor:
    """Return `values` in float64: on their device, or on the CPU if that has no float64."""
    return (values if has_float64(values.device) else values.cpu()).double()


def assign(weights: Tensor, values: Tensor) -> None:
    """Copy `exact` values into `weights`. They are rounded first, so that no float64 reaches the device."""
    weights.copy_(values.to(weights.dtype))


def log_shares(counts: Tensor, dim: int) -> Tensor:
    """The log of each count's share along `dim`; equal shares where there are no counts at all."""
    counts = counts + (counts.sum(dim, keepdim=True) == 0)
    return (counts / counts.sum(dim, keepdim=True)).log()


def draw(log_probs: Tensor, labels: Tensor, generator: torch.Generator | None) -> Tensor:
    """Draw one of V outcomes for each of `labels` [N], from `log_probs` [V,K] that need not be normalised."""
    drawn = torch.empty_like(labels)
    for label, count in zip(*(part.tolist() for part in labels.unique(return_counts=True))):
        shares = log_probs[:, label].softmax(0)
        drawn[labels == label] = torch.multinomial(shares, count, replacement=True, generator=generator)
    return drawn


class Discrete(nn.Module):
    """Bernoulli, multinomial and categorical attributes.

    Attributes:
        logits: [A,K].
        absent_logits: one row for each Bernoulli attribute, whose presence competes with this; None without any.
    """

    absent_logits: nn.Parameter | None

    def __init__(self, runs: Sequence[Run], num_labels: int, smoothing: float) -> None:
        super().__init__()
        self.runs, self.smoothing = runs, smoothing
        self.logits = nn.Parameter(torch.zeros(sum(run.size for run in runs), num_labels))
        coins = sum(run.size for run in runs if run.bernoulli)
        self.register_parameter("absent_logits", nn.Parameter(torch.zeros(coins, num_labels)) if coins else None)

    def log_probabilities(self) -> tuple[Tensor, Tensor | None]:
        """What an attribute's presence adds [A,K], and its absence [A,K] (None if no attribute is Bernoulli)."""
        present, absent = [], []
        for logits, rival in self._by_run():
            normaliser = logits.logsumexp(0) if rival is None else logits.logaddexp(rival)
            present.append(logits - normaliser)
            absent.append(logits.new_zeros(()).expand_as(logits) if rival is None else rival - normaliser)
        return torch.cat(present), None if self.absent_logits is None else torch.cat(absent)

    def forward(self, features: SparseFeatures) -> Tensor:
        """Return the log-likelihoods [N,K]."""
        values = None if features.values is None else features.values.to(self.logits.dtype)
        pattern = Pattern(features.offsets, features.indices, values, None, None, *self.logits.shape)

        def total(present: Tensor, absent: Tensor | None) -> Tensor:
            return product(present, pattern) if absent is None else product(present - absent, pattern) + absent.sum(0)

        tables = self.log_probabilities()
        if all(parameter.sum().isfinite() for parameter in self.parameters()):
            return total(*tables)
        # 0 * -inf is NaN, so impossible events are counted apart from the others.
        finite = [None if table is None else table.masked_fill(table.isneginf(), 0) for table in tables]
        impossible = [None if table is None else table.isneginf().to(table.dtype) for table in tables]
        return total(*finite).masked_fill(total(*impossible) > 0, -torch.inf)  # type: ignore[arg-type]

    def count(self, features: SparseFeatures, labels: Tensor, weights: Tensor) -> Tensor:
        """The weighted count [A,K] of each attribute with each label."""
        rows = owners(features.offsets, len(features.indices)).to(weights.device)
        amounts = weights[rows] if features.values is None else weights[rows] * exact(features.values)
        places = features.indices.to(rows) * self.logits.shape[1] + labels[rows]
        return weights.new_zeros(self.logits.numel()).index_add_(0, places, amounts).view_as(self.logits)

    def estimate(self, counts: Tensor, totals: Tensor) -> None:
        """Set the parameters from `counts` [A,K] and the count [K] of each label."""
        for (logits, rival), part in zip(self._by_run(), counts.split([run.size for run in self.runs])):
            if rival is None:
                assign(logits, log_shares(part + self.smoothing, 0))
            else:
                present, absent = log_shares(torch.stack([part, (totals - part).clamp(min=0)]) + self.smoothing, 0)
                assign(logits, present)
                assign(rival, absent)

    def _by_run(self) -> list[tuple[Tensor, Tensor | None]]:
        """Views of the logits of each run and, if it is Bernoulli, of its absent logits."""
        sizes = [run.size for run in self.runs if run.bernoulli]
        rivals = iter(() if self.absent_logits is None else self.absent_logits.split(sizes))
        parts = self.logits.split([run.size for run in self.runs])
        return [(part, next(rivals) if run.bernoulli else None) for run, part in zip(self.runs, parts)]


class Gaussian(nn.Module):
    """Real numbers. `means` and `log_variances` [G,K] are in the units of the buffers `centre` and `scale` [G]."""

    centre: Tensor
    scale: Tensor

    def __init__(self, num_columns: int, num_labels: int) -> None:
        super().__init__()
        self.means = nn.Parameter(torch.zeros(num_columns, num_labels))
        self.log_variances = nn.Parameter(torch.zeros(num_columns, num_labels))
        self.register_buffer("centre", torch.zeros(num_columns))
        self.register_buffer("scale", torch.ones(num_columns))

    def forward(self, numbers: Tensor) -> Tensor:
        """Return the log-densities [N,K] of `numbers` [N,G], leaving out those that are NaN.

        They are float64: a column that never varied in training can add -1e9 to every label, and drown the others.
        """
        # The polynomial needs no [N,G,K] array, and in standard units and float64 its terms do not cancel badly.
        standard = (exact(numbers) - exact(self.centre)) / exact(self.scale)
        return powers_of(standard) @ self.coefficients(0.0, 1.0).flatten(0, 1)

    def moments(self) -> tuple[Tensor, Tensor]:
        """The means and the standard deviations [G,K], in the units of the input."""
        centre, scale = exact(self.centre)[:, None], exact(self.scale)[:, None]
        return centre + scale * exact(self.means), scale * (exact(self.log_variances) / 2).exp()

    def coefficients(self, centre: Tensor | float, scale: Tensor | float) -> Tensor:
        """The log-density as a polynomial [3,G,K] in `centre + scale * z`, where z is x in standard units."""
        means, variances = centre + scale * exact(self.means), scale**2 * exact(self.log_variances).exp()
        constants = exact(self.log_variances) + 2 * exact(self.scale).log()[:, None] + math.log(2 * math.pi)
        return -0.5 * torch.stack([means**2 / variances + constants, -2 * means / variances, 1 / variances])

    @torch.no_grad()
    def standardize(self, batches: Iterable[Tensor]) -> None:
        """Take the units from `batches` of numbers [N,G] and reset the parameters: a start for gradient solvers."""
        sums = torch.stack([powers_of(exact(numbers) - exact(self.centre)).sum(0) for numbers in batches]).sum(0)
        self.estimate(sums.view(3, -1, 1))
        self.means.zero_()
        self.log_variances.zero_()

    def count(self, numbers: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        """The weighted sums [3,G,K] of 1, x and x^2, with x measured from `centre`."""
        counted = weights > 0
        memberships = functional.one_hot(labels[counted], self.means.shape[1]) * weights[counted, None]
        return (powers_of(exact(numbers)[counted] - exact(self.centre)).T @ memberships).view(3, *self.means.shape)

    def estimate(self, sums: Tensor) -> None:
        """Set the parameters from `sums` [3,G,K]. A label that has no value in a column gets that of all labels."""
        pooled = sums.sum(-1, keepdim=True)
        sums = torch.cat([torch.where(sums[0] > 0, sums, pooled), pooled], -1)
        means, squares = (sums[1:] / sums[0]).nan_to_num()
        variances = (squares - means**2).clamp(min=0)
        variances += _VARIANCE_FLOOR * (float(variances[:, -1].max()) or 1.0)
        means += exact(self.centre)[:, None]
        assign(self.centre, means[:, -1])
        assign(self.scale, variances[:, -1].sqrt())
        centre, scale = exact(self.centre)[:, None], exact(self.scale)[:, None]
        assign(self.means, (means[:, :-1] - centre) / scale)
        assign(self.log_variances, variances[:, :-1].log() - 2 * scale.log())


class Emissions(nn.Module):
    """Maps the inputs that `Columns` describes to log p(x | y) [..., K].

    Attributes:
        discrete, gaussian: the two parts; None where there is no such column.
    """

    def __init__(self, num_labels: int, columns: int | Sequence[str | int], smoothing: float) -> None:
        super().__init__()
        self.num_labels, self.columns = num_labels, Columns(columns)
        smoothing = check_smoothing("smoothing", smoothing)
        self.discrete = Discrete(self.columns.runs, num_labels, smoothing) if self.columns.runs else None
        self.gaussian = Gaussian(self.columns.num_gaussians, num_labels) if self.columns.num_gaussians else None

    def forward(self, inputs: Inputs) -> Tensor:
        """Return the log-likelihoods [..., K], less their `constants` if there are any."""
        features, numbers = self.columns(inputs)
        parts = [] if self.discrete is None else [self.discrete(features)]
        if self.gaussian is not None:
            densities = self.gaussian(numbers.flatten(0, -2))
            if not has_float64(numbers.device):
                densities = (densities - densities.detach().amax(1, keepdim=True)).float().to(numbers.device)
            parts.append(densities)
        scores: Tensor = sum(parts[1:], parts[0])
        return scores.view(*features.shape, self.num_labels)

    @torch.no_grad()
    def constants(self, inputs: Inputs) -> Tensor | None:
        """On a device with no float64, each row's highest Gaussian log-density [N], which would drown the scores."""
        if self.gaussian is None or has_float64(self.gaussian.centre.device):
            return None
        peaks: Tensor = self.gaussian(self.columns(inputs)[1].flatten(0, -2)).amax(1)
        return peaks.float().to(self.gaussian.centre.device)

    def count(self, inputs: Inputs, labels: Tensor, weights: Tensor) -> dict[str, Tensor]:
        """The sums that `estimate` needs, over rows with valid `labels` [N] and `exact` `weights` [N] beside them."""
        features, numbers = self.columns(inputs)
        counts = {"labels": weights.new_zeros(self.num_labels).index_add_(0, labels, weights)}
        if self.discrete is not None:
            counts["attributes"] = self.discrete.count(features, labels, weights)
        if self.gaussian is not None:
            counts["numbers"] = self.gaussian.count(numbers.flatten(0, -2), labels, weights)
        return counts

    @torch.no_grad()
    def estimate(self, counts: Mapping[str, Tensor]) -> None:
        """Set the parameters to their smoothed maximum-likelihood values."""
        if self.discrete is not None:
            self.discrete.estimate(counts["attributes"], counts["labels"])
        if self.gaussian is not None:
            self.gaussian.estimate(counts["numbers"])

    @torch.no_grad()
    def sample(self, labels: Tensor, *, draws: int = 1, generator: torch.Generator | None = None) -> Tensor:
        """Draw an input [N,F] or word ids [N] for `labels` [N]. The counts of each multinomial sum to `draws`."""
        if draws < 1:
            raise ValueError(f"draws must be at least 1, got {draws}")
        sizes, ones = self.columns.sizes, next(self.parameters()).new_ones(len(labels), 1)
        table = ones.new_zeros(len(labels), len(sizes), dtype=torch.promote_types(ones.dtype, torch.float32))
        if self.discrete is not None:
            runs, columns = self.columns.runs, torch.repeat_interleave(sizes)
            widths = [run.size for run in runs]
            for run, logs, own in zip(runs, self.discrete.log_probabilities()[0].split(widths), columns.split(widths)):
                if run.bernoulli:
                    table[:, own] = torch.bernoulli(logs.T[labels].exp().to(table), generator=generator)
                elif self.columns.is_categorical(int(own[0])):
                    table[:, int(own[0])] = draw(logs, labels, generator).to(table)
                else:
                    drawn = own[draw(logs, labels.repeat_interleave(draws), generator)].view(-1, draws)
                    table.scatter_add_(1, drawn, ones.to(table).expand_as(drawn))
        if self.gaussian is not None:
            means, deviations = (part.T.to(table)[labels] for part in self.gaussian.moments())
            table[:, sizes == 0] = torch.normal(means, deviations, generator=generator)
        return table[:, 0].long() if self.columns.bare else table

    @torch.no_grad()
    def to_linear(self, bias: Tensor | float = 0.0) -> ColumnLinear:
        """A linear encoder whose scores are these plus `bias` [K]."""
        linear = ColumnLinear(copy.deepcopy(self.columns), self.num_labels).to(next(self.parameters()))
        assert linear.discrete.bias is not None
        linear.discrete.bias.add_(bias)
        if self.discrete is not None:
            present, absent = self.discrete.log_probabilities()
            linear.discrete.weight.copy_(present if absent is None else present - absent)
            linear.discrete.bias.add_(0 if absent is None else absent.sum(0))
        if self.gaussian is not None and linear.powers is not None:
            centre, scale = exact(self.gaussian.centre)[:, None], exact(self.gaussian.scale)[:, None]
            assign(linear.powers, self.gaussian.coefficients(centre, scale))
        if not all(parameter.isfinite().all() for parameter in linear.parameters()):
            raise ValueError("a probability of 0 would be an infinite weight; estimate with smoothing above 0")
        return linear
