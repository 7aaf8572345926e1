"""Copy numbers between rows and lanes, in LLVM. Like the functions of `lanes`, these check no bounds.

    lines[label + i, lane]  <->  rows.flat[starts[lane] + label + i]      for each i up to the length of `tile`, 1 or 4

A lane whose start is negative reads -inf and writes nothing. Four numbers from each of four rows are turned by shuffles
that stay within 16 bytes, which every processor does quickly.
"""

import math
from collections.abc import Callable
from typing import Any, cast

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from torchlinear.kernels.cpu.lanes import LINE_BYTES

_INT32, _INT64 = ir.IntType(32), ir.IntType(64)


class _Block:
    """The addresses of one call's rows and lines."""

    def __init__(self, context: Any, builder: Any, signature: Any, values: Any) -> None:
        lines, rows, starts = (
            context.make_array(signature.args[i])(context, builder, values[i]).data for i in (0, 2, 3)
        )
        number_type = context.get_data_type(signature.args[0].dtype)
        label = context.cast(builder, values[1], signature.args[1], types.int64)
        self.builder, self.width = builder, len(signature.args[4])
        self.lanes = 8 * LINE_BYTES // signature.args[0].dtype.bitwidth
        self.line, self.row = ir.VectorType(number_type, self.lanes), ir.VectorType(number_type, self.width)
        first = builder.gep(builder.bitcast(lines, self.line.as_pointer()), [label])
        self.lines = [builder.gep(first, [_INT64(number)]) for number in range(self.width)]
        self.nowhere, self.rows = cgutils.alloca_once(builder, self.row), []
        for lane in range(self.lanes):
            start = builder.load(builder.gep(starts, [_INT64(lane)]))
            place = builder.bitcast(builder.gep(rows, [builder.add(start, label)]), self.row.as_pointer())
            self.rows.append(builder.select(builder.icmp_signed("<", start, _INT64(0)), self.nowhere, place))

    def shuffle(self, left: Any, right: Any, picks: Any) -> Any:
        return self.builder.shuffle_vector(left, right, ir.VectorType(_INT32, len(picks))(list(picks)))

    def join(self, pieces: list[Any]) -> Any:
        if len(pieces) == 1:
            return pieces[0]
        left, right = self.join(pieces[: len(pieces) // 2]), self.join(pieces[len(pieces) // 2 :])
        return self.shuffle(left, right, range(2 * left.type.count))

    def turn(self, vectors: list[Any]) -> list[Any]:
        """Transpose the squares that the vectors form side by side."""
        if self.width == 1:
            return vectors

        def mix(left: Any, right: Any, picks: tuple[int, ...]) -> Any:
            own = [pick if pick < 4 else pick - 4 + self.lanes for pick in picks]
            return self.shuffle(left, right, [first + pick for first in range(0, self.lanes, 4) for pick in own])

        a, b, c, d = vectors
        halves = [(mix(a, b, picks), mix(c, d, picks)) for picks in ((0, 4, 1, 5), (2, 6, 3, 7))]
        return [mix(*pair, picks) for pair in halves for picks in ((0, 1, 4, 5), (2, 3, 6, 7))]


def _copier(emit: Callable[[_Block], None]) -> Callable[..., None]:
    def define(_: Any, lines: Any, label: Any, rows: Any, starts: Any, tile: Any) -> Any:
        return types.void(lines, label, rows, starts, tile), lambda *call: emit(_Block(*call))

    return cast(Callable[..., None], intrinsic(define))


@_copier
def rows_to_lanes(block: _Block) -> None:
    """Call it with `lines` [K,L], `label`, `rows` of the same dtype, `starts` [L] and `tile`."""
    builder = block.builder
    builder.store(block.row([-math.inf] * block.width), block.nowhere)
    pieces = [builder.load(row, align=4, typ=block.row) for row in block.rows]
    vectors = [block.join(pieces[first :: block.width]) for first in range(block.width)]
    for line, vector in zip(block.lines, block.turn(vectors)):
        builder.store(vector, line, align=4)


@_copier
def lanes_to_rows(block: _Block) -> None:
    """The reverse, with the same arguments."""
    builder = block.builder
    vectors = block.turn([builder.load(line, align=4, typ=block.line) for line in block.lines])
    for lane, row in enumerate(block.rows):
        vector, first = vectors[lane % block.width], lane - lane % block.width
        piece = block.shuffle(vector, vector, range(first, first + block.width))
        builder.store(piece, row, align=4)
