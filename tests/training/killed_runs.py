"""Run by test_interruptions.py: kill one training run again and again, and resume it each time."""

import os
import signal
import time
from functools import partial
from pathlib import Path

import torch

import torchlinear as tl
import torchlinear.training.board
from tests.training.problems import classification, flat
from torchlinear.training.checkpoint import load_checkpoint

KILLS = 12


def train(solver, folder, started=lambda: None):
    model, batches = classification(features=300, batch_size=40)
    trainer = tl.Trainer(solver, l1=0.01, l2=0.01, max_iter=40, run_dir=folder, resume=True, checkpoint_every=0)
    trainer.fit(model, batches, score=lambda model: started() or {"constant": 0})
    return flat(model)


def kill_after_one_iteration(solver, folder, delay):
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            train(solver, folder, lambda: os.write(writing, b".") and None)
        finally:
            os._exit(0)
    os.close(writing)
    os.read(reading, 1)
    time.sleep(delay)
    os.kill(child, signal.SIGKILL)
    status = os.waitpid(child, 0)[1]
    os.close(reading)
    return os.WIFSIGNALED(status)


if __name__ == "__main__":
    torch.set_num_threads(1)
    # Making an optimiser imports much of torch; once here is cheaper than in each child.
    torch.optim.Adam([torch.zeros(1)])
    solvers = {"lbfgs": tl.LBFGS(tolerance=0), "adam": tl.MiniBatch(partial(torch.optim.Adam, lr=0.01))}
    for name, solver in solvers.items():
        kills = 0
        for attempt in range(KILLS):
            kills += kill_after_one_iteration(solver, name, 0.003 * attempt)
            if (path := Path(name, "checkpoint.safetensors")).exists():
                load_checkpoint(path)
        assert kills, "no run was killed"
    for name, solver in solvers.items():
        assert train(solver, name).equal(train(solver, f"{name}-unbroken")), name
        assert not list(Path(name).glob(".*"))
