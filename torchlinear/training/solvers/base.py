"""The one interface between the Trainer and a training method."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torchlinear.training.objective import Objective


@dataclass(frozen=True)
class Step:
    """What one iteration reports. What a solver does not know stays None, and is not logged.

    Attributes:
        objective: the value that the solver minimises, its penalty included.
        nll, penalty: the two parts of `objective`, where it has them.
        gradient_norm: the Euclidean norm of the objective's gradient.
        stop_reason: None to go on, else why nothing is left to do, usually "converged".
        running: True if `nll` was summed while the weights moved. The Trainer then measures the final one itself.
        extra: further numbers to log, by name.
    """

    objective: float
    nll: float | None = None
    penalty: float | None = None
    gradient_norm: float | None = None
    stop_reason: str | None = None
    running: bool = False
    extra: Mapping[str, float] = field(default_factory=dict)


class Solver(ABC):
    """A training method. It moves the weights; the Trainer evaluates, logs, stops and checkpoints.

    The Trainer makes a shallow copy of the solver for each run and calls `start`, then `load_state_dict` if it
    resumes, then `step` repeatedly. So `__init__` stores only options, and `start` makes all state. Random numbers
    come from torch's global generator, which the Trainer seeds and checkpoints.

    Attributes:
        batch_size: the sequences that a batch should hold, or None for large chunks. Read by whoever cuts batches.
        max_iter: the Trainer's limit on iterations when it is given none. From `start` on, the run's limit.
        penalties: which of "l1" and "l2" the method supports. The Trainer refuses the others by name.
        distributed: whether several ranks can share the work. If not, the Trainer refuses to try.
        calls_loss: whether it minimises the model's own `loss`. If not, the Trainer refuses options of the loss.
    """

    batch_size: int | None = None
    max_iter: int = 1000
    penalties: tuple[str, ...] = ("l1", "l2")
    distributed: bool = False
    calls_loss: bool = True

    objective: Objective

    def start(self, objective: Objective) -> None:
        """Prepare to train from the model's present weights. Raise here if the model or data do not suit."""
        self.objective = objective

    @abstractmethod
    def step(self) -> Step:
        """Do one iteration (an epoch, for an online method), and leave in the model the weights to evaluate."""

    def state_dict(self) -> dict[str, Any]:
        """All that a resumed run needs beside the model: tensors, numbers and strings, in lists and dicts."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:  # noqa: B027
        """Continue from what `state_dict` gave. Its tensors arrive on the CPU."""

    def options(self) -> dict[str, Any]:
        """The settings to record, and to compare on resuming: those that `__init__` stored under their own names."""
        values = {name: getattr(self, name, ...) for name in inspect.signature(type(self)).parameters}
        return {name: value for name, value in values.items() if isinstance(value, int | float | str | None)}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in self.options().items())})"


class SteppingSolver(Solver):
    """A solver that takes many optimiser steps in an iteration, and calls `objective.pause` between them.

    The Trainer does not read the data for it beforehand; it calls `objective.count` if it needs the size.

    Attributes:
        max_steps: from `start` on, the run's limit on steps, if it has one.
        planned_steps: how many steps the run will take, if that is known.
        steps: how many it has taken.
    """

    max_steps: int | None = None
    planned_steps: int | None = None
    steps: int = 0

    @property
    @abstractmethod
    def tokens(self) -> float:
        """The labels that all ranks have trained on since `start`."""

    @abstractmethod
    def recent_figures(self) -> dict[str, float]:
        """The loss a label, the gradient's norm and the learning rates, over the steps since the last call."""

    @abstractmethod
    def epoch_so_far(self) -> Step:
        """What `step` would report if the iteration ended here."""
