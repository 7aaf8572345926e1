"""Handwritten words, a letter at a time: a chain over inputs that are not text.

Each letter is 128 pixels, and its scores are one linear layer of them. The models train on nine
of the ten folds and are tested on the other, and then the other way round.
"""

import numpy as np
import torch
from torch import Tensor, nn

import torchlinear as tl
from recipes import common

LETTERS = "abcdefghijklmnopqrstuvwxyz"
L2 = 1.0


def packed(words: list[list[dict[str, np.ndarray]]], labels: list[list[str]]) -> tuple[Tensor, Tensor, tl.Layout]:
    """Return the pixels [N,128], the labels [N] and the layout of the words, with no padding."""
    pixels = torch.from_numpy(np.stack([letter["pixels"] for word in words for letter in word]))
    gold = torch.tensor([LETTERS.index(label) for word in labels for label in word])
    return pixels, gold, tl.Layout.from_lengths(map(len, words))


def main(arguments: list[str] | None = None) -> None:
    options = common.parser(__doc__, "ocr_letters").parse_args(arguments)
    nine, one = (packed(*common.load(options, "ocr-letters", split)) for split in ("train", "test"))
    rows = []
    for kind in (tl.Softmax, tl.MEMM, tl.CRF):
        row: dict[str, object] = {"model": kind.__name__}
        for name, train, test in (("nine folds", nine, one), ("one fold", one, nine)):
            torch.manual_seed(options.seed)
            model = kind(len(LETTERS), encoder=nn.Linear(128, len(LETTERS))).to(options.device)
            common.trainer(options, f"{kind.__name__}-{name}", l2=L2).fit(model, [train])
            pixels, gold, layout = (part.to(options.device) for part in test)
            row[f"trained on {name}, % right"] = 100 * (model.decode(pixels, layout) == gold).float().mean().item()
        rows.append(row)
    common.write_table(rows, options.run_dir / "results.md")


if __name__ == "__main__":
    main()
