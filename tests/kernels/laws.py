"""The laws that every back end obeys. A test class inherits them and names its back end."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.oracle import Case, all_paths, cases, gradient, index_of, log_sum, random_case
from torchlinear.kernels import reference

TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-4}


def expected_sweep(case, labelled, reduction):
    """What forward_backward must return, by enumeration and autograd."""
    inputs = [case.scores.clone().requires_grad_(), case.transitions.clone().requires_grad_()]
    sequences = case.rows(labelled)
    counts = torch.tensor([len(rows) for rows in sequences])
    factors = torch.ones(len(sequences)).double() if case.weights is None else case.weights
    if reduction in ("mean", "token_mean"):
        factors = factors / (float((factors * (counts > 0 if reduction == "mean" else counts)).sum()) or 1)
    values, by_row, by_sequence = [], [], []
    for rows, factor in zip(sequences, factors):
        paths, totals = all_paths(inputs[0][rows], inputs[1])
        value = log_sum(totals)
        if labelled:
            gold = totals[index_of(paths, case.labels[rows])]
            value = value - gold if gold > -math.inf else -gold
        value = factor * value if factor else torch.zeros(()).double()
        gradients = gradient(value if value.isfinite() else value.detach(), inputs)
        values.append(value.detach())
        by_row.append(gradients[0])
        by_sequence.append(gradients[1])
    if reduction == "none":
        return torch.stack(values), sum(by_row), torch.stack(by_sequence)
    return sum(values), sum(by_row), sum(by_sequence)


class Laws:
    """Forward-backward and Viterbi."""

    backend = None
    device = "cpu"
    dtypes = (torch.float64, torch.float32)
    orders = (1, 2)
    examples = 80
    long_length = 20_000
    widths = (1, 7, 8, 9, 16, 17, 33, 45, 70, 130)

    def for_all(self, check, *strategies, **options):
        run = given(st.tuples(cases(self.orders, **options), st.sampled_from(self.dtypes), *strategies))
        settings(max_examples=self.examples)(run(lambda drawn: check(*drawn)))()

    def put(self, tensor, dtype):
        return None if tensor is None else tensor.to(self.device, dtype if tensor.is_floating_point() else None)

    def inputs(self, case, dtype):
        return [self.put(tensor, dtype) for tensor in (case.scores, case.transitions, case.offsets, case.mask)]

    def sweep(self, case, dtype, labelled=False, reduction="none", gradients=True):
        labels, weights = self.put(case.labels if labelled else None, dtype), self.put(case.weights, dtype)
        results = self.backend.forward_backward(
            *self.inputs(case, dtype), labels, weights, case.length, reduction, gradients
        )
        assert all(result.dtype == dtype for result in results)
        return [result.cpu().double() for result in results]

    def viterbi(self, case, dtype):
        labels, best = self.backend.viterbi(*self.inputs(case, dtype), case.length)
        assert (labels.dtype, best.dtype) == (torch.long, dtype)
        return labels.cpu(), best.cpu().double()

    @staticmethod
    def close(actual, expected, dtype):
        torch.testing.assert_close(actual, expected, atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype])

    def test_values_and_gradients_equal_enumeration(self):
        def check(case, dtype, labelled, reduction):
            expected = expected_sweep(case, labelled, reduction)
            self.close(self.sweep(case, dtype, labelled, reduction), list(expected), dtype)
            value, *unasked = self.sweep(case, dtype, labelled, reduction, gradients=False)
            self.close(value, expected[0], dtype)
            assert [tensor.shape for tensor in unasked] == [(0,), (0,)]

        self.for_all(check, st.booleans(), st.sampled_from(["none", "sum", "mean", "token_mean"]))

    def test_viterbi_equals_enumeration(self):
        def check(case, dtype):
            labels, best = self.viterbi(case, dtype)
            expected = torch.full_like(labels, -100)
            for rows, score in zip(case.rows(), best):
                paths, totals = all_paths(case.scores[rows], case.transitions)
                self.close(score, totals.max(), dtype)
                if totals.max() > -math.inf:
                    expected[rows] = paths[totals.argmax()]
            assert labels.tolist() == expected.tolist()

        self.for_all(check)

    def test_ties_go_to_the_lowest_label_from_the_end(self):
        for order in self.orders:
            case = random_case(0, [4], 3, order=order, scale=0.0)
            case.transitions[..., [0, 1, 2], [0, 1, 2]] = -1.0
            assert self.viterbi(case, torch.float32)[0].tolist() == [1, 0, 1, 0]

    def test_many_labels_equal_the_float64_reference(self):
        for width in self.widths:
            case = random_case(width, [9, 0, 1, 6], width, masked=True, forbidden=0.02, scale=3.0)
            arguments = case.scores, case.transitions, case.offsets, case.mask
            expected = reference.forward_backward(*arguments, case.labels, case.weights, case.length, "mean", True)
            self.close(self.sweep(case, torch.float32, True, "mean"), list(expected), torch.float32)
            assert self.viterbi(case, torch.float32)[0].equal(reference.viterbi(*arguments, case.length)[0])

    def test_float32_marginals_hold_at_great_length(self):
        case = random_case(0, [self.long_length], 5, scale=3.0)
        emissions, table = case.scores.exp().numpy(), case.transitions.exp().numpy()
        forward, backward = emissions.copy(), emissions * 0 + table[:5, 5]
        forward[0] *= table[5, :5]
        for step in range(1, self.long_length):
            forward[step] *= forward[step - 1] @ table[:5, :5] / forward[step - 1].sum()
            backward[-step - 1] = table[:5, :5] @ (backward[-step] * emissions[-step])
            backward[-step - 1] /= backward[-step - 1].sum()
        expected = torch.from_numpy(forward * backward)
        value, marginals, _ = self.sweep(case, torch.float32)
        assert (marginals - expected / expected.sum(1, keepdim=True)).abs().max() < 1e-5
        log_z = torch.from_numpy(forward[:-1].sum(1)).log().sum() + math.log(forward[-1] @ table[:5, 5])
        assert float(value) == pytest.approx(float(log_z), rel=1e-6)

    @pytest.mark.parametrize("size", [60.0, 120.0, 1000.0])
    def test_a_path_that_underflows_in_scaled_products_still_counts(self, size):
        # Label 1 starts far behind and ends far ahead, and no path may change label.
        for order in self.orders:
            transitions = torch.zeros([3] * (order + 1)).double()
            transitions[..., 0, 1] = transitions[..., 1, 0] = -math.inf
            scores = torch.tensor([[size, 0], [0, size], [0, size]]).double()
            case = Case(scores, transitions, torch.tensor([0, 3]), None, torch.zeros(3).long(), None)
            for dtype in self.dtypes:
                assert float(self.sweep(case, dtype)[0]) == pytest.approx(2 * size)
                self.close(self.sweep(case, dtype, True), list(expected_sweep(case, True, "none")), dtype)

    def test_the_loss_of_a_sure_path_is_tiny_and_not_negative(self):
        case = random_case(0, [200, 150], 4)
        case.scores[torch.arange(350), case.labels] += 80
        values = self.sweep(case, torch.float32, True)[0]
        assert ((values >= 0) & (values < 1e-3)).all()

    @pytest.mark.parametrize("poison", [math.nan, math.inf])
    def test_a_bad_score_spoils_its_own_sequence_only(self, poison):
        case = random_case(0, [4, 3], 3)
        clean = self.sweep(case, torch.float32)[0]
        case.scores[1, 2] = poison
        values, (labels, best) = self.sweep(case, torch.float32)[0], self.viterbi(case, torch.float32)
        assert values[0].isnan() and best[0].isnan() and (labels[:4] == -100).all()
        assert values[1] == clean[1] and (labels[4:] >= 0).all()

    def answers(self, case):
        """The answers that a constant added to a token's scores must not change."""
        losses, marginals = self.sweep(case, torch.float32, True), self.sweep(case, torch.float32)[1:]
        return [*losses, *marginals, self.viterbi(case, torch.float32)[0]]

    @pytest.mark.parametrize("paired", [False, True])
    @pytest.mark.parametrize("constant", [-1e9, torch.finfo(torch.float32).min])
    def test_a_constant_on_all_of_a_tokens_scores_changes_no_answer(self, constant, paired):
        for order in self.orders:
            case, tokens = random_case(0, [6, 3], 3, order=order, paired=paired), [0, 3, 8]
            case.scores[tokens] = 0
            expected = self.answers(case)
            case.scores[tokens[: 3 if constant == -1e9 else 1]] = constant  # the best score must stay finite
            self.close(self.answers(case), expected, torch.float32)

    @pytest.mark.parametrize("lengths", [[], [0, 0]])
    def test_no_rows_give_zero(self, lengths):
        case = random_case(0, lengths, 3)
        value, by_row, by_table = self.sweep(case, torch.float32, True, "mean")
        assert value == 0 and by_row.shape == (0, 3) and by_table.equal(torch.zeros(4, 4).double())
        labels, best = self.viterbi(case, torch.float32)
        assert labels.shape == (0,) and best.tolist() == [0.0] * len(lengths)


class InferenceLaws(Laws):
    """Also top-k, sampling and Hessian products."""

    def answers(self, case):
        inputs, generator = (*self.inputs(case, torch.float32), case.length), torch.Generator().manual_seed(0)
        shapes = case.scores.shape, (len(case.rows()), *case.transitions.shape)
        directions = [torch.randn(shape, generator=generator).to(self.device) for shape in shapes]
        uniforms = torch.rand(5, len(case.scores), generator=generator, dtype=torch.float64).to(self.device)
        searches = self.backend.topk(*inputs, 3)[0], self.backend.sample(*inputs, uniforms)
        return [*super().answers(case), *searches, *self.backend.hessian_product(*inputs, *directions)]

    @pytest.mark.parametrize("label", [-1, 3, 2**40])
    def test_a_label_out_of_range_gives_nan(self, label):
        case = random_case(0, [2, 2], 3)
        case.labels[1] = label
        assert self.sweep(case, torch.float32, True)[0].isnan().tolist() == [True, False]

    def test_topk_equals_enumeration(self):
        def check(case, dtype, k):
            found, scores = (tensor.cpu() for tensor in self.backend.topk(*self.inputs(case, dtype), case.length, k))
            written = torch.zeros_like(found, dtype=torch.bool)
            for rows, best in zip(case.rows(), scores.double()):
                paths, totals = all_paths(case.scores[rows], case.transitions)
                self.close(best, torch.cat([totals, torch.full((k,), -math.inf)]).topk(k).values, dtype)
                count = int(best.isfinite().sum())
                indices = [index_of(paths, path) for path in found[:count, rows]]
                assert len(set(indices)) == count
                self.close(totals[indices], best[:count], dtype)
                written[:count, rows] = True
            assert (found[~written] == -100).all()

        self.for_all(check, st.sampled_from([1, 2, 7]))

    def test_samples_follow_the_distribution(self):
        def check(case, dtype):
            uniforms = torch.rand(
                4000, len(case.scores), generator=torch.Generator().manual_seed(0), dtype=torch.float64
            )
            drawn = self.backend.sample(*self.inputs(case, dtype), case.length, uniforms.to(self.device)).cpu()
            for rows in case.rows():
                _, totals = all_paths(case.scores[rows], case.transitions)
                if totals.max() > -math.inf:
                    index = (drawn[:, rows] * case.scores.shape[-1] ** torch.arange(len(rows)).flip(0)).sum(1)
                    share = index.bincount(minlength=len(totals)) / 4000
                    assert (share - totals.softmax(0)).abs().max() < 0.04  # five standard errors
                    assert totals[index].isfinite().all()
                    drawn[:, rows] = -100
            assert (drawn == -100).all()

        self.for_all(check, scales=(1.5,))

    def test_hessian_product_equals_autograd_through_enumeration(self):
        def check(case, dtype):
            along = torch.randn(case.scores.shape, generator=torch.Generator().manual_seed(0)).double()
            across = torch.randn(len(case.rows()), *case.transitions.shape, generator=torch.Generator().manual_seed(1))
            inputs = [case.scores.clone().requires_grad_(), case.transitions.clone().requires_grad_()]
            products = []
            for rows, direction in zip(case.rows(), across):
                value = log_sum(all_paths(inputs[0][rows], inputs[1])[1])
                first = gradient(value if value.isfinite() else value.detach(), inputs, create_graph=True)
                products.append(gradient((first[0] * along).sum() + (first[1] * direction).sum(), inputs))
            actual = self.backend.hessian_product(
                *self.inputs(case, dtype), case.length, self.put(along, dtype), self.put(across, dtype)
            )
            expected = [sum(product[0] for product in products), torch.stack([product[1] for product in products])]
            self.close([tensor.cpu().double() for tensor in actual], expected, dtype)

        self.for_all(check)
