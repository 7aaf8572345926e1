"""Heads: each puts a model from `models/` on top of an encoding. K names of the label code, N tokens."""

from abc import ABC, abstractmethod
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.distributions import Categorical

from torchlinear.inference.beam import Beam
from torchlinear.inference.chain import Chain
from torchlinear.inference.distribution import Distribution
from torchlinear.inference.layout import Layout
from torchlinear.models.crf import CRF
from torchlinear.models.dependency import DependencyNetwork
from torchlinear.models.history_hmm import HistoryHMM
from torchlinear.models.hmm import HMM
from torchlinear.models.log_linear import LogLinear
from torchlinear.models.memm import MEMM
from torchlinear.models.naive_bayes import NaiveBayes
from torchlinear.models.non_markov import EarlierLabel, LabelBeforeRun, NonMarkovCRF
from torchlinear.models.tnt import TnT
from torchlinear.pipeline.encodings.base import Encoding
from torchlinear.pipeline.encodings.events import EventEncoding
from torchlinear.pipeline.encodings.words import WordEncoding
from torchlinear.store.description import Tables
from torchlinear.store.options import Options
from torchlinear.text.spelling import SuffixTree

Mask = Layout | Tensor | None  # A tagger's layout, or a classifier's candidates.


class Head(ABC):
    """Builds the model, and asks it for its distribution.

    Attributes:
        chained: False if the model is trained on single tokens or examples.
        generative: True if the weights are logs of probabilities, which may be -inf.
        learns_pairs: True if the transitions that get a weight are chosen from the data.
        takes_partial_labels: True if it can be trained on sentences whose labels are partly known.
        looks_ahead: True if a triple of labels scores its middle token, and not its last.
    """

    chained: ClassVar[bool] = True
    generative: ClassVar[bool] = False
    learns_pairs: ClassVar[bool] = False
    takes_partial_labels: ClassVar[bool] = False
    looks_ahead: ClassVar[bool] = False

    def __init__(self, options: Options, tables: Tables) -> None:
        self.options, self.tables = options, tables

    @abstractmethod
    def module(self, encoding: Encoding) -> nn.Module:
        """An untrained model."""

    def distribution(self, model: nn.Module, inputs: object, mask: Mask) -> Distribution | Categorical:
        """The distribution over the states."""
        distribution: Distribution | Categorical = model(inputs, mask)
        return distribution

    def decode(self, model: nn.Module, inputs: object, mask: Mask) -> Tensor:
        """The best state of each token [N]."""
        best: Tensor = model.decode(inputs, mask)  # type: ignore[operator]
        return best

    def scores_in_training(self, encoding: Encoding) -> int:
        """About how many numbers the model computes for a token in training. It sets the size of full batches."""
        gaussians = encoding.emitted.count("gaussian") if isinstance(encoding, EventEncoding) else 0
        summed = 0 if encoding.code.parts_of is None else len(encoding.code.names)
        return encoding.num_outputs + summed + 6 * gaussians

    def scores_in_decoding(self, encoding: Encoding) -> int:
        """The same in prediction, where it sets the size of chunks."""
        return self.scores_in_training(encoding) * (self.options.beam or 1)


class CRFHead(Head):
    """A linear-chain CRF (Lafferty, McCallum and Pereira 2001)."""

    learns_pairs = takes_partial_labels = True

    def module(self, encoding: Encoding) -> nn.Module:
        return _chain_model(CRF, self, encoding)


class MEMMHead(Head):
    """A maximum-entropy Markov model, decoded exactly or with a beam."""

    learns_pairs = takes_partial_labels = True

    def module(self, encoding: Encoding) -> nn.Module:
        return _chain_model(MEMM, self, encoding)

    def distribution(self, model: nn.Module, inputs: object, mask: Mask) -> Distribution | Categorical:
        if self.options.beam is None:
            return super().distribution(model, inputs, mask)
        assert isinstance(model, MEMM)
        return Beam(model.encode(inputs), model.transitions(), mask, width=self.options.beam, local=True)

    def decode(self, model: nn.Module, inputs: object, mask: Mask) -> Tensor:
        if self.options.beam is None:
            return super().decode(model, inputs, mask)
        beam = self.distribution(model, inputs, mask)
        assert isinstance(beam, Beam)
        return beam.viterbi()

    def scores_in_decoding(self, encoding: Encoding) -> int:
        # Exact search needs a normaliser for every history.
        histories = 0 if self.options.beam else (len(encoding.code.names) + 1) ** self.options.order
        return max(super().scores_in_decoding(encoding), histories)


class BidirectionalHead(Head):
    """A log-linear model of each label given the labels on both sides (Toutanova et al. 2003)."""

    looks_ahead = True

    def module(self, encoding: Encoding) -> nn.Module:
        if self.options.order != 2:
            raise ValueError(f"{self.options.kind!r} sees a label on each side, which is order 2; leave out order")
        return DependencyNetwork(len(encoding.code.names), encoder=encoding.scorer(), constraints=self.tables.allowed)

    def scores_in_decoding(self, encoding: Encoding) -> int:
        return (len(encoding.code.names) + 1) ** 3


class SoftmaxHead(Head):
    """One log-linear classifier applied to each token alone: ME-Stateless in McCallum, Freitag and Pereira (2000).

    Constraints apply only in prediction.
    """

    chained = False

    def module(self, encoding: Encoding) -> nn.Module:
        if encoding.sees_previous_label:
            raise ValueError("'maxent' cannot use features of the previous label; use 'memm' or 'crf'")
        return LogLinear(len(encoding.code.names), encoder=encoding.scorer())

    def distribution(self, model: nn.Module, inputs: object, mask: Mask) -> Chain:
        assert isinstance(model, LogLinear)
        scores = model.encode(inputs).log_softmax(-1)
        transitions = scores.new_zeros(model.num_labels + 1, model.num_labels + 1)
        if self.tables.allowed is not None:
            transitions.masked_fill_(torch.from_numpy(~self.tables.allowed).to(scores.device), -torch.inf)
        return Chain(scores, transitions, mask)

    def decode(self, model: nn.Module, inputs: object, mask: Mask) -> Tensor:
        if self.tables.allowed is None:
            return super().decode(model, inputs, None)
        return self.distribution(model, inputs, mask).viterbi()


class BeamHead(Head):
    """The non-Markov CRF: a CRF that also sees the labels that earlier words got."""

    def module(self, encoding: Encoding) -> nn.Module:
        assert self.options.beam is not None
        before = 2 if self.options.across_sentences else None
        return NonMarkovCRF(
            len(encoding.code.names),
            encoder=encoding.scorer(),
            history=[EarlierLabel(0), EarlierLabel(1, before), LabelBeforeRun()],
            width=self.options.beam,
            early_update=bool(self.options.early_update),
            boundaries=self.options.boundaries,
            constraints=self.tables.allowed,
        )

    def scores_in_training(self, encoding: Encoding) -> int:
        return len(encoding.code.names) * (self.options.beam or 1)


class HMMHead(Head):
    """A hidden Markov model whose states emit words or events."""

    generative = True

    def module(self, encoding: Encoding) -> nn.Module:
        assert isinstance(encoding, WordEncoding | EventEncoding)
        count, settings = len(encoding.code.names), self.options.settings
        shared = {name: settings[name] for name in ("order", "smoothing", "transition_smoothing")}
        if isinstance(encoding, EventEncoding):
            return HMM(count, encoding.emitted, constraints=self.tables.allowed, **shared)
        if isinstance(encoding.spelling, SuffixTree):
            shared["suffix_smoothing"] = self.options.suffix_smoothing
            model: HMM = TnT(count, encoding.spelling, constraints=self.tables.allowed, **shared)
        else:
            model = HMM(count, encoding.spelling.columns, constraints=self.tables.allowed, **shared)
        return model if encoding.histories is None else HistoryHMM(model, encoding.histories)


class ClassifierHead(Head):
    """Multinomial logistic regression."""

    chained = False

    def module(self, encoding: Encoding) -> nn.Module:
        labels, reference = encoding.code.names, self.options.reference
        if reference is not None and reference not in labels:
            raise ValueError(f"the reference class {reference!r} is not among the labels, such as {labels[:5]}")
        number = None if reference is None else labels.index(reference)
        return LogLinear(encoding.num_outputs, encoder=encoding.scorer(), reference=number)


class RankingHead(ClassifierHead):
    """A softmax over each example's own candidates, which may be more than any had in training."""

    def distribution(self, model: nn.Module, inputs: object, mask: Mask) -> Categorical:
        assert isinstance(model, LogLinear) and isinstance(mask, Tensor)
        scores = model.encode(inputs)[:, : mask.shape[1]]
        return Categorical(logits=scores.masked_fill(~mask, -torch.inf), validate_args=False)

    def decode(self, model: nn.Module, inputs: object, mask: Mask) -> Tensor:
        best: Tensor = self.distribution(model, inputs, mask).logits.argmax(-1)
        return best


class NaiveBayesHead(Head):
    """Naive Bayes. By default words are multinomial, and a table's columns categorical, Bernoulli or Gaussian."""

    chained, generative = False, True

    def module(self, encoding: Encoding) -> nn.Module:
        assert isinstance(encoding, EventEncoding) and self.options.smoothing is not None
        return NaiveBayes(encoding.num_outputs, encoding.emitted, smoothing=self.options.smoothing)


def _chain_model(kind: type[CRF | MEMM], head: Head, encoding: Encoding) -> nn.Module:
    return kind(
        len(encoding.code.names),
        order=head.options.order,
        boundaries=head.options.boundaries,
        encoder=encoding.scorer(),
        constraints=head.tables.allowed,
        pairs=head.tables.free,
    )
