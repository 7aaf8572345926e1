"""Many strings in two arrays, for compiled loops and for model files."""

from collections.abc import Sequence, Sized
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

_STRINGS_AT_ONCE = 1 << 14


def offsets_of(lengths: NDArray[np.int64 | np.bool_]) -> NDArray[np.int64]:
    """Where each of some runs begins, and where the last ends: [n] to [n + 1]."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    lengths.cumsum(out=offsets[1:])
    return offsets


def bounds_of(runs: Sequence[Sized]) -> NDArray[np.int64]:
    """`offsets_of` the lengths of some strings or lists."""
    return np.fromiter(accumulate(map(len, runs), initial=0), np.int64, len(runs) + 1)


@dataclass(frozen=True, eq=False)
class Strings:
    """String i is the UTF-8 in ``text[bounds[i]:bounds[i + 1]]``. Lone surrogates and NULs survive."""

    text: NDArray[np.uint8]
    bounds: NDArray[np.int64]

    @classmethod
    def pack(cls, strings: Sequence[str]) -> "Strings":
        """Encode all the strings in one go."""
        joined = "".join(strings)
        text = np.frombuffer(bytearray(joined, "utf-8", "surrogatepass"), np.uint8)
        bounds = bounds_of(strings)
        if len(text) != len(joined):
            begins_character = np.ones(len(text) + 1, np.bool_)
            np.not_equal(text & 0xC0, 0x80, out=begins_character[:-1])
            bounds = begins_character.nonzero()[0][bounds]
        return cls(text, bounds)

    @classmethod
    def checked(cls, text: object, bounds: object, what: str) -> "Strings":
        """Strings from arrays that cannot be trusted; `what` names them in errors."""
        if not (isinstance(text, np.ndarray) and text.dtype == np.uint8 and text.ndim == 1):
            raise ValueError(f"the text of {what} is missing or is not a vector of bytes")
        if not (isinstance(bounds, np.ndarray) and bounds.dtype == np.int64 and bounds.ndim == 1 and len(bounds)):
            raise ValueError(f"the bounds of {what} are missing or are not a vector of int64")
        if bounds[0] != 0 or bounds[-1] != len(text) or (bounds[1:] < bounds[:-1]).any():
            raise ValueError(f"the bounds of {what} do not rise from 0 to the length of their text")
        text, bounds = (np.require(array, requirements=["C", "W"]) for array in (text, bounds))
        if len(text) and (text[bounds[: bounds.searchsorted(len(text))]] & 0xC0 == 0x80).any():
            raise ValueError(f"the bounds of {what} cut a character in two")
        # A piece at a time, as a model's names can take tens of megabytes.
        for start, stop in pairwise([*bounds[::_STRINGS_AT_ONCE].tolist(), len(text)]):
            try:
                str(text[start:stop].data, "utf-8", "surrogatepass")
            except UnicodeDecodeError as error:
                raise ValueError(f"the text of {what} is not UTF-8 at byte {start + error.start}") from None
        return cls(text, bounds)

    @classmethod
    def concatenate(cls, parts: Sequence["Strings"]) -> "Strings":
        """One list of all the strings of at least one part."""
        lengths = np.concatenate([np.diff(part.bounds) for part in parts])
        return cls(np.concatenate([part.text for part in parts]), offsets_of(lengths))

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def unpack(self) -> list[str]:
        """The strings as Python's."""
        text = self.text.tobytes()
        return [text[start:stop].decode("utf-8", "surrogatepass") for start, stop in pairwise(self.bounds.tolist())]

    def select(self, places: NDArray[np.int64]) -> "Strings":
        """The strings at `places`, which are from 0 to ``len(self) - 1``."""
        from torchlinear.text.features import loops

        starts = self.bounds[places]
        lengths = self.bounds[places + 1] - starts
        bounds = offsets_of(lengths)
        text = np.empty(bounds[-1], np.uint8)
        loops.copy_runs(self.text, starts, text, bounds, lengths)
        return Strings(text, bounds)

    def keys(self) -> NDArray[np.int64]:
        """A 64-bit key of each string for a vocabulary. It is never stored."""
        from torchlinear.text.features import loops

        keys = np.empty(len(self), np.uint64)
        loops.vocabulary_keys(self.text, self.bounds, keys)
        return keys.view(np.int64)

    def fingerprints(self) -> NDArray[np.uint64]:
        """A 64-bit hash of each string, the same in every process and release."""
        from torchlinear.text.features import loops

        keys = np.empty(len(self), np.uint64)
        loops.fingerprint(self.text, self.bounds, keys)
        return keys
