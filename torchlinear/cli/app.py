"""The program: its commands, and how a failure becomes one line and an exit status."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any

import typer

import torchlinear
from torchlinear.cli import terminal
from torchlinear.cli.annotate import annotate
from torchlinear.cli.compiling import compile_kernels
from torchlinear.cli.evaluate import evaluate
from torchlinear.cli.inspect import inspect
from torchlinear.cli.shipping import export, shrink
from torchlinear.cli.tag import tag
from torchlinear.cli.train import train
from torchlinear.text.readers import ReadingNotice

MAX_NOTICES = 20

app = typer.Typer(add_completion=False, context_settings={"help_option_names": ["-h", "--help"]})
for command in (train, tag, annotate, evaluate, inspect, shrink, export):
    app.command()(command)
app.command("compile")(compile_kernels)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"torchlinear {torchlinear.__version__}")
        raise typer.Exit


@app.callback()
def _program(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Train, apply, score and inspect CRFs, MEMMs and log-linear classifiers.

    Try: torchlinear train sample -o sample.model
    """


def run(arguments: Sequence[str]) -> int:
    """Run one command. The status is 0, 1 for bad input, 2 for bad usage, or 128 plus the number of a signal."""
    try:
        with _notices():
            status = typer.main.get_command(app).main(
                list(arguments) or ["--help"], "torchlinear", standalone_mode=False
            )
    except OSError as error:
        named = error.filename is not None and error.strerror
        terminal.say(f"error: {error.filename}: {error.strerror}" if named else f"error: {error}")
    except (ValueError, TypeError) as error:
        terminal.say(f"error: {error}")
    except ModuleNotFoundError as error:
        # An environment for prediction alone has none of the libraries that train.
        terminal.say(f"error: this needs {error.name}, which is not installed; install torchlinear without --no-deps")
    except Exception as error:
        if _is_out_of_memory(error):
            terminal.say("error: out of memory; --min-count, --hash-size, --cache-dir or --batch-size can help")
            return 1
        # Typer's class of usage errors has moved between its versions; their interface has not.
        if not hasattr(error, "format_message"):
            raise
        terminal.say(f"error: {error.format_message()} See --help.")
        return 2
    else:
        return status if isinstance(status, int) else 0
    return 1


def _is_out_of_memory(error: Exception) -> bool:
    # Torch has a class for it on GPUs, but on the CPU only a RuntimeError from its allocator.
    from_torch = type(error).__name__ == "OutOfMemoryError" or "DefaultCPUAllocator" in str(error)
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and from_torch)


@contextmanager
def _notices() -> Iterator[None]:
    """Show each warning once, as one line."""
    shown: set[str] = set()

    def show(message: Warning | str, *details: Any, **named_details: Any) -> None:
        if str(message) not in shown and len(shown) <= MAX_NOTICES:
            shown.add(str(message))
            terminal.note(str(message) if len(shown) <= MAX_NOTICES else "further notes are not shown")

    with warnings.catch_warnings():
        warnings.simplefilter("always", ReadingNotice)
        warnings.showwarning = show
        yield
