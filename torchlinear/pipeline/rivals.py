"""Why a label lost: the terms of its score, less those of the answer that won."""

from collections import defaultdict
from collections.abc import Iterable

from torchlinear.pipeline.inspection import Contribution, strongest_first

NORMALISERS = "<normalisers>"


def less(loser: Iterable[Contribution], winner: Iterable[Contribution]) -> list[Contribution]:
    """Each feature with its weight for the loser less its weight for the winner, strongest first."""
    weights: dict[tuple[str, float], float] = defaultdict(float)
    for sign, terms in ((1, loser), (-1, winner)):
        for feature, value, weight in terms:
            weights[feature, value] += sign * weight
    return strongest_first(Contribution(name, value, weight) for (name, value), weight in weights.items() if value)
