"""Calling a user's encoder with what its `forward` names: one input or several, and the mask or the lengths."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

MASK_NAMES = ("mask", "attention_mask", "lengths", "src_key_padding_mask")


class Signature(NamedTuple):
    """The names of a function's parameters."""

    names: tuple[str, ...]
    positional: tuple[str, ...]
    required: tuple[str, ...]
    takes_any_keyword: bool


@dataclass(frozen=True)
class Masked:
    """An encoder's inputs, with the mask [B,T] that goes with them."""

    inputs: Any
    mask: Tensor | None


def signature_of(function: Callable[..., object]) -> Signature:
    """The signature of a function or a bound method."""
    if inspect.ismethod(function) and not torch.compiler.is_compiling():
        return _method_signature(function.__func__)
    return _signature(function, 0)


@functools.lru_cache(maxsize=256)
def _method_signature(function: Callable[..., object]) -> Signature:
    return _signature(function, 1)


def _signature(function: Callable[..., object], skip: int) -> Signature:
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # compiled code, such as a TorchScript module's
        parameters = []
    named = [one for one in parameters[skip:] if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
    return Signature(
        tuple(one.name for one in named),
        tuple(one.name for one in named if one.kind != one.KEYWORD_ONLY),
        tuple(one.name for one in named if one.default is one.empty),
        any(one.kind == one.VAR_KEYWORD for one in parameters),
    )


def _signature_of_forward(encoder: nn.Module) -> Signature:
    # torch.compile wraps a module in one that takes any arguments.
    inner = getattr(encoder, "_modules", {}).get("_orig_mod", encoder)
    return signature_of(inner.forward if isinstance(inner, nn.Module) else inner)


def mask_names(encoder: nn.Module) -> list[str]:
    """The parameters, after the first, through which `encoder` takes a mask or lengths."""
    names = [name for name in _signature_of_forward(encoder).names[1:] if name in MASK_NAMES]
    # The `mask` of torch's own transformers is between pairs of positions.
    return ["src_key_padding_mask"] if "src_key_padding_mask" in names else names


def up_to_last(live: Tensor) -> Tensor:
    """The positions [B,T] of each sequence as far as its last one that is `live`."""
    return live.flip(1).cumsum(1).flip(1) > 0


def mask_arguments(names: Iterable[str], mask: Tensor) -> dict[str, Tensor]:
    """`mask` [B,T] in the form that each of these parameters expects."""
    arguments = {}
    for name in names:
        if name == "lengths":
            # Up to the last token, and on the CPU, where pack_padded_sequence needs them.
            arguments[name] = up_to_last(mask != 0).sum(1).cpu()
        else:
            arguments[name] = mask == 0 if name == "src_key_padding_mask" else mask
    return arguments


def is_packed(inputs: object) -> bool:
    """Whether the inputs are a `PackedSequence`, or hold one."""
    parts = inputs.values() if isinstance(inputs, Mapping) else inputs if isinstance(inputs, tuple | list) else ()
    return isinstance(inputs, PackedSequence) or any(isinstance(part, PackedSequence) for part in parts)


def call_encoder(encoder: nn.Module | None, inputs: Any) -> Tensor:
    """Return the encoder's scores, padded. With no encoder the inputs are the scores."""
    if encoder is None and isinstance(inputs, Tensor):
        return inputs
    mask = None
    if isinstance(inputs, Masked):
        inputs, mask = inputs.inputs, inputs.mask
    if isinstance(inputs, PackedSequence) and _reads_one_tensor(encoder):
        inputs = _padded(inputs, mask)
    scores = inputs
    if encoder is not None:
        signature = _signature_of_forward(encoder)
        positional, keywords = _spread(signature, inputs)
        if isinstance(inputs, Mapping) and _reads_one_tensor(encoder):
            positional, keywords = tuple(value for key, value in inputs.items() if key not in MASK_NAMES), {}
        if mask is None and isinstance(inputs, Tensor) and any(name in MASK_NAMES for name in signature.required[1:]):
            mask = torch.ones(inputs.shape[:2], dtype=torch.bool, device=inputs.device)
        if mask is not None:
            given = [*signature.positional[: len(positional)], *keywords]
            keywords = keywords | mask_arguments([name for name in mask_names(encoder) if name not in given], mask)
        scores = encoder(*positional, **keywords)
    if isinstance(scores, PackedSequence):
        return _padded(scores, mask)
    result: Tensor = scores["logits"] if isinstance(scores, Mapping) and "logits" in scores else scores
    return result


def _reads_one_tensor(encoder: nn.Module | None) -> bool:
    """Whether the encoder begins with one of torch's layers that can take neither a dict nor a PackedSequence."""
    if isinstance(encoder, nn.Sequential) and len(encoder):
        return _reads_one_tensor(encoder[0])
    return type(encoder) in (nn.Linear, nn.Embedding, nn.Dropout)


def _spread(signature: Signature, inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A dict whose keys are the encoder's parameters, or a tuple for an encoder of several inputs, is unpacked."""
    needed = [name for name in signature.required if name not in MASK_NAMES]
    if isinstance(inputs, Mapping):
        known = {key: value for key, value in inputs.items() if key in signature.names or key not in MASK_NAMES}
        fits = signature.takes_any_keyword or all(key in signature.names for key in known)
        covered = bool(signature.names) and all(name in known for name in needed)
        # If a key is too many for an encoder of several arguments, the call's own error names it.
        if len(needed) > 1 or (covered and (fits or (len(signature.names) > 1 and signature.names[0] in known))):
            return (), known
    elif isinstance(inputs, tuple | list) and not isinstance(inputs, PackedSequence) and len(needed) > 1:
        return tuple(inputs), {}
    return (inputs,), {}


def _padded(packed: PackedSequence, mask: Tensor | None) -> Tensor:
    if mask is None:
        raise ValueError("a PackedSequence needs its mask [B,T] too, so that the padding gets no labels")
    return pad_packed_sequence(packed, batch_first=True, total_length=mask.shape[1])[0]
