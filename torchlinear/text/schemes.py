"""Tagging schemes: how labels such as B-PER spell spans.

              Bill   Gates  Ada    met    Rome
    io        I-PER  I-PER  I-PER  O      I-LOC      cannot part two spans of one type
    iob1      I-PER  I-PER  B-PER  O      I-LOC      Ramshaw and Marcus 1995
    bio       B-PER  I-PER  B-PER  O      B-LOC
    bioes     B-PER  E-PER  S-PER  O      S-LOC      I inside
    bilou     B-PER  L-PER  U-PER  O      U-LOC      I inside; Ratinov and Roth 2009
    bmes      B-PER  E-PER  S-PER  O      S-LOC      M inside
    bmewo     B-PER  E-PER  W-PER  O      W-LOC      M inside; biewo has I
    ioe1      I-PER  E-PER  I-PER  O      I-LOC      Tjong Kim Sang and Veenstra 1999
    ioe2      I-PER  E-PER  E-PER  O      E-LOC

A span label is O, or a prefix with an optional type: B-PER, also written B_PER, b-PER or PER-B. Any other label is
*plain*. Converting a label changes its prefix and keeps the way that it is written.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchlinear.text.errors import InputError, notify, quote

__all__ = ["SCHEMES", "Span", "allowed_transitions", "convert", "detect", "encode", "repair", "spans"]

# The prefixes of a span of one token, and of the first, inner and last tokens of a longer one.
# Detection takes the earlier of two schemes that fit equally well.
_PREFIXES = {
    "io": "IIII",
    "bio": "BBII",
    "iob1": "IIII",
    "ioe2": "EIIE",
    "ioe1": "IIII",
    "bioes": "SBIE",
    "bilou": "UBIL",
    "bmes": "SBME",
    "bmewo": "WBME",
    "biewo": "WBIE",
}
SCHEMES = ("io", "iob1", "bio", "bioes", "bilou", "bmes", "bmewo", "biewo", "ioe1", "ioe2")
NOT_A_SPAN_LABEL = "is not a span label, such as O, B-PER or I-PER"
_CONTINUES = frozenset("IMEL")
_LEAVES_OPEN = frozenset("BIM")
_LABELS = (
    re.compile(r"(?P<prefix>[Oo]|[BIMELSUW])(?P<type>)"),
    re.compile(r"(?P<prefix>[BIMELSUWbimelsuw])[-_](?P<type>.+)", re.DOTALL),
    re.compile(r"(?P<type>.+)[-_](?P<prefix>[BIMELSUW])", re.DOTALL),
)

Place = Callable[[int], InputError]  # Gives an error, as yet without a cause, that points to a token of a sentence.


class Span(NamedTuple):
    """Tokens `start` to `end` - 1. `type` is "" for labels that are only a prefix."""

    start: int
    end: int
    type: str


class Spelling(NamedTuple):
    """How a span is written: its type, its prefixes, and whether a span of the same type touches it on each side."""

    type: str
    prefixes: str
    touches_previous: bool
    touches_next: bool

    def prefixes_in(self, scheme: str) -> str:
        """The prefixes that a scheme gives such a span."""
        if scheme == "iob1" and self.touches_previous:
            scheme = "bio"
        elif scheme == "ioe1" and self.touches_next:
            scheme = "ioe2"
        single, first, inner, last = tuple(_PREFIXES[scheme])
        return single if len(self.prefixes) == 1 else first + inner * (len(self.prefixes) - 2) + last

    def is_valid(self, scheme: str) -> bool:
        """Whether the scheme writes such a span this way."""
        return self.prefixes == self.prefixes_in(scheme)


def scheme_name(scheme: str) -> str:
    """The name in `SCHEMES`, for one written in any case or by a common alias."""
    name = scheme.lower() if isinstance(scheme, str) else ""
    name = {"iob2": "bio", "iobes": "bioes", "biluo": "bilou", "bmeso": "bmes", "ioe": "ioe2"}.get(name, name)
    if name not in _PREFIXES:
        raise ValueError(f"unknown scheme {scheme!r}; choose from {', '.join(SCHEMES)}")
    return name


@lru_cache(maxsize=1 << 14)
def split_label(label: str) -> tuple[str, str] | None:
    """A label's prefix, in capitals, and its type; None if it is plain."""
    match = _match(label)
    return None if match is None else (match["prefix"].upper(), match["type"])


@lru_cache(maxsize=1 << 14)
def _with_prefix(label: str, prefix: str) -> str:
    match = _match(label)
    assert match is not None
    place = match.start("prefix")
    return label[:place] + (prefix.lower() if label[place].islower() else prefix) + label[place + 1 :]


def _match(label: str) -> re.Match[str] | None:
    return next(filter(None, (form.fullmatch(label) for form in _LABELS)), None) if isinstance(label, str) else None


def _used_by(scheme: str) -> set[str]:
    return {*_PREFIXES[scheme], *{"iob1": "B", "ioe1": "E"}.get(scheme, "")}


def has_label(scheme: str, label: str) -> bool:
    """Whether the label is O, or has one of the scheme's prefixes."""
    return (split := split_label(label)) is not None and split[0] in _used_by(scheme) | {"O"}


def continues(label: str) -> bool:
    """Whether a label can go on with the span before it."""
    return (split_label(label) or "O")[0] in _CONTINUES


def labels_of_type(label: str, scheme: str) -> list[str]:
    """Every label that the scheme has for the type of this one, spelt as it is. O or a plain label is alone."""
    if (split_label(label) or "O")[0] == "O":
        return [label]
    return [_with_prefix(label, prefix) for prefix in sorted(_used_by(scheme))]


def spelled_spans(labels: Sequence[str], *, ignore_plain: bool = False) -> dict[Span, Spelling]:
    """Every span, read as leniently as conlleval does, with the way it is written."""
    if isinstance(labels, str):
        raise TypeError(f"expected a list of labels, got the string {labels[:40]!r}")
    found: list[tuple[int, str, list[str]]] = []
    open_type = None
    for position, parts in enumerate(map(split_label, labels)):
        if parts is None and not ignore_plain:
            raise ValueError(f"token {position}: {quote(labels[position])} {NOT_A_SPAN_LABEL}")
        if parts is None or parts[0] == "O":
            open_type = None
            continue
        prefix, kind = parts
        if kind == open_type and prefix in _CONTINUES:
            found[-1][2].append(prefix)
        else:
            found.append((position, kind, [prefix]))
        open_type = kind if prefix in _LEAVES_OPEN else None
    # Whether each span touches the one before it, which is of the same type; and False after the last.
    touches = [False, *(a[0] + len(a[2]) == b[0] and a[1] == b[1] for a, b in pairwise(found)), False]
    return {
        Span(start, start + len(prefixes), kind): Spelling(kind, "".join(prefixes), touches[n], touches[n + 1])
        for n, (start, kind, prefixes) in enumerate(found)
    }


def spans(
    labels: Sequence[str], scheme: str | None = None, *, strict: bool = False, ignore_plain: bool = False
) -> list[Span]:
    """The spans that one sentence's labels spell.

    By default they are read as conlleval reads them, alike in every scheme: a label that cannot continue the open
    span starts a new one. With `strict`, a span that `scheme` would write otherwise is dropped. A plain label is an
    error, or with `ignore_plain` is outside every span.
    """
    name = None if scheme is None else scheme_name(scheme)
    spelled = spelled_spans(labels, ignore_plain=ignore_plain)
    if not strict:
        return list(spelled)
    if name is None:
        raise ValueError(f"strict=True needs a scheme, one of {', '.join(SCHEMES)}")
    return [span for span, spelling in spelled.items() if spelling.is_valid(name)]


def encode(spans: Iterable[tuple[int, int, str]], length: int, scheme: str) -> list[str]:
    """The labels of a sentence of `length` tokens that has these spans, each (start, end, type)."""
    labels, last_end = ["O"] * length, 0
    for start, end, kind in sorted(spans):
        if not 0 <= start < end <= length:
            raise ValueError(f"the span {(start, end, kind)} is empty or lies outside the {length} tokens")
        if start < last_end:
            raise ValueError(f"the span {(start, end, kind)} overlaps the one before it, which labels cannot express")
        labels[start:end] = [f"{prefix}-{kind}" if kind else prefix for prefix in "B" + "I" * (end - start - 1)]
        last_end = end
    return convert(labels, scheme)


def convert(labels: Sequence[str], target: str, *, ignore_plain: bool = False) -> list[str]:
    """One sentence's labels, from any scheme, in the `target` scheme. "io" merges adjacent spans of one type.

    A plain label is an error, or with `ignore_plain` stays as it is.
    """
    return rewrite(labels, spelled_spans(labels, ignore_plain=ignore_plain), scheme_name(target))


def rewrite(labels: Sequence[str], spelled: dict[Span, Spelling], scheme: str) -> list[str]:
    """What `convert` gives, for labels whose spans have been read already."""
    converted = list(labels)
    for (start, end, _), spelling in spelled.items():
        converted[start:end] = map(_with_prefix, converted[start:end], spelling.prefixes_in(scheme))
    return converted


def repair(labels: Sequence[str], scheme: str, *, strict: bool = False) -> list[str]:
    """Labels that are legal in `scheme`: a badly written span is rewritten, or with `strict` becomes O."""
    scheme, kept = scheme_name(scheme), list(labels)
    for (start, end, _), spelling in spelled_spans(labels).items():
        if strict and not spelling.is_valid(scheme):
            kept[start:end] = "O" * (end - start)
    return convert(kept, scheme)


def detect(label_sequences: Iterable[Sequence[str]]) -> str | None:
    """The scheme of a corpus, or None if its labels are plain or spell no span. A few mistakes are fine."""
    counts = SpanCounts()
    for labels in label_sequences:
        counts.add(labels)
    return counts.scheme()


class SpanCounts:
    """How the spans of a corpus are written, and which of its labels are plain, in constant memory.

    Attributes:
        spellings: the number of spans that are written in each way.
        plain: the number of tokens that have each plain label.
    """

    def __init__(self) -> None:
        self.spellings: Counter[Spelling] = Counter()
        self.plain: Counter[str] = Counter()
        self._first_places: dict[Spelling | str, InputError] = {}

    def add(
        self, labels: Sequence[str], place: Place = lambda token: InputError("", token=token)
    ) -> dict[Span, Spelling]:
        """Count one sentence, and return its spans. `place` is asked about each spelling or plain label that is new."""
        spelled = spelled_spans(labels, ignore_plain=True)
        for span, spelling in spelled.items():
            self.spellings[spelling] += 1
            if spelling not in self._first_places:
                self._first_places[spelling] = place(span.start)
        if plain := [label for label in labels if split_label(label) is None]:
            for label in dict.fromkeys(label for label in plain if label not in self.plain):
                self._first_places[label] = place(list(labels).index(label))
            self.plain.update(plain)
        return spelled

    def are_plain(self) -> bool:
        """Whether the plain labels are more than a few strays, or than one name for O, among span labels."""
        typed = {spelling: count for spelling, count in self.spellings.items() if spelling.type}
        if not self.plain or (len(self.plain) == 1 and any(len(set(spelling.prefixes)) > 1 for spelling in typed)):
            return False
        return 2 * self.plain.total() >= sum(len(spelling.prefixes) * count for spelling, count in typed.items())

    def scheme(self) -> str | None:
        """The scheme under which most spans are well written, of those that have all their prefixes."""
        used = {prefix for spelling in self.spellings for prefix in spelling.prefixes}
        # Labels such as B and M, or S and O, are classes unless they are seen to open and close spans.
        untyped = not any(spelling.type for spelling in self.spellings)
        if not used or (untyped and not used <= {"B", "I"} and not ("B" in used and used & {"E", "L"})):
            return None
        if "L" in used and not used & {"B", "U"}:
            return None
        fitting = filter(self.fit, _PREFIXES)
        return min(fitting, key=lambda scheme: sum(self._badly_written(scheme).values()), default=None)

    def fit(self, scheme: str) -> bool:
        """Whether these are span labels, and the scheme has all their prefixes."""
        return not self.are_plain() and all(set(spelling.prefixes) <= _used_by(scheme) for spelling in self.spellings)

    def plain_error(self, cause: str) -> InputError:
        """An error that points to the first plain label, and says `cause` of it."""
        label = next(iter(self.plain))
        error = self._first_places[label]
        error.cause = f"{quote(label)} {cause}"
        return error

    def notify_plain(self) -> None:
        """Tell the user of any plain labels among the span labels."""
        if self.plain:
            outcome = f"such labels count as outside every span ({self.plain.total():,} in all)"
            notify(str(self.plain_error(f"{NOT_A_SPAN_LABEL}; {outcome}")))

    def notify_badly_written(self, scheme: str, outcome: str) -> None:
        """Tell the user how many spans break the scheme, where the first is, and the `outcome` for them."""
        if wrong := self._badly_written(scheme):
            first = next(iter(wrong))
            notify(
                f"{self._first_places[first]}: a span of type {quote(first.type)} has the prefixes "
                f"{quote(first.prefixes)}, which the scheme {scheme} writes {quote(first.prefixes_in(scheme))}; "
                f"such spans are {outcome} ({sum(wrong.values()):,} in all)"
            )

    def _badly_written(self, scheme: str) -> dict[Spelling, int]:
        return {spelling: count for spelling, count in self.spellings.items() if not spelling.is_valid(scheme)}


def allowed_transitions(label_names: Sequence[str], scheme: str, *, ignore_plain: bool = False) -> NDArray[np.bool_]:
    """Which label may follow which: [K+1,K+1] by [previous, next], where index K is start or stop.

    A plain label is an error, or with `ignore_plain` behaves as O does.
    """
    scheme = scheme_name(scheme)
    if isinstance(label_names, str):
        raise TypeError(f"label_names must be a list of labels, got the string {label_names[:40]!r}")
    parts = []
    for label in label_names:
        split = split_label(label)
        if not (has_label(scheme, label) or (ignore_plain and split is None)):
            raise ValueError(
                f"the label {label!r} is not of the scheme {scheme}, whose labels are O and "
                f"{', '.join(f'{prefix}-TYPE' for prefix in sorted(_used_by(scheme)))}"
            )
        parts.append(split or ("O", ""))
    # Start and stop behave as O does.
    prefixes, types = (np.array(column) for column in zip(*parts, ("O", "")))
    is_open = np.isin(prefixes, list(_LEAVES_OPEN))[:, None]
    same_type = (types[:, None] == types) & (prefixes != "O")
    if scheme == "iob1":
        allowed = (prefixes != "B") | (is_open & same_type)
    elif scheme in ("ioe1", "ioe2"):  # A label of the same type must follow ioe1's E, and ioe2's I.
        allowed = (prefixes != ("E" if scheme == "ioe1" else "I"))[:, None] | same_type
    else:
        continues = np.isin(prefixes, [] if scheme == "io" else list(_CONTINUES))
        may_end = ~is_open | (scheme in ("io", "bio"))
        allowed = np.where(continues, is_open & same_type, may_end)
    if not ignore_plain:
        _check_reachable(label_names, allowed, scheme)
    return np.ascontiguousarray(allowed, np.bool_)


def _check_reachable(label_names: Sequence[str], allowed: NDArray[np.bool_], scheme: str) -> None:
    """Refuse labels of which no entity can be made, as BIO labels are under bioes, and point out any that is idle."""
    on_a_path = np.ones(len(allowed), bool)
    for steps in allowed, allowed.T:
        reached = np.arange(len(allowed)) == len(allowed) - 1
        while (more := steps[reached].any(0) & ~reached).any():
            reached |= more
        on_a_path &= reached
    if idle := [label for label, is_used in zip(label_names, on_a_path) if not is_used]:
        cause = f"under the scheme {scheme}, no legal path has the labels {quote(idle)}"
        if len(idle) == sum(split_label(label) != ("O", "") for label in label_names):
            raise ValueError(f"{cause}, so no entity could be found; name the scheme that the labels are written in")
        notify(f"{cause}, so they will never be predicted")
