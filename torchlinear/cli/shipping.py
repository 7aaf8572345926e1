"""`torchlinear shrink` and `torchlinear export`: a trained model as a smaller file, or as one of CRFsuite's."""

from pathlib import Path
from typing import Annotated

from torchlinear.cli import options, sources, terminal
from torchlinear.cli.options import option
from torchlinear.cli.terminal import percent

Output = Annotated[Path, option("-o", "--output", metavar="FILE", help="The file to write.")]


def shrink(
    model_file: options.ModelFile,
    output: Output,
    max_size: Annotated[
        str | None,
        option("--max-size", metavar="SIZE", help="Such as 3MB: prune until it fits. Default: halve the precision."),
    ] = None,
    dev: Annotated[
        str | None, option("--dev", metavar="FILE", help="Data on which to measure the cost; a file or a named corpus.")
    ] = None,
    as_json: options.Json = False,
    device: options.Device = "cpu",
    format: options.Format = None,
    encoding: options.Encoding = None,
    label_column: options.LabelColumn = None,
) -> None:
    """Write a smaller copy of a model, and show what that costs on dev data."""
    sources.check_new_model(output, [model_file, dev])

    from torchlinear.pipeline.loading import load

    model, held_out = load(model_file, device=device), None
    if dev is not None:
        reading = {"format": format, "encoding": encoding, "label_column": label_column}
        held_out = sources.examples_of(sources.open_corpus(dev, "dev", **reading, **sources.reading_options(model)))
    report = model.shrink(output, max_size, dev=held_out and (held_out, None))
    before, after = report["before"], report["after"]
    before["bytes"] = model_file.stat().st_size
    if as_json:
        return terminal.write(terminal.json_line(report))
    rows = [[name.replace("_", " "), *_cells(before[name], after[name])] for name in before]
    terminal.show_table(f"Saved {output}", ["", "before", "after", "change"], rows)
    if dev is None:
        terminal.note("the cost in accuracy was not measured; --dev names the data to measure it on")


def _cells(before: float, after: float) -> list[str]:
    if isinstance(before, int):
        return [f"{before:,}", f"{after:,}", f"{after / before - 1:+.0%}" if before else ""]
    return [percent(before), percent(after), f"{100 * (after - before):+.2f}"]


def export(
    model_file: options.ModelFile,
    output: Output,
    bias: Annotated[
        str | None,
        option("--bias", metavar="NAME", help="An attribute that every token has, to carry start and stop weights."),
    ] = None,
) -> None:
    """Write a first-order CRF over feature dicts as a .crfsuite file, which CRFsuite opens."""
    sources.check_new_model(output, [model_file])

    from torchlinear.store import crfsuite, opening

    crfsuite.write(output, opening.read_model(model_file), bias)
    terminal.show(f"Saved {output}")
