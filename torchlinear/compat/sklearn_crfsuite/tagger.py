"""A trained model behind the calls of python-crfsuite's `Tagger`."""

import contextlib
import math
import os
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchlinear.pipeline.loading import load
from torchlinear.pipeline.tagger import Tagger
from torchlinear.text.streams import as_sentence

__all__ = ["CRFsuiteTagger", "ModelInfo"]


@dataclass(frozen=True)
class ModelInfo:
    """The weights that are not 0, and the labels and attributes that they use. Numbers are strings, as in a dump."""

    header: dict[str, str]
    labels: dict[str, str]
    attributes: dict[str, str]
    transitions: dict[tuple[str, ...], float]
    state_features: dict[tuple[str, str], float]


class CRFsuiteTagger:
    """What `CRF.tagger_` holds. The current sequence, which `set` and `tag` choose, is each thread's own.

    Attributes:
        tagger: the `torchlinear.Tagger` that does the work.
    """

    def __init__(self, tagger: Tagger) -> None:
        self.tagger = tagger
        self._current = threading.local()
        self._info: ModelInfo | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.tagger,)

    def labels(self) -> list[str]:
        """The labels, in the order in which training met them."""
        return self.tagger.labels

    def set(self, xseq: Sequence[Any]) -> None:
        """Choose the sequence that `tag`, `probability` and `marginal` are about."""
        self._current.sequence, self._current.marginals = as_sentence(items_of(xseq)), None

    def tag(self, xseq: Sequence[Any] | None = None) -> list[str]:
        """The most probable labels of `xseq`, which becomes the current sequence, or else of the current one."""
        if xseq is not None:
            self.set(xseq)
        return self.tagger.tag(self._sequence())

    def probability(self, yseq: Sequence[str]) -> float:
        """The probability of these labels for the current sequence."""
        self._check_labels(yseq)
        return math.exp(self.tagger.log_probability([self._sequence()], [yseq])[0])

    def marginal(self, y: str, pos: int) -> float:
        """The probability of the label `y` at a position of the current sequence."""
        self._check_labels([y])
        sequence = self._sequence()
        if not 0 <= pos < len(sequence):
            raise ValueError(f"position {pos} is outside the current sequence, which has {len(sequence)} tokens")
        if self._current.marginals is None:
            self._current.marginals = self.tagger.predict_marginals([sequence])[0]
        return float(self._current.marginals[pos][y])

    def info(self) -> ModelInfo:
        """The model's contents by name."""
        if self._info is None:
            states = self.tagger.feature_weights()
            attributes = dict.fromkeys(attribute for attribute, _ in states)
            with tempfile.TemporaryDirectory() as folder:
                self.tagger.save(Path(folder, "model"))
                size = Path(folder, "model").stat().st_size
            header = {"size": str(size), "num_labels": str(len(self.labels())), "num_attrs": str(len(attributes))}
            numbered = ({name: str(at) for at, name in enumerate(names)} for names in (self.labels(), attributes))
            self._info = ModelInfo(header, next(numbered), next(numbered), self.tagger.transition_weights(), states)
        return self._info

    def dump(self, filename: str | os.PathLike[str] | None = None) -> None:
        """Write the model as text to a file, or to standard output. What does not print in a name is escaped."""
        text = "".join(_escaped(line) + "\n" for line in _dump_lines(self.info()))
        if filename is None:
            sys.stdout.write(text)
        else:
            Path(filename).write_text(text, encoding="utf-8")

    def open(self, name: str | os.PathLike[str]) -> "contextlib.closing[CRFsuiteTagger]":
        """Use the model in a file from now on: CRFsuite's, or this library's."""
        self.tagger, self._current, self._info = load_tagger(name, self.tagger.device), threading.local(), None
        return contextlib.closing(self)

    def close(self) -> None:
        """Do nothing: no file stays open."""

    def _sequence(self) -> Sequence[Any]:
        if not hasattr(self._current, "sequence"):
            raise ValueError("there is no current sequence in this thread; call set(xseq) or tag(xseq) first")
        sequence: Sequence[Any] = self._current.sequence
        return sequence

    def _check_labels(self, labels: Sequence[str]) -> None:
        known = self.labels()
        if unknown := [label for label in labels if label not in known]:
            raise ValueError(f"{unknown[0]!r} is not among the model's labels, such as {known[:5]}")


def load_tagger(path: str | os.PathLike[str], device: Any) -> Tagger:
    """The tagger in a model file."""
    tagger = load(path, device=device)
    if not isinstance(tagger, Tagger):
        raise ValueError(f"{os.fspath(path)} holds a classifier, not a sequence model; open it with torchlinear.load")
    return tagger


def items_of(xseq: Any) -> Any:
    """A sequence as it is, but python-crfsuite's `ItemSequence`, which cannot be iterated, as its dicts."""
    return xseq.items() if type(xseq).__name__ == "ItemSequence" else xseq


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
