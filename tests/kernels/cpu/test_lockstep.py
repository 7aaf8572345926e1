import math

import pytest
import torch

from tests.kernels.cpu.test_chain import sweep
from tests.oracle import random_case
from torchlinear.kernels import reference
from torchlinear.kernels.cpu import arrays, chain, planning, threads


@pytest.fixture
def calls(monkeypatch):
    """The kernels that ran, by module and name."""
    ran = []

    def note(kernel):
        ran.append(f"{kernel.__module__.rpartition('.')[2]}.{kernel.__name__}")

    def run_parts(kernel, *arguments):
        note(kernel)
        threads.run_parts(kernel, *arguments)

    def try_lockstep(way, *arguments):
        if chosen := planning.try_lockstep(way, *arguments):
            note(way.kernel)
        return chosen

    monkeypatch.setattr(arrays, "run_parts", run_parts)
    monkeypatch.setattr(arrays, "try_lockstep", try_lockstep)
    return ran


def sparse_case(kind, size, lengths, scale=3.0, order=1):
    case = random_case(1, lengths, size, order=order, masked=True, scale=scale)
    generator = torch.Generator().manual_seed(0)
    if kind == "blocks":  # a state may follow one that leaves open what it continues
        leaves, continues = torch.randint(8, (2, size + 1), generator=generator)
        legal = leaves[:, None] == continues
    else:
        legal = torch.rand(size + 1, size + 1, generator=generator) < {"random": 0.15, "all": 1}[kind]
    legal[0, 0] = legal[0, -1] = legal[-1, 0] = True
    case.transitions[..., ~legal] = -math.inf
    case.labels = reference.viterbi(case.scores * 0.7, case.transitions, case.offsets, case.mask, case.length)[0]
    return case


LENGTHS = [70, 0, 1, 33, 32, 65, 2, *range(3, 33)]


@pytest.mark.parametrize(
    ("kind", "order", "size"), [("blocks", 1, 41), ("random", 1, 38), ("all", 1, 7), ("all", 2, 5)]
)
@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize("parts", [1, 3])
def test_groups_equal_the_reference(kind, order, size, reduction, parts, lockstep, calls, monkeypatch):
    monkeypatch.setattr(threads, "_SMALLEST_PART", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: parts)
    case = sparse_case(kind, size, LENGTHS, order=order)
    expected = sweep(reference, case, torch.float64, reduction=reduction)
    torch.testing.assert_close(sweep(chain, case, torch.float32, reduction=reduction), expected, atol=2e-5, rtol=2e-5)
    assert calls == ["lockstep_loss.sweep"]


@pytest.mark.parametrize("kind", ["blocks", "random"])
def test_few_legal_transitions_choose_lockstep_and_change_no_answer(kind, calls):
    case = sparse_case(kind, 100, [20] * 16)
    inputs = case.scores.float(), case.transitions.float(), case.offsets, case.mask, case.length
    together = chain.viterbi(*inputs)
    log_z, marginals = map(torch.from_numpy, arrays.marginals(chain._batch(*inputs[:4])))
    assert calls == ["lockstep_paths.decode", "lockstep_loss.sweep"]
    first = inputs[0][:20], inputs[1], case.offsets[:2], case.mask[:20], 20
    torch.testing.assert_close(chain.viterbi(*first), (together[0][:20], together[1][:1]), atol=0, rtol=0)
    assert calls[-1] == "viterbi.decode"
    torch.testing.assert_close(together, reference.viterbi(*inputs))
    expected = reference.forward_backward(*inputs[:4], None, None, 20, "none", True)
    torch.testing.assert_close((log_z, marginals), expected[:2])


def test_what_underflows_in_float32_is_redone_in_float64_and_only_then_in_log_space(lockstep, calls):
    for scale, kernels in (
        (20.0, ["lockstep_loss.sweep"] * 2),
        (1000.0, ["lockstep_loss.sweep"] * 2 + ["log_space.sweep"]),
    ):
        case = sparse_case("random", 60, [12] * 48, scale)
        calls.clear()
        actual = sweep(chain, case, torch.float32, reduction="sum")
        assert calls == kernels
        torch.testing.assert_close(actual, sweep(reference, case, torch.float64, reduction="sum"), atol=1e-4, rtol=1e-4)


def test_the_same_uniforms_give_the_same_samples_as_the_reference(lockstep, calls):
    case = sparse_case("random", 38, LENGTHS)
    uniforms = torch.rand(3, len(case.scores), generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    inputs = case.scores, case.transitions, case.offsets, case.mask, case.length, uniforms
    assert chain.sample(*inputs).equal(reference.sample(*inputs)) and calls == ["lockstep_paths.draw"]


@pytest.mark.parametrize(("order", "paired"), [(1, False), (1, True), (2, False), (2, True)])
@pytest.mark.parametrize("scale", [3.0, 300.0])
def test_log_z_from_the_messages_equals_the_reference(order, paired, scale):
    case = random_case(0, [5, 0, 1, 40, 2], 4, order=order, paired=paired, forbidden=0.1, scale=scale)
    case.scores[-1] = -math.inf
    expected = sweep(reference, case, torch.float64, labelled=False)[0]
    actual = arrays.log_sums(case.scores.numpy(), case.transitions.numpy(), case.offsets.numpy())
    torch.testing.assert_close(torch.from_numpy(actual), expected, atol=1e-10, rtol=1e-12)
