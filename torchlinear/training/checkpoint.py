"""Checkpoints: nested state in one safetensors file, with all that is not a tensor as JSON in its header.

Loading one runs no code. In the JSON a list is itself, and anything else that nests is an object with one key:
{"tensor": name}, {"tuple": [...]}, {"dict": [[key, value], ...]} or {"counter": [[key, count], ...]}.
"""

import json
import os
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from torchlinear.text.files import replacing

FORMAT = 2


def save_checkpoint(path: Path, state: Mapping[str, Any]) -> None:
    """Write `state` to `path` by rename."""
    tensors: dict[str, Tensor] = {}
    description = json.dumps(_encode(state, "state", tensors))
    with replacing(path) as draft:
        draft.touch()
        mode = draft.stat().st_mode
        try:
            save_file(_separate(tensors), draft, {"torchlinear_checkpoint": str(FORMAT), "state": description})
        except SafetensorError as error:
            # safetensors gives the system's error, such as a full disk, only as text.
            if number := re.search(r"os error (\d+)", str(error)):
                raise OSError(int(number[1]), os.strerror(int(number[1]))) from error
            raise
        draft.chmod(mode)  # safetensors lets only the owner read


def _separate(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """safetensors refuses tensors that share memory, as tied weights do, so all but the first of them are copied."""
    separate, storages = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        separate[name] = tensor.clone() if storage in storages else tensor
        storages.add(storage)
    return separate


def load_checkpoint(path: Path) -> dict[str, Any]:
    """Read what `save_checkpoint` wrote, onto the CPU."""
    try:
        with safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            version = int(metadata["torchlinear_checkpoint"])
            if version in (1, FORMAT):
                state: dict[str, Any] = _decode(json.loads(metadata["state"]), file)
                return state if version == FORMAT else _from_format_1(state)
    except (SafetensorError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise ValueError(
            f"{path} is damaged or is not a checkpoint ({error}); train without resuming to start again"
        ) from error
    raise ValueError(
        f"{path} has checkpoint format {version}, and this torchlinear reads formats 1 to {FORMAT}; "
        "resume with the version that wrote it"
    )


def _from_format_1(state: dict[str, Any]) -> dict[str, Any]:
    """Format 1 has a row of history for each iteration, no accumulation, and no record of the dev data."""
    run, solver = state["run"], state["identity"]["solver"]
    run["iterations"], run["best_row"] = (
        len(run["history"]),
        run["best_iteration"] - 1 if run["best_iteration"] else None,
    )
    if "optimizer" in solver:
        solver["accumulate"] = 1
    return {**state, "dev": None, "format": 1}


def check_storable(state: Mapping[str, Any]) -> None:
    """Raise now the `TypeError` that saving `state` would raise."""
    _encode(state, "state", {})


def _encode(value: Any, place: str, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Tensor) and not (value.is_complex() or value.is_quantized):
        name = place if place not in tensors else f"{place}#{len(tensors)}"
        tensors[name] = value.to_dense()
        return {"tensor": name}
    if isinstance(value, Mapping):
        items = [
            [_encode(key, place, tensors), _encode(part, f"{place}/{key}", tensors)] for key, part in value.items()
        ]
        return {"counter" if isinstance(value, Counter) else "dict": items}
    if isinstance(value, list | tuple):
        parts = [_encode(part, f"{place}/{index}", tensors) for index, part in enumerate(value)]
        return parts if isinstance(value, list) else {"tuple": parts}
    raise TypeError(
        f"a checkpoint holds only real tensors, numbers and strings, but {place} is a {type(value).__name__}; "
        "pass checkpoint_every=None to train without checkpoints"
    )


def _decode(value: Any, file: Any) -> Any:
    if isinstance(value, list):
        return [_decode(part, file) for part in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "tensor":
        # A view of the file would keep it mapped, and Windows cannot replace a file that is mapped.
        return file.get_tensor(content).clone()
    parts = _decode(content, file)
    if kind == "tuple":
        return tuple(parts)
    return Counter(dict(parts)) if kind == "counter" else dict(parts)


class ChangedError(ValueError):
    """The data or the options are not those of the checkpoint."""


def check_unchanged(saved: Mapping[str, Any], present: Mapping[str, Any]) -> None:
    """Raise a `ChangedError` that names the differences between two descriptions of a run, if there are any."""
    if changes := _differences(saved, present):
        raise ChangedError("; ".join(changes[:6]) + (f"; and {len(changes) - 6} more" if len(changes) > 6 else ""))


def _differences(saved: Any, present: Any, name: str = "") -> list[str]:
    """Say, entry by entry, how two JSON descriptions of a run differ."""
    if isinstance(saved, dict) and isinstance(present, dict):
        return [
            difference
            for key in {**saved, **present}
            for difference in _differences(saved.get(key), present.get(key), f"{name}.{key}" if name else key)
        ]
    if json.dumps(saved) == json.dumps(present) or saved == present:
        return []
    before, after = repr(saved), repr(present)
    return [f"{name} was {before} and is now {after}" if len(before + after) < 120 else f"{name} has changed"]
