"""A sentence a line, each token written `word/TAG` or `word/POS/TAG`; also with `_` or `|`."""

from collections.abc import Iterator, Sequence
from typing import Any

from torchlinear.text.errors import notify, quote
from torchlinear.text.examples import Example
from torchlinear.text.readers.corpus import Corpus, Request, Schema, cell_text, check_length, find_column
from torchlinear.text.readers.grid import split_blanks
from torchlinear.text.readers.lines import TextFile

_MOST_COLUMNS = 20


class WordTagCorpus(Corpus):
    """Tokens are cut into columns from the right, so a word may hold the separator, as in `1/2/CD`."""

    sequences = True

    def __init__(self, file: TextFile, request: Request) -> None:
        self.file = file
        self._labelled = request.labelled
        self._separator = tag_separator(file.head()) or "/"
        like = request.like if request.like is not None and request.like.inputs else None
        same = like if like is not None and like.format == "word/tag" else None
        width = self._count_columns(same.width if same else len(like.inputs) + 1 if like else 2)
        if request.feature_columns is not None:
            inputs = (0, *(find_column(file, column, width) for column in request.feature_columns))
        elif same is not None and max(same.inputs) < width:
            inputs = same.inputs
        else:
            inputs = tuple(range(min(len(like.inputs), width) if like else width - 1))
        label = None if width - 1 in inputs else width - 1
        tags = {_split_tag(token, self._separator)[1] for token in _first_tokens(file.head())}
        lacks_label = label is None and (request.labelled or tags <= request.known_labels)
        if tags and (lacks_label or (like is not None and len(inputs) != len(like.inputs))):
            raise file.error(
                0,
                f"its tokens have {width} columns, which do not give {len(like.inputs if like else inputs)} inputs and "
                "a label; add the missing tags, or see --feature-columns",
            )
        self.schema = Schema("word/tag", width, inputs, label)

    def records(self) -> Iterator[Example]:
        inputs = self.schema.inputs
        for number, line in enumerate(self.file, 1):
            rows = self._split(number, line)
            tokens = [tuple(row[column] for column in inputs) if inputs[1:] else row[0] for row in rows]
            gold = [row[-1] for row in rows] if self._labelled and rows else None
            yield Example(tokens or None, gold, number, (line,), (0,), file=self.file.name)

    def annotate(self, record: Example, columns: Sequence[Sequence[Any]], names: Sequence[str]) -> str:
        rows = zip(*zip(*self._split(record.line, record.lines[0])), *columns)
        return "" if record.input is None else "".join("\t".join(map(cell_text, row)) + "\n" for row in rows) + "\n"

    def _count_columns(self, expected: int) -> int:
        """The word, its tag, and what nearly every token has between them, if that is tags or a model expects it."""
        words = [_split_tag(token, self._separator)[0] for token in _first_tokens(self.file.head())]
        for width in range(2, _MOST_COLUMNS):
            pairs = [pair for word in words if all(pair := _split_tag(word, self._separator))]
            if len(pairs) <= 0.9 * len(words) or not (width < expected or _are_tags([tag for _, tag in pairs])):
                break
            words = [word for word, _ in pairs]
        if len(pairs) > len(words) / 3:
            notify(
                f"{self.file.name}: {quote(self._separator.join(pairs[0]))} and many like it are each taken as one "
                f"word; if {self._separator!r} parts columns there, write a token a line, with tabs between them"
            )
        return width

    def _split(self, number: int, line: str) -> list[list[str]]:
        tokens, rows = split_blanks(line.strip()), []
        check_length(self.file, number, len(tokens))
        for token in tokens:
            row = [token]
            for _ in range(self.schema.width - 1):
                row[:1] = _split_tag(row[0], self._separator)
            if not all(row):
                form = self._separator.join(["word", *["TAG"] * (self.schema.width - 1)])
                raise self.file.error(number, f"expected {form}, got {quote(token)}")
            rows.append(row)
        return rows


def _first_tokens(lines: Sequence[str]) -> list[str]:
    """The last piece of a line that is cut short may be half a token, so it is left out."""
    return [token for line in lines[:200] for token in line[:2000].split()[: -1 if line[2000:] else None]]


def _are_tags(cells: Sequence[str]) -> bool:
    """Whether these are in capitals or few, unlike lemmas and the ends of paths; and no numbers, as in fractions."""
    if sum(map(str.isdecimal, cells)) > len(cells) / 2:
        return False
    capitals = sum(cell.isupper() or not any(map(str.isalnum, cell)) for cell in cells)
    return capitals > 0.9 * len(cells) or len(set(cells)) <= len(cells) / 10


def tag_separator(lines: Sequence[str]) -> str | None:
    """The character that joins a tag to nearly every word of these lines, if there is one."""
    tokens = _first_tokens(lines)
    for separator in "/_|":
        pairs = [pair for token in tokens if all(pair := _split_tag(token, separator))]
        tags = {tag for _, tag in pairs}
        if len(pairs) > 0.9 * len(tokens) and len(tags) <= max(20, len(pairs) / 3):
            return separator
    return None


def _split_tag(token: str, separator: str) -> tuple[str, str]:
    word, _, tag = token.rpartition(separator)
    if separator == "_" and len(word) > 2 and word.endswith(("_B", "_I", "_E", "_S")):  # As in Ana_B_PER.
        return word[:-2], token[len(word) - 1 :]
    return word, tag
