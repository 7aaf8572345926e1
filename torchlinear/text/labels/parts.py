"""Labels that are made of parts, such as NOUN|Case=Nom|Number=Sing."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from torchlinear.text.examples import KEYED_COLUMNS, SEPARATOR
from torchlinear.text.metrics import Report, Scores

_ALL_KEYS = "all keys"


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


def with_part_scores(report: Report, columns: Sequence[str] = ()) -> Report:
    """The report with `by_part`. Parts that have no key are named after the label's `columns`, if given."""
    bare = [name for name in columns if name.casefold() not in KEYED_COLUMNS]
    keyed = [name for name in columns if name not in bare]
    names = {str(number): name for number, name in enumerate(bare, 1)} | {_ALL_KEYS: ",".join(keyed) or _ALL_KEYS}
    pairs = {(label, label): scores.correct for label, scores in report.by_label.items()} | report.confusions
    values = {label: values_of(label) for label in report.by_label}
    if not all(key.isdecimal() for own in values.values() for key in own):
        for own in values.values():
            own[_ALL_KEYS] = SEPARATOR.join(sorted(part for key, part in own.items() if not key.isdecimal()))
    correct, given, wanted = Counter[str](), Counter[str](), Counter[str]()
    for (gold, predicted), count in pairs.items():
        wanted.update(dict.fromkeys(values[gold], count))
        given.update(dict.fromkeys(values[predicted], count))
        correct.update({key: count for key, _ in values[gold].items() & values[predicted].items()})
    keys = sorted(wanted | given, key=lambda key: (not key.isdecimal(), key != _ALL_KEYS, key))
    return replace(report, by_part={names.get(key, key): Scores(correct[key], given[key], wanted[key]) for key in keys})
