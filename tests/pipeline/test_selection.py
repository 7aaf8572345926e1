import pytest
from pytest import approx

import torchlinear as tl
from tests.pipeline.toy import entities, trainer, window

X, Y = entities()


def test_each_fold_is_scored_by_a_model_that_has_not_seen_it():
    inputs, labels = [{f"id{number}": 1} for number in range(12)], ["a"] * 9 + ["b"] * 3
    classifier = tl.Classifier()
    # Only the intercept carries over, and each fold holds three of "a" and one of "b".
    assert tl.cross_validate(classifier, inputs, labels, folds=3, trainer=trainer()) == [{"accuracy": 0.75}] * 3
    assert classifier.result is None


def test_the_seed_decides_the_folds():
    def scores(seed):
        return tl.cross_validate(tl.Tagger(features=window), zip(X, Y), folds=2, trainer=trainer(max_iter=3), seed=seed)

    assert scores(0) == scores(0) != scores(1)


def test_a_search_with_warm_starts_finds_what_separate_runs_find():
    dev, exact = entities(30, seed=1), trainer(tl.LBFGS(tolerance=1e-8), max_iter=200)
    found = tl.search(tl.Tagger(features=window), X, Y, l1=[0, 30], l2=[0.9, 1], dev=dev, trainer=exact)
    assert [(row["l1"], row["l2"]) for row in found.rows] == [(30, 1), (30, 0.9), (0, 1), (0, 0.9)]
    for row in found.rows:
        alone = tl.Tagger(features=window).fit(X, Y, trainer=exact.replace(l1=row["l1"], l2=row["l2"]))
        assert row["f1"] == approx(alone.evaluate(*dev)["f1"])
        assert row["nonzero_weights"] == alone.describe()["nonzero_weights"]
    assert row["iterations"] < alone.result.iterations
    assert (found.metric, found.l1) == ("f1", 0)


def test_bad_searches_are_refused():
    with pytest.raises(ValueError, match="folds must be from 2 to the 40"):
        tl.cross_validate(tl.Tagger(), X, Y, folds=41)
    with pytest.raises(ValueError, match="l2 must be a list"):
        tl.search(tl.Tagger(), X, Y, l2=[])
    with pytest.raises(ValueError, match="l1 must be a finite number"):
        tl.search(tl.Tagger(), X, Y, l1=[-1])


def test_a_search_raises_the_metric_that_is_named():
    inputs, labels = [{"sign": 1}] * 8 + [{}] * 12, [1] * 3 + [0] * 17
    shared = {"l2": [0.01, 100], "dev": (inputs, labels), "trainer": trainer()}
    model = tl.Classifier(class_weights={1: 2})  # With little penalty it says 1 at the sign: 3 are right, and 5 wrong.
    assert tl.search(model, inputs, labels, **shared).l2 == 100
    for metric, scores in (("macro_f1", [17 / 37, (6 / 11 + 24 / 29) / 2]), ("recall:1", [0, 1])):
        found = tl.search(model, inputs, labels, metric=metric, **shared)
        assert (found.l2, [row[metric] for row in found.rows]) == (0.01, approx(scores))
    for metric, message in (("auc", "metric must be one of"), ("f1", "gives no 'f1'"), ("f1:2", "gives no 'f1:2'")):
        with pytest.raises(ValueError, match=message):
            tl.search(model, inputs, labels, metric=metric, **shared)
