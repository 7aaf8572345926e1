"""The CRF layer against pytorch-crf (eager and compiled), torch-struct and `cross_entropy`, on the same tensors."""

import math
import warnings
from typing import NamedTuple

import numpy as np
import torch
import torchcrf

import torchlinear as tl
from benchmarks.measuring import Comparison, Figure, duration, medians, require, timed

LOSS, DECODE = "loss + backward", "decode"
# torch-struct's scan holds [B,T/2,K,K,K] arrays, about four at a time.
STRUCT_MEMORY = 4e9


class Size(NamedTuple):
    batch: int
    length: int
    labels: int

    def work(self, task):
        return f"{task}, B={self.batch}, T={self.length}, K={self.labels}"


# How many times as fast as pytorch-crf the loss and decoding are meant to be.
TARGETS = {
    Size(1, 25, 9): {LOSS: 15, DECODE: 15},
    Size(32, 128, 9): {LOSS: 60, DECODE: 50},
    Size(32, 128, 17): {LOSS: 60, DECODE: 50},
    Size(64, 64, 45): {LOSS: 30, DECODE: 50},
    Size(32, 128, 128): {LOSS: 30, DECODE: 30},
}


class Problem:
    """Random scores and labels, lengths uniform from T/2 to T, and both libraries' layers with the same weights."""

    def __init__(self, size):
        torch.manual_seed(0)
        self.lengths = torch.randint(size.length // 2, size.length + 1, (size.batch,))
        self.lengths[0] = size.length
        self.mask = torch.arange(size.length) < self.lengths[:, None]
        self.scores = torch.randn(size, requires_grad=True)
        self.labels = torch.randint(size.labels, size[:2])
        self.crf, self.peer = tl.CRF(size.labels), torchcrf.CRF(size.labels, batch_first=True)
        with torch.no_grad():
            table = self.crf.transitions.weight.normal_()
            self.peer.transitions.copy_(table[:-1, :-1])
            self.peer.start_transitions.copy_(table[-1, :-1])
            self.peer.end_transitions.copy_(table[:-1, -1])

    def backward(self, loss):
        self.scores.grad = None
        loss.backward()
        return loss, self.scores.grad

    def ours(self, task):
        crf, scores, labels, mask = self.crf, self.scores, self.labels, self.mask
        if task == LOSS:
            return lambda: self.backward(crf.loss(scores, labels, mask))
        scores = scores.detach()
        return lambda: crf.decode(scores, mask)

    def pytorch_crf(self, task, wrap=lambda function: function):
        function, scores, labels, mask = (
            wrap(self.peer if task == LOSS else self.peer.decode),
            self.scores,
            self.labels,
            self.mask,
        )
        if task == LOSS:
            return lambda: self.backward(-function(scores, labels, mask, "mean"))
        scores = scores.detach()
        return lambda: function(scores, mask)

    def torch_struct(self, task):
        from torch_struct import LinearChain, MaxSemiring

        def edges():
            """[B,T-1,next,previous], with the start, the first scores and the stop folded in."""
            peer, steps = self.peer, torch.arange(1, self.mask.shape[1])
            stops = (steps == self.lengths[:, None] - 1)[..., None] * peer.end_transitions
            first = (steps == 1)[:, None] * (self.scores[:, :1] + peer.start_transitions)
            return (self.scores[:, 1:] + stops)[..., None] + first[:, :, None] + peer.transitions.T

        def loss():
            potentials, labels = edges(), self.labels
            chosen = (labels[:, 1:] * potentials.shape[-1] + labels[:, :-1])[..., None]
            gold = (potentials.flatten(2).gather(2, chosen)[..., 0] * self.mask[:, 1:]).sum(1)
            return self.backward((LinearChain().sum(potentials, lengths=self.lengths) - gold).mean())

        def decode():
            with torch.enable_grad():
                used = LinearChain(MaxSemiring).marginals(edges(), lengths=self.lengths)
            paths = torch.cat([used[:, :1].sum(2).argmax(2), used.sum(3).argmax(2)], 1)
            return [path[:length] for path, length in zip(paths.tolist(), self.lengths.tolist())]

        return loss if task == LOSS else decode

    def compare(self, task, theirs, seconds):
        """Our median time and that of `theirs`, once they are seen to agree."""
        ours = self.ours(task)
        with torch.set_grad_enabled(task == LOSS):
            if task == LOSS:
                # The peers' float32 sums are not recentred, so they are the less exact side.
                torch.testing.assert_close(ours(), theirs(), rtol=1e-3, atol=1e-4)
            else:
                same = ours()[self.mask] == torch.tensor([label for path in theirs() for label in path])
                require(same.float().mean() > 0.998, f"{int((~same).sum())} decoded labels")
            return medians([ours, theirs], seconds)


def layer(quick):
    seconds = 0.02 if quick else 0.6
    # The best that either library's matrix product reaches here.
    square = torch.randn(1024, 1024)
    array = square.numpy()
    rate = (
        2
        * 1024**3
        / min(medians([lambda: square @ square], seconds)[0], medians([lambda: np.dot(array, array)], seconds)[0])
    )
    yield Figure("limit", "float32 matrix product, 1024 x 1024", f"{rate / 1e9:.0f} GFLOP/s")
    for size, targets in list(TARGETS.items())[: 2 if quick else None]:
        problem = Problem(size)
        for task, target in targets.items():
            ours, theirs = problem.compare(task, problem.pytorch_crf(task), seconds)
            yield Comparison(size.work(task), "pytorch-crf", ours, theirs, target)
            if size.batch > 1:
                reached = (6 if task == LOSS else 2) * size.labels**2 * int(problem.lengths.sum()) / ours
                yield Figure("limit", size.work(task), f"{reached / 1e9:.1f} GFLOP/s, {reached / rate:.0%} of that")
    yield from _other_chains(quick, seconds)


def _other_chains(quick, seconds):
    """Speeds of what pytorch-crf cannot do."""
    batch, length, labels = (2, 5, 4) if quick else (64, 24, 49)
    torch.manual_seed(0)
    plain, gold = 3 * torch.randn(batch, length, labels), torch.randint(labels, (batch, length))
    listed = torch.zeros_like(plain, dtype=torch.bool).scatter(2, torch.stack([gold, gold.roll(1, 0)], 2), True)
    for name, order, scores in [
        ("first order", 1, plain),
        ("first order, transitions that depend on the input", 1, torch.randn(batch, length, labels + 1, labels)),
        ("second order", 2, plain),
        ("second order, two labels allowed at each token", 2, plain.masked_fill(~listed, -math.inf)),
    ][: 1 if quick else None]:
        crf, scores = tl.CRF(labels, order=order), scores.clone().requires_grad_()
        torch.nn.init.normal_(crf.transitions.weight, std=0.5)
        calls = [
            lambda crf=crf, scores=scores: torch.autograd.grad(
                crf.loss(scores, gold), [scores, crf.transitions.weight]
            ),
            lambda crf=crf, scores=scores: crf.decode(scores),
        ]
        for call in calls:
            call()
        training, decoding = (float(f"{batch * length / time:.2g}") for time in medians(calls, seconds))
        yield Figure("chains", f"K={labels}, {name}", f"{LOSS} {training:,.0f}; {DECODE} {decoding:,.0f}")


def struct(quick):
    warnings.simplefilter("ignore")
    for size in list(TARGETS)[: 1 if quick else None]:
        problem, needed = Problem(size), 8 * size.batch * size.length * size.labels**3
        for task in LOSS, DECODE:
            if needed > STRUCT_MEMORY:
                yield Comparison(size.work(task), "torch-struct", None, None, note=f"needs about {needed / 1e9:.0f} GB")
            else:
                yield Comparison(
                    size.work(task),
                    "torch-struct",
                    *problem.compare(task, problem.torch_struct(task), 0.02 if quick else 0.3),
                )


def compiled(quick):
    """The compiler unrolls the loop over time, which takes long. So the losses, where it can gain most, come first."""
    rows = [(size, task) for task in (LOSS, DECODE) for size in ([Size(1, 3, 2)] if quick else TARGETS)]
    peer = "pytorch-crf, compiled"
    for size, task in rows:
        yield Comparison(size.work(task), peer, None, None, note="not compiled in the time allowed")
    for size, task in rows:
        torch.compiler.reset()
        problem = Problem(size)
        theirs = problem.pytorch_crf(task, lambda function: torch.compile(function, dynamic=False))
        with torch.set_grad_enabled(task == LOSS):
            first = timed(theirs)[0]
        times = problem.compare(task, theirs, 0.02 if quick else 0.3)
        yield Comparison(size.work(task), peer, *times, note=f"its first call took {duration(first)}")
