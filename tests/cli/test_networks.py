"""`torchlinear train` with an encoder or vectors."""

import subprocess
import sys
from pathlib import Path

import pytest

import torchlinear as tl
from tests.cli.running import refusal, run
from tests.cli.test_train import ENVIRONMENT
from tests.pipeline.networks import toy_encoder, toy_vectors


@pytest.mark.parametrize(
    "flags",
    [
        "--encoder encoder --learning-rate 0.01 --batch-size 64",
        "--encoder encoder --freeze --cache-dir cache",
        "--encoder bilstm --vectors vectors.txt --model memm",
        "--vectors vectors.txt",
    ],
)
def test_a_trained_model_is_scored_inspected_and_trained_further(flags):
    toy_encoder(), toy_vectors()
    run(f"train sample -o m --max-iter 1 {flags}")
    assert list(Path("runs").rglob("events.out.tfevents.*"))
    test = tl.datasets.load("sample", "test")
    assert (
        run("evaluate m sample --json").json()["accuracy"]
        == tl.load("m").evaluate(test.inputs, test.labels)["accuracy"]
    )
    assert flags.split()[1] in run("inspect m").out
    assert run("annotate m", "Ada saw Oslo.").json()["text"] == "Ada saw Oslo."
    run("train sample -o further --max-iter 1 --continue-from m --no-run-dir")
    assert tl.load("further").describe()["options"] == tl.load("m").describe()["options"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--freeze", "freeze needs a pretrained transformer"),
        ("--encoder bilstm --model hmm", "encoder"),
        ("--encoder bilstm --solver lbfgs", "cannot train a network"),
        ("--encoder no/such/folder", "check the name"),
        ("--vectors missing.vec", "missing.vec"),
    ],
)
def test_what_cannot_work_is_refused_in_one_line(flags, message):
    assert message in refusal(f"train sample -o m {flags}")


@pytest.mark.heavy
@pytest.mark.parametrize("flags", ["--freeze --features word --cache-dir cache --max-iter 5", "--max-iter 1"])
def test_torchrun_trains_an_encoder(flags):
    launcher = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    command = f"train sample --encoder {toy_encoder()} {flags} -o m --json"
    arguments = [sys.executable, *launcher.split(), "--local-addr", "127.0.0.1", "-m", "torchlinear", *command.split()]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    done = subprocess.run(arguments, env=ENVIRONMENT | loopback, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0 and "Loading weights" not in done.stderr, done.stderr
    shared = tl.load("m").describe()["training"]["objective"]
    alone = run(command.replace("--cache-dir cache", "")).json()["objective"]
    # Two ranks fine-tune in half as many steps, so only the convex model has the same objective.
    assert shared == pytest.approx(alone, rel=1e-4 if "--freeze" in flags else 0.2)
