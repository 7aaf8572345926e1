"""The semi-Markov conditional random field (Sarawagi and Cohen 2004), which scores whole segments.

p(segments | x) = exp(sum_i scores(x)[start_i, length_i - 1, label_i] + transitions[label_i-1, label_i]) / Z(x)
"""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchlinear.inference import arguments
from torchlinear.inference.layout import Layout
from torchlinear.inference.segments import Segmentations
from torchlinear.kernels.rows import IGNORE
from torchlinear.models.base import Mask, Model
from torchlinear.models.encoders import with_mask
from torchlinear.models.transitions import Table, Transitions

Segment = tuple[int, int, int]


class SemiCRF(Model):
    """A CRF over segments: `loss` trains it, `decode` cuts and labels, and calling it gives the distribution.

    Scores are [B,T,W,K], for the segment that starts at token t and has w+1 tokens. A segmentation is labels [B,T]:
    k where a segment of label k opens, K + k where it continues, and -100 where there is no token.

    Args:
        num_labels: K.
        max_length: W, the most tokens that a segment may have.
        encoder: a module from inputs to scores [B,T,W,K].
        boundaries, constraints: as for `CRF`, about the labels of neighbouring segments.
    """

    def __init__(
        self,
        num_labels: int,
        max_length: int = 8,
        *,
        encoder: nn.Module | None = None,
        boundaries: bool = True,
        constraints: Table | None = None,
    ) -> None:
        super().__init__(num_labels, encoder)
        if isinstance(max_length, bool) or not hasattr(max_length, "__index__") or max_length < 1:
            raise ValueError(f"max_length must be a whole number, at least 1, not {max_length!r}")
        self.max_length = int(max_length)
        self.transitions = Transitions(self.num_labels, start=boundaries, stop=boundaries, constraints=constraints)

    def forward(self, inputs: Any, mask: Mask = None) -> Segmentations:
        """Return the distribution over segmentations, for scores [B,T,W,K] (after the encoder) and `mask` [B,T]."""
        return Segmentations(self._scores(inputs, mask), self.transitions(), mask)

    def decode(self, inputs: Any, mask: Mask = None) -> Tensor:
        """Return the most probable segmentation as labels [B,T], -100 where masked."""
        found: Segmentations = self(inputs, mask)
        return found.viterbi()

    def loss(
        self, inputs: Any, labels: Tensor, mask: Mask = None, *, reduction: str = "mean", weights: Tensor | None = None
    ) -> Tensor:
        """Return the negative log-likelihood of the segmentation `labels` [B,T]. The options are `CRF.loss`'s."""
        scores = self._scores(inputs, mask)
        shape = tuple(scores.shape[:-2])
        tokens = arguments.label_rows(labels, shape, scores).view(shape) != IGNORE
        given = mask.mask if isinstance(mask, Layout) else mask
        if given is not None:
            arguments.expect("mask", given, shape, scores)
            tokens = tokens & (given != 0)
        kept = dataclasses.replace(mask, mask=tokens) if isinstance(mask, Layout) else tokens
        return Segmentations(scores, self.transitions(), kept).nll(labels, reduction, weights)

    def to_labels(self, segments: Sequence[Iterable[Segment]], length: int) -> Tensor:
        """Return labels [B,length] from each sequence's segments (start, end, label), which must leave no gap."""
        labels = torch.full((len(segments), length), IGNORE)
        for sequence, own in enumerate(segments):
            covered = None
            for start, end, label in sorted(own):
                if not (0 <= start < end <= length and 0 <= label < self.num_labels and covered in (None, start)):
                    raise ValueError(
                        f"the segment {(start, end, label)} of sequence {sequence} must start where the one before it "
                        f"ends, lie within {length} tokens and have a label below {self.num_labels}; "
                        "give the tokens between names segments of a label of their own"
                    )
                labels[sequence, start], labels[sequence, start + 1 : end] = label, self.num_labels + label
                covered = end
        return labels

    def to_segments(self, labels: Tensor) -> list[list[Segment]]:
        """Return the segments (start, end, label) of each sequence of `labels` [B,T]; `end` is exclusive."""
        if labels.dim() != 2:
            raise ValueError(f"labels must have shape [B,T], not {list(labels.shape)}")
        segments: list[list[Segment]] = [[] for _ in labels]
        for own, row in zip(segments, labels.tolist()):
            for position, label in enumerate(row):
                if label != IGNORE:
                    continues = own and label == self.num_labels + own[-1][2]
                    own.append((own.pop()[0] if continues else position, position + 1, label % self.num_labels))
        return segments

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, max_length={self.max_length}"

    def _scores(self, inputs: Any, mask: Mask) -> Tensor:
        scores = self.encode(with_mask(self.encoder, inputs, mask))
        arguments.floating_scores(scores)
        leading = ["N"] if isinstance(mask, Layout) else ["B", "T"]
        if scores.shape[len(leading) :] != (self.max_length, self.num_labels):
            expected = f"[{','.join(leading)},{self.max_length},{self.num_labels}]"
            raise ValueError(f"scores must have shape {expected}, by start, length and label, not {list(scores.shape)}")
        return scores
