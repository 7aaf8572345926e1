import importlib
import json
from pathlib import Path

import pytest
import torch

import torchlinear as tl
from recipes import faq, faq_labels, johnson, label_bias, toy_models


def table(path):
    header, _, *rows = (line[2:-2].split(" | ") for line in Path("runs", path).read_text("utf-8").splitlines())
    assert all(len(row) == len(header) and "" not in row and "nan" not in row for row in rows)
    return {row[0]: row[1:] for row in rows}


@pytest.mark.parametrize(
    ("name", "rows", "figures"),
    [
        ("learning_curves", {"results.md": 2}, 1),
        ("word_senses", {"word-senses.md": 2, "attachment.md": 3}, 1),
        ("faq", {"results.md": 6}, 0),
        ("pos_tagging", {"taggers.md": 7, "equal-information.md": 4}, 0),
        ("named_entities", {"results.md": 15}, 0),
        ("chunking", {"published.md": 1, "solvers.md": 4}, 1),
        ("ocr_letters", {"results.md": 3}, 0),
        ("regularisation", {"results.md": 2}, 1),
    ],
)
@pytest.mark.heavy
def test_a_quick_run_leaves_its_tables_figures_and_logs(data_root, name, rows, figures):
    importlib.import_module(f"recipes.{name}").main(["--quick"])
    assert {file: len(table(f"{name}/{file}")) for file in rows} == rows
    assert len(list(Path("runs", name).glob("*.png"))) == figures
    assert list(Path("runs", name).rglob("events.out.tfevents.*"))


@pytest.mark.heavy
def test_a_quick_run_compares_the_contexts_of_a_tag(data_root):
    importlib.import_module("recipes.tag_context").main(["--quick", "--corpus", "Treebank"])
    assert [len(table(f"tag_context/{name}.md")) for name in ("johnson", "histories", "sides")] == [3, 5, 4]


@pytest.mark.heavy
def test_a_quick_run_reads_names_across_sentences(data_root):
    importlib.import_module("recipes.document_history").main(["--quick", str(data_root / "litbank")])
    assert list(table("document_history/results.md")) == ["its sentence", "its document"]


def test_the_toy_models_give_the_values_worked_out_by_hand():
    toy_models.main(["--quick"])
    assert table("toy_models/president.md") == {
        "President": ["-1.39", "0.2500", "0.2500"],  # log(2/8)
        "conservation": ["-0.85", "0.2750", "0.2750"],  # log(3/7)
        "President and conservation": ["3.62", "0.2000", "0.2000"],  # log(8/2) less those two
    }
    assert table("toy_models/traffic-lights.md") == {"joint": ["0.60", "6/7"], "conditional": ["0.00", "7/7"]}
    assert table("toy_models/hong-kong.md") == {"HongKong": ["0.75", "0.75"], "Hong Kong": ["0.90", "0.75"]}
    shares = [float(cell) for row in table("toy_models/undergeneration.md").values() for cell in row]
    assert shares == pytest.approx([n / 16 for n in (12, 0, 0, 4, 9, 3, 3, 1, 6, 4, 4, 2)], abs=0.006)
    losses = {name: float(row[1]) for name, row in table("toy_models/additive.md").items()}
    assert losses["additive"] < losses["the true log-odds"] + 0.02 < losses["linear"] - 0.1


def test_the_additive_model_is_scikit_learns_logistic_regression_on_splines():
    from sklearn.linear_model import LogisticRegression
    from sklearn.preprocessing import SplineTransformer

    torch.manual_seed(0)
    numbers, knots = 2 * torch.randn(200, 2).double(), torch.linspace(-3, 3, 5).double()
    labels = (numbers.square().sum(1) / 5 + torch.rand(200)).long().clamp(max=2)
    model = tl.LogLinear(3, encoder=toy_models.Curves(2, 3, knots)).double()
    tl.Trainer(tl.LBFGS(tolerance=1e-12), l2=0.5, run_dir=None).fit(model, [(numbers, labels)])
    splines = SplineTransformer(degree=1, knots=knots[:, None].repeat(1, 2).numpy()).fit_transform(numbers.numpy())
    peer = LogisticRegression(C=1, fit_intercept=False, tol=1e-10).fit(splines, labels.numpy())
    assert model(numbers).probs.detach().numpy() == pytest.approx(peer.predict_proba(splines), abs=1e-4)


def test_johnsons_models_are_normalised_and_only_the_joint_ones_let_a_word_choose_the_tag_before_it():
    # "a" is more often X, but only Y ever comes before "b".
    rows = [(["a", "c"], ["X", "C"])] * 90 + [(["a", "b"], ["Y", "B"])] * 10
    counted = johnson.Johnson(*zip(*rows))
    found = {model: counted.predict(model, [["a", "b"]])[0][0] for model in johnson.MODELS}
    assert found == {"joint": "Y", "conditional": "X", "joint, word first": "Y"}
    assert counted.chain("conditional", *counted.encode([["b", "a", "new"]])).log_partition().abs() < 1e-5
    for model in ("joint", "joint, word first"):
        # After any tag, the probabilities of stopping and of every next word and tag sum to 1.
        chain = counted.chain(model, *counted.encode([["new", "a", "b", "c"]]))
        steps = chain.scores.view(4, -1, 4) + chain.transitions[:, :-1]
        assert torch.allclose(steps.exp().sum((0, 2)) + chain.transitions[:, -1].exp(), torch.ones(5))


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
