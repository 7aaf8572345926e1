"""The questions of `text.labels.posterior`, put to a torch model. N tokens, S states."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.distributions import Categorical

from torchlinear.inference.chain import Chain
from torchlinear.inference.distribution import Distribution
from torchlinear.inference.layout import Layout
from torchlinear.pipeline.heads import Head
from torchlinear.text.labels.posterior import Floats
from torchlinear.text.labels.windows import Span


class ChainPosterior:
    """A tagger's answers, given that each token takes one of its `allowed` [N,S] states. The model runs when asked."""

    def __init__(self, head: Head, model: nn.Module, inputs: object, layout: Layout, allowed: Tensor | None) -> None:
        self._head, self._model, self._inputs, self._layout, self._allowed = head, model, inputs, layout, allowed
        self._distribution: Distribution | None = None

    def distribution(self) -> Distribution:
        """The `Chain` or the `Beam`."""
        if self._distribution is None:
            found = cast(Distribution, self._head.distribution(self._model, self._inputs, self._layout))
            self._distribution = found if self._allowed is None else found.restrict(labels=self._allowed)
        return self._distribution

    @torch.inference_mode()
    def best(self) -> list[int]:
        if self._distribution is None and self._allowed is None:
            states = self._head.decode(self._model, self._inputs, self._layout)
        else:
            states = self.distribution().viterbi()
        best: list[int] = states.tolist()
        if not states.is_cpu and min(best, default=0) < 0:  # Off the CPU, kernels mark a failure and do not raise.
            if isinstance(chain := self.distribution(), Chain):
                chain.check()
            raise ValueError("a sentence has no possible labels; look at its pins and at the model's constraints")
        return best

    @torch.inference_mode()
    def marginals(self) -> Floats:
        return self.distribution().marginals().numpy(force=True)

    @torch.inference_mode()
    def pairwise_marginals(self) -> Floats | None:
        chain = self.distribution()
        return chain.pairwise_marginals().numpy(force=True) if isinstance(chain, Chain) else None

    @torch.inference_mode()
    def topk(self, k: int) -> tuple[NDArray[np.int64], Floats]:
        paths, log_probs = self.distribution().topk(k)
        return paths.numpy(force=True), log_probs.numpy(force=True)

    @torch.inference_mode()
    def log_prob(self, states: NDArray[np.bool_]) -> Floats:
        distribution, device = self.distribution(), self._layout.offsets.device
        if (states.sum(1) <= 1).all():
            return distribution.log_prob(torch.from_numpy(states.argmax(1)).to(device)).numpy(force=True)
        kept = distribution.restrict(labels=torch.from_numpy(states).to(device))
        return (kept.log_partition() - distribution.log_partition()).numpy(force=True)

    @torch.inference_mode()
    def span_log_probs(self, spans: Sequence[Span]) -> list[float]:
        return self.distribution().span_log_prob(spans).tolist()


class ClassPosterior:
    """A classifier's answers, among each example's `allowed` [B,S] states."""

    def __init__(self, head: Head, model: nn.Module, inputs: object, allowed: Tensor | None) -> None:
        self._head, self._model, self._inputs, self._allowed = head, model, inputs, allowed

    @torch.inference_mode()
    def best(self) -> list[int]:
        best: list[int] = self._head.decode(self._model, self._inputs, self._allowed).tolist()
        if min(best, default=0) < 0:  # Off the CPU, the model marks a failure and does not raise.
            raise ValueError("the scores of an example are not finite; look for a feature that is too large")
        return best

    @torch.inference_mode()
    def marginals(self) -> Floats:
        distribution = cast(Categorical, self._head.distribution(self._model, self._inputs, self._allowed))
        probabilities: Tensor = distribution.probs
        return probabilities.numpy(force=True)
