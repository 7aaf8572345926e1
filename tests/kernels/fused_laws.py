"""The laws of the operations that a back end may fuse: a MEMM's loss and scores, and partial labels."""

import math

import pytest
import torch
from hypothesis import strategies as st

from tests.oracle import all_paths, gradient, index_of, log_sum, random_case

REDUCTIONS = st.sampled_from(["none", "sum", "mean", "token_mean"])


def local_log_prob(scores, transitions, path):
    """One path's log-probability under a softmax at each token."""
    size, order = scores.shape[-1], transitions.dim() - 1
    history, total = [size] * order, torch.zeros(()).double()
    may_stop = (transitions[..., :-1, -1] > -math.inf).reshape(-1, size).any(0)
    for step, label in enumerate(path):
        logits = (scores[step, history[-1]] if scores.dim() == 3 else scores[step]) + transitions[(*history,)][:-1]
        logits = logits.masked_fill(~may_stop, -math.inf) if step == len(path) - 1 else logits
        if logits[label] == -math.inf:
            return torch.tensor(-math.inf).double()
        history, total = [*history[1:], label], total + logits[label] - log_sum(logits)
    return total


def expected_loss(case, labelled, reduction, loss_of):
    """The value and gradients of a fused loss, from `loss_of(scores, transitions, rows)` for one sequence."""
    inputs = [case.scores.clone().requires_grad_(), case.transitions.clone().requires_grad_()]
    sequences = case.rows(labelled)
    counts = torch.tensor([len(rows) for rows in sequences])
    factors = torch.ones(len(sequences)).double() if case.weights is None else case.weights
    if reduction in ("mean", "token_mean"):
        factors = factors / (float((factors * (counts > 0 if reduction == "mean" else counts)).sum()) or 1)
    results = []
    for rows, factor in zip(sequences, factors):
        value = factor * loss_of(inputs[0][rows], inputs[1], rows) if factor and len(rows) else torch.zeros(()).double()
        results.append([value.detach(), *gradient(value if value.isfinite() else value.detach(), inputs)])
    values, by_row, by_table = (torch.stack(parts) for parts in zip(*results))
    return [values, by_row.sum(0), by_table] if reduction == "none" else [values.sum(), by_row.sum(0), by_table.sum(0)]


def random_allowed(case):
    shape = len(case.scores), case.scores.shape[-1]
    return torch.rand(shape, generator=torch.Generator().manual_seed(0)) < 0.7


class FusedLaws:
    """Inherit this beside `Laws`. An input that the back end leaves to the definition is passed over."""

    def fused_loss(self, name, case, dtype, targets, reduction, gradients=True):
        options = self.put(targets, dtype), self.put(case.weights, dtype), case.length, reduction, gradients
        results = getattr(self.backend, name)(*self.inputs(case, dtype), *options)
        return results and [result.cpu().double() for result in results]

    def check_loss(self, name, case, dtype, targets, reduction, expected):
        if (results := self.fused_loss(name, case, dtype, targets, reduction)) is not None:
            self.close(results, expected, dtype)
            self.close(self.fused_loss(name, case, dtype, targets, reduction, False)[0], expected[0], dtype)

    def test_the_local_loss_equals_a_softmax_at_each_token(self):
        def check(case, dtype, reduction):
            def loss_of(scores, transitions, rows):
                return -local_log_prob(scores, transitions, case.labels[rows].tolist())

            expected = expected_loss(case, True, reduction, loss_of)
            self.check_loss("local_loss", case, dtype, case.labels, reduction, expected)

        self.for_all(check, REDUCTIONS)

    def test_the_partial_loss_equals_enumeration(self):
        def check(case, dtype, reduction):
            def loss_of(scores, transitions, rows):
                paths, totals = all_paths(scores, transitions)
                log_part = log_sum(totals[allowed[rows][torch.arange(len(rows)), paths].all(1)])
                return log_sum(totals) - log_part if log_part > -math.inf else -log_part

            allowed = random_allowed(case)
            expected = expected_loss(case, False, reduction, loss_of)
            self.check_loss("partial_loss", case, dtype, allowed, reduction, expected)

        self.for_all(check, REDUCTIONS)

    def test_local_scores_give_each_path_its_log_probability(self):
        def check(case, dtype):
            case.transitions[..., -1].masked_fill_(case.transitions[..., -1] > -math.inf, 0)
            scores = self.backend.local_scores(*self.inputs(case, dtype), case.length)
            for rows in case.rows() if scores is not None else ():
                paths, totals = all_paths(scores.cpu()[rows], case.transitions)
                plain = all_paths(case.scores[rows], case.transitions)[1]
                assert totals.isfinite().equal(plain.isfinite())
                for path in paths[plain.isfinite()][::7]:
                    expected = local_log_prob(case.scores[rows], case.transitions, path.tolist())
                    self.close(totals[index_of(paths, path)], expected, dtype)

        self.for_all(check)

    @pytest.mark.parametrize("paired", [False, True])
    def test_fused_results_ignore_a_constant_on_a_token_and_never_lose_nan(self, paired):
        case = random_case(0, [4, 3], 3, paired=paired)

        def results(value, entries):
            case.scores[entries] = value
            scores = self.backend.local_scores(*self.inputs(case, torch.float32), case.length)
            targets = {"local_loss": case.labels, "partial_loss": random_allowed(case) | (torch.arange(3) == 1)}
            losses = [self.fused_loss(name, case, torch.float32, targets[name], "none") for name in targets]
            return [result for result in (*losses, None if scores is None else [scores.cpu()]) if result is not None]

        tokens = [0, 2, 3, 5]
        self.close(results(-1e9, tokens), results(0.0, tokens), torch.float32)
        for poison in (math.nan, math.inf):
            for first, *_ in results(poison, (1, ..., 2)):
                assert first[: 1 if first.dim() == 1 else 4].isnan().any() and not first[-1].isnan().any()
