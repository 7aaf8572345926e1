"""What to annotate next, which labels to doubt, and why a label lost."""

import json
import math
from pathlib import Path

import pytest
from pytest import approx

import torchlinear as tl
from tests.cli.running import refusal, run
from tests.pipeline.toy import entities, enumerate_paths, trainer, window
from torchlinear import runtime
from torchlinear.text.documents.alignment import document_of
from torchlinear.text.examples import TokenSpan
from torchlinear.text.schemes import spans

X, Y = entities()
POOL = [["Ada", "met", "Bo"], ["in"], ["Paris", "Bo", "Zed"], [], ["Rome", "."]]
TRIPS = [([who, "flew", "to", *where.split(), "."], ["B-PER", "O", "O", "B-LOC", *["I-LOC"] * where.count(" "), "O"])
         for who in ("Ada", "Bo", "Cy", "Di") for where in ("Rome", "New York", "Oslo", "San Juan")]  # fmt: skip


@pytest.fixture(scope="module")
def crf():
    return tl.Tagger(features=window).fit(X, Y, trainer=trainer())


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "model"
    tl.Tagger().fit(X, Y, trainer=trainer()).save(path)
    return path


def test_sentences_are_ranked_by_the_probability_of_the_best_path(crf):
    expected = [1 - max(enumerate_paths(crf, sentence).values()) for sentence in POOL]
    order = sorted(range(len(POOL)), key=lambda at: -expected[at])
    assert crf.most_uncertain(iter(POOL), 9) == [(at, approx(expected[at], abs=1e-5), POOL[at]) for at in order]
    assert crf.most_uncertain(POOL, 2) == crf.most_uncertain(POOL, 9)[:2]
    with pytest.raises(ValueError, match="k must be a whole number"):
        crf.most_uncertain(POOL, 0)


def test_a_document_has_the_mean_of_its_sentences(crf):
    alone = [crf.most_uncertain([words], 1)[0].uncertainty for words in (["Rome", "."], ["Paris", "Bo", "Zed"])]
    ranked = sorted(crf.most_uncertain(["", "Rome. Paris Bo Zed", tl.Document("Rome.")], 3))
    assert [each.uncertainty for each in ranked] == approx([0, sum(alone) / 2, alone[0]], abs=1e-5)


def test_the_command_line_ranks_as_python_does(saved):
    pool = [sentence for sentence in POOL if sentence]
    ranked = runtime.load(saved).most_uncertain(pool, 2)
    Path("pool.jsonl").write_text(
        "".join(json.dumps({"id": n, "text": " ".join(s)}) + "\n" for n, s in enumerate(pool))
    )
    rows = map(json.loads, run(f"annotate {saved} pool.jsonl --uncertain 2 --to doccano").out.splitlines())
    assert [(row["id"], row["uncertainty"]) for row in rows] == [(n, approx(share)) for n, share, _ in ranked]
    Path("pool.tsv").write_text("word\tlabel\n" + "".join("".join(f"{w}\tO\n" for w in s) + "\n" for s in pool))
    rows = run(f"tag {saved} pool.tsv --uncertain 2").rows()
    assert [row[0] for row in rows] == ["word", *ranked[0].input, *ranked[1].input]
    rows = map(json.loads, run(f"tag {saved} pool.tsv --uncertain 2 --json").out.splitlines())
    assert [(row["tokens"], row["uncertainty"]) for row in rows] == [(s, approx(share)) for _, share, s in ranked]
    assert "the input is one document" in run(f"annotate {saved} --uncertain 2", "Ada met Bo.\nIn Rome.").err


def test_planted_mistakes_are_the_most_doubted_in_sentences_documents_and_files():
    data = [(words, list(labels)) for words, labels in TRIPS]
    data[5][1][4] = "O"
    data[10][1][0] = "B-PRE"
    shared = {"top": 2, "folds": 4, "trainer": trainer()}
    typo, cut = tl.doubtful_labels(tl.Tagger(), data, **shared)
    assert typo[:7] == (10, 0, 1, "[Cy] flew to Oslo .", ["B-PRE"], ["B-PER"], 0)
    assert cut[:6] == (5, 3, 5, "Bo flew to [New York] .", ["B-LOC", "O"], ["B-LOC", "I-LOC"])

    documents = [document_of(words, [TokenSpan(((a, b),), kind) for a, b, kind in spans(row)]) for words, row in data]
    found = tl.doubtful_labels(tl.Tagger(), documents, **shared)
    assert [documents[each.example].text[each.start : each.end] for each in found] == ["Cy", "New York"]

    lines = [line for pair in data for line in [*map(" ".join, zip(*pair)), ""]]
    Path("train.txt").write_text("\n".join(lines))
    listed = run("train train.txt --doubts 2 --folds 4 --max-iter 15 --json").json()["doubts"]
    assert [lines[each["origin"]["line"] - 1] for each in listed] == ["Cy B-PRE", "New B-LOC"]
    assert listed[1]["probability"] == approx(cut.probability, abs=1e-4)
    assert "[Cy] flew to Oslo ." in run("train train.txt --doubts 1 --folds 2 --max-iter 5").out


def test_a_missing_inner_entity_is_doubted_and_the_others_are_not():
    documents = [
        tl.Document(f"{who} left the Bank of {place}.", [(0, 2, "PER"), (12, 24, "ORG"), (20, 24, "LOC")])
        for who in ("Bo", "Cy", "Di", "Ed")
        for place in ("Rome", "Oslo", "Peru")
    ]
    documents[4] = documents[4].with_entities(documents[4].entities[:2])
    [doubt] = tl.doubtful_labels(tl.Tagger(), documents, folds=3, trainer=trainer())
    assert doubt[:3] == (4, 12, 24) and (doubt.given[-1], doubt.suggested[-1]) == ("I-ORG", "I-ORG|B-LOC")


def test_a_classifiers_doubt_has_the_probability_of_a_model_that_never_saw_it():
    texts, labels = [f"{word} film {n}" for n in range(4) for word in ("fine", "dull")], [1, 0] * 3 + [1, 1]
    first = tl.doubtful_labels(tl.Classifier(), texts, labels, folds=8, trainer=trainer())[0]
    [row] = tl.Classifier().fit(texts[:-1], labels[:-1], trainer=trainer()).predict_proba(texts[-1:])
    assert first == (7, 0, 1, "dull film 3", 1, 0, approx(row[1], abs=1e-4), None)


@pytest.mark.parametrize(("kind", "order"), [("crf", 1), ("crf", 2), ("memm", 1)])
def test_the_terms_of_a_path_that_lost_sum_to_its_log_odds(kind, order):
    tagger, sentence = tl.Tagger(kind, features=window, order=order).fit(X, Y, trainer=trainer()), POOL[0]
    paths = enumerate_paths(tagger, sentence, local=kind == "memm")
    rival = max((path for path in paths if path[0] == "B-LOC"), key=paths.get)
    lost = tagger.explain(sentence, why_not={0: "B-LOC"})
    assert tuple(each.label for each in lost) == rival
    terms = [term for each in lost for term in each.contributions]
    assert sum(t.value * t.weight for t in terms) == approx(math.log(paths[rival] / max(paths.values())), abs=1e-4)
    assert any(term.feature == "<normalisers>" for term in terms) == (kind == "memm")
    weights = tagger.feature_weights()
    gap = weights.get(("word=Ada", "B-LOC"), 0) - weights["word=Ada", "B-PER"]
    assert ("word=Ada", 1, approx(gap)) in lost[0].contributions
    with pytest.raises(ValueError, match="why_not must map positions 0 to 2"):
        tagger.explain(sentence, why_not={3: "O"})


def test_the_command_line_says_why_a_label_lost(saved):
    expected = tl.load(saved).explain(POOL[0], why_not={2: "B-LOC"})
    for place in ("Bo", 2):
        found = run(f"inspect {saved} --explain 'Ada met Bo' --why-not {place}=B-LOC --json").json()["explanations"]
        assert [tuple(term.values()) for term in found[2]["contributions"]] == expected[2].contributions
    assert "Bo: S-LOC" in run(f"inspect {saved} --explain 'Ada met Bo' --why-not Bo=B-LOC").out
    assert "WORD=LABEL" in refusal(f"inspect {saved} --explain 'Ada met Bo' --why-not B-LOC")


def test_a_wrong_label_is_doubted_before_a_nesting_that_occurs_once():
    sentences = [["New", "York", "Bank", "fell"]] * 12 + [["it", "fell"]] * 12
    labels = [["B-ORG|B-LOC", "I-ORG|I-LOC", "I-ORG", "O"]] * 12 + [["O", "O"]] * 12
    labels[0], labels[-1] = ["B-ORG|B-LOC", "I-ORG|I-LOC|B-PER", "I-ORG", "O"], ["O", "B-ORG"]
    first, second = tl.doubtful_labels(tl.Tagger(), sentences, labels, folds=3, trainer=trainer())
    assert (first.example, second.example) == (23, 0) and second.probability > 0.5
