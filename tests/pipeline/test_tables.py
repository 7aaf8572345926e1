"""A table gives the same model and answers as a file, as a data frame, and as the rows of the `csv` module."""

import csv
import json
import random
from pathlib import Path

import pandas as pd
import pytest
from pytest import approx

import torchlinear as tl
from tests.cli.running import run
from torchlinear import runtime
from torchlinear.store import model_file
from torchlinear.text.readers import read

QUIET = tl.Trainer(run_dir=None)
NAMES = ["Age", "ward", "smokes", "notes", "label"]


def write_table(delimiter=",", number=str, header=True, encoding="utf-8"):
    chance = random.Random(0)
    with open("table.csv", "w", newline="", encoding=encoding) as file:
        writer = csv.writer(file, delimiter=delimiter)
        writer.writerows([NAMES] * header)
        for row in range(40):
            age, pain = round(chance.gauss(5, 2), 1), chance.choice(["no", "some", "bad"])
            notes = f"has {pain} pain since day {row}"
            cells = [number(age), chance.choice(["east wing", "west"]), row % 3 == 0, notes]
            cells = [cell if column == 2 or (row + column) % 7 else "" for column, cell in enumerate(cells)]
            writer.writerow([*cells, int(age + 2 * (pain == "bad") + chance.gauss(0, 1) > 6)])


def command_line(model):
    rows = map(json.loads, run(f"tag {model} table.csv --json").out.splitlines())
    return [(str(row["label"]), approx(row["probability"], abs=1e-5)) for row in rows]


def answers(model, rows):
    return [(str(label), share) for [(label, share)] in model.predict_nbest(rows, 1)]


def rows_of(reader, **options):
    with open("table.csv", newline="", encoding="utf-8") as file:
        return list(reader(file, **options))


@pytest.mark.parametrize("kind", tl.Classifier.KINDS)
def test_every_form_of_a_table_gives_the_same_answers(kind):
    write_table(encoding="utf-8-sig")
    run(f"train table.csv --model {kind} -o file.model --no-run-dir")
    expected, frame = command_line("file.model"), pd.read_csv("table.csv")
    assert frame.isna().any().tolist() == [True, True, False, True, False]
    tl.Classifier(kind).fit(frame[NAMES[:-1]], frame["label"], trainer=QUIET).save("frame.model")
    assert command_line("frame.model") == expected
    assert run("evaluate frame.model table.csv --json").out == run("evaluate file.model table.csv --json").out
    forms = [frame, frame[NAMES[::-1]].convert_dtypes(), frame.to_dict("records"), frame.to_numpy()]
    forms += [rows_of(csv.DictReader), rows_of(csv.reader)[1:], read("table.csv").inputs]
    for model in [tl.load("file.model"), tl.load("frame.model")]:
        for rows in forms:
            assert answers(model, rows) == expected
        assert str(model.predict(frame[:1])[0]) == expected[0][0]


def test_the_decimal_mark_of_the_file_holds_for_rows():
    write_table(";", lambda age: f"{age * 1000:,.0f}".replace(",", ".") + ",5" * (age > 5))
    run("train table.csv -o model --no-run-dir")
    assert answers(runtime.load("model"), rows_of(csv.DictReader, delimiter=";")) == command_line("model")


def test_a_table_without_names_is_read_by_position():
    write_table(header=False)
    run("train table.csv -o model --no-run-dir")
    for rows in (
        rows_of(csv.reader),
        rows_of(csv.DictReader, fieldnames="abcde"),
        pd.read_csv("table.csv", header=None),
    ):
        assert answers(tl.load("model"), rows) == command_line("model")


def test_a_model_of_one_text_takes_texts_and_rows():
    write_table()
    run("train table.csv --feature-columns notes -o model --no-run-dir")
    model, rows = tl.load("model"), rows_of(csv.DictReader)
    assert answers(model, rows) == answers(model, [row["notes"] for row in rows]) == command_line("model")
    assert model.explain(rows[0]) == model.explain(rows[0]["notes"])


def test_a_frame_is_searched_scored_and_ranked_as_its_file_is():
    write_table()
    frame = pd.read_csv("table.csv")
    inputs, labels = frame.drop(columns="label"), frame["label"]
    flags = "--l2 0.1,10 --folds 2 --metric macro_f1 --class-weights balanced --no-run-dir --json -o model"
    model = tl.Classifier(class_weights="balanced")
    found = tl.search(model, inputs, labels, l2=[0.1, 10], folds=2, metric="macro_f1")
    assert run(f"train table.csv {flags}").json()["search"]["rows"] == found.rows
    model.fit(inputs, labels, dev=(inputs, labels), trainer=QUIET)
    assert model.result.dev_scores["accuracy"] == model.evaluate(frame, labels)["accuracy"]
    [worst] = model.most_uncertain(frame, 1)
    assert 1 - worst.uncertainty == approx(min(share for _, share in answers(model, frame)))
    assert model.fit([{"a": 1}, {"b": 1}], ["a", "b"], trainer=QUIET).predict([{"b": 1}]) == ["b"]


def test_rows_that_do_not_fit_are_named():
    frame = pd.DataFrame({"age": [1.5, 2.5, None], "zip": pd.Categorical([10, 20, 10])})
    model = tl.Classifier().fit(frame, [1, 0, 1], trainer=QUIET)
    assert {name for name, _ in model.feature_weights()} == {"age", "age:missing", "zip:10", "zip:20"}
    for rows, message in (
        (frame[["age"]], "the data frame has no column 'zip'"),
        ([{"age": "1"}, {"age": "old"}], "example 1: 'old' in column 'age': expected a finite number"),
        ([{"age;zip": "1;10"}], r"example 0: the model reads the columns \['age', 'zip'\]"),
        ([["1", "2", "3"]], "example 0: the model reads rows of 2 columns"),
    ):
        with pytest.raises(ValueError, match=message):
            model.predict(rows)
    with pytest.warns(UserWarning, match="no column 'zip', and the model reads no 'zipp'"):
        model.predict([{"age": 1, "zipp": "10"}])
    with pytest.warns(UserWarning, match="'zip' holds categories, and came as numbers"):
        model.predict(frame.astype({"zip": int}))


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"when": pd.date_range("2020-01-01", periods=6)}, "the column 'when' holds values such as"),
        ({"size": ["1", "2", "3", "4", "5", "six"]}, "the column 'size' holds numbers, but also 'six'"),
        ({"x": range(6), "y": [0, 1] * 3}, "the labels are also the column 'y'"),
        ({"x": range(6), "X": range(6)}, "two columns are named 'x'"),
        ({"x": [1, 2, 3, 4, 5, float("inf")]}, "example 5: key 'x' is inf"),
    ],
)
def test_a_frame_that_would_mislead_is_refused(columns, message):
    model = tl.Classifier()
    with pytest.raises(ValueError, match=message):
        model.fit(pd.DataFrame(columns), pd.Series([0, 1] * 3, name="y"), trainer=QUIET)
    assert model.metadata == {} and not Path("runs").exists()


@pytest.mark.parametrize("gaps", [0, 3])
def test_a_missing_unix_time_counts_as_a_typical_one(gaps):
    shares = [number / 400 for number in range(400)]
    times, late = [1.7e9 + 3e7 * share for share in shares], [share > 0.7 for share in shares]
    frame = pd.DataFrame({"time": times[: 400 - gaps] + [None] * gaps})
    model = tl.Classifier().fit(frame, late, trainer=QUIET)
    assert model.evaluate(frame, late)["accuracy"] > 0.97
    asked = pd.DataFrame({"time": [None, frame["time"].mean(), times[-1]]})
    missing, typical, last = model.predict_proba(asked)
    assert last[True] > 0.9 and (missing[True] > typical[True] if gaps else missing == approx(typical, abs=1e-4))
    model.save("model")
    assert model_file.read("model").description.format == 2
    for loaded in tl.load("model"), runtime.load("model"):
        assert loaded.predict_proba(asked) == [approx(each, abs=1e-4) for each in (missing, typical, last)]
