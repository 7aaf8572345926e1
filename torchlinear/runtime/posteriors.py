"""The questions of `text.labels.posterior`, answered from scores in NumPy by the CPU's kernels. N tokens, S states."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from torchlinear.kernels.cpu import arrays
from torchlinear.kernels.cpu.batch import Array
from torchlinear.kernels.cpu.messages import send
from torchlinear.text.chunks import Chunk
from torchlinear.text.labels.posterior import Floats
from torchlinear.text.labels.windows import Span, cut_windows

_SCORES_AT_ONCE = 1 << 21
_NOT_FINITE = "its scores are NaN or infinite; look for a feature that is too large"


class ArrayChain:
    """A chain of `scores` [N,S] or [N,S+1,S], and `transitions` [S+1,S+1] or [S+1,S+1,S+1]."""

    def __init__(self, scores: Array, transitions: Array, chunk: Chunk) -> None:
        self._scores, self._transitions, self._chunk = scores, transitions, chunk
        self._offsets = np.array(chunk.offsets, np.int64)

    def best(self) -> list[int]:
        paths, totals = arrays.viterbi(arrays.make_batch(self._scores, self._transitions, self._offsets))
        self._check(totals)
        best: list[int] = paths.tolist()
        return best

    def marginals(self) -> Floats:
        found = self._gradient(self._scores)
        return found if found.ndim == 2 else found.sum(1)

    def pairwise_marginals(self) -> Floats:
        size = self._scores.shape[-1]
        return self._gradient(add_scores(self._scores, np.zeros((1, size + 1, size), self._scores.dtype)))

    def topk(self, k: int) -> tuple[NDArray[np.int64], Floats]:
        scores = _centred(self._scores)
        paths, totals = arrays.topk(arrays.make_batch(scores, self._transitions, self._offsets), k)
        self._check(totals[:, 0])
        return paths, totals - arrays.log_sums(scores, self._transitions, self._offsets)[:, None]

    def log_prob(self, states: NDArray[np.bool_]) -> Floats:
        batch = arrays.make_batch(self._scores, self._transitions, self._offsets, labels=states.argmax(1))
        losses = arrays.forward_backward(batch, gradients=False)[0]
        if np.isnan(losses).any():
            self.best()
        return -losses

    def span_log_probs(self, spans: Sequence[Span]) -> list[float]:
        """As in `inference/spans.py`: a restricted sum over each window, divided by the full sum."""
        scores, order, size = _centred(self._scores), self._transitions.ndim - 1, self._scores.shape[-1]
        chain = scores, self._transitions, self._offsets, np.arange(len(scores))
        heads, tails = (send(*chain, backwards)[..., :-1] for backwards in (False, True))
        # Inside a window, the messages hold the weights of starting and stopping.
        inner = np.zeros_like(self._transitions)
        inner[:-1, ..., :-1] = self._transitions[:-1, ..., :-1]
        at_once = _SCORES_AT_ONCE // max(scores[0].size, heads[0].size)
        found: list[float] = []
        for rows, allowed, lengths in cut_windows(spans, self._chunk.offsets, range(len(scores)), size, at_once):
            offsets, index = np.cumsum([0, *lengths]), np.array(rows)
            # The forward message enters at the row that completes the window's first state.
            entries, lasts = offsets[:-1] + np.minimum(lengths, order) - 1, offsets[1:] - 1
            own, messages = scores[index], np.zeros((len(index), *heads.shape[1:]), heads.dtype)
            own[offsets[:-1]] = own[entries] = 0
            messages[entries] += heads[index[entries]]
            messages[lasts] += tails[index[lasts]]
            whole = add_scores(own, messages)
            some, every = (arrays.log_sums(each, inner, offsets) for each in (restricted(whole, allowed), whole))
            found += (some - every).tolist()
        return found

    def _gradient(self, scores: Array) -> Array:
        log_z, gradient = arrays.marginals(arrays.make_batch(scores, self._transitions, self._offsets))
        if not np.isfinite(log_z).all():
            self.best()
        return gradient

    def _check(self, totals: Array) -> None:
        """Raise the error of the first sentence whose best path has no finite score."""
        if all(map(math.isfinite, totals.tolist())):
            return
        index = int(np.isfinite(totals).argmin())
        if totals[index] != -np.inf:
            raise self._chunk.error(_NOT_FINITE, index)
        raise self._chunk.error("there is no legal path: its pins go against the model's constraints", index)


class ArraySoftmax:
    """Tokens or examples that are labelled each alone, by the softmax of their `scores` [N,S]."""

    def __init__(self, scores: Array, chunk: Chunk) -> None:
        if not (finite := np.isfinite(scores.max(1))).all():
            raise chunk.error(_NOT_FINITE, chunk.locate(int(finite.argmin()))[0])
        self._scores = scores

    def best(self) -> list[int]:
        best: list[int] = self._scores.argmax(1).tolist()
        return best

    def marginals(self) -> Floats:
        weights = np.exp(_centred(self._scores))
        shares: Floats = weights / weights.sum(1, keepdims=True)
        return shares


class IndependentChain(ArrayChain):
    """A chain without transitions, whose best path and marginals need no dynamic program."""

    def best(self) -> list[int]:
        return ArraySoftmax(self._scores, self._chunk).best()

    def marginals(self) -> Floats:
        return ArraySoftmax(self._scores, self._chunk).marginals()


def restricted(scores: Array, allowed: NDArray[np.bool_] | None) -> Array:
    """The scores, with -inf for the states that `allowed` [N,S] leaves out."""
    if allowed is None:
        return scores
    return np.where(allowed if scores.ndim == 2 else allowed[:, None], scores, scores.dtype.type(-np.inf))


def add_scores(first: Array, second: Array) -> Array:
    """Add scores of which either or both may be [N,S] or [N,S+1,S]."""
    if first.ndim != second.ndim:
        first, second = (each if each.ndim == 3 else each[:, None] for each in (first, second))
    total: Array = first + second
    return total


def _centred(scores: Array) -> Array:
    """The scores less each token's best, so that sums of them lose no digits."""
    peaks = scores.max(tuple(range(1, scores.ndim)), keepdims=True)
    centred: Array = scores - np.where(np.isfinite(peaks), peaks, 0)
    return centred
