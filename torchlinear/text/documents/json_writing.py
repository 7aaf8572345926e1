"""Documents as the JSON that annotation tools import; exports.py shows each shape.

The text and the lists of a record wait in temporary files, so that memory does not grow with a document's length.
"""

import json
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO

from torchlinear.text.documents.alignment import Tokens, sentences_of
from torchlinear.text.documents.document import Document, Mention
from torchlinear.text.documents.notes import Notes
from torchlinear.text.documents.units import utf16_offsets
from torchlinear.text.errors import quote

_HELD_IN_MEMORY = 1 << 20
_ENCODER = json.JSONEncoder(ensure_ascii=False, default=str)
_LINE_SEPARATOR = re.compile("[\x85\u2028\u2029]")  # JSON allows these in a string, but some programs cut lines there.


def write_json(
    documents: Iterable[tuple[Document, Iterator[Document]]], out: IO[str], to: str, tokenizer: str, notes: Notes
) -> None:
    """Write a line for each document, given as its first passage and all its passages. Label Studio takes a list."""
    before, between, after = ("[", ",\n", "]\n") if to == "label-studio" else ("", "", "")
    with _spool('""') as text, _spool("[]") as found, _spool("[]") as tokens:
        out.write(before)
        for number, (first, passages) in enumerate(documents):
            shift = 0
            for passage in passages:
                for entity in passage.entities:
                    if entity.parts and to != "json":
                        notes.add(f"entities with gaps, which {to} gets from start to end", quote(entity.text))
                shift += _add_passage(passage, shift, to, tokenizer, found, tokens)
                text.extend(passage.text)
            out.write(between if number else "")
            _dump(_record(to, first.data, text, found, tokens), out)
            out.write("" if between else "\n")
        out.write(after)


def _record(to: str, data: dict[str, object], text: object, found: object, tokens: object) -> dict[str, object]:
    if to == "label-studio":
        return {"data": data | {"text": text}, "predictions": [{"model_version": "torchlinear", "result": found}]}
    if to == "prodigy":
        return data | {"text": text, "spans": found, "tokens": tokens}
    return data | {"text": text, "label" if to == "doccano" else "entities": found}


def _add_passage(passage: Document, shift: int, to: str, tokenizer: str, found: "_Spool", tokens: "_Spool") -> int:
    """Add the entities of a passage that starts at offset `shift`. Return its length, in the unit of the format."""
    offset = utf16_offsets(passage.text) if to == "doccano" else int
    moved = [
        entity._replace(
            start=shift + offset(entity.start),
            end=shift + offset(entity.end),
            parts=tuple((shift + start, shift + end) for start, end in entity.parts),
        )
        for entity in passage.entities
    ]
    if to == "json":
        found.extend([entity.as_dict() for entity in moved])
    elif to == "label-studio":
        found.extend([_label_studio_result(entity, number) for number, entity in enumerate(moved, found.count)])
    elif to == "prodigy":
        _add_for_prodigy(passage, moved, shift, tokenizer, found, tokens)
    else:
        found.extend([[entity.start, entity.end, entity.type] for entity in moved])
    return offset(len(passage.text))


def _score(entity: Mention) -> dict[str, float]:
    return {} if entity.probability is None else {"score": entity.probability}


def _label_studio_result(entity: Mention, number: int) -> object:
    value = {"start": entity.start, "end": entity.end, "text": entity.text, "labels": [entity.type]}
    return {"id": f"e{number}", "from_name": "label", "to_name": "text", "type": "labels", "value": value} | _score(
        entity
    )


def _add_for_prodigy(
    passage: Document, moved: list[Mention], shift: int, tokenizer: str, found: "_Spool", tokens: "_Spool"
) -> None:
    """Prodigy refuses a span that does not fit its tokens, so it gets tokens that do. `token_end` is inclusive."""
    text, before = passage.text, tokens.count
    own = Tokens([token for sentence in sentences_of(passage, tokenizer) for token in sentence.offsets])
    own = own.cut_at(edge for entity in passage.entities for edge in own.cuts(entity))
    for entity, shown in zip(passage.entities, moved):
        span: dict[str, object] = {"start": shown.start, "end": shown.end, "label": entity.type, **_score(entity)}
        for first, last in own.covered_by(((entity.start, entity.end),)):
            span |= {"token_start": before + first, "token_end": before + last - 1}
        found.extend([span])
    tokens.extend(
        [
            {
                "text": text[start:end],
                "start": shift + start,
                "end": shift + end,
                "id": number,
                "ws": text[end : end + 1].isspace(),
            }
            for number, (start, end) in enumerate(zip(own.starts, own.ends), before)
        ]
    )


class _Spool:
    """A JSON string or list that is written a piece at a time."""

    def __init__(self, file: IO[str], ends: str) -> None:
        self.file, self.ends, self.count = file, ends, 0

    def extend(self, value: str | list[object]) -> None:
        if value:
            self.file.write((", " if self.count and isinstance(value, list) else "") + _encode(value)[1:-1])
            self.count += len(value)

    def move_to(self, out: IO[str]) -> None:
        self.file.seek(0)
        out.write(self.ends[0])
        shutil.copyfileobj(self.file, out)
        out.write(self.ends[1])
        self.file.seek(0)
        self.file.truncate()
        self.count = 0


@contextmanager
def _spool(ends: str) -> Iterator[_Spool]:
    with tempfile.SpooledTemporaryFile(_HELD_IN_MEMORY, "w+", encoding="utf-8", errors="surrogatepass") as file:
        yield _Spool(file, ends)


def _encode(value: object) -> str:
    return _LINE_SEPARATOR.sub(lambda match: f"\\u{ord(match[0]):04x}", _ENCODER.encode(value))


def _dump(value: object, out: IO[str]) -> None:
    """Write JSON, taking the content of each spool from its file."""
    if isinstance(value, _Spool):
        value.move_to(out)
    elif isinstance(value, dict):
        for number, (key, item) in enumerate(value.items()):
            out.write(f"{', ' if number else '{'}{_encode(str(key))}: ")
            _dump(item, out)
        out.write("}" if value else "{}")
    elif isinstance(value, list) and len(value) == 1:  # Label Studio's one prediction.
        out.write("[")
        _dump(value[0], out)
        out.write("]")
    else:
        out.write(_encode(value))
