"""The one type of example, which readers give and which a user's Python lists become."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from torchlinear.text.errors import Origin

UNTYPED = "span"  # The type of an entity whose labels have none.
SEPARATOR = "|"  # Between the layers, or the parts, of one label.
MISSING_NUMBER = "missing"  # What an example has for a number that its table lacks.
KEYED_COLUMNS = ("feats", "misc")  # The columns of CoNLL-U whose cells are like Case=Nom|Number=Sing.

Parts = tuple[tuple[int, int], ...]  # The (start, end) of each part of an entity, in order and not touching.


class TokenSpan(NamedTuple):
    """An entity of a sentence, over token numbers. It has one part, or several if it has gaps."""

    parts: Parts
    type: str

    @property
    def start(self) -> int:
        """Its first token."""
        return self.parts[0][0]

    @property
    def end(self) -> int:
        """The token after its last."""
        return self.parts[-1][1]


class Example(NamedTuple):
    """One sentence, or one example of a classifier, with its answer and the place that it came from.

    Attributes:
        input: a sentence's tokens; or a text, a tuple of columns or a feature dict. A reader gives None for lines
            that hold no data, only comments or a header. A whole `Document` stands here until it is cut into sentences.
        label: a label for each token, or the one label; None if it is not known.
        line: the number of the first of `lines`, from 1; 0 if it is not from a file.
        lines: the text as it was read.
        rows: which of `lines` hold a token each, or the example.
        weight: how many times it counts.
        file: the name of the file.
        allowed: the labels that it may take: a classifier's candidates, or a sentence's pins. None allows all.
        spans: all the entities of a sentence that came from a document. They may nest, cross and have gaps, while
            `label` spells only the outermost that have no gaps.
        offsets: the (start, end) of each token in the text of that document.
        document: for scoring, that `Document` with the entities that start in this sentence, also those that do not
            fit its tokens.
        position: how many sentences of its document come before it; 0 too if it is in no document.
    """

    input: Any
    label: Any = None
    line: int = 0
    lines: Sequence[str] = ()
    rows: Sequence[int] = ()
    weight: float = 1.0
    file: str = ""
    allowed: Collection[Any] | None = None
    spans: Sequence[TokenSpan] | None = None
    offsets: Sequence[tuple[int, int]] = ()
    document: Any = None
    position: int = 0

    def continues(self, previous: "Example") -> bool:
        """Whether this sentence is in the same document as the one that came just before it."""
        return self.position > previous.position

    def as_text(self) -> str:
        """A classifier's example as it is shown to the user: its text, or else the lines that it was read from."""
        return self.input if isinstance(self.input, str) else " ".join(self.lines) or str(self.input)

    def origin(self, token: int | None = None) -> Origin | None:
        """The file and line of this example, or of one of its tokens; None if it is not from a file."""
        if not self.file:
            return None
        return Origin(self.file, self.line + (self.rows[token] if token is not None and token < len(self.rows) else 0))
