"""Generalized Iterative Scaling (Darroch and Ratcliff 1972).

Let M be the most that the features sum to, over the inputs and all their outputs. An input is an example of a
classifier, a token of a MEMM with its gold history, or a whole sequence of a CRF. Then, by Jensen's inequality,

    objective(w + d) - objective(w) <= sum_j expected_j (exp(M d_j) - 1) / M - empirical_j d_j + the penalty's change

and each step minimises this bound, one weight at a time, so the objective never rises. With no penalty that gives

    d_j = log(empirical_j / expected_j) / M.

The slack feature, M minus the sum of the others, needs no column: its counts follow from theirs, and adding to its
weight is the same as subtracting from all of theirs. With L2 its weight stays at 0, since a penalty on it would move
the optimum, and each d_j is found by Newton's method (Chen and Rosenfeld 1999).
"""

import math

import torch
from torch import Tensor

from torchlinear.inference.chain import Chain
from torchlinear.kernels.rows import owners
from torchlinear.models.crf import CRF
from torchlinear.models.emissions import exact
from torchlinear.models.log_linear import LogLinear
from torchlinear.models.sparse import SparseFeatures
from torchlinear.training.batches import Batch
from torchlinear.training.expectations import empirical_counts
from torchlinear.training.objective import Objective
from torchlinear.training.solvers.base import Solver, Step
from torchlinear.training.solvers.linear import add_scores, linear_model, parts
from torchlinear.training.solvers.options import at_least
from torchlinear.training.solvers.scales import converged_if_in_scale

__all__ = ["GIS"]

_NEWTON_STEPS = 50


class GIS(Solver):
    """Generalized Iterative Scaling, for a `LogLinear`, `MEMM` or `CRF` over features that are not negative.

    It needs no line search, but its steps shrink as 1/M, so `LBFGS` reaches the same optimum far sooner, above all
    for a CRF. An unpenalised weight whose feature never occurs with a gold label keeps its first value: its optimum
    would be minus infinity.

    Args:
        tolerance: stop once no weight's gradient exceeds this share of one plus its feature's empirical count.
    """

    penalties = ("l2",)
    distributed = True
    calls_loss = False

    def __init__(self, *, tolerance: float = 1e-5) -> None:
        self.tolerance = at_least("tolerance", tolerance, 0)

    def start(self, objective: Objective) -> None:
        super().start(objective)
        self._model = linear_model(objective.model, "GIS")
        _refuse_negative_features(objective)
        self._empirical = exact(empirical_counts(objective))
        self._strengths = torch.zeros_like(self._empirical)
        self._strengths[: objective.num_penalized] = 2 * objective.penalty.l2
        self._active = (self._empirical > 0) | (self._strengths > 0)
        self._bound, self._num_inputs = self._measure()
        self._gradient: Tensor | None = None

    def step(self) -> Step:
        objective = self.objective
        if self._gradient is None:
            self._gradient = objective.zeros()
            objective.nll(self._gradient)
        before = exact(objective.read_weights())
        after = (before + self._changes(before, exact(self._gradient))).to(objective.dtype)
        objective.write_weights(after)
        nll, penalty = objective.nll(self._gradient), objective.penalty.value()
        slopes = torch.where(self._active, exact(self._gradient) + self._strengths * after, 0)
        level = bool((slopes.abs() <= self.tolerance * (1 + self._empirical)).all())
        still = level or after.double().equal(before)
        reason = converged_if_in_scale(objective, "GIS", any_size=level) if still else None
        return Step(nll + penalty, nll, penalty, float(slopes.norm()), reason)

    def _changes(self, weights: Tensor, gradient: Tensor) -> Tensor:
        empirical, bound = self._empirical, self._bound
        # The NLL's gradient is expected - empirical, and near the optimum it keeps digits that the expected counts,
        # summed on their own, would lose. Where it cancels the empirical count, too large a count is the safe error.
        rounding = 16 * torch.finfo(self.objective.dtype).eps
        expected = torch.maximum(empirical + gradient, rounding * empirical)
        changes = torch.where(empirical > 0, (empirical / expected).log() / bound, 0)
        if self._strengths.any():
            size = self.objective.num_penalized
            changes[:size] = _solve(expected[:size], empirical[:size], weights[:size], float(self._strengths[0]), bound)
            return changes
        total = self._num_inputs * bound
        slack = total - float(empirical.sum())
        expected_slack = slack - float(gradient[self._active].sum())
        # A slack with no count is frozen like any other such feature.
        if min(slack, expected_slack) > math.sqrt(rounding) * total:
            changes -= self._active * (math.log(slack / expected_slack) / bound)
        return changes

    @torch.no_grad()
    def _measure(self) -> tuple[float, float]:
        """Return M and the inputs' summed weight. With the active weights at 1, a score is a sum of features."""
        objective, model, weights = self.objective, self._model, self.objective.read_weights()
        bound, count = 0.0, 0.0
        try:
            objective.write_weights(objective.zeros())
            fixed = None if isinstance(model, LogLinear) else model.transitions()
            objective.write_weights(self._active.to(weights.dtype))
            table = None
            if fixed is not None and not isinstance(model, LogLinear):
                table = torch.where(fixed.isfinite(), model.transitions() - fixed, fixed)
            for batch in objective.batches():
                tokens = batch.tokens_by_sequence()
                inputs = exact(tokens > 0 if isinstance(model, CRF) else tokens)
                count += float((inputs if batch.weights is None else inputs * exact(batch.weights)).sum())
                if tokens.any():
                    bound = max(bound, self._largest_sum(batch, table))
        finally:
            objective.write_weights(weights)
        return max(objective.ranks.gather(bound)) or 1.0, objective.ranks.sum(count)[0]

    def _largest_sum(self, batch: Batch, table: Tensor | None) -> float:
        model, live = self._model, batch.live()
        summands = [part.encoder(part.inputs) for part in parts(model, batch, "GIS") if part.linear is not None]
        sums = add_scores(summands) if summands else torch.zeros(*live.shape, model.num_labels, device=live.device)
        if table is None:
            return float((sums if batch.mask is None else torch.where(batch.mask != 0, sums, 0))[live].max())
        if not isinstance(model, CRF):
            return float(sums[live].max() + table.max())
        chain = Chain(sums, table, batch.mask)
        chain = chain.masked(live.flatten())
        return float(chain.score(chain.viterbi()).max())


def _solve(expected: Tensor, empirical: Tensor, weights: Tensor, strength: float, bound: float) -> Tensor:
    """Find each d with expected * exp(M d) + strength * (w + d) = empirical."""
    target = empirical - strength * weights
    # The left side is convex and rising, so from a point at or above the root Newton's method never overshoots.
    changes = torch.where(target > expected, torch.minimum((target / expected).log() / bound, target / strength), 0)
    for _ in range(_NEWTON_STEPS):
        scaled = (expected.log() + bound * changes).exp()
        correction = (scaled + strength * changes - target) / (bound * scaled + strength)
        changes -= correction
        # Convergence is quadratic: after a correction this small, what is left is below rounding.
        if bound * float(correction.abs().max()) < 1e-7:
            break
    return changes


def _refuse_negative_features(objective: Objective) -> None:
    model, found = linear_model(objective.model, "GIS"), None
    for number, batch in enumerate(objective.batches()):
        for part in parts(model, batch, "GIS"):
            if found is None and part.linear is not None and (place := _first_negative(part.inputs, batch.live())):
                found = f"{place} of batch {number}"
    if places := [place for place in objective.ranks.gather(found) if place]:
        raise ValueError(
            f"GIS needs features that are not negative, but {places[0]} is; shift the feature, split it into its "
            "positive and negative parts, or use LBFGS"
        )


def _first_negative(inputs: object, live: Tensor) -> str | None:
    if isinstance(inputs, SparseFeatures) and inputs.values is not None and (inputs.values < 0).any():
        entry = int((inputs.values < 0).nonzero()[0])
        row = owners(inputs.offsets, len(inputs.indices))[entry]
        return f"attribute {int(inputs.indices[entry])} in row {int(row)}"
    if isinstance(inputs, Tensor) and inputs.shape[: live.dim()] == live.shape:
        negative = (inputs < 0) & live.view(*live.shape, *[1] * (inputs.dim() - live.dim()))
        if negative.any():
            return f"the feature at {negative.nonzero()[0].tolist()}"
    return None
