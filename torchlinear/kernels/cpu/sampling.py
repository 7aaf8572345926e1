"""Exact samples: sweep forward once, then draw each path from the stop back, by P(source | state)."""

import math

from torchlinear.compiler import jit_unexpanded
from torchlinear.kernels.cpu.batch import Array, Batch, find_rows, top_transition
from torchlinear.kernels.cpu.lanes import blank
from torchlinear.kernels.cpu.log_space import TILE, forward, new_workspace, weigh_ways


@jit_unexpanded
def draw(part: int, start: int, stop: int, batch: Batch, uniforms: Array, paths: Array, totals: Array) -> None:
    """Turn `uniforms` [S,N] into `paths` [S,N], for the sequences whose entry in `totals` [B] is NaN.

    Dead rows, and sequences with no legal path, are left as they are.
    """
    work = new_workspace(batch, start, stop)
    rows, ways = work.lattice.rows, work.ways
    if not top_transition(blank(work.alpha, TILE), batch) < math.inf:
        return
    for sequence in range(start, stop):
        length = find_rows(batch, sequence, rows)
        if length == 0 or not math.isnan(totals[sequence]) or not math.isfinite(forward(batch, work, length)):
            continue
        for path in range(len(paths)):
            row, label = 0, batch.scores.shape[2]
            for step in range(length, 0, -1):
                count, _ = weigh_ways(batch, work, step, row, label)
                remaining, chosen = uniforms[path, rows[step - 1]], 0
                for way in range(count):
                    if ways.weights[way] > 0:
                        remaining, chosen = remaining - ways.weights[way], way
                        if remaining < 0:
                            break
                row, label = ways.rows[chosen], ways.labels[chosen]
                paths[path, rows[step - 1]] = label
