"""Small pieces that all the kernels use. Vectors of log-weights are padded with -inf to BLOCK lanes."""

import triton.language as tl

from torchlinear.kernels.cuda.launch import device_function

INF = tl.constexpr(float("inf"))
IGNORE = tl.constexpr(-100)


@device_function
def given(pointer: tl.tensor) -> tl.tensor:
    """Whether an optional argument is there."""
    return pointer.to(tl.int64) != 0


@device_function
def load_vector(pointer: tl.tensor, lanes: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Load `size` log-weights as float32."""
    return tl.load(pointer + lanes, mask=lanes < size, other=-INF).to(tl.float32)


@device_function
def load_rows(pointer: tl.tensor, starts: tl.tensor, live: tl.tensor, lanes: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Load a vector from each of the `live` `starts`."""
    inside = live[:, None] & (lanes[None, :] < size)
    return tl.load(pointer + starts[:, None] + lanes[None, :], mask=inside, other=-INF).to(tl.float32)


@device_function
def tile_places(
    width: tl.tensor, upright: tl.tensor, first: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    """Where the columns from `first` on lie in a `size` by `size` table, or in its transpose, and which exist.

    Padding gets the place of the nearest entry.

    The places are flat. Given two axes of which it cannot tell the contiguous one, the compiler may lay the sum's axis
    along a warp's lanes, and a step then takes several times the work.
    """
    flat = tl.arange(0, BLOCK * TILE)
    sources, targets = flat // TILE, first + flat % TILE
    places = tl.minimum(sources, size - 1) * tl.where(upright, width, 1)
    places += tl.minimum(targets, size - 1) * tl.where(upright, 1, width)
    return places, (sources < size) & (targets < size)


@device_function
def load_tile(
    pointer: tl.tensor,
    width: tl.tensor,
    upright: tl.tensor,
    first: tl.tensor,
    size: tl.tensor,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
    PADDING: tl.constexpr = -INF,
) -> tl.tensor:
    """Load [BLOCK,TILE] of a table whose rows are `width` apart, as float32."""
    places, inside = tile_places(width, upright, first, size, BLOCK, TILE)
    return tl.reshape(tl.load(pointer + places, mask=inside, other=PADDING).to(tl.float32), (BLOCK, TILE))


@device_function
def exp(x: tl.tensor) -> tl.tensor:
    """Two instructions, where `tl.exp` spends three more on results below 1e-38."""
    return tl.exp2(x * 1.4426950408889634)


@device_function
def safe_shift(top: tl.tensor) -> tl.tensor:
    """A maximum that can be subtracted: -inf minus -inf would be NaN."""
    return tl.where(top == -INF, 0.0, top)


@device_function
def centred(values: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """Subtract the maximum along an axis."""
    return values - safe_shift(tl.max(values, AXIS, keep_dims=True))


@device_function
def log_sum_exp(values: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """NaN and +inf give NaN."""
    shift = safe_shift(tl.max(values, AXIS))
    return shift + tl.log(tl.sum(exp(values - tl.expand_dims(shift, AXIS)), AXIS))


@device_function
def softmax(values: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """Zeros where all is -inf."""
    odds = exp(centred(values, AXIS))
    total = tl.sum(odds, AXIS, keep_dims=True)
    return odds * (1.0 / tl.where(total == 0, 1.0, total))


@device_function
def first_maximum(values: tl.tensor, indices: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """The maximum over the first axis and the lowest index that has it. NaN counts as +inf, so it is never lost."""
    values = tl.where(values < INF, values, INF)
    top = tl.max(values, 0)
    return top, tl.min(tl.where(values == top, indices, BLOCK), 0)


@device_function
def surprise(logits: tl.tensor, gold: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """-log softmax(logits)[gold] for each row, with all its digits even when it is tiny. A `gold` of -1 gives NaN."""
    is_gold = tl.arange(0, BLOCK)[None, :] == gold[:, None]
    own, top = tl.sum(tl.where(is_gold, logits, 0.0), 1), tl.max(logits, 1)
    rest = tl.sum(tl.where(is_gold, 0.0, exp(logits - top[:, None])), 1) + (exp(own - top) - 1.0)
    # Kahan's log(1 + rest), which corrects for the rounding of the sum. The interpreter has no libdevice.
    rounded = 1.0 + rest
    terms = (top - own) + tl.where(rounded == 1.0, rest, tl.log(rounded) * (rest / (rounded - 1.0)))
    return tl.where(gold < 0, float("nan"), tl.where(own == -INF, INF, terms))


@device_function
def add_up(values: tl.tensor, size: tl.tensor) -> tl.tensor:
    """The sum of `size` values, in float64 and in a fixed order."""
    totals = tl.zeros((256,), tl.float64)
    start = tl.zeros((), tl.int64)
    while start < size:
        places = start + tl.arange(0, 256)
        totals += tl.load(values + places, mask=places < size, other=0.0).to(tl.float64)
        start += 256
    return tl.sum(totals, 0)
