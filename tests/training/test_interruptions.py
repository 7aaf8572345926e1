import errno
import json
import os
import signal
import subprocess
import sys
import threading
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.optim import Adam, lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

import torchlinear as tl
from tests.training.problems import classification, flat, quiet, tagging
from torchlinear.text.files import check_writable, replacing
from torchlinear.training import signals
from torchlinear.training.checkpoint import load_checkpoint, save_checkpoint
from torchlinear.training.solvers.l2sgd import L2SGD
from torchlinear.training.solvers.online import AROW, PassiveAggressive

CHECKPOINT = Path("run/checkpoint.safetensors")
MINI_BATCH = tl.MiniBatch(
    partial(Adam, lr=0.05), scheduler=lambda optimizer, steps: lr_scheduler.MultiStepLR(optimizer, [4, 15])
)


def signal_at(call, number=signal.SIGINT):
    """A function that raises the signal the `call`th time it is called."""
    calls = iter(range(1, 10**6))
    return lambda *_: signal.raise_signal(number) if next(calls) == call else None


@pytest.mark.parametrize(
    ("solver", "penalty"),
    [
        (tl.LBFGS(memory=2), {"l2": 0.1}),
        (tl.LBFGS(), {"l1": 0.1}),
        (MINI_BATCH, {"l1": 0.1, "l2": 0.1}),
        (tl.GIS(), {"l2": 0.1}),
        (tl.Perceptron(), {}),
        (PassiveAggressive(), {}),
        (AROW(), {}),
        (L2SGD(), {"l2": 0.1}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_every_solver_resumes_to_the_unbroken_result(solver, penalty, monkeypatch):
    corpus = tl.datasets.load("sample")

    def train(**options):
        trainer = quiet(solver, max_iter=5, **penalty, **options)
        return tl.Tagger("crf", features="word").fit(corpus.inputs[:60], corpus.labels[:60], trainer=trainer)

    unbroken = train()
    step, interrupt = type(solver).step, signal_at(2)
    monkeypatch.setattr(type(solver), "step", lambda self: interrupt() or step(self))
    stopped = train(run_dir="run").result
    assert stopped.stop_reason == "interrupted" and stopped.iterations < unbroken.result.iterations
    resumed = train(run_dir="run", resume=True)
    assert resumed.result.history[0] == stopped.history[0]
    assert flat(resumed.model).equal(flat(unbroken.model))
    assert (resumed.result.objective, resumed.result.iterations) == (
        unbroken.result.objective,
        unbroken.result.iterations,
    )


@pytest.mark.parametrize("source", ["list", "loader", "loader with a generator"])
@pytest.mark.parametrize("call", [3, 6, 10])
def test_mini_batches_resume_within_an_epoch_with_dropout_and_shuffling(source, call):
    def train(hook=None, **options):
        model, batches = classification()
        model.encoder = nn.Sequential(nn.Dropout(0.3), model.encoder)
        if source != "list":
            generator = torch.Generator().manual_seed(5) if "generator" in source else None
            batches = DataLoader(TensorDataset(*map(torch.cat, zip(*batches))), 20, shuffle=True, generator=generator)
        if hook:
            model.encoder.register_forward_hook(hook)
        return quiet(MINI_BATCH, l1=1, max_iter=3, **options).fit(model, batches), flat(model)

    unbroken, weights = train()
    assert train(signal_at(call, signal.SIGTERM), run_dir="run")[0].iterations == call // 6
    resumed, resumed_weights = train(run_dir="run", resume=True)
    assert resumed_weights.equal(weights)
    assert [row["nll"] for row in resumed.history] == [row["nll"] for row in unbroken.history]
    assert len(Path("run/metrics.jsonl").read_text().splitlines()) == 3


def test_a_run_can_be_extended_and_a_finished_one_is_not_repeated():
    def train(**options):
        model, batches = tagging()
        return quiet(l2=0.5, eval_every=2, **options).fit(model, batches, dev=batches[:2]), flat(model)

    unbroken, weights = train()
    train(max_iter=3, run_dir="run", resume=True)
    for _ in range(2):
        resumed, resumed_weights = train(run_dir="run", resume=True)
        assert (resumed.iterations, resumed.best_iteration) == (unbroken.iterations, unbroken.best_iteration)
        assert resumed.stop_reason == "converged" and resumed_weights.equal(weights)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_cleanly_with_the_best_weights(number):
    model, batches = classification()
    handler, interrupt, seen = signal.getsignal(number), signal_at(3, number), []

    def score(model):
        seen.append(flat(model))
        return interrupt() or {"f1": -len(seen)}

    result = quiet(l2=1).fit(model, batches, score=score)
    assert (result.stop_reason, result.signal, result.iterations) == ("interrupted", number, 3)
    assert flat(model).equal(seen[0]) and signal.getsignal(number) is handler


def test_a_second_ctrl_c_does_not_wait(monkeypatch):
    monkeypatch.setattr(signals, "_ECHO_SECONDS", -1)
    with pytest.raises(KeyboardInterrupt):
        quiet().fit(*classification(), score=lambda model: [signal.raise_signal(signal.SIGINT) for _ in range(2)])


def test_training_works_outside_the_main_thread():
    results = []
    thread = threading.Thread(target=lambda: results.append(quiet(l2=1).fit(*classification())))
    thread.start()
    thread.join()
    assert results[0].stop_reason == "converged"


def test_changed_data_and_options_are_refused_by_name():
    def resume(solver=None, problem=None, metadata=None, **options):
        trainer = quiet(solver or MINI_BATCH, **{"l2": 1, "max_iter": 1, "run_dir": "run", "resume": True, **options})
        trainer.fit(*(problem or classification()), metadata=metadata)

    resume()
    before = CHECKPOINT.read_bytes()
    model, batches = classification()
    batches[2][0][3, 1] += 1e-3
    for message, change in [
        ("l2 was 1.0 and is now 2.0", {"l2": 2}),
        ("seed was 0", {"seed": 1}),
        ("solver.name was 'MiniBatch' and is now 'LBFGS'", {"solver": tl.LBFGS()}),
        ("solver.optimizer.lr was 0.05", {"solver": tl.MiniBatch(partial(Adam, lr=0.1))}),
        ("data.checksum", {"problem": (model, batches)}),
        ("data.sequences was 120 and is now 100", {"problem": classification(count=100)}),
        ("model.parameters.encoder.weight", {"problem": classification(features=7)}),
        ("metadata.features", {"metadata": {"features": "word"}}),
    ]:
        with pytest.raises(ValueError, match=message):
            resume(**change)
    assert CHECKPOINT.read_bytes() == before


def test_a_checkpoint_is_plain_safetensors_and_keeps_its_structure():
    tensors = [torch.ones(2, 3).T.bfloat16(), torch.tensor(True), torch.zeros(0, 2), torch.arange(3)]
    tensors += [tensors[-1], tensors[-1][1:]]
    plain = {1: (2.5, None, float("-inf")), "tensor": ["x", {"tuple": 1}], "counts": Counter({3: 1})}
    save_checkpoint(Path("file"), {"tensors": tensors, "plain": plain})
    loaded = load_checkpoint(Path("file"))
    torch.testing.assert_close(loaded["tensors"], tensors)
    assert loaded["plain"] == plain and isinstance(loaded["plain"]["counts"], Counter)
    Path("other").touch()
    assert Path("file").stat().st_mode == Path("other").stat().st_mode
    assert load_file("file")["state/tensors/3"].tolist() == [0, 1, 2]
    with pytest.raises(TypeError, match="state/hook is a function"):
        save_checkpoint(Path("file"), {"hook": lambda: None})

    content = Path("file").read_bytes()
    for damaged in (b"", content[:5], content[:40], content[:-1], content.replace(b"torchlinear_", b"somethingels")):
        Path("file").write_bytes(damaged)
        with pytest.raises(ValueError, match="file is damaged"):
            load_checkpoint(Path("file"))
    Path("file").write_bytes(content.replace(b'checkpoint":"2"', b'checkpoint":"3"'))
    with pytest.raises(ValueError, match="format 3"):
        load_checkpoint(Path("file"))


@pytest.mark.parametrize("room", [0, 700, 9_000, 17_000])
def test_a_full_disk_leaves_the_last_checkpoint_whole(room):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def train(fill_at=None, **options):
        model, batches = classification()
        calls = iter(range(99))

        def score(model):
            if next(calls) == fill_at:
                resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
            return {"constant": 0}

        try:
            quiet(l2=1, max_iter=6, checkpoint_every=0, **options).fit(model, batches, score=score)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        return flat(model)

    with pytest.raises(OSError, match="run/") as caught:
        train(2, run_dir="run")
    assert caught.value.errno == errno.EFBIG
    assert len(load_checkpoint(CHECKPOINT)["run"]["history"]) == 2
    assert all(json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines())
    assert not list(Path("run").glob(".*"))
    assert train(run_dir="run", resume=True).equal(train())


def test_replacing_leaves_the_old_file_and_follows_a_link():
    Path("old").write_text("good")
    Path("link").symlink_to("old")
    with pytest.raises(KeyboardInterrupt), replacing("link") as draft:
        draft.write_bytes(b"ha")
        raise KeyboardInterrupt
    assert sorted(os.listdir()) == ["link", "old"] and Path("old").read_text() == "good"
    with replacing("link") as draft:
        draft.write_bytes(b"new")
    assert Path("link").is_symlink() and Path("old").read_text() == "new"
    for path in ("missing/model", ".", "old/model"):
        with pytest.raises(OSError, match=path):
            check_writable(path)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.heavy
def test_runs_killed_at_many_moments_resume_to_the_unbroken_result():
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    subprocess.run([sys.executable, "-m", "tests.training.killed_runs"], env=environment, check=True, timeout=600)
