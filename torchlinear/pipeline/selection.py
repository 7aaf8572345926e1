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
from torchlinear.pipeline.tagger import Tagger
from torchlinear.runtime.prediction import evaluate
from torchlinear.text.examples import Example
from torchlinear.text.streams import Examples
from torchlinear.training.trainer import Trainer

__all__ = ["SearchResult", "cross_validate", "search"]

_Examples = list[Example]


@dataclass(frozen=True)
class SearchResult:
    """The best `l1` and `l2`, by `metric` ("f1" for span labels, else "accuracy").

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
) -> list[dict[str, Any]]:
    """What `evaluate` gives on each fold, for a copy of `estimator` trained on the others.

    The data is shuffled by `seed`, and a classifier's labels are spread evenly. `weights` count in training only.
    With a `cache_dir`, a frozen encoder runs once and not once a fold.
    """
    items = _read(estimator, inputs, labels, weights)
    splits = _folds(estimator, items, folds, seed)
    return [next(_runs(estimator, train, test, trainer, [{}], cache_dir))[0] for train, test in splits]


def search(
    estimator: Tagger | Classifier,
    inputs: Iterable[Any],
    labels: Iterable[Any] | None = None,
    *,
    l1: Sequence[float] = (0.0,),
    l2: Sequence[float] = (0.01, 0.1, 1.0),
    folds: int = 5,
    dev: tuple[Iterable[Any], Iterable[Any] | None] | None = None,
    trainer: Trainer | None = None,
    weights: Iterable[float] | None = None,
    seed: int = 0,
    cache_dir: fitting.Folder | None = None,
) -> SearchResult:
    """Score every pair of `l1` and `l2` on `dev`, or by cross-validation. `estimator` itself is not trained."""
    grid = [{"l1": a, "l2": b} for a, b in product(_strengths("l1", l1), _strengths("l2", l2))]
    items = _read(estimator, inputs, labels, weights)
    splits = _folds(estimator, items, folds, seed) if dev is None else [(items, _read(estimator, *dev, None))]
    by_fold = [[a | b for a, b in _runs(estimator, train, test, trainer, grid, cache_dir)] for train, test in splits]
    rows = [point | _means(scores) for point, scores in zip(grid, zip(*by_fold))]
    metric = "f1" if all("f1" in row for row in rows) else "accuracy"
    best = max(rows, key=lambda row: row[metric])
    return SearchResult(best["l1"], best["l2"], metric, rows)


def _strengths(name: str, values: Iterable[float]) -> list[float]:
    if not isinstance(values, Iterable) or not (listed := list(values)):
        raise ValueError(f"{name} must be a list of one or more strengths to try, got {values!r}")
    for value in listed:
        Trainer().replace(**{name: value})  # Checks it before any training.
    return sorted(set(map(float, listed)), reverse=True)


def _read(
    estimator: Tagger | Classifier, inputs: Iterable[Any], labels: Iterable[Any] | None, weights: Iterable[float] | None
) -> _Examples:
    return list(Examples(inputs, labels, sequences=estimator.options.sequences, weights=weights))


def _folds(
    estimator: Tagger | Classifier, items: _Examples, folds: int, seed: int
) -> Iterator[tuple[_Examples, _Examples]]:
    if not isinstance(folds, int) or not 2 <= folds <= len(items):
        raise ValueError(f"folds must be from 2 to the {len(items)} sentences or examples, got {folds!r}")
    order = np.random.default_rng(seed).permutation(len(items)).tolist()
    if isinstance(estimator, Classifier):
        order.sort(key=lambda at: items[at].label)
    for fold in range(folds):
        held = set(order[fold::folds])
        yield [item for at, item in enumerate(items) if at not in held], [items[at] for at in sorted(held)]


def _runs(
    estimator: Tagger | Classifier,
    train: _Examples,
    test: _Examples,
    trainer: Trainer | None,
    grid: list[dict[str, float]],
    cache_dir: fitting.Folder | None,
) -> Iterator[tuple[dict[str, Any], dict[str, float]]]:
    """For each change to the trainer in turn, the scores on `test` and the size of the run."""
    quiet = kind_of(estimator.options).complete(trainer or Trainer()).replace(run_dir=None, resume=False)
    examples = Examples(train, sequences=estimator.options.sequences)
    problem = fitting.set_up(estimator._options, examples, quiet, estimator.device, cache_dir)
    chunks = fitting.prepare_held_out(problem, quiet, test)
    # A network has many optima, so a run that started from another's weights would say little about its own penalty.
    initial = copy.deepcopy(problem.parts.model.state_dict()) if grid[1:] and estimator.options.trains_network else None
    for changes in grid:
        if initial is not None:
            problem.parts.model.load_state_dict(initial)
        result = fitting.train(problem, quiet.replace(**changes))
        if result.signal == signal.SIGINT:
            raise KeyboardInterrupt
        if result.signal is not None:
            raise SystemExit(128 + result.signal)
        size: dict[str, float] = {
            "iterations": result.iterations,
            "nonzero_weights": sizes(problem.parts)["nonzero_weights"],
        }
        yield evaluate(problem.parts, chunks), size


def _means(scores: Sequence[dict[str, Any]]) -> dict[str, float]:
    columns = {name: [row.get(name) for row in scores] for row in scores for name in row}
    numbers = {name: [v for v in values if isinstance(v, int | float)] for name, values in columns.items()}
    return {name: fmean(values) for name, values in numbers.items() if values}
