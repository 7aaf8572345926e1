"""The entities of a path of span labels, each with the exact probability of that type over exactly those tokens."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from torchlinear.text import schemes
from torchlinear.text.labels.posterior import Entity
from torchlinear.text.labels.windows import Span

Labels = frozenset[int]
SpanLogProbs = Callable[[Sequence[Span]], list[float]]


def entities_of(
    best: Sequence[int], offsets: Sequence[int], label_names: Sequence[str], span_log_probs: SpanLogProbs
) -> list[list[Entity]]:
    """The entities that the packed labels `best` [N] spell, in which a masked token is negative."""
    grammars = _grammars(tuple(label_names))
    found: list[tuple[int, int, int, str]] = []
    events: list[list[Span]] = []
    for sequence, (first, end) in enumerate(itertools.pairwise(offsets)):
        positions = [row - first for row in range(first, end) if best[row] >= 0]
        for span in schemes.spans([label_names[best[first + position]] for position in positions], ignore_plain=True):
            ways = grammars[span.type].spellings(span.end - span.start)
            events.append([Span(sequence, positions[span.start], *way) for way in ways])
            found.append((sequence, positions[span.start], positions[span.end - 1] + 1, span.type))
    entities: list[list[Entity]] = [[] for _ in offsets[1:]]
    for (sequence, start, end, kind), probability in zip(found, probabilities(span_log_probs, events)):
        entities[sequence].append(Entity(start, end, kind, probability))
    return entities


def probabilities(span_log_probs: SpanLogProbs, events: Sequence[Sequence[Span]]) -> list[float]:
    """Return the probability of each event, which is a list of spans that exclude each other, such as spellings."""
    queries = [span for event in events for span in event]
    log_probs = iter(span_log_probs(queries) if queries else [])
    return [min(1.0, math.fsum(map(math.exp, itertools.islice(log_probs, len(event))))) for event in events]


class _Grammar:
    """The ways to spell an entity of one type, whose labels are `own`. It learns them from the reader of spans.

    Two neighbours fall in one span if the first leaves it open and the second continues it.
    """

    def __init__(self, names: tuple[str, ...], own: Iterable[int]) -> None:
        self.num_labels, self.own = len(names), frozenset(own)
        pairs = itertools.product(self.own, repeat=2)
        joined = [(left, right) for left, right in pairs if len(schemes.spans([names[left], names[right]])) == 1]
        self.open = frozenset(left for left, _ in joined)
        self.continuing = frozenset(right for _, right in joined)

    @functools.cached_property
    def firsts(self) -> list[tuple[Labels, Labels | None]]:
        """The labels that can be first, in two groups, each with the labels before it that stay outside."""
        return [(self.own - self.continuing, None), (self.continuing, frozenset(range(self.num_labels)) - self.open)]

    @functools.cached_property
    def lasts(self) -> list[tuple[Labels, Labels | None]]:
        """Likewise for the last label, and the one after it."""
        return [(self.own - self.open, None), (self.open, frozenset(range(self.num_labels)) - self.continuing)]

    def spellings(self, length: int) -> Iterator[tuple[list[Labels], Labels | None, Labels | None]]:
        """Yield up to four ways that exclude each other: the labels of each token, those before and those after."""
        for (first, before), (last, after) in itertools.product(self.firsts, self.lasts):
            inner = [self.open & self.continuing] * (length - 2)
            labels = [first & last] if length == 1 else [first & self.open, *inner, last & self.continuing]
            if all(labels):
                yield labels, before, after


@functools.lru_cache(maxsize=8)
def _grammars(names: tuple[str, ...]) -> dict[str, _Grammar]:
    by_type: dict[str, list[int]] = {}
    for label, name in enumerate(names):
        for span in schemes.spans([name], ignore_plain=True):
            by_type.setdefault(span.type, []).append(label)
    return {kind: _Grammar(names, own) for kind, own in by_type.items()}
