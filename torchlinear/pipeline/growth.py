"""Carrying trained weights into a model with more attributes and more labels. Old ones keep their numbers."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from torchlinear.models.sparse import SparseLinear
from torchlinear.models.transitions import Transitions


def old_places(old: int, new: int) -> NDArray[np.int64]:
    """Where the entries of an axis of size K+1 go when K grows: the start or the stop stays last."""
    return np.append(np.arange(old - 1), new - 1)


def weight_pairs(linear: SparseLinear) -> Tensor:
    """The (attribute, output) [P,2] of each entry of the flattened weight."""
    pairs = linear.pairs
    return torch.ones(linear.weight.shape, dtype=torch.bool).nonzero() if pairs is None else pairs.cpu()


def pairs_with_more_labels(linear: SparseLinear, num_labels: int) -> Tensor:
    """`weight_pairs`, with the outputs numbered as they are among `num_labels` labels."""
    attributes, outputs = weight_pairs(linear).unbind(1)
    if linear.paired:
        previous = torch.from_numpy(old_places(linear.num_labels + 1, num_labels + 1))[outputs // linear.num_labels]
        outputs = previous * num_labels + outputs % linear.num_labels
    return torch.stack([attributes, outputs], 1)


@torch.no_grad()
def copy_weights(trained: nn.Module, grown: nn.Module) -> None:
    """Give `grown`, which is new and on the CPU, the weights of `trained`. All its other weights stay as they are."""
    for name, old in trained.named_modules():
        new = grown.get_submodule(name)
        for key, value in old.named_parameters(recurse=False):
            target = new.get_parameter(key)
            source = value.to(target)
            if isinstance(old, Transitions):
                places = torch.from_numpy(old_places(len(source), len(target)))
                target[torch.meshgrid(*[places] * source.dim(), indexing="ij")] = source
            elif isinstance(old, SparseLinear) and isinstance(new, SparseLinear) and key == "weight":
                attributes, outputs = pairs_with_more_labels(old, new.num_labels).unbind(1)
                places = attributes * new.num_outputs + outputs
                if (pairs := new.pairs) is not None:
                    places = torch.searchsorted(pairs[:, 0] * new.num_outputs + pairs[:, 1], places)
                target.view(-1)[places] = source.flatten()
            else:
                target[tuple(map(slice, source.shape))] = source
