"""Every variant compiles for A100 and H100 cards. That needs no driver."""

import functools
import itertools
import re
import subprocess
from unittest import mock

import pytest
import torch

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402

from benchmarks import gpu_counts  # noqa: E402
from torchlinear.kernels.cuda import chain, launch, plan  # noqa: E402


def launches(num_labels, paired=False, dtype=torch.float32, batch=1, length=2000, optional=True, reduction="mean"):
    """Call every entry point on meta tensors, and return the arguments of each kernel variant that was launched."""
    found = {}

    def record(kernel, grid, *arguments, constants, warps):
        found[kernel, arguments[0].dtype, constants, warps] = arguments

    empty = functools.partial(torch.empty, device="meta")
    rows = batch * length
    scores = empty((rows, num_labels + 1, num_labels) if paired else (rows, num_labels), dtype=dtype)
    transitions, offsets = empty(num_labels + 1, num_labels + 1), empty(batch + 1, dtype=torch.long)
    given = empty(rows, dtype=torch.bool), empty(rows, dtype=torch.long), empty(batch)
    mask, labels, weights = given if optional else (None, None, None)
    inputs = scores, transitions, offsets, mask
    with mock.patch.object(launch.Kernel, "__call__", record):
        for gradients in (False, True):
            chain.local_loss(*inputs, given[1], weights, length, reduction, gradients)
            chain.partial_loss(
                *inputs, empty(rows, num_labels, dtype=torch.bool), weights, length, reduction, gradients
            )
            value, by_row, by_table = chain.forward_backward(*inputs, labels, weights, length, reduction, gradients)
        chain.scale_gradients(by_row, by_table, offsets, value, dtype)
        chain.viterbi(*inputs, length), chain.local_scores(*inputs, length), chain.topk(*inputs, length, batch)
        chain.sample(*inputs, length, empty(batch, rows))
        chain.hessian_product(*inputs, length, by_row, empty(batch, *transitions.shape))
        messages = chain.messages(*inputs, length, optional)
        chain.messages_backward(*inputs, length, optional, messages, messages)
        if not paired:
            table = empty(num_labels + 1, num_labels)
            result = chain.log_matmul(scores, table)
            chain.log_matmul_backward(scores, table, result, result)
    return found


@functools.cache
def compiled(capability, kernel, *variant):
    return kernel.compile(*variant, GPUTarget("cuda", capability, 32))


def variants():
    """All but the smallest are slow to compile."""
    for tiling, paired, capability in itertools.product(plan.SWEEPS, [False, True], [90, 80]):
        quick = (tiling.block, paired, capability) == (16, False, 90)
        yield pytest.param(tiling.block, paired, capability, marks=pytest.mark.heavy if quick else pytest.mark.slow)


@pytest.mark.parametrize(("num_labels", "paired", "capability"), list(variants()))
def test_each_variant_compiles_and_up_to_64_labels_no_step_spills(num_labels, paired, capability, tmp_path):
    dtypes = plan.DTYPES if (num_labels, capability) != (16, 90) or paired else plan.DTYPES[:1]
    for variant in {variant for dtype in dtypes for variant in launches(num_labels, paired, dtype)}:
        binary = compiled(capability, *variant)
        assert binary.metadata.shared <= 64 * 1024  # what every card that Triton supports can give a program
        assert ("__assertfail" in binary.asm["ptx"]) == (binary.name == "list_sequences")
        # An atomic addition would not repeat, and a load through the read-only cache could miss a program's own stores.
        assert not re.search(r"\b(atom|red)\.|ld\.global\.nc", binary.asm["ptx"])
        if num_labels <= 64 and binary.name.endswith("_chunks"):
            (tmp_path / "kernel.cubin").write_bytes(binary.asm["cubin"])
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", tmp_path / "kernel.cubin"]
            usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
            if not re.search(r"STACK:0 .*LOCAL:0", usage):  # a value that is put aside once costs nothing
                assert not re.search(r"\b(STL|LDL)", str(gpu_counts.loops(binary))), f"{binary.name}: {usage}"


@pytest.mark.heavy
@pytest.mark.parametrize("num_labels", [9, *(pytest.param(size, marks=pytest.mark.slow) for size in (17, 45))])
def test_a_step_sums_within_threads_and_paired_scores_cost_little_more(num_labels):
    """The compiler chooses the layout. If it lays the sum along a warp's lanes, each column takes ten shuffles."""
    plain, paired = (gpu_counts.sweep_steps(num_labels, paired) for paired in (False, True))
    assert all(step.shuffles <= 20 for step in (*plain, *paired))
    assert plain[0].instructions < plain[1].instructions
    assert all(more.instructions <= 1.5 * less.instructions for less, more in zip(plain, paired, strict=True))


def test_no_size_or_option_needs_another_variant():
    usual = launches(9).keys()
    for num_labels, batch, length in [(1, 1, 1), (16, 16, 4096), (9, 2**20, 2**10)]:
        for optional, reduction in itertools.product([False, True], ["none", "token_mean"]):
            found = launches(num_labels, batch=batch, length=length, optional=optional, reduction=reduction)
            assert found.keys() <= usual
            for (kernel, *_), arguments in found.items():
                for parameter, argument in zip(kernel.function.params, arguments):
                    assert parameter.annotation != "i32" or (type(argument) is int and argument < 2**31)


def test_a_binary_is_compiled_once_for_each_device_and_launched_there(monkeypatch):
    kernel, current, started = launch.Kernel(chain.multiply_logs.function.fn), [0], []

    def exchange(device):
        previous, current[0] = current[0], device
        return previous

    def compile_here(*variant):
        def run(*arguments, built=current[0]):
            started.append((built, current[0], *arguments[:9], *arguments[10:]))

        return mock.Mock(run=run, function="code", packed_metadata="sizes")

    monkeypatch.setattr(torch.cuda, "_exchange_device", exchange)
    monkeypatch.setattr(torch.cuda, "_maybe_exchange_device", exchange)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: f"stream {device}", raising=False)
    monkeypatch.setattr(kernel, "compile", mock.Mock(side_effect=compile_here))
    calls = [(0, 1), (1, 16), (0, 2**40)]
    for index, length in calls:
        scores = mock.Mock(get_device=lambda index=index: index, dtype=torch.float32, is_meta=False)
        kernel((2, 3), scores, length, constants=(32,), warps=4)
        assert current == [0]
    assert kernel.compile.call_count == 2
    assert started == [(at, at, 2, 3, 1, f"stream {at}", "code", "sizes", None, None, None, n, 32) for at, n in calls]


def test_the_parts_of_a_workspace_are_aligned_and_apart():
    sizes = 3, 0, 1, 4, 5
    memory, *parts = launch.workspace(torch.empty(0), *sizes)
    spans = [(part, part + 4 * size) for part, size in zip(parts, sizes) if size]
    edges = [memory.data_ptr(), *itertools.chain(*spans), memory.data_ptr() + memory.nbytes]
    assert edges == sorted(edges) and parts[1] == launch.ABSENT and all(part % 8 == 0 for part in parts)
