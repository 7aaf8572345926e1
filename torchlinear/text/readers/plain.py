"""Running text: a sentence or a document a line, with or without labels."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from torchlinear.text.errors import quote
from torchlinear.text.examples import Example
from torchlinear.text.readers.corpus import MAX_SEQUENCE_LENGTH, Corpus, Request, Schema, cell_text, check_length
from torchlinear.text.readers.grid import split_blanks
from torchlinear.text.readers.lines import TextFile

LINE_LABEL = re.compile(r"<([\w-]{1,40})>")
FASTTEXT_PREFIX = "__label__"

_OPENING = "\"'([{«“‘„¿¡"
_CLOSING = "\"')]}»”’.,;:!?…"
_ABBREVIATION = re.compile(r"(?:\w\.){2,}|[A-Z]\.|(?:Mr|Mrs|Ms|Dr|Prof|St|Inc|Corp|Co|Ltd|Jr|vs|etc)\.|\.{3}")
_CLITIC = re.compile(r"(?<=\w)(?:n['’]t|['’](?:s|re|ve|ll|d|m))$", re.IGNORECASE)


class TextCorpus(Corpus):
    """Unlabelled text. For a tagger each line is a sentence, cut at blanks; for a classifier it is an example."""

    schema = Schema("text")

    def __init__(self, file: TextFile, request: Request) -> None:
        if request.labelled:
            raise file.error(0, "plain text has no labels, so it can be tagged but not learnt or scored")
        self.file = file
        self.sequences = request.sequences is not False
        self._tokenize = request.tokenize

    def records(self) -> Iterator[Example]:
        for number, line in enumerate(self.file, 1):
            value: str | list[str] | None = line.strip() or None
            if value and self.sequences:
                value = split_blanks(line)
                if isinstance(self._tokenize, str):
                    from torchlinear.text.documents.tokenizer import tokens_of

                    value = tokens_of(line, self._tokenize)
                elif self._tokenize:
                    value = [token for word in value for token in _split_punctuation(word)]
                check_length(self.file, number, len(value))
            yield Example(value, None, number, (line,), (0,), file=self.file.name)

    def annotate(self, record: Example, columns: Sequence[Sequence[Any]], names: Sequence[str]) -> str:
        if not self.sequences:
            return super().annotate(record, columns, names)
        if record.input is None:
            return ""
        return "".join("\t".join(map(cell_text, cells)) + "\n" for cells in zip(record.input, *columns)) + "\n"


class LabelFirstCorpus(Corpus):
    """An example a line: its label, a blank, its text. TREC's questions are like this, and fastText's files."""

    sequences = False
    schema = Schema("label-first")

    def __init__(self, file: TextFile, request: Request) -> None:
        self.file = file
        self._labelled = request.labelled

    def records(self) -> Iterator[Example]:
        for number, line in enumerate(self.file, 1):
            fields = line.strip().split(maxsplit=1)
            if not fields:
                yield Example(None, None, number, (line,), file=self.file.name)
            elif len(fields) == 1 or fields[1].startswith(FASTTEXT_PREFIX) or fields[0] == FASTTEXT_PREFIX:
                raise self.file.error(number, f"expected one label and then a text, got {quote(line)}")
            else:
                label = fields[0].removeprefix(FASTTEXT_PREFIX) if self._labelled else None
                yield Example(fields[1], label, number, (line,), (0,), file=self.file.name)


class LinesCorpus(Corpus):
    """A document as one sequence whose tokens are its lines, each written `<label>text`; or bare, to be tagged."""

    sequences = True
    schema = Schema("lines")

    def __init__(self, file: TextFile, request: Request) -> None:
        self.file = file
        self._labelled = request.labelled
        found = [LINE_LABEL.match(line) for line in file.head() if line.strip()]
        self._marked = request.labelled or all(found)

    def records(self) -> Iterator[Example]:
        tokens, labels = list[str](), []
        for number, line in enumerate(self.file, 1):
            if number > MAX_SEQUENCE_LENGTH:
                raise self.file.error(number, f"a document longer than the limit of {MAX_SEQUENCE_LENGTH:,} lines")
            if not self._marked:
                tokens.append(line.rstrip())
            elif match := LINE_LABEL.match(line):
                tokens.append(line[match.end() :].rstrip())
                labels.append(match[1])
            elif line.strip():
                raise self.file.error(number, f"expected <label> at the start of the line, got {quote(line)}")
        if tokens:
            yield Example(
                tokens, labels if self._labelled else None, 1, tokens, range(len(tokens)), file=self.file.name
            )

    def annotate(self, record: Example, columns: Sequence[Sequence[Any]], names: Sequence[str]) -> str:
        rows = zip(record.input, *columns)
        return "".join("".join(f"<{cell_text(cell)}>" for cell in cells) + line + "\n" for line, *cells in rows)


def _split_punctuation(word: str) -> list[str]:
    """Set apart the punctuation round a word, and English clitics such as "n't"."""
    body = word.lstrip(_OPENING)
    core = body.rstrip(_CLOSING)
    if not core or _CLITIC.match("x" + word, 1):
        return [word]
    after = body[len(core) :]
    if after.startswith(".") and _ABBREVIATION.fullmatch(core + "."):
        core, after = core + ".", after[1:]
    clitic = _CLITIC.search(core, max(0, len(core) - 3))
    pieces = [core[: clitic.start()], clitic[0]] if clitic else [core]
    return [*word[: len(word) - len(body)], *pieces, *re.findall(r"\.{3}|.", after)]
