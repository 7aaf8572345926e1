"""A word as what an HMM's state emits: after Weischedel et al. (1993) at order 1, and TnT (Brants 2000) at order 2."""

from collections.abc import Iterable, Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor

from torchlinear.pipeline.blocks import Array, Columns
from torchlinear.pipeline.dataset import Dataset
from torchlinear.pipeline.encodings.base import Encoding
from torchlinear.store.description import ENCODING, Arrays, Json, StoredModel
from torchlinear.store.options import Options
from torchlinear.text.chunks import Chunk
from torchlinear.text.errors import InputTypeError
from torchlinear.text.features import Function
from torchlinear.text.features.strings import offsets_of
from torchlinear.text.histories import Histories
from torchlinear.text.labels.code import LabelCode, check_label_count
from torchlinear.text.labels.tags import Tags
from torchlinear.text.lexicon import Lexicon, words_of
from torchlinear.text.spelling import SuffixTree, WordCodes

# The defaults that go with each model of unknown words. They were chosen on the dev set of UD English EWT.
_DEFAULTS: dict[str, dict[str, float | str]] = {
    "suffix": {
        "rare_count": 10,
        "max_suffix": 5,
        "suffix_smoothing": 5.0,
        "smoothing": 1.0,
        "transition_smoothing": "deleted-interpolation",
    },
    "weischedel": {"rare_count": 4, "smoothing": 0.01, "transition_smoothing": "witten-bell"},
    "single": {"rare_count": 1, "smoothing": 0.01, "transition_smoothing": "witten-bell"},
}


class WordEncoding(Encoding):
    """Its column "words" has what each token emits: the codes of `WordCodes`, or one row of a `SuffixTree`.

    Its vocabulary is the lexicon. The option `unknown` chooses the model of unknown words: "weischedel", "suffix"
    (TnT's, which also splits each state by capitalisation) or "single" (all are alike).

    Attributes:
        histories: the model's states, if the option of that name makes them histories of labels.
    """

    spelling: SuffixTree | WordCodes
    histories: Histories | None = None

    def __init__(self, options: Options, code: LabelCode, lexicon: Lexicon) -> None:
        super().__init__(options, code, lexicon)
        self._draft_numbers: dict[str, int] = {}

    @classmethod
    def complete(cls, options: Options) -> Options:
        unknown = options.unknown or ("suffix" if options.order == 2 else "weischedel")
        given = {name: value for name in _DEFAULTS["suffix"] if (value := getattr(options, name)) is not None}
        if odd := sorted(given.keys() - _DEFAULTS[unknown].keys()):
            raise ValueError(f"{odd[0]} applies to unknown='suffix', not to {unknown!r}; leave it out")
        if options.histories:
            given.setdefault("transition_smoothing", "witten-bell")
            if options.order != 1:
                raise ValueError("histories take the place of order: they see as far back as helps; leave out order")
        return options.replace(unknown=unknown, **_DEFAULTS[unknown] | given)

    @property
    def num_outputs(self) -> int:
        return len(self.code.state_names)

    @property
    def num_emitters(self) -> int:
        """How many labels emit words: under the suffix model each name counts twice, once for capitalised words."""
        return len(self.code.names) * (2 if isinstance(self.spelling, SuffixTree) else 1)

    def observe(self, chunk: Chunk) -> Columns:
        # Which words are rare is known only after the pass, so until then a token is just the number of its word.
        numbers = self._draft_numbers
        return {"words": np.array([numbers.setdefault(word, len(numbers)) for word in _words(chunk)], np.int32)}

    def finish(self, dataset: Dataset) -> None:
        self._read_lexicon()
        words, self._draft_numbers = list(self._draft_numbers), {}
        codes = np.stack([self.spelling.encode(words, [first] * len(words)) for first in (False, True)])
        for block in dataset.blocks:
            emitted = codes[_opens_sentence(block.lengths).astype(int), block.columns["words"]]
            block.columns["words"] = dataset.keep(emitted)
            if isinstance(self.spelling, SuffixTree):
                block.labels = dataset.keep(2 * block.labels + self.spelling.capitalized[emitted[:, 0]])
        if self.options.histories:
            blocks = dataset.blocks
            weights = [np.ones(len(block.lengths)) if block.weights is None else block.weights for block in blocks]
            data = map(np.concatenate, ([each.labels for each in blocks], [each.lengths for each in blocks], weights))
            histories = self._use(Histories.choose(self.num_emitters, self.options.histories, *data))
            for block in blocks:
                block.labels = dataset.keep(histories.states(block.labels, block.lengths))

    def encode(self, chunk: Chunk) -> Columns:
        return {"words": self.spelling.encode(_words(chunk), _opens_sentence(chunk.lengths).tolist())}

    def collate(self, columns: Columns, lengths: Array) -> Tensor:
        codes = torch.from_numpy(columns["words"].astype(np.int64))
        return codes[:, 0] if isinstance(self.spelling, SuffixTree) else codes

    def event_names(self) -> tuple[list[str], list[str]]:
        """The names of what can be emitted, and of the Gaussian numbers, of which there are none."""
        return self.spelling.names(), []

    def written(self, tables: Iterable[Tensor]) -> list[str]:
        """The words of one table of codes."""
        [codes] = tables
        return self.spelling.decode(codes.long().numpy(force=True))

    def state(self) -> tuple[Json, Arrays]:
        return {}, {} if self.histories is None else {"histories": self.histories.as_array()}

    def restore(self, stored: StoredModel, functions: Sequence[Function]) -> None:
        self._read_lexicon()
        size = len(self.spelling.parents) if isinstance(self.spelling, SuffixTree) else sum(self.spelling.columns)
        stored.check_size(size * len(self.code.names))
        if most := self.options.histories:
            self._use(Histories.from_array(self.num_emitters, most, stored.under(ENCODING)["histories"]))

    def _use(self, histories: Histories) -> Histories:
        self.histories = histories
        check_label_count(len(histories.last), 1)
        cast(Tags, self.code).split_states(
            np.bincount(histories.last).reshape(len(self.code.names), -1).sum(1).tolist()
        )
        return histories

    def _read_lexicon(self) -> None:
        options, counts = self.options, self.lexicon.word_counts()
        assert options.rare_count is not None
        if options.max_suffix is None:
            self.spelling = WordCodes(counts, rare_count=options.rare_count, spelling=options.unknown == "weischedel")
            return
        try:
            check_label_count(self.num_outputs, options.order)
        except ValueError:
            count = len(self.code.names)
            raise ValueError(f"{count} labels are too many to split by capitals; pass unknown='weischedel'") from None
        self.spelling = SuffixTree(counts, rare_count=options.rare_count, max_suffix=options.max_suffix)


def _words(chunk: Chunk) -> list[str]:
    words = words_of(chunk.inputs)
    if None in words:
        raise chunk.error(
            "'hmm' reads a word, or a tuple that starts with one; for feature dicts use 'feature_hmm' with "
            "features=Dicts()",
            *chunk.locate(words.index(None)),
            kind=InputTypeError,
        )
    return cast(list[str], words)


def _opens_sentence(lengths: Array) -> Array:
    """Which tokens are the first of their sentence: bool [N]."""
    firsts = np.zeros(lengths.sum(), bool)
    firsts[offsets_of(lengths)[:-1][lengths > 0]] = True
    return firsts
