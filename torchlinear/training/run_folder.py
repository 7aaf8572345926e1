"""A run's folder: its options, versions, metrics, result and TensorBoard events."""

import json
import math
import os
import platform
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import nn

import torchlinear
from torchlinear.text.files import check_writable, replacing
from torchlinear.training.appending import append
from torchlinear.training.result import Result
from torchlinear.training.scoring import LabelNames

CHECKPOINT = "checkpoint.safetensors"


def make_folder(run_dir: str | os.PathLike[str], name: str) -> Path:
    """Create the folder and check that it can be written. For "auto" it is a new one, runs/<date>-<time>-<name>."""
    try:
        if run_dir != "auto":
            path = Path(run_dir)
            path.mkdir(parents=True, exist_ok=True)
        else:
            path = _new_folder(Path("runs"), f"{time.strftime('%Y%m%d-%H%M%S')}-{name}")
        check_writable(path / CHECKPOINT)
    except OSError as error:
        place = "runs" if run_dir == "auto" else os.fspath(run_dir)
        raise type(error)(
            f"cannot write the run folder {place}: {error.strerror or error}; choose another run_dir"
        ) from error
    return path


def _new_folder(parent: Path, name: str) -> Path:
    parent.mkdir(exist_ok=True)
    numbers = count(2)
    path = parent / name
    while True:
        try:
            path.mkdir()
            return path
        except FileExistsError:
            path = parent / f"{name}-{next(numbers)}"


class RunFolder:
    """Writes one run's files. A run that starts from nothing replaces the logs of an earlier one in its folder."""

    def __init__(
        self,
        path: Path,
        options: Mapping[str, Any],
        history: Sequence[Mapping[str, float]],
        model: nn.Module,
        label_names: LabelNames | None,
    ) -> None:
        from torchlinear.training import events
        from torchlinear.training.board import Board

        self.path = path
        # A run that was killed while saving leaves our draft, and safetensors' own.
        stale = [path / "result.json", *path.glob(f".{CHECKPOINT}.*.draft"), *path.glob(".tmp??????")]
        for file in stale if history else [*stale, *path.glob(events.NAME.format("*"))]:
            file.unlink(missing_ok=True)
        self._write("options.json", options)
        self._write("versions.json", _versions())
        self._write_history(history)
        self.board = Board(path, options, model, label_names)

    def log(self, row: Mapping[str, float], *, complete: bool) -> None:
        """Record a row of the history, which is for a `complete` iteration or for a part of one."""
        append(self.path / "metrics.jsonl", _lines([row]))
        self.board.log(row, complete=complete)

    def amend(self, history: Sequence[Mapping[str, float]]) -> None:
        """Record the dev scores that have been added to the last row."""
        self._write_history(history)
        kept = ("iteration", "step", "dev_")
        self.board.log({name: value for name, value in history[-1].items() if name.startswith(kept)}, complete=True)

    def _write_history(self, history: Sequence[Mapping[str, float]]) -> None:
        with replacing(self.path / "metrics.jsonl") as draft:
            draft.write_bytes(_lines(history))

    def finish(self, result: Result) -> None:
        """Record how the run ended."""
        summary = {name: value for name, value in vars(result).items() if name not in ("history", "run_dir")}
        self._write("result.json", summary)
        self.board.finish(result)

    def _write(self, name: str, content: Mapping[str, Any]) -> None:
        with replacing(self.path / name) as draft:
            draft.write_bytes(json.dumps(_finite(content), indent=2).encode() + b"\n")


def _lines(rows: Iterable[Mapping[str, float]]) -> bytes:
    return "".join(json.dumps(_finite(row)) + "\n" for row in rows).encode()


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, Mapping):
        return {name: _finite(part) for name, part in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _versions() -> dict[str, Any]:
    loaded = [name for name in ("torch", "numpy", "numba", "triton", "transformers") if name in sys.modules]
    return {
        "torchlinear": torchlinear.__version__,
        "python": platform.python_version(),
        **{name: str(getattr(sys.modules[name], "__version__", "")) for name in loaded},
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "threads": torch.get_num_threads(),
    }
