"""The runtime's arrays against the torch modules, which are tested against enumeration."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pytest

import torchlinear as tl
from tests.invariances.laws import assert_same
from tests.pipeline.networks import toy_vectors
from tests.pipeline.test_stored_models import FOLDER
from tests.pipeline.toy import entities, trainer, window
from torchlinear import runtime
from torchlinear.kernels.cpu.row_scores import NO_PAIRS, multiply
from torchlinear.store import model_file
from torchlinear.text.features import Rows

X, Y = entities(40)
UNSEEN = [["Ada", "Bo", "met", "Zed", "in", "Rome"], ["Paris"], [], ["saw", "Cy", "Ada", "Bo", "."], *X[:3]]
PAIRED = tl.Template("U:%x[0,0]\nB1:%x[-1,0]\nB")
TAGGERS = {
    "crf": ("crf", {}),
    "plain labels": ("crf", {"constraints": False, "boundaries": False, "pairs": "all"}),
    "second order": ("crf", {"order": 2, "features": "word"}),
    "paired": ("crf", {"features": PAIRED}),
    "paired second order": ("crf", {"features": PAIRED, "order": 2}),
    "hashed": ("crf", {"hash_size": 256, "gazetteers": {"towns": ["Oslo"]}}),
    "function": ("crf", {"features": window}),
    "several sources": ("crf", {"features": ["auto", "ratnaparkhi"], "gazetteers": {"towns": ["Oslo"]}}),
    "memm": ("memm", {}),
    "paired second-order memm": ("memm", {"features": PAIRED, "order": 2}),
    "mccallum": ("mccallum", {"features": "word"}),
    "ratnaparkhi": ("ratnaparkhi", {}),
    "cmm": ("cmm", {}),
    "cmm+": ("cmm+", {}),
    "maxent": ("maxent", {}),
    "constrained maxent": ("maxent", {"scheme": "bioes"}),
    "vectors": ("crf", {"vectors": "vectors.txt"}),
    "paired with vectors": ("crf", {"features": PAIRED, "vectors": "vectors.txt"}),
}


def questions(tagger):
    pins = [[None, "I-PER", None, {"O", "B-LOC"}, None, None], *[None] * (len(UNSEEN) - 1)]
    pins = None if tagger.options.tag_dictionary else pins
    return [
        tagger.predict(UNSEEN),
        tagger.predict_marginals(UNSEEN, pinned=pins),
        tagger.predict_confidence(UNSEEN),
        [[share for _, share in ranked] for ranked in tagger.predict_nbest(UNSEEN, 3, pinned=pins)],
        tagger.predict_entities(UNSEEN, pinned=pins),
        tagger.log_probability(X[:5], Y[:5]),
        tagger.evaluate(X, Y),
    ]


@pytest.mark.parametrize("name", TAGGERS)
def test_a_tagger_answers_as_its_torch_module_does(name):
    kind, options = TAGGERS[name]
    toy_vectors()
    tagger = tl.Tagger(kind, **options).fit(X, Y, trainer=trainer(max_iter=6))
    tagger.save("model")
    with tl.use_backend("reference"):
        expected = questions(tagger)
    assert_same(questions(tagger), expected, 1e-5)
    assert_same(questions(runtime.load("model", functions=[window] * (name == "function"))), expected, 1e-5)


def test_labels_that_depend_on_their_neighbours_have_the_modules_marginals():
    tagger = tl.Tagger(features="word", scheme="bioes").fit(*entities(40, "iob1"), trainer=trainer(max_iter=6))
    with tl.use_backend("reference"):
        expected = tagger.predict_marginals(UNSEEN)
    assert_same(tagger.predict_marginals(UNSEEN), expected, 1e-5)


@pytest.mark.parametrize("options", [{}, {"pairs": "seen", "reference": "O"}, {"vectors": "vectors.txt"}])
def test_a_classifier_answers_as_its_torch_module_does_and_loads_from_bytes(options, tmp_path):
    texts, labels = [" ".join(words) for words in X], [tags[0] for tags in Y]
    toy_vectors()
    classifier = tl.Classifier(**options).fit(texts, labels, trainer=trainer())
    classifier.save("model")
    loaded, candidates = runtime.load((tmp_path / "model").read_bytes()), [["O", "B-PER"], None] * 20
    with tl.use_backend("reference"):
        expected = classifier.predict(texts), classifier.predict_proba(texts, candidates=candidates)
    assert_same((loaded.predict(texts), loaded.predict_proba(texts, candidates=candidates)), expected, 1e-5)


def test_many_rows_score_as_few_do():
    tagger = tl.Tagger().fit(X, Y, trainer=trainer(max_iter=4))
    assert_same(tagger.predict_marginals(X * 5)[:6], [tagger.predict_marginals([each])[0] for each in X[:6]], 1e-6)


def test_prediction_follows_weights_that_are_changed_in_place():
    tagger = tl.Tagger().fit(X, Y, trainer=trainer(max_iter=4))
    for weight in tagger.model.parameters():
        before = tagger.log_probability(X[:3], Y[:3])
        weight.detach().mul_(0.5)
        with tl.use_backend("reference"):
            expected = tagger.log_probability(X[:3], Y[:3])
        assert_same(tagger.log_probability(X[:3], Y[:3]), expected, 1e-5)
        assert not np.allclose(before, expected)


@pytest.mark.parametrize("size", [3, 8, 130])
@pytest.mark.parametrize("listed", [False, True])
def test_rows_with_shared_lists_score_as_a_dense_product(size, listed):
    random = np.random.default_rng(0)
    weight, bias = random.normal(size=(30, size)) * (random.random((30, size)) < 0.4), random.normal(size=size)
    shared = np.array([0, 4, 4, 9]), random.integers(30, size=9, dtype=np.int32)
    offsets = np.cumsum([0, *random.integers(12, size=200)])
    indices, values = random.integers(33, size=offsets[-1], dtype=np.int32), random.random(offsets[-1], np.float32)
    extended = np.vstack([weight, *(weight[each].sum(0) for each in np.split(shared[1], [4, 4]))])
    expected = [values[first:end] @ extended[indices[first:end]] + bias for first, end in pairwise(offsets)]
    pairs = np.cumsum([0, *(weight != 0).sum(1)], dtype=np.int32), weight.nonzero()[1].astype(np.int32)
    model = (weight[weight != 0], *pairs) if listed else (weight, NO_PAIRS, NO_PAIRS)
    model = model[0].astype(np.float32), *model[1:], bias.astype(np.float32)
    flat = Rows(offsets, indices, values, 30, shared).flat()
    assert np.allclose(multiply((offsets, indices, values), *model, shared), expected, atol=1e-5)
    assert np.allclose(multiply((flat.offsets, flat.indices, flat.values), *model), expected, atol=1e-5)


def test_threads_share_a_model_and_it_pickles():
    expected, shared = tl.load(FOLDER / "crf.safetensors").predict(X), runtime.load(FOLDER / "crf.safetensors")
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(shared.tag, X)) == expected
    assert pickle.loads(pickle.dumps(shared)).predict(X) == expected


@pytest.mark.parametrize("name", ["hmm", "non_markov", "classifier-naive_bayes"])
def test_a_model_that_needs_torch_is_refused_by_name(name):
    with pytest.raises(ValueError, match=r"needs torch.*torchlinear\.load"):
        runtime.load(FOLDER / f"{name}.safetensors")


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("model.encoder.pair_outputs", lambda a: a + 100),
        ("model.encoder.pair_outputs", lambda a: a - 1),
        ("model.encoder.pair_offsets", lambda a: a[::-1]),
        ("model.encoder.pair_offsets", lambda a: a[1:]),
        ("model.encoder.weight", lambda a: a[1:]),
        ("model.encoder.weight", lambda a: a * np.nan),
        ("model.transitions.weight", lambda a: a[1:, 1:]),
    ],
)
def test_no_kernel_sees_an_unsound_array(name, change):
    stored = model_file.read(FOLDER / "crf.safetensors")
    stored.arrays[name] = change(stored.arrays[name])
    with pytest.raises(ValueError, match="is damaged"):
        runtime.load(model_file.to_bytes(stored))


def test_the_command_line_tags_without_importing_torch():
    program = "import sys; from torchlinear.__main__ import main; main(sys.argv[1:]); print('torch' in sys.modules)"
    command = [
        sys.executable,
        "-c",
        program,
        "tag",
        FOLDER / "crf.safetensors",
        "--json",
        "--confidence",
        "--nbest",
        "2",
    ]
    lines = subprocess.run(
        command, input="Bo left Oslo\n", capture_output=True, text=True, check=True
    ).stdout.splitlines()
    assert '"type": "PER"' in lines[0] and lines[1] == "False"
