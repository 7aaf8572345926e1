"""Naive Bayes, the generative partner of the log-linear classifier (Ng and Jordan 2002).

p(x, y) = p(y) * prod_f p(x_f | y)
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from torchlinear.inference import arguments
from torchlinear.models.columns import Inputs
from torchlinear.models.emissions import Emissions, assign, exact, log_shares
from torchlinear.models.log_linear import LogLinear

__all__ = ["NaiveBayes"]


class NaiveBayes(LogLinear):
    """A generative classifier with the calls of `LogLinear`.

    `Trainer(Counting())` trains it by joint likelihood. `loss` is the conditional NLL, so a gradient solver trains
    the same model by conditional likelihood.

    Args:
        num_labels: K.
        columns: the kind of each of the F columns of the inputs [B,F]: "bernoulli" (present if above zero),
            "multinomial" (adjacent ones are the counts of one distribution), "gaussian", or a number n for codes 0
            to n-1. NaN in the last two, or a negative code, is a missing value. The inputs may instead be
            `SparseFeatures` with n attributes for each categorical column, in a tuple with a tensor [B,G] if there
            are G Gaussian columns. With Gaussian columns, results are float64 where the device has it.
        smoothing: what counting adds to the count of each discrete outcome. The labels' counts are not smoothed.

    Attributes:
        bias: [K], the logits of p(y).
    """

    encoder: Emissions

    def __init__(self, num_labels: int, columns: Sequence[str | int], *, smoothing: float = 1.0) -> None:
        super().__init__(num_labels)
        if not isinstance(columns, Sequence):
            raise TypeError(f"columns must list the kind of each column, as in ['gaussian'] * 4, got {columns!r}")
        self.encoder = Emissions(self.num_labels, columns, smoothing)
        self.bias = nn.Parameter(torch.zeros(self.num_labels))

    def encode(self, inputs: Inputs) -> Tensor:
        """Return log p(x, y) for every label [B,K], less any `Emissions.constants`."""
        return super().encode(inputs) + self.bias.log_softmax(0)

    def log_joint(self, inputs: Inputs, labels: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return log p(x, y) [B] for `labels` [B]; 0 where the label is -100. Candidates play no part in it."""
        scores = self._logits(inputs, None)
        labels, live = self._gold(labels, scores)
        if (constants := self.encoder.constants(inputs)) is not None:
            scores = scores + constants[:, None]
        return torch.where(live, scores.gather(1, labels.clamp(min=0)[:, None])[:, 0], 0)

    @torch.no_grad()
    def count(
        self, inputs: Inputs, labels: Tensor, mask: Tensor | None = None, *, weights: Tensor | None = None
    ) -> dict[str, Tensor]:
        """Return the counts of one batch. They add up over batches, and `estimate` takes the sum."""
        labels, live = self._gold(labels, self._logits(inputs, None))
        amounts = exact(live)
        if weights is not None:
            amounts = amounts * arguments.checked_weights("weights", exact(weights), (len(labels),), amounts)
        return self.encoder.count(inputs, labels.clamp(min=0).to(amounts.device), amounts)

    @torch.no_grad()
    def estimate(self, counts: Mapping[str, Tensor]) -> None:
        """Set the parameters to the smoothed relative frequencies of `counts`."""
        self.encoder.estimate(counts)
        assign(self.bias, log_shares(counts["labels"], 0))

    @torch.no_grad()
    def sample(self, count: int, *, draws: int = 1, generator: torch.Generator | None = None) -> tuple[Tensor, Tensor]:
        """Draw inputs [count,F] and labels [count] from p(x, y).

        The model does not say how long a text is, so the counts of each run of multinomial columns sum to `draws`.
        """
        if count < 1:
            raise ValueError(f"count must be at least 1, got {count}")
        labels = torch.multinomial(self.bias.softmax(0), count, replacement=True, generator=generator)
        return self.encoder.sample(labels, draws=draws, generator=generator), labels

    def to_log_linear(self) -> LogLinear:
        """Return a `LogLinear` with the same inputs and the same p(y | x), and weights of its own.

        It is linear in the discrete attributes, and in the Gaussian values and their squares. Those cancel where a
        mean is far larger than its deviation, so call `.double()` first for such data.
        """
        return LogLinear(self.num_labels, encoder=self.encoder.to_linear(self.bias.log_softmax(0)))
