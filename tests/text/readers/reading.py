"""Reading a string as if it were a file."""

from pathlib import Path

from torchlinear.text.readers import read

FILES = Path(__file__).parent / "files"  # Made up, and model-labelled.


def corpus_of(text, name="data.txt", **options):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return read(name, **options)


def pairs_of(text, name="data.txt", **options):
    return list(corpus_of(text, name, **options))
