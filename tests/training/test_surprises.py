"""Cases in which a training loop can go wrong without a word."""

import io
import math
import os
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchlinear as tl
from tests.training.problems import classification, flat, quiet, tagging
from torchlinear.training.checkpoint import load_checkpoint, save_checkpoint
from torchlinear.training.distributed import Ranks

ADAM = tl.MiniBatch(partial(torch.optim.Adam, lr=0.05))


@pytest.mark.parametrize("solver", [None, ADAM])
def test_resuming_with_other_dev_data_is_refused_and_the_same_data_may_be_shuffled(solver):
    def train(iterations, seed):
        dev = TensorDataset(*map(torch.cat, zip(*classification(seed=seed)[1])))
        trainer = quiet(solver, max_iter=iterations, run_dir="run", resume=True)
        return trainer.fit(*classification(), dev=DataLoader(dev, 50, shuffle=True))

    train(2, seed=1)
    with pytest.raises(ValueError, match=r"cannot resume.*dev\.checksum"):
        train(4, seed=2)
    assert train(4, seed=1).iterations == 4


def test_a_resumed_run_keeps_judging_by_the_same_score():
    def train(iterations, scores):
        trainer = quiet(max_iter=iterations, run_dir="run", resume=True)
        return trainer.fit(*classification(), score=lambda model: scores)

    train(1, {"accuracy": 0.9})
    assert train(2, {"f1": 0.5, "accuracy": 0.95}).best_iteration == 2
    with pytest.raises(ValueError, match="chosen by 'accuracy'"):
        train(3, {"f1": 0.6})


def test_dev_and_score_are_both_used_and_score_decides():
    model, batches = classification()
    falling = iter(range(0, -9, -1))
    result = quiet(max_iter=3).fit(model, batches, dev=batches, score=lambda model: {"mine": next(falling)})
    assert list(result.dev_scores) == ["mine", "accuracy", "log_likelihood"] and result.best_iteration == 1


def test_the_last_scoring_reaches_the_logs():
    model, batches = classification()
    result = tl.Trainer(max_iter=3, eval_every=2, run_dir="run").fit(model, batches, dev=batches)
    assert str(result.history[-1]["dev_accuracy"]) in Path("run/metrics.jsonl").read_text().splitlines()[-1]
    assert [event.step for event in EventAccumulator("run").Reload().Scalars("dev/accuracy")] == [2, 3]


@pytest.mark.parametrize("options", [{"l1": 0.1}, {}])
@pytest.mark.parametrize("autocast", [None, torch.float16])
def test_a_gradient_that_is_not_finite_under_a_finite_loss_is_reported(options, autocast):
    model, batches = classification()
    model.encoder.weight.register_hook(lambda gradient: gradient * math.nan)
    with pytest.raises(ValueError, match=r"in batch \d.*gradient is not finite, though the loss is"):
        quiet(tl.MiniBatch(partial(torch.optim.SGD, lr=0.1), autocast=autocast), **options).fit(model, batches)
    assert flat(model).isfinite().all()


@pytest.mark.parametrize("scoring", [{}, {"eval_steps": 4}])
def test_a_submodule_in_eval_stays_so_and_a_model_wholly_in_eval_is_trained(scoring):
    model, batches = classification()
    frozen, dropout, seen = nn.BatchNorm1d(6).eval(), nn.Dropout(0.1), []
    model.encoder = nn.Sequential(frozen, dropout, model.encoder)
    dropout.register_forward_hook(lambda *_: seen.append(dropout.training) if torch.is_grad_enabled() else None)
    quiet(ADAM, max_iter=2, **scoring).fit(model, batches, dev=batches)
    assert not frozen.running_mean.any() and not frozen.training and dropout.training and seen == [True] * 12
    quiet(ADAM, max_iter=1).fit(model.eval(), batches)
    assert frozen.running_mean.all() and seen == [True] * 18 and not dropout.training


def test_a_pretrained_encoder_left_in_eval_gets_a_warning():
    model, batches = classification()
    model.encoder.from_pretrained = model.encoder.config = object()
    model.encoder.eval()
    with pytest.warns(UserWarning, match=r"encoder is in eval\(\) mode.*model\.train\(\)"):
        quiet(ADAM, max_iter=1).fit(model, batches)


@pytest.mark.parametrize(("solver", "rate"), [(None, 0), (ADAM, 0.5)])
def test_gradients_of_an_rnn_are_taken_in_training_mode_as_cudnn_needs(solver, rate):
    class Recurrent(nn.LSTM):
        def forward(self, inputs):
            seen.add((torch.is_grad_enabled(), self.training, self.dropout))
            return super().forward(inputs)[0]

    seen, batches = set(), tagging([3])[1]
    model = tl.CRF(3, encoder=Recurrent(5, 3, num_layers=2, dropout=0.5, batch_first=True))
    quiet(solver, max_iter=2).fit(model, batches, dev=batches)
    assert seen == {(True, True, rate), (False, False, 0.5)} and model.encoder.dropout == 0.5


def test_runs_whose_folders_end_alike_are_not_one_row_of_hyperparameters():
    for name, l2 in ("weak", 0.1), ("strong", 10):
        tl.Trainer(l2=l2, max_iter=1, run_dir=f"{name}/seed0").fit(*classification())
        (content,) = EventAccumulator(f"{name}/seed0").Reload().PluginTagToContent("hparams").values()
        # TensorBoard gives a run with no group a row of its own.
        assert parse_session_start_info_plugin_data(content).group_name == ""


def test_what_is_printed_under_the_bar_reaches_a_redirected_standard_output(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    log, terminal = io.StringIO(), Terminal()
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stdout", log)
    monkeypatch.setattr(sys, "stderr", terminal)
    quiet(max_iter=2).fit(*classification(), score=lambda model: print("scored") or {"f1": 1})
    assert log.getvalue() == "scored\n" * 2 and "LBFGS" in terminal.getvalue()


def test_a_notebook_shows_progress(monkeypatch):
    shown = []
    handle = SimpleNamespace(update=lambda content, raw: shown.append(content["text/plain"]))
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: SimpleNamespace(kernel=1)))
    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(display=lambda *_, **__: handle))
    quiet(max_iter=2).fit(*classification())
    assert shown[0].startswith("LBFGS 1/2  objective") and shown[-1].startswith("LBFGS 2/2  objective")


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="needs the list of mapped files")
def test_a_loaded_checkpoint_does_not_keep_its_file_mapped():
    save_checkpoint(Path("file"), {"weights": torch.ones(9999)})
    loaded = load_checkpoint(Path("file"))
    assert str(Path("file").resolve()) not in Path("/proc/self/maps").read_text() and loaded["weights"].all()


def test_each_rank_takes_its_own_card_and_an_error_of_nccl_keeps_its_cause(monkeypatch):
    cards = []
    for name, value in {"is_initialized": True, "get_rank": 1, "get_world_size": 2}.items():
        monkeypatch.setattr(dist, name, lambda value=value: value)
    monkeypatch.setattr(torch.cuda, "set_device", cards.append)
    ranks = Ranks(torch.device("cuda", 1))
    assert cards == [torch.device("cuda", 1)]
    with pytest.raises(RuntimeError, match="Duplicate GPU"), ranks.communicating():
        raise RuntimeError("NCCL error: invalid usage\nDuplicate GPU detected")
    with pytest.raises(ConnectionError, match="rank 1 of 2 lost contact"), ranks.communicating():
        raise RuntimeError("NCCL error: remote process exited or there was a network error")
