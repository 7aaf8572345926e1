"""JSON lines: an object a line, with lists of tokens and tags, or with an example's fields and its label."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NoReturn

from torchlinear.text.errors import quote
from torchlinear.text.examples import MISSING_NUMBER, Example
from torchlinear.text.readers.corpus import (
    MAX_COLUMNS,
    MAX_SEQUENCE_LENGTH,
    Corpus,
    Request,
    Schema,
    find_column,
    fold_name,
    notice_numbered_labels,
)
from torchlinear.text.readers.fields import Profile, choose_fields, input_keys
from torchlinear.text.readers.lines import TextFile
from torchlinear.text.readers.numbers import MISSING, parse_number

TOKEN_KEYS = ("tokens", "words", "sentence", "text")
TAG_KEYS = ("tags", "labels", "ner_tags", "ner", "label", "tag")


class JsonCorpus(Corpus):
    """Sentences, if the objects have a list under "tokens" or "words" and no single label; otherwise examples."""

    _format = "jsonl"

    def __init__(self, file: TextFile, request: Request) -> None:
        self.file = file
        self._labelled = request.labelled
        first = next((item for _, _, item in self._objects(file.head()) if item), {})
        lists = [key for key, value in first.items() if isinstance(value, list)]
        self.sequences = bool(request.sequences)
        if request.sequences is None:
            has_tokens = request.word_column is not None or any(fold_name(key) in TOKEN_KEYS for key in lists)
            self.sequences = has_tokens and (len(lists) > 1 or not request.labelled)
        like = request.like
        if not first:
            self.schema = Schema(self._format)
        elif like is not None and like.names and (like.format in ("jsonl", "lists") or like.kinds):
            self.schema = self._like(like, request)
        elif self.sequences:
            self.schema = self._choose_lists(list(first), lists, request)
        else:
            self.schema = self._choose_fields(request)
        if self.sequences and request.labelled and self.schema.label is not None:
            labels = first.get(self.schema.names[self.schema.label])
            notice_numbered_labels(file, labels if isinstance(labels, list) else ())

    def records(self) -> Iterator[Example]:
        names = [fold_name(name) for name in self.schema.names]
        inputs, keys = [names[column] for column in self.schema.inputs], input_keys(self.schema)
        label_key = names[self.schema.label] if self._labelled and self.schema.label is not None else None
        fields = dict(zip(inputs, zip(keys, self.schema.kinds)))
        for number, lines, item in self._objects(self.file):
            if not item:
                yield Example(None, None, number, lines, file=self.file.name)
                continue
            count, item = len(item), {fold_name(key): value for key, value in item.items()}
            try:
                if len(item) < count:
                    raise ValueError(
                        "two keys differ only in case or spacing; rename one, or nest them under 'features'"
                    )
                value = _sentence(item, inputs) if self.sequences else _example(item, fields)
                label = None if label_key is None else _labels(item, label_key, len(value) if self.sequences else None)
            except ValueError as error:
                raise self.file.error(number, str(error)) from None
            yield Example(value, label, number, lines, (0,), file=self.file.name)

    def annotate(self, record: Example, columns: Sequence[Sequence[Any]], names: Sequence[str]) -> str:
        added = {name: list(column) if self.sequences else column[0] for name, column in zip(names, columns)}
        return json.dumps(json.loads(record.lines[0]) | added, ensure_ascii=False) + "\n"

    def _objects(self, lines: Iterable[str]) -> Iterator[tuple[int, list[str], dict[str, Any]]]:
        """Each object, after the number of its first line and its lines. It is empty for lines without data."""
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            if line.lstrip()[0] == "[":
                raise self.file.error(number, "expected an object on each line, got an array; write its items as lines")
            try:
                item = _DECODER.decode(line)
                if "\\ud" in line.lower():  # Half of a surrogate pair is valid JSON, but no character.
                    json.dumps(item, ensure_ascii=False).encode()
            except (ValueError, RecursionError) as error:
                cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
                raise self.file.error(number, f"expected one whole JSON object on each line ({cause})") from None
            if not isinstance(item, dict) or not item:
                raise self.file.error(number, f"expected one JSON object with data on each line, got {quote(line)}")
            yield number, [line], item

    def _like(self, like: Schema, request: Request) -> Schema:
        names = list(like.names)
        if request.label_column is not None and like.label is not None:
            names[like.label] = str(request.label_column)
        if request.word_column is not None and like.inputs:
            names[like.inputs[0]] = str(request.word_column)
        return replace(like, format=self._format, names=tuple(names))

    def _choose_lists(self, names: list[str], lists: list[str], request: Request) -> Schema:
        def pick(asked: int | str | None, usual: Sequence[str], others: list[str], option: str) -> int:
            if asked is not None:
                return find_column(self.file, asked, len(names), names)
            found = [key for key in others if fold_name(key) in usual] or others
            if lists and not found:
                raise self.file.error(1, f"expected a list of words and one of labels, found only {quote(lists)}")
            if len(found) != 1:
                raise self.file.error(
                    1, f"expected one list named {usual[0]!r}, found the lists {quote(lists)}; give {option}"
                )
            return names.index(found[0])

        word = pick(request.word_column, TOKEN_KEYS, lists, "--word-column")
        features = [find_column(self.file, column, len(names), names) for column in request.feature_columns or ()]
        others = [key for key in lists if names.index(key) not in (word, *features)]
        label = pick(request.label_column, TAG_KEYS, others, "--label-column") if request.labelled else None
        if label in (word, *features):
            raise self.file.error(0, f"{quote(names[label])} cannot be both the label and an input")
        return Schema(self._format, len(names), (word, *features), label, tuple(names))

    def _choose_fields(self, request: Request) -> Schema:
        profiles: dict[str, Profile] = {}
        names: list[str] = []
        for number, _, item in self._objects(self.file if self.file.repeatable else self.file.head()):
            for name, value in item.items():
                key = fold_name(name)
                if key not in profiles:
                    profiles[key] = Profile()
                    names.append(name)
                if value is not None:
                    is_number = isinstance(value, int | float) and not isinstance(value, bool)
                    profiles[key].add(number, str(value) if is_number or isinstance(value, str) else "nested")
            if len(profiles) > MAX_COLUMNS:
                raise self.file.error(number, f"over {MAX_COLUMNS:,} different keys; nest them under one, 'features'")
        return choose_fields(self.file, "jsonl", names, list(profiles.values()), request)


def _sentence(item: dict[str, Any], keys: Sequence[str]) -> list[Any]:
    columns = [_list(item, key) for key in keys]
    if any(len(column) != len(columns[0]) for column in columns):
        raise ValueError(f"the lists {quote(keys)} have different lengths, {[len(column) for column in columns]}")
    if len(columns) == 1 and all(isinstance(token, dict | list) for token in columns[0]):
        return columns[0]  # Features, as sklearn-crfsuite takes them.
    texts = [[_scalar(token, key) for token in column] for key, column in zip(keys, columns)]
    return texts[0] if len(texts) == 1 else list(zip(*texts))


def _example(item: dict[str, Any], fields: dict[str, tuple[str, str]]) -> Any:
    if not fields.keys() & item.keys():
        raise ValueError(f"none of the keys {quote(list(fields))} is here, only {quote(list(item))}")
    example: dict[str, Any] = {key: "" for key, kind in fields.values() if kind == "text"}
    for name in filter(fields.__contains__, item):
        (key, kind), value = fields[name], item[name]
        if kind == "numeric" and (value is None or (isinstance(value, str) and value.casefold() in MISSING)):
            example[key] = MISSING_NUMBER
        elif kind == "numeric":
            try:
                example[key] = parse_number(_scalar(value, name), "." if not isinstance(value, str) else None)
            except ValueError as error:
                raise ValueError(f"{quote(value)} under {quote(name)}: {error}") from None
        elif kind == "text" and isinstance(value, list):
            example[key] = " ".join(_scalar(word, name) for word in value)
        elif kind == "categorical" and isinstance(value, dict | list):
            example[key] = value
        elif value is not None and value != "":
            example[key] = _scalar(value, name) if kind == "text" else " ".join(_scalar(value, name).split())
    only_text = [kind for _, kind in fields.values()] == ["text"]
    return next(iter(example.values())) if only_text else example


def _labels(item: dict[str, Any], key: str, length: int | None) -> str | list[str]:
    if item.get(key) is None or not str(item[key]).strip():
        raise ValueError(f"the label {quote(key)} is missing; add it, or give --label-column")
    if length is None:
        return " ".join(_scalar(item[key], key).split())
    labels = [_scalar(label, key) for label in _list(item, key)]
    if len(labels) != length:
        raise ValueError(f"{length} tokens, but {len(labels)} labels under {quote(key)}; give one for each token")
    if "" in labels:
        raise ValueError(f"the label of token {labels.index('')} is empty")
    return labels


def _list(item: dict[str, Any], key: str) -> list[Any]:
    value = item.get(key)
    if not isinstance(value, list):
        raise ValueError(f"expected a list under {quote(key)}, got {quote(value) if key in item else 'no such key'}")
    if len(value) > MAX_SEQUENCE_LENGTH:
        raise ValueError(f"a sequence longer than the limit of {MAX_SEQUENCE_LENGTH:,} tokens; cut it into sentences")
    return value


def _scalar(value: Any, key: str) -> str:
    if value is None or isinstance(value, dict | list):
        raise ValueError(f"expected a string or a number under {quote(key)}, got {quote(value)}")
    return value if isinstance(value, str) else json.dumps(value)


def _refuse(text: str) -> NoReturn:
    raise ValueError(f"{text[:30]} is not a finite number")


def _finite(text: str) -> float:
    value = float(text)
    return value if math.isfinite(value) else _refuse(text)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    item = dict(pairs)
    if len(item) != len(pairs):
        raise ValueError("a key occurs twice")
    return item


_DECODER = json.JSONDecoder(parse_constant=_refuse, parse_float=_finite, object_pairs_hook=_unique)
