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

None raises on values. No legal path gives log Z = -inf, an infinite loss, zero gradients and labels of -100.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from torchlinear.kernels import lattice, rows
from torchlinear.kernels.lattice import where_live
from torchlinear.kernels.rows import IGNORE, column

_BLOCK = 1 << 22  # elements of the largest temporary in log_matmul


class _Steps:
    """Walks all sequences together, a time step at a time. Buffers have a spare row N that dead steps write to."""

    def __init__(self, scores: Tensor, transitions: Tensor, offsets: Tensor, live: Tensor, length: int) -> None:
        self.scores, self.transitions = scores, transitions
        self.size, self.batch = scores.shape[0], offsets.shape[0] - 1
        row = offsets[:-1] + torch.arange(length if self.size else 0, device=scores.device)[:, None]
        self.source = row.clamp(max=self.size - 1)
        self.live = (row < offsets[1:]) & live[self.source]
        self.target = torch.where(self.live, row, self.size)

    def __len__(self) -> int:
        return self.live.shape[0]

    def backwards(self) -> Iterator[int]:
        return reversed(range(len(self)))

    def read(self, values: Tensor, step: int) -> Tensor:
        return where_live(self.live[step], values[self.source[step]], 0)

    def local(self, step: int) -> Tensor:
        return lattice.local_scores(self.read(self.scores, step), self.transitions[None])

    def buffer(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.transitions.new_zeros(self.size + 1, *shape, dtype=dtype)

    def forward(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return alpha before each row [N+1,*state], each row's shift [N], and what `lattice.finish` gives."""
        alpha = lattice.start(self.batch, self.transitions)
        alphas, shifts = self.buffer(*alpha.shape[1:]), self.buffer()
        for step in range(len(self)):
            alphas[self.target[step]] = alpha
            following, shift = lattice.recentre(lattice.advance(alpha, self.local(step))[0])
            shifts[self.target[step]] = shift
            alpha = where_live(self.live[step], following, alpha)
        return alphas, shifts[:-1], *lattice.finish(alpha, self.transitions)

    def posterior(self, alphas: Tensor, step: int) -> Tensor:
        return lattice.advance(self.read(alphas, step), self.local(step))[1]

    def step_back(self, state: Tensor, oldest: Tensor, step: int, paths: Tensor) -> Tensor:
        """Record the newest label of the flat `state` [B,S] in `paths`, and return the state before it."""
        size = self.transitions.shape[0]
        paths[self.target[step]] = state % size
        return where_live(self.live[step], oldest * size ** (self.transitions.dim() - 2) + state // size, state)

    def paths(self, paths: Tensor, offsets: Tensor, live: Tensor, found: Tensor) -> Tensor:
        """Turn a buffer [N+1,S] into [S,N], with -100 at dead rows and in the paths not `found` [B,S]."""
        keep = live[:, None] & found[rows.owners(offsets, self.size)]
        return torch.where(keep, paths[:-1], IGNORE).T.contiguous()


def supports(scores: Tensor, transitions: Tensor) -> bool:
    """The reference serves every input."""
    return True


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
    steps = _Steps(scores, transitions, offsets, live, length)
    alphas, terms, remainder, last = steps.forward()
    if labels is None:
        values = rows.sum_by_sequence(terms, offsets) + remainder
    else:
        labels, bad = _checked_labels(labels, live, scores.shape[-1])
        terms = torch.where(bad, math.nan, terms - rows.path_terms(scores, transitions, offsets, live, labels))
        values = (
            rows.sum_by_sequence(terms, offsets) + torch.where(remainder == -math.inf, math.inf, remainder)
        ).relu()
    counts = rows.live_counts(offsets, live)
    factors = rows.shares(counts, weights, reduction, transitions.dtype)
    value = rows.reduce(values, factors, reduction)
    if not gradients:
        return value, transitions.new_empty(0), transitions.new_empty(0)

    by_row, by_sequence = _expected_counts(steps, alphas, last)
    if labels is not None:
        _subtract_path(by_row, by_sequence, offsets, live, labels)
    counted = ~values.isinf() & (factors != 0) & (counts > 0)
    by_row = torch.where(rows.spread(counted, offsets, by_row), by_row * rows.spread(factors, offsets, by_row), 0)
    by_sequence = where_live(counted, by_sequence * column(factors, by_sequence.dim()), 0)
    return value, by_row, by_sequence if reduction == "none" else by_sequence.sum(0)


def _checked_labels(labels: Tensor, live: Tensor, num_labels: int) -> tuple[Tensor, Tensor]:
    """Return labels that are safe as indices, and which were out of range."""
    bad = live & ((labels < 0) | (labels >= num_labels))
    if labels.is_cuda:
        torch._assert_async(~bad.any(), "a label is out of range")
    return torch.where(live & ~bad, labels, 0), bad


def _expected_counts(steps: _Steps, alphas: Tensor, occupancy: Tensor) -> tuple[Tensor, Tensor]:
    """Return the marginals, shaped like the scores, and each sequence's expected transition counts."""
    marginals, stops = steps.buffer(*steps.scores.shape[1:]), occupancy.unsqueeze(-1)
    moves = occupancy.new_zeros(*occupancy.shape, steps.scores.shape[-1])
    for step in steps.backwards():
        edges = where_live(steps.live[step], lattice.retreat(occupancy, steps.posterior(alphas, step)), 0)
        marginals[steps.target[step]] = lattice.onto_scores(edges, steps.scores.dim())
        moves += edges
        occupancy = where_live(steps.live[step], edges.sum(-1), occupancy)
    return marginals[:-1], torch.cat([moves, stops], -1)


def _subtract_path(by_row: Tensor, by_sequence: Tensor, offsets: Tensor, live: Tensor, labels: Tensor) -> None:
    """Subtract, in place, the counts of the path `labels` from expected counts."""
    size, num_labels, order = live.shape[0], by_row.shape[-1], by_sequence.dim() - 2
    history = rows.histories(labels, offsets, live, num_labels, order)
    owner, present = rows.owners(offsets, size), live.to(by_row.dtype)
    entry = history[-1] * num_labels + labels if by_row.dim() == 3 else labels
    by_row.flatten(1).scatter_add_(1, entry[:, None], -present[:, None])
    # Whole numbers add up exactly in any order, so this repeats on a GPU as well.
    used = by_sequence.new_zeros(by_sequence.numel())
    used.index_add_(0, rows.flat_index([owner, *history, labels], num_labels + 1), present)
    stop = rows.flat_index([owner, *history[1:], labels, torch.full_like(labels, num_labels)], num_labels + 1)
    used.index_add_(0, stop, present * ~rows.neighbours(offsets, live, 1)[1])
    by_sequence -= used.view_as(by_sequence)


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
    live = rows.live_rows(scores, mask)
    steps = _Steps(scores, transitions, offsets, live, length)
    alphas, _, _, occupancy = steps.forward()

    def slopes(tangent: Tensor, step: int) -> tuple[Tensor, Tensor, Tensor]:
        posterior = steps.posterior(alphas, step)
        edges = tangent.unsqueeze(-1) + lattice.local_scores(steps.read(score_direction, step), transition_direction)
        return posterior, edges, (posterior * edges).sum(1)

    tangent, tangents = torch.zeros_like(occupancy), steps.buffer(*occupancy.shape[1:])
    for step in range(len(steps)):
        tangents[steps.target[step]] = tangent
        posterior, _, following = slopes(tangent, step)
        # Only differences between reachable states matter, so their mean is removed to keep precision.
        reachable = posterior.detach().sum(1)
        mean = (following.detach() * reachable).flatten(1).sum(1) / reachable.flatten(1).sum(1).clamp(min=1)
        following = lattice.as_states(following - column(mean, following.dim()), 0)
        tangent = where_live(steps.live[step], following, tangent)

    tangent = tangent + transition_direction[..., -1]
    change = occupancy * (tangent - column((occupancy * tangent).flatten(1).sum(1), tangent.dim()))
    by_row, stops = steps.buffer(*scores.shape[1:]), change.unsqueeze(-1)
    moves = occupancy.new_zeros(*occupancy.shape, scores.shape[-1])
    for step in steps.backwards():
        posterior, slope, mean_slope = slopes(steps.read(tangents, step), step)
        edges = lattice.retreat(occupancy, posterior)
        changes = edges * (slope - mean_slope.unsqueeze(1)) + posterior * change[..., :-1].unsqueeze(1)
        changes = where_live(steps.live[step], changes, 0)
        by_row[steps.target[step]] = lattice.onto_scores(changes, scores.dim())
        moves = moves + changes
        occupancy = where_live(steps.live[step], edges.sum(-1), occupancy)
        change = where_live(steps.live[step], changes.sum(-1), change)
    return by_row[:-1], torch.cat([moves, stops], -1)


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
    """Return the k best paths [k,N] and their scores [B,k], by keeping the k best ways into each state."""
    live = rows.live_rows(scores, mask)
    steps = _Steps(scores, transitions, offsets, live, length)
    size = transitions.shape[0]

    def best(candidates: Tensor) -> tuple[Tensor, Tensor]:
        values, indices = candidates.max(-1, keepdim=True) if k == 1 else candidates.topk(k)
        return values, indices

    alpha = lattice.start(steps.batch, transitions).unsqueeze(-1)
    alpha = torch.nn.functional.pad(alpha, (0, k - 1), value=-math.inf)  # [B,*state,k]
    pointers, shifts = steps.buffer(math.prod(alpha.shape[1:]), dtype=torch.int32), steps.buffer()
    for step in range(len(steps)):
        edges = alpha.unsqueeze(-2) + lattice.as_states(steps.local(step), -math.inf).unsqueeze(-1)
        values, pointer = best(edges.movedim(1, -2).flatten(-2))
        following, shift = lattice.recentre(values)
        pointers[steps.target[step]], shifts[steps.target[step]] = pointer.flatten(1).int(), shift
        alpha = where_live(steps.live[step], following, alpha)

    # With the newest label on the first axis, ties are settled from the last position back.
    values, index = best((alpha + lattice.stop_scores(transitions).unsqueeze(-1)).transpose(1, -2).flatten(1))
    state, rank = index // k, index % k
    if transitions.dim() == 3:
        state = state % size * size + state // size
    paths = steps.buffer(k, dtype=torch.long)
    for step in steps.backwards():
        pointer = pointers[steps.source[step]].gather(1, state * k + rank).long()
        state = steps.step_back(state, pointer // k, step, paths)
        rank = where_live(steps.live[step], pointer % k, rank)
    values = values + rows.sum_by_sequence(shifts[:-1], offsets)[:, None]
    return steps.paths(paths, offsets, live, values.isfinite()), values


@torch.no_grad()
def sample(
    scores: Tensor, transitions: Tensor, offsets: Tensor, mask: Tensor | None, length: int, uniforms: Tensor
) -> Tensor:
    """Draw paths [S,N] from the last label back, turning each of `uniforms` [S,N] into one label."""
    live = rows.live_rows(scores, mask)
    steps = _Steps(scores, transitions, offsets, live, length)
    alphas, _, remainder, last = steps.forward()
    draws, size, order = uniforms.shape[0], transitions.shape[0], transitions.dim() - 1
    paths = steps.buffer(draws, dtype=torch.long)
    if not len(steps):
        return paths[:-1].T.contiguous()

    def choose(probabilities: Tensor, row: Tensor) -> Tensor:
        cumulative = probabilities.to(uniforms.dtype).cumsum(-1)  # [B,S,choices]
        passed = cumulative <= uniforms.T[row].unsqueeze(-1) * cumulative[..., -1:]
        return (passed & (cumulative < cumulative[..., -1:])).sum(-1)

    # The last row's number draws the whole last state; each other label takes the number of its own row.
    state = choose(last.flatten(1).unsqueeze(1), torch.where(steps.live, steps.source, 0).amax(0))
    earlier, _ = rows.neighbours(offsets, live, -order)
    for step in steps.backwards():
        posterior = lattice.as_states(steps.posterior(alphas, step), 0).flatten(2).transpose(1, 2)
        oldest = choose(posterior.gather(1, state.unsqueeze(-1).expand(-1, -1, size)), earlier[steps.source[step]])
        state = steps.step_back(state, oldest, step, paths)
    return steps.paths(paths, offsets, live, remainder.isfinite()[:, None].expand(-1, draws))


def _pass_message(steps: _Steps, message: Tensor, step: int, backwards: bool) -> tuple[Tensor, Tensor]:
    """Return the message on the other side of a step, and [B,*state,K]: each edge's share in its entry."""
    local = lattice.local_scores(lattice.recentre(steps.read(steps.scores, step))[0], steps.transitions[None])
    if backwards:
        return lattice.normalise(local + message[..., :-1].unsqueeze(1), -1)
    return lattice.advance(message, local)


def messages(
    scores: Tensor, transitions: Tensor, offsets: Tensor, mask: Tensor | None, length: int, backwards: bool
) -> Tensor:
    """Return alpha after each row, or `backwards` beta, as [N,*state], less a constant a row; 0 at dead rows."""
    steps = _Steps(scores, transitions, offsets, rows.live_rows(scores, mask), length)
    message = lattice.start(steps.batch, transitions)
    message, result = (
        transitions[..., -1].expand_as(message) if backwards else message,
        steps.buffer(*message.shape[1:]),
    )
    for step in steps.backwards() if backwards else range(len(steps)):
        passed = lattice.recentre(_pass_message(steps, message, step, backwards)[0])[0]
        result[steps.target[step]] = message if backwards else passed
        message = where_live(steps.live[step], passed, message)
    return result[:-1]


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
    """Carry the `gradient` of the messages `result` back to the scores and the transitions."""
    live = rows.live_rows(scores, mask)
    steps = _Steps(scores, transitions, offsets, live, length)
    previous, exists = rows.neighbours(offsets, live, -1)
    arriving = result if backwards else where_live(exists, result[previous], lattice.start(1, transitions))
    carried = gradient.new_zeros(steps.batch, *result.shape[1:])
    by_row, moves = gradient.new_zeros(steps.size + 1, *scores.shape[1:]), torch.zeros_like(transitions[..., :-1])
    for step in range(len(steps)) if backwards else steps.backwards():
        shares, own = _pass_message(steps, steps.read(arriving, step), step, backwards)[1], steps.read(gradient, step)
        leaving = carried.unsqueeze(-1) if backwards else (carried + own)[..., :-1].unsqueeze(1)
        edges = where_live(steps.live[step], shares * leaving, 0)
        by_row[steps.target[step]], moves = lattice.onto_scores(edges, scores.dim()), moves + edges.sum(0)
        passed = lattice.as_states(edges.sum(1), 0) + own if backwards else edges.sum(-1)
        carried = where_live(steps.live[step], passed, carried)
    stops = carried.sum(0) if backwards else torch.zeros_like(carried.sum(0))
    return by_row[:-1], torch.cat([moves, stops.unsqueeze(-1)], -1)


def log_matmul(scores: Tensor, table: Tensor) -> Tensor:
    """Return [N,H]: the log of sum_k exp(scores[n,k] + table[h,k]), a block of rows at a time."""
    blocks = scores.split(max(1, _BLOCK // table.numel()))
    return torch.cat([(block[:, None] + table).logsumexp(-1) for block in blocks])


def log_matmul_backward(scores: Tensor, table: Tensor, result: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """Carry the `gradient` [N,H] of `log_matmul`'s result back to the scores and the table."""
    size = max(1, _BLOCK // table.numel())
    result = torch.where(result == -math.inf, 0, result)
    by_row, by_table = [], torch.zeros_like(table)
    for block, total, outer in zip(scores.split(size), result.split(size), gradient.split(size)):
        parts = (block[:, None] + table - total[..., None]).exp() * outer[..., None]
        by_row.append(parts.sum(1))
        by_table = by_table + parts.sum(0)
    return torch.cat(by_row), by_table
