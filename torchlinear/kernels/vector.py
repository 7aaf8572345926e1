"""Which kernels do a quasi-Newton solver's vector work."""

from types import ModuleType

import torch
from torch import Tensor

from torchlinear.kernels import backends, vector_reference

# Shorter vectors fit the cache, and small problems are the ill-conditioned ones that need an exact history.
_SHORTEST_FUSED = 1 << 16


def kernels_for(weights: Tensor) -> ModuleType:
    """The module that has the functions of `vector_reference` for vectors like `weights` [W]."""
    if backends.numba_serves(weights) and weights.dtype == torch.float32 and len(weights) >= _SHORTEST_FUSED:
        from torchlinear.kernels.cpu import vector

        return vector
    return vector_reference
