"""Triton's interpreter and a simulated device are each switched on for a whole process, so each gets its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
pytestmark = pytest.mark.heavy


def run(name, selection="not slow", **environment):
    tests = Path(__file__).with_name(name)
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-m", selection, tests]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def test_the_kernels_obey_the_laws_in_the_interpreter():
    result = run("interpreted.py", TRITON_INTERPRET="1")
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.slow
def test_the_kernels_obey_the_laws_on_many_more_cases():
    result = run("interpreted.py", "", TRITON_INTERPRET="1", TORCHLINEAR_THOROUGH="1")
    assert result.returncode == 0, result.stdout + result.stderr


def test_training_stays_on_a_simulated_device():
    result = run("simulated.py")
    assert result.returncode == 0, result.stdout + result.stderr
