"""Which other tags a tag should depend on: Johnson's three models, longer histories, and the tags on both sides."""

import argparse
import time
from collections.abc import Iterator
from typing import Any

import torchlinear as tl
from recipes import common, johnson
from recipes.pos_tagging import CORPORA
from torchlinear.text import metrics
from torchlinear.text.features import Preset

Data = tuple[list[Any], list[Any]]
Row = tuple[str, dict[str, object]]

# The number of histories was chosen on EWT's dev set.
HMMS = {
    "single tags": {},
    "pairs of tags": {"order": 2, "unknown": "weischedel"},
    "histories": {"histories": 300},
    "TnT": {"order": 2},
    "TnT with histories": {"histories": 300, "unknown": "suffix"},
}
OWN_WORD = Preset("auto", without=["neighbours", "usage"])
# The kind, its features, and 1 or -1 for the direction in which it reads.
SIDES = {
    "previous tag": ("memm", OWN_WORD, 1),
    "next tag": ("memm", OWN_WORD, -1),
    "both": ("bidirectional", OWN_WORD, 1),
    "both, and the words around": ("bidirectional", "toutanova", 1),
}


def three_models(options: argparse.Namespace, corpus: str, train: Data, test: Data) -> Iterator[Row]:
    """Counted models that see the word and the previous tag."""
    counted = johnson.Johnson(*train)
    for model in johnson.MODELS:
        yield model, {corpus: 100 * metrics.evaluate(test[1], counted.predict(model, test[0]), scheme=None).accuracy}


def histories(options: argparse.Namespace, corpus: str, train: Data, test: Data) -> Iterator[Row]:
    """HMMs whose states are single tags, pairs of tags, or histories of any length."""
    for title, settings in HMMS.items():
        tagger = tl.Tagger("hmm", device=options.device, **settings)
        tagger.fit(*train, trainer=common.trainer(options, f"{corpus}/{title}"))
        states = len(tagger.model_labels) ** tagger.options.order
        yield title, {corpus: 100 * tagger.evaluate(*test)["accuracy"], f"{corpus} states": states}


def sides(options: argparse.Namespace, corpus: str, train: Data, test: Data) -> Iterator[Row]:
    """Log-linear models of a tag given the tag on its left, on its right, or both (Toutanova et al. 2003)."""
    for title, (kind, features, step) in SIDES.items():
        seen, unseen = ([[row[::step] for row in part] for part in data] for data in (train, test))
        tagger = tl.Tagger(kind, features=features, device=options.device)
        tagger.fit(*seen, trainer=common.trainer(options, f"{corpus}/{title}", max_iter=60))
        started, scores = time.process_time(), tagger.evaluate(*unseen)
        accuracies = {corpus: 100 * scores["accuracy"], f"{corpus} unknown": 100 * scores["unknown_accuracy"]}
        yield title, accuracies | {f"{corpus} tagging, CPU s": f"{time.process_time() - started:.1f}"}


EXPERIMENTS = {"johnson": three_models, "histories": histories, "sides": sides}


def main(arguments: list[str] | None = None) -> None:
    flags = common.parser(__doc__, "tag_context")
    flags.add_argument("--experiment", choices=EXPERIMENTS, help="run only this one")
    flags.add_argument("--corpus", choices=CORPORA, help="use only this one")
    options = flags.parse_args(arguments)
    corpora = {
        corpus: [common.load(options, name, split, **columns) for split in ("train", "test")]
        for corpus, (name, columns) in CORPORA.items()
        if options.corpus in (None, corpus)
    }
    for name in [options.experiment] if options.experiment else EXPERIMENTS:
        rows: dict[str, dict[str, object]] = {}
        for corpus, (train, test) in corpora.items():
            for title, cells in EXPERIMENTS[name](options, corpus, train, test):
                rows.setdefault(title, {"model": title}).update(cells)
        common.write_table(list(rows.values()), options.run_dir / f"{name}.md")


if __name__ == "__main__":
    main()
