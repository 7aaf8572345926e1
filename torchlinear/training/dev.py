"""How a run is scored: on dev batches, by a function of the user's, or both."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from torchlinear.training.batch_forms import as_batch
from torchlinear.training.batches import DataSize
from torchlinear.training.checkpoint import check_unchanged
from torchlinear.training.objective import Objective
from torchlinear.training.randomness import Randomness
from torchlinear.training.scoring import DevScores, LabelNames, score_batches

Score = Callable[[nn.Module], Mapping[str, float]]


class Dev:
    """Scores the model on rank 0. The first scoring notes the size and checksum of the batches, for resuming."""

    def __init__(
        self, objective: Objective, batches: Iterable[object] | None, function: Score | None, names: LabelNames | None
    ) -> None:
        self.objective, self.batches, self.function, self.names = objective, batches, function, names
        self.size: DataSize | None = None

    def score(self) -> DevScores:
        """All the scores, the function's first. Every rank gets them."""
        # Scoring may draw random numbers, as a DataLoader does; how often we score must not change the training.
        with torch.no_grad(), self.objective.randomness.preserved():
            return self.objective.ranks.on_leader(self._score)

    def _score(self) -> DevScores:
        model, scores = self.objective.model, DevScores({})
        if self.batches is not None:
            size = DataSize() if self.size is None and self.objective.checksum else None
            with self._randomness().seeded(0):
                scores = score_batches(model, self.batches, self.names, size)
            self.size = self.size or size
        if self.function is None:
            return scores
        given = self.function(model)
        if not isinstance(given, Mapping) or not given:
            raise ValueError(f"score must return a dict of at least one number, such as {{'f1': 0.9}}, got {given!r}")
        numbers = {str(name): float(value) for name, value in given.items()}
        details = given if isinstance(given, DevScores) else scores
        others = {name: value for name, value in scores.items() if name not in numbers}
        return DevScores(numbers | others, details.reports, details.examples)

    def _randomness(self) -> Randomness:
        """Seeded, it makes a DataLoader that shuffles give the same batches each time."""
        return Randomness(self.objective.device, self.batches)

    def state(self) -> dict[str, Any] | None:
        """What tells these batches from others, once they have been read."""
        return None if self.size is None else vars(self.size)

    def restore(self, state: Mapping[str, Any] | None) -> None:
        """Refuse batches other than those that `state` describes: their scores could not be compared."""
        if state is not None:
            self.size = self.objective.ranks.on_leader(self._measure)
            check_unchanged({"dev": dict(state)}, {"dev": vars(self.size)})

    def _measure(self) -> DataSize:
        size = DataSize()
        with self._randomness().seeded(0):
            for item in () if self.batches is None else self.batches:
                size.add(as_batch(item, self.objective.model), checksum=True)
        return size
