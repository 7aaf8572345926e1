"""Scores of predicted labels, from 0 to 1.

    precision = correct / predicted        recall = correct / gold        F1 = 2 correct / (predicted + gold)

and 0 where that divides by 0. A span is correct if its start, end and type all are. By default spans are read as by
conlleval, the scorer of the CoNLL-2000 shared task (Tjong Kim Sang and Buchholz 2000).
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import compress, groupby
from operator import eq
from typing import Any, NamedTuple

from torchlinear.text.errors import InputError
from torchlinear.text.examples import Example
from torchlinear.text.schemes import NOT_A_SPAN_LABEL, Span, SpanCounts, Spelling, scheme_name, split_label
from torchlinear.text.streams import side_by_side

__all__ = ["Report", "Scorer", "Scores", "evaluate", "segmentation_scores"]

_PADDING: Any = -100
_SHARES = ("precision", "recall", "f1")


class Scores(NamedTuple):
    """How many things were `correct`, of those `predicted` and of those in the `gold` labels."""

    correct: int
    predicted: int
    gold: int

    @property
    def precision(self) -> float:
        """The share of predictions that are correct."""
        return self.correct / max(self.predicted, 1)

    @property
    def recall(self) -> float:
        """The share of the gold that was found."""
        return self.correct / max(self.gold, 1)

    @property
    def f1(self) -> float:
        """The harmonic mean of precision and recall."""
        return 2 * self.correct / max(self.predicted + self.gold, 1)

    def as_dict(self) -> dict[str, float]:
        """The three scores and the three counts."""
        return {"precision": self.precision, "recall": self.recall, "f1": self.f1, **self._asdict()}


@dataclass(frozen=True)
class Report:
    """Every score of one set of predictions. What does not apply is None or empty.

    Attributes:
        tokens: how many labels were compared.
        accuracy: the share of them that are right.
        unknown_tokens: how many were flagged unknown.
        unknown_accuracy: the share of those that are right.
        by_label: token scores for each label.
        confusions: the count of each mistake (gold, predicted), most frequent first.
        scheme: the tagging scheme; None for plain labels, which get no span scores.
        strict: whether badly written spans were dropped, or read as conlleval reads them.
        spans: span scores over all types.
        by_type: span scores for each type.
        span_tokens: token scores for the tokens in spans, by type and whatever the prefix.
        tokens_by_type: the same for each type.
        with_gaps: scores of only those entities that have gaps, each taken whole.
        parts: where some entities have gaps, scores of all entities taken apart, so that each part counts by itself.
        of_characters: whether spans were compared by their offsets in documents, and not by their tokens' labels.
        of_layers: whether spans were read from labels with several layers.
        by_part: for labels with parts, token scores for each part.
    """

    tokens: int
    accuracy: float
    unknown_tokens: int
    unknown_accuracy: float | None
    by_label: dict[str, Scores]
    confusions: dict[tuple[str, str], int]
    scheme: str | None
    strict: bool
    spans: Scores | None
    by_type: dict[str, Scores]
    span_tokens: Scores | None
    with_gaps: Scores | None = None
    parts: Scores | None = None
    of_characters: bool = False
    tokens_by_type: dict[str, Scores] = field(default_factory=dict)
    of_layers: bool = False
    by_part: dict[str, Scores] = field(default_factory=dict)

    @property
    def precision(self) -> float | None:
        """Span precision."""
        return None if self.spans is None else self.spans.precision

    @property
    def recall(self) -> float | None:
        """Span recall."""
        return None if self.spans is None else self.spans.recall

    @property
    def f1(self) -> float | None:
        """Span F1."""
        return None if self.spans is None else self.spans.f1

    @property
    def macro_f1(self) -> float:
        """The mean over labels of their token F1."""
        return self.macro()["macro_f1"]

    def macro(self) -> dict[str, float]:
        """`macro_precision`, `macro_recall` and `macro_f1`: the means over the labels that are gold or predicted."""
        rows = self.by_label.values()
        return {f"macro_{name}": sum(getattr(row, name) for row in rows) / len(rows) for name in _SHARES}

    def named(self, metric: str) -> float | None:
        """One score, by a name that `check_metric` allows; None if it does not apply, or its label does not occur."""
        name, colon, label = metric.partition(":")
        source = (self.by_type if self.scheme else self.by_label).get(label) if colon else self
        return self.macro()[name] if name.startswith("macro_") else getattr(source, name, None)

    def totals(self) -> dict[str, Scores]:
        """The scores over all types that apply, each under the name that a table gives it."""
        rows = {"all spans": self.spans, "with gaps": self.with_gaps, "all parts": self.parts}
        return {name: row for name, row in (rows | {"their tokens": self.span_tokens}).items() if row is not None}

    def as_dict(self, *, details: bool = False) -> dict[str, Any]:
        """The overall scores as JSON values; with `details`, those by label and type and the confusions too."""
        result: dict[str, Any] = {
            "accuracy": self.accuracy,
            "unknown_accuracy": self.unknown_accuracy,
            "tokens": self.tokens,
            "unknown_tokens": self.unknown_tokens,
        }
        if self.spans is not None and self.span_tokens is not None:
            result |= {"precision": self.precision, "recall": self.recall, "f1": self.f1}
            result |= {f"token_{name}": getattr(self.span_tokens, name) for name in ("precision", "recall", "f1")}
            result |= {"scheme": self.scheme, "strict": self.strict}
        if self.with_gaps is not None and self.parts is not None:
            result |= {"with_gaps": self.with_gaps.as_dict(), "parts": self.parts.as_dict()}
        if self.by_part:
            result["by_part"] = {part: scores.as_dict() for part, scores in self.by_part.items()}
        if details:
            result["by_label"] = {label: scores.as_dict() for label, scores in self.by_label.items()}
            result["by_type"] = {kind: scores.as_dict() for kind, scores in self.by_type.items()}
            result["tokens_by_type"] = {kind: scores.as_dict() for kind, scores in self.tokens_by_type.items()}
            result["confusions"] = [
                {"gold": gold, "predicted": predicted, "count": count}
                for (gold, predicted), count in self.confusions.items()
            ]
        return result

    def __str__(self) -> str:
        lines = [f"accuracy {self.accuracy:.2%} on {self.tokens:,} tokens"]
        if self.unknown_accuracy is not None:
            lines[0] += f", {self.unknown_accuracy:.2%} on the {self.unknown_tokens:,} unknown"
        rows = [(_shown(name), scores) for name, scores in (self.by_type if self.scheme else self.by_label).items()]
        if self.spans is not None and self.span_tokens is not None:
            lines.append(f"spans in the {self.scheme} scheme, read {'strictly' if self.strict else 'as by conlleval'}")
            rows += self.totals().items()
        width = max(len(name) for name, _ in rows)
        lines.append(f"{'':{width}}  precision   recall       F1  predicted     gold")
        for name, row in rows:
            counts = f"{row.predicted:10,} {row.gold:8,}"
            lines.append(f"{name:{width}}  {row.precision:9.2%} {row.recall:8.2%} {row.f1:8.2%} {counts}")
        return "\n".join(lines)


def check_metric(metric: object) -> None:
    """Refuse what names no score. After a colon comes a label, or for span labels a type."""
    names = ("accuracy", "unknown_accuracy", *_SHARES, *(f"macro_{name}" for name in _SHARES))
    if metric not in names and not (isinstance(metric, str) and metric.partition(":")[0] in _SHARES):
        raise ValueError(f"metric must be one of {', '.join(names)}, or such as f1:LABEL, got {metric!r}")


class Scorer:
    """Scores a stream of sentences in constant memory.

    Args:
        scheme: "auto" to detect it from the gold labels, None for plain labels, or one of `schemes.SCHEMES`.
        strict: drop spans that break the scheme, where conlleval would count them.
    """

    def __init__(self, *, scheme: str | None = "auto", strict: bool = False) -> None:
        self._scheme = scheme if scheme in (None, "auto") else scheme_name(scheme)
        self._strict = bool(strict)
        self._sequences = self._unknown = self._unknown_correct = 0
        self._pairs: Counter[tuple[str, str]] = Counter()
        # Spans are counted by spelling, because the scheme that judges them may be known only at the end.
        self._gold, self._predicted = SpanCounts(), SpanCounts()
        self._correct: Counter[tuple[Spelling, Spelling]] = Counter()

    def add(
        self,
        gold: Sequence[str],
        predicted: Sequence[str],
        unknown: Sequence[bool] | None = None,
        *,
        example: Example | None = None,
    ) -> None:
        """Count one sentence. `unknown` flags the words that training never saw; `example` gives places for notes.

        A gold label of -100 is padding, and is skipped.
        """
        gold, predicted = _listed(self._sequences, gold, predicted)
        if unknown is not None and len(unknown) != len(gold):
            raise ValueError(f"sequence {self._sequences} has {len(gold)} labels but {len(unknown)} unknown flags")
        if _PADDING in gold:
            kept = [label != _PADDING for label in gold]
            gold, predicted = list(compress(gold, kept)), list(compress(predicted, kept))
            unknown = None if unknown is None else list(compress(unknown, kept))
        if self._scheme is not None:
            self._add_spans(gold, predicted, example)
        if unknown is not None:
            right = list(compress(map(eq, gold, predicted), unknown))
            self._unknown += len(right)
            self._unknown_correct += int(sum(right))
        self._pairs.update(zip(gold, predicted))
        self._sequences += 1

    def _add_spans(self, gold: Sequence[str], predicted: Sequence[str], example: Example | None) -> None:
        def place(side: str, token: int) -> InputError:
            origin = None if example is None else example.origin(token)
            return InputError("", example=self._sequences, token=token, origin=origin, noun=f"{side} sequence")

        wanted = self._gold.add(gold, partial(place, "gold"))
        given = self._predicted.add(predicted, partial(place, "predicted"))
        self._correct.update((spelling, given[span]) for span, spelling in wanted.items() if span in given)

    def report(self) -> Report:
        """The scores of all that has been added."""
        tokens = self._pairs.total()
        if not tokens:
            raise ValueError("there are no labels to score")
        scheme = self._checked_scheme(tokens)
        by_label = _by_key(self._pairs)
        by_type = {} if scheme is None else self._by_type(scheme)
        tokens_by_type = {} if scheme is None else self._tokens_by_type()
        return Report(
            tokens=tokens,
            accuracy=_total(by_label.values()).correct / tokens,
            unknown_tokens=self._unknown,
            unknown_accuracy=self._unknown_correct / self._unknown if self._unknown else None,
            by_label=by_label,
            confusions={pair: count for pair, count in self._pairs.most_common() if pair[0] != pair[1]},
            scheme=scheme,
            strict=self._strict,
            spans=None if scheme is None else _total(by_type.values()),
            by_type=by_type,
            span_tokens=None if scheme is None else _total(tokens_by_type.values()),
            tokens_by_type=tokens_by_type,
        )

    def _checked_scheme(self, tokens: int) -> str | None:
        """The scheme to score in, once it is clear that both sides have span labels."""
        gold, predicted, scheme = self._gold, self._predicted, self._scheme
        if scheme == "auto":
            scheme = (gold if gold.spellings or gold.plain else predicted).scheme()
        if scheme is None:
            return None
        unexpected = sum(count for label, count in predicted.plain.items() if label not in gold.plain)
        for side, is_plain in ((gold, gold.are_plain()), (predicted, unexpected > tokens / 2)):
            if is_plain:
                raise side.plain_error(f"{NOT_A_SPAN_LABEL}; scheme=None (--scheme none) scores labels as plain")
        gold.notify_plain()
        return scheme

    def _by_type(self, scheme: str) -> dict[str, Scores]:
        def counted(spellings: Iterable[tuple[tuple[Spelling, ...], int]]) -> Counter[str]:
            types: Counter[str] = Counter()
            for sides, count in spellings:
                if not self._strict or all(spelling.is_valid(scheme) for spelling in sides):
                    types[sides[0].type] += count
            return types

        correct = counted(self._correct.items())
        predicted, gold = (
            counted(((s,), n) for s, n in side.spellings.items()) for side in (self._predicted, self._gold)
        )
        return {kind: Scores(correct[kind], predicted[kind], gold[kind]) for kind in sorted(predicted | gold)}

    def _tokens_by_type(self) -> dict[str, Scores]:
        def kind(label: str) -> str:
            parts = split_label(label)
            return "O" if parts is None or parts[0] == "O" else f"I-{parts[1]}"

        pairs: Counter[tuple[str, str]] = Counter()
        for (gold, predicted), count in self._pairs.items():
            pairs[kind(gold), kind(predicted)] += count
        return {label.removeprefix("I-"): scores for label, scores in _by_key(pairs).items() if label != "O"}


def evaluate(
    gold: Iterable[Sequence[str]],
    predicted: Iterable[Sequence[str]],
    *,
    unknown: Iterable[Sequence[bool]] | None = None,
    scheme: str | None = "auto",
    strict: bool = False,
) -> Report:
    """Score predicted labels against gold ones, each a list of sentences or a tensor of ids. Options: `Scorer`."""
    scorer = Scorer(scheme=scheme, strict=strict)
    streams: dict[str, Iterable[Any]] = {"gold": gold, "predicted": predicted}
    for sentence in side_by_side(streams if unknown is None else {**streams, "unknown": unknown}):
        scorer.add(*sentence)
    return scorer.report()


def segmentation_scores(gold: Iterable[Sequence[str]], predicted: Iterable[Sequence[str]]) -> Scores:
    """Segmentation precision and recall (McCallum, Freitag and Pereira 2000), over lists of documents.

    A segment is a longest run of one label. It is correct if the gold has it, with the same label and both ends.
    """
    scores = []
    for number, (gold_labels, predicted_labels) in enumerate(side_by_side({"gold": gold, "predicted": predicted})):
        sides = _listed(number, gold_labels, predicted_labels)
        kept = [label != _PADDING for label in sides[0]]
        wanted, given = (set(_segments(compress(labels, kept))) for labels in sides)
        scores.append(Scores(len(wanted & given), len(given), len(wanted)))
    return _total(scores)


def _segments(labels: Iterable[str]) -> Iterator[Span]:
    end = 0
    for label, run in groupby(labels):
        start, end = end, end + len(list(run))
        yield Span(start, end, label)


def _listed(number: int, *sides: Any) -> tuple[Sequence[Any], Sequence[Any]]:
    """Gold and predicted labels of one length, as Python's own values: a tensor's elements never equal as keys."""
    lists = []
    for labels in sides:
        labels = labels.tolist() if hasattr(labels, "tolist") else labels
        if isinstance(labels, str):
            raise TypeError(f"sequence {number}: expected a list of labels, got the string {labels[:40]!r}")
        if not hasattr(labels, "__len__"):
            raise TypeError(f"sequence {number}: expected a list of labels, got {labels!r}; pass one for each sentence")
        lists.append([label.item() for label in labels] if hasattr(next(iter(labels), None), "item") else labels)
    gold, predicted = lists
    if len(gold) != len(predicted):
        raise ValueError(f"sequence {number} has {len(gold)} gold labels but {len(predicted)} predicted")
    return gold, predicted


def _by_key(pairs: Mapping[tuple[str, str], int]) -> dict[str, Scores]:
    gold: Counter[str] = Counter()
    predicted: Counter[str] = Counter()
    for (wanted, given), count in pairs.items():
        gold[wanted] += count
        predicted[given] += count
    return {
        key: Scores(pairs.get((key, key), 0), predicted[key], gold[key]) for key in sorted(gold | predicted, key=str)
    }


def _total(scores: Iterable[Scores]) -> Scores:
    return Scores(*map(sum, zip((0, 0, 0), *scores)))


def _shown(label: str) -> str:
    """A label that cannot steer a terminal."""
    return label if isinstance(label, str) and label.isprintable() and label else repr(label)
