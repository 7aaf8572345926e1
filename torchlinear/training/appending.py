"""Adding to a log so that a full disk never leaves half a record."""

from pathlib import Path

from torchlinear.text.files import naming


def append(path: Path, data: bytes) -> None:
    """Add `data` to the end of a log. If only a part of it fits, the log is left as it was."""
    with naming(path), open(path, "ab", buffering=0) as file:
        size = file.tell()
        try:
            while data:
                data = data[file.write(data) :]
        except OSError:
            file.truncate(size)
            raise
