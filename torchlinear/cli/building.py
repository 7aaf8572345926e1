"""From the words on a command line to a tagger or a classifier, its features and its solver."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

import torchlinear as tl
from torchlinear.pipeline.classifier import Classifier
from torchlinear.pipeline.kinds import TAGGERS
from torchlinear.pipeline.tagger import Tagger
from torchlinear.text.datasets.catalogue import GAZETTEERS
from torchlinear.text.datasets.loading import gazetteer
from torchlinear.text.features import Gazetteer, Template
from torchlinear.text.features.presets import TABLE_PRESETS, table_features
from torchlinear.text.readers import Corpus, Schema, read_lines
from torchlinear.text.readers.corpus import SCHEMA_KEY
from torchlinear.training.solvers.base import Solver

# The class that torchlinear exports for each solver, and for each optimiser its class and first learning rate.
_SOLVERS = {
    "lbfgs": "LBFGS",
    "gis": "GIS",
    "l2sgd": "L2SGD",
    "perceptron": "Perceptron",
    "pa": "PassiveAggressive",
    "arow": "AROW",
    "counting": "Counting",
}
_OPTIMIZERS = {"sgd": (torch.optim.SGD, 0.5), "adam": (torch.optim.Adam, 0.02), "adagrad": (torch.optim.Adagrad, 0.3)}


@dataclass(frozen=True)
class ModelChoice:
    """The options that define a model. What was not given is None or empty."""

    kind: str | None
    preset: str | None
    template: Path | None
    gazetteers: Sequence[str]
    options: Mapping[str, Any]

    def given(self) -> list[str]:
        """The flags that were given."""
        named: dict[str, Any] = {"model": self.kind, "features": self.preset, "template": self.template}
        named |= {"gazetteer": self.gazetteers or None, **self.options}
        return [f"--{name.replace('_', '-')}" for name, value in named.items() if value is not None]

    def needs_sequences(self) -> bool | None:
        """True if only a tagger is of this kind, False if only a classifier is, and None if the data decide."""
        if self.kind is None:
            return None
        tagger, classifier = self._kind in Tagger.KINDS, self._kind in Classifier.KINDS
        if not (tagger or classifier):
            kinds = ", ".join(dict.fromkeys(kind.replace("_", "-") for kind in (*Tagger.KINDS, *Classifier.KINDS)))
            raise ValueError(f"--model must be one of {kinds}, got {self.kind!r}")
        return None if tagger and classifier else tagger

    def build(self, corpus: Corpus, device: torch.device | str) -> Tagger | Classifier:
        """An untrained model for this corpus, which remembers its columns."""
        if self.preset is not None and self.template is not None:
            raise ValueError("--template and --features each choose the features; give one of them")
        options = {name: value for name, value in self.options.items() if value is not None}
        options |= {"device": device, "metadata": {SCHEMA_KEY: corpus.schema.to_dict()}}
        if self.template is not None:
            options["features"] = Template.read(self.template)
        elif corpus.schema.kinds and not corpus.schema.takes_text and self.preset != "none":
            if self.preset not in (None, *TABLE_PRESETS):
                raise ValueError(f"--features for a table must be auto, unigrams or bigrams, got {self.preset!r}")
            options["features"] = table_features(corpus.schema, self.preset or "auto")
        elif self.preset is not None:
            options["features"] = self.preset
        elif corpus.schema.format == "lines" and self._kind in (None, "crf", "memm", "maxent"):
            options["features"] = "lines"  # These kinds would otherwise take each line for a word.
        if self.gazetteers:
            options["gazetteers"] = [_read_gazetteer(source) for source in self.gazetteers]
        if corpus.schema.joined is not None:
            options = _for_joined_labels(options, corpus.schema, self._kind or "crf")
        if corpus.sequences:
            return Tagger(self._kind or "crf", **options)
        return Classifier(self._kind or "maxent", **options)

    @property
    def _kind(self) -> str | None:
        return self.kind and self.kind.lower().replace("-", "_")


def _for_joined_labels(options: dict[str, Any], schema: Schema, kind: str) -> dict[str, Any]:
    """The options, with what several label columns imply."""
    if not schema.layers:
        parts = {"label_parts": True} if "label_parts" in TAGGERS[kind].defaults else {}
        return {"constraints": False, **parts, **options}
    if options.get("nested") is False:
        raise ValueError("the file has several layers of labels; for a model that is not nested, give --label-column")
    return options | {"nested": True}


def _read_gazetteer(source: str) -> Gazetteer:
    if source in GAZETTEERS and not os.path.exists(source):
        return Gazetteer(source, gazetteer(source))
    return Gazetteer(Path(source.removesuffix(".gz")).stem, read_lines(source))


def make_solver(
    name: str | None, *, tolerance: float | None, learning_rate: float | None = None, batch_size: int | None = None
) -> Solver | None:
    """The solver of this name, or None for the model's own."""
    name = name.lower() if name else "lbfgs" if tolerance is not None else None
    if name is not None and name not in _SOLVERS and name not in _OPTIMIZERS:
        raise ValueError(f"--solver must be one of {', '.join([*_SOLVERS, *_OPTIMIZERS])}, got {name!r}")
    if tolerance is not None and name not in ("lbfgs", "gis"):
        raise ValueError(f"--tolerance is for the solvers lbfgs and gis, not {name}")
    if name in _OPTIMIZERS:
        optimizer, usual_rate = _OPTIMIZERS[name]
        if learning_rate is not None and not 0 < learning_rate < math.inf:
            raise ValueError(f"--learning-rate must be a finite number above 0, got {learning_rate}")
        sizes = {} if batch_size is None else {"batch_size": batch_size}
        return tl.MiniBatch(partial(optimizer, lr=learning_rate or usual_rate), scheduler=_linear_decay, **sizes)  # type: ignore[arg-type]
    if learning_rate is not None or batch_size is not None:
        raise ValueError(
            f"--learning-rate and --batch-size need a --solver among {', '.join(_OPTIMIZERS)}, or an --encoder"
        )
    if name is None:
        return None
    solver: Solver = getattr(tl, _SOLVERS[name])(**({} if tolerance is None else {"tolerance": tolerance}))
    return solver


def _linear_decay(optimizer: torch.optim.Optimizer, steps: int) -> torch.optim.lr_scheduler.LRScheduler:
    return torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.01, steps)


def parse_strengths(flag: str, text: str | None) -> list[float]:
    """The numbers of --l1 or --l2."""
    if text is None:
        return []
    try:
        strengths = [float(part) for part in text.split(",")]
    except ValueError:
        strengths = [math.nan]
    if not all(0 <= strength < math.inf for strength in strengths):
        raise ValueError(f"{flag} must be a number that is 0 or more, or several such as 0.1,0.3,1.0, got {text!r}")
    return strengths


def parse_class_weights(text: str | None) -> str | dict[str, float] | None:
    """The value of --class-weights."""
    if text in (None, "balanced"):
        return text
    try:
        return {label.strip(): float(weight) for label, weight in (part.rsplit("=", 1) for part in text.split(","))}
    except ValueError:
        raise ValueError(f"--class-weights must be balanced, or such as spam=5,ham=1, got {text!r}") from None


def parse_settings(settings: Sequence[str]) -> dict[str, Any]:
    """The options given as NAME=VALUE. A value is JSON if it can be, and otherwise a string."""
    parsed = {}
    for setting in settings:
        name, equals, text = setting.partition("=")
        if not equals or name in ("device", "metadata", "kind"):
            raise ValueError(
                f"--set takes NAME=VALUE for an option of the model, such as smoothing=0.5, got {setting!r}"
            )
        try:
            parsed[name.replace("-", "_")] = json.loads(text.lower() if text in ("True", "False") else text)
        except (ValueError, RecursionError):
            parsed[name.replace("-", "_")] = text
    return parsed
