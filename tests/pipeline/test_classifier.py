import math
import pickle

import numpy as np
import pytest
from pytest import approx
from sklearn.feature_extraction import DictVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import precision_recall_fscore_support

import torchlinear as tl
from tests.pipeline.toy import trainer
from torchlinear import runtime

chance = np.random.default_rng(0)
X = [{"colour": str(chance.choice(["red", "blue", "green"])), "size": float(chance.normal())} for _ in range(90)]
Y = ["abc"[int(x["size"] + (x["colour"] == "red") + chance.normal() / 2 + 9) % 3] for x in X]
EXACT = trainer(tl.LBFGS(tolerance=1e-9), l2=0.25, max_iter=300)


def joint(example, label):
    return {f"{example['colour']}&{label}": 1, f"size&{label}": example["size"]}


def table(rows, labels="abc"):
    return np.array([[row.get(label, 0) for label in labels] for row in rows])


def peer(weights=None, **options):
    matrix = DictVectorizer().fit_transform(X)
    return LogisticRegression(C=2, tol=1e-10, max_iter=1000, **options).fit(matrix, Y, weights).predict_proba(matrix)


def test_probabilities_equal_scikit_learns():
    weights = np.arange(90) % 3 + 0.5
    classifier = tl.Classifier().fit(X, np.array(Y), weights=weights, trainer=EXACT)
    expected = peer(weights)
    assert table(classifier.predict_proba(X)) == approx(expected, abs=2e-3)
    assert classifier.predict(X) == ["abc"[k] for k in expected.argmax(1)]
    assert classifier.evaluate(X, Y) == {"accuracy": approx(np.mean(np.array(classifier.predict(X)) == Y))}
    assert [label for label, _ in classifier.predict_nbest(X, 2)[0]] == ["abc"[k] for k in np.argsort(-expected[0])[:2]]


def test_joint_features_that_cross_attributes_with_labels_are_logistic_regression():
    classifier = tl.Classifier(joint_features=joint).fit(X, Y, trainer=EXACT)
    assert table(classifier.predict_proba(X)) == approx(peer(fit_intercept=False), abs=2e-3)
    assert classifier.num_weights == 4 * 3


def overlap(question, answer):
    return {"shared": len(set(question) & set(answer)), "length": len(answer)}


def test_joint_features_rank_candidates_that_training_never_saw():
    questions, answers = ["abc", "def", "ghi"], ["ab", "ef", "g"]
    candidates = [["x", "ab"], ["ef", "d", "xyz"], ["xy", "g"]]
    classifier = tl.Classifier(joint_features=overlap)
    classifier.fit(questions, answers, candidates=candidates, dev=(questions, answers, candidates), trainer=EXACT)
    weights = {name: weight for (name, _), weight in classifier.feature_weights().items()}
    new = [["q", "rs", "tuvw", "pqr", "p"], ["m"]]
    scores = {c: math.exp(sum(weights[name] * v for name, v in overlap("pqr", c).items())) for c in new[0]}
    expected = [approx({c: score / sum(scores.values()) for c, score in scores.items()}, abs=1e-6), {"m": 1.0}]
    assert classifier.predict_proba(["pqr", "z"], candidates=new) == expected
    assert classifier.predict(["pqr", "z"], candidates=new) == ["pqr", "m"]
    explained = classifier.explain("pqr", candidates=new[0])
    assert sum(term.value * term.weight for term in explained.contributions) == approx(math.log(scores["pqr"]))
    classifier.save("model")
    assert tl.load("model", functions=overlap).predict_proba(["pqr", "z"], candidates=new) == expected
    with pytest.raises(ValueError, match=r"feature functions \['overlap'\]"):
        tl.load("model")


@pytest.mark.parametrize("options", [{}, {"joint_features": joint}])
def test_the_likelihood_is_normalised_over_each_examples_candidates(options):
    candidates = [{label, "abc"[number % 3]} for number, label in enumerate(Y)]
    classifier = tl.Classifier(**options).fit(X, Y, candidates=candidates, trainer=EXACT)
    rows = classifier.predict_proba(X, candidates=candidates)
    assert [set(row) for row in rows] == candidates
    penalty = 0.25 * sum(weight**2 for weight in classifier.feature_weights().values())
    assert classifier.result.objective == approx(penalty - sum(math.log(r[y]) for r, y in zip(rows, Y)), rel=1e-5)
    assert classifier.predict(X[:2], candidates=[["c"], ["a"]]) == ["c", "a"]


@pytest.mark.parametrize(("options", "key"), [({}, ("colour:red", "a")), ({"joint_features": joint}, ("red&a", ""))])
def test_without_a_penalty_the_model_expects_what_the_data_has(options, key):
    report = tl.Classifier(**options).fit(X, Y, trainer=EXACT.replace(l2=0)).expectations(X, Y)
    assert report.features[key][0] == approx(sum((x["colour"], y) == ("red", "a") for x, y in zip(X, Y)) / len(X))
    assert all(empirical == approx(expected, abs=1e-3) for empirical, expected in report.features.values())
    assert report.entropy == approx(report.nll, abs=1e-3)


def test_a_reference_class_has_no_weights_and_the_others_are_log_odds():
    classifier = tl.Classifier(reference="b").fit(X, Y, trainer=EXACT)
    assert {label for _, label in classifier.feature_weights()} == {"a", "c"}
    assert classifier.num_weights == (4 + 1) * 2
    example = next(x for x, y in zip(X, classifier.predict(X)) if y != "b")
    explained, [row] = classifier.explain(example), classifier.predict_proba([example])
    score = sum(term.value * term.weight for term in explained.contributions)
    assert score == approx(math.log(row[explained.label] / row["b"]), abs=1e-5)
    with pytest.raises(ValueError, match="reference class 'z' is not among the labels"):
        tl.Classifier(reference="z").fit(X, Y, trainer=trainer())


@pytest.mark.parametrize("kind", tl.Classifier.KINDS)
def test_texts_are_classified(kind):
    data = [("a fine film", "good"), ("fine acting", "good"), ("a dull film", "bad"), ("dull and slow", "bad")]
    classifier = pickle.loads(pickle.dumps(tl.Classifier(kind).fit(iter(data), trainer=trainer())))
    assert list(classifier.predict_stream(iter(["so fine", "so dull"]))) == ["good", "bad"]
    assert classifier.predict([]) == []
    assert sum(classifier.predict_proba([""])[0].values()) == approx(1)


@pytest.mark.parametrize("options", [{}, {"pairs": "seen"}, {"joint_features": joint}])
def test_further_training_takes_new_features_and_labels(options):
    classifier = tl.Classifier(**options).fit(X, Y, trainer=EXACT)
    more = [{"colour": "pink", "size": 0.0}] * 5
    classifier.fit(X + more, Y + ["d"] * 5, trainer=EXACT, warm_start=True)
    afresh = tl.Classifier(**options).fit(X + more, Y + ["d"] * 5, trainer=EXACT)
    assert classifier.result.objective == approx(afresh.result.objective, rel=1e-5)
    assert classifier.predict(more[:1]) == ["d"]


def test_bad_input_is_named():
    classifier = tl.Classifier().fit(X, Y, trainer=trainer())
    with pytest.raises(TypeError, match="example 0: the label must be a string"):
        classifier.fit(X, [0.5] * 90)
    with pytest.raises(TypeError, match="inputs must be a list of examples"):
        classifier.predict("one text")
    with pytest.raises(ValueError, match="example 1: the label 'a' is not among its candidates"):
        classifier.fit(X[:2], ["a", "a"], candidates=[["a"], ["b"]])
    with pytest.raises(ValueError, match="example 1: training never met the candidate 'z'"):
        classifier.predict(X[:2], candidates=[["a"], ["z"]])
    with pytest.raises(ValueError, match="example 0: the candidates must be one or more strings"):
        classifier.predict(X[:1], candidates=[[]])
    with pytest.raises(ValueError, match="no labels to score"):
        classifier.evaluate([], [])
    with pytest.raises(ValueError, match="reference does not apply"):
        tl.Classifier(joint_features=joint, reference="a")
    with pytest.raises(ValueError, match="'naive_bayes' has no option 'joint_features'"):
        tl.Classifier("naive_bayes", joint_features=joint)
    with pytest.raises(ValueError, match=r"example 1: joint_features, for candidate 'b'"):
        tl.Classifier(joint_features=lambda x, c: {"f": math.nan if (x, c) == (1, "b") else 1}).fit([0, 1], ["a", "b"])


@pytest.mark.parametrize("kind", tl.Classifier.KINDS)
@pytest.mark.parametrize(
    ("labels", "given"), [([7, -1, 10], np.array), ([7, -1, 10], list), ([True, False, False], np.array)]
)
def test_labels_come_back_as_the_type_that_they_were(kind, labels, given):
    typed = dict(zip("abc", labels))
    strings = tl.Classifier(kind).fit(X, [str(typed[y]) for y in Y], trainer=tl.Trainer(run_dir=None))
    tl.Classifier(kind).fit(X, given([typed[y] for y in Y]), trainer=tl.Trainer(run_dir=None)).save("model")
    for load in (tl.load, runtime.load) if kind == "maxent" else (tl.load,):
        model = load("model")
        assert list(map(repr, model.predict(X))) == strings.predict(X)
        assert {repr(label): p for label, p in model.predict_proba(X)[0].items()} == approx(strings.predict_proba(X)[0])
        assert model.predict(X[:1], candidates=[labels[1:2]]) == labels[1:2]
        gold = [typed[y] for y in Y]
        assert model.evaluate(X, gold) == model.evaluate(X, map(str, gold)) == strings.evaluate(X, gold)
        assert model.evaluate(X, gold, details=True)["by_label"].keys() == set(labels)


@pytest.mark.parametrize("labels", [[1, "a"], ["a", 1], [True, 2], [2, True]])
def test_labels_of_two_types_are_refused(labels):
    with pytest.raises(TypeError, match=r"example 1: the label .* is not of the type of the others"):
        tl.Classifier().fit(X[:2], labels, trainer=trainer())


@pytest.mark.parametrize("class_weights", ["balanced", {"a": 4.0, "c": np.float32(0.5)}])
def test_class_weights_are_scikit_learns(class_weights):
    model = tl.Classifier(class_weights=class_weights).fit(X, Y, trainer=EXACT)
    assert table(model.predict_proba(X)) == approx(peer(class_weight=class_weights), abs=1e-4)
    assert pickle.loads(pickle.dumps(model)).options.class_weights == class_weights


def test_bad_class_weights_are_refused():
    with pytest.raises(ValueError, match="class_weights names 'z', but the labels are"):
        tl.Classifier(class_weights={"z": 2}).fit(X, Y, trainer=trainer())
    for bad in ("auto", {"a": -1}, {"a": math.nan}, [1, 2]):
        with pytest.raises(TypeError, match="class_weights must be 'balanced', or a dict"):
            tl.Classifier(class_weights=bad)


def test_scores_by_label_and_their_means_are_scikit_learns():
    model = tl.Classifier().fit(X, Y, trainer=trainer())
    scores, names = model.evaluate(X, Y, details=True), ("precision", "recall", "f1")
    for name, expected in zip(names, precision_recall_fscore_support(Y, model.predict(X), zero_division=0)):
        assert [scores["by_label"][label][name] for label in "abc"] == approx(expected)
        assert scores[f"macro_{name}"] == approx(expected.mean())


@pytest.mark.parametrize("options", [{}, {"joint_features": joint}, {"reference": "a"}])
def test_the_terms_of_a_label_that_lost_sum_to_its_log_odds(options):
    model = tl.Classifier(**options).fit(X, Y, trainer=trainer())
    [[(_, best), *_, (label, worst)]] = model.predict_nbest(X[:1], 3)
    lost = model.explain(X[0], why_not=label)
    assert lost[:2] == (label, worst)
    assert sum(term.value * term.weight for term in lost.contributions) == approx(math.log(worst / best), abs=1e-5)
    with pytest.raises(ValueError, match="'z' is not among the labels"):
        model.explain(X[0], why_not="z")
