"""Mini-batch training by steps: accumulation, limits, streams, and resuming anywhere."""

import copy
import itertools
import json
import math
import random
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.optim import SGD, Adam, lr_scheduler
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import torchlinear as tl
from tests.training.problems import classification, flat, quiet, tagging
from torchlinear.training.checkpoint import load_checkpoint

ADAM = partial(Adam, lr=0.05)


class Stream:
    """Batches with no length, which count how many have been read."""

    def __init__(self, batches):
        self.batches, self.read = batches, 0

    def __iter__(self):
        for batch in self.batches:
            self.read += 1
            yield batch


class Endless(IterableDataset):
    """Noisy batches for ever, drawn from the same generator as dropout."""

    def __iter__(self):
        while True:
            inputs = torch.randn(random.randint(3, 9), 6)
            yield inputs, inputs[:, :3].argmax(1)


class VaryingSampler:
    """Shuffles, and cuts batches of random sizes, as a sampler with a budget of tokens does."""

    def __init__(self):
        self.counts = []

    def __len__(self):
        return 4  # an estimate, and too low

    def __iter__(self):
        order, batches = torch.randperm(120).tolist(), []
        while order:
            size = random.randint(5, 40)
            batches, order = [*batches, order[:size]], order[size:]
        self.counts.append(len(batches))
        return iter(batches)


def dataset(batches):
    return TensorDataset(*map(torch.cat, zip(*batches)))


@pytest.mark.parametrize("penalty", [{}, {"l1": 0.5, "l2": 0.5}])
def test_four_accumulated_batches_of_unequal_size_give_the_weights_of_one_large_batch(penalty):
    model, ((inputs, labels, mask),) = tagging([7])
    parts = [inputs.double().repeat(5, 1, 1) + torch.arange(20)[:, None, None] / 9, labels.repeat(5, 1)]
    parts += [mask.repeat(5, 1), torch.linspace(0.5, 2, 20).double()]
    small = list(zip(*(part.split([1, 9, 3, 7]) for part in parts)))
    accumulated, large = model.double(), copy.deepcopy(model).double()
    sgd = partial(SGD, lr=0.1, momentum=0.5)
    result = quiet(tl.MiniBatch(sgd, accumulate=4, clip=3), max_iter=5, **penalty).fit(accumulated, small)
    quiet(tl.MiniBatch(sgd, clip=3), max_iter=5, **penalty).fit(large, [parts])
    assert result.steps == 5 and flat(large).any()
    torch.testing.assert_close(flat(accumulated), flat(large), atol=1e-12, rtol=0)


def test_an_accumulated_step_is_the_mean_loss_of_its_batches_and_a_short_last_step_counts_less():
    model, batches = classification(batch_size=[10, 50, 35, 25])
    by_hand = copy.deepcopy(model)
    for step, divisor in (batches[:3], 95), (batches[3:], 60):
        by_hand.zero_grad()
        (by_hand.loss(*map(torch.cat, zip(*step)), reduction="sum") / divisor).backward()
        SGD(by_hand.parameters(), lr=0.5).step()
    quiet(tl.MiniBatch(partial(SGD, lr=0.5), accumulate=3, shuffle=False), max_iter=1).fit(model, batches)
    torch.testing.assert_close(flat(model), flat(by_hand))


@pytest.mark.parametrize(("steps", "epochs"), [(4, 0), (6, 1), (75, 12)])
def test_max_steps_ends_the_run_and_the_schedule(steps, epochs):
    def decay(optimizer, steps):
        return lr_scheduler.LinearLR(optimizer, 1, 0, steps)

    trainer = quiet(tl.MiniBatch(ADAM, scheduler=decay), max_steps=steps).with_defaults(max_iter=3)
    result = trainer.fit(*classification())
    assert (result.stop_reason, result.steps, result.iterations) == ("max_steps", steps, epochs)
    assert result.history[-1]["step"] == steps and result.history[-1]["learning_rate"] == pytest.approx(0, abs=1e-9)


def test_scoring_by_steps_keeps_the_best_weights_and_has_patience():
    model, batches = classification()
    model.encoder = nn.Sequential(nn.Dropout(0.3), model.encoder)
    unscored, seen, scores = copy.deepcopy(model), [], iter([0.1, 0.5, 0.4, 0.3])

    def score(model):
        assert not model.encoder[0].training
        seen.append(flat(model))
        return {"f1": next(scores)}

    result = quiet(tl.MiniBatch(ADAM), eval_steps=4, patience=2).fit(model, batches, score=score)
    assert [(row["iteration"], row["step"]) for row in result.history] == [(1, 4), (1, 6), (2, 8), (2, 12), (3, 16)]
    assert [row["step"] for row in result.history if "dev_f1" in row] == [4, 8, 12, 16]
    assert (result.stop_reason, result.best_step, result.best_iteration) == ("early_stopping", 8, 2)
    quiet(tl.MiniBatch(ADAM), max_steps=8).fit(unscored, batches)
    assert flat(model).equal(seen[1]) and flat(model).equal(flat(unscored))


def test_tensorboard_has_the_loss_rates_and_gradient_norm_by_step():
    model, batches = tagging()
    by_hand, expected = copy.deepcopy(model), []

    def make(model):
        optimizer = SGD(tl.parameter_groups(model, transitions_lr=0.4), lr=0.1)
        return optimizer, lr_scheduler.ExponentialLR(optimizer, 0.5)

    optimizer, scheduler = make(by_hand)
    for batch in batches:
        optimizer.zero_grad()
        by_hand.loss(*batch).backward()
        norm = torch.cat([weight.grad.flatten() for weight in by_hand.parameters()]).norm()
        expected.append([by_hand.loss(*batch, reduction="token_mean").item(), norm.item(), *scheduler.get_last_lr()])
        optimizer.step()
        scheduler.step()
    optimizer, scheduler = make(model)
    solver = tl.MiniBatch(optimizer, scheduler=scheduler, shuffle=False)
    tl.Trainer(solver, max_iter=1, log_steps=1, run_dir="run").fit(model, batches)
    events = EventAccumulator("run").Reload()
    for name, values in zip(["loss", "gradient_norm", "learning_rate", "learning_rate_1"], zip(*expected)):
        assert [event.step for event in events.Scalars(f"train/{name}")] == [1, 2, 3, 4, 5]
        assert [event.value for event in events.Scalars(f"train/{name}")] == pytest.approx(values, rel=1e-5)


def test_the_data_is_read_once_an_epoch_and_a_stream_trains_as_a_list_does():
    model, batches = classification(batch_size=[50, 5, 40, 25])
    listed, stream, dev, calls = copy.deepcopy(model), Stream(batches), Stream(batches[:1]), []
    model.encoder.register_forward_hook(lambda module, *_: calls.append(module.training))
    solver = tl.MiniBatch(ADAM, shuffle=False)
    tl.Trainer(solver, max_iter=3).fit(model, stream, dev=dev)
    assert (stream.read, dev.read, sum(calls)) == (12, 3, 12)
    quiet(solver, max_iter=3).fit(listed, batches, dev=batches[:1])
    assert flat(model).equal(flat(listed))


def test_a_generator_is_one_epoch_and_an_endless_stream_stops_at_max_steps():
    model, batches = classification()
    result = quiet(tl.MiniBatch(ADAM)).fit(model, iter(batches))
    assert (result.iterations, result.steps) == (1, 6)
    result = quiet(tl.MiniBatch(ADAM), max_steps=60).fit(model, itertools.cycle(batches), dev=batches)
    assert result.steps == 60 and result.dev_scores["accuracy"] > 0.65 and math.isfinite(result.objective)


@pytest.mark.parametrize("l2", [0, 0.1])
def test_a_sampler_may_give_another_number_of_batches_in_each_epoch(l2):
    model, batches = classification()
    sampler, rows = VaryingSampler(), []
    model.encoder.register_forward_hook(lambda module, _, scores: rows.append(len(scores) * module.training))
    solver = tl.MiniBatch(ADAM, scheduler=lambda optimizer, steps: lr_scheduler.OneCycleLR(optimizer, 0.1, steps))
    quiet(solver, l2=l2, max_iter=8, seed=1).fit(model, DataLoader(dataset(batches), batch_sampler=sampler))
    assert len(set(sampler.counts)) > 2 and sum(rows) == 8 * 120


@pytest.mark.parametrize("source", ["list", "sampler", "endless", "generator"])
@pytest.mark.parametrize("how", ["max_steps", "signal", "crash"])
def test_a_run_with_accumulation_resumes_exactly_at_any_step(source, how):
    def train(hook=None, **options):
        model, dev = classification()
        model.encoder = nn.Sequential(nn.Dropout(0.3), model.encoder)
        calls = itertools.count(1)
        model.encoder.register_forward_hook(lambda module, *_: hook(next(calls)) if hook and module.training else None)
        batches = {
            "list": dev[:5],
            "sampler": DataLoader(dataset(dev), batch_sampler=VaryingSampler()),
            "endless": DataLoader(Endless(), batch_size=None),
            "generator": iter(Endless()),
        }[source]
        trainer = quiet(tl.MiniBatch(ADAM, accumulate=2), **{"max_steps": 8, "eval_steps": 2, "log_steps": 3} | options)
        result = trainer.fit(model, batches, dev=dev[:1], score=lambda model: {"later is better": 0})
        timeless = [{name: value for name, value in row.items() if "second" not in name} for row in result.history]
        return flat(model).tolist(), timeless

    def crash(call):
        if call == 2 * step:
            raise MemoryError

    unbroken = train()
    for step in (2, 3, 4, 5):
        folder = {"run_dir": f"run{step}", "resume": True}
        if how == "crash":
            with pytest.raises(MemoryError):
                train(crash, checkpoint_steps=1, checkpoint_every=None, **folder)
        elif how == "signal":
            train(lambda call: signal.raise_signal(signal.SIGINT) if call == 2 * step - 1 else None, **folder)  # noqa: B023
        else:
            train(max_steps=step, **folder)
        assert 0 < load_checkpoint(Path(f"run{step}/checkpoint.safetensors"))["solver"]["steps"][0] < 8
        assert train(**folder) == unbroken
        assert len(Path(f"run{step}/metrics.jsonl").read_text().splitlines()) == len(unbroken[1])


@pytest.mark.parametrize("make", [random.Random, np.random.default_rng, np.random.RandomState])
def test_a_sampler_with_a_generator_of_its_own_resumes_exactly(make):
    class Shuffling:
        def __init__(self):
            self.rng = make(0)

        def __iter__(self):
            order = list(range(120))
            self.rng.shuffle(order)
            return iter(order)

    def train(steps, **options):
        model, batches = classification()
        loader = DataLoader(dataset(batches), 60, sampler=Shuffling())
        quiet(tl.MiniBatch(ADAM), max_steps=steps, **options).fit(model, loader)
        return flat(model)

    train(5, run_dir="run")
    assert train(8, run_dir="run", resume=True).equal(train(8))


@pytest.mark.parametrize("steps", [4, 9])
def test_changed_data_is_refused_though_it_was_never_counted(steps):
    def train(change, steps):
        model, batches = classification()
        batches[2][0][3, 1] += change
        quiet(tl.MiniBatch(ADAM, shuffle=False), max_steps=steps, run_dir="run", resume=True).fit(model, batches)

    train(0, steps)
    with pytest.raises(ValueError, match=r"cannot resume.*data\.checksum"):
        train(1e-3, 12)
    assert json.loads(Path("run/result.json").read_text())["steps"] == steps


def test_what_cannot_work_by_steps_is_refused_by_name():
    model, batches = classification()
    adam, decaying = tl.MiniBatch(ADAM), tl.MiniBatch(ADAM, scheduler=lr_scheduler.CosineAnnealingLR)
    for error, message, call in [
        (ValueError, "max_steps counts the steps of MiniBatch", lambda: quiet(max_steps=3).fit(model, batches)),
        (ValueError, "eval_steps needs dev", lambda: quiet(adam, eval_steps=3).fit(model, batches)),
        (ValueError, "only one of them", lambda: quiet(adam, eval_steps=3, eval_every=2)),
        (ValueError, "accumulate must be", lambda: tl.MiniBatch(ADAM, accumulate=0)),
        (ValueError, "weight_decay", lambda: quiet(adam, l2=1, max_steps=3).fit(model, Endless())),
        (ValueError, "pass max_steps", lambda: quiet(decaying).fit(model, iter(batches))),
        (TypeError, "only once", lambda: quiet(adam, max_iter=2).fit(model, iter(batches))),
        (ValueError, "nothing in epoch 2", lambda: quiet(adam, max_steps=99).fit(model, Stream(iter(batches)))),
        (ValueError, "nothing to train on", lambda: quiet(adam, max_steps=99).fit(model, [])),
    ]:
        with pytest.raises(error, match=message):
            call()
