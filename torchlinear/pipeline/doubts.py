"""The training labels that are most likely to be mistakes.

A model agrees with the labels that it was trained on, so each fold is judged by a model of the other folds. Where that
model prefers another answer, the doubt is ranked by the probability that it gives to the label as it stands.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from numbers import Integral
from typing import Any, NamedTuple, cast

from torchlinear.pipeline import fitting, selection
from torchlinear.pipeline.classifier import Classifier
from torchlinear.pipeline.parts import Parts
from torchlinear.pipeline.tagger import Tagger
from torchlinear.runtime.prediction import best_labels, prepare_all
from torchlinear.text.documents.alignment import split_documents
from torchlinear.text.errors import Origin
from torchlinear.text.examples import SEPARATOR, Example
from torchlinear.text.labels import layers
from torchlinear.text.labels.classes import Classes
from torchlinear.text.labels.posterior import PathPosterior
from torchlinear.text.labels.tags import Tags
from torchlinear.text.lexicon import words_of
from torchlinear.training.trainer import Trainer

__all__ = ["Doubt", "doubtful_labels"]

_CONTEXT_TOKENS = 5


class Doubt(NamedTuple):
    """A place where a model that was not trained on it disagrees with the labels.

    Attributes:
        example: the number of the sentence, document or example, from 0.
        start, end: the tokens of the sentence, or the characters of the document; 0 and 1 for a classifier.
        text: those words in [brackets] among their neighbours; or a classifier's example, as text.
        given: the label in the data; for a tagger a list, with one for each token.
        suggested: the model's answer, in the same form.
        probability: the model's probability of the given label, at the token where that is lowest.
        origin: the file and line, if the data came from a file.
    """

    example: int
    start: int
    end: int
    text: str
    given: Any
    suggested: Any
    probability: float
    origin: Origin | None


def doubtful_labels(
    estimator: Tagger | Classifier,
    inputs: Iterable[Any],
    labels: Iterable[Any] | None = None,
    *,
    top: int | None = 50,
    folds: int = 5,
    trainer: Trainer | None = None,
    weights: Iterable[float] | None = None,
    seed: int = 0,
    cache_dir: fitting.Folder | None = None,
) -> list[Doubt]:
    """The `top` places, or all, where models of the other folds most doubt the labels. The most doubtful is first.

    The other arguments are those of `cross_validate`. `estimator` itself is not trained.
    """
    if top is not None and (not isinstance(top, Integral) or top < 1):
        raise ValueError(f"top must be a whole number, at least 1, or None, got {top!r}")
    data = selection.Data(estimator, inputs, labels, weights)
    doubts: list[Doubt] = []
    for train, held in data.folds(folds, seed):
        [(parts, _, _)] = data.runs(train, [], trainer, [{}], cache_dir)
        find = _in_sentences if parts.options.sequences else _in_examples
        doubts += find(parts, held)
    return sorted(doubts, key=lambda doubt: (doubt.probability, doubt.example, doubt.start))[:top]


def _in_examples(parts: Parts, held: dict[int, Example]) -> Iterator[Doubt]:
    numbers, code = iter(held), cast(Classes, parts.code)
    for prepared in prepare_all(parts, held.values()):
        chunk = prepared.chunk
        rows = zip(code.choices(chunk), parts.posterior(prepared).marginals().tolist())
        for example, answer, (choices, row), number in zip(chunk.examples, best_labels(parts, prepared), rows, numbers):
            if str(answer) != str(example.label):
                share = dict(zip(map(str, choices), row)).get(str(example.label), 0.0)
                yield Doubt(number, 0, 1, example.as_text(), example.label, answer, share, example.origin())


def _in_sentences(parts: Parts, held: dict[int, Example]) -> Iterator[Doubt]:
    code, tokenizer = cast(Tags, parts.code), parts.options.tokenizer
    sentences = [(number, each) for number, example in held.items() for each in split_documents([example], tokenizer)]
    numbers = (number for number, _ in sentences)
    columns = functools.cache(functools.partial(_columns, code.labels, bool(parts.options.nested)))
    for prepared in prepare_all(parts, (each for _, each in sentences), code.numbers_per_marginal):
        chunk, posterior = prepared.chunk, cast(PathPosterior, parts.posterior(prepared))
        marginals, answers = code.marginals(posterior), code.decode(posterior.best(), chunk)
        for example, answer, first, number in zip(chunk.examples, answers, chunk.offsets, numbers):
            given = code.gold_labels(example)
            for start, end in _disagreements(given, answer, code.data_scheme is not None):
                share = min(float(marginals[first + at, columns(given[at])].sum()) for at in range(start, end))
                place = (example.offsets[start][0], example.offsets[end - 1][1]) if example.offsets else (start, end)
                text, origin = _in_context(example, start, end), example.origin(start)
                yield Doubt(number, *place, text, list(given[start:end]), answer[start:end], share, origin)


def _columns(labels: Sequence[str], nested: bool, given: str) -> list[int]:
    """The places of the labels that count as `given`. A nesting that the model lacks counts by its outer layers."""
    found, outer = [at for at, label in enumerate(labels) if label == given], given.split(SEPARATOR)
    while nested and not found and len(outer) > 1:
        outer.pop()
        found = [at for at, label in enumerate(labels) if label.split(SEPARATOR)[: len(outer)] == outer]
    return found


def _disagreements(given: Sequence[str], answer: Sequence[str], are_spans: bool) -> Iterator[tuple[int, int]]:
    """The stretches that have a token whose labels differ. Each is one token, or whole spans of both sides."""
    if list(given) == list(answer):
        return
    spans = [span for side in (given, answer) for span in layers.spans_of(side)] if are_spans else []
    joined = {at for span in spans for at in range(span.start + 1, span.end)}
    starts = [0] * len(given)
    for at in range(len(given)):
        starts[at] = starts[at - 1] if at in joined else at
    for start, group in groupby(starts):
        end = start + len(list(group))
        if list(given[start:end]) != list(answer[start:end]):
            yield start, end


def _in_context(example: Example, start: int, end: int) -> str:
    words = [word or "_" for word in words_of([example.input])]
    before, after = words[max(start - _CONTEXT_TOKENS, 0) : start], words[end : end + _CONTEXT_TOKENS]
    return " ".join([*before, f"[{' '.join(words[start:end])}]", *after])
