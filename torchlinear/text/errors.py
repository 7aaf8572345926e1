"""Errors and notices about a user's data. An error carries its place as fields, so no code has to read a message."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple


class Origin(NamedTuple):
    """A file, and a line of it counted from 1. Line 0 stands for the file as a whole."""

    file: str
    line: int = 0

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}" if self.line else self.file


class InputError(ValueError):
    """Data that cannot be used. Code that knows more about the place fills in fields while the error passes through.

    Attributes:
        cause: what is wrong and what to do about it, without the place.
        example: the number of the sentence or example, from 0.
        token: the number of the token in its sentence, from 0.
        origin: the file and line, if the data came from a file.
        noun: what the message calls an example: "sentence", "example" or "document".
        data: which data it is in, such as "the dev data", where a call takes several.
    """

    def __init__(
        self,
        cause: str,
        *,
        example: int | None = None,
        token: int | None = None,
        origin: Origin | None = None,
        noun: str = "sentence",
    ) -> None:
        super().__init__(cause)
        self.cause, self.example, self.token, self.origin, self.noun = cause, example, token, origin, noun
        self.data: str | None = None

    @property
    def place(self) -> str:
        """Where the error is, in words; empty if that is not known."""
        if self.origin is not None:
            return str(self.origin)
        numbered = ((self.noun, self.example), ("token", self.token))
        place = ", ".join(f"{name} {number}" for name, number in numbered if number is not None)
        return ": ".join(filter(None, (self.data and f"in {self.data}", place)))

    def __str__(self) -> str:
        return ": ".join(filter(None, (self.place, self.cause)))


class InputTypeError(InputError, TypeError):
    """Data of the wrong type."""


@contextmanager
def naming_data(name: str) -> Iterator[None]:
    """Say in an `InputError` which data it is about."""
    try:
        yield
    except InputError as error:
        error.data = name
        raise


class ReadingNotice(UserWarning):
    """A file was read on an assumption that its owner should know of."""


def notify(message: str) -> None:
    """Tell the user what was assumed."""
    warnings.warn(message, ReadingNotice, stacklevel=2)


def quote(text: object) -> str:
    """Show a piece of a user's file in a message: escaped, and short."""
    shown = repr(text)
    return shown if len(shown) <= 70 else f"{shown[:66]}..."
