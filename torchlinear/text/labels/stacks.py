"""Entities that nest and have gaps, as one *stack* of tags for each token.

A stack has a tag for each entity that has begun and not ended, outermost first. The prefixes are those of BIOES, and G
for a token in a gap:

    New          York         and    Chicago      Stock        Exchanges
    B-ORG|B-LOC  I-ORG|E-LOC  G-ORG  G-ORG|B-ORG  I-ORG|I-ORG  E-ORG|E-ORG

A stack may follow another if it continues exactly the entities that the other leaves open. So every path spells a set
of entities. Corro (2024) showed that an automaton over tags can do this for gaps. His tags mark the pieces of a group
of mentions; here each entity keeps its own tag, so that gaps and nesting go together.

Two entities over the same tokens could be stacked in either order. To leave each set one path, the type that sorts
first goes outside. An inner entity that begins with its parent and does not sort after it is *tied*, which is written
I=LOC, and must end before the parent.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchlinear.text.errors import quote
from torchlinear.text.examples import SEPARATOR, TokenSpan

MAX_DEPTH = 32

_TAG = re.compile(r"([BIGES])([-=])(.+)", re.DOTALL)
_AS_BIO = {"S": "B", "E": "I"}


class Tag(NamedTuple):
    """The place of a token in one entity."""

    prefix: str
    type: str
    tied: bool = False

    @property
    def begins(self) -> bool:
        """Whether this is the entity's first token."""
        return self.prefix in "BS"

    @property
    def ends(self) -> bool:
        """Whether this is its last."""
        return self.prefix in "ES"


Stack = tuple[Tag, ...]


def name_of(stack: Stack) -> str:
    """The name of a state."""
    return SEPARATOR.join(f"{prefix}{'=' if tied else '-'}{kind}" for prefix, kind, tied in stack) or "O"


def label_of(stack: Stack) -> str:
    """The label that the user sees: a layer of BIO for each level, with G in a gap."""
    return name_of(tuple(Tag(_AS_BIO.get(prefix, prefix), kind) for prefix, kind, _ in stack))


def stack_of(name: str) -> Stack:
    """The stack of this name, checked."""
    matches = [] if name == "O" else list(map(_TAG.fullmatch, name.split(SEPARATOR)))
    stack = tuple(Tag(match[1], match[3], match[2] == "=") for match in matches if match)
    if len(stack) < len(matches) or not is_well_formed(stack):
        raise ValueError(f"{quote(name)} is not a stack of entities")
    return stack


def is_well_formed(stack: Stack) -> bool:
    """Whether each entity lies within the one before it, and the ties are as the first tokens make them."""
    for outer, inner in pairwise(stack):
        if (outer.begins and not inner.begins) or (outer.ends and (inner.tied or not inner.ends)):
            return False
        if inner.tied != (inner.type <= outer.type and (outer.begins if inner.begins else inner.tied)):
            return False
    return not (stack and stack[0].tied)


def allowed_transitions(stacks: Sequence[Stack]) -> NDArray[np.bool_]:
    """Which stack may follow which: [K+1,K+1] by [previous, next], where index K is the start or the stop."""
    numbers: dict[tuple[tuple[str, bool], ...], int] = {}

    def number(tags: Iterable[Tag]) -> int:
        return numbers.setdefault(tuple((tag.type, tag.tied) for tag in tags), len(numbers))

    left_open = np.array([number(tag for tag in stack if not tag.ends) for stack in (*stacks, ())])
    continued = np.array([number(tag for tag in stack if not tag.begins) for stack in (*stacks, ())])
    allowed: NDArray[np.bool_] = left_open[:, None] == continued
    return allowed


def in_order(spans: Iterable[TokenSpan]) -> list[TokenSpan]:
    """The different spans, outer before inner and otherwise from left to right."""
    return sorted(set(spans), key=lambda span: (span.start, -span.end, span.type, len(span.parts), span.parts))


def spell(spans: Iterable[TokenSpan], length: int) -> tuple[list[Stack], list[TokenSpan]]:
    """The stack of each of a sentence's tokens, and the spans that stacks cannot hold beside the others.

    Those begin inside another span and end after it, differ from another only in their gaps, or lie too deep.
    """
    stacks: list[Stack] = [()] * length
    around: list[TokenSpan] = []
    left_out = []
    for span in in_order(spans):
        while around and around[-1].end <= span.start:
            around.pop()
        tied = bool(around) and around[-1].start == span.start and span.type <= around[-1].type
        if around and (span.end + tied > around[-1].end or len(around) == MAX_DEPTH):
            left_out.append(span)
            continue
        around.append(span)
        for token, prefix in enumerate(prefixes_of(span), span.start):
            stacks[token] += (Tag(prefix, span.type, tied),)
    return stacks, left_out


def prefixes_of(span: TokenSpan) -> str:
    """The prefix of each token from the first of a span to its last."""
    if span.end - span.start == 1:
        return "S"
    inner = ["G"] * (span.end - span.start)
    for start, end in span.parts:
        inner[start - span.start : end - span.start] = "I" * (end - start)
    return "B" + "".join(inner[1:-1]) + "E"


def read(stacks: Iterable[Stack]) -> list[TokenSpan]:
    """The spans that a legal path spells."""
    found: list[TokenSpan] = []
    tokens: list[list[int]] = []
    for token, stack in enumerate(stacks):
        for level, tag in enumerate(stack):
            if tag.begins:
                tokens[level:] = [[]]
            if tag.prefix != "G":
                tokens[level].append(token)
            if tag.ends:
                found.append(TokenSpan(tuple(runs(tokens[level])), tag.type))
    return in_order(found)


def runs(tokens: Sequence[int]) -> Iterator[tuple[int, int]]:
    """The (start, end) of each run of consecutive numbers."""
    breaks = [at for at, token in enumerate(tokens) if not at or token > tokens[at - 1] + 1]
    return ((tokens[first], tokens[last - 1] + 1) for first, last in pairwise([*breaks, len(tokens)]))
