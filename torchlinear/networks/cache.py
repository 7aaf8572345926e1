"""Vectors that an encoder has computed, kept on disk between runs: an SQLite file for each encoder, a row a sequence.

A sequence is found by a hash of its pieces, so it is found again in any corpus, split or order.
"""

import os
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

_WAIT_SECONDS = 600  # for another process that is writing


class VectorCache:
    """The vectors in `folder` of the encoder with this `fingerprint`. Processes may share it, and may be killed."""

    def __init__(self, folder: str | os.PathLike[str], fingerprint: str) -> None:
        os.makedirs(folder, exist_ok=True)
        self.path = Path(folder, f"vectors-{fingerprint}.sqlite")
        with self._transaction() as database:
            database.execute("PRAGMA page_size = 65536")
            database.execute("CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, numbers BLOB NOT NULL)")

    def read(self, keys: Iterable[bytes]) -> Iterator[NDArray[np.float32] | None]:
        """The numbers that are kept under each key, or None."""
        with self._transaction() as database:
            for key in keys:
                row = database.execute("SELECT numbers FROM vectors WHERE key = ?", [key]).fetchone()
                yield None if row is None else np.frombuffer(row[0], "<f4")

    def write(self, entries: Iterable[tuple[bytes, NDArray[np.float32]]]) -> None:
        """Keep all these arrays, each under its key, or none of them."""
        rows = ((key, numbers.astype("<f4", copy=False).tobytes()) for key, numbers in entries)
        with self._transaction() as database:
            database.executemany("INSERT OR REPLACE INTO vectors VALUES (?, ?)", rows)

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self.path, timeout=_WAIT_SECONDS)) as database, database:
                yield database
        except sqlite3.Error as error:
            raise OSError(f"cannot use {self.path}: {error}; delete it, or choose another cache_dir") from error
