"""Counting what was assumed or left out, to tell the user once."""

from collections import Counter

from torchlinear.text.errors import notify


class Notes:
    """How often each thing happened, and where it first did."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._first: dict[str, str] = {}

    def add(self, what: str, place: object) -> None:
        """Count one case. `what` reads as a heading, such as "documents that were rejected, and are left out"."""
        self.counts[what] += 1
        self._first.setdefault(what, str(place))

    def tell(self) -> None:
        """Give a notice for each."""
        for what, count in self.counts.items():
            notify(f"{what}: {count:,} (first: {self._first[what]})")
