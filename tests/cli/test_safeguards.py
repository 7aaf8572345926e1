"""What the command line refuses before it can do harm, and how it names the place of an error."""

from pathlib import Path

import pytest
import torch

from tests.cli.running import CHUNKS, refusal, run
from torchlinear.training.trainer import Trainer


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-o r --run-dir r", "both the model and a folder of --run-dir"),
        ("-o r --run-dir r/first", "both the model and a folder of --run-dir"),
        ("-o runs", "both the model and a folder of --run-dir"),
        ("-o r --cache-dir r", "both the model and a folder of --cache-dir"),
        ("-o options.json --run-dir .", "one of the files of --run-dir"),
        ("-o notes.txt", "notes.txt exists and is not a model"),
    ],
)
def test_an_output_that_would_clash_or_destroy_a_file_is_refused_before_training(chunks, flags, message):
    Path("notes.txt").write_text("three years of work")
    assert message in refusal(f"train {chunks} {flags}")
    assert sorted(path.name for path in Path().iterdir()) == ["chunks.txt", "notes.txt"]
    assert Path("notes.txt").read_text() == "three years of work"


def test_an_empty_file_or_a_damaged_model_may_be_replaced(chunks):
    Path("m").touch()
    run(f"train {chunks} -o m --no-run-dir --max-iter 1")
    whole = Path("m").read_bytes()
    Path("m").write_bytes(whole[:-9])
    run(f"train {chunks} -o m --no-run-dir --max-iter 1")
    assert Path("m").read_bytes() == whole


def test_running_out_of_memory_in_torch_is_one_line_with_the_remedy(chunks, monkeypatch):
    monkeypatch.setattr(Trainer, "fit", lambda *_, **__: torch.empty(1 << 50))
    assert "out of memory; --min-count" in refusal(f"train {chunks} -o m")


def test_resuming_with_other_dev_data_is_refused_by_name(chunks):
    Path("other.txt").write_text(CHUNKS)
    run(f"train {chunks} -o m --run-dir r --dev {chunks} --max-iter 2")
    assert "dev" in refusal(f"train {chunks} -o m --run-dir r --dev other.txt --max-iter 4 --resume")
    run(f"train {chunks} -o m --run-dir r --dev {chunks} --max-iter 4 --resume")


def test_one_card_for_all_processes_is_refused(chunks, monkeypatch):
    for name, value in {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    assert "all processes on one card" in refusal(f"train {chunks} -o m --device cuda:1")


def test_an_error_found_while_encoding_names_the_line_of_the_token(chunks):
    Path("bad.txt").write_text(CHUNKS + "He PRP B-NP\nreads VBZ verb\n")
    assert "bad.txt, line 11: 'verb'" in run("train bad.txt -o m --scheme bioes").err
    Path("illegal.txt").write_text(CHUNKS + "He PRP B-NP\nreads VBZ I-VP\n")
    assert "illegal.txt, line 10: 'I-VP' cannot follow" in refusal("train illegal.txt -o m --constraints")
