"""Find and name the bad value behind a result that is not finite. This reads values, so it syncs a GPU."""

import math

import torch
from torch import Tensor

from torchlinear.inference.layout import Layout
from torchlinear.kernels import lattice, ops, rows
from torchlinear.text.errors import InputError


class BatchError(InputError):
    """A bad value in a batch. In the `message`, "{place}" stands for its `example` and `token` in words."""

    def __init__(self, message: str, example: int | None = None, token: int | None = None) -> None:
        super().__init__(message.replace("{place}", ""), example=example, token=token, noun="sequence")
        self.message = message

    def __str__(self) -> str:
        if self.origin is not None or self.data is not None or self.noun != "sequence":
            return super().__str__()  # a caller knows the place better
        example = f"example {self.example}"
        place = f" of {example}" if self.token is None else f" at sequence {self.example}, position {self.token}"
        return self.message.replace("{place}", place)


class LabelError(BatchError, IndexError):
    """A label out of range. It is an IndexError too, since `cross_entropy` and pytorch-crf raise that."""


def place(layout: Layout, flagged: Tensor) -> tuple[int, tuple[int, int]]:
    """Return the first row that is `flagged` [N], and its sequence and position."""
    row = int(flagged.nonzero()[0])
    sequence = int(torch.searchsorted(layout.offsets, row, right=True)) - 1
    return row, (sequence, row - int(layout.offsets[sequence]))


def check_labels(labels: Tensor, live: Tensor, layout: Layout, num_labels: int) -> None:
    """Raise ValueError for the first live label that is out of range."""
    bad = live & ((labels < 0) | (labels >= num_labels))
    if bad.any():
        row, where = place(layout, bad)
        remedy = "mask that position too" if labels[row] == rows.IGNORE else "mark padding with -100 or the mask"
        raise LabelError(
            f"label {int(labels[row])}{{place}} is out of range: expected 0 to {num_labels - 1}; {remedy}", *where
        )


def check_values(scores: Tensor, transitions: Tensor, layout: Layout, live: Tensor) -> None:
    """Raise ValueError for the first NaN or +inf that a chain would read."""
    if not (transitions < math.inf).all():
        index = (~(transitions < math.inf)).nonzero()[0].tolist()
        raise ValueError(f"transitions{index} is {transitions[tuple(index)].item()}; only finite and -inf are allowed")
    bad = live & ~(scores < math.inf).flatten(1).all(1)
    if bad.any():
        row, where = place(layout, bad)
        raise BatchError(f"a score{{place}} is {scores[row].max().item()}; only finite and -inf are allowed", *where)


def check_gold(scores: Tensor, transitions: Tensor, layout: Layout, live: Tensor, labels: Tensor) -> None:
    """Raise ValueError for the first step of `labels` that has a score of -inf."""
    illegal = rows.path_terms(scores, transitions, layout.offsets, live, labels) == -math.inf
    if not illegal.any():
        return
    row, where = place(layout, illegal)
    num_labels, label = scores.shape[-1], int(labels[row])
    history = [
        int(past[row]) for past in rows.histories(labels, layout.offsets, live, num_labels, transitions.dim() - 1)
    ]
    if transitions[(*history, label)] == -math.inf:
        cause = "cannot start a sequence" if history[-1] == num_labels else f"cannot follow label {history[-1]}"
    elif scores[(row, *history[len(history) + 2 - scores.dim() :], label)] == -math.inf:
        cause = "has a score of -inf"
    else:
        cause = "cannot end a sequence"
    raise BatchError(
        f"the gold path is illegal{{place}}: label {label} {cause}; repair the labels or loosen the constraints", *where
    )


def check_paths(scores: Tensor, transitions: Tensor, layout: Layout, live: Tensor) -> None:
    """Raise ValueError for the first sequence with no legal path, naming the position where the last one ends."""
    best = ops.viterbi(scores, transitions, layout.offsets, live, layout.length)[1]
    if not (best == -math.inf).any():
        return
    sequence = int((best == -math.inf).nonzero()[0])
    first, end = layout.offsets[sequence : sequence + 2].tolist()
    alpha, position = lattice.start(1, transitions), 0
    for position in live[first:end].nonzero()[:, 0].tolist():
        alpha = lattice.advance(alpha, lattice.local_scores(scores[first + position][None], transitions[None]))[0]
        if alpha.max() == -math.inf:
            break
    message = "there is no legal path: every path is forbidden{place}; loosen the constraints or the restriction"
    raise BatchError(message, sequence, position)
