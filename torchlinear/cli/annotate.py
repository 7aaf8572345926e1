"""`torchlinear annotate`: raw text in, entities at character offsets out."""

import io
import os
import sys
from collections import deque
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import IO, TYPE_CHECKING, Annotated, cast

import typer

from torchlinear.cli import options, sources, terminal
from torchlinear.cli.models import open_for_prediction
from torchlinear.cli.options import READING, option

if TYPE_CHECKING:
    from torchlinear.runtime.tagging import Tagging
    from torchlinear.text.documents import Document
    from torchlinear.text.documents.writing import Passages

_BUFFERED_CHARACTERS = 1 << 16
_INPUTS = "A text file as one document, a folder of them, or JSON lines with a key 'text'. Default: standard input."
_FORMATS = "json (the default), doccano, prodigy, spacy, label-studio, brat or html."


def annotate(
    model_file: options.ModelFile,
    inputs: Annotated[list[str] | None, typer.Argument(metavar="[INPUT...]", help=_INPUTS, show_default=False)] = None,
    to: Annotated[str | None, option("--to", metavar="NAME", help=_FORMATS)] = None,
    output: Annotated[
        Path | None,
        option("-o", "--output", metavar="FILE", help="The file to write, or brat's folder. Default: standard output."),
    ] = None,
    uncertain: options.Uncertain = None,
    device: options.Device = "cpu",
    format: Annotated[
        str | None, option("--format", panel=READING, metavar="NAME", help="text or jsonl. Default: detected.")
    ] = None,
    encoding: options.Encoding = None,
) -> None:
    """Find the entities of raw text, with their character offsets and probabilities."""
    from torchlinear.text.documents.reading import raw_documents
    from torchlinear.text.documents.writing import check_output, write

    names = inputs or ["-"]
    to = (to or ("html" if output is not None and output.suffix == ".html" else "json")).lower()
    check_output(to, output)
    if format not in (None, "text", "jsonl"):
        raise ValueError(f"--format must be text or jsonl, got {format!r}")
    for name in names:
        if name != "-":
            os.stat(name)
    if output is not None and to != "brat":
        sources.check_new_file(output, "the output", "-o", [model_file, *names])

    from torchlinear.runtime.tagging import Tagging

    model = open_for_prediction(model_file, device)
    if not isinstance(model, Tagging):
        raise ValueError(f"{model_file} is a classifier, which finds no entities; use `torchlinear tag`")
    if "-" in names and sys.stdin.isatty():
        terminal.note("reading standard input; end it with Ctrl-D")
    is_first: deque[bool] = deque()

    def passages() -> Iterator["Document"]:
        files = (raw_documents(sources.source_of(n), model.tokenizer, encoding=encoding, format=format) for n in names)
        read: Passages = chain.from_iterable(files)
        for passage, first in read if uncertain is None else _most_uncertain(model, read, uncertain):
            is_first.append(first)
            yield passage

    found = ((passage, is_first.popleft()) for passage in model.annotate_stream(passages()))
    screen = _StandardOutput()
    write(found, cast(IO[str], screen) if output is None else output, to, model.tokenizer)
    screen.send()


def _most_uncertain(model: "Tagging", passages: "Passages", count: int) -> "Passages":
    from torchlinear.text.documents.writing import whole_documents

    ranked = model.most_uncertain(whole_documents(passages), count)
    if len(ranked) == 1 < count:
        terminal.note("the input is one document; to rank the lines of a text file, use `tag --tokenize --uncertain`")
    for each in ranked:
        each.input.data["uncertainty"] = each.uncertainty
        yield each.input, True


class _StandardOutput(io.StringIO):
    """Gathers many small writes into one."""

    def write(self, text: str) -> int:
        super().write(text)
        if self.tell() >= _BUFFERED_CHARACTERS:
            self.send()
        return len(text)

    def send(self) -> None:
        """Print what has been gathered."""
        terminal.write(self.getvalue())
        self.seek(0)
        self.truncate()
