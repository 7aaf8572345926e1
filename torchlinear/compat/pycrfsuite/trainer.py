"""python-crfsuite's `Trainer`, which gathers sequences and parameters for `training`."""

import os
import time
import warnings
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from torchlinear.compat.pycrfsuite.items import ItemSequence
from torchlinear.compat.pycrfsuite.parameters import DEFAULTS, HELP, algorithm_name, keyword
from torchlinear.text.errors import InputError, InputTypeError, quote
from torchlinear.text.files import check_writable
from torchlinear.text.streams import check_list

if TYPE_CHECKING:
    from torchlinear.compat.pycrfsuite.training_log import TrainingLog


class CRFSuiteError(Exception):
    """For programs that catch it. It is never raised: bad input gives a ValueError or a TypeError with its cause."""


class BaseTrainer:
    """Trains a CRF with CRFsuite's objective and algorithms, and writes it as a binary CRFsuite file.

    Args:
        algorithm: "lbfgs" (the default), "l2sgd", "ap", "pa" or "arow".
        params: values for some of the algorithm's `params()`.
        verbose: print the progress of training.

    Attributes:
        logparser: the record of the last `train`.
    """

    logparser: "TrainingLog | None" = None
    # As in python-crfsuite, these hold even if a subclass does not call `__init__`.
    verbose = False
    _algorithm = "lbfgs"
    _given: Mapping[str, Any] = {}
    _event = ""

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        trainer = super().__new__(cls)
        BaseTrainer.clear(trainer)
        return trainer

    def __init__(
        self, algorithm: str | None = None, params: Mapping[str, Any] | None = None, verbose: bool = True
    ) -> None:
        if algorithm is not None:
            self.select(algorithm)
        if params is not None:
            self.set_params(params)
        self.verbose = verbose

    def select(self, algorithm: str, type: str = "crf1d") -> None:
        """Choose the algorithm. Its parameters go back to their defaults, and the data stays."""
        if type != "crf1d":
            raise ValueError(f"type must be 'crf1d', got {quote(type)}")
        self._algorithm, self._given = algorithm_name(algorithm), {}

    def params(self) -> list[str]:
        """The names of the algorithm's parameters."""
        return list(DEFAULTS[self._algorithm])

    def get(self, name: str) -> Any:
        """The value of a parameter."""
        return self._given.get(name, self._default(name))

    def get_params(self) -> dict[str, Any]:
        """All the parameters, by name."""
        return {name: self.get(name) for name in self.params()}

    def set(self, name: str, value: Any) -> None:
        """Set a parameter. A number may be given as a string."""
        kind = type(self._default(name))
        try:
            typed = str(value) if kind is str else float(value) if kind is float else kind(int(float(value)))
        except (TypeError, ValueError, OverflowError):
            raise ValueError(f"the parameter {name} must be a number, got {quote(value)}") from None
        self._given = {**self._given, name: typed}

    def set_params(self, params: Mapping[str, Any]) -> None:
        """Set several parameters."""
        for name, value in params.items():
            self.set(name, value)

    def help(self, name: str) -> str:
        """What a parameter does."""
        self._default(name)
        return HELP[name]

    def append(self, xseq: Iterable[Any], yseq: Iterable[str], group: int = 0) -> None:
        """Add a sequence of features and its labels. `train` can hold one `group` out."""
        try:
            items = xseq if isinstance(xseq, ItemSequence) else ItemSequence(xseq)
            labels = _labels(yseq, len(items))
        except InputError as error:
            error.example = len(self._sequences)
            raise
        self._sequences.append((items, labels, group))

    def clear(self) -> None:
        """Forget all the sequences."""
        self._sequences: list[tuple[ItemSequence, list[str], int]] = []

    def train(self, model: str | os.PathLike[str], holdout: int = -1) -> None:
        """Train, and write the file `model` unless that is "". The group `holdout` is scored, and not trained on."""
        from torchlinear.compat.pycrfsuite import training
        from torchlinear.compat.pycrfsuite.training_log import TrainingLog
        from torchlinear.pipeline.loading import export_crfsuite

        if model:
            check_writable(model)
        kept, held = (
            [each for each in self._sequences if (each[2] == holdout >= 0) == wanted] for wanted in (False, True)
        )
        if holdout >= 0 and not held:
            warnings.warn(f"no sequence is in group {holdout}, so nothing is held out", stacklevel=2)
        parameters = {"algorithm": self._algorithm} | {keyword(name): value for name, value in self._given.items()}
        self.logparser = log = TrainingLog(False, self._report)
        tagger, dev = training.new_tagger(parameters), _columns(held) if held else None
        training.train(tagger, *_columns(kept), parameters, log, dev=dev, min_freq_name="feature.minfreq")
        training.raise_signal(tagger)
        if model:
            before = time.perf_counter()
            export_crfsuite(tagger, model)
            log.storing_seconds = time.perf_counter() - before
            log._write("end", f"Saved {os.fspath(model)}")

    def message(self, message: str) -> None:
        """Receives each line of the log."""
        if self.verbose:
            print(message, end="", flush=True)

    def _report(self, event: str, text: str) -> None:
        self._event = event
        self.message(text)

    def _default(self, name: str) -> Any:
        if name not in (defaults := DEFAULTS[self._algorithm]):
            raise ValueError(f"the algorithm {self._algorithm!r} has no parameter {name}; it has {', '.join(defaults)}")
        return defaults[name]


class Trainer(BaseTrainer):
    """A `BaseTrainer` that, if it is verbose, hands each line of the log to a method that a subclass may replace."""

    def message(self, message: str) -> None:
        """Call the `on_` method of the stage that training is in."""
        if self.verbose and self.logparser is not None:
            details = [self.logparser.last_iteration] if self._event == "iteration" else []
            getattr(self, f"on_{self._event}")(message, *details)

    def _print(self, log: str, *details: Any) -> None:
        print(log, end="", flush=True)

    on_start = on_featgen_end = on_prepared = on_iteration = on_optimization_end = on_end = _print
    on_featgen_progress = on_prepare_error = _print  # These two are never called.


def _labels(yseq: Iterable[Any], length: int) -> list[str]:
    check_list("the labels", yseq, "a list of strings, one for each token")
    labels = [label.decode("utf-8", "surrogateescape") if isinstance(label, bytes) else label for label in yseq]
    if len(labels) != length:
        raise InputError(f"there are {length} tokens and {len(labels)} labels; they must be equally many")
    for token, label in enumerate(labels):
        if not isinstance(label, str):
            raise InputTypeError(f"a label must be a string, got {quote(label)}", token=token)
    return labels


def _columns(sequences: list[tuple[ItemSequence, list[str], int]]) -> tuple[list[Any], list[list[str]]]:
    return [items for items, _, _ in sequences], [labels for _, labels, _ in sequences]
