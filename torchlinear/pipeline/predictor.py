"""What `Tagger` and `Classifier` share: training, saving, pickling, and looking inside."""

import copy
import json
import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, ClassVar, Self

import torch
from torch import nn

from torchlinear.models.base import count_weights
from torchlinear.pipeline import fitting, inspection, old_pickles, saving, storing
from torchlinear.pipeline.fine_tuning import AdamW
from torchlinear.pipeline.generative import Generative, Probabilities
from torchlinear.pipeline.kinds import kind_of, resolve
from torchlinear.pipeline.parts import Parts
from torchlinear.runtime.classifying import class_examples
from torchlinear.store import model_file
from torchlinear.store.options import Options, Task
from torchlinear.text.documents.document import Document
from torchlinear.text.errors import naming_data
from torchlinear.text.examples import Example
from torchlinear.text.streams import Examples
from torchlinear.training.result import Result
from torchlinear.training.solvers.base import Solver
from torchlinear.training.trainer import Trainer

Dev = tuple[Any, ...] | Iterable[Document] | Callable[[Any], dict[str, float]]


class _Default(str):
    """Tells an argument that was left out from the same string given."""


# Left out, `features` are the kind's own: none, if there is a network to train. Given, "auto" adds them to a network.
AUTO = _Default("auto")


class Predictor:
    """A model with all that it needs to take strings and return strings.

    Attributes:
        metadata: a JSON object of the user's own, saved with the model.
        device: where the model is.
        result: the outcome of the last `fit` in this process, or None.
    """

    _task: ClassVar[Task]

    def __init__(
        self, kind: str, given: Mapping[str, object], device: torch.device | str, metadata: Mapping[str, Any] | None
    ) -> None:
        unset = {name for name, value in given.items() if value is None or value is AUTO}
        if given["features"] == "auto" and (given["encoder"] is None or given["freeze"]):
            unset.add("features")
        self._options = resolve(self._task, kind, {name: given[name] for name in given if name not in unset})
        plain = "features" in unset or given["encoder"] is not None
        if plain and unset >= {"scheme", "constraints"} and not self._options.tag_dictionary:
            self._options = self._options.replace(scheme_for_words=kind_of(self._options).scheme_for_words)
        if given.get("constraints") is False:  # The labels are to be taken as they are.
            self._options = self._options.replace(nested=False)
        self.metadata = _checked_metadata(dict(metadata or {}))
        self.device = _checked_device(device)
        self.result: Result | None = None
        self._parts: Parts | None = None
        fitting.new_encoding(self._options).check()

    @classmethod
    def _of(cls, parts: Parts, metadata: dict[str, Any]) -> Self:
        """A predictor around a trained model."""
        predictor = cls.__new__(cls)
        predictor._options, predictor._parts, predictor.device = parts.options, parts, parts.device
        predictor.metadata, predictor.result = _checked_metadata(metadata), None
        return predictor

    @property
    def options(self) -> Options:
        """The constructor's arguments with the defaults filled in, after training those that depend on the data too."""
        return self._options if self._parts is None else self._parts.options

    @property
    def kind(self) -> str:
        """The name of the kind of model."""
        return self.options.kind

    @property
    def parts(self) -> Parts:
        """The trained encoding, label code and head. An encoding of named features has a `featurizer`."""
        if self._parts is None:
            raise ValueError(f"this {type(self).__name__} is not trained; call fit first, or load a saved model")
        return self._parts

    adapter = parts  # Its name in version 0.1.0.

    @property
    def model(self) -> nn.Module:
        """The trained torch module."""
        return self.parts.model

    @property
    def num_weights(self) -> int:
        """The number of trainable weights."""
        return count_weights(self.model)

    def to(self, device: torch.device | str) -> Self:
        """Move the model to a device, where it trains and predicts from now on."""
        self.device = _checked_device(device)
        if self._parts is not None:
            self._parts.to(self.device)
        return self

    def make_trainer(
        self,
        solver: Solver | None = None,
        *,
        learning_rate: float | None = None,
        batch_size: int | None = None,
        **options: Any,
    ) -> Trainer:
        """A `Trainer` with these arguments, and this kind's solver and penalty where they are not given.

        `learning_rate` and `batch_size` change those of a network's default solver. The rate is that of the pretrained
        weights, if there are any.
        """
        trainer = kind_of(self._options).complete(Trainer(solver, **options))
        if learning_rate is None and batch_size is None:
            return trainer
        if not isinstance(trainer.solver, AdamW):
            raise ValueError("learning_rate and batch_size are for a network's default solver; give them to MiniBatch")
        return trainer.replace(solver=trainer.solver.changed(learning_rate, batch_size))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model as one safetensors file, for `torchlinear.load`. A failure leaves an older file as it was.

        Features whose weight is 0 are left out. Under `torch.distributed`, call this on one rank only.
        """
        model_file.write(path, saving.file_content(self.parts, _checked_metadata(self.metadata)))

    def shrink(
        self, path: str | os.PathLike[str], max_size: int | str | None = None, *, dev: Iterable[Any] | None = None
    ) -> dict[str, dict[str, Any]]:
        """Like `save`, but giving up some accuracy for a smaller file. This object does not change.

        Args:
            max_size: bytes, or a string such as "3MB". As far as needed, the weights get half their precision, and then
                those that matter least are pruned. None only halves the precision.
            dev: `(inputs, labels)` or documents, on which to measure the cost.

        Returns:
            Under "before" and "after": `bytes`, `nonzero_weights`, and the scores on `dev`.
        """
        examples = None if dev is None else self._read_dev(dev)
        return saving.shrink(self.parts, _checked_metadata(self.metadata), path, max_size, examples)

    def describe(self) -> dict[str, Any]:
        """The options, labels and size of the model, and how it was trained, as a JSON object."""
        return {
            "task": self._task,
            "kind": self.kind,
            "options": storing.stored_options(self.parts.options),
            "labels": list(self.parts.code.labels),
            **inspection.sizes(self.parts),
            "training": copy.deepcopy(self.parts.training),
            "metadata": copy.deepcopy(self.metadata),
        }

    def feature_weights(self, top: int | None = None) -> dict[tuple[str, str], float]:
        """The weights that are not 0, or the `top` largest, by (attribute, label), in order of falling magnitude.

        A feature that also looks at the previous label has a label such as "DT -> NN". A joint feature has "".
        """
        return inspection.feature_weights(self.parts, top)

    def probabilities(self, top: int | None = None) -> Probabilities:
        """The probabilities of an HMM or of Naive Bayes by name: all, or the `top` largest of each table."""
        return Generative(self.parts).probabilities(top)

    def sample(self, count: int, *, seed: int | None = None, draws: int = 1) -> list[tuple[Any, Any]]:
        """Draw `count` pairs of an input and its labels from an HMM or from Naive Bayes.

        A token of "hmm" is a known word, or "<unknown>" for a rare one if training had none. For other kinds a token
        or an example is a dict of attributes by name.

        Args:
            seed: the same seed gives the same samples. Not given: torch's own random numbers are used.
            draws: how many outcomes to draw from each multinomial, since the model does not say how long a text is.
        """
        return Generative(self.parts).sample(count, seed, draws)

    def expectations(
        self, inputs: Iterable[Any], labels: Iterable[Any] | None = None, *, candidates: Iterable[Any] | None = None
    ) -> inspection.FeatureExpectations:
        """Each feature's mean in labelled data and under the model, and the model's conditional entropy there.

        On the training data the two means are equal at an optimum without a penalty: the maximum-entropy view.
        `candidates` is for a classifier. This takes gradients, so other threads must not do the same meanwhile.
        """
        if candidates is not None and self.options.sequences:
            raise ValueError("candidates are for a classifier; a tagger has none")
        return inspection.expectations(self.parts, self._examples(inputs, labels, allowed=candidates))

    def __repr__(self) -> str:
        size = "untrained"
        if self._parts is not None:
            size = f"{len(self._parts.code.labels)} labels, {self.num_weights:,} weights"
        return f"{type(self).__name__}({self.kind!r}, {size})"

    def __copy__(self) -> Self:
        twin = type(self).__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        # A pickle holds the model's file, and so names none of the classes behind it.
        if self._parts is None:
            return vars(self)
        content = model_file.to_bytes(storing.store(self._parts, {}))
        return vars(self) | {"_parts": (content, self._parts.encoding.functions())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = old_pickles.convert(state, self._task) if "_adapter" in state else state
        vars(self).update(state)
        if state["_parts"] is not None:
            content, functions = state["_parts"]
            self._parts = storing.restore(model_file.read(content), functions).to(self.device)

    def _for_data(self, inputs: Iterable[Any], labels: Iterable[Any] | None) -> Self:
        """The predictor that is to be trained from nothing on this data: this one, or a copy that suits it."""
        return self

    def _examples(self, inputs: Iterable[Any], labels: Iterable[Any] | None, **beside: Any) -> Examples:
        if self.options.sequences:
            return Examples(inputs, labels, sequences=True, **beside)
        return class_examples(self.metadata, inputs, labels, **beside)

    def _fit(
        self,
        examples: Examples,
        trainer: Trainer | None,
        dev: Dev | None,
        warm_start: bool,
        cache_dir: fitting.Folder | None,
    ) -> Self:
        """Train. Nothing of this object changes before the run has ended without error."""
        if not isinstance(trainer, Trainer | None):
            raise TypeError(f"trainer must be a Trainer, such as Trainer(LBFGS(), l2=0.1), got {trainer!r}")
        _checked_metadata(self.metadata)
        trainer = kind_of(self._options).complete(trainer or Trainer())
        dev_examples = None if dev is None or callable(dev) else self._read_dev(dev)
        start = self._parts if warm_start and self._parts is not None else self._options
        problem = fitting.set_up(start, examples, trainer, self.device, cache_dir)
        in_training = copy.copy(self)
        in_training._parts = problem.parts
        result = fitting.train(problem, trainer, partial(dev, in_training) if callable(dev) else dev_examples)
        self._parts, self.result = problem.parts, result
        return self

    def _read_dev(self, dev: Iterable[Any]) -> list[Example]:
        sequences = self.options.sequences
        if isinstance(dev, Iterable) and (items := list(dev)) and all(isinstance(item, Document) for item in items):
            dev = items, None
        if not isinstance(dev, tuple) or not 2 <= len(dev) <= (2 if sequences else 3):
            raise TypeError(
                f"dev must be a tuple (inputs, labels), documents or a function, got a {type(dev).__name__}"
            )
        with naming_data(fitting.DEV_DATA):
            examples = list(self._examples(dev[0], dev[1], allowed=dev[2] if dev[2:] else None))
        if not any(not sequences or isinstance(example.input, Document) or len(example.input) for example in examples):
            raise ValueError("the dev data is empty; pass dev=None to train without")
        return examples


def _checked_device(device: torch.device | str) -> torch.device:
    try:
        found = torch.device(device)
        if found.type != "cpu":
            found = torch.empty(0, device=found).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"cannot use the device {device!r} ({str(error).splitlines()[0][:100]}); try 'cpu'") from error
    return found


def _checked_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    try:
        json.dumps(metadata, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise TypeError(f"metadata must hold only what JSON can: {error}") from error
    return metadata
