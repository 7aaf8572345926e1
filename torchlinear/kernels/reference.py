"""The chain kernels in plain torch, for any device and with no host sync. They define the results.

    score(y) = sum_t (scores[t, y_t] + transitions[y_t-1, y_t]) + transitions[y_T, stop]
    log Z    = log sum_y exp score(y)

The forward sweep is Rabiner's (1989), in log space and recentred at each step. The backward sweep carries
the state's distribution back through P(oldest label | next state), so it needs no second set of messages.

Every back end takes the same arguments:

    scores       [N,K], or paired [N,K+1,K] when they depend on the previous label (K at the first token)
    transitions  [K+1,K+1] or [K+1,K+1,K+1], in float32 or float64; index K is start or stop
    offsets      [B+1]; `length` is at least the most rows of any sequence
    mask         bool [N] or None. A row that is masked or labelled -100 is never read.

Only the reference takes scores [N,K+1,K+1,K], which depend on the two previous labels of a second-order chain.

None raises on values. No legal path gives log Z = -inf, an infinite loss, zero gradients and labels of -100.
A constant that is added to all of a token's scores, however large, changes only log Z and the scores of paths.
"""

import math

import torch
from torch import Tensor

from torchlinear.kernels import lattice, rows
from torchlinear.kernels.lattice import where_live
from torchlinear.kernels.rows import column
from torchlinear.kernels.steps import BLOCK_ELEMENTS, Steps, log_sum, pull, shares_of


def forward_backward(
    scores: Tensor,
    transitions: Tensor,
    offsets: Tensor,
    mask: Tensor | None,
    labels: Tensor | None,
    weights: Tensor | None,
    length: int,
    reduction: str,
    gradients: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return log Z, or the NLL of `labels` [N], weighted and reduced, and its gradients if asked (else empty).

    With reduction "none" the value is [B] and the transitions' gradient is [B,...], one for each sequence.
    """
    live = rows.live_rows(scores, mask, labels)
    steps = Steps(scores, transitions, offsets, live, length)
    alphas, terms = steps.forward()
    remainder, last = lattice.finish(alphas[steps.last], transitions)
    if labels is None:
        values = rows.sum_by_sequence(terms, offsets) + remainder
    else:
        labels, bad = _checked_labels(labels, live, scores.shape[-1])
        gold = _GoldPath(steps, labels)
        terms = torch.where(bad, math.nan, gold.subtract_scores(terms))
        values = (
            rows.sum_by_sequence(terms, offsets) + torch.where(remainder == -math.inf, math.inf, remainder)
        ).relu()
    factors = rows.shares(steps.counts, weights, reduction, transitions.dtype)
    value = rows.reduce(values, factors, reduction)
    if not gradients:
        return value, transitions.new_empty(0), transitions.new_empty(0)

    by_row, by_sequence = steps.buffer(*scores.shape[1:]), last.new_zeros(steps.batch, *transitions.shape)
    for block, _, edges in steps.occupancies(alphas, last):
        by_row[block] = steps.onto_scores(edges)
        by_sequence += edges.sum(0)
    by_row, by_sequence[..., -1] = by_row[:-1], last
    owner = rows.owners(offsets, steps.size)
    if labels is not None:
        gold.subtract_counts(by_row, by_sequence, owner)
    counted = ~values.isinf() & (factors != 0) & (steps.counts > 0)
    by_row = where_live(counted[owner], by_row * column(factors[owner], by_row.dim()), 0)
    by_sequence = where_live(counted, by_sequence * column(factors, by_sequence.dim()), 0)
    return value, by_row, by_sequence if reduction == "none" else by_sequence.sum(0)


def _checked_labels(labels: Tensor, live: Tensor, num_labels: int) -> tuple[Tensor, Tensor]:
    """Return labels that are safe as indices, and which were out of range."""
    bad = live & ((labels < 0) | (labels >= num_labels))
    if labels.is_cuda:
        torch._assert_async(~bad.any(), "a label is out of range")
    return torch.where(live & ~bad, labels, 0), bad


class _GoldPath:
    """The entries of the scores and of the flattened transitions that the path `labels` [N] takes at each row."""

    def __init__(self, steps: Steps, labels: Tensor) -> None:
        size = steps.transitions.shape[0]
        history = [torch.nn.functional.pad(labels, (0, 1), value=size - 1)]
        for _ in range(steps.transitions.dim() - 1):
            history.insert(0, history[0][steps.previous])
        self.steps = steps
        self.entry = rows.score_index(steps.scores, [past[:-1] for past in history[:-1]], labels)[:, None]
        self.move, self.stop = rows.flat_index(history, size)[:-1], rows.flat_index(history[1:], size)[:-1] * size
        self.stop += size - 1
        self.ends = steps.buffer(dtype=torch.bool).index_fill(0, steps.last, True)[:-1]

    def subtract_scores(self, shifts: Tensor) -> Tensor:
        """Return `shifts` [N] less what each row adds to the path's score. A large score cancels first."""
        table = self.steps.transitions.flatten()
        terms = shifts - self.steps.scores.flatten(1).gather(1, self.entry)[:, 0] - table[self.move]
        return torch.where(self.steps.live, terms - torch.where(self.ends, table[self.stop], 0), 0)

    def subtract_counts(self, by_row: Tensor, by_sequence: Tensor, owner: Tensor) -> None:
        """Subtract, in place, the path's counts from expected counts."""
        present, tables = self.steps.live.to(by_row.dtype), owner * self.steps.transitions.numel()
        by_row.flatten(1).scatter_add_(1, self.entry, -present[:, None])
        # Whole numbers add up exactly in any order, so this repeats on a GPU as well.
        used = by_sequence.new_zeros(by_sequence.numel()).index_add_(0, tables + self.move, present)
        by_sequence -= used.index_add_(0, tables + self.stop, present * self.ends).view_as(by_sequence)


def hessian_product(
    scores: Tensor,
    transitions: Tensor,
    offsets: Tensor,
    mask: Tensor | None,
    length: int,
    score_direction: Tensor,
    transition_direction: Tensor,
) -> tuple[Tensor, Tensor]:
    """Multiply each sequence's Hessian of log Z by a direction, by differentiating both sweeps along it.

    `score_direction` is shaped like the scores and `transition_direction` is [B,...]; so are the results.
    """
    steps = Steps(scores, transitions, offsets, rows.live_rows(scores, mask), length)
    alphas = steps.forward()[0]
    last = lattice.finish(alphas[steps.last], transitions)[1]
    along, axes = steps.padded(where_live(steps.live, score_direction, 0)), tuple(range(1, last.dim()))
    while along.dim() <= transitions.dim():
        along = along.unsqueeze(1)

    tangent, tangents = torch.zeros_like(last), steps.buffer(*last.shape[1:])
    for block in steps.blocks():
        weights, found = shares_of(alphas.detach()[block].flatten(2), 2).view(*block.shape, *last.shape[1:]), []
        for posterior, slope, weight in zip(
            steps.posterior(alphas, block), along[block] + transition_direction, weights
        ):
            tangent = (posterior * (tangent.unsqueeze(-1) + slope)).sum(1)
            # Only differences between states matter, so their mean is removed to keep precision.
            tangent = tangent - (weight * tangent.detach()).sum(axes, keepdim=True)
            found.append(tangent)
        tangents[block] = torch.stack(found)
    tangents[-1] = 0

    tangent = tangents[steps.last] + transition_direction[..., -1]
    change = stops = last * (tangent - (last * tangent).sum(axes, keepdim=True))
    by_row, moves = steps.buffer(*scores.shape[1:]), torch.zeros_like(transition_direction)
    for block, posterior, edges in steps.occupancies(alphas, last):
        slopes = tangents[steps.previous[block]].unsqueeze(-1) + (along[block] + transition_direction)
        changes, change = pull(posterior, change, edges * (slopes - (posterior * slopes).sum(2, keepdim=True)))
        by_row[block], moves = steps.onto_scores(changes), moves + changes.sum(0)
    return by_row[:-1], torch.cat([moves[..., :-1], stops.unsqueeze(-1)], -1)


def viterbi(
    scores: Tensor, transitions: Tensor, offsets: Tensor, mask: Tensor | None, length: int
) -> tuple[Tensor, Tensor]:
    """Return the best labels [N] and their score [B]. Ties go to the lowest label, from the last position back."""
    paths, best = topk(scores, transitions, offsets, mask, length, 1)
    return paths.squeeze(0), best.squeeze(1)


@torch.no_grad()
def topk(
    scores: Tensor, transitions: Tensor, offsets: Tensor, mask: Tensor | None, length: int, k: int
) -> tuple[Tensor, Tensor]:
    """Return the k best paths [k,N] and their scores [B,k], by keeping the k best ways into each state.

    An entry is one of those ways: state * k + rank.
    """
    steps = Steps(scores, transitions, offsets, rows.live_rows(scores, mask), length)
    size = transitions.shape[0]

    def best(ways: Tensor) -> tuple[Tensor, Tensor]:
        values, choices = ways.max(1) if k == 1 else ways.movedim(1, -2).flatten(-2).topk(k)
        return values, choices

    start = torch.nn.functional.pad(lattice.start(steps.batch, transitions)[..., None], (0, k - 1), value=-math.inf)
    alphas, shifts, choices = steps.sweep(start, best)
    assert choices is not None
    # With the newest label on the first axis, ties are settled from the last position back.
    ends = (alphas[steps.last] + lattice.stop_scores(transitions)[..., None]).transpose(1, -2)
    values, entry = best(ends.flatten(1, -2))
    if transitions.dim() == 3:
        entry = (entry // k % size * size + entry // k // size) * k + entry % k
        middle = torch.arange(size, device=scores.device)[:, None, None]
        choices = (choices // k * size + middle.int()) * k + choices % k

    paths = steps.buffer(k, dtype=torch.long)
    for block in steps.blocks(backwards=True):
        entries = [entry]
        for pointers in choices[block].flatten(2).long():
            entries.append(pointers.gather(1, entries[-1]))
        entry = entries.pop()
        paths[block] = torch.stack(entries) // k % size
    values = values + rows.sum_by_sequence(shifts, offsets)[:, None]
    return steps.paths(paths, values.isfinite()), values


@torch.no_grad()
def sample(
    scores: Tensor, transitions: Tensor, offsets: Tensor, mask: Tensor | None, length: int, uniforms: Tensor
) -> Tensor:
    """Draw paths [S,N] from the last label back, turning each of `uniforms` [S,N] into one label."""
    steps = Steps(scores, transitions, offsets, rows.live_rows(scores, mask), length)
    alphas = steps.forward()[0]
    remainder, last = lattice.finish(alphas[steps.last], transitions)
    draws, size, order = uniforms.shape[0], transitions.shape[0], transitions.dim() - 1
    numbers = torch.nn.functional.pad(uniforms.T, (0, 0, 0, 1)).unsqueeze(-1)

    def thresholds(probabilities: Tensor) -> Tensor:
        """A number draws the first choice whose threshold is above it."""
        cumulative = probabilities.to(uniforms.dtype).cumsum(-1)
        return torch.where(cumulative < cumulative[..., -1:], cumulative / cumulative[..., -1:], math.inf)

    # The last row's number draws the whole last state; each other label takes the number of its own row.
    state = (thresholds(last.flatten(1)).unsqueeze(1) <= numbers[steps.last]).sum(-1)
    earlier = steps.previous if order == 1 else steps.previous[steps.previous]
    paths = steps.buffer(draws, dtype=torch.long)
    for block in steps.blocks(backwards=True):
        states = [state]
        for limits, number in zip(thresholds(steps.posterior(alphas, block).flatten(3).mT), numbers[earlier[block]]):
            oldest = (limits.gather(1, state.unsqueeze(-1).expand(-1, -1, size)) <= number).sum(-1)
            states.append(state := oldest if order == 1 else oldest * size + state // size)
        paths[block] = torch.stack(states[:-1]) % size
    return steps.paths(paths, remainder.isfinite()[:, None].expand(-1, draws))


def messages(
    scores: Tensor, transitions: Tensor, offsets: Tensor, mask: Tensor | None, length: int, backwards: bool
) -> Tensor:
    """Return alpha after each row, or `backwards` beta, as [N,*state], less a constant a row; 0 at dead rows."""
    steps = Steps(scores, transitions, offsets, rows.live_rows(scores, mask), length)
    if not backwards:
        return steps.forward()[0][:-1]
    beta, betas = transitions[..., -1].expand(steps.batch, *transitions.shape[1:]), steps.buffer(*transitions.shape[1:])
    for block in steps.blocks(backwards=True):
        found = []
        for edges in steps.edges(block):
            found.append(beta)
            beta = lattice.recentre(log_sum(edges + beta.unsqueeze(1), -1))[0]
        betas[block] = torch.stack(found)
    return betas[:-1]


def messages_backward(
    scores: Tensor,
    transitions: Tensor,
    offsets: Tensor,
    mask: Tensor | None,
    length: int,
    backwards: bool,
    result: Tensor,
    gradient: Tensor,
) -> tuple[Tensor, Tensor]:
    """Carry the `gradient` of the messages `result` back to the scores and the transitions, but to none of -inf."""
    steps = Steps(scores, transitions, offsets, rows.live_rows(scores, mask), length)
    result = torch.cat([result, lattice.start(1, transitions)])
    gradient = torch.cat([where_live(steps.live, gradient, 0), gradient.new_zeros(1, *gradient.shape[1:])])
    carried = gradient.new_zeros(steps.batch, *result.shape[1:])
    by_row, moves = gradient.new_zeros(steps.size + 1, *scores.shape[1:]), torch.zeros_like(transitions)
    stops = moves[..., -1]
    for block in steps.blocks(backwards=not backwards):
        if backwards:
            shares, flows = shares_of(steps.edges(block) + result[block].unsqueeze(2), -1), []
            for share, own in zip(shares, gradient[block]):
                flows.append(share * carried.unsqueeze(-1))
                carried = flows[-1].sum(1) + own
            edges = torch.stack(flows)
            ending = (block == steps.last) & (block < steps.size)
            stops = stops + where_live(ending.flatten(), (edges.sum(2) + gradient[block]).flatten(0, 1), 0).sum(0)
        else:
            shares = shares_of(result[steps.previous[block]].unsqueeze(-1) + steps.edges(block), 2)
            edges, carried = pull(shares, carried, shares * gradient[block].unsqueeze(2))
        by_row[block] = steps.onto_scores(edges)
        moves = moves + where_live(block.flatten() < steps.size, edges.flatten(0, 1), 0).sum(0)
    stops = stops.masked_fill(transitions[..., -1] == -math.inf, 0)
    return by_row[:-1], torch.cat([moves[..., :-1], stops.unsqueeze(-1)], -1)


def log_matmul(scores: Tensor, table: Tensor) -> Tensor:
    """Return [N,H]: the log of sum_k exp(scores[n,k] + table[h,k]), a block of rows at a time."""
    blocks = scores.split(max(1, BLOCK_ELEMENTS // table.numel()))
    return torch.cat([(block[:, None] + table).logsumexp(-1) for block in blocks])


def log_matmul_backward(scores: Tensor, table: Tensor, result: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """Carry the `gradient` [N,H] of `log_matmul`'s result back to the scores and the table."""
    size = max(1, BLOCK_ELEMENTS // table.numel())
    result = torch.where(result == -math.inf, 0, result)
    by_row, by_table = [], torch.zeros_like(table)
    for block, total, outer in zip(scores.split(size), result.split(size), gradient.split(size)):
        parts = (block[:, None] + table - total[..., None]).exp() * outer[..., None]
        by_row.append(parts.sum(1))
        by_table = by_table + parts.sum(0)
    return torch.cat(by_row), by_table
