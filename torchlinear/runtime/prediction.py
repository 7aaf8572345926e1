"""The one loop that predicts and the one that scores, for taggers and classifiers. N tokens, S states."""

from collections.abc import Iterable, Iterator, Sequence
from numbers import Integral
from typing import Any, NamedTuple, Protocol, cast

import numpy as np
from numpy.typing import NDArray

from torchlinear.store.options import Options
from torchlinear.text.chunks import Chunk, cut
from torchlinear.text.documents.alignment import split_documents
from torchlinear.text.documents.scores import DocumentScorer, LayerScorer
from torchlinear.text.errors import InputError
from torchlinear.text.examples import Example
from torchlinear.text.labels import nested, parts
from torchlinear.text.labels.classes import Candidates, Classes
from torchlinear.text.labels.code import LabelCode
from torchlinear.text.labels.converted import ConvertedTags
from torchlinear.text.labels.posterior import Posterior
from torchlinear.text.labels.tags import PlainTags, Tags
from torchlinear.text.lexicon import Lexicon
from torchlinear.text.metrics import Report, Scorer

MAX_NBEST = 10_000
_CHUNK_SCORES = 1 << 21


class Prepared(NamedTuple):
    """A chunk with its encoded `inputs`, and the states [N,S] that each token may take if not all."""

    chunk: Chunk
    inputs: Any
    allowed: NDArray[np.bool_] | None


class Trained(Protocol):
    """What prediction needs of a trained model. It is only read, so threads may share it."""

    @property
    def options(self) -> Options: ...

    @property
    def code(self) -> LabelCode: ...

    @property
    def lexicon(self) -> Lexicon: ...

    @property
    def scores_per_token(self) -> int:
        """About how many numbers decoding holds in memory for a token."""

    def encode(self, chunk: Chunk) -> object:
        """The model's input for a chunk."""

    def posterior(self, prepared: Prepared) -> Posterior:
        """What the model, with its present weights, says about a chunk."""


def label_code(options: Options, names: Sequence[str] = (), data_scheme: str | None = None) -> LabelCode:
    """The label code that the options ask for, with the names of a trained model if there is one."""
    if not options.sequences:
        return Classes(names, options.label_type) if options.joint_features is None else Candidates(names)
    shape = names, options.order, data_scheme, 2 if options.unknown == "suffix" else 1
    if options.scheme is not None:
        return ConvertedTags(*shape, scheme=options.scheme, constrained=options.constraints)
    code: Tags
    if options.nested:
        code = nested.NestedTags(names, options.order, shape[-1], max_states=options.max_states)
    else:
        code = (PlainTags if options.label_parts else Tags)(*shape)
    if options.label_parts:
        code.parts_of = nested.parts_of if options.nested else parts.parts_of
    return code


def prepare(model: Trained, chunk: Chunk) -> Prepared:
    """Encode a chunk. A pin overrules the tag dictionary."""
    try:
        with chunk:
            inputs = model.encode(chunk)
    except InputError as error:
        if any(example.offsets for example in chunk.examples):
            raise ValueError(f"raw text gives only words, and this model reads more: {error.cause}") from error
        raise
    allowed, code = None, model.code
    if least := model.options.tag_dictionary:
        allowed = model.lexicon.allowed(chunk.inputs, least, len(code.names))
    return Prepared(chunk, inputs, code.allowed_states(chunk, allowed))


def prepare_all(model: Trained, examples: Iterable[Example], numbers_per_state: int = 0) -> Iterator[Prepared]:
    """Encode examples in chunks whose scores take little memory.

    `numbers_per_state` is how many numbers the question asked needs for each state of each token; 0 for the best path.
    """
    options, states = model.options, len(model.code.state_names)
    width = max(model.scores_per_token, numbers_per_state * states)
    # Probabilities come with a table of expected transitions for each sentence.
    table = states ** (options.order + 1) // 4 if numbers_per_state and options.sequences else 0
    examples = split_documents(examples, options.tokenizer)
    size, extra = _CHUNK_SCORES // width, table // width
    for chunk in cut(examples, sequences=options.sequences, size=size, extra=extra, whole=options.across_sentences):
        yield prepare(model, chunk)


def best_labels(model: Trained, prepared: Prepared) -> list[Any]:
    """The most probable answer for each example of a chunk."""
    return model.code.decode(model.posterior(prepared).best(), prepared.chunk)


def score(
    model: Trained,
    chunks: Iterable[Prepared],
    *,
    scheme: str | None,
    strict: bool = False,
    layers: bool = False,
    wrong: list[tuple[Example, Any]] | None = None,
) -> Report:
    """Compare the model's answers with the examples' labels, or with the entities of the documents that they are from.

    `scheme` and `strict` are those of `Scorer`. Each example with a wrong answer is added to `wrong`, with that answer.
    `layers` says that the gold labels may have several, as a nested model's always may.
    """
    has_parts = model.options.label_parts and not model.options.nested
    labels: Scorer | LayerScorer = Scorer(scheme=None if has_parts else scheme, strict=strict)
    if scheme is not None and (layers or model.options.nested):
        labels = LayerScorer()
    entities = DocumentScorer()
    kinds: set[bool] = set()
    for prepared in chunks:
        chunk, answers = prepared.chunk, list[Any]()
        kinds.update(example.document is not None for example in chunk.examples)
        if len(kinds) > 1:
            raise ValueError("documents and lists of tokens cannot be scored together; score each by itself")
        if not chunk.sequences:
            answers = list(map(str, best_labels(model, prepared)))
            labels.add([str(example.label) for example in chunk.examples], answers)
        elif True in kinds:
            spans = cast(Tags, model.code).spans(model.posterior(prepared).best(), chunk)
            answers = list(map(entities.add, chunk.examples, spans, _unknown(model, chunk)))
        else:
            answers = best_labels(model, prepared)
            with chunk:
                for example, answer, unknown in zip(chunk.examples, answers, _unknown(model, chunk)):
                    labels.add(example.label, answer, unknown, example=example)
        if wrong is not None:
            pairs = zip(chunk.examples, answers)
            wrong += [(example, answer) for example, answer in pairs if answer != (example.document or example.label)]
    if True in kinds:
        return entities.report()
    return parts.with_part_scores(labels.report()) if has_parts else labels.report()


def _unknown(model: Trained, chunk: Chunk) -> list[list[bool]]:
    return chunk.split(model.lexicon.unknown(chunk.inputs).tolist())


def evaluate(model: Trained, chunks: Iterable[Prepared], *, strict: bool = False) -> dict[str, Any]:
    """The main scores, by name."""
    return main_scores(model, score(model, chunks, scheme=model.code.data_scheme, strict=strict))


def main_scores(model: Trained, report: Report) -> dict[str, Any]:
    """What `evaluate` gives of a report."""
    names = ["accuracy", "unknown_accuracy"] if model.options.sequences else ["accuracy"]
    names += ["precision", "recall", "f1", "scheme"] if report.scheme else []
    by_part = {"by_part": report.as_dict()["by_part"]} if report.by_part else {}
    return {name: getattr(report, name) for name in names} | by_part


def check_nbest(k: object) -> None:
    """Refuse a bad number of best answers."""
    if not isinstance(k, Integral) or not 1 <= int(k) <= MAX_NBEST:
        raise ValueError(f"k must be a whole number from 1 to {MAX_NBEST:,}, got {k!r}")
