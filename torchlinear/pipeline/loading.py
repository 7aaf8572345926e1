"""Opening a saved tagger or classifier, and exchanging models with CRFsuite."""

import os
from collections.abc import Sequence
from typing import Any

import torch

from torchlinear.pipeline import storing
from torchlinear.pipeline.classifier import Classifier
from torchlinear.pipeline.tagger import Tagger
from torchlinear.store import crfsuite, model_file
from torchlinear.store.description import StoredModel
from torchlinear.store.opening import Functions, open_model
from torchlinear.text.features import Function

__all__ = ["export_crfsuite", "import_crfsuite", "load"]


def load(path: model_file.Source, *, functions: Functions = (), device: torch.device | str = "cpu") -> Any:
    """Open the `Tagger` or `Classifier` that `save` wrote. No code in the file is run, and all of it is checked.

    Args:
        path: the model file, or its content as bytes. A binary CRFsuite model is imported.
        functions: the feature functions that the model was trained with, and the module that was its `encoder`, if
            any. The file holds their names and the module's weights, but no code.
        device: where to put the model.

    Raises:
        ValueError: the file is no model, is damaged, has a newer format, or needs functions that were not given.
    """
    return from_stored(path, *open_model(path, functions)).to(device)


def from_stored(path: model_file.Source, stored: StoredModel, functions: Sequence[Function]) -> Tagger | Classifier:
    """The model of a file that has been read."""
    with model_file.reporting_damage(path):
        parts, metadata = storing.restore(stored, functions), stored.description.metadata
        return Tagger._of(parts, metadata) if parts.options.sequences else Classifier._of(parts, metadata)


def import_crfsuite(path: model_file.Source) -> Tagger:
    """The tagger in a binary CRFsuite file or its bytes, with its labels and attributes in the file's order.

    The file holds no feature extraction, so the tagger takes the feature dicts that CRFsuite was given.
    """
    return Tagger._of(storing.restore(crfsuite.read(path), ()), {})


def export_crfsuite(tagger: Tagger, path: str | os.PathLike[str], *, bias: str | None = None) -> None:
    """Write a first-order CRF over feature dicts as a binary CRFsuite file, which gives the same labels.

    Args:
        bias: an attribute that every token has, with the value 1. CRFsuite has no start or stop weights, so a model
            that has them needs one to carry them. By default `__BOS__` and `__EOS__` carry them, or else "bias".

    Raises:
        ValueError: CRFsuite cannot hold this model; the message says why.
    """
    if not isinstance(tagger, Tagger | Classifier):
        raise TypeError(f"expected a Tagger, got a {type(tagger).__name__}; for a compat CRF, pass crf.to_tagger()")
    crfsuite.write(path, storing.store(tagger.parts, {}), bias)
