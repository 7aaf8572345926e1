"""Labels in several columns: layers of entities, and the parts of one label."""

from pathlib import Path

import pytest

from tests.cli.running import refusal, run
from torchlinear.text.readers import read

# The inner layer comes first.
LAYERS = """The O O
New B-LOC B-ORG
York I-LOC I-ORG
Stock O I-ORG
Exchange O I-ORG

Rome B-LOC O
Bank O O
fell O O

Bank B-ORG O

""".replace(" ", "\t")
CONLLU = """1 cats cat NOUN N Case=Nom|Number=Plur 2 nsubj _ _
2 run run VERB V Number=Plur 0 root _ _
3 . . PUNCT Z _ 2 punct _ _

""".replace(" ", "\t")


def counts(scores):
    return scores["correct"], scores["predicted"], scores["gold"]


def test_a_file_with_layers_trains_a_nested_model_with_no_option():
    Path("layers.tsv").write_text(LAYERS * 4)
    assert "taken as layers of nested entities" in run("train layers.tsv -o model --no-run-dir --dev layers.tsv").err
    report = run("evaluate model layers.tsv --json").json()
    assert {kind: counts(row) for kind, row in report["by_type"].items()} == {"LOC": (8, 8, 8), "ORG": (8, 8, 8)}
    words = "The\nNew\nYork\nStock\nExchange\n"
    assert [row[1] for row in run("tag model", words).rows()] == ["O", "B-ORG|B-LOC", "I-ORG|I-LOC", "I-ORG", "I-ORG"]
    assert [entity["text"] for entity in run("tag model --json", words).json()["entities"]] == [
        "New York Stock Exchange",
        "New York",
    ]
    assert run("tag model layers.tsv --fill").rows()[1:4] == [
        ["New", "B-ORG", "B-LOC"],
        ["York", "I-ORG", "I-LOC"],
        ["Stock", "I-ORG", "O"],
    ]
    Path("tagged.tsv").write_text(run("tag model layers.tsv").out)
    assert run("evaluate tagged.tsv --label-column 1,2 --json").json()["by_type"] == report["by_type"]
    assert "--label-column 1,2" in refusal("evaluate tagged.tsv")
    Path("other.tsv").write_text(LAYERS.replace("York\tI-LOC", "York\tO"))
    run("evaluate model other.tsv --report page.html")
    assert "Wrong boundary: 1" in Path("page.html").read_text()


def test_a_flat_model_is_scored_on_all_the_layers_that_are_named():
    Path("layers.tsv").write_text(LAYERS * 4)
    run("train layers.tsv -o model --no-run-dir --label-column 1")
    report = run("evaluate model layers.tsv --label-column 1,2 --json").json()
    assert (report["precision"], report["recall"]) == (1, 0.75)
    assert "give --label-column" in refusal("train layers.tsv -o model --no-run-dir --set nested=false")


def test_label_columns_with_parts_are_learnt_scored_and_filled_in():
    Path("train.conllu").write_text(CONLLU * 4)
    run("train train.conllu -o model --no-run-dir --label-column upos,feats --dev train.conllu")
    assert "Number=Plur" in {feature["label"] for feature in run("inspect model --json --top 500").json()["features"]}
    Path("test.conllu").write_text(CONLLU.replace("Case=Nom", "Case=Acc"))
    expected = {"upos": (3, 3, 3), "feats": (2, 3, 3), "Case": (0, 1, 1), "Number": (2, 2, 2)}
    assert {
        part: counts(row) for part, row in run("evaluate model test.conllu --json").json()["by_part"].items()
    } == expected
    assert "Number" in run("evaluate model test.conllu").out
    assert run("tag model test.conllu --fill").out == CONLLU
    Path("tagged.conllu").write_text(run("tag model test.conllu").out)
    again = run("evaluate tagged.conllu --label-column upos,feats --json").json()
    assert {part: counts(row) for part, row in again["by_part"].items()} == expected


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("text", "options", "labels"),
    [
        ("Ada B-NP B-PER\nLee I-NP O\nran B-VP O\n", {}, ["B-PER", "O", "O"]),
        ("Ada B-PER B-PER\nLee I-PER I-PER\nRome O B-LOC\n", {}, ["B-PER", "I-PER", "B-LOC"]),
        ("Rome N B-ORG B-LOC O\nBank N I-ORG O O\n", {}, ["B-ORG|B-LOC", "I-ORG"]),
        ("1 Rome B-ORG B-LOC\n2 Bank I-ORG O\n", {"word_column": 1}, ["B-ORG|B-LOC", "I-ORG"]),
        ("Rome B-ORG B-LOC\nBank I-ORG _\nfell _ _\n", {"label_column": "1, 2"}, ["B-ORG|B-LOC", "I-ORG", "O"]),
        (CONLLU, {"label_column": "feats.Case,upos"}, ["Nom|NOUN", "_|VERB", "_|PUNCT"]),
        ("word\ttag,fine\nAda\tN\n", {"label_column": "tag,fine", "header": True}, ["N"]),
    ],
)
def test_which_columns_make_the_label(text, options, labels):
    Path("file.conll").write_text(text)
    assert read("file.conll", **options).labels == [labels]


@pytest.mark.parametrize(
    ("columns", "message"),
    [("upos,upos", "twice"), ("upos,feet", "no column is named 'feet'"), ("form,upos", "both"), ("upos,", "named ''")],
)
def test_a_bad_list_of_label_columns_is_refused(columns, message):
    Path("train.conllu").write_text(CONLLU)
    assert message in refusal(f"train train.conllu -o model --no-run-dir --label-column {columns}")
