"""What a featurizer asks of each kind of feature."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

from torchlinear.text.errors import quote
from torchlinear.text.features.rows import Rows
from torchlinear.text.features.strings import Strings
from torchlinear.text.features.tokens import Tokens

Value = TypeVar("Value")


class Attributes(NamedTuple):
    """Rows whose indices are places in `names`. A name may be listed more than once, but each is used."""

    names: Strings
    rows: Rows


class Source(ABC):
    """Names the attributes of each row of a chunk. It never changes, so featurizers and threads can share it."""

    has_paired = False
    needs_word_counts = False
    needs_usage = False
    transitions = True

    @abstractmethod
    def extract(self, chunk: Tokens) -> tuple[Attributes, Attributes | None]:
        """The plain attributes of a chunk, and those paired with the previous label."""

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """Its settings by name: JSON values, arrays, or `Strings` for long lists."""


class Recipe(ABC):
    """Features that depend on what the input looks like. A model stores the sources made, never the recipe."""

    has_paired = False
    needs_word_counts = False
    needs_usage = False
    transitions = True

    @abstractmethod
    def sources(self, chunk: Tokens) -> list[Source]:
        """The sources for input like this chunk, which is not empty."""


def stored(state: Mapping[str, Any], key: str, kind: type[Value]) -> Value:
    """One setting of stored features, checked to be of its kind."""
    value = state.get(key)
    if not isinstance(value, kind) or (kind is int and isinstance(value, bool)):
        raise ValueError(f"the setting {key!r} should be of type {kind.__name__}, got {quote(value)}")
    return value


def whole_number(name: str, value: Any, low: int, high: int) -> int:
    """An argument, checked to be a whole number in a range."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or not low <= value <= high:
        raise ValueError(f"{name} must be a whole number from {low} to {high:,}, got {quote(value)}")
    return int(value)
