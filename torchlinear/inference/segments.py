"""The distribution over segmentations that a semi-Markov CRF gives (Sarawagi and Cohen 2004), as a `Chain`.

    score(segments) = sum_i (scores[start_i, length_i - 1, label_i] + transitions[label_i-1, label_i]) + the stop

A token's state says which label its segment has, how many of its tokens are still to come, and whether it opens the
segment. The W*K opening states carry the scores; the (W-1)*K others count down to the segment's end. So paths and
segmentations correspond one to one. A state is `block * K + label`: block w < W opens a segment with w tokens to come,
and block W + w continues one.

Outside this file a segmentation is labels [B,T]: k where a segment of label k opens, and K + k where it continues.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from torchlinear.inference import arguments, diagnosis, losses
from torchlinear.inference.chain import Chain
from torchlinear.inference.layout import Layout
from torchlinear.kernels import ops, rows
from torchlinear.kernels.rows import IGNORE


class Segmentations:
    """A batch of distributions over ways to cut a sequence into labelled segments, with the mask rule of `Chain`.

    Args:
        scores: [B,T,W,K], for the segment that starts at t and has w+1 tokens. Those that run past the end of their
            sequence are never read.
        transitions: [K+1,K+1], between the labels of neighbouring segments; K is start or stop.
        mask: [B,T]; or a `Layout`, and then N stands for B,T throughout.

    Attributes:
        chain: the same distribution over states.
    """

    def __init__(self, scores: Tensor, transitions: Tensor, mask: Tensor | Layout | None = None) -> None:
        self.max_length, self.num_labels = scores.shape[-2:]
        states = functional.pad(scores.flatten(-2), (0, (self.max_length - 1) * self.num_labels))
        index = torch.arange(states.shape[-1] + 1, device=scores.device)
        block, label = index // self.num_labels, index % self.num_labels
        # The last index is the start or the stop, which acts as a segment of one token with the label K.
        boundary = block == 2 * self.max_length - 1
        block, label = block.masked_fill(boundary, 0), label.masked_fill(boundary, self.num_labels)
        opens, to_come = block < self.max_length, block % self.max_length
        inside = ~opens & (label[:, None] == label) & (to_come[:, None] == to_come + 1)
        between = transitions.index_select(0, label).index_select(1, label)
        table = torch.where(opens & (to_come[:, None] == 0), between, torch.where(inside, 0.0, -math.inf))
        chain = Chain(states, table, mask)
        offsets, live = chain.layout.offsets, chain.live
        later = rows.live_counts(offsets, live).cumsum(0)[rows.owners(offsets, live.shape[0])] - live.cumsum(0)
        self.chain = chain.with_scores(torch.where(to_come[:-1] <= later[:, None], chain.scores, -math.inf))

    def log_partition(self) -> Tensor:
        """Return log Z [B]."""
        return self.chain.log_partition()

    def score(self, labels: Tensor) -> Tensor:
        """Return the unnormalised log-probability [B] of the segmentation `labels` [B,T], or [B,S] of [B,S,T]."""
        return self.chain.score(self._states(labels))

    def log_prob(self, labels: Tensor) -> Tensor:
        """Return the log-probability [B] of the segmentation `labels` [B,T], or [B,S] of [B,S,T]."""
        return self.chain.log_prob(self._states(labels))

    def marginals(self) -> Tensor:
        """Return the probability of each segment, shaped like the scores."""
        return self._of_segments(self.chain.marginals())

    def log_marginals(self) -> Tensor:
        """Return the logarithm of `marginals`, finite however small."""
        return self._of_segments(self.chain.log_marginals())

    def viterbi(self) -> Tensor:
        """Return the most probable segmentation [B,T], -100 where masked."""
        return self._labels(self.chain.viterbi())

    def topk(self, k: int) -> tuple[Tensor, Tensor]:
        """Return the k best segmentations [B,k,T] and their log-probabilities [B,k], as `Chain.topk` does."""
        paths, log_probs = self.chain.topk(k)
        return self._labels(paths), log_probs

    def sample(self, count: int | None = None, *, generator: torch.Generator | None = None) -> Tensor:
        """Draw exact samples: [B,T], or [B,count,T] if `count` is given."""
        return self._labels(self.chain.sample(count, generator=generator))

    def entropy(self) -> Tensor:
        """Return the entropy [B], in nats."""
        return self.chain.entropy()

    def nll(self, labels: Tensor, reduction: str, weights: Tensor | None) -> Tensor:
        """Return the reduced negative log-likelihood of `labels` [B,T], with the options of `CRF.loss`."""
        chain, states = self.chain, self._states(labels).flatten()
        weights = arguments.loss_weights(weights, reduction, len(chain), chain.transitions)
        loss = losses.nll(chain, states, reduction, weights)
        if ops.readable(loss) and not loss.isfinite().all():
            offsets = chain.layout.offsets
            live = chain.live if weights is None else chain.live & (rows.spread(weights, offsets, states) != 0)
            diagnosis.check_values(chain.scores, chain.transitions, chain.layout, live)
            illegal = rows.path_terms(chain.scores, chain.transitions, offsets, live, states) == -math.inf
            self._refuse(illegal, "the gold segment{place} has a score of -inf, or the constraints forbid it there")
        return loss

    def _of_segments(self, values: Tensor) -> Tensor:
        return torch.unflatten(values[..., : self.max_length * self.num_labels], -1, (self.max_length, self.num_labels))

    def _labels(self, states: Tensor) -> Tensor:
        labels = states % self.num_labels + self.num_labels * (states >= self.max_length * self.num_labels)
        return torch.where(states == IGNORE, IGNORE, labels)

    def _states(self, labels: Tensor) -> Tensor:
        """Return the states of `labels`, in their shape. Bad labels give an illegal path, or a state out of range."""
        chain, size = self.chain, self.num_labels
        if arguments.has_many_paths(labels, chain.shape):
            return torch.stack([self._states(path) for path in labels.unbind(-2)], -2)
        gold = arguments.label_rows(labels, chain.shape, chain.scores)
        live = rows.live_rows(gold, chain.layout.mask, gold)
        previous, follows = rows.neighbours(chain.layout.offsets, live, -1)
        continues = live & (gold >= size)
        segment, rank = (live & ~(continues & follows)).cumsum(0), live.cumsum(0)
        to_come = rank.new_zeros(rank.shape[0] + 1).scatter_add(0, segment, live.long()).cumsum(0)[segment] - rank
        if ops.readable(gold):
            diagnosis.check_labels(gold, live, chain.layout, 2 * size)
            stray = continues & ~(follows & (gold[previous] % size == gold % size))
            self._refuse(stray, f"the label{{place}} is at least {size}, but continues no segment of its own kind")
            long = live & (to_come >= self.max_length)
            self._refuse(long, f"the segment{{place}} is longer than max_length={self.max_length}; raise that")
        states = (to_come + self.max_length * continues) * size + gold % size
        states = torch.where((gold >= 0) & (gold < 2 * size) & (to_come < self.max_length), states, -1)
        return torch.where(live, states, IGNORE).view(*chain.shape)

    def _refuse(self, flagged: Tensor, message: str) -> None:
        if flagged.any():
            raise diagnosis.BatchError(message, *diagnosis.place(self.chain.layout, flagged)[1])
