"""Cutting a stream of examples into chunks, which are encoded one at a time. B examples, N tokens."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from operator import sub
from types import TracebackType
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from torchlinear.text.errors import InputError
from torchlinear.text.examples import Example

Value = TypeVar("Value")

CHUNK_TOKENS = 1 << 15
CHUNK_EXAMPLES = 1 << 13


class Chunk:
    """Consecutive examples, the first of which is number `start` of its stream. A classifier's has one token each.

    In a `with chunk:` block, an `InputError` that numbers one of these examples gets its file and line.

    Attributes:
        inputs: the input of each example.
        offsets: [B+1], where each example's tokens begin among the N of the chunk.
    """

    def __init__(self, examples: list[Example], *, sequences: bool, start: int = 0) -> None:
        self.examples, self.sequences, self.start = examples, sequences, start
        self.inputs: list[Any] = [example.input for example in examples]
        self.offsets = list(accumulate(map(len, self.inputs), initial=0) if sequences else range(len(examples) + 1))

    @property
    def lengths(self) -> NDArray[np.int64]:
        """The number of tokens of each example: [B]."""
        return np.fromiter(map(sub, self.offsets[1:], self.offsets), np.int64, len(self.examples))

    def split(self, values: Sequence[Value]) -> list[Any]:
        """One value a token [N], as a list for each sentence, or as the one value of each example."""
        return [values[first:end] for first, end in pairwise(self.offsets)] if self.sequences else list(values)

    def locate(self, row: int) -> tuple[int, int]:
        """The index of the example that holds one of the N tokens, and the token's place in it."""
        index = bisect_right(self.offsets, row) - 1
        return index, row - self.offsets[index]

    def error(
        self, cause: str, index: int, token: int | None = None, kind: type[InputError] = InputError
    ) -> InputError:
        """An error about `examples[index]`, or about one of its tokens."""
        noun = "sentence" if self.sequences else "example"
        return kind(
            cause, example=self.start + index, token=token, origin=self.examples[index].origin(token), noun=noun
        )

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if isinstance(error, InputError) and error.origin is None and error.example is not None:  # noqa: SIM102
            if 0 <= (index := error.example - self.start) < len(self.examples):
                error.origin = self.examples[index].origin(error.token)


def cut(
    examples: Iterable[Example], *, sequences: bool, size: int | None = None, extra: int = 0, whole: bool = False
) -> Iterator[Chunk]:
    """Chunks of about `size` tokens, in which every example counts as `extra` tokens more than it has.

    With `whole`, the sentences of a document stay in one chunk.
    """
    most = CHUNK_TOKENS if sequences else CHUNK_EXAMPLES
    size = most if size is None else min(size, most)
    waiting: list[Example] = []
    start = total = 0
    for example in examples:
        if whole and waiting and total >= size and not example.continues(waiting[-1]):
            yield Chunk(waiting, sequences=sequences, start=start)
            start, waiting, total = start + len(waiting), [], 0
        waiting.append(example)
        total += extra + ((len(example.input) or 1) if sequences else 1)
        if total >= size and not whole:
            yield Chunk(waiting, sequences=sequences, start=start)
            start, waiting, total = start + len(waiting), [], 0
    if waiting:
        yield Chunk(waiting, sequences=sequences, start=start)
