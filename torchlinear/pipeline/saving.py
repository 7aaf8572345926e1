"""Writing a trained model to a file: as it is, or smaller."""

import os
import re
from collections.abc import Sequence
from numbers import Real
from typing import Any

from torchlinear.models.sparse import SparseLinear
from torchlinear.pipeline import inspection, storing
from torchlinear.pipeline.fitting import DEV_DATA
from torchlinear.pipeline.parts import Parts
from torchlinear.runtime.prediction import evaluate, prepare_all
from torchlinear.store import model_file, pruning
from torchlinear.store.description import Json, StoredModel
from torchlinear.text.errors import naming_data, quote
from torchlinear.text.examples import Example
from torchlinear.text.files import check_writable

_SIZE = re.compile(r"(\d{1,15}(?:\.\d*)?|\.\d+)\s*([kmg]i?)?b?")
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


def file_content(parts: Parts, metadata: Json) -> bytes:
    """What `Predictor.save` writes."""
    return model_file.to_bytes(_without_zeros(parts, metadata)[0])


def shrink(
    parts: Parts, metadata: Json, path: str | os.PathLike[str], max_size: object, dev: Sequence[Example] | None
) -> dict[str, dict[str, Any]]:
    """See `Predictor.shrink`."""
    limit = None if max_size is None else size_in_bytes(max_size)
    check_writable(path)
    stored, columns = _without_zeros(parts, metadata)
    before = _figures(parts, model_file.to_bytes(stored), dev)
    content = pruning.smaller_file(stored, columns, limit)
    smaller = storing.restore(model_file.read(content), parts.encoding.functions()).to(parts.device)
    after = _figures(smaller, content, dev)
    model_file.write(path, content)
    return {"before": before, "after": after}


def size_in_bytes(size: object) -> int:
    """A number of bytes, or a string such as "3MB" or "500 KiB"."""
    if isinstance(size, Real) and not isinstance(size, bool) and 1 <= float(size) < 1e18:
        return int(float(size))
    if isinstance(size, str) and (match := _SIZE.fullmatch(size.strip().lower())):
        return int(float(match[1]) * _UNITS[match[2] or ""])
    raise ValueError(f"the size must be a number of bytes, or be written like 3MB, 1.5MB or 500kB, got {quote(size)}")


def _without_zeros(parts: Parts, metadata: Json) -> tuple[StoredModel, list[str]]:
    """The stored model, and its `columns` as `pruning` takes them."""
    stored = storing.store(parts, metadata)
    encoding = stored.description.encoding
    count = 1 if "width" in encoding else len(encoding.get("num_pairs", ()))
    linears = [name for name, module in parts.model.named_modules() if isinstance(module, SparseLinear)]
    columns = [f"model.{name}" for name in linears[:count]]
    return pruning.without_zeros(stored, columns), columns


def _figures(parts: Parts, content: bytes, dev: Sequence[Example] | None) -> dict[str, Any]:
    figures: dict[str, Any] = {"bytes": len(content), "nonzero_weights": inspection.sizes(parts)["nonzero_weights"]}
    if dev is not None:
        with naming_data(DEV_DATA):
            scores = evaluate(parts, prepare_all(parts, dev))
        figures |= {name: value for name, value in scores.items() if isinstance(value, float)}
    return figures
