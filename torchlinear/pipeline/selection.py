"""Cross-validation, and the search for l1 and l2.

A search encodes each fold once and goes from the strongest penalty to the weakest, each run starting from the weights
of the one before (Friedman, Hastie and Tibshirani 2010, "Regularization paths for generalized linear models").
"""

import copy
import signal
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from statistics import fmean
from typing import Any

import numpy as np

from torchlinear.pipeline import fitting
from torchlinear.pipeline.classifier import Classifier
from torchlinear.pipeline.inspection import sizes
from torchlinear.pipeline.kinds import kind_of
from torchlinear.pipeline.parts import Parts
from torchlinear.pipeline.tagger import Tagger
from torchlinear.runtime.classifying import detailed_scores
from torchlinear.runtime.prediction import Prepared, main_scores, score
from torchlinear.text.examples import Example
from torchlinear.text.metrics import check_metric
from torchlinear.text.streams import Examples
from torchlinear.training.result import Result
from torchlinear.training.trainer import Trainer

__all__ = ["SearchResult", "cross_validate", "search"]


@dataclass(frozen=True)
class SearchResult:
    """The best `l1` and `l2`, by `metric`: unless it was named, "f1" for span labels and else "accuracy".

    `rows` has a dict for each pair tried: `l1`, `l2`, and the means over the folds of the scores, of `iterations`
    and of `nonzero_weights`. Of equally good pairs, the one with the strongest penalty is chosen.
    """

    l1: float
    l2: float
    metric: str
    rows: list[dict[str, float]]


def cross_validate(
    estimator: Tagger | Classifier,
    inputs: Iterable[Any],
    labels: Iterable[Any] | None = None,
    *,
    folds: int = 5,
    trainer: Trainer | None = None,
    weights: Iterable[float] | None = None,
    seed: int = 0,
    cache_dir: fitting.Folder | None = None,
    details: bool = False,
) -> list[dict[str, Any]]:
    """What `evaluate` gives on each fold, for a copy of `estimator` trained on the others.

    The data is shuffled by `seed`, and a classifier's labels are spread evenly. `weights` count in training only.
    With a `cache_dir`, a frozen encoder runs once and not once a fold. `details` adds the macro scores, and those
    of each label and type.
    """
    data, found = Data(estimator, inputs, labels, weights), []
    for train, held in data.folds(folds, seed):
        [(parts, chunks, _)] = data.runs(train, held.values(), trainer, [{}], cache_dir)
        report = score(parts, chunks, scheme=parts.code.data_scheme)
        found.append(main_scores(parts, report) | (detailed_scores(parts, report) if details else {}))
    return found


def search(
    estimator: Tagger | Classifier,
    inputs: Iterable[Any],
    labels: Iterable[Any] | None = None,
    *,
    l1: Sequence[float] = (0.0,),
    l2: Sequence[float] = (0.01, 0.1, 1.0),
    folds: int = 5,
    dev: Iterable[Any] | None = None,
    trainer: Trainer | None = None,
    weights: Iterable[float] | None = None,
    seed: int = 0,
    cache_dir: fitting.Folder | None = None,
    metric: str | None = None,
) -> SearchResult:
    """Score every pair of `l1` and `l2` on `dev`, or by cross-validation. `estimator` itself is not trained.

    `metric` is the score to raise, such as "macro_f1", or "recall:PER" for one label or type of span.
    """
    if metric is not None:
        check_metric(metric)
    grid = [{"l1": a, "l2": b} for a, b in product(_strengths("l1", l1), _strengths("l2", l2))]
    data = Data(estimator, inputs, labels, weights)
    splits = data.folds(folds, seed) if dev is None else [(data.examples, dict(enumerate(data.read_dev(dev))))]
    by_fold = [
        [_row(*run, metric) for run in data.runs(train, held.values(), trainer, grid, cache_dir)]
        for train, held in splits
    ]
    rows = [point | _means(scores) for point, scores in zip(grid, zip(*by_fold))]
    metric = metric or ("f1" if all("f1" in row for row in rows) else "accuracy")
    if not all(metric in row for row in rows):
        raise ValueError(f"this data gives no {metric!r}; spans have f1 and f1:TYPE, and others macro_f1 and f1:LABEL")
    best = max(rows, key=lambda row: row[metric])
    return SearchResult(best["l1"], best["l2"], metric, rows)


def _strengths(name: str, values: Iterable[float]) -> list[float]:
    if not isinstance(values, Iterable) or not (listed := list(values)):
        raise ValueError(f"{name} must be a list of one or more strengths to try, got {values!r}")
    for value in listed:
        Trainer().replace(**{name: value})  # Checks it before any training.
    return sorted(set(map(float, listed)), reverse=True)


class Data:
    """Labelled data in memory, and runs of an estimator on parts of it. The estimator itself is not trained."""

    def __init__(
        self,
        estimator: Tagger | Classifier,
        inputs: Iterable[Any],
        labels: Iterable[Any] | None,
        weights: Iterable[float] | None,
    ) -> None:
        self._estimator = estimator._for_data(inputs, labels)
        self.examples = list(self._estimator._examples(inputs, labels, weights=weights))

    def read_dev(self, dev: Iterable[Any]) -> list[Example]:
        """Dev data as `fit` takes it: `(inputs, labels)`, or documents."""
        return self._estimator._read_dev(dev)

    def folds(self, count: int, seed: int) -> Iterator[tuple[list[Example], dict[int, Example]]]:
        """For each fold, the examples to train on, and by their numbers those that are held out."""
        items = self.examples
        if not isinstance(count, int) or not 2 <= count <= len(items):
            raise ValueError(f"folds must be from 2 to the {len(items)} sentences or examples, got {count!r}")
        order = np.random.default_rng(seed).permutation(len(items)).tolist()
        if isinstance(self._estimator, Classifier):
            order.sort(key=lambda at: str(items[at].label))
        for fold in range(count):
            held = {at: items[at] for at in sorted(order[fold::count])}
            yield [item for at, item in enumerate(items) if at not in held], held

    def runs(
        self,
        train: list[Example],
        test: Iterable[Example],
        trainer: Trainer | None,
        grid: list[dict[str, float]],
        cache_dir: fitting.Folder | None,
    ) -> Iterator[tuple[Parts, list[Prepared], Result]]:
        """For each change to the trainer in turn, the trained model, `test` encoded for it, and the run's result."""
        estimator = self._estimator
        quiet = kind_of(estimator.options).complete(trainer or Trainer()).replace(run_dir=None, resume=False)
        examples = Examples(train, sequences=estimator.options.sequences)
        problem = fitting.set_up(estimator._options, examples, quiet, estimator.device, cache_dir)
        chunks, model = fitting.prepare_held_out(problem, quiet, list(test)), problem.parts.model
        # A network has many optima, so a run from another's weights would say little about its own penalty.
        initial = copy.deepcopy(model.state_dict()) if grid[1:] and estimator.options.trains_network else None
        for changes in grid:
            if initial is not None:
                model.load_state_dict(initial)
            result = fitting.train(problem, quiet.replace(**changes))
            if result.signal == signal.SIGINT:
                raise KeyboardInterrupt
            if result.signal is not None:
                raise SystemExit(128 + result.signal)
            yield problem.parts, chunks, result


def _row(parts: Parts, chunks: list[Prepared], result: Result, metric: str | None) -> dict[str, Any]:
    report = score(parts, chunks, scheme=parts.code.data_scheme)
    row = main_scores(parts, report) | ({} if metric is None else {metric: report.named(metric)})
    return row | {"iterations": result.iterations, "nonzero_weights": sizes(parts)["nonzero_weights"]}


def _means(scores: Sequence[dict[str, Any]]) -> dict[str, float]:
    columns = {name: [row.get(name) for row in scores] for row in scores for name in row}
    numbers = {name: [v for v in values if isinstance(v, int | float)] for name, values in columns.items()}
    return {name: fmean(values) for name, values in numbers.items() if values}
