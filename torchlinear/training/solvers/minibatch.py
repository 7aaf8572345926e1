"""Mini-batch training with any `torch.optim` optimiser.

With S steps in an epoch and data of summed weight V, one step descends

    (the summed NLL of the step's batches + penalty / S) / (V / S)

which is the mean NLL of a step of average size, plus its share of the penalty. An epoch's steps add up to a multiple
of the full objective even when they differ in size, so all solvers have the same optimum. Only a penalty needs V
beforehand. Without one, the first epoch divides by the average size of its steps so far, and a model whose `forward`
returns a mean over its labels descends that mean.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from torchlinear.training.batches import DataSize, has_loss_method
from torchlinear.training.objective import NOT_FINITE_REMEDY, Objective
from torchlinear.training.solvers.base import Step, SteppingSolver
from torchlinear.training.solvers.batch_loss import batch_loss
from torchlinear.training.solvers.cumulative_l1 import CumulativeL1
from torchlinear.training.solvers.options import whole
from torchlinear.training.solvers.step_figures import StepFigures, named_rates
from torchlinear.training.stream import BatchStream, Numbered

__all__ = ["MiniBatch"]

# A loss scale this small is no longer looking for float16's range: the gradient is not finite at any scale.
_LEAST_SCALE = 2.0**-10


class MiniBatch(SteppingSolver):
    """Stochastic training, with one optimiser step for every `accumulate` batches. An iteration is an epoch.

    Args:
        optimizer: an optimiser, or a function from the model's trainable parameters to one, such as
            `functools.partial(torch.optim.Adam, lr=0.01)`. A `Tagger` needs the function, having no model yet.
        scheduler: a learning-rate scheduler, or a function from the optimiser and the run's number of steps to one.
            It follows each step; `ReduceLROnPlateau` follows each epoch, on the training objective.
        clip: the largest norm of a step's gradient.
        autocast: `torch.bfloat16` or `torch.float16`, to run the forward pass in mixed precision.
        batch_size: the sequences in a batch, where a `Tagger` or `Classifier` cuts them.
        shuffle: whether to visit a list of batches in a new order each epoch. A DataLoader keeps its own order.
        accumulate: the batches whose gradients are added up for one step, as if they were one large batch.
    """

    max_iter = 10
    distributed = True
    accumulate = 1  # for solvers that were pickled without it

    def __init__(
        self,
        optimizer: Optimizer | Callable[[list[nn.Parameter]], Optimizer],
        *,
        scheduler: LRScheduler | Callable[[Optimizer, int], LRScheduler] | None = None,
        clip: float | None = None,
        autocast: torch.dtype | None = None,
        batch_size: int = 32,
        shuffle: bool = True,
        accumulate: int = 1,
    ) -> None:
        if not isinstance(optimizer, Optimizer) and not callable(optimizer):
            raise TypeError(f"optimizer must be a torch optimiser or a function that makes one, got {optimizer!r}")
        if clip is not None and not clip > 0:
            raise ValueError(f"clip must be more than 0, or None for no clipping, got {clip!r}")
        if autocast not in (None, torch.bfloat16, torch.float16):
            raise ValueError(f"autocast must be torch.bfloat16, torch.float16 or None, got {autocast!r}")
        self._optimizer, self._scheduler = optimizer, scheduler
        self.clip, self.autocast, self.shuffle = clip, autocast, shuffle
        self.batch_size, self.accumulate = whole("batch_size", batch_size), whole("accumulate", accumulate)

    def options(self) -> dict[str, Any]:
        options = {"clip": self.clip, "autocast": self.autocast and str(self.autocast), "shuffle": self.shuffle}
        sizes = {"batch_size": self.batch_size, "accumulate": self.accumulate}
        return {**options, **sizes, **getattr(self, "_described", {})}

    def start(self, objective: Objective) -> None:
        super().start(objective)
        objective.require_weights()
        penalty = objective.penalty
        self._per_token = not has_loss_method(objective.model)
        self._stream = BatchStream(objective, self.accumulate, shuffle=self.shuffle)
        self._figures = StepFigures()
        self._measure_epoch()
        self.steps = self._epoch_steps = 0
        self._average_size = self._total_size = math.nan
        if objective.counted:
            self._total_size = objective.total.tokens if self._per_token else objective.total.weight
            self._average_size = self._total_size / self._steps_in_epoch

        self.optimizer = self._make_optimizer()
        self._make_scheduler()
        trained = {id(weight) for group in self.optimizer.param_groups for weight in group["params"]}
        self._penalized = [weight for weight in penalty.parameters.values() if id(weight) in trained]
        share = penalty.l1 / self._total_size if penalty.l1 else 0.0
        self._l1 = CumulativeL1(self._penalized if penalty.l1 else [], share, self._steps_in_epoch or 1)
        self._scaler = torch.amp.GradScaler(objective.device.type, enabled=self.autocast == torch.float16)
        self._loss = batch_loss(objective)

    def _measure_epoch(self) -> None:
        """Find the steps in an epoch, or 0 if they are unknown. The data is read only if something needs that."""
        objective = self.objective
        lengths = objective.ranks.gather(_length(objective.source))
        if objective.penalty.l1 or objective.penalty.l2:
            if isinstance(objective.source, Iterator) or (None in lengths and self.max_steps is not None):
                raise ValueError(
                    "l1 and l2 are shared out over an epoch, but these batches are a stream with no length; "
                    "give them a __len__, or use the optimiser's weight_decay instead"
                )
            objective.count()
        elif None in lengths and callable(self._scheduler) and self.max_steps is None:
            if isinstance(objective.source, Iterator):
                raise ValueError("the scheduler needs the number of steps, but the batches have none; pass max_steps")
            objective.count()
        if objective.counted:
            lengths = [shard.batches for shard in objective.shards]
        batches = 0 if None in lengths else max(length or 0 for length in lengths)
        self._steps_in_epoch = math.ceil(batches / self.accumulate)
        limits = [self.max_steps, self._steps_in_epoch * self.max_iter]
        self.planned_steps = min((limit for limit in limits if limit), default=None)

    def _make_optimizer(self) -> Optimizer:
        optimizer = self._optimizer
        if not isinstance(optimizer, Optimizer):
            optimizer = optimizer([weight for weight in self.objective.model.parameters() if weight.requires_grad])
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"the optimizer function must return a torch optimiser, got {type(optimizer).__name__}")
        if isinstance(optimizer, torch.optim.LBFGS):
            raise TypeError("torch.optim.LBFGS is not a mini-batch method; use torchlinear.LBFGS() as the solver")
        own = {id(weight) for weight in self.objective.model.parameters()}
        if not all(id(weight) in own for group in optimizer.param_groups for weight in group["params"]):
            raise ValueError(
                "the optimiser holds parameters that are not the model's; build it from model.parameters(), or pass "
                "a function such as lambda parameters: torch.optim.Adam(parameters)"
            )
        return optimizer

    def _make_scheduler(self) -> None:
        given, steps = self._scheduler, self.planned_steps or 1
        self.scheduler = given(self.optimizer, steps) if callable(given) else given
        if self.scheduler is not None and self.scheduler.optimizer is not self.optimizer:
            raise ValueError("the scheduler belongs to another optimiser; pass a function (optimizer, steps) instead")
        self._described = _describe(self.optimizer, self.scheduler)
        self._scheduled_steps = steps if callable(given) else math.inf
        if callable(given):
            # A schedule that was built for a number of steps cannot be resumed towards another.
            self._described["scheduled_steps"] = steps

    def step(self) -> Step:
        objective, stream = self.objective, self._stream
        objective.modes.train()
        try:
            stream.open()
            more = self._any_rank_has_batches()
            while more:
                self._descend(stream.take())
                stream.read_next()
                if more := self._any_rank_has_batches():
                    objective.pause()
        finally:
            objective.modes.without_dropout()
            objective.model.zero_grad()
        step = self.epoch_so_far()
        if stream.epoch == 0 and not objective.counted:
            objective.require_data(DataSize.summed(objective.ranks.gather(stream.first_epoch)))
        elif self._epoch_steps == 0:
            raise ValueError(
                f"the batches gave nothing in epoch {stream.epoch + 1}; their __iter__ must start again each time, "
                "or else pass max_iter=1"
            )
        if isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step(step.objective)
        stream.close()
        self._epoch_steps = 0
        self._figures.begin_epoch()
        return step

    def _any_rank_has_batches(self) -> bool:
        return self.objective.ranks.sum(len(self._stream.waiting))[0] > 0

    def _descend(self, batches: list[Numbered]) -> None:
        """Take one optimiser step."""
        objective, ranks = self.objective, self.objective.ranks
        tokens = sum((batch.tokens_by_sequence().sum() for _, batch in batches), torch.tensor(0))
        self._epoch_steps += 1
        # DDP averages over the ranks, and the objective is their sum.
        factor = ranks.size / self._step_size(tokens)
        objective.model.zero_grad()
        moved = [(number, batch.to(objective.device)) for number, batch in batches]
        loss, error = self._add_gradients(moved, factor)
        self._scaler.unscale_(self.optimizer)
        with torch.no_grad():
            norm = self._penalize_and_clip()
            if ranks.size > 1:
                ranks.bytes_exchanged += sum(weight.nbytes for weight in objective.parameters.values())
                loss, tokens = torch.tensor(ranks.sum(float(loss), float(tokens)), dtype=torch.float64)
            self.steps += 1
            self._figures.add(self.steps, [number for number, _ in batches], loss, tokens, norm)
            # Reading a number from an accelerator would wait for it, so there the check comes with the next log.
            if loss.is_cpu or error is not None:
                self._check(moved, error)
            self._update()

    def _step_size(self, tokens: Tensor) -> float | Tensor:
        """What a step's summed loss is divided by."""
        objective, ranks = self.objective, self.objective.ranks
        if self._per_token and not (objective.penalty.l1 or objective.penalty.l2):
            if ranks.size == 1 and not tokens.is_cpu:
                return tokens.clamp(min=1)
            return max(ranks.sum(float(tokens))[0], 1.0)
        if self._stream.epoch == 0 and not objective.counted:
            self._average_size = ranks.sum(self._stream.first_epoch.weight)[0] / self._epoch_steps
        return self._average_size or 1.0

    def _add_gradients(self, batches: list[Numbered], factor: float | Tensor) -> tuple[Tensor, ValueError | None]:
        """Add the gradients of the batches' losses times `factor`. Return their summed loss, and the first error."""
        objective = self.objective
        total, first_error = torch.zeros((), dtype=objective.dtype, device=objective.device), None
        turns: list[Numbered | None] = [*batches] or [None]
        for turn in turns:
            # The ranks exchange gradients once, with the last batch.
            alone = nullcontext if turn is turns[-1] else getattr(self._loss, "no_sync", nullcontext)
            with alone(), torch.enable_grad():
                with torch.autocast(objective.device.type, self.autocast, enabled=self.autocast is not None):
                    loss, errors = self._loss(turn)
                with objective.ranks.communicating():
                    self._scaler.scale(loss * factor).backward()
            first_error = first_error or next(iter(errors), None)
            total = total + (math.nan if errors else loss.detach())
        return total, first_error

    def _penalize_and_clip(self) -> Tensor:
        """Add the gradient of L2, clip, and return the norm from before clipping."""
        objective = self.objective
        if objective.penalty.l1 or objective.penalty.l2:
            for weight in self._penalized:
                weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad.to_dense()
                weight.grad.add_(weight, alpha=2 * objective.penalty.l2 / self._total_size)
        weights = objective.parameters.values()
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        values = [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in gradients]
        norm = nn.utils.get_total_norm(values)
        if self.clip is not None and not (norm.is_cpu and norm <= self.clip):
            sparse = any(gradient.is_sparse for gradient in gradients)
            nn.utils.clip_grads_with_norm_(weights, self.clip, norm, foreach=False if sparse else None)
        return norm

    def _update(self) -> None:
        self._figures.rates = [group["lr"] for group in self.optimizer.param_groups]
        with self._l1.applied():
            self._scaler.step(self.optimizer)
        self._scaler.update()
        # A sampler may give more batches than it promised, and some schedulers refuse to go past their end.
        follows_steps = self.steps <= self._scheduled_steps and not isinstance(self.scheduler, ReduceLROnPlateau)
        if self.scheduler is not None and follows_steps:
            self.scheduler.step()

    def _check(self, batches: list[Numbered] | None = None, error: ValueError | None = None) -> None:
        """Read the figures of the latest steps, and raise if one is not finite. `batches` are the last step's."""
        for step, numbers, loss, norm in self._figures.read():
            # With float16 the scaler skips the steps that overflow, while it looks for its range.
            skipped = not math.isfinite(norm) and self._scaler.is_enabled() and self._scaler.get_scale() > _LEAST_SCALE
            if math.isfinite(loss) and (math.isfinite(norm) or skipped):
                continue
            place = f"in batch {', '.join(map(str, numbers)) or 'none'} (step {step})"
            if math.isfinite(loss):
                raise ValueError(
                    f"{place}: the gradient is not finite, though the loss is; look in the model for a root or "
                    "logarithm of 0, with torch.autograd.set_detect_anomaly(True), or lower the learning rate"
                )
            if batches is not None and step == self.steps:
                self.objective.refuse_non_finite(batches, error)
            raise ValueError(f"{place}: the loss is {loss}; {NOT_FINITE_REMEDY}")

    def recent_figures(self) -> dict[str, float]:
        self._check()
        return self._figures.take_recent()

    def epoch_so_far(self) -> Step:
        self._check()
        epoch, penalty = self._figures.epoch, self.objective.penalty.value()
        extra = named_rates([group["lr"] for group in self.optimizer.param_groups])
        return Step(epoch.nll + penalty, epoch.nll, penalty, epoch.mean_norm, running=True, extra=extra)

    @property
    def tokens(self) -> float:
        return self._figures.tokens

    def state_dict(self) -> dict[str, Any]:
        self._check()
        return {
            "optimizer": self.optimizer.state_dict(),
            "scheduler": None if self.scheduler is None else self.scheduler.state_dict(),
            "scaler": self._scaler.state_dict(),
            "l1": self._l1.state_dict(),
            "steps": [self.steps, self._epoch_steps, self._average_size],
            "figures": self._figures.state_dict(),
            "stream": self._stream.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        state = state if "stream" in state else self._from_format_1(state)
        self._stream.load_state_dict(state["stream"])
        self.optimizer.load_state_dict(state["optimizer"])
        if self.scheduler is not None:
            self.scheduler.load_state_dict(state["scheduler"])
        self._scaler.load_state_dict(state["scaler"])
        self._l1.load_state_dict(state["l1"])
        self.steps, self._epoch_steps, self._average_size = state["steps"]
        self._figures.load_state_dict(state["figures"])

    def _from_format_1(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """Checkpoints of format 1 are of counted data, with one batch in a step."""
        epoch, position, nll, norms, num_norms = state["position"]
        starts = state["order"] or [None] * self.objective.ranks.size
        return {
            **state,
            "steps": [epoch * self._steps_in_epoch + position, position, self._average_size],
            "figures": {**self._figures.state_dict(), "epoch": {"nll": nll, "norms": norms, "num_norms": num_norms}},
            "stream": {"epoch": epoch, "ranks": [[position, {}, None, start] for start in starts]},
        }


def _length(source: Any) -> int | None:
    try:
        return len(source)
    except TypeError:  # A DataLoader has __len__ even when its dataset or sampler has none.
        return None


def _describe(optimizer: Optimizer, scheduler: object) -> dict[str, Any]:
    """The optimiser's settings, with each learning rate as it was before any scheduler changed it."""
    groups = [
        {name: value for name, value in group.items() if isinstance(value, int | float | tuple)}
        | {"lr": float(group.get("initial_lr", group["lr"]))}
        for group in optimizer.param_groups
    ]
    others = {f"group_{number}": group for number, group in enumerate(groups) if number}
    return {
        "optimizer": {"name": type(optimizer).__name__, **groups[0], **others},
        "scheduler": None if scheduler is None else type(scheduler).__name__,
    }
