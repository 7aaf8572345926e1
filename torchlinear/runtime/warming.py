"""Call each kernel that prediction uses in float32, on made-up input, so that it is compiled and cached."""

import itertools
from typing import Any

import numpy as np

from torchlinear.kernels.cpu import arrays, row_scores
from torchlinear.kernels.cpu.batch import Array
from torchlinear.text.features import Featurizer

_WORDS: list[Any] = [["Ada", "met", "Bo"], ["Bo", "left"]]
_DICTS: list[Any] = [[{"word": "Ada", "length": 0.3}, {"word": "met"}]]
# A number of labels for each width of vector, and one that is large enough to sweep along the legal transitions.
_SIZES, _MANY = (8, 24, 40, 56), 200


def warm_features() -> None:
    """Features, from templates and from dicts, and their scores."""
    sources: list[Any] = [(_WORDS, "auto", []), (_DICTS, "auto", []), (_WORDS, "word", [_length])]
    for (inputs, preset, functions), hash_size in itertools.product(sources, (None, 16)):
        featurizer = Featurizer([preset, *functions] if functions else preset, hash_size=hash_size)
        featurizer.fit([inputs])
        loaded = Featurizer.from_state(*featurizer.state(), functions=functions)
        weight, bias = np.zeros((loaded.num_attributes, 2), np.float32), np.zeros(2, np.float32)
        for copies in 1, 1000:
            rows = loaded.transform(inputs * copies, share=True).rows
            entries = rows.offsets, rows.indices, rows.values
            row_scores.multiply(entries, weight, row_scores.NO_PAIRS, row_scores.NO_PAIRS, bias, rows.shared)


def _length(words: list[str], at: int) -> dict[str, float]:
    return {"length": len(words[at])}


def warm_chains() -> None:
    """Each question about each kind of chain."""
    for size, order, paired in itertools.product(_SIZES, (1, 2), (False, True)):
        scores = np.zeros((2, size + 1, size) if paired else (2, size), np.float32)
        _ask(scores, np.zeros((size + 1,) * (order + 1), np.float32), np.array([0, 2], np.int64))
    staying = np.where(np.eye(_MANY + 1), 0, -np.inf).astype(np.float32)
    staying[-1] = staying[:, -1] = 0
    # Scores that are far apart underflow, and so reach the kernels that try again.
    for scale in 1, 1000:
        scores = scale * np.random.default_rng(0).standard_normal((192, _MANY), np.float32)
        _ask(scores, staying, np.arange(0, 193, 3, dtype=np.int64))


def _ask(scores: Array, transitions: Array, offsets: Array) -> None:
    batch = arrays.make_batch(scores, transitions, offsets)
    arrays.viterbi(batch)
    arrays.marginals(batch)
    arrays.topk(batch, 2)
    arrays.log_sums(scores, transitions, offsets)
    arrays.local_scores(batch)
