"""Numeric features of any size and offset."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import sparse
from torch import nn

import torchlinear as tl
from tests.cli.running import run
from tests.training import tables
from tests.training.problems import quiet, tagging, zeroed
from torchlinear.compat import sklearn_crfsuite
from torchlinear.estimators import LogLinearClassifier
from torchlinear.training.checkpoint import load_checkpoint, save_checkpoint

pytestmark = pytest.mark.filterwarnings("error:training may have stopped")
PENALTIES = [(0, 0.1), (1, 0)]
# Size and offset: incomes, Unix times over a year and over a week, postcodes.
COLUMNS = [(3e4, 5e4), (1e7, 1.7e9), (2e5, 1.7e9), (100, 90_000)]


def as_dicts(inputs):
    return [{f"x{place}": value for place, value in enumerate(row)} for row in inputs.tolist()]


def objective_of_answers(classifier, inputs, labels, l1, l2):
    """From the probabilities that a user gets, so that rounding at prediction counts."""
    shares = [row[f"c{label}"] for row, label in zip(classifier.predict_proba(as_dicts(inputs)), labels)]
    weights = np.array(list(classifier.feature_weights().values()))
    return -np.log(shares).sum() + l1 * np.abs(weights).sum() + l2 * weights @ weights


def check_classifier(inputs, labels, l1, l2):
    classifier = tl.Classifier().fit(as_dicts(inputs), [f"c{label}" for label in labels], trainer=quiet(l1=l1, l2=l2))
    best = pytest.approx(tables.optimum(inputs, labels, l1, l2), rel=1e-3)
    assert (classifier.result.stop_reason, classifier.result.objective) == ("converged", best)
    assert objective_of_answers(classifier, inputs, labels, l1, l2) == best
    return classifier


def check_command_line(inputs, labels, l1, l2):
    lines = [",".join([*map(repr, row), f"c{label}"]) for row, label in zip(inputs.tolist(), labels)]
    Path("table.csv").write_text("\n".join(["x0,x1,x2,label", *lines]))
    report = run(f"train table.csv -o model --l1 {l1} --l2 {l2} --json").json()
    best = pytest.approx(tables.optimum(inputs, labels, l1, l2), rel=1e-3)
    assert (report["stop_reason"], report["objective"]) == ("converged", best)
    assert objective_of_answers(tl.load("model"), inputs, labels, l1, l2) == best


def dense(inputs, labels):
    return [(torch.tensor(inputs).float(), torch.tensor(labels))]


@pytest.mark.parametrize(("l1", "l2"), PENALTIES)
@pytest.mark.parametrize(("size", "offset"), [*COLUMNS, (1e10, 0)])
def test_a_classifier_reaches_newtons_optimum(size, offset, l1, l2):
    check_classifier(*tables.table(1, size, offset), l1, l2)


def test_the_command_line_reaches_newtons_optimum():
    check_command_line(*tables.table(0, 1e7, 1.7e9), 0, 0.1)


def test_a_table_of_prices_reaches_newtons_optimum():
    shutil.copy(Path(__file__).with_name("large-column.csv"), "table.csv")
    cells = np.loadtxt("table.csv", str, delimiter=",", skiprows=1)
    best = tables.optimum(cells[:, :-1].astype(float), np.unique(cells[:, -1], return_inverse=True)[1], 0, 0.1)
    report = run("train table.csv -o model --l2 0.1 --json").json()
    assert (report["stop_reason"], report["objective"]) == ("converged", pytest.approx(best, rel=1e-3))


@pytest.mark.slow
@pytest.mark.parametrize(("l1", "l2"), PENALTIES)
@pytest.mark.parametrize("seed", range(20))
def test_every_size_with_and_without_an_offset(seed, l1, l2):
    sizes = np.logspace(-6, 10, 100)[seed::20]
    columns = [(size, ratio * size) for size in sizes for ratio in (0, 3000)] + COLUMNS
    for size, offset in columns:
        check_classifier(*tables.table(seed, size, offset), l1, l2)
    check_command_line(*tables.table(seed, *columns[seed % len(columns)]), l1, l2)


def test_a_prediction_keeps_the_small_terms_beside_a_unix_time():
    layer = tl.SparseLinear(101, 1, bias=True).requires_grad_(False)
    layer.weight[0], layer.weight[1:], layer.bias[0] = 2**-14, 1e-3, -(2**17)
    features = tl.SparseFeatures([0, 101], range(101), [2.0**31] + [1.0] * 100, num_attributes=101)
    with torch.no_grad():
        assert layer(features).item() == pytest.approx(0.1) and layer(features).dtype == torch.float32


def test_millionths_count_where_no_penalty_holds_them_back():
    check_classifier(*tables.table(1, 1e-6), 0, 0)


@pytest.mark.parametrize(("l1", "l2"), PENALTIES)
def test_the_time_between_a_start_and_an_end_is_found(l1, l2):
    inputs, labels = tables.table(1, 1e5, 3e5)
    starts = np.random.default_rng(0).uniform(1e9, 2e9, len(labels))
    check_classifier(np.column_stack([starts + inputs[:, 0], inputs[:, 1:], starts]), labels, l1, l2)


def test_a_constant_column_and_a_repeated_one_do_no_harm():
    inputs, labels = tables.table(1, 1e6, 1e7)
    wider = np.column_stack([inputs, inputs[:, 0], np.full(len(labels), 1e10)])
    model = tl.LogLinear(3, encoder=zeroed(nn.Linear(5, 3)))
    result = quiet(l2=0.1).fit(model, dense(wider, labels))
    assert result.stop_reason == "converged"
    assert result.objective == pytest.approx(tables.optimum(inputs, labels, 0, 0.1), rel=1e-3)


def test_l1_still_gives_exact_zeros():
    inputs, labels = tables.table(0, 3e4, 5e4)
    noise = np.random.default_rng(5).normal(2000, 0.5, len(labels))
    classifier = check_classifier(np.column_stack([inputs, noise]), labels, 20, 0)
    assert {name for (name, _), weight in classifier.feature_weights().items() if weight} & {"x0", "x3"} == {"x0"}


@pytest.mark.parametrize(("l1", "l2"), PENALTIES)
@pytest.mark.parametrize(("size", "offset", "bias"), [(1e10, 1e13, True), (1, 1e3, True), (1e7, 1.7e9, False)])
def test_a_plain_linear_layer_from_random_weights(size, offset, bias, l1, l2):
    inputs, labels = tables.table(1, size, offset)
    torch.manual_seed(0)
    layer = nn.Linear(3, 3, bias=bias)
    result = quiet(l1=l1, l2=l2).fit(tl.LogLinear(3, encoder=layer), dense(inputs, labels))
    assert result.stop_reason == "converged" and layer.weight.dtype == torch.float32
    weights = layer.weight.detach().numpy().T, layer.bias.detach().numpy() if bias else 0
    best = tables.optimum(inputs, labels, l1, l2, bias)
    assert tables.objective(inputs, labels, *weights, l1, l2) == pytest.approx(best, rel=1e-3)


@pytest.mark.parametrize("matrix", [np.asarray, sparse.csr_matrix])
def test_the_estimator_keeps_the_digits_of_float64(matrix):
    inputs, labels = tables.table(1, 10, 1.7e9)
    fitted = LogLinearClassifier(l2=0.1).fit(matrix(inputs), labels)
    reached = tables.objective(inputs, labels, fitted.coef_.T, fitted.intercept_, 0, 0.1)
    assert reached == pytest.approx(tables.optimum(inputs, labels, 0, 0.1), rel=1e-3)


def test_taggers_on_sentences_of_one_token_reach_the_optimum_without_a_bias():
    inputs, labels = tables.table(1, 1e7, 1.7e9)
    inputs = np.column_stack([inputs, np.random.default_rng(0).normal(1.7e9, 1e6, len(labels))])
    data = [[row] for row in as_dicts(inputs)], [[f"c{label}"] for label in labels]
    best = pytest.approx(tables.optimum(inputs, labels, 0, 0.1, bias=False), rel=1e-3)
    tagger = tl.Tagger("crf", pairs="all", boundaries=False).fit(*data, trainer=quiet(l2=0.1))
    assert tagger.result.objective == best
    drop_in = sklearn_crfsuite.CRF(c2=0.1, min_freq=-1e9).fit(*data)
    assert drop_in.training_log_.last_iteration["loss"] == best


def test_padding_is_left_out_of_a_columns_mean():
    model, batches = tagging(lengths=(5, 3, 1, 6, 4) * 4)
    plain = quiet().fit(model, batches).objective
    moved = [(torch.where(mask[..., None], inputs * 1e6 + 1e9, 0), labels, mask) for inputs, labels, mask in batches]
    result = quiet().fit(tagging()[0], moved)
    assert result.objective == pytest.approx(plain, rel=1e-3)


def test_joint_features_count_by_their_differences_between_candidates():
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(200, 4, 2, generator=generator)
    labels = (features.sum(-1) + torch.randn(200, 4, generator=generator)).argmax(1)
    plain, moved = (
        quiet().fit(tl.LogLinear(4, encoder=tl.JointLinear(2)), [(inputs, labels)])
        for inputs in (features, features * torch.tensor([1e5, 1]) + torch.tensor([1e8, 0]))
    )
    assert (moved.stop_reason, moved.objective) == ("converged", pytest.approx(plain.objective, rel=1e-3))


@pytest.mark.parametrize("offset", [1e6, 1e7])
def test_an_offset_beyond_float32_is_not_called_converged(offset):
    with pytest.warns(RuntimeWarning, match="subtract its offset"):
        result = quiet(l2=0.1).fit(tl.LogLinear(3, encoder=nn.Linear(3, 3)), dense(*tables.table(1, 1, offset)))
    assert result.stop_reason == "badly_scaled"


def test_a_layer_that_cannot_be_rescaled_is_not_called_converged():
    class Own(nn.Linear):
        pass

    with pytest.warns(RuntimeWarning, match="standardise"):
        result = quiet(l2=0.1).fit(tl.LogLinear(3, encoder=zeroed(Own(3, 3))), dense(*tables.table(1, 1e6, 1e7)))
    assert result.stop_reason == "badly_scaled"


@pytest.mark.parametrize("solver", [tl.GIS(), tl.L2SGD(rate=1e-15)], ids=["GIS", "L2SGD"])
def test_solvers_with_one_step_size_say_that_they_cannot_tell(solver):
    inputs, labels = tables.table(1, 1, 1e7)
    with pytest.warns(RuntimeWarning, match=r"feature 0 has values near 1e\+07"):
        result = quiet(solver, l2=0.1).fit(
            tl.LogLinear(3, encoder=zeroed(nn.Linear(1, 3))), dense(inputs[:, :1], labels)
        )
    assert result.stop_reason == "badly_scaled"


def test_gis_vouches_for_large_counts():
    inputs, labels = tables.table(1, 1)
    counts = 1000 / (1 + np.exp(inputs[:, :1] * [1, -1]))
    result = quiet(tl.GIS()).fit(tl.LogLinear(3, encoder=zeroed(nn.Linear(2, 3, bias=False))), dense(counts, labels))
    assert result.stop_reason == "converged"
    assert result.objective == pytest.approx(tables.optimum(counts, labels, 0, 0, bias=False), rel=1e-3)


def test_a_run_resumes_exactly_and_so_does_one_stored_without_a_basis():
    inputs, labels = tables.table(1, 1e7, 1.7e9)

    def train(**options):
        model = tl.LogLinear(3, encoder=zeroed(nn.Linear(3, 3)))
        return quiet(l1=0.5, **options).fit(model, dense(inputs, labels)), model

    _, begun = train(max_iter=3, run_dir="run")
    shutil.copytree("run", "old")
    state = load_checkpoint(Path("old/checkpoint.safetensors"))
    del state["solver"]["steep"]
    state["solver"]["weights"] = nn.utils.parameters_to_vector(begun.parameters()).detach()
    save_checkpoint(Path("old/checkpoint.safetensors"), state)
    unbroken, resumed, old = (
        train(**options)[0] for options in [{}, *({"run_dir": name, "resume": True} for name in ("run", "old"))]
    )
    assert (resumed.objective, resumed.iterations) == (unbroken.objective, unbroken.iterations)
    assert old.objective == pytest.approx(unbroken.objective, rel=1e-4)
    assert old.history[3]["objective"] < old.history[2]["objective"]
