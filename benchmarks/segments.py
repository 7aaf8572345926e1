"""The semi-Markov CRF against torch-struct's, on the same scores."""

import warnings

import torch
from torch.nn import functional

import torchlinear as tl
from benchmarks.measuring import Comparison, medians

# B, T, W and K. The peer holds arrays of B * T/2 * (W * K)^3 numbers, which rules out larger sizes.
SIZES = [(16, 64, 8, 5), (4, 64, 8, 9)]


def struct_log_partition(scores, transitions):
    """torch-struct's log Z [B], for sequences of full length. Its edges are [B,T,1+W,label,previous label]."""
    from torch_struct import SemiMarkov

    length, width, labels = scores.shape[1:]
    start, tokens = torch.arange(length)[:, None, None], torch.arange(1, width + 1)[:, None]
    scores = scores + (start + tokens == length) * transitions[:-1, -1]
    # It sums over a label before the first segment, so only one of those is left possible.
    opening = transitions[-1, :-1, None] + torch.where(torch.arange(labels) == 0, 0, -1e5)
    moves = torch.where(start == 0, opening, transitions[:-1, :-1].T)
    return SemiMarkov().sum(functional.pad(scores[..., None] + moves[:, None], (0, 0, 0, 0, 1, 0)))


def segments(quick):
    warnings.simplefilter("ignore")
    for size in [(2, 8, 3, 2)] if quick else SIZES:
        yield _compare(*size, seconds=0.02 if quick else 0.6)


def _compare(batch, length, width, labels, seconds):
    torch.manual_seed(0)
    model, scores = tl.SemiCRF(labels, width), torch.randn(batch, length, width, labels, requires_grad=True)
    inputs = [scores, torch.nn.init.normal_(model.transitions.weight)]

    def with_gradients(log_z):
        return log_z, *torch.autograd.grad(log_z.sum(), inputs)

    calls = [
        lambda: with_gradients(model(scores).log_partition()),
        lambda: with_gradients(struct_log_partition(scores, model.transitions())),
    ]
    torch.testing.assert_close(*(call() for call in calls), rtol=1e-3, atol=1e-4)
    work = f"semi-Markov log Z + backward, B={batch}, T={length}, W={width}, K={labels}"
    return Comparison(work, "torch-struct", *medians(calls, seconds), 20)
