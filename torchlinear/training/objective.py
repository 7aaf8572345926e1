"""What training minimises:

    sum over sequences of weight * NLL  +  l1 * |w|_1  +  l2 * |w|^2

The sum runs over batches, one graph at a time, and then over ranks. Its value is kept in float64.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import reduce
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from torchlinear.text.errors import InputError
from torchlinear.training.batch_forms import as_batch
from torchlinear.training.batches import Batch, DataSize
from torchlinear.training.distributed import Ranks
from torchlinear.training.modes import Modes
from torchlinear.training.penalty import Penalty
from torchlinear.training.randomness import Randomness

NOT_FINITE_REMEDY = (
    "look there for an input that is NaN or infinite, or a label that is forbidden, or else lower the learning rate"
)


def device_of(model: nn.Module) -> torch.device:
    """Where the model's tensors are."""
    return next((tensor.device for tensor in (*model.parameters(), *model.buffers())), torch.device("cpu"))


class Objective:
    """A model, its training data and its penalty: all that a `Solver` sees.

    A solver may treat the trainable parameters as one flat vector [W]. The penalised ones come first in it, so the
    penalty covers `vector[:num_penalized]`.

    Attributes:
        model: the module being trained.
        parameters: its trainable parameters by name, in the order of the flat vector.
        penalty: `.l1`, `.l2`, the `.parameters` that they cover, and `.value()`.
        ranks: the processes that share the work; `ranks.sum_(tensor)` sums over them.
        counted: whether `count` has read the data, as it has for every solver that does not take mini-batch steps.
        census: then, the `.batches`, `.sequences`, `.tokens` and summed `.weight` of this rank's data.
        shards, total: the same for each rank, and for all ranks together.
        passes: how many times the data has been read since it was counted.
        pause: a solver whose state is whole between two steps calls this there, perhaps with the share of the
            iteration that is done. The Trainer may then score, write a checkpoint, or stop the run by raising.
    """

    def __init__(
        self,
        model: nn.Module,
        batches: Iterable[Any],
        *,
        l1: float = 0.0,
        l2: float = 0.0,
        penalize: Iterable[str] | None = None,
        ranks: Ranks | None = None,
        checksum: bool = False,
        loss_options: Mapping[str, Any] | None = None,
        count: bool = True,
    ) -> None:
        self.model = model
        self.source = batches
        self.device = device_of(model)
        self.randomness = Randomness(self.device, batches)
        self.ranks = ranks or Ranks(self.device, together=False)
        trainable = {name: value for name, value in model.named_parameters() if value.requires_grad}
        self.penalty = Penalty.over(trainable, l1, l2, penalize)
        self.parameters = {**self.penalty.parameters, **trainable}
        self.num_penalized = sum(value.numel() for value in self.penalty.parameters.values())
        self.size = sum(value.numel() for value in trainable.values())
        self.dtype = reduce(torch.promote_types, (value.dtype for value in trainable.values()), torch.float32)
        self.modes = Modes(model)
        self.checksum, self.loss_options = checksum, dict(loss_options or {})
        self.counted = self.has_loss_options = False
        self.shards: list[DataSize] = []
        self.census, self.total = DataSize(), DataSize()
        self.passes = 0
        self.pause: Callable[..., None] = lambda *_: None
        if count:
            self.count()

    def count(self) -> None:
        """Read the data once, to check it and to find its size."""
        if self.counted:
            return
        for item in self.source:
            batch = self.read(item)
            self.census.add(batch, checksum=self.checksum)
            self.has_loss_options |= bool(batch.options)
        self.shards, self.counted = self.ranks.gather(self.census), True
        self.total = DataSize.summed(self.shards)
        self.require_data(self.total)

    def read(self, item: object) -> Batch:
        """One item of the source as a batch, with the options of the loss."""
        batch = as_batch(item, self.model)
        return replace(batch, options={**self.loss_options, **batch.options}) if self.loss_options else batch

    def batches(self) -> Iterator[Batch]:
        """One pass over this rank's batches, on the model's device."""
        self.passes += 1
        for item in self.source:
            yield self.read(item).to(self.device)

    def require_data(self, size: DataSize) -> None:
        """Refuse data of this size if it has nothing to learn from."""
        if size.weight == 0:
            raise ValueError(
                f"there is nothing to train on: {size.batches} batches hold {size.tokens} labelled tokens, "
                "of total weight 0"
            )

    def require_weights(self) -> None:
        """Refuse a model that gives a gradient solver nothing to move."""
        if self.size == 0:
            raise ValueError(
                f"this {type(self.model).__name__} has no trainable parameters; give it an encoder, or unfreeze some"
            )

    def zeros(self) -> Tensor:
        """A new flat vector [W], in at least float32."""
        return torch.zeros(self.size, dtype=self.dtype, device=self.device)

    def split(self, vector: Tensor) -> dict[str, Tensor]:
        """Views of a flat vector [W], with the names and shapes of the parameters."""
        parts = vector.split([value.numel() for value in self.parameters.values()])
        return {name: part.view(value.shape) for (name, value), part in zip(self.parameters.items(), parts)}

    @torch.no_grad()
    def read_weights(self) -> Tensor:
        """A copy of the model's weights, flat: [W]."""
        vector = self.zeros()
        for name, part in self.split(vector).items():
            part.copy_(self.parameters[name])
        return vector

    @torch.no_grad()
    def write_weights(self, vector: Tensor) -> None:
        """Copy a flat vector [W] into the model."""
        for name, part in self.split(vector).items():
            self.parameters[name].copy_(part)

    def nll(self, gradient: Tensor | None = None) -> float:
        """The summed NLL at the model's weights. If `gradient` [W] is given, the NLL's gradient is written there."""
        return self.accumulate(lambda batch: batch.loss(self.model), gradient)

    def accumulate(self, function: Callable[[Batch], Tensor], gradient: Tensor | None = None) -> float:
        """Sum a scalar `function` over all batches and ranks, and write the sum's gradient into `gradient` [W].

        If the sum is not finite, or `function` raises a `ValueError` on any rank, every rank raises a `ValueError`.
        """
        values, error = [torch.zeros((), dtype=self.dtype, device=self.device)], None
        with torch.no_grad() if gradient is None else self._collecting(gradient):
            for number, batch in enumerate(self.batches()):
                value, error = self.attempt(function, number, batch)
                values.append(value.detach())
                if error is not None:
                    break
                if value.requires_grad:
                    value.backward()
        if gradient is not None:
            self.ranks.sum_(gradient)
        # Stacking first makes one host sync, and needs no float64 on the device.
        (total,) = self.ranks.sum(float(torch.stack(values).cpu().double().sum()))
        if not math.isfinite(total):
            self.refuse_non_finite(error=error)
        return total

    def attempt(self, function: Callable[[Any], Tensor], number: int, batch: Any) -> tuple[Tensor, ValueError | None]:
        """Call `function` on batch `number`. A `ValueError` comes back beside NaN, so that ranks stay in step."""
        try:
            return function(batch), None
        except ValueError as cause:
            error = self._located(number, cause.example if isinstance(cause, InputError) else None, str(cause))
            error.__cause__ = cause
            return torch.full((), math.nan, dtype=self.dtype, device=self.device), error

    @contextmanager
    def _collecting(self, gradient: Tensor) -> Iterator[None]:
        """Make backward passes add into the flat `gradient`."""
        parts = self.split(gradient.zero_())
        with ExitStack() as stack:
            stack.enter_context(torch.enable_grad())
            stack.callback(self.model.zero_grad)
            for name, parameter in self.parameters.items():
                parameter.grad = parts[name] if parameter.dtype == self.dtype else None
            for module in self.model.modules():
                if callable(accumulating := getattr(module, "accumulating", None)):
                    stack.enter_context(accumulating())
            yield
            for name, parameter in self.parameters.items():
                if parameter.grad is not None and parameter.grad is not parts[name]:
                    parts[name].copy_(parameter.grad.to_dense())

    def refuse_non_finite(
        self, suspects: Iterable[tuple[int, Batch]] | None = None, error: ValueError | None = None
    ) -> NoReturn:
        """Raise a `ValueError` that names the first sequence whose loss is not finite. All ranks must call it.

        `suspects` are the batches to search, with their numbers; by default all. `error` is a cause already known.
        """
        error = error or self._find_non_finite(enumerate(self.batches()) if suspects is None else suspects)
        if error is not None and self.ranks.size == 1:
            raise error
        for rank, message in enumerate(self.ranks.gather(error and str(error))):
            if message:
                raise ValueError(f"on rank {rank}, {message}")
        raise ValueError(
            "the objective or its gradient is not finite, though each sequence's loss is; look for weights that are "
            "NaN or inputs that are huge, or lower the learning rate"
        )

    @torch.no_grad()
    def _find_non_finite(self, batches: Iterable[tuple[int, Batch]]) -> ValueError | None:
        for number, batch in batches:
            losses, error = self.attempt(lambda batch: batch.loss(self.model, "none"), number, batch)
            if error is not None:
                return error
            if losses.dim() == 0 and not math.isfinite(losses):
                return self._located(number, None, f"the loss is {float(losses)}; {NOT_FINITE_REMEDY}")
            for row, loss in enumerate(losses.flatten().tolist()):
                if not math.isfinite(loss):
                    return self._located(number, row, f"the loss of sequence {row} is {loss}; {NOT_FINITE_REMEDY}")
        return None

    def _located(self, number: int, row: int | None, message: str) -> ValueError:
        """Add the batch to a message about it or one of its rows. Batches with `origin(batch, row)` name the source."""
        origin = getattr(self.source, "origin", None)
        if callable(origin) and row is not None:
            return ValueError(f"in {origin(number, row)}, which is sequence {row} of batch {number}: {message}")
        return ValueError(f"in batch {number}: {message}")
