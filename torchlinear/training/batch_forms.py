"""From the batches that people have (tuples, dicts, lengths, packed sequences, several label sets) to a `Batch`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from torchlinear.kernels.rows import IGNORE
from torchlinear.models.base import ChainModel
from torchlinear.models.calling import signature_of, up_to_last
from torchlinear.models.encoders import takes_mask
from torchlinear.models.log_linear import LogLinear
from torchlinear.training.batches import WRAP_IT, Batch, has_loss_method, named

_LABELS = ("labels", "label", "tags", "targets", "target", "y")
_WORDS = ("words", "tokens")


def as_batch(item: object, model: nn.Module) -> Batch:
    """Check one item of a user's batches, and put it in the form in which `model` takes it."""
    if isinstance(item, Batch):
        return item
    if not has_loss_method(model):
        return _arguments_of_forward(item, model)
    batch = _from_dict(item, model) if isinstance(item, Mapping) else _from_tuple(item)
    if isinstance(model, LogLinear):
        return replace(batch, for_classifier=True)
    if batch.mask is None and isinstance(model, ChainModel) and takes_mask(model.encoder) and batch.labels.dim() > 1:
        # The padding is then the -100 after a sequence's last label.
        return replace(batch, mask=up_to_last(batch.live()))
    lengths = batch.mask
    if isinstance(lengths, list | tuple) and all(isinstance(length, int) for length in lengths):
        lengths = torch.tensor(lengths)
    are_lengths = isinstance(lengths, Tensor) and lengths.dim() == 1 and lengths.dtype in (torch.int32, torch.int64)
    widths = [labels.shape[1] for labels in named(batch.label_sets or [batch.labels]).values() if labels.dim() > 1]
    # A `loss` that has its own name for the third item of a tuple gets that item as it is.
    third = signature_of(model.loss).positional[2:3]  # type: ignore[arg-type]
    if are_lengths and widths and third in ((), ("mask",), ("lengths",)):
        return replace(batch, mask=_mask_of(lengths, len(batch.labels), widths[0]))
    return batch


def check_repeatable(name: str, batches: object) -> None:
    """Refuse what cannot be iterated once for each iteration."""
    if isinstance(batches, Iterator):
        raise TypeError(
            f"{name} is a {type(batches).__name__}, which can be read only once; "
            "pass a list, a DataLoader or another object whose __iter__ starts again"
        )


def _from_tuple(item: object) -> Batch:
    if isinstance(item, tuple | list) and 2 <= len(item) <= 4:
        inputs, labels, mask, weights = (*item, None, None)[:4]
        if (batch := _with_labels(inputs, labels, mask)) is not None:
            return replace(batch, weights=weights)
    found = type(item).__name__
    if isinstance(item, tuple | list):
        found = f"({', '.join(type(part).__name__ for part in item[:5])})"
    raise TypeError(
        f"a batch must be a dict, or (inputs, labels[, mask[, weights]]) with a tensor of labels, got {found}; "
        "for one batch, pass [(inputs, labels)]"
    )


def _from_dict(item: Mapping[str, Any], model: nn.Module) -> Batch:
    encoder = getattr(model, "encoder", None)
    rest, words = _without_words(
        item, keep=signature_of(encoder.forward).names if isinstance(encoder, nn.Module) else ()
    )
    labels = {key: rest.pop(key) for key in _label_keys(rest)}
    weights = rest.pop("weights", None)
    options = {key: rest.pop(key) for key in ["token_weights"] if key in rest}
    masks = [rest.pop(key) for key in ("mask", "word_starts", "lengths") if key in rest]
    # An attention mask also stays among the inputs: it covers word pieces that have no label.
    mask = masks[0] if masks else rest.get("attention_mask")
    if len(masks) > 1 and "lengths" in item:
        rest["lengths"] = item["lengths"]
    inputs = rest["inputs"] if list(rest) == ["inputs"] else rest
    batch = _with_labels(inputs, next(iter(labels.values())) if len(labels) == 1 else labels, mask)
    if batch is None:
        raise TypeError(
            'a dict batch needs a tensor under "labels", or under several keys such as "ner_labels"; got '
            + ", ".join(f"{key}: {type(value).__name__}" for key, value in item.items())
        )
    return replace(batch, weights=weights, options=options, words=words)


def _with_labels(inputs: Any, labels: Any, mask: Any) -> Batch | None:
    """A batch with padded labels, or None if `labels` are not one or several tensors."""
    parts = inputs.values() if isinstance(inputs, Mapping) else inputs if isinstance(inputs, tuple | list) else ()
    packed = next((part for part in (inputs, labels, *parts) if isinstance(part, PackedSequence)), None)
    if isinstance(labels, PackedSequence):
        labels = pad_packed_sequence(labels, batch_first=True, padding_value=IGNORE)[0]
    if isinstance(labels, Tensor):
        if mask is None and packed is not None and labels.dim() > 1:
            lengths = (packed.batch_sizes > torch.arange(len(labels))[:, None]).sum(1)
            order = packed.unsorted_indices
            mask = _mask_of(lengths if order is None else lengths.to(order.device)[order], *labels.shape[:2])
        return Batch(inputs, labels, mask)
    if not isinstance(labels, Mapping | tuple | list):
        return None
    sets = list(named(labels).values())
    if not sets or not all(isinstance(part, Tensor) for part in sets):
        return None
    longest = _with_labels(inputs, max(sets, key=Tensor.dim), mask)
    return longest and replace(longest, labels=sets[0], label_sets=labels)


def _arguments_of_forward(item: object, model: nn.Module) -> Batch:
    """The batch of a model whose `forward` returns the loss. A tuple holds the arguments in their order."""
    names = signature_of(model.forward).positional
    if isinstance(item, tuple | list) and len(item) <= len(names):
        item = dict(zip(names, item))
    if not isinstance(item, Mapping):
        raise TypeError(
            f"{type(model).__name__} has no loss method, so a batch must be a dict or tuple of the arguments of its "
            f"forward({', '.join(names)}), which must return the loss; or else {WRAP_IT}"
        )
    arguments, words = _without_words(item, keep=names)
    sets = {key: arguments[key] for key in _label_keys(arguments) if isinstance(arguments[key], Tensor)}
    if not sets:
        # Without labels to count, the loss is taken to be a mean over the rows.
        rows = next((len(part) for part in arguments.values() if isinstance(part, Tensor) and part.dim()), 1)
        sets = {"labels": torch.zeros(rows)}
    mask = arguments.get("mask", arguments.get("attention_mask"))
    labels = next(iter(sets.values()))
    if mask is None and "lengths" in arguments and labels.dim() > 1:
        mask = _mask_of(torch.as_tensor(arguments["lengths"]), *labels.shape[:2])
    return Batch(arguments, labels, mask, label_sets=sets if len(sets) > 1 else None, words=words)


def _label_keys(item: Mapping[str, Any]) -> list[str]:
    several = [key for key in item if key.endswith(("_labels", "_label", "_tags"))]
    return [key for key in _LABELS if key in item][:1] + several


def _without_words(item: Mapping[str, Any], keep: Sequence[str] = ()) -> tuple[dict[str, Any], Any]:
    """Take out the lists of strings that only say what the words were. A tokenizer's output knows its own."""
    for key in _WORDS:
        words = item.get(key)
        if isinstance(words, list | tuple) and all(_is_strings(sentence) for sentence in words):
            return {name: value for name, value in item.items() if name != key or key in keep}, words
    encodings = getattr(item, "encodings", None)
    return dict(item), encodings and _Pieces(encodings)


def _is_strings(sentence: object) -> bool:
    return isinstance(sentence, list | tuple) and all(isinstance(word, str) for word in sentence)


class _Pieces:
    """For each piece of a tokenizer's output, the word that it is in. They are put together only when asked for."""

    def __init__(self, encodings: Sequence[Any]) -> None:
        self.encodings = encodings

    def __len__(self) -> int:
        return len(self.encodings)

    def __getitem__(self, row: int) -> list[str]:
        pieces, words = self.encodings[row], []
        for _, group in groupby(zip(pieces.word_ids, pieces.tokens), key=itemgetter(0)):
            parts = [piece.removeprefix("##").lstrip("Ġ▁") for _, piece in group]
            words += ["".join(parts)] * len(parts)
        return words


def _mask_of(lengths: Tensor, count: int, width: int) -> Tensor:
    """The mask [B,T] of `lengths` [B]."""
    if len(lengths) != count or (lengths.is_cpu and bool(((lengths < 0) | (lengths > width)).any())):
        raise ValueError(
            f"lengths must hold a number from 0 to {width} for each of the {count} sequences of a batch, got "
            f"{lengths[:20].tolist()}; several inputs go in one tuple, as in ((words, characters), labels, lengths)"
        )
    return torch.arange(width, device=lengths.device) < lengths[:, None]
