"""The few collective operations that training needs. With one process each of them does nothing."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

T = TypeVar("T")

# How Gloo and NCCL say that another process has gone. Their other errors have causes of their own.
_LOST_CONTACT = re.compile(r"connection (closed|reset|refused)|broken pipe|timed out|remote process exited", re.I)


class Ranks:
    """The processes that train one model together: the default process group, or this process alone."""

    def __init__(self, device: torch.device, *, together: bool = True) -> None:
        together = together and dist.is_available() and dist.is_initialized()
        self.rank = dist.get_rank() if together else 0
        self.size = dist.get_world_size() if together else 1
        self.device = device
        self.bytes_exchanged = 0
        """Bytes of tensors that this rank has put into sums so far."""
        if self.size > 1 and device.type == "cuda" and device.index is not None:
            # NCCL exchanges Python objects through the current card, which is card 0 on every rank until it is set.
            torch.cuda.set_device(device)

    @property
    def leader(self) -> bool:
        """Whether this is rank 0, which alone logs and saves."""
        return self.rank == 0

    def sum_(self, tensor: Tensor) -> Tensor:
        """Replace `tensor` by its sum over the ranks, and return it."""
        if self.size > 1:
            self.bytes_exchanged += tensor.numel() * tensor.element_size()
            with self.communicating():
                dist.all_reduce(tensor)
        return tensor

    def sum(self, *numbers: float) -> list[float]:
        """Sum each number over the ranks, in float64."""
        if self.size == 1:
            return list(numbers)
        return self.sum_(torch.tensor(numbers, dtype=torch.float64, device=self.device)).tolist()

    def share_model(self, model: nn.Module) -> None:
        """Check that all ranks have built the same model, and give each the weights of rank 0."""
        if self.size == 1:
            return
        shapes = self.gather({name: list(value.shape) for name, value in model.named_parameters()})
        for rank, other in enumerate(shapes):
            for name in {**shapes[0], **other}:
                if shapes[0].get(name) != other.get(name):
                    raise ValueError(
                        f"parameter {name} has shape {shapes[0].get(name)} on rank 0 and {other.get(name)} on rank "
                        f"{rank}; build the same model, from one vocabulary, on every rank"
                    )
        with self.communicating():
            for parameter in model.parameters():
                dist.broadcast(parameter.detach(), 0)

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, in the order of the ranks."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        with self.communicating():
            dist.all_gather_object(values, value)
        return values

    def on_leader(self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0 only. Every rank gets its result, or raises its `OSError` or `ValueError`."""
        if self.size == 1:
            return function()
        outcome: list[Any] = [None, None]
        if self.leader:
            try:
                outcome[0] = function()
            except (OSError, ValueError) as error:
                outcome[1] = error
        with self.communicating():
            dist.broadcast_object_list(outcome, 0)
        if outcome[1] is not None:
            raise outcome[1]
        result: T = outcome[0]
        return result

    @contextmanager
    def communicating(self) -> Iterator[None]:
        """Turn the back end's report of a broken connection into one that says what happened."""
        try:
            yield
        except RuntimeError as error:
            if self.size == 1 or not _LOST_CONTACT.search(str(error)):
                raise
            raise ConnectionError(
                f"rank {self.rank} of {self.size} lost contact with another rank, which has probably failed or been "
                f"killed; see that rank's output, then resume the run ({str(error).splitlines()[0]})"
            ) from error
