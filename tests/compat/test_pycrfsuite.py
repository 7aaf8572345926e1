"""The drop-in, side by side with python-crfsuite itself and under the libraries that call it."""

import importlib.util
import math
import pickle
import subprocess
import sys
from pathlib import Path

import nltk
import numpy as np
import pycrfsuite as original
import pytest
import usaddress
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

import torchlinear as tl
from benchmarks.shipping import addresses
from tests.compat.dicts import X_TEST, Y_TEST, X, Y
from torchlinear.compat import pycrfsuite
from torchlinear.text.features import Dicts, Featurizer

BOTH = pycrfsuite, original


def filled(trainer):
    for group, pairs in enumerate([zip(X, Y), zip(X_TEST, Y_TEST)]):
        for sequence, labels in pairs:
            trainer.append(sequence, labels, group)
    return trainer


def opened(module, path):
    tagger = module.Tagger()
    tagger.open(str(path))
    return tagger


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Our trainer and file, and python-crfsuite's."""
    found = []
    for module in BOTH:
        trainer = filled(module.Trainer(params={"c1": 0.05, "c2": 0.1, "delta": 1e-8}, verbose=False))
        path = tmp_path_factory.mktemp("crfsuite") / "model.crfsuite"
        trainer.train(str(path), holdout=1)
        found.append((trainer, path))
    return found


@pytest.mark.parametrize("name", ["Tagger", "Trainer", "BaseTrainer", "ItemSequence"])
def test_has_the_same_members(name):
    ours, theirs = ({key for key in dir(getattr(module, name)) if key[0] != "_"} for module in BOTH)
    assert theirs <= ours


@pytest.mark.parametrize("algorithm", ["lbfgs", "l2sgd", "averaged-perceptron", "PA", "arow"])
def test_has_the_same_parameters_and_trains_with_all_of_them(algorithm):
    ours, theirs = (module.Trainer(algorithm, {"max_iterations": "2"}, verbose=False) for module in BOTH)
    assert ours.params() == theirs.params() and ours.get_params() == theirs.get_params()
    assert all(map(ours.help, ours.params()))
    ours.set_params(theirs.get_params() | {"feature.possible_transitions": True})
    ours.append(X[0], Y[0])
    ours.train("")
    assert ours.logparser.last_iteration["num"] == 2 and not list(Path().iterdir())
    ours.select("ap")
    assert ours.get("max_iterations") == 100


def test_training_reaches_the_same_model_in_a_file_that_crfsuite_opens(trained):
    ours, theirs = (trainer.logparser for trainer, _ in trained)
    assert ours.featgen_num_features == theirs.featgen_num_features
    assert ours.last_iteration["loss"] == approx(theirs.last_iteration["loss"], rel=1e-4)
    assert ours.last_iteration["item_accuracy"] == theirs.last_iteration["item_accuracy"]
    ours, theirs = (opened(original, path) for _, path in trained)
    assert ours.labels() == theirs.labels()
    assert list(map(ours.tag, X_TEST)) == list(map(theirs.tag, X_TEST))


def test_the_tagger_agrees(trained):
    path = trained[1][1]
    ours, theirs = (opened(module, path) for module in BOTH)
    assert ours.labels() == theirs.labels() and ours.tag([]) == []
    for sequence, labels in zip(X_TEST, Y_TEST):
        assert ours.tag(pycrfsuite.ItemSequence(sequence)) == ours.tag(iter(sequence)) == theirs.tag(sequence)
        assert ours.probability(labels) == approx(theirs.probability(labels), rel=1e-4)
        assert ours.marginal("O", 1) == approx(theirs.marginal("O", 1), abs=1e-5)
    found, expected = ours.info(), theirs.info()
    assert (found.labels, found.attributes) == (expected.labels, expected.attributes)
    assert found.header.items() <= expected.header.items()
    assert found.transitions == approx(expected.transitions, abs=1e-6)
    assert found.state_features == approx(expected.state_features, abs=1e-6)
    assert pickle.loads(pickle.dumps(ours)).tag(X_TEST[0]) == theirs.tag(X_TEST[0])
    with pycrfsuite.Tagger().open_inmemory(path.read_bytes()) as tagger:
        assert tagger.tag(X_TEST[0]) == theirs.tag(X_TEST[0])
    with pytest.raises(ValueError, match="not opened"):
        pickle.loads(pickle.dumps(tagger)).tag(X_TEST[0])


def test_a_failed_open_names_the_file_and_keeps_the_model(trained):
    tagger = opened(pycrfsuite, trained[1][1])
    Path("cut").write_bytes(trained[1][1].read_bytes()[:999])
    tl.Classifier().fit(["a", "b"], ["x", "y"], trainer=tl.Trainer(run_dir=None, max_iter=1)).save("classes")
    for name, error in ("absent", FileNotFoundError), ("cut", ValueError), ("classes", ValueError):
        with pytest.raises(error, match=name):
            tagger.open(name)
    assert len(tagger.tag(X[0])) == len(X[0])


KEYS = st.sampled_from(["a", "a:b", "b", "", "é", "e\u0301", b"b"])
VALUES = st.one_of(KEYS, st.booleans(), st.sampled_from([0, 3, 0.1, -2.5]), st.lists(KEYS, max_size=3))
DICTS = st.recursive(st.dictionaries(KEYS, VALUES, max_size=3), lambda inner: st.dictionaries(KEYS, VALUES | inner))
SEQUENCES = st.lists(DICTS | st.lists(KEYS, max_size=3), max_size=3)


@settings(max_examples=40)
@given(SEQUENCES)
def test_features_flatten_alike(sequence):
    ours, theirs = (module.ItemSequence(sequence) for module in BOTH)
    assert (ours.items(), len(ours), repr(ours)) == (theirs.items(), len(theirs), repr(theirs))


@settings(max_examples=40)
@given(SEQUENCES, st.booleans(), st.sampled_from([{}, {"n\0l": "a"}, {"v": np.array([0.5, 2])}, {"\ud800": 2}]))
def test_the_quick_look_up_finds_what_training_named(sequence, normalize, odd):
    featurizer, sequence = Featurizer(Dicts(normalize=normalize)), [*sequence, odd]
    featurizer.fit([[[*sequence[1:], ["a"]]]])

    def totals(tokens, share):
        rows, table = (
            featurizer.transform([tokens], share=share).rows,
            np.zeros((len(tokens), featurizer.num_attributes)),
        )
        np.add.at(table, (rows.row_of_entries(), rows.indices), 1 if rows.values is None else rows.values)
        return table

    np.testing.assert_array_equal(totals(sequence, True), totals(sequence, False))
    np.testing.assert_allclose(
        totals(list(pycrfsuite.ItemSequence(sequence)), True), totals(sequence, False), atol=1e-6
    )


def test_append_copies_and_names_what_is_wrong():
    trainer, token = pycrfsuite.Trainer(verbose=False), {}
    with pytest.raises(ValueError, match="nothing to train on"):
        trainer.train("model")
    for token["word"] in "a", "b":
        trainer.append([token], [token["word"].encode()])
    for sequence, labels, message in [
        ([{"a": 1}], [], "sentence 2: there are 1 tokens and 0 labels"),
        ([{}, {"a": math.nan}], ["x", "x"], "sentence 2, token 1: key 'a' is nan"),
        (["word"], ["x"], "sentence 2, token 0: .*'word'"),
        ([{}], [1], "sentence 2, token 0: a label must be a string"),
        ([{}], "x", "the labels must be a list"),
    ]:
        with pytest.raises(ValueError, match=message):
            trainer.append(sequence, labels)
    for name, value in ("gamma", 1), ("c1", "much"):
        with pytest.raises(ValueError, match=name):
            trainer.set(name, value)
    with pytest.raises(FileNotFoundError):
        trainer.train("absent/model")
    with pytest.warns(UserWarning, match="no sequence is in group 3"):
        trainer.train(Path("model"), holdout=3)
    assert set(opened(original, "model").info().state_features) == {("word:a", "a"), ("word:b", "b")}


def test_a_subclass_hears_of_each_iteration(capsys):
    class Watching(pycrfsuite.Trainer):
        def on_iteration(self, log, info):
            print("heard", info["num"], info["loss"] > 0)

    filled(Watching(params={"max_iterations": 2})).train("model")
    assert "LBFGS\nheard 1 True\nheard 2 True\nTotal seconds" in capsys.readouterr().out
    plain = filled(pycrfsuite.BaseTrainer(params={"max_iterations": 2}))
    plain.train("model")
    assert capsys.readouterr().out == "".join(plain.logparser.log)


def with_the_import_changed(module, monkeypatch):
    """A second copy of a module, for which `import pycrfsuite` gives the drop-in."""
    monkeypatch.setitem(sys.modules, "pycrfsuite", pycrfsuite)
    spec = importlib.util.spec_from_file_location("changed", module.__file__)
    changed = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(changed)
    assert changed.pycrfsuite is pycrfsuite
    return changed


def test_usaddress_gives_the_same_labels(monkeypatch):
    changed, texts = with_the_import_changed(usaddress, monkeypatch), addresses(300)
    assert list(map(changed.parse, texts)) == list(map(usaddress.parse, texts))


def test_nltks_tagger_trains_and_gives_the_same_labels(monkeypatch, tmp_path):
    monkeypatch.setattr(nltk.data, "path", [*nltk.data.path, str(tmp_path)])  # It keeps models only in its own folders.
    train, test = (tl.datasets.load("sample", split) for split in ("train", "test"))
    taggers = [module.CRFTagger() for module in (with_the_import_changed(nltk.tag.crf, monkeypatch), nltk.tag.crf)]
    for number, tagger in enumerate(taggers):
        tagger.train([list(zip(*pair)) for pair in zip(train.inputs, train.labels)], str(tmp_path / f"model{number}"))
    expected = taggers[1].tag_sents(test.inputs)
    assert taggers[0].tag_sents(test.inputs) == expected
    taggers[0].set_model_file(str(tmp_path / "model1"))
    assert taggers[0].tag_sents(test.inputs) == expected


@pytest.mark.heavy
def test_tagging_needs_no_torch_and_training_no_scikit_learn():
    program = """if True:
        import sys
        sys.modules["sklearn"] = None
        from torchlinear.compat import pycrfsuite
        sys.modules["pycrfsuite"] = pycrfsuite
        import usaddress
        assert usaddress.tag("12 Oak St")[1] == "Street Address" and usaddress.TAGGER.marginal("StreetName", 1) > 0.5
        assert usaddress.TAGGER.info().transitions and "torch" not in sys.modules
        trainer = pycrfsuite.Trainer()
        trainer.append([["a"], ["b"]], ["x", "y"])
        trainer.train("model")
    """
    subprocess.run([sys.executable, "-c", program], check=True)
    assert opened(original, "model").tag([["a"], ["b"]]) == ["x", "y"]
