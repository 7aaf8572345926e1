"""Test the CUDA kernels, then time them beside pytorch-crf, the plain-torch reference and `cross_entropy`.

    python -m benchmarks.gpu

It needs no network and keeps to a time limit: the headline sizes come first, and a cell for which no time is left is
shown as not run. Each row is written as soon as it is known. With no card it reports what can be counted instead.
`--device cpu --small` exercises the timings on a machine with no GPU.
"""

import argparse
import contextlib
import functools
import importlib.metadata
import importlib.util
import itertools
import platform
import random
import statistics
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

import torchlinear as tl
from tests.kernels.cuda.scenarios import QUESTIONS

ROOT = Path(__file__).parents[1]
OURS, GRAPH, PEER, REFERENCE, SOFTMAX = "torchlinear", "in a CUDA graph", "pytorch-crf", "reference", "softmax"
SECONDS_A_CELL = 0.25
SLOW_UP_TO = 4096  # the length beyond which a loop over time in Python is not worth waiting for
FAILED = "FAILED"
NO_PEER = "pytorch-crf is not installed, so the main comparison would be missing. Run: pip install pytorch-crf"

Call = Callable[[], object]


class Case(NamedTuple):
    question: str
    batch: int
    length: int
    labels: int
    scores: str = "float32"  # or "bfloat16", or "paired"


class Measurement(NamedTuple):
    milliseconds: float
    megabytes: float | None


def cases_for(*sizes: tuple[Any, ...]) -> list[Case]:
    return [Case(question, *size) for size in sizes for question in ("loss", "decode")]


def first_cases(batch: int, length: int, labels: tuple[int, int], great_length: int) -> list[Case]:
    """The headline sizes, then one of each other kind of work."""
    size = batch, length, labels[1]
    plain = cases_for((batch, length, labels[0]), size, (*size, "bfloat16"), (*size, "paired"))
    others = [Case(question, *size) for question in QUESTIONS if question not in ("loss", "decode")]
    return [*plain, *cases_for((1, great_length, labels[0])), *others]


GRID = cases_for(*((b, t, k) for t, b, k in itertools.product((32, 512, 4096), (1, 32, 256), (9, 64, 256))))


def contenders(case: Case, device: torch.device, with_peer: bool) -> dict[str, Call]:
    """Each contender that can do the work, on the same scores and weights, with lengths from T/2 to T."""
    torch.manual_seed(0)
    shape = case.batch, case.length
    dtype, pairs = torch.bfloat16 if case.scores == "bfloat16" else torch.float32, case.scores == "paired"
    scores = torch.randn(*shape, *[case.labels + 1] * pairs, case.labels, device=device, dtype=dtype).requires_grad_()
    labels = torch.randint(case.labels, shape, device=device)
    lengths = torch.randint(case.length // 2 if case.batch > 1 else case.length, case.length + 1, (case.batch, 1))
    mask = (torch.arange(case.length) < lengths).to(device)
    crf = tl.CRF(case.labels).to(device)
    table = torch.nn.init.normal_(crf.transitions.weight)

    def task(loss: Callable[[], torch.Tensor], decode: Call, *parameters: torch.Tensor) -> Call:
        def train() -> torch.Tensor:
            value = loss()
            torch.autograd.grad(value, (scores, *parameters))
            return value.detach()

        return train if case.question == "loss" else torch.no_grad()(decode)

    if case.question not in ("loss", "decode"):
        return dict.fromkeys((OURS, REFERENCE), functools.partial(QUESTIONS[case.question], crf, scores, labels, mask))
    ours = task(lambda: crf.loss(scores, labels, mask), lambda: crf.decode(scores, mask), table)
    calls = dict.fromkeys((OURS, GRAPH, REFERENCE), ours)
    if not pairs:
        flat = labels.masked_fill(~mask, -100).flatten()
        calls[SOFTMAX] = task(
            lambda: torch.nn.functional.cross_entropy(scores.flatten(0, 1), flat), lambda: scores.argmax(-1)
        )
    if with_peer and not pairs:
        import torchcrf

        peer = torchcrf.CRF(case.labels, batch_first=True).to(device)
        peer.load_state_dict(
            {"transitions": table[:-1, :-1], "start_transitions": table[-1, :-1], "end_transitions": table[:-1, -1]}
        )
        calls[PEER] = task(
            lambda: -peer(scores, labels, mask, reduction="mean"), lambda: peer.decode(scores, mask), *peer.parameters()
        )
    return calls


def captured(call: Call) -> Call:
    """Record `call` in a CUDA graph, and return its replay."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        call()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph.replay


def measure(call: Call, device: torch.device) -> tuple[Measurement, Any]:
    """A call's median wall time, waiting for the device each time; its peak memory above the inputs; its result."""

    def timed() -> tuple[float, Any]:
        start = time.perf_counter()
        result = call()
        if device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - start, result

    result = timed()[1]  # compiles and warms up
    megabytes = None
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        resting = torch.cuda.memory_allocated()
    times = [timed()[0]]
    if device.type == "cuda":
        megabytes = (torch.cuda.max_memory_allocated() - resting) / 1e6
    times += [timed()[0] for _ in range(min(200, int(SECONDS_A_CELL / times[0])))]
    return Measurement(1e3 * statistics.median(times), megabytes), result


def time_case(
    case: Case, names: list[str], device: torch.device, deadline: float, known: dict[tuple[Case, str], float]
) -> dict[str, Measurement | str]:
    """One row's cells. `known` holds the seconds a time step of earlier rows, to tell what would end too late."""
    cells: dict[str, Measurement | str] = {}
    losses, calls = [], functools.cache(lambda: contenders(case, device, PEER in names))
    for name in names:
        key = case._replace(length=0), name
        too_long = name in (PEER, REFERENCE) and case.length > SLOW_UP_TO
        if too_long or time.monotonic() + 2 * known.get(key, 0.0) * case.length > deadline:
            cells[name] = "not run"
            continue
        try:
            if name in calls():
                with tl.use_backend("reference") if name == REFERENCE else contextlib.nullcontext():
                    cell, result = measure(captured(calls()[name]) if name == GRAPH else calls()[name], device)
                cells[name], known[key] = cell, 1e-3 * cell.milliseconds / case.length
                if case.question == "loss" and name in (OURS, PEER, REFERENCE):
                    losses.append(float(result))
                    if not abs(losses[-1] - losses[0]) <= 1e-3 * abs(losses[0]):
                        raise SystemExit(f"at {case}, {name} gives a loss of {losses[-1]}, not {losses[0]}")
        except torch.OutOfMemoryError:
            cells[name] = "out of memory"
        except RuntimeError:  # one bad cell should not cost the whole table
            traceback.print_exc()
            cells[name] = FAILED
    return cells


def chain_table(cases: list[Case], names: list[str], device: torch.device, deadline: float) -> Iterator[str]:
    """Lines of Markdown."""
    ratios = [pair for pair in [(PEER, OURS), (OURS, SOFTMAX)] if pair[0] in names]
    header = ["Work", "B", "T", "K", "Scores", *names, *map(" / ".join, ratios)]
    yield from (f"| {' | '.join(header)} |", "|---" * len(header) + "|")
    known: dict[tuple[Case, str], float] = {}
    for case in cases:
        cells, row = time_case(case, names, device, deadline, known), [*map(str, case)]
        for name in names:
            cell = cells.get(name, "")
            if isinstance(cell, Measurement):
                # A graph's memory is set aside when it is captured, so its replay shows none.
                memory = "" if cell.megabytes is None or name == GRAPH else f" ({cell.megabytes:,.1f} MB)"
                cell = f"{cell.milliseconds:,.3f}{memory}"
            row.append(cell)
        for above, below in ((cells.get(name) for name in pair) for pair in ratios):
            both = isinstance(above, Measurement) and isinstance(below, Measurement)
            row.append(f"{above.milliseconds / below.milliseconds:,.1f}x" if both else "")
        yield f"| {' | '.join(row)} |"


def tagger_table(device: torch.device, num_sentences: int, iterations: int) -> Iterator[str]:
    """A feature-based tagger on made-up sentences, on the device and on the CPU."""
    generator = random.Random(0)
    numbers = [[int(generator.paretovariate(0.3)) % 20_000 for _ in range(25)] for _ in range(num_sentences)]
    sentences = [[f"w{number}" for number in sentence] for sentence in numbers]
    labels = [[f"L{(before + own) % 17}" for before, own in itertools.pairwise([0, *each])] for each in numbers]
    yield f"| Tagger, {25 * num_sentences:,} made-up tokens | Seconds to fit, {iterations} iterations | To predict |"
    yield "|---|---|---|"
    for place in dict.fromkeys((device.type, "cpu")):
        for size in (8, num_sentences):  # the first round compiles
            tagger, times = tl.Tagger(device=place), [time.perf_counter()]
            tagger.fit(sentences[:size], labels[:size], trainer=tl.Trainer(max_iter=iterations, l2=1.0, run_dir=None))
            times.append(time.perf_counter())
            tagger.predict(sentences[:size])
        yield f"| {place} | {times[1] - times[0]:.2f} | {time.perf_counter() - times[1]:.2f} |"


def run_tests(seconds: float) -> str:
    """Run the tests that need a card, and say how they went."""
    command = [sys.executable, "-m", "pytest", "-q", "tests/kernels/cuda/test_card.py"]
    try:
        code = subprocess.run(command, cwd=ROOT, timeout=seconds).returncode
    except subprocess.TimeoutExpired:
        return f"{FAILED} to finish in {seconds:.0f} s"
    return "passed" if code == 0 else FAILED


def version(package: str) -> str:
    try:
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:
        return f"no {package}"


def timings(options: argparse.Namespace, device: torch.device) -> Iterator[str]:
    deadline, on_card = time.monotonic() + 60 * options.minutes, device.type == "cuda"
    backend = tl.CRF(9).to(device)(torch.zeros(1, 1, 9, device=device)).backend
    yield f"- Back end: {backend}{f', so the kernels {FAILED} to serve' if on_card and backend != 'triton' else ''}."
    yield f"- CUDA tests: {run_tests(35 * options.minutes) if on_card and not options.no_tests else 'not run'}."
    yield "- Median milliseconds a call, with its backward pass, and peak memory above the inputs."
    yield from (f'- "{SOFTMAX}" is `cross_entropy` for the loss and `argmax` for decoding.', "")
    names = [OURS, *[GRAPH] * on_card, SOFTMAX, *[PEER] * (not options.without_peer), REFERENCE]
    cases = first_cases(2, 8, (3, 9), 16) if options.small else first_cases(32, 128, (9, 17), 100_000)
    yield from chain_table(cases, names, device, deadline)
    if time.monotonic() < deadline and not options.no_tagger:
        yield from ("", *tagger_table(device, *((8, 2) if options.small else (8000, 20))))
    if not options.small:
        yield ""
        yield from chain_table(GRID, names, device, deadline)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cuda", "cpu"], help="time this; CUDA_VISIBLE_DEVICES picks the card")
    parser.add_argument("--counts", action="store_true", help="count and do not time, even if there is a card")
    parser.add_argument("--against", type=Path, help="another checkout, whose host time the counts compare with")
    parser.add_argument("--small", action="store_true", help="time tiny sizes only")
    parser.add_argument("--no-tests", action="store_true", help="go straight to the timings")
    parser.add_argument("--no-tagger", action="store_true", help="leave out the feature-based tagger")
    parser.add_argument("--without-peer", action="store_true", help="leave out pytorch-crf")
    parser.add_argument("--minutes", type=float, default=7.0, help="start nothing that would end later (default 7)")
    parser.add_argument("--output", type=Path, default=Path("runs/gpu-benchmark.md"), help="where the table goes")
    options = parser.parse_args(arguments)
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device; leave out --device for what can be counted without one")
    if not options.without_peer and importlib.util.find_spec("torchcrf") is None:
        parser.error(NO_PEER)
    if options.against and not (options.against / "torchlinear").is_dir():
        parser.error(f"{options.against} is no checkout of torchlinear")

    if options.counts or not (options.device or torch.cuda.is_available()):
        from benchmarks import gpu_counts

        place, lines = "no card: counts, not GPU times", gpu_counts.report(options.against, not options.without_peer)
    else:
        device = torch.device(options.device or "cuda")
        place = torch.cuda.get_device_name() if device.type == "cuda" else f"a CPU ({platform.machine()}), not a GPU"
        lines = timings(options, device)
    versions = f"Python {platform.python_version()}, {', '.join(map(version, ['torch', 'triton', 'pytorch-crf']))}."
    options.output.parent.mkdir(parents=True, exist_ok=True)
    failed = False
    with options.output.open("w", encoding="utf-8") as file:
        for line in itertools.chain([f"# torchlinear on {place}", "", versions, ""], lines):
            print(line, flush=True)
            print(line, file=file, flush=True)
            failed |= FAILED in line
    print(f"\nWritten to {options.output}")
    return int(failed)


if __name__ == "__main__":
    raise SystemExit(main())
