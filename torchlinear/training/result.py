"""What a training run gives back."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Result:
    """The outcome of `Trainer.fit`.

    Attributes:
        objective: the solver's objective at the weights that the model now holds. For gradient solvers that is the
            summed NLL plus the penalty. `MiniBatch` with no penalty makes no pass to measure it, and gives the losses
            of that epoch's batches, summed as it trained on them.
        iterations: how many iterations (epochs, for a mini-batch solver) were completed, before any resume too.
        stop_reason: "converged", "max_iter", "max_steps", "early_stopping", "interrupted", "line_search" when no
            step could lower the objective although the gradient says that one should, or "badly_scaled" when a
            numeric feature's size or offset may have kept the solver from the optimum.
        history: one dict for each iteration, and for each scoring within one, as in the run folder's metrics.jsonl.
        seconds: the time spent training.
        best_iteration: the iteration whose weights the model holds: the best on dev data, or else the last.
        dev_scores: the dev scores at `best_iteration`.
        run_dir: the run's folder, if it has one.
        signal: the number of the signal that interrupted the run, if one did.
        steps: how many optimiser steps `MiniBatch` took. For other solvers, the iterations.
        best_step: the step whose weights the model holds.
    """

    objective: float
    iterations: int
    stop_reason: str
    history: list[dict[str, float]] = field(repr=False)
    seconds: float
    best_iteration: int
    dev_scores: dict[str, float]
    run_dir: Path | None
    signal: int | None = field(default=None, repr=False)
    steps: int = 0
    best_step: int = 0
