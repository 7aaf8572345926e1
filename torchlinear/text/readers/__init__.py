"""Readers for corpora and tables, as people save them. They stream, and import no torch."""

from torchlinear.text.errors import ReadingNotice
from torchlinear.text.readers.corpus import Corpus, Schema
from torchlinear.text.readers.formats import read
from torchlinear.text.readers.lines import read_lines

__all__ = ["Corpus", "ReadingNotice", "Schema", "read", "read_lines"]
