"""How a tagger or a classifier with a network is trained, unless the user gives a solver."""

import copy
import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from torchlinear.models.transitions import Transitions
from torchlinear.training.objective import Objective
from torchlinear.training.penalty import is_bias
from torchlinear.training.solvers.minibatch import MiniBatch
from torchlinear.training.solvers.options import whole
from torchlinear.training.trainer import Trainer

# Deeper encoders need less: this gives 1e-4 for 6 layers, 5e-5 for 12 and 2.5e-5 for 24.
_RATE_TIMES_DEPTH, _HIGHEST_PRETRAINED_RATE = 6e-4, 1e-4
# Transitions start at zero and must grow to several units.
_TRANSITIONS_RATE = 0.02
_WARM_UP, _DECAY = 0.1, 0.01
# A small corpus gets more epochs.
_LEAST_STEPS, _MOST_EPOCHS = 400, 30


class AdamW(MiniBatch):
    """AdamW, with rates that rise over the first tenth of the steps and then fall to zero.

    Args:
        rate: that of the weights that are new, but for the transitions. A pretrained transformer gets a rate that suits
            its depth, and its weights do not decay.
    """

    def __init__(self, *, rate: float, epochs: int, batch_size: int) -> None:
        super().__init__(torch.optim.AdamW, scheduler=_schedule, clip=10.0, batch_size=batch_size)
        self.max_iter, self._rate = epochs, rate
        self._given_rate: float | None = None

    def changed(self, learning_rate: float | None, batch_size: int | None) -> "AdamW":
        """A copy with the user's choices. Their rate is that of the pretrained weights, or if none, of the new ones."""
        if learning_rate is not None and not 0 < learning_rate < math.inf:
            raise ValueError(f"the learning rate must be a finite number above 0, got {learning_rate!r}")
        twin = copy.copy(self)
        twin._given_rate = learning_rate
        twin.batch_size = self.batch_size if batch_size is None else whole("batch_size", batch_size)
        return twin

    def start(self, objective: Objective) -> None:
        self._optimizer = partial(self._optimizer_of, objective.model)
        self.autocast = mixed_precision(objective.device) if list(pretrained_parts(objective.model)) else None
        super().start(objective)

    def _optimizer_of(self, model: nn.Module, weights: list[nn.Parameter]) -> torch.optim.Optimizer:
        pretrained = list(pretrained_parts(model))
        new = self._rate if pretrained else self._given_rate or self._rate
        settings: dict[torch.Tensor, tuple[float, float]] = dict.fromkeys(weights, (new, _DECAY))
        for part in pretrained:
            depth = part.config.get_text_config().num_hidden_layers  # type: ignore[operator,union-attr]
            rate = self._given_rate or min(_RATE_TIMES_DEPTH / depth, _HIGHEST_PRETRAINED_RATE)
            settings |= dict.fromkeys(part.parameters(), (rate, 0.0))
        settings |= {part.weight: (_TRANSITIONS_RATE, 0.0) for part in model.modules() if isinstance(part, Transitions)}
        groups = [
            {"params": [w for w in weights if settings[w] == (rate, decay)], "lr": rate, "weight_decay": decay}
            for rate, decay in sorted({settings[weight] for weight in weights})
        ]
        return torch.optim.AdamW(groups, fused=weights[0].device.type in ("cpu", "cuda"))


def fit_to(trainer: Trainer, model: nn.Module, batches: int) -> Trainer:
    """The trainer, with the epochs that suit this many batches and no penalty on pretrained weights, unless it says."""
    if isinstance(trainer.solver, AdamW) and trainer.max_iter is None and trainer.max_steps is None:
        enough = min(math.ceil(_LEAST_STEPS / batches), _MOST_EPOCHS)
        trainer = trainer.replace(max_iter=max(trainer.solver.max_iter, enough))
    pretrained = {weight for part in pretrained_parts(model) for weight in part.parameters()}
    if pretrained and trainer.penalize is None and (trainer.l1 or trainer.l2):
        new = [name for name, weight in model.named_parameters() if weight.requires_grad and weight not in pretrained]
        trainer = trainer.replace(penalize=[name for name in new if not is_bias(name)])
    return trainer


def pretrained_parts(module: nn.Module) -> Iterator[nn.Module]:
    """The transformers models in a module."""
    if hasattr(module, "from_pretrained") and hasattr(module, "config"):
        yield module
    else:
        for child in module.children():
            yield from pretrained_parts(child)


def mixed_precision(device: torch.device) -> torch.dtype | None:
    """The 16-bit type that the device computes in natively, if any."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16
    has_bfloat16 = getattr(torch.cpu, "_is_avx512_bf16_supported", bool)  # torch has no public test
    return torch.bfloat16 if device.type == "cpu" and has_bfloat16() else None


def _schedule(optimizer: torch.optim.Optimizer, steps: int) -> LambdaLR:
    return LambdaLR(optimizer, partial(_share_of_rate, steps))


def _share_of_rate(steps: int, step: int) -> float:
    rising = math.ceil(_WARM_UP * steps)
    return min((step + 1) / rising, (steps - step) / (steps - rising + 1))
