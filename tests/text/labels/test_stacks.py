"""Legal paths and sets of entities correspond one to one."""

import itertools

import pytest

from torchlinear.text.examples import TokenSpan
from torchlinear.text.labels import layers, stacks


def every_stack(types, depth):
    tags = [stacks.Tag(*fields) for fields in itertools.product("BIGES", types, (False, True))]
    every = (stack for size in range(depth + 1) for stack in itertools.product(tags, repeat=size))
    return list(filter(stacks.is_well_formed, every))


def legal_paths(states, length):
    allowed, paths = stacks.allowed_transitions(states), [(len(states),)]
    for _ in range(length):
        paths = [(*path, state) for path in paths for state in allowed[path[-1], :-1].nonzero()[0]]
    return [[states[state] for state in path[1:]] for path in paths if allowed[path[-1], -1]]


def every_set(types, depth, length):
    """Written from the manual's rule, without the code: an entity is any set of tokens, with a type."""
    subsets = [tokens for size in range(length) for tokens in itertools.combinations(range(length), size + 1)]
    entities = list(itertools.product(subsets, types))

    def fit(one, other):
        (a, b), (c, d) = sorted((tokens[0], tokens[-1]) for tokens, _ in (one, other))
        return not a < c <= b < d and ((a, b) != (c, d) or one[1] != other[1])

    sets = [()]
    for new in entities:
        within = range(new[0][0], new[0][-1] + 1)
        sets += [
            (*old, new)
            for old in sets
            if all(fit(new, each) for each in old)
            and all(sum(tokens[0] <= token <= tokens[-1] for tokens, _ in old) < depth for token in within)
        ]
    return set(map(frozenset, sets))


def as_tokens(spans):
    return frozenset((tuple(t for part in span.parts for t in range(*part)), span.type) for span in spans)


@pytest.mark.parametrize(
    ("types", "depth", "length"), [("X", 2, 5), ("X", 3, 4), ("XY", 2, 4), ("XY", 3, 3), ("XYZ", 3, 2)]
)
def test_paths_and_sets_of_entities_correspond_one_to_one(types, depth, length):
    paths = legal_paths(every_stack(types, depth), length)
    found = list(map(stacks.read, paths))
    expected = every_set(types, depth, length)
    assert set(map(as_tokens, found)) == expected and len(paths) == len(expected) > 100
    for path, spans in zip(paths, found):
        assert stacks.spell(spans[::-1], length) == (path, [])
        assert layers.spans_of(map(stacks.label_of, path)) == spans


def test_a_name_gives_its_stack_back():
    states = every_stack(["A-B", "C=D"], 2)
    assert [stacks.stack_of(stacks.name_of(stack)) for stack in states] == states


@pytest.mark.parametrize("name", ["", "PER", "O|B-X", "B-X|I-X", "E-X|I-X", "S-X|S-X", "B-X|B-X", "I=X", "B-"])
def test_a_name_that_is_no_stack_is_refused(name):
    with pytest.raises(ValueError, match="is not a stack"):
        stacks.stack_of(name)


def test_what_stacks_cannot_hold_is_left_out():
    whole, gapped, crossing = (TokenSpan(parts, "X") for parts in [((0, 3),), ((0, 1), (2, 3)), ((2, 4),)])
    found, left_out = stacks.spell([crossing, gapped, whole, whole], 4)
    assert (stacks.read(found), left_out) == ([whole], [gapped, crossing])


def test_entities_that_lie_too_deep_are_left_out():
    spans = [TokenSpan(((level, 100),), "X") for level in range(100)]
    found, left_out = stacks.spell(spans, 100)
    assert (stacks.read(found), left_out) == (spans[: stacks.MAX_DEPTH], spans[stacks.MAX_DEPTH :])


def test_layers_are_read_in_any_order_and_scheme():
    expected = [(((0, 4),), "ORG"), (((0, 2),), "LOC")]
    assert layers.spans_of(["B-ORG|B-LOC", "I-ORG|I-LOC", "I-ORG", "I-ORG"]) == expected
    assert layers.spans_of(["B-LOC|B-ORG", "E-LOC|I-ORG", "O|I-ORG", "O|E-ORG"]) == expected
