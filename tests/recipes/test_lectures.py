import importlib
import json
from pathlib import Path

import pytest

from recipes import faq, faq_labels, label_bias, toy_models


def table(path):
    header, _, *rows = (line[2:-2].split(" | ") for line in Path("runs", path).read_text("utf-8").splitlines())
    assert all(len(row) == len(header) and "" not in row and "nan" not in row for row in rows)
    return {row[0]: row[1:] for row in rows}


@pytest.mark.parametrize(
    ("name", "rows", "figures"),
    [
        ("learning_curves", {"results.md": 2}, 1),
        ("word_senses", {"word-senses.md": 2, "attachment.md": 3}, 1),
        ("faq", {"results.md": 5}, 0),
        ("pos_tagging", {"taggers.md": 7, "equal-information.md": 4}, 0),
        ("named_entities", {"results.md": 15}, 0),
        ("chunking", {"published.md": 1, "solvers.md": 4}, 1),
        ("ocr_letters", {"results.md": 3}, 0),
        ("regularisation", {"results.md": 2}, 1),
    ],
)
def test_a_quick_run_leaves_its_tables_figures_and_logs(data_root, name, rows, figures):
    importlib.import_module(f"recipes.{name}").main(["--quick"])
    assert {file: len(table(f"{name}/{file}")) for file in rows} == rows
    assert len(list(Path("runs", name).glob("*.png"))) == figures
    assert list(Path("runs", name).rglob("events.out.tfevents.*"))


def test_the_toy_models_give_the_values_worked_out_by_hand():
    toy_models.main(["--quick"])
    assert table("toy_models/president.md") == {
        "President": ["-1.39", "0.2500", "0.2500"],  # log(2/8)
        "conservation": ["-0.85", "0.2750", "0.2750"],  # log(3/7)
        "President and conservation": ["3.62", "0.2000", "0.2000"],  # log(8/2) less those two
    }
    assert table("toy_models/traffic-lights.md") == {"joint": ["0.60", "6/7"], "conditional": ["0.00", "7/7"]}
    assert table("toy_models/hong-kong.md") == {"HongKong": ["0.75", "0.75"], "Hong Kong": ["0.90", "0.75"]}


def test_the_memm_guesses_where_the_crf_is_near_the_bayes_error_of_one_in_sixteen():
    label_bias.main(["--quick"])
    errors = {name: float(row[1].split()[0]) for name, row in table("label_bias/results.md").items()}
    assert errors["CRF"] < 10 and errors["MEMM"] > 40


@pytest.mark.parametrize("name", faq_labels.FAQS)
def test_the_faq_labels_agree_with_an_independent_labelling(data_root, name):
    files = sorted((data_root / "faq/labelled" / name).glob("*.txt"))
    if not files:
        pytest.skip("needs the labelled FAQs")
    ours = faq_labels.load(name)
    assert len(ours) == len(files)
    for part, file in zip(ours, files):
        labels, lines = zip(*(line[1:].split(">", 1) for line in file.read_text("utf-8").splitlines()))
        found, expected = (list(faq.question_answer_pairs(*some)) for some in (part, (lines, labels)))
        assert len(found) == len(expected), file
        assert ("tail" in part[1]) == ("tail" in labels), file
        if name != "perl":  # whose inline markup is rendered differently
            assert [pair["question"] for pair in found] == [pair["question"] for pair in expected]


def test_pairs_are_pulled_from_a_new_file(data_root, capsys):
    body = "    {}\n    This line only makes the answer a little longer than it was.\n"
    pairs = [
        (f"1.{n}. How do I brew tea number {n}?", f"Pour water on the leaves and wait {n} minutes.") for n in (1, 2, 3)
    ]
    Path("tea.txt").write_text(
        "Tea FAQ\n\n" + "\n".join(f"{question}\n\n{body.format(answer)}" for question, answer in pairs)
    )
    faq.main(["--extract", "tea.txt"])
    found = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(pair["question"], pair["answer"].splitlines()[0]) for pair in found] == pairs
