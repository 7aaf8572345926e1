"""Walk all the sequences of a batch together in plain torch, with few operations at each time step.

A device launches every operation by itself, so only what depends on the step before is done a step at a time. The
rest is done for a block of steps at once. Step t takes each sequence's t-th live row, counted from its start or from
its end. A sequence that has run out takes the spare row N, which every buffer has, and nothing needs masking.

An edge adds a label to a state. Edge values are [...,*state,K+1]: no edge leads to the start, so the last is unused.
"""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from torchlinear.kernels import lattice, rows
from torchlinear.kernels.lattice import as_states, where_live

BLOCK_ELEMENTS = 1 << 22
"""The size of a temporary that is still cheap."""
_FEWEST_STEPS, _MOST_STEPS = 4, 64  # in a block

Reduce = Callable[[Tensor], tuple[Tensor, Tensor | None]]


def log_sum(values: Tensor, dim: int) -> Tensor:
    """`logsumexp`, in one operation unless autograd needs the form whose gradient has no NaN."""
    return lattice.normalise(values, dim)[0] if values.requires_grad else values.logsumexp(dim)


def shares_of(values: Tensor, dim: int) -> Tensor:
    """`softmax`, with zeros where all is -inf."""
    return lattice.normalise(values, dim)[1] if values.requires_grad else values.softmax(dim).nan_to_num_(0)


def pull(shares: Tensor, carried: Tensor, extras: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Carry a quantity on the states [B,*state] back through a block, dividing it among the edges by their `shares`.

    Returns what flows through the edges of each step, `extras` included, and what reaches the states before the block.
    """
    flows = []
    for step, share in enumerate(shares):
        flow = share * carried.unsqueeze(1)
        flows.append(flow if extras is None else flow + extras[step])
        carried = flows[-1].sum(-1)
    return torch.stack(flows), carried


class Steps:
    """The live rows of a batch by time step, and their scores.

    Attributes:
        scores: the scores, with 0 in dead rows.
        previous: [N+1], the live row before each, or N.
        last: [B], each sequence's last live row, or N.
        counts: [B], its number of live rows.
    """

    def __init__(self, scores: Tensor, transitions: Tensor, offsets: Tensor, live: Tensor, length: int) -> None:
        self.transitions, self.offsets, self.live = transitions, offsets, live
        self.size, self.batch = scores.shape[0], offsets.shape[0] - 1
        self._index_rows(length)
        self.scores = where_live(live, scores, 0)

        # An edge's score is split into an emission, which the new state alone decides, and a move. A constant that is
        # added to all of a token's scores goes to the emissions, where a sweep cancels it exactly.
        self._table = as_states(transitions[..., :-1], -math.inf)
        self._pairs: Tensor | None = None
        emissions = self.padded(self.scores)
        if scores.dim() > transitions.dim():
            oldest = self.previous if transitions.dim() == 2 else self.previous[self.previous]
            is_start = torch.arange(len(transitions), device=scores.device) == len(transitions) - 1
            read = (oldest == self.size)[:, None] == is_start
            emissions = torch.where(read.view(*read.shape, *[1] * (scores.dim() - 2)), emissions, -math.inf)
            best = lattice.peak(emissions, 1)
            self._pairs, emissions = emissions - best, best[:, 0]
        self._emissions = emissions if emissions.dim() == transitions.dim() else emissions[:, None]
        fitting = BLOCK_ELEMENTS // max(1, self.batch * transitions.numel())
        self._block = min(_MOST_STEPS, max(_FEWEST_STEPS, fitting))

    def _index_rows(self, length: int) -> None:
        size, device = self.size, self.live.device
        before = torch.cat([self.offsets.new_zeros(1), self.live.cumsum(0)])
        rank = torch.where(self.live, before[:-1], size)
        row_of_rank = rank.new_zeros(size + 1).scatter(0, rank, torch.arange(size, device=device))
        bounds = before[self.offsets]
        self.counts = bounds.diff()
        step = torch.arange(max(1, length), device=device)[:, None]
        self._onwards, self._backwards = (
            torch.where(step < self.counts, row_of_rank[ranks.clamp(0, size)], size)
            for ranks in (bounds[:-1] + step, bounds[1:] - 1 - step)
        )
        self.last = self._backwards[0]
        self.previous = rank.new_full((size + 1,), size).index_put((self._backwards[:-1],), self._backwards[1:])

    def blocks(self, backwards: bool = False) -> Iterator[Tensor]:
        """Yield the rows [S,B] of S steps at a time, from the start of each sequence or from its end."""
        yield from (self._backwards if backwards else self._onwards).split(self._block)

    def buffer(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Return zeros [N+1,*shape]."""
        return self.transitions.new_zeros(self.size + 1, *shape, dtype=dtype)

    def padded(self, scores: Tensor) -> Tensor:
        """Give values shaped like the scores a spare row, and an entry for the edge that leads to the start."""
        return torch.nn.functional.pad(scores, (0, 1, *[0, 0] * (scores.dim() - 2), 0, 1))

    def moves(self, block: Tensor) -> Tensor:
        """Return [S,B or 1,*state,K+1]: each edge's score, less the emission of the state that it leads to."""
        if self._pairs is None:
            return self._table.expand(len(block), 1, *self._table.shape)
        return self._pairs[block] + self._table

    def edges(self, block: Tensor) -> Tensor:
        """Return [S,B,*state,K+1]: each edge's score, less a constant a row."""
        emissions = self._emissions[block]
        peaks = lattice.peak(emissions[..., :-1], tuple(range(2, emissions.dim())))
        return self.moves(block) + (emissions - peaks).unsqueeze(2)

    def sweep(self, alpha: Tensor, reduce: Reduce) -> tuple[Tensor, Tensor, Tensor | None]:
        """Run from `alpha` [B,*state,k] to the end. `reduce` turns the ways [B,oldest,*state,k] into a state to k.

        Returns alpha after each row, with the start in the spare row; each row's shift [N]; and the choices that
        `reduce` made, if it makes any.
        """
        first, axes = alpha[:1], tuple(range(1, alpha.dim()))
        alphas, shifts, choices = self.buffer(*alpha.shape[1:]), self.buffer(), None
        for block in self.blocks():
            found = []
            for moves, emission in zip(self.moves(block).unsqueeze(-1), self._emissions[block].unsqueeze(-1)):
                message, choice = reduce(alpha.unsqueeze(-2) + moves)
                shift = (message + emission).detach().amax(axes, keepdim=True).nan_to_num_(math.nan, math.inf, 0)
                alpha = (emission - shift) + message  # in this order, a large shift cannot round the message away
                found.append((alpha, shift, choice))
            alphas[block] = torch.stack([alpha for alpha, _, _ in found])
            shifts[block] = torch.stack([shift for _, shift, _ in found]).view(block.shape)
            if made := [choice for _, _, choice in found if choice is not None]:
                if choices is None:
                    choices = self.buffer(*alpha.shape[1:], dtype=torch.int32)
                choices[block] = torch.stack(made).int()
        if self.batch:
            alphas[-1:] = first
        return alphas, shifts[:-1], choices

    def forward(self) -> tuple[Tensor, Tensor]:
        """Return alpha [N+1,*state], summed over paths, and each row's shift [N]."""
        start = lattice.start(self.batch, self.transitions).unsqueeze(-1)
        alphas, shifts, _ = self.sweep(start, lambda ways: (log_sum(ways, 1), None))
        return alphas.squeeze(-1), shifts

    def posterior(self, alphas: Tensor, block: Tensor) -> Tensor:
        """Return [S,B,*state,K+1]: P(oldest label | next state)."""
        return shares_of(alphas[self.previous[block]].unsqueeze(-1) + self.moves(block), 2)

    def occupancies(self, alphas: Tensor, last: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """From the distribution of the `last` state, yield each block backwards, its posterior and edge marginals."""
        for block in self.blocks(backwards=True):
            posterior = self.posterior(alphas, block)
            edges, last = pull(posterior, last)
            # Dividing by a sum that is 1 but for rounding keeps the rounding from building up along the sequence.
            total = rows.column(last.detach().flatten(1).sum(1), last.dim())
            last = last / torch.where(total > 0, total, 1)
            yield block, posterior, edges

    def onto_scores(self, edges: Tensor) -> Tensor:
        """Sum a block's edge values down to [S,B,...], where each row is shaped like a row of scores."""
        while edges.dim() > self.scores.dim() + 1:
            edges = edges.sum(2)
        return edges[..., :-1]

    def paths(self, labels: Tensor, found: Tensor) -> Tensor:
        """Turn a buffer [N+1,S] into [S,N], with -100 at dead rows and in the paths not `found` [B,S]."""
        keep = self.live[:, None] & found[rows.owners(self.offsets, self.size)]
        return torch.where(keep, labels[:-1], rows.IGNORE).T.contiguous()
