"""The compiled loops of feature extraction. Importing this file loads Numba, so it is imported on first use.

A list of strings is two arrays: `text`, their UTF-8 bytes end to end, and `bounds`, where each begins and the last
ends. Casts to uint64 spare Numba's test for a negative index.

N rows, B sentences, L template lines, V views.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchlinear.compiler import jit

Array = NDArray[Any]

# The fields of a template piece, as `spell` reads them.
STRING, VIEW, ROW, ABSOLUTE, CUT, REQUIRED = range(6)
_CELLS_PER_TOKEN = 8
_MAX_CELLS = 1 << 26


@jit
def fingerprint(text: Array, bounds: Array, keys: Array) -> None:
    """Fill `keys` with each string's 64-bit FNV-1a hash, stirred by MurmurHash3's finaliser.

    Stored hashed models depend on these exact values.
    """
    shift = np.uint64(33)
    for string in range(len(keys)):
        key = np.uint64(0xCBF29CE484222325)
        for at in range(bounds[string], bounds[string + 1]):
            key = (key ^ np.uint64(text[np.uint64(at)])) * np.uint64(0x100000001B3)
        key = (key ^ (key >> shift)) * np.uint64(0xFF51AFD7ED558CCD)
        key = (key ^ (key >> shift)) * np.uint64(0xC4CEB9FE1A85EC53)
        keys[string] = key ^ (key >> shift)


@jit
def probe(table: Array, keys: Array, ids: Array, size: int, room: int, firsts: Array) -> tuple[int, int]:
    """Look `keys` up in an open-addressed `table` [power of two, (key, id + 1)], writing `ids`.

    With `room` < 0 a missing key gets -1. Otherwise it gets the next id from `size` and its place is noted in
    `firsts`, until `room` keys have been added. Returns how many keys were read and how many added.
    """
    mask = len(table) - 1
    added = 0
    for at in range(len(keys)):
        key = keys[at]
        slot = key & mask
        while table[slot, 1] != 0 and table[slot, 0] != key:
            slot = (slot + 1) & mask
        if room >= 0 and table[slot, 1] == 0:
            if added == room:
                return at, added
            firsts[added] = at
            added += 1
            table[slot, 0] = key
            table[slot, 1] = size + added
        ids[at] = table[slot, 1] - 1
    return len(keys), added


@jit
def copy_runs(source: Array, starts: Array, target: Array, places: Array, lengths: Array) -> None:
    """Copy run i, of `lengths[i]` items, from `source` at `starts[i]` to `target` at `places[i]`."""
    for run in range(len(lengths)):
        for at in range(lengths[run]):
            target[places[run] + at] = source[starts[run] + at]


@jit
def renumber(offsets: Array, indices: Array, ids: Array, new_offsets: Array, new_indices: Array) -> None:
    """Replace each index of CSR rows by its entry in `ids`, dropping those that are -1."""
    kept = 0
    new_offsets[0] = 0
    for row in range(len(offsets) - 1):
        for at in range(offsets[row], offsets[row + 1]):
            new = ids[np.uint64(indices[np.uint64(at)])]
            new_indices[np.uint64(kept)] = new
            kept += new >= 0
        new_offsets[row + 1] = kept


@jit
def _plan_memo(
    lines: Array, pieces: Array, firsts: Array, reach: int, num_tokens: int, plans: Array, macros: Array
) -> int:
    """Lay out a memo, so that a line whose macros have few combinations of values is spelt once for each.

    A combination's cell will hold 1 + its name, or -1 if it has none. Returns the number of cells, and fills

    plans   [L, 5]: a line's first cell, its range of `macros`, and the rows that it needs before and after a token.
            A line with no cells needs more rows than there are.
    macros  [P, 3]: a macro's view, its row, and the stride of its values among the cells
    """
    num_macros = num_cells = 0
    for line in range(len(plans)):
        plans[line, 0], plans[line, 1] = num_cells, num_macros
        cells, before, after = 1, 0, 0
        for piece in range(lines[line], lines[line + 1]):
            view, row = pieces[piece, VIEW], pieces[piece, ROW]
            if view >= 0:
                macros[num_macros, 0], macros[num_macros, 1], macros[num_macros, 2] = view, row, cells
                num_macros += 1
                cells *= firsts[view + 1] - firsts[view] - 2 * reach
                before, after = max(before, -row), max(after, row)
                if pieces[piece, ABSOLUTE] or cells > min(_CELLS_PER_TOKEN * num_tokens, _MAX_CELLS - num_cells):
                    cells, before = 0, num_tokens
                    break
        plans[line, 2], plans[line, 3], plans[line, 4] = num_macros, before, after
        num_cells += cells
    return num_cells


@jit
def spell(
    lines: Array,
    pieces: Array,
    text: Array,
    bounds: Array,
    firsts: Array,
    types: Array,
    sentences: Array,
    reach: int,
    names: Array,
    name_bounds: Array,
    offsets: Array,
    indices: Array,
) -> int:
    """Expand template lines over a chunk, writing attribute names and CSR rows that point at them.

    lines      [L + 1]: where each line's pieces begin
    pieces     [P, 6]: a literal, whose VIEW is -1, is string STRING
    firsts     [V + 1]: where each view's strings begin: `reach` paddings before, as many after, then its values
    types      [V, N]: which of a view's values each token has
    sentences  [B + 1] offsets

    Returns the number of names, or -1 if `names` is too small.
    """
    num_lines = len(lines) - 1
    macros = np.empty((len(pieces), 3), np.int64)
    plans = np.empty((num_lines, 5), np.int64)
    memo = np.zeros(_plan_memo(lines, pieces, firsts, reach, sentences[-1], plans, macros), np.int32)
    num_names = used = num_entries = 0
    name_bounds[0] = offsets[0] = 0
    for sentence in range(len(sentences) - 1):
        first, last = sentences[sentence], sentences[sentence + 1]
        for token in range(first, last):
            for line in range(num_lines):
                cell = -1
                if plans[line, 3] <= token - first and plans[line, 4] < last - token:
                    cell = plans[line, 0]
                    for macro in range(np.uint64(plans[line, 1]), np.uint64(plans[line, 2])):
                        source, place = np.uint64(macros[macro, 0]), np.uint64(token + macros[macro, 1])
                        cell += types[source, place] * macros[macro, 2]
                    known = memo[np.uint64(cell)]
                    if known != 0:
                        indices[np.uint64(num_entries)] = known - 1
                        num_entries += known > 0
                        continue
                end = used
                fires = True
                for piece in range(lines[line], lines[line + 1]):
                    string, view, cut = pieces[piece, STRING], pieces[piece, VIEW], pieces[piece, CUT]
                    if view >= 0:
                        row = pieces[piece, ROW]
                        at = token + row
                        if pieces[piece, ABSOLUTE]:
                            at = last + row if row < 0 else first + row - 1
                        if first <= at < last:
                            string = firsts[view] + 2 * reach + types[view, at]
                        else:
                            string = firsts[view] + (first - at - 1 if at < first else reach + at - last)
                            cut = 0
                    start, stop = bounds[string], bounds[string + 1]
                    # A positive cut keeps that many first characters, a negative one last characters.
                    if cut != 0:
                        step = 1 if cut > 0 else -1
                        at = start if cut > 0 else stop
                        while cut != 0 and start <= at + step <= stop:
                            at += step
                            if at == stop or text[at] & 0xC0 != 0x80:
                                cut -= step
                        start, stop = (start, at) if step > 0 else (at, stop)
                    if cut != 0 or (start == stop and pieces[piece, REQUIRED]):
                        fires = False
                        break
                    if end + stop - start > len(names):
                        return -1
                    for at in range(start, stop):
                        names[np.uint64(end)] = text[np.uint64(at)]
                        end += 1
                if fires:
                    indices[num_entries] = num_names
                    num_entries += 1
                    num_names += 1
                    name_bounds[num_names] = used = end
                if cell >= 0:
                    memo[cell] = num_names if fires else -1
            offsets[token + 1] = num_entries
    return num_names
