"""Which parts of a model are in training mode, and when."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn


class Modes:
    """Switches a model between its three uses in a run, and remembers the modes in which it came."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.given = {module: module.training for module in model.modules()}
        self.dropouts = {module: module.dropout for module in self.given if isinstance(module, nn.RNNBase)}

    def train(self) -> None:
        """Dropout on, except in the parts that the user put in `eval()`. A model wholly in `eval()` has none."""
        self._switch(training=True)
        if self.given[self.model]:
            self._set_given()

    def evaluate(self) -> None:
        """Dropout off, for scoring."""
        self._switch(training=False)

    def without_dropout(self) -> None:
        """Dropout off, so that the objective is a function of the weights, yet gradients can be taken."""
        self.evaluate()
        for module in self.dropouts:
            # cuDNN has no backward pass in evaluation mode.
            module.training, module.dropout = True, 0.0

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Begin without dropout, and give the model back in the modes in which it came."""
        self.without_dropout()
        try:
            yield
        finally:
            self._switch(training=self.given[self.model])
            self._set_given()

    def warn_of_pretrained_parts(self) -> None:
        """`from_pretrained` returns a module in `eval()`, which is seldom what one who fine-tunes it means."""
        for name, module in self.model.named_modules():
            left_off = self.given[self.model] and not self.given[module] and hasattr(module, "from_pretrained")
            if left_off and hasattr(module, "config") and any(weight.requires_grad for weight in module.parameters()):
                warnings.warn(
                    f"{name} is in eval() mode, as from_pretrained leaves it, and so will be trained without dropout; "
                    "call model.train() before fit to have dropout",
                    stacklevel=2,
                )
                return

    def _switch(self, *, training: bool) -> None:
        self.model.train(training)
        for module, dropout in self.dropouts.items():
            module.dropout = dropout

    def _set_given(self) -> None:
        for module, training in self.given.items():
            module.training = training
