"""Joint training of a generative model: the maximum of sum log p(x, y) has a closed form in a few counts."""

from typing import Any

from torchlinear.models.emissions import exact
from torchlinear.training.objective import Objective
from torchlinear.training.solvers.base import Solver, Step

__all__ = ["Counting"]


class Counting(Solver):
    """Estimates a `NaiveBayes`, an `HMM` or a `TnT` from smoothed relative frequencies, in one step.

    The objective that it reports is the joint NLL, -sum log p(x, y). Smoothing is an argument of the model, and takes
    the place of a penalty. Any model with the methods `count`, `estimate` and `log_joint` can be trained so.
    """

    max_iter = 1
    penalties = ()
    calls_loss = False
    distributed = True

    def start(self, objective: Objective) -> None:
        """Refuse a model that has no closed-form estimate."""
        if not all(hasattr(objective.model, name) for name in ("count", "estimate", "log_joint")):
            raise ValueError(
                f"Counting trains generative models (NaiveBayes, HMM), and {type(objective.model).__name__} has no "
                "closed-form estimate; use a gradient solver such as LBFGS"
            )
        super().start(objective)

    def step(self) -> Step:
        """Count over all batches and ranks, set the parameters, and measure the joint NLL."""
        objective = self.objective
        model: Any = objective.model
        counts: dict[str, Any] = {}
        for batch in objective.batches():
            for name, value in model.count(batch.inputs, batch.labels, batch.mask, weights=batch.weights).items():
                counts[name] = counts[name].add_(value) if name in counts else value
        # A rank with no batches learns from the others what there is to sum.
        for shapes in objective.ranks.gather({name: value.shape for name, value in counts.items()}):
            counts |= {name: exact(objective.zeros().new_zeros(shapes[name])) for name in shapes.keys() - counts}
        model.estimate({name: objective.ranks.sum_(counts[name]) for name in sorted(counts)})

        def joint_nll(batch: Any) -> Any:
            values = model.log_joint(batch.inputs, batch.labels, batch.mask)
            return -(values if batch.weights is None else (values * batch.weights)[batch.weights > 0]).sum()

        nll = objective.accumulate(joint_nll)
        return Step(nll, nll=nll, stop_reason="converged")
