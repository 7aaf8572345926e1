"""Reads CRFsuite's binary model files (Okazaki 2007), checking every count and offset. All is little-endian.

header     "lCRF", file size, "FOMC", version 100, 0, labels, attributes, then where five chunks begin
FEAT       size, count, then for each weight: type (0 attribute to label, 1 label to label), source, target, float64
CQDB, two  the labels and the attributes: size, flags, byte-order mark, count, and where a table of offsets begins;
           each offset leads to an id, a length, and that many bytes ending in NUL
LFRF, AFRF indexes of FEAT, which add nothing to it and are not read; see `crfsuite_writing`
"""

import io
import os
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAGIC = b"lCRF"
MAX_LABELS = 8192

HEADER = struct.Struct("<4sI4sIIIIIIIII")
FEATURE = np.dtype([("type", "<u4"), ("source", "<u4"), ("target", "<u4"), ("weight", "<f8")])
BYTE_ORDER = 0x62445371


@dataclass(frozen=True, eq=False)
class Weights:
    """Weights on `pairs` [W,2] of (source, label), in sorted order and each pair once; `values` [W]."""

    pairs: NDArray[np.int64]
    values: NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class CrfsuiteModel:
    """A first-order CRF with no start or stop weights. Pairs that are not listed weigh 0."""

    labels: list[str]
    attributes: list[str]
    states: Weights
    transitions: Weights


def read_crfsuite_model(source: str | os.PathLike[str] | bytes) -> CrfsuiteModel:
    """The model in a file or in its bytes, or a ValueError that says what is wrong with it."""
    with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file:
        try:
            header = file.read(HEADER.size)
            size = _declared_size(header)
            if size != (actual := file.seek(0, os.SEEK_END)):
                raise ValueError(f"its header says {size:,} bytes but it has {actual:,}; copy it again")
            file.seek(0)
            return _parse(file.read())
        except ValueError as error:
            name = "the model given as bytes" if isinstance(source, bytes) else os.fspath(source)
            raise ValueError(f"{name} is not a usable CRFsuite model: {error}") from None


def _declared_size(header: bytes) -> int:
    if not header.startswith(MAGIC):
        raise ValueError(f"it does not begin with {MAGIC.decode()}")
    if len(header) < HEADER.size:
        raise ValueError("it ends within its header; copy it again")
    _, size, kind, version, *_ = HEADER.unpack(header)
    if (kind, version) != (b"FOMC", 100):
        raise ValueError(f"expected a first-order chain (FOMC) of version 100, got {kind!r} of version {version}")
    return int(size)


def _parse(data: bytes) -> CrfsuiteModel:
    num_labels, num_attributes, features_at, labels_at, attributes_at = HEADER.unpack_from(data)[5:10]
    if not 1 <= num_labels <= MAX_LABELS:
        cause = " (was it trained on no data?)" if num_labels == 0 else ""
        raise ValueError(f"expected 1 to {MAX_LABELS:,} labels, got {num_labels:,}{cause}")
    labels = _strings(_chunk(data, labels_at, b"CQDB", 24, "labels"), num_labels, "labels")
    attributes = _strings(_chunk(data, attributes_at, b"CQDB", 24, "attributes"), num_attributes, "attributes")
    chunk = _chunk(data, features_at, b"FEAT", 12, "weights")
    (count,) = struct.unpack_from("<I", chunk, 8)
    if len(chunk) != 12 + count * FEATURE.itemsize:
        raise ValueError(f"{count:,} weights do not fill their chunk of {len(chunk):,} bytes")
    features = np.frombuffer(chunk, FEATURE, count, 12)
    num_sources = np.where(features["type"] == 0, num_attributes, num_labels)
    for wrong, problem in (
        (features["type"] > 1, "is of an unknown type"),
        ((features["source"] >= num_sources) | (features["target"] >= num_labels), "has no such attribute or label"),
        (~(np.abs(features["weight"]) <= np.finfo(np.float32).max), "is NaN, infinite or beyond float32"),
    ):
        if wrong.any():
            raise ValueError(f"weight {wrong.argmax()} {problem}")
    states, transitions = (_weights(features[features["type"] == kind]) for kind in (0, 1))
    return CrfsuiteModel(labels, attributes, states, transitions)


def _chunk(data: bytes, start: int, name: bytes, header_size: int, what: str) -> bytes:
    if start + header_size > len(data) or data[start : start + 4] != name:
        raise ValueError(f"the {what} are not at byte {start:,}, where the header puts them")
    (size,) = struct.unpack_from("<I", data, start + 4)
    if not header_size <= size <= len(data) - start:
        raise ValueError(f"the {what} claim {size:,} bytes, which do not fit in the file")
    return data[start : start + size]


def _strings(chunk: bytes, expected: int, what: str) -> list[str]:
    byte_order, count, table_at = struct.unpack_from("<III", chunk, 12)
    if byte_order != BYTE_ORDER or count != expected or table_at + 4 * count > len(chunk):
        raise ValueError(f"the table of {what} does not hold the {expected:,} that the header promises")
    strings = []
    remaining = len(chunk)  # Records that overlapped could otherwise unpack to far more than the file holds.
    for number, at in enumerate(np.frombuffer(chunk, "<u4", count, table_at).tolist()):
        stored_id, length = struct.unpack_from("<II", chunk, at) if at + 8 <= len(chunk) else (-1, 0)
        end = at + 8 + length
        remaining -= 8 + length
        if stored_id != number or length == 0 or end > len(chunk) or chunk[end - 1] != 0 or remaining < 0:
            raise ValueError(f"entry {number} of the {what} is damaged")
        # As feature dicts decode bytes, so that names in any encoding still match.
        strings.append(chunk[at + 8 : end - 1].decode("utf-8", "surrogateescape"))
    if len(set(strings)) != count:
        raise ValueError(f"one of the {what} is listed twice")
    return strings


def _weights(features: NDArray[Any]) -> Weights:
    features = features[np.lexsort((features["target"], features["source"]))]
    pairs = np.stack([features["source"], features["target"]], axis=1).astype(np.int64)
    if (repeated := (pairs[1:] == pairs[:-1]).all(axis=1)).any():
        raise ValueError(f"the pair {tuple(pairs[repeated.argmax()].tolist())} has two weights")
    return Weights(pairs, features["weight"].astype(np.float64))
