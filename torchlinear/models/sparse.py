"""The linear encoder over named features: score(row, output) = sum over its attributes of value * weight.

A feature is an attribute of the input joined with an output: a label, or in a paired encoder a previous label and a
label. N rows, A attributes, K labels, O outputs, P pairs.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from torchlinear.kernels.rows import IGNORE, has_float64, owners
from torchlinear.kernels.sparse import Pattern, product
from torchlinear.models.sparse_features import MAX_INDEX, SparseFeatures, integer_tensor

__all__ = ["SparseFeatures", "SparseLinear", "count_pairs"]


class SparseLinear(nn.Module):
    """Maps `SparseFeatures` to scores [*shape, K]. Weights start at zero.

    Args:
        num_attributes: A.
        num_labels: K.
        pairs: [P,2] integers, the (attribute, output) pairs that have a weight; the others score 0. Then `weight` is
            [P], in the sorted order of the property `pairs`. By default every pair has one and `weight` is [A,O].
        bias: add a `bias` [O] to every row.
        paired: give scores [*shape, K+1, K] that also depend on the previous label (K before the first token).
            An output is then `previous * K + label`.
    """

    bias: nn.Parameter | None
    pair_offsets: Tensor | None
    pair_outputs: Tensor | None
    _accumulating = False

    def __init__(
        self,
        num_attributes: int,
        num_labels: int,
        *,
        pairs: Tensor | ArrayLike | None = None,
        bias: bool = False,
        paired: bool = False,
    ) -> None:
        super().__init__()
        if num_labels < 1 or not 0 <= num_attributes <= MAX_INDEX:
            raise ValueError(
                f"expected at least 1 label and 0 to {MAX_INDEX} attributes, got {num_labels} and {num_attributes}"
            )
        self.num_attributes = int(num_attributes)
        self.num_labels = int(num_labels)
        self.paired = paired
        self._output_shape = (self.num_labels + 1, self.num_labels) if paired else (self.num_labels,)
        self.num_outputs = math.prod(self._output_shape)
        offsets, outputs = (None, None) if pairs is None else _compress(pairs, self.num_attributes, self.num_outputs)
        self.weight = nn.Parameter(torch.zeros((num_attributes, self.num_outputs) if outputs is None else len(outputs)))
        self.register_parameter("bias", nn.Parameter(torch.zeros(self.num_outputs)) if bias else None)
        self.register_buffer("pair_offsets", None if offsets is None else torch.as_tensor(offsets))
        self.register_buffer("pair_outputs", None if outputs is None else torch.as_tensor(outputs))
        self.register_load_state_dict_pre_hook(_check_stored_pairs)  # type: ignore[no-untyped-call]

    def reset_parameters(self) -> None:
        """Set all weights to zero."""
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def forward(self, features: SparseFeatures) -> Tensor:
        """Return the scores [*features.shape, K], or [*features.shape, K+1, K] if paired."""
        pattern, weight = self.pattern(features), self.weight
        total = weight.grad if self._accumulating and weight.is_leaf else None
        usable = total is not None and total.layout == torch.strided and total.is_contiguous()
        if features._has_large_values and not torch.is_grad_enabled() and has_float64(weight.device):
            # The term of a Unix time or a postcode cancels against the bias, and float32 would lose the other terms.
            assert features.values is not None
            scores = product(weight.double(), pattern._replace(values=features.values.double()))
        else:
            scores = product(weight, pattern, memo=features._memo, total=total if usable else None)
        if self.bias is not None:
            scores = scores + self.bias
        if features._has_large_values:
            scores = scores.to(weight.dtype)
        shape = features.shape + self._output_shape
        return scores if len(shape) == 2 else scores.view(shape)

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """In this block, backward passes add straight into an existing `weight.grad`, bypassing hooks.

        That spares a tensor the size of the weights for each chunk of a corpus.
        """
        self._accumulating = True
        try:
            yield
        finally:
            self._accumulating = False

    def pattern(self, features: SparseFeatures) -> Pattern:
        """Check that the features fit this encoder, and return the arrays that kernels take."""
        if not isinstance(features, SparseFeatures):
            raise TypeError(f"SparseLinear takes SparseFeatures, got {type(features).__name__}")
        if features.num_attributes != self.num_attributes:
            raise ValueError(
                f"the features have {features.num_attributes} attributes but the encoder has {self.num_attributes}; "
                "build both from one vocabulary"
            )
        weight, pair_outputs = self.weight, self.pair_outputs
        if features.device != weight.device:
            raise ValueError(f"the features are on {features.device} but the weights on {weight.device}; use .to()")
        expected = (self.num_attributes, self.num_outputs) if pair_outputs is None else pair_outputs.shape
        if weight.shape != expected:
            raise ValueError(f"weight must have shape {list(expected)}, got {list(weight.shape)}")
        values = None if features.values is None else features.values.to(weight.dtype)
        rows = features.offsets, features.indices, values
        return Pattern(*rows, self.pair_offsets, pair_outputs, self.num_attributes, self.num_outputs)

    @property
    def pairs(self) -> Tensor | None:
        """The (attribute, output) [P,2] of each weight, sorted; None if every pair has a weight."""
        if self.pair_offsets is None or self.pair_outputs is None:
            return None
        return torch.stack([owners(self.pair_offsets, len(self.pair_outputs)), self.pair_outputs.long()], dim=1)

    def to_dense(self) -> Tensor:
        """Return the weights as a table [A,O], zero where a pair has none."""
        if (pairs := self.pairs) is None:
            return self.weight
        return self.weight.new_zeros(self.num_attributes, self.num_outputs).index_put(pairs.unbind(1), self.weight)

    def extra_repr(self) -> str:
        """Describe the sizes."""
        sizes = f"{self.num_attributes}, {self.num_labels}, weights={self.weight.numel()}"
        return f"{sizes}, bias={self.bias is not None}, paired={self.paired}"


def count_pairs(
    chunks: Iterable[tuple[SparseFeatures, Tensor] | tuple[SparseFeatures, Tensor, Tensor | None]], num_outputs: int
) -> tuple[Tensor, Tensor]:
    """Find the (attribute, output) pairs that occur in labelled data.

    Args:
        chunks: each is `(features, outputs)` or `(features, outputs, weights)`, with an output and a weight for every
            row. Rows whose output is -100 are left out.
        num_outputs: O.

    Returns:
        The sorted pairs [P,2], and each one's sum [P] of value times row weight, in float64.
    """
    parts = [(np.empty(0, np.int64), np.empty(0))]
    for features, outputs, *weights in chunks:
        parts.append(_count_chunk(features, outputs, weights[0] if weights else None, num_outputs))
        # Merging only when the newer parts outgrow the merged one keeps both time and memory near linear.
        if sum(len(keys) for keys, _ in parts[1:]) > max(len(parts[0][0]), 1 << 21):
            parts = [_add_up(*map(np.concatenate, zip(*parts)))]
    keys, totals = _add_up(*map(np.concatenate, zip(*parts)))
    return torch.from_numpy(np.stack(np.divmod(keys, num_outputs), axis=1)), torch.from_numpy(totals)


def _count_chunk(
    features: SparseFeatures, outputs: Tensor, weights: Tensor | None, num_outputs: int
) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    gold = integer_tensor(outputs, "outputs").numpy(force=True).ravel()
    if len(gold) != features.num_rows:
        raise ValueError(f"expected an output for each of {features.num_rows} rows, got {len(gold)}")
    wrong = (gold >= num_outputs) | ((gold < 0) & (gold != IGNORE))
    if wrong.any():
        raise ValueError(f"row {wrong.argmax()} has output {gold[wrong.argmax()]}, expected 0 to {num_outputs - 1}")
    lengths = np.diff(features.offsets.numpy(force=True))
    # Keys of 32 bits sort twice as fast.
    key_type = np.int32 if features.num_attributes * num_outputs <= MAX_INDEX else np.int64
    keys: Any = features.indices.numpy(force=True).astype(key_type)
    keys *= num_outputs
    keys += gold.astype(key_type).repeat(lengths)
    amounts = None if features.values is None else features.values.numpy(force=True)
    if weights is not None:
        scales = weights.numpy(force=True).astype(np.float64).ravel().repeat(lengths)
        amounts = scales if amounts is None else scales * amounts
    if (gold < 0).any():
        live = (gold >= 0).repeat(lengths)
        keys, amounts = keys[live], None if amounts is None else amounts[live]
    # Sorting keys alone is several times faster than sorting them with amounts, and most amounts are 1.
    distinct, counts = np.unique(keys, return_counts=True)
    distinct = distinct.astype(np.int64)
    if amounts is None:
        return distinct, counts.astype(np.float64)
    other = amounts != 1
    places = distinct.searchsorted(keys[other])
    ones = counts - np.bincount(places, minlength=len(distinct))
    return distinct, ones + np.bincount(places, amounts[other], len(distinct)).astype(np.float64)


def _add_up(keys: NDArray[np.int64], amounts: NDArray[np.float64]) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    order = keys.argsort(kind="stable")
    keys = keys[order]
    firsts = np.flatnonzero(np.diff(keys, prepend=-1))
    return keys[firsts], np.add.reduceat(amounts[order], firsts)


def _compress(
    pairs: Tensor | ArrayLike, num_attributes: int, num_outputs: int
) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Turn pairs [P,2] into offsets [A+1] and outputs [P], sorted and without repeats."""
    table = integer_tensor(pairs, "pairs").numpy(force=True).astype(np.int64, copy=False)
    if table.shape != (0,) and (table.ndim != 2 or table.shape[1] != 2 or len(table) > MAX_INDEX):
        raise ValueError(f"pairs must be [P,2], rows of (attribute, output), got shape {list(table.shape)}")
    attributes, outputs = table.reshape(-1, 2).T
    wrong = (attributes < 0) | (attributes >= num_attributes) | (outputs < 0) | (outputs >= num_outputs)
    if wrong.any():
        raise ValueError(
            f"pair {wrong.argmax()} is {table[wrong.argmax()].tolist()}, "
            f"but there are {num_attributes} attributes and {num_outputs} outputs"
        )
    keys = attributes * num_outputs + outputs
    if (keys[1:] <= keys[:-1]).any():
        attributes, outputs = np.divmod(np.unique(keys), num_outputs)
    offsets = np.zeros(num_attributes + 1, np.int32)
    offsets[1:] = np.bincount(attributes, minlength=num_attributes).cumsum()
    return offsets, outputs.astype(np.int32)


def _check_stored_pairs(encoder: SparseLinear, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Refuse damaged pairs in a state dict before they replace checked ones, since kernels index with them."""
    names = [prefix + "pair_offsets", prefix + "pair_outputs"]
    if encoder.pair_offsets is None or encoder.pair_outputs is None or not any(name in state for name in names):
        return
    for name, own in zip(names, (encoder.pair_offsets, encoder.pair_outputs)):
        if name not in state or state[name].shape != own.shape or state[name].dtype != torch.int32:
            found = f"{state[name].dtype} {list(state[name].shape)}" if name in state else "nothing"
            raise ValueError(f"{name} must be torch.int32 {list(own.shape)}, got {found}; is this another model?")
    offsets, outputs = (state[name].long() for name in names)
    ordered = offsets[0] == 0 and offsets[-1] == len(outputs) and (offsets.diff() >= 0).all()
    in_range = ordered and ((outputs >= 0) & (outputs < encoder.num_outputs)).all()
    if not in_range or ((owners(offsets, len(outputs)) * encoder.num_outputs + outputs).diff() <= 0).any():
        raise ValueError(f"{names[0]} and {names[1]} are damaged: they must list distinct pairs, in range and in order")
