"""Leaving weights out of a stored model: those that are 0 or, to reach a size, those that matter least.

A attributes, O outputs, P pairs. `columns` are the prefixes of the arrays of each `SparseLinear` that weighs named
features: first that of the plain attributes, then that of the paired ones if there are any.
"""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from torchlinear.store import model_file
from torchlinear.store.description import ENCODING, StoredModel
from torchlinear.text.features.storage import strings_to_arrays
from torchlinear.text.features.strings import Strings, offsets_of

_NAMES = (f"{ENCODING}.features.attributes", f"{ENCODING}.features.paired_attributes")
# A weight counts for more if its attribute is frequent, and attributes are numbered by falling frequency.
_RANK_EXPONENT = -0.4
_LEAST_ROUNDED = 1 << 10  # Smaller arrays, such as intercepts and most transitions, keep their precision.
_NEAR_ENOUGH = 0.98


def without_zeros(model: StoredModel, columns: Sequence[str]) -> StoredModel:
    """The model without its weights of 0, and without the attributes that have no others. It predicts the same."""
    return _keeping(model, columns, [model.arrays[f"{column}.weight"] != 0 for column in columns])


def halved(model: StoredModel) -> StoredModel:
    """The model with the numbers of its large arrays rounded to bfloat16. Packing removes the bytes that become 0."""
    large = {name: array for name, array in model.arrays.items() if array.size >= _LEAST_ROUNDED}
    rounded = {name: _rounded(array) for name, array in large.items() if array.dtype in (np.float32, np.float64)}
    return StoredModel(model.description, model.arrays | rounded)


def smaller_file(model: StoredModel, columns: Sequence[str], max_size: int | None) -> bytes:
    """The file with the least loss that takes at most `max_size` bytes; with no size, that of the halved model."""
    if max_size is not None and len(content := _packed(model)) <= max_size:
        return content
    model = halved(model)
    content = _packed(model)
    if max_size is None or len(content) <= max_size:
        return content
    if not columns:
        raise ValueError(
            f"at half precision the model takes {len(content):,} bytes, more than {max_size:,}, and it has no weights "
            "of named features to prune; ask for a larger size"
        )
    return _pruned_file(model, columns, max_size, len(content))


def _pruned_file(model: StoredModel, columns: Sequence[str], max_size: int, whole_size: int) -> bytes:
    """Search for the most weights that fit. The size is nearly linear in their number, so few tries are needed."""
    importance = [_importance(model, number, column) for number, column in enumerate(columns)]
    joined = np.concatenate([each.ravel() for each in importance])
    order = np.argsort(-joined, kind="stable")[: np.count_nonzero(joined)]

    def file_of(count: int) -> bytes:
        kept = np.zeros(len(joined), bool)
        kept[order[:count]] = True
        flags = np.split(kept, np.cumsum([each.size for each in importance])[:-1])
        return _packed(_keeping(model, columns, [own.reshape(each.shape) for own, each in zip(flags, importance)]))

    fitting, too_many, too_large = 1, len(order), whole_size
    if len(best := file_of(fitting)) > max_size:
        raise ValueError(
            f"the model cannot be made to fit in {max_size:,} bytes: without the weights of its features it still "
            f"takes {len(best):,}; ask for a larger size"
        )
    while too_many - fitting > 1 and len(best) < _NEAR_ENOUGH * max_size:
        share = ((1 + _NEAR_ENOUGH) / 2 * max_size - len(best)) / (too_large - len(best))
        count = fitting + max(1, int(min(max(share, 0.05), 0.95) * (too_many - fitting)))
        if len(content := file_of(count)) <= max_size:
            fitting, best = count, content
        else:
            too_many, too_large = count, len(content)
    return best


def _packed(model: StoredModel) -> bytes:
    return model_file.to_bytes(model, max_plain=0)


def _rounded(array: NDArray[Any]) -> NDArray[Any]:
    with np.errstate(over="ignore"):
        rounded = ((array.astype(np.float32).view(np.uint32) + 0x8000) & 0xFFFF0000).view(np.float32)
    return np.where(np.isfinite(rounded), rounded, array)


def _importance(model: StoredModel, number: int, column: str) -> NDArray[Any]:
    """How much each weight of a column matters: [A,O] or [P]."""
    sizes: NDArray[Any] = np.abs(model.arrays[f"{column}.weight"], dtype=np.float64)
    if f"{_NAMES[number]}.text" in model.arrays:  # Hashed attributes are in no order.
        offsets = model.arrays.get(f"{column}.pair_offsets")
        ranks = np.arange(1.0, len(sizes) + 1 if offsets is None else len(offsets)) ** _RANK_EXPONENT
        sizes *= ranks[:, None] if offsets is None else ranks.repeat(np.diff(offsets))
    return sizes


def _keeping(model: StoredModel, columns: Sequence[str], flags: Sequence[NDArray[np.bool_]]) -> StoredModel:
    """The model with only the flagged weights of each column, and the names of only their attributes."""
    arrays, encoding = dict(model.arrays), dict(model.description.encoding)
    for number, (column, kept) in enumerate(zip(columns, flags)):
        if kept.all():
            continue
        weight, offsets, key = arrays[f"{column}.weight"], arrays.get(f"{column}.pair_offsets"), _NAMES[number]
        counts = kept.sum(1) if offsets is None else np.diff(offsets_of(kept)[offsets])
        used = np.arange(len(counts))
        if f"{key}.text" in arrays:
            used = np.flatnonzero(counts)
            arrays |= strings_to_arrays(Strings(arrays[f"{key}.text"], arrays[f"{key}.bounds"]).select(used), key)
        if offsets is None:
            arrays[f"{column}.weight"] = np.where(kept[used], weight[used], 0)
        else:
            arrays[f"{column}.weight"] = weight[kept]
            arrays[f"{column}.pair_outputs"] = arrays[f"{column}.pair_outputs"][kept]
            arrays[f"{column}.pair_offsets"] = offsets_of(counts[used]).astype(np.int32)
            encoding["num_pairs"] = list(encoding["num_pairs"])
            encoding["num_pairs"][number] = int(kept.sum())
    return StoredModel(msgspec.structs.replace(model.description, encoding=encoding), arrays)
