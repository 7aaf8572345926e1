"""Lists of words as the inputs of a transformers model."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from torchlinear.kernels.rows import IGNORE
from torchlinear.networks.pieces import PieceBatch, WordSplitter


class _Row(NamedTuple):
    """What a `BatchEncoding` reads for its methods `tokens` and `word_ids`."""

    tokens: list[str]
    word_ids: list[int | None]
    n_sequences: int = 1


def encode_words(
    tokenizer: transformers.PreTrainedTokenizerBase,
    sentences: Sequence[Sequence[str]],
    labels: Sequence[Sequence[int]] | None = None,
) -> transformers.BatchEncoding:
    """Tokenise sentences of words into one padded batch, with `word_starts` [B,T] and, if given, `labels` [B,T].

    The pieces are those of running text, and no sentence is cut. Every word gets a piece: one that the tokenizer
    would drop, such as a zero-width space, becomes its unknown token.
    """
    splitter = WordSplitter.of(tokenizer)
    pieces = splitter.split(sentences)
    batch = pieces.collate(range(len(pieces)), splitter.padding_id)
    inputs = model_inputs(tokenizer, batch)
    if labels is not None:
        inputs["labels"] = torch.full_like(batch.ids, IGNORE)
        inputs["labels"].view(-1)[batch.words] = _label_numbers(labels, batch.offsets.diff().tolist())

    rows, owners = [], (inputs["word_starts"].cumsum(1) - 1).tolist()
    for ids, words, end in zip(batch.ids.tolist(), owners, (pieces.lengths - len(splitter.closing)).tolist()):
        word_ids = [word if word >= 0 and place < end else None for place, word in enumerate(words)]
        rows.append(_Row(tokenizer.convert_ids_to_tokens(ids), word_ids))
    return transformers.BatchEncoding(inputs, rows or None)


def model_inputs(tokenizer: transformers.PreTrainedTokenizerBase, batch: PieceBatch) -> dict[str, Tensor]:
    """Return a batch as the keyword arguments of `CRFForTokenClassification`."""
    inputs = {"input_ids": batch.ids, "attention_mask": batch.mask}
    if "token_type_ids" in tokenizer.model_input_names:
        inputs["token_type_ids"] = types = torch.zeros_like(batch.ids)
        empty = tokenizer.backend_tokenizer.encode("")
        for piece, kind in zip(empty.ids, empty.type_ids):
            types[batch.ids == piece] = kind  # Funnel and XLNet give their class token a type of its own
    inputs["word_starts"] = torch.zeros_like(batch.ids, dtype=torch.bool)
    inputs["word_starts"].view(-1)[batch.words] = True
    return inputs


def _label_numbers(labels: Sequence[Sequence[int]], lengths: list[int]) -> Tensor:
    if len(labels) != len(lengths):
        raise ValueError(f"there are {len(lengths)} sentences but {len(labels)} lists of labels")
    numbers = []
    for index, (row, length) in enumerate(zip(labels, lengths)):
        if len(row) != length:
            raise ValueError(f"sentence {index} has {length} words but {len(row)} labels")
        for label in row:
            if isinstance(label, str) or label != int(label):
                raise TypeError(
                    f"sentence {index} has the label {label!r}, but labels must be whole numbers: "
                    "look names up in model.config.label2id"
                )
            numbers.append(int(label))
    return torch.tensor(numbers, dtype=torch.long)


def teach_collator() -> None:
    """Let `DataCollatorForTokenClassification` pad `word_starts`. It pads a fixed list of keys, and has no hook."""
    collate = transformers.DataCollatorForTokenClassification.torch_call

    @functools.wraps(collate)
    def torch_call(self: transformers.DataCollatorForTokenClassification, features: Sequence[Mapping[str, Any]]) -> Any:
        if "word_starts" not in features[0]:
            return collate(self, features)
        batch = collate(self, [{key: row[key] for key in row if key != "word_starts"} for row in features])
        width, left = batch["input_ids"].shape[1], self.tokenizer.padding_side == "left"
        starts = [torch.as_tensor(row["word_starts"]) for row in features]
        padding = [(width - len(row), 0) if left else (0, width - len(row)) for row in starts]
        batch["word_starts"] = torch.stack(list(map(torch.nn.functional.pad, starts, padding)))
        return batch

    transformers.DataCollatorForTokenClassification.torch_call = torch_call
