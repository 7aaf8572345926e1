"""The questions that a trained classifier answers."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from itertools import chain, compress
from typing import Any, cast

from torchlinear.runtime.prediction import Prepared, Trained, best_labels, check_nbest, evaluate, prepare_all
from torchlinear.text.labels.classes import Classes
from torchlinear.text.streams import Examples

Candidates = Iterable[Iterable[str]]


class Classifying(ABC):
    """Gives each example one label. An example is a text, a tuple of columns, or a dict or list of features."""

    @property
    @abstractmethod
    def parts(self) -> Trained:
        """The trained model."""

    @property
    def labels(self) -> list[str]:
        """The labels that can be predicted, in the order in which training met them."""
        return list(self.parts.code.labels)

    def predict(self, inputs: Iterable[Any], *, candidates: Candidates | None = None) -> list[str]:
        """The most probable label of each example, among its `candidates` if those are given."""
        return list(self.predict_stream(inputs, candidates=candidates))

    def predict_stream(self, inputs: Iterable[Any], *, candidates: Candidates | None = None) -> Iterator[str]:
        """Like `predict`, but reading and answering a chunk at a time, in constant memory."""
        parts, chunks = self.parts, self._prepare_all(inputs, candidates)
        return chain.from_iterable(best_labels(parts, each) for each in chunks)

    def predict_proba(self, inputs: Iterable[Any], *, candidates: Candidates | None = None) -> list[dict[str, float]]:
        """For each example, the probability of each label, or of each of its candidates."""
        found: list[dict[str, float]] = []
        for prepared in self._prepare_all(inputs, candidates):
            choices = cast(Classes, self.parts.code).choices(prepared.chunk)
            rows = map(zip, choices, self.parts.posterior(prepared).marginals().tolist())
            found += map(dict, rows if prepared.allowed is None else map(compress, rows, prepared.allowed.tolist()))
        return found

    def predict_nbest(
        self, inputs: Iterable[Any], k: int, *, candidates: Candidates | None = None
    ) -> list[list[tuple[str, float]]]:
        """For each example, its `k` most probable labels with their probabilities, best first."""
        check_nbest(k)
        rows = self.predict_proba(inputs, candidates=candidates)
        return [sorted(row.items(), key=lambda entry: -entry[1])[:k] for row in rows]

    def evaluate(
        self, inputs: Iterable[Any], labels: Iterable[str] | None = None, *, candidates: Candidates | None = None
    ) -> dict[str, Any]:
        """The `accuracy`, from 0 to 1. `text.metrics.evaluate` gives a fuller report."""
        chunks = prepare_all(self.parts, Examples(inputs, labels, sequences=False, allowed=candidates))
        return evaluate(self.parts, chunks)

    def _prepare_all(self, inputs: Iterable[Any], candidates: Candidates | None) -> Iterator[Prepared]:
        return prepare_all(self.parts, Examples(inputs, sequences=False, labelled=False, allowed=candidates))
