import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.oracle import random_case
from torchlinear.kernels.cpu import arrays, chain, threads


@pytest.fixture(params=["openmp", "python"])
def two_threads(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(threads, "_find_openmp", lambda: None)
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    threads._launcher.cache_clear()
    yield
    torch.set_num_threads(before)
    threads._launcher.cache_clear()


def test_small_work_is_one_part_and_large_work_is_balanced_by_size(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    offsets = np.array([0, 30, 31, 32, 40, 50, 60, 90, 120])
    assert threads.split_rows(offsets, 1e3) == [0, 8]
    assert threads.split_rows(offsets, 1e9) == [0, 1, 6, 7, 8]
    assert threads.split_rows(offsets[:1], 1e9) == threads.split_evenly(0, 1e9) == [0, 0]
    assert threads.split_evenly(10, 1e9) == [0, 2, 5, 7, 10]
    assert threads.split_evenly(2, 1e9) == [0, 1, 2]


def test_parts_run_side_by_side_and_once_each(two_threads):
    together, seen = threading.Barrier(2, timeout=60), []

    def kernel(part, start, stop, tag):
        together.wait()
        seen.append((part, start, stop, tag))

    threads.run_parts(kernel, [0, 3, 3, 4, 9], "x")
    assert sorted(seen) == [(0, 0, 3, "x"), (1, 3, 3, "x"), (2, 3, 4, "x"), (3, 4, 9, "x")]


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("failing", [0, 1])
def test_an_error_in_a_part_reaches_the_caller(two_threads, error, failing):
    def kernel(part, start, stop):
        if part == failing:
            raise error

    with pytest.raises(error):
        threads.run_parts(kernel, [0, 1, 2])


def marginals(seed):
    case = random_case(seed, [60] * 200, 5)
    return chain.forward_backward(case.scores, case.transitions, case.offsets, None, None, None, 60, "sum", True)[1]


def test_python_threads_may_call_kernels_at_the_same_time(two_threads):
    expected = [marginals(seed) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(marginals, range(8)), expected))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_does_not_wait_for_its_parents_threads(two_threads):
    case = random_case(0, [60] * 400, 5)
    inputs = case.scores, case.transitions, case.offsets, None, 60
    assert len(arrays._split(chain._batch(*inputs[:4]), arrays._VITERBI_COST)) == 3
    expected = chain.viterbi(*inputs)[0].tolist()
    if (child := os.fork()) == 0:
        status = 1
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            status = int(chain.viterbi(*inputs)[0].tolist() != expected)
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


FORKING = """
import os, signal, torch, torchlinear as tl
torch.set_num_threads(2)
values = torch.rand(1 << 20)
expected = values.exp()
if (child := os.fork()) == 0:
    signal.alarm(60)
    os._exit(not (values.exp().equal(expected) and torch.get_num_threads() == 2))
assert os.waitpid(child, 0)[1] == 0 and values.exp().equal(expected) and torch.get_num_threads() == 2
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forking is the default only on Linux")
def test_torch_itself_works_in_a_child_that_was_forked_after_it_used_two_threads():
    subprocess.run([sys.executable, "-c", FORKING], check=True)


def test_the_kernels_for_arrays_need_no_torch():
    program = "from torchlinear.kernels.cpu import arrays, threads; import sys; threads.run_parts(max, [0, 1, 2])"
    check = "assert threads.thread_count() == 3 and 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", f"{program}; {check}"], env=os.environ | {"OMP_NUM_THREADS": "3"}, check=True)


def finds_openmp():
    return threads._find_openmp() is not None


def test_a_spawned_worker_uses_the_same_kind_of_threads_as_its_parent():
    if sys.platform != "linux" or not int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[6]):
        pytest.skip("this system cannot tell a spawned process from a forked one")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(finds_openmp).result() == finds_openmp()
