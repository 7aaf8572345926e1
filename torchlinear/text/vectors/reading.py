"""The text files of word2vec, GloVe and fastText: on each line a word and its D numbers.

The first line may instead give the number of words and D. A word may hold spaces, as some of GloVe's do.
"""

import os
from itertools import chain, takewhile

import numpy as np
from numpy.typing import NDArray

from torchlinear.text.errors import notify, quote
from torchlinear.text.readers.lines import TextFile

_FORM = "a file of vectors has on each line a word and its numbers, separated by spaces"
_BINARY_SUFFIXES = (".bin", ".bin.gz", ".kv", ".model", ".npy", ".npz", ".ftz", ".zip")
_TEXT_SUFFIXES = (".txt", ".vec", ".gz", ".tsv", ".csv")


def is_file(source: str) -> bool:
    """Whether `source` names a file of vectors, and not a pretrained model. A file that cannot serve is refused."""
    if os.path.isdir(source):
        return False
    if source.lower().endswith(_BINARY_SUFFIXES):
        raise ValueError(
            f"{source} is a binary file or an archive, and vectors are read from text; unpack it, or give fastText's "
            ".vec file, or write one with gensim's save_word2vec_format(binary=False)"
        )
    if source.lower().endswith(_TEXT_SUFFIXES):
        os.stat(source)
    return os.path.exists(source)


def read_vectors(source: str | os.PathLike[str]) -> tuple[list[str], NDArray[np.float32]]:
    """The V words of a file, and their vectors [V,D]."""
    file = TextFile(source)
    words: list[str] = []
    tables: list[NDArray[np.float32]] = []
    promised, width, before = None, 0, 0
    for block in file.blocks():
        lines = {before + at: line.replace("\t", " ").rstrip(" ") for at, line in enumerate(block, 1) if line.strip()}
        before += len(block)
        if lines and not width:
            number, fields = next((number, line.split()) for number, line in lines.items())
            if len(fields) == 2 and all(map(str.isdecimal, fields)):
                promised, width = map(int, fields)
                del lines[number]
            else:
                # A number with a decimal comma is to be refused, not taken for a part of the word.
                width = len(list(takewhile(_is_number, (field.replace(",", ".") for field in fields[:0:-1]))))
            if not width:
                raise file.error(number, f"expected a word and its vector, got {quote(' '.join(fields))}; {_FORM}")
        if lines:
            found, table = _parse(file, lines, width)
            words += found
            tables.append(table)
    if not words:
        raise file.error(0, f"it holds no vectors; {_FORM}")
    if promised not in (None, len(words)):
        notify(f"{file.name}: its first line promises {promised:,} vectors, and it holds {len(words):,}")
    return words, np.concatenate(tables)


def _parse(file: TextFile, lines: dict[int, str], width: int) -> tuple[list[str], NDArray[np.float32]]:
    """The words and the vectors of some lines, given by their numbers."""
    rows = [list(filter(None, line.split(" "))) if "  " in line else line.split(" ") for line in lines.values()]
    for number, fields in zip(lines, rows):
        # What follows the first part of a word that has spaces is not a number.
        if len(fields) <= width or (len(fields) > width + 1 and _is_number(fields[-width - 1])):
            raise file.error(number, f"expected a word and {width} numbers, got {len(fields) - 1}; {_FORM}")
    try:
        numbers = np.fromiter(map(float, chain.from_iterable(fields[-width:] for fields in rows)), np.float64)
    except ValueError:
        numbers = np.array([float(field) if _is_number(field) else np.nan for row in rows for field in row[-width:]])
    if len(bad := np.flatnonzero(~(np.abs(numbers) < 1e18))):  # Their squares must fit float32.
        row, column = divmod(int(bad[0]), width)
        raise file.error(list(lines)[row], f"{quote(rows[row][column - width])} is not a usable number; {_FORM}")
    return [" ".join(fields[:-width]).strip(" ") for fields in rows], numbers.astype(np.float32).reshape(-1, width)


def _is_number(field: str) -> bool:
    try:
        float(field)
    except ValueError:
        return False
    return True
