"""Train a CRF on 20 million tokens under a 2 GB cap on allocations, and check that chunking changes no gradient.

    python benchmarks/scale.py [--tokens 20000000] [--cap-gb 2] [--iterations 8] [--cache-dir DIR]

The corpus is CoNLL-2000 (Tjong Kim Sang and Buchholz 2000), streamed again and again with some words changed, so that
the vocabulary keeps growing. Each size runs in a process of its own. The cap is Linux's RLIMIT_DATA, which counts all
that a process allocates, torch included, and not the files that it maps.
"""

import argparse
import multiprocessing
import random
import resource
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

import torchlinear as tl
from torchlinear.training.solvers.base import Step

CHANGED_WORDS = 0.01
GRADIENT_TOKENS = 1_000_000


def stream(tokens):
    """(sentence, labels) pairs, until they hold at least this many tokens."""
    corpus, chance = tl.datasets.load("conll2000", "train"), random.Random(0)
    for repetition in range(tokens):
        for sentence, labels in zip(corpus.inputs, corpus.labels):
            if repetition and chance.random() < CHANGED_WORDS * len(sentence):
                at, sentence = chance.randrange(len(sentence)), list(sentence)
                sentence[at] = f"{sentence[at][0]}~{repetition}", sentence[at][1]
            yield sentence, labels
            if (tokens := tokens - len(sentence)) <= 0:
                return


def allocated():
    """The bytes that count against the cap."""
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmData"))
    return int(line.split()[1]) * 1024


def fit(tagger, tokens, folder, solver=None, iterations=3, **options):
    trainer = tl.Trainer(solver, l2=1.0, max_iter=iterations, run_dir=None)
    return tagger.fit(stream(tokens), trainer=trainer, cache_dir=folder, **options)


def train(tokens, cap, iterations, folder):
    """One row of the table."""
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    fit(tl.Tagger(features="chunking"), 100_000, folder)  # Loads the kernels, so that they are not timed.
    peak, done = [allocated()], threading.Event()

    def watch():
        while not done.wait(0.05):
            peak[0] = max(peak[0], allocated())

    threading.Thread(target=watch, daemon=True).start()
    began = time.perf_counter()
    tagger = fit(tl.Tagger(features="chunking"), tokens, folder, iterations=iterations)
    seconds = time.perf_counter() - began
    done.set()
    test, result = tl.datasets.load("conll2000", "test"), tagger.result
    read = tagger.describe()["training"]["tokens"]
    return [
        f"{read:,}",
        f"{tagger.num_weights:,}",
        f"{seconds:.1f}",
        f"{(seconds - result.seconds) / read * 1e6:.2f}",
        f"{result.seconds / result.iterations / read * 1e6:.2f}",
        f"{peak[0] / 1e9:.2f}",
        f"{tagger.evaluate(test.inputs, test.labels)['f1']:.2%}",
    ]


class Probe(tl.Solver):
    """Takes no step, and reports the NLL and its gradient as training sums them over the chunks."""

    def __init__(self):
        self.found = {}

    def step(self):
        gradient = self.objective.zeros()
        nll = self.objective.nll(gradient)
        self.found.update(nll=nll, gradient=self.objective.split(gradient), chunks=self.objective.total.batches)
        return Step(nll, stop_reason="converged")


def compare_gradients(tokens, folder):
    """The chunks, and their relative errors in NLL and gradient against the whole corpus as one float64 batch."""
    probe, tagger = Probe(), fit(tl.Tagger(features="chunking"), tokens, folder)
    fit(tagger, tokens, folder, probe, warm_start=True)
    sentences, labels = zip(*stream(tokens))
    numbers = {label: number for number, label in enumerate(tagger.model_labels)}
    inputs, layout = tagger.encode(sentences)
    model = tagger.model.double()
    whole = model.loss(inputs, torch.tensor([numbers[y] for path in labels for y in path]), layout, reduction="sum")
    whole.backward()
    exact = torch.cat([value.grad.flatten() for _, value in model.named_parameters()])
    chunked = torch.cat([probe.found["gradient"][name].flatten() for name, _ in model.named_parameters()])
    return (
        probe.found["chunks"],
        abs(probe.found["nll"] / whole.item() - 1),
        float((chunked - exact).norm() / exact.norm()),
    )


def alone(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=20_000_000, help="the larger size; a tenth of it runs first")
    parser.add_argument("--cap-gb", type=float, default=2.0, help="the cap on allocations, in units of 10^9 bytes")
    parser.add_argument("--iterations", type=int, default=8, help="L-BFGS iterations at each size")
    parser.add_argument("--cache-dir", default=".", help="a folder on disk with 200 free bytes for each token")
    options = parser.parse_args()
    if sys.platform != "linux":
        parser.error("the cap and its measurement need Linux")
    with tempfile.TemporaryDirectory(dir=options.cache_dir) as folder:
        print("| Tokens | Weights | Seconds | Encoding, µs a token | An iteration, µs a token | Peak GB | Test F1 |")
        print("|---:" * 7 + "|", flush=True)
        for tokens in options.tokens // 10, options.tokens:
            row = alone(train, tokens, int(options.cap_gb * 1e9), options.iterations, folder)
            print(f"| {' | '.join(row)} |", flush=True)
        tokens = min(options.tokens, GRADIENT_TOKENS)
        chunks, nll, gradient = alone(compare_gradients, tokens, folder)
    print(f"\n{tokens:,} tokens in {chunks} chunks against one float64 batch, relative errors:", end=" ")
    print(f"NLL {nll:.1e}, gradient {gradient:.1e}")
    return 0 if max(nll, gradient) < 1e-4 else 1


if __name__ == "__main__":
    sys.exit(main())
