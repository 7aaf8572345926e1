"""Scores that are linear in named features, and the choice of the pairs of attribute and output that get a weight.

A attributes, K labels, O outputs (K, or (K+1)*K where a feature also sees the previous label), P pairs. Where labels
have parts, K counts the parts.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from torchlinear.kernels.rows import IGNORE
from torchlinear.models.encoders import Sum
from torchlinear.models.sparse import SparseFeatures, SparseLinear, count_pairs
from torchlinear.pipeline.blocks import Array, Columns, previous_labels
from torchlinear.pipeline.dataset import ChunkStream, Dataset
from torchlinear.pipeline.earlier_sentences import earlier_rows
from torchlinear.pipeline.encodings.features import FeatureEncoding, as_features
from torchlinear.pipeline.growth import pairs_with_more_labels
from torchlinear.store.description import Arrays, Json, StoredModel
from torchlinear.store.options import Options
from torchlinear.text.chunks import Chunk
from torchlinear.text.features import Function, Rows
from torchlinear.text.labels.code import LabelCode
from torchlinear.text.lexicon import Lexicon, words_of

MAX_WEIGHTS = 2**31 - 1


class SparseEncoding(FeatureEncoding):
    """A `SparseLinear` for each column. A classifier's also has an intercept for each label, which is not penalised.

    Attributes:
        linears: by the name of their column.
    """

    def __init__(self, options: Options, code: LabelCode, lexicon: Lexicon) -> None:
        super().__init__(options, code, lexicon)
        self.linears: dict[str, SparseLinear] = {}
        self.featurizer.fills_gaps = not options.sequences
        if options.label_parts and self.sees_previous_label:
            raise ValueError("label_parts cannot go with features of the previous label; pass label_parts=False")

    @property
    def sees_previous_label(self) -> bool:
        return self.options.paired or self.featurizer.has_paired

    @property
    def num_outputs(self) -> int:
        return max(map(self._outputs_of, self.featurizer.sizes))

    def finish(self, dataset: Dataset) -> None:
        super().finish(dataset)
        for name in self.featurizer.sizes:
            pairs = self._choose_pairs(name, dataset)
            if pairs is not None and name in self.linears:  # Further training keeps every weight that there was.
                pairs = torch.cat([pairs, pairs_with_more_labels(self.linears[name], len(self.code.outputs))])
            self.linears[name] = self._linear(name, pairs)

    def encode(self, chunk: Chunk) -> Columns:
        return self.featurizer.transform(chunk.inputs, start=chunk.start, share=True).columns

    def collate(self, columns: Columns, lengths: Array) -> object:
        features = tuple(as_features(columns[name]) for name in self.linears)
        return features[0] if len(features) == 1 else features

    def module(self) -> nn.Module:
        return Sum(*self.linears.values()) if len(self.linears) > 1 else self.linears["features"]

    def state(self) -> tuple[Json, Arrays]:
        description, arrays = super().state()
        counts = [None if linear.pair_outputs is None else len(linear.pair_outputs) for linear in self.linears.values()]
        return {**description, "num_pairs": counts}, arrays

    def restore(self, stored: StoredModel, functions: Sequence[Function]) -> None:
        super().restore(stored, functions)
        for count, (name, size) in zip(
            stored.description.encoding["num_pairs"], self.featurizer.sizes.items(), strict=True
        ):
            outputs = self._outputs_of(name)
            stored.check_size(size * outputs if count is None else size + count)
            # Any pairs of the right number will do: the state dict holds the real ones, and loading checks them.
            pairs = None if count is None else torch.from_numpy(np.stack(np.divmod(np.arange(count), outputs), 1))
            self.linears[name] = self._linear(name, pairs)

    def _is_paired(self, name: str) -> bool:
        return name == "paired" or self.options.paired

    def _outputs_of(self, name: str) -> int:
        count = len(self.code.outputs)
        return count * (count + 1) if self._is_paired(name) else count

    def _linear(self, name: str, pairs: Tensor | None) -> SparseLinear:
        bias = not self.options.sequences
        return SparseLinear(
            self.featurizer.sizes[name], len(self.code.outputs), pairs=pairs, bias=bias, paired=self._is_paired(name)
        )

    def _choose_pairs(self, name: str, dataset: Dataset) -> Tensor | None:
        """The pairs [P,2] of a column that get a weight, or None for all."""
        size, outputs, least = self.featurizer.sizes[name], self._outputs_of(name), self.options.min_pair_count
        with_unseen = self.options.pairs == "all" and (least is None or least <= 0)
        if with_unseen and size * outputs > MAX_WEIGHTS:
            raise ValueError(
                f"{size:,} attributes with {outputs:,} outputs each make more than {MAX_WEIGHTS:,} weights; "
                "use pairs='seen', a higher min_count, or hash_size"
            )
        if with_unseen and least is None:
            return None
        seen, totals = count_pairs(self._gold_outputs(name, dataset), outputs)
        if least is None or not (rare := totals < least).any():
            return None if with_unseen else seen
        if not with_unseen:
            return seen[~rare]
        kept = torch.ones(size, outputs, dtype=torch.bool)
        return kept.index_put_(seen[rare].unbind(1), torch.tensor(False)).nonzero()

    def _gold_outputs(self, name: str, dataset: Dataset) -> Iterator[tuple[SparseFeatures, Tensor, Tensor | None]]:
        count, shared = len(self.code.outputs), self.code.name_parts
        parts = None if shared is None else _nth_entries(shared)
        for block in dataset.blocks:
            outputs, weights = block.labels.astype(np.int64), block.token_weights
            previous, rows = previous_labels(outputs, block.lengths, count), block.columns[name]
            if self.options.sequences and block.allowed is not None:  # Each of a token's partial labels counts as seen.
                tokens = block.allowed.row_of_entries()
                kept = (previous[tokens] >= 0) | (not self._is_paired(name))
                tokens, outputs = tokens[kept], block.allowed.indices[kept].astype(np.int64)
                previous, rows, weights = previous[tokens], rows[tokens], None if weights is None else weights[tokens]
            if self._is_paired(name):
                outputs += previous * count
            features = as_features(rows)
            for own in [outputs] if parts is None else (nth[outputs] for nth in parts):
                yield features, torch.from_numpy(own), None if weights is None else torch.from_numpy(weights)


class AmbiguousWordsEncoding(SparseEncoding):
    """CMM+ of Klein and Manning (2002): in prediction, a word that has only one tag is not observed.

    The model must then explain that tag by the previous one, and since the tag dictionary clamps it after the local
    softmax, the evidence flows back to the previous tag. An observed word would explain it away.
    """

    @classmethod
    def complete(cls, options: Options) -> Options:
        if not options.tag_dictionary:
            raise ValueError(f"{options.kind!r} needs a tag dictionary; give tag_dictionary a count of at least 1")
        return options

    def encode(self, chunk: Chunk) -> Columns:
        return self.lexicon.hide_unambiguous(super().encode(chunk), chunk.inputs, self.options.tag_dictionary)


class RepeatedWordsEncoding(SparseEncoding):
    """For the non-Markov CRF, also two keys a token: its word in any case, and the word again if it is capitalised.

    The second has weights of its own because a repeated name keeps its label far more often than a repeated "of".

    With `across_sentences`, a third is the label that the capitalised word last got in an earlier sentence, or -1.
    The column "earlier" has the row of that label, which prediction fills in once it knows it.
    """

    def look_ahead(self, stream: ChunkStream) -> None:
        super().look_ahead(stream)
        opening = [example for chunk in stream.first(1) for example in chunk.examples]
        if self.options.across_sentences and opening and not any(example.position for example in opening):
            raise ValueError(
                "across_sentences needs to know where documents begin, and the training data opens with none of "
                "several sentences; give Documents, or a column file with -DOCSTART- or '# newdoc' lines"
            )

    def observe(self, chunk: Chunk) -> Columns:
        return super().observe(chunk) | self._keys(chunk)

    def finish(self, dataset: Dataset) -> None:
        super().finish(dataset)
        for block in dataset.blocks if self.options.across_sentences else ():
            gold = np.append(block.labels, np.int32(-1))[block.columns.pop("earlier")]
            block.columns["keys"] = dataset.keep(np.column_stack([block.columns["keys"][:, :2], gold]))

    def encode(self, chunk: Chunk) -> Columns:
        return super().encode(chunk) | self._keys(chunk)

    def collate(self, columns: Columns, lengths: Array) -> object:
        return super().collate(columns, lengths), torch.from_numpy(columns["keys"].astype(np.int64))

    def _keys(self, chunk: Chunk) -> Columns:
        keys = _word_keys(chunk)
        if not self.options.across_sentences:
            return {"keys": keys}
        return {"keys": np.insert(keys, 2, -1, axis=1), "earlier": earlier_rows(chunk, keys[:, 1])}


def _nth_entries(rows: Rows) -> Array:
    """A table whose row n has the nth entry of each of the `rows`, or IGNORE where that has fewer."""
    sizes = np.diff(rows.offsets)
    table = np.full((len(sizes), sizes.max()), IGNORE, np.int64)
    table[np.arange(table.shape[1]) < sizes[:, None]] = rows.indices
    return table.T


def _word_keys(chunk: Chunk) -> Array:
    """Keys [N,2] are compared only within a chunk, so each numbers its own words. Feature dicts have none."""
    numbers: dict[str, int] = {}
    keys = []
    for word in words_of(chunk.inputs):
        number = numbers.setdefault(word.casefold(), len(numbers)) if word else -1
        keys += [number, number if word and word[0].istitle() else -1]
    return np.array(keys, np.int32).reshape(-1, 2)
