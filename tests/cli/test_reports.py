from pathlib import Path

import pytest

import torchlinear as tl
from tests.cli.running import refusal, run
from torchlinear import datasets
from torchlinear.text.readers import read

SCORED = "a B-X B-X\nb I-X I-X\nc O I-Y\n\nd B-Y I-Y\ne O O\nf B-X O\n"


def test_scores_are_the_taggers(names):
    test = datasets.load("sample", "test")
    expected = tl.load(names).evaluate(test.inputs, test.labels)
    report = run(f"evaluate {names} sample --json").json()
    piped = run("evaluate - --json", run(f"tag {names} sample").out).json()
    for score in ("accuracy", "unknown_accuracy", "precision", "recall", "f1"):
        assert report[score] == expected[score]
    assert piped["f1"] == report["f1"] > 0.7


def test_a_file_of_gold_and_predicted_columns():
    Path("scored").write_text(SCORED)
    report = run("evaluate scored --json").json()
    assert (report["accuracy"], report["precision"], report["recall"]) == (3 / 6, 2 / 3, 2 / 3)
    assert run("evaluate scored --strict --json").json()["precision"] == 1
    assert "f1" not in run("evaluate scored --scheme none --json").json()
    rows = run("evaluate scored").rows()
    assert ["X", "100.00", "50.00", "66.67", "1", "2"] in rows and ["B-Y", "I-Y", "1"] in rows
    # By token, X has 2 of its 3 and nothing else, and Y has its one and one more.
    assert ["X", "100.00", "66.67", "80.00", "2", "3"] in rows and report["tokens_by_type"]["Y"]["precision"] == 1 / 2
    totals = [row[-5:] for row in rows if row[:1] in (["all"], ["their"])]
    assert totals == [["66.67"] * 3 + ["3", "3"], ["75.00"] * 3 + ["4", "4"]]


def test_a_file_without_predictions_is_not_scored(names, chunks):
    assert "cannot be gold and predicted" in refusal(f"evaluate {chunks}")
    assert "is a model; name the test data" in refusal(f"evaluate {names}")


def test_the_wrong_gold_column_gets_a_note(names):
    assert "gold labels are not among the model's" in run(f"evaluate {names} -", "He PRP\nran VBD\n").err


def test_conllevals_own_sample(data_root):
    report = run(f"evaluate {data_root}/conlleval-sample/output.txt --json").json()
    assert round(100 * report["f1"], 2) == 74.35


def test_named_corpora_of_examples(data_root):
    run("train uci/voting -o m --no-run-dir")
    assert run("evaluate m uci/voting --json").json()["accuracy"] > 0.9
    run("train trec-qc:test --label-column coarse --model naive-bayes -o m --no-run-dir")
    assert len(run("evaluate m trec-qc --json").json()["by_label"]) == 6


def test_inspect_shows_the_strongest_weights(names):
    tagger, shown = tl.load(names), run(f"inspect {names} --top 3 --json").json()
    assert {(row["attribute"], row["label"]): row["weight"] for row in shown["features"]} == tagger.feature_weights(3)
    assert tuple(shown["transitions"][0]["labels"]) == next(iter(tagger.transition_weights()))
    assert ["weights", f"{tagger.num_weights:,}"] in run(f"inspect {names}").rows()


def test_inspect_explains_a_prediction(names):
    [_, expected] = tl.load(names).explain(["to", "Paris"])
    [_, shown] = run(f"inspect {names} --explain 'to Paris' --json").json()["explanations"]
    assert (shown["input"], shown["label"], shown["probability"]) == ("Paris", "S-LOC", expected.probability)
    total = run(f"inspect {names} --explain 'to Paris' --top 2").rows()[-1]
    assert float(total[1]) == pytest.approx(sum(term.weight for term in expected.contributions), abs=1e-4)


def test_inspect_opens_a_generative_model(chunks):
    run(f"train {chunks} --model hmm -o m --no-run-dir")
    assert run("inspect m").out.startswith("hmm tagger with 3 labels")
    model, shown = tl.load("m"), run("inspect m --top 4 --json").json()["probabilities"]
    assert {(row["event"], row["label"]): row["probability"] for row in shown["emissions"]} == model.probabilities(4)[1]
    assert "Likeliest events" in run("inspect m").out and "<start> -> " in run("inspect m --explain He").out
    Path("drawn.jsonl").write_text(run("inspect m --sample 5 --seed 3").out)
    assert [(each.input, each.label) for each in read("drawn.jsonl").records()] == model.sample(5, seed=3)


def test_a_discriminative_model_gives_no_samples(names):
    assert "train a generative model" in refusal(f"inspect {names} --sample 1")
