import copy
import math
import pickle
import unicodedata
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from pytest import approx

import torchlinear as tl
from tests.pipeline.toy import entities, enumerate_paths, marginal, normalised, trainer, window
from torchlinear.text import schemes
from torchlinear.text.features import Template

X, Y = entities()
SENTENCE = ["Bo", "Paris", "Zed", "Rome"]


def fitted(kind="crf", **options):
    return tl.Tagger(kind, **{"features": window, **options}).fit(X, Y, trainer=trainer(l2=0.5))


@pytest.fixture(scope="module")
def crf():
    return fitted()


def assert_distribution(tagger, paths, sentence=SENTENCE, **pins):
    ranked = sorted(paths.items(), key=lambda entry: -entry[1])
    best = list(ranked[0][0])
    assert tagger.predict([sentence], **pins) == [best]
    nbest = tagger.predict_nbest([sentence], 4, **pins)[0]
    assert [p for _, p in nbest] == approx([p for _, p in ranked[:4]], abs=1e-5)
    assert [p for _, p in nbest] == approx([paths[tuple(path)] for path, _ in nbest], abs=1e-5)
    for position, row in enumerate(tagger.predict_marginals([sentence], **pins)[0]):
        assert sum(row.values()) == approx(1, abs=1e-5)
        assert row == approx({label: marginal(paths, position, label) for label in row}, abs=1e-5)
    confidence = tagger.predict_confidence([sentence], **pins)[0]
    assert confidence == [(label, approx(marginal(paths, at, label), abs=1e-5)) for at, label in enumerate(best)]


def assert_entities(tagger, paths, **pins):
    found = tagger.predict_entities([SENTENCE], **pins)[0]
    assert [(e.start, e.end, e.type) for e in found] == schemes.spans(max(paths, key=paths.get)) != []
    for entity in found:
        span = entity.start, entity.end, entity.type
        assert entity.probability == approx(
            sum(p for path, p in paths.items() if span in schemes.spans(path)), abs=1e-5
        )


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("crf", {}),
        ("crf", {"order": 2}),
        ("crf", {"paired": True, "pairs": "all"}),
        ("crf", {"boundaries": False}),
        ("memm", {}),
        ("memm", {"order": 2, "pairs": "all"}),
        ("memm", {"order": 2, "beam": 256}),
        ("mccallum", {}),
        ("maxent", {}),
    ],
)
def test_predictions_equal_enumeration_over_the_named_weights(kind, options):
    tagger = fitted(kind, **options)
    shape = {"local": kind != "crf", "paired": kind == "mccallum" or "paired" in options}
    paths = enumerate_paths(tagger, SENTENCE, **shape)
    assert_distribution(tagger, paths)
    assert_entities(tagger, paths)
    some = list(paths)[::37]
    assert tagger.log_probability([SENTENCE] * len(some), some) == approx([math.log(paths[p]) for p in some], abs=1e-4)


@pytest.mark.parametrize("kind", ["crf", "memm", "maxent"])
def test_the_objective_is_the_summed_log_loss_and_the_penalty(kind):
    tagger = fitted(kind)
    squares = sum(w * w for w in [*tagger.feature_weights().values(), *tagger.transition_weights().values()])
    assert tagger.result.objective == approx(-sum(tagger.log_probability(X, Y)) + 0.5 * squares, rel=1e-5)
    assert tagger.evaluate(X, Y)["accuracy"] > 0.7


def test_only_seen_pairs_have_weights_unless_all_are_asked_for():
    states = {(name, y[at]) for x, y in zip(X, Y) for at in range(len(x)) for name in window(x, at)}
    moves = {pair for y in Y for pair in zip(["<start>", *y], [*y, "<stop>"])}
    seen = fitted(pairs="seen")
    assert set(seen.feature_weights()) == states
    assert set(seen.transition_weights()) == moves
    assert seen.num_weights == len(states) + len(moves)
    attributes, labels = len({name for name, _ in states}), len(seen.labels)
    assert fitted(pairs="all", boundaries=False).num_weights == attributes * labels + labels**2
    assert fitted(pairs="seen", transition_pairs="all", boundaries=False).num_weights == len(states) + labels**2


def test_min_pair_count_drops_pairs_by_their_summed_value():
    sentences, labels = [[{"a": 1, "b": -1}, {"a": 1}], [{"a": 1}, {"b": 1}]], [["x", "x"], ["x", "y"]]

    def weights(**options):
        tagger = tl.Tagger(boundaries=False, **options).fit(sentences, labels, trainer=trainer())
        return set(tagger.feature_weights()), tagger.num_weights

    assert weights(pairs="seen", min_pair_count=2) == ({("a", "x")}, 1)
    assert weights(pairs="all", min_pair_count=0) == ({("a", "x"), ("a", "y"), ("b", "y")}, 3 + 4)


def test_a_template_decides_on_transitions_and_on_features_of_the_previous_label():
    def train(text):
        return tl.Tagger(features=Template(text)).fit(X, Y, trainer=trainer())

    assert train("U0:%x[0,0]\n").transition_weights() == {}
    both = train("U0:%x[0,0]\nB1:%x[0,0]\nB\n")
    assert both.transition_weights()
    paired = {label for name, label in both.feature_weights() if name == "B1:Rome"}
    seen = {f"{a} -> {b}" for x, y in zip(X, Y) for w, a, b in zip(x, ["<start>", *y], y) if w == "Rome"}
    assert paired == seen


@pytest.mark.parametrize("model_scheme", schemes.SCHEMES)
@pytest.mark.parametrize("data_scheme", ["bio", "iob1", "bioes"])
def test_training_in_one_scheme_reads_and_writes_another(model_scheme, data_scheme):
    sentences, labels = entities(scheme=data_scheme)
    tagger = tl.Tagger(features=window, scheme=model_scheme).fit(sentences, labels, trainer=trainer(l2=0.5, max_iter=4))
    assert set(tagger.model_labels) == {label for y in labels for label in schemes.convert(y, model_scheme)}
    own = enumerate_paths(tagger, SENTENCE)
    paths = {tuple(schemes.convert(path, data_scheme)): p for path, p in own.items()}
    assert len(paths) == len(own)
    assert_distribution(tagger, paths)
    assert_entities(tagger, paths)
    path = max(paths, key=paths.get)
    assert tagger.log_probability([SENTENCE], [path]) == approx([math.log(paths[path])], abs=1e-4)
    assert tagger.evaluate(sentences, labels)["scheme"] == data_scheme


def test_words_with_bio_labels_are_learnt_in_bioes_unless_the_user_chose():
    def scheme(sentences=X, labels=Y, kind="crf", **options):
        tagger = tl.Tagger(kind, **options).fit(iter(sentences), iter(labels), trainer=trainer(max_iter=1))
        assert tagger.describe()["training"]["tokens"] == sum(map(len, sentences))
        assert set(tagger.labels) == {label for path in labels for label in path}
        return tagger.options.scheme

    assert scheme() == scheme(kind="memm") == "bioes"
    assert scheme(scheme="bio") == "bio"
    assert scheme(features="word") is scheme(constraints=False) is scheme(kind="cmm") is None
    assert scheme(*entities(scheme="iob1")) is scheme([[{"word": word} for word in sentence] for sentence in X]) is None
    tagger = tl.Tagger().fit(X, Y, trainer=trainer(max_iter=1))
    assert tagger.fit([["a", "b"]], [["DT", "NN"]], trainer=trainer()).tag(["a", "b"]) == ["DT", "NN"]


def test_constraints_refuse_illegal_gold_labels_and_a_scheme_repairs_them():
    sentences, labels = [*X, ["in", "Rome"]], [*Y, ["O", "I-LOC"]]
    with pytest.raises(ValueError, match=r"sentence 40, token 1: 'I-LOC' cannot follow 'O'.*scheme='bio'"):
        tl.Tagger(constraints=True).fit(sentences, labels, trainer=trainer())
    assert "I-LOC" not in tl.Tagger(scheme="bio").fit(sentences, labels, trainer=trainer(max_iter=1)).labels
    with pytest.raises(ValueError, match="constraints need span labels"):
        tl.Tagger(constraints=True).fit([["a"]], [["NN"]], trainer=trainer())
    with pytest.raises(ValueError, match="sentence 0, token 0: 'NN' cannot be put in scheme 'bio'"):
        tl.Tagger(scheme="bio").fit([["a"]], [["NN"]], trainer=trainer())


@pytest.mark.parametrize("kind", ["crf", "memm", "maxent"])
def test_constraints_leave_illegal_paths_no_probability(kind):
    tagger = fitted(kind, constraints=True)
    for path, _ in tagger.predict_nbest([SENTENCE], 300)[0]:
        assert path == schemes.repair(path, "bio")
    assert tagger.log_probability([["in", "Bo"]], [["O", "I-PER"]]) == [-math.inf]


def test_pinned_labels_condition_the_distribution(crf):
    pins = [None, "B-LOC", {"O", "B-PER"}, None]
    kept = {y: p for y, p in enumerate_paths(crf, SENTENCE).items() if y[1] == "B-LOC" and y[2] in pins[2]}
    assert_distribution(crf, normalised(kept), pinned=[pins])
    assert_entities(crf, normalised(kept), pinned=[pins])
    assert crf.predict([X[0], SENTENCE], pinned=[None, ["O"] * 4]) == [crf.tag(X[0]), ["O"] * 4]
    for bad, message in [
        (["O"], "4 tokens and 1 pins"),
        (["O", "X", None, None], "token 1: the pin 'X' is not a label"),
    ]:
        with pytest.raises(ValueError, match=message):
            crf.predict([SENTENCE], pinned=[bad])


def test_pins_are_in_the_scheme_of_the_data():
    tagger = fitted(scheme="bioes")
    paths = {tuple(schemes.convert(path, "bio")): p for path, p in enumerate_paths(tagger, SENTENCE).items()}
    assert_distribution(
        tagger, normalised({y: p for y, p in paths.items() if y[2] == "I-PER"}), pinned=[[None, None, "I-PER", None]]
    )
    iob1 = tl.Tagger(features=window, scheme="bio").fit(*entities(scheme="iob1"), trainer=trainer(max_iter=1))
    with pytest.raises(ValueError, match="depends on the neighbouring labels"):
        iob1.predict([["Bo"]], pinned=[["I-PER"]])


def test_the_tag_dictionary_restricts_after_the_local_softmax():
    tagger = fitted("memm", order=2, tag_dictionary=2)
    seen = {(word, label) for x, y in zip(X, Y) for word, label in zip(x, y)}
    paths = enumerate_paths(tagger, SENTENCE, local=True)
    kept = {y: p for y, p in paths.items() if all(w == "Zed" or (w, label) in seen for w, label in zip(SENTENCE, y))}
    assert len(kept) < len(paths)
    assert_distribution(tagger, normalised(kept))
    assert tagger.predict([["Rome"]], pinned=[["O"]]) == [["O"]]


def test_unobserving_an_unambiguous_word_lets_its_tag_inform_the_one_before():
    # Klein and Manning's example: "All" is mostly DT, but before a determiner it is PDT.
    data = [(["All", "indexes"], ["DT", "NNS"])] * 6 + [(["All", "the"], ["PDT", "DT"])] * 3
    data += [(["the", "indexes"], ["DT", "NNS"])] * 3 + [(["indexes"], ["VBZ"])]
    weak = trainer(l2=0.01, max_iter=100)
    sentence = ["All", "the"]
    assert tl.Tagger("cmm+").fit(data, trainer=weak).tag(sentence) == ["PDT", "DT"]

    def belief(kind):
        return tl.Tagger(kind, tag_dictionary=5).fit(data, trainer=weak).predict_marginals([sentence])[0][0]["PDT"]

    assert belief("cmm+") > belief("cmm") + 0.1
    [_, second] = tl.Tagger("cmm+").fit(data, trainer=weak).explain(sentence)
    assert [term.feature for term in second.contributions] == ["PDT -> DT"]


def test_ratnaparkhi_takes_a_stream_though_it_reads_the_words_twice():
    listed = tl.Tagger("ratnaparkhi").fit(X, Y, trainer=trainer(max_iter=3))
    streamed = tl.Tagger("ratnaparkhi").fit(iter(X), iter(Y), trainer=trainer(max_iter=3))
    assert listed.options.order == 2
    assert streamed.feature_weights() == listed.feature_weights() != {}


def test_gazetteers_generalise_to_unseen_names_and_are_saved():
    sentences = [[word] for word in ["aa", "bb", "cc", "dd", "ee", "ff"]]
    labels = [["B-LOC"]] * 3 + [["O"]] * 3
    tagger = tl.Tagger(features="word", gazetteers={"places": ["aa", "bb", "cc", "zz"]})
    tagger.fit(sentences, labels, trainer=trainer()).save("model")
    assert tl.load("model").predict([["zz"], ["yy"]]) == [["B-LOC"], ["O"]]


def test_dense_vectors_stand_beside_named_features():
    vectors = np.random.default_rng(0).normal(size=(60, 3)).astype(np.float32)
    sentences = [[{"bias": 1, "vector": vector}] for vector in vectors]
    labels = [["up" if vector[0] > vector[2] else "down"] for vector in vectors]
    assert tl.Tagger().fit(sentences, labels, trainer=trainer(l2=0.001, max_iter=40)).predict(sentences) == labels


@pytest.mark.parametrize("kind", ["crf", "memm", "maxent"])
def test_a_weight_of_two_is_a_duplicate(kind):
    weights = [2.0] * 10 + [1.0] * 30
    weighted = tl.Tagger(kind, features=window).fit(X, Y, weights=iter(weights), trainer=trainer(l2=1, max_iter=100))
    doubled = tl.Tagger(kind, features=window).fit(X + X[:10], Y + Y[:10], trainer=trainer(l2=1, max_iter=100))
    assert weighted.result.objective == approx(doubled.result.objective, rel=1e-4)


def test_the_explanation_adds_up_to_the_score_of_the_path():
    for tagger in fitted(order=2), fitted(paired=True):
        explained, chain = tagger.explain(SENTENCE), tagger.chain([SENTENCE])
        assert [(e.label, e.probability) for e in explained] == tagger.predict_confidence([SENTENCE])[0]
        total = sum(term.value * term.weight for token in explained for term in token.contributions)
        assert total == approx(chain.score(chain.viterbi()).item(), abs=1e-5)


def test_expectations_are_counts_in_the_data_and_under_the_model(crf):
    sentences, labels = [SENTENCE, ["Bo"]], [["B-PER", "I-PER", "O", "B-LOC"], ["B-PER"]]
    report = crf.expectations(sentences, labels)
    long, short = (enumerate_paths(crf, sentence) for sentence in sentences)
    opens = (marginal(long, 0, "B-PER") + marginal(short, 0, "B-PER")) / 2
    assert report.features["word=Bo", "B-PER"] == report.features["<start> ->", "B-PER"] == approx((1, opens), abs=1e-5)
    assert report.features["B-LOC ->", "<stop>"][0] == 0.5
    assert len(report.features) == crf.num_weights
    assert report.entropy == approx(-sum(p * math.log(p) for p in [*long.values(), *short.values()]) / 2, abs=1e-4)
    with pytest.raises(ValueError, match="'B-NEW' did not occur in training"):
        crf.expectations([["Bo"]], [["B-NEW"]])


def test_top_feature_weights_are_the_largest(crf):
    everything = crf.feature_weights()
    assert list(crf.feature_weights(5).items()) == sorted(everything.items(), key=lambda entry: -abs(entry[1]))[:5]
    assert crf.describe()["nonzero_weights"] == len(everything) + len(crf.transition_weights())


def test_encode_gives_what_the_model_takes(crf):
    inputs, layout = crf.encode(X)
    assert isinstance(inputs, tl.SparseFeatures)
    assert [crf.labels[k] for k in crf.model.decode(inputs, layout)] == [y for path in crf.predict(X) for y in path]


def test_unknown_words_are_those_that_training_never_saw():
    tagger = tl.Tagger().fit([[("café", "x"), ("a", "y")]], [["N", "D"]], trainer=trainer())
    sentence = [(unicodedata.normalize("NFD", "café"), "x"), ("b", "x"), ("c", "y"), ("a", "y")]
    assert tagger.known(sentence) == [True, False, False, True]
    assert tagger.evaluate([sentence], [["N", "N", "N", "D"]]) == {"accuracy": 0.75, "unknown_accuracy": 0.5}


def test_dev_data_chooses_the_weights():
    dev = entities(15, seed=1)
    tagger = tl.Tagger(features=window).fit(X, Y, dev=dev, trainer=trainer(l2=0.01, patience=3, max_iter=50))
    assert tagger.result.stop_reason == "early_stopping"
    assert tagger.evaluate(*dev)["f1"] == tagger.result.dev_scores["f1"]
    assert tagger.result.dev_scores["f1"] == max(row["dev_f1"] for row in tagger.result.history)


def test_a_function_can_score_the_tagger_in_training():
    def bluntness(tagger):
        return {"bluntness": -sum(tagger.log_probability(X, Y))}

    tagger = tl.Tagger(features=window).fit(X, Y, dev=bluntness, trainer=trainer(max_iter=4))
    assert tagger.result.best_iteration == 1
    assert tagger.result.dev_scores == approx(bluntness(tagger))


def test_mini_batches_reach_the_optimum_of_the_full_batch():
    solver = tl.MiniBatch(lambda parameters: torch.optim.Adagrad(parameters, lr=0.5), batch_size=10)
    small = tl.Tagger(features=window).fit(X, Y, trainer=trainer(solver, l2=0.5, max_iter=25))
    assert small.result.objective == approx(fitted().result.objective, rel=0.02)


@pytest.mark.parametrize("kind", tl.Tagger.KINDS)
def test_every_kind_takes_empty_sentences_and_streams_and_pickles(kind):
    tagger = tl.Tagger(kind).fit(zip([[], *X], [[], *Y]), trainer=trainer(max_iter=3))
    sentences = [[], X[0], [], SENTENCE, []]
    expected = [tagger.tag(sentence) for sentence in sentences]
    assert [len(path) for path in expected] == [len(sentence) for sentence in sentences]
    assert list(tagger.predict_stream(iter(sentences))) == expected
    assert pickle.loads(pickle.dumps(tagger)).predict(sentences) == copy.deepcopy(tagger).predict(sentences) == expected
    assert [[label for label, _ in row] for row in tagger.predict_confidence(sentences)] == expected
    nbest = tagger.predict_nbest(sentences, 2)
    assert [row[0][0] for row in nbest] == expected
    assert nbest[0] == [([], 1.0)]
    assert tagger.log_probability(sentences, expected) == approx([math.log(row[0][1]) for row in nbest], abs=1e-4)
    assert [[(e.start, e.end, e.type) for e in row] for row in tagger.predict_entities(sentences)] == [
        schemes.spans(path) for path in expected
    ]
    assert tagger.predict([]) == tagger.predict_marginals([]) == []
    assert tagger.predict_marginals([[]]) == tagger.predict_entities([[]]) == [[]]


@pytest.mark.parametrize("options", [{}, {"pairs": "all"}, {"order": 2, "scheme": "bioes"}, {"tag_dictionary": 1}])
def test_one_sentence_is_tagged_as_in_bulk(options):
    tagger, sentences = fitted(**options), entities(seed=2)[0]
    assert [tagger.tag(sentence) for sentence in sentences] == tagger.predict(sentences)
    with torch.no_grad():
        tagger.model.encoder.weight.fill_(math.nan)
    with pytest.raises(ValueError, match=r"(?i)nan"):
        tagger.tag(SENTENCE)


def test_threads_share_a_tagger(crf):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(crf.tag, X * 5)) == crf.predict(X * 5)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"sentences": [], "labels": []}, ValueError, "nothing to train on"),
        ({"sentences": [[]], "labels": [[]]}, ValueError, "nothing to train on"),
        ({"labels": Y[:-1]}, ValueError, "labels has only 39 entries, and sentences has more"),
        ({"sentences": X[:3]}, ValueError, "sentences has only 3 entries"),
        (
            {"sentences": [["a"], ["b", "c"]], "labels": [["O"], ["O"]]},
            ValueError,
            "sentence 1: there are 2 tokens and 1 labels",
        ),
        ({"sentences": ["a b"], "labels": [["O", "O"]]}, TypeError, "sentence 0: a sentence must be a list of tokens"),
        ({"sentences": "a b", "labels": ["O", "O"]}, TypeError, "sentences must be a list of sentences"),
        ({"sentences": [["a"]], "labels": ["O"]}, TypeError, "sentence 0: the labels must be a list"),
        (
            {"sentences": [["a", "b"]], "labels": [["O", 1]]},
            TypeError,
            "sentence 0, token 1: the label must be a string",
        ),
        ({"labels": None}, TypeError, "no labels were given"),
        ({"weights": [1] * 39 + [math.nan]}, ValueError, "sentence 39: the weight must be a finite number"),
        ({"weights": [-1] * 40}, ValueError, "sentence 0: the weight must be"),
        ({"weights": [0] * 40}, ValueError, "every weight is 0"),
        ({"dev": (X, Y[1:])}, (ValueError), "in the dev data"),
        ({"dev": ([], [])}, ValueError, "dev data is empty"),
        ({"dev": X}, TypeError, "dev must be a tuple"),
        ({"trainer": tl.LBFGS()}, TypeError, "trainer must be a Trainer"),
        ({"sentences": [["a"] * 9000], "labels": [list(map(str, range(9000)))]}, ValueError, "at most 8,191 labels"),
    ],
)
@pytest.mark.parametrize("warm_start", [False, True])
def test_bad_training_data_is_named_and_leaves_the_model_as_it_was(crf, arguments, error, message, warm_start):
    before = crf.describe()
    with pytest.raises(error, match=message):
        crf.fit(**{"sentences": X, "labels": Y, "trainer": trainer(), **arguments}, warm_start=warm_start)
    assert crf.describe() == before


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("svm", {}, "kind must be one of crf, memm"),
        ("crf", {"order": 3}, "order must be one of 1, 2"),
        ("crf", {"pairs": "some"}, "pairs must be one of"),
        ("crf", {"min_count": 0}, "min_count must be a whole number"),
        ("crf", {"scheme": "xyz"}, "unknown scheme"),
        ("crf", {"l2": 1}, "'crf' has no option 'l2'"),
        ("crf", {"features": "best"}, "unknown features"),
        ("crf", {"beam": 3}, "'crf' has no option 'beam'"),
        ("maxent", {"order": 2}, "'maxent' has no option 'order'"),
        ("ratnaparkhi", {"scheme": "bio"}, "tag dictionary"),
        ("crf", {"device": "abacus"}, "cannot use the device 'abacus'"),
    ],
)
def test_bad_options_are_refused_before_any_data_is_read(kind, options, message):
    with pytest.raises(ValueError, match=message):
        tl.Tagger(kind, **options)


def test_misuse_in_prediction_is_named(crf):
    with pytest.raises(ValueError, match="not trained"):
        tl.Tagger().predict([["a"]])
    with pytest.raises(TypeError, match="sentence 0: a sentence must be a list of tokens"):
        crf.predict(["Ada", "met", "Bo"])
    with pytest.raises(ValueError, match="k must be a whole number"):
        crf.predict_nbest(X, 0)
    assert crf.log_probability([["Ada"]], [["B-NEW"]]) == [-math.inf]


@pytest.mark.parametrize("options", [{}, {"pairs": "all"}, {"boundaries": False}, {"scheme": "bioes"}])
def test_one_sentence_is_tagged_with_the_weights_of_the_moment(options):
    tagger, generator = fitted(**options), torch.Generator().manual_seed(0)
    for _ in range(3):
        for weight in tagger.model.parameters():
            weight.data = torch.randn(weight.shape, generator=generator)
        with tl.use_backend("reference"):
            expected = tagger.predict(X)
        assert list(map(tagger.tag, X)) == expected
