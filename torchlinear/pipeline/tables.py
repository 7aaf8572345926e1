"""Which transitions are legal, and which get a weight. K names; index K is the start or the stop."""

from typing import cast

import numpy as np
from numpy.typing import NDArray

from torchlinear.pipeline.blocks import Array, Block, previous_labels
from torchlinear.pipeline.dataset import Dataset
from torchlinear.pipeline.encodings.base import Encoding
from torchlinear.pipeline.growth import old_places
from torchlinear.text.features.strings import offsets_of
from torchlinear.text.labels.tags import Tags


def allowed_pairs(encoding: Encoding, dataset: Dataset) -> NDArray[np.bool_] | None:
    """The table `allowed`, which the training data must obey."""
    if not encoding.options.constraints:
        return None
    code = cast(Tags, encoding.code)
    allowed, before = code.allowed_transitions(), 0
    for block in dataset.blocks:
        (previous, following), sequences = _label_runs(block, len(code.names), 1)
        if len(illegal := np.flatnonzero(~allowed[previous, following] & (previous >= 0) & (following >= 0))):
            at, sequence = illegal[0], int(sequences[illegal[0]])
            first = [*map(repr, code.names), "the start"][previous[at]]
            second = [*map(repr, code.names), "the end"][following[at]]
            raise dataset.origins.error(
                f"{second} cannot follow {first} in scheme {code.scheme!r}; "
                f"pass scheme={code.scheme!r} to repair labels, or constraints=False",
                before + sequence,
                int(at - np.searchsorted(sequences, sequence)),
            )
        before += len(block.lengths)
    return allowed


def free_pairs(encoding: Encoding, dataset: Dataset, earlier: NDArray[np.bool_] | None) -> NDArray[np.bool_] | None:
    """The table `free`. In further training it keeps all that was free in the `earlier` one."""
    options, count = encoding.options, len(encoding.code.names)
    shape, least = (count + 1,) * (options.order + 1), options.min_pair_count
    with_unseen = (options.transition_pairs or options.pairs) == "all"
    if not encoding.has_transitions:
        return np.zeros(shape, bool)
    if (with_unseen and least is None) or dataset.blocks[0].allowed is not None:  # Partial labels show few pairs.
        return None
    free, totals = np.full(shape, with_unseen), np.zeros(shape)
    for block in dataset.blocks:
        runs, sequences = _label_runs(block, count, options.order)
        places = np.ravel_multi_index(tuple(runs), shape)
        free.flat[places] = True
        np.add.at(totals.reshape(-1), places, 1.0 if block.weights is None else block.weights[sequences].astype(float))
    if least is not None:
        free &= totals >= least
    if earlier is not None:
        free[np.ix_(*[old_places(len(earlier), count + 1)] * earlier.ndim)] |= earlier
    return free


def _label_runs(block: Block, boundary: int, order: int) -> tuple[list[Array], Array]:
    """Every run of `order + 1` labels, those with start and stop included, as one array for each place in the run.

    Also gives the sequence that each run is in.
    """
    present = block.lengths > 0
    lengths = block.lengths + present
    runs = [np.insert(block.labels, offsets_of(block.lengths)[1:][present], boundary)]
    for _ in range(order):
        runs.insert(0, previous_labels(runs[0], lengths, boundary))
    return runs, np.repeat(np.arange(len(lengths)), lengths)
