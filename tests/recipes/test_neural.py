import importlib
from pathlib import Path

import pytest

from tests.pipeline.networks import toy_encoder


@pytest.mark.parametrize(
    ("name", "corpus", "score"),
    [("bilstm", "ud-english-ewt", "accuracy"), ("hybrid", "conll2002", "f1"), ("transformer", "wnut17", "f1")],
)
@pytest.mark.heavy
def test_a_quick_run_leaves_a_table_and_logs(data_root, name, corpus, score):
    encoder = ["--encoder", toy_encoder()] if name == "transformer" else []
    importlib.import_module(f"recipes.{name}").main(["--quick", *encoder])
    folder = Path("runs", name, corpus)
    header, _, *rows = (line.strip("| ").split(" | ") for line in (folder / "results.md").read_text().splitlines())
    assert header == ["head", "best epoch", f"dev {score}", f"test {score}"]
    assert [row[0] for row in rows] == ["softmax", "memm", "crf"]
    for head, epoch, *_ in rows:
        assert 1 <= int(epoch) <= 3 and list((folder / head).rglob("events.out.tfevents.*"))
