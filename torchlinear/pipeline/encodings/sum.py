"""The encoding of a model with an `encoder` or `vectors`: the sum of their scores and those of named features."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from torchlinear.models.encoders import Sum
from torchlinear.networks.padded import PaddedVectors
from torchlinear.pipeline.blocks import Array, Block, Columns
from torchlinear.pipeline.dataset import ChunkStream, Dataset
from torchlinear.pipeline.encodings.base import Encoding, Pass
from torchlinear.pipeline.encodings.frozen import FrozenEncoding
from torchlinear.pipeline.encodings.networks import BiLSTMEncoding, ModuleEncoding, TransformerEncoding
from torchlinear.pipeline.encodings.sparse import SparseEncoding
from torchlinear.pipeline.encodings.vectors import VectorEncoding
from torchlinear.store.description import Arrays, Json, StoredModel
from torchlinear.store.options import BILSTM, MODULE, NO_FEATURES, Options
from torchlinear.text.chunks import Chunk
from torchlinear.text.errors import quote
from torchlinear.text.features import Function
from torchlinear.text.labels.code import LabelCode
from torchlinear.text.lexicon import Lexicon
from torchlinear.text.vectors import reading

_OF_FEATURES = ("min_count", "hash_size", "min_pair_count", "paired")


class SumEncoding(Encoding):
    """Its `terms` are the named features, the static vectors and the encoder, as far as it has them, in that order."""

    def __init__(self, options: Options, code: LabelCode, lexicon: Lexicon) -> None:
        super().__init__(options, code, lexicon)
        self._terms = self._new_terms(with_features=_has_features(options))

    @classmethod
    def complete(cls, options: Options) -> Options:
        if options.freeze and options.encoder in (None, BILSTM, MODULE):
            raise ValueError(
                "freeze needs a pretrained transformer, such as encoder='distilbert/distilbert-base-uncased'; "
                "to freeze parts of your own module, call requires_grad_(False) on them"
            )
        if options.features == NO_FEATURES and options.gazetteers:
            return options.replace(features=[])
        return options

    def check(self) -> None:
        options, unused = self.options, Options(self.options.task, self.options.kind).settings
        if not _has_features(options):
            if options.encoder is None:
                raise ValueError(f"features={NO_FEATURES!r} needs an encoder; vectors go beside named features")
            if odd := [name for name in _OF_FEATURES if options.settings[name] != unused[name]]:
                raise ValueError(f"{odd[0]} is about named features, and this model has none; add features='auto'")
        if options.encoder == MODULE:
            if not isinstance(options.module, nn.Module):
                raise TypeError(f"encoder must be a name, a folder or an nn.Module, got {quote(options.module)}")
            PaddedVectors(options.module)
        elif options.encoder not in (None, BILSTM):
            _check_pretrained(str(options.encoder), "encoder")
        if options.vectors is not None and not reading.is_file(options.vectors):
            _check_pretrained(options.vectors, "vectors")

    @property
    def terms(self) -> Sequence[Encoding]:
        return self._terms

    @property
    def num_outputs(self) -> int:
        return max(term.num_outputs for term in self._terms)

    @property
    def sees_previous_label(self) -> bool:
        return any(term.sees_previous_label for term in self._terms)

    def to(self, device: torch.device) -> None:
        for term in self._terms:
            term.to(device)

    @contextmanager
    def passing(self, work: Pass) -> Iterator[None]:
        with ExitStack() as stack:
            for term in self._terms:
                stack.enter_context(term.passing(work))
            yield

    def look_ahead(self, stream: ChunkStream) -> None:
        for term in self._terms:
            term.look_ahead(stream)
        self.has_transitions = all(term.has_transitions for term in self._terms)

    def observe(self, chunk: Chunk) -> Columns:
        return {name: column for term in self._terms for name, column in term.observe(chunk).items()}

    def finish(self, dataset: Dataset) -> None:
        for term in self._terms:
            term.finish(dataset)

    def encode(self, chunk: Chunk) -> Columns:
        return {name: column for term in self._terms for name, column in term.encode(chunk).items()}

    def padded_sizes(self, block: Block) -> Array | None:
        return self._terms[-1].padded_sizes(block)

    def collate(self, columns: Columns, lengths: Array) -> object:
        return tuple(term.collate(columns, lengths) for term in self._terms)

    def module(self) -> nn.Module:
        return Sum(*(term.module() for term in self._terms))

    def functions(self) -> list[Function]:
        return [function for term in self._terms for function in term.functions()]

    def state(self) -> tuple[Json, Arrays]:
        description: Json = {}
        arrays: Arrays = {}
        for own_description, own_arrays in (term.state() for term in self._terms):
            description, arrays = description | own_description, arrays | own_arrays
        return description, arrays

    def restore(self, stored: StoredModel, functions: Sequence[Function]) -> None:
        # The options in a file do not say which features there are.
        with_features = "features" in stored.description.encoding
        self.options = self.options.replace(features="auto" if with_features else NO_FEATURES)
        self._terms = self._new_terms(with_features=with_features)
        for_features = functions[:-1] if self.options.encoder == MODULE else functions  # The module comes last.
        for term in self._terms:
            term.options = self.options
            term.restore(stored, functions if isinstance(term, ModuleEncoding) else for_features)
            self.options = term.options

    def _new_terms(self, *, with_features: bool) -> list[Encoding]:
        options = self.options
        kinds: list[type[Encoding]] = [SparseEncoding] if with_features else []
        if options.vectors is not None and options.encoder != BILSTM:  # The BiLSTM takes them as its input.
            kinds.append(VectorEncoding)
        if options.encoder is not None:
            pretrained = FrozenEncoding if options.freeze else TransformerEncoding
            kinds.append({BILSTM: BiLSTMEncoding, MODULE: ModuleEncoding}.get(options.encoder, pretrained))
        return [kind(options, self.code, self.lexicon) for kind in kinds]


def _has_features(options: Options) -> bool:
    return bool(options.features != NO_FEATURES)


def _check_pretrained(name: str, role: str) -> None:
    from torchlinear.networks import pretrained

    pretrained.checked_config(name, role)
