"""Dev results as tables for TensorBoard's text tab.

That tab reads Markdown. Each table is an indented code block, in which words and labels stay plain text.
"""

import unicodedata
from collections.abc import Iterable, Sequence

from torchlinear.text.metrics import Report
from torchlinear.training.scoring import TaggedExample

_MOST_ROWS, _MOST_CONFUSED, _LONGEST_CELL = 50, 20, 24


def type_table(report: Report) -> str:
    """Precision, recall and F1 of each span type, or of each label if there are no spans; the commonest first."""
    scores = report.by_type if report.scheme else report.by_label
    rows = sorted(scores.items(), key=lambda row: -row[1].gold)[:_MOST_ROWS]
    if report.spans is not None:
        rows.append(("all spans", report.spans))
    lines = [
        [name, *(f"{share:.1%}" for share in (row.precision, row.recall, row.f1)), str(row.predicted), str(row.gold)]
        for name, row in rows
    ]
    return _table([["", "precision", "recall", "F1", "predicted", "gold"], *lines])


def confusion_table(report: Report) -> str:
    """Tokens by gold label (rows) and predicted label (columns), for the labels that are most often confused."""
    scores = report.by_label
    mistakes = {label: row.gold + row.predicted - 2 * row.correct for label, row in scores.items()}
    shown = sorted(scores, key=lambda label: -mistakes[label])[:_MOST_CONFUSED]
    shown.sort(key=lambda label: ("-" in label, label.split("-", 1)[::-1]))
    counts = report.confusions | {(label, label): scores[label].correct for label in shown}
    # Columns go by the rows' numbers, since names would make the table wider than the page.
    numbers = [f"({number})" for number in range(1, len(shown) + 1)]
    rows = [
        [gold, number, *(str(counts.get((gold, predicted)) or ".") for predicted in shown)]
        for number, gold in zip(numbers, shown)
    ]
    note = f"\n\nThe {len(shown)} most confused of {len(scores)} labels." if len(shown) < len(scores) else ""
    return _table([["gold \\ predicted", "", *numbers], *rows]) + note


def example_tables(examples: Iterable[TaggedExample]) -> str:
    """Each example with a line for each word, on which a wrong label is marked."""
    tables = []
    for number, example in enumerate(examples, 1):
        rows = [[word, gold, label, "" if gold == label else "wrong"] for word, gold, label in zip(*example)]
        tables.append(f"Example {number}\n\n" + _table([["", "gold", "predicted", ""], *rows]))
    return "\n\n".join(tables)


def _table(rows: Sequence[Sequence[str]]) -> str:
    """The first column is aligned on the left, and the others on the right."""
    cells = [[plain_text(cell, _LONGEST_CELL) for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*cells)]
    lines = []
    for first, *others in cells:
        padded = [" " * (width - _width(cell)) + cell for cell, width in zip(others, widths[1:])]
        lines.append("    " + "  ".join([first + " " * (widths[0] - _width(first)), *padded]).rstrip())
    return "\n".join(lines)


def plain_text(text: str, longest: int) -> str:
    """Text of at most `longest` characters that cannot end its line, and so cannot leave a code block."""
    text = "".join(character if character.isprintable() else "?" for character in text)
    return text if len(text) <= longest else f"{text[: longest - 3]}..."


def _width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text)
