"""The questions that a `Chain` answers exactly and a `Beam` from the paths that it found."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from torchlinear.inference.layout import Layout
from torchlinear.text.labels.windows import Span


class Distribution(Protocol):
    """A batch of distributions over label sequences. With a `Layout` as the mask, N stands for B,T throughout.

    Attributes:
        scores: the scores as rows, [N,K] or [N,K+1,K].
        transitions: [K+1,K+1] or [K+1,K+1,K+1].
        layout: where the sequences lie among the rows.
        shape: the shape of a batch of labels, (B,T) or (N,).
    """

    scores: Tensor
    transitions: Tensor
    layout: Layout
    shape: tuple[int, ...]

    @property
    def num_labels(self) -> int:
        """K."""

    @property
    def live(self) -> Tensor:
        """Bool [N]: the rows that are tokens."""

    def viterbi(self) -> Tensor:
        """Return the most probable labels [B,T], -100 where masked."""

    def topk(self, k: int) -> tuple[Tensor, Tensor]:
        """Return the k best paths [B,k,T] (packed: [k,N]) and their log-probabilities [B,k]."""

    def marginals(self) -> Tensor:
        """Return p(y_t = k) as [B,T,K], zero where masked."""

    def log_partition(self) -> Tensor:
        """Return log Z [B]."""

    def log_prob(self, labels: Tensor) -> Tensor:
        """Return log p(labels) [B] for `labels` [B,T]."""

    def span_log_prob(self, queries: Sequence[Span]) -> Tensor:
        """Return the log-probability [S] of each `Span`."""

    def restrict(self, labels: Tensor) -> "Distribution":
        """Return the distribution given bool `labels` [B,T,K] that are allowed, or labels [B,T] that are pinned."""
