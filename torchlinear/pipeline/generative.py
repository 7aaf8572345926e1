"""Looking inside Naive Bayes and the HMMs: their probabilities by name, the terms of log p(x, y), and samples.

A events that can be emitted, K labels that emit them, S states of the model, N tokens.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchlinear.models.emissions import Emissions, exact
from torchlinear.models.history_hmm import HistoryHMM
from torchlinear.models.hmm import HMM, draw_paths
from torchlinear.models.naive_bayes import NaiveBayes
from torchlinear.models.tnt import SuffixEmissions
from torchlinear.pipeline.encodings.events import EventEncoding
from torchlinear.pipeline.encodings.words import WordEncoding
from torchlinear.pipeline.parts import Parts
from torchlinear.text.chunks import Chunk
from torchlinear.text.examples import Example
from torchlinear.text.features.source import whole_number

__all__ = ["Probabilities"]

START, STOP, PRIOR = "<start>", "<stop>", "<prior>"
MAX_SAMPLES = MAX_DRAWS = 1_000_000

Term = tuple[str, float, float]  # An event, how often it occurs, and its log-probability.


class Probabilities(NamedTuple):
    """The parameters of a generative model. Probabilities come largest first, and those of 0 are left out.

    Attributes:
        labels: p(label | the labels before it) by (*before, label); for Naive Bayes, p(label) by (label,).
        emissions: p(event | label) by (event, label). That of a Bernoulli event is the probability that it is present.
        gaussians: the mean and the standard deviation of a number, by (its name, label).
    """

    labels: dict[tuple[str, ...], float]
    emissions: dict[tuple[str, str], float]
    gaussians: dict[tuple[str, str], tuple[float, float]]


class Generative:
    """A trained generative model, with names for its events, labels and states."""

    def __init__(self, parts: Parts) -> None:
        model, encoding = parts.model, parts.encoding
        if not (isinstance(model, HMM | NaiveBayes) and isinstance(encoding, WordEncoding | EventEncoding)):
            raise ValueError(
                f"a {parts.options.kind!r} model gives only p(labels | input), so it has weights and no probabilities "
                "of its inputs; use feature_weights, or train a generative model such as 'hmm' or 'naive_bayes'"
            )
        self._parts, self._model, self._encoding = parts, model, encoding
        self._emitter = model.encoder.emissions if isinstance(model, HistoryHMM) else model.encoder
        self._labels = parts.code.names
        if isinstance(self._emitter, SuffixEmissions):
            self._labels = [name + case for name in self._labels for case in ("", " (capitalised)")]
        # The labels of each state, and last those of the start.
        self._runs: list[tuple[int, ...]] = [(label,) for label in range(len(self._labels) + 1)]
        if isinstance(encoding, WordEncoding) and encoding.histories is not None:
            self._runs = encoding.histories.runs

    @torch.no_grad()
    def probabilities(self, top: int | None) -> Probabilities:
        """See `Predictor.probabilities`."""
        if top is not None and top < 0:
            raise ValueError(f"top must be at least 0, got {top}")
        (events, numbers), labels, table = self._encoding.event_names(), self._labels, self._label_table().clone()
        if table.dim() == 3:
            table[:-1, -1] = -math.inf  # No label comes before the start.
        emitted = _largest(self._event_tables()[0], top)
        moments = self._moments().tolist()
        return Probabilities(
            {self._names(states): share for states, share in _largest(table, top)},
            {(events[event], labels[label]): share for (event, label), share in emitted},
            {(name, label): tuple(pair) for name, row in zip(numbers, moments) for label, pair in zip(labels, row)},
        )

    @torch.no_grad()
    def terms(self, item: object, path: Sequence[int]) -> list[list[Term]]:
        """For each token of a sentence (or for one example), its terms of log p(x, y) for the states `path`."""
        if not path:
            return []
        chunk, table = Chunk([Example(item)], sequences=self._parts.options.sequences), self._label_table()
        inputs = self._parts.moved(self._encoding.collate(self._encoding.encode(chunk), chunk.lengths))
        found = list(self._emitted(inputs, [self._runs[state][-1] for state in path]))
        if not chunk.sequences:
            return [[*found[0], (PRIOR, 1.0, float(table[path[0]]))]]
        order, end = table.dim() - 1, len(table) - 1
        padded = [*[end] * order, *path, end]
        for at in range(len(path) + 1):
            states = tuple(padded[at : at + order + 1])
            found[min(at, len(path) - 1)].append((" -> ".join(self._names(states)), 1.0, float(table[states])))
        return found

    @torch.no_grad()
    def sample(self, count: int, seed: int | None, draws: int) -> list[tuple[Any, Any]]:
        """See `Predictor.sample`."""
        count, draws = whole_number("count", count, 1, MAX_SAMPLES), whole_number("draws", draws, 1, MAX_DRAWS)
        if draws > 1 and isinstance(self._encoding, WordEncoding):
            raise ValueError(f"{self._parts.options.kind!r} emits one word a token; leave out draws")
        table, sequences = self._label_table(), self._parts.options.sequences
        generator = None if seed is None else torch.Generator(table.device).manual_seed(seed)
        if sequences:
            paths = draw_paths(table, count, generator=generator)
        else:
            paths = torch.multinomial(table.exp(), count, replacement=True, generator=generator)[:, None]
        states = paths[paths >= 0]
        labels = states.new_tensor([run[-1] for run in self._runs])[states]
        tokens = self._encoding.written(self._emitter.sample(labels, generator=generator) for _ in range(draws))
        bounds = pairwise([0, *(paths >= 0).sum(1).cumsum(0).tolist()])
        inputs = [tokens[first:end] for first, end in bounds] if sequences else tokens
        chunk = Chunk(list(map(Example, inputs)), sequences=sequences)
        return list(zip(inputs, self._parts.code.decode(states.tolist(), chunk)))

    def _names(self, states: Sequence[int]) -> tuple[str, ...]:
        """The labels of an entry of the table of labels."""
        before = [label for state in states[:-1] for label in self._runs[state]]
        ends = [START] * len(before) + [STOP]
        labels = [*before, self._runs[states[-1]][-1]]
        return tuple(self._labels[label] if label < len(self._labels) else end for label, end in zip(labels, ends))

    def _label_table(self) -> Tensor:
        """The logs of the prior [K], or of the transitions [S+1,S+1] or [S+1,S+1,S+1]."""
        model = self._model
        table: Tensor = model.transitions() if isinstance(model, HMM) else model.bias.log_softmax(0)
        return table

    def _event_tables(self) -> tuple[Tensor, Tensor | None]:
        """The log-probabilities [A,K] of each event, and of its absence if some are Bernoulli."""
        emitter = self._emitter
        if isinstance(emitter, SuffixEmissions):
            return emitter(torch.arange(len(emitter.weight), device=emitter.weight.device)), None
        assert isinstance(emitter, Emissions)
        return (torch.zeros(0, 0), None) if emitter.discrete is None else emitter.discrete.log_probabilities()

    def _moments(self) -> Tensor:
        """The mean and the deviation [G,K,2] of each Gaussian column."""
        gaussian = self._emitter.gaussian if isinstance(self._emitter, Emissions) else None
        return torch.zeros(0, 0, 2) if gaussian is None else torch.stack(gaussian.moments(), -1)

    def _emitted(self, inputs: Any, labels: list[int]) -> Iterator[list[Term]]:
        """The terms of each token's log p(x | label)."""
        (events, names), (present, absent) = self._encoding.event_names(), self._event_tables()
        if isinstance(self._emitter, SuffixEmissions):
            yield from ([(events[row], 1.0, float(present[row, label]))] for row, label in zip(inputs.tolist(), labels))
            return
        features, numbers = self._emitter.columns(inputs)
        indices, moments = features.indices.tolist(), self._moments()
        values = [1.0] * len(indices) if features.values is None else features.values.tolist()
        coins = self._emitter.columns.bernoulli.nonzero()[:, 0].tolist()
        for label, (first, end), row in zip(labels, pairwise(features.offsets.tolist()), exact(numbers).tolist()):
            seen = [(event, value) for event, value in zip(indices[first:end], values[first:end]) if value]
            terms = [(events[event], float(value), float(present[event, label])) for event, value in seen]
            if absent is not None:
                logs, there = absent[:, label].tolist(), dict(seen)
                terms += [(f"not {events[event]}", 1.0, logs[event]) for event in coins if event not in there]
            for column, number in enumerate(row):
                if not math.isnan(number):
                    mean, deviation = moments[column, label].tolist()
                    density = -(((number - mean) / deviation) ** 2) / 2 - math.log(deviation * math.sqrt(math.tau))
                    terms.append((f"{names[column]}={number:g}", 1.0, density))
            yield terms


def _largest(logs: Tensor, top: int | None) -> Iterator[tuple[list[int], float]]:
    """The index and the probability of each of the `top` largest entries that are not 0."""
    places = logs.isfinite().nonzero()
    values, order = logs[places.unbind(1)].sort(descending=True, stable=True)
    return zip(places[order[:top]].tolist(), exact(values[:top]).exp().tolist())
