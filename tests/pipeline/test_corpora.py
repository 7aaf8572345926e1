"""Published and peers' results on real corpora."""

import itertools

import numpy as np
import pytest
from pytest import approx
from sklearn.feature_extraction import DictVectorizer
from sklearn.linear_model import LogisticRegression

import torchlinear as tl


def chunker(data_root, l2, max_iter=None, **options):
    train = tl.datasets.load("conll2000", "train")
    tagger = tl.Tagger(features=data_root / "templates" / "crfpp-chunking.template", boundaries=False, **options)
    return tagger.fit(train.inputs, train.labels, trainer=tl.Trainer(l2=l2, max_iter=max_iter, run_dir=None))


def scores(tagger, name, **columns):
    test = tl.datasets.load(name, "test", **columns)
    return tagger.evaluate(test.inputs, test.labels)


@pytest.mark.heavy
def test_the_chunking_template_has_the_weights_of_crfsuite(data_root):
    assert chunker(data_root, 1, max_iter=1, pairs="seen").num_weights == 456_468


@pytest.mark.slow
def test_chunking_with_seen_pairs_equals_crfsuite(data_root):
    tagger = chunker(data_root, 1, pairs="seen")
    assert tagger.result.objective == approx(12_887.2, rel=1e-4)
    assert scores(tagger, "conll2000")["f1"] == approx(0.9356, abs=5e-4)


@pytest.mark.slow
def test_chunking_with_all_pairs_equals_the_published_run(data_root):
    tagger = chunker(data_root, 0.5, pairs="all", min_count=3)
    assert tagger.num_weights == 1_679_700
    assert tagger.result.objective == approx(9_033.1, rel=1e-3)
    assert scores(tagger, "conll2000")["f1"] == approx(0.9373, abs=1e-3)


def ngrams(text):
    words = text.lower().split()
    return dict.fromkeys([*words, *map(" ".join, itertools.pairwise(words))], 1)


def word_tuples(example):
    subsets = (keys for size in range(1, 5) for keys in itertools.combinations(sorted(example), size))
    return {"|".join(f"{key}={example[key]}" for key in keys): 1 for keys in subsets}


@pytest.mark.parametrize(
    ("name", "features", "size"),
    [
        ("trec-qc", ngrams, 300),
        ("ppattach", word_tuples, 2000),
        pytest.param("trec-qc", ngrams, None, marks=pytest.mark.slow),
        pytest.param("ppattach", word_tuples, None, marks=pytest.mark.slow),
    ],
)
@pytest.mark.filterwarnings("ignore:The number of unique classes")
def test_the_classifier_reaches_the_optimum_of_scikit_learn(data_root, name, features, size):
    train, test = tl.datasets.load(name, "train"), tl.datasets.load(name, "test")
    inputs, labels = train.inputs[:size], train.labels[:size]
    vectorizer = DictVectorizer()
    matrix = vectorizer.fit_transform(map(features, inputs))
    peer = LogisticRegression(C=1, tol=1e-8, max_iter=1000, solver="newton-cg").fit(matrix, labels)
    gold = peer.predict_log_proba(matrix)[np.arange(len(labels)), np.searchsorted(peer.classes_, labels)]
    # With two classes scikit-learn keeps one row of weights, the difference of our two.
    trainer = tl.Trainer(l2=1.0 if len(peer.classes_) == 2 else 0.5, run_dir=None)
    classifier = tl.Classifier(features=features, pairs="all").fit(inputs, labels, trainer=trainer)
    assert classifier.result.objective == approx((peer.coef_**2).sum() / 2 - gold.sum(), rel=1e-4)
    expected = peer.predict(vectorizer.transform(map(features, test.inputs)))
    assert np.mean(expected == np.array(classifier.predict(test.inputs))) >= 0.99


@pytest.mark.slow
def test_the_memm_tags_english_well(data_root):
    train = tl.datasets.load("ud-english-ewt", "train", label_column="xpos")
    tagger = tl.Tagger("memm").fit(train.inputs, train.labels, trainer=tl.Trainer(run_dir=None))
    assert scores(tagger, "ud-english-ewt", label_column="xpos")["accuracy"] >= 0.943
