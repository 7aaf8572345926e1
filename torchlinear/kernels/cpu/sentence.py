"""From one sentence's sparse rows to its best labels, on arrays alone.

For a sentence, making tensors and choosing a back end, a plan and threads cost several times what the kernels do.
"""

import numpy as np

from torchlinear.kernels.cpu.arrays import tile_for
from torchlinear.kernels.cpu.batch import NO_LABELS, NO_MASK, Array, Batch
from torchlinear.kernels.cpu.sparse import Rows, multiply
from torchlinear.kernels.cpu.viterbi import decode


def best_labels(rows: Rows, weights: Array, pairs: tuple[Array, Array] | None, transitions: Array) -> list[int]:
    """What `sparse.product` and then `chain.viterbi` give, for first-order `transitions` [K+1,K+1]."""
    length, size = len(rows[0]) - 1, len(transitions) - 1
    scores, labels = np.empty((length, size), weights.dtype), np.empty(length, np.int64)
    multiply(rows, weights, pairs, scores)
    batch = Batch(scores.reshape(length, 1, size), transitions, np.array((0, length), np.int64), NO_MASK, NO_LABELS, 1)
    decode(0, 0, 1, batch, labels, np.empty(1, weights.dtype), tile_for(size, weights.itemsize))
    found: list[int] = labels.tolist()
    return found
