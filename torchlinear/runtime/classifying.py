"""The questions that a trained classifier answers."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, compress, tee
from typing import Any, cast

from torchlinear.runtime.prediction import Prepared, Trained, best_labels, check_nbest, main_scores, prepare_all, score
from torchlinear.runtime.uncertainty import Uncertain, most_uncertain
from torchlinear.text.labels.classes import Classes
from torchlinear.text.metrics import Report
from torchlinear.text.readers.corpus import Schema
from torchlinear.text.readers.rows import RowReader
from torchlinear.text.streams import Examples, check_list, is_frame

Label = Any  # A string, a whole number or a bool: what the labels in training were.
Candidates = Iterable[Iterable[Label]]


def class_examples(
    metadata: Mapping[str, Any], inputs: Iterable[Any], labels: Iterable[Label] | None = None, **beside: Any
) -> Examples:
    """A classifier's `Examples`. If its metadata tells of a table, rows are read as those of that table were."""
    if (reader := _row_reader(metadata)) is None:
        return Examples(inputs, labels, sequences=False, **beside)
    rows = reader.rows(inputs) if is_frame(inputs) else inputs
    return Examples(rows, labels, sequences=False, convert=reader.example, **beside)


def _row_reader(metadata: Mapping[str, Any]) -> RowReader | None:
    schema = Schema.from_metadata(metadata)
    return RowReader(schema) if schema is not None and schema.kinds else None


def detailed_scores(model: Trained, report: Report) -> dict[str, Any]:
    """The macro scores, and the scores of each label and each type of span, by name."""
    code = model.code
    by_label = {
        code.label_of(name) if isinstance(code, Classes) else name: row for name, row in report.by_label.items()
    }
    tables = {"by_label": by_label, "by_type": report.by_type} if report.scheme else {"by_label": by_label}
    return report.macro() | {name: {key: row.as_dict() for key, row in rows.items()} for name, rows in tables.items()}


class Classifying(ABC):
    """Gives each example one label. An example is a text, a tuple of columns, or a dict or list of features.

    A model that was trained on a table also takes a data frame, or rows as the `csv` module gives them.
    """

    metadata: dict[str, Any]

    @property
    @abstractmethod
    def parts(self) -> Trained:
        """The trained model."""

    @property
    def labels(self) -> list[Label]:
        """The labels that can be predicted, in the order in which training met them."""
        return list(self.parts.code.labels)

    def predict(self, inputs: Iterable[Any], *, candidates: Candidates | None = None) -> list[Label]:
        """The most probable label of each example, among its `candidates` if those are given."""
        return list(self.predict_stream(inputs, candidates=candidates))

    def predict_stream(self, inputs: Iterable[Any], *, candidates: Candidates | None = None) -> Iterator[Label]:
        """Like `predict`, but reading and answering a chunk at a time, in constant memory."""
        parts, chunks = self.parts, self._prepare_all(inputs, candidates)
        return chain.from_iterable(best_labels(parts, each) for each in chunks)

    def predict_proba(self, inputs: Iterable[Any], *, candidates: Candidates | None = None) -> list[dict[Label, float]]:
        """For each example, the probability of each label, or of each of its candidates."""
        found: list[dict[Label, float]] = []
        for prepared in self._prepare_all(inputs, candidates):
            choices = cast(Classes, self.parts.code).choices(prepared.chunk)
            rows = map(zip, choices, self.parts.posterior(prepared).marginals().tolist())
            found += map(dict, rows if prepared.allowed is None else map(compress, rows, prepared.allowed.tolist()))
        return found

    def predict_nbest(
        self, inputs: Iterable[Any], k: int, *, candidates: Candidates | None = None
    ) -> list[list[tuple[Label, float]]]:
        """For each example, its `k` most probable labels with their probabilities, best first."""
        check_nbest(k)
        rows = self.predict_proba(inputs, candidates=candidates)
        return [sorted(row.items(), key=lambda entry: -entry[1])[:k] for row in rows]

    def most_uncertain(self, inputs: Iterable[Any], k: int, *, candidates: Candidates | None = None) -> list[Uncertain]:
        """The `k` examples whose predicted label is least probable: those to annotate next.

        The inputs may be a stream of any length.
        """
        if is_frame(inputs) and (reader := _row_reader(self.metadata)) is not None:
            inputs = reader.rows(inputs)
        check_list("inputs", inputs, "a list of examples")
        given, again = tee(inputs)
        examples = class_examples(self.metadata, again, labelled=False, allowed=candidates)
        return most_uncertain(self.parts, zip(given, examples, strict=True), k)

    def evaluate(
        self,
        inputs: Iterable[Any],
        labels: Iterable[Label] | None = None,
        *,
        candidates: Candidates | None = None,
        details: bool = False,
    ) -> dict[str, Any]:
        """The `accuracy`, from 0 to 1.

        With `details`, also `macro_precision`, `macro_recall`, `macro_f1`, and `by_label`, with each label's scores.
        """
        parts = self.parts
        chunks = prepare_all(parts, class_examples(self.metadata, inputs, labels, allowed=candidates))
        report = score(parts, chunks, scheme=None)
        return main_scores(parts, report) | (detailed_scores(parts, report) if details else {})

    def _prepare_all(self, inputs: Iterable[Any], candidates: Candidates | None) -> Iterator[Prepared]:
        return prepare_all(self.parts, class_examples(self.metadata, inputs, labelled=False, allowed=candidates))
