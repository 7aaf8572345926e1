"""A trained tagger or classifier on torch: an encoding with its label code, a head, and the module that they built."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from torchlinear.inference.layout import Layout
from torchlinear.kernels import backends
from torchlinear.pipeline.blocks import Array, Columns
from torchlinear.pipeline.earlier_sentences import earlier_labels
from torchlinear.pipeline.encodings.base import Encoding
from torchlinear.pipeline.encodings.features import FeatureEncoding
from torchlinear.pipeline.encodings.sparse import SparseEncoding
from torchlinear.pipeline.encodings.vectors import VectorEncoding
from torchlinear.pipeline.heads import Head
from torchlinear.pipeline.posteriors import ChainPosterior, ClassPosterior
from torchlinear.runtime.linear import LinearModel, has_linear_weights, is_linear
from torchlinear.runtime.prediction import Prepared
from torchlinear.store.description import Json
from torchlinear.store.options import Options
from torchlinear.text.chunks import Chunk
from torchlinear.text.features import Featurizer
from torchlinear.text.labels.code import LabelCode
from torchlinear.text.labels.posterior import Posterior
from torchlinear.text.lexicon import Lexicon

_SHARED = (torch.float32, torch.float64, torch.int32)


@dataclass
class Inputs:
    """A chunk's columns, and the tensors that were made of them if the torch module has been asked."""

    columns: Columns
    tensors: tuple[object, Layout | None] | None = None


@dataclass(eq=False)
class Parts:
    """All that prediction needs.

    Attributes:
        training: how the model was trained, as it is written in its file.
    """

    encoding: Encoding
    head: Head
    model: nn.Module
    training: Json = field(default_factory=dict)
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    _linear: tuple[list[int], LinearModel | None] | None = None

    @property
    def options(self) -> Options:
        """The options, with those that depend on the training data filled in."""
        return self.encoding.options

    @property
    def code(self) -> LabelCode:
        """The label code."""
        return self.encoding.code

    @property
    def lexicon(self) -> Lexicon:
        """The words of the training data."""
        return self.encoding.lexicon

    @property
    def featurizer(self) -> Featurizer | None:
        """The named features and their vocabulary, if the encoding has any."""
        return next((term.featurizer for term in self.encoding.terms if isinstance(term, FeatureEncoding)), None)

    @property
    def scores_per_token(self) -> int:
        """About how many numbers decoding holds in memory for a token."""
        return self.head.scores_in_decoding(self.encoding)

    def to(self, device: torch.device) -> "Parts":
        """Move the model to a device."""
        self.model.to(device)
        self.encoding.to(device)
        self.device = device
        return self

    def encode(self, chunk: Chunk) -> Inputs:
        """The chunk as its encoding gives it."""
        return Inputs(self.encoding.encode(chunk))

    def posterior(self, prepared: Prepared) -> Posterior:
        """What the model says about a chunk that `encode` encoded."""
        if (linear := self._linear_model()) is not None:
            return linear.posterior(prepared.inputs.columns, prepared.chunk, prepared.allowed)
        return self.torch_posterior(prepared)

    def torch_posterior(self, prepared: Prepared) -> ChainPosterior | ClassPosterior:
        """The same from the torch module."""
        inputs, layout = self.tensors(prepared)
        allowed = None if prepared.allowed is None else torch.from_numpy(prepared.allowed).to(self.device)
        if layout is None:
            return ClassPosterior(self.head, self.model, inputs, allowed)
        if self.options.across_sentences:
            inputs = self._with_earlier_labels(inputs, prepared.inputs.columns["earlier"], layout, allowed)
        return ChainPosterior(self.head, self.model, inputs, layout, allowed)

    def tensors(self, prepared: Prepared) -> tuple[object, Layout | None]:
        """The module's input, and a tagger's layout, on the model's device."""
        encoded: Inputs = prepared.inputs
        if encoded.tensors is None:
            lengths = prepared.chunk.lengths
            layout = Layout.from_lengths(lengths.tolist()).to(self.device) if prepared.chunk.sequences else None
            encoded.tensors = self.moved(self.encoding.collate(encoded.columns, lengths)), layout
        return encoded.tensors

    def _with_earlier_labels(self, inputs: Any, earlier: Array, layout: Layout, allowed: torch.Tensor | None) -> object:
        """The non-Markov CRF's input, whose last key is now the label predicted in earlier sentences."""
        features, keys = inputs

        def given(labels: torch.Tensor) -> object:
            return features, torch.column_stack([keys[:, :-1], labels])

        @torch.no_grad()
        def decode(labels: torch.Tensor, some: Layout) -> torch.Tensor:
            return ChainPosterior(self.head, self.model, given(labels), some, allowed).distribution().viterbi()

        return given(earlier_labels(decode, torch.from_numpy(earlier).to(keys), layout))

    def _linear_model(self) -> LinearModel | None:
        """The model as arrays that share the module's memory, if it is one that the runtime can predict with."""
        encoding, *others = self.encoding.terms
        if not isinstance(encoding, SparseEncoding) or not is_linear(self.options):
            return None
        tensors = _tensors_of(self.model)
        if not backends.numba_serves(tensors[0]):
            return None
        # New tensors may have taken the place of the old ones, as they do in a change of dtype.
        addresses = [tensor.data_ptr() for tensor in tensors]
        if self._linear is None or self._linear[0] != addresses:
            weights, linear = self.model.state_dict(), None
            shared = all(each.dtype in _SHARED and each.is_contiguous() for each in weights.values())
            if shared and has_linear_weights(weights):
                table = next((term.vectors.table for term in others if isinstance(term, VectorEncoding)), None)
                arrays = {name: tensor.numpy() for name, tensor in weights.items()}
                linear = LinearModel(
                    self.options, self.code, self.head.tables, arrays, encoding.featurizer.sizes, table
                )
            self._linear = addresses, linear
        return self._linear[1]

    def moved(self, inputs: object) -> object:
        """Tensors, or tuples of them, on the model's device."""
        if self.device.type == "cpu":
            return inputs
        return tuple(map(self.moved, inputs)) if isinstance(inputs, tuple) else inputs.to(self.device)  # type: ignore[attr-defined]


def _tensors_of(module: nn.Module) -> list[torch.Tensor]:
    """Its parameters and buffers, several times faster than `parameters()`, which matters for one sentence."""
    found = [each for each in (*module._parameters.values(), *module._buffers.values()) if each is not None]
    for child in module._modules.values():
        found += [] if child is None else _tensors_of(child)
    return found
