"""Stored files must keep opening, and keep their predictions. Never write the files in stored/ again.

They were trained on the few sentences below. For a new kind, add a case and run `python -m` on this module, which
writes only what is missing.
"""

import gzip
import json
import pickle
from pathlib import Path

import pytest
from pytest import approx

import torchlinear as tl
from tests.pipeline.networks import ENCODINGS
from torchlinear.store import model_file

FOLDER = Path(__file__).parent / "stored"
SENTENCES = [["Ada", "Lee", "met", "Bo"], ["Bo", "left", "Oslo"], ["met", "in", "Rome"]]
LABELS = [["B-PER", "I-PER", "O", "B-PER"], ["B-PER", "O", "B-LOC"], ["O", "O", "B-LOC"]]
OTHER_LABELS = {
    "nested": [["B-PER|B-PER", "I-PER", "G-PER", "I-PER"], ["B-PER", "O", "B-LOC"], ["B-LOC", "I-LOC", "I-LOC|B-LOC"]],
    "parts": [
        ["N|n|Case=Nom", "N|n|_", "V|v|_", "N|n|Case=Acc"],
        ["N|n|Case=Nom", "V|v|_", "N|l|Case=Acc"],
        ["V|v|_"] * 3,
    ],
}
UNSEEN = [["Bo", "Lee", "met", "Éva"], ["in", "Bergen"]]


def shortness(sentence, position):
    return {"short": len(sentence[position]) < 3}


def ending(text, label):
    return {f"{text[-2:]}&{label}": 1}


FUNCTIONS = {"function": [shortness], "joint": [ending]}
CASES = {
    **{kind: lambda kind=kind: tl.Tagger(kind) for kind in tl.Tagger.KINDS},
    "tnt": lambda: tl.Tagger("hmm", order=2),
    "second-order": lambda: tl.Tagger(features=tl.Template("U:%x[0,0]\nB1:%x[-1,0]\nB"), order=2, scheme="bioes"),
    "hashed": lambda: tl.Tagger(features="word", gazetteers={"towns": ["Oslo", "Bergen"]}, hash_size=32, pairs="all"),
    "function": lambda: tl.Tagger("memm", features=shortness, beam=2),
    "nested": lambda: tl.Tagger(features="word"),
    "parts": lambda: tl.Tagger(features="word", label_parts=True),
    **{f"classifier-{kind}": lambda kind=kind: tl.Classifier(kind) for kind in tl.Classifier.KINDS},
    "reference": lambda: tl.Classifier(reference="B-PER", pairs="seen"),
    "joint": lambda: tl.Classifier(joint_features=ending),
    "histories": lambda: tl.Tagger("hmm", histories=4),
    "centered": lambda: tl.Tagger("mccallum", features="lines+"),
    **{name: lambda name=name: tl.Tagger(**ENCODINGS[name]()) for name in ("vectors-file", "frozen", "fine-tuned")},
}
FORMAT_2 = {"bidirectional", "histories", "centered", "vectors-file", "frozen", "fine-tuned", "nested", "parts"}


def predictions(model):
    """Each label predicted for the unseen input, with its probability."""
    if isinstance(model, tl.Tagger):
        return [pair for row in model.predict_confidence(UNSEEN) for pair in row]
    return [pair for row in model.predict_nbest(["Bo met Bo", "in Oslo"], 3) for pair in row]


@pytest.mark.parametrize("name", CASES)
def test_a_stored_model_gives_its_stored_predictions(name):
    expected = json.loads((FOLDER / "predictions.json").read_text())[name]
    model = tl.load(FOLDER / f"{name}.safetensors", functions=FUNCTIONS.get(name, ()))
    assert model_file.read(FOLDER / f"{name}.safetensors").description.format == 1 + (name in FORMAT_2)
    assert predictions(model) == [(label, approx(probability, abs=1e-5)) for label, probability in expected]


@pytest.fixture(scope="module")
def pickles():
    """Version 0.1.0 pickled these, with their predictions: the cases above, two estimators and an untrained tagger."""
    return pickle.loads(gzip.decompress((FOLDER / "pickles-0.1.0.gz").read_bytes()))


@pytest.mark.parametrize("name", [name for name in CASES if name not in FORMAT_2])
def test_a_model_that_the_first_release_pickled_is_whole(name, pickles):
    content, expected, description = pickles[name]
    model = pickle.loads(content)
    for each in (model, pickle.loads(pickle.dumps(model))):
        assert predictions(each) == [(label, approx(probability, abs=1e-5)) for label, probability in expected]
        found = each.describe()
        assert found["options"].items() >= description["options"].items()
        assert found | {"options": None} == description | {"options": None}
        assert each.result.iterations == description["training"]["iterations"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["estimator", "drop-in"])
def test_an_estimator_that_the_first_release_pickled_predicts_and_trains_on(name, pickles):
    content, inputs, expected = pickles[name]
    estimator = pickle.loads(content)
    assert estimator.predict(inputs) == expected
    estimator.set_params(warm_start=True).fit(inputs, [["O", "O", "O", "B-X"], ["O", "B-X"]])
    assert {"B-PER", "B-X"} <= set(estimator.classes_)


def test_an_untrained_tagger_that_the_first_release_pickled_keeps_its_options(pickles):
    tagger = pickle.loads(pickles["untrained"]).fit(SENTENCES, LABELS, trainer=tl.Trainer(run_dir=None, max_iter=2))
    assert (tagger.kind, tagger.options.beam, tagger.options.scheme) == ("memm", 3, "bioes")


def test_a_new_pickle_names_no_class_behind_the_model():
    content = pickle.dumps(tl.load(FOLDER / "crf.safetensors"))
    assert not [name for name in (b"encodings", b"heads", b"torchlinear.models", b"featurizer") if name in content]


def store_missing():
    record = FOLDER / "predictions.json"
    stored = json.loads(record.read_text()) if record.exists() else {}
    for name in [name for name in CASES if name not in stored]:
        model = CASES[name]()
        examples = [" ".join(sentence) for sentence in SENTENCES], [labels[-1] for labels in LABELS]
        data = (SENTENCES, OTHER_LABELS.get(name, LABELS)) if isinstance(model, tl.Tagger) else examples
        model.fit(*data, trainer=tl.Trainer(run_dir=None, max_iter=5)).save(FOLDER / f"{name}.safetensors")
        stored[name] = [(label, round(probability, 6)) for label, probability in predictions(model)]
    record.write_text("{\n" + ",\n".join(f'"{name}": {json.dumps(rows)}' for name, rows in stored.items()) + "\n}\n")


if __name__ == "__main__":
    store_missing()
