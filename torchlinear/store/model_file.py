"""A model on disk: one safetensors file, whose metadata holds a format number, a JSON description and a checksum.

docs/model-format.md describes the content. Nothing in the file is ever run.
"""

import json
import os
import stat
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
import numpy as np
import safetensors
import safetensors.numpy

from torchlinear.store import packing
from torchlinear.store.description import Arrays, Description, StoredModel
from torchlinear.text.files import replacing

FORMAT = 2  # The latest. A model is written in the earliest format that can hold it.
MAX_HEADER_BYTES = 1 << 25
MAX_PLAIN_BYTES = 1 << 18  # A model whose arrays take more than this has them packed.
_DTYPES = {"BOOL", "U8", "I8", "U16", "I16", "U32", "I32", "U64", "I64", "F16", "F32", "F64"}
# What checking code raises when JSON or arrays of the wrong form reach it.
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError)

Source = str | os.PathLike[str] | bytes  # A path, or the content of a file.


def checksum(text: str, arrays: Arrays) -> str:
    """CRC-32 of the text, then of each array's name, type, shape and bytes, in the order of the names."""
    running = zlib.crc32(text.encode())
    for name, array in sorted(arrays.items()):
        running = zlib.crc32(f"{name} {array.dtype.name} {list(array.shape)}".encode(), running)
        running = zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, running)
    return f"{running:08x}"


def to_bytes(model: StoredModel, *, max_plain: int = MAX_PLAIN_BYTES) -> bytes:
    """The content of the model's file. One model always gives the same bytes."""
    is_large = sum(array.nbytes for array in model.arrays.values()) > max_plain
    arrays, packings = packing.pack(model.arrays) if is_large else (model.arrays, {})
    metadata = {"torchlinear_format": str(model.description.format), "description": _json(model.description)}
    if packings:
        metadata |= {"torchlinear_format": "2", "packed": _json(packings)}
    metadata["checksum"] = checksum(metadata["description"] + metadata.get("packed", ""), arrays)
    arrays = {name: np.require(array, requirements="C") for name, array in arrays.items()}
    content = safetensors.numpy.save(arrays, metadata)
    end = 8 + _header_size(content)
    # safetensors orders the metadata at random.
    header = json.dumps(json.loads(content[8:end]), sort_keys=True, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    if len(header) > MAX_HEADER_BYTES:
        raise ValueError(
            f"cannot save the model: its header would take {len(header):,} bytes, above the limit of "
            f"{MAX_HEADER_BYTES:,}; shorten the metadata or the labels"
        )
    return b"".join([len(header).to_bytes(8, "little"), header, memoryview(content)[end:]])


def write(path: str | os.PathLike[str], content: bytes) -> None:
    """Write a file by rename, so that a failure leaves what was at `path` as it was."""
    with replacing(path) as draft:
        draft.write_bytes(content)


def name_of(source: Source) -> str:
    """What messages call a model file."""
    return "the model given as bytes" if isinstance(source, bytes) else os.fspath(source)


def first_bytes(source: Source, count: int = 9) -> bytes:
    """The opening of the file. Nine bytes tell its kind."""
    if isinstance(source, bytes):
        return source[:count]
    if not stat.S_ISREG(os.stat(source).st_mode):
        raise ValueError(f"{name_of(source)} is not a model: it is a folder, pipe or device, and a model is a file")
    with open(source, "rb") as file:
        return file.read(count)


def read_header(source: Source) -> dict[str, dict[str, str]]:
    """The safetensors header of a model of a format that this version knows."""
    name, first = name_of(source), first_bytes(source)
    if first[8:] != b"{":
        cause = "it is no safetensors file" if first else "it is empty"
        raise ValueError(f"{name} is not a torchlinear model: {cause}")
    if (size := _header_size(first)) > MAX_HEADER_BYTES:
        raise ValueError(f"{name} is not a model: its header claims {size:,} bytes, of {MAX_HEADER_BYTES:,} allowed")
    with reporting_damage(source, "it is cut short or garbled"):
        header: dict[str, dict[str, str]] = json.loads(first_bytes(source, 8 + size)[8:])
        found = msgspec.convert(header.get("__metadata__") or {}, dict[str, str]).get("torchlinear_format")
    if found is None:
        raise ValueError(f"{name} is not a torchlinear model: it is a safetensors file of another program")
    if not (found.isascii() and found.isdigit() and len(found) < 10 and int(found)):
        raise _damaged(source, f"its format is {found[:20]!r}, not a known number")
    if int(found) > FORMAT:
        raise ValueError(
            f"{name} has model format {found}, and this version of torchlinear reads formats up to {FORMAT}; "
            "upgrade torchlinear"
        )
    return header


def read(source: Source) -> StoredModel:
    """The description and the arrays of a whole, unchanged file."""
    header = read_header(source)
    metadata = header.pop("__metadata__")
    with reporting_damage(source):
        if odd := [key for key, entry in header.items() if entry["dtype"] not in _DTYPES]:
            raise ValueError(f"the array {odd[0]!r} has a type that no model uses")
    with reporting_damage(source, "it is cut short or garbled"):
        arrays = safetensors.numpy.load(source) if isinstance(source, bytes) else safetensors.numpy.load_file(source)
    with reporting_damage(source):
        text, packed = metadata.get("description", ""), metadata.get("packed", "")
        if metadata.get("checksum") != checksum(text + packed, arrays):
            raise ValueError("its content does not match its checksum")
        if packed:
            arrays = packing.unpack(arrays, msgspec.convert(json.loads(packed), dict[str, packing.Packing]))
    with reporting_damage(source, "its description is not valid"):
        return StoredModel(msgspec.convert(json.loads(text), Description), arrays)


@contextmanager
def reporting_damage(source: Source, cause: str = "") -> Iterator[None]:
    """Turn whatever goes wrong with the content of a model file into one error that names the file."""
    try:
        yield
    except (*_MALFORMED, msgspec.ValidationError, safetensors.SafetensorError) as error:
        detail = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise _damaged(source, f"{cause} ({detail})" if cause else detail) from error


def _damaged(source: Source, cause: str) -> ValueError:
    return ValueError(f"{name_of(source)} is damaged: {cause}; copy the file again, or train the model again")


def _json(value: object) -> str:
    return json.dumps(msgspec.to_builtins(value), allow_nan=False, separators=(",", ":"))


def _header_size(content: bytes) -> int:
    return int.from_bytes(content[:8], "little")
