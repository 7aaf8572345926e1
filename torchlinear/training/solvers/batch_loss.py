"""The loss of one batch as a module, so that DistributedDataParallel (DDP) can sum its gradient over the ranks."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from torchlinear.training.batches import Batch
from torchlinear.training.objective import Objective
from torchlinear.training.stream import Numbered


class BatchLoss(nn.Module):
    """A model's summed loss as a `forward`, which is what DDP watches."""

    def __init__(self, objective: Objective) -> None:
        super().__init__()
        self.model, self.attempt = objective.model, objective.attempt

    def forward(self, turn: Numbered | None) -> tuple[Tensor, list[ValueError]]:
        errors = []
        if turn is not None:
            loss, error = self.attempt(self._loss, *turn)
            if error is None:
                return loss, []
            errors.append(error)
        # A rank whose batch failed, or that has run out, still takes part in the step, with a zero gradient.
        return next(weight for weight in self.model.parameters() if weight.requires_grad).flatten()[:0].sum(), errors

    def _loss(self, batch: Batch) -> Tensor:
        return batch.loss(self.model)


def batch_loss(objective: Objective) -> nn.Module:
    """`BatchLoss`, under DDP if there are several ranks. A model may leave parameters unused, such as a pooler."""
    loss = BatchLoss(objective)
    if objective.ranks.size == 1:
        return loss
    # DDP prints a warning if it is asked to look for unused parameters and finds none.
    loss.unused = nn.Parameter(torch.zeros(1, dtype=objective.dtype, device=objective.device))
    wrapper = nn.parallel.DistributedDataParallel
    # Buffers, such as a sparse encoder's pairs, are too large to send at each step. torch has renamed the option.
    renamed = "forward_sync_buffers" in inspect.signature(wrapper).parameters
    options: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
    return wrapper(loss, find_unused_parameters=True, **options)
