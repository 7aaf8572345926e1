"""python-crfsuite's `Tagger`, on the runtime that needs no torch."""

import contextlib
import math
import os
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from torchlinear import runtime
from torchlinear.compat.pycrfsuite.items import items_of
from torchlinear.runtime.tagging import Tagging
from torchlinear.store import crfsuite
from torchlinear.store.model_file import Source, name_of
from torchlinear.store.opening import read_model
from torchlinear.text.crfsuite_model import Weights
from torchlinear.text.streams import as_sentence

# The size of a model's file, its transitions and its state features.
Contents = tuple[int, dict[tuple[str, ...], float], dict[tuple[str, str], float]]


@dataclass(frozen=True)
class ModelInfo:
    """The weights that are not 0, and the labels and attributes that they use. Numbers are strings, as in a dump."""

    header: dict[str, str]
    labels: dict[str, str]
    attributes: dict[str, str]
    transitions: dict[tuple[str, ...], float]
    state_features: dict[tuple[str, str], float]


class Tagger:
    """Labels sequences of feature dicts with a model of CRFsuite's, or a feature-based tagger of this library's.

    It can be pickled, and shared by threads: the current sequence, which `set` and `tag` choose, is each thread's own.
    """

    _info: ModelInfo | None

    def __init__(self) -> None:
        self._use(None)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (), self._content

    def __setstate__(self, content: bytes) -> None:
        if content:
            self.open(content)

    def open(self, name: Source) -> "contextlib.closing[Self]":
        """Use the model in a file from now on. In a `with` block, the tagger is closed at the end."""
        model = only_tagger(runtime.load(name), name)
        self._use(model, name if isinstance(name, bytes) else Path(name).read_bytes())
        return contextlib.closing(self)

    def open_inmemory(self, value: bytes) -> "contextlib.closing[Self]":
        """Like `open`, for the content of a file."""
        return self.open(bytes(memoryview(value)))

    def close(self) -> None:
        """Forget the model."""
        self._use(None)

    def labels(self) -> list[str]:
        """The labels, in the order in which training met them."""
        return self._opened().labels

    def set(self, xseq: Iterable[Any]) -> None:
        """Choose the sequence that `tag`, `probability` and `marginal` are about."""
        self._current.sequence, self._current.marginals = as_sentence(items_of(xseq)), None

    def tag(self, xseq: Iterable[Any] | None = None) -> list[str]:
        """The most probable labels of `xseq`, which becomes the current sequence, or else of the current one."""
        if xseq is not None:
            self.set(xseq)
        return self._opened().tag(self._sequence())

    def probability(self, yseq: Sequence[str]) -> float:
        """The probability of these labels for the current sequence."""
        self._check_labels(yseq := list(yseq))
        return math.exp(self._opened().log_probability([self._sequence()], [yseq])[0])

    def marginal(self, y: str, pos: int) -> float:
        """The probability of the label `y` at a position of the current sequence."""
        self._check_labels([y])
        sequence = self._sequence()
        if not 0 <= pos < len(sequence):
            raise ValueError(f"position {pos} is outside the current sequence, which has {len(sequence)} tokens")
        if self._current.marginals is None:
            self._current.marginals = self._opened().predict_marginals([sequence])[0]
        return float(self._current.marginals[pos][y])

    def info(self) -> ModelInfo:
        """The model's contents by name."""
        if self._info is None:
            labels, (size, transitions, states) = self.labels(), self._contents()
            attributes = dict.fromkeys(attribute for attribute, _ in states)
            header = {"size": str(size), "num_labels": str(len(labels)), "num_attrs": str(len(attributes))}
            numbered = ({name: str(at) for at, name in enumerate(names)} for names in (labels, attributes))
            self._info = ModelInfo(header, next(numbered), next(numbered), transitions, states)
        return self._info

    def dump(self, filename: str | os.PathLike[str] | None = None) -> None:
        """Write the model as text to a file, or to standard output. What does not print in a name is escaped."""
        text = "".join(_escaped(line) + "\n" for line in _dump_lines(self.info()))
        if filename is None:
            sys.stdout.write(text)
        else:
            Path(filename).write_text(text, encoding="utf-8")

    def _use(self, model: Tagging | None, content: bytes = b"") -> None:
        self._model, self._content, self._current = model, content, threading.local()
        self._info = None

    def _opened(self) -> Tagging:
        if self._model is None:
            raise ValueError("the tagger is not opened; call open with a model file")
        return self._model

    def _contents(self) -> Contents:
        model = crfsuite.exported(read_model(self._content))

        def named(weights: Weights, sources: list[str]) -> dict[Any, float]:
            pairs = ((sources[source], model.labels[label]) for source, label in weights.pairs.tolist())
            return dict(zip(pairs, weights.values.tolist()))

        return len(self._content), named(model.transitions, model.labels), named(model.states, model.attributes)

    def _sequence(self) -> Sequence[Any]:
        if not hasattr(self._current, "sequence"):
            raise ValueError("there is no current sequence in this thread; call set(xseq) or tag(xseq) first")
        sequence: Sequence[Any] = self._current.sequence
        return sequence

    def _check_labels(self, labels: Sequence[str]) -> None:
        known = self.labels()
        if unknown := [label for label in labels if label not in known]:
            raise ValueError(f"{unknown[0]!r} is not among the model's labels, such as {known[:5]}")


def only_tagger(model: Any, source: Source) -> Any:
    """The model of a file, unless it is a classifier."""
    if not isinstance(model, Tagging):
        raise ValueError(f"{name_of(source)} holds a classifier, not a sequence model; open it with torchlinear.load")
    return model


def _dump_lines(info: ModelInfo) -> Iterator[str]:
    sections = {
        "FILEHEADER": (f"{name}: {value}" for name, value in info.header.items()),
        "LABELS": (f"{number:>5}: {name}" for name, number in info.labels.items()),
        "ATTRIBUTES": (f"{number:>5}: {name}" for name, number in info.attributes.items()),
        "TRANSITIONS": (f"(1) {' --> '.join(labels)}: {weight:f}" for labels, weight in info.transitions.items()),
        "STATE_FEATURES": (f"(0) {' --> '.join(pair)}: {weight:f}" for pair, weight in info.state_features.items()),
    }
    for title, lines in sections.items():
        yield from (f"{title} = {{", *(f"  {line}" for line in lines), "}", "")


def _escaped(text: str) -> str:
    return (
        text
        if text.isprintable()
        else "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
    )
