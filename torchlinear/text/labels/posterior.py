"""What a trained model says about a chunk, as NumPy arrays. B examples, N tokens, S states."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from torchlinear.text.examples import Parts
from torchlinear.text.labels.windows import Span

Floats = NDArray[np.floating]


class Entity(NamedTuple):
    """Positions `start` to `end` - 1 and no others are one entity of this `type`, with this `probability`."""

    start: int
    end: int
    type: str
    probability: float

    @property
    def parts(self) -> Parts:
        """The (start, end) of each part if it has gaps, and otherwise empty."""
        return ()


class EntityWithGaps(Entity):
    """An entity of which only the `parts` are in it. They are no fifth field, so that all entities unpack alike."""

    parts: Parts = ()

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, parts={self.parts})"


class Posterior(Protocol):
    """The distribution over the states of a chunk's tokens."""

    def best(self) -> list[int]:
        """The state of each token [N] on the most probable path."""

    def marginals(self) -> Floats:
        """The probability [N,S] of each state at each token."""


class PathPosterior(Posterior, Protocol):
    """What a tagger can also tell."""

    def pairwise_marginals(self) -> Floats | None:
        """The probability [N,S+1,S] of each pair of previous state and state; None if a beam cannot tell."""

    def topk(self, k: int) -> tuple[NDArray[np.int64], Floats]:
        """The `k` best paths [k,N] and their log-probabilities [B,k], which are -inf where there are no more."""

    def log_prob(self, states: NDArray[np.bool_]) -> Floats:
        """The log-probability [B] that every token takes one of its `states` [N,S]."""

    def span_log_probs(self, spans: Sequence[Span]) -> list[float]:
        """The log-probability that each stretch of a sentence has the states that its `Span` asks for."""
