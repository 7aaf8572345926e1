"""sklearn-crfsuite's `CRF`, as a translation onto `Tagger` and `Trainer`."""

import copy
import os
import time
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, Self

from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError

from torchlinear.compat.pycrfsuite import training
from torchlinear.compat.pycrfsuite.training_log import TrainingLog
from torchlinear.compat.sklearn_crfsuite.metrics import flat_accuracy_score
from torchlinear.compat.sklearn_crfsuite.tagger import CRFsuiteTagger, load_tagger
from torchlinear.pipeline.tagger import Tagger
from torchlinear.runtime.tagging import Pinned, Sentences
from torchlinear.text.files import check_writable
from torchlinear.text.streams import check_list

__all__ = ["CRF"]


class CRF(BaseEstimator):  # type: ignore[misc]
    """A linear-chain CRF over feature dicts, with sklearn-crfsuite's arguments, methods and attributes.

    It has CRFsuite's objective, summed NLL + c1 * |w|_1 + c2 * |w|^2, and its choice of weights. An argument left at
    None takes CRFsuite's default, and one that the algorithm lacks is refused by `fit`.

    Args:
        algorithm: "lbfgs" (the default), "l2sgd", "ap" (averaged perceptron), "pa" (passive-aggressive) or "arow".
        min_freq: a pair gets a weight only if its values sum to at least this in training. The default, 0, drops the
            pairs whose sum is negative: for signed values such as embeddings, pass `-math.inf`.
        all_possible_states, all_possible_transitions: also give a weight to the pairs of attribute and label, or of
            labels, that training never shows.
        c1, c2: the strengths of the penalty, 0 and 1 by default.
        max_iterations: by default no limit for "lbfgs", 1000 for "l2sgd" and 100 for the others.
        num_memories, period, delta: the memory of L-BFGS, and how small a gain stops it or "l2sgd".
        epsilon: stop when the gradient ("lbfgs") or the mean loss ("ap", "pa", "arow") is this small.
        linesearch, max_linesearch: accepted; `LBFGS` has one line search, and reaches the same optimum.
        calibration_eta, calibration_rate, calibration_samples, calibration_candidates, calibration_max_trials:
            `rate`, `factor`, `samples`, `candidates` and `trials` of `L2SGD`.
        pa_type, c, error_sensitive, averaging: the options of `PassiveAggressive`.
        variance, gamma: the options of `AROW`.
        verbose: print a line for each iteration.
        model_filename: where `fit` saves the model, in this library's format. Without `fit`, the model to use: such
            a file, or one of CRFsuite's.
        keep_tempfiles, trainer_cls: accepted; there are no temporary files, and no trainer of python-crfsuite's.
        warm_start: make `fit` go on from the present model, which may gain attributes and labels.
        device: where to train and predict.
    """

    training_log_: TrainingLog | None = None
    _tagger: CRFsuiteTagger | None = None

    def __init__(
        self,
        algorithm: str | None = None,
        min_freq: float | None = None,
        all_possible_states: bool | None = None,
        all_possible_transitions: bool | None = None,
        c1: float | None = None,
        c2: float | None = None,
        max_iterations: int | None = None,
        num_memories: int | None = None,
        epsilon: float | None = None,
        period: int | None = None,
        delta: float | None = None,
        linesearch: str | None = None,
        max_linesearch: int | None = None,
        calibration_eta: float | None = None,
        calibration_rate: float | None = None,
        calibration_samples: int | None = None,
        calibration_candidates: int | None = None,
        calibration_max_trials: int | None = None,
        pa_type: int | None = None,
        c: float | None = None,
        error_sensitive: bool | None = None,
        averaging: bool | None = None,
        variance: float | None = None,
        gamma: float | None = None,
        verbose: bool = False,
        model_filename: str | os.PathLike[str] | None = None,
        keep_tempfiles: bool = False,
        trainer_cls: type | None = None,
        *,
        warm_start: bool = False,
        device: str = "cpu",
    ) -> None:
        self.algorithm, self.max_iterations, self.c1, self.c2 = algorithm, max_iterations, c1, c2
        self.min_freq = min_freq
        self.all_possible_states, self.all_possible_transitions = all_possible_states, all_possible_transitions
        self.num_memories, self.epsilon, self.period, self.delta = num_memories, epsilon, period, delta
        self.linesearch, self.max_linesearch = linesearch, max_linesearch
        self.calibration_eta, self.calibration_rate = calibration_eta, calibration_rate
        self.calibration_samples, self.calibration_candidates = calibration_samples, calibration_candidates
        self.calibration_max_trials = calibration_max_trials
        self.pa_type, self.c, self.error_sensitive, self.averaging = pa_type, c, error_sensitive, averaging
        self.variance, self.gamma = variance, gamma
        self.verbose, self.model_filename = verbose, model_filename
        self.keep_tempfiles, self.trainer_cls = keep_tempfiles, trainer_cls
        self.warm_start, self.device = warm_start, device

    def fit(
        self,
        X: Sentences,
        y: Iterable[Sequence[str]],
        X_dev: Sentences | None = None,
        y_dev: Iterable[Sequence[str]] | None = None,
        *,
        sample_weight: Iterable[float] | None = None,
    ) -> Self:
        """Train on sequences of feature dicts and their labels. Each argument is read once, so generators will do.

        Held-out data is scored into `training_log_` at each iteration, and does not change the result. A sequence
        with a `sample_weight` of 2 counts twice.
        """
        if (X_dev is None) != (y_dev is None):
            raise ValueError("held-out data needs both X_dev and y_dev; pass both or neither")
        check_list("y", y, "a list of label sequences")
        if self.trainer_cls is not None:
            warnings.warn("trainer_cls is not used; see verbose and training_log_", stacklevel=2)
        if self.model_filename is not None:
            check_writable(self.model_filename)
        tagger, log = self._tagger_to_train(), TrainingLog(self.verbose)
        dev = None if X_dev is None or y_dev is None else (X_dev, y_dev)
        training.train(tagger, X, y, self.get_params(deep=False), log, dev=dev, weights=sample_weight)
        self._tagger, self.training_log_ = CRFsuiteTagger(tagger), log
        training.raise_signal(tagger)
        if self.model_filename is not None:
            before = time.perf_counter()
            tagger.save(self.model_filename)
            log.storing_seconds = time.perf_counter() - before
        return self

    def predict(self, X: Sentences, *, pinned: Pinned | None = None) -> list[list[str]]:
        """The most probable labels of each sequence. `pinned` fixes some of them, as in `Tagger.predict`."""
        return self.to_tagger().predict(training.sequences(X), pinned=pinned)

    def predict_single(self, xseq: Sequence[Any]) -> list[str]:
        """The most probable labels of one sequence."""
        return self._fitted().tag(xseq)

    def predict_marginals(self, X: Sentences, *, pinned: Pinned | None = None) -> list[list[dict[str, float]]]:
        """For each token of each sequence, the probability of each label."""
        return self.to_tagger().predict_marginals(training.sequences(X), pinned=pinned)

    def predict_marginals_single(self, xseq: Sequence[Any]) -> list[dict[str, float]]:
        """For each token of one sequence, the probability of each label."""
        self._fitted().set(xseq)
        return self.predict_marginals([xseq])[0]

    def predict_nbest(
        self, X: Sentences, k: int, *, pinned: Pinned | None = None
    ) -> list[list[tuple[list[str], float]]]:
        """For each sequence, its `k` most probable label sequences, each with its probability."""
        return self.to_tagger().predict_nbest(training.sequences(X), k, pinned=pinned)

    def score(self, X: Sentences, y: Iterable[Sequence[str]]) -> float:
        """The share of tokens that get their label in `y`."""
        return flat_accuracy_score(y, self.predict(X))

    def to_tagger(self) -> Tagger:
        """The `torchlinear.Tagger` inside, for entities, explanations, saving and the torch model."""
        return self._fitted().tagger

    @property
    def tagger_(self) -> CRFsuiteTagger | None:
        """The model behind the calls of python-crfsuite's `Tagger`. Like the attributes below, None before `fit`."""
        if self._tagger is None and self.model_filename is not None and os.path.exists(self.model_filename):
            self._tagger = CRFsuiteTagger(load_tagger(self.model_filename, self.device))
        return self._tagger

    @property
    def classes_(self) -> list[str] | None:
        """The labels, in the order in which training met them."""
        return None if self.tagger_ is None else self.tagger_.labels()

    @property
    def size_(self) -> int | None:
        """The size of the saved model in bytes."""
        return None if self.tagger_ is None else int(self.tagger_.info().header["size"])

    @property
    def attributes_(self) -> list[str] | None:
        """The attributes that have a weight other than 0."""
        return None if self.tagger_ is None else list(self.tagger_.info().attributes)

    @property
    def num_attributes_(self) -> int | None:
        """The length of `attributes_`."""
        return None if self.tagger_ is None else len(self.tagger_.info().attributes)

    @property
    def state_features_(self) -> dict[tuple[str, str], float] | None:
        """The weights that are not 0, by (attribute, label)."""
        return None if self.tagger_ is None else self.tagger_.info().state_features

    @property
    def transition_features_(self) -> dict[tuple[str, ...], float] | None:
        """The weights that are not 0, by (previous label, label)."""
        return None if self.tagger_ is None else self.tagger_.info().transitions

    def __sklearn_is_fitted__(self) -> bool:
        return self.tagger_ is not None

    def _fitted(self) -> CRFsuiteTagger:
        if (tagger := self.tagger_) is not None:
            return tagger
        if self.model_filename is not None:
            raise FileNotFoundError(
                f"there is no model at {os.fspath(self.model_filename)}; check the path, or call fit"
            )
        raise NotFittedError("this CRF is not trained; call fit, or give the model_filename of a saved model")

    def _tagger_to_train(self) -> Tagger:
        tagger = training.new_tagger(self.get_params(deep=False), self.device)
        if not self.warm_start or self.tagger_ is None:
            return tagger
        trained = copy.copy(self.tagger_.tagger).to(self.device)
        chosen = (self.min_freq, self.all_possible_states, self.all_possible_transitions)
        names = ("min_freq", "all_possible_states", "all_possible_transitions")
        for name, given, new, old in zip(names, chosen, _pair_rules(tagger), _pair_rules(trained)):
            if given is not None and new != old:
                raise ValueError(f"warm_start keeps the model's choice of weights, so {name} cannot become {given!r}")
        return trained


def _pair_rules(tagger: Tagger) -> tuple[object, ...]:
    options = tagger.options
    return options.min_pair_count, options.pairs, options.transition_pairs or options.pairs
