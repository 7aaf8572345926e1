"""Writing a file so that a reader, or a crash, sees the old content or the new and never a part."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Give the name of a draft beside `path` to write, and rename the draft to `path` once it is whole and on disk.

    After any failure the draft is gone and `path` is as it was. An `OSError` names `path`, not the draft.
    """
    with _draft(path) as (draft, target):
        yield draft
        with open(draft, "rb+") as file:
            os.fsync(file.fileno())
        os.replace(draft, target)


def check_writable(path: str | os.PathLike[str]) -> None:
    """Raise now the `OSError` that `replacing(path)` would raise for a missing folder or permission."""
    with _draft(path) as (draft, _):
        draft.write_bytes(b"\0")


@contextmanager
def naming(path: str | os.PathLike[str]) -> Iterator[None]:
    """Make an `OSError` name this path."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error


@contextmanager
def _draft(path: str | os.PathLike[str]) -> Iterator[tuple[Path, Path]]:
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        # A rename would put a plain file in the place of a device or a pipe.
        kind = IsADirectoryError if target.is_dir() else OSError
        raise kind(f"cannot write {os.fspath(path)}: it exists and is not a regular file; choose another name")
    draft = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.draft")
    try:
        with naming(path):
            yield draft, target
    finally:
        if os.path.lexists(draft):
            draft.unlink()
