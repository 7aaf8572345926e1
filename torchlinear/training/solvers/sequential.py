"""The base of the solvers that learn from one sequence at a time: it hands the model and data to a compiled loop.

W weights, N rows, B sequences, K labels, H histories. A classifier's example is a sequence of one token.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchlinear.inference import arguments
from torchlinear.inference.layout import Layout
from torchlinear.kernels import rows
from torchlinear.kernels.online import LOSS, SCALE, STEPS, Array, Chunk, Learner, Rule, Structure, Term
from torchlinear.models.crf import CRF
from torchlinear.models.encoders import JointLinear
from torchlinear.models.log_linear import LogLinear
from torchlinear.models.sparse import SparseLinear
from torchlinear.training.batches import Batch
from torchlinear.training.objective import Objective
from torchlinear.training.solvers.base import Solver
from torchlinear.training.solvers.linear import LinearEncoder, add_scores, linear_model, parts

Turn = tuple[Chunk, Array]  # a chunk, and the sequences of it to visit

# Batches that are all in memory take turns of about this many tokens, which mixes them almost as one shuffle would.
_TOKENS_IN_A_TURN = 1024
_STATE = ("weights", "lags", "variances", "totals")


class SequentialSolver(Solver):
    """Visits the sequences in a new random order in each iteration, whatever batches they come in."""

    calls_loss = False

    def start(self, objective: Objective) -> None:
        super().start(objective)
        name = type(self).__name__
        self._model = linear_model(objective.model, name)
        if objective.device.type != "cpu":
            raise ValueError(
                f"{name} learns from one sequence at a time and runs only on the CPU, but the model is on "
                f"{objective.device}; train it there and move it afterwards, or use LBFGS or MiniBatch"
            )
        sizes = [parameter.numel() for parameter in objective.parameters.values()]
        self._bases = dict(zip(map(id, objective.parameters.values()), np.cumsum([0, *sizes]).tolist()))
        self._dtype = objective.zeros().numpy().dtype
        self._structure = self._describe_model()
        held = isinstance(objective.source, list | tuple)
        self._held = [self._describe_batch(batch) for batch in objective.batches()] if held else None

    def state_dict(self) -> dict[str, Any]:
        return {name: torch.from_numpy(getattr(self._learner, name)) for name in _STATE}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name in _STATE:
            getattr(self._learner, name)[:] = state[name].numpy()

    def _prepare(self, *, directions: bool, averages: bool = False, variance: float | None = None) -> None:
        """Make the learner, at the model's present weights."""
        size = self.objective.size
        totals = np.zeros(5)
        totals[[STEPS, SCALE]] = 1
        self._learner = Learner(
            weights=self.objective.read_weights().numpy(),
            lags=np.zeros(size * averages),
            variances=np.full(0 if variance is None else size, variance or 0, self._dtype),
            direction=np.zeros(size * directions, self._dtype),
            touched=np.empty(size * directions, np.int64),
            marks=np.zeros(size * directions, np.bool_),
            totals=totals,
        )

    def _learn(self, rule: Rule, turns: Iterable[Turn]) -> bool:
        """Apply the rule to each sequence of the turns. Return False, at once, if a loss is not finite."""
        from torchlinear.kernels.cpu.online import learn

        self._learner.totals[LOSS:] = 0
        return all(learn(chunk, self._structure, rule, self._learner, sequences) for chunk, sequences in turns)

    def _turns(self) -> Iterator[Turn]:
        """One shuffled pass over the data."""
        source = self.objective.source
        if self._held is not None:
            turns = []
            for chunk in self._held:
                count = 1 if len(self._held) == 1 else max(1, len(chunk.rows) // _TOKENS_IN_A_TURN)
                turns += [(chunk, piece) for piece in np.array_split(_shuffled(len(chunk.weights)), count)]
            yield from (turns[number] for number in _shuffled(len(turns)))
            return
        batches = (source[int(number)] for number in _shuffled(len(source))) if isinstance(source, Sequence) else source
        for batch in batches:
            chunk = self._describe_batch(self.objective.read(batch).to(self.objective.device))
            yield chunk, _shuffled(len(chunk.weights))

    @torch.no_grad()
    def _describe_model(self) -> Structure:
        model, size = self._model, self._model.num_labels
        closing, cells = np.zeros(size, self._dtype), [np.empty((0, 3), np.uint32)]
        if isinstance(model, LogLinear):
            reference = -1 if model.reference is None else model.reference
            return Structure(np.zeros((size + 1, size + 1), self._dtype), cells[0], 1, True, closing, reference)
        transitions = model.transitions
        zeros = {name: torch.zeros_like(value) for name, value in transitions.named_parameters() if value.requires_grad}
        table = torch.func.functional_call(transitions, zeros, ())
        for level in (transitions, transitions.lower):
            if level is not None and level.weight.requires_grad:
                slots = self._bases[id(level.weight)] + torch.arange(level.weight.numel()).view(level.weight.shape)
                free = level.free.expand(table.shape) & table.isfinite()
                places = free.reshape(-1, size + 1).nonzero()
                cells.append(torch.cat([places, slots.expand(table.shape)[free][:, None]], dim=1).numpy())
        closing[(table[..., :-1, -1] == -math.inf).reshape(-1, size).all(0).numpy()] = -math.inf
        listed = np.concatenate(cells).astype(np.uint32, order="C")
        return Structure(
            self._array(table.reshape(-1, size + 1)), listed, model.order, not isinstance(model, CRF), closing, -1
        )

    @torch.no_grad()
    def _describe_batch(self, batch: Batch) -> Chunk:
        """Check every size that the loop will rely on. It checks the labels itself."""
        model, size, count = self._model, self._model.num_labels, batch.labels.numel()
        terms: list[Term] = []
        constants = []
        for part in parts(model, batch, type(self).__name__):
            if part.linear is None:
                constants.append(part.encoder(part.inputs))
            else:
                terms += self._terms(part.linear, part.inputs, count)
        layout, constant = self._layout(batch), add_scores(constants) if constants else None
        if isinstance(model, LogLinear) and batch.mask is not None:
            arguments.expect("mask", batch.mask, (count, size), batch.labels)
            constant = torch.where(batch.mask != 0, 0.0 if constant is None else constant, -math.inf)
        widths = {term.width * term.fold for term in terms}
        if constant is not None and count:
            widths.add(constant.numel() // count if constant.shape[: batch.labels.dim()] == batch.labels.shape else 0)
        if count and not widths <= {size, size if isinstance(model, LogLinear) else size * (size + 1)}:
            raise ValueError(
                f"the inputs must give {size} scores (or {size + 1} x {size} in a chain) for each of the {count} "
                f"labels of a batch, but they give {sorted(widths)}"
            )
        num_outputs, table = max(widths | {size}), np.empty((0, 0), self._dtype)
        if constant is not None and count:
            table = self._array(constant.reshape(count, -1, size).expand(-1, num_outputs // size, -1).flatten(1))
        labels = batch.labels.flatten().long()
        live = rows.live_rows(labels, layout.mask, labels)
        offsets = nn.functional.pad(rows.live_counts(layout.offsets, live).cumsum(0), (1, 0))
        given = arguments.loss_weights(batch.weights, "sum", len(layout), torch.empty(0, dtype=torch.float64))
        weights = np.ones(len(layout)) if given is None else np.ascontiguousarray(given.numpy(force=True))
        live_rows, gold = np.flatnonzero(live.numpy()), labels.contiguous().numpy()
        return Chunk(tuple(terms), table, live_rows, offsets.numpy(), gold, weights, num_outputs)

    def _layout(self, batch: Batch) -> Layout:
        size, labels = self._model.num_labels, batch.labels
        if not isinstance(self._model, LogLinear):
            return arguments.pack(torch.zeros(()).expand(*labels.shape, size), batch.mask, size)[1]
        arguments.expect("labels", labels, (labels.numel(),), labels)
        return Layout(torch.arange(len(labels) + 1), 1)

    def _terms(self, linear: LinearEncoder, inputs: Any, count: int) -> Iterator[Term]:
        """The weight and the bias of one layer, as terms over `count` tokens."""
        unlisted = np.empty(0, np.int32)
        pairs: tuple[Array, Array] = unlisted, unlisted
        if isinstance(linear, SparseLinear):
            pattern, width, strides = linear.pattern(inputs), linear.num_outputs, (linear.num_outputs, 1)
            values = torch.empty(0) if pattern.values is None else pattern.values
            matrix = pattern.offsets.numpy(), pattern.indices.numpy(), self._array(values)
            if pattern.pair_offsets is not None and pattern.pair_outputs is not None:
                pairs = pattern.pair_offsets.numpy(), pattern.pair_outputs.numpy()
        else:
            columns = linear.weight.shape[-1]
            if not isinstance(inputs, Tensor) or inputs.shape[-1:] != (columns,):
                found = list(inputs.shape) if isinstance(inputs, Tensor) else type(inputs).__name__
                raise ValueError(f"{type(linear).__name__} takes a tensor [..., {columns}], got {found}")
            width, strides = (1, (1, 1)) if isinstance(linear, JointLinear) else (linear.out_features, (1, columns))
            matrix = self._full_rows(inputs.reshape(-1, columns))
        height = len(matrix[0]) - 1
        fold = height // max(1, count)
        if fold * count != height or (fold > 1 and width > 1):
            raise ValueError(f"a batch has {count} labels, but {height} rows of features")
        if not linear.weight.requires_grad:
            raise ValueError(
                f"{type(self).__name__} cannot train a layer's bias alone; unfreeze its weight or use LBFGS"
            )
        yield Term(*matrix, *pairs, self._bases[id(linear.weight)], *strides, width, fold)
        if (bias := getattr(linear, "bias", None)) is not None:
            if not bias.requires_grad:
                raise ValueError(f"{type(self).__name__} cannot train a layer whose bias is frozen; use LBFGS")
            yield Term(
                *self._full_rows(torch.ones(height, 1)), unlisted, unlisted, self._bases[id(bias)], 0, 1, width, fold
            )

    def _full_rows(self, matrix: Tensor) -> tuple[Array, Array, Array]:
        height, columns = matrix.shape
        indices = np.tile(np.arange(columns, dtype=np.int32), height)
        return np.arange(height + 1) * columns, indices, self._array(matrix.flatten())

    def _array(self, tensor: Tensor) -> Array:
        return tensor.to(self.objective.dtype).contiguous().numpy(force=True)


def _shuffled(count: int) -> Array:
    return torch.randperm(count).numpy()
