"""Taggers and classifiers with an encoder or vectors. tests/invariances/test_networks.py has their invariances."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from pytest import approx

import torchlinear as tl
from tests.invariances.laws import assert_same
from tests.pipeline import networks
from tests.pipeline.networks import ENCODINGS, Letters, toy_encoder, toy_vectors
from tests.pipeline.toy import entities, trainer
from torchlinear import runtime
from torchlinear.networks import windows
from torchlinear.pipeline.fine_tuning import pretrained_parts
from torchlinear.store import model_file

X, Y = entities(30)
UNSEEN = [["Ada", "Bo", "met", "Zed", "in", "Rome"], [], ["Paris"], ["saw", "\u200b", "", "Cy"]]
each_encoding = pytest.mark.parametrize("encoding", ENCODINGS)


def fitted(encoding, data=(X, Y), **options):
    return tl.Tagger(**ENCODINGS[encoding]()).fit(*data, trainer=trainer(**{"max_iter": 2, **options}))


@pytest.fixture
def encoder_calls(monkeypatch):
    """The number of sequences in each call of a transformer."""
    calls, encode = [], windows.encode
    monkeypatch.setattr(windows, "encode", lambda *given: calls.append(len(given[2]["input_ids"])) or encode(*given))
    return calls


@each_encoding
def test_it_learns_documents_and_answers_every_question(encoding):
    text = "Ada saw Oslo. Cy met Ada in Rome."
    spans = [(0, 3, "PER"), (8, 12, "LOC"), (14, 16, "PER"), (21, 24, "PER"), (28, 32, "LOC")]
    documents = [tl.Document(text, spans)]
    tagger = tl.Tagger(**ENCODINGS[encoding]())
    rate = {"learning_rate": 0.03} if tagger.options.trains_network else {}
    tagger.fit(documents * 4, dev=documents, trainer=tagger.make_trainer(run_dir=None, max_iter=20, **rate))
    tagger.save("model")
    tagger = networks.load("model", encoding)
    found, empty = tagger.annotate([text, ""])
    assert [(each.start, each.end, each.type) for each in found.entities] == spans and not empty.entities
    assert tagger.evaluate(documents)["f1"] == 1 and tagger.predict([]) == [] and tagger.predict([[]]) == [[]]

    ranked = tagger.predict_nbest([["Ada", "Rome"]], 1000)[0]
    assert sum(share for _, share in ranked) == approx(1, abs=1e-4)
    marginal = sum(share for labels, share in ranked if labels[1] == "B-PER")
    assert tagger.predict_marginals([["Ada", "Rome"]])[0][1]["B-PER"] == approx(marginal, abs=1e-5)
    pinned = next(labels for labels, _ in ranked if labels[0] == "O")
    assert tagger.predict([["Ada", "Rome"]], pinned=[["O", None]]) == [pinned]
    assert list(map(len, tagger.predict(UNSEEN))) == list(map(len, UNSEEN))
    assert len(tagger.tag(["Ada", "saw", "Oslo", "in", "Rome"] * 1000)) == 5000

    chain = tagger.chain(UNSEEN[:1])
    score = chain.log_prob(chain.viterbi()) + chain.log_partition()
    terms = [term.value * term.weight for token in tagger.explain(UNSEEN[0]) for term in token.contributions]
    assert sum(terms) == approx(score.item(), abs=1e-3)


@each_encoding
def test_further_training_starts_from_the_weights_and_takes_new_labels(encoding):
    tagger = fitted(encoding)
    earlier, before = tagger.parts, {name: value.clone() for name, value in tagger.model.state_dict().items()}
    standing = tl.MiniBatch(lambda weights: torch.optim.SGD(weights, lr=0))
    tagger.fit([*X, ["Zed", "Zed"]], [*Y, ["B-ORG", "O"]], trainer=trainer(standing, max_iter=1), warm_start=True)
    assert "B-ORG" in tagger.labels
    assert_same(earlier.model.state_dict(), before, 0)
    for name, value in earlier.model.named_parameters():
        assert np.isin(value.detach(), tagger.model.get_parameter(name).detach()).all(), name


def test_frozen_scores_are_linear_in_the_states_that_transformers_gives():
    from transformers import AutoModel, AutoTokenizer

    tagger = tl.Tagger("maxent", encoder=toy_encoder(), freeze=True, features="none").fit(X, Y, trainer=trainer())
    pieces = AutoTokenizer.from_pretrained("encoder")("Paris met Oslo", return_tensors="pt")
    layers = AutoModel.from_pretrained("encoder")(**pieces, output_hidden_states=True).hidden_states
    states = torch.cat([layers[1], layers[2]], 2)[0, [1, 3, 4]]  # [CLS] Par ##is met Os ##lo [SEP]
    [linear] = tagger.model.encoder.encoders
    mean, scale = linear.standard
    expected = (((states - mean) * scale) @ linear.weight.T + linear.intercept).softmax(1)
    found = tagger.predict_marginals([["Paris", "met", "Oslo"]])[0]
    assert_same([[token[label] for label in tagger.model_labels] for token in found], expected.detach(), 1e-5)


def test_frozen_vectors_are_computed_once_for_each_encoder(encoder_calls):
    def weights(**options):
        encoder_calls.clear()
        tagger = tl.Tagger(encoder="encoder", freeze=True).fit(X, Y, dev=(X[:9], Y[:9]), trainer=trainer(), **options)
        return tagger.model.state_dict()

    toy_encoder()
    expected, shown = weights(), 5  # The logs show five dev sentences, which are encoded apart.
    assert sum(encoder_calls) == len(X) + 9 + shown
    for computed in len(X), 0:
        assert_same(weights(cache_dir="cache"), expected, 1e-3)
        assert sum(encoder_calls) == computed + shown
    toy_encoder(initializer_range=0.3)
    weights(cache_dir="cache")
    assert sum(encoder_calls) == len(X) + shown

    for file in Path("cache").glob("*.sqlite"):
        file.write_bytes(b"damaged" * 100)
    with pytest.raises(OSError, match=r"cannot use cache.*delete it"):
        weights(cache_dir="cache")


def test_fine_tuning_has_three_rates_and_does_not_shrink_pretrained_weights():
    tagger = tl.Tagger(encoder=toy_encoder())
    fitting = tagger.make_trainer(run_dir=None, max_iter=1, l2=1e6, learning_rate=1e-6)
    tagger.fit(X, Y, trainer=fitting)
    [tuned] = pretrained_parts(tagger.model)
    start = type(tuned).from_pretrained("encoder").state_dict()
    moved = max(float((value - start[name]).abs().max()) for name, value in tuned.state_dict().items())
    assert 0 < moved < 1e-5 and tagger.model.transitions.weight.abs().max() > 1e-2
    shrunk = [
        (value.abs() < start[name].abs())[value != start[name]]
        for name, value in tuned.state_dict().items()
        if name.endswith("dense.weight")
    ]
    assert torch.cat(shrunk).float().mean() == approx(0.5, abs=0.1)


@pytest.mark.parametrize("encoding", ["fine-tuned", "bilstm"])
def test_a_resumed_network_ends_with_the_weights_of_a_whole_run(encoding):
    def run(stop_at, **options):
        scorings = []

        def dev(tagger):
            scorings.append(len(scorings))
            if len(scorings) == stop_at:
                raise RuntimeError("a power cut")
            return {"step": float(tagger.model.transitions.weight.abs().sum())}

        settings = trainer(max_iter=3, checkpoint_steps=1, **options)
        return tl.Tagger(**ENCODINGS[encoding]()).fit(X, Y, dev=dev, trainer=settings).model.state_dict(), scorings

    with pytest.raises(RuntimeError, match="a power cut"):
        run(2, run_dir="run")
    (resumed, later), (whole, every) = run(None, run_dir="run", resume=True), run(None)
    assert len(later) < len(every)
    assert_same(resumed, whole, 0)


@pytest.mark.parametrize("encoding", ["fine-tuned", "frozen", "vectors-pieces", "hybrid"])
def test_the_file_is_all_that_a_model_needs(encoding):
    tagger = fitted(encoding)
    tagger.save("model")
    shutil.rmtree("encoder", ignore_errors=True)
    Path("vectors.txt").unlink(missing_ok=True)
    assert model_file.read("model").description.format == 2
    assert_same(tl.load("model").predict_marginals(UNSEEN), tagger.predict_marginals(UNSEEN), 1e-6)
    if encoding == "vectors-pieces":
        assert_same(runtime.load("model").predict_marginals(UNSEEN), tagger.predict_marginals(UNSEEN), 1e-6)
    else:
        with pytest.raises(ValueError, match=r"needs torch.*network.*torchlinear\.load"):
            runtime.load("model")

    tagger.shrink("small")
    assert_same(tl.load("small").predict_marginals(UNSEEN), tagger.predict_marginals(UNSEEN), 0.02)
    with pytest.raises(ValueError, match=r"CRFsuite.*(encoder|vectors)"):
        tl.export_crfsuite(tagger, "model.crfsuite")

    for name in [name for name in model_file.read("model").arrays if ".encoder." in name or ".vectors." in name][::3]:
        stored = model_file.read("model")
        stored.arrays[name] = stored.arrays[name][1:]
        with pytest.raises(ValueError, match="is damaged"):
            tl.load(model_file.to_bytes(stored))


def test_a_module_is_copied_and_is_asked_for_again_on_loading():
    module = Letters()
    tl.Tagger(encoder=module).fit(X, Y, trainer=trainer(max_iter=1)).save("model")
    assert_same(module.state_dict(), Letters().state_dict(), 0)
    with pytest.raises(ValueError, match="Letters"):
        tl.load("model")
    with pytest.raises(ValueError, match=r"must be torch.float32 \["):
        tl.load("model", functions=[Letters(width=5)])
    module.width = 9
    with pytest.raises(TypeError, match=r"Letters.forward must give a tensor \[\d+, \d+, 9\]"):
        tl.Tagger(encoder=module).fit(X, Y, trainer=trainer())


def test_vectors_carry_a_label_to_words_that_training_never_saw():
    words, labels = ["Ada", "Bo", "Cy", "Paris", "Rome", "Oslo"], ["PER"] * 3 + ["LOC"] * 3
    tagger = tl.Tagger(features="word", vectors=toy_vectors())
    tagger.fit([[word] for word in words], [[label] for label in labels], trainer=trainer())
    assert tagger.predict([["Zed"], ["Bergen"]]) == [["PER"], ["LOC"]]
    classifier = tl.Classifier(vectors=toy_vectors()).fit(words, labels, trainer=trainer())
    assert classifier.predict(["Zed!", "to Bergen"]) == ["PER", "LOC"]


def test_vectors_score_alike_when_there_are_too_many_to_keep_their_scores(monkeypatch):
    tagger = fitted("vectors-file")
    expected = tagger.predict_marginals(UNSEEN)
    monkeypatch.setattr("torchlinear.runtime.vectors._MOST_KEPT", 0)
    assert_same(tagger.predict_marginals(UNSEEN), expected, 1e-6)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("hmm", {"encoder": "bilstm"}, "'hmm' has no option 'encoder'"),
        ("non_markov", {"vectors": "vectors.txt"}, "'non_markov' has no option 'vectors'"),
        ("crf", {"freeze": True}, "freeze needs a pretrained transformer"),
        ("crf", {"encoder": "bilstm", "freeze": True}, "freeze needs a pretrained transformer"),
        ("crf", {"encoder": "bilstm", "hash_size": 8}, "hash_size is about named features"),
        ("crf", {"encoder": 3}, "must be a name, a folder or an nn.Module"),
        ("crf", {"encoder": torch.nn.ReLU()}, "ReLU has no usable `width`"),
        ("crf", {"encoder": "."}, "the folder has no config.json"),
        ("crf", {"encoder": "no/such/folder"}, "it is no folder.*check the name"),
        ("crf", {"vectors": "missing.txt"}, "missing.txt"),
        ("crf", {"vectors": "news.bin"}, "binary file"),
    ],
)
def test_what_cannot_work_is_refused_before_any_data(kind, options, message):
    with pytest.raises((ValueError, TypeError, OSError), match=message) as error:
        tl.Tagger(kind, **options)
    assert "\n" not in str(error.value)


def test_a_solver_that_cannot_serve_is_refused_before_the_data_is_read():
    data = iter(zip(X, Y))
    with pytest.raises(ValueError, match="LBFGS cannot train a network"):
        tl.Tagger(encoder="bilstm").fit(data, trainer=trainer(tl.LBFGS()))
    with pytest.raises(ValueError, match="GIS cannot train vectors"):
        tl.Tagger(vectors=toy_vectors()).fit(data, trainer=trainer(tl.GIS()))
    assert len(list(data)) == len(X)


def test_feature_dicts_are_refused_with_their_place():
    with pytest.raises(TypeError, match=r"sentence 0, token 0.*need a word"):
        tl.Tagger(encoder="bilstm").fit([[{"a": 1}]], [["O"]], trainer=trainer())


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    monkeypatch.delitem(sys.modules, "torchlinear.networks.pretrained", raising=False)
    monkeypatch.delattr("torchlinear.networks.pretrained", raising=False)
    with pytest.raises(ImportError, match=r"pip install 'torchlinear\[huggingface\]'"):
        tl.Tagger(encoder="some/model")
