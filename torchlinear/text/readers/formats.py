"""Opening a file with the reader for its format."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial

from torchlinear.text.readers.attributes import CrfsuiteCorpus, SvmlightCorpus
from torchlinear.text.readers.columns import ColumnCorpus
from torchlinear.text.readers.corpus import Column, Corpus, Request, Schema
from torchlinear.text.readers.guessing import guess_format
from torchlinear.text.readers.json_lines import JsonCorpus
from torchlinear.text.readers.lines import Source, TextFile
from torchlinear.text.readers.lists import ListsCorpus
from torchlinear.text.readers.plain import LabelFirstCorpus, LinesCorpus, TextCorpus
from torchlinear.text.readers.tables import TableCorpus
from torchlinear.text.readers.word_tags import WordTagCorpus

__all__ = ["FORMATS", "guess_format", "read"]

_READERS: dict[str, Callable[[TextFile, Request], Corpus]] = {
    "conll": ColumnCorpus,
    "conllu": partial(ColumnCorpus, conllu=True),
    "crfsuite": CrfsuiteCorpus,
    "word/tag": WordTagCorpus,
    "lists": ListsCorpus,
    "lines": LinesCorpus,
    "jsonl": JsonCorpus,
    "text": TextCorpus,
    "csv": TableCorpus,
    "tsv": TableCorpus,
    "svmlight": SvmlightCorpus,
    "label-first": LabelFirstCorpus,
}
FORMATS = tuple(_READERS)


def read(
    source: Source | TextFile,
    *,
    format: str | None = None,
    encoding: str | None = None,
    word_column: Column | None = None,
    label_column: Column | None = None,
    sentence_column: Column | None = None,
    feature_columns: Sequence[Column] | None = None,
    text_columns: Sequence[Column] = (),
    categorical_columns: Sequence[Column] = (),
    header: bool | None = None,
    decimal: str | None = None,
    tokenize: bool | str = False,
    labelled: bool = True,
    sequences: bool | None = None,
    like: Schema | None = None,
    known_labels: Collection[str] = (),
) -> Corpus:
    """Open a file of sentences or examples. What is left as None is told from the file.

    A column is a number from 0, a name from the header, a CoNLL-U name such as "xpos" or "misc.name", or a JSON key.
    A guess that might be wrong is reported as a `ReadingNotice` warning; an ambiguous file raises `ValueError`.

    Args:
        source: a path, or a binary stream; gzipped or not.
        format: conll, conllu, crfsuite, word/tag, lists, lines, jsonl, text, csv, tsv, svmlight or label-first.
        encoding: a codec's name.
        word_column: the words of a sentence; by default the first column, or FORM.
        label_column: the gold labels; by default the last column, or UPOS, or one named "label". Several columns
            of tokens, such as "upos,feats", give labels such as NOUN|Case=Nom.
        sentence_column: the column in which a new value starts a sentence; by default one named like "sentence_id".
        feature_columns: the further inputs; by default those between word and label, none in CoNLL-U, all in a table.
        text_columns: columns of a table to read as text, whatever they seem to be.
        categorical_columns: columns of a table to read as categories, whatever they seem to be.
        header: whether the first row names the columns.
        decimal: "." or ",", the decimal mark of a table's numbers.
        tokenize: whether punctuation in plain text is set apart from the words; or the name of a tagger's tokenizer.
        labelled: False to read inputs only, from a file that need have no labels.
        sequences: True if sentences are expected, False if examples are.
        like: the schema of a training file, whose columns are looked for in this one and whose options are kept.
        known_labels: the labels of a model, which help to tell whether the file has any.
    """
    if format is not None and format not in _READERS:
        raise ValueError(f"unknown format {format!r}; choose from {', '.join(FORMATS)}")
    if decimal not in (None, ".", ","):
        raise ValueError(f"the decimal mark must be '.' or ',', got {decimal!r}")
    if any(isinstance(columns, str) for columns in (feature_columns, text_columns, categorical_columns)):
        raise TypeError("feature_columns, text_columns and categorical_columns take a list of columns, not a string")
    file = source if isinstance(source, TextFile) else _open_like(source, encoding, like or Schema(""))
    request = Request(
        word_column=word_column,
        label_column=label_column,
        sentence_column=sentence_column,
        feature_columns=feature_columns,
        text_columns=text_columns,
        categorical_columns=categorical_columns,
        header=header,
        decimal=decimal,
        tokenize=tokenize,
        labelled=labelled,
        sequences=sequences,
        like=like,
        known_labels=frozenset(known_labels),
    )
    file.head(wait=labelled)  # A missing or binary file is reported now, not at the first use.
    corpus = _READERS[format or guess_format(file, request)](file, request)
    found = corpus.schema.format
    if sequences is not None and corpus.sequences != sequences:
        held, wanted = ("sentences", "a classifier") if corpus.sequences else ("separate examples", "a tagger")
        raise file.error(0, f"this is read as {found}, which holds {held}, but the model is {wanted}; see --format")
    if found not in ("csv", "jsonl") and (text_columns or categorical_columns):
        raise file.error(0, f"this is read as {found}, which has no text or categorical columns; see --format")
    if found not in ("conll", "conllu", "csv", "jsonl", "lists") and {word_column, label_column} != {None}:
        raise file.error(0, f"this is read as {found}, which has no columns to choose from; see --format")
    if word_column is not None and not corpus.sequences:
        raise file.error(0, "this is read as a table of examples, which has no word column; see --format")
    if sentence_column is not None and corpus.schema.inputs and corpus.schema.sentence is None:
        raise file.error(0, f"this is read as {found}, which has no column of sentence numbers; see --format")
    corpus.schema = replace(
        corpus.schema, encoding=file.encoding, decimal=decimal or corpus.schema.decimal, header=header
    )
    return corpus


def _open_like(source: Source, encoding: str | None, like: Schema) -> TextFile:
    """Open a file as the training file was, unless it shows itself to be Unicode."""
    legacy = None if like.encoding is None or like.encoding.lower().startswith("utf") else like.encoding
    return TextFile(source, encoding=encoding, legacy=legacy, normalize=like.normalize is not False)
