"""What only a real card can show: races, device asserts, streams, graph capture and 64-bit offsets."""

import subprocess
import sys

import pytest
import torch

if not torch.cuda.is_available():
    pytest.skip("needs an NVIDIA GPU", allow_module_level=True)

import torchlinear as tl
from tests.kernels.cuda import scenarios
from tests.kernels.cuda.checks import Scanned, TritonLaws
from tests.kernels.laws import Laws
from torchlinear.kernels import reference


class TestTritonOnCard(TritonLaws):
    device = "cuda"


class TestScannedOnCard(Scanned):
    device = "cuda"


class TestReferenceOnCard(Laws):
    backend = reference
    device = "cuda"
    examples = 20
    long_length = 1000


@pytest.mark.parametrize("num_labels", [9, 17, 64, 256])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_large_batch_repeats_exactly_and_equals_float64(num_labels, dtype):
    crf, scores, labels, mask = scenarios.problem(num_labels, "cuda", dtype, batch=64, length=100)
    assert crf(scores, mask).backend == "triton"
    first = scenarios.step(crf, scores, labels, mask)
    for _ in range(20):
        torch.testing.assert_close(scenarios.step(crf, scores, labels, mask), first, atol=0, rtol=0)
    exact = scenarios.step(crf.double(), scores.detach().double().requires_grad_(), labels, mask)
    torch.testing.assert_close(first, exact, atol=1e-4, rtol=1e-4, check_dtype=False)


def test_one_long_sequence_equals_float64():
    crf, scores, labels, mask = scenarios.problem(9, "cuda", batch=1, length=100_000)
    actual = scenarios.step(crf, scores, labels, mask, "token_mean")
    exact = scores.detach().cpu().double().requires_grad_(), labels.cpu(), mask.cpu(), "token_mean"
    expected = scenarios.step(crf.cpu().double(), *exact)
    torch.testing.assert_close(actual, expected, atol=1e-6, rtol=1e-4, check_dtype=False, check_device=False)


@pytest.mark.parametrize("kind", [tl.CRF, tl.MEMM])
def test_a_step_never_waits_and_can_be_captured_in_a_graph(kind):
    problem = scenarios.problem(9, "cuda", kind=kind)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        scenarios.step(*problem)
        torch.cuda.set_sync_debug_mode("error")
        try:
            scenarios.step(*problem)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = scenarios.step(*problem)
    problem[1].detach().normal_()
    graph.replay()
    torch.testing.assert_close(captured, scenarios.step(*problem))


def test_streams_that_do_not_wait_for_each_other_get_the_same_results():
    problem = scenarios.problem(9, "cuda", batch=5, length=33)
    scenarios.step(*scenarios.problem(9, "cuda"))  # the check on first use, at another size
    torch.cuda.synchronize()
    results = []
    for delay in (10**8, 0):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(delay)
            results.append(problem[0].decode(problem[1], problem[3]))
    torch.cuda.synchronize()
    assert results[0].equal(results[1])


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_need_not_be_on_the_current_device():
    first, second = (scenarios.step(*scenarios.problem(9, device)) for device in ("cuda:0", "cuda:1"))
    torch.testing.assert_close(first, second, check_device=False)
    assert torch.cuda.current_device() == 0


def test_a_bad_label_raises_a_device_side_assert():
    # The assert ruins the CUDA context, so it needs a process of its own.
    code = (
        "import torch, torchlinear as tl\n"
        "labels = torch.tensor([[0, 3]], device='cuda')\n"
        "tl.CRF(3).cuda().loss(torch.zeros(1, 2, 3, device='cuda'), labels).item()"
    )
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=scenarios.ROOT)
    assert run.returncode and "label is out of range" in run.stdout + run.stderr


def test_rows_beyond_two_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 40 * 2**30:
        pytest.skip("needs 40 GB of free GPU memory")
    crf, scores, labels, mask = scenarios.problem(16, "cuda", torch.float16, batch=1, length=512)
    copies = 2**31 // scores.numel() + 1
    many = scores.detach().repeat(copies, 1, 1).requires_grad_(), labels.repeat(copies, 1), mask.repeat(copies, 1)
    _, gradient, _, best = scenarios.step(crf, *many, reduction="sum")
    _, expected, _, expected_best = scenarios.step(crf, scores, labels, mask, reduction="sum")
    assert gradient[-1:].equal(expected) and best[-1:].equal(expected_best)


def test_a_feature_tagger_trains_on_the_card():
    on_card, on_host = scenarios.train_tagger("cuda"), scenarios.train_tagger("cpu")
    assert on_card.result.objective == pytest.approx(on_host.result.objective, rel=1e-3)
