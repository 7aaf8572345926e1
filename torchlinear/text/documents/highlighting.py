"""Text with its entities marked, as HTML. All that a user wrote passes through `escape`; no page has a script."""

import html
import re
import zlib
from collections.abc import Iterable, Sequence
from typing import Protocol

from torchlinear.text.examples import Parts

NOTEBOOK_CHARACTERS = 100_000

_UNPRINTABLE = re.compile("[\x00-\x08\x0b\x0e-\x1f\x7f\ud800-\udfff]")
_MARK_STYLE = """
.tl-text { white-space: pre-wrap; overflow-wrap: anywhere; line-height: 2; unicode-bidi: plaintext }
.tl-text mark { color: inherit; background: hsl(var(--hue) 85% 55% / .25); border-radius: .25em; padding: .1em .15em;
  border-bottom: 2px solid hsl(var(--hue) 70% 45%) }
.tl-text mark.tl-part { border-bottom-style: dashed }
.tl-text small { font: 600 .7em system-ui, sans-serif; margin: 0 .15em 0 .45em; white-space: nowrap; user-select: none;
  unicode-bidi: isolate }
.tl-text small i { font-style: normal; font-weight: 400 }
"""
_PAGE_STYLE = """
:root { color-scheme: light dark }
body { font: 16px/1.5 system-ui, sans-serif; max-width: 68rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem; overflow-wrap: anywhere } h2 { font-size: 1.15rem; margin-top: 2.2rem }
article { border-top: 1px solid #8884; padding: .6rem 0 1rem }
article h2, .quiet { font-size: .85rem; font-weight: 400; opacity: .75; margin: 0; overflow-wrap: anywhere }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .7rem; border-bottom: 1px solid #8884; text-align: left; vertical-align: baseline }
.numbers { overflow-x: auto } .numbers td, .numbers thead th + th { text-align: right }
.numbers tbody th { font-weight: 400 }
.mistakes .tl-text { white-space: normal }
.mistakes { width: 100%; table-layout: fixed } .mistakes th:last-child { width: 16% }
nav a { margin-right: 1.2rem; white-space: nowrap }
"""
PAGE_END = "</body>\n</html>\n"


class Marked(Protocol):
    """What is shown of an entity."""

    @property
    def ranges(self) -> Parts: ...
    @property
    def type(self) -> str: ...
    @property
    def probability(self) -> float | None: ...


def escape(text: object) -> str:
    """A user's text, as HTML that shows it and does nothing else."""
    return html.escape(_UNPRINTABLE.sub("\ufffd", str(text)))


def page_start(title: str) -> str:
    """The opening of a page that needs no other file, and is forbidden to load one."""
    return (
        '<!DOCTYPE html>\n<html>\n<head>\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">\n"""
        f"<title>{escape(title)}</title>\n<style>{_PAGE_STYLE}{_MARK_STYLE}</style>\n</head>\n<body>\n"
        f"<h1>{escape(title)}</h1>\n"
    )


def notebook_view(text: str, entities: Sequence[Marked]) -> str:
    """A piece of HTML with its own style. The classes that end in "ignore" stop a notebook reading $ as mathematics."""
    shown = highlight(text, entities, 0, min(len(text), NOTEBOOK_CHARACTERS))
    if len(text) > NOTEBOOK_CHARACTERS:
        shown += f"\n<i>… and {len(text) - NOTEBOOK_CHARACTERS:,} more characters</i>"
    return f'<style>{_MARK_STYLE}</style><div class="tl-text tex2jax_ignore mathjax_ignore">{shown}</div>'


def highlight(text: str, entities: Iterable[Marked], start: int, end: int) -> str:
    """The text from `start` to `end`, with a mark round each part of each entity.

    Marks nest as their entities do. Where two cross, the later is closed and opened again, since elements cannot cross.
    """
    opening: dict[int, list[tuple[int, str, str]]] = {}  # By offset: each mark's end, its opening tag and its caption.
    for entity in entities:
        for number, (first, last) in enumerate(entity.ranges, 1):
            first, last = max(first, start), min(last, end)
            if first < last:
                opening.setdefault(first, []).append((last, *_mark(entity, number)))
    ends = {mark[0] for marks in opening.values() for mark in marks}
    pieces, position = [], start
    open_marks: list[tuple[int, str, str]] = []
    for offset in sorted({*opening, *ends, end}):
        pieces.append(escape(text[position:offset]))
        position, starting = offset, opening.get(offset, [])
        outermost = next((depth for depth, mark in enumerate(open_marks) if mark[0] == offset), len(open_marks))
        while len(open_marks) > outermost:
            mark = open_marks.pop()
            pieces.append(f"{mark[2]}</mark>" if mark[0] == offset else "</mark>")
            if mark[0] > offset:
                starting.append(mark)
        for mark in sorted(starting, key=lambda mark: -mark[0]):
            open_marks.append(mark)
            pieces.append(mark[1])
    return "".join(pieces)


def _mark(entity: Marked, part: int) -> tuple[str, str]:
    """The opening tag and the caption of one part of an entity."""
    hue = zlib.crc32(entity.type.encode(errors="replace")) // 2910 % 360  # The divisor sets PER, LOC and ORG apart.
    count = len(entity.ranges)
    details = [f"part {part} of {count}"] if count > 1 else []
    if entity.probability is not None and part == count:
        details.append(f"{entity.probability:.2f}")
    caption = escape(entity.type) + (f" <i>{', '.join(details)}</i>" if details else "")
    style = ' class="tl-part"' if count > 1 else ""
    return f'<mark{style} style="--hue:{hue}">', f"<small>{caption}</small>"
