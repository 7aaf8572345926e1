"""A module's weights as the arrays of a model file, and back with every one checked."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from torchlinear.store.description import Arrays, StoredModel, with_prefix


def weight_arrays(weights: Mapping[str, Tensor], prefix: str = "model") -> Arrays:
    """A state dict as it is in the file. NumPy has no bfloat16."""
    widened = {name: tensor.float() if tensor.dtype == torch.bfloat16 else tensor for name, tensor in weights.items()}
    return with_prefix(prefix, {name: tensor.numpy(force=True) for name, tensor in widened.items()})


def load_weights(module: nn.Module, stored: StoredModel, prefix: str = "model", *, generative: bool = False) -> None:
    """Give the module the arrays under `prefix`, raising ValueError unless they are just those that it has."""
    expected = module.state_dict()
    weights = {name: torch.from_numpy(array) for name, array in stored.under(prefix).items()}
    if odd := sorted(weights.keys() ^ expected.keys()):
        raise ValueError(f"the array '{prefix}.{odd[0]}' is {'unexpected' if odd[0] in weights else 'missing'}")
    for name, tensor in expected.items():
        found = weights[name]
        both_floats = found.is_floating_point() and tensor.is_floating_point()
        if found.shape != tensor.shape or not (both_floats or found.dtype == tensor.dtype):
            raise ValueError(
                f"the array '{prefix}.{name}' must be {tensor.dtype} {list(tensor.shape)}, "
                f"got {found.dtype} {list(found.shape)}"
            )
        if is_unsound(found, generative=generative):
            raise ValueError(f"the array '{prefix}.{name}' holds NaN or an infinity")
        if found.dtype == torch.float64 != tensor.dtype:
            module.double()
    module.load_state_dict(weights)


def is_unsound(tensor: Tensor, *, generative: bool) -> bool:
    """Whether it holds NaN or an infinity. The log-probabilities of a `generative` model may be -inf."""
    if not tensor.is_floating_point():
        return False
    return not bool((tensor < torch.inf if generative else tensor.isfinite()).all())
