"""Finding documents in files and folders: annotated ones to learn from and score, and raw ones to annotate."""

import os
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from torchlinear.text.documents import brat, exports, units
from torchlinear.text.documents.document import Document
from torchlinear.text.documents.json_values import json_records
from torchlinear.text.documents.notes import Notes
from torchlinear.text.documents.tokenizer import Sentence, split
from torchlinear.text.errors import InputError, Origin
from torchlinear.text.readers.lines import Source, TextFile

# Any of these says that a source holds documents. Which tool wrote them is then seen from the files.
DOCUMENT_FORMATS = ("brat", "doccano", "prodigy", "spacy", "label-studio", "documents")
PASSAGE_CHARACTERS = 1 << 16

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TEXT_SUFFIXES = (".txt", ".text", ".md")
_OPENS_AS_JSON = re.compile(r'\s*(?:\[\s*)?(?:\{\s*"|\[\s*")')
_RECORDS_LOOKED_AT = 1000


def read_documents(source: Source, *, encoding: str | None = None) -> list[Document]:
    """Read annotated documents: a brat folder, or an export of doccano, Prodigy, spaCy or Label Studio.

    Documents that were rejected, skipped or never annotated are left out, and counted in a notice.

    Args:
        source: a folder, a file, or a binary stream.
        encoding: a codec's name, if it is not to be detected.
    """
    return list(annotated_documents(source, encoding))


def holds_documents(source: Source, encoding: str | None = None) -> bool:
    """Whether this is a source for `read_documents`. A pipe cannot be looked into, so it is not taken for one."""
    if not isinstance(source, str | os.PathLike):
        return False
    if _annotation_file(Path(source)) or os.path.isdir(source):
        return os.path.isfile(source) or bool(_annotated_files(Path(source)) or any(Path(source).glob("*/*.ann")))
    if not os.path.isfile(source):
        return False
    try:
        records = islice(json_records(TextFile(source, encoding=encoding)), _RECORDS_LOOKED_AT)
        return any(exports.is_annotated(record) for _, record in records)
    except InputError:
        return False


def annotated_documents(source: Source, encoding: str | None = None) -> Iterator[Document]:
    """Stream what `read_documents` returns."""
    notes, count = Notes(), 0
    sources: Iterable[Source] = [source]
    if isinstance(source, str | os.PathLike) and os.path.isdir(source):
        sources = _folder(Path(source), notes)
    for each in sources:
        path = _annotation_file(Path(each)) if isinstance(each, str | os.PathLike) else None
        documents = (
            [brat.read_pair(path, encoding, notes)] if path else _exported(TextFile(each, encoding=encoding), notes)
        )
        for document in documents:
            count += 1
            yield document
    notes.tell()
    if not count:
        reasons = "".join(f"; {what}: {number:,}" for what, number in notes.counts.items())
        raise InputError(f"there is no annotated document here{reasons}", origin=Origin(TextFile(source).name))


def _folder(folder: Path, notes: Notes) -> list[Path]:
    files = _annotated_files(folder)
    inner = sorted({path.parent.name for path in folder.glob("*/*.ann")})
    if not files:
        remedy = f"name one of its folders: {', '.join(inner[:10])}" if inner else "expected brat's .txt and .ann files"
        raise InputError(f"this folder has no annotations of its own; {remedy}", origin=Origin(str(folder)))
    for name in inner:
        notes.add("folders within the folder, which are not read", folder / name)
    for path in _files(folder, (".txt",)):
        if files[0].suffix.lower() == ".ann" and not _annotation_file(path):
            notes.add("texts that have no .ann file, which are left out", path)
    return files


def _annotated_files(folder: Path) -> list[Path]:
    return _files(folder, (".ann",)) or _files(folder, _JSON_SUFFIXES)


def _files(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """Hidden files, such as those that macOS adds to an archive, are not among them."""
    paths = sorted(path for path in folder.iterdir() if path.is_file() and not path.name.startswith("."))
    return [path for path in paths if _has_suffix(path.name, suffixes)]


def _has_suffix(name: str, suffixes: tuple[str, ...]) -> bool:
    return name.lower().removesuffix(".gz").endswith(suffixes)


def _annotation_file(path: Path) -> Path | None:
    """The .ann file, if this is either file of a brat pair."""
    if path.is_dir():
        return None
    return (
        path if path.suffix.lower() == ".ann" else brat.beside(path, ".ann") if path.suffix.lower() == ".txt" else None
    )


def _exported(file: TextFile, notes: Notes) -> Iterator[Document]:
    """A model's predictions are not gold. They are read only from a file with nothing else, as `annotate` writes."""
    predicted: list[Document] = []
    has_answers, shown = False, set[units.Unit]()
    for line, record in json_records(file):
        origin = Origin(file.name, line)
        export = exports.parse(record, origin, notes)
        has_answers |= not export.predicted
        if export.left_out:
            notes.add(export.left_out, origin)
            continue
        entities = units.place(export.text, export.annotations, export.units, notes, shown)
        document = Document(export.text, entities, data=export.data, origin=origin)
        if export.predicted:
            predicted.append(document)
        else:
            yield document
    for document in predicted:
        what = "tasks that have only a model's predictions, which are read as their entities"
        notes.add(exports.NOT_ANNOTATED if has_answers else what, document.origin)
    if not has_answers:
        yield from predicted


def raw_documents(
    source: Source, tokenizer: str, *, encoding: str | None = None, format: str | None = None
) -> Iterator[tuple[Document, bool]]:
    """Stream the texts of a file or a folder, without any entities that they have.

    A text file is one document, however long, so it comes in passages of whole sentences. Each passage is a `Document`
    with offsets of its own, and comes with whether it is the first of its document.

    Args:
        format: "text" or "jsonl". By default a file's name decides, or else how it opens.
    """
    if isinstance(source, str | os.PathLike) and os.path.isdir(source):
        yield from _raw_folder(Path(source), tokenizer, encoding, format)
        return
    file = TextFile(source, encoding=encoding)
    pieces = file.pieces()
    opening = next(pieces, "")
    pieces = chain([opening], pieces)
    if format is None and not _has_suffix(file.name, _TEXT_SUFFIXES):
        format = "jsonl" if _has_suffix(file.name, _JSON_SUFFIXES) or _OPENS_AS_JSON.match(opening) else "text"
    elif format is None and opening.lstrip().startswith('{"') and '"text"' in opening:
        format = "jsonl"
    if format == "jsonl":
        for line, record in json_records(file, pieces):
            export = exports.parse(record, Origin(file.name, line), None)
            yield Document(export.text, data=export.data, origin=Origin(file.name, line)), True
    else:
        data = {"file": Path(file.name).name} if file.repeatable else {}
        for number, (text, sentences) in enumerate(_passages(pieces, tokenizer)):
            passage = Document(text, data=data, origin=Origin(file.name))
            passage.sentences = sentences
            yield passage, number == 0


def _raw_folder(
    folder: Path, tokenizer: str, encoding: str | None, format: str | None
) -> Iterator[tuple[Document, bool]]:
    files = _files(folder, _TEXT_SUFFIXES) or _files(folder, _JSON_SUFFIXES)
    if not files:
        raise InputError("this folder has no .txt, .md or .jsonl file; name the files", origin=Origin(str(folder)))
    notes, read = Notes(), set(files)
    for path in sorted(folder.iterdir()):
        if path not in read and not path.name.startswith(".") and path.suffix.lower() not in (".ann", ".conf"):
            notes.add("other files and folders within the folder, which are not read", path)
    notes.tell()
    for path in files:
        yield from raw_documents(path, tokenizer, encoding=encoding, format=format)


def _passages(pieces: Iterable[str], tokenizer: str) -> Iterator[tuple[str, list[Sentence]]]:
    """Cut a stream of text between sentences. There is at least one passage, and together they are the whole text."""
    held: list[str] = []

    def holding() -> Iterator[str]:
        for piece in pieces:
            held.append(piece)
            yield piece

    base, sentences = 0, list[Sentence]()
    for words, offsets in split(holding(), tokenizer):
        if (length := offsets[0][0] - base) >= PASSAGE_CHARACTERS:
            text = "".join(held)
            held[:] = [text[length:]]
            yield text[:length], sentences
            base, sentences = base + length, []
        sentences.append(Sentence(words, [(start - base, end - base) for start, end in offsets]))
    yield "".join(held), sentences
