"""The GPU benchmark's own logic, run small on the CPU."""

import re
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import torchlinear as tl
from benchmarks import gpu


@pytest.fixture(autouse=True)
def _brief(monkeypatch):
    pytest.importorskip("torchcrf")
    monkeypatch.setattr(gpu, "SECONDS_A_CELL", 0.0)


def report(*options, code=0, tagger=False):
    options = *options, *["--no-tagger"] * (not tagger)
    assert gpu.main(["--device", "cpu", "--small", "--output", "table.md", *options]) == code
    return Path("table.md").read_text()


@pytest.mark.heavy
def test_it_writes_a_full_table_that_names_the_device():
    text = report(tagger=True)
    assert "not a GPU" in text and "| torchlinear | softmax | pytorch-crf | reference |" in text
    assert (
        len(re.findall(r"^\| \w+ \| 2 \| 8 \| 9 \| b?float\d+ (\| [\d,.]+ ){4}(\| [\d,.]+x ){2}\|$", text, re.M)) == 4
    )
    assert all(f"| {work} |" in text for work in (*gpu.QUESTIONS, "paired", "cpu"))


def test_a_missing_peer_is_an_error_unless_it_is_left_out(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torchcrf", None)
    with pytest.raises(SystemExit):
        report()
    assert gpu.NO_PEER in capsys.readouterr().err
    assert "| softmax | reference |" in report("--without-peer", "--minutes", "0")


def test_cells_beyond_the_time_limit_are_not_run():
    assert "| loss | 2 | 8 | 3 | float32 | not run | not run |" in report("--minutes", "0")


def test_contenders_that_disagree_are_not_compared(monkeypatch):
    monkeypatch.setattr(tl.CRF, "loss", lambda *arguments, loss=tl.CRF.loss: 2 * loss(*arguments))
    with pytest.raises(SystemExit, match="pytorch-crf gives a loss of"):
        report()


def test_a_row_is_on_disk_before_the_next_begins(monkeypatch):
    def decode(*arguments):
        assert "| loss | 2 | 8 | 3 |" in Path("table.md").read_text()
        raise KeyboardInterrupt

    monkeypatch.setattr(tl.CRF, "decode", decode)
    with pytest.raises(KeyboardInterrupt):
        report()


@pytest.mark.parametrize(
    ("error", "shown", "code"), [(torch.OutOfMemoryError, "out of memory", 0), (RuntimeError, "FAILED", 1)]
)
def test_a_cell_that_raises_costs_only_itself(error, shown, code, monkeypatch):
    monkeypatch.setattr(tl.CRF, "decode", mock.Mock(side_effect=error))
    rows = [row for row in report(code=code).splitlines() if shown in row]
    assert len(rows) == 5 and all(row.startswith("| decode |") for row in rows)


def test_asking_for_a_card_that_is_not_there_is_a_clear_error(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit):
        gpu.main(["--device", "cuda"])
    assert "no CUDA device" in capsys.readouterr().err


@pytest.mark.slow
def test_with_no_card_it_reports_counts(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert gpu.main(["--output", "table.md", "--against", str(gpu.ROOT)]) == 0
    text = Path("table.md").read_text()
    assert "not GPU times" in text and re.search(r"K=17, paired \| \d+ / \d+ / \d+ \|", text)
    assert re.search(r"\| decode \| \d+ \| \d+ \| [\d.]+ \|", text)
