import importlib
import sys

import numba
import numpy as np
import pytest

from torchlinear import compiler

KERNEL = """
from jit_callee import (
    shift,
)
from torchlinear.compiler import jit

@jit
def kernel(x):
    return shift(x)
"""
CALLEE = """
from torchlinear.compiler import helper

@helper
def shift(x):
    return x + {}
"""


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Import a kernel as a new process would. Return its answer for 1 and whether its code came from disk."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user"))
    (tmp_path / "jit_kernel.py").write_text(KERNEL)

    def run(addend):
        (tmp_path / "jit_callee.py").write_text(CALLEE.format(addend))
        importlib.invalidate_caches()
        compiler._digest_sources.cache_clear()
        kernel = importlib.import_module("jit_kernel").kernel
        answer = kernel(1)
        del sys.modules["jit_kernel"], sys.modules["jit_callee"]
        return answer, bool(kernel.stats.cache_hits)

    return run


def test_code_is_reused_until_a_callee_in_another_file_changes(start):
    assert [start(1), start(1), start(2)] == [(2, False), (2, True), (3, False)]


def test_a_process_says_once_that_it_compiles_and_only_if_it_does(start, caplog):
    def said(*addends):
        compiler._announce.cache_clear()
        caplog.clear()
        for addend in addends:
            start(addend)
        return ["compiling" in record.message for record in caplog.records]

    assert [said(1, 2), said(1, 2)] == [[True], []]


def test_running_without_compiling_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(numba.config, "DISABLE_JIT", 1)
    with pytest.raises(RuntimeError, match="NUMBA_DISABLE_JIT"):
        compiler.jit(abs)


def test_a_cut_cache_file_is_replaced(start, tmp_path):
    start(1)
    (file,) = tmp_path.glob("__pycache__/*.nbc")
    file.write_bytes(file.read_bytes()[:100])
    assert [start(1), start(1)] == [(2, False), (2, True)]


# A file in a folder's place stops even root from writing there.
@pytest.mark.skipif(sys.platform != "linux", reason="moves the user's cache folder by XDG_CACHE_HOME")
def test_a_read_only_install_caches_in_the_users_folder(start, tmp_path):
    (tmp_path / "__pycache__").touch()
    assert [start(1), start(1)] == [(2, False), (2, True)]
    assert list(tmp_path.glob("user/**/*.nbc"))


@pytest.mark.skipif(sys.platform != "linux", reason="moves the user's cache folder by XDG_CACHE_HOME")
def test_kernels_run_with_nowhere_to_cache(start, tmp_path):
    (tmp_path / "__pycache__").touch()
    (tmp_path / "user").touch()
    assert [start(1), start(1)] == [(2, False), (2, False)]


def test_a_filled_cache_serves_after_it_has_become_read_only(start, monkeypatch):
    start(1)
    monkeypatch.setattr(compiler, "_is_writable", lambda folder: False)
    assert [start(1), start(2), start(2)] == [(2, True), (3, False), (3, False)]


def test_a_chosen_folder_that_is_empty_hides_the_others(start, tmp_path, monkeypatch):
    start(1)
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "chosen"))
    assert [start(1), start(1)] == [(2, False), (2, True)]


def test_a_helper_is_compiled_once_for_all_constants_and_new_arrays_are_aligned():
    cells = compiler.helper(lambda rows, columns: rows * columns)

    @numba.njit
    def tables(like):
        return compiler.empty((cells(1, 2), 3), like.dtype), compiler.empty(cells(len(like), 5), np.int64)

    first, second = tables(np.zeros(1, np.float32))
    assert [(each.shape, each.strides) for each in (first, second)] == [((2, 3), (12, 4)), ((5,), (8,))]
    assert first.ctypes.data % 64 == second.ctypes.data % 64 == 0 and len(cells.signatures) == 1
