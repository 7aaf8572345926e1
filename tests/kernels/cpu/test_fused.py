"""The fused kernels at sizes beyond enumeration, through the models, against their definitions in float64."""

import math

import pytest
import torch

import torchlinear as tl
from tests.kernels.cpu.test_lockstep import LENGTHS, sparse_case
from tests.oracle import random_case
from torchlinear.kernels import local
from torchlinear.kernels.cpu import chain


def with_gradients(case, dtype, question):
    """The value of `question(scores, transitions, layout)`, and the gradients of a weighted sum of it."""
    inputs = [tensor.to(dtype, copy=True).requires_grad_() for tensor in (case.scores, case.transitions)]
    value = question(*inputs, tl.Layout(case.offsets, case.length, case.mask))
    summed = (value * torch.linspace(0.5, 1.5, value.numel(), dtype=dtype).view_as(value)).sum()
    return [part.double() for part in (value, *torch.autograd.grad(summed, inputs, materialize_grads=True))]


def assert_equals_definition(case, question, tolerance=1e-4):
    with tl.use_backend("reference"):
        expected = with_gradients(case, torch.float64, question)
    torch.testing.assert_close(with_gradients(case, torch.float32, question), expected, atol=tolerance, rtol=tolerance)


def entropy(scores, transitions, layout):
    return tl.Chain(scores, transitions, layout).entropy()


@pytest.mark.parametrize(
    ("kind", "order", "size", "scale"),
    [("blocks", 1, 21, 3.0), ("random", 1, 18, 3.0), ("random", 1, 18, 20.0), ("all", 1, 3, 1.0), ("all", 2, 4, 2.0)],
)
def test_entropy_in_lockstep_equals_its_definition(kind, order, size, scale, lockstep):
    case = sparse_case(kind, size, LENGTHS, scale, order)
    case.scores[::5, 1], case.scores[3::11] = -math.inf, -1e9
    assert chain.entropy(case.scores.float(), case.transitions.float(), case.offsets, case.mask, True) is not None
    assert_equals_definition(case, entropy)


def test_entropy_keeps_its_precision_at_great_length():
    case = random_case(0, [5000], 5, scale=2.0)
    single, double = (with_gradients(case, dtype, entropy) for dtype in (torch.float32, torch.float64))
    torch.testing.assert_close(single[:2], double[:2], atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(single[2], double[2], atol=1e-3, rtol=1e-5)


def test_entropy_in_lockstep_has_a_second_derivative_and_leaves_errors_to_the_definition(lockstep):
    case = random_case(0, [3, 2], 3)
    inputs, layout = [case.scores.requires_grad_(), case.transitions.requires_grad_()], tl.Layout(case.offsets, 3)
    assert torch.autograd.gradgradcheck(lambda *both: entropy(*both, layout), inputs, fast_mode=True)
    with pytest.raises(ValueError, match="sequence 1, position 1 is nan"):
        entropy(case.scores.detach().index_fill(0, torch.tensor([4]), math.nan), case.transitions, layout)


@pytest.mark.parametrize(("order", "paired", "size"), [(1, False, 37), (1, True, 17), (2, False, 17)])
@pytest.mark.parametrize("scale", [3.0, 60.0])
def test_wide_local_losses_and_scores_equal_their_definitions(order, paired, size, scale):
    case = random_case(0, [9, 0, 1, 150, 6], size, order=order, paired=paired, masked=True, scale=scale)
    case.transitions[..., 5, -1], case.labels = -math.inf, case.labels.masked_fill(case.labels == 5, 4)
    inputs = case.offsets, case.mask, case.labels, None, case.length, "token_mean"
    expected = with_gradients(case, torch.float64, lambda scores, table, _: local.local_loss(scores, table, *inputs))
    actual = chain.local_loss(case.scores.float(), case.transitions.float(), *inputs, True)
    torch.testing.assert_close([part.double() * 0.5 for part in actual[1:]], expected[1:], atol=1e-6, rtol=1e-4)
    torch.testing.assert_close(actual[0].double(), expected[0], atol=0, rtol=1e-6)
    if not paired:
        rest = case.offsets, case.mask, case.length
        folded = chain.local_scores(case.scores.float(), case.transitions.float(), *rest)[case.mask].double()
        peaks = case.scores[:, torch.arange(size) != 5].amax(1) - case.scores.amax(1)
        wanted = local.local_scores(case.scores, case.transitions, *rest)[case.mask]
        rows = ~(peaks[case.mask] < 0) & ~(peaks[case.mask].roll(-1) < 0)  # the two may centre a last token differently
        torch.testing.assert_close(folded[rows], wanted[rows], atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("size", [1, 16, 300])
@pytest.mark.parametrize("reduction", ["none", "token_mean"])
def test_the_softmax_loss_equals_its_definition(size, reduction):
    case = random_case(1, [9, 0, 1, 150], size, masked=True, scale=5.0)
    case.scores[::4] = -1e9

    def loss(scores, _, layout):
        return tl.Softmax(size).loss(scores, case.labels, layout, reduction=reduction, weights=case.weights)

    assert_equals_definition(case, loss, 1e-5)


def test_a_tiny_local_loss_has_all_its_digits():
    scores = torch.tensor([[[40.0, 0.0, 0.0]] * 3])
    for model in tl.Softmax(3), tl.MEMM(3):
        loss = model.loss(scores, torch.zeros(1, 3, dtype=torch.long))
        assert loss.item() == pytest.approx(6 * math.exp(-40), rel=1e-5, abs=0)
