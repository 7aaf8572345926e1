"""What an encoding does. B sequences, N tokens, K names and O outputs of the label code."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import nn

from torchlinear.models.encoders import SumOfParts
from torchlinear.pipeline.blocks import Array, Block, Columns
from torchlinear.pipeline.dataset import ChunkStream, Dataset
from torchlinear.store.description import Arrays, Json, StoredModel
from torchlinear.store.options import Options
from torchlinear.text.chunks import Chunk
from torchlinear.text.features import Function
from torchlinear.text.labels.code import LabelCode
from torchlinear.text.lexicon import Lexicon
from torchlinear.training.distributed import Ranks


@dataclass(frozen=True)
class Pass:
    """A pass over the training or the dev data, as an encoding that takes long needs to know it.

    Attributes:
        name: what a progress bar calls the data.
        count: gives the number of its examples.
        progress: the Trainer's option.
    """

    name: str
    count: Callable[[], int]
    ranks: Ranks
    progress: bool | None
    cache_dir: str | os.PathLike[str] | None


class Encoding(ABC):
    """Turns examples into arrays, and gives the module that scores them. A trained one is only read.

    Training calls `look_ahead`, `observe` on each chunk, `finish`, `module` and `initialise`, in that order. Loading
    calls `restore` and `module`. The label code and the lexicon are complete from `finish` or `restore` on.

    Attributes:
        has_transitions: False if the model is to have no weights for pairs of labels.
        title: what `explain` calls its scores, if they are not those of named features.
    """

    has_transitions = True
    title = ""

    def __init__(self, options: Options, code: LabelCode, lexicon: Lexicon) -> None:
        self.options, self.code, self.lexicon = options, code, lexicon

    @classmethod
    def complete(cls, options: Options) -> Options:
        """Fill in the defaults that depend on other options, and refuse options that do not go together."""
        return options

    def check(self) -> None:  # noqa: B027
        """Before any data is read, refuse what a new model could not be trained with, such as a missing file."""

    @property
    def terms(self) -> Sequence["Encoding"]:
        """The encodings whose scores add up to this one's."""
        return [self]

    @property
    def num_outputs(self) -> int:
        """How many scores the module gives a token."""
        return len(self.code.outputs)

    @property
    def sees_previous_label(self) -> bool:
        """Whether the module gives a token a row of scores for each previous label."""
        return False

    def to(self, device: torch.device) -> None:  # noqa: B027
        """Take note of the model's device, and move there what is no part of the module."""

    def passing(self, work: Pass) -> AbstractContextManager[None]:
        """The context in which the training data is observed, and in which the dev data is encoded."""
        return nullcontext()

    def look_ahead(self, stream: ChunkStream) -> None:  # noqa: B027
        """Learn from the training data what must be known before any of it is encoded."""

    def observe(self, chunk: Chunk) -> Columns:
        """Encode a chunk of training data, and learn from it. The result may be a draft, for `finish` to change."""
        return self.encode(chunk)

    def finish(self, dataset: Dataset) -> None:  # noqa: B027
        """Settle what depends on all the training data, and bring this encoding's columns in `dataset` up to date."""

    @abstractmethod
    def encode(self, chunk: Chunk) -> Columns:
        """The chunk as arrays [N,...] or sparse rows, under names of this encoding's own."""

    def padded_sizes(self, block: Block) -> Array | None:
        """The positions [B] that each sequence takes in the module, if it pads; mini-batches are then cut by these."""
        return None

    @abstractmethod
    def collate(self, columns: Columns, lengths: Array) -> object:
        """The module's input, on the CPU, for sequences of these `lengths` [B]: tensors, or a tuple of them."""

    def module(self) -> nn.Module:
        """An untrained module from `collate`'s result to scores [N,O]. Its weights are saved with the model."""
        raise TypeError(f"{type(self).__name__} gives no scores, so it needs a generative head")

    def scorer(self) -> nn.Module:
        """The `module`, giving scores [N,K]: where names have parts, those of its outputs are added up."""
        sums = self.code.sums()
        return self.module() if sums is None else SumOfParts(self.module(), sums)

    def initialise(self, model: nn.Module, dataset: Dataset) -> None:  # noqa: B027
        """Set what the new model takes from the data before training."""

    def functions(self) -> list[Function]:
        """The user's functions that it calls. A file holds only their names, so loading asks for them again."""
        return []

    def state(self) -> tuple[Json, Arrays]:
        """What `restore` needs beside the options and the weights."""
        return {}, {}

    def restore(self, stored: StoredModel, functions: Sequence[Function]) -> None:  # noqa: B027
        """Take up `state` again from a file, raising ValueError if it is not sound."""
