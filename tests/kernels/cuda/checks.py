"""What the Triton kernels must do beyond the common laws, in the interpreter and on a card alike."""

import functools
import math

import pytest
import torch
from hypothesis import strategies as st

import torchlinear as tl
from tests.kernels.cuda import scenarios
from tests.kernels.fused_laws import FusedLaws
from tests.kernels.laws import InferenceLaws
from tests.oracle import random_case
from torchlinear.kernels import reference
from torchlinear.kernels.cuda import chain, losses, plan, self_check

HALVES = [torch.float16, torch.bfloat16]
FUNCTIONS = [
    *("forward_backward", "scale_gradients", "viterbi", "topk", "sample", "hessian_product"),
    *("messages", "messages_backward", "local_loss", "local_scores", "partial_loss"),
]


class SweepLaws(InferenceLaws, FusedLaws):
    """The laws that hold whether or not a sequence is cut into chunks."""

    backend = chain
    dtypes = (torch.float32,)
    orders = (1,)
    test_a_label_out_of_range_gives_nan = None  # on a device it is an assert

    @pytest.fixture(autouse=True)
    def _plan_afresh(self, monkeypatch):
        """Tests change the constants on which the plans depend."""
        monkeypatch.setattr(losses, "share_out", losses.share_out.__wrapped__)

    def agrees_with_the_reference(self, case, reduction):
        arguments = case.scores, case.transitions, case.offsets, case.mask
        expected = reference.forward_backward(*arguments, case.labels, case.weights, case.length, reduction, True)
        assert expected[0].isfinite().all()
        self.close(self.sweep(case, torch.float32, True, reduction), list(expected), torch.float32)
        assert self.viterbi(case, torch.float32)[0].equal(reference.viterbi(*arguments, case.length)[0])

    def test_messages_and_their_gradient_equal_the_float64_reference(self):
        def check(case, dtype, backwards):
            exact, own = (case.scores, case.transitions, case.offsets, case.mask), self.inputs(case, dtype)
            expected = reference.messages(*exact, case.length, backwards)
            actual = chain.messages(*own, case.length, backwards)
            self.close(
                *(part[:, :-1].cpu().double().log_softmax(1).nan_to_num(1) for part in (actual, expected)), dtype
            )
            outer = torch.randn(expected.shape, generator=torch.Generator().manual_seed(0)).double()
            outer[:, -1] = 0
            pulled = chain.messages_backward(*own, case.length, backwards, actual, self.put(outer, dtype))
            expected = reference.messages_backward(*exact, case.length, backwards, expected, outer)
            self.close([part.cpu().double() for part in pulled], list(expected), dtype)

        self.for_all(check, st.booleans())
        case = random_case(0, [3], 3)
        case.transitions[1, -1] = -math.inf  # a forbidden stop, which few of the random cases have
        check(case, torch.float32, True)

    @pytest.mark.parametrize("paired", [False, True])
    def test_scaled_products_are_exact_on_both_sides_of_their_limits(self, paired):
        # The label that falls behind by `gap` is the only one that may stop, and no path may change label.
        for gap in (55.0, 62.0, 80.0, 86.0, 200.0):
            case = random_case(0, [5], 2, paired=paired)
            case.transitions[0, 1] = case.transitions[1, 0] = case.transitions[0, 2] = -math.inf
            case.scores[1, ..., 1] -= gap
            case.labels[:] = 1
            arguments = case.scores, case.transitions, case.offsets, None, None, None, 5, "none", True
            self.close(self.sweep(case, torch.float32), list(reference.forward_backward(*arguments)), torch.float32)


class Scanned(SweepLaws):
    """Cuts even short sequences into chunks."""

    widths = (17,)

    @pytest.fixture(autouse=True)
    def _scan(self, monkeypatch):
        monkeypatch.setattr(plan, "SCAN_LENGTH", 3)

    @pytest.mark.parametrize("paired", [False, True])
    def test_many_chunks_with_holes(self, paired):
        case = random_case(2, [23, 0, 7], 3, paired=paired, masked=True)
        assert plan.chunks_for(plan.plan_for(*self.inputs(case, torch.float32)[:2]), 3, case.length) == (5, 5)
        self.agrees_with_the_reference(case, "none")


class TritonLaws(SweepLaws):
    @pytest.mark.parametrize(("width", "paired"), [(64, False), (256, False), (16, True), (70, True)])
    def test_full_blocks_and_wide_paired_scores(self, width, paired):
        self.agrees_with_the_reference(random_case(1, [3], width, paired=paired, scale=3.0), "sum")

    @pytest.mark.parametrize("reduction", ["none", "token_mean"])
    def test_sequences_that_span_several_programs(self, reduction):
        self.agrees_with_the_reference(random_case(3, [35, 0, 16], 3, masked=True), reduction)

    def test_rows_and_partial_counts_that_span_several_tiles(self, monkeypatch):
        monkeypatch.setattr(losses, "_sum_tile", lambda num_labels: (2, 32))
        monkeypatch.setattr(losses, "WARPS_WANTED", 6)
        monkeypatch.setattr(plan, "_SPAN", 16)
        self.agrees_with_the_reference(random_case(0, [55], 6, masked=True), "mean")

    @pytest.mark.parametrize("dtype", HALVES)
    def test_half_precision_scores_are_summed_in_float32(self, dtype):
        case = random_case(0, [7, 4], 5, masked=True, scale=20.0)
        case.scores.copy_(case.scores.to(dtype))
        scores, *rest = self.inputs(case, torch.float32)
        options = self.put(case.labels, None), None, case.length, "mean", True
        results = [
            (*chain.forward_backward(values, *rest, *options), *chain.viterbi(values, *rest, case.length))
            for values in (scores.to(dtype), scores)
        ]
        torch.testing.assert_close(*results, atol=1e-6, rtol=1e-6)

    def test_a_tiny_loss_keeps_its_digits(self):
        case = random_case(0, [6], 4)
        case.scores[torch.arange(6), case.labels] += 24
        case.scores.copy_(case.scores.float())
        arguments = case.scores, case.transitions, case.offsets, None, case.labels, None, 6, "none", False
        expected = float(reference.forward_backward(*arguments)[0])
        assert 0 < expected < 1e-7
        assert float(self.sweep(case, torch.float32, True)[0]) == pytest.approx(expected, rel=1e-3, abs=0)

    @pytest.mark.parametrize("low", [-1e9, torch.finfo(torch.float32).min])
    def test_huge_negative_scores_act_as_forbidden(self, low):
        case = random_case(0, [5], 4)
        case.labels.clamp_(max=2)
        case.scores[::2, 3] = case.transitions[0, 3] = low
        self.agrees_with_the_reference(case, "sum")

    @pytest.mark.parametrize("paired", [False, True])
    def test_nan_is_never_lost_and_reaches_the_gradients(self, paired):
        case = random_case(0, [3, 2], 3, paired=paired)
        (case.scores[1] if paired else case.transitions)[1, 1] = math.nan
        value, by_row, _ = self.sweep(case, torch.float32, True)
        labels, best = self.viterbi(case, torch.float32)
        assert value[0].isnan() and by_row[:3].isnan().any() and best[0].isnan() and (labels[:3] == -100).all()

    @pytest.mark.parametrize(("rows", "histories", "width"), [(40, 4, 3), (3, 36, 35), (0, 2, 1)])
    def test_log_matmul_and_its_gradient_equal_float64(self, rows, histories, width):
        generator = torch.Generator().manual_seed(0)
        scores, table = (torch.randn(size, width, generator=generator) * 60 for size in (rows, histories))
        outer = torch.randn(rows, histories, generator=generator)
        scores[:1] = table[1] = table[0, 0] = -math.inf
        expected = (scores.double()[:, None] + table.double()).logsumexp(-1)
        shares = (scores.double()[:, None] + table.double()).softmax(-1).nan_to_num(0) * outer[..., None]
        scores, table, outer = (tensor.to(self.device) for tensor in (scores, table, outer))
        result = chain.log_matmul(scores, table)
        actual = [
            tensor.cpu().double() for tensor in (result, *chain.log_matmul_backward(scores, table, result, outer))
        ]
        self.close(actual, [expected, shares.sum(1), shares.sum(0)], torch.float32)

    @pytest.mark.parametrize("shape", [(), (3,)])
    def test_scaled_gradients_span_several_programs(self, shape, monkeypatch):
        monkeypatch.setattr(losses, "_sum_tile", lambda num_labels: (2, 32))
        generator = torch.Generator().manual_seed(0)
        by_row, by_table = torch.randn(90, 6, generator=generator), torch.randn(*shape, 7, 7, generator=generator)
        factors, lengths = torch.randn(shape, generator=generator), torch.tensor([70, 0, 20])
        offsets = torch.tensor([0, 70, 70, 90])
        actual = chain.scale_gradients(
            *(tensor.to(self.device) for tensor in (by_row, by_table, offsets, factors)), torch.float32
        )
        expected = (
            by_row * factors.expand(3).repeat_interleave(lengths)[:, None],
            (by_table * factors[..., None, None]).view(-1, 7, 7).sum(0),
        )
        torch.testing.assert_close(actual, expected, check_device=False)

    @pytest.mark.parametrize("kind", [tl.CRF, tl.MEMM])
    def test_models_train_and_decode_as_with_the_reference(self, kind):
        generator = torch.Generator().manual_seed(0)
        allowed = torch.ones(4, 4, dtype=torch.bool)
        allowed[0, 2] = False
        model = kind(3, constraints=allowed)
        torch.nn.init.normal_(model.transitions.weight, generator=generator)
        scores = torch.randn(2, 4, 3, generator=generator).to(self.device).requires_grad_()
        labels = torch.tensor([[1, -100, 2, 0], [0, 1, 1, 2]], device=self.device)
        mask = torch.tensor([[1, 1, 1, 1], [0, 1, 1, 0]], device=self.device)
        inputs = scores, model.to(self.device).transitions.weight

        def results(backend):
            with tl.use_backend(backend):
                losses = model.loss(scores, labels, mask, reduction="none")
                batched = torch.autograd.grad(
                    losses, inputs, torch.eye(2, device=self.device), retain_graph=True, is_grads_batched=True
                )
                values = losses.sum(), 3 * model.loss(scores, labels, mask), model(scores, mask).entropy().sum()
                return values, batched, [torch.autograd.grad(v, inputs) for v in values], model.decode(scores, mask)

        self.close(results("triton"), results("reference"), torch.float32)

    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
    def test_the_direct_route_equals_the_reference_in_every_kind_of_backward_pass(self, dtype, monkeypatch):
        crf, leaf, labels, mask = scenarios.problem(3, self.device, dtype, batch=3, length=4)
        inputs, labels[0, 1] = (leaf, crf.transitions.weight), -100

        def results(backend):
            with tl.use_backend(backend):
                # Time comes first in memory, and the mask holds integers.
                scores, gold, flags = (x.transpose(0, 1).contiguous().transpose(0, 1) for x in (leaf, labels, mask * 2))
                loss, best = crf.loss(scores, gold, flags, reduction="token_mean"), crf.decode(scores, flags)
                with torch.no_grad():
                    unmasked = crf.loss(scores, gold, reduction="sum")
            gradient, factors = functools.partial(torch.autograd.grad, inputs=inputs), loss.new_tensor([2.0, 3.0])
            kept = [gradient(loss * factor, retain_graph=True) for factor in factors]
            batched = gradient(loss, grad_outputs=factors, retain_graph=True, is_grads_batched=True)
            graphed = gradient(loss, create_graph=True)
            curved = gradient(graphed[1].square().sum(), retain_graph=True)
            return loss, best, unmasked, kept, batched, graphed, curved, gradient(loss * 5)

        expected = results("reference")
        monkeypatch.setattr(tl.Chain, "__init__", None)
        torch.testing.assert_close(results("triton"), expected)

    @pytest.mark.slow
    @pytest.mark.parametrize("shape", [(3,), (4, 3), (70,), (71, 70)])
    @pytest.mark.parametrize("function", FUNCTIONS)
    def test_the_check_on_first_use_passes(self, function, shape):
        self_check.compare(chain, function, torch.empty(0, *shape, device=self.device))
