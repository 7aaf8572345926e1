"""Opening a feature-based model for prediction alone."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from torchlinear.runtime.classifying import Classifying
from torchlinear.runtime.linear import LinearModel, has_linear_weights, is_linear
from torchlinear.runtime.prediction import Prepared, label_code
from torchlinear.runtime.tagging import Tagging
from torchlinear.store import model_file
from torchlinear.store.description import ENCODING, Json, StoredModel, Tables
from torchlinear.store.opening import Functions, open_model, stored_featurizer
from torchlinear.store.options import Options
from torchlinear.text.chunks import Chunk
from torchlinear.text.features import Function, Rows
from torchlinear.text.labels.posterior import Posterior
from torchlinear.text.lexicon import Lexicon
from torchlinear.text.vectors.table import WordVectors
from torchlinear.text.vectors.words import token_rows


class ArrayParts:
    """A trained model, as `prediction.Trained` asks for it."""

    def __init__(self, options: Options, stored: StoredModel, functions: Sequence[Function]) -> None:
        description, weights = stored.description, stored.under("model")
        self.options, self.code = options, label_code(options, description.labels, description.data_scheme)
        self.lexicon = Lexicon.from_state(stored.under("lexicon"), len(self.code.names))
        self.featurizer = stored_featurizer(stored, functions)
        if odd := [name for name, array in weights.items() if not np.isfinite(array).all()]:
            raise ValueError(f"the array 'model.{odd[0]}' holds NaN or an infinity")
        if options.kind != "maxent":
            stored.check_size((len(self.code.names) + 1) ** (options.order + 1))
        tables = Tables.restore(stored, options.order)
        self._vectors = WordVectors.from_state(stored.under(f"{ENCODING}.vectors")) if options.vectors else None
        table = None if self._vectors is None else self._vectors.table
        self._model = LinearModel(options, self.code, tables, weights, self.featurizer.sizes, table)
        self.scores_per_token = self._model.scores_per_token

    def encode(self, chunk: Chunk) -> dict[str, Rows]:
        """The sparse rows of a chunk."""
        columns = self.featurizer.transform(chunk.inputs, start=chunk.start, share=True).columns
        if self.options.kind == "cmm+":
            return self.lexicon.hide_unambiguous(columns, chunk.inputs, self.options.tag_dictionary)
        return columns if self._vectors is None else columns | {"vectors": token_rows(self._vectors, chunk)}

    def posterior(self, prepared: Prepared) -> Posterior:
        """What the model says about a chunk that `encode` encoded."""
        return self._model.posterior(prepared.inputs, prepared.chunk, prepared.allowed)


class _Loaded:
    """What both kinds of loaded model have: `options`, and the user's `metadata`."""

    def __init__(self, parts: ArrayParts, metadata: Json) -> None:
        self._parts, self.options, self.metadata = parts, parts.options, metadata

    @property
    def parts(self) -> ArrayParts:
        """The trained model."""
        return self._parts

    def __repr__(self) -> str:
        return f"runtime.{type(self).__name__}({self.options.kind!r}, {len(self._parts.code.labels)} labels)"


class Tagger(_Loaded, Tagging):
    """A tagger that predicts as `torchlinear.Tagger` does, and cannot be trained. Threads may share it."""


class Classifier(_Loaded, Classifying):
    """A classifier that predicts as `torchlinear.Classifier` does, and cannot be trained. Threads may share it."""


def load(path: model_file.Source, *, functions: Functions = ()) -> Any:
    """Open a feature-based CRF, MEMM or maximum-entropy model, without torch. The arguments are `torchlinear.load`'s.

    Raises:
        ValueError: as `torchlinear.load` does, and for a model that needs torch.
    """
    stored, matched = open_model(path, functions)
    if (model := from_stored(path, stored, matched)) is None:
        raise ValueError(
            f"{model_file.name_of(path)} needs torch: the runtime takes feature-based CRFs, MEMMs and maximum-entropy "
            "models, without a network, a beam or joint features; open it with torchlinear.load"
        )
    return model


def from_stored(
    path: model_file.Source, stored: StoredModel, functions: Sequence[Function]
) -> Tagger | Classifier | None:
    """The model of a file that has been read, or None if it needs torch."""
    description = stored.description
    with model_file.reporting_damage(path):
        options = Options(description.task, description.kind).replace(**description.options)
        sparse = description.encoding.keys() == {"features", "num_pairs"} and has_linear_weights(stored.under("model"))
        if not (sparse and is_linear(options)):
            return None
        parts = ArrayParts(options, stored, functions)
    return (Tagger if options.sequences else Classifier)(parts, description.metadata)
