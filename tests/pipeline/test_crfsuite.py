from pathlib import Path

import numpy as np
import pycrfsuite
import pytest

import torchlinear as tl
from tests.cli.running import refusal, run
from tests.pipeline.toy import entities, trainer
from torchlinear import datasets, runtime
from torchlinear.text.crfsuite_model import CrfsuiteModel, Weights, read_crfsuite_model
from torchlinear.text.crfsuite_writing import crfsuite_bytes
from torchlinear.text.features import Dicts


def features(sentence):
    return [
        {"word": word, "end": word[-2:], "title": word.istitle(), "size": len(word) / 5, "near": sentence[at - 1 : at]}
        for at, word in enumerate(sentence)
    ]


def split(name):
    data = datasets.load("sample", name)
    return [features(list(sentence)) for sentence in data.inputs], data.labels


def crfsuite(algorithm, **parameters):
    theirs = pycrfsuite.Trainer(algorithm, {"max_iterations": 20, **parameters}, verbose=False)
    for sentence, labels in zip(*split("train")):
        theirs.append(sentence, labels)
    theirs.train("model.crfsuite")
    return opened("model.crfsuite")


@pytest.mark.parametrize(
    ("algorithm", "parameters"),
    [
        ("lbfgs", {"c1": 0.1}),
        ("lbfgs", {"feature.possible_states": True, "feature.possible_transitions": True}),
        ("lbfgs", {"c1": 300}),
        ("pa", {}),
    ],
)
def test_an_imported_model_has_crfsuites_labels_and_marginals(algorithm, parameters):
    peer, (sentences, _) = crfsuite(algorithm, **parameters), split("test")
    tagger = tl.load("model.crfsuite")
    assert tagger.labels == peer.labels()
    assert tagger.num_weights == len(peer.info().state_features) + len(peer.info().transitions)
    tagger.save("model.safetensors")
    for model in (tagger, tl.load("model.safetensors")):
        for sentence, labels, tokens in zip(sentences, model.predict(sentences), model.predict_marginals(sentences)):
            assert labels == peer.tag(sentence)
            for at, marginals in enumerate(tokens):
                expected = {label: peer.marginal(label, at) for label in peer.labels()}
                assert marginals == pytest.approx(expected, abs=1e-5)


def test_an_imported_model_trains_further_with_new_features_and_labels():
    crfsuite("lbfgs")
    tagger = tl.load("model.crfsuite")
    sentences, labels = split("test")
    before = tagger.evaluate(sentences, labels)
    assert before["scheme"] == "bio"
    new = [features(["on", "Smarch"])], [["O", "B-DATE"]]
    tagger.fit(sentences + new[0] * 5, labels + new[1] * 5, warm_start=True, trainer=tl.Trainer(run_dir=None))
    assert tagger.predict(new[0]) == new[1]
    assert tagger.evaluate(sentences, labels)["f1"] > before["f1"]


def test_a_cut_model_is_refused_by_name(tmp_path):
    crfsuite("ap")
    (tmp_path / "cut.crfsuite").write_bytes((tmp_path / "model.crfsuite").read_bytes()[:500])
    with pytest.raises(ValueError, match=r"cut\.crfsuite is not a usable CRFsuite model"):
        tl.load(tmp_path / "cut.crfsuite")


def test_a_model_opens_from_its_bytes():
    peer, content = crfsuite("ap"), Path("model.crfsuite").read_bytes()
    sentences = split("test")[0]
    for load in tl.load, tl.import_crfsuite, runtime.load:
        assert load(content).predict(sentences) == list(map(peer.tag, sentences))
    with pytest.raises(ValueError, match="given as bytes is not a usable CRFsuite model"):
        tl.load(content[:-1])


def test_an_exported_file_is_byte_for_byte_what_crfsuite_writes():
    crfsuite("lbfgs", c1=0.05)
    content = Path("model.crfsuite").read_bytes()
    assert crfsuite_bytes(read_crfsuite_model(content)) == content


def opened(path):
    peer = pycrfsuite.Tagger()
    peer.open(path)
    return peer


def marked(sentence, marks):
    """With "bias" on every token, or with CRFsuite's marks on the first and the last."""
    ends = [{"__BOS__": at == 0, "__EOS__": at == len(sentence) - 1} for at in range(len(sentence))]
    return [token | (end if marks == "ends" else {marks: 1.0}) for token, end in zip(sentence, ends)]


@pytest.mark.filterwarnings("ignore:start and stop weights")
@pytest.mark.parametrize(
    ("options", "marks", "bias"),
    [
        ({"boundaries": False}, "any", None),
        ({"pairs": "all"}, "bias", None),
        ({}, "ends", None),
        ({"constraints": True}, "always", "always"),
        ({"constraints": True}, "ends", None),
    ],
    ids=str,
)
def test_crfsuite_gives_an_exported_models_labels_and_marginals(options, marks, bias):
    sentences, labels = split("train")
    tagger = tl.Tagger(features=Dicts(), **options)
    tagger.fit([marked(each, marks) for each in sentences], labels, trainer=trainer(l1=0.02, max_iter=15))
    tl.export_crfsuite(tagger, "out.crfsuite", bias=bias)
    peer, unseen = opened("out.crfsuite"), split("test")[0]
    assert peer.labels() == tagger.labels
    for sentence in (marked(each[first:], marks) for each in unseen for first in (0, 1, -1)):
        assert peer.tag(sentence) == tagger.tag(sentence)
        for at, marginals in enumerate(tagger.predict_marginals([sentence])[0]):
            assert marginals == pytest.approx({label: peer.marginal(label, at) for label in marginals}, abs=1e-5)


def test_crfsuite_finds_names_of_any_length():
    names = ["", *(letters * count for letters in ("a", "é:\n", "語") for count in range(1, 40))]
    states = Weights(np.stack([np.arange(len(names))] * 2, axis=1), np.ones(len(names)))
    model = CrfsuiteModel(names, names, states, Weights(np.zeros((0, 2), np.int64), np.zeros(0)))
    Path("names.crfsuite").write_bytes(crfsuite_bytes(model))
    assert opened("names.crfsuite").tag([[name] for name in names]) == names


def shortness(sentence, position):
    return {"short": len(sentence[position]) < 3, "word": sentence[position]}


def test_the_command_exports_a_model_of_a_function_without_the_function():
    words, labels = entities(20)
    tagger = tl.Tagger(features=shortness, boundaries=False).fit(words, labels, trainer=trainer())
    tagger.save("model")
    run("export model -o out.crfsuite")
    dicts = [[shortness(sentence, at) for at in range(len(sentence))] for sentence in words]
    assert list(map(opened("out.crfsuite").tag, dicts)) == tagger.predict(words)
    assert "one of the inputs" in refusal("export model -o model")


@pytest.mark.parametrize(
    ("options", "bias", "message"),
    [
        ({"kind": "memm"}, None, "this is a 'memm' tagger"),
        ({"features": "word"}, None, "computes its own features"),
        ({"order": 2}, None, "only order 1"),
        ({"hash_size": 64}, None, "hashed"),
        ({"tag_dictionary": 1}, None, "no tag dictionary"),
        ({"scheme": "bioes"}, None, "scheme bioes into bio"),
        ({}, None, "--bias.*boundaries=False"),
        ({}, "always", "no attribute 'always'"),
    ],
    ids=str,
)
def test_what_crfsuite_cannot_hold_is_refused(options, bias, message):
    tagger = tl.Tagger(**{"features": shortness} | options).fit(*entities(8), trainer=trainer(max_iter=1))
    with pytest.raises(ValueError, match=f"cannot be exported to CRFsuite: .*{message}"):
        tl.export_crfsuite(tagger, "out.crfsuite", bias=bias)
    assert not Path("out.crfsuite").exists()
