"""What `CRF.tagger_` holds."""

import contextlib
from typing import Any, Self

from torchlinear.compat.pycrfsuite import tagger as pycrfsuite
from torchlinear.compat.pycrfsuite.tagger import ModelInfo
from torchlinear.pipeline import saving
from torchlinear.pipeline.loading import load
from torchlinear.pipeline.tagger import Tagger
from torchlinear.store.model_file import Source

__all__ = ["CRFsuiteTagger", "ModelInfo"]


class CRFsuiteTagger(pycrfsuite.Tagger):
    """The calls of python-crfsuite's `Tagger`, on any `torchlinear.Tagger`, which may be trained further."""

    def __init__(self, tagger: Tagger) -> None:
        super().__init__()
        self._use(tagger)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.tagger,)

    @property
    def tagger(self) -> Tagger:
        """The `torchlinear.Tagger` that does the work."""
        assert isinstance(self._model, Tagger)
        return self._model

    def open(self, name: Source) -> "contextlib.closing[Self]":
        """Use the model in a file from now on: CRFsuite's, or this library's."""
        self._use(load_tagger(name, self.tagger.device))
        return contextlib.closing(self)

    def close(self) -> None:
        """Do nothing: the estimator still needs the model."""

    def _contents(self) -> pycrfsuite.Contents:
        size = len(saving.file_content(self.tagger.parts, self.tagger.metadata))
        return size, self.tagger.transition_weights(), self.tagger.feature_weights()


def load_tagger(path: Source, device: Any) -> Tagger:
    """The tagger in a model file."""
    tagger: Tagger = pycrfsuite.only_tagger(load(path, device=device), path)
    return tagger
