import math
import statistics
from collections import Counter

import pytest
import torch
from pytest import approx

import torchlinear as tl
from tests.pipeline.toy import entities, trainer
from torchlinear.text.spelling import UNKNOWN

X, Y = entities(40)
FRUIT = [
    {"grams": grams, "skin": skin, "ripe": ripe}
    for grams, skin, ripe in [
        *[(150, "smooth", True), (170, "smooth", False), (160, "rough", True)],
        *[(140, "rough", False), (120, "rough", True)],
    ]
]
KINDS = ["apple"] * 3 + ["orange"] * 2
HMMS = [
    ("hmm", {}),
    ("hmm", {"order": 2}),
    ("hmm", {"order": 2, "unknown": "single", "scheme": "bioes"}),
    ("hmm", {"histories": 10}),
    ("hmm", {"histories": 10, "unknown": "suffix"}),
    ("token_hmm", {}),
    ("feature_hmm", {"event_model": "bernoulli"}),
]


@pytest.fixture(scope="module")
def bayes():
    return tl.Classifier("naive_bayes", smoothing=0).fit(FRUIT, KINDS, trainer=trainer())


def test_naive_bayes_has_the_probabilities_worked_out_by_hand(bayes):
    labels, emissions, gaussians = bayes.probabilities()
    assert labels == approx({("apple",): 3 / 5, ("orange",): 2 / 5})
    assert emissions == approx(
        {("skin:smooth", "apple"): 2 / 3, ("skin:rough", "apple"): 1 / 3, ("skin:rough", "orange"): 1}
        | {("ripe", "apple"): 2 / 3, ("ripe", "orange"): 1 / 2}
    )
    assert gaussians == {("grams", "apple"): approx((160, (200 / 3) ** 0.5)), ("grams", "orange"): approx((130, 10))}
    assert list(bayes.probabilities(1).emissions) == [("skin:rough", "orange")]
    explained = bayes.explain({"grams": 125, "skin": "rough", "ripe": False})
    assert {term.feature: math.exp(term.weight) for term in explained.contributions} == approx(
        {"grams=125": statistics.NormalDist(130, 10).pdf(125), "not ripe": 1 / 2, "<prior>": 2 / 5}, rel=1e-5
    )


def test_samples_of_naive_bayes_train_the_same_model_again(bayes):
    samples = bayes.sample(12_000, seed=0)
    assert bayes.sample(9, seed=0) == bayes.sample(9, seed=0) != bayes.sample(9, seed=1)
    found, expected = (
        tl.Classifier("naive_bayes", smoothing=0).fit(samples, trainer=trainer()).probabilities(),
        bayes.probabilities(),
    )
    assert found.labels == approx(expected.labels, abs=0.03) and found.emissions == approx(expected.emissions, abs=0.03)
    assert found.gaussians == {key: approx(pair, abs=0.7) for key, pair in expected.gaussians.items()}
    [(drawn, _)] = bayes.sample(1, draws=7)
    assert drawn.get("skin:smooth", 0) + drawn.get("skin:rough", 0) == 7


def test_an_unsmoothed_hmm_has_the_relative_frequencies():
    tagger = tl.Tagger("hmm", smoothing=0, transition_smoothing=0, rare_count=0, unknown="single")
    found = tagger.fit(X, Y, trainer=trainer()).probabilities()
    pairs = Counter(pair for tags in Y for pair in zip(["<start>", *tags], [*tags, "<stop>"]))
    emitted, totals = Counter(pair for row in zip(X, Y) for pair in zip(*row)), Counter(a for a, _ in pairs.elements())
    assert found.labels == approx({pair: count / totals[pair[0]] for pair, count in pairs.items()}, rel=1e-5)
    words = {key: share for key, share in found.emissions.items() if key[0].startswith("word=")}
    assert words == approx({(f"word={w}", tag): n / totals[tag] for (w, tag), n in emitted.items()}, rel=1e-5)


@pytest.mark.parametrize(("kind", "options"), HMMS)
def test_an_explanation_sums_to_the_joint_probability_and_samples_follow_the_transitions(kind, options):
    tagger, sentence = tl.Tagger(kind, **options).fit(X, Y, trainer=trainer()), ["Ada", "met", "Zed-2", "in", "Rome"]
    chain, terms = tagger.chain([sentence]), [t for token in tagger.explain(sentence) for t in token.contributions]
    assert sum(term.value * term.weight for term in terms) == approx(chain.score(chain.viterbi()).item(), abs=1e-4)
    assert tagger.explain([]) == []
    samples = tagger.sample(2000, seed=0)
    assert all(len(tokens) == len(labels) > 0 for tokens, labels in samples)
    assert kind != "hmm" or {word for tokens, _ in samples for word in tokens} <= {UNKNOWN}.union(*X)
    opening = [(run[-1], share) for run, share in tagger.probabilities().labels.items() if set(run[:-1]) == {"<start>"}]
    expected = sum(share for label, share in opening if label.startswith("O"))
    assert statistics.mean(labels[0] == "O" for _, labels in samples) == approx(expected, abs=0.04)


@pytest.mark.parametrize("order", [1, 2])
def test_the_modules_samples_come_as_often_as_its_joint_probability_says(order):
    torch.manual_seed(0)
    model = tl.HMM(2, 2, order=order)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    words, labels = model.sample(20_000, max_length=4)
    rows, counts = torch.cat([words, labels], 1)[labels[:, 3] < 0].unique(dim=0, return_counts=True)
    assert len(rows) > 20
    assert (counts / 20_000 - model.log_joint(rows[:, :4], rows[:, 4:]).exp()).abs().max() < 0.01


def test_the_modules_multinomial_columns_get_so_many_draws():
    model = tl.NaiveBayes(2, ["multinomial"] * 3 + ["gaussian", 4])
    with torch.no_grad():
        model.encoder.discrete.logits[:3, 1] = torch.tensor([0.7, 0.2, 0.1]).log()
    rows, labels = model.sample(2000, draws=10, generator=torch.Generator().manual_seed(0))
    assert (rows[:, :3].sum(1) == 10).all() and set(rows[:, 4].tolist()) == {0, 1, 2, 3}
    assert rows[labels == 1, :3].mean(0).tolist() == approx([7, 2, 1], abs=0.2)


def test_what_cannot_be_sampled_is_refused(bayes):
    with pytest.raises(ValueError, match="train a generative model"):
        tl.Tagger(features="word").fit(X, Y, trainer=trainer(max_iter=1)).sample(1)
    with pytest.raises(ValueError, match="count must be a whole number from 1"):
        bayes.sample(0)
    with pytest.raises(ValueError, match="leave out draws"):
        tl.Tagger("hmm").fit(X, Y, trainer=trainer()).sample(1, draws=2)
