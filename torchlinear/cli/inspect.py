"""`torchlinear inspect`: what a model is, what it has learnt, and why it made one prediction."""

import io
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Annotated, Any

from torchlinear.cli import options, sources, terminal
from torchlinear.cli.options import option
from torchlinear.text.readers.corpus import SCHEMA_KEY


def inspect(
    model_file: options.ModelFile,
    top: Annotated[
        int, option("--top", metavar="N", min=0, help="How many transitions and features to show. Default: 20.")
    ] = 20,
    explain: Annotated[
        str | None, option("--explain", metavar="TEXT", help="Explain the prediction for this sentence or text.")
    ] = None,
    explain_file: Annotated[
        str | None,
        option("--explain-file", metavar="FILE", help="Explain the prediction for a file's first sentence or example."),
    ] = None,
    why_not: Annotated[
        list[str] | None,
        option("--why-not", metavar="[WORD=]LABEL", help="Explain why this label lost; for a tagger, at this word."),
    ] = None,
    sample: Annotated[
        int | None, option("--sample", metavar="N", min=1, help="Print N samples of a generative model, as JSON lines.")
    ] = None,
    seed: Annotated[int, option("--seed", metavar="N", min=0, max=2**63 - 1, help="Seeds --sample. Default: 0.")] = 0,
    draws: Annotated[
        int, option("--draws", metavar="N", min=1, help="Outcomes of each multinomial in a sample. Default: 1.")
    ] = 1,
    as_json: options.Json = False,
    format: options.Format = None,
    encoding: options.Encoding = None,
) -> None:
    """Show a model's options, size and strongest weights or probabilities; explain a prediction; or draw samples."""
    from torchlinear.pipeline.loading import load
    from torchlinear.text.chunks import Chunk

    if explain is not None and explain_file is not None:
        raise ValueError("--explain and --explain-file each name the input to explain; give one of them")
    if why_not and explain is None and explain_file is None:
        raise ValueError("--why-not needs an input to explain; give --explain or --explain-file")
    if sample is not None and (explain is not None or explain_file is not None):
        raise ValueError("--sample draws new inputs, and --explain is about one that you give; use one of them")
    model = load(model_file)
    if sample is not None:
        return terminal.write("".join(map(_sample_line, model.sample(sample, seed=seed, draws=draws))))
    reading: dict[str, Any] = sources.reading_options(model) | {"labelled": False}
    if explain is not None:
        text = io.BytesIO(" ".join(explain.splitlines()).encode("utf-8", "replace"))
        text.name = "the text of --explain"
        tokenizer = model.options.tokenizer or False
        corpus = sources.open_corpus(text, "test", format=format or "text", tokenize=tokenizer, **reading)
    elif explain_file is not None:
        corpus = sources.open_corpus(explain_file, "test", format=format, encoding=encoding, **reading)
    else:
        overview = _overview(model, top)
        if as_json:
            return terminal.write(terminal.json_line(overview))
        if SCHEMA_KEY in overview["metadata"] and reading["like"] is not None:
            overview["metadata"][SCHEMA_KEY] = sources.describe(reading["like"])
        return _show_overview(overview)
    record = next(sources.examples_of(corpus))
    with Chunk([record], sequences=corpus.sequences):
        explained = model.explain(record.input, why_not=_rival(why_not, record.input, corpus.sequences))
    pairs = zip(record.input, explained) if corpus.sequences else [(record.input, explained)]
    explanations = [_explanation(*pair) for pair in pairs]
    if as_json:
        return terminal.write(terminal.json_line({"explanations": explanations}))
    if why_not:
        terminal.show("Each weight is that for the label shown less that for the predicted label.")
    for explanation in explanations:
        if explanation["contributions"] or not why_not or len(explanations) == 1:
            _show_explanation(explanation, top)


def _rival(arguments: list[str] | None, item: Any, sequences: bool) -> Any:
    """The `why_not` of `explain`. A word stands for its first occurrence, and a number for that position."""
    from torchlinear.text.features.tokens import compose
    from torchlinear.text.lexicon import words_of

    if not arguments:
        return None
    if not sequences:
        if arguments[1:]:
            raise ValueError("a classifier takes one --why-not")
        return arguments[0]
    names = [*enumerate(words_of([item])), *((at, str(at)) for at in range(len(item)))]
    labels = {}
    for argument in map(compose, arguments):
        at, name = next(((at, name) for at, name in names if argument.startswith(f"{name}=")), (0, None))
        if name is None:
            raise ValueError(f"--why-not takes WORD=LABEL, with one of the words or its position, got {argument!r}")
        labels[at] = argument.removeprefix(f"{name}=")
    return labels


def _overview(model: Any, top: int) -> dict[str, Any]:
    overview: dict[str, Any] = model.describe() | {"transitions": [], "features": []}
    if hasattr(model, "transition_weights"):
        strongest = list(model.transition_weights().items())[:top]
        overview["transitions"] = [{"labels": list(labels), "weight": weight} for labels, weight in strongest]
    if model.parts.head.generative:
        return overview | {"probabilities": _probabilities(*model.probabilities(top))}
    with suppress(ValueError):  # Not every model has named features.
        weights = model.feature_weights(top).items()
        overview["features"] = [
            {"attribute": name, "label": label, "weight": value} for (name, label), value in weights
        ]
    return overview


def _probabilities(labels: Any, emissions: Any, gaussians: Any) -> dict[str, list[dict[str, Any]]]:
    return {
        "labels": [{"labels": list(run), "probability": share} for run, share in labels.items()],
        "emissions": [{"event": name, "label": label, "probability": p} for (name, label), p in emissions.items()],
        "gaussians": [
            {"number": name, "label": label, "mean": mean, "deviation": deviation}
            for (name, label), (mean, deviation) in gaussians.items()
        ],
    }


def _sample_line(pair: tuple[Any, Any]) -> str:
    drawn, label = pair
    return terminal.json_line(
        {"tokens": drawn, "labels": label} if isinstance(label, list) else drawn | {"label": label}
    )


def _show_probabilities(tables: dict[str, list[dict[str, Any]]]) -> None:
    titles = {"labels": "Likeliest labels", "emissions": "Likeliest events, given a label", "gaussians": "Numbers"}
    for name, entries in tables.items():
        if entries:
            rows = (list(map(_cell, entry.values())) for entry in entries)
            terminal.show_table(titles[name], list(entries[0]), rows, text_columns=1 if name == "labels" else 2)


def _cell(value: float | str | list[str]) -> str:
    return f"{value:.4g}" if isinstance(value, float | int) else value if isinstance(value, str) else " -> ".join(value)


def _show_overview(overview: dict[str, Any]) -> None:
    transitions, features = overview.pop("transitions"), overview.pop("features")
    probabilities = overview.pop("probabilities", None)
    terminal.show(f"{overview.pop('kind')} {overview.pop('task')} with {len(overview['labels'])} labels")
    terminal.show_table("", ["", ""], _flattened(overview), text_columns=2)
    if probabilities is not None:
        return _show_probabilities(probabilities)
    if transitions:
        rows = ([" -> ".join(entry["labels"]), f"{entry['weight']:+.4f}"] for entry in transitions)
        terminal.show_table("Strongest transitions", ["labels", "weight"], rows)
    if features:
        rows = ([entry["attribute"], entry["label"], f"{entry['weight']:+.4f}"] for entry in features)
        terminal.show_table("Strongest features", ["attribute", "label", "weight"], rows, text_columns=2)


def _flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in values.items():
        if isinstance(value, Mapping) and prefix.count(".") < 3:
            yield from _flattened(value, f"{prefix}{name}.")
        elif isinstance(value, list) and value:
            yield f"{prefix}{name}", " ".join(map(str, value[:100])) + " ..." * (len(value) > 100)
        elif value is not None and value != []:
            is_count = isinstance(value, int) and not isinstance(value, bool)
            yield f"{prefix}{name}", f"{value:,}" if is_count else f"{value:g}" if isinstance(value, float) else value


def _explanation(token: Any, explanation: Any) -> dict[str, Any]:
    word = token[0] if isinstance(token, tuple) else token
    return {
        "input": word if isinstance(word, str) else None,
        "label": explanation.label,
        "probability": explanation.probability,
        "contributions": [term._asdict() for term in explanation.contributions],
    }


def _show_explanation(explanation: dict[str, Any], top: int) -> None:
    terms = [(t["feature"], t["value"], t["weight"], t["value"] * t["weight"]) for t in explanation["contributions"]]
    rows = [[name, f"{value:g}", f"{weight:+.4f}", f"{score:+.4f}"] for name, value, weight, score in terms[:top]]
    if terms[top:]:
        rows.append([f"{len(terms) - top} others", "", "", f"{sum(term[3] for term in terms[top:]):+.4f}"])
    rows.append(["total", "", "", f"{sum(term[3] for term in terms):+.4f}"])
    subject = "" if explanation["input"] is None else f"{explanation['input']}: "
    title = f"{subject}{explanation['label']}, with probability {explanation['probability']:.4f}"
    terminal.show_table(title, ["feature", "value", "weight", "score"], rows)
