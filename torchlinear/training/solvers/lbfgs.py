"""L-BFGS (Nocedal 1980), and OWL-QN (Andrew and Gao 2007) when there is an L1 penalty.

    direction = -H slope                     H from curvature.py
    w = project(w + t * direction)           t from 1 down, until f falls by 1e-4 * slope . (change in w)

Without L1 the slope is the gradient and nothing is projected. With L1 it is the subgradient of least norm, a weight
stops at 0 rather than cross it, and a weight at 0 leaves only downhill. The paper applies that last rule to every
weight. That throws away much of what H knows, and takes more than twice the iterations to converge.

Where inputs are out of scale, the "weights" here are the variables of basis.py, and H is learnt in their units.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchlinear.kernels.vector import kernels_for
from torchlinear.training.objective import Objective
from torchlinear.training.solvers.base import Solver, Step
from torchlinear.training.solvers.basis import Basis
from torchlinear.training.solvers.curvature import Curvature
from torchlinear.training.solvers.options import whole
from torchlinear.training.solvers.scales import badly_scaled

__all__ = ["LBFGS"]

_SUFFICIENT_DECREASE = 1e-4
_MOST_TRIALS = 30
# With fewer weights than this, progress often pauses on a plateau, and iterations to make sure are cheap.
_SMALL = 50_000
# With more than this, the last iterations are slow and no longer change the dev scores: see `for_default_penalty`.
_LARGE, _SLACK = 1_000_000, 30
# The curvature of an input of size 1,000, beside that of a flag in every row. Past it, progress can stop anywhere.
_STEEPEST = 1e6


class LBFGS(Solver):
    """Full-batch quasi-Newton training: the default. With `l1 > 0` it is OWL-QN, and gives exact zeros.

    Args:
        memory: how many past steps to keep. By default 6 to 50: more when a gradient costs much beside the number
            of weights, since each one saves evaluations but adds to the vector work.
        tolerance: stop when the objective is estimated to be within this share of its optimum.
    """

    distributed = True
    _slack_if_large = 1

    def __init__(self, *, memory: int | None = None, tolerance: float = 1e-4) -> None:
        if not 0 <= tolerance < 1:
            raise ValueError(f"tolerance must be at least 0 and less than 1, got {tolerance!r}")
        self.memory, self.tolerance = None if memory is None else whole("memory", memory), float(tolerance)

    def start(self, objective: Objective) -> None:
        super().start(objective)
        objective.require_weights()
        self._basis = Basis(objective)
        self._weights = self._basis.variables(objective.read_weights())
        self._gradient, self._trial, self._trial_gradient, self._direction = (objective.zeros() for _ in range(4))
        self._orthant = objective.penalty.l1 > 0
        self._subgradient = objective.zeros() if self._orthant else None
        self._kernels = kernels_for(self._weights)
        knee = 0.1 * objective.total.tokens * objective.total.weight / objective.total.sequences
        memory = self.memory or _choose_memory(objective)
        self._curvature = Curvature(self._kernels, self._weights, memory, knee, self._basis.units)
        self._steep = False
        self._values: list[float] = []
        self._nll = self._penalty = self._norm = math.nan

    @property
    def _slope(self) -> Tensor:
        return self._gradient if self._subgradient is None else self._subgradient

    def step(self) -> Step:
        if not self._values:
            self._begin()
        reason = "converged" if self._norm == 0 else self._advance()
        if self._basis.units is not None:
            self._basis.write(self._weights)
        if reason is not None:
            reason = self._doubt() or reason
        return Step(self._values[-1], self._nll, self._penalty, self._norm, reason)

    @property
    def _scale(self) -> float:
        """The size of the objective, of which tolerances are shares."""
        return max(abs(self._values[-1]), 1e-4 * self.objective.total.weight)

    def _begin(self) -> None:
        """Measure the starting point. Random weights are meant for inputs around 0 of size 1, so try them so too."""
        units = self._basis.units
        shrunk = None if units is None else self.objective.read_weights() * units.clamp(max=1)
        self._nll, self._penalty = self._measure(self._weights, self._gradient)
        if shrunk is not None and not shrunk.equal(self._weights):
            nll, penalty = self._measure(shrunk, self._trial_gradient)
            if nll + penalty < self._nll + self._penalty:
                self._weights, self._nll, self._penalty = shrunk, nll, penalty
                self._gradient.copy_(self._trial_gradient)
        self._penalize()
        self._values.append(self._nll + self._penalty)

    def _measure(self, weights: Tensor, gradient: Tensor) -> tuple[float, float]:
        nll, _ = self._basis.evaluate(weights, gradient)
        return nll, self.objective.penalty.value()

    def _advance(self) -> str | None:
        """Take a step, or say why there is none."""
        value, scale, curvature = self._values[-1], self._scale, self._curvature
        if curvature.count:
            penalized = self.objective.num_penalized
            curvature.direction(self._weights, self._slope, self._direction, penalized, self._orthant)
        else:
            curvature.steepest(self._slope, self._direction, scale)
        if self._search(value, scale * torch.finfo(self._weights.dtype).eps):
            size = self.objective.size
            slack = 0.1 if size < _SMALL else self._slack_if_large if size > _LARGE else 1
            return "converged" if estimate_gap(self._values) <= slack * self.tolerance * scale else None
        self._basis.write(self._weights)
        if curvature.count:
            curvature.forget()
            return self._advance()
        return "converged" if self._flat else "line_search"

    def _doubt(self) -> str | None:
        """The stop reason, if the inputs' scale leaves the result in doubt."""
        if self._steep:
            return badly_scaled("an input is in the thousands or more, where LBFGS cannot rescale it; standardise it")
        if not self._basis.survives_rounding(self._nll, self._scale):
            return badly_scaled(
                "a numeric feature varies too little beside its size, or beside another feature, for the digits that "
                "the model keeps; subtract its offset, such as the first time from all Unix times"
            )
        return None

    def _search(self, value: float, noise: float) -> bool:
        """Backtrack along the direction, and accept the first point that is low enough, if there is one."""
        objective, penalty, size = self.objective, self.objective.penalty, 1.0
        self._flat = False
        for _ in range(_MOST_TRIALS):
            vectors = self._weights, self._direction, self._slope, self._trial
            absolute, square, predicted = self._kernels.move(
                *vectors, size, objective.num_penalized, self._orthant
            ).tolist()
            if abs(predicted) <= noise / 4:
                self._flat = True
                return False
            shrink = 0.25
            if predicted < 0:
                nll, excess = self._evaluate()
                cost = penalty.l1 * absolute + penalty.l2 * square + excess
                change = nll + cost - value
                if change <= _SUFFICIENT_DECREASE * predicted:
                    self._accept(nll, cost)
                    return True
                # The minimum of the parabola with that value and the slope at the start.
                shrink = min(0.5, max(0.1, predicted / (2 * (predicted - change))))
            size *= shrink
        return False

    def _evaluate(self) -> tuple[float, float]:
        try:
            return self._basis.evaluate(self._trial, self._trial_gradient)
        except ValueError:
            # The data passed at the start, so this step was long enough to overflow.
            return math.inf, 0.0

    def _accept(self, nll: float, penalty: float) -> None:
        self._weights, self._trial = self._trial, self._weights
        self._gradient, self._trial_gradient = self._trial_gradient, self._gradient
        self._nll, self._penalty = nll, penalty
        self._values.append(nll + penalty)
        self._penalize()
        self._curvature.remember(self._trial, self._weights, self._trial_gradient, self._gradient, self._slope)
        if len(self._values) == 2:
            self._steep = self._curvature.largest() > _STEEPEST * self._curvature.knee

    def _penalize(self) -> None:
        objective, vectors = self.objective, (self._weights, self._gradient, self._slope)
        square = self._kernels.penalize(*vectors, objective.num_penalized, objective.penalty.l1, objective.penalty.l2)
        self._norm = math.sqrt(float(square))
        if not math.isfinite(self._norm):
            objective.refuse_non_finite()

    def state_dict(self) -> dict[str, Any]:
        return {
            # Of a half-precision model, these have digits that the parameters lack.
            "weights": self._weights,
            "gradient": self._gradient,
            "subgradient": self._subgradient,
            "numbers": [self._values, self._nll, self._penalty, self._norm],
            "curvature": self._curvature.state_dict(),
            "steep": self._steep,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._weights.copy_(state["weights"])
        if "steep" not in state and self._basis.units is not None:
            # The first release had no basis. Its weights carry over, and its curvature does not.
            self._basis.variables(self._weights)
            return
        self._steep = state.get("steep", False)
        self._gradient.copy_(state["gradient"])
        if self._subgradient is not None:
            self._subgradient.copy_(state["subgradient"])
        self._values, self._nll, self._penalty, self._norm = state["numbers"]
        self._curvature.load_state_dict(state["curvature"])


def for_default_penalty() -> LBFGS:
    """L-BFGS for a user who chose neither solver nor penalty, and so wants accuracy and not one objective's optimum.

    It stops a large model within 0.3% of the optimum. Its options are those of `LBFGS()`, so either resumes the other.
    """
    solver = LBFGS()
    solver._slack_if_large = _SLACK
    return solver


def estimate_gap(values: Sequence[float]) -> float:
    """How far the last of a falling series is above its limit, erring on the high side.

    It compares the gains over the last two windows, each an eighth of the run, and sums the geometric series that
    they begin. It is never less than the last gain itself.
    """
    window = max(5, len(values) // 8)
    if len(values) <= 2 * window:
        return math.inf
    earlier, recent = values[-1 - 2 * window] - values[-1 - window], values[-1 - window] - values[-1]
    return recent * max(1.0, 2 * recent / max(earlier - recent, recent / 50, 1e-300))


def _choose_memory(objective: Objective) -> int:
    """Keep the vector work near a tenth of a gradient's cost, and the history of a large model near 200 MB."""
    return max(6, min(50, 64 * max(objective.total.tokens, 10_000) // objective.size, 50_000_000 // objective.size))
