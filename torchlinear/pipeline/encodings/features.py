"""The base of the encodings that name the features of each token with a `Featurizer`."""

from collections.abc import Sequence

import numpy as np

from torchlinear.models.sparse import SparseFeatures
from torchlinear.pipeline.blocks import Columns
from torchlinear.pipeline.dataset import ChunkStream, Dataset
from torchlinear.pipeline.encodings.base import Encoding
from torchlinear.store.description import Arrays, Json, StoredModel, with_prefix
from torchlinear.store.opening import stored_featurizer
from torchlinear.store.options import Options
from torchlinear.text.chunks import Chunk
from torchlinear.text.features import Encoded, Featurizer, Function, Rows
from torchlinear.text.labels.code import LabelCode
from torchlinear.text.labels.partial import settled_labels
from torchlinear.text.lexicon import Lexicon

# Usual labels are counted on about the first million tokens, which must be in memory together.
_USAGE_CHUNKS = 32


class FeatureEncoding(Encoding):
    """Its column "features" has each token's attributes, and "paired" those that also see the previous label, if any.

    Attributes:
        featurizer: the features and their vocabulary.
    """

    def __init__(self, options: Options, code: LabelCode, lexicon: Lexicon) -> None:
        super().__init__(options, code, lexicon)
        features = options.features
        if options.gazetteers:
            features = [*(features if isinstance(features, list | tuple) else [features]), *options.gazetteers]
        self.featurizer = Featurizer(
            features, sequences=options.sequences, min_count=options.min_count, hash_size=options.hash_size
        )

    def look_ahead(self, stream: ChunkStream) -> None:
        self.has_transitions = self.featurizer.transitions
        if self.featurizer.counts_words:
            for chunk in stream.preview():
                with chunk:
                    self.featurizer.count_words(chunk.inputs, start=chunk.start)
        if self.featurizer.counts_usage and stream.has_words():
            examples = [example for chunk in stream.first(_USAGE_CHUNKS) for example in chunk.examples]
            opening = Chunk(examples, sequences=True)
            with opening:
                labels = [settled_labels(each) if each.allowed else self.code.word_classes(each) for each in examples]
                self.featurizer.count_usage(opening.inputs, labels, earlier_counts=self.lexicon.word_counts())

    def observe(self, chunk: Chunk) -> Columns:
        return self.featurizer.observe(chunk.inputs, start=chunk.start).columns

    def finish(self, dataset: Dataset) -> None:
        self.featurizer.finish()
        for block in dataset.blocks:
            draft = Encoded(np.zeros(0, np.int64), block.columns["features"], block.columns.get("paired"))
            for name, rows in self.featurizer.renumber(draft).columns.items():
                block.columns[name] = dataset.keep(rows)

    def encode(self, chunk: Chunk) -> Columns:
        return self.featurizer.transform(chunk.inputs, start=chunk.start).columns

    def functions(self) -> list[Function]:
        return [source for source in self.featurizer.sources if isinstance(source, Function)]

    def state(self) -> tuple[Json, Arrays]:
        description, arrays = self.featurizer.state()
        return {"features": description}, with_prefix("features", arrays)

    def restore(self, stored: StoredModel, functions: Sequence[Function]) -> None:
        self.featurizer = stored_featurizer(stored, functions)
        self.options = self.options.replace(features=self.featurizer.untrained_sources(), gazetteers=None)


def as_features(rows: Rows) -> SparseFeatures:
    """Sparse rows as tensors."""
    rows = rows.flat()
    return SparseFeatures(rows.offsets, rows.indices, rows.values, num_attributes=rows.num_attributes)
