"""What each option of `loss` costs, with its backward pass, as a multiple of the same model's plain loss.

python -m benchmarks.losses [--threads 2]
"""

import argparse

import torch

import torchlinear as tl
from benchmarks.measuring import duration, medians

BATCH, LENGTH = 32, 64


def compare(model):
    """The plain loss's seconds, and each option's multiple of them."""
    size = model.num_labels
    scores, labels = torch.randn(BATCH, LENGTH, size, requires_grad=True), torch.randint(size, (BATCH, LENGTH))
    mask = torch.arange(LENGTH) < torch.randint(LENGTH // 2, LENGTH + 1, (BATCH, 1))
    weights, smoothing = {"class_weights": torch.rand(size) + 0.5}, {"label_smoothing": 0.1}
    cases = [{}, {"max_margin": True}, smoothing, weights, weights | smoothing]
    calls = [lambda case=case: model.loss(scores, labels, mask, **case).backward() for case in cases]
    for call in calls:
        call()
    plain, *others = medians(calls, 0.2)
    return plain, {" + ".join(case): seconds / plain for case, seconds in zip(cases[1:], others)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, default=2)
    torch.set_num_threads(parser.parse_args().threads)
    torch.manual_seed(0)
    for size in 17, 45:
        for kind in tl.CRF, tl.MEMM, tl.Softmax:
            plain, multiples = compare(kind(size))
            listed = ", ".join(f"{name} {multiple:.1f}x" for name, multiple in multiples.items())
            print(f"{kind.__name__}, K = {size}: plain {duration(plain)}, {listed}")


if __name__ == "__main__":
    main()
