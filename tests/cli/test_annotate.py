"""`train`, `evaluate` and `annotate` on documents, and `evaluate --report`."""

import json
import re
from pathlib import Path

import pytest

import torchlinear as tl
from tests.cli.running import refusal, run
from tests.pipeline.texts import DOCUMENTS
from tests.text.documents.test_pages import Page
from torchlinear.text.documents import reading, write_documents

TEXT = "😀 Zoe\u0308 flew to Rome.\r\nTom met Ada in New York.\r\n"
NAMES = ["Zoe\u0308", "Rome", "Tom", "Ada", "New York"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("documents")
    write_documents(DOCUMENTS, folder / "train", "brat")
    write_documents(DOCUMENTS[:2], folder / "dev.jsonl", "doccano")
    outcome = run(f"train {folder / 'train'} --dev {folder / 'dev.jsonl'} -o {folder / 'model'} --no-run-dir --json")
    assert outcome.json()["dev"]["f1"] == 1
    run(f"train {folder / 'train'} -o {folder / 'model'} --no-run-dir")
    return folder / "model"


def counts(page):
    return {
        kind: int(count) for kind, count in re.findall(r'<h2 id="[^"]*">([^<:]*): (\d+)', Path(page).read_text("utf-8"))
    }


@pytest.mark.parametrize("to", ["json", "brat", "doccano", "prodigy", "spacy", "label-studio"])
def test_predictions_go_out_in_each_format_and_come_back(model, to):
    Path("letter.txt").write_bytes(TEXT.encode())
    run(f"annotate {model} letter.txt --to {to} -o out")
    scores = run(f"evaluate {model} out --json").json()
    assert scores["f1"] == 1 and {kind: row["gold"] for kind, row in scores["by_type"].items()} == {"LOC": 2, "PER": 3}
    assert run("train out -o again --no-run-dir --max-iter 1 --json").json()["labels"] == 4


def test_a_file_a_folder_a_pipe_and_json_lines_give_the_same_entities(model, monkeypatch):
    Path("texts").mkdir()
    for name, encoding in (("a.txt", "utf-8-sig"), ("b.txt", "utf-16")):
        Path("texts", name).write_bytes(TEXT.encode(encoding))
    piped = run(f"annotate {model}", TEXT).json()
    assert piped["text"] == TEXT and [entity["text"] for entity in piped["entities"]] == NAMES
    assert list(piped["entities"][0]) == ["start", "end", "type", "text", "probability"]
    assert run(f"annotate {model}", json.dumps({"id": 7, "text": TEXT})).json() == {"id": 7} | piped
    monkeypatch.setattr(reading, "PASSAGE_CHARACTERS", 5)
    found = [json.loads(line) for line in run(f"annotate {model} texts texts/a.txt").out.splitlines()]
    assert [line["file"] for line in found] == ["a.txt", "b.txt", "a.txt"]
    for line in found:
        assert line["text"] == TEXT
        assert line["entities"] == [pytest.approx(entity, abs=1e-5) for entity in piped["entities"]]


def test_html_shows_the_text_with_types_and_probabilities(model):
    page = Page(run(f"annotate {model} --to html", "<i>Ada flew to Rome.").out)
    assert "<i>Ada flew to Rome." in page.text and re.search(r"LOC \|0\.\d\d", page.captions)


def test_training_options_work_on_documents(model):
    write_documents(DOCUMENTS, "train.jsonl", "prodigy")
    assert run("train train.jsonl --folds 3 --json").json()["cross_validation"]["mean"]["f1"] == 1
    run(
        "train - --format prodigy --tokenizer characters -o new --no-run-dir --max-iter 2",
        Path("train.jsonl").read_bytes(),
    )
    run("train train.jsonl --continue-from new -o newer --no-run-dir --max-iter 2")
    assert tl.load("newer").tokenizer == "characters"


def test_a_model_of_documents_and_one_of_columns_each_take_the_others_files(model, names):
    Path("columns.txt").write_text("Ada B-PER\nflew O\nto O\nRome B-LOC\n. O\n")
    assert run(f"evaluate {model} columns.txt --json").json()["f1"] == 1
    assert run(f"tag {model}", "Ada flew to Rome .\n").rows()[3] == ["Rome", "B-LOC"]
    assert [row[0] for row in run(f"tag {model} --tokenize", "Köln/Rome 北京").rows()] == [
        "Köln",
        "/",
        "Rome",
        "北",
        "京",
    ]
    assert len(run(f"inspect {model} --explain Köln/Rome --json").json()["explanations"]) == 3
    write_documents(DOCUMENTS, "test.jsonl")
    assert run(f"evaluate {names} test.jsonl --json").json()["by_type"]["LOC"]["gold"] == 18


def test_a_report_on_documents(model):
    gold = [(0, 3, "LOC"), (4, 8, "ACT"), (12, 15, "LOC"), ([(22, 25), (30, 33)], "PAIR")]
    write_documents([tl.Document("Ada flew to New York. Tom met Ada in Rome.", gold)], "test.jsonl")
    scores = run(f"evaluate {model} test.jsonl --report page.html --json").json()
    assert (scores["recall"], scores["with_gaps"]["gold"], scores["parts"]["gold"]) == (0, 1, 5)
    assert counts("page.html") == {"Missed": 1, "Spurious": 1, "Wrong type": 1, "Wrong boundary": 2}
    assert "test.jsonl, line 1, offset 4" in Path("page.html").read_text("utf-8")
    assert "with gaps" in run(f"evaluate {model} test.jsonl").out


def test_a_report_on_columns_with_a_model_and_without(model):
    Path("gold.txt").write_text("Ada B-LOC\nflew B-ACT\nto O\nNew B-LOC\nYork O\n. O\n\nTom B-PER\nflew O\n")
    Path("both.txt").write_text(run(f"tag {model} gold.txt").out)
    for arguments in (f"{model} gold.txt", "both.txt"):
        run(f"evaluate {arguments} --report page.html")
        assert counts("page.html") == {"Missed": 1, "Spurious": 0, "Wrong type": 1, "Wrong boundary": 1}
        assert "Ada flew to New York ." in Page(Path("page.html").read_text("utf-8")).text
    run("evaluate both.txt --scheme none --report page.html")
    assert counts("page.html") == {"Wrong type": 3}


def test_a_report_on_a_classifier():
    Path("train.csv").write_text("text,label\n" + "so very good,yes\nso very bad,no\n" * 3)
    Path("test.csv").write_text("text,label\nvery <b>bad,yes\nso good,yes\n")
    run("train train.csv -o model --no-run-dir")
    run("evaluate model test.csv --report page.html")
    assert counts("page.html") == {"Wrong type": 1} and "very <b>bad" in Page(Path("page.html").read_text("utf-8")).text
    assert "is a classifier" in refusal("annotate model test.csv")


def test_refusals_come_before_the_work_and_lose_nothing(model):
    Path("a.txt").write_text(TEXT, "utf-8")
    Path("bad.jsonl").write_text(
        '{"text": "Ada", "label": [[0, 3, "PER"]]}\n{"text": "Ada", "label": [[0, 9, "PER"]]}\n'
    )
    for command, message in [
        (f"annotate {model} a.txt -o a.txt", "is one of the inputs"),
        (f"annotate {model} a.txt --to brat", "name a folder"),
        (f"annotate {model} a.txt --to xml", "choose from json"),
        (f"annotate {model} a.txt missing.txt", "missing.txt: No such file"),
        (f"evaluate {model} bad.jsonl --report bad.jsonl", "is one of the inputs"),
        (f"evaluate {model} bad.jsonl", "bad.jsonl, line 2: the entity 'PER' at 0 to 9 lies outside"),
        ("evaluate bad.jsonl", "holds annotated documents"),
        ("train bad.jsonl -o new --no-run-dir", "bad.jsonl, line 2"),
        ("train bad.jsonl -o new --no-run-dir --model naive-bayes", "holds annotated documents"),
    ]:
        assert message in refusal(command), command
