"""The loss and gradient norm of each mini-batch step. They stay on the device until they are asked for."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass
class Sums:
    """The figures of some steps, added up."""

    nll: float = 0.0
    tokens: float = 0.0
    norms: float = 0.0
    num_norms: int = 0

    def add(self, nll: float, tokens: float, norm: float) -> None:
        """Add one step."""
        self.nll, self.tokens = self.nll + nll, self.tokens + tokens
        if math.isfinite(norm):
            self.norms, self.num_norms = self.norms + norm, self.num_norms + 1

    @property
    def mean_norm(self) -> float:
        """The mean norm of the gradients that were finite."""
        return self.norms / max(self.num_norms, 1)


class StepFigures:
    """Sums over this `epoch` and over the `recent` steps, the `tokens` so far, and the last step's learning `rates`."""

    def __init__(self) -> None:
        self.epoch, self.recent, self.tokens = Sums(), Sums(), 0.0
        self.rates: list[float | Tensor] = []
        self._steps: list[tuple[int, list[int]]] = []
        self._unread: list[tuple[Tensor, Tensor, Tensor]] = []

    def add(self, step: int, batch_numbers: list[int], nll: Tensor, tokens: Tensor, norm: Tensor) -> None:
        """Note one step, without waiting for the device."""
        self._steps.append((step, batch_numbers))
        self._unread.append((nll, tokens, norm))

    def read(self) -> list[tuple[int, list[int], float, float]]:
        """Add the unread steps to the sums, and return each one's number, batch numbers, NLL and gradient norm."""
        columns = [torch.stack(column).tolist() for column in zip(*self._unread)]
        found = []
        for (step, numbers), nll, tokens, norm in zip(self._steps, *columns):
            self.epoch.add(nll, tokens, norm)
            self.recent.add(nll, tokens, norm)
            self.tokens += tokens
            found.append((step, numbers, nll, norm))
        self._steps, self._unread = [], []
        return found

    def begin_epoch(self) -> None:
        """Set the epoch's sums to zero."""
        self.epoch = Sums()

    def take_recent(self) -> dict[str, float]:
        """The means since the last call, and the rate of each parameter group; nothing if no step had a label."""
        recent, self.recent = self.recent, Sums()
        if not recent.tokens:
            return {}
        return {"loss": recent.nll / recent.tokens, "gradient_norm": recent.mean_norm} | named_rates(self.rates)

    def state_dict(self) -> dict[str, Any]:
        """The sums, for a checkpoint."""
        return {"epoch": vars(self.epoch), "recent": vars(self.recent), "rates": self.rates}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from what `state_dict` gave."""
        self.epoch, self.recent, self.rates = Sums(**state["epoch"]), Sums(**state["recent"]), state["rates"]


def named_rates(rates: list[float | Tensor]) -> dict[str, float]:
    """The learning rate of each parameter group, under its name in the logs."""
    return {f"learning_rate_{group}" if group else "learning_rate": float(rate) for group, rate in enumerate(rates)}
