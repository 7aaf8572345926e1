"""Taggers of nested entities, of entities with gaps, and of labels with parts."""

import math
import random
import warnings
from collections import Counter

import pytest
import torch
from pytest import approx

import torchlinear as tl
from tests.pipeline.nesting import DOCUMENTS, GAPPED, LAYERED, NESTED, WITH_PARTS
from tests.pipeline.toy import normalised, trainer, window
from torchlinear import runtime
from torchlinear.store import model_file
from torchlinear.text.documents.scores import keyed
from torchlinear.text.errors import ReadingNotice
from torchlinear.text.labels import layers, stacks

SENTENCES = [["New", "York", "Bank"], ["York"], ["New", "and", "Bank", "York"], []]


def enumerated(tagger, sentence):
    """The probability of every legal path, from the chain's raw tables in float64."""
    chain, names = tagger.chain([sentence]), tagger.model_labels
    scores, moves, end = chain.scores.double().tolist(), chain.transitions.double(), len(names)
    order, paths = moves.dim() - 1, {(end,) * (moves.dim() - 1): 0.0}
    for row in [*scores, None]:
        steps = [(end, 0.0)] if row is None else list(enumerate(row))
        paths = {
            (*path, state): total + move + score
            for path, total in paths.items()
            for options in [moves[path[-order:]].tolist()]
            for state, score in steps
            if (move := options[state]) > -math.inf
        }
    return normalised({tuple(names[state] for state in path[order:-1]): math.exp(t) for path, t in paths.items()})


@pytest.mark.parametrize(("kind", "order"), [("crf", 1), ("crf", 2), ("memm", 1), ("maxent", None), ("hmm", 1)])
def test_every_probability_equals_enumeration(kind, order):
    tagger = tl.Tagger(kind, order=order, nested=True).fit(*LAYERED, trainer=trainer(max_iter=5))
    for sentence in SENTENCES[:3]:
        by_labels, by_entity = Counter(), Counter()
        for path, probability in enumerated(tagger, sentence).items():
            labels = tuple(stacks.label_of(stacks.stack_of(name)) for name in path)
            assert labels not in by_labels
            by_labels[labels] = probability
            by_entity.update(dict.fromkeys(layers.spans_of(labels), probability))
        best = by_labels.most_common(3)
        assert tagger.predict_nbest([sentence], 3) == [[(list(path), approx(p, abs=1e-5)) for path, p in best]]
        logs = tagger.log_probability([sentence] * len(by_labels), list(by_labels))
        assert list(map(math.exp, logs)) == approx(list(by_labels.values()), abs=1e-5)
        for token, row in enumerate(tagger.predict_marginals([sentence])[0]):
            assert row == approx(
                {a: sum(p for path, p in by_labels.items() if path[token] == a) for a in row}, abs=1e-5
            )
        [entities] = tagger.predict_entities([sentence])
        found = {(entity.parts or (entity[:2],), entity.type): entity.probability for entity in entities}
        assert found == approx({span: by_entity[span] for span in layers.spans_of(best[0][0])}, abs=1e-5)
        # Also the entities that are not on the best path.
        chain, code = tagger.chain([sentence]), tagger.parts.code
        for span, expected in by_entity.items():
            assert chain.span_log_prob(code.spellings(span, 0)).exp().sum().item() == approx(expected, abs=1e-5)


def test_a_state_scores_the_sum_of_its_parts():
    tagger = tl.Tagger(features=window, label_parts=True).fit(*WITH_PARTS, trainer=trainer())
    weights, sentence = tagger.feature_weights(), ["cats", "and", "runs"]

    def score(position, label):
        parts = {*label.split("|"), label}
        return sum(v * weights.get((name, part), 0) for name, v in window(sentence, position).items() for part in parts)

    expected = [[score(position, label) for label in tagger.labels] for position in range(3)]
    torch.testing.assert_close(tagger.chain([sentence]).scores, torch.tensor(expected))
    assert weights["word=cats", "Number=Plur"] > 0
    for position, explanation in enumerate(tagger.explain(sentence)):
        terms = [term.value * term.weight for term in explanation.contributions if "->" not in term.feature]
        assert sum(terms) == approx(score(position, explanation.label), abs=1e-5)


def test_the_margin_is_a_cost_for_each_edge_or_gap_that_a_path_misses():
    tagger = tl.Tagger(margin=1.5).fit(*LAYERED, trainer=trainer(max_iter=2, l2=0))
    tags = [{tag[:2] for tag in stacks.stack_of(name)} for name in tagger.model_labels]
    shares = {"B": 1, "I": 0, "G": 1.5, "E": 1, "S": 2}
    costs = torch.tensor([[1.5 * sum(shares[p] for p, _ in gold - other) for other in tags] for gold in tags])
    gold = [tagger.model_labels.index(name) for row in LAYERED[1] for name in tagger.parts.code.names_of(row)]
    inputs, layout = tagger.encode(LAYERED[0])
    loss = tagger.model.loss(inputs, torch.tensor(gold), layout, costs=costs, reduction="sum")
    assert tagger.result.objective == approx(loss.item(), rel=1e-5)


@pytest.mark.parametrize("source", ["bilstm", "vectors"])
def test_networks_and_vectors_score_the_parts_too(source, tmp_path):
    (tmp_path / "vectors.txt").write_text("New 1 0\nYork 0 1\nBank 1 1\n")
    options = {"encoder": "bilstm"} if source == "bilstm" else {"vectors": tmp_path / "vectors.txt"}
    tagger = tl.Tagger(**options).fit(*LAYERED, trainer=trainer(max_iter=2))
    assert tagger.options.label_parts and len(tagger.parts.code.outputs) != len(tagger.model_labels)
    tagger.save("model")
    sentence, loaded = SENTENCES[0], (tl.load if source == "bilstm" else runtime.load)("model")
    chain = tagger.chain([sentence])
    assert loaded.predict_nbest([sentence], 1)[0][0][1] == approx(
        chain.log_prob(chain.viterbi()).exp().item(), abs=1e-5
    )
    for scores, explanation in zip(chain.scores.tolist(), tagger.explain(sentence)):
        terms = [term.value * term.weight for term in explanation.contributions if " -> " not in term.feature]
        assert sum(terms) == approx(scores[tagger.model_labels.index(explanation.label)], abs=1e-4)


def test_nested_labels_are_doubted_only_where_they_are_wrong():
    assert tl.doubtful_labels(tl.Tagger(), DOCUMENTS * 4, folds=2, trainer=trainer()) == []


def test_each_part_is_scored():
    tagger = tl.Tagger(label_parts=True).fit(*WITH_PARTS, trainer=trainer())
    assert tagger.tag(["cats", "and"]) == ["NOUN|Case=Nom|Number=Plur", "CCONJ|_"]
    scores = tagger.evaluate([["cats", "and"]], [["NOUN|Case=Acc|Number=Plur", "CCONJ|Number=Sing"]])
    counts = {part: (row["correct"], row["predicted"], row["gold"]) for part, row in scores["by_part"].items()}
    assert counts == {"1": (2, 2, 2), "all keys": (0, 2, 2), "Case": (0, 1, 1), "Number": (1, 1, 2)}
    assert scores["accuracy"] == 0


def test_a_part_that_looks_like_a_span_label_is_left_as_it_is():
    labels = [["B-NP|DT", "I-NP|NN", "B-VP|VB"]]
    tagger = tl.Tagger(label_parts=True).fit([["a", "cat", "ran"]], labels, trainer=trainer())
    assert tagger.predict([["a", "cat", "ran"]]) == labels and "f1" not in tagger.evaluate([["a"]], [["B-NP|DT"]])


@pytest.mark.parametrize("kind", ["crf", "memm", "non_markov", "hmm"])
def test_documents_with_nested_gold_need_no_option(kind):
    tagger = tl.Tagger(kind).fit(DOCUMENTS * 8, trainer=trainer(), dev=DOCUMENTS)
    assert [keyed(found).keys() for found in tagger.annotate([NESTED, GAPPED])] == [
        keyed(d).keys() for d in DOCUMENTS[:2]
    ]
    assert tagger.evaluate(DOCUMENTS)["f1"] == 1


def test_solvers_and_features_that_cannot_share_weights_still_learn_nesting():
    by_perceptron = tl.Tagger().fit(DOCUMENTS * 3, trainer=trainer(tl.Perceptron()))
    paired = tl.Tagger(paired=True).fit(DOCUMENTS * 3, trainer=trainer())
    assert by_perceptron.evaluate(DOCUMENTS)["f1"] == paired.evaluate(DOCUMENTS)["f1"] == 1


@pytest.mark.parametrize("data", [LAYERED, WITH_PARTS])
def test_the_runtime_and_the_torch_module_agree(data, tmp_path):
    options = {"label_parts": True} if data is WITH_PARTS else {}
    tagger = tl.Tagger(**options).fit(*data, trainer=trainer())
    tagger.save(tmp_path / "model")
    loaded, chain = runtime.load(tmp_path / "model"), tagger.chain(data[0])
    assert [label for row in loaded.predict(data[0]) for label in row] == [
        name if data is WITH_PARTS else stacks.label_of(stacks.stack_of(name))
        for name in map(tagger.model_labels.__getitem__, chain.viterbi().tolist())
    ]
    best = [math.log(ranked[0][1]) for ranked in loaded.predict_nbest(data[0], 1)]
    assert best == approx(chain.log_prob(chain.viterbi()).tolist(), abs=1e-4)


def test_pins_choose_among_the_layers():
    tagger = tl.Tagger().fit(*LAYERED, trainer=trainer())
    pins = [[None, "G-ORG|B-ORG", None]]
    assert tagger.predict(SENTENCES[:1], pinned=pins) == [["B-ORG", "G-ORG|B-ORG", "I-ORG|I-ORG"]]


def test_flat_documents_give_a_flat_model_which_counts_what_it_cannot_learn():
    tagger = tl.Tagger().fit(DOCUMENTS[2:], trainer=trainer())
    assert not tagger.options.nested
    with pytest.warns(ReadingNotice, match=r"not learnt without nested=True: 3 \(first: 'New York' at offset 4"):
        tagger.fit(DOCUMENTS, trainer=trainer(), warm_start=True)


def test_an_entity_that_crosses_another_is_counted():
    crossing = tl.Document(NESTED, [(4, 18, "ORG"), (13, 27, "ORG")])
    with pytest.warns(ReadingNotice, match=r"end after it.*: 1 \(first: 'Stock Exchange' at offset 13"):
        tl.Tagger().fit([*DOCUMENTS, crossing], trainer=trainer(max_iter=1))


def deep_documents(count):
    """Thirty types, in five levels."""
    chance = random.Random(0)
    for _ in range(count):
        kinds = [f"T{chance.randrange(30) if level != 1 else 0}" for level in range(5)]
        entities = [(2 * level, 19 - 2 * level, kind) for level, kind in enumerate(kinds)]
        yield tl.Document("a b c d e f g h i j", entities)


def test_rare_nestings_are_left_out_and_counted():
    documents = list(deep_documents(60))
    with pytest.warns(ReadingNotice, match="too rare for the 200 states") as notices:
        tagger = tl.Tagger(features="word", max_states=200).fit(
            documents, trainer=trainer(max_iter=2), cache_dir="cache"
        )
    assert 190 < len(tagger.model_labels) <= 200
    kept = {tuple(tag.type for tag in stacks.stack_of(name)) for name in tagger.model_labels}
    nestings = [tuple(e.type for e in d.entities[:depth]) for d in documents for depth in range(1, 6)]
    assert f"not learnt: {sum(nesting not in kept for nesting in nestings)} " in str(notices[0].message)
    assert all(nesting in kept for nesting, count in Counter(nestings).items() if count > 1)
    tagger.save("model")
    assert tl.load("model").annotate(documents[:2]) == tagger.annotate(documents[:2])


def test_further_training_keeps_the_weights_and_adds_states():
    tagger = tl.Tagger(features="word").fit(DOCUMENTS[:1], trainer=trainer())
    before, names = tagger.feature_weights(), tagger.model_labels
    tagger.fit(
        DOCUMENTS, trainer=trainer(tl.MiniBatch(lambda p: torch.optim.SGD(p, lr=0)), max_iter=1), warm_start=True
    )
    assert tagger.feature_weights() == before
    assert tagger.model_labels[: len(names)] == names and "G-ORG" in tagger.model_labels


def test_labels_with_a_bar_that_are_no_layers_stay_as_they_are():
    labels = [["B-NP|B-PER", "I-NP|I-PER", "B-VP|O"]]
    with warnings.catch_warnings(action="ignore"):
        tagger = tl.Tagger(features="word").fit([["Ada", "Lee", "ran"]], labels, trainer=trainer())
    assert tagger.labels == labels[0]


def test_without_constraints_layers_are_plain_labels_in_format_1():
    with warnings.catch_warnings(action="ignore"):
        tl.Tagger(constraints=False).fit(*LAYERED, trainer=trainer(max_iter=1)).save("model")
    stored = model_file.read("model").description
    assert stored.format == 1 and set(stored.labels) == {label for row in LAYERED[1] for label in row}


def test_gold_layers_that_are_no_span_labels_are_pointed_out():
    tagger = tl.Tagger().fit(*LAYERED, trainer=trainer(max_iter=1))
    with pytest.warns(ReadingNotice, match="sentence 40, token 0: '0' is not a span label"):
        tagger.evaluate([*LAYERED[0], ["York"]], [*LAYERED[1], ["B-LOC|0"]])
    with pytest.raises(ValueError, match="is not a span label"):
        tagger.evaluate(*WITH_PARTS)


@pytest.mark.parametrize(
    ("options", "data", "message"),
    [
        ({"nested": True}, WITH_PARTS, "sentence 0, token 0: .* is not a span label"),
        ({"nested": True}, ([["a", "b"]], [["B-X", None]]), "partial labels"),
        ({"label_parts": True}, (DOCUMENTS[2:],), "only in a nested model"),
        ({"margin": 1}, WITH_PARTS, "margin is for a nested model"),
        ({"nested": True, "scheme": "bio"}, LAYERED, "their own scheme"),
        ({"label_parts": True, "scheme": "bio"}, WITH_PARTS, "cannot go with a scheme"),
        ({"label_parts": True, "paired": True}, WITH_PARTS, "features of the previous label"),
        ({}, ([tl.Document(NESTED, [(4, 27, "A|B"), (4, 12, "C")])],), r"the type 'A\|B' has a \|"),
    ],
)
def test_what_cannot_be_learnt_is_refused(options, data, message):
    with pytest.raises(ValueError, match=message):
        tl.Tagger(**options).fit(*data, trainer=trainer())


def test_many_types_leave_room_for_nesting():
    labels = [[f"B-T{kind}", f"I-T{kind}", f"I-T{kind}", "O", f"B-T{kind}"] for kind in range(70)]
    sentences, nested = [list("abcde")] * 70 + [["p", "q"]] * 30, ["B-T0|B-T1", "I-T0"]
    tagger = tl.Tagger(nested=True, features="word").fit(sentences, labels + [nested] * 30, trainer=trainer(max_iter=5))
    assert len(tagger.model_labels) > 256 and tagger.tag(["p", "q"]) == nested
