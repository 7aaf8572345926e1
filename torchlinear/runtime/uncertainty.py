"""Ranking unlabelled inputs by how unsure a model is of them, to choose what to annotate next.

    uncertainty = 1 - p(the best answer)

This is known as least confidence. By the model's own account it is the chance that the answer has a mistake. A
document's is the mean over its sentences.
"""

import heapq
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from numbers import Integral
from typing import Any, NamedTuple, cast

import numpy as np

from torchlinear.runtime.prediction import Trained, prepare_all
from torchlinear.text.documents.alignment import unlabelled_examples
from torchlinear.text.documents.document import Document
from torchlinear.text.documents.tokenizer import DEFAULT_TOKENIZER
from torchlinear.text.examples import Example
from torchlinear.text.labels.posterior import PathPosterior


class Uncertain(NamedTuple):
    """The `input` at this `position` among those given, from 0, and its `uncertainty`, from 0 to 1."""

    position: int
    uncertainty: float
    input: Any


def most_uncertain(model: Trained, pairs: Iterable[tuple[Any, Example]], k: int) -> list[Uncertain]:
    """The `k` most uncertain inputs, each given with its example. Only those are kept in memory."""
    if not isinstance(k, Integral) or k < 1:
        raise ValueError(f"k must be a whole number, at least 1, got {k!r}")
    waiting: deque[tuple[Any, int]] = deque()

    def examples() -> Iterator[Example]:
        for given, example in pairs:
            own = [example]
            if isinstance(example.input, Document):
                own = unlabelled_examples(example.input, model.options.tokenizer or DEFAULT_TOKENIZER)
            waiting.append((given, len(own)))
            yield from own

    def scored() -> Iterator[Uncertain]:
        values = _uncertainties(model, examples())
        for position, first in enumerate(values):
            given, count = waiting.popleft()
            yield Uncertain(position, sum(islice(values, count - 1), first) / count, given)

    return heapq.nlargest(k, scored(), key=lambda each: each.uncertainty)


def _uncertainties(model: Trained, examples: Iterable[Example]) -> Iterator[float]:
    for prepared in prepare_all(model, examples, 1):
        posterior = model.posterior(prepared)
        if prepared.chunk.sequences:
            best = np.exp(cast(PathPosterior, posterior).topk(1)[1][:, 0].astype(np.float64))
        else:
            best = posterior.marginals().max(1).astype(np.float64)
        yield from (1 - best).clip(min=0).tolist()
