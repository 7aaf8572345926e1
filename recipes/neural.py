"""The experiment that the neural recipes share: one encoder under each head."""

import argparse
from typing import Any

import torchlinear as tl
from recipes import common

HEADS = {"softmax": "maxent", "memm": "memm", "crf": "crf"}


def parser(description: str | None, name: str, corpus: str) -> argparse.ArgumentParser:
    """Return a parser with the flags of a neural recipe."""
    flags = common.parser(description, name)
    flags.add_argument("--head", choices=HEADS, nargs="+", default=list(HEADS), help="the heads to compare")
    flags.add_argument("--corpus", default=corpus, help="a corpus of torchlinear.datasets with a dev split")
    flags.add_argument("--epochs", type=int, help="by default, as many as suit the encoder and the corpus")
    return flags


def compare_heads(options: argparse.Namespace, **encoding: Any) -> None:
    """Train a tagger with each head, keep the epoch that is best on dev data, and write the test scores."""
    splits = ("train", "dev", "test")
    train, dev, test = (common.load(options, options.corpus, split, feature_columns=()) for split in splits)
    rows = []
    for head in options.head:
        trainer = common.trainer(options, f"{options.corpus}/{head}", max_iter=options.epochs)
        tagger = tl.Tagger(HEADS[head], device=options.device, **encoding).fit(*train, dev=dev, trainer=trainer)
        name, best = next(iter(tagger.result.dev_scores.items()))
        scores = {f"dev {name}": 100 * best, f"test {name}": 100 * tagger.evaluate(*test)[name]}
        rows.append({"head": head, "best epoch": tagger.result.best_iteration, **scores})
    common.write_table(rows, options.run_dir / options.corpus / "results.md")
