"""`torchlinear evaluate`: scores of a model on a corpus, or of a file that has gold and predicted columns."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from torchlinear.cli import options, sources, terminal
from torchlinear.cli.models import open_for_prediction
from torchlinear.cli.options import READING, option
from torchlinear.cli.terminal import percent
from torchlinear.text.errors import quote
from torchlinear.text.examples import Example
from torchlinear.text.readers import Corpus, Schema, joined, read
from torchlinear.text.readers.corpus import LABEL_NAMES, Request, fold_name
from torchlinear.text.readers.formats import guess_format
from torchlinear.text.readers.lines import TextFile

if TYPE_CHECKING:
    from torchlinear.pipeline.classifier import Classifier
    from torchlinear.pipeline.tagger import Tagger
    from torchlinear.text.metrics import Report, Scores

CONFUSIONS_SHOWN = 10
_SENTENCES_LOOKED_AT = 500

Wrong = list[tuple[Example, Any]]  # Examples, each with the wrong answer that it got.


def evaluate(
    first: Annotated[
        str,
        typer.Argument(
            metavar="MODEL", help="A model; or, alone, a file of gold and predicted columns.", show_default=False
        ),
    ],
    test: Annotated[
        str | None,
        typer.Argument(metavar="[TEST]", help="A file, a brat folder or a named corpus.", show_default=False),
    ] = None,
    strict: Annotated[bool, option("--strict", help="Drop spans that break the scheme; conlleval keeps them.")] = False,
    scheme: Annotated[
        str,
        option("--scheme", metavar="NAME", help="bio, bioes, iob1 or another; or none. Default: detected."),
    ] = "auto",
    page: Annotated[
        Path | None, option("--report", metavar="FILE", help="Write an HTML page with the mistakes in their context.")
    ] = None,
    as_json: options.Json = False,
    device: options.Device = "cpu",
    format: options.Format = None,
    encoding: options.Encoding = None,
    word_column: options.WordColumn = None,
    label_column: options.LabelColumn = None,
    predicted_column: Annotated[
        str | None,
        option(
            "--predicted-column",
            panel=READING,
            metavar="C",
            help="With no model: the predicted labels. Default: the last, with the gold ones before it.",
        ),
    ] = None,
    sentence_column: options.SentenceColumn = None,
    feature_columns: options.FeatureColumns = None,
    header: options.Header = None,
    decimal: options.Decimal = None,
) -> None:
    """Score a model, with a report for each label and the main confusions. Columns default to those of training."""
    wrong: Wrong | None = None
    if page is not None:
        sources.check_new_file(page, "the report", "--report", [first, test])
        wrong = []
    if test is None:
        if sources.are_documents(sources.source_of(first), {"format": format, "label_column": label_column}):
            raise ValueError(f"{first} holds annotated documents; name the model to score before it")
        file = TextFile(sources.source_of(first), encoding=encoding)
        layout = {"header": header, "sentence_column": sentence_column}
        corpus = _open_scored(file, format, label_column, predicted_column, layout)
        report = _score_columns(corpus, _scheme(corpus, scheme), strict, wrong)
        wrong = wrong and _with_words(corpus, wrong, layout)
    else:
        if predicted_column is not None:
            raise ValueError("--predicted-column is for a file that is scored without a model; leave one of them out")
        model = open_for_prediction(first, device)
        corpus = sources.open_corpus(
            test,
            "test",
            format=format,
            encoding=encoding,
            word_column=word_column,
            label_column=label_column,
            sentence_column=sentence_column,
            feature_columns=options.split_columns(feature_columns),
            header=header,
            decimal=decimal,
            **sources.reading_options(model),
        )
        report = _score_model(model, corpus, _scheme(corpus, scheme), strict, wrong)
    if page is not None:
        _write_page(page, f"{Path(first).name} on {Path(test).name}" if test else Path(first).name, report, wrong or [])
    if as_json:
        terminal.write(terminal.json_line(report.as_dict(details=True) | report.macro()))
    else:
        _show(report, "tokens" if corpus.sequences else "examples")


def _write_page(path: Path, title: str, report: "Report", wrong: Wrong) -> None:
    from torchlinear.text.documents.mistakes import mistakes_of
    from torchlinear.text.documents.report import report_page
    from torchlinear.text.documents.writing import text_file

    with text_file(path) as file:
        file.write(report_page(title, report, mistakes_of(wrong, report)))


def _scheme(corpus: Corpus, flag: str) -> str | None:
    has_parts = corpus.schema.joined and not corpus.schema.layers
    return flag if corpus.sequences and flag != "none" and not has_parts else None


def _with_named_parts(report: "Report", schema: Schema) -> "Report":
    if schema.joined is None or schema.layers:
        return report
    from torchlinear.text.labels.parts import with_part_scores

    return with_part_scores(report, [schema.names[at] if schema.names else f"column {at}" for at in schema.joined])


def _score_model(
    model: "Tagger | Classifier", corpus: Corpus, scheme: str | None, strict: bool, wrong: Wrong | None
) -> "Report":
    from torchlinear.runtime.prediction import prepare_all, score

    chunks = prepare_all(model.parts, sources.examples_of(corpus))
    report = score(model.parts, chunks, scheme=scheme, strict=strict, layers=bool(corpus.schema.layers), wrong=wrong)
    report = _with_named_parts(report, corpus.schema)
    known = set(map(str, model.labels))
    strange = Counter({label: scores.gold for label, scores in report.by_label.items() if label not in known})
    if strange.total() > report.tokens / 20 and not (report.of_characters or report.of_layers):
        terminal.note(
            f"{corpus.file.name}: {strange.total():,} of {report.tokens:,} gold labels are not among the model's, "
            f"such as {quote(strange.most_common(1)[0][0])}; is the label column right?"
        )
    return report


def _open_scored(
    file: TextFile, format: str | None, gold: str | int | None, predicted: str | int | None, shared: dict[str, Any]
) -> Corpus:
    """Open a file with its gold column as the only input, and its predicted column as the label."""
    if file.repeatable:
        with open(file.name, "rb") as stream:
            if stream.read(9)[8:] == b"{" and stream.read(1) == b'"':
                raise ValueError(f"{file.name} is a model; name the test data after it")
    format = format or guess_format(file, Request(sentence_column=shared["sentence_column"]))
    if format not in ("conll", "conllu", "csv", "tsv", "jsonl", "lists"):
        raise ValueError(f"{file.name} is read as {format}, which has no gold and predicted columns; see --format")
    shared = shared | {"format": format}
    probe = read(file, labelled=False, word_column=0 if format.startswith("conll") else None, **shared)
    names = [fold_name(name) for name in probe.schema.names]
    if probe.schema.format == "conllu" and probe.schema.width == 10 and predicted is None:
        raise ValueError(f"{file.name} has no column of predictions after CoNLL-U's ten; give --predicted-column")
    if probe.schema.width == 1:
        raise ValueError(f"{file.name} has one column, but gold and predicted labels need two")
    if gold is None:
        gold = "upos" if probe.schema.format == "conllu" else next((n for n in names if n in LABEL_NAMES), -2)
    if predicted is None:
        predicted = "predicted" if "predicted" in names else -1
    if format.startswith("conll") and "," in str(gold) and fold_name(str(gold)) not in names:
        word, *rest = options.split_columns(str(gold)) or [str(gold)]
        corpus = read(file, word_column=word, feature_columns=rest, label_column=predicted, **shared)
        return _JoinedGold(corpus, read(file, labelled=False, word_column=0, label_column=gold, **shared).schema)
    if probe.sequences:
        return read(file, word_column=gold, feature_columns=(), label_column=predicted, **shared)
    return read(file, feature_columns=[gold], text_columns=[gold], label_column=predicted, **shared)


class _JoinedGold(Corpus):
    """A scored file whose inputs, the gold labels, take the columns that `gold` joins."""

    sequences = True

    def __init__(self, corpus: Corpus, gold: Schema) -> None:
        self._corpus, self.file = corpus, corpus.file
        self.schema = replace(corpus.schema, joined=gold.joined, layers=gold.layers)

    def records(self) -> Iterator[Example]:
        for record in self._corpus.records():
            yield record._replace(input=record.input and joined.join(list(zip(*record.input)), self.schema))


def _score_columns(corpus: Corpus, scheme: str | None, strict: bool, wrong: Wrong | None) -> "Report":
    from torchlinear.text.chunks import Chunk
    from torchlinear.text.documents.scores import LayerScorer
    from torchlinear.text.metrics import Scorer

    records = sources.examples_of(corpus)
    opening = list(islice(records, _SENTENCES_LOOKED_AT))
    layered = corpus.schema.layers or (corpus.sequences and _have_layers(record.input for record in opening))
    if corpus.sequences and not layered and _have_layers(record.label for record in opening):
        raise ValueError(f"{corpus.file.name}: the predictions have layers; name the gold ones, as --label-column 1,2")
    scorer = LayerScorer() if layered and scheme else Scorer(scheme=scheme, strict=strict)
    gold_labels, predicted_labels = set[str](), set[str]()
    for number, record in enumerate(chain(opening, records)):
        gold, predicted = (record.input, record.label) if corpus.sequences else ([record.input], [record.label])
        gold_labels.update(gold)
        predicted_labels.update(predicted)
        if wrong is not None and gold != predicted:
            wrong.append((record._replace(label=record.input), record.label))
        with Chunk([record], sequences=corpus.sequences, start=number):
            scorer.add(gold, predicted, example=record)
    if len(gold_labels & predicted_labels) < min(len(gold_labels), len(predicted_labels)) / 2 or (
        len(gold_labels) > 10 * len(predicted_labels) + 50
    ):
        raise ValueError(
            f"{corpus.file.name}: columns {corpus.schema.inputs[0]} and {corpus.schema.label} have few labels in "
            "common, so they cannot be gold and predicted; give --label-column and --predicted-column, or a model"
        )
    return _with_named_parts(scorer.report(), corpus.schema)


def _have_layers(sentences: Iterable[list[str]]) -> bool:
    from torchlinear.text.labels.layers import are_layers, layers_of

    return are_layers(layers_of(label for labels in sentences for label in (*labels, "O")))


def _with_words(corpus: Corpus, wrong: Wrong, layout: Mapping[str, Any]) -> Wrong:
    """Only the labels of a scored file were read. Read its words too; a classifier's example is shown as its row."""
    if not corpus.sequences:
        return [(example._replace(input=" ".join(example.lines)), answer) for example, answer in wrong]
    if not corpus.file.repeatable:
        terminal.note("a pipe can be read only once, so the report shows labels in place of words; name a file")
        return wrong
    again = read(corpus.file, format=corpus.schema.format, labelled=False, feature_columns=(), **layout)
    lines = {example.line for example, _ in wrong}
    words = {record.line: record.input for record in again.records() if record.line in lines}
    return [(example._replace(input=words[example.line]), answer) for example, answer in wrong]


def _show(report: "Report", unit: str) -> None:
    def rows(scores: Mapping[str, "Scores"]) -> list[list[str]]:
        return [
            [name, percent(row.precision), percent(row.recall), percent(row.f1), f"{row.predicted:,}", f"{row.gold:,}"]
            for name, row in scores.items()
        ]

    terminal.show(f"accuracy {percent(report.accuracy)}% on {report.tokens:,} {unit}")
    if report.unknown_accuracy is not None:
        terminal.show(f"accuracy {percent(report.unknown_accuracy)}% on the {report.unknown_tokens:,} unknown words")
    header = ["precision", "recall", "F1", "predicted", "gold"]
    if (spans := report.spans) is not None:
        reading = f"{report.scheme} scheme, read {'strictly' if report.strict else 'as by conlleval'}"
        terminal.show(
            f"precision {percent(spans.precision)}%, recall {percent(spans.recall)}%, F1 {percent(spans.f1)}% "
            f"on {spans.gold:,} spans ({'by character offsets' if report.of_characters else reading})"
        )
        terminal.show_table("Spans", ["type", *header], rows(report.by_type) + rows(report.totals()))
        terminal.show_table("The same by token", ["type", *header], rows(report.tokens_by_type))
    if report.by_part:
        terminal.show_table("Parts", ["part", *header], rows(report.by_part))
    means = [] if unit == "tokens" else [["macro mean", *map(percent, report.macro().values()), "", ""]]
    terminal.show_table(unit.capitalize(), ["label", *header], rows(report.by_label) + means)
    if report.confusions:
        mistakes = [[*pair, f"{count:,}"] for pair, count in list(report.confusions.items())[:CONFUSIONS_SHOWN]]
        terminal.show_table("Main confusions", ["gold", "predicted", "count"], mistakes, text_columns=2)
