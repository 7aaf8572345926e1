"""Run twice by test_distributed.py, as ranks 0 and 1. Each writes what it saw, and at the end rank 1 is killed."""

import json
import math
import os
import signal
import sys
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import torchlinear as tl
from tests.training.problems import flat, quiet, tagging
from torchlinear.models.sparse import SparseFeatures, SparseLinear


def counts():
    """A problem that GIS can take: four batches of binary features."""
    generator = torch.Generator().manual_seed(0)
    batches = []
    for _ in range(4):
        indices = torch.randint(6, (10, 2), generator=generator)
        batches.append(
            (SparseFeatures(torch.arange(11) * 2, indices.flatten().int(), num_attributes=6), indices.sum(1) % 3)
        )
    return tl.LogLinear(3, encoder=SparseLinear(6, 3)), batches


def exact_tagging():
    model, batches = tagging()
    return model.double(), [(inputs.double(), *rest) for inputs, *rest in batches]


def prices():
    model, batches = exact_tagging()
    return model, [((inputs + 3) * torch.tensor([1e6, 1, 1, 1, 1]), *rest) for inputs, *rest in batches]


FULL_BATCH = {
    "prices": (prices, quiet(tl.LBFGS(tolerance=1e-10), l2=0.5)),
    "lbfgs": (exact_tagging, quiet(tl.LBFGS(tolerance=1e-8), l2=0.5)),
    "owlqn": (exact_tagging, quiet(tl.LBFGS(tolerance=1e-8), l1=0.5, l2=0.1)),
    "gis": (counts, quiet(tl.GIS(), l2=0.5, max_iter=8)),
}
SGD = tl.MiniBatch(partial(torch.optim.SGD, lr=0.1, momentum=0.5), shuffle=False)


def main(rank):
    seen = {}

    def record(name, trainer, model, batches, **fitting):
        try:
            result = trainer.fit(model, batches, **fitting)
            seen[name] = {**vars(result), "run_dir": str(result.run_dir), "weights": flat(model).tolist()}
        except (ValueError, ConnectionError) as error:
            seen[name] = f"{type(error).__name__}: {error}"
        Path(f"{rank}.json").write_text(json.dumps(seen))

    def share(batches, cut):
        return batches[cut:] if rank else batches[:cut]

    for name, (problem, trainer) in FULL_BATCH.items():
        for cut in (0, 1, 9):
            model, batches = problem()
            record(f"{name} {cut}", trainer, model, share(batches, cut))

    # Rank 1 starts from other weights, and with the batch of length 1.
    for cut in (0, 2):
        model, batches = tagging()
        nn.init.constant_(model.encoder.weight, rank)
        record(f"ddp {cut}", quiet(SGD, l2=0.5, max_iter=2), model, share(batches, cut))

    def noisy(name, interrupt_at=None, accumulate=1, **options):
        model, batches = tagging()
        model.encoder = nn.Sequential(nn.Dropout(0.3), model.encoder)
        calls = iter(range(999))
        model.encoder.register_forward_hook(
            lambda *_: signal.raise_signal(signal.SIGTERM) if rank and next(calls) == interrupt_at else None
        )
        solver = tl.MiniBatch(partial(torch.optim.Adam, lr=0.05), accumulate=accumulate)
        record(name, quiet(solver, **{"l1": 0.1, "max_iter": 3} | options), model, share(batches, 2), dev=batches)

    noisy("unbroken", run_dir="auto")
    noisy("interrupted", 3, run_dir="run")
    noisy("resumed", run_dir="run", resume=True)

    by_steps = {"accumulate": 2, "l1": 0, "eval_steps": 3}
    noisy("by steps", **by_steps)
    for steps in range(1, 6):
        noisy(f"first {steps}", max_steps=steps, run_dir=f"steps{steps}", **by_steps)
        noisy(f"after {steps}", run_dir=f"steps{steps}", resume=True, **by_steps)

    model, batches = tagging()
    joined = tl.MiniBatch(partial(torch.optim.SGD, lr=0.1), shuffle=False, accumulate=3)
    record("accumulated", quiet(joined, max_iter=1), model, iter(share(batches, 1)))

    model, batches = tagging()
    batches[3][0][2, 0, 0] = math.nan
    record("nan lbfgs", quiet(), model, share(batches, 2))
    record("nan ddp", quiet(SGD), model, share(batches, 2))
    record("perceptron", quiet(tl.Perceptron()), *counts())
    record("shapes", quiet(), tl.CRF(3 + rank), batches)
    if rank == 0:
        record("alone", quiet(l2=0.5, distributed=False), *tagging())

    model, batches = tagging()
    calls = iter(range(999))
    model.encoder.register_forward_hook(
        lambda *_: os.kill(os.getpid(), signal.SIGKILL) if rank and next(calls) == 9 else None
    )
    record("killed", quiet(l2=0.5), model, share(batches, 2))


if __name__ == "__main__":
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=Path("store").absolute().as_uri(), rank=int(sys.argv[1]), world_size=2)
    main(dist.get_rank())
