"""The maximum-entropy view of a log-linear model: its features' expectations, and its conditional entropy.

    empirical_j = 1/n sum_i f_j(x_i, y_i)                         the gradient of `gold`
    expected_j  = 1/n sum_i sum_y p(y | x_i) f_j(x_i, y)          the gradient of `log_norm`
    entropy     = -1/n sum_i sum_y p(y | x_i) log p(y | x_i)

Of all conditional distributions whose expectations equal the empirical ones, the model of greatest likelihood has the
greatest entropy, and that entropy equals its mean NLL (Berger, Della Pietra and Della Pietra 1996). With L2 the optimum
has empirical_j - expected_j = 2 * l2 * w_j / n instead.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchlinear.inference.layout import Layout
from torchlinear.kernels import rows
from torchlinear.models.memm import MEMM
from torchlinear.training.batch_forms import check_repeatable
from torchlinear.training.batches import Batch
from torchlinear.training.objective import Objective
from torchlinear.training.solvers.linear import LinearModel, linear_model

__all__ = ["Expectations", "feature_expectations"]


@dataclass(frozen=True)
class Expectations:
    """Means over the examples or sequences of some data. Printing it lists the features that disagree most.

    Attributes:
        empirical: for each trainable parameter by name, and in its shape, the mean of each weight's feature.
        expected: the same under the model's distribution; for a MEMM, given each token's gold history.
        entropy: the conditional entropy H(Y | X) in nats; for a MEMM, summed over the tokens given their gold history.
        nll: the mean negative log-likelihood in nats.
        count: n, the summed weight of the examples or sequences.
    """

    empirical: dict[str, Tensor]
    expected: dict[str, Tensor]
    entropy: float
    nll: float
    count: float

    def largest_gaps(self, limit: int = 10) -> list[tuple[str, tuple[int, ...], float, float]]:
        """The weights whose two means differ most, as (parameter, index, empirical, expected)."""
        found = []
        for name, empirical in self.empirical.items():
            gaps = (empirical - self.expected[name]).abs().flatten()
            for place in gaps.topk(min(limit, len(gaps))).indices.tolist():
                index = tuple(map(int, np.unravel_index(place, empirical.shape)))
                found.append((name, index, float(empirical[index]), float(self.expected[name][index])))
        return sorted(found, key=lambda row: -abs(row[2] - row[3]))[:limit]

    def __str__(self) -> str:
        table = [(f"{name}{list(index)}", *means) for name, index, *means in self.largest_gaps()]
        width = max(len(name) for name in ["feature", *(str(row[0]) for row in table)])
        lines = [f"{'feature':{width}}  {'empirical':>12}  {'expected':>12}"]
        lines += [f"{feature:{width}}  {empirical:12.6g}  {expected:12.6g}" for feature, empirical, expected in table]
        return "\n".join([*lines, f"conditional entropy {self.entropy:.6g} nats, mean NLL {self.nll:.6g}"])


def feature_expectations(model: nn.Module, batches: Iterable[Any]) -> Expectations:
    """Compare the features of labelled `batches`, as `Trainer.fit` takes them, with what `model` expects of them.

    The model is a `LogLinear`, `MEMM` or `CRF` whose scores are linear in its weights. Its gradients are cleared.
    """
    checked = linear_model(model, "feature_expectations")
    check_repeatable("batches", batches)
    objective = Objective(model, batches)
    count = objective.total.weight
    expected = objective.zeros()
    nll = objective.nll()
    objective.accumulate(lambda batch: _weighted(_terms(model, batch)[1], batch), expected)
    entropy = objective.accumulate(lambda batch: _weighted(_entropies(checked, batch), batch))
    empirical = objective.split(empirical_counts(objective) / count)
    return Expectations(empirical, objective.split(expected / count), entropy / count, nll / count, count)


def empirical_counts(objective: Objective) -> Tensor:
    """Return [W]: the weighted sum of each weight's feature at the gold labels, over all ranks."""
    counts = objective.zeros()
    objective.accumulate(lambda batch: _weighted(_terms(objective.model, batch)[0], batch), counts)
    return counts


def _terms(model: Any, batch: Batch) -> tuple[Tensor, Tensor]:
    terms: tuple[Tensor, Tensor] = model.terms(batch.inputs, batch.labels, batch.mask)
    return terms


def _weighted(values: Tensor, batch: Batch) -> Tensor:
    return values.sum() if batch.weights is None else rows.reduce(values, batch.weights.to(values.dtype), "sum")


def _entropies(model: LinearModel, batch: Batch) -> Tensor:
    live = batch.live().flatten()
    if isinstance(model, MEMM):
        logits = model.next_label_logits(batch.inputs, batch.labels, batch.mask)
        local = torch.where(live, torch.special.entr(logits.softmax(1)).sum(1), 0)
        if isinstance(batch.mask, Layout):
            return rows.sum_by_sequence(local, batch.mask.offsets)
        return local.view(batch.labels.shape).sum(1)
    distribution = model(batch.inputs, batch.mask)
    if isinstance(distribution, torch.distributions.Categorical):
        return torch.where(live, torch.special.entr(distribution.probs).sum(1), 0)
    entropies: Tensor = distribution.masked(live).entropy()
    return entropies
