"""`torchlinear tag`: the input again, with the model's labels added."""

import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Annotated, Any

import typer

from torchlinear.cli import options, sources, terminal
from torchlinear.cli.models import open_for_prediction
from torchlinear.cli.options import option
from torchlinear.text.examples import Example
from torchlinear.text.readers import Corpus
from torchlinear.text.readers.decoding import ByteStream

BATCH_LINES = 1 << 15
MAX_NBEST = 1000


def tag(
    model_file: options.ModelFile,
    source: Annotated[
        str,
        typer.Argument(
            metavar="[INPUT]", help="A file or a named corpus. Default: standard input.", show_default=False
        ),
    ] = "-",
    confidence: Annotated[bool, option("--confidence", help="Add the probability of each label.")] = False,
    nbest: Annotated[
        int | None,
        option("--nbest", metavar="K", min=1, max=MAX_NBEST, help="Add the K best answers and their probabilities."),
    ] = None,
    as_json: Annotated[
        bool, option("--json", help="Print JSON lines, with entity spans and their probabilities.")
    ] = False,
    fill: Annotated[
        bool, option("--fill", help="Write the labels into the label column and add none, so CoNLL-U stays valid.")
    ] = False,
    uncertain: options.Uncertain = None,
    device: options.Device = "cpu",
    format: options.Format = None,
    encoding: options.Encoding = None,
    word_column: options.WordColumn = None,
    label_column: options.LabelColumn = None,
    sentence_column: options.SentenceColumn = None,
    feature_columns: options.FeatureColumns = None,
    header: options.Header = None,
    decimal: options.Decimal = None,
    tokenize: options.Tokenize = False,
) -> None:
    """Label sentences or examples. The label becomes the last column; the input needs no gold column."""
    if fill and (confidence or nbest or as_json):
        raise typer.BadParameter("it cannot go with --confidence, --nbest or --json.", param_hint="'--fill'")
    model = open_for_prediction(model_file, device)
    writer = _Writer(model, confidence, nbest, as_json, fill)
    if source == "-" and sys.stdin.isatty():
        terminal.note("reading standard input; end it with Ctrl-D")
    writer.corpus = sources.open_corpus(
        _FlushingInput(sys.stdin.buffer, writer.flush) if source == "-" else source,  # type: ignore[arg-type]
        "test",
        format=format,
        encoding=encoding,
        word_column=word_column,
        label_column=label_column,
        sentence_column=sentence_column,
        feature_columns=options.split_columns(feature_columns),
        header=header,
        decimal=decimal,
        tokenize=tokenize and (model.options.tokenizer or True),
        labelled=False,
        **sources.reading_options(model),
    )
    records = writer.corpus.records()
    if uncertain is not None:
        records = chain.from_iterable(map(writer.corpus.header_apart, records))
        records = _most_uncertain(model, records, uncertain, writer.uncertainties)
    for record in records:
        writer.add(record)
    writer.flush(last=True)


def _most_uncertain(
    model: Any, records: Iterator[Example], count: int, uncertainties: deque[float]
) -> Iterator[Example]:
    """Any header, and then the records that the model is least sure of. Each adds its figure to `uncertainties`."""
    for first in records:
        if first.input is None:
            yield first
            continue
        for each in model.most_uncertain((r for r in chain([first], records) if r.input is not None), count):
            uncertainties.append(each.uncertainty)
            yield each.input


class _FlushingInput:
    """Standard input, which calls a function before each read. Flushing there gives a pipe prompt answers."""

    name = "standard input"

    def __init__(self, stream: ByteStream, before_waiting: Callable[[], None]) -> None:
        self._stream, self._before_waiting = stream, before_waiting

    def read1(self, size: int, /) -> bytes:
        self._before_waiting()
        return self._stream.read1(size)


class _Writer:
    """Collects records into batches, and writes each batch with its answers."""

    corpus: Corpus

    def __init__(self, model: Any, confidence: bool, nbest: int | None, as_json: bool, fill: bool) -> None:
        self._fill = fill
        self.uncertainties: deque[float] = deque()
        self._model, self._confidence, self._nbest, self._as_json = model, confidence, nbest, as_json
        self._batch: list[Example] = []
        self._lines = 0
        self._names = ["predicted", *["confidence"] * confidence]
        for rank in range(1, (nbest or 0) + 1):
            self._names += [f"predicted_{rank}", f"probability_{rank}"]
        if nbest and not confidence:
            del self._names[0]  # The best of the n-best is the prediction.

    def add(self, record: Example) -> None:
        """Take one more record."""
        self._batch.append(record)
        self._lines += len(record.input) if self.corpus.sequences and record.input else 1
        if self._lines * (self._nbest or 1) >= BATCH_LINES:
            self.flush()

    def flush(self, last: bool = False) -> None:
        """Answer every record taken so far; but if the model reads across sentences, a document waits for its end."""
        ready = len(self._batch)
        if self._model.options.across_sentences and not last:
            openings = (at for at, record in enumerate(self._batch) if record.input is not None and not record.position)
            ready = max(openings, default=0)
        batch, self._batch, self._lines = self._batch[:ready], self._batch[ready:], 0
        if not batch:
            return
        filled = [record for record in batch if record.input is not None]
        answers = self._tag(filled) if self.corpus.sequences else self._classify(filled)
        for answer in answers if self.uncertainties else ():
            answer["uncertainty"] = self.uncertainties.popleft()
        if self._as_json:
            terminal.write("".join(terminal.json_line({"line": r.line, **a}) for r, a in zip(filled, answers)))
            return
        columns = map(self._columns, answers)
        texts = (self._text(record, [] if record.input is None else next(columns)) for record in batch)
        terminal.write("".join(texts))

    def _text(self, record: Example, columns: Sequence[Sequence[Any]]) -> str:
        if self._fill:
            return self.corpus.fill(record, columns[0] if columns else ())
        return self.corpus.annotate(record, columns, self._names)

    def _tag(self, sentences: list[Example]) -> list[dict[str, Any]]:
        answers: list[dict[str, Any]] = [{} for _ in sentences]
        if self._as_json:
            for answer, sentence in zip(answers, sentences):
                words = [token[0] if isinstance(token, tuple) else token for token in sentence.input]
                answer |= {"tokens": words} if all(isinstance(word, str) for word in words) else {}
        if self._confidence:
            for answer, pairs in zip(answers, self._model.predict_confidence(sentences)):
                answer |= {"labels": [label for label, _ in pairs], "confidences": [share for _, share in pairs]}
        else:
            for answer, labels in zip(answers, self._model.predict_stream(sentences)):
                answer["labels"] = labels
        if self._as_json and self._model.parts.code.data_scheme is not None:
            for answer, entities in zip(answers, self._model.predict_entities(sentences)):
                answer["entities"] = [_entity(entity, answer.get("tokens")) for entity in entities]
        if self._nbest:
            for answer, ranked in zip(answers, self._model.predict_nbest(sentences, self._nbest)):
                answer["nbest"] = [{"labels": labels, "probability": share} for labels, share in ranked]
        return answers

    def _classify(self, examples: list[Example]) -> list[dict[str, Any]]:
        answers = []
        for ranked in self._model.predict_nbest(examples, self._nbest or 1):
            answer = {"label": ranked[0][0], "probability": ranked[0][1]}
            if self._nbest:
                answer["nbest"] = [{"label": label, "probability": share} for label, share in ranked]
            answers.append(answer)
        return answers

    def _columns(self, answer: dict[str, Any]) -> list[Sequence[Any]]:
        """An answer as the columns that `_names` names."""
        labels = answer["labels"] if self.corpus.sequences else [answer["label"]]
        columns = [labels] if self._confidence or not self._nbest else []
        if self._confidence:
            columns.append(answer["confidences"] if self.corpus.sequences else [answer["probability"]])
        for ranked in answer.get("nbest", ()):
            columns += [ranked.get("labels") or [ranked.get("label")], [ranked["probability"]] * len(labels)]
        while len(columns) < len(self._names):  # A short sentence has fewer paths than were asked for.
            columns += [["_"] * len(labels), [0.0] * len(labels)]
        return columns


def _entity(entity: Any, words: Sequence[str] | None) -> dict[str, Any]:
    text: dict[str, Any] = {} if words is None else {"text": " ".join(words[entity.start : entity.end])}
    text |= {"parts": list(map(list, entity.parts))} if entity.parts else {}
    return {"start": entity.start, "end": entity.end, "type": entity.type, **text, "probability": entity.probability}
