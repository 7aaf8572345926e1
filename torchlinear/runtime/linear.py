"""A feature-based model as NumPy arrays. `Tagger`, `Classifier` and `runtime.load` all predict with it on the CPU.

A attributes, K labels, O outputs, P pairs, N tokens.
"""

import math
import re
from collections.abc import Iterable, Mapping
from functools import reduce
from typing import Literal, NamedTuple

import numpy as np

from torchlinear.kernels.cpu.arrays import local_scores, make_batch
from torchlinear.kernels.cpu.batch import Array
from torchlinear.kernels.cpu.row_scores import NO_PAIRS, multiply
from torchlinear.runtime.posteriors import ArrayChain, ArraySoftmax, IndependentChain, add_scores, restricted
from torchlinear.runtime.vectors import VectorWeights
from torchlinear.store.description import Arrays, Tables
from torchlinear.store.options import Options
from torchlinear.text.chunks import Chunk
from torchlinear.text.features import Rows
from torchlinear.text.labels.code import LabelCode
from torchlinear.text.labels.transitions import Masks, transition_masks

# What each kind's probabilities are normalised over: a whole path, a label given the earlier ones, or a label alone.
_NORMALISED: dict[str, Literal["path", "step", "token"]] = {
    "crf": "path",
    "maxent": "token",
    **dict.fromkeys(("memm", "mccallum", "ratnaparkhi", "cmm", "cmm+"), "step"),
}
_WEIGHT_NAME = re.compile(
    r"encoder\.(encoder\.)?(encoders\.[01]\.){0,2}(weight|bias|pair_offsets|pair_outputs)|transitions\.(lower\.)?weight"
)


def is_linear(options: Options) -> bool:
    """Whether `LinearModel` can be a model with these options."""
    return options.kind in _NORMALISED and options.beam is None and options.encoder is None


def has_linear_weights(names: Iterable[str]) -> bool:
    """Whether a state dict has no weights but those that `LinearModel` reads."""
    return all(map(_WEIGHT_NAME.fullmatch, names))


class _Linear(NamedTuple):
    """The arrays of a `SparseLinear`, and the shape of one token's scores."""

    weight: Array
    pair_offsets: Array
    pair_outputs: Array
    bias: Array
    shape: tuple[int, ...]

    def scores(self, rows: Rows) -> Array:
        found = multiply((rows.offsets, rows.indices, rows.values), *self[:4], rows.shared)
        return found if len(self.shape) == 1 else found.reshape(len(found), *self.shape)


class LinearModel:
    """Scores sparse rows. It shares its memory with the `weights`, and so follows changes to them.

    Args:
        weights: the torch model's state dict. Its shapes and indices are checked.
        sizes: the number of attributes of each column, "features" and perhaps "paired".
        vectors: the table of static vectors, if the model also has the column "vectors".
    """

    def __init__(
        self,
        options: Options,
        code: LabelCode,
        tables: Tables,
        weights: Arrays,
        sizes: Mapping[str, int],
        vectors: Array | None = None,
    ) -> None:
        self._options, self._tables, self._normalised = options, tables, _NORMALISED[options.kind]
        self._size = size = len(code.names)
        self._reference = None if options.reference is None else code.names.index(options.reference)
        self._linears, self._vectors, self._sums, outputs = {}, None, code.sums(), len(code.outputs)
        encoder = "encoder." if self._sums is None else "encoder.encoder."
        sparse = encoder if vectors is None else f"{encoder}encoders.0."
        if vectors is not None:
            window = outputs, 3 if options.sequences else 1, vectors.shape[1]
            self._vectors = VectorWeights(vectors, _floats(weights, f"{encoder}encoders.1.weight", window))
        for number, (name, count) in enumerate(sizes.items()):
            shape = (size + 1, size) if name == "paired" or options.paired else (outputs,)
            prefix = sparse if len(sizes) == 1 else f"{sparse}encoders.{number}."
            self._linears[name] = _linear(weights, prefix, count, shape)
        self._dtype = self._linears["features"].weight.dtype
        self._transitions: list[tuple[Masks, Array]] = []
        self._kept: tuple[list[bytes], Array] | None = None
        if self._normalised != "token":
            start, stop = options.boundaries, options.boundaries and self._normalised == "path"
            masks = transition_masks(
                size, options.order, start=start, stop=stop, allowed=tables.allowed, seen=tables.free
            )
            self._transitions = [(masks, _floats(weights, "transitions.weight", masks.free.shape))]
            if masks.lower_pairs is not None:
                lower = transition_masks(size, 1, start=start, stop=stop, seen=masks.lower_pairs)
                self._transitions.append((lower, _floats(weights, "transitions.lower.weight", lower.free.shape)))

    @property
    def scores_per_token(self) -> int:
        """About how many numbers decoding holds in memory for a token."""
        histories = (self._size + 1) ** self._options.order if self._normalised == "step" else 0
        return max(histories, self._size, *(math.prod(linear.shape) for linear in self._linears.values()))

    def posterior(self, columns: Mapping[str, Rows], chunk: Chunk, allowed: Array | None) -> ArrayChain | ArraySoftmax:
        """What the model says about a chunk, given that each token takes one of its `allowed` [N,K] states."""
        scores = reduce(add_scores, [linear.scores(columns[name]) for name, linear in self._linears.items()])
        if self._vectors is not None:
            scores = add_scores(scores, self._vectors.scores(columns["vectors"], chunk))
        if self._sums is not None:
            scores = scores @ self._sums
        if not chunk.sequences:
            if self._reference is not None:
                scores[:, self._reference] = 0
            return ArraySoftmax(restricted(scores, allowed), chunk)
        transitions = self._table()
        if self._normalised == "step":
            scores = local_scores(make_batch(scores, transitions, np.array(chunk.offsets, np.int64)))
        independent = self._normalised == "token" and self._tables.allowed is None
        return (IndependentChain if independent else ArrayChain)(restricted(scores, allowed), transitions, chunk)

    def _table(self) -> Array:
        """The transitions. They are made again only when their weights have changed, which matters for one sentence."""
        kept, weights = self._kept, [weight.tobytes() for _, weight in self._transitions]
        if kept is None or kept[0] != weights:
            terms = [np.where(each.free, weight, each.fixed) for each, weight in self._transitions]
            if not terms:
                allowed = self._tables.allowed
                terms = [np.zeros((self._size + 1,) * 2) if allowed is None else np.where(allowed, 0, -np.inf)]
            kept = self._kept = weights, reduce(np.add, terms).astype(self._dtype, copy=False)
        return kept[1]


def _floats(weights: Arrays, name: str, shape: tuple[int, ...]) -> Array:
    found = weights[name]
    if found.shape != shape or found.dtype.kind != "f":
        raise ValueError(
            f"the array 'model.{name}' must be floats {list(shape)}, got {found.dtype} {list(found.shape)}"
        )
    return np.require(found, np.promote_types(found.dtype, np.float32), "C")


def _linear(weights: Arrays, prefix: str, count: int, shape: tuple[int, ...]) -> _Linear:
    size = math.prod(shape)
    offsets, outputs = (weights.get(prefix + name, NO_PAIRS) for name in ("pair_offsets", "pair_outputs"))
    listed = prefix + "pair_offsets" in weights
    if listed and not (
        offsets.dtype == outputs.dtype == np.int32
        and (offsets.shape, outputs.ndim) == ((count + 1,), 1)
        and (offsets[0], offsets[-1]) == (0, len(outputs))
        and (offsets[1:] >= offsets[:-1]).all()
        and 0 <= outputs.min(initial=0) <= outputs.max(initial=0) < size
    ):
        raise ValueError(
            f"{prefix}pair_offsets and {prefix}pair_outputs are damaged: they must be in range and in order"
        )
    weight = _floats(weights, prefix + "weight", outputs.shape if listed else (count, size))
    bias = _floats(weights, prefix + "bias", (size,)) if prefix + "bias" in weights else np.zeros(size, weight.dtype)
    return _Linear(weight, offsets, outputs, bias, shape)
