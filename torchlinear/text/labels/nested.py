"""The label code of entities that nest and have gaps. Its states are the stacks that training met.

N tokens, K names, S states, L labels.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from torchlinear.text import schemes
from torchlinear.text.chunks import Chunk
from torchlinear.text.errors import notify, quote
from torchlinear.text.examples import SEPARATOR, Example, TokenSpan
from torchlinear.text.labels import layers, stacks
from torchlinear.text.labels.code import LabelCode, check_label_count
from torchlinear.text.labels.entities import probabilities
from torchlinear.text.labels.posterior import Entity, EntityWithGaps, Floats, PathPosterior
from torchlinear.text.labels.stacks import MAX_DEPTH, Stack
from torchlinear.text.labels.tags import Tags, place_of
from torchlinear.text.labels.windows import Span

MAX_STATES = 256
# For a model whose work grows faster with the states: one of order 2, or with features of the previous label.
MAX_COSTLY_STATES = 64
# Chosen on dev data. An entity has two edges, which in S are one token; a gap is rare, and is easily missed.
MARGIN = 2.5
_MARGIN_SHARES = {"B-": 1, "E-": 1, "S-": 2, "G-": 1.5}
CROSSES = (
    "entities that begin inside another and end after it, differ from it only in their gaps, "
    f"or lie more than {MAX_DEPTH} deep, and are not learnt"
)

Nesting = tuple[str, ...]  # The types of an entity and of those around it, outermost first.


def parts_of(name: str) -> list[str]:
    """The outputs whose scores add up to a stack's. Stored models depend on their order."""
    stack = stacks.stack_of(name)
    parts = [part for prefix, kind, _ in stack for part in (f"{prefix}-{kind}", f"any {prefix}")]
    if not (holding := [tag for tag in stack if tag.prefix != "G"]):
        return list(dict.fromkeys(["O", *parts]))
    innermost = f"innermost {holding[-1].prefix}-{holding[-1].type}"
    return list(dict.fromkeys([*parts, *(f"in {tag.type}" for tag in holding), innermost]))


def margins(code: LabelCode, size: float) -> NDArray[np.float32]:
    """[K,O]: what a rival pays in training for each output of a gold stack that it lacks."""
    sums, shares = code.sums(), [_MARGIN_SHARES.get(output[:2], 0) for output in code.outputs]
    assert sums is not None
    return np.ascontiguousarray(size * sums.T * shares, np.float32)


class NestedTags(Tags):
    """Names are stacks, and labels are layers of BIO.

    Args:
        max_states: the rarest nestings are left out to keep to this many names. Outermost entities always stay.
            By default it is `MAX_STATES`, or twice what the outermost need if that is more.
    """

    def __init__(self, names: Sequence[str], order: int, copies: int = 1, *, max_states: int | None = None) -> None:
        check_label_count(len(names), order)
        super().__init__(names, order, "bio", copies)
        self._max_states = max_states
        self._nestings: Counter[Nesting] = Counter()
        self._first_places: dict[Nesting, str] = {}
        self._settle()

    @property
    def labels(self) -> list[str]:
        return list(self._label_numbers)

    def word_classes(self, example: Example) -> Sequence[str]:
        found = stacks.spell(_gold_spans(example), len(example.input))[0]
        return [next((f"I-{tag.type}" for tag in stack[::-1] if tag.prefix != "G"), "O") for stack in found]

    def learn(self, chunk: Chunk) -> tuple[NDArray[np.int32], None]:
        found: list[Stack] = []
        for index, example in enumerate(chunk.examples):
            if example.allowed:
                raise chunk.error("a nested model cannot learn from partial labels; give each token one label", index)
            if example.spans is None:
                layers.count(self._counts, example.label, partial(chunk.error, "", index))
            spans = _gold_spans(example)
            for span in spans:
                if SEPARATOR in span.type:
                    cause = f"the type {quote(span.type)} has a {SEPARATOR}, which parts a nested model's labels"
                    raise chunk.error(f"{cause}; rename it, or pass nested=False", index, span.start)
            own, left_out = stacks.spell(spans, len(example.input))
            for span in left_out:
                self._notes.add(CROSSES, place_of(span, chunk, index))
            self._count_nestings(own, chunk, index)
            found += own
        names = {stack: stacks.name_of(stack) for stack in set(found)}
        return self.number(map(names.__getitem__, found)), None

    def finish(self) -> None:
        counts = self._counts
        if counts.are_plain():
            raise counts.plain_error(f"{schemes.NOT_A_SPAN_LABEL}, which a nested model needs; leave out nested=True")
        counts.notify_plain()
        if (scheme := counts.scheme()) is not None:
            counts.notify_badly_written(scheme, "repaired")
        self._tell()
        kept = list(map(stacks.name_of, self._bounded(list(map(stacks.stack_of, self.names)))))
        self.names, self._numbers = [], {}
        self.renumbered = self.number([*kept, "O"])[:-1]  # With O, a sentence of any length has a legal path.
        check_label_count(len(self.names), self.order)
        self._settle()

    def split_states(self, copies: list[int]) -> None:
        super().split_states(copies)
        self._settle()

    def allowed_transitions(self) -> NDArray[np.bool_]:
        return stacks.allowed_transitions(list(map(stacks.stack_of, self.names)))

    def decode(self, states: list[int], chunk: Chunk) -> list[list[str]]:
        return chunk.split(list(map(self._state_labels.__getitem__, states)))

    def gold_labels(self, example: Example) -> Sequence[str]:
        return list(map(stacks.label_of, stacks.spell(_gold_spans(example), len(example.input))[0]))

    def names_of(self, labels: Sequence[str]) -> Sequence[str] | None:
        found, left_out = stacks.spell(layers.spans_of(labels), len(labels))
        return None if left_out or not layers.has_span_labels(labels) else list(map(stacks.name_of, found))

    def marginals(self, posterior: PathPosterior) -> Floats:
        single = posterior.marginals()
        found = np.zeros((len(self._label_numbers), len(single)), single.dtype)
        for label, column in zip(self._state_labels, single.T):
            found[self._label_numbers[label]] += column
        return found.T

    def entities(self, posterior: PathPosterior, chunk: Chunk) -> list[list[Entity]]:
        return [[_entity(*pair) for pair in row] for row in self.spans_with_probabilities(posterior, chunk)]

    def spans(self, states: list[int], chunk: Chunk) -> list[list[TokenSpan]]:
        return list(map(stacks.read, chunk.split(list(map(self._stacks.__getitem__, states)))))

    def spans_with_probabilities(self, posterior: PathPosterior, chunk: Chunk) -> list[list[tuple[TokenSpan, float]]]:
        rows = self.spans(posterior.best(), chunk)
        events = [self.spellings(span, sentence) for sentence, row in enumerate(rows) for span in row]
        found = iter(probabilities(posterior.span_log_probs, events))
        return [[(span, next(found)) for span in row] for row in rows]

    def spellings(self, span: TokenSpan, sentence: int) -> list[Span]:
        """The ways in which a path can have an entity: one for each level. No path has it twice."""
        prefixes = stacks.prefixes_of(span)
        levels = (states for (_, kind), states in self._with_tag.items() if kind == span.type)
        return [
            Span(sentence, span.start, [states[prefix] for prefix in prefixes])
            for states in levels
            if states.keys() >= set(prefixes)
        ]

    def _check_count(self, count: int) -> None:
        """Until `finish` there may be more names than a chain can hold."""

    def _states_written_as(self, labels: set[str]) -> NDArray[np.bool_]:
        return np.array([label in labels for label in self._state_labels])

    def _count_nestings(self, sentence: Iterable[Stack], chunk: Chunk, index: int) -> None:
        for token, stack in enumerate(sentence):
            for level in range(1, len(stack)):
                if stack[level].begins:
                    nesting = _types(stack[: level + 1])
                    self._nestings[nesting] += 1
                    if nesting not in self._first_places:
                        first = TokenSpan(((token, token + 1),), nesting[-1])
                        self._first_places[nesting] = place_of(first, chunk, index)

    def _bounded(self, met: list[Stack]) -> list[Stack]:
        """Each stack without the entities whose nesting is too rare. Those of an earlier training stay."""
        earlier = {_types(stack[:depth]) for stack in self._stacks for depth in range(2, len(stack) + 1)}
        counts, ranks = self._nestings, dict.fromkeys(earlier, -1)

        def support(nesting: Nesting) -> int:
            around = (nesting[:depth] for depth in range(2, len(nesting) + 1))
            return min(counts[outer] for outer in around if outer not in earlier)

        ranked = sorted((each for each in counts if each not in earlier), key=lambda each: (-support(each), len(each)))
        ranks |= {nesting: rank for rank, nesting in enumerate(ranked)}
        inner_ranks = [[ranks[_types(stack[:depth])] for depth in range(2, len(stack) + 1)] for stack in met]

        def with_first(count: int) -> list[Stack]:
            return [stack[: 1 + sum(rank < count for rank in own)] for stack, own in zip(met, inner_ranks)]

        most = self._max_states or max(MAX_STATES, 2 * len(set(with_first(0))))
        count = bisect_right(range(1, len(ranked) + 1), most, key=lambda n: len({(), *with_first(n)}))
        if rare := ranked[count:]:
            notify(
                f"entities whose nesting is too rare for the {most:,} states that max_states allows, and "
                f"are not learnt: {sum(map(counts.__getitem__, rare)):,} (the commonest is "
                f"{quote(' in '.join(rare[0][::-1]))}, which begins with {self._first_places[rare[0]]})"
            )
        self._nestings, self._first_places = Counter(), {}
        return with_first(count)

    def _settle(self) -> None:
        """Work out what prediction needs from the names."""
        self._stacks = list(map(stacks.stack_of, self.state_names))
        self._state_labels = list(map(stacks.label_of, self._stacks))
        self._label_numbers = {label: number for number, label in enumerate(dict.fromkeys(self._state_labels))}
        found: dict[tuple[int, str], dict[str, set[int]]] = defaultdict(lambda: defaultdict(set))
        for state, stack in enumerate(self._stacks):
            for level, tag in enumerate(stack):
                found[level, tag.type][tag.prefix].add(state)
        self._with_tag = {key: {prefix: frozenset(own[prefix]) for prefix in own} for key, own in found.items()}


def _gold_spans(example: Example) -> Sequence[TokenSpan]:
    return layers.spans_of(example.label) if example.spans is None else example.spans


def _types(stack: Stack) -> Nesting:
    return tuple(tag.type for tag in stack)


def _entity(span: TokenSpan, probability: float) -> Entity:
    if len(span.parts) == 1:
        return Entity(span.start, span.end, span.type, probability)
    entity = EntityWithGaps(span.start, span.end, span.type, probability)
    entity.parts = span.parts
    return entity
