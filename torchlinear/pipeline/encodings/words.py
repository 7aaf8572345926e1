"""A word as what an HMM's state emits: after Weischedel et al. (1993) at order 1, and TnT (Brants 2000) at order 2."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor

from torchlinear.pipeline.blocks import Array, Columns
from torchlinear.pipeline.dataset import Dataset
from torchlinear.pipeline.encodings.base import Encoding
from torchlinear.store.description import StoredModel
from torchlinear.store.options import Options
from torchlinear.text.chunks import Chunk
from torchlinear.text.errors import InputTypeError
from torchlinear.text.features import Function
from torchlinear.text.features.strings import offsets_of
from torchlinear.text.labels.code import LabelCode, check_label_count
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
    """

    spelling: SuffixTree | WordCodes

    def __init__(self, options: Options, code: LabelCode, lexicon: Lexicon) -> None:
        super().__init__(options, code, lexicon)
        self._draft_numbers: dict[str, int] = {}

    @classmethod
    def complete(cls, options: Options) -> Options:
        unknown = options.unknown or ("suffix" if options.order == 2 else "weischedel")
        given = {name: value for name in _DEFAULTS["suffix"] if (value := getattr(options, name)) is not None}
        if odd := sorted(given.keys() - _DEFAULTS[unknown].keys()):
            raise ValueError(f"{odd[0]} applies to unknown='suffix', not to {unknown!r}; leave it out")
        return options.replace(unknown=unknown, **_DEFAULTS[unknown] | given)

    @property
    def num_outputs(self) -> int:
        return len(self.code.state_names)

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

    def encode(self, chunk: Chunk) -> Columns:
        return {"words": self.spelling.encode(_words(chunk), _opens_sentence(chunk.lengths).tolist())}

    def collate(self, columns: Columns, lengths: Array) -> Tensor:
        codes = torch.from_numpy(columns["words"].astype(np.int64))
        return codes[:, 0] if isinstance(self.spelling, SuffixTree) else codes

    def restore(self, stored: StoredModel, functions: Sequence[Function]) -> None:
        self._read_lexicon()
        size = len(self.spelling.parents) if isinstance(self.spelling, SuffixTree) else sum(self.spelling.columns)
        stored.check_size(size * len(self.code.names))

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
