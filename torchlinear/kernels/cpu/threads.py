"""Run a kernel over ranges of its work, on as many threads as torch uses, or without torch on all cores.

    bounds = split_rows(offsets, cost)            # or split_evenly(count, cost)
    totals = np.zeros(len(bounds) - 1)            # one slot for each part, added up afterwards
    run_parts(kernel, bounds, values, totals)     # kernel(part, start, stop, values, totals)

The ranges depend only on the input and the thread count, never on timing, so results repeat exactly.

On Linux the parts run on torch's own OpenMP threads. Those spin for a while after every torch operation, so they
start at once, and a second pool would have to fight them for the cores.
"""

import ctypes
import functools
import multiprocessing
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Costs are rough nanoseconds on one core. Handing a part to another thread takes some tens of microseconds.
_SMALLEST_PART = 100_000
_FORKED_WITHOUT_EXEC = 0x40
_Task = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def thread_count() -> int:
    """`torch.get_num_threads()` if torch is loaded; else `$OMP_NUM_THREADS`, or the cores that this process may use."""
    if (torch := sys.modules.get("torch")) is not None:
        return int(torch.get_num_threads())
    if (setting := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(setting):
        return int(setting)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def count_parts(cost: float) -> int:
    """How many threads are worth using for work of about `cost` nanoseconds."""
    if cost < 2 * _SMALLEST_PART:
        return 1
    return min(thread_count(), int(cost // _SMALLEST_PART))


def split_evenly(count: int, cost: float) -> list[int]:
    """Bounds that cut `count` items of equal size, about `cost` nanoseconds in all, into a part for each thread."""
    parts = max(1, min(count, count_parts(cost)))
    return [count * part // parts for part in range(parts + 1)]


def split_rows(offsets: NDArray[Any], cost: float) -> list[int]:
    """Like `split_evenly`, for items whose sizes are the steps of `offsets` [items + 1]."""
    return split_into(offsets, count_parts(cost))


def split_into(offsets: NDArray[Any], parts: int) -> list[int]:
    """Bounds that cut the items between `offsets` into at most so many `parts` of about equal size."""
    count = len(offsets) - 1
    parts = min(count, parts)
    if parts <= 1:
        return [0, count]
    first, size = int(offsets[0]), int(offsets[-1] - offsets[0])
    targets = np.array([first + size * part // parts for part in range(1, parts)], offsets.dtype)
    return [0, *offsets.searchsorted(targets).tolist(), count]


def run_parts(kernel: Callable[..., object], bounds: Sequence[int], *arguments: Any) -> None:
    """Call `kernel(part, bounds[part], bounds[part + 1], *arguments)` for every part, side by side, and wait.

    A range may be empty. An exception in any part is raised here, once all have stopped.
    """
    parts = len(bounds) - 1
    if parts == 1:
        kernel(0, bounds[0], bounds[1], *arguments)
        return
    waiting = iter(range(parts))
    errors: list[BaseException] = []

    def work(_: object = None) -> None:
        try:
            for part in waiting:
                kernel(part, bounds[part], bounds[part + 1], *arguments)
        except BaseException as error:
            errors.append(error)

    threads = thread_count()
    if threads > 1:
        _launcher(os.getpid(), "torch._C" in sys.modules)(work, threads)
    # With one thread this is all the work; otherwise nothing is left.
    work()
    if errors:
        raise errors[0]


@functools.cache
def _launcher(process: int, has_torch: bool) -> Callable[[Callable[..., None], int], None]:
    """A function that runs `work` on several threads. Threads do not survive a fork, so each process has its own."""
    parallel = _find_openmp() if has_torch else None
    if parallel is not None:
        return lambda work, threads: parallel(_Task(work), None, threads, 0)
    pool = ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="torchlinear")

    def launch(work: Callable[..., None], threads: int) -> None:
        others = [pool.submit(work) for _ in range(threads - 1)]
        work()
        for other in others:
            if not other.cancel():
                other.result()

    return launch


def _find_openmp() -> Any:
    """The entry point of torch's OpenMP runtime, or None. A forked child might wait for its parent's threads."""
    try:
        flags = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[6])
        # Some sandboxes report no flags at all, and there any worker may be a forked one.
        if flags & _FORKED_WITHOUT_EXEC or (not flags and multiprocessing.parent_process() is not None):
            return None
        parallel = ctypes.CDLL(sys.modules["torch._C"].__file__).GOMP_parallel
    except (OSError, AttributeError):
        return None
    parallel.argtypes = [_Task, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    parallel.restype = None
    return parallel
