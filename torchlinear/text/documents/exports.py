"""A document from one JSON record of an annotation tool. The shape of the record tells the tool.

torchlinear    {"text": ..., "entities": [{"start": 0, "end": 3, "type": "PER"}]}
spaCy          {"text": ..., "entities": [[0, 3, "PER"]]}, [text, {"entities": ...}], or that of Doc.to_json
Prodigy        {"text": ..., "spans": [{"start": 0, "end": 3, "label": "PER"}], "answer": "accept"}
doccano        {"text": ..., "label": [[0, 3, "PER"]]}, or "entities" with "start_offset" and "end_offset"
Label Studio   {"data": {"text": ...}, "annotations": [{"result": [{"value": {"start": 0, ...}}]}]}, or JSON-MIN
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torchlinear.text.documents import units
from torchlinear.text.documents.notes import Notes
from torchlinear.text.documents.units import Annotation, Unit
from torchlinear.text.errors import InputError, Origin, quote

NOT_ANNOTATED = "documents that nobody has annotated, which are left out"
NOT_ACCEPTED = "documents that were rejected or skipped, which are left out"
YES_OR_NO = "answers of yes or no to one entity, which do not give all of a text's entities and are left out"
SEVERAL_ANSWERS = "tasks with several annotations, of which the ground truth or else the last is taken"
NOT_LABELS = "results for a span that give no labels, such as its choices or its taxonomy, which are passed over"

_PYTHON = (units.CODE_POINTS,)
_DOCCANO = (units.UTF16, units.CODE_POINTS, units.UTF16_CRLF_AS_ONE)
_LABEL_STUDIO = (units.CODE_POINTS, units.UTF16)  # Its first versions counted UTF-16.
_ENTITY_KEYS = ("entities", "ents", "spans", "label", "labels", "annotations")
_TASK_KEYS = ("annotations", "completions", "predictions")
_PRODIGY_ANSWERS = ("accept", "reject", "ignore")


class Export(NamedTuple):
    """One record, taken apart.

    Attributes:
        data: its keys that are neither the text nor annotations.
        left_out: why it is not gold; None if it is.
        predicted: whether it is a Label Studio task that is yet to be imported, and has only a model's predictions.
    """

    text: str
    data: dict[str, Any]
    annotations: Sequence[Annotation] = ()
    units: Sequence[Unit] = _PYTHON
    left_out: str | None = None
    predicted: bool = False


def is_annotated(record: object) -> bool:
    """Whether a record has entities at offsets, and no class or tags that a classifier or tagger would learn first."""
    fields = _as_object(record)
    if fields is None or _is_task(fields):
        return fields is not None and any(key in fields for key in _TASK_KEYS)
    has_text = isinstance(fields.get("text", fields.get("data")), str) or "annotation_id" in fields
    tokens = fields.get("tokens", fields.get("words"))
    others = [value for value in fields.values() if _is_list_of(value, str) or _is_list_of(value, int)]
    has_tags = isinstance(tokens, list) and sum(len(value) == len(tokens) for value in others) > 1
    if not has_text or has_tags or isinstance(fields.get("label"), str | int):
        return False
    lists = _entity_lists(fields)
    return any(lists.values()) or bool(lists.keys() & {"entities", "ents", "spans"})


def parse(record: object, origin: Origin, notes: Notes | None) -> Export:
    """Take a record apart. Without `notes` only its text and other keys are wanted, and annotations are dropped."""
    fields = _as_object(record)
    if fields is None:
        raise InputError(f"expected a JSON object with the key 'text', got {quote(record)}", origin=origin)
    if _is_task(fields):
        return _task(fields, origin, notes)
    lists = _entity_lists(fields)
    text_key = _text_key(fields, origin, guess="annotation_id" in fields)
    answer = _answer(fields)
    dropped = {text_key, *lists, *(("answer", "_task_hash") if answer else ())}
    export = Export(fields[text_key], {key: value for key, value in fields.items() if key not in dropped})
    if notes is None:
        return export
    if answer in ("reject", "ignore"):
        return export._replace(left_out=NOT_ACCEPTED)
    if answer and (fields.get("_is_binary") or fields.get("_view_id") == "ner"):
        return export._replace(left_out=YES_OR_NO)
    if not lists and not answer and not fields.get("annotation_id"):
        for key in _ENTITY_KEYS[:3]:
            if fields.get(key):
                raise InputError(f"expected a list of entities under {key!r}, got {quote(fields[key])}", origin=origin)
        return export._replace(left_out=NOT_ANNOTATED)
    tools = {key: _units_of(key, items[0]) for key, items in lists.items() if items}
    if len(set(tools.values())) > 1:
        raise InputError(
            f"two tools' entities are here, under {' and '.join(map(quote, tools))}; keep one", origin=origin
        )
    annotations = [found for items in lists.values() for item in items for found in _annotations(item, origin)]
    return export._replace(annotations=annotations, units=next(iter(tools.values()), _PYTHON))


def _answer(fields: dict[str, Any]) -> str | None:
    answer = str(fields.get("answer")).strip().lower()
    return answer if answer in _PRODIGY_ANSWERS else None


def _as_object(record: object) -> dict[str, Any] | None:
    if isinstance(record, list) and len(record) == 2 and isinstance(record[0], str) and isinstance(record[1], dict):
        return {**record[1], "text": record[0]}
    return record if isinstance(record, dict) else None


def _text_key(fields: dict[str, Any], origin: Origin, *, guess: bool) -> str:
    """Early doccano has "data". In Label Studio the project chooses the name, so there the longest string is taken."""
    strings = [key for key, value in fields.items() if isinstance(value, str)]
    for key in ("text", "data"):
        if key in strings:
            return key
    if guess and (own := [key for key in strings if key not in ("created_at", "updated_at", "annotator")]):
        return max(own, key=lambda key: len(fields[key]))
    found = quote(fields["text"]) if "text" in fields else f"only the keys {quote(list(fields))}"
    raise InputError(f"expected a string under the key 'text', got {found}", origin=origin)


def _entity_lists(fields: dict[str, Any]) -> dict[str, list[Any]]:
    """The keys that hold entities. A document's class under "label" is not among them."""
    lists = {}
    for key, value in fields.items():
        if key == "spans" and isinstance(value, dict) and all(isinstance(group, list) for group in value.values()):
            lists[key] = [span for group in value.values() for span in group]
        elif isinstance(value, list) and key in _ENTITY_KEYS and (not value or isinstance(value[0], list | dict)):
            lists[key] = value
        elif (
            isinstance(value, list) and value and isinstance(value[0], dict) and {"start", "labels"} <= value[0].keys()
        ):
            lists[key] = value  # In JSON-MIN the project chooses this name too.
    return lists


def _units_of(key: str, item: object) -> Sequence[Unit]:
    if isinstance(item, dict):
        return _DOCCANO if "start_offset" in item else _LABEL_STUDIO if "labels" in item else _PYTHON
    return _DOCCANO if key in ("label", "labels") else _PYTHON


def _annotations(item: object, origin: Origin) -> Iterator[Annotation]:
    """The annotations of one item of a list of entities: none if it was rejected, several if it has several types."""
    fields = dict(zip(("start", "end", "label"), item)) if isinstance(item, list) and len(item) >= 3 else item
    if isinstance(fields, dict):
        if _answer(fields) in ("reject", "ignore"):
            return
        whole = [fields.get("start", fields.get("start_offset")), fields.get("end", fields.get("end_offset"))]
        parts = fields.get("parts") or [whole]
        kinds = fields.get("labels", [fields.get("label", fields.get("type"))])
        if _is_list_of(parts, list) and all(len(part) == 2 and all(map(_is_whole, part)) for part in parts):
            score, quoted = fields.get("probability", fields.get("score")), fields.get("text")
            probability = score if isinstance(score, int | float) and 0 <= score <= 1 else None
            ranges = tuple((int(start), int(end)) for start, end in parts)
            if _is_list_of(kinds, str) or _is_list_of(kinds, int):  # Early doccano gave a type's number.
                for kind in kinds:
                    yield Annotation(
                        ranges, str(kind).strip(), origin, quoted if isinstance(quoted, str) else None, probability
                    )
                return
    raise InputError(f"expected an entity with a start, an end and a label, got {quote(item)}", origin=origin)


def _is_whole(value: object) -> bool:
    """pandas writes 3 as 3.0."""
    return type(value) is int or (isinstance(value, float) and value.is_integer())


def _is_list_of(value: object, kind: type) -> bool:
    return isinstance(value, list) and bool(value) and all(type(item) is kind for item in value)


def _is_task(fields: dict[str, Any]) -> bool:
    return isinstance(fields.get("data"), dict) and "text" not in fields


def _task(task: dict[str, Any], origin: Origin, notes: Notes | None) -> Export:
    text_key = _text_key(task["data"], origin, guess=True)
    data = {key: value for key, value in task["data"].items() if key != text_key}
    if "id" in task:
        data.setdefault("task_id", task["id"])
    export = Export(task["data"][text_key], data, units=_LABEL_STUDIO)
    if notes is None:
        return export
    key = next((key for key in _TASK_KEYS if key in task), None)
    answers = _objects(task, key, origin) if key else []
    given = [answer for answer in answers if not (answer.get("was_cancelled") or answer.get("skipped"))]
    if not given:
        return export._replace(left_out=NOT_ACCEPTED if answers else NOT_ANNOTATED)
    if len(given) > 1:
        notes.add(SEVERAL_ANSWERS, origin)
    chosen = max(reversed(given), key=lambda answer: bool(answer.get("ground_truth")))
    annotations: list[Annotation] = []
    for result in _objects(chosen, "result", origin):
        if not isinstance(value := result.get("value"), dict) or "start" not in value:
            continue
        if "labels" in value or result.get("type", "labels") in ("labels", "hypertextlabels"):
            score = {"score": result.get("score")} if key == "predictions" else {}
            annotations += _annotations(value | score, origin)
        else:
            notes.add(NOT_LABELS, origin)
    return export._replace(annotations=annotations, predicted=key == "predictions")


def _objects(fields: dict[str, Any], key: str, origin: Origin) -> list[dict[str, Any]]:
    value = fields.get(key) or []
    if value and not _is_list_of(value, dict):
        raise InputError(f"expected a list of objects under {key!r}, got {quote(value)}", origin=origin)
    return value
