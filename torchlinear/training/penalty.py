"""The elastic-net penalty, l1 * |w|_1 + l2 * |w|^2.

There is no half on the square. That is CRFsuite's scaling, so its c1 and c2 carry over.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Penalty:
    """The two strengths, and the parameters that they cover, by name."""

    l1: float
    l2: float
    parameters: Mapping[str, nn.Parameter]

    @classmethod
    def over(
        cls, parameters: Mapping[str, nn.Parameter], l1: float, l2: float, patterns: Iterable[str] | None = None
    ) -> "Penalty":
        """Cover the parameters whose names match `patterns`, or all but the biases."""
        if patterns is None:
            return cls(l1, l2, {name: value for name, value in parameters.items() if not is_bias(name)})
        chosen: set[str] = set()
        for pattern in patterns:
            matches = {name for name in parameters if fnmatchcase(name, pattern) or name.startswith(f"{pattern}.")}
            if not matches:
                raise ValueError(
                    f"penalize names {pattern!r}, which matches no trainable parameter; "
                    f"the model has {', '.join(list(parameters)[:20]) or 'none'}"
                )
            chosen |= matches
        return cls(l1, l2, {name: value for name, value in parameters.items() if name in chosen})

    @torch.no_grad()
    def value(self) -> float:
        """The penalty of the model's present weights."""
        if not (self.l1 or self.l2) or not self.parameters:
            return 0.0
        return float(sum(self._of(weight) for weight in self.parameters.values()))

    def _of(self, weight: Tensor) -> Tensor:
        size = weight.abs().to(torch.promote_types(weight.dtype, torch.float32))
        return self.l1 * size.sum() + self.l2 * size.square().sum()


def is_bias(name: str) -> bool:
    """Whether a parameter is a bias. Recurrent layers call theirs bias_ih_l0 and the like."""
    return name.endswith("bias") or name.rpartition(".")[2].startswith("bias_")
