"""The compiled loops of feature extraction. Importing this file loads Numba, so it is imported on first use.

A list of strings is two arrays: `text`, their UTF-8 bytes end to end, and `bounds`, where each begins and the last
ends. Casts to uint64 spare Numba's test for a negative index.

N rows, B sentences, L template lines, V views.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchlinear.compiler import empty, helper, integer, jit, jit_unexpanded

Array = NDArray[Any]
# An unsigned index spares Numba's test for counting from the end.
_U: Any = np.uint64

# The fields of a template piece, as `spell` reads them.
STRING, VIEW, ROW, ABSOLUTE, CUT, REQUIRED = range(6)
_CELLS_PER_TOKEN = 8
_MAX_CELLS = 1 << 26
_BASE = np.uint64(0x9E3779B97F4A7C15)
_BLOCK = 256  # Tokens whose look-ups are under way together.


@helper
def _stirred(key: np.uint64) -> np.uint64:
    """MurmurHash3's finaliser."""
    shift = np.uint64(33)
    key = (key ^ (key >> shift)) * np.uint64(0xFF51AFD7ED558CCD)
    key = (key ^ (key >> shift)) * np.uint64(0xC4CEB9FE1A85EC53)
    return key ^ (key >> shift)


@helper
def _polynomial(text: Array, start: int, stop: int) -> tuple[np.uint64, np.uint64]:
    """Some bytes as the digits of a number modulo 2^64, and the base to the power of their count.

    The number of a joined string follows from those of its parts: number(ab) = number(a) * power(b) + number(b).
    """
    number, power = np.uint64(0), np.uint64(1)
    for at in range(start, stop):
        number = number * _BASE + np.uint64(text[np.uint64(at)]) + np.uint64(1)
        power *= _BASE
    return number, power


@helper
def _slot(table: Array, key: int) -> int:
    """Where a key is in an open-addressed `table` [power of two, (key, id + 1)], or the free slot where it would go."""
    mask = len(table) - 1
    slot = key & mask
    while table[np.uint64(slot), 1] != 0 and table[np.uint64(slot), 0] != key:
        slot = (slot + 1) & mask
    return slot


@helper
def _kept(text: Array, start: int, stop: int, cut: int, required: int) -> tuple[int, int]:
    """The bytes that a macro keeps of a string; (-1, -1) if it is too short, or is empty and `required`.

    A positive `cut` keeps that many first characters, a negative one last characters, and 0 all.
    """
    if cut != 0:
        step = 1 if cut > 0 else -1
        at = start if cut > 0 else stop
        while cut != 0 and start <= at + step <= stop:
            at += step
            if at == stop or text[at] & 0xC0 != 0x80:
                cut -= step
        start, stop = (start, at) if step > 0 else (at, stop)
    return (-1, -1) if cut != 0 or (start == stop and required) else (start, stop)


@jit
def fingerprint(text: Array, bounds: Array, keys: Array) -> None:
    """Fill `keys` with each string's 64-bit FNV-1a hash, stirred. Stored hashed models depend on these exact values."""
    for string in range(len(keys)):
        key = np.uint64(0xCBF29CE484222325)
        for at in range(bounds[string], bounds[string + 1]):
            key = (key ^ np.uint64(text[np.uint64(at)])) * np.uint64(0x100000001B3)
        keys[string] = _stirred(key)


@jit_unexpanded
def vocabulary_keys(text: Array, bounds: Array, keys: Array) -> None:
    """Fill `keys` with each string's stirred polynomial, which `look_up` can find without the string."""
    for string in range(len(keys)):
        keys[string] = _stirred(_polynomial(text, bounds[string], bounds[string + 1])[0])


@jit
def probe(table: Array, keys: Array, ids: Array, size: int, room: int, firsts: Array) -> tuple[int, int]:
    """Look `keys` up in an open-addressed `table` [power of two, (key, id + 1)], writing `ids`.

    With `room` < 0 a missing key gets -1. Otherwise it gets the next id from `size` and its place is noted in
    `firsts`, until `room` keys have been added. Returns how many keys were read and how many added.
    """
    added = 0
    for at in range(len(keys)):
        key = keys[at]
        slot = _slot(table, key)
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
def find_joined(table: Array, text: Array, offsets: Array, indices: Array, values: Array) -> int:
    """Look up names that are joined by NULs, and are the entries of CSR rows with these `offsets` and `values`.

    Fills `indices` and drops the entries that the `table` lacks, in place. Returns how many are left.
    """
    entry = kept = start = 0
    for row in range(1, len(offsets)):
        while entry < offsets[row]:
            stop = start
            while stop < len(text) and text[stop]:
                stop += 1
            slot = _slot(table, integer(_stirred(_polynomial(text, start, stop)[0])))
            indices[kept], values[kept] = table[slot, 1] - 1, values[entry]
            kept += indices[kept] >= 0
            entry, start = entry + 1, stop + 1
        offsets[row] = kept
    return kept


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
    macros = empty((len(pieces), 3), np.int64)
    plans = empty((num_lines, 5), np.int64)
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
                    start, stop = _kept(text, start, stop, cut, pieces[piece, REQUIRED])
                    if start < 0:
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


@helper
def _extended(number: np.uint64, part: np.uint64, power: np.uint64, literals: Array, after: int) -> np.uint64:
    """The polynomial of a name with one more macro's value, and the text after it."""
    longer: np.uint64 = (number * power + part) * literals[_U(after), 1] + literals[_U(after), 0]
    return longer


@helper
def _find_all(table: Array, keys: Array, count: int, ids: Array, row: int) -> None:
    """Write the ids of the first `count` keys into a row of `ids`: -1 for those not in the table, and for the key 0."""
    mask, own = len(table) - 1, _U(row)
    # Nothing in this first loop waits for a slot, so the processor fetches many of them at once.
    for at in range(_U(count)):
        ids[own, at] = table[_U(keys[at] & mask), 1]
    for at in range(_U(count)):
        ids[own, at] = table[_U(_slot(table, keys[at])), 1] - 1 if ids[own, at] and keys[at] else -1


@jit_unexpanded
def describe_words(
    text: Array,
    bounds: Array,
    strings: Array,
    cuts: Array,
    lines: Array,
    macros: Array,
    literals: Array,
    table: Array,
    parts: Array,
    known: Array,
) -> None:
    """Fill `parts` with the polynomials of W words' first slots, and `known` with the ids of the lines that read them.

    strings  [V,W]: which string is each view of each word
    cuts     [S,3]: a slot's view, its cut, and whether it is required
    lines    those that read only one word. They, `macros` and `literals` are as in `look_up`.
    parts    [W,*,2]: polynomial and power, which is 0 where a slot has no value
    """
    slots, keys = empty((len(cuts), 2), np.uint64), empty(len(lines), np.int64)
    for word in range(len(parts)):
        for slot in range(len(cuts)):
            string = strings[cuts[slot, 0], word]
            start, stop = _kept(text, bounds[string], bounds[string + 1], cuts[slot, 1], cuts[slot, 2])
            number, power = _polynomial(text, start, stop)
            slots[slot, 0], slots[slot, 1] = number, power if start >= 0 else _U(0)
            if slot < parts.shape[1]:
                parts[word, slot, 0], parts[word, slot, 1] = slots[slot, 0], slots[slot, 1]
        for line in range(len(lines)):
            number, fires = literals[lines[line, 2], 0], True
            for macro in range(lines[line, 0], lines[line, 1]):
                slot = macros[macro, 1]
                fires &= slots[slot, 1] != 0
                number = _extended(number, slots[slot, 0], slots[slot, 1], literals, macro)
            keys[line] = _stirred(number) if fires else _U(0)
        _find_all(table, keys, len(keys), known, word)


@jit
def look_up(
    terms: Array,
    places: Array,
    macros: Array,
    literals: Array,
    parts: Array,
    known: Array,
    words: Array,
    sentences: Array,
    reach: int,
    table: Array,
    num_attributes: int,
    offsets: Array,
    indices: Array,
    shared_offsets: Array,
    shared_indices: Array,
) -> int:
    """Write the CSR rows that `spell` and `probe` would give together, without making any name.

    terms     [T,4]: a line that reads several words: its range of `macros`, its first text in `literals`, and -1.
              Or lines that read one word: their range of columns in `known`, 0, and their place.
    places    [P,3]: an input, a row, and whether that is absolute
    macros    [M,2]: its place, and its slot of `parts`
    literals  [M+L,2]: polynomial and power of the text after each macro, then of that before each line's first
    parts     [W,*,2] and known [W,*], from `describe_words`. For each input, 2 * `reach` paddings come first.
    words     [inputs,N]: each token's row of `parts` and `known`

    Several columns of `known` become one of the shared rows that `Rows` describes. Returns how many there are.
    """
    size = min(words.shape[1], _BLOCK)
    rows, ids = empty((len(places), size), np.uint32), empty((len(terms), size), np.int32)
    keys, numbers = empty(size, np.int64), empty(size, np.uint64)
    # For each term that shares, the latest word with these low bits, plus 1, and its shared row.
    mask, sharing = 15, 0
    while mask < min(words.shape[1], len(known)):
        mask = 2 * mask + 1
    for term in range(len(terms)):
        sharing += terms[term, 3] >= 0 and terms[term, 1] - terms[term, 0] > 1
    recent = empty((sharing, mask + 1, 2), np.int32)
    for group in range(sharing):
        for bits in range(mask + 1):
            recent[group, bits, 0] = 0
    count = num_shared = sentence = offsets[0] = shared_offsets[0] = 0
    for start in range(0, words.shape[1], _BLOCK):
        size = min(words.shape[1] - start, _BLOCK)
        for at in range(_U(size)):
            token = start + integer(at)
            while sentences[sentence + 1] <= token:
                sentence += 1
            for place in range(_U(len(places))):
                rows[place, at] = _word(
                    places, place, words, token, sentences[sentence], sentences[sentence + 1], reach
                )
        group = 0
        for term in range(_U(len(terms))):
            first, end, place = terms[term, 0], terms[term, 1], _U(terms[term, 3])
            if terms[term, 3] < 0:
                for at in range(_U(size)):
                    numbers[at], keys[at] = literals[_U(terms[term, 2]), 0], 1
                for macro in range(first, end):
                    place, slot = _U(macros[macro, 0]), _U(macros[macro, 1])
                    for at in range(_U(size)):
                        part, power = parts[rows[place, at], slot, 0], parts[rows[place, at], slot, 1]
                        numbers[at] = _extended(numbers[at], part, power, literals, macro)
                        keys[at] &= power != 0
                for at in range(_U(size)):
                    keys[at] *= np.int64(_stirred(numbers[at]))
                _find_all(table, keys, size, ids, integer(term))
            elif end - first == 1:
                for at in range(_U(size)):
                    ids[term, at] = known[rows[place, at], _U(first)]
            else:
                for at in range(_U(size)):
                    word, bits = rows[place, at], _U(rows[place, at] & mask)
                    if recent[group, bits, 0] != word + 1:
                        recent[group, bits, 0], recent[group, bits, 1] = word + 1, num_attributes + num_shared
                        filled = shared_offsets[num_shared]
                        for column in range(_U(first), _U(end)):
                            shared_indices[_U(filled)] = known[word, column]
                            filled += known[word, column] >= 0
                        num_shared += 1
                        shared_offsets[num_shared] = filled
                    ids[term, at] = recent[group, bits, 1]
                group += 1
        for at in range(_U(size)):
            for term in range(_U(len(terms))):
                indices[_U(count)] = ids[term, at]
                count += ids[term, at] >= 0
            offsets[start + integer(at) + 1] = count
    return num_shared


@helper
def _word(places: Array, place: int, words: Array, token: int, first: int, last: int, reach: int) -> int:
    """The row of `parts` at a place, seen from a token of the sentence from `first` to `last`."""
    column, row = places[place, 0], places[place, 1]
    at = token + row
    if places[place, 2]:
        at = last + row if row < 0 else first + row - 1
    if first <= at < last:
        return integer(words[_U(column), _U(at)])
    return integer(2 * reach * column + (first - at - 1 if at < first else reach + at - last))
