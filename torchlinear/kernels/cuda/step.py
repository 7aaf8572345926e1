"""Steps along a chain, shared by the forward, backward and Viterbi sweeps.

    message[j] = logsumexp_i (state[i] + table[i, j])        or max_i, for Viterbi
    state[j]   = message[j] + emission[j] - shift            shift = max_j (message[j] + emission[j])

Paired scores are added to the table, less the best of each column, which serves as the emission. There are three ways
to take a step:

    SCALED   a product of exponentials, with the whole table in registers. It notices when underflow could matter.
    LOGS     each column's log-sum-exp about its own maximum, so nothing that matters can underflow. The table is
             handled TILE columns at a time; when TILE equals BLOCK it stays in registers too.
    BEST     likewise, with the maximum.
"""

from typing import NamedTuple

import triton.language as tl

from torchlinear.kernels.cuda.launch import device_function
from torchlinear.kernels.cuda.tiles import (
    INF,
    exp,
    first_maximum,
    load_tile,
    load_vector,
    log_sum_exp,
    safe_shift,
    tile_places,
)

SCALED, LOGS, BEST = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)

# A factor that is not 0 is raised to at least 2^-120, and the table's are multiplied by 2^116. So no product
# underflows, a sum of 0 means that there is no path, and a sum of 2^31 or more is off by less than 1 part in 2^27.
_LOWEST = tl.constexpr(-83.0)
_GAIN = tl.constexpr(2.0**116)
_TRUSTED = tl.constexpr(2.0**31)


class Walk(NamedTuple):
    """What a sweep reads. `table` has rows `width` apart, and is read as its transpose unless `upright`."""

    scores: tl.tensor
    order: tl.tensor
    table: tl.tensor
    width: tl.tensor
    upright: tl.tensor
    forwards: tl.tensor
    num_labels: tl.tensor


@device_function
def recentre(message: tl.tensor, emission: tl.tensor) -> tl.tuple:
    """The next state, whose maximum is about 0, and the shift taken out of it."""
    shift = safe_shift(tl.max(message + emission, 0))
    # In this order a large offset common to the emissions cancels before it can round the message away.
    return (emission - shift) + message, shift


@device_function
def start_emission(
    scores: tl.tensor, row: tl.tensor, num_labels: tl.tensor, BLOCK: tl.constexpr, PAIRED: tl.constexpr
) -> tl.tensor:
    """The scores of a sequence's first row."""
    entry = row * (num_labels + 1) + num_labels if PAIRED else row
    return load_vector(scores + entry * num_labels, tl.arange(0, BLOCK), num_labels)


@device_function
def load_pairs(walk: Walk, row: tl.tensor, first: tl.tensor, BLOCK: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """A tile of a row's paired scores, with the labels that the walk comes from on the first axis.

    Its padding repeats real entries, which saves a mask. The table's padding of -inf cancels them.
    """
    size = walk.num_labels
    places = tile_places(size, walk.forwards, first, size, BLOCK, TILE)[0]
    return tl.reshape(tl.load(walk.scores + row.to(tl.int64) * ((size + 1) * size) + places), (BLOCK, TILE))


@device_function
def _fetch(walk: Walk, row: tl.tensor, BLOCK: tl.constexpr, TILE: tl.constexpr, PAIRED: tl.constexpr) -> tl.tensor:
    if PAIRED:
        fetched = load_pairs(walk, row, 0, BLOCK, TILE)
    else:  # converting half precision here would wait for the load
        lanes = tl.arange(0, BLOCK)
        fetched = tl.load(
            walk.scores + row.to(tl.int64) * walk.num_labels + lanes, mask=lanes < walk.num_labels, other=-INF
        )
    return fetched


@device_function
def _factor(values: tl.tensor) -> tl.tensor:
    return exp(tl.where((values < _LOWEST) & (values > -INF), _LOWEST, values))


@device_function
def _reduce_tile(
    ways: tl.tensor, pointers: tl.tensor, first: tl.tensor, num_labels: tl.tensor, MODE: tl.constexpr
) -> tl.tensor:
    if MODE == BEST:
        message, best = first_maximum(ways, tl.arange(0, ways.shape[0])[:, None], ways.shape[0])
        if pointers is not None:
            targets = first + tl.arange(0, ways.shape[1])
            tl.store(pointers + targets, best.to(tl.int16), mask=targets < num_labels)
    else:
        message = log_sum_exp(ways, 0)
    return message


@device_function
def advance(
    walk: Walk,
    state: tl.tensor,
    tile: tl.tensor,
    pairs: tl.tensor,
    row: tl.tensor,
    pointers: tl.tensor,
    MODE: tl.constexpr,
) -> tl.tuple:
    """The message that `state` sends in log space, and the emission of the paired scores of `row`, if there are any.

    `tile` and `pairs` are the first tiles. Unless `pointers` is None, BEST stores each label's best source there.
    """
    BLOCK: tl.constexpr = tile.shape[0]
    TILE: tl.constexpr = tile.shape[1]
    emission = tl.zeros((BLOCK,), tl.float32)
    if TILE == BLOCK:
        if pairs is not None:
            emission = safe_shift(tl.max(pairs, 0))
            tile += pairs - emission[None, :]
        message = _reduce_tile(state[:, None] + tile, pointers, 0, walk.num_labels, MODE)
    else:
        # The parts meet in registers: passing them through memory would need a barrier at every step.
        parts, peaks = tl.full((BLOCK // TILE, TILE), -INF, tl.float32), tl.zeros((BLOCK // TILE, TILE), tl.float32)
        starts = tl.arange(0, BLOCK // TILE)[:, None] * TILE
        first = 0
        while first < walk.num_labels:
            moves = load_tile(walk.table, walk.width, walk.upright, first, walk.num_labels, BLOCK, TILE)
            if pairs is not None:
                own = load_pairs(walk, row, first, BLOCK, TILE)
                peak = safe_shift(tl.max(own, 0))[None, :]
                moves, peaks = moves + (own - peak), tl.where(starts == first, peak, peaks)
            part = _reduce_tile(state[:, None] + moves, pointers, first, walk.num_labels, MODE)
            parts = tl.where(starts == first, part[None, :], parts)
            first += TILE
        message, emission = tl.reshape(parts, (BLOCK,)), tl.reshape(peaks, (BLOCK,))
    return message, emission


@device_function
def _multiply(state: tl.tensor, factors: tl.tensor, tops: tl.tensor, pairs: tl.tensor) -> tl.tuple:
    """Like `advance`, from the table's `factors` and the `tops` of its columns. Also says which are in doubt."""
    if pairs is None:
        emission, may_vanish = tl.zeros(state.shape, tl.float32), tl.full(state.shape, 1, tl.int1)
        sums = tl.sum(_factor(state)[:, None] * factors, 0)
    else:
        peaks = tl.max(pairs, 0)
        # A product of three can underflow, so here a sum of 0 proves nothing by itself.
        emission, may_vanish = safe_shift(peaks), (peaks == -INF) | (tops == -INF)
        sums = tl.sum(exp(state)[:, None] * (factors * exp(pairs - emission[None, :])), 0)
    sound = ((sums >= _TRUSTED) & (sums < INF)) | ((sums == 0) & may_vanish)
    return tl.log(sums * (1.0 / _GAIN)) + tops, emission, ~sound


@device_function
def take_steps(
    walk: Walk,
    state: tl.tensor,
    slot: tl.tensor,
    steps: tl.tensor,
    outputs: tl.tensor,
    stride: tl.tensor,
    MODE: tl.constexpr,
    TILE: tl.constexpr,
    PAIRED: tl.constexpr,
) -> tl.tuple:
    """Walk on from the `state` of `slot`. Return the last state, the sum of the shifts, and whether they are in doubt.

    Each row that is reached gets alpha, beta or back pointers in `outputs`, whose rows are `stride` apart. If that is
    None, the sum leaves out each row's best emission, which all paths share.
    """
    BLOCK: tl.constexpr = state.shape[0]
    lanes = tl.arange(0, BLOCK)
    tile = load_tile(walk.table, walk.width, walk.upright, 0, walk.num_labels, BLOCK, TILE)
    if MODE == SCALED:
        tops = tl.max(tile, 0)
        tile = _factor(tile - safe_shift(tops)[None, :]) * _GAIN
    total, doubts = tl.zeros((), tl.float64), tl.zeros((BLOCK,), tl.int1)

    # Rows are loaded two steps early and scores one, to hide memory's latency. Past the end, row 0 stands in.
    direction = tl.where(walk.forwards, 1, -1)
    place = walk.order + slot
    row = tl.load(place + direction, mask=steps > 0, other=0)
    next_row = tl.load(place + 2 * direction, mask=steps > 1, other=0)
    place += 3 * direction
    # The scores of a pair of labels belong to the later of its two rows.
    scored = tl.where(walk.forwards, row, tl.load(walk.order + slot)) if PAIRED else row
    fetched = _fetch(walk, scored, BLOCK, TILE, PAIRED)
    while steps > 0:
        later_row = tl.load(place, mask=steps > 2, other=0)
        next_scored = tl.where(walk.forwards, next_row, row) if PAIRED else next_row
        next_fetched = _fetch(walk, next_scored, BLOCK, TILE, PAIRED)
        pairs = fetched if PAIRED else None
        here = None if outputs is None else outputs + row.to(tl.int64) * stride
        if MODE == SCALED:
            message, emission, doubt = _multiply(state, tile, tops, pairs)
            doubts |= doubt
        else:
            message, emission = advance(walk, state, tile, pairs, scored, here, MODE)
        if not PAIRED:
            emission = fetched.to(tl.float32)
        state, shift = recentre(message, emission)
        if outputs is None:
            peak = safe_shift(tl.max(emission, 0))
            total += shift.to(tl.float64) - peak.to(tl.float64)
        else:
            total += shift.to(tl.float64)
        if outputs is not None and MODE != BEST:
            kept = state if PAIRED else tl.where(walk.forwards, state, message)
            tl.store(here + lanes, kept, mask=lanes < walk.num_labels)
        row, next_row, scored, fetched = next_row, later_row, next_scored, next_fetched
        place += direction
        steps -= 1
    return state, total, tl.max(doubts.to(tl.int32), 0) > 0


@device_function
def sum_steps(
    walk: Walk,
    state: tl.tensor,
    slot: tl.tensor,
    steps: tl.tensor,
    outputs: tl.tensor,
    stride: tl.tensor,
    TILE: tl.constexpr,
    PAIRED: tl.constexpr,
) -> tl.tuple:
    """`take_steps` over all paths: by scaled products if the table fits in registers, and again in logs if in doubt."""
    BLOCK: tl.constexpr = state.shape[0]
    if BLOCK <= 64 or (BLOCK == 128 and not PAIRED):
        last, total, doubt = take_steps(walk, state, slot, steps, outputs, stride, SCALED, BLOCK, PAIRED)
        if doubt:
            tl.debug_barrier()  # a row may now be stored by another thread than before
            last, total, doubt = take_steps(walk, state, slot, steps, outputs, stride, LOGS, TILE, PAIRED)
    else:
        last, total, doubt = take_steps(walk, state, slot, steps, outputs, stride, LOGS, TILE, PAIRED)
    return last, total
