"""L-BFGS's estimate of the inverse Hessian, from the last M steps s and the changes y that they made in the gradient.

The two-loop recursion (Nocedal 1980) is done in the matrix form of Byrd, Nocedal and Schnabel (1994), which reads the
history three times whatever its length. With R the upper triangle of S Y^T, oldest pair first:

    a = R^-1 S g        q = D (g - Y^T a)        b = R^-T (diag(R) a - gamma Y q)        H g = gamma q + S^T b

where gamma = s.y / y D y for the newest pair. D is diagonal. For each weight, sqrt(mean y^2 / mean s^2) estimates its
curvature, and D is that to the power -1/2. The full power would be Jacobi's preconditioner, which is slower than none
here: features overlap so much that the diagonal is far from the whole Hessian. The half power saves a quarter to a
third of the evaluations on taggers, and needs to know nothing about the model. Curvature beyond a `knee`, more than
features of size 1 can cause, comes from a feature's units (an income beside a flag), and is taken out in full.
"""

from collections.abc import Mapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor


class Curvature:
    """Up to `memory` pairs (s, y) for vectors like `weights` [W], in a ring whose newest row is `newest`.

    With `units` [W], the pairs are those of weights / units.
    """

    def __init__(
        self, kernels: ModuleType, weights: Tensor, memory: int, knee: float, units: Tensor | None = None
    ) -> None:
        self.kernels, self.memory, self.knee, self.units = kernels, memory, knee, units
        # Pages that are never written cost nothing, so a short run does not pay for a long memory.
        self.steps = weights.new_empty(memory, len(weights), dtype=kernels.history_dtype(weights))
        self.changes = torch.empty_like(self.steps)
        self.squares = weights.new_zeros(2, len(weights))
        exact = torch.float64 if weights.is_cpu else weights.dtype
        self.products = weights.new_zeros(memory, memory, dtype=exact)
        self.projections = weights.new_zeros(memory, dtype=exact)
        self.count, self.rows, self.newest, self.share = 0, 0, -1, 0.0

    def forget(self) -> None:
        """Drop all pairs but the newest, which still knows each weight's scale; or that one, if it is the last."""
        self.count, self.share = int(self.count > 1), 0.0

    def remember(self, weights: Tensor, trial: Tensor, gradient: Tensor, trial_gradient: Tensor, slope: Tensor) -> None:
        """Add the pair of the step from `weights` to `trial`. `slope` is what the next `direction` will get."""
        if self.units is not None:
            weights, trial = weights / self.units, trial / self.units
            gradient, trial_gradient, slope = gradient * self.units, trial_gradient * self.units, slope * self.units
        slot = (self.newest + 1) % self.memory
        rows = self.rows = max(self.rows, slot + 1)
        history = self.steps[:rows], self.changes[:rows]
        sums = self.kernels.remember(weights, trial, gradient, trial_gradient, slope, *history, slot)
        self.products[:rows, slot], self.projections[:rows] = sums
        curvature = float(sums[0, slot])
        if curvature > 1e-30:
            self.count, self.newest, self.share = min(self.count + 1, self.memory), slot, 1 / curvature
        else:
            # Such a pair would make H indefinite. It has overwritten the oldest, if the ring was full.
            self.count, self.share = min(self.count, self.memory - 1), 0.0

    def largest(self) -> float:
        """What the newest pair proves of a convex objective: some weight's second derivative is at least this."""
        return float(self.changes[self.newest].abs().max()) ** 2 * self.share

    def steepest(self, slope: Tensor, out: Tensor, most_gain: float) -> None:
        """Set `out` to a step down `slope` of length 1, or less if that would predict a gain above `most_gain`."""
        slope = slope if self.units is None else slope * self.units
        norm = max(float(slope.square().sum()) ** 0.5, 1e-30)
        torch.mul(slope, -min(1.0, most_gain / norm) / norm, out=out)
        if self.units is not None:
            out *= self.units

    def direction(self, weights: Tensor, slope: Tensor, out: Tensor, penalized: int, orthant: bool) -> None:
        """Set `out` to -H slope. There must be a pair."""
        slope = slope if self.units is None else slope * self.units
        steps, changes = self.steps[: self.rows], self.changes[: self.rows]
        order = torch.arange(self.newest + 1 - self.count, self.newest + 1, device=out.device) % self.memory
        triangle = self.products[order][:, order].triu()
        first = torch.linalg.solve_triangular(triangle, self.projections[order, None], upper=True)[:, 0]
        amounts = first.new_zeros(self.rows).index_copy_(0, order, first).to(out.dtype)
        sums = self.kernels.precondition(
            slope, steps, changes, amounts, self.squares, out, self.newest, self.share, self.knee
        )
        gamma = triangle[-1, -1] / sums[-1]
        rest = triangle.diagonal() * first - gamma * sums[order]
        second = torch.linalg.solve_triangular(triangle.T, rest[:, None], upper=False)[:, 0]
        amounts = torch.cat([second.new_zeros(self.rows).index_copy_(0, order, second), gamma[None]]).to(out.dtype)
        self.kernels.descend(weights, slope, steps, amounts, out, penalized, orthant)
        if self.units is not None:
            out *= self.units

    def _tensors(self) -> list[Tensor]:
        return [self.steps[: self.rows], self.changes[: self.rows], self.squares, self.products, self.projections]

    def state_dict(self) -> dict[str, Any]:
        """The pairs, for a checkpoint."""
        return {"ring": [self.count, self.rows, self.newest, self.share], "tensors": self._tensors()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from what `state_dict` gave."""
        self.count, self.rows, self.newest, self.share = state["ring"]
        for own, saved in zip(self._tensors(), state["tensors"]):
            own.copy_(saved)
