from collections import Counter

import numpy as np
import pycrfsuite
import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchlinear.text.features import ColumnTuples, Dicts, Featurizer, Gazetteer, Preset, WordNgrams


def values(features, inputs, sequences=True):
    """Each row's attributes and their summed values."""
    featurizer = Featurizer(features, sequences=sequences)
    rows = featurizer.fit([inputs])[0].rows
    found = [Counter() for _ in range(len(rows))]
    names = featurizer.names(rows.indices)
    for at, row in enumerate(np.repeat(np.arange(len(rows)), np.diff(rows.offsets))):
        found[row][names[at]] += 1 if rows.values is None else float(rows.values[at])
    return [dict(row) for row in found]


KEYS = st.text("abé\u0301\n", max_size=3)
SIMPLE = st.one_of(KEYS, st.booleans(), st.integers(-3, 3), st.sampled_from([0.5, np.float32(2), np.int64(4)]))
NESTED = st.recursive(
    SIMPLE | st.lists(KEYS, unique=True, max_size=3) | st.sets(KEYS, max_size=3) | KEYS.map(str.encode),
    lambda inner: st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=5,
)


@given(
    st.lists(st.dictionaries(KEYS, SIMPLE, max_size=4), min_size=1, max_size=4)
    | st.lists(st.lists(KEYS, unique=True, max_size=3), min_size=1, max_size=4)
    | st.lists(
        st.dictionaries(KEYS, NESTED, max_size=3) | st.lists(KEYS, unique=True, max_size=3), min_size=1, max_size=4
    )
)
def test_dicts_flatten_as_in_crfsuite(tokens):
    assert values(Dicts(normalize=False), [tokens]) == pycrfsuite.ItemSequence(tokens).items()


def test_a_repeated_string_counts_twice():
    # CRFsuite adds both; only its items(), being a dict, hides one.
    assert values(Dicts(), [[{"k": ["a", "a"]}, ["b", "b"]]]) == [{"k:a": 2}, {"b": 2}]


def test_arrays_are_values_beside_named_features():
    tokens = [{"v": np.array([1.5, 0]), "w": "a"}, {"w": "b"}, {"v": [2, 3], "deep": {"v": np.ones(1, int)}}]
    expected = [{"v:0": 1.5, "v:1": 0, "w:a": 1}, {"w:b": 1}, {"v:0": 2, "v:1": 3, "deep:v:0": 1}]
    assert values("auto", [tokens]) == expected
    assert values("auto", np.array([[1.0, 2.0]]), sequences=False) == [{"0": 1, "1": 2}]


@pytest.mark.parametrize(
    ("token", "message"),
    [
        ({"a": float("nan")}, "key 'a' is nan"),
        ({"a": {"b": np.float32("inf")}}, "key 'a:b' is inf"),
        ({"a": 1e300}, "key 'a' is a number too large"),
        ({"a": 10**400}, "key 'a' is a number too large"),
        ({"a": None}, "key 'a' is None"),
        ({"a": 1j}, "key 'a' is 1j"),
        ({"a": np.array([0, np.nan])}, "key 'a' holds nan at index 1"),
        ({"a": np.ones((2, 2))}, "key 'a' should be a vector"),
        ({"a": ["x", 1]}, "key 'a' holds 1 where a string is expected"),
        ({3: 1.0}, "the token holds 3"),
        ({b"k": object()}, "key 'k' is <object"),
        ("word", "expected a feature dict or a list of strings, got 'word'"),
        (None, "expected a feature dict"),
    ],
)
def test_bad_values_name_sequence_token_and_key(token, message):
    with pytest.raises((TypeError, ValueError), match=f"sentence 2, token 1: {message}"):
        Featurizer().fit([[[{"a": 1}]], [[], [{"a": 1}, token]]])


def test_a_dict_that_holds_itself_is_refused():
    token = {}
    token["again"] = token
    with pytest.raises(ValueError, match="nests dicts"):
        values(Dicts(), [[token]])


def test_functions_see_the_sentence_and_their_errors_get_a_place():
    def previous(sentence, position):
        return {"previous": sentence[position - 1], "share": 1 / len(sentence[position])}

    assert values([previous, "word"], [["ab", "c"]]) == [
        {"previous:c": 1, "share": 0.5, "U:word=ab": 1},
        {"previous:ab": 1, "share": 1, "U:word=c": 1},
    ]
    assert values(lambda text: text.split(), ["a b a"], sequences=False) == [{"a": 2, "b": 1}]
    with pytest.raises(ZeroDivisionError) as caught:
        values(previous, [["a"], ["b", ""]])
    assert caught.value.__notes__ == ["in the feature function previous, at sentence 1, token 1"]


def test_gazetteer_marks_every_match_within_a_sentence():
    places = Gazetteer("place", ["New York", ("new", "york", "city"), "YORK", " ", "Cape Town"], ignore_case=True)
    found = values(places, [["New", "York", "City", "New"], ["York"], ["cape town", "Cape"]])
    parts = [sorted(name.removeprefix("gazetteer:place=") for name in token) for token in found]
    assert parts == [["begin"], ["end", "inside", "single"], ["end"], [], ["single"], ["single"], []]
    assert values(Gazetteer("place", ["York"]), [["york"]]) == [{}]


@pytest.mark.parametrize(("entries", "message"), [("York", "list of names"), ([""], "no entries"), ([3], "entry 0")])
def test_bad_gazetteers(entries, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Gazetteer("place", entries)


def test_word_ngrams():
    assert values("auto", ["No, no", ""], sequences=False) == [
        {"words=no": 2, "words=,": 1, "words=no ,": 1, "words=, no": 1},
        {},
    ]
    assert values(WordNgrams(1, lower=False, binary=True), ["東京 नमस्ते A A"], sequences=False) == [
        {"words=東": 1, "words=京": 1, "words=नमस्ते": 1, "words=A": 1}
    ]
    table = [WordNgrams(1, column="title"), Dicts(skip=["title"])]
    assert values(table, [{"title": "Hi", "age": 3}], sequences=False) == [{"title=hi": 1, "age": 3}]
    with pytest.raises(TypeError, match="example 1: expected a dict with a text under the key 'title'"):
        values(table, [{"title": ""}, {"age": 3}], sequences=False)


def test_column_tuples():
    assert len(values("auto", [tuple("abcd")], sequences=False)[0]) == 15
    assert len(values("tuples", [tuple("abcdefghijklmnopqrst")], sequences=False)[0]) == 20
    assert set(values(ColumnTuples(2), [("a", "b")], sequences=False)[0]) == {
        "U:column0=a",
        "U:column1=b",
        "U:column0,column1=a|b",
    }


@pytest.mark.parametrize("name", ["auto", "toutanova", "chunking", "ratnaparkhi"])
def test_groups_divide_a_preset(name):
    sentences = [[("iPhone-4S", "NN"), ("IBM", "NNP"), ("42", "CD"), ("!", ".")], [("a", "DT")] * 5]

    def names(without):
        return {name for token in values(Preset(name, without=without), sentences) for name in token}

    everything = names(())
    removed = [everything - names(group) for group in Preset(name).groups]
    assert all(removed)
    assert sum(map(len, removed)) == len(set().union(*removed)) == len(everything)


def test_ratnaparkhi_spells_only_rare_words():
    found = values("ratnaparkhi", [["Hit"] * 5, ["A-1"] * 4])
    here = [{name for name in found[row] if "[" not in name} for row in (0, 5)]
    assert here[0] == {"U:frequent=Hit"}
    assert here[1] == {
        *(f"U:rare.prefix{n}={'A-1'[:n]}" for n in (1, 2, 3)),
        *(f"U:rare.suffix{n}={'A-1'[-n:]}" for n in (1, 2, 3)),
        *(f"U:rare.has-{part}=yes" for part in ("capital", "digit", "hyphen")),
    }


def test_the_24_line_features():
    lines = ["2.6) What cable should I use?", "", "\tsee http://example.org [1] | or 3 other long pages", "  ---  "]
    lines += ["Subject: x", "how so"]
    expected = [
        "begins-with-number begins-with-ordinal contains-alphanum contains-non-space contains-number shorter-than-30 "
        "contains-question-mark contains-question-word ends-with-question-mark first-alpha-is-capitalized",
        "blank shorter-than-30 begins-with-ordinal[-1]",
        "contains-alphanum contains-bracketed-number contains-http contains-non-space contains-number contains-pipe "
        "indented indented-5-to-10 blank[-1]",
        "begins-with-punctuation contains-non-space indented indented-1-to-4 more-than-one-third-space "
        "only-punctuation shorter-than-30",
        "begins-with-subject contains-alphanum contains-non-space first-alpha-is-capitalized shorter-than-30",
        "begins-with-question-word contains-question-word contains-alphanum contains-non-space shorter-than-30",
    ]
    found = values(Preset("lines", without="bias"), [lines])
    assert [set(line) for line in found] == [{f"U:{name}=yes" for name in names.split()} for names in expected]
    assert len(set().union(*found)) == 24

    paired = Featurizer(Preset("lines", paired=True))
    paired.fit([[lines]])
    assert (paired.names(), paired.num_paired) == (["U:bias"], 24)


def test_centered_is_one_more_line_feature():
    centred = [title.center(width) for title in ("Part 2", "The FAQ") for width in (70, 72, 80)] + ["\t" * 4 + "Hello"]
    others = ["Part 2", "Part 2".rjust(80), " " * 12 + "Part 2", "    " + "x" * 72, " " * 38]
    found, before = values("lines+", [centred + others]), values("lines", [centred + others])
    added = [line.keys() ^ earlier.keys() for line, earlier in zip(found, before)]
    assert added == [{"U:centered=yes"}] * len(centred) + [set()] * len(others)


@pytest.mark.parametrize(
    "features", ["auto", Gazetteer("g", ["Jose\u0301"]), lambda sentence, at: [sentence[at][-1]], WordNgrams()]
)
def test_composed_and_decomposed_accents_are_alike(features):
    composed, decomposed = values(features, [["Jos\u00e9"], ["Jose\u0301"]])
    assert composed == decomposed != {}
    assert values(Dicts(), [[{"w": "e\u0301"}]]) == [{"w:\u00e9": 1}]
