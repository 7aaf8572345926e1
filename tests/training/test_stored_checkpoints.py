"""Checkpoints of format 1 must keep resuming. Never write the files in stored/ again.

For a new solver, add a case and run `python -m` on this module, which writes only what is missing.
"""

import functools
import shutil
import tempfile
from pathlib import Path

import pytest
import torch

import torchlinear as tl
from torchlinear.training.checkpoint import load_checkpoint

FOLDER = Path(__file__).parent / "stored"
CASES = {
    "lbfgs": (tl.LBFGS(tolerance=0), {"l1": 0.1, "l2": 0.1}),
    "gis": (tl.GIS(), {"l2": 0.1}),
    "adam": (tl.MiniBatch(functools.partial(torch.optim.Adam, lr=0.1)), {"l1": 0.1}),
    "perceptron": (tl.Perceptron(), {}),
    "pa": (tl.PassiveAggressive(), {}),
    "arow": (tl.AROW(), {}),
    "l2sgd": (tl.L2SGD(trials=0), {"l2": 0.1}),
}


def train(name, iterations, **options):
    inputs = (torch.arange(96).view(6, 4, 4) ** 2 % 7).double() / 4
    labels = torch.arange(24).view(6, 4) ** 3 % 5 % 3
    model = tl.CRF(3, encoder=torch.nn.Linear(4, 3)).double()
    for parameter in model.parameters():
        torch.nn.init.zeros_(parameter)
    solver, penalty = CASES[name]
    trainer = tl.Trainer(solver, max_iter=iterations, **penalty, **options)
    return trainer.fit(model, list(zip(inputs.split(2), labels.split(2)))), model


@pytest.mark.parametrize("name", CASES)
def test_a_stored_checkpoint_resumes_to_the_unbroken_result(name):
    Path("run").mkdir()
    shutil.copy(FOLDER / f"{name}.safetensors", "run/checkpoint.safetensors")
    resumed, model = train(name, 4, run_dir="run", resume=True)
    unbroken, expected = train(name, 4, run_dir=None)
    assert resumed.iterations == unbroken.iterations == 4
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    # Only a run that was really resumed has the times of the stored one.
    stored = load_checkpoint(FOLDER / f"{name}.safetensors")
    assert all(row.items() >= old.items() for row, old in zip(resumed.history, stored["run"]["history"]))


def test_a_stored_checkpoint_from_within_an_epoch_resumes_to_the_losses_of_the_version_that_wrote_it():
    Path("run").mkdir()
    shutil.copy(FOLDER / "within_an_epoch.safetensors", "run/checkpoint.safetensors")
    inputs = (torch.arange(112).view(7, 4, 4) ** 2 % 7).double() / 4
    labels = torch.arange(28).view(7, 4) ** 3 % 5 % 3
    model = tl.CRF(3, encoder=torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(4, 3))).double()
    loader = torch.utils.data.DataLoader(list(zip(inputs, labels)), 2, shuffle=True)
    trainer = tl.Trainer(CASES["adam"][0], max_iter=3, run_dir="run", resume=True)
    # The names add span F1, but the run goes on judging by accuracy.
    result = trainer.fit(model, loader, [(inputs, labels)], label_names=["O", "B-X", "I-X"])
    expected = [28.424748465325795, 21.633046829085153, 17.344524541084763]
    assert [row["nll"] for row in result.history] == pytest.approx(expected, rel=1e-9)
    assert (result.steps, result.best_iteration, result.best_step) == (12, 1, 4)


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name in [name for name in CASES if not (FOLDER / f"{name}.safetensors").exists()]:
        with tempfile.TemporaryDirectory() as folder:
            train(name, 2, run_dir=folder)
            shutil.copy(Path(folder, "checkpoint.safetensors"), FOLDER / f"{name}.safetensors")
