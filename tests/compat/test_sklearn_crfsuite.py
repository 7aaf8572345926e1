"""The drop-in, side by side with sklearn-crfsuite itself."""

import copy
import inspect
import math
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import joblib
import numpy as np
import pycrfsuite
import pytest
import scipy.stats
import sklearn_crfsuite
import sklearn_crfsuite.metrics
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import make_scorer
from sklearn.model_selection import RandomizedSearchCV, cross_val_score

from tests.compat.dicts import X_TEST, Y_TEST, X, Y
from torchlinear import datasets
from torchlinear.compat.sklearn_crfsuite import CRF, metrics, scorers


def loss(crf):
    return crf.training_log_.last_iteration["loss"]


def table(marginals):
    return np.array([[token[label] for label in sorted(token)] for sentence in marginals for token in sentence])


@pytest.fixture(scope="module")
def both():
    return [kind(c2=0.1, delta=1e-8).fit(X, Y, X_TEST, Y_TEST) for kind in (CRF, sklearn_crfsuite.CRF)]


def test_has_the_same_arguments_and_members():
    ours, theirs = (inspect.signature(kind).parameters for kind in (CRF, sklearn_crfsuite.CRF))
    assert [(p.name, p.default) for p in ours.values()][: len(theirs)] == [(p.name, p.default) for p in theirs.values()]
    assert {name for name in dir(sklearn_crfsuite.CRF()) if name[0] != "_"} - set(dir(CRF())) == {"modelfile"}
    assert {name for name in vars(sklearn_crfsuite.metrics) if name.endswith(("score", "report"))} == {*metrics.__all__}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"all_possible_transitions": True, "c1": 0.1, "c2": 0.1},
        {"all_possible_states": True},
        {"min_freq": 2, "all_possible_states": True, "all_possible_transitions": True},
    ],
    ids=str,
)
def test_has_the_same_weights_and_objective(options):
    ours, theirs = (kind(**options).fit(X, Y) for kind in (CRF, sklearn_crfsuite.CRF))
    assert ours.training_log_.featgen_num_features == theirs.training_log_.featgen_num_features
    assert loss(ours) == pytest.approx(loss(theirs), rel=2e-4)


def test_predictions_and_attributes_agree(both):
    ours, theirs = both
    assert ours.classes_ == theirs.classes_
    assert ours.predict(X_TEST) == list(map(list, theirs.predict(X_TEST)))
    assert ours.score(X_TEST, Y_TEST) == theirs.score(X_TEST, Y_TEST)
    np.testing.assert_allclose(
        table(ours.predict_marginals(X_TEST)), table(theirs.predict_marginals(X_TEST)), atol=5e-3
    )
    assert ours.state_features_ == pytest.approx(theirs.state_features_, abs=0.01)
    assert ours.transition_features_ == pytest.approx(theirs.transition_features_, abs=0.01)
    assert sorted(ours.attributes_) == sorted(theirs.attributes_)
    assert ours.num_attributes_ == theirs.num_attributes_
    ours.to_tagger().save("model")
    assert ours.size_ == Path("model").stat().st_size


def test_the_log_of_held_out_data_agrees(both):
    ours, theirs = (crf.training_log_.last_iteration for crf in both)
    assert set(theirs) - set(ours) == {"linesearch_step", "linesearch_trials"}
    for name in "item_accuracy", "instance_accuracy", "active_features":
        assert ours[name] == theirs[name]
    for name in "avg_precision", "avg_recall", "avg_f1", "feature_norm":
        assert ours[name] == pytest.approx(theirs[name], rel=1e-3)
    assert {k: v[:3] for k, v in ours["scores"].items()} == {k: v[:3] for k, v in theirs["scores"].items()}


def test_held_out_data_changes_nothing_and_verbose_prints_the_log(capsys):
    watched = CRF(max_iterations=4, verbose=True).fit(X, Y, X_TEST, [["O"] * len(y) for y in Y_TEST])
    assert watched.state_features_ == CRF(max_iterations=4).fit(X, Y).state_features_
    printed = capsys.readouterr().out
    assert printed == "".join(watched.training_log_.log) and printed.count("Iter ") == 4 and "Support" in printed


def test_the_inner_tagger_agrees(both):
    ours, theirs = (crf.tagger_ for crf in both)
    best = ours.tag(pycrfsuite.ItemSequence(X_TEST[0]))
    assert best == theirs.tag(X_TEST[0]) == ours.tag()
    assert ours.probability(best) == pytest.approx(theirs.probability(best), abs=5e-3)
    assert ours.marginal("O", 1) == pytest.approx(theirs.marginal("O", 1), abs=5e-3)
    assert ours.info().labels == theirs.info().labels
    ours.dump("dump.txt")
    parser = pycrfsuite._dumpparser.CRFsuiteDumpParser()
    for line in Path("dump.txt").read_text(encoding="utf-8").splitlines():
        parser.feed(line)
    assert parser.result.state_features == pytest.approx(ours.info().state_features, abs=1e-6)
    with pytest.raises(ValueError, match="outside the current sequence"):
        ours.marginal("O", -1)
    with pytest.raises(ValueError, match="not among the model's labels"):
        ours.marginal("other", 0)


@pytest.mark.parametrize(
    "options",
    [
        {"algorithm": "ap"},
        {"algorithm": "pa", "pa_type": 2, "c": 0.01, "error_sensitive": False},
        {"algorithm": "passive-aggressive", "averaging": False, "c": 0.02},
        {"algorithm": "arow", "variance": 0.01, "gamma": 2.0},
        {"algorithm": "l2sgd", "c2": 0.5, "calibration_eta": 0.02, "calibration_max_trials": 1},
    ],
    ids=str,
)
def test_online_algorithms_take_the_same_steps(options):
    """With copies of one sequence, the order of visits cannot matter."""
    ours, theirs = (kind(max_iterations=3, **options).fit(X[:1] * 2, Y[:1] * 2) for kind in (CRF, sklearn_crfsuite.CRF))
    assert {pair: w for pair, w in ours.state_features_.items() if abs(w) > 5e-7} == pytest.approx(
        {pair: w for pair, w in theirs.state_features_.items() if w}, abs=1e-5
    )
    losses = ([row["loss"] for row in crf.training_log_.iterations] for crf in (ours, theirs))
    assert next(losses) == pytest.approx(next(losses), rel=1e-4)


def test_the_workflow_of_the_tutorial():
    labels = [label for label in CRF(max_iterations=1).fit(X, Y).classes_ if label != "O"]
    search = RandomizedSearchCV(
        CRF(algorithm="lbfgs", max_iterations=10, all_possible_transitions=True),
        {"c1": scipy.stats.expon(scale=0.5), "c2": scipy.stats.expon(scale=0.05)},
        cv=2,
        n_iter=2,
        scoring=make_scorer(metrics.flat_f1_score, average="weighted", labels=labels, zero_division=0),
        random_state=0,
        error_score="raise",
    )
    alone = clone(search).fit(X, Y)
    with joblib.parallel_config("threading"):
        search.set_params(n_jobs=2).fit(X, Y)
    assert search.best_score_ == alone.best_score_ > 0
    assert "B-PER" in metrics.flat_classification_report(Y, search.predict(X), labels=labels, digits=3)


@pytest.mark.slow
def test_searches_in_several_processes():
    scores = [cross_val_score(CRF(), X, Y, cv=2, n_jobs=jobs, scoring=scorers.flat_accuracy) for jobs in (2, None)]
    np.testing.assert_allclose(*scores)


def test_metrics_agree_and_refuse_what_does_not_line_up(both):
    predicted = both[0].predict(X_TEST)
    for name in metrics.__all__:
        options = {"average": "micro", "labels": ["B-PER", "B-LOC"]} if name.endswith("score") else {"digits": 3}
        options = (
            {} if "accuracy" in name else {**options, "zero_division": 0} | ({"beta": 2} if "beta" in name else {})
        )
        ours, theirs = (getattr(module, name) for module in (metrics, sklearn_crfsuite.metrics))
        assert ours(Y_TEST, predicted, **options) == theirs(Y_TEST, predicted, **options)
    assert metrics.sequence_accuracy_score([["a", "b"], ["a", "b"]], [["a", "b"], ["a", "a"]]) == 0.5
    assert scorers.flat_accuracy(both[0], X_TEST, Y_TEST) == both[0].score(X_TEST, Y_TEST)
    with pytest.raises(ValueError, match="sequence 0 has 2 labels in y_true and 1"):
        metrics.flat_accuracy_score([["a", "b"], ["a"]], [["a"], ["b", "a"]])


def test_model_files_of_either_library(both):
    theirs = sklearn_crfsuite.CRF(model_filename="their.crfsuite").fit(X, Y)
    imported = CRF(model_filename="their.crfsuite")
    np.testing.assert_allclose(table(imported.predict_marginals(X)), table(theirs.predict_marginals(X)), atol=1e-5)
    further = imported.set_params(warm_start=True, max_iterations=1, model_filename="ours").fit(X, Y)
    assert loss(further) == pytest.approx(loss(theirs), rel=1e-4)
    assert CRF(model_filename=Path("ours")).state_features_ == further.state_features_
    for name in "ours", "their.crfsuite":
        Path("cut").write_bytes(Path(name).read_bytes()[:500])
        with pytest.raises(ValueError, match="cut"):
            CRF(model_filename="cut").predict(X)
    with pytest.raises(FileNotFoundError, match="absent"):
        CRF(model_filename="absent").predict(X)
    with pytest.raises(OSError):
        CRF(model_filename="ours/inside").fit(iter(pytest.fail, None), Y)


def test_before_fit():
    crf = CRF()
    assert crf.classes_ is crf.tagger_ is crf.size_ is crf.state_features_ is crf.training_log_ is None
    with pytest.raises(NotFittedError):
        crf.predict(X)


def test_any_lengths_give_lists(both):
    for sequences in [], [[]], [X[0][:2], X[1][:2]], [X[0][:1], [], X[1]]:
        predicted = both[0].predict(sequences)
        assert type(predicted) is list and [len(row) for row in predicted] == [len(row) for row in sequences]
        assert all(type(row) is list for row in predicted)
    assert both[0].predict_single([]) == both[0].predict_marginals_single([]) == []


@pytest.mark.parametrize(
    ("sequences", "labels", "message"),
    [
        ([], [], "nothing to train on"),
        ([[]], [[]], "nothing to train on"),
        ([[{"a": 1}], [{"a": 1}]], [["x"]], "only 1 entries"),
        ([[{"a": 1}, {"a": 1}]], [["x"]], "2 tokens and 1 labels"),
        ([[{"a": 1}], [{"a": 1}, {"b": math.nan}]], [["x"], ["x", "y"]], "(?=.*sentence 1)(?=.*token 1)(?=.*'b')"),
        ([[{"a": None}]], [["x"]], "(?=.*sentence 0)(?=.*token 0)(?=.*'a')"),
        ([["word"]], [["x"]], "(?=.*sentence 0)(?=.*token 0)(?=.*'word')"),
        ([[{"a": 1}]], [[1]], "must be a string"),
    ],
)
def test_bad_data_is_named(sequences, labels, message):
    with pytest.raises((ValueError, TypeError), match=message):
        CRF().fit(sequences, labels)


@pytest.mark.parametrize(
    "options",
    [{"algorithm": "adam"}, {"algorithm": "ap", "c1": 1}, {"c2": -1}, {"linesearch": "x"}, {"min_freq": math.nan}],
    ids=str,
)
def test_bad_parameters_are_named(options):
    with pytest.raises(ValueError, match=list(options)[-1]):
        CRF(**options).fit(X, Y)


def test_any_string_survives():
    names = ["a\nb", "c:d --> e", "}", " f ", "\x00", "é", "e\u0301"]
    crf = CRF(model_filename="model").fit([[[name] for name in names]], [names])
    assert set(CRF(model_filename="model").state_features_) == set(crf.state_features_) == set(zip(names, names))


def test_pickles_and_is_shared_by_threads(both):
    crf, barrier = both[0], threading.Barrier(4)
    for restored in pickle.loads(pickle.dumps(crf)), copy.deepcopy(crf):
        assert restored.predict(X_TEST) == crf.predict(X_TEST) and loss(restored) == loss(crf)

    def tag(sequence):
        crf.tagger_.set(sequence)
        barrier.wait(60)
        return crf.tagger_.tag()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(tag, X_TEST[:4])) == crf.predict(X_TEST[:4])


def test_weights_count_as_copies_and_generators_are_read_once():
    weighted = CRF().fit(iter(X[:20]), iter(Y[:20]), sample_weight=iter([2] * 10 + [1] * 10))
    assert loss(weighted) == pytest.approx(loss(sklearn_crfsuite.CRF().fit(X[:20] + X[:10], Y[:20] + Y[:10])), rel=2e-4)


def test_arrays_are_values_and_negative_ones_can_be_kept():
    vectors = np.random.default_rng(0).normal(size=(30, 2))
    labels = [["ab"[int(first > 0)] for first, _ in vectors]]
    crf = CRF(min_freq=-math.inf).fit([[{"v": vector} for vector in vectors]], labels)
    assert crf.state_features_["v:0", "a"] < -0.5 < 0.5 < crf.state_features_["v:0", "b"]


def test_warm_start_learns_new_labels_and_keeps_the_choice_of_weights():
    crf = CRF(warm_start=True, c2=0.01).fit(X[:10], Y[:10])
    known = crf.classes_
    crf.fit([*X[:10], [{"word": "new"}]], [*Y[:10], ["NEW"]])
    assert crf.classes_ == [*known, "NEW"] and crf.predict_single([{"word": "new"}]) == ["NEW"]
    with pytest.raises(ValueError, match="all_possible_states cannot become True"):
        crf.set_params(all_possible_states=True).fit(X, Y)


def test_n_best_and_pins(both):
    ours, theirs = both
    theirs.tagger_.set(X_TEST[0])
    (ranked,) = ours.predict_nbest(X_TEST[:1], 3)
    assert ranked[0][0] == ours.predict_single(X_TEST[0])
    assert [p for _, p in ranked] == pytest.approx([theirs.tagger_.probability(y) for y, _ in ranked], abs=5e-3)
    assert ours.predict(X_TEST[:1], pinned=[["I-ORG"] + [None] * (len(X_TEST[0]) - 1)])[0][0] == "I-ORG"


@pytest.mark.slow
def test_chunking_has_crfsuites_weights_and_objective(data_root):
    from torchlinear.text.features import Featurizer, Template

    data = datasets.load("conll2000", "train")
    featurizer = Featurizer(Template.read(data_root / "templates/crfpp-chunking.template"))
    featurizer.fit([data.inputs])
    sequences = ([[name for name, _, _ in token] for token in featurizer.explain(words)] for words in data.inputs)
    crf = CRF().fit(sequences, data.labels)
    assert crf.training_log_.featgen_num_features == 456_468
    assert loss(crf) == pytest.approx(12_887.2, rel=1e-3)


def test_attributes_that_get_no_weight_because_they_are_negative_are_reported():
    sequences, labels = [[{"v": -1.0, "w": "a"}, {"v": -3.0, "w": "b"}]] * 3, [["A", "B"]] * 3
    with pytest.warns(UserWarning, match=r"1 of 3 attributes, such as 'v', got no weight.*min_freq=-math.inf"):
        CRF(max_iterations=2).fit(sequences, labels)
    assert ("v", "A") in CRF(max_iterations=2, min_freq=-math.inf).fit(sequences, labels).state_features_
