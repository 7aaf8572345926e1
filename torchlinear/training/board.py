"""What a run shows in TensorBoard: curves, weight histograms, the transitions, dev details and hyperparameters."""

import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from torch import Tensor, nn

from torchlinear.training.dev_tables import confusion_table, example_tables, type_table
from torchlinear.training.events import EventFile
from torchlinear.training.heatmap import draw_transitions
from torchlinear.training.result import Result
from torchlinear.training.scoring import DevScores, LabelNames

_GROUPS = {"nonzero_weights": "weights", "tokens_per_second": "speed", "bytes_exchanged": "speed"}
_NOT_HYPERPARAMETERS = (
    *("data", "dev", "eval_every", "eval_steps", "log_steps"),
    *("max_iter", "checkpoint_every", "checkpoint_steps"),
)
_BY_STEP, _EPOCH_SUMS = ("loss", "gradient_norm", "learning_rate"), ("objective", "nll")
_MOST_TYPE_CURVES = 50
_HISTOGRAM_SAMPLE, _HISTOGRAM_BINS, _MOST_HISTOGRAMS = 20_000, 40, 24
# Histograms and pictures are made no more often than keeps them to this share of the run's time.
_PICTURE_SHARE = 0.01


class Board:
    """Logs one run."""

    def __init__(
        self, folder: Path, options: Mapping[str, Any], model: nn.Module, label_names: LabelNames | None
    ) -> None:
        self.events, self.model, self.label_names = EventFile(folder), model, label_names
        self.next_picture = 0.0
        self.pictured = 0
        shown = {name: value for name, value in options.items() if name not in _NOT_HYPERPARAMETERS}
        settings = dict(_flatten({**shown, "model": options["model"]["name"]}))
        # With no id TensorBoard names the row after the run's folder. Runs that share an id would be averaged.
        self.events.add(0, hparams_pb(settings, trial_id="").value)

    def log(self, row: Mapping[str, float], *, complete: bool) -> None:
        """Add a row of the history, at its step if it has one. Sums over a part of an epoch would make no curve."""
        step = int(row.get("step", row["iteration"]))
        skipped = ("iteration", "step", "seconds", *(() if complete else _EPOCH_SUMS))
        by_step = _BY_STEP if "step" in row else ()
        self.log_steps(
            step, {key: value for key, value in row.items() if key not in skipped and not key.startswith(by_step)}
        )
        if (start := time.perf_counter()) >= self.next_picture:
            self._picture(step)
            self.next_picture = start + (time.perf_counter() - start) / _PICTURE_SHARE

    def log_steps(self, step: int, numbers: Mapping[str, float]) -> None:
        """Add a point to each of some curves."""
        if numbers:
            self.events.add(
                step, (Summary.Value(tag=_tag(name), simple_value=value) for name, value in numbers.items())
            )

    def log_details(self, step: int, scores: DevScores) -> None:
        """Add each type's F1, and the tables of scores, confusions and examples."""
        for label_set, report in scores.reports.items():
            group = f"dev {label_set}".strip()
            by_type = report.by_type if report.scheme else report.by_label
            commonest = sorted(by_type, key=lambda name: -by_type[name].gold)[:_MOST_TYPE_CURVES]
            self.log_steps(step, {f"per-type f1, {group}/{name}": by_type[name].f1 for name in commonest})
            tables = {"scores": type_table(report), "confusions": confusion_table(report)}
            if examples := scores.examples.get(label_set):
                tables["examples"] = example_tables(examples)
            texts = [text_pb(_tag(f"{group}/{name}"), table) for name, table in tables.items()]
            self.events.add(step, [value for text in texts for value in text.value])

    def finish(self, result: Result) -> None:
        """Add the weights that were kept, and their scores: the hyperparameter table shows only a curve's end."""
        self.log_steps(result.best_step, {f"kept/{name}": value for name, value in result.dev_scores.items()})
        if result.steps and not self.pictured == result.steps == result.best_step:
            self._picture(result.steps)

    @torch.no_grad()
    def _picture(self, step: int) -> None:
        trained = [(name, weight) for name, weight in self.model.named_parameters() if weight.requires_grad]
        # A transformer has hundreds of tensors; the head's come last, and a model's own come first.
        half = _MOST_HISTOGRAMS // 2
        shown = trained if len(trained) <= _MOST_HISTOGRAMS else trained[:half] + trained[-half:]
        values = [
            Summary.Value(tag=f"weights/{name}", histo=histogram)
            for name, weight in shown
            if (histogram := _histogram(weight)) is not None
        ]
        if (table := _transitions(self.model)) is not None:
            names = self.label_names
            if names is None or isinstance(names, Mapping) or len(names) != len(table) - 1:
                names = [str(label) for label in range(len(table) - 1)]
            png, width, height = draw_transitions(table.float().cpu().numpy(), names)
            image = Summary.Image(width=width, height=height, colorspace=3, encoded_image_string=png)
            values.append(Summary.Value(tag="weights/transitions", image=image))
        self.events.add(step, values)
        self.pictured = step


def _tag(name: str) -> str:
    name = name.encode(errors="replace").decode()
    if name.startswith("dev_"):
        return f"dev/{name[4:]}"
    return name if "/" in name else f"{_GROUPS.get(name, 'train')}/{name}"


def _flatten(options: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The options that fit a cell of the hyperparameter table."""
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, "" if name == "metadata" else f"{prefix}{name}.")
        elif isinstance(value, int | float) or (isinstance(value, str) and len(value) <= 80 and value.isprintable()):
            yield f"{prefix}{name}".removesuffix(".name"), value


def _histogram(weight: Tensor) -> Any:
    """Of the weights that are not zero, which would otherwise be all that an L1 model shows; sampled if many."""
    # An odd stride does not fall into step with the usual row widths.
    stride = weight.numel() // _HISTOGRAM_SAMPLE | 1
    values = weight.flatten()[::stride].cpu().double().numpy()
    values = values[np.isfinite(values) & (values != 0)]
    if not len(values):
        return None
    low, high = float(values.min()), float(values.max())
    edges = np.linspace(low, max(high, low + 1e-6 * abs(low)), _HISTOGRAM_BINS + 1)
    counts, _ = np.histogram(values, edges)
    return HistogramProto(
        min=low, max=high, num=len(values) * stride, bucket_limit=edges, bucket=[0, *(counts * stride)]
    )


def _transitions(model: nn.Module) -> Tensor | None:
    """The first table [K+1,K+1] in the model; of a second-order one, the mean over the earliest label."""
    for name, module in model.named_modules():
        if name.rpartition(".")[2] == "transitions" and hasattr(module, "free"):
            table: Tensor = module()
            if table.dim() == 3:
                table = table.masked_fill(table.isinf(), torch.nan).nanmean(0).nan_to_num(-torch.inf)
            return table
    return None
