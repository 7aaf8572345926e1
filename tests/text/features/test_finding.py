"""Prediction finds attributes by their keys. Training spells their names, and the two must agree."""

from unittest import mock

from hypothesis import given
from hypothesis import strategies as st

from torchlinear.text.features import Featurizer, Template, finding

TEMPLATE = """
U:bias
U0:%x[0,0]
U0:%x[1,1]
U1:%x[-2,0]%x[0,0]/%x[1,1]!
U2:%f[0,0,"lower|suffix2"]+%f[0,0,"short-shape"]
U3:%f[-1,0,"prefix1"]%f[1,0,"capitalized"]
u4:%X[@1,0]%x[@-1,1]%t[1,0,"^\\u"]%m[-1,0,"\\d*$"]
U5:%f[0,0,"usual-labels"]%f[1,0,"usual-case|prefix1"]
U6:%f[0,0,"rare|suffix1"]
*7:%f[0,0,"frequent"]
B8:%x[-1,1]
B
"""
WORDS = st.text("aB1/é\u0301\u4e2d\0", max_size=3)
SENTENCES = st.lists(st.lists(st.tuples(WORDS, WORDS), max_size=5), min_size=1, max_size=5)


def listed(rows):
    return [rows.indices[first:end].tolist() for first, end in zip(rows.offsets, rows.offsets[1:])]


@given(SENTENCES.filter(any), SENTENCES, st.sampled_from([0, finding.MAX_BYTES]))
def test_the_ids_are_those_of_the_spelled_names(train, test, limit):
    featurizer = Featurizer(Template(TEMPLATE, rare_below=2))
    featurizer.count_usage(train, [[tag for _, tag in sentence] for sentence in train])
    featurizer.fit([train])
    with mock.patch.object(finding, "MAX_BYTES", limit):
        for sentences in (test, train, train + test):
            shared = featurizer.transform(sentences, share=True).columns
            for name, rows in featurizer.transform(sentences).columns.items():
                tokens = [token for each in sentences for token in featurizer.explain(each, paired=name == "paired")]
                assert listed(rows) == [[number for _, _, number in token if number >= 0] for token in tokens]
                assert list(map(sorted, listed(shared[name].flat()))) == list(map(sorted, listed(rows)))


def test_the_words_kept_take_bounded_memory(monkeypatch):
    monkeypatch.setattr(finding, "MAX_BYTES", 100_000)
    featurizer = Featurizer("word")
    featurizer.fit([[["a"]]])
    for batch in range(50):
        featurizer.transform([[f"{batch}-{number}" for number in range(100)]])
    assert featurizer._finders[0][0]._words.count < 1000
