"""The transition matrix as a picture. Label names are drawn as pixels, so nothing in them is ever markup.

Pillow draws it, because importing matplotlib and drawing one figure would add over a second to every run.
"""

import io
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from torchlinear.training.dev_tables import plain_text

_LOW, _ZERO, _HIGH, _FORBIDDEN = (33, 102, 172), (247, 247, 247), (178, 24, 43), (176, 176, 176)
_MOST_NAMED, _LONGEST_NAME = 80, 14


def draw_transitions(table: NDArray[np.float32], names: Sequence[str]) -> tuple[bytes, int, int]:
    """A PNG, with its width and height, of `table` [K+1,K+1]: a row for each previous label, a column for each next."""
    # B-PER beside I-PER shows the structure that the order of first appearance hides.
    order = [*sorted(range(len(names)), key=lambda label: names[label].split("-", 1)[::-1]), len(names)]
    table, names, size = table[np.ix_(order, order)], [names[label] for label in order[:-1]], len(table)
    allowed = np.isfinite(table)
    limit = float(np.abs(table[allowed]).max(initial=0.0))
    colours = _colours(np.where(allowed, table, 0.0) / (limit or 1.0))
    colours[~allowed] = _FORBIDDEN
    colours[-1, -1] = 255
    named = size <= _MOST_NAMED
    cell = max(600 // size, 14) if named else max(1, 800 // size)
    side = min(size * cell, 1200)
    # TensorBoard shrinks the picture to its card, so the lettering is large.
    font, legend = _font(min(cell - 3, 24)), _font(20)
    names = [plain_text(name, _LONGEST_NAME) for name in names]
    rows, columns = ([*names, end] if named else [] for end in ("(start)", "(stop)"))
    margin = int(max((font.getlength(name) for name in rows + columns), default=0)) + 14
    picture = Image.new("RGB", (max(margin + side + 10, 600), margin + side + 80), "white")
    picture.paste(Image.fromarray(colours).resize((side, side), Image.Resampling.NEAREST), (margin, margin))

    pen = ImageDraw.Draw(picture)
    heading = Image.new("RGB", (margin, side), "white")
    for index, (row, column) in enumerate(zip(rows, columns)):
        middle = index * cell + cell // 2
        pen.text((margin - 6, margin + middle), row, "black", font, anchor="rm")
        ImageDraw.Draw(heading).text((6, middle), column, "black", font, anchor="lm")
    picture.paste(heading.rotate(90, expand=True), (margin, 0))

    left, top = min(margin, picture.width - 590), margin + side + 16
    picture.paste(Image.fromarray(_colours(np.linspace(-1, 1, 200)[None])).resize((200, 20)), (left + 80, top))
    pen.text((left + 72, top + 10), f"{-limit:.2f}", "black", legend, anchor="rm")
    pen.text((left + 288, top + 10), f"+{limit:.2f}", "black", legend, anchor="lm")
    if not allowed.ravel()[:-1].all():
        pen.rectangle((left + 390, top, left + 409, top + 19), _FORBIDDEN)
        pen.text((left + 418, top + 10), "forbidden", "black", legend, anchor="lm")
    pen.text((left, top + 44), "rows: previous label    columns: next label", "black", legend, anchor="lm")
    content = io.BytesIO()
    picture.save(content, "PNG", compress_level=3)
    return content.getvalue(), picture.width, picture.height


def _colours(values: NDArray[np.floating]) -> NDArray[np.uint8]:
    channels = [np.interp(values, (-1, 0, 1), stops) for stops in zip(_LOW, _ZERO, _HIGH)]
    return np.stack(channels, axis=-1).astype(np.uint8)


def _font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    try:
        # Pillow's own font has little beyond ASCII.
        return ImageFont.truetype("DejaVuSans.ttf", size)
    except OSError:
        return ImageFont.load_default(size)
