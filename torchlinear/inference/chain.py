"""The distribution that every Markov model returns, and all inference on it.

    p(y) = exp(score(y)) / Z,    score(y) = sum_t (scores[t, y_t] + transitions[y_t-1, y_t]) + transitions[y_T, stop]

Lafferty, McCallum and Pereira 2001.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torchlinear.inference import arguments, diagnosis, spans, stepwise
from torchlinear.inference.layout import Layout
from torchlinear.kernels import backends, fused, lattice, ops, rows
from torchlinear.kernels.rows import IGNORE
from torchlinear.text.labels.windows import Span


class Chain:
    """A batch of distributions over label sequences.

    A masked position does not exist: its scores are never read and its neighbours are linked. Results are in
    float32, or in float64 if either input is, and are differentiable.

    Args:
        scores: [B,T,K], or [B,T,K+1,K] if they depend on the previous label (K at the first token). -inf forbids.
        transitions: [K+1,K+1], or [K+1,K+1,K+1] for second order; earlier labels first; K is start or stop.
        mask: [B,T] of any dtype, zero where there is no token; or a `Layout`, and then N stands for B,T throughout.

    Attributes:
        scores: the scores as rows, [N,K] or [N,K+1,K]; a `DependencyNetwork`'s are [N,K+1,K+1,K].
        layout: where the sequences lie among the rows.
        shape: the shape of a batch of labels, (B,T) or (N,).
    """

    # [N]: what was taken out of each row's scores to keep them precise. It changes only log Z and the scores of paths.
    _constants: Tensor | None = None

    def __init__(self, scores: Tensor, transitions: Tensor, mask: Tensor | Layout | None = None) -> None:
        sizes = tuple(transitions.shape)
        if len(sizes) not in (2, 3) or sizes != sizes[:1] * len(sizes) or sizes[0] < 2:
            remedy = "; for a table for each sequence, use Chain.per_sequence" if len(sizes) == 3 else ""
            raise ValueError(f"transitions must have shape [K+1,K+1] or [K+1,K+1,K+1], not {list(sizes)}{remedy}")
        self.scores, self.layout, self.shape = arguments.pack(scores, mask, sizes[0] - 1)
        if transitions.device != scores.device:
            raise ValueError(f"the model must be on {scores.device} with the scores, not on {transitions.device}")
        dtype = torch.float64 if torch.float64 in (scores.dtype, transitions.dtype) else torch.float32
        self.transitions = transitions if transitions.dtype == dtype else transitions.to(dtype)

    @staticmethod
    def per_sequence(scores: Tensor, transitions: Tensor, mask: Tensor | Layout | None = None) -> "Chain":
        """Return a first-order chain in which each sequence has its own `transitions` [B,K+1,K+1]."""
        if transitions.dim() != 3:
            raise ValueError(f"transitions must have shape [B,K+1,K+1], not {list(transitions.shape)}")
        chain = Chain(scores, transitions.new_zeros(transitions.shape[1:]), mask)
        offsets = chain.layout.offsets
        arguments.expect("transitions", transitions, (offsets.shape[0] - 1, *chain.transitions.shape), scores)
        centred, constants = chain.split_scores()
        tables = transitions.to(centred.dtype)[rows.owners(offsets, centred.shape[0])]
        stops = lattice.where_live(~rows.neighbours(offsets, chain.live, 1)[1], tables[:, :-1, -1], 0)
        return chain.with_scores(stepwise.add_scores(centred, tables[..., :-1] + stops[:, None]), constants=constants)

    @property
    def live(self) -> Tensor:
        """Bool [N]: the rows that are tokens."""
        return rows.live_rows(self.scores, self.layout.mask)

    @property
    def num_labels(self) -> int:
        """K."""
        return self.scores.shape[-1]

    @property
    def order(self) -> int:
        """How many earlier labels a transition sees: 1 or 2."""
        return self.transitions.dim() - 1

    @property
    def backend(self) -> str:
        """The kernels that serve this chain: "numba", "triton" or "reference"."""
        return backends.backend_for(self.scores, self.transitions)

    def log_partition(self) -> Tensor:
        """Return log Z [B]: 0 for an empty sequence, and -inf for one with no legal path."""
        log_z = ops.forward_backward(*self.kernel_inputs())[0]
        self._refuse_nan(log_z)
        return log_z if self._constants is None else log_z + self._constant()

    def score(self, labels: Tensor) -> Tensor:
        """Return the unnormalised log-probability [B] of `labels` [B,T], or [B,S] of paths [B,S,T] (packed: [S,N])."""
        if arguments.has_many_paths(labels, self.shape):
            paths, missing = arguments.path_rows(labels, self.shape, self.scores, self.layout)
            scores = torch.where(missing, -math.inf, self._score(paths))
        else:
            scores = self._score(arguments.complete_rows(labels, self.shape, self.scores, self.layout))
        return scores if self._constants is None else scores + rows.column(self._constant(), scores.dim())

    def log_prob(self, labels: Tensor) -> Tensor:
        """Return log p(labels) [B] for `labels` [B,T], or [B,S] for S paths as `sample` and `topk` give them.

        It is -inf for an illegal path, and for one of S paths that is all -100. Else -100 is refused at a token.
        """
        if arguments.has_many_paths(labels, self.shape):
            chain = self.centred()
            scores = chain.score(labels)
            return torch.where(scores == -math.inf, -math.inf, scores - chain.log_partition()[:, None])
        path = arguments.complete_rows(labels, self.shape, self.scores, self.layout)
        nll = ops.forward_backward(*self.kernel_inputs(), path)[0]
        self._refuse_nan(nll)
        return -nll

    def marginals(self) -> Tensor:
        """Return p(y_t = k) as [B,T,K], zero where masked."""
        log_z, marginals = fused.marginals(*self.kernel_inputs())
        self._refuse_infinite(log_z)
        return self._unpack(lattice.onto_scores(marginals, 2))

    def log_marginals(self) -> Tensor:
        """Return log p(y_t = k) as [B,T,K]: finite however small, and -inf only where it is forbidden or masked."""
        logits = self._label_logits()
        self._refuse_infinite(logits.detach().amax(1))
        return self._unpack(lattice.where_live(self.live, stepwise.log_softmax(logits), -math.inf))

    def pairwise_marginals(self) -> Tensor:
        """Return p(previous label = j, y_t = k) as [B,T,K+1,K]; j is K at the first token. Zero where masked."""
        return self._unpack(lattice.onto_scores(self.with_scores(self._widened(3))._expectations()[1], 3))

    def viterbi(self) -> Tensor:
        """Return the most probable labels [B,T], -100 where masked."""
        labels, best = ops.viterbi(*self.kernel_inputs())
        self._refuse_infinite(best)
        return labels.view(*self.shape)

    def posterior_decode(self) -> Tensor:
        """Return [B,T]: the legal path with the most labels right in expectation, -100 where masked.

        Where nothing is forbidden, that is the most probable label at each position.
        """
        return self._legal_paths(lattice.onto_scores(self._expectations()[1].detach(), 2)).viterbi()

    def topk(self, k: int) -> tuple[Tensor, Tensor]:
        """Return the k best paths [B,k,T] and their log-probabilities [B,k]; -100 and -inf where there are fewer.

        With a `Layout` the paths are [k,N].
        """
        if k < 1:
            raise ValueError(f"k must be at least 1, not {k}")
        chain = self.centred()
        paths, scores = ops.topk(*chain.kernel_inputs(), k)
        self._refuse_infinite(scores[:, 0])
        found = scores.isfinite()
        if torch.is_grad_enabled() and (chain.scores.requires_grad or chain.transitions.requires_grad):
            scores = chain._score(paths.T.clamp(min=0))
        log_probs = torch.where(found, scores - chain.log_partition()[:, None], -math.inf)
        return self._unpack_paths(paths), log_probs

    def sample(self, count: int | None = None, *, generator: torch.Generator | None = None) -> Tensor:
        """Draw exact samples: [B,T], or [B,count,T] if `count` is given ([count,N] with a `Layout`)."""
        if count is not None and count < 1:
            raise ValueError(f"count must be at least 1, not {count}")
        device = self.scores.device
        dtype = torch.float64 if rows.has_float64(device) else torch.float32
        size = count or 1, self.scores.shape[0]
        if generator is None:  # with dynamic shapes, the compiler refuses even generator=None
            uniforms = torch.rand(size, dtype=dtype, device=device)
        else:
            uniforms = torch.rand(size, dtype=dtype, device=device, generator=generator)
        paths = ops.sample(*self.kernel_inputs(), uniforms)
        if ops.readable(paths) and ((paths[0] == IGNORE) & self.live).any():
            self.check()
        return paths.view(self.shape) if count is None else self._unpack_paths(paths)

    def rsample(self, count: int | None = None, *, generator: torch.Generator | None = None) -> Tensor:
        """Draw exact samples as one-hot labels, [B,T,K] or [B,count,T,K], zero where masked.

        Their gradient is that of the marginals: the straight-through estimator.
        """
        marginals = self.marginals() if count is None else self.marginals().unsqueeze(-3)
        labels = self.sample(count, generator=generator)
        one_hot = labels[..., None] == torch.arange(self.num_labels, device=labels.device)
        return one_hot + (marginals - marginals.detach())

    def entropy(self) -> Tensor:
        """Return the entropy of each sequence's distribution [B], in nats."""

        def entropy(scores: Tensor, transitions: Tensor, *_: object) -> Tensor:
            chain = self.with_scores(scores, transitions).centred()
            log_z, marginals, counts = chain._expectations()
            return _not_negative(log_z - chain._expected(marginals, counts, chain.scores, chain.transitions))

        return fused.loss(entropy, *self.kernel_inputs(), None, None, "none")

    def kl(self, other: "Chain") -> Tensor:
        """Return KL(self || other) [B], for a chain over the same positions; inf if it forbids a path of this one."""
        if (other.shape, other.num_labels, len(other.layout)) != (self.shape, self.num_labels, len(self.layout)):
            raise ValueError(
                f"kl needs chains of one shape: {list(self.shape)} with {self.num_labels} labels "
                f"is not {list(other.shape)} with {other.num_labels}"
            )
        if ops.readable(self.scores) and not (
            self.live.equal(other.live) and self.layout.offsets.equal(other.layout.offsets)
        ):
            raise ValueError("kl needs chains over the same positions, but their masks differ")
        p, q = self.centred()._like(other), other.centred()._like(self)
        log_z, marginals, counts = p._expectations()
        gaps = _gap(p.scores, q.scores), _gap(p.transitions, q.transitions)
        divergence = p._expected(marginals, counts, *gaps) - log_z + q.log_partition()
        # Paths that only the other forbids may be too improbable to show in the marginals, so look for them exactly.
        return torch.where(p._forbidden_by(q) > 0, math.inf, _not_negative(divergence))

    def span_log_prob(self, queries: Sequence[Span]) -> Tensor:
        """Return [S]: for each `Span`, the log-probability of its labels and of the conditions on its neighbours."""
        log_probs = spans.log_probs(queries, self.centred().scores, self.transitions, self.layout)
        self._refuse_nan(log_probs)
        return -_not_negative(-log_probs)

    def tempered(self, temperature: float | Tensor) -> "Chain":
        """Return the chain with scores and transitions divided by `temperature`, which may be a learnt scalar."""
        if isinstance(temperature, Tensor) and temperature.numel() != 1:
            raise ValueError(f"the temperature must be one number, not a tensor of shape {list(temperature.shape)}")
        if (not isinstance(temperature, Tensor) or ops.readable(temperature)) and not 0 < temperature < math.inf:
            raise ValueError(f"the temperature must be above 0 and finite, not {temperature}")
        divisor = temperature.reshape(()) if isinstance(temperature, Tensor) else temperature
        scores, constants = self.split_scores()
        # Dividing -inf would give the temperature a gradient of NaN.
        scores, table = (
            torch.where(part == -math.inf, -math.inf, torch.where(part == -math.inf, 0, part) / divisor)
            for part in (scores, self.transitions)
        )
        return self.with_scores(scores, table, constants=constants / divisor)

    def detach(self) -> "Chain":
        """Return the same distribution with no gradient."""
        constants = None if self._constants is None else self._constants.detach()
        return self.with_scores(self.scores.detach(), self.transitions.detach(), constants=constants)

    def __len__(self) -> int:
        return len(self.layout)

    def __getitem__(self, index: arguments.Index) -> "Chain":
        """Return the chain of some of the sequences. An integer gives a batch of one."""
        kept, layout, shape = arguments.select(index, self.layout, self.shape)
        constants = None if self._constants is None else self._constants[kept]
        chain = self.with_scores(self.scores[kept], constants=constants)
        chain.layout, chain.shape = layout, shape
        return chain

    def restrict(self, labels: Tensor | None = None, transitions: Tensor | None = None) -> "Chain":
        """Return this chain given that only some paths may occur. Its log Z sums over those alone.

        Args:
            labels: bool [B,T,K], the labels allowed at each position; or integers [B,T], which pin a label
                wherever they are not -100.
            transitions: bool [K+1,K+1], or shaped like the chain's own: the transitions allowed.
        """
        scores, table = self.scores, self.transitions
        if labels is not None:
            allowed = arguments.allowed_rows(labels, self.shape, self.scores, self.layout)
            scores = torch.where(rows.widened(allowed, scores.dim()), scores, -math.inf)
        if transitions is not None:
            arguments.expect("transitions", transitions, tuple(table.shape[-max(2, transitions.dim()) :]), table)
            if transitions.dtype != torch.bool:
                raise TypeError(f"transitions must be bool, True where allowed, not {transitions.dtype}")
            table = torch.where(transitions, table, -math.inf)
        return self.with_scores(scores, table, constants=self._constants)

    def check(self, labels: Tensor | None = None) -> None:
        """Raise ValueError, naming the position, for NaN, a sequence with no legal path, or bad gold `labels` [B,T].

        On the CPU in eager mode this happens by itself. Elsewhere nothing may wait for the device, so such input
        gives an infinite loss or a row of -100, and this call says why.
        """
        gold = None if labels is None else arguments.label_rows(labels, self.shape, self.scores)
        live = rows.live_rows(self.scores, self.layout.mask, gold)
        scores, table = self.scores.detach().to(self.transitions.dtype), self.transitions.detach()
        diagnosis.check_values(scores, table, self.layout, live)
        if gold is None:
            diagnosis.check_paths(scores, table, self.layout, live)
        else:
            diagnosis.check_labels(gold, live, self.layout, self.num_labels)
            diagnosis.check_gold(scores, table, self.layout, live, gold)

    def __repr__(self) -> str:
        return f"Chain(shape={list(self.shape)}, num_labels={self.num_labels}, order={self.order})"

    def with_scores(
        self, scores: Tensor, transitions: Tensor | None = None, *, constants: Tensor | None = None
    ) -> "Chain":
        """Return a chain over the same rows with other packed `scores`, and perhaps other transitions.

        `constants` [N] count as added to all the scores of each row.
        """
        chain = object.__new__(Chain)
        chain.scores, chain.shape, chain.layout, chain._constants = scores, self.shape, self.layout, constants
        chain.transitions = self.transitions if transitions is None else transitions
        return chain

    def masked(self, keep: Tensor) -> "Chain":
        """Return this chain without the rows where bool `keep` [N] is False."""
        chain, layout = self.with_scores(self.scores, constants=self._constants), self.layout
        chain.layout = Layout(layout.offsets, layout.length, keep if layout.mask is None else layout.mask & keep)
        return chain

    def centred(self) -> "Chain":
        """Return the same probabilities with each row's best score at 0, so that sums of scores stay precise.

        Its scores are in the dtype of the results, with 0 in dead rows, so arithmetic on them is safe.
        """
        scores = self._clean_scores()
        return self.with_scores(scores - _peaks(scores))

    def split_scores(self) -> tuple[Tensor, Tensor]:
        """Return the centred scores, and the constants [N] that they lack."""
        scores = self._clean_scores()
        peaks = _peaks(scores)
        return scores - peaks, peaks.flatten() if self._constants is None else peaks.flatten() + self._constants

    def kernel_inputs(self) -> tuple[Tensor, Tensor, Tensor, Tensor | None, int]:
        """Return the arguments that every chain kernel starts with."""
        return self.scores, self.transitions, self.layout.offsets, self.layout.mask, self.layout.length

    def _constant(self) -> Tensor:
        assert self._constants is not None
        return rows.sum_by_sequence(torch.where(self.live, self._constants, 0), self.layout.offsets)

    def _clean_scores(self) -> Tensor:
        scores = self.scores.to(self.transitions.dtype)
        return scores if self.layout.mask is None else lattice.where_live(self.layout.mask, scores, 0)

    def _label_logits(self) -> Tensor:
        return stepwise.label_logits(self.centred().scores, self.transitions, self.layout)

    def _legal_paths(self, scores: Tensor) -> "Chain":
        """Return a chain with these `scores` [N,K] and no others, which forbids what this one forbids."""
        table = torch.where(self.transitions == -math.inf, -math.inf, 0.0).to(scores.dtype)
        scores = rows.widened(scores, self.scores.dim())
        return self.with_scores(torch.where(self.scores == -math.inf, -math.inf, scores), table)

    def _widened(self, dimensions: int) -> Tensor:
        """Return the scores with at least so many axes, repeated for the earlier labels that they do not see."""
        scores = rows.widened(self.scores, dimensions)
        return scores.expand(-1, *[self.num_labels + 1] * (scores.dim() - 2), -1)

    def _like(self, other: "Chain") -> "Chain":
        """Return the same distribution in a form (order, paired scores, dtype) that can hold `other` too."""
        dtype = torch.promote_types(self.transitions.dtype, other.transitions.dtype)
        table = self.transitions.expand(other.transitions.shape) if other.order > self.order else self.transitions
        return self.with_scores(self._widened(other.scores.dim()).to(dtype), table.to(dtype))

    def _forbidden_by(self, other: "Chain") -> Tensor:
        """Return [B]: the most steps that `other` forbids on any legal path of this chain."""
        marks = [
            torch.where(own == -math.inf, -math.inf, (theirs == -math.inf).to(own.dtype))
            for own, theirs in ((self.scores, other.scores), (self.transitions, other.transitions))
        ]
        return ops.viterbi(*self.with_scores(marks[0], marks[1]).kernel_inputs())[1]

    def _expectations(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return log Z [B], marginals shaped like the scores, and each sequence's expected transition counts."""
        results = ops.forward_backward(*self.kernel_inputs(), marginals=True)
        self._refuse_infinite(results[0])
        return results

    def _expected(self, marginals: Tensor, counts: Tensor, by_row: Tensor, by_table: Tensor) -> Tensor:
        """Return [B]: the expectation of a score with these two parts, taking 0 * inf as 0."""
        by_row, by_table = (torch.where(part.isinf(), 0, part) for part in (by_row, by_table))
        emitted = rows.sum_by_sequence((marginals * by_row).flatten(1).sum(1), self.layout.offsets)
        return emitted + (counts * by_table).flatten(1).sum(1)

    def _score(self, labels: Tensor) -> Tensor:
        terms = rows.path_terms(self.scores, self.transitions, self.layout.offsets, self.live, labels)
        return rows.sum_by_sequence(terms, self.layout.offsets)

    def _unpack(self, values: Tensor) -> Tensor:
        return values.reshape(*self.shape, *values.shape[1:])

    def _unpack_paths(self, paths: Tensor) -> Tensor:
        return paths if len(self.shape) == 1 else paths.view(paths.shape[0], *self.shape).transpose(0, 1).contiguous()

    def _refuse_nan(self, values: Tensor) -> None:
        if ops.readable(values) and values.isnan().any():
            self.check()

    def _refuse_infinite(self, values: Tensor) -> None:
        if ops.readable(values) and not math.isfinite(sum(values.tolist())):
            self.check()


def _peaks(scores: Tensor) -> Tensor:
    """Return each row's best score, shaped to be subtracted; 0 where it is not finite."""
    return scores.detach().amax(tuple(range(1, scores.dim())), keepdim=True).nan_to_num(0, 0, 0)


def _gap(first: Tensor, second: Tensor) -> Tensor:
    """Return first - second, and 0 where either is -inf."""
    return torch.where((first == -math.inf) | (second == -math.inf), 0, first - second)


def _not_negative(values: Tensor) -> Tensor:
    """Remove rounding below zero, and leave the gradient as it is."""
    return values - values.detach().clamp(max=0)
