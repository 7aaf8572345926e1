"""The time that the host spends on a GPU call, with the launches stubbed out.

Run as a script, this is a worker: it takes the torchlinear on its path, makes CPU tensors pass for CUDA ones, and
times a batch of calls for each line that it reads. All of torchlinear, autograd and Triton's Python runs; the CPU's
allocator stands in for CUDA's, and the driver does nothing.
"""

import contextlib
import os
import statistics
import subprocess
import sys
import time
import types
from pathlib import Path

TASKS = ("loss + backward", "decode")
CALLS = 100


def host_microseconds(checkouts: list[Path], rounds: int = 40) -> list[dict[str, float]]:
    """Each checkout's median processor time a call, at B=32, T=128, K=9. They take turns."""
    with contextlib.ExitStack() as stack:
        workers = [
            stack.enter_context(
                subprocess.Popen(
                    [sys.executable, __file__],
                    env=os.environ | {"PYTHONPATH": str(checkout)},
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                )
            )
            for checkout in checkouts
        ]
        samples = [{task: [] for task in TASKS} for _ in workers]
        for _ in range(rounds):
            for task in TASKS:
                for worker, found in zip(workers, samples):
                    print(task, file=worker.stdin, flush=True)
                    found[task].append(float(worker.stdout.readline()))
    return [{task: statistics.median(times) for task, times in found.items()} for found in samples]


def pretend_to_have_a_card() -> list[int]:
    """Returns a list whose one number counts the launches."""
    import torch
    import triton
    from triton.backends.nvidia.driver import CudaLauncher
    from triton.compiler import CompiledKernel

    from torchlinear.kernels.cuda import self_check

    launches = [0]

    class Launcher(CudaLauncher):
        def __init__(self) -> None:
            self.global_scratch_size = self.global_scratch_align = self.profile_scratch_size = 0
            self.profile_scratch_align = self.launch_cooperative_grid = self.launch_pdl = self.gsan_enabled = 0
            self.arg_annotations = self.kernel_signature = None

        def launch(self, *arguments: object) -> None:
            launches[0] += 1

    def compile_nothing(source: object, **options: object) -> CompiledKernel:
        binary = object.__new__(CompiledKernel)
        binary._module_pid, binary.module, binary.function, binary.packed_metadata = None, 1, 0, ()
        binary._run, binary.src, binary.name = Launcher(), source, ""
        return binary

    triton.compile, self_check.compare = compile_nothing, lambda *arguments: None
    triton.runtime.driver.set_active(types.SimpleNamespace(get_current_device=int, get_current_stream=int))
    torch.Tensor.is_cuda, torch.Tensor.is_cpu = True, False
    torch.cuda._exchange_device = torch.cuda._maybe_exchange_device = torch._C._cuda_getCurrentRawStream = int
    torch.cuda._get_device_index, torch.cuda.is_current_stream_capturing = lambda *_, **__: 0, bool
    return launches


def work() -> None:
    import torch

    import torchlinear as tl

    launches = pretend_to_have_a_card()
    crf, scores = tl.CRF(9), torch.zeros(32, 128, 9, requires_grad=True)
    labels, mask = torch.zeros(32, 128, dtype=torch.long), torch.ones(32, 128, dtype=torch.bool)

    def train() -> None:
        scores.grad = crf.transitions.weight.grad = None
        crf.loss(scores, labels, mask).backward()

    calls = dict(zip(TASKS, (train, lambda: crf.decode(scores, mask))))
    for line in sys.stdin:
        call, launches[0] = calls[line.strip()], 0
        call()
        start = time.process_time()
        for _ in range(CALLS):
            call()
        seconds = time.process_time() - start
        if launches[0] < CALLS:
            raise SystemExit("the calls did not reach the Triton kernels")
        print(1e6 * seconds / CALLS, flush=True)


if __name__ == "__main__":
    work()
