"""Stochastic gradient descent on one sequence at a time, with a calibrated rate (Bottou 2012), as CRFsuite's l2sgd.

With n sequences, decay = 2 * l2 / n, and the t-th sequence visited:

    rate_t = rate / (1 + rate * decay * t)
    v      = (1 - rate_t * decay) * w
    w      = v - rate_t * gradient at v of the sequence's weighted NLL

The shrinking is kept as one factor beside the weights, so a step costs only the sequence's own features.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from torchlinear.kernels import online as kernel
from torchlinear.training.objective import Objective
from torchlinear.training.solvers.base import Step
from torchlinear.training.solvers.options import above, at_least, whole
from torchlinear.training.solvers.scales import converged_if_in_scale
from torchlinear.training.solvers.sequential import SequentialSolver, Turn

__all__ = ["L2SGD"]


class L2SGD(SequentialSolver):
    """Compiled SGD for a `LogLinear`, `MEMM` or `CRF` with linear encoders, on the CPU. An iteration is one pass.

    The rate is chosen by one pass over a sample with each of several: `rate` and multiples of it for as long as they
    lower the loss, then fractions of it.

    Args:
        rate: the first rate to try.
        factor: the ratio of neighbouring rates.
        samples: the sequences in the sample.
        candidates: in each direction, how many rates that lower the loss are enough.
        trials: the most rates to try. With 0, `rate` is used as it is.
        tolerance, period: stop once the mean objective of `period` passes is within this share of that of the
            period before, or above it.
    """

    penalties = ("l2",)

    def __init__(
        self,
        *,
        rate: float = 0.1,
        factor: float = 2.0,
        samples: int = 1000,
        candidates: int = 10,
        trials: int = 20,
        tolerance: float = 1e-3,
        period: int = 10,
    ) -> None:
        self.rate, self.factor = above("rate", rate, 0), above("factor", factor, 1)
        self.samples, self.candidates = whole("samples", samples), whole("candidates", candidates)
        self.trials, self.period = whole("trials", trials, 0), whole("period", period)
        self.tolerance = at_least("tolerance", tolerance, 0)

    def start(self, objective: Objective) -> None:
        super().start(objective)
        self._prepare(directions=False)
        count = 0
        for batch in objective.batches():
            counted = batch.tokens_by_sequence() > 0
            count += int((counted if batch.weights is None else counted & (batch.weights > 0)).sum())
        self._decay = 2 * objective.penalty.l2 / count
        self._chosen: float | None = None
        self._values: list[float] = []

    def step(self) -> Step:
        objective = self.objective
        if self._chosen is None:
            self._chosen = self._calibrate()
        nll = self._descend(self._rule(self._chosen), self._turns())
        objective.write_weights(torch.from_numpy(self._learner.weights))
        if not math.isfinite(nll):
            objective.refuse_non_finite()
        penalty = objective.penalty.value()
        values = self._values = [*self._values, nll + penalty][-2 * self.period :]
        # One pass's value is noisy, so whole periods are compared.
        earlier, recent = sum(values[: self.period]), sum(values[self.period :])
        converged = len(values) == 2 * self.period and earlier - recent < self.tolerance * recent
        rate = self._rule(self._chosen).rate
        rate /= 1 + rate * self._decay * (self._learner.totals[kernel.STEPS] - 1)
        reason = converged_if_in_scale(objective, "L2SGD") if converged else None
        return Step(nll + penalty, nll, penalty, stop_reason=reason, running=True, extra={"learning_rate": rate})

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "rate": self._chosen, "values": self._values}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._chosen, self._values = state["rate"], list(state["values"])

    def _rule(self, rate: float) -> kernel.Rule:
        # At a rate of 1 / decay, one step would shrink the weights to nothing.
        rate = min(rate, 0.5 / self._decay) if self._decay else rate
        return kernel.Rule(kernel.DESCENT, rate=rate, decay=self._decay, num_penalized=self.objective.num_penalized)

    def _descend(self, rule: kernel.Rule, turns: Iterable[Turn]) -> float:
        """Return the NLL summed on the way, or infinity if it was not finite."""
        finite, learner = self._learn(rule, turns), self._learner
        learner.weights[: self.objective.num_penalized] *= learner.totals[kernel.SCALE]
        learner.totals[kernel.SCALE] = 1
        return float(learner.totals[kernel.LOSS]) if finite else math.inf

    def _calibrate(self) -> float:
        if self.trials == 0:
            return self.rate
        sample: list[Turn] = []
        size = 0
        for chunk, sequences in self._turns():
            sample.append((chunk, sequences[: self.samples - size]))
            if (size := size + len(sample[-1][1])) == self.samples:
                break

        def trial(rate: float) -> float:
            nll = self._descend(self._rule(rate)._replace(tentative=True), sample)
            penalized = torch.from_numpy(self._learner.weights[: self.objective.num_penalized])
            value = nll + self._decay / 2 * size * float(penalized.square().sum())
            self._prepare(directions=False)
            return value if math.isfinite(value) else math.inf

        unmoved = trial(0.0)
        values: dict[float, float] = {}
        for rate, factor in (self.rate, self.factor), (self.rate / self.factor, 1 / self.factor):
            found = 0
            while found < self.candidates and len(values) < self.trials:
                values[rate] = trial(rate)
                if values[rate] >= unmoved and factor > 1:
                    break
                found += values[rate] < unmoved
                rate *= factor
        return min(values, key=values.__getitem__)
