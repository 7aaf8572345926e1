"""Writing documents for annotation tools, for programs and for people. A long one may come in passages."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain, groupby
from pathlib import Path
from typing import IO

from torchlinear.text.documents import brat, highlighting
from torchlinear.text.documents.document import Document
from torchlinear.text.documents.json_writing import write_json
from torchlinear.text.documents.notes import Notes
from torchlinear.text.errors import quote
from torchlinear.text.files import replacing

OUTPUT_FORMATS = ("json", "doccano", "prodigy", "spacy", "label-studio", "brat", "html")

Passages = Iterable[tuple[Document, bool]]  # Each with whether it is the first of its document.


def write_documents(documents: Iterable[Document], path: str | os.PathLike[str], to: str = "json") -> None:
    """Write documents to a file, or for brat to a folder.

    Args:
        to: "json", "doccano", "prodigy", "spacy", "label-studio", "brat" or "html". Only the first and the last two
            can hold gaps; the others get such an entity from its start to its end, with a notice.
    """
    write(((document, True) for document in documents), path, to)


def check_output(to: str, target: object) -> None:
    """Refuse a format that does not exist, or cannot be written to this target."""
    if to not in OUTPUT_FORMATS:
        raise ValueError(f"unknown format {quote(to)}; choose from {', '.join(OUTPUT_FORMATS)}")
    if to == "brat" and not isinstance(target, str | os.PathLike):
        raise ValueError("brat has two files for each document; name a folder for them with -o")


def write(passages: Passages, target: str | os.PathLike[str] | IO[str], to: str, tokenizer: str = "words") -> None:
    """Write to a path, whole or not at all, or to an open file. Prodigy is given the tokens of this tokenizer."""
    check_output(to, target)
    notes = Notes()
    if to == "brat" and isinstance(target, str | os.PathLike):
        _write_brat(_documents(passages), Path(target), notes)
    else:
        with ExitStack() as stack:
            out = stack.enter_context(text_file(target)) if isinstance(target, str | os.PathLike) else target
            if to == "html":
                _write_html(_documents(passages), out)
            else:
                write_json(_documents(passages), out, to, tokenizer, notes)
    notes.tell()


@contextmanager
def text_file(path: str | os.PathLike[str]) -> Iterator[IO[str]]:
    """A UTF-8 file with its line ends as written. Half of an emoji, as in a clipped tweet, becomes its JSON escape."""
    with replacing(path) as draft, open(draft, "w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        yield file


def _documents(passages: Passages) -> Iterator[tuple[Document, Iterator[Document]]]:
    """For each document its first passage, and all its passages."""
    number = 0

    def document_number(passage: tuple[Document, bool]) -> int:
        nonlocal number
        number += passage[1]
        return number

    for _, group in groupby(passages, document_number):
        own = (passage for passage, _ in group)
        first = next(own)
        yield first, chain([first], own)


def whole_documents(passages: Passages) -> Iterator[Document]:
    """The text of each document in one piece, without its entities."""
    for first, own in _documents(passages):
        yield Document("".join(passage.text for passage in own), data=first.data, origin=first.origin)


def _name(document: Document, number: int) -> str:
    return str(document.data.get("file", document.data.get("id", f"document-{number}")))


def _write_html(documents: Iterable[tuple[Document, Iterator[Document]]], out: IO[str]) -> None:
    out.write(highlighting.page_start("Entities"))
    for number, (first, passages) in enumerate(documents, 1):
        out.write(f'<article>\n<h2>{highlighting.escape(_name(first, number))}</h2>\n<div class="tl-text">')
        for passage in passages:
            out.write(highlighting.highlight(passage.text, passage.entities, 0, len(passage.text)))
        out.write("</div>\n</article>\n")
    out.write(highlighting.PAGE_END)


def _write_brat(documents: Iterable[tuple[Document, Iterator[Document]]], folder: Path, notes: Notes) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    used: set[str] = set()
    for number, (first, passages) in enumerate(documents, 1):
        stem = re.sub(r"[^\w.-]", "_", re.sub(r"(\.txt|\.md)?(\.gz)?$", "", _name(first, number)))[:60].lstrip(".")
        while not stem or stem.casefold() in used:
            stem = f"{stem}-{number}"
        used.add(stem.casefold())
        text_path, path = folder / f"{stem}.txt", folder / f"{stem}.ann"
        is_source = first.origin is not None and text_path.resolve() == Path(first.origin.file).resolve()
        for existing in (path,) if is_source else (path, text_path):
            if existing.exists() and existing.stat().st_size:
                raise FileExistsError(f"{existing} exists, and may hold somebody's work; choose an empty folder")
        with ExitStack() as stack:
            lines = stack.enter_context(text_file(path))
            text = None if is_source else stack.enter_context(text_file(text_path))
            shift = count = 0
            for passage in passages:
                if text is not None:
                    # A reader takes U+FEFF at the start of a file for a byte-order mark, so such a text needs one.
                    text.write("\ufeff" * (not shift and passage.text.startswith("\ufeff")))
                    text.write(re.sub("[\ud800-\udfff]", "\ufffd", passage.text))
                for entity in passage.entities:
                    count += 1
                    lines.write(brat.annotation_line(count, passage.text, entity, shift))
                    if entity.type.split() != [entity.type]:
                        notes.add("entities whose type has spaces, which brat gets as _", quote(entity.type))
                shift += len(passage.text)
