"""The entities of a chain's best labels, each with the exact probability of that type over exactly those tokens."""

from collections.abc import Sequence

import torch

from torchlinear.inference.distribution import Distribution
from torchlinear.text.labels.entities import entities_of
from torchlinear.text.labels.posterior import Entity


@torch.no_grad()
def find_entities(chain: Distribution, label_names: Sequence[str]) -> list[list[Entity]]:
    """Return the entities of each sequence's most probable labels.

    Labels of any scheme are read as conlleval reads them, and the probability sums over every way in which they
    can spell the entity. Positions count masked tokens too, so they index the caller's own tensors.
    A name may stand for several states, as in TnT.
    """
    if len(label_names) != chain.num_labels:
        raise ValueError(f"the chain has {chain.num_labels} labels, but {len(label_names)} names were given")
    best, offsets = chain.viterbi().flatten().tolist(), chain.layout.offsets.tolist()
    return entities_of(best, offsets, label_names, lambda spans: chain.span_log_prob(spans).tolist())
