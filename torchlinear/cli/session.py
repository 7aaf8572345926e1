"""One run of `torchlinear train`: check, read, choose the penalty, fit, save and report."""

import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count, tee
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import torch
import torch.distributed as dist

from torchlinear.cli import sources, terminal
from torchlinear.cli.building import ModelChoice
from torchlinear.cli.terminal import percent
from torchlinear.pipeline import selection
from torchlinear.pipeline.classifier import Classifier
from torchlinear.pipeline.doubts import doubtful_labels
from torchlinear.pipeline.loading import load
from torchlinear.pipeline.tagger import Tagger
from torchlinear.text.errors import Origin, quote
from torchlinear.text.examples import Example
from torchlinear.text.readers import Corpus
from torchlinear.training.distributed import Ranks
from torchlinear.training.run_folder import CHECKPOINT
from torchlinear.training.solvers.base import Solver

DEFAULT_FOLDS = 5
_RUN_FILES = (CHECKPOINT, "options.json", "versions.json", "metrics.jsonl", "result.json")
_SCORES = ("accuracy", "unknown_accuracy", "precision", "recall", "f1", "macro_precision", "macro_recall", "macro_f1")


@dataclass(frozen=True)
class Job:
    """The arguments of `train`. `reading` goes to `read`, and `training` to the `Trainer`."""

    source: str
    dev: str | None
    output: Path | None
    device: str
    as_json: bool
    reading: Mapping[str, Any]
    model: ModelChoice
    continue_from: Path | None
    solver: Solver | None
    l1: list[float]
    l2: list[float]
    folds: int | None
    metric: str | None
    doubts: int | None
    training: Mapping[str, Any]
    patience: int | None
    run_dir: Path | None
    logged: bool
    cache_dir: Path | None

    @property
    def selects(self) -> bool:
        """Whether it cross-validates, searches for a penalty, or looks for wrong labels."""
        return self.folds is not None or self.doubts is not None or self.searches

    @property
    def searches(self) -> bool:
        """Whether there are several penalties to choose from."""
        return len(self.l1) > 1 or len(self.l2) > 1


def run(job: Job) -> int:
    """Do the job, alone or as one of torchrun's processes, and return the exit status."""
    started = time.perf_counter()
    with _process_group(job.device) as device:
        ranks = Ranks(torch.device("cpu"))
        ranks.on_leader(lambda: _check(job, ranks.size))
        model, corpus = _open(job, device)
        model.make_trainer(job.solver, **{**job.training, "resume": False})  # Refuses a solver that cannot serve.
        dev = None
        if job.dev is not None:
            given = {name: job.reading[name] for name in ("format", "encoding", "label_column", "header", "decimal")}
            held_out = sources.open_corpus(job.dev, "dev", like=corpus.schema, sequences=corpus.sequences, **given)
            dev = list(sources.examples_of(held_out)), None
        if ranks.leader:
            layout = (
                "annotated documents" if isinstance(corpus, sources.DocumentCorpus) else sources.describe(corpus.schema)
            )
            terminal.say(f"Reading {corpus.file.name} as {layout}")
        penalty = {name: values[0] for name, values in (("l1", job.l1), ("l2", job.l2)) if values}
        report: dict[str, Any] = {}
        examples: Iterable[Example] = sources.examples_of(corpus)
        if job.selects:
            examples = list(examples)
            report, penalty = _select(job, model, examples, dev, penalty)
        if job.output is not None:
            run_dir = ranks.on_leader(lambda: _run_folder(job))
            trainer = model.make_trainer(job.solver, **penalty, **job.training, patience=job.patience, run_dir=run_dir)
            examples, weights = _with_weights(examples, corpus)
            further = job.continue_from is not None
            model.fit(examples, trainer=trainer, dev=dev, weights=weights, warm_start=further, cache_dir=job.cache_dir)
            ranks.on_leader(lambda: model.save(job.output))
            report = _outcome(job, model, trainer, time.perf_counter() - started) | report
        if ranks.leader:
            terminal.write(terminal.json_line(report)) if job.as_json else _show(report)
    signal = model.result and model.result.signal
    return 128 + signal if signal else 0


@contextmanager
def _process_group(device: str) -> Iterator[str]:
    """Join the other processes if torchrun started this one, and give the device that is this process's own."""
    if int(os.environ.get("WORLD_SIZE", "1")) < 2 or "RANK" not in os.environ or dist.is_initialized():
        yield device
        return
    if device.startswith("cuda:") and int(os.environ.get("LOCAL_WORLD_SIZE", "1")) > 1:
        raise ValueError(f"--device {device} would put all processes on one card; with --device cuda each has its own")
    if device.startswith("cuda") and torch.cuda.is_available():
        device = f"cuda:{os.environ.get('LOCAL_RANK', '0')}" if device == "cuda" else device
        torch.cuda.set_device(device)
        dist.init_process_group("cpu:gloo,cuda:nccl")
    else:
        dist.init_process_group("gloo")
    try:
        yield device
    finally:
        dist.destroy_process_group()


def _check(job: Job, processes: int) -> None:
    """Refuse now what would fail, or do harm, after the training."""
    if job.output is not None:
        _check_output(job, job.output)
    if job.source == "-" and processes > 1:
        raise ValueError("every process reads the whole corpus, so it cannot come from standard input; name a file")
    if job.metric is not None and not job.searches:
        raise ValueError("--metric chooses among penalties; give several, as in --l2 0.1,1,10")
    if job.continue_from is not None:
        if given := job.model.given():
            raise ValueError(f"--continue-from keeps the model's own options; leave out {', '.join(given)}")
        if job.selects:
            raise ValueError("cross-validation and search train from nothing, so they cannot go with --continue-from")


def _check_output(job: Job, output: Path) -> None:
    inputs = [job.source, job.dev, job.model.template, job.model.options.get("vectors"), *job.model.gazetteers]
    sources.check_new_model(output, inputs)
    folders = {"--run-dir": job.run_dir or (Path("runs") if job.logged else None), "--cache-dir": job.cache_dir}
    for flag, folder in folders.items():
        if folder is not None and folder.resolve().is_relative_to(output.resolve()):
            raise ValueError(f"{output} cannot be both the model and a folder of {flag} {folder}; choose another -o")
    if job.run_dir is not None and output.resolve() in [(job.run_dir / name).resolve() for name in _RUN_FILES]:
        raise ValueError(f"{output} is one of the files of --run-dir {job.run_dir}; choose another -o")


def _open(job: Job, device: str) -> tuple[Any, Corpus]:
    """The model to train, and its corpus."""
    if job.continue_from is not None:
        model = load(job.continue_from, device=device)
        return model, sources.open_corpus(job.source, "train", **job.reading, **sources.reading_options(model))
    corpus = sources.open_corpus(job.source, "train", **job.reading, sequences=job.model.needs_sequences())
    return job.model.build(corpus, device), corpus


def _with_weights(examples: Iterable[Example], corpus: Corpus) -> tuple[Iterable[Example], Iterable[float] | None]:
    """A checkpoint of a run on a CRFsuite file has the weights in its checksum, also where they are all 1."""
    if corpus.schema.format != "crfsuite":
        return examples, None
    examples, again = tee(examples)
    return examples, (example.weight for example in again)


def _select(
    job: Job, model: Tagger | Classifier, examples: list[Example], dev: Any, penalty: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, float]]:
    """Search among penalties, list doubtful labels, or cross-validate. Returns the findings and the penalty to use."""
    trainer = model.make_trainer(job.solver, **penalty, **{**job.training, "resume": False}, run_dir=None)
    folds = DEFAULT_FOLDS if job.folds is None else job.folds
    shared: dict[str, Any] = {"folds": folds, "trainer": trainer, "seed": trainer.seed, "cache_dir": job.cache_dir}
    report: dict[str, Any] = {}
    if job.searches:
        held_out, l1, l2 = dev if job.folds is None else None, job.l1 or [0.0], job.l2 or [0.0]
        found = selection.search(model, examples, l1=l1, l2=l2, dev=held_out, metric=job.metric, **shared)
        penalty = {"l1": found.l1, "l2": found.l2}
        report["search"] = {**penalty, "metric": found.metric, "rows": found.rows}
        shared["trainer"] = trainer.replace(**penalty)
    if job.doubts is not None:
        doubts = doubtful_labels(model, examples, top=job.doubts, **shared)
        report["doubts"] = [each._asdict() | {"origin": each.origin and each.origin._asdict()} for each in doubts]
    if report:
        return report, penalty
    scores = selection.cross_validate(model, examples, details=not model.options.sequences, **shared)
    columns = {
        name: [fold[name] for fold in scores] for name in _SCORES if all(f.get(name) is not None for f in scores)
    }
    means, deviations = ({name: summary(values) for name, values in columns.items()} for summary in (fmean, stdev))
    return {"cross_validation": {"mean": means, "standard_deviation": deviations, "folds": scores}}, penalty


def _run_folder(job: Job) -> Path | None:
    """The folder that was named, or runs/<output>-<time>: a new one, or the latest when resuming."""
    folder, resume = job.run_dir, job.training["resume"]
    if folder is None and job.logged and job.output is not None:
        stem = job.output.stem[:100]
        pattern = re.compile(rf"{re.escape(stem)}-(\d{{8}}-\d{{6}})(?:-(\d+))?")
        earlier = {
            (match[1], int(match[2] or 1)): path.parent
            for path in Path("runs").glob("*/options.json")
            if (match := pattern.fullmatch(path.parent.name))
        }
        name = f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}"
        fresh = (Path("runs", name if number == 1 else f"{name}-{number}") for number in count(1))
        folder = earlier[max(earlier)] if resume and earlier else next(path for path in fresh if not path.exists())
    if resume and folder is not None and not (folder / CHECKPOINT).exists():
        terminal.note(f"there is no checkpoint in {folder}, so training starts from the beginning")
    return folder.absolute() if folder == Path("auto") else folder


def _outcome(job: Job, model: Any, trainer: Any, seconds: float) -> dict[str, Any]:
    result, description = model.result, model.describe()
    if len(model.labels) == 1:
        terminal.note(f"every label is {quote(model.labels[0])}, so the model can say nothing else; see --label-column")
    spellings: dict[str, str] = {}
    for label in map(str, model.labels):
        other = spellings.setdefault(label.casefold().rstrip(".") or label, label)
        if other != label and len(label) > 1:
            terminal.note(f"{quote(other)} and {quote(label)} are two labels; if they are one, spell it one way")
    return {
        "model": model.kind,
        "output": str(job.output),
        "labels": len(model.labels),
        "weights": model.num_weights,
        "nonzero_weights": description["nonzero_weights"],
        "solver": type(trainer.solver).__name__,
        "l1": trainer.l1,
        "l2": trainer.l2,
        "objective": result.objective,
        "iterations": result.iterations,
        "best_iteration": result.best_iteration,
        "stop_reason": result.stop_reason,
        "dev": result.dev_scores,
        "seconds": seconds,
        "training_seconds": result.seconds,
        "run_dir": result.run_dir and str(result.run_dir),
    }


def _doubt_row(doubt: Mapping[str, Any]) -> list[str]:
    place = Origin(Path(doubt["origin"]["file"]).name, doubt["origin"]["line"])
    labels = (doubt[side] if isinstance(doubt[side], list) else [doubt[side]] for side in ("given", "suggested"))
    cells = [text[:200] + "…" * (len(text) > 200) for text in (doubt["text"], *map(" ".join, labels))]
    return [str(place) if place.line else f"{place}, at {doubt['start']}", *cells, f"{doubt['probability']:.2g}"]


def _show(report: Mapping[str, Any]) -> None:
    if search := report.get("search"):
        metric = search["metric"]
        rows = (
            [f"{row['l1']:g}", f"{row['l2']:g}", percent(row[metric]), f"{row['nonzero_weights']:,.0f}"]
            for row in search["rows"]
        )
        terminal.show_table("Search", ["l1", "l2", metric, "non-zero weights"], rows, text_columns=0)
        terminal.show(f"The best is l1 = {search['l1']:g}, l2 = {search['l2']:g}")
    if crossed := report.get("cross_validation"):
        deviations = crossed["standard_deviation"]
        rows = ([name, percent(mean), percent(deviations[name])] for name, mean in crossed["mean"].items())
        terminal.show_table(f"Cross-validation, {len(crossed['folds'])} folds", ["score", "mean", "deviation"], rows)
    if "doubts" in report:
        header = ["place", "text", "given", "suggested", "probability"]
        terminal.show_table("Labels that may be wrong", header, map(_doubt_row, report["doubts"]), text_columns=4)
    if "objective" not in report:
        return
    terminal.show(
        f"{report['model']}: {report['labels']} labels, {report['weights']:,} weights "
        f"({report['nonzero_weights']:,} not zero)"
    )
    terminal.show(
        f"{report['solver']}, l1 = {report['l1']:g}, l2 = {report['l2']:g}: objective {report['objective']:,.2f} after "
        f"{report['iterations']} iterations and {report['seconds']:.1f} s ({report['stop_reason']})"
    )
    if scores := [f"{name} {percent(value)}" for name, value in report["dev"].items() if name in _SCORES]:
        terminal.show(f"dev scores at iteration {report['best_iteration']}: {', '.join(scores)}")
    terminal.show(f"Saved {report['output']}" + (f"; logs are in {report['run_dir']}" if report["run_dir"] else ""))
    if report["stop_reason"] == "interrupted" and report["run_dir"]:
        terminal.show("To go on, run the same command with --resume")
