"""What can be counted with no card: launches, sequential steps, and the machine code of each sweep."""

import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from triton.backends.compiler import GPUTarget

import torchlinear as tl
from benchmarks import gpu_host
from tests.kernels.cuda import scenarios
from tests.kernels.cuda.watch import watching
from torchlinear.kernels.cuda.reduction import ROWS

ROOT = Path(__file__).parents[1]


class Step(NamedTuple):
    """What each thread runs in one turn of a loop."""

    instructions: int
    shuffles: int
    barriers: int

    def __str__(self) -> str:
        return " / ".join(map(str, self))


def kernel_calls(
    question: str, num_labels: int, length: int = 128, batch: int = 32, kind: type = tl.CRF, paired: bool = False
) -> tuple[list[str], list[tuple[Any, ...]]]:
    """The names of all that a question launches, and the full calls of its Triton kernels."""
    shape = (batch, length, num_labels + 1, num_labels) if paired else (batch, length, num_labels)
    scores = torch.empty(shape, device="meta", requires_grad=True)
    labels, mask = (torch.empty(batch, length, dtype=dtype, device="meta") for dtype in (torch.long, torch.bool))
    model, calls = scenarios.on_meta(kind, num_labels=num_labels, constrained=False), []
    with tl.use_backend("triton"), watching(calls) as launches:
        scenarios.QUESTIONS[question](model, scores, labels, mask)
    return launches, calls


def longest_program(question: str, num_labels: int, length: int, paired: bool = False) -> int:
    """The most turns that any program's loops take one after another, for one sequence, if no fast path holds."""
    turns = []
    for kernel, _, arguments, constants, _ in kernel_calls(question, num_labels, length, 1, paired=paired)[1]:
        if "chunk_size" in arguments:  # the chunks before, then the sweep and its repeat or its backtrace
            turns.append(arguments["num_chunks"] + 2 * min(length, arguments["chunk_size"]))
        elif kernel.name == "list_sequences":
            turns.append(2 * -(-length // constants[0]))
        elif kernel.name == "differentiate_rows":
            rows = -(-length // arguments["num_splits"])
            turns.append(rows + -(-rows // ROWS.value))
        elif "num_splits" not in arguments:  # a kernel that walks the whole sequence
            turns.append(length)
    return max(turns)


def loops(binary: Any) -> list[list[str]]:
    """The instructions of each loop of a compiled kernel: from a label to a branch back to it."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(binary.asm["cubin"])
        command = [triton.knobs.nvidia.nvdisasm.path, "-c", path]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    instructions, labels, found = [], {}, []
    for line in listing.splitlines():
        if label := re.match(r"(\.L_x_\d+):", line):
            labels[label[1]] = len(instructions)
        elif instruction := re.match(r"\s+/\*[0-9a-f]+\*/\s+(.*);", line):
            instructions.append(instruction[1])
            if (branch := re.search(r"BRA.*(\.L_x_\d+)", line)) and branch[1] in labels:
                found.append(instructions[labels[branch[1]] :])
    return found


def sweep_steps(num_labels: int, paired: bool) -> list[Step]:
    """A step of the sweep for sm_90: by scaled products, then in log space. Up to 64 labels, which need no tiles."""
    calls = kernel_calls("loss", num_labels, paired=paired)[1]
    kernel, _, _, constants, warps = next(call for call in calls if call[0].name == "sweep_chunks")
    binary = kernel.compile(torch.float32, constants, warps, GPUTarget("cuda", 90, 32))
    # Of this kernel's loops that store anything, the sweeps are the first two.
    bodies = [body for body in loops(binary) if any("STG" in line for line in body)][:2]
    return [Step(len(body), *(sum(word in line for line in body) for word in ("SHFL", "BAR."))) for body in bodies]


def operations_a_step(train: Callable[[int], object]) -> float:
    """How many more torch operations `train(length)` takes for each further time step. Views do not count."""

    class Counter(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
            self.count += not operation.is_view
            return operation(*arguments, **keywords or {})

    counts = []
    for length in (64, 128):
        with Counter() as counter:
            train(length)
        counts.append(counter.count)
    return (counts[1] - counts[0]) / 64


def reference_operations(question: str, order: int = 1, paired: bool = False, num_labels: int = 9) -> float:
    """Operations a time step without Triton, at B=32."""
    model = scenarios.on_meta(num_labels=num_labels, order=order, constrained=False)

    def ask(length: int) -> None:
        shape = (32, length, num_labels + 1, num_labels) if paired else (32, length, num_labels)
        labels = torch.empty(32, length, dtype=torch.long, device="meta")
        with tl.use_backend("reference"):
            scores = torch.empty(shape, device="meta", requires_grad=True)
            scenarios.QUESTIONS[question](model, scores, labels, None)

    return operations_a_step(ask)


def peer_operations() -> float:
    """The same for pytorch-crf's loss and backward pass."""
    import torchcrf

    peer = torchcrf.CRF(9)

    def train(length: int) -> None:
        labels = torch.zeros(length, 2, dtype=torch.long)
        peer(torch.zeros(length, 2, 9, requires_grad=True), labels, labels == 0).backward()

    return operations_a_step(train)


def report(against: Path | None, with_peer: bool) -> Iterator[str]:
    """Lines of Markdown, each as soon as it is known."""
    yield from ("## Launches, with the backward pass, at K=9", "")
    yield from ("| Question | CRF, B=32, T=128 | CRF, B=1, T=100,000 | MEMM, B=32, T=128 |", "|---|---:|---:|---:|")
    for question in scenarios.QUESTIONS:
        cases = {}, {"length": 100_000, "batch": 1}, {"kind": tl.MEMM}
        yield f"| {question} | {' | '.join(str(len(kernel_calls(question, 9, **case)[0])) for case in cases)} |"
    steps = (f"{question} {longest_program(question, 9, 100_000):,}" for question in ("loss", "decode"))
    yield from ("", f"Most sequential steps of a program at B=1, T=100,000: {', '.join(steps)}.", "")

    yield from ("## Without Triton: operations a time step", "", "| Work | Operations |", "|---|---:|")
    for question in ("loss", "decode"):
        yield f"| {question} | {reference_operations(question):.1f} |"
        yield f"| {question}, second order, paired | {reference_operations(question, 2, paired=True):.1f} |"
    if with_peer:
        yield f"| pytorch-crf's loss | {peer_operations():.1f} |"

    yield from ("", "## Host microseconds a call, with launches stubbed, at B=32, T=128, K=9", "")
    times = gpu_host.host_microseconds([ROOT, *([against] if against else [])])
    yield from ("| Call | This checkout | The other | Ratio |", "|---|---:|---:|---:|")
    for task, own in times[0].items():
        other = f"{times[1][task]:.0f} | {own / times[1][task]:.2f}" if against else "not given | "
        yield f"| {task} | {own:.0f} | {other} |"

    yield from ("", f"## Instructions / shuffles / barriers a step, sm_90, Triton {triton.__version__}", "")
    yield from ("| Sweep | Scaled products | Log space |", "|---|---|---|")
    for num_labels in (9, 17, 45):
        for paired in (False, True):
            yield f"| K={num_labels}{', paired' * paired} | {' | '.join(map(str, sweep_steps(num_labels, paired)))} |"
