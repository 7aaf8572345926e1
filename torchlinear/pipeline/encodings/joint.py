"""Joint features f(x, c) of an example and a candidate. Each has one weight, so a candidate may be new.

p(c | x) = exp(w . f(x, c)) / sum over the candidates c' of exp(w . f(x, c'))
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import cast

import msgspec
import numpy as np
from torch import nn

from torchlinear.models.sparse import SparseFeatures, SparseLinear
from torchlinear.pipeline.blocks import Array, Columns
from torchlinear.pipeline.dataset import ChunkStream, Dataset
from torchlinear.pipeline.encodings.features import FeatureEncoding
from torchlinear.store.description import Arrays, Json, StoredModel
from torchlinear.store.options import Options
from torchlinear.text.chunks import Chunk
from torchlinear.text.errors import InputError, quote
from torchlinear.text.features import Dicts, Encoded, Featurizer, Function, Rows
from torchlinear.text.features.strings import bounds_of, offsets_of
from torchlinear.text.labels.classes import Candidates
from torchlinear.text.labels.code import MAX_LABELS, LabelCode
from torchlinear.text.lexicon import Lexicon


class JointEncoding(FeatureEncoding):
    """Its column "features" has an example's features for one candidate after another, and "sizes" how many each has.

    The module scores the places in an example's list of candidates.
    """

    def __init__(self, options: Options, code: LabelCode, lexicon: Lexicon) -> None:
        super().__init__(options, code, lexicon)
        self.featurizer = Featurizer(Dicts(), sequences=False, min_count=options.min_count, hash_size=options.hash_size)
        self.linears: dict[str, SparseLinear] = {}
        self._most_candidates = 1

    @property
    def num_outputs(self) -> int:
        return self._most_candidates

    def look_ahead(self, stream: ChunkStream) -> None:
        # Where no candidates are given every label is one, so all labels must be known first.
        for chunk in stream.preview():
            self.code.learn(chunk)

    def observe(self, chunk: Chunk) -> Columns:
        columns = self._columns(chunk, self.featurizer.observe)
        self._most_candidates = max(self._most_candidates, int(np.diff(columns["sizes"].offsets).max()))
        return columns

    def finish(self, dataset: Dataset) -> None:
        # Renumbering drops rare features, so it must see one row a candidate to keep the sizes right.
        bounds = [block.columns["sizes"].offsets for block in dataset.blocks]
        for block in dataset.blocks:
            offsets = offsets_of(block.columns["sizes"].indices)
            block.columns["features"] = replace(block.columns["features"], offsets=offsets)
        super().finish(dataset)
        for block, own in zip(dataset.blocks, bounds):
            block.columns |= _by_example(block.columns["features"], own)

    def encode(self, chunk: Chunk) -> Columns:
        return self._columns(chunk, self.featurizer.transform)

    def collate(self, columns: Columns, lengths: Array) -> SparseFeatures:
        features, sizes = columns["features"], columns["sizes"]
        counts = np.diff(sizes.offsets)
        table = np.zeros((len(sizes), counts.max(initial=self._most_candidates)), np.int64)
        table[np.arange(table.shape[1]) < counts[:, None]] = sizes.indices
        offsets, size = offsets_of(table.ravel()), features.num_attributes
        return SparseFeatures(offsets, features.indices, features.values, num_attributes=size, shape=table.shape)

    def module(self) -> nn.Module:
        self.linears["features"] = SparseLinear(self.featurizer.num_attributes, 1)
        return nn.Sequential(self.linears["features"], nn.Flatten())

    def functions(self) -> list[Function]:
        assert self.options.joint_features is not None
        return [Function(self.options.joint_features)]

    def state(self) -> tuple[Json, Arrays]:
        description, arrays = super().state()
        return {**description, "width": self._most_candidates}, arrays

    def restore(self, stored: StoredModel, functions: Sequence[Function]) -> None:
        self._most_candidates = msgspec.convert(stored.description.encoding["width"], int)
        if not 1 <= self._most_candidates <= MAX_LABELS:
            raise ValueError(f"its number of candidates is {self._most_candidates}")
        options = self.options
        super().restore(stored, ())
        self.options = options
        stored.check_size(self.featurizer.num_attributes)

    def _columns(self, chunk: Chunk, encode: Callable[[list[object]], Encoded]) -> Columns:
        [function], choices = self.functions(), cast(Candidates, self.code).choices(chunk)
        pairs = [(index, name) for index, names in enumerate(choices) for name in names]
        found = [function.function(chunk.inputs[index], name) for index, name in pairs]
        try:
            return _by_example(encode(found).rows, bounds_of(choices))
        except InputError as error:  # The featurizer numbers the pairs, which would mean nothing to the user.
            index, name = pairs[error.example or 0]
            cause = f"joint_features, for candidate {quote(name)}: {error.cause}"
            raise chunk.error(cause, index, kind=type(error)) from None


def _by_example(rows: Rows, bounds: Array) -> Columns:
    """Regroup a row for each candidate into the two columns that have a row for each example."""
    sizes = Rows(bounds, np.diff(rows.offsets).astype(np.int32), None, 0)
    return {"features": replace(rows, offsets=rows.offsets[bounds]), "sizes": sizes}
