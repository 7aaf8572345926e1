import errno
import os
import subprocess
import sys
from pathlib import Path

import numba
import pytest

from tests.cli.running import attempt, refusal, run
from tests.pipeline.test_stored_models import FOLDER
from torchlinear import compiler
from torchlinear.runtime import warming

# It prints the variants of kernels that prediction needs and the command did not load or compile.
PROGRAM = """
import gc, sys
sys.modules["torch"] = None
import numba
from torchlinear.__main__ import main
from torchlinear.runtime import load

def variants():
    kernels = [each for each in gc.get_objects() if type(each) is numba.core.registry.CPUDispatcher]
    return {f"{kernel.__name__}{kinds}" for kernel in kernels for kinds in kernel.signatures}

assert main(["compile"]) == 0
ready, sentence = variants(), ["Bo", "Lee", "met", "Ada"]
for path in sys.argv[1:]:
    model = load(path)
    for sentences in [sentence], [sentence] * 300:
        inputs = sentences if hasattr(model, "tag") else list(map(" ".join, sentences))
        model.predict(inputs), model.predict_nbest(inputs, 2)
        if hasattr(model, "tag"):
            model.predict_confidence(inputs), model.predict_entities(inputs), model.annotate(["Bo met Ada."])
print(sorted(variants() - ready))
"""


@pytest.mark.heavy
def test_without_torch_it_leaves_nothing_for_prediction_to_compile(tmp_path):
    run(f"train sample -o {tmp_path}/whole --max-iter 3")
    run(f"shrink {tmp_path}/whole -o {tmp_path}/small")
    names = "crf", "second-order", "hashed", "memm", "mccallum", "ratnaparkhi", "cmm+", "classifier-maxent"
    models = [*(FOLDER / f"{name}.safetensors" for name in names), tmp_path / "whole", tmp_path / "small"]
    done = subprocess.run([sys.executable, "-c", PROGRAM, *models], capture_output=True, text=True, check=False)
    assert done.stdout.splitlines()[1:] == ["[]"], done.stderr


@pytest.fixture
def no_prediction(monkeypatch):
    for step in "warm_features", "warm_chains":
        monkeypatch.setattr(warming, step, lambda: None)


@pytest.mark.heavy
def test_with_torch_it_also_trains_and_leaves_no_file(no_prediction, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "kernels for training" in run("compile").err and not os.listdir()


def test_it_names_the_processor_and_says_how_to_serve_others(no_prediction, monkeypatch):
    monkeypatch.setattr(numba.config, "CPU_FEATURES", None)
    outcome = run("compile --prediction-only")
    assert compiler.processor_name() in outcome.out and "NUMBA_CPU_NAME" in outcome.err
    assert "training" not in outcome.err


def test_a_chosen_folder_that_cannot_be_written_is_an_error(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "file"))
    assert f"{tmp_path / 'file'}, cannot be written" in refusal("compile")


def test_a_full_disk_is_an_error(no_prediction, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", full)
    monkeypatch.setattr(warming, "warm_chains", lambda: compiler.jit(lambda: 1)())
    outcome = attempt("compile --prediction-only")
    assert outcome.status == 1 and "No space left" in outcome.err
