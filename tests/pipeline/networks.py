"""Small encoders and vectors for the corpus of `toy.entities`. Their files are written in the current folder."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import torchlinear as tl

PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "Ada", "Bo", "Cy", "Par", "##is", "Rom", "##e", "Os", "##lo"]
PIECES += ["met", "in", "saw", ".", "é"]


def toy_encoder(kind="bert", folder="encoder", **options):
    """The folder of a transformer with random weights, which sees 16 pieces at once."""
    transformers = pytest.importorskip("transformers")
    from tests.encoders import tiny_encoder

    tiny_encoder(kind, folder=folder, **{"vocab_size": len(PIECES), "num_hidden_layers": 2, **options})
    vocabulary = {piece: number for number, piece in enumerate(PIECES)}
    transformers.BertTokenizer(vocab=vocabulary, do_lower_case=False).save_pretrained(folder)
    return folder


def toy_vectors(path="vectors.txt"):
    """A file in which people, places and other words lie apart. Zed and Bergen are in no training data."""
    kinds = ["ada bo cy zed", "Paris Rome Oslo Bergen", "met in saw ."]
    chance = np.random.default_rng(0)
    rows = [
        [word, *map(str, (np.eye(4)[kind] + 0.05 * chance.normal(size=4)).round(3))]
        for kind, words in enumerate(kinds)
        for word in words.split()
    ]
    Path(path).write_text("".join(" ".join(row) + "\n" for row in rows))
    return path


class Letters(nn.Module):
    """A user's module: a GRU over each word's first and last letter."""

    def __init__(self, width=8):
        super().__init__()
        self.width = width
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.letters, self.gru = nn.Embedding(128, 4), nn.GRU(8, width, batch_first=True)

    def encode(self, words):
        return torch.tensor([[ord(word[:1] or " ") % 128, ord(word[-1:] or " ") % 128] for word in words])

    def forward(self, letters):
        return self.gru(self.letters(letters).flatten(2))[0]


# The options of each encoding. They are functions, as they write files.
ENCODINGS = {
    "fine-tuned": lambda: {"encoder": toy_encoder()},
    "frozen": lambda: {"encoder": toy_encoder(), "freeze": True},
    "vectors-file": lambda: {"vectors": toy_vectors()},
    "vectors-pieces": lambda: {"vectors": toy_encoder()},
    "bilstm": lambda: {"encoder": "bilstm"},
    "hybrid": lambda: {"encoder": "bilstm", "vectors": toy_vectors(), "features": "auto"},
    "module": lambda: {"encoder": Letters()},
    "module-and-features": lambda: {"encoder": Letters(), "features": "auto"},
}


def load(path, encoding):
    return tl.load(path, functions=[Letters()] if encoding.startswith("module") else [])
