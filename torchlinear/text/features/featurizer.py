"""The featurizer: runs the sources over chunks of input, and numbers the attributes they name."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from torchlinear.text.errors import notify, quote
from torchlinear.text.features import storage
from torchlinear.text.features.dicts import Dicts, DictSource, Function
from torchlinear.text.features.finding import TemplateFinder
from torchlinear.text.features.gazetteer import Gazetteer
from torchlinear.text.features.numbering import Hashing, Numbering
from torchlinear.text.features.presets import Preset
from torchlinear.text.features.rows import Encoded, Rows, merge_rows
from torchlinear.text.features.source import Attributes, Recipe, Source, stored, whole_number
from torchlinear.text.features.strings import Strings
from torchlinear.text.features.templates import Template
from torchlinear.text.features.tokens import Tokens
from torchlinear.text.features.usage import Usage
from torchlinear.text.features.vocabulary import MAX_ATTRIBUTES

FeatureSpec: TypeAlias = "str | os.PathLike[str] | Source | Recipe | Callable[..., Any] | Sequence[FeatureSpec]"

_Finder = Callable[[Tokens, bool], Rows]

_VERSION = 1
_SPACES = ("attributes", "paired_attributes")


class Featurizer:
    """Turns sentences, or a classifier's examples, into sparse rows of attribute ids.

    Input comes in chunks, each a list of sentences (or examples). Once fitted, a featurizer is thread-safe and
    pickles. Fitting it again adds attributes and keeps every old id.

    Args:
        features: a preset's name, a `Preset`, `Template`, path of a template (not a str), `Gazetteer`, `Dicts`,
            `WordNgrams`, `ColumnTuples` or function, or a list of these.
        sequences: False for a classifier, whose examples are one row each.
        min_count: leave out attributes that occur in the fitted data fewer times than this.
        hash_size: keep no vocabulary, and hash names to this many ids.
    """

    fills_gaps = False  # Whether to learn `Dicts.with_typical_numbers`. Only a linear classifier has a use for them.
    _matched: frozenset[str] = frozenset()  # The names of the gazetteers that have matched in training.
    _finders: list[list[_Finder | None]] | None = None  # Made at the first `transform`, and never pickled.

    def __init__(
        self,
        features: FeatureSpec = "auto",
        *,
        sequences: bool = True,
        min_count: int = 1,
        hash_size: int | None = None,
    ) -> None:
        self.sequences = bool(sequences)
        self.min_count = whole_number("min_count", min_count, 1, MAX_ATTRIBUTES)
        self.hash_size = None if hash_size is None else whole_number("hash_size", hash_size, 1, MAX_ATTRIBUTES)
        if self.hash_size is not None and self.min_count > 1:
            raise ValueError("min_count needs a vocabulary and hash_size keeps none; give only one of them")
        self._given = _listed(features)
        if not 1 <= len(self._given) <= storage.MAX_SOURCES:
            raise ValueError(f"features must list 1 to {storage.MAX_SOURCES} kinds, got {len(self._given)}")
        if self.has_paired and not sequences:
            raise ValueError("a classifier has no previous label, so it cannot use paired features or B lines")
        self._expanded = False
        self._numberings = [Numbering() if self.hash_size is None else Hashing(self.hash_size) for _ in _SPACES]
        self._fitted = False
        self.word_counts: Counter[str] = Counter()
        self._usage: Usage | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_finders": None}

    @classmethod
    def from_names(cls, features: FeatureSpec, names: Sequence[str]) -> "Featurizer":
        """A fitted featurizer for sentences, whose attribute i is ``names[i]``."""
        featurizer = cls(features)
        featurizer._numberings[0] = _numbering(Strings.pack(names))
        featurizer._fitted = True
        return featurizer

    @property
    def sources(self) -> list[Source | Recipe]:
        """The kinds of features in use. Presets are written out from the first input on."""
        return self._given

    @property
    def num_attributes(self) -> int:
        """How many ids `Encoded.rows` can hold."""
        return len(self._numberings[0])

    @property
    def num_paired(self) -> int:
        """How many ids `Encoded.paired` can hold."""
        return len(self._numberings[1]) if self.has_paired else 0

    @property
    def sizes(self) -> dict[str, int]:
        """How many ids each of `Encoded.columns` can hold."""
        return {"features": self.num_attributes} | ({"paired": self.num_paired} if self.has_paired else {})

    @property
    def has_paired(self) -> bool:
        """Whether some attributes are weighed by the previous label too."""
        return any(source.has_paired for source in self._given)

    @property
    def transitions(self) -> bool:
        """False if the features are only templates, and none has the bare B line that asks for transition weights."""
        return any(source.transitions for source in self._given)

    @property
    def needs_word_counts(self) -> bool:
        """Whether `count_words` must see all the data before `observe` sees any."""
        return any(source.needs_word_counts for source in self._given)

    @property
    def needs_usage(self) -> bool:
        """Whether some features stay empty unless `count_usage` is called before `fit` or `observe`."""
        return self.sequences and not self._expanded and any(source.needs_usage for source in self._given)

    @property
    def counts_words(self) -> bool:
        """Whether `count_words` has a use: before the first fit if it is needed, and again before a further one."""
        return self.needs_word_counts or (self._fitted and any(each.reads_word_counts for each in self._templates()))

    @property
    def counts_usage(self) -> bool:
        """The same for `count_usage`."""
        return self.needs_usage or self._earlier_usage() is not None

    def untrained_sources(self) -> list[Source | Recipe]:
        """`sources`, without what they have learnt from data."""
        return list(map(_untrained, self._given))

    def count_usage(
        self,
        sentences: Iterable[Any],
        labels: Sequence[Sequence[str | None]],
        *,
        earlier_counts: Mapping[str, int] | None = None,
    ) -> None:
        """Learn each word's usual labels and case from labelled sentences, all given at once.

        A fitted featurizer adds this to what it knows, which weighs as much as `earlier_counts` say of each word.
        """
        if not self.counts_usage:
            raise ValueError("these features do not read usual labels, or are already fitted without them")
        tokens = Tokens(sentences, sequences=True)
        self._usage = Usage.count(tokens, labels, self._earlier_usage(), earlier_counts or {})

    def fit(self, chunks: Iterable[Iterable[Any]]) -> list[Encoded]:
        """Learn the attributes of all the chunks, and return the chunks encoded."""
        if self.needs_word_counts:
            chunks = [part if isinstance(part, Sequence) else list(part) for part in chunks]
            start = 0
            for part in chunks:
                start += self.count_words(part, start=start)
        encoded: list[Encoded] = []
        start = 0
        for chunk in chunks:
            encoded.append(self.observe(chunk, start=start))
            start += len(encoded[-1].lengths)
        self.finish()
        for number, draft in enumerate(encoded):
            encoded[number] = self.renumber(draft)
        return encoded

    def count_words(self, inputs: Iterable[Any], *, start: int = 0) -> int:
        """Add a chunk's words to `word_counts`, and return how many sentences it has."""
        chunk = Tokens(inputs, sequences=self.sequences, start=start)
        words, types = chunk.column(0)
        for word, count in zip(words, np.bincount(types).tolist()):
            self.word_counts[word] += count
        return len(chunk.lengths)

    def observe(self, inputs: Iterable[Any], *, start: int = 0) -> Encoded:
        """Count a chunk's attributes, and return it under draft ids for `renumber`.

        `start` is the number of the chunk's first sentence, for error messages.
        """
        chunk = Tokens(inputs, sequences=self.sequences, start=start)
        if chunk.tokens and (not self._expanded or self.word_counts or self._usage is not None):
            self._expand(chunk)
        if chunk.tokens:
            self._matched |= {each.name for each in self._unmatched() if len(each.extract(chunk)[0].names)}
        extracted = zip(self._numberings, self._extract(chunk))
        return self._merged(chunk, [list(map(numbering.observe, found)) for numbering, found in extracted])

    def finish(self) -> None:
        """Settle the vocabulary, from all that was observed."""
        if not (self._expanded or self._fitted):
            raise ValueError(f"there are no {'tokens' if self.sequences else 'examples'} to learn features from")
        for gazetteer in self._unmatched():
            notify(
                f"the gazetteer {quote(gazetteer.name)} matches nothing in the training data, so it has no effect; "
                "an entry is a name alone, with its words cut and capitalised as in the sentences"
            )
        for numbering in self._numberings:
            numbering.finish(self.min_count)
        self._fitted, self._finders = True, None

    def renumber(self, draft: Encoded) -> Encoded:
        """A chunk from `observe`, under the ids that `finish` has since given."""
        self._require_fitted()
        paired = None if draft.paired is None else self._numberings[1].renumber(draft.paired)
        return Encoded(draft.lengths, self._numberings[0].renumber(draft.rows), paired)

    def transform(self, inputs: Iterable[Any], *, start: int = 0, share: bool = False) -> Encoded:
        """Encode a chunk, leaving out attributes that are not in the vocabulary. For `share`, see `Rows.shared`."""
        self._require_fitted()
        chunk = Tokens(inputs, sequences=self.sequences, start=start)
        if self._finders is None:
            self._finders = [[_finder(source, *space) for source in self._written_out()] for space in self._spaces()]
        found = [[find(chunk, share) for find in finders if find and chunk.tokens] for finders in self._finders]
        return self._merged(chunk, found)

    def names(self, ids: ArrayLike | None = None, *, paired: bool = False) -> list[str]:
        """The names of some attribute ids, or of all. Hashed ids have none, and are shown as ``#123``."""
        size = self.num_paired if paired else self.num_attributes
        chosen = np.arange(size) if ids is None else np.asarray(ids, np.int64).reshape(-1)
        if len(chosen) and not 0 <= chosen.min() <= chosen.max() < size:
            raise ValueError(f"ids must be from 0 to {size - 1}, got {chosen.min()} to {chosen.max()}")
        return self._numberings[paired].names(chosen)

    def lookup(self, names: Sequence[str], *, paired: bool = False) -> NDArray[np.int32]:
        """The id of each attribute name, or -1."""
        if isinstance(names, str):
            raise TypeError(f"names must be a list, got {quote(names)}")
        return self._numberings[paired].find(Strings.pack(names))

    def explain(self, sentence: Any, *, paired: bool = False) -> list[list[tuple[str, float, int]]]:
        """For each token of one sentence (or for one example), its attributes: name, value, and id or -1."""
        self._require_fitted()
        chunk = Tokens([sentence], sequences=self.sequences)
        tokens: list[list[tuple[str, float, int]]] = [[] for _ in chunk.tokens]
        for packed, rows in self._extract(chunk)[paired]:
            names, ids = packed.unpack(), self._numberings[paired].find(packed).tolist()
            values = [1.0] * len(rows.indices) if rows.values is None else rows.values.tolist()
            entries = [(names[index], value, ids[index]) for index, value in zip(rows.indices.tolist(), values)]
            for token, (first, last) in zip(tokens, pairwise(rows.offsets.tolist())):
                token += entries[first:last]
        return tokens

    def state(self) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
        """The fitted featurizer as a JSON object and named arrays."""
        self._require_fitted()
        sources, arrays = storage.store_sources(self._written_out())
        for space, numbering in zip(_SPACES, self._numberings):
            if isinstance(numbering, Numbering):
                arrays |= storage.strings_to_arrays(numbering.vocabulary.names, space)
        options = {"sequences": self.sequences, "min_count": self.min_count, "hash_size": self.hash_size}
        return {"version": _VERSION, **options, "sources": sources}, arrays

    @classmethod
    def from_state(
        cls,
        config: Mapping[str, Any],
        arrays: Mapping[str, NDArray[Any]],
        *,
        functions: Sequence[Callable[..., Any] | Function] = (),
    ) -> "Featurizer":
        """The featurizer whose `state` this is; a ValueError if it is damaged. `functions` are the user's, again."""
        if not isinstance(config, Mapping) or config.get("version") != _VERSION:
            raise ValueError(f"the stored features are not of version {_VERSION}; they may be from a newer torchlinear")
        configs = stored(config, "sources", list)
        matched = storage.match_functions(storage.function_names(configs), functions)
        try:
            featurizer = cls(
                storage.restore_sources(configs, arrays, matched),
                sequences=stored(config, "sequences", bool),
                min_count=stored(config, "min_count", int),
                hash_size=config.get("hash_size", 0),
            )
            if featurizer.hash_size is None:
                featurizer._numberings = [_numbering(storage.strings_from_arrays(arrays, space)) for space in _SPACES]
        except ValueError as error:
            raise ValueError(f"the stored features are damaged: {error}") from None
        featurizer._fitted = True
        return featurizer

    def _require_fitted(self) -> None:
        if not self._fitted:
            raise ValueError("the features are not fitted; call fit() first")

    def _expand(self, chunk: Tokens) -> None:
        """Replace each recipe by its sources for input like `chunk`, and tell templates what is known about words."""
        if self.needs_word_counts and not self.word_counts:
            raise ValueError("these features treat rare words apart; pass all the data to count_words() first")
        sources = _flat(source.sources(chunk) if isinstance(source, Recipe) else [source] for source in self._given)
        self._given = [self._informed(source) if isinstance(source, Template) else source for source in sources]
        self._given = [each.with_probe(chunk) if isinstance(each, Function) else each for each in self._given]
        if self.fills_gaps and not self._fitted:
            self._given = [each.with_typical_numbers(chunk) if type(each) is Dicts else each for each in self._given]
        self._expanded = True
        self.word_counts, self._usage = Counter(), None

    def _informed(self, template: Template) -> Template:
        if template.needs_word_counts or (self._fitted and template.reads_word_counts):
            template = template.with_word_counts(self.word_counts, add=True)
        recounted = self._fitted and template.usage is not None and self._usage is not None
        return template.with_usage(self._usage) if template.needs_usage or recounted else template

    def _unmatched(self) -> list[Gazetteer]:
        gazetteers = [] if self._fitted else [source for source in self._given if isinstance(source, Gazetteer)]
        return [gazetteer for gazetteer in gazetteers if gazetteer.name not in self._matched]

    def _templates(self) -> list[Template]:
        return [source for source in self._given if isinstance(source, Template)]

    def _earlier_usage(self) -> Usage | None:
        return next((each.usage for each in self._templates() if self._fitted and each.usage is not None), None)

    def _written_out(self) -> list[Source]:
        return [source for source in self._given if isinstance(source, Source)]

    def _extract(self, chunk: Tokens) -> tuple[list[Attributes], list[Attributes]]:
        found = [source.extract(chunk) for source in self._written_out()] if chunk.tokens else []
        return [plain for plain, _ in found], [paired for _, paired in found if paired is not None]

    def _spaces(self) -> list[tuple[Numbering | Hashing, bool]]:
        """Each numbering in use, and whether its attributes are paired."""
        return list(zip(self._numberings, (False, True)[: 1 + self.has_paired]))

    def _merged(self, chunk: Tokens, found: list[list[Rows]]) -> Encoded:
        """The rows of all the sources together, from a list of them for each numbering."""
        merged = [
            merge_rows(parts, len(chunk.tokens), parts[-1].num_attributes if parts else len(numbering))
            for parts, numbering in zip(found, self._numberings)
        ]
        return Encoded(chunk.lengths, merged[0], merged[1] if merged[1:] and self.has_paired else None)


def _finder(source: Source, numbering: Numbering | Hashing, paired: bool) -> _Finder | None:
    """What gives the ids of a source's plain or paired attributes, if it has any such."""
    if paired and not source.has_paired:
        return None
    if isinstance(source, Template) and isinstance(numbering, Numbering):
        return TemplateFinder(source, numbering.vocabulary, paired=paired)

    def find_by_name(chunk: Tokens, share: bool) -> Rows:
        if share and isinstance(source, DictSource) and isinstance(numbering, Numbering):
            return source.find(chunk, numbering.vocabulary)
        attributes = source.extract(chunk)[paired]
        assert attributes is not None
        return attributes.rows.renumbered(numbering.find(attributes.names), len(numbering))

    return find_by_name


def _untrained(source: Source | Recipe) -> Source | Recipe:
    if type(source) is Dicts:
        return Dicts(skip=source.skip, normalize=source.normalize)
    return Template(source.text, rare_below=source.rare_below) if isinstance(source, Template) else source


def _numbering(names: Strings) -> Numbering:
    numbering = Numbering(names)
    if len(numbering) != len(names):
        raise ValueError("an attribute name occurs twice")
    return numbering


def _flat(lists: Iterable[Iterable[Any]]) -> list[Any]:
    return [item for items in lists for item in items]


def _listed(features: FeatureSpec) -> list[Source | Recipe]:
    if isinstance(features, Source | Recipe):
        return [features]
    if isinstance(features, str):
        return [Preset(features)]
    if isinstance(features, os.PathLike):
        return [Template.read(features)]
    if isinstance(features, list | tuple):
        return _flat(map(_listed, features))
    if callable(features) and not isinstance(features, type):
        return [Function(features)]
    raise TypeError(
        f"features must be a preset's name, a Template, a function or a list of such, got {quote(features)}"
    )
