"""scikit-learn estimators: a classifier of matrices, and taggers of sentences. N examples, F features, K classes."""

import copy
import math
import signal
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar, Self, cast

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import nn

try:
    from scipy import sparse, special
    from sklearn.base import BaseEstimator, ClassifierMixin
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.metrics import make_scorer
    from sklearn.utils import check_array, check_random_state, compute_sample_weight
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, validate_data
except ModuleNotFoundError as error:
    raise ImportError("torchlinear.estimators needs scikit-learn: install torchlinear's `sklearn` extra") from error

from torchlinear.models.log_linear import LogLinear
from torchlinear.models.sparse import SparseFeatures, SparseLinear
from torchlinear.pipeline.tagger import Tagger
from torchlinear.runtime.tagging import Pinned, Sentences
from torchlinear.store.options import Options
from torchlinear.text.features import FeatureSpec
from torchlinear.text.metrics import evaluate
from torchlinear.training.result import Result
from torchlinear.training.solvers.base import Solver
from torchlinear.training.solvers.lbfgs import LBFGS
from torchlinear.training.trainer import Trainer

__all__ = ["CRFTagger", "LogLinearClassifier", "MEMMTagger", "span_f1_score", "span_f1_scorer"]

Array = NDArray[Any]
Labels = Iterable[Sequence[str]]

_CHUNK_SCORES = 1 << 22


class LogLinearClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """Multinomial logistic regression on dense or sparse matrices: minimises summed NLL + l1 * |w|_1 + l2 * |w|^2.

    `LogisticRegression(C=C)` has the same optimum as `l2 = 1 / (2 * C)`, or with two classes as `l2 = 1 / C`. Training
    is in float32 if X is, and otherwise in float64.

    Args:
        l1, l2: the strengths of the penalty, which spares the intercept. By default 0 and 0.5.
        fit_intercept: whether each class has an intercept.
        class_weight: None, "balanced", or a dict from class to the weight of its examples.
        solver: any `Solver`. Not given: `LBFGS(tolerance=tol)`.
        tol: how near to the optimum, as a share of the objective, the default solver goes.
        max_iter: the most iterations. Not given: the solver's own limit.
        warm_start: make `fit` start from the present coefficients.
        random_state: seeds a solver that shuffles.
        device: where to train.

    Attributes:
        classes_: [K].
        coef_: [K,F], with two rows for two classes.
        intercept_: [K], with mean 0.
        n_iter_: the iterations that training took.
    """

    def __init__(
        self,
        *,
        l1: float | None = None,
        l2: float | None = None,
        fit_intercept: bool = True,
        class_weight: str | dict[Any, float] | None = None,
        solver: Solver | None = None,
        tol: float = 1e-6,
        max_iter: int | None = None,
        warm_start: bool = False,
        random_state: Any = 0,
        device: str = "cpu",
    ) -> None:
        self.l1, self.l2, self.fit_intercept, self.class_weight = l1, l2, fit_intercept, class_weight
        self.solver, self.tol, self.max_iter, self.warm_start = solver, tol, max_iter, warm_start
        self.random_state, self.device = random_state, device

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def fit(self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Train on X [N,F] and y [N]. An example with a `sample_weight` of 2 counts twice."""
        trainer = _trainer(self).with_defaults(solver=LBFGS(tolerance=self.tol), l2=0.5)
        X, y = validate_data(self, X, y, accept_sparse="csr", dtype=[np.float64, np.float32])
        check_classification_targets(y)
        classes, labels = np.unique(np.asarray(y), return_inverse=True)
        if len(classes) < 2:
            raise ValueError(f"y must have at least two classes, but it has only one class, {classes[0]!r}")
        weights = self._weights(np.asarray(y), sample_weight)
        encoder = self._encoder(X, classes)
        assert trainer.solver is not None
        batches = list(_batches(X, labels, weights, len(classes), trainer.solver.batch_size, trainer.seed))
        result = trainer.fit(LogLinear(len(classes), encoder=encoder).to(self.device), batches)
        weight = encoder.weight.numpy(force=True)
        self.classes_, self.n_iter_ = classes, result.iterations
        self.coef_ = weight.T if sparse.issparse(X) else weight
        intercept = np.zeros(len(classes), X.dtype) if encoder.bias is None else encoder.bias.numpy(force=True)
        # Adding one number to all intercepts changes nothing, so training leaves their mean to chance.
        self.intercept_ = intercept - intercept.mean()
        _report(result)
        return self

    def decision_function(self, X: Any) -> Array:
        """The scores [N,K]; for two classes the log-odds [N] of the second."""
        scores = self._scores(X)
        return scores[:, 1] - scores[:, 0] if scores.shape[1] == 2 else scores

    def predict(self, X: Any) -> Array:
        """The most probable class [N]."""
        best = self._scores(X).argmax(1)
        return np.asarray(self.classes_[best])

    def predict_proba(self, X: Any) -> Array:
        """The probability [N,K] of each of `classes_`."""
        return np.asarray(special.softmax(self._scores(X), axis=1))

    def predict_log_proba(self, X: Any) -> Array:
        """The logarithm of `predict_proba`, which does not underflow."""
        return np.asarray(special.log_softmax(self._scores(X), axis=1))

    def _scores(self, X: Any) -> Array:
        check_is_fitted(self, "coef_")
        return np.asarray(validate_data(self, X, accept_sparse="csr", reset=False) @ self.coef_.T + self.intercept_)

    def _weights(self, y: Array, sample_weight: ArrayLike | None) -> Array | None:
        if sample_weight is None and self.class_weight is None:
            return None
        weights = np.ones(len(y))
        if sample_weight is not None:
            weights = check_array(sample_weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
            if weights.shape != y.shape or (weights < 0).any() or not weights.any():
                raise ValueError(
                    f"sample_weight must be {len(y)} weights that are not negative and not all zero, "
                    f"got shape {weights.shape} with the least {weights.min()} and the greatest {weights.max()}"
                )
        if self.class_weight is not None:
            labels = np.unique(y, return_inverse=True)[1]
            counted = np.bincount(labels, weights)
            if self.class_weight == "balanced":
                factors = (counted.sum() / np.count_nonzero(counted) / np.where(counted > 0, counted, 1))[labels]
            else:
                factors = compute_sample_weight(self.class_weight, y)
            weights = weights * factors
        return weights

    @torch.no_grad()
    def _encoder(self, X: Any, classes: Array) -> SparseLinear | nn.Linear:
        sizes, bias = (X.shape[1], len(classes)), bool(self.fit_intercept)
        encoder: Any = (
            SparseLinear(*sizes, bias=bias) if sparse.issparse(X) else nn.utils.skip_init(nn.Linear, *sizes, bias)
        )
        encoder.to(torch.float32 if X.dtype == np.float32 else torch.float64)
        for parameter in encoder.parameters():
            parameter.zero_()
        if self.warm_start and hasattr(self, "coef_"):
            if self.coef_.shape != sizes[::-1] or not np.array_equal(self.classes_, classes):
                raise ValueError("warm_start needs the same features and classes as the last fit")
            encoder.weight.copy_(torch.tensor(self.coef_.T if sparse.issparse(X) else self.coef_))
            if bias:
                encoder.bias.copy_(torch.tensor(self.intercept_))
        return cast(SparseLinear | nn.Linear, encoder)


class _SequenceEstimator(BaseEstimator):  # type: ignore[misc]
    _kind: ClassVar[str]

    def __init__(
        self,
        *,
        features: FeatureSpec = "auto",
        order: int | None = None,
        pairs: str | None = None,
        min_count: int | None = None,
        boundaries: bool = True,
        scheme: str | None = None,
        constraints: bool | None = None,
        gazetteers: Any = None,
        l1: float | None = None,
        l2: float | None = None,
        solver: Solver | None = None,
        max_iter: int | None = None,
        warm_start: bool = False,
        random_state: Any = 0,
        device: str = "cpu",
    ) -> None:
        self.features, self.order, self.pairs, self.min_count = features, order, pairs, min_count
        self.boundaries, self.scheme, self.constraints, self.gazetteers = boundaries, scheme, constraints, gazetteers
        self.l1, self.l2, self.solver, self.max_iter = l1, l2, solver, max_iter
        self.warm_start, self.random_state, self.device = warm_start, random_state, device

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.target_tags.required = False, True
        return tags

    def fit(self, X: Sentences, y: Labels, sample_weight: Iterable[float] | None = None) -> Self:
        """Train on sentences and their labels. A sentence with a `sample_weight` of 2 counts twice."""
        names = ("order", "pairs", "min_count", "boundaries", "scheme", "constraints")
        options = {name: getattr(self, name) for name in names}
        tagger = Tagger(self._kind, features=self.features, gazetteers=self.gazetteers, device=self.device, **options)
        asked = tagger.options  # Training fills in those that depend on the data.
        if self.warm_start and hasattr(self, "tagger_"):
            if changed := [name for name in names if getattr(asked, name) != getattr(self._asked, name)]:
                raise ValueError(f"warm_start keeps the trained model, so {changed[0]} cannot change")
            tagger = copy.copy(self.tagger_).to(self.device)
        trainer = _trainer(self)
        self.tagger_: Tagger = tagger.fit(X, y, trainer=trainer, weights=sample_weight, warm_start=True)
        assert tagger.result is not None
        self._asked: Options = asked
        self.classes_, self.n_iter_ = tagger.labels, tagger.result.iterations
        _report(tagger.result)
        return self

    def predict(self, X: Sentences, *, pinned: Pinned | None = None) -> list[list[str]]:
        """The most probable labels of each sentence. `pinned` fixes some of them, as in `Tagger.predict`."""
        check_is_fitted(self)
        return self.tagger_.predict(X, pinned=pinned)

    def predict_marginals(self, X: Sentences, *, pinned: Pinned | None = None) -> list[list[dict[str, float]]]:
        """For each token, the probability of each label."""
        check_is_fitted(self)
        return self.tagger_.predict_marginals(X, pinned=pinned)

    def score(self, X: Sentences, y: Labels) -> float:
        """The share of tokens that get their label in `y`. For spans, pass `scoring=span_f1_scorer` to a search."""
        return evaluate(y, self.predict(X), scheme=None).accuracy


class CRFTagger(_SequenceEstimator):
    """A linear-chain CRF: X is a list of sentences, of words, tuples of columns or feature dicts; y their labels.

    `features` to `gazetteers`, and `device`, are the arguments of `Tagger`. `l1`, `l2`, `solver` and `max_iter` are
    those of `Trainer`, and `random_state` its seed. With `warm_start`, `fit` goes on from the trained model, with the
    features and gazetteers that it has.

    Attributes:
        tagger_: the trained `Tagger`, for entities, n-best paths, explanations and saving.
        classes_: the labels.
        n_iter_: the iterations that training took.
    """

    _kind = "crf"


class MEMMTagger(_SequenceEstimator):
    """A maximum-entropy Markov model, with the arguments, methods and attributes of `CRFTagger`."""

    _kind = "memm"


def span_f1_score(y_true: Labels, y_pred: Labels, *, scheme: str = "auto", strict: bool = False) -> float:
    """F1 over whole spans, read as conlleval reads them; with `strict`, those that break the scheme are not spans."""
    report = evaluate(y_true, y_pred, scheme=scheme, strict=strict)
    if report.f1 is None and set(report.by_label) != {"O"}:
        raise ValueError(f"span F1 needs span labels such as B-PER, got {list(report.by_label)[:5]}; use accuracy")
    return report.f1 or 0.0


span_f1_scorer = make_scorer(span_f1_score)
"""`span_f1_score`, ready for the `scoring` argument of scikit-learn's searches."""


def _trainer(estimator: LogLinearClassifier | _SequenceEstimator) -> Trainer:
    seed = estimator.random_state
    seed = seed if isinstance(seed, int | np.integer) else check_random_state(seed).randint(2**31 - 1)
    options = {"l1": estimator.l1, "l2": estimator.l2, "max_iter": estimator.max_iter, "seed": int(seed)}
    return Trainer(estimator.solver, **options, run_dir=None, progress=False, distributed=False)  # type: ignore[arg-type]


def _report(result: Result) -> None:
    if result.signal is not None:
        # The Trainer ends normally on a signal, after which a search would go on to its next fit.
        signal.raise_signal(result.signal)
    if result.stop_reason == "max_iter" and "gradient_norm" in result.history[-1]:
        message = f"training stopped after {result.iterations} iterations, short of the optimum; raise max_iter"
        warnings.warn(message, ConvergenceWarning, stacklevel=3)


def _batches(
    X: Any, labels: Array, weights: Array | None, num_classes: int, size: int | None, seed: int
) -> Iterator[tuple[Any, ...]]:
    count = len(labels)
    order = None if size is None else np.random.default_rng(seed).permutation(count)
    step = size or math.ceil(count / math.ceil(count * num_classes / _CHUNK_SCORES))
    for start in range(0, count, step):
        rows = slice(start, start + step) if order is None else order[start : start + step]
        part = X[rows]
        if sparse.issparse(part):
            inputs: Any = SparseFeatures(part.indptr, part.indices, part.data, num_attributes=X.shape[1])
        else:
            inputs = torch.from_numpy(np.require(part, requirements=["C", "W"]))
        yield inputs, torch.tensor(labels[rows]), None, None if weights is None else torch.tensor(weights[rows])
