"""From an argument to a corpus: a file, standard input, or a corpus by name."""

import difflib
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchlinear.text.datasets import loading
from torchlinear.text.datasets.catalogue import CORPORA
from torchlinear.text.errors import quote
from torchlinear.text.examples import Example
from torchlinear.text.files import check_writable
from torchlinear.text.readers import Corpus, Schema, read
from torchlinear.text.readers.corpus import cell_text
from torchlinear.text.readers.lines import Source, TextFile

if TYPE_CHECKING:
    from torchlinear.pipeline.classifier import Classifier
    from torchlinear.pipeline.tagger import Tagger

_COLUMN_OPTIONS = ("word_column", "label_column", "feature_columns", "text_columns")
_KIND_NAMES = {"text": "text", "categorical": "categories", "numeric": "numbers"}


class _NamedCorpus(Corpus):
    """A corpus that has a parser of its own, and so no lines to write back."""

    def __init__(self, dataset: loading.Dataset) -> None:
        self.file = TextFile(f"{dataset.name}:{dataset.split}")
        self.sequences = isinstance(dataset.labels[0], list)
        words = isinstance(dataset.inputs[0][0] if self.sequences else dataset.inputs[0], str)
        if self.sequences:
            self.schema = Schema("conll", 2, (0,), 1) if words else Schema("jsonl")
        else:
            self.schema = Schema("label-first" if words else "csv")
        self._dataset = dataset

    def records(self) -> Iterator[Example]:
        pairs = zip(self._dataset.inputs, self._dataset.labels)
        return (Example(value, label, number, file=self.file.name) for number, (value, label) in enumerate(pairs, 1))

    def annotate(self, record: Example, columns: Sequence[Sequence[Any]], names: Sequence[str]) -> str:
        values, gold = (record.input, record.label) if self.sequences else ([record.input], [record.label])
        rows = zip((value if isinstance(value, str) else "_" for value in values), gold, *columns)
        return "".join("\t".join(map(cell_text, row)) + "\n" for row in rows) + "\n" * self.sequences


class DocumentCorpus(Corpus):
    """Annotated documents. A model that learnt from them reads other files as one of words and labels does."""

    sequences = True
    schema = Schema("conll", 2, (0,), 1)

    def __init__(self, source: Source, encoding: str | None) -> None:
        self.file = TextFile(source, encoding=encoding)

    def records(self) -> Iterator[Example]:
        from torchlinear.text.documents.reading import annotated_documents

        return map(Example, annotated_documents(self.file.source, self.file.encoding))


def are_documents(source: Source, options: Mapping[str, Any]) -> bool:
    """Whether these options of `read` name annotated documents, or name no other format or column and the files are."""
    from torchlinear.text.documents.reading import DOCUMENT_FORMATS, holds_documents

    if options.get("format") in DOCUMENT_FORMATS:
        return True
    is_open = options.get("format") in (None, "jsonl") and not any(options.get(name) for name in _COLUMN_OPTIONS)
    return is_open and holds_documents(source, options.get("encoding"))


def _open_file(source: Source, options: Mapping[str, Any]) -> Corpus:
    if not are_documents(source, options):
        return read(source, **options)
    corpus, labelled = DocumentCorpus(source, options.get("encoding")), options.get("labelled", True)
    if labelled and options.get("sequences") is not False:
        return corpus
    is_file = isinstance(source, str) and os.path.isfile(source) and options.get("format") in (None, "jsonl")
    if is_file and (not labelled or options.get("like") is not None):
        return read(source, **options)  # `tag` takes the lines of brat's text, and a classifier its own keys.
    raise corpus.file.error(0, "this holds annotated documents, for a tagger's `train`, `evaluate` and `annotate`")


def check_new_file(path: Path, content: str, flag: str, inputs: Iterable[str | Path | None]) -> None:
    """Refuse now a file that could not be written after the work, or that would replace an input."""
    check_writable(path)
    if any(name and path.exists() and os.path.exists(name) and path.samefile(name) for name in inputs):
        raise ValueError(f"{path} is one of the inputs, and {content} would replace it; choose another {flag}")


def check_new_model(output: Path, inputs: Iterable[str | Path | None]) -> None:
    """The same for a model, which may replace only another model."""
    from torchlinear.store.opening import is_model

    check_new_file(output, "the model", "-o", inputs)
    if output.exists() and output.stat().st_size and not is_model(output):
        raise ValueError(f"{output} exists and is not a model, and the model would replace it; choose another -o")


def source_of(argument: str) -> Source:
    """Standard input for "-", else the path."""
    return sys.stdin.buffer if argument == "-" else argument  # type: ignore[return-value]


def open_corpus(argument: str | Source, split: str, **options: Any) -> Corpus:
    """Open a file, or else the corpus NAME or NAME:SPLIT. `split` is the default one; `options` are those of `read`."""
    if not isinstance(argument, str):
        return _open_file(argument, options)
    name, _, asked = argument.partition(":")
    if argument == "-" or (os.path.exists(argument) and not (name in CORPORA and os.path.isdir(argument))):
        return _open_file(source_of(argument), options)
    if name not in CORPORA:
        close = difflib.get_close_matches(name, CORPORA, 1, 0.7) or [known for known in CORPORA if name in known][:1]
        hint = f" (did you mean {close[0]}?)" if close else ""
        raise FileNotFoundError(f"{argument}: no such file, and no corpus has that name{hint}")
    split = asked or split
    if CORPORA[name].parse is None and split != "all":
        return loading.open_columns(name, split, **options)
    like: Schema | None = options.get("like")
    label, features = options.get("label_column"), options.get("feature_columns")
    if name == "trec-qc" and label is None and (known := options.get("known_labels")):
        label = "fine" if any(":" in known_label for known_label in known) else "coarse"
    if like is not None and like.inputs and CORPORA[name].parse is None:
        label, features = like.label if label is None else label, like.inputs[1:] if features is None else features
    corpus = _NamedCorpus(loading.load(name, split, label_column=label, feature_columns=features))
    if options.get("sequences") not in (None, corpus.sequences):
        raise ValueError(f"{name} holds {'sentences' if corpus.sequences else 'separate examples'}, unlike the model")
    return corpus


def reading_options(model: "Tagger | Classifier") -> dict[str, Any]:
    """The options of `read` that make a file fit a trained model."""
    from torchlinear.text.features import Dicts, WordNgrams

    sequences, featurizer = model.options.sequences, model.parts.featurizer
    like = Schema.from_metadata(model.metadata)
    sources = [] if featurizer is None else featurizer.sources
    if like is None:  # Trained from Python, or imported: its features tell what it takes.
        if any(isinstance(source, Dicts) for source in sources):
            like = Schema("crfsuite" if sequences else "csv")
        elif len(sources) == 1 and isinstance(sources[0], WordNgrams) and sources[0].column == 0:
            like = Schema("text")
    if like is not None and any(isinstance(source, Dicts) and not source.normalize for source in sources):
        like = replace(like, normalize=False)
    return {"like": like, "sequences": sequences, "known_labels": list(map(str, model.labels))}


def describe(schema: Schema) -> str:
    """The format and the role of each column, in words."""

    def listed(columns: Sequence[int]) -> str:
        shown = [quote(schema.names[column]) if schema.names else str(column) for column in columns[:8]]
        more = f" and {len(columns) - 8} more" if columns[8:] else ""
        return f"{'' if schema.names else 'columns ' if columns[1:] else 'column '}{', '.join(shown)}{more}"

    roles: dict[str, list[int]] = {}
    for place, column in enumerate(schema.inputs):
        role = _KIND_NAMES.get(schema.kinds[place], "inputs") if schema.kinds else "features" if place else "words"
        roles.setdefault(role, []).append(column)
    if schema.sentence is not None:
        roles["sentence numbers"] = [schema.sentence]
    if schema.label is not None:
        roles["layers of labels" if schema.layers else "labels"] = list(schema.labels)
    parts = "; ".join(f"{role} in {listed(columns)}" for role, columns in roles.items())
    return f"{schema.format}: {parts}" if parts else schema.format


def examples_of(corpus: Corpus) -> Iterator[Example]:
    """The examples that hold data. A corpus without any is an error."""
    empty = True
    for record in corpus.records():
        if record.input is not None:
            empty = False
            yield record
    if empty:
        raise ValueError(f"{corpus.file.name} is empty: it holds no sentence or example")
