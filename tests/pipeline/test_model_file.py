import copy
import errno
import json
import math
import os
import subprocess
import sys
from pathlib import Path

import msgspec
import numpy as np
import pytest
import safetensors.numpy
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torchlinear as tl
from tests.pipeline.toy import entities, trainer, window
from torchlinear.pipeline import kinds
from torchlinear.store import model_file
from torchlinear.text.features import Dicts, Function

X, Y = entities(12)
TEXTS, CLASSES = [" ".join(sentence) for sentence in X], [labels[0] for labels in Y]
FUZZ_EXAMPLES = int(os.environ.get("TORCHLINEAR_FUZZ_EXAMPLES", "150"))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, quick = tmp_path_factory.mktemp("models"), trainer(max_iter=2)
    for kind in tl.Tagger.KINDS:
        tl.Tagger(kind).fit(X, Y, trainer=quick).save(folder / kind)
    tl.Tagger(features="word", order=2, scheme="bioes", hash_size=16, pairs="all").fit(X, Y, trainer=quick).save(
        folder / "hashed"
    )
    for kind in tl.Classifier.KINDS:
        tl.Classifier(kind).fit(TEXTS, CLASSES, trainer=quick).save(folder / f"classifier-{kind}")
    return folder


@pytest.mark.parametrize("kind", tl.Tagger.KINDS)
def test_a_loaded_tagger_is_the_saved_one(kind):
    tagger = tl.Tagger(kind, metadata={"columns": [0, "é"]}).fit(X, Y, trainer=trainer(max_iter=3))
    tagger.save("model")
    loaded = tl.load(Path("model"))
    unseen = [*X, ["Zed", "met", "x-1"]]
    assert loaded.predict_marginals(unseen) == tagger.predict_marginals(unseen)
    with_zeros = dict.fromkeys(["weights", "attributes"])  # A file leaves the zeros out.
    assert loaded.describe() | with_zeros == tagger.describe() | with_zeros
    loaded.save("again")
    assert model_file.read("again").description == model_file.read("model").description
    assert loaded.fit(X, Y, trainer=trainer(max_iter=3)).predict_marginals(unseen) == tagger.predict_marginals(unseen)


def test_the_same_run_writes_the_same_bytes():
    tagger = tl.Tagger().fit(X, Y, trainer=trainer(max_iter=2))
    tagger.save("first")
    for _ in range(5):
        tl.Tagger().fit(X, Y, trainer=trainer(max_iter=2)).save("second")
        assert Path("first").read_bytes() == Path("second").read_bytes()


@settings(max_examples=25)
@given(st.lists(st.text(st.characters(), max_size=5), min_size=1, max_size=4, unique=True))
def test_any_string_survives_as_word_feature_and_label(strings):
    tagger = tl.Tagger(features=Dicts(normalize=False))
    tagger.fit([[{string: 1}] for string in strings], [[string] for string in strings], trainer=trainer(max_iter=3))
    tagger.save("model")
    loaded = tl.load("model")
    assert loaded.labels == strings
    assert loaded.feature_weights() == tagger.feature_weights()
    tl.Tagger(features="word").fit([strings], [strings], trainer=trainer(max_iter=1)).save("model")
    assert all(tl.load("model").known(strings))


def test_double_precision_is_kept():
    tagger = tl.Tagger(features="word").fit(X, Y, trainer=trainer())
    tagger.model.double()
    tagger.save("model")
    assert tl.load("model").predict_marginals(X) == tagger.predict_marginals(X)


def test_a_feature_function_is_asked_for_by_name_and_never_stored():
    tagger = tl.Tagger(features=["word", window]).fit(X, Y, trainer=trainer())
    tagger.save("model")
    with pytest.raises(ValueError, match=r"model: the model was trained with the feature functions \['window'\]"):
        tl.load("model")
    for functions in window, [window], [Function(lambda s, at: window(s, at), name="window")]:
        assert tl.load("model", functions=functions).predict_marginals(X) == tagger.predict_marginals(X)


def test_a_failed_save_leaves_the_older_model(monkeypatch):
    tagger = tl.Tagger(features="word").fit(X, Y, trainer=trainer())
    tagger.save("model")
    older = Path("model").read_bytes()

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space left on device: 'model'"):
        patch.setattr(os, "fsync", full)
        tagger.save("model")
    with torch.no_grad():
        tagger.model.encoder.weight[0] = math.nan
    with pytest.raises(ValueError, match="holds NaN"):
        tagger.save("model")
    assert os.listdir() == ["model"]
    assert Path("model").read_bytes() == older


def read_parts(path):
    stored = model_file.read(path)
    return msgspec.to_builtins(stored.description), stored.arrays


def write_parts(path, description, arrays):
    """Write any content, with a right checksum."""
    text = json.dumps(description)
    metadata = {"torchlinear_format": "1", "description": text, "checksum": model_file.checksum(text, arrays)}
    safetensors.numpy.save_file({name: np.require(a, requirements="C") for name, a in arrays.items()}, path, metadata)


def test_a_file_and_its_description_open_without_torch(saved):
    program = "import sys; from torchlinear.store import model_file; d = model_file.read(sys.argv[1]).description"
    program += "; print(d.kind, 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program, saved / "memm"], text=True) == "memm False\n"


def test_other_files_are_named_for_what_they_are(saved):
    safetensors.numpy.save_file({"a": np.zeros(1)}, "foreign")
    safetensors.numpy.save_file({"a": np.zeros(1)}, "newer", {"torchlinear_format": "3"})
    torch.save({"a": 1}, "pickled")
    Path("empty").touch()
    Path("huge").write_bytes((1 << 40).to_bytes(8, "little") + b"{}")
    Path("cut").write_bytes((saved / "crf").read_bytes()[:-1])
    for name, message in {
        "foreign": "foreign is not a torchlinear model: it is a safetensors file of another program",
        "newer": "newer has model format 3, and this version of torchlinear reads formats up to 2; upgrade",
        "pickled": "no safetensors file",
        "empty": "it is empty",
        "huge": "its header claims",
        "cut": "cut is damaged: it is cut short",
        ".": "it is a folder",
    }.items():
        with pytest.raises(ValueError, match=message):
            tl.load(name)
    with pytest.raises(FileNotFoundError, match="absent"):
        tl.load("absent")


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("model.encoder.pair_outputs", lambda a: a + 1, "pair_outputs are damaged"),
        ("model.encoder.pair_offsets", lambda a: a[::-1], "pair_outputs are damaged"),
        ("model.encoder.weight", lambda a: a * np.nan, "holds NaN"),
        ("model.encoder.weight", lambda a: a - np.inf, "holds NaN or an infinity"),
        ("model.encoder.weight", lambda a: a[1:], r"must be torch.float32 \["),
        ("model.transitions.weight", lambda a: None, "'model.transitions.weight' is missing"),
        ("adapter.free", lambda a: a[1:], "must be bool"),
        ("lexicon.pairs", lambda a: a + 9, "a label that the model lacks"),
    ],
)
def test_inconsistent_arrays_are_refused_though_the_checksum_is_right(name, change, message):
    tl.Tagger(features="word", pairs="seen").fit(X, Y, trainer=trainer(max_iter=1)).save("model")
    description, arrays = read_parts("model")
    arrays[name] = change(arrays[name])
    write_parts("model", description, {key: array for key, array in arrays.items() if array is not None})
    with pytest.raises(ValueError, match=f"model is damaged: .*{message}"):
        tl.load("model")


def test_a_small_file_cannot_ask_for_a_huge_model(saved):
    description, arrays = read_parts(saved / "hashed")
    description["adapter"]["features"]["hash_size"] = description["options"]["hash_size"] = 2**30
    write_parts("model", description, arrays)
    with pytest.raises(ValueError, match="more than it holds"):
        tl.load("model")


@settings(max_examples=FUZZ_EXAMPLES)
@given(st.data())
def test_a_changed_or_cut_file_is_never_read_as_another_model(saved, data):
    content = bytearray((saved / "hashed").read_bytes())
    at = data.draw(st.integers(0, len(content) - 1))
    if data.draw(st.booleans()):
        del content[at:]
    else:
        content[at] ^= data.draw(st.integers(1, 255))
    Path("model").write_bytes(content)
    try:
        loaded = tl.load("model")
    except ValueError as error:
        assert str(error).startswith("model ")
    else:  # Only the header's padding can change unnoticed.
        assert loaded.predict_marginals(X) == tl.load(saved / "hashed").predict_marginals(X)


VALUES = st.sampled_from(
    [None, True, False, -1, 0, 1, 2, 3, 0.5, 1e300, 2**30, 2**70, "", "all", "bio", "hmm", [], {}, [1], ["O"]]
)
ARRAY_CHANGES = st.sampled_from(
    [
        lambda a: a.reshape(-1)[1:],
        lambda a: np.flip(a),
        lambda a: a[None],
        lambda a: np.zeros_like(a),
        lambda a: np.array(a.sum()),
        lambda a: a.astype(np.float32),
        lambda a: np.nan_to_num(a, neginf=0).astype(np.int64),
        lambda a: (a + np.uint8(1)).astype(a.dtype),
        lambda a: (a.astype(np.float64) - 2**20).astype(a.dtype if a.dtype.kind in "if" else np.int32),
        lambda a: (a.astype(np.float64) + 2**20).astype(a.dtype if a.dtype.kind in "if" else np.int32),
    ]
)


@settings(max_examples=FUZZ_EXAMPLES)
@given(st.data())
def test_any_content_with_a_right_checksum_gives_a_working_model_or_a_clear_error(saved, data):
    description, arrays = read_parts(saved / data.draw(st.sampled_from(sorted(os.listdir(saved)))))
    if data.draw(st.booleans()):
        name = data.draw(st.sampled_from(sorted(arrays)))
        arrays[name] = data.draw(ARRAY_CHANGES)(arrays[name])
    else:
        holder, key = data.draw(st.sampled_from(list(places(description))))
        if data.draw(st.integers(0, 5)):
            holder[key] = copy.deepcopy(data.draw(VALUES))
        else:
            del holder[key]
    write_parts("model", description, arrays)
    try:
        loaded = tl.load("model")
    except ValueError as error:
        assert str(error).startswith("model")
        return
    json.dumps(loaded.describe())
    inputs = [*X[:2], ["Zed"]] if isinstance(loaded, tl.Tagger) else TEXTS[:3]
    try:
        assert len(loaded.predict(inputs)) == 3
    except (ValueError, TypeError) as error:  # A sound model can forbid every path, or expect other tokens.
        assert "sequence" in str(error) or "sentence" in str(error) or "example" in str(error)


def places(value):
    keys = list(value) if isinstance(value, dict) else range(min(len(value), 3)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from places(value[key])


def test_a_stored_option_outlives_a_change_of_its_default(saved, monkeypatch):
    before = tl.load(saved / "memm")
    monkeypatch.setitem(kinds.TAGGERS["memm"].defaults, "beam", 1)
    assert tl.Tagger("memm").options.beam == 1
    assert tl.load(saved / "memm").predict_marginals(X) == before.predict_marginals(X)
