"""What the features have learnt about words follows the data when a model is trained further or again."""

import pytest
from pytest import approx

import torchlinear as tl
from tests.pipeline.toy import entities, trainer

X, Y = entities(60)
NEW = [["Zed", "met", "Zed"], ["in", "Zed"], ["Zed", "."], ["saw", "Zed"], ["Zed", "Zed", "in"]]
NEW_LABELS = [["B-LOC" if word == "Zed" else "O" for word in sentence] for sentence in NEW]


def attributes(tagger, sentence):
    return [{name for name, _, _ in token} for token in tagger.parts.featurizer.explain(sentence)]


def quickly(tagger, *data, **options):
    return tagger.fit(*data, trainer=trainer(max_iter=2), **options)


@pytest.mark.parametrize("kind", ["crf", "ratnaparkhi"])
@pytest.mark.parametrize("warm_start", [True, False])
def test_a_model_of_a_few_sentences_trained_on_all_has_the_features_of_one_from_scratch(kind, warm_start):
    quickly(tl.Tagger(kind), X[:4], Y[:4]).save("small")
    further = quickly(tl.load("small"), X + NEW, Y + NEW_LABELS, warm_start=warm_start)
    scratch = quickly(tl.Tagger(kind), X + NEW, Y + NEW_LABELS)
    for sentence in [*X[:10], NEW[0], ["Oslo", "Zed", "Cy", "never"]]:
        assert attributes(further, sentence) == attributes(scratch, sentence)


def test_new_data_alone_adds_its_words_and_keeps_the_old_ones():
    tagger = quickly(tl.Tagger(), X, Y)
    before = attributes(tagger, ["Rome"]), attributes(tagger, X[0])
    assert "U:usual-labels=?" in attributes(tagger, ["Zed"])[0]
    quickly(tagger, [*NEW, ["Ada"]], [*NEW_LABELS, ["B-LOC"]], warm_start=True)
    assert "U:usual-labels=LOC" in attributes(tagger, ["Zed"])[0]
    assert "U:usual-labels=PER" in attributes(tagger, ["Ada", "never"])[0]  # One odd use does not outweigh many.
    assert (attributes(tagger, ["Rome"]), attributes(tagger, X[0])) == before


@pytest.mark.slow
def test_a_warm_start_from_fifty_sentences_scores_as_training_from_scratch(data_root):
    train, dev = tl.datasets.load("wnut17", "train"), tl.datasets.load("wnut17", "dev")
    data, quiet = (train.inputs[:2000], train.labels[:2000]), tl.Trainer(run_dir=None)
    further = tl.Tagger().fit(train.inputs[:50], train.labels[:50], trainer=quiet)
    further.fit(*data, trainer=quiet, warm_start=True)
    scores = [each.evaluate(dev.inputs, dev.labels)["f1"] for each in (further, tl.Tagger().fit(*data, trainer=quiet))]
    print(scores)
    assert scores[0] == approx(scores[1], abs=0.005)
