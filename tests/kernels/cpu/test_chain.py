import math

import pytest
import torch

from tests.kernels.fused_laws import FusedLaws
from tests.kernels.laws import InferenceLaws
from tests.oracle import Case, random_case
from torchlinear.kernels import reference
from torchlinear.kernels.cpu import chain, log_space, threads

pytestmark = pytest.mark.usefixtures("either_way")
KINDS = pytest.mark.parametrize(("order", "paired"), [(1, False), (1, True), (2, False), (2, True)])
SCALED_KINDS = pytest.mark.parametrize(("order", "paired"), [(1, False), (1, True), (2, False)])


class TestLaws(InferenceLaws, FusedLaws):
    backend = chain


def sweep(backend, case, dtype, labelled=True, reduction="none"):
    weights = None if case.weights is None else case.weights.to(dtype)
    inputs = case.scores.to(dtype), case.transitions.to(dtype), case.offsets, case.mask
    results = backend.forward_backward(
        *inputs, case.labels if labelled else None, weights, case.length, reduction, True
    )
    return [result.double() for result in results]


def assert_equals_reference(case, dtype, tolerance, labelled=False):
    expected = sweep(reference, case, torch.float64, labelled)
    torch.testing.assert_close(sweep(chain, case, dtype, labelled), expected, atol=tolerance, rtol=tolerance)


@KINDS
@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize(("labels", "forbidden", "scale"), [(8, 0.0, 1), (19, 0.5, 1), (11, 0.2, 400)])
def test_messages_and_their_gradient_equal_the_reference(order, paired, backwards, labels, forbidden, scale):
    case = random_case(
        0, [6, 0, 1, 4], labels, order=order, paired=paired, masked=True, forbidden=forbidden, scale=scale
    )
    inputs = case.scores.nan_to_num(0, 0, -math.inf), case.transitions, case.offsets, case.mask, case.length, backwards
    sent = reference.messages(*inputs)
    found = chain.messages(*inputs)
    # No token leads to the start, so the last column holds no meaning.
    torch.testing.assert_close(*(part[case.mask][..., :-1].flatten(1).log_softmax(1) for part in (found, sent)))
    gradient = torch.randn_like(sent)
    gradient[..., -1] = 0
    expected = reference.messages_backward(*inputs, sent, gradient)
    torch.testing.assert_close(chain.messages_backward(*inputs, found, gradient), expected)
    assert not expected[1][case.transitions == -math.inf].any()


@pytest.fixture
def no_log_space(monkeypatch):
    monkeypatch.setattr(log_space, "sweep", lambda *_: pytest.fail("the scaled sweep declined a sequence"))


@pytest.fixture
def three_threads(monkeypatch):
    monkeypatch.setattr(threads, "_SMALLEST_PART", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)


@SCALED_KINDS
@pytest.mark.parametrize(("dtype", "scales"), [(torch.float32, [10, 25, 60]), (torch.float64, [100, 200, 500])])
def test_scores_around_the_edge_of_underflow_stay_exact(order, paired, dtype, scales):
    for seed, scale in enumerate(scales * 2):
        case = random_case(seed, [12] * 40, 4, order=order, paired=paired, forbidden=0.2, scale=scale)
        if seed % 2:
            case.transitions = case.transitions.float().div(scale).double()
        assert_equals_reference(case, dtype, 1e-4 if dtype == torch.float32 else 1e-10)


@SCALED_KINDS
def test_a_path_that_sinks_slowly_and_then_recovers_still_counts(order, paired):
    # No single step underflows, and at the turn neither the forward nor the backward message of label 1 is normal.
    transitions = torch.zeros([3] * (order + 1)).double()
    transitions[..., 0, 1] = transitions[..., 1, 0] = -math.inf
    scores = torch.tensor([[5.0, 0]] * 40 + [[0, 5.0]] * 81 + [[5.0, 0]] * 40).double()
    scores = scores[:, None].repeat(1, 3, 1) if paired else scores
    case = Case(scores, transitions, torch.tensor([0, 161]), None, torch.zeros(161).long(), None)
    value, marginals, _ = sweep(chain, case, torch.float32, labelled=False)
    assert float(value) == pytest.approx(405 + math.log1p(math.exp(-5)), abs=1e-4)
    assert float(marginals[0, ..., 1].sum()) == pytest.approx(1 / (1 + math.exp(-5)), abs=1e-6)


@SCALED_KINDS
def test_constraints_and_dictionaries_stay_on_the_fast_path(order, paired, no_log_space):
    case = random_case(0, [1, 2, 30, 7], 5, order=order, paired=paired, scale=3.0)
    case.transitions[..., [0, 3, 4, 5], 2] = case.transitions[..., [0, 1, 2, 5], 4] = -math.inf  # O B I B I
    case.scores[::2, ..., 1:3] = case.scores[::3, ..., 3] = -math.inf
    assert_equals_reference(case, torch.float32, 1e-5)


def test_large_numbers_for_forbidden_stay_on_the_fast_path(no_log_space):
    case = random_case(0, [1, 2, 30, 7], 5, scale=3.0)
    case.transitions[[0, 3, 4, 5], 2] = case.transitions[:, 4] = case.scores[::2, 3] = -1e4
    assert_equals_reference(case, torch.float32, 1e-5)


def answers(case, dtype):
    """Every question whose answer does not depend on a constant added to a token's scores."""
    inputs = case.scores.to(dtype), case.transitions.to(dtype), case.offsets, None, case.length
    generator = torch.Generator().manual_seed(0)
    uniforms = torch.rand(3, len(case.scores), generator=generator, dtype=torch.float64)
    shapes = case.scores.shape, (len(case.offsets) - 1, *case.transitions.shape)
    directions = [torch.randn(shape, generator=generator, dtype=dtype) for shape in shapes]
    return [
        chain.viterbi(*inputs)[0],
        chain.topk(*inputs, 3)[0],
        chain.sample(*inputs, uniforms),
        chain.hessian_product(*inputs, *directions),
        sweep(chain, case, dtype),
        sweep(chain, case, dtype, labelled=False)[1:],
    ]


@KINDS
@pytest.mark.parametrize("constant", [-1e9, 1e9, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("scale", [1.0, 60.0])
def test_a_huge_constant_on_one_token_changes_no_answer(order, paired, constant, scale):
    case = random_case(0, [6] * 20, 4, order=order, paired=paired, scale=scale)
    tokens = torch.arange(0, 120, 7)
    case.scores[tokens] = 0.0
    expected = answers(case, torch.float32)
    case.scores[tokens] = constant
    torch.testing.assert_close(answers(case, torch.float32), expected, atol=1e-5, rtol=1e-5)


@KINDS
@pytest.mark.parametrize(("legal", "illegal"), [(-1e9, 0.0), (0.0, 1e9), (0.0, 1e30)])
def test_a_far_better_score_on_an_illegal_label_changes_no_answer(order, paired, legal, illegal):
    case = random_case(0, [6] * 20, 4, order=order, paired=paired)
    case.transitions[..., 3], case.labels = -math.inf, case.labels % 3
    tokens = torch.arange(0, 120, 7)
    case.scores[tokens] = 0.0
    expected = answers(case, torch.float32)
    case.scores[tokens], case.scores[tokens, ..., 3] = legal, illegal
    torch.testing.assert_close(answers(case, torch.float32), expected, atol=1e-5, rtol=1e-5)


@KINDS
def test_a_tiny_loss_has_all_its_digits(order, paired):
    case = random_case(0, [1, 2, 3], 3, order=order, paired=paired)
    case.scores[torch.arange(6), ..., case.labels] += 48
    case.scores = case.scores.float().double()
    # At such odds the loss is the summed odds of all other paths, which the reference can list.
    scores = reference.topk(case.scores, case.transitions, case.offsets, None, 3, 27)[1]
    expected = (scores[:, 1:] - scores[:, :1]).exp().sum(1)
    assert expected.max() < 1e-15
    torch.testing.assert_close(sweep(chain, case, torch.float32)[0], expected, atol=0, rtol=1e-4)


@pytest.mark.parametrize(("order", "paired"), [(1, True), (2, False), (2, True)])
def test_rows_of_several_vectors_equal_the_reference(order, paired):
    for size in 16, 19:
        case = random_case(2, [5, 1, 4], size, order=order, paired=paired, masked=True, forbidden=0.1)
        assert_equals_reference(case, torch.float64, 1e-10)
        inputs = case.scores, case.transitions, case.offsets, case.mask, case.length
        torch.testing.assert_close(chain.topk(*inputs, 5), reference.topk(*inputs, 5))
        directions = torch.randn_like(case.scores), torch.randn(3, *case.transitions.shape).double()
        expected = reference.hessian_product(*inputs, *directions)
        torch.testing.assert_close(chain.hessian_product(*inputs, *directions), expected, atol=1e-10, rtol=1e-10)


@pytest.mark.parametrize(("order", "paired"), [(1, True), (2, False)])
def test_float32_holds_at_great_length(order, paired, no_log_space):
    case = random_case(0, [20_000], 3, order=order, paired=paired, scale=3.0)
    single, double = (sweep(chain, case, dtype, labelled=False) for dtype in (torch.float32, torch.float64))
    torch.testing.assert_close(single, double, atol=1e-5, rtol=1e-5)


@KINDS
def test_nan_gives_gradients_of_nan_to_its_own_sequence(order, paired):
    case = random_case(0, [3, 3], 3, order=order, paired=paired)
    case.scores[1, ..., 0] = math.nan
    value, by_row, by_table = sweep(chain, case, torch.float32)
    assert value.isnan().tolist() == by_table.flatten(1).isnan().any(1).tolist() == [True, False]
    assert by_row[:3].isnan().all() and by_row[3:].isfinite().all()


@KINDS
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_bad_transition_is_noticed_unless_it_is_unused(order, paired, poison):
    case = random_case(0, [4], 3, order=order, paired=paired)
    clean = sweep(chain, case, torch.float32)
    inputs = case.scores, case.transitions, case.offsets, None, 4
    case.transitions[(3,) * (order + 1)] = poison
    torch.testing.assert_close(sweep(chain, case, torch.float32), clean, atol=0, rtol=0)
    assert chain.viterbi(*inputs)[1].isfinite()
    case.transitions[(1,) * (order + 1)] = poison
    assert sweep(chain, case, torch.float32)[0].isnan() and chain.viterbi(*inputs)[1].isnan()


@KINDS
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_threads_share_out_the_sequences(order, paired, reduction, three_threads):
    case = random_case(1, [9, 0, 1, 6, 40, 2, 3], 4, order=order, paired=paired, masked=True, scale=40.0)
    actual = sweep(chain, case, torch.float64, reduction=reduction)
    torch.testing.assert_close(actual, sweep(reference, case, torch.float64, reduction=reduction))
    torch.testing.assert_close(actual, sweep(chain, case, torch.float64, reduction=reduction), atol=0, rtol=0)
    inputs = case.scores, case.transitions, case.offsets, case.mask, case.length
    torch.testing.assert_close(chain.viterbi(*inputs), reference.viterbi(*inputs))


@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.parametrize("forbidden", [0.0, 0.02, 0.5])
def test_second_order_viterbi_prunes_only_what_cannot_win(paired, forbidden):
    case = random_case(0, [25] * 8, 18, order=2, paired=paired, forbidden=forbidden)
    case.transitions[:, 3, 4:9] = -math.inf
    inputs = case.scores * 3, case.transitions, case.offsets, None, case.length
    torch.testing.assert_close(chain.viterbi(*inputs), reference.viterbi(*inputs))
