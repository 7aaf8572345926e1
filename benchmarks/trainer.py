"""The Trainer's overhead: an epoch of a BiLSTM-CRF beside the same epoch in a bare loop. The target is 1.05 times.

    python benchmarks/trainer.py [--sentences 8936] [--rounds 3] [--threads 2]

The data is CoNLL-2000 (Tjong Kim Sang and Buchholz 2000), in a DataLoader. The Trainer's time is the whole of `fit`
with its defaults, so it includes the run folder, TensorBoard's logs and a checkpoint. The two take turns.
"""

import argparse
import copy
import statistics
import tempfile
import time
from functools import partial

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence
from torch.utils.data import DataLoader

import torchlinear as tl

ADAM = partial(torch.optim.Adam, lr=0.003)


class BiLSTM(nn.Module):
    def __init__(self, num_words, num_labels, width=100):
        super().__init__()
        self.embedding = nn.Embedding(num_words, width)
        self.lstm = nn.LSTM(width, width, bidirectional=True, batch_first=True)
        self.output = nn.Linear(2 * width, num_labels)

    def forward(self, words, lengths):
        packed = pack_padded_sequence(self.embedding(words), lengths, batch_first=True, enforce_sorted=False)
        return self.output(pad_packed_sequence(self.lstm(packed)[0], batch_first=True)[0])


def numbered(sentences):
    """The sentences as tensors of numbers, and how many numbers there are."""
    numbers = {}
    return [torch.tensor([numbers.setdefault(item, len(numbers)) for item in row]) for row in sentences], len(numbers)


def collate(pairs):
    words, labels = (pad_sequence(side, batch_first=True) for side in zip(*pairs))
    return words, labels, torch.arange(words.shape[1]) < torch.tensor([len(row) for row, _ in pairs])[:, None]


def bare_loop(model, loader):
    optimizer = ADAM(model.parameters())
    for batch in loader:
        optimizer.zero_grad()
        model.loss(*batch).backward()
        optimizer.step()


def trainer(model, loader):
    with tempfile.TemporaryDirectory() as folder:
        tl.Trainer(tl.MiniBatch(ADAM), max_iter=1, run_dir=folder, progress=False).fit(model, loader)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sentences", type=int, default=8936)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--cpu-time", action="store_true", help="count the process's own time, for a busy machine")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    clock = time.process_time if options.cpu_time else time.perf_counter

    corpus = tl.datasets.load("conll2000", "train", feature_columns=())
    (words, num_words), (labels, num_labels) = numbered(corpus.inputs), numbered(corpus.labels)
    # Whole batches only: the Trainer would weigh a short last batch less, and so end with other weights.
    pairs = list(zip(words, labels))[: min(options.sentences, len(words)) // 32 * 32]
    torch.manual_seed(0)
    start = tl.CRF(num_labels, encoder=BiLSTM(num_words, num_labels))
    seconds, losses = {bare_loop: [], trainer: []}, {}
    for turn in range(options.rounds + 1):
        # The first turn is short, and only loads libraries and kernels.
        loader = DataLoader(pairs if turn else pairs[:64], 32, collate_fn=collate)
        for train in list(seconds)[:: -1 if turn % 2 else 1]:
            model, before = copy.deepcopy(start), clock()
            train(model, loader)
            seconds[train].append(clock() - before)
            losses[train] = model.loss(*collate(pairs[:64])).item()
    if abs(losses[trainer] / losses[bare_loop] - 1) > 0.01:
        raise SystemExit(f"the two loops trained different models, with losses {list(losses.values())}")
    bare, ours = (statistics.median(times[1:]) for times in seconds.values())
    print(f"{len(loader)} steps: bare loop {bare:.2f} s, Trainer {ours:.2f} s, ratio {ours / bare:.3f}")
    print("each round:", *(f"{b / a:.3f}" for a, b in list(zip(*seconds.values()))[1:]))


if __name__ == "__main__":
    main()
