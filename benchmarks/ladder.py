"""The ladder of docs/accuracy.md, from features alone to fine-tuning: `python -m benchmarks.ladder CORPUS [STEP...]`.

Times are CPU seconds on one thread. The last column is the time of `predict` over that of its baseline: for static
vectors the plain tagger, and for a transformer its own forward passes within the same call.
"""

import argparse
import time
from contextlib import ExitStack
from statistics import median

import torch

import torchlinear as tl
from torchlinear.pipeline.fine_tuning import pretrained_parts
from torchlinear.text import metrics

ENCODERS = {
    "wnut17": "distilbert/distilbert-base-uncased",
    "uner-danish-ddt": "google-bert/bert-base-multilingual-cased",
    "conll2002": "google-bert/bert-base-multilingual-cased",
}
STEPS = {
    "features": lambda name: {},
    "static": lambda name: {"vectors": name},
    "bilstm": lambda name: {"encoder": "bilstm"},
    "frozen": lambda name: {"encoder": name, "freeze": True},
    "fine-tuned": lambda name: {"encoder": name},
}


def cpu_seconds(call):
    """The CPU time of one call, and its result."""
    start = time.process_time()
    result = call()
    return time.process_time() - start, result


def predict_watched(tagger, sentences):
    """The CPU time of `predict`, the part of it that a transformer's forward passes take, and the labels."""
    roots = [tagger.model]
    if tagger.options.freeze:
        roots.append(tagger.parts.encoding.terms[-1].transformer.vectors)
    marks = []
    with ExitStack() as hooks:
        for part in (part for root in roots for part in pretrained_parts(root)):
            hooks.enter_context(part.register_forward_pre_hook(lambda *_: marks.append(-time.process_time())))
            hooks.enter_context(part.register_forward_hook(lambda *_: marks.append(time.process_time())))
        seconds, labels = cpu_seconds(lambda: tagger.predict(sentences))
    return seconds, sum(marks), labels


def measure(step, splits, plain, options):
    """Train one step, print its row, and return the tagger."""
    train, dev, test = splits
    tagger = tl.Tagger(**STEPS[step](ENCODERS[options.corpus]))
    # A network keeps its best epoch. A convex model is scored once, at its optimum.
    scoring = {} if tagger.options.trains_network else {"eval_every": 10**6}
    run_dir = options.run_dir and f"{options.run_dir}/{options.corpus}-{step}"
    trainer = tl.Trainer(run_dir=run_dir, checkpoint_every=None, **scoring)
    fitting = {"trainer": trainer, "dev": (dev.inputs, dev.labels), "cache_dir": options.cache_dir}
    training, _ = cpu_seconds(lambda: tagger.fit(train.inputs, train.labels, **fitting))
    tagger.predict(train.inputs[:2])  # Loads the kernels.
    tagging, forward, labels = predict_watched(tagger, test.inputs)
    ratio = f"{tagging / forward:.2f}" if forward else ""
    if not forward:
        taggers = [tagger] if plain is None else [tagger, plain]
        rounds = [[predict_watched(each, test.inputs)[0] for each in taggers] for _ in range(5)]
        first, (tagging, *others) = tagging, map(median, zip(*rounds))
        ratio = f"{tagging / others[0]:.2f} ({first / others[0]:.2f} the first time)" if others else ""
    scores = 100 * tagger.result.dev_scores["f1"], 100 * metrics.evaluate(test.labels, labels).f1
    speed = sum(map(len, test.inputs)) / tagging
    print(f"| {step} | {scores[0]:.1f} | {scores[1]:.1f} | {training:,.0f} | {speed:,.0f} | {ratio} |", flush=True)
    if options.models:
        tagger.save(f"{options.models}/{options.corpus}-{step}.safetensors")
    return tagger


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", choices=ENCODERS)
    parser.add_argument("steps", nargs="*", metavar="STEP", help=f"some of {', '.join(STEPS)}; by default all")
    parser.add_argument("--cache-dir", help="keep the frozen vectors here; a second run then times only L-BFGS")
    parser.add_argument("--run-dir", help="keep logs here")
    parser.add_argument("--models", help="save the models in this folder")
    options = parser.parse_args(arguments)
    if unknown := set(options.steps) - set(STEPS):
        parser.error(f"there is no step {unknown.pop()}")
    torch.set_num_threads(1)
    splits = [tl.datasets.load(options.corpus, split, feature_columns=()) for split in ("train", "dev", "test")]
    print("| Step | Dev | Test | Training, s | Words a second | Tagging over its baseline |\n" + "|---" * 6 + "|")
    plain = None
    for step in options.steps or STEPS:
        tagger = measure(step, splits, plain if step == "static" else None, options)
        plain = tagger if step == "features" else plain


if __name__ == "__main__":
    main()
