"""The one type of example, which readers give and which a user's Python lists become."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from torchlinear.text.errors import Origin


class Example(NamedTuple):
    """One sentence, or one example of a classifier, with its answer and the place that it came from.

    Attributes:
        input: a sentence's tokens; or a text, a tuple of columns or a feature dict. A reader gives None for lines
            that hold no data, only comments or a header.
        label: a label for each token, or the one label; None if it is not known.
        line: the number of the first of `lines`, from 1; 0 if it is not from a file.
        lines: the text as it was read.
        rows: which of `lines` hold a token each, or the example.
        weight: how many times it counts.
        file: the name of the file.
        allowed: the labels that it may take: a classifier's candidates, or a sentence's pins. None allows all.
    """

    input: Any
    label: Any = None
    line: int = 0
    lines: Sequence[str] = ()
    rows: Sequence[int] = ()
    weight: float = 1.0
    file: str = ""
    allowed: Collection[Any] | None = None

    def origin(self, token: int | None = None) -> Origin | None:
        """The file and line of this example, or of one of its tokens; None if it is not from a file."""
        if not self.file:
            return None
        return Origin(self.file, self.line + (self.rows[token] if token is not None and token < len(self.rows) else 0))
