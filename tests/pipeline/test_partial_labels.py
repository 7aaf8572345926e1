"""Training on sentences whose labels are partly known."""

import math
import random

import pytest
from pytest import approx

import torchlinear as tl
from tests.pipeline.toy import entities, enumerate_paths, trainer, window
from torchlinear.text import chunks, schemes

X, Y = entities(60)


def hidden(labels, share=0.4):
    chance = random.Random(0)
    return [[None if chance.random() < share else label for label in row] for row in labels]


@pytest.mark.parametrize(
    ("kind", "options"),
    [("crf", {}), ("crf", {"scheme": "bioes"}), ("crf", {"order": 2}), ("crf", {"paired": True}), ("memm", {})],
)
def test_the_loss_is_that_of_all_the_paths_that_the_labels_allow(kind, options, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_TOKENS", 12)
    sentences, labels = zip(*[(x, y) for x, y in zip(X, Y) if len(x) <= 3][:14])
    partly = [*labels[:7], *hidden(labels[7:])]
    partly[-1][0] = {"O", "B-LOC"}
    weights = [1 + number % 2 for number in range(len(partly))]
    tagger = tl.Tagger(kind, features=window, **options)
    tagger.fit(sentences, partly, weights=weights, trainer=trainer(l2=0.0, max_iter=3))

    def fits(path, row):
        written = schemes.convert(path, "bio") if "scheme" in options else path
        return all(
            own is None or label == own or (isinstance(own, set) and label in own) for label, own in zip(written, row)
        )

    loss = 0
    for sentence, row, weight in zip(sentences, partly, weights):
        paths = enumerate_paths(tagger, sentence, local=kind == "memm", paired="paired" in options)
        loss -= weight * math.log(sum(share for path, share in paths.items() if fits(path, row)))
    assert tagger.result.objective == approx(loss, rel=1e-4)


def test_sets_of_one_label_train_the_model_of_whole_labels():
    exact, options = trainer(tl.LBFGS(tolerance=1e-8), max_iter=200), {"features": window, "transition_pairs": "all"}
    whole = tl.Tagger(**options).fit(X, Y, trainer=exact)
    sets = tl.Tagger(**options).fit(X, [[{label} for label in row] for row in Y], trainer=exact)
    assert sets.feature_weights() == approx(whole.feature_weights(), abs=2e-3)


@pytest.mark.filterwarnings("ignore:.*such spans are repaired")
@pytest.mark.parametrize("scheme", ["bio", "bioes", "bmes"])
def test_the_default_tagger_learns_from_half_the_labels_and_not_that_the_rest_are_outside(scheme, tmp_path):
    train, test = tl.datasets.load("sample", "train"), tl.datasets.load("sample", "test")
    labels, gold = ([schemes.convert(row, scheme) for row in each.labels] for each in (train, test))
    partly = hidden(labels, 0.5)
    tl.Tagger().fit(train.inputs, partly, trainer=trainer(max_iter=30), cache_dir=tmp_path).save("model")
    filled = tl.Tagger().fit(train.inputs, [[label or "O" for label in row] for row in partly], trainer=trainer())
    scores = tl.load("model").evaluate(test.inputs, gold)
    assert scores["scheme"] == scheme and scores["f1"] > filled.evaluate(test.inputs, gold)["f1"] + 0.2


@pytest.mark.parametrize("labels", [[["N", None], [None, "V"], [None, None]], [["B", None], [None, "E"], ["B", "E"]]])
def test_no_label_is_made_up(labels):
    tagger = tl.Tagger().fit([["a", "b"]] * 3, labels, trainer=trainer())
    assert "O" not in tagger.labels and tagger.tag(["a", "b"]) == [labels[0][0], labels[1][1]]


def test_entities_alone_get_a_notice():
    with pytest.warns(UserWarning, match="no token is labelled O"):
        tl.Tagger().fit(
            X, [[None if label == "O" else label for label in row] for row in Y], trainer=trainer(max_iter=1)
        )


def test_what_cannot_be_trained_is_named():
    words = [["a", "b"], ["c", "d"]]
    for kind, labels, solver, message in (
        ("hmm", [["N", "V"], ["N", None]], None, "sentence 1, token 1: 'hmm' needs a label for every token"),
        ("crf", [["N", "V"], ["N", None]], tl.Perceptron(), "needs one whole-number label for each token"),
        ("crf", [["N", "V"], ["N", set()]], None, "sentence 1, token 1: a set of labels must have one or more"),
        ("crf", [[None, None]] * 2, None, "no label at all"),
    ):
        with pytest.raises(ValueError, match=message):
            tl.Tagger(kind).fit(words, labels, trainer=trainer(solver))
    with pytest.raises(ValueError, match="sentence 1"):
        tl.Tagger().fit([["a", "b", "c"]] * 2, [["B-X", "I-X", "O"], [None, "O", "I-X"]], trainer=trainer())
    with pytest.raises(TypeError, match="in the dev data: sentence 0, token 0: the label must be a string"):
        tl.Tagger().fit(words, [["N", "V"]] * 2, dev=(words, [[None, "V"]] * 2), trainer=trainer())
