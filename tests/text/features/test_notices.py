"""Features that would lower the scores in silence."""

import random
import warnings

import pytest

from torchlinear.text.features import Featurizer, Function, Gazetteer
from torchlinear.text.readers import ReadingNotice

pytestmark = pytest.mark.filterwarnings("error")

SENTENCES = [["We", "saw", "Rome"], ["Ana", "left", "New", "York"]]


@pytest.mark.parametrize("hash_size", [None, 64])
def test_a_gazetteer_that_never_matches(hash_size):
    chunks = [SENTENCES[:1], SENTENCES[1:]]
    Featurizer(["word", Gazetteer("places", ["New York"])], hash_size=hash_size).fit(chunks)
    with pytest.warns(ReadingNotice, match="the gazetteer 'places' matches nothing"):
        Featurizer(["word", Gazetteer("places", ["new york", "Rome,IT"])], hash_size=hash_size).fit(chunks)


@pytest.mark.parametrize(
    ("inputs", "sequences", "make"),
    [
        (SENTENCES, True, lambda n: lambda words, at: {"end": words[at][-n:]}),
        ([[(word, "X") for word in words] for words in SENTENCES], True, lambda n: lambda row, at: [row[at][0][:n]]),
        (list(map(" ".join, SENTENCES)), False, lambda n: lambda text: {"length": len(text) / n}),
    ],
)
def test_a_function_that_was_changed(inputs, sequences, make):
    featurizer = Featurizer(make(2), sequences=sequences)
    featurizer.fit([inputs])
    state = Featurizer.from_state(*featurizer.state(), functions=[make(2)]).state()
    with pytest.warns(ReadingNotice, match="gives other features than when the model was trained"):
        Featurizer.from_state(*state, functions=[make(3)])


def test_a_random_function_is_not_checked():
    noisy = Function(lambda words, at: {"noise": random.random()})
    featurizer = Featurizer(noisy)
    featurizer.fit([SENTENCES])
    with warnings.catch_warnings(record=True, action="always") as caught:
        Featurizer.from_state(*featurizer.state(), functions=[noisy])
    assert caught == []
