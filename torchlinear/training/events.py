"""TensorBoard's event file, written in the calling thread.

`SummaryWriter` writes from a thread of its own, where a full disk becomes a traceback that nobody can catch. So events
go through the `RecordWriter` beneath it.
"""

import io
import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from torchlinear.training.appending import append

NAME = "events.out.tfevents.{}.torchlinear"


class EventFile:
    """A new event file in `folder`."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / NAME.format(f"{time.time():.6f}.{os.getpid()}")
        self._write(Event(wall_time=time.time(), file_version="brain.Event:2"))

    def add(self, step: int, values: Iterable[Any]) -> None:
        """Append some `Summary.Value` messages."""
        self._write(Event(wall_time=time.time(), step=step, summary=Summary(value=values)))

    def _write(self, event: Any) -> None:
        record = io.BytesIO()
        RecordWriter(record).write(event.SerializeToString())
        append(self.path, record.getvalue())
