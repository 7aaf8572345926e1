"""Labels that are made of parts, such as NOUN|Case=Nom|Number=Sing."""

from collections import Counter
from collections.abc import Iterable

SEPARATOR = "|"


def values_of(label: str) -> dict[str, str]:
    """The parts of a label by key. Those without one are numbered from 1, and `_` is no part."""
    values: dict[str, str] = {}
    numbers = iter(range(1, len(label) + 2))
    for part in label.split(SEPARATOR):
        if part != "_":
            key, equals, _ = part.partition("=")
            key = key if key and equals else str(next(numbers))
            values[key] = f"{values[key]}{SEPARATOR}{part}" if key in values else part
    return values


def parts_of(label: str) -> list[str]:
    """The outputs whose scores add up to a label's: its parts, and the label as a whole."""
    parts = [part if key == "1" or not key.isdecimal() else f"{key}={part}" for key, part in values_of(label).items()]
    return list(dict.fromkeys([*parts, label]))


def count_parts(pairs: Iterable[tuple[str, str, int]]) -> dict[str, tuple[int, int, int]]:
    """For each key, how many values were correct, predicted and gold, from the count of each (gold, predicted)."""
    correct, given, wanted = Counter[str](), Counter[str](), Counter[str]()
    for gold, predicted, count in pairs:
        first, second = values_of(gold), values_of(predicted)
        wanted.update(dict.fromkeys(first, count))
        given.update(dict.fromkeys(second, count))
        correct.update({key: count for key, _ in first.items() & second.items()})
    return {key: (correct[key], given[key], wanted[key]) for key in sorted(wanted | given)}
