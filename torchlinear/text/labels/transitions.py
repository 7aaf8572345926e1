"""Which entries of a table of transitions are weights, and which are fixed. Index K is the start or the stop."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Flags = NDArray[np.bool_]


class Masks(NamedTuple):
    """A table [K+1,K+1] or [K+1,K+1,K+1] is `where(free, weights, fixed)`, where `fixed` is 0, or -inf if forbidden.

    Attributes:
        plain: True if every entry that a path can use is free.
        lower_pairs: at order 2, the pairs [K+1,K+1] that end a triple that may have a weight.
    """

    free: Flags
    fixed: NDArray[np.float32]
    plain: bool
    lower_pairs: Flags | None


def transition_masks(
    num_labels: int, order: int, *, start: bool, stop: bool, allowed: Flags | None = None, seen: Flags | None = None
) -> Masks:
    """`start` and `stop` give the ends of a sentence weights. Only what is `allowed` and `seen` gets one."""
    usable = np.ones((num_labels + 1,) * (order + 1), bool)
    legal = usable.copy() if allowed is None else usable & allowed
    wanted = legal if seen is None else legal & seen
    usable[..., -1, -1] = False
    if order == 2:
        usable[:-1, -1] = False  # no label comes before the start
    free = usable & wanted
    free[..., -1] &= stop
    free[-1] &= start
    fixed = np.where(legal | ~usable, np.float32(0), np.float32(-np.inf))
    return Masks(free, fixed, np.array_equal(free, usable), np.logical_or.reduce(wanted) if order == 2 else None)
