"""A training run, recorded in the form of python-crfsuite's log parser."""

import dataclasses
import math
import time
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import torch

from torchlinear.models.base import count_weights
from torchlinear.pipeline.tagger import Tagger
from torchlinear.text.metrics import Scores, evaluate
from torchlinear.training.objective import Objective
from torchlinear.training.solvers.base import Solver, Step


class LabelScore(NamedTuple):
    """One label on the held-out data: how often it was right, predicted and gold. None where it is never gold."""

    match: int
    model: int
    ref: int
    precision: float | None
    recall: float | None
    f1: float | None


class TrainingLog:
    """What `Trainer.logparser` and `CRF.training_log_` hold.

    Args:
        verbose: print each line.
        listener: gets each line, after the name of its stage.

    Attributes:
        iterations: a dict for each: `num`, `loss`, `feature_norm`, `active_features`, `time`, for L-BFGS `error_norm`,
            and `scores`. With held-out data `scores` has a `LabelScore` for each label, and there are `avg_precision`,
            `avg_recall`, `avg_f1`, `item_accuracy` and `instance_accuracy`, the last two also with `_float`.
        featgen_num_features: the number of weights.
        featgen_seconds, training_seconds: the time spent before the first iteration, and after.
        storing_seconds: the time spent writing the model's file, or None.
        log: the lines that `verbose=True` prints.
    """

    def __init__(self, verbose: bool, listener: Callable[[str, str], None] | None = None) -> None:
        self.iterations: list[dict[str, Any]] = []
        self.featgen_num_features: int | None = None
        self.featgen_seconds: float | None = None
        self.training_seconds: float | None = None
        self.storing_seconds: float | None = None
        self.log: list[str] = []
        self._verbose, self._listener = verbose, listener

    @property
    def last_iteration(self) -> dict[str, Any] | None:
        """The last of `iterations`."""
        return self.iterations[-1] if self.iterations else None

    def _write(self, event: str, line: str) -> None:
        self.log.append(line + "\n")
        if self._verbose:
            print(line, flush=True)
        if self._listener is not None:
            self._listener(event, self.log[-1])

    def _write_iteration(self) -> None:
        row = self.iterations[-1]
        line = "Iter {num:<3} time={time:<5.2f} loss={loss:<8.2f} active={active_features:<5} "
        if row["scores"]:
            line += "precision={avg_precision:.3f}  recall={avg_recall:.3f}  F1={avg_f1:.3f}  "
            line += "Acc(item/seq)={item_accuracy_float:.3f} {instance_accuracy_float:.3f}  "
        self._write("iteration", (line + "feature_norm={feature_norm:.2f}").format(**row))

    def _write_end(self) -> None:
        """The time that training took and, with held-out data, the last scores of each label."""
        lines = [f"Total seconds required for training: {self.training_seconds or 0:.3f}"]
        scores = {
            ascii(label)[1:-1] if not label.isprintable() else label: row
            for label, row in (self.iterations[-1]["scores"] if self.iterations else {}).items()
        }
        width = max(map(len, ["Label", *scores]))
        lines += [f"{'Label':{width}}  Precision  Recall     F1  Support"] * bool(scores)
        lines += [
            f"{label:{width}}  {row.precision or 0:9.3f}  {row.recall or 0:6.3f}  {row.f1 or 0:5.3f}  {row.ref:7}"
            for label, row in sorted(scores.items())
        ]
        self._write("optimization_end", "\n".join(lines))


class LoggedSolver(Solver):
    """Records another solver's iterations, and adds CRFsuite's stop at |gradient| <= epsilon * max(1, |w|)."""

    def __init__(self, inner: Solver, log: TrainingLog, *, epsilon: float, held_out: bool) -> None:
        self._inner, self._log, self._epsilon, self._held_out = inner, log, epsilon, held_out
        self._created = time.perf_counter()
        self.batch_size, self.penalties = inner.batch_size, inner.penalties

    def options(self) -> dict[str, Any]:
        return {"name": type(self._inner).__name__, **self._inner.options()}

    def start(self, objective: Objective) -> None:
        super().start(objective)
        self._inner.start(objective)
        self._log.featgen_num_features = count_weights(objective.model)
        self._log.featgen_seconds, self._log.training_seconds = time.perf_counter() - self._created, 0.0
        self._log._write("featgen_end", f"Number of features: {self._log.featgen_num_features}")
        self._log._write("prepared", f"Training with {type(self._inner).__name__}")

    def step(self) -> Step:
        log, before = self._log, time.perf_counter()
        step = self._inner.step()
        weights = [weight.detach() for weight in self.objective.parameters.values()]
        norm = math.hypot(*(float(torch.linalg.vector_norm(weight)) for weight in weights))
        row = {"num": len(log.iterations) + 1, "loss": step.objective, "feature_norm": norm, "scores": {}}
        row["active_features"] = sum(int(weight.count_nonzero()) for weight in weights)
        row["time"] = seconds = time.perf_counter() - before
        log.iterations.append(row)
        log.training_seconds = (log.training_seconds or 0.0) + seconds
        if step.gradient_norm is not None:
            row["error_norm"] = step.gradient_norm
            if step.gradient_norm <= self._epsilon * max(1.0, norm):
                step = dataclasses.replace(step, stop_reason="converged")
        if not self._held_out:
            log._write_iteration()
        return step


class HeldOut:
    """Scores held-out data into the log after each iteration."""

    def __init__(self, sentences: Sequence[Any], labels: Sequence[Sequence[str]], log: TrainingLog) -> None:
        self._sentences, self._labels, self._log = sentences, labels, log
        self._encoded: Any = None

    def __call__(self, tagger: Tagger) -> dict[str, float]:
        if self._encoded is None:
            self._encoded = tagger.encode(self._sentences)
        names = tagger.labels
        path = iter(tagger.parts.head.decode(tagger.model, *self._encoded).tolist())
        predicted = [[names[next(path)] for _ in gold] for gold in self._labels]
        by_label = evaluate(self._labels, predicted, scheme=None).by_label
        counts = {label: by_label.get(label, Scores(0, 0, 0)) for label in [*names, *by_label]}
        row = self._log.iterations[-1]
        for label, count in counts.items():
            shares = (count.precision, count.recall, count.f1) if count.gold else (None, None, None)
            row["scores"][label] = LabelScore(*count, *shares)
        for name in ("precision", "recall", "f1"):
            row[f"avg_{name}"] = sum(getattr(count, name) for count in counts.values()) / len(counts)
        row["item_accuracy"] = Fraction(sum(count.correct for count in counts.values()), sum(map(len, predicted)))
        row["instance_accuracy"] = Fraction(sum(list(a) == b for a, b in zip(self._labels, predicted)), len(predicted))
        row |= {f"{name}_float": float(row[name]) for name in ("item_accuracy", "instance_accuracy")}
        self._log._write_iteration()
        # CRFsuite keeps the last weights, and the Trainer keeps those that score best.
        return {"iteration": len(self._log.iterations)}
