import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.training.problems import flat, tagging
from tests.training.two_ranks import FULL_BATCH


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """What two real processes on loopback saw, their folder, and how they ended."""
    folder = tmp_path_factory.mktemp("ranks")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2]), "GLOO_SOCKET_IFNAME": loopback}
    ranks = [
        subprocess.Popen([sys.executable, "-m", "tests.training.two_ranks", rank], cwd=folder, env=environment)
        for rank in "01"
    ]
    try:
        codes = [rank.wait(600) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    return *(json.loads((folder / f"{rank}.json").read_text()) for rank in "01"), folder, codes


@pytest.mark.parametrize("name", FULL_BATCH)
@pytest.mark.heavy
def test_uneven_and_empty_shards_reach_the_single_process_objective(job, name):
    problem, trainer = FULL_BATCH[name]
    model, batches = problem()
    alone = trainer.fit(model, batches)
    for cut in (0, 1, 9):
        first, second = (seen[f"{name} {cut}"] for seen in job[:2])
        assert first["objective"] == pytest.approx(alone.objective, rel=1e-5)
        assert first["weights"] == pytest.approx(flat(model).tolist(), abs=2e-3)
        assert first["weights"] == second["weights"]


def test_an_evaluation_exchanges_one_gradient_and_one_number(job):
    run = job[0]["lbfgs 1"]
    assert min(row["bytes_exchanged"] for row in run["history"]) == 8 * len(run["weights"]) + 8


@pytest.mark.parametrize(("cut", "steps"), [(0, [[0], [1], [2], [3], [4]]), (2, [[0, 2], [1, 3], [4]])])
def test_ddp_equals_one_process_on_the_joined_batches(job, cut, steps):
    model, batches = tagging()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    for step in steps * 2:
        optimizer.zero_grad()
        nll = sum(model.loss(*batches[number], reduction="sum") for number in step)
        penalty = 0.5 * (model.encoder.weight.square().sum() + model.transitions.weight.square().sum())
        ((nll * len(steps) + penalty) / 20).backward()
        optimizer.step()
    for seen in job[:2]:
        assert seen[f"ddp {cut}"]["weights"] == pytest.approx(flat(model).tolist(), abs=1e-5)


def test_a_signal_to_one_rank_stops_both_and_they_resume(job):
    for seen in job[:2]:
        assert (seen["interrupted"]["iterations"], seen["interrupted"]["signal"]) == (1, signal.SIGTERM)
        assert seen["resumed"]["weights"] == job[0]["unbroken"]["weights"]
        assert seen["resumed"]["objective"] == job[0]["unbroken"]["objective"]


def test_accumulation_over_uneven_streams_equals_one_process_on_the_joined_batches(job):
    model, batches = tagging()
    for step, average_size in (batches[:4], 16), (batches[4:], 10):
        model.zero_grad()
        (sum(model.loss(*batch, reduction="sum") for batch in step) / average_size).backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
    for seen in job[:2]:
        assert seen["accumulated"]["weights"] == pytest.approx(flat(model).tolist(), abs=1e-6)


@pytest.mark.parametrize("steps", range(1, 6))
def test_with_accumulation_they_resume_exactly_at_any_step(job, steps):
    for seen in job[:2]:
        assert (seen[f"first {steps}"]["steps"], seen[f"after {steps}"]["steps"]) == (steps, 6)
        assert seen[f"after {steps}"]["weights"] == job[0]["by steps"]["weights"]
        assert [row["loss"] for row in seen[f"after {steps}"]["history"]] == [
            row["loss"] for row in job[0]["by steps"]["history"]
        ]


def test_only_rank_0_logs(job):
    (folder,) = (job[2] / "runs").iterdir()
    assert len(list(folder.glob("events*"))) == 1
    assert len((folder / "metrics.jsonl").read_text().splitlines()) == 3


def test_both_ranks_get_the_same_errors(job):
    for seen in job[:2]:
        for name in ("nan lbfgs", "nan ddp"):
            assert "on rank 1, in batch 1" in seen[name] and "sequence 2" in seen[name]
        assert "Perceptron cannot be distributed" in seen["perceptron"]
        assert "[4, 4] on rank 0 and [5, 5] on rank 1" in seen["shapes"]


def test_one_rank_can_train_by_itself(job):
    assert job[0]["alone"]["objective"] == pytest.approx(job[0]["lbfgs 1"]["objective"], rel=1e-5)


def test_a_killed_rank_is_an_error_and_not_a_hang(job):
    assert job[3] == [0, -signal.SIGKILL]
    assert job[0]["killed"].startswith("ConnectionError: rank 0 of 2 lost contact")
