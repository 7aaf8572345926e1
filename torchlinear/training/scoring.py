"""The Trainer's own scores on dev batches: span F1 where the labels spell spans, accuracy and log-likelihood."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchlinear.inference.layout import Layout
from torchlinear.models.base import ChainModel
from torchlinear.models.encoders import with_mask
from torchlinear.text.metrics import Report, Scorer, Scores
from torchlinear.text.schemes import split_label
from torchlinear.training.batch_forms import as_batch
from torchlinear.training.batches import Batch, DataSize, has_loss_method, named
from torchlinear.training.objective import device_of

LabelNames = Sequence[str] | Mapping[str, Sequence[str]]

_MOST_EXAMPLES, _LONGEST_EXAMPLE = 5, 60


class TaggedExample(NamedTuple):
    """One dev sequence, to show in TensorBoard."""

    words: Sequence[str]
    gold: Sequence[str]
    predicted: Sequence[str]


class DevScores(dict[str, float]):
    """Scores by name, with the details behind them for TensorBoard. A `score` function may return one.

    `reports` and `examples` are by the name of the label set, which is "" where there is only one.
    """

    def __init__(
        self,
        scores: Mapping[str, float],
        reports: Mapping[str, Report] | None = None,
        examples: Mapping[str, Sequence[TaggedExample]] | None = None,
    ) -> None:
        super().__init__(scores)
        self.reports, self.examples = dict(reports or {}), dict(examples or {})


def label_names_of(model: nn.Module) -> Sequence[str] | None:
    """The names that a transformers model has for its labels."""
    names = getattr(getattr(model, "config", None), "id2label", None)
    if not isinstance(names, Mapping) or names.get(0) == "LABEL_0":  # what transformers puts when there are none
        return None
    return [str(names[number]) for number in sorted(names)]


@torch.no_grad()
def score_batches(
    model: nn.Module, batches: Iterable[object], label_names: LabelNames | None = None, size: DataSize | None = None
) -> DevScores:
    """Score the model. Higher is better for each score. The batches are added to `size`, if it is given."""
    device, tokens, nll = device_of(model), 0, 0.0
    tallies: dict[str, _Tally] = {}
    for item in batches:
        batch = as_batch(item, model)
        if size is not None:
            size.add(batch, checksum=True)
        tokens += int(batch.tokens_by_sequence().sum())
        batch = replace(batch, weights=None, options={}).to(device)
        loss, predictions = _predict(model, batch)
        nll += float(loss)
        for name, part in batch.by_label_set().items():
            if name not in tallies:
                tallies[name] = _Tally(_names_for(name, label_names))
            if name in predictions:
                tallies[name].add(part, predictions[name])
    if tokens == 0:
        raise ValueError("dev holds no labelled token; pass some, or dev=None")
    scores = DevScores({})
    for name, tally in tallies.items():
        tally.write(name, scores)
    scores["log_likelihood"] = -nll / tokens
    return scores


def _predict(model: nn.Module, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
    """The summed loss, and the predicted labels of each label set, if the model gives any."""
    if has_loss_method(model):
        decode: Any = getattr(model, "decode", None)
        loss = batch.loss(model)
        if decode is None:
            return loss, {}
        inputs, mask = batch.inputs, batch.mask_for_decoding()
        if isinstance(model, ChainModel) and mask is not batch.mask:
            # The encoder still sees the positions that have no label.
            inputs = with_mask(model.encoder, inputs, batch.mask)
        predicted = decode(inputs, *batch.mask_argument(decode, 1, mask))
        if batch.label_sets is None:
            return loss, {"": predicted}
        if isinstance(predicted, Tensor) or named(predicted).keys() != named(batch.label_sets).keys():
            raise TypeError(f"decode must return labels for each label set: {', '.join(named(batch.label_sets))}")
        return loss, named(predicted)
    output = model(**batch.inputs)
    logits = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    logits = output[1] if isinstance(output, tuple | list) and len(output) > 1 else logits
    if getattr(model, "can_generate", lambda: False)():
        logits = None  # A language model's logits are for the next position's label.
    if not isinstance(logits, Tensor) or logits.shape[:-1] != batch.labels.shape or batch.labels.is_floating_point():
        return batch.summed_loss(output), {}
    return batch.summed_loss(output), {next(iter(batch.by_label_set())): logits.argmax(-1)}


def _names_for(label_set: str, label_names: LabelNames | None) -> Sequence[str] | None:
    if not isinstance(label_names, Mapping):
        if label_set and label_names is not None:
            raise ValueError(
                f"a batch has several label sets, so label_names must be a dict, as {{{label_set!r}: ...}}"
            )
        return label_names
    return label_names.get(label_set)


class _Tally:
    """The predictions so far for one label set, whose labels have these `names`."""

    def __init__(self, names: Sequence[str] | None) -> None:
        self.names = names
        self.tokens = self.correct = 0
        self.scorer: Scorer | None = None
        self.examples: list[TaggedExample] = []
        self.of_spans = False

    def add(self, batch: Batch, predicted: Tensor) -> None:
        live, labels = batch.live(), batch.labels
        if labels.shape == live.shape:
            right = predicted == labels
        elif labels.is_floating_point():
            right = predicted == (labels := labels.argmax(-1))
        else:
            right = labels.gather(-1, predicted.clamp(min=0)[..., None])[..., 0]
        self.tokens += int(live.sum())
        self.correct += int((right & live).sum())
        if self.names is not None and labels.shape == live.shape:
            self._add_named(batch, labels.tolist(), predicted.tolist(), live.tolist(), self.names)

    def _add_named(self, batch: Batch, gold: Any, predicted: Any, live: Any, names: Sequence[str]) -> None:
        plain = {name for name in names if split_label(name) is None}
        if self.scorer is None:
            sequences = batch.live().dim() > 1 or isinstance(batch.mask, Layout)
            self.scorer = Scorer(scheme="auto" if sequences else None)
            self.of_spans = sequences and 2 * len(plain) < len(names) - 1
        rows = zip(*(_rows(batch, values) for values in (gold, predicted, live)))
        for row, (gold_row, predicted_row, live_row) in enumerate(rows):
            places = [place for place, counts in enumerate(live_row) if counts]
            sides = [[_name(side[place], names) for place in places] for side in (gold_row, predicted_row)]
            # Early in training a model may well predict a label such as "<pad>", which is in no span.
            outside = plain.difference(sides[0]) if self.of_spans else ()
            self.scorer.add(sides[0], ["O" if name in outside else name for name in sides[1]])
            if len(self.examples) < _MOST_EXAMPLES and len(set(sides[0])) > 1:
                words = batch.words[row] if batch.words is not None and row < len(batch.words) else ()
                if len(words) != len(places):
                    words = [words[place] if place < len(words) else str(place) for place in places]
                self.examples.append(TaggedExample(*(side[:_LONGEST_EXAMPLE] for side in (words, *sides))))

    def write(self, label_set: str, scores: DevScores) -> None:
        """Add this label set's scores, span F1 first."""
        if not self.tokens:
            return
        found: dict[str, float] = {}
        if self.scorer is not None:
            report = scores.reports[label_set] = self.scorer.report()
            scores.examples[label_set] = self.examples
            spans = Scores(0, 0, 0) if self.of_spans and list(report.by_label) == ["O"] else report.spans
            if spans is not None:
                found = {"f1": spans.f1, "precision": spans.precision, "recall": spans.recall}
        found["accuracy"] = self.correct / self.tokens
        scores.update({f"{label_set}_{name}" if label_set else name: value for name, value in found.items()})


def _rows(batch: Batch, values: list[Any]) -> Iterator[list[Any]]:
    """Cut a batch's values into its sequences. A classifier's example is a sequence of one."""
    if isinstance(batch.mask, Layout):
        offsets = batch.mask.offsets.tolist()
        return (values[start:end] for start, end in pairwise(offsets))
    return (row if isinstance(row, list) else [row] for row in values)


def _name(label: int, names: Sequence[str]) -> str:
    if not 0 <= label < len(names):
        raise ValueError(f"label_names has {len(names)} names, but scoring dev met the label {label}")
    return names[label]
