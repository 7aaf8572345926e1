"""Opening a model file of ours or of CRFsuite's, together with the user's feature functions."""

from collections.abc import Callable, Sequence
from typing import Any

from torchlinear.store import crfsuite, model_file
from torchlinear.store.description import ENCODING, StoredModel
from torchlinear.text.crfsuite_model import MAGIC
from torchlinear.text.features import Featurizer, Function
from torchlinear.text.features.storage import match_functions

Functions = Callable[..., Any] | Sequence[Callable[..., Any] | Function]


def is_model(source: model_file.Source) -> bool:
    """Whether a file is a model of ours or of CRFsuite's, be it damaged or of a later format."""
    first = model_file.first_bytes(source, model_file.MAX_HEADER_BYTES)
    return first.startswith(MAGIC) or (first[8:9] == b"{" and b'"torchlinear_format"' in first)


def read_model(source: model_file.Source) -> StoredModel:
    """The model in a file of either kind."""
    return crfsuite.read(source) if model_file.first_bytes(source).startswith(MAGIC) else model_file.read(source)


def stored_featurizer(stored: StoredModel, functions: Sequence[Function]) -> Featurizer:
    """The named features of a model, with the user's `functions` among them."""
    features, arrays = stored.description.encoding["features"], stored.under(f"{ENCODING}.features")
    featurizer = Featurizer.from_state(features, arrays, functions=functions)
    if featurizer.sequences != (stored.description.task == "tagger"):
        raise ValueError("its features are for another kind of input")
    return featurizer


def open_model(source: model_file.Source, functions: Functions) -> tuple[StoredModel, list[Function]]:
    """The model in a file, and the given functions in the order in which it names them."""
    stored = read_model(source)
    try:
        return stored, match_functions(stored.description.functions, [functions] if callable(functions) else functions)
    except ValueError as error:
        raise ValueError(f"{model_file.name_of(source)}: {error}") from None
