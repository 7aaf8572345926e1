"""The linear-chain conditional random field (Lafferty, McCallum and Pereira 2001).

p(y | x) = exp(sum_t scores(x)[t, y_t] + transitions[y_t-1, y_t]) / Z(x)
"""

from types import ModuleType
from typing import Any

from torch import Tensor, nn

from torchlinear.inference.chain import Chain
from torchlinear.kernels import fused
from torchlinear.models.base import ChainModel, Mask
from torchlinear.models.encoders import with_mask
from torchlinear.models.transitions import Table, Transitions


class CRF(ChainModel):
    """A CRF layer: `loss` trains it, `decode` labels with it, and calling it gives a `Chain`.

    Args:
        num_labels: K.
        order: how many earlier labels a transition sees, 1 or 2.
        encoder: a module from inputs to scores [B,T,K], or to [B,T,K+1,K] for transitions that depend on the input.
        boundaries: whether to learn weights for starting and stopping.
        constraints: bool [K+1,K+1], False where a transition is forbidden, as `allowed_transitions` makes it.
        pairs: bool, shaped like the transitions, False where a transition stays at 0 and is not a weight.
    """

    def __init__(
        self,
        num_labels: int,
        *,
        order: int = 1,
        encoder: nn.Module | None = None,
        boundaries: bool = True,
        constraints: Table | None = None,
        pairs: Table | None = None,
    ) -> None:
        super().__init__(num_labels, encoder)
        self.order = order
        self.transitions = Transitions(
            self.num_labels, order, start=boundaries, stop=boundaries, constraints=constraints, pairs=pairs
        )

    def forward(self, inputs: Any, mask: Mask = None) -> Chain:
        """Return the distribution over labels, for scores [B,T,K] (after the encoder) and `mask` [B,T]."""
        return Chain(self.encode(with_mask(self.encoder, inputs, mask)), self.transitions(), mask)

    def decode(self, inputs: Any, mask: Mask = None) -> Tensor:
        """Return the most probable labels [B,T], -100 where masked."""
        route = self._direct_route(inputs)
        labels: Tensor | None = route.decode(inputs, mask, self.num_labels, self.transitions) if route else None
        return super().decode(inputs, mask) if labels is None else labels

    def _direct_loss(self, inputs: Any, labels: Tensor, mask: Mask, reduction: str) -> Tensor | None:
        route = self._direct_route(inputs)
        return route.nll(inputs, labels, mask, reduction, self.num_labels, self.transitions) if route else None

    def _direct_route(self, inputs: Any) -> ModuleType | None:
        """Return a GPU's shortcut past `forward`, unless an encoder, a subclass or a hook has a part in the call."""
        route = fused.direct_route(inputs) if self.order == 1 and isinstance(inputs, Tensor) else None
        if route is None or self.encoder is not None or type(self) is not CRF or "forward" in self.__dict__:
            return None
        hooks = self._forward_pre_hooks or self._forward_hooks or self._backward_pre_hooks or self._backward_hooks
        return None if hooks or nn.modules.module._has_any_global_hook() else route
