"""Files of ready-made features: CRFsuite's data format for sequences, and svmlight's for examples."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from torchlinear.text.errors import notify, quote
from torchlinear.text.examples import Example
from torchlinear.text.readers.corpus import Corpus, Request, Schema, cell_text, paragraphs
from torchlinear.text.readers.lines import TextFile
from torchlinear.text.readers.numbers import plain_number

_FIELD = re.compile(r"((?:[^:\\]|\\[:\\]|\\)*+)(?::(.*))?", re.DOTALL)
_ESCAPE = re.compile(r"\\([:\\])")


class CrfsuiteCorpus(Corpus):
    r"""A token a line: the label, then `attribute[:value]` fields, all separated by tabs.

    `\:` and `\\` stand for a colon and a backslash. `@weight:x` at the start of a line weights its sequence.
    """

    sequences = True
    schema = Schema("crfsuite")

    def __init__(self, file: TextFile, request: Request) -> None:
        self.file = file
        self._labelled = request.labelled

    def records(self) -> Iterator[Example]:
        for start, lines in paragraphs(self.file):
            tokens, labels, rows, weight = [], [], [], 1.0
            for index, line in enumerate(lines):
                label, *fields = line.rstrip(" \t").split("\t")
                if label.startswith("@weight:"):
                    weight = self._field(start + index, label)[1]
                    if weight < 0:
                        raise self.file.error(start + index, f"a weight cannot be negative, got {weight}")
                    if not fields:
                        continue
                    label, *fields = fields  # CRFsuite takes the rest of the line as a token.
                if (self._labelled and not label.strip()) or (not fields and " " in label.strip()):
                    raise self.file.error(start + index, f"expected a label, a tab and attributes, got {quote(line)}")
                token: dict[str, float] = {}
                for field in filter(None, fields):
                    name, value = self._field(start + index, field) if ":" in field or "\\" in field else (field, 1.0)
                    token[name] = token.get(name, 0.0) + value
                if not token and start + index == 1:
                    notify(f"{self.file.name}, line 1: {quote(line)} is taken as a token; if it is a title, remove it")
                tokens.append(token)
                labels.append(_ESCAPE.sub(r"\1", label.strip()))
                rows.append(index)
            yield Example(
                tokens or None, labels if self._labelled else None, start, lines, rows, weight, file=self.file.name
            )

    def annotate(self, record: Example, columns: Sequence[Sequence[Any]], names: Sequence[str]) -> str:
        lines = list(record.lines)
        for row, cells in zip(record.rows, zip(*columns)):
            lines[row] = "\t".join([lines[row].rstrip(" \t"), *map(cell_text, cells)])
        return "\n".join(lines) + "\n\n"

    def _field(self, number: int, field: str) -> tuple[str, float]:
        match = _FIELD.fullmatch(field)
        assert match is not None  # The pattern matches any string.
        value = plain_number(match[2]) if match[2] else 1.0
        if value is None:
            raise self.file.error(
                number, f"expected a finite number after the colon of {quote(field)}; write a colon in a name as \\:"
            )
        return _ESCAPE.sub(r"\1", match[1]), value


class SvmlightCorpus(Corpus):
    """An example a line: the label, then `index:value` pairs. `qid:` and what follows `#` are not features."""

    sequences = False
    schema = Schema("svmlight")

    def __init__(self, file: TextFile, request: Request) -> None:
        self.file = file
        self._labelled = request.labelled

    def records(self) -> Iterator[Example]:
        for number, line in enumerate(self.file, 1):
            fields = line.partition("#")[0].split()
            if not fields:
                yield Example(None, None, number, (line,), file=self.file.name)
                continue
            label = None if ":" in fields[0] else fields.pop(0)
            if self._labelled and (label is None or "," in label):
                raise self.file.error(number, f"expected one label at the start of the line, got {quote(line)}")
            example: dict[str, float] = {}
            for field in fields:
                name, _, text = field.partition(":")
                value = plain_number(text)
                if value is None or not name:
                    raise self.file.error(number, f"expected index:value with a finite value, got {quote(field)}")
                name = (name.lstrip("0") or "0") if name.isdigit() else name
                if name in example:
                    raise self.file.error(number, f"feature {quote(name)} occurs twice; keep one")
                example[name] = value
            example.pop("qid", None)
            yield Example(example, label if self._labelled else None, number, (line,), (0,), file=self.file.name)
