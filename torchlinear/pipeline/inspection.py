"""Looking inside a trained model: its size, its weights by name, and what led to one prediction."""

import copy
from collections.abc import Iterable, Sequence
from types import EllipsisType
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchlinear.models.base import count_weights
from torchlinear.models.calling import call_encoder
from torchlinear.models.encoders import Sum, SumOfParts
from torchlinear.models.sparse import SparseLinear
from torchlinear.models.transitions import Transitions
from torchlinear.pipeline.batches import Batches
from torchlinear.pipeline.dataset import Dataset
from torchlinear.pipeline.generative import START, STOP, Generative
from torchlinear.pipeline.growth import weight_pairs
from torchlinear.pipeline.parts import Parts
from torchlinear.runtime.prediction import prepare
from torchlinear.text.chunks import Chunk, cut
from torchlinear.text.documents.alignment import split_documents
from torchlinear.text.documents.notes import Notes
from torchlinear.text.examples import Example
from torchlinear.text.features import Featurizer
from torchlinear.text.streams import Examples
from torchlinear.training.expectations import feature_expectations

__all__ = ["Contribution", "Explanation", "FeatureExpectations"]

INTERCEPT = "<intercept>"


class Contribution(NamedTuple):
    """One feature of a prediction. It adds `value * weight` to the score of the predicted label.

    In a generative model the feature is an event, and its weight is the event's log-probability.
    """

    feature: str
    value: float
    weight: float


class Explanation(NamedTuple):
    """A predicted label, its probability, and the features whose weight for it is not 0, strongest first."""

    label: str
    probability: float
    contributions: list[Contribution]


class FeatureExpectations(NamedTuple):
    """Means over the examples or sentences of some data.

    Attributes:
        features: by (attribute, label), the feature's mean in the data and under the model; largest gap first.
            A transition is ("DT ->", "NN").
        entropy: the conditional entropy of the labels under the model, in nats.
        nll: the negative log-likelihood, in nats.
    """

    features: dict[tuple[str, str], tuple[float, float]]
    entropy: float
    nll: float


def sizes(parts: Parts) -> dict[str, int]:
    """The numbers of weights, of those that are not 0, of known words and, if it has them, of attributes."""
    weights = [value for value in parts.model.parameters() if value.requires_grad or not parts.options.encoder]
    found = {
        "weights": count_weights(parts.model),
        "nonzero_weights": sum(int(value.count_nonzero()) for value in weights),
        "words": len(parts.lexicon.words),
    }
    if parts.featurizer is not None:
        found["attributes"] = parts.featurizer.num_attributes + parts.featurizer.num_paired
    return found


def feature_weights(parts: Parts, top: int | None) -> dict[tuple[str, str], float]:
    """See `Predictor.feature_weights`."""
    if top is not None and top < 0:
        raise ValueError(f"top must be at least 0, got {top}")
    featurizer, encoders = _named_features(parts)
    entries: list[tuple[str, str, float]] = []
    for number, encoder in enumerate(encoders):
        weights = encoder.weight.detach().flatten().cpu()
        chosen = weights.abs().argsort(descending=True, stable=True)[: int(weights.count_nonzero())][:top]
        attributes, outputs = weight_pairs(encoder)[chosen].unbind(1)
        names = featurizer.names(attributes.numpy(), paired=number == 1)
        labels = _output_names(parts, encoder)
        entries += zip(names, map(labels.__getitem__, outputs.tolist()), weights[chosen].tolist())
    entries.sort(key=lambda entry: -abs(entry[2]))
    return {(name, label): weight for name, label, weight in entries[:top]}


def expectations(parts: Parts, examples: Examples) -> FeatureExpectations:
    """See `Predictor.expectations`."""
    featurizer, encoders = _named_features(parts)
    report = feature_expectations(parts.model, _encode_labelled(parts, examples))
    found: dict[tuple[str, str], tuple[float, float]] = {}

    def add(parameter: str, keys: Iterable[tuple[str, str]], chosen: Tensor | EllipsisType = ...) -> None:
        if parameter in report.empirical:
            means = (table[parameter].cpu()[chosen].flatten().tolist() for table in (report.empirical, report.expected))
            found.update(zip(keys, zip(*means)))

    for name, module in parts.model.named_modules():
        if isinstance(module, SparseLinear):
            attributes, outputs = weight_pairs(module).unbind(1)
            names = featurizer.names(attributes.numpy(), paired=encoders.index(module) == 1)
            labels = _output_names(parts, module)
            add(f"{name}.weight", zip(names, map(labels.__getitem__, outputs.tolist())))
            add(f"{name}.bias", ((INTERCEPT, label) for label in labels))
        elif isinstance(module, Transitions):
            runs = (_run_names(parts, run) for run in module.free.nonzero().tolist())
            add(f"{name}.weight", ((" -> ".join(run[:-1]) + " ->", run[-1]) for run in runs), module.free)
    ranked = sorted(found.items(), key=lambda entry: -abs(entry[1][0] - entry[1][1]))
    return FeatureExpectations(dict(ranked), report.entropy, report.nll)


def transition_table(parts: Parts) -> Tensor | None:
    """The model's transition scores [K+1,K+1] or [K+1,K+1,K+1], if it has any over its labels."""
    transitions = getattr(parts.model, "transitions", None)
    if not callable(transitions) or parts.code.state_names != parts.code.names:
        return None
    table: Tensor = transitions().detach().cpu()
    return table


def transition_weights(parts: Parts) -> dict[tuple[str, ...], float]:
    """See `Tagger.transition_weights`."""
    table = transition_table(parts)
    if table is None:
        return {}
    places = (table.isfinite() & (table != 0)).nonzero()
    weights = table[places.unbind(1)]
    order = weights.abs().argsort(descending=True, stable=True)
    return {_run_names(parts, run): weight for run, weight in zip(places[order].tolist(), weights[order].tolist())}


def contributions(parts: Parts, item: object, path: Sequence[int]) -> list[list[Contribution]]:
    """For each token of a sentence (or for one example), the terms of the score of its label in `path`."""
    if parts.head.generative:
        return [strongest_first(map(Contribution._make, terms)) for terms in Generative(parts).terms(item, path)]
    count, found = len(parts.code.names), _unnamed_terms(parts, item, path)
    featurizer, encoders = _named_features(parts) if parts.featurizer or not parts.options.encoder else (None, [])
    for number, (encoder, rows) in enumerate(zip(encoders, _observed(parts, item))):
        assert featurizer is not None
        tokens = featurizer.explain(item, paired=number == 1)
        for terms, token, observed, label, previous in zip(found, tokens, rows, path, [count, *path]):
            output = previous * count + label if encoder.paired else label
            suffix = f" after {[*parts.code.names, START][previous]}" if encoder.paired else ""
            known = [entry for entry in token if entry[2] >= 0 and observed]
            outputs = [output] if encoder.paired else parts.code.outputs_of(label)
            for name, value, at in known:
                terms.append(Contribution(name + suffix, value, sum(_weight(encoder, at, own) for own in outputs)))
            if encoder.bias is not None:
                terms.append(Contribution(INTERCEPT, 1.0, float(encoder.bias.detach()[output])))
    if (table := transition_table(parts)) is not None and path:
        order = table.dim() - 1
        padded = [count] * order + [*path, count]
        for at in range(len(path) + 1):
            run = tuple(padded[at : at + order + 1])
            found[min(max(at - parts.head.looks_ahead, 0), len(path) - 1)].append(
                Contribution(" -> ".join(_run_names(parts, run)), 1.0, float(table[run]))
            )
    return list(map(strongest_first, found))


def strongest_first(terms: Iterable[Contribution]) -> list[Contribution]:
    """The terms whose weight is not 0, in order of falling size."""
    return sorted((term for term in terms if term.weight), key=lambda term: -abs(term.value * term.weight))


@torch.inference_mode()
def _unnamed_terms(parts: Parts, item: object, path: Sequence[int]) -> list[list[Contribution]]:
    """For each token, all that vectors or an encoder add to the score of its label, as "<vectors>" and "<encoder>"."""
    found: list[list[Contribution]] = [[] for _ in path]
    scorer = getattr(parts.model, "encoder", None)
    scorer = scorer.encoder if isinstance(scorer, SumOfParts) else scorer
    if isinstance(scorer, Sum) and parts.encoding.terms[-1].title:
        inputs = parts.tensors(prepare(parts, Chunk([Example(item)], sequences=parts.options.sequences)))[0]
        for term, (module, own) in zip(parts.encoding.terms, scorer.pair_up(inputs)):  # type: ignore[arg-type]
            for terms, scores, label in zip(found, call_encoder(module, own) if term.title else (), path):
                terms.append(Contribution(f"<{term.title}>", 1.0, float(scores[parts.code.outputs_of(label)].sum())))
    return found


def _observed(parts: Parts, item: object) -> list[list[bool]]:
    """For each column, which tokens the model sees features of: CMM+ hides some."""
    if not parts.options.sequences:
        return [[True]]
    columns = parts.encoding.terms[0].encode(Chunk([Example(item)], sequences=True))
    return [(np.diff(columns[name].flat().offsets) > 0).tolist() for name in ("features", "paired") if name in columns]


def _named_features(parts: Parts) -> tuple[Featurizer, list[SparseLinear]]:
    encoders = [module for module in parts.model.modules() if isinstance(module, SparseLinear)]
    if parts.featurizer is None and parts.options.encoder is not None:
        raise ValueError("this model has only its encoder, and no named features")
    if parts.featurizer is None or not encoders:
        raise ValueError(
            f"a {parts.options.kind!r} model has probabilities, not weights of named features; call probabilities"
        )
    return parts.featurizer, encoders


def _encode_labelled(parts: Parts, examples: Examples) -> Batches:
    """Labelled data as batches, without changing the model's vocabulary or labels."""
    dataset, code = Dataset(examples), copy.deepcopy(parts.code)
    for chunk in cut(split_documents(examples, parts.options.tokenizer, Notes()), sequences=examples.sequences):
        states, allowed = code.learn(chunk)
        open_ended = allowed is not None and all(example.allowed for example in chunk.examples)
        if (new := code.names[len(parts.code.names) :]) and not (open_ended and parts.options.joint_features):
            raise ValueError(f"the label {new[0]!r} did not occur in training, so the model has no features for it")
        if allowed is not None and allowed.indices.max() >= (most := parts.encoding.num_outputs):
            raise ValueError(f"an example has more candidates than the {most} that those in training had at most")
        with chunk:
            dataset.add(chunk, parts.encoding.encode(chunk), states, allowed)
    dataset.finish()
    return Batches(parts, dataset.blocks, dataset.origins)


def _run_names(parts: Parts, run: Sequence[int]) -> tuple[str, ...]:
    """The labels of an entry of a transition table."""
    ends = [START] * (len(run) - 1) + [STOP]
    return tuple(parts.code.names[label] if label < len(parts.code.names) else end for label, end in zip(run, ends))


def _output_names(parts: Parts, encoder: SparseLinear) -> list[str]:
    if parts.options.joint_features is not None:
        return [""]
    if encoder.paired:
        return [f"{previous} -> {label}" for previous in [*parts.code.names, START] for label in parts.code.names]
    return parts.code.outputs


def _weight(encoder: SparseLinear, attribute: int, output: int) -> float:
    weight = encoder.weight.detach()
    if encoder.pair_offsets is None or encoder.pair_outputs is None:
        return float(weight[attribute, output])
    run = slice(*encoder.pair_offsets[attribute : attribute + 2].tolist())
    return float(torch.where(encoder.pair_outputs[run] == output, weight[run], 0).sum())
