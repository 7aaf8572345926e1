"""Named features as events that a label emits, in Naive Bayes and in the HMMs of McCallum et al. (2000).

Each attribute is one kind of event: a Gaussian number, a Bernoulli flag, or an outcome of one of several multinomials.
"""

import re
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from torchlinear.models.emissions import Gaussian
from torchlinear.models.sparse import SparseFeatures
from torchlinear.pipeline.blocks import Array, Columns
from torchlinear.pipeline.dataset import ChunkStream, Dataset
from torchlinear.pipeline.encodings.features import FeatureEncoding
from torchlinear.store.description import ENCODING, Arrays, Json, StoredModel
from torchlinear.text.chunks import Chunk
from torchlinear.text.features import Function, Rows
from torchlinear.text.features.strings import offsets_of

# An event of 0 or more is the number of a multinomial. A Gaussian that a row lacks is missing, or else is 0.
_GAUSSIAN_OR_MISSING, _GAUSSIAN, _BERNOULLI, _BAG = -3, -2, -1, 0
_EVENT_MODELS = {"multinomial": _BAG, "bernoulli": _BERNOULLI, "gaussian": _GAUSSIAN}
_KEY = re.compile(r"(?:U:(?=[^:=]+=))?[^:=]+[:=]")
_LEAST_COLUMN_SHARE = 0.1
MAX_GAUSSIANS = 10_000


class EventEncoding(FeatureEncoding):
    """Finds the event of each of the A attributes, and sorts the attributes into the columns of `Emissions`.

    Attributes:
        emitted: those columns: Gaussian, Bernoulli, and the size of each multinomial.
    """

    def look_ahead(self, stream: ChunkStream) -> None:
        if self.featurizer.has_paired:
            raise ValueError(f"{self.options.kind!r} cannot emit features of the previous label; use 'memm' or 'crf'")
        super().look_ahead(stream)

    def finish(self, dataset: Dataset) -> None:
        super().finish(dataset)
        matrices = [block.columns["features"] for block in dataset.blocks]
        if self.options.event_model in _EVENT_MODELS:
            self._arrange(np.full(self.featurizer.num_attributes, _EVENT_MODELS[self.options.event_model]))
        else:
            self._arrange(_guess_events(self.featurizer.names(), matrices))
        for rows in matrices:
            self._refuse_negative(rows)

    def initialise(self, model: nn.Module, dataset: Dataset) -> None:
        for module in model.modules():
            if isinstance(module, Gaussian):
                module.standardize(self.collate(block.columns, block.lengths)[1] for block in dataset.blocks)

    def encode(self, chunk: Chunk) -> Columns:
        columns = super().encode(chunk)
        self._refuse_negative(columns["features"])
        return columns

    def collate(self, columns: Columns, lengths: Array) -> tuple[SparseFeatures, Tensor]:
        rows, count = columns["features"], len(self._absent)
        offsets, places, values = rows.offsets, self._places[rows.indices], rows.values
        numbers = np.tile(self._absent, (len(rows), 1))
        if (gaussian := places < count).any():
            cells = rows.row_of_entries()[gaussian], places[gaussian]
            numbers[cells] = 0
            np.add.at(numbers, cells, 1 if values is None else values[gaussian])
            offsets, places = offsets_of(~gaussian)[offsets], places[~gaussian]
            values = None if values is None else values[~gaussian]
        features = SparseFeatures(offsets, places - count, values, num_attributes=len(self._events) - count)
        return features, torch.from_numpy(numbers)

    def event_names(self) -> tuple[list[str], list[str]]:
        """The names of the discrete attributes and of the Gaussian ones, in the order of `emitted`."""
        names = self.featurizer.names(self._places.argsort())
        return names[len(self._absent) :], names[: len(self._absent)]

    def written(self, tables: Iterable[Tensor]) -> list[dict[str, float]]:
        """Rows [N,F] of `emitted` columns as attributes by name. Further tables add outcomes of the multinomials."""
        events, numbers = self.event_names()
        names, sizes = [*numbers, *events], [size for size in self.emitted if isinstance(size, int)]
        single = len(self.emitted) - len(sizes)
        firsts, found = single + offsets_of(np.array(sizes, np.int64))[:-1], list[dict[str, float]]()
        for table in (table.numpy(force=True) for table in tables):
            found = found or [
                dict(zip(numbers, row.tolist())) | {names[at]: bool(row[at]) for at in range(len(numbers), single)}
                for row in table
            ]
            for values, drawn in zip(found, (firsts + table[:, single:].astype(np.int64)).tolist()):
                values.update({names[at]: values.get(names[at], 0) + 1 for at in drawn})
        return found

    def state(self) -> tuple[Json, Arrays]:
        description, arrays = super().state()
        return description, {**arrays, "events": self._events}

    def restore(self, stored: StoredModel, functions: Sequence[Function]) -> None:
        super().restore(stored, functions)
        events, size = stored.under(ENCODING)["events"], self.featurizer.num_attributes
        stored.check_size(size * len(self.code.names))
        if events.shape != (size,) or events.dtype != np.int32 or (events < _GAUSSIAN_OR_MISSING).any():
            raise ValueError("the array 'events' does not give the kind of each attribute")
        self._arrange(events)

    def _arrange(self, events: Array) -> None:
        if not len(events):
            raise ValueError("the training data has no features to emit; check the features, or lower min_count")
        self._events, order = events.astype(np.int32), events.argsort(kind="stable")
        self._places = order.argsort().astype(np.int32)
        gaussians = events[order][: np.count_nonzero(events <= _GAUSSIAN)]
        if len(gaussians) > MAX_GAUSSIANS:
            raise ValueError(
                f"{len(gaussians):,} attributes would be Gaussian, and at most {MAX_GAUSSIANS:,} can be; "
                "for words and other sparse features pass event_model='multinomial'"
            )
        self._absent = np.where(gaussians == _GAUSSIAN, 0, np.nan).astype(np.float32)
        self.emitted: list[str | int] = ["gaussian"] * len(gaussians)
        self.emitted += ["bernoulli"] * int(np.count_nonzero(events == _BERNOULLI))
        self.emitted += np.unique(events[events >= _BAG], return_counts=True)[1].tolist()

    def _refuse_negative(self, rows: Rows) -> None:
        if rows.values is not None and (wrong := (rows.values < 0) & (self._events[rows.indices] > _GAUSSIAN)).any():
            [name] = self.featurizer.names(rows.indices[wrong][:1])
            raise ValueError(
                f"the feature {name!r} is {rows.values[wrong][0]:g}, but {self.options.kind!r} takes it for a count; "
                "train with event_model='gaussian'"
            )


def _guess_events(names: Sequence[str], matrices: Sequence[Rows]) -> Array:
    """The event [A] that suits each attribute.

    Numbers that most rows have are measurements, and sparser ones are counts. True and False are Bernoulli. The values
    of one key ("colour:red", "words=how many") are one multinomial, which for a table's column is a categorical. What
    is left is one bag if it makes up most of the data, and otherwise separate flags.
    """
    size, total = len(names), sum(map(len, matrices))
    entries, zero, numeric, negative = np.zeros(size), *np.zeros((3, size), bool)
    for rows in matrices:
        entries += np.bincount(rows.indices, minlength=size)
        if (values := rows.values) is not None:
            for flags, found in ((zero, values == 0), (numeric, (values != 0) & (values != 1)), (negative, values < 0)):
                flags[rows.indices[found]] = True
    events = np.full(size, _BAG)
    if numeric.any() and entries[numeric].mean() >= total / 2:
        events[numeric] = _GAUSSIAN_OR_MISSING
    elif negative.any():
        events[numeric] = _GAUSSIAN
    if not (numeric & (events == _BAG)).any():
        events[zero & ~numeric] = _BERNOULLI

    numbers = {"": _BAG}
    matches = map(_KEY.match, names)
    keys = np.array([numbers.setdefault(match[0] if match else "", len(numbers)) for match in matches], int)
    keys[events != _BAG] = _BAG
    is_column = (np.bincount(keys) > 1) & (np.bincount(keys, entries) >= _LEAST_COLUMN_SHARE * total)
    events = np.where(is_column[keys] & (events == _BAG), keys, events)
    rest = events == _BAG
    if entries[rest].sum() < entries.sum() / 2 and not numeric[rest].any():
        events[rest] = _BERNOULLI
    return events
