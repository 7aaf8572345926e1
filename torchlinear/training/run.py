"""One training run: the loop that steps a solver, scores, logs, checkpoints and stops.

The history has a row for each iteration. A solver that takes many steps in an iteration pauses between them, and a
scoring there, or the end of the run, adds a row for the epoch so far.
"""

import copy
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torchlinear.training.checkpoint import check_storable, save_checkpoint
from torchlinear.training.dev import Dev
from torchlinear.training.progress import Report
from torchlinear.training.result import Result
from torchlinear.training.run_folder import CHECKPOINT, RunFolder
from torchlinear.training.signals import StopRequest
from torchlinear.training.solvers.base import Solver, Step, SteppingSolver

_SAVED = (
    *("history", "iterations", "running", "solved"),
    *("best_row", "best_weights", "best_score", "scorings_without_gain"),
)


@dataclass(frozen=True)
class Schedule:
    """When a run logs, scores, saves and stops. The fields are the Trainer's options of the same names."""

    max_iter: int | None
    max_steps: int | None
    patience: int | None
    eval_every: int
    eval_steps: int | None
    log_steps: int
    checkpoint_every: float | None
    checkpoint_steps: int | None

    @property
    def checkpoints(self) -> bool:
        """Whether any are asked for."""
        return self.checkpoint_every is not None or self.checkpoint_steps is not None


class _Stop(Exception):
    """Unwinds a solver from a pause between two steps."""


class Run:
    """The state of a run between iterations or steps. Every rank has one, and they all take the same decisions."""

    def __init__(
        self, solver: Solver, schedule: Schedule, dev: Dev | None, path: Path | None, identity: Mapping[str, Any]
    ) -> None:
        self.solver, self.schedule, self.dev, self.path, self.identity = solver, schedule, dev, path, identity
        self.stepping = solver if isinstance(solver, SteppingSolver) else None
        self.objective = solver.objective
        self.model, self.ranks = self.objective.model, self.objective.ranks
        self.history: list[dict[str, float]] = []
        self.iterations = 0
        self.best_row: int | None = None
        self.best_weights: dict[str, Any] | None = None
        self.best_score = -math.inf
        self.scorings_without_gain = 0
        self.running = False
        self.solved: str | None = None
        self.interrupted = False
        self.started = time.perf_counter()
        self.saved = -math.inf
        self.checkpoints = path is not None and schedule.checkpoints
        if self.checkpoints:
            check_storable({"model": self.model.state_dict(), "solver": solver.state_dict()})

    @property
    def steps(self) -> int:
        """The optimiser steps so far. Other solvers take one in an iteration."""
        return self.iterations if self.stepping is None else self.stepping.steps

    def loop(self, folder: RunFolder | None, report: Report, request: StopRequest) -> Result:
        """Train to the end, and leave the best weights in the model."""
        self.folder, self.report, self.request = folder, report, request
        self.objective.pause = self._between_steps
        self._start_clock()
        try:
            try:
                while self._stop_reason() is None:
                    self._iterate()
                    self._save_or_stop()
            except _Stop:
                pass
            reason = "interrupted" if self.interrupted else str(self._stop_reason())
            self._save()
            if not self.interrupted:
                self._finish_history()
        finally:
            self.objective.pause = lambda *_: None
            if self.best_weights is not None:
                self.model.load_state_dict(self.best_weights)
        result = self._result(reason)
        if folder is not None:
            folder.finish(result)
        return result

    def _iterate(self) -> None:
        self._start_clock()
        step = self.solver.step()
        if not math.isfinite(step.objective):
            self.objective.refuse_non_finite()
        self.iterations += 1
        self.running, self.solved = step.running, step.stop_reason
        by_steps = self.schedule.eval_steps is not None
        due = self._due(self.schedule.eval_steps) if by_steps else self.iterations % self.schedule.eval_every == 0
        self._add_row(step, score=due, complete=True)

    def _between_steps(self, done: float = 0.0) -> None:
        if self.stepping is not None and self._due(self.schedule.eval_steps):
            self._add_row(self.stepping.epoch_so_far(), score=True, complete=False)
            self.objective.modes.train()
        else:
            self.report(self.steps + done, self._log_steps() if self._due(self.schedule.log_steps) else None)
        self._save_or_stop()

    def _due(self, every: int | None) -> bool:
        return every is not None and self.steps % every == 0

    def _log_steps(self) -> dict[str, float]:
        figures = {} if self.stepping is None else self.stepping.recent_figures()
        if self.folder is not None:
            self.folder.board.log_steps(self.steps, figures)
        return figures

    def _add_row(self, step: Step, *, score: bool, complete: bool) -> None:
        """Add a row to the history, for a `complete` iteration or for the one that is under way."""
        row: dict[str, float] = {"iteration": self.iterations + (not complete)}
        if self.stepping is not None:
            row |= {"step": self.steps, **self._log_steps()}
        row |= {**_numbers(step), "nonzero_weights": self._count_nonzero(), **self._speeds()}
        self.history.append(row)
        if score:
            self._score()
        row["seconds"] = time.perf_counter() - self.started
        self.report(self.steps, row)
        if self.folder is not None:
            self.folder.log(row, complete=complete)
        self._start_clock()

    def _start_clock(self) -> None:
        self._before = time.perf_counter(), self._tokens_read(), self.ranks.bytes_exchanged

    def _tokens_read(self) -> float:
        return self.objective.passes * self.objective.total.tokens if self.stepping is None else self.stepping.tokens

    def _speeds(self) -> dict[str, float]:
        clock, tokens, sent = self._before
        # A solver that keeps the batches in its own form reads each once, and no pass is counted.
        tokens = self._tokens_read() - tokens or self.objective.total.tokens
        speeds = {"tokens_per_second": tokens / (time.perf_counter() - clock)}
        return speeds | ({"bytes_exchanged": self.ranks.bytes_exchanged - sent} if self.ranks.size > 1 else {})

    def _stop_reason(self) -> str | None:
        schedule = self.schedule
        if self.solved is not None:
            return self.solved
        if schedule.patience is not None and self.scorings_without_gain >= schedule.patience:
            return "early_stopping"
        if schedule.max_steps is not None and self.steps >= schedule.max_steps:
            return "max_steps"
        return "max_iter" if schedule.max_iter is not None and self.iterations >= schedule.max_iter else None

    def _count_nonzero(self) -> int:
        return int(sum(torch.count_nonzero(weight) for weight in self.objective.parameters.values()))

    def _score(self) -> None:
        if self.dev is None:
            return
        self.objective.modes.evaluate()
        scores = self.dev.score()
        self.objective.modes.without_dropout()
        # A resumed run goes on judging by the score that chose its best weights.
        deciding = next(iter(scores if self.best_row is None else _dev_scores(self.history[self.best_row])))
        if deciding not in scores:
            raise ValueError(
                f"the best weights so far were chosen by {deciding!r}, which is no longer among the scores"
            )
        self.history[-1].update({f"dev_{name}": scores[name] for name in (deciding, *scores)})
        if self.folder is not None:
            self.folder.board.log_details(self.steps, scores)
        value = scores[deciding]
        self.scorings_without_gain = 0 if value > self.best_score else self.scorings_without_gain + 1
        # Of equal scores the later wins, having the better objective.
        if value >= self.best_score:
            self.best_score, self.best_row = value, len(self.history) - 1
            self.best_weights = _snapshot(self.model)

    def _finish_history(self) -> None:
        """Record and score the last weights. This follows the checkpoint, since a longer run would not do it here."""
        last = self.history[-1] if self.history else {"step": 0}
        if self.stepping is not None and last["step"] != self.steps:
            self._add_row(self.stepping.epoch_so_far(), score=True, complete=False)
        elif self.dev is not None and not _dev_scores(last):
            self._score()
            if self.folder is not None:
                self.folder.amend(self.history)

    def _save_or_stop(self) -> None:
        """At a point where the state is whole: stop if it is time to, or write a checkpoint if one is due."""
        if self._stop_reason() is not None:
            raise _Stop
        every = self.schedule.checkpoint_every
        due = every is not None and time.perf_counter() - max(self.saved, self.started) >= every
        due = due or self._due(self.schedule.checkpoint_steps) or (self.saved == -math.inf and self.iterations > 0)
        stop, save = self.ranks.sum(self.request.signal is not None, self.checkpoints and due)
        if stop:
            self.interrupted = True
            raise _Stop
        if save:
            self._save()

    def _save(self) -> None:
        if not self.checkpoints or self.path is None:
            return
        state = {
            "identity": self.identity,
            "model": self.model.state_dict(),
            # A solver that has finished needs no state, which is many times the size of the model.
            "solver": None if self.solved else self.solver.state_dict(),
            "dev": None if self.dev is None else self.dev.state(),
            "random": self.ranks.gather(self.objective.randomness.state()),
            "seconds": time.perf_counter() - self.started,
            "run": {name: getattr(self, name) for name in _SAVED},
        }
        path = self.path / CHECKPOINT
        self.ranks.on_leader(lambda: save_checkpoint(path, state))
        self.saved = time.perf_counter()

    def restore(self, state: Mapping[str, Any]) -> None:
        """Continue from a checkpoint. Changed data is refused before the model is touched."""
        if self.dev is not None:
            self.dev.restore(state["dev"])
        if state["solver"] is not None:
            self.solver.load_state_dict(state["solver"])
        self.model.load_state_dict(state["model"])
        for name in _SAVED:
            setattr(self, name, state["run"][name])
        if self.stepping is not None and state.get("format") == 1:
            steps_in_epoch = max(shard.batches for shard in self.objective.shards)
            self.history = [row | {"step": row["iteration"] * steps_in_epoch} for row in self.history]
        self.objective.randomness.restore(state["random"][self.ranks.rank])
        self.saved = time.perf_counter()
        self.started = self.saved - state["seconds"]

    def _result(self, reason: str) -> Result:
        row = self.history[-1 if self.best_row is None else self.best_row] if self.history else {}
        objective, penalty = row.get("objective", math.nan), self.objective.penalty
        # Without a penalty, a solver that takes steps reads the data only to train on it.
        measure = self.stepping is None or penalty.l1 or penalty.l2
        if measure and (self.running or self.stepping) and reason != "interrupted":
            objective = self.objective.nll() + penalty.value()
        signals = [number for number in self.ranks.gather(self.request.signal) if number is not None]
        return Result(
            objective=objective,
            iterations=self.iterations,
            # A request that came during the last iteration must still reach the caller.
            stop_reason="interrupted" if signals else reason,
            history=self.history,
            seconds=time.perf_counter() - self.started,
            best_iteration=int(row.get("iteration", 0)),
            dev_scores=_dev_scores(row),
            run_dir=self.path,
            signal=signals[0] if signals else None,
            steps=self.steps,
            best_step=self.steps if self.best_row is None else int(row.get("step", row["iteration"])),
        )


def _numbers(step: Step) -> dict[str, float]:
    known = {"objective": step.objective, "nll": step.nll, "penalty": step.penalty, "gradient_norm": step.gradient_norm}
    return {name: float(value) for name, value in {**known, **step.extra}.items() if value is not None}


def _dev_scores(row: Mapping[str, float]) -> dict[str, float]:
    return {name.removeprefix("dev_"): value for name, value in row.items() if name.startswith("dev_")}


def _snapshot(model: nn.Module) -> dict[str, Any]:
    return {
        name: value.to("cpu", copy=True) if isinstance(value, Tensor) else copy.deepcopy(value)
        for name, value in model.state_dict().items()
    }
