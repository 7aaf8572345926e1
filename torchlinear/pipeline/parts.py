"""A trained tagger or classifier on torch: an encoding with its label code, a head, and the module that they built."""

from dataclasses import dataclass, field

import torch
from torch import nn

from torchlinear.inference.layout import Layout
from torchlinear.pipeline.encodings.base import Encoding
from torchlinear.pipeline.encodings.features import FeatureEncoding
from torchlinear.pipeline.heads import Head
from torchlinear.pipeline.posteriors import ChainPosterior, ClassPosterior
from torchlinear.runtime.prediction import Prepared
from torchlinear.store.description import Json
from torchlinear.store.options import Options
from torchlinear.text.chunks import Chunk
from torchlinear.text.features import Featurizer
from torchlinear.text.labels.code import LabelCode
from torchlinear.text.lexicon import Lexicon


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
        return self.encoding.featurizer if isinstance(self.encoding, FeatureEncoding) else None

    @property
    def scores_per_token(self) -> int:
        """About how many numbers decoding holds in memory for a token."""
        return self.head.scores_in_decoding(self.encoding)

    def to(self, device: torch.device) -> "Parts":
        """Move the model to a device."""
        self.model.to(device)
        self.device = device
        return self

    def encode(self, chunk: Chunk) -> tuple[object, Layout | None]:
        """The `inputs` of the model for a chunk, and a tagger's layout, on the model's device."""
        lengths = chunk.lengths
        inputs = self._moved(self.encoding.collate(self.encoding.encode(chunk), lengths))
        return inputs, Layout.from_lengths(lengths.tolist()).to(self.device) if chunk.sequences else None

    def posterior(self, prepared: Prepared) -> ChainPosterior | ClassPosterior:
        """What the model says about a chunk that `encode` encoded."""
        inputs, layout = prepared.inputs
        allowed = None if prepared.allowed is None else torch.from_numpy(prepared.allowed).to(self.device)
        if layout is None:
            return ClassPosterior(self.head, self.model, inputs, allowed)
        return ChainPosterior(self.head, self.model, inputs, layout, allowed)

    def _moved(self, inputs: object) -> object:
        if self.device.type == "cpu":
            return inputs
        return tuple(map(self._moved, inputs)) if isinstance(inputs, tuple) else inputs.to(self.device)  # type: ignore[attr-defined]
