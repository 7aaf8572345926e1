import json
import math
import random
from functools import partial
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import torchlinear as tl
from tests.training.problems import classification, flat, objective_of, quiet, tagging
from torchlinear.inference.layout import Layout
from torchlinear.training.objective import Objective

ADAM = tl.MiniBatch(partial(torch.optim.Adam, lr=0.05))


def test_the_chunked_gradient_equals_the_whole_one():
    model, chunks = classification(batch_size=7)
    nn.init.normal_(model.encoder.weight)
    whole = model.loss(*map(torch.cat, zip(*chunks)), reduction="sum")
    expected = torch.cat([part.flatten() for part in torch.autograd.grad(whole, model.parameters())])
    objective = Objective(model, chunks)
    gradient = objective.zeros() + 9
    assert objective.nll(gradient) == pytest.approx(whole.item(), rel=1e-6)
    torch.testing.assert_close(gradient, expected)
    assert model.encoder.weight.grad is None


def test_a_weight_of_two_is_a_duplicate():
    (first, batches), (second, _) = tagging(), tagging()
    weighted = [(*batch, torch.full((4,), 2.0 if number == 0 else 1.0)) for number, batch in enumerate(batches)]
    assert quiet(l2=1).fit(first, weighted).objective == pytest.approx(
        quiet(l2=1).fit(second, batches + batches[:1]).objective, rel=1e-5
    )


def test_the_penalty_covers_what_is_named_and_frozen_weights_stay():
    model, batches = tagging()
    model.encoder.bias.requires_grad_(False)
    quiet(l1=1000, penalize=["transitions"]).fit(model, batches)
    assert not model.transitions.weight.any() and not model.encoder.bias.any() and model.encoder.weight.all()
    with pytest.raises(ValueError, match=r"'encodr'.*encoder\.weight"):
        quiet(l2=1, penalize="encodr").fit(model, batches)


def test_early_stopping_keeps_the_best_weights():
    model, batches = classification()
    scores, seen = iter([0.1, 0.5, 0.4, math.nan, 0.3, 0.9]), []

    def score(model):
        seen.append(flat(model))
        return {"f1": next(scores), "other": len(seen)}

    result = quiet(l2=1, patience=3).fit(model, batches, score=score)
    assert (result.stop_reason, result.iterations, result.best_iteration) == ("early_stopping", 5, 2)
    assert flat(model).equal(seen[1]) and result.dev_scores == {"f1": 0.5, "other": 2}
    assert result.objective == pytest.approx(objective_of(model, batches, l2=1), rel=1e-6)


def test_the_last_iteration_is_always_scored():
    model, batches = classification()
    result = quiet(max_iter=5, eval_every=2).fit(model, batches, dev=batches)
    assert [row["iteration"] for row in result.history if "dev_accuracy" in row] == [2, 4, 5]


@pytest.mark.parametrize("form", ["mask", "ignored", "packed"])
def test_dev_scores_count_only_live_tokens(form):
    (model, batches), (_, ((inputs, labels, mask),)) = tagging(), tagging([9], seed=1)
    mask[:, 1] = False
    dev = {
        "mask": (inputs, labels, mask),
        "ignored": (inputs, labels.masked_fill(~mask, -100)),
        "packed": (inputs.flatten(0, 1), labels.masked_fill(~mask, -100).flatten(), Layout.from_lengths([9] * 4)),
    }[form]
    scores = quiet(l2=0.1, max_iter=4).fit(model, batches, dev=[dev]).dev_scores
    assert scores["accuracy"] == pytest.approx((model.decode(inputs, mask) == labels)[mask].double().mean().item())
    assert scores["log_likelihood"] == pytest.approx(-model.loss(inputs, labels, mask, reduction="token_mean").item())


def test_a_seed_repeats_a_run_and_leaves_the_callers_generators_alone():
    def train(seed, **fitting):
        model, batches = classification()
        model.encoder = nn.Sequential(nn.Dropout(0.3), model.encoder)
        before = torch.get_rng_state(), random.getstate()
        quiet(ADAM, max_iter=2, seed=seed).fit(model, batches, **fitting)
        assert torch.get_rng_state().equal(before[0]) and random.getstate() == before[1]
        return flat(model)

    assert train(1).equal(train(1, score=lambda model: {"noise": 0 * torch.rand(1).item()}))
    assert not train(1).equal(train(2))


def test_defaults_fill_only_what_was_not_given():
    filled = tl.Trainer().with_defaults(solver=ADAM, l1=0.1, l2=0.2, max_iter=7)
    assert (filled.solver, filled.l1, filled.l2, filled.max_iter) == (ADAM, 0.1, 0.2, 7)
    filled = tl.Trainer(l2=0, max_iter=3).with_defaults(l1=0.1, l2=0.2, max_iter=7)
    assert (filled.l1, filled.l2, filled.max_iter) == (0, 0, 3)
    assert tl.Trainer(tl.GIS()).with_defaults(l1=0.1, l2=0.2).l1 == 0


def test_the_run_folder_holds_everything_and_tensorboard_reads_it():
    model, batches = tagging()
    names = ["<b>x</b>", "a\nb", "北京" * 20]
    result = tl.Trainer(l1=0.5, l2=0.1, max_iter=6).fit(model, batches, dev=batches, label_names=names)
    folder = result.run_dir
    assert folder.parent == Path("runs")
    assert json.loads((folder / "options.json").read_text())["l1"] == 0.5
    assert json.loads((folder / "versions.json").read_text())["torch"] == torch.__version__
    assert json.loads((folder / "result.json").read_text())["stop_reason"] == "max_iter"
    assert [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()] == result.history

    events = EventAccumulator(str(folder)).Reload()
    for tag in (
        "train/objective",
        "train/nll",
        "train/penalty",
        "train/gradient_norm",
        "weights/nonzero_weights",
        "speed/tokens_per_second",
    ):
        logged = [event.value for event in events.Scalars(tag)]
        assert logged == pytest.approx([row[tag.split("/")[1]] for row in result.history], rel=1e-6)
    assert len(events.Scalars("dev/accuracy")) == 6
    assert (
        sum(events.Histograms("weights/encoder.weight")[-1].histogram_value.bucket)
        == model.encoder.weight.count_nonzero()
    )
    assert events.Images("weights/transitions")[-1].encoded_image_string.startswith(b"\x89PNG")
    assert b"l1" in b"".join(events.PluginTagToContent("hparams").values())


def test_each_run_gets_its_own_folder_and_a_named_one_is_replaced():
    assert len({tl.Trainer(max_iter=1).fit(*classification()).run_dir for _ in range(3)}) == 3
    for iterations in (4, 2):
        tl.Trainer(max_iter=iterations, run_dir="mine").fit(*classification())
    assert len(Path("mine/metrics.jsonl").read_text().splitlines()) == 2
    assert len(list(Path("mine").glob("events*"))) == 1


def test_it_is_silent_and_writes_nothing_unless_asked(capfd):
    quiet(max_iter=2).fit(*classification())
    assert capfd.readouterr() == ("", "") and not list(Path().iterdir())
    quiet(max_iter=2, progress=True).fit(*classification(), score=lambda model: {"[red]f1\x1b": 0.5})
    out, error = capfd.readouterr()
    assert out == "" and "2/2" in error and "[red]f1 0.5" in error


@pytest.mark.parametrize("solver", [None, ADAM])
def test_a_loss_that_is_not_finite_names_the_sequence(solver):
    model, batches = tagging()
    batches[3][0][2, 0, 1] = math.nan
    with pytest.raises(ValueError, match=r"batch 3.*sequence 2"):
        quiet(solver).fit(model, batches)
    assert flat(model).isfinite().all()


def test_it_does_so_for_a_users_model_that_checks_nothing():
    class Plain(nn.Linear):
        def loss(self, inputs, labels, reduction):
            return nn.functional.cross_entropy(self(inputs), labels, reduction=reduction)

    class Lines(list):
        def origin(self, batch, row):
            return f"line {20 * batch + row}"

    _, batches = classification()
    batches[4][0][7] = math.inf
    with pytest.raises(ValueError, match="in line 87, which is sequence 7 of batch 4"):
        quiet().fit(Plain(6, 3), Lines(batches))
    model, batches = classification()
    batches[2][1][5] = 7
    with pytest.raises(ValueError, match=r"in line 45, which is sequence 5 of batch 2: label 7"):
        quiet(ADAM).fit(model, Lines(batches))


def test_bad_calls_are_refused_before_training():
    model, batches = classification()
    Path("file").touch()
    for error, message, call in [
        (TypeError, "only once", lambda: quiet().fit(model, iter(batches))),
        (TypeError, r"pass \[\(inputs, labels\)\]", lambda: quiet().fit(model, batches[0])),
        (TypeError, "loss method", lambda: quiet().fit(nn.Linear(6, 3), batches)),
        (ValueError, "nothing to train on", lambda: quiet().fit(model, [])),
        (ValueError, "no trainable", lambda: quiet().fit(tl.LogLinear(6), batches)),
        (ValueError, "patience needs dev", lambda: quiet(patience=2).fit(model, batches)),
        (ValueError, "GIS does not support l1", lambda: quiet(tl.GIS(), l1=1).fit(model, batches)),
        (OSError, "run folder file/run", lambda: quiet(run_dir="file/run").fit(model, batches)),
        (ValueError, "l2 must be", lambda: quiet(l2=math.nan)),
        (ValueError, "max_iter must be", lambda: quiet(max_iter=0)),
        (ValueError, "resume needs", lambda: tl.Trainer(resume=True)),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert not flat(model).any()
