import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch import nn

import torchlinear as tl
from tests.training.problems import classification, flat, objective_of, quiet, tagging, zeroed
from torchlinear.kernels import vector_reference
from torchlinear.kernels.cpu import vector
from torchlinear.models.sparse import SparseFeatures, SparseLinear
from torchlinear.training.solvers import lbfgs
from torchlinear.training.solvers.curvature import Curvature
from torchlinear.training.solvers.lbfgs import estimate_gap


def word_batches():
    generator = np.random.default_rng(0)
    indices = torch.from_numpy(generator.zipf(1.3, (800, 8)) % 17_000).int()
    labels = (indices[:, 0] + indices[:, 1] // 3).long() % 4
    return [(SparseFeatures(torch.arange(801) * 8, indices.flatten(), num_attributes=17_000), labels)]


def sklearn_optimum(batches, l1, l2, solver):
    inputs, labels = (torch.cat(part).numpy() for part in zip(*batches))
    peer = LogisticRegression(
        C=1 / (l1 + 2 * l2), l1_ratio=l1 / (l1 + 2 * l2), solver=solver, tol=1e-10, max_iter=20_000
    )
    peer.fit(inputs.astype(np.float64), labels)
    nll = -peer.predict_log_proba(inputs.astype(np.float64))[np.arange(len(labels)), labels].sum()
    return nll + l1 * np.abs(peer.coef_).sum() + l2 * np.square(peer.coef_).sum(), peer.coef_


@pytest.mark.parametrize(("l1", "l2"), [(0, 0.5), (3, 0), (3, 0.5)])
def test_reaches_scikit_learns_optimum_with_the_same_zeros(l1, l2):
    model, batches = classification()
    result = quiet(l1=l1, l2=l2).fit(model, batches)
    optimum, weights = sklearn_optimum(batches, l1, l2, "saga")
    assert result.stop_reason == "converged"
    assert result.objective == pytest.approx(optimum, rel=1e-4)
    assert result.objective == pytest.approx(objective_of(model, batches, l1, l2), rel=1e-6)
    assert np.array_equal(model.encoder.weight.detach() == 0, weights == 0)
    assert (weights == 0).any() == (l1 > 0)
    values = [row["objective"] for row in result.history]
    assert values == sorted(values, reverse=True)


def test_features_in_wild_units_do_not_stop_it_early():
    model, batches = classification(count=600, batch_size=600)
    batches = [((batches[0][0] + 1) * torch.tensor([1e5, 30, 1, 1e3, 1, 0.1]), batches[0][1])]
    assert quiet(l2=0.5).fit(model, batches).objective == pytest.approx(
        sklearn_optimum(batches, 0, 0.5, "newton-cholesky")[0], rel=1e-4
    )


@pytest.mark.parametrize("l1", [0, 1])
def test_a_crf_in_float64_ends_where_the_subgradient_vanishes(l1):
    model, batches = tagging()
    model, batches = model.double(), [(inputs.double(), *rest) for inputs, *rest in batches]
    quiet(tl.LBFGS(tolerance=0), l1=l1, l2=0.3).fit(model, batches)
    sum(model.loss(*batch, reduction="sum") for batch in batches).backward()
    assert model.encoder.bias.grad.abs().max() < 1e-5
    for weight in (model.encoder.weight, model.transitions.weight):
        smooth = weight.grad + 0.6 * weight
        assert torch.where(weight == 0, smooth.abs() - l1, (smooth + l1 * weight.sign()).abs()).max() < 1e-5


@pytest.mark.parametrize("l1", [0, 0.1])
def test_float32_with_a_bfloat16_history_reaches_the_float64_optimum(l1):
    batches = word_batches()
    single, double = (tl.LogLinear(4, encoder=SparseLinear(17_000, 4, bias=True)) for _ in range(2))
    result = quiet(l1=l1, l2=0.2).fit(single, batches)
    optimum = quiet(tl.LBFGS(tolerance=1e-7), l1=l1, l2=0.2).fit(double.double(), batches).objective
    assert result.stop_reason == "converged"
    assert result.objective == pytest.approx(optimum, rel=1e-4)


def test_under_the_default_penalty_only_a_large_model_stops_sooner(monkeypatch):
    def train(solver):
        return quiet(solver, l2=0.2).fit(tl.LogLinear(4, encoder=SparseLinear(17_000, 4)), word_batches())

    exact = train(tl.LBFGS())
    assert train(lbfgs.for_default_penalty()).objective == exact.objective
    monkeypatch.setattr(lbfgs, "_LARGE", 60_000)
    early = train(lbfgs.for_default_penalty())
    assert early.iterations < exact.iterations == train(tl.LBFGS()).iterations
    assert early.objective == pytest.approx(exact.objective, rel=3e-3)
    assert lbfgs.for_default_penalty().options() == tl.LBFGS().options()


def test_separable_data_with_no_penalty_ends_by_itself():
    model = tl.LogLinear(2, encoder=zeroed(nn.Linear(2, 2)))
    result = quiet().fit(model, [(torch.eye(2), torch.arange(2))])
    assert result.stop_reason == "converged"
    assert result.objective < 1e-4 and flat(model).isfinite().all()


def test_a_penalty_that_outweighs_every_gradient_leaves_zeros():
    model = tl.LogLinear(2, encoder=zeroed(nn.Linear(2, 2, bias=False)))
    result = quiet(l1=5).fit(model, [(torch.eye(2), torch.arange(2))])
    assert (result.stop_reason, result.iterations, flat(model).count_nonzero()) == ("converged", 1, 0)


def test_a_network_with_dropout_learns_xor():
    torch.manual_seed(0)
    model = tl.LogLinear(2, encoder=nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Dropout(), nn.Linear(8, 2)))
    inputs, labels = torch.tensor([[0.0, 0], [0, 1], [1, 0], [1, 1]]), torch.tensor([0, 1, 1, 0])
    assert quiet(l2=1e-3, max_iter=80).fit(model, [(inputs, labels)]).objective < 0.3
    assert model.training and model.eval().decode(inputs).equal(labels)


def test_a_step_that_overflows_is_shortened():
    class Cliff(nn.Module):
        def __init__(self):
            super().__init__()
            self.x = nn.Parameter(torch.zeros(1))

        def loss(self, inputs, labels, reduction):
            return (5 - 3 * self.x - (0.5 - self.x).log()).sum() + 4 * self.x.square().sum() - 30 * self.x.sum() + 20

    model = Cliff()
    quiet().fit(model, [(None, torch.zeros(1).long())])
    assert -33 + 1 / (0.5 - model.x.item()) + 8 * model.x.item() == pytest.approx(0, abs=0.1)


def test_the_direction_is_that_of_the_bfgs_updates_written_out():
    torch.manual_seed(0)
    root = torch.randn(7, 7).double()
    hessian, zero = root @ root.T + torch.eye(7), torch.zeros(7).double()
    curvature, pairs, out = Curvature(vector_reference, zero, 3, knee=1e30), [], zero.clone()
    for number in range(7):
        step, slope = torch.randn(2, 7).double()
        change = hessian @ step * (-1 if number == 4 else 1)
        curvature.remember(zero, step, zero, change, slope)
        pairs = pairs[-2:] + ([] if number == 4 else [(step, change)])
        curvature.direction(zero, slope, out, 0, False)
        scale = (curvature.squares[0] / curvature.squares[1]) ** 0.25
        step, change = pairs[-1]
        inverse = torch.diag(scale) * (step @ change) / (change.square() @ scale)
        for step, change in pairs:
            left = torch.eye(7) - step.outer(change) / (step @ change)
            inverse = left @ inverse @ left.T + step.outer(step) / (step @ change)
        torch.testing.assert_close(out, -inverse @ slope)


@pytest.mark.parametrize(("size", "penalized", "rows"), [(5, 5, 1), (20_011, 9_001, 6), (300_000, 0, 4)])
@pytest.mark.parametrize("orthant", [False, True])
def test_the_fused_kernels_equal_the_reference(size, penalized, rows, orthant):
    torch.manual_seed(0)
    # Quarters are exact in bfloat16, and give many zeros and ties.
    weights, direction, gradient, trial_gradient = torch.randint(-4, 5, (4, size)) / 4
    history, amounts = torch.randint(-4, 5, (2, rows, size)) / 4, torch.randn(rows + 1)
    outcomes, threads = [], torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        for kernels in (vector_reference, vector):
            steps, changes = history.to(kernels.history_dtype(weights), copy=True)
            trial, slope, out = torch.full((3, size), torch.nan)
            new, squares = trial_gradient.clone(), torch.ones(2, size)
            sums = [kernels.move(weights, direction, gradient, trial, 0.5, penalized, orthant)]
            sums.append(kernels.penalize(trial, new, slope, penalized, 0.5 * orthant, 0.25))
            sums.append(kernels.remember(weights, trial, gradient, new, slope, steps, changes, rows // 2))
            sums.append(kernels.precondition(slope, steps, changes, amounts[:-1], squares, out, rows // 2, 0.5, 1.2))
            kernels.descend(trial, slope, steps, amounts, out, penalized, orthant)
            outcomes.append((sums, [trial, new, slope, steps.float(), changes.float(), squares, out]))
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(outcomes[0][0], outcomes[1][0], check_dtype=False, rtol=1e-4, atol=1e-7 * size)
    torch.testing.assert_close(outcomes[0][1], outcomes[1][1])


@pytest.mark.parametrize("gaps", [0.5 ** np.arange(40), 0.97 ** np.arange(400), np.arange(1.0, 400) ** -2])
def test_the_estimated_gap_is_not_below_the_true_one(gaps):
    assert all(estimate_gap(list(gaps[:end])) >= gaps[end - 1] for end in range(30, len(gaps)))
    assert estimate_gap(list(gaps)) < 40 * gaps[-1]


@pytest.mark.parametrize("options", [{"memory": 0}, {"memory": 2.5}, {"tolerance": -1}, {"tolerance": float("nan")}])
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        tl.LBFGS(**options)


@pytest.mark.slow
@pytest.mark.parametrize(("l1", "l2", "bound", "most"), [(0, 1, 12_887.2 * 1.0001, 100), (0.1, 0.1, 6_521.5, 200)])
def test_conll2000_reaches_crfsuites_objective(data_root, l1, l2, bound, most):
    corpus = tl.datasets.load("conll2000")
    template = data_root / "templates" / "crfpp-chunking.template"
    tagger = tl.Tagger("crf", features=template, pairs="seen", min_count=1, boundaries=False)
    result = tagger.fit(corpus.inputs, corpus.labels, trainer=quiet(l1=l1, l2=l2)).result
    assert result.objective <= bound and result.iterations <= most
