"""Packed arrays, weights of 0 left out, and `shrink`."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from pytest import approx

import torchlinear as tl
from tests.cli.running import refusal, run
from tests.pipeline.toy import entities, trainer
from torchlinear import runtime
from torchlinear.pipeline.saving import size_in_bytes
from torchlinear.store import model_file, packing

X, Y = entities(30)
TEXTS, CLASSES = [" ".join(sentence) for sentence in X], [labels[0] for labels in Y]
TRAIN, TEST = (tl.datasets.load("sample", split) for split in ("train", "test"))
DEV = TEST.inputs, TEST.labels


def ending(text, label):
    return {f"{word}&{label}": 1 for word in text.split()}


MODELS = {
    "seen pairs": lambda: tl.Tagger(),
    "all pairs": lambda: tl.Tagger("memm", pairs="all"),
    "paired": lambda: tl.Tagger(features=tl.Template("U:%x[0,0]\nU1:%x[1,0]\nB1:%x[-1,0]\nB")),
    "hashed": lambda: tl.Tagger(hash_size=4096),
    "classifier": lambda: tl.Classifier(features="bigrams"),
    "reference": lambda: tl.Classifier(features="bigrams", pairs="seen", reference=CLASSES[0]),
    "joint": lambda: tl.Classifier(joint_features=ending),
}


def data_of(model):
    return (X, Y) if isinstance(model, tl.Tagger) else (TEXTS, CLASSES)


def probabilities(model, inputs):
    return [probability for row in model.predict_nbest(inputs, 2) for _, probability in row]


@pytest.fixture(scope="module")
def names(tmp_path_factory):
    """A tagger that is large enough to be packed, and its file."""
    tagger, path = tl.Tagger(), tmp_path_factory.mktemp("small") / "names.model"
    tagger.fit(TRAIN.inputs, TRAIN.labels, trainer=trainer(max_iter=20)).save(path)
    return tagger, path


@given(arrays.arrays(st.sampled_from(["?", "u1", "i1", "i4", "i8", "u8", "f2", "f4", "f8"]), 4), st.booleans())
def test_packing_keeps_every_bit(few, rising):
    array = np.tile(few, 512)
    array = (np.sort(array) if rising else array).reshape(2, -1, 4)
    written, packings = packing.pack({"a": array})
    assert list(written) == ["a.zst"] and written["a.zst"].nbytes < array.nbytes / 4
    [back] = packing.unpack(written, packings).values()
    assert (back.dtype, back.shape, back.tobytes()) == (array.dtype, array.shape, array.tobytes())


def test_what_does_not_shrink_stays_plain_and_what_shrinks_to_nothing_opens():
    plain = {"noise": np.random.default_rng(0).normal(size=9999).astype(np.float32), "zeros": np.zeros(10**6)}
    written, packings = packing.pack(plain)
    assert list(written) == ["noise", "zeros.zst"]
    assert np.array_equal(packing.unpack(written, packings)["zeros"], plain["zeros"])


def test_a_large_model_is_packed_in_format_2_and_loses_nothing(names):
    tagger, path = names
    assert model_file.read_header(path)["__metadata__"]["torchlinear_format"] == "2"
    plain = model_file.to_bytes(model_file.read(path), max_plain=2**40)
    assert model_file.read_header(plain)["__metadata__"]["torchlinear_format"] == "1"
    assert path.stat().st_size < len(plain) / 3
    for loaded in tl.load(path), tl.load(plain), runtime.load(path.read_bytes()):
        assert loaded.predict_marginals(TEST.inputs) == tagger.predict_marginals(TEST.inputs)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"shape": [2**40]}, "more than it holds"),
        ({"shape": [200_000]}, "unpacks to"),
        ({"shape": [-1]}, "Expected `int` >= 0"),
        ({"dtype": "object"}, "Invalid enum value"),
        ({"stored": "float32"}, "cannot be int64 stored as float32"),
        ({"differences": False}, "do not rise"),
        (None, "cannot be unpacked"),
    ],
)
def test_a_wrong_packing_is_refused_though_the_checksum_is_right(names, change, message):
    name, written = "adapter.features.attributes.bounds", safetensors.numpy.load_file(names[1])
    metadata = model_file.read_header(names[1])["__metadata__"]
    packings = json.loads(metadata["packed"])
    if change is None:
        written[name + ".zst"][0] ^= 1
    metadata["packed"] = json.dumps(packings | {name: packings[name] | (change or {})})
    metadata["checksum"] = model_file.checksum(metadata["description"] + metadata["packed"], written)
    safetensors.numpy.save_file(written, "model", metadata)
    with pytest.raises(ValueError, match=f"model is damaged: .*{message}"):
        tl.load("model")


@pytest.mark.parametrize("name", MODELS)
def test_zeros_are_not_stored_and_come_back_in_further_training(name):
    model = MODELS[name]()
    inputs, labels = data_of(model)
    model.fit(inputs, labels, trainer=trainer(l1=0.3, max_iter=15)).save("model")
    loaded = tl.load("model", functions=[ending] * (name == "joint"))
    assert loaded.feature_weights() == model.feature_weights() != {}
    assert probabilities(loaded, inputs) == approx(probabilities(model, inputs), abs=1e-6)
    assert loaded.num_weights < model.num_weights
    if name not in ("hashed", "paired"):
        assert set(loaded.parts.featurizer.names()) == {attribute for attribute, _ in model.feature_weights()}
    for each in model, loaded:
        each.fit(inputs, labels, trainer=trainer(l2=1, max_iter=3), warm_start=True)
    assert loaded.num_weights == model.num_weights
    assert loaded.result.objective == approx(model.result.objective, rel=1e-4)


@pytest.mark.parametrize("name", ["seen pairs", "all pairs", "classifier"])
def test_a_model_whose_weights_are_all_zero_opens(name):
    model = MODELS[name]()
    inputs, labels = data_of(model)
    model.fit(inputs, labels, trainer=trainer(l1=1e6, max_iter=2)).save("model")
    assert tl.load("model").describe()["attributes"] == 0
    assert tl.load("model").predict(inputs) == model.predict(inputs)
    assert tl.load("model").fit(inputs, labels, trainer=trainer(max_iter=2), warm_start=True).feature_weights(1)


def test_shrinking_loses_only_as_much_as_the_size_asks_for(names):
    tagger, path = names
    weights = tagger.feature_weights()
    tagger.shrink("same", "1GB")
    assert tl.load("same").feature_weights() == weights
    half = tagger.shrink("half")["after"]["bytes"]
    rounded = torch.tensor(list(weights.values())).bfloat16().tolist()
    assert tl.load("half").feature_weights() == approx(dict(zip(weights, rounded)), rel=2**-7)
    assert all(torch.tensor(value).bfloat16() == value for value in tl.load("half").feature_weights(50).values())
    assert half < path.stat().st_size

    report = tagger.shrink("small", half // 3, dev=DEV)
    small = tl.load("small")
    assert 0.95 * (half // 3) < report["after"]["bytes"] == os.path.getsize("small") <= half // 3
    assert small.feature_weights().items() < tl.load("half").feature_weights().items()
    assert report["before"]["bytes"] == path.stat().st_size
    assert report["before"]["f1"] == tagger.evaluate(*DEV)["f1"]
    assert report["before"]["f1"] - 0.1 < report["after"]["f1"] == runtime.load("small").evaluate(*DEV)["f1"]
    assert tagger.feature_weights() == weights
    small.fit(TRAIN.inputs, TRAIN.labels, trainer=trainer(max_iter=1), warm_start=True)
    assert small.num_weights == tagger.num_weights


@pytest.mark.parametrize("name", MODELS)
def test_every_layout_of_weights_is_pruned(name):
    model = MODELS[name]()
    model.fit(*data_of(model), trainer=trainer(max_iter=5))
    size = model.shrink("half")["after"]["bytes"] - 100
    report = model.shrink("small", size, dev=data_of(model))
    assert os.path.getsize("small") <= size
    assert 0 < report["after"]["nonzero_weights"] < report["before"]["nonzero_weights"]


def test_a_size_that_cannot_be_reached_writes_nothing(names):
    with pytest.raises(ValueError, match=r"cannot be made to fit in 1,000 bytes: .* still takes"):
        names[0].shrink("small", "1kB")
    with pytest.raises(ValueError, match="no weights of named features to prune"):
        tl.Tagger("hmm").fit(X, Y, trainer=trainer()).shrink("small", 100)
    assert os.listdir() == []


def test_sizes_as_people_write_them():
    spellings = ["3MB", " 3 mb ", "3M", "3000kB", ".003GB", "3000000", "3000000 B", 3e6, np.int64(3_000_000)]
    assert set(map(size_in_bytes, spellings)) == {3_000_000}
    assert size_in_bytes("1.5 MiB") == 1_572_864
    for wrong in "", "3,5MB", "-1MB", "3 MBit", "small", 0, True, float("nan"):
        with pytest.raises(ValueError, match="like 3MB"):
            size_in_bytes(wrong)


def test_the_command_reports_the_cost_and_replaces_no_input(names):
    path = names[1]
    report = run(f"shrink {path} -o small --max-size 40kB --dev sample:test --json").json()
    assert report["after"]["bytes"] == os.path.getsize("small") <= 40_000
    assert report["after"]["f1"] == run("evaluate small sample --json").json()["f1"]
    rows = run(f"shrink {path} -o small --max-size 40kB --dev sample:test").rows()
    assert ["f1", *(f"{100 * report[key]['f1']:.2f}" for key in report)] in [row[:3] for row in rows]
    assert "--dev" in run(f"shrink {path} -o half").err
    Path("notes").write_text("mine")
    assert "is not a model" in refusal(f"shrink {path} -o notes")
    assert "one of the inputs" in refusal("shrink small -o small")
    assert "like 3MB" in refusal("shrink small -o other --max-size tiny")


@pytest.mark.slow
def test_the_spanish_model_meets_its_sizes(data_root):
    run("train conll2002 -o model --no-run-dir")
    report = run("shrink model -o small --max-size 3MB --dev conll2002 --json").json()
    assert report["before"]["bytes"] < 25e6 and report["after"]["bytes"] <= 3e6
    assert report["after"]["f1"] > report["before"]["f1"] - 0.005
