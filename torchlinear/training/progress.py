"""Progress: a bar on a terminal's standard error, a line that is rewritten in a notebook, and plain lines elsewhere."""

import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

Report = Callable[[float, Mapping[str, float] | None], None]
"""Takes the iterations or steps that are done and, when there are new ones, figures to show."""

_NOTEBOOK_SECONDS = 0.25


@contextmanager
def progress_bar(title: str, total: int | None, *, visible: bool | None) -> Iterator[Report]:
    """Give the function that reports progress towards `total`. With `visible=None`, only to one who is watching."""
    notebook = _in_notebook()
    if not (notebook or _is_terminal(sys.stderr) if visible is None else visible):
        yield lambda done, row: None
        return
    with (_notebook_line if notebook else _bar)(title, "" if total is None else f"/{total}", total) as report:
        yield report


@contextmanager
def _bar(title: str, out_of: str, total: int | None) -> Iterator[Report]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    console, figures = Console(stderr=True), _Figures()
    if not console.is_terminal:

        def write_line(done: float, row: Mapping[str, float] | None) -> None:
            if row:
                console.out(f"{title} {int(done)}{out_of}  {_Figures().update(row)}", highlight=False)

        yield write_line
        return
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=16),
        TextColumn("{task.completed:.0f}" + out_of),
        TimeElapsedColumn(),
        TextColumn("{task.fields[figures]}", markup=False),
    )
    # To print above the bar, rich sends standard output to the terminal. That is right only if it was going there.
    with Progress(
        *columns, console=console, transient=True, refresh_per_second=4, redirect_stdout=_is_terminal(sys.stdout)
    ) as progress:
        task = progress.add_task(title, total=total, figures="")
        yield lambda done, row: progress.update(task, completed=done, figures=figures.update(row))


@contextmanager
def _notebook_line(title: str, out_of: str, total: int | None) -> Iterator[Report]:
    """rich's bar would need ipywidgets."""
    figures, line, shown = _Figures(), f"{title} 0{out_of}", 0.0
    handle = sys.modules["IPython.display"].display({"text/plain": line}, raw=True, display_id=True)

    def report(done: float, row: Mapping[str, float] | None) -> None:
        nonlocal line, shown
        line = f"{title} {int(done)}{out_of}  {figures.update(row)}"
        if time.monotonic() - shown > _NOTEBOOK_SECONDS:
            handle.update({"text/plain": line}, raw=True)
            shown = time.monotonic()

    try:
        yield report
    finally:
        handle.update({"text/plain": line}, raw=True)


class _Figures:
    """The latest loss or objective, and the latest dev score."""

    def __init__(self) -> None:
        self.training = self.dev = ""

    def update(self, row: Mapping[str, float] | None) -> str:
        if row:
            name = "loss" if "loss" in row else "objective"
            self.training = f"{name} {row[name]:,.6g}"
            if scores := [f"  dev {name[4:]} {value:.4f}" for name, value in row.items() if name.startswith("dev_")]:
                self.dev = "".join(character for character in scores[0] if character.isprintable())
        return self.training + self.dev


def _is_terminal(stream: object) -> bool:
    return bool(getattr(stream, "isatty", lambda: False)())


def _in_notebook() -> bool:
    return "IPython.display" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")
