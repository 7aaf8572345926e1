"""scikit-learn's metrics over the tokens of label sequences. Further keywords go to the metric of the same name.

Sequences that do not line up are an error, even if their lengths add up alike.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from sklearn import metrics

from torchlinear.compat.sklearn_crfsuite.utils import flatten
from torchlinear.text.streams import as_sentence, check_list, side_by_side

__all__ = [
    "flat_accuracy_score",
    "flat_classification_report",
    "flat_f1_score",
    "flat_fbeta_score",
    "flat_precision_score",
    "flat_recall_score",
    "sequence_accuracy_score",
]

Labels = Iterable[Iterable[Any]]


def flat_accuracy_score(y_true: Labels, y_pred: Labels) -> float:
    """The share of tokens whose label is right."""
    return float(metrics.accuracy_score(*_tokens(y_true, y_pred)))


def flat_precision_score(y_true: Labels, y_pred: Labels, **kwargs: Any) -> Any:
    """Precision over tokens."""
    return metrics.precision_score(*_tokens(y_true, y_pred), **kwargs)


def flat_recall_score(y_true: Labels, y_pred: Labels, **kwargs: Any) -> Any:
    """Recall over tokens."""
    return metrics.recall_score(*_tokens(y_true, y_pred), **kwargs)


def flat_f1_score(y_true: Labels, y_pred: Labels, **kwargs: Any) -> Any:
    """F1 over tokens. For F1 over whole spans, see `torchlinear.estimators.span_f1_score`."""
    return metrics.f1_score(*_tokens(y_true, y_pred), **kwargs)


def flat_fbeta_score(y_true: Labels, y_pred: Labels, beta: float, **kwargs: Any) -> Any:
    """The F score over tokens in which recall weighs `beta` times as much as precision."""
    return metrics.fbeta_score(*_tokens(y_true, y_pred), beta=beta, **kwargs)


def flat_classification_report(
    y_true: Labels, y_pred: Labels, labels: Sequence[Any] | None = None, **kwargs: Any
) -> Any:
    """A table of each label's precision, recall and F1 over tokens."""
    return metrics.classification_report(*_tokens(y_true, y_pred), labels=labels, **kwargs)


def sequence_accuracy_score(y_true: Labels, y_pred: Labels) -> float:
    """The share of sequences in which every label is right; 0 if there are none."""
    pairs = _pairs(y_true, y_pred)
    return sum(gold == predicted for gold, predicted in pairs) / max(1, len(pairs))


def _tokens(y_true: Labels, y_pred: Labels) -> tuple[list[Any], list[Any]]:
    pairs = _pairs(y_true, y_pred)
    return flatten(gold for gold, _ in pairs), flatten(predicted for _, predicted in pairs)


def _pairs(y_true: Labels, y_pred: Labels) -> list[tuple[list[Any], list[Any]]]:
    lists = {"y_true": y_true, "y_pred": y_pred}
    for name, labels in lists.items():
        check_list(name, labels, "a list of label sequences")
    pairs = []
    for number, sequences in enumerate(side_by_side(lists)):
        gold, predicted = (list(as_sentence(sequence)) for sequence in sequences)
        if len(gold) != len(predicted):
            raise ValueError(f"sequence {number} has {len(gold)} labels in y_true and {len(predicted)} in y_pred")
        pairs.append((gold, predicted))
    return pairs
