"""The command line on files as people have them."""

import re
import shutil
from pathlib import Path

import pycrfsuite
import pytest

from tests.cli.running import refusal, run
from tests.text.readers.reading import FILES

QUICK = "-o model --no-run-dir --l2 0.01 --max-iter 20"


@pytest.mark.parametrize(
    ("name", "options", "score"),
    [
        ("sentence-numbers.csv", "", "f1"),
        ("sentence-numbers.csv", "--sentence-column 0 --feature-columns none", "f1"),
        ("lists-in-cells.csv", "", "f1"),
        ("word-slash-tag.txt", "", "f1"),
        ("names-in-misc.conllu", "--label-column misc.name", "f1"),
        ("ioe2.txt", "--scheme bioes", "f1"),
        ("label-then-text.txt", "--format label-first", "accuracy"),
    ],
)
def test_a_model_reads_later_files_as_it_read_the_first(name, options, score):
    shutil.copy(FILES / name, name)
    assert run(f"train {name} --dev {name} {options} {QUICK} --json").json()["dev"][score] == 1
    assert run(f"evaluate model {name} --json").json()[score] == 1
    if score == "f1":
        Path(f"tagged-{name}").write_text(run(f"tag model {name}").out)
        gold = "--label-column misc.name" if "misc" in name else ""
        assert run(f"evaluate tagged-{name} {gold} --json").json()["f1"] == 1


def test_fill_keeps_conllu_valid():
    text = "# sent_id = 1\n" + (FILES / "names-in-misc.conllu").read_text()
    Path("gold.conllu").write_text(text)
    run(f"train gold.conllu --label-column misc.name {QUICK}")
    assert run("tag model --fill", re.sub(r"name=\S+", "name=O", text)).out == text
    assert run("tag model --fill --label-column xpos", text).out.splitlines()[1].split("\t")[3:6] == ["X", "B-PER", "_"]
    assert "--fill needs CoNLL-U" in refusal("tag model --fill --format text", "Ana left\n")
    assert "cannot go with" in refusal("tag model --fill --json", text)


def test_a_stray_label_in_the_dev_file_is_placed_there():
    Path("train.txt").write_text("Ana B-PER\nRuiz I-PER\nleft O\n\n" * 3)
    Path("dev.txt").write_text("Ana B-PER\nRuiz I-PER\n\nleft 0\n")
    assert "dev.txt, line 4: '0' is not a span label" in run(f"train train.txt --dev dev.txt {QUICK}").err
    Path("dev.txt").write_text("Ana NNP\nleft VBD\n")
    assert re.search(r"dev.txt, line 1: 'NNP' .*--scheme", refusal(f"train train.txt --dev dev.txt {QUICK}"))


def test_a_crfsuite_model_gets_its_names_as_they_were_written():
    single, composed = "\u09df", "\u09af\u09bc"  # NFC turns the first into the second.
    trainer = pycrfsuite.Trainer(verbose=False)
    for name, label in ((single, "A"), (composed, "B")):
        trainer.append([[name]], [label])
    trainer.train("model")
    assert [row[-1] for row in run("tag model", f"?\t{single}\n\n?\t{composed}\n\n").rows()] == ["A", "B"]
