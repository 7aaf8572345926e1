"""The one Trainer, for every model and every solver."""

import copy
import dataclasses
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from torchlinear.training.batch_forms import check_repeatable
from torchlinear.training.batches import has_loss_method
from torchlinear.training.checkpoint import ChangedError, check_unchanged, load_checkpoint
from torchlinear.training.dev import Dev, Score
from torchlinear.training.distributed import Ranks
from torchlinear.training.objective import Objective, device_of
from torchlinear.training.progress import progress_bar
from torchlinear.training.randomness import Randomness
from torchlinear.training.result import Result
from torchlinear.training.run import Run, Schedule
from torchlinear.training.run_folder import CHECKPOINT, RunFolder, make_folder
from torchlinear.training.scoring import LabelNames, label_names_of
from torchlinear.training.signals import StopRequest
from torchlinear.training.solvers.base import Solver, SteppingSolver
from torchlinear.training.solvers.lbfgs import LBFGS
from torchlinear.training.solvers.options import at_least, whole

__all__ = ["Trainer"]

_STEP_OPTIONS = ("max_steps", "eval_steps", "checkpoint_steps")
_NO_LIMIT = 2**62


@dataclass(frozen=True)
class Trainer:
    """Minimises `summed NLL + l1 * |w|_1 + l2 * |w|^2`, and scores, logs, checkpoints and stops the run.

    A Trainer holds only options, so one can serve many runs.

    Args:
        solver: the training method. Not given: `LBFGS()`, or the usual one for a `Tagger`'s or `Classifier`'s kind.
        l1, l2: the penalty's strengths, as CRFsuite's c1 and c2. Not given: 0, except that a `Tagger` or
            `Classifier` uses its own defaults when neither is given.
        penalize: the parameters under the penalty, by name, module name or pattern such as "encoder.*.weight".
            Not given: all but the biases.
        max_iter: the most iterations, which for a mini-batch solver are epochs. Not given: the solver's own limit,
            or none if there is `max_steps`.
        max_steps: the most optimiser steps of `MiniBatch`.
        patience: stop after this many dev scorings in a row without a gain. Not given: never.
        eval_every: score the dev data every so many iterations, and at the end.
        eval_steps: score it every so many steps of `MiniBatch` instead.
        log_steps: the steps between the points of `MiniBatch`'s curves in TensorBoard.
        loss_options: keyword arguments of the model's `loss` in training, such as `{"label_smoothing": 0.1}`.
        seed: seeds shuffling and dropout. The caller's random generators are left as they were.
        run_dir: the folder for logs and checkpoints: a path, "auto" for a new one under runs/, or None for none.
        resume: continue from the checkpoint in `run_dir`, if there is one.
        checkpoint_every: seconds between checkpoints, or None for none by the clock.
        checkpoint_steps: also write a checkpoint every so many steps of `MiniBatch`.
        progress: whether to show progress. Not given: only on a terminal or in a notebook.
        distributed: whether to train together with the other ranks when `torch.distributed` is initialised.
    """

    solver: Solver | None = None
    _: KW_ONLY
    l1: float | None = None
    l2: float | None = None
    penalize: Sequence[str] | None = None
    max_iter: int | None = None
    max_steps: int | None = None
    patience: int | None = None
    eval_every: int = 1
    eval_steps: int | None = None
    log_steps: int = 10
    loss_options: Mapping[str, Any] | None = dataclasses.field(default=None, hash=False)
    seed: int = 0
    run_dir: str | os.PathLike[str] | None = "auto"
    resume: bool = False
    checkpoint_every: float | None = 60.0
    checkpoint_steps: int | None = None
    progress: bool | None = None
    distributed: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.solver, Solver | None):
            raise TypeError(f"solver must be a Solver, such as LBFGS() or MiniBatch(optimizer), got {self.solver!r}")
        for name in ("l1", "l2", "checkpoint_every"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, at_least(name, value, 0))
        for name in ("max_iter", "patience", *_STEP_OPTIONS):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, whole(name, value))
        for name, least in (("eval_every", 1), ("log_steps", 1), ("seed", 0)):
            object.__setattr__(self, name, whole(name, getattr(self, name), least))
        if self.eval_steps is not None and self.eval_every != 1:
            raise ValueError("eval_every counts iterations and eval_steps counts steps; give only one of them")
        if not isinstance(self.loss_options, Mapping | None) or {"reduction", "weights"} & {*(self.loss_options or ())}:
            raise TypeError(
                f"loss_options must be a dict such as {{'label_smoothing': 0.1}}, without reduction or weights, "
                f"got {self.loss_options!r}"
            )
        if self.penalize is not None:
            names = (self.penalize,) if isinstance(self.penalize, str) else tuple(self.penalize)
            if not all(isinstance(name, str) for name in names):
                raise TypeError("penalize must hold names, as in model.named_parameters(), not the parameters")
            object.__setattr__(self, "penalize", names)
        if self.resume and self.run_dir in (None, "auto"):
            raise ValueError(f"resume needs the folder of the run to continue, but run_dir is {self.run_dir!r}")

    def replace(self, **options: Any) -> "Trainer":
        """A copy with some options changed."""
        return dataclasses.replace(self, **options)

    def with_defaults(
        self, *, solver: Solver | None = None, l1: float = 0.0, l2: float = 0.0, max_iter: int | None = None
    ) -> "Trainer":
        """A copy in which these values stand for the options that were not given.

        The two strengths are one choice: they apply only if neither was given, and only if the solver supports them.
        """
        solver = self.solver or solver or LBFGS()
        if self.l1 is None and self.l2 is None:
            l1, l2 = l1 * ("l1" in solver.penalties), l2 * ("l2" in solver.penalties)
        else:
            l1, l2 = self.l1 or 0.0, self.l2 or 0.0
        max_iter = self.max_iter or (max_iter if self.max_steps is None else None)
        return self.replace(solver=solver, l1=l1, l2=l2, max_iter=max_iter)

    def fit(
        self,
        model: nn.Module,
        batches: Iterable[Any],
        dev: Iterable[Any] | None = None,
        score: Score | None = None,
        *,
        label_names: LabelNames | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> Result:
        """Train `model` in place. With `dev` or `score`, it ends with the weights that scored best.

        Ctrl-C and SIGTERM end the run early but normally, with the stop reason "interrupted".

        Args:
            model: a module with `loss(inputs, labels, mask, reduction=...)`, or one whose `forward` returns its mean
                loss, as transformers' models do.
            batches: a list, a DataLoader or another iterable of dicts or `(inputs, labels[, mask[, weights]])`. They
                are moved to the model's device. Under `torch.distributed` each rank passes its own share, which may
                be empty.
            dev: batches on which to measure span F1 (given the `label_names` of spans), accuracy and log-likelihood.
            score: a function from the model to a dict of scores, which come before those of `dev`. The first score
                chooses the best weights and drives early stopping; higher is better.
            label_names: the labels by number; for several label sets, a dict of such lists. Not given: those of a
                transformers model's config.
            metadata: anything else that describes the run, as JSON. It is recorded, and compared on resuming.
        """
        solver = copy.copy(self.solver or LBFGS())
        ranks = Ranks(device_of(_checked_model(model)), together=self.distributed)
        self._check(solver, ranks, batches, dev, score)
        schedule = self._schedule(solver, batches)
        label_names = _checked_names(label_names) or label_names_of(model)
        saved = self._checkpoint(ranks)

        with Randomness(ranks.device).seeded(self.seed + ranks.rank):
            objective = self._objective(solver, model, batches, ranks, schedule, saved)
            with objective.modes.restored():
                solver.max_iter = schedule.max_iter or _NO_LIMIT
                if isinstance(solver, SteppingSolver):
                    solver.max_steps = schedule.max_steps
                    objective.modes.warn_of_pretrained_parts()
                solver.start(objective)
                scorer = None if dev is None and score is None else Dev(objective, dev, score, label_names)
                identity = self._identity(solver, objective, scorer is not None, metadata)
                run = Run(solver, schedule, scorer, self._folder(solver, model, ranks), identity)
                if saved is not None:
                    _resume(run, saved)
                return self._train(run, label_names)

    def _train(self, run: Run, label_names: LabelNames | None) -> Result:
        folder, leader = None, run.ranks.leader
        if run.path is not None and leader:
            options = {**run.identity, **vars(run.schedule), "device": str(run.ranks.device)}
            folder = RunFolder(run.path, options, run.history, run.model, label_names)
        title, total = type(run.solver).__name__, run.schedule.max_iter
        if run.stepping is not None:
            title, total = f"{title} step", run.stepping.planned_steps
        with progress_bar(title, total, visible=leader and self.progress) as report, StopRequest() as stop:
            return run.loop(folder, report, stop)

    def _check(self, solver: Solver, ranks: Ranks, batches: object, dev: object, score: object) -> None:
        name = type(solver).__name__
        for strength in ("l1", "l2"):
            if getattr(self, strength) and strength not in solver.penalties:
                raise ValueError(
                    f"{name} does not support {strength}, got {strength}={getattr(self, strength)}; "
                    "leave it out, or use LBFGS"
                )
        if ranks.size > 1 and not solver.distributed:
            raise ValueError(
                f"{name} cannot be distributed, but there are {ranks.size} ranks; "
                "run one process, or use LBFGS, GIS or MiniBatch"
            )
        for option in _STEP_OPTIONS:
            if getattr(self, option) is not None and not isinstance(solver, SteppingSolver):
                raise ValueError(
                    f"{option} counts the steps of MiniBatch, but the solver is {name}; "
                    "use max_iter, eval_every and checkpoint_every, or MiniBatch"
                )
        for option in ("patience", "eval_steps"):
            if getattr(self, option) is not None and dev is None and score is None:
                raise ValueError(f"{option} needs dev data to watch; pass some, or leave {option} out")
        if not isinstance(solver, SteppingSolver) or (self.max_iter or 1) > 1:
            check_repeatable("batches", batches)
        check_repeatable("dev", dev)
        if isinstance(batches, Mapping) or isinstance(dev, Mapping):
            raise TypeError("batches and dev must each hold batches, but one is a dict; for one batch, pass [batch]")

    def _schedule(self, solver: Solver, batches: object) -> Schedule:
        options = {field.name: getattr(self, field.name) for field in dataclasses.fields(Schedule)}
        if isinstance(batches, Iterator):
            options["max_iter"] = 1
        elif self.max_iter is None and self.max_steps is None:
            options["max_iter"] = solver.max_iter
        return Schedule(**options)

    def _checkpoint(self, ranks: Ranks) -> dict[str, Any] | None:
        if not self.resume or self.run_dir is None:
            return None
        path = Path(self.run_dir, CHECKPOINT)
        return ranks.on_leader(lambda: load_checkpoint(path) if path.exists() else None)

    def _folder(self, solver: Solver, model: nn.Module, ranks: Ranks) -> Path | None:
        if self.run_dir is None:
            return None
        name = f"{type(model).__name__}-{type(solver).__name__}".lower()
        return ranks.on_leader(partial(make_folder, self.run_dir, name))

    def _objective(
        self,
        solver: Solver,
        model: nn.Module,
        batches: Iterable[Any],
        ranks: Ranks,
        schedule: Schedule,
        saved: Mapping[str, Any] | None,
    ) -> Objective:
        if self.loss_options and not has_loss_method(model):
            raise ValueError(f"loss_options go to a loss method, and {type(model).__name__} has none")
        objective = Objective(
            model,
            batches,
            l1=self.l1 or 0.0,
            l2=self.l2 or 0.0,
            penalize=self.penalize,
            ranks=ranks,
            checksum=self.resume or (self.run_dir is not None and schedule.checkpoints),
            loss_options=self.loss_options,
            count=not isinstance(solver, SteppingSolver) or (saved is not None and bool(saved["identity"]["data"])),
        )
        if not solver.calls_loss and any(ranks.gather(objective.has_loss_options)):
            raise ValueError(
                f"{type(solver).__name__} has a loss of its own, and takes neither loss_options nor token_weights; "
                "use LBFGS or MiniBatch"
            )
        ranks.share_model(model)
        return objective

    def _identity(
        self, solver: Solver, objective: Objective, scored: bool, metadata: Mapping[str, Any] | None
    ) -> dict[str, Any]:
        """All that must be the same for a checkpoint to belong to this run."""
        shapes = {name: f"{list(value.shape)} {value.dtype}" for name, value in objective.parameters.items()}
        identity = {
            "solver": {"name": type(solver).__name__, **solver.options()},
            "l1": objective.penalty.l1,
            "l2": objective.penalty.l2,
            "penalize": self.penalize,
            "seed": self.seed,
            "dev": scored,
            "eval_every": self.eval_every,
            "eval_steps": self.eval_steps,
            "loss_options": {name: _described(value) for name, value in objective.loss_options.items()} or None,
            "ranks": objective.ranks.size,
            "data": vars(objective.total) if objective.counted else None,
            "model": {"name": type(objective.model).__name__, "parameters": shapes},
            "metadata": metadata or {},
        }
        try:
            return dict(json.loads(json.dumps(identity)))
        except TypeError as error:
            raise TypeError(f"metadata must hold only what JSON can: {error}") from error


def _resume(run: Run, state: Mapping[str, Any]) -> None:
    present = dict(run.identity)
    if state.get("format") == 1:
        # Later versions describe a run more fully; what the checkpoint did not record cannot be compared.
        recorded = state["identity"]["metadata"]
        present["metadata"] = {name: value for name, value in present["metadata"].items() if name in recorded}
    try:
        check_unchanged(state["identity"], present)
        run.restore(state)
    except ChangedError as error:
        raise ValueError(
            f"cannot resume from {Path(run.path or '', CHECKPOINT)}: {error}. "
            "Use the earlier data and options, or start again without resuming"
        ) from None


def _described(option: object) -> object:
    """An option of the loss, as JSON."""
    if isinstance(option, Tensor):
        return option.tolist()
    return option if isinstance(option, int | float | str | list | tuple | None) else type(option).__name__


def _checked_model(model: object) -> nn.Module:
    if isinstance(model, nn.parallel.DistributedDataParallel):
        raise TypeError("pass the model itself, not its DistributedDataParallel wrapper; the Trainer distributes it")
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model must be an nn.Module with a loss method or a forward that returns one, got {type(model).__name__}"
        )
    return model


def _checked_names(names: LabelNames | None) -> LabelNames | None:
    """Label names as lists of strings. A dict from numbers to names, as transformers has, is one list."""
    if isinstance(names, str):
        raise TypeError(f"label_names must be a list of names, got the string {names!r}")
    if not isinstance(names, Mapping):
        return None if names is None else [str(name) for name in names]
    if all(isinstance(name, str) for name in names.values()):
        return [str(names[number]) for number in sorted(names, key=int)]
    return {str(label_set): [str(name) for name in part] for label_set, part in names.items()}
