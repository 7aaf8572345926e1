"""The weights of label pairs or triples, with the entries that are fixed at 0 or forbidden."""

from collections.abc import Callable
from typing import Any, Self

import numpy.typing as npt
import torch
from torch import Tensor, nn

from torchlinear.text.labels.transitions import transition_masks

Table = Tensor | npt.NDArray[Any]


class Transitions(nn.Embedding):
    """A chain model's transitions. Calling it gives the table [K+1,K+1] or [K+1,K+1,K+1] that the chain uses.

    It is an Embedding because transformers' `from_pretrained` initialises the weights of such a child and leaves
    a bare parameter as raw memory. It garbles buffers too, so the fixed entries are plain attributes.

    Attributes:
        weight: the parameter, zero at first. Earlier labels come first, and index K is start or stop.
        free: bool, shaped like `weight`, on the CPU: the entries that are trained.
        fixed: the value of the other entries, on the CPU: 0, or -inf where forbidden.
        lower: at second order, the weights of label pairs, added to every triple that ends in the pair so that
            a rare triple falls back on it. None at first order.
    """

    def __init__(
        self,
        num_labels: int,
        order: int = 1,
        *,
        start: bool = True,
        stop: bool = True,
        constraints: Table | None = None,
        pairs: Table | None = None,
    ) -> None:
        if order not in (1, 2):
            raise ValueError(f"order must be 1 or 2, not {order!r}")
        size = num_labels + 1
        shape = (size,) * (order + 1)
        super().__init__(size, size)
        self.weight = nn.Parameter(torch.zeros(shape))

        allowed = None if constraints is None else _flags("constraints", constraints, shape)
        seen = None if pairs is None else _flags("pairs", pairs, shape)
        masks = transition_masks(num_labels, order, start=start, stop=stop, allowed=allowed, seen=seen)
        self.free, self.fixed, self._plain = torch.from_numpy(masks.free), torch.from_numpy(masks.fixed), masks.plain
        self.lower: Transitions | None = None
        if masks.lower_pairs is not None:
            self.lower = Transitions(num_labels, start=start, stop=stop, pairs=masks.lower_pairs)
        self._place()

    @property
    def num_weights(self) -> int:
        """The number of entries that are trained, those of `lower` included."""
        return int(self.free.sum()) + (0 if self.lower is None else self.lower.num_weights)

    def reset_parameters(self) -> None:
        """Set the weights to zero."""
        nn.init.zeros_(self.weight)

    def forward(self) -> Tensor:  # type: ignore[override]
        """Return the table."""
        table: Tensor = self.weight
        if not self._plain:
            free, fixed = self._placed
            table = torch.where(free.to(table.device), table, fixed.to(table.device))
        if self.lower is None:
            return table
        pairs: Tensor = self.lower()
        return table.to(torch.promote_types(table.dtype, torch.float32)) + pairs

    def extra_repr(self) -> str:
        return f"weights={int(self.free.sum())}, forbidden={int(self.fixed.isinf().sum())}"

    def _place(self) -> None:
        """Keep copies of the fixed entries beside the weights, so that a call moves nothing between devices."""
        device = "cpu" if self.weight.is_meta else self.weight.device
        self._placed = self.free.to(device), self.fixed.to(device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._place()
        return self


def _flags(name: str, table: Table, shape: tuple[int, ...]) -> npt.NDArray[Any]:
    if isinstance(table, Tensor) and table.is_meta:
        raise ValueError(f"{name} is on the meta device and holds no values; make it with numpy or device='cpu'")
    flags = torch.as_tensor(table, device="cpu")
    if flags.dtype != torch.bool:
        raise TypeError(f"{name} must be a bool table, not {flags.dtype}; see torchlinear.allowed_transitions")
    if flags.shape not in (shape, shape[-2:]):
        raise ValueError(
            f"{name} must have shape {list(shape)}, the last index being start or stop, not {list(flags.shape)}"
        )
    return flags.expand(shape).numpy()
