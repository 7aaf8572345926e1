import copy
import json
import pickle
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchlinear import datasets
from torchlinear.text.features import Dicts, Featurizer, Function, Gazetteer, Preset, Template, WordNgrams


@pytest.fixture(scope="module")
def sentences():
    return datasets.load("sample", "train").inputs


def entries(featurizer, *chunks):
    """(row, name, value) for all that is in some encoded chunks."""
    found, first = [], 0
    for chunk in chunks:
        for paired, rows in ((False, chunk.rows), (True, chunk.paired)):
            if rows is not None:
                numbers = np.repeat(np.arange(len(rows)) + first, np.diff(rows.offsets)).tolist()
                values = [1.0] * len(numbers) if rows.values is None else rows.values.tolist()
                found += zip(numbers, featurizer.names(rows.indices, paired=paired), values)
        first += len(chunk.rows)
    return sorted(found)


def length(sentence, position):
    return {"length": len(sentence[position]), f"at{position}": 0.5}


def mixture():
    return ["ratnaparkhi", Template('B:%M[0,0,".$"]'), Gazetteer("g", ["of the", "In"], ignore_case=True), length]


def test_chunks_and_cut_off_agree_with_counting_by_hand(sentences):
    whole, chunked = Featurizer(mixture()), Featurizer(mixture(), min_count=3)
    everything = entries(whole, *whole.fit([sentences]))
    counts = Counter(name for _, name, _ in everything)
    encoded = chunked.fit(iter([[], sentences[:7], [[]], iter(sentences[7:])]))
    assert entries(chunked, *encoded) == [entry for entry in everything if counts[entry[1]] >= 3]
    assert entries(chunked, *encoded) == entries(chunked, chunked.transform(sentences))
    assert {chunk.rows.num_attributes for chunk in encoded} == {chunked.num_attributes}
    in_order = [counts[name] for name in chunked.names()]
    assert in_order == sorted(in_order, reverse=True)


def test_fitting_again_keeps_old_ids_and_rare_words(sentences):
    featurizer = Featurizer(mixture())
    featurizer.fit([sentences[:50]])
    names, before = featurizer.names(), entries(featurizer, featurizer.transform(sentences[:50]))
    featurizer.fit([sentences[50:]])
    assert featurizer.names()[: len(names)] == names != featurizer.names()
    assert entries(featurizer, featurizer.transform(sentences[:50])) == before


def fingerprint(name):
    key = 0xCBF29CE484222325
    for byte in name.encode():
        key = (key ^ byte) * 0x100000001B3 % 2**64
    for factor in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):
        key = (key ^ key >> 33) * factor % 2**64
    return key ^ key >> 33


def test_hashed_ids_follow_the_documented_function():
    featurizer = Featurizer("word", hash_size=1000)
    [encoded] = featurizer.fit([[["a", "é"]]])
    assert encoded.rows.indices.tolist() == [fingerprint(f"U:word={word}") % 1000 for word in "aé"]
    restored = Featurizer.from_state(*featurizer.state())
    assert restored.transform([["new"]]).rows.indices.tolist() == [fingerprint("U:word=new") % 1000]
    assert (restored.num_attributes, restored.names([7])) == (1000, ["#7"])


def test_stored_pickled_and_shared_featurizers_give_the_same_rows(sentences):
    featurizer = Featurizer(mixture())
    featurizer.fit([sentences[:100]])
    expected = entries(featurizer, featurizer.transform(sentences))
    config, arrays = featurizer.state()
    assert "ratnaparkhi" not in json.dumps(config)
    restored = Featurizer.from_state(json.loads(json.dumps(config)), arrays, functions=[length])
    assert entries(restored, restored.transform(sentences)) == expected
    assert entries(featurizer, copy.deepcopy(featurizer).transform(sentences)) == expected
    with ThreadPoolExecutor(4) as pool:
        assert entries(featurizer, *pool.map(lambda sentence: featurizer.transform([sentence]), sentences)) == expected
    for functions in ([], [len]):
        with pytest.raises(ValueError, match=r"feature functions \['length'\]"):
            Featurizer.from_state(config, arrays, functions=functions)
    renamed = Function(lambda sentence, position: length(sentence, position), name="length")
    assert (
        entries(featurizer, Featurizer.from_state(config, arrays, functions=[renamed]).transform(sentences)) == expected
    )

    plain = Featurizer(mixture()[:-1])
    [encoded] = plain.fit([sentences])
    assert entries(plain, pickle.loads(pickle.dumps(plain)).transform(sentences)) == entries(plain, encoded)


@given(st.lists(st.text(st.characters(codec=None), max_size=4), unique=True, min_size=1))
def test_any_string_survives_storing(names):
    featurizer = Featurizer(Dicts(normalize=False))
    featurizer.fit([[[names]]])
    restored = Featurizer.from_state(*featurizer.state())
    assert restored.names() == names
    assert restored.lookup([*names, "unknown"]).tolist() == [*range(len(names)), -1]


@given(st.data())
def test_a_damaged_state_loads_or_is_refused(data):
    featurizer = Featurizer(["word", Gazetteer("g", ["é b"]), WordNgrams()])
    featurizer.fit([[["é", "b"]]])
    config, arrays = copy.deepcopy(featurizer.state())
    target = data.draw(st.sampled_from([config, *config["sources"], arrays]))
    key = data.draw(st.sampled_from(sorted(target)))
    if target is arrays and len(arrays[key]) and data.draw(st.booleans()):
        arrays[key][data.draw(st.integers(0, len(arrays[key]) - 1))] = data.draw(st.integers(0, 255))
    else:
        junk = [None, -1, 2**70, 1.5, True, "x", [], [1], {}, {"strings": "x"}, np.zeros(0, np.int64), np.ones((1, 1))]
        target[key] = data.draw(st.sampled_from(junk if target is arrays else junk[:-2]))
    try:
        restored = Featurizer.from_state(config, arrays)
        rows = restored.transform([["é", "b"]]).rows
    except (ValueError, TypeError) as error:
        assert any(part in str(error) for part in ("stored features", "setting", "sequence 0", "example 0"))
    else:
        assert len(restored.names(rows.indices)) == rows.offsets[-1]


def test_explain_shows_unknown_attributes_too():
    featurizer = Featurizer(["word", length])
    featurizer.fit([[["a"]]])
    assert featurizer.explain(["bb"]) == [[("U:word=bb", 1.0, -1), ("length", 2.0, 1), ("at0", 0.5, 2)]]


@pytest.mark.parametrize(
    ("chunk", "message"),
    [
        (["a sentence"], "sentence 10: expected a list of tokens, got 'a sentence'; split it"),
        ("text", "expected a list of sentences"),
        ([[("a", "b")], [("a", "b"), ("c",)]], r"sentence 11, token 1: \('c',\) does not have the columns"),
        ([[("a", "b"), "cd"]], "sentence 10, token 1: 'cd' does not have the columns"),
        ([["a"]], "sentence 10, token 0: the features read column 1"),
        ([[("a", "b"), ("c", 2)]], "sentence 10, token 1: column 1 should be a string, got 2"),
        ([[("a", ["b"])]], "sentence 10, token 0: column 1 should be a string"),
        ([[{"w": "a"}]], "sentence 10, token 0: these features read a string or a tuple"),
        ([[None]], "sentence 10, token 0: these features read"),
    ],
)
def test_bad_input_names_its_place(chunk, message):
    featurizer = Featurizer()
    featurizer.fit([[[("a", "b")]]])
    with pytest.raises((TypeError, ValueError), match=message):
        featurizer.transform(chunk, start=10)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Featurizer("U01:%x[0,0]"), "unknown features .* Template"),
        (lambda: Featurizer(Dicts), "features must be"),
        (lambda: Featurizer([]), "features must list"),
        (lambda: Featurizer(min_count=0), "min_count must be a whole number"),
        (lambda: Featurizer(min_count=2, hash_size=8), "only one of them"),
        (lambda: Featurizer(Template("B%x[0,0]"), sequences=False), "no previous label"),
        (lambda: Preset("auto", without=["suffixes"]), "has no group 'suffixes'"),
        (lambda: Featurizer().fit([[[]]]), "no tokens"),
        (lambda: Featurizer().transform([["a"]]), "not fitted"),
        (lambda: Featurizer("ratnaparkhi").observe([["a"]]), "count_words"),
    ],
)
def test_misuse(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
