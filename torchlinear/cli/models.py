"""Opening a model for a command that only predicts."""

import os
from typing import Any


def open_for_prediction(path: str | os.PathLike[str], device: str) -> Any:
    """The runtime's model where it can serve, which spares importing torch; otherwise the one of `torchlinear.load`."""
    from torchlinear.runtime import loading
    from torchlinear.store.opening import open_model

    stored, functions = open_model(path, ())
    if device == "cpu" and (model := loading.from_stored(path, stored, functions)) is not None:
        return model

    from torchlinear.pipeline import loading as with_torch

    return with_torch.from_stored(path, stored, functions).to(device)
