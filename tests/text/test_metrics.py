import json
import random
import re

import numpy as np
import pytest
import torch

from tests.text.readers.reading import FILES
from torchlinear.text.metrics import Scores, evaluate, segmentation_scores
from torchlinear.text.readers import ReadingNotice, read


def column(path, place):
    blocks = re.split(r"\n\s*\n", path.read_text(encoding="utf-8").strip())
    return [[line.split()[place] for line in block.split("\n")] for block in blocks]


def percent(scores):
    return [f"{100 * value:.2f}" for value in (scores.precision, scores.recall, scores.f1)]


def test_equal_to_conlleval_on_its_own_sample(data_root):
    output = data_root / "conlleval-sample/output.txt"
    report = evaluate(column(output, -2), column(output, -1))
    counts, overall, *types = (data_root / "conlleval-sample/result.txt").read_text().strip().split("\n")
    assert list(map(int, re.findall(r"\d+", counts))) == [report.tokens, *reversed(report.spans)]
    assert re.findall(r"\d+\.\d+", overall) == [f"{100 * report.accuracy:.2f}", *percent(report)]
    expected = {line.split(":")[0].strip(): re.findall(r"\d+\.\d+", line) for line in types}
    assert {kind: percent(scores) for kind, scores in report.by_type.items()} == expected


def test_equal_to_conlleval_on_a_wnut_system(data_root):
    gold = column(data_root / "wnut17/emerging.test.annotated", -1)
    report = evaluate(gold, column(data_root / "wnut17/system-output-uh_ritual.txt", -1))
    assert (percent(report)[2], report.scheme) == ("41.86", "bio")


def test_every_score_on_a_worked_example():
    gold = [["B-PER", "I-PER", "O", "B-LOC"], [], ["B-LOC", "O"]]
    predicted = [["B-PER", "O", "O", "I-LOC"], [], ["B-LOC", "B-PER"]]
    unknown = [[True, True, False, False], [], [True, False]]
    report = evaluate(iter(gold), iter(predicted), unknown=unknown)
    assert (report.accuracy, report.unknown_accuracy, report.unknown_tokens) == (3 / 6, 2 / 3, 3)
    assert (report.scheme, report.spans) == ("bio", Scores(2, 4, 3))
    assert (report.precision, report.recall, report.f1) == (2 / 4, 2 / 3, 4 / 7)
    assert report.by_type == {"LOC": Scores(2, 2, 2), "PER": Scores(0, 2, 1)}
    assert report.span_tokens == Scores(3, 4, 4)
    assert report.by_label["O"] == Scores(1, 2, 2)
    assert report.confusions == {("I-PER", "O"): 1, ("B-LOC", "I-LOC"): 1, ("O", "B-PER"): 1}
    assert "bio scheme, read as by conlleval" in str(report)
    assert json.loads(json.dumps(report.as_dict(details=True)))["by_type"]["LOC"]["f1"] == 1

    strict = evaluate(gold, predicted, strict=True)
    assert strict.spans == Scores(1, 3, 3)
    assert "strictly" in str(strict)
    assert strict.as_dict()["strict"] is True


@pytest.mark.parametrize(("scheme", "prefixes"), [("bio", "BI"), ("bioes", "BIES"), ("bilou", "BILU")])
def test_strict_counts_equal_those_of_regular_expressions(scheme, prefixes):
    pattern = {"bio": r"B(.)(?:I\1)*", "bioes": r"S.|B(.)(?:I\1)*E\1", "bilou": r"U.|B(.)(?:I\1)*L\1"}[scheme]
    names = ["O", *(f"{prefix}-{kind}" for prefix in prefixes for kind in "xy")]
    choose = random.Random(0).choices
    gold, predicted = ([choose(names, k=6) for _ in range(400)] for _ in range(2))
    wanted, given = (
        {
            (number, match.span(), match[0])
            for number, labels in enumerate(side)
            for match in re.finditer(pattern, "".join(label[0] + label[-1] for label in labels))
        }
        for side in (gold, predicted)
    )
    assert wanted & given
    report = evaluate(gold, predicted, scheme=scheme, strict=True)
    assert report.spans == Scores(len(wanted & given), len(given), len(wanted))


def test_plain_labels_are_never_scored_as_spans():
    report = evaluate([["B-x"], ["NN", "IN", "\x1b[2J"]], [["B-x"], ["NN", "NN", "IN"]])
    assert (report.accuracy, report.scheme, report.f1, report.unknown_accuracy) == (0.5, None, None, None)
    assert "f1" not in report.as_dict()
    assert report.macro_f1 == pytest.approx((1 + 2 / 3) / 4)
    assert "\x1b" not in str(report)


def columns_of(name):
    [(gold, predicted)] = read(FILES / name, word_column=1, label_column=2, feature_columns=[])
    return [gold], [predicted]


def test_labels_with_underscores_are_spans():
    assert evaluate(*columns_of("underscores.txt")).f1 == 0.5


def test_a_stray_label_is_outside_and_gets_a_notice():
    with pytest.warns(ReadingNotice, match=r"gold sequence 0, token 4: '0' is not a span label.*\(1 in all\)"):
        assert evaluate(*columns_of("stray-label.txt")).f1 == 0.5


def test_segments_need_both_ends_and_the_label():
    assert segmentation_scores([list("hhqaaqa")], [list("hhqqaqt")]) == Scores(correct=2, predicted=5, gold=5)


@pytest.mark.parametrize(
    ("gold", "predicted", "options", "message"),
    [
        ([["O"], ["O"]], [["O"]], {}, "predicted has only 1 entries"),
        ([["O"], ["O"]], [["O"], []], {}, "sequence 1 has 1 gold labels but 0 predicted"),
        (["NN"], ["NN"], {}, "list of labels"),
        ([[]], [[]], {}, "no labels"),
        ([["B-x"]], [["NN"]], {}, "predicted sequence 0, token 0: 'NN'"),
        ([["NN"]], [["O"]], {"scheme": "bio"}, "gold sequence 0, token 0: 'NN'"),
        ([["O"]], [["O"]], {"unknown": [[]]}, "0 unknown flags"),
    ],
)
def test_errors(gold, predicted, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        evaluate(gold, predicted, **options)


@pytest.mark.parametrize("form", [torch.tensor, np.array, list, lambda rows: [list(torch.tensor(row)) for row in rows]])
def test_ids_in_any_container_are_scored_and_minus_100_is_skipped(form):
    gold, predicted = form([[0, 1, 1, -100], [-100, 2, -100, 2]]), form([[0, 1, 2, -100], [1, 2, 0, 2]])
    assert evaluate(gold, gold).accuracy == 1
    report = evaluate(gold, predicted, unknown=[[False, False, True, True]] * 2)
    assert (report.tokens, report.accuracy, report.confusions) == (5, 0.8, {(1, 2): 1})
    assert (report.unknown_tokens, report.unknown_accuracy) == (2, 0.5)
    assert segmentation_scores(gold, predicted) == (2, 4, 3)
    with pytest.raises(TypeError, match="one for each sentence"):
        evaluate(gold[0], predicted[0])
