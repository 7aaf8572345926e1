"""Writes CRFsuite's binary model files. `crfsuite_model` gives the layout; this adds the indexes that it does not read.

CQDB        after the header, 256 (offset, size) of hash tables, then the records, the tables and the records' offsets.
            A name with its NUL hashes to h. It goes in table h % 256, at the first free slot from (h >> 8) % size,
            as (h, offset of its record). Half of each table stays empty.
LFRF, AFRF  size, count, and for each label (and two unused places) or attribute, the file offset of its list: a length
            and the numbers of its weights in FEAT.
"""

import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchlinear.text.crfsuite_model import BYTE_ORDER, FEATURE, HEADER, MAGIC, CrfsuiteModel
from torchlinear.text.errors import quote
from torchlinear.text.features.strings import bounds_of, offsets_of

_TABLES = 256
_RECORDS_AT = 24 + 8 * _TABLES
_MAX_BYTES = 2**31 - 1


def crfsuite_bytes(model: CrfsuiteModel) -> bytes:
    """The content of the model's file."""
    pairs = np.concatenate([model.states.pairs, model.transitions.pairs])
    features, num_states = np.zeros(len(pairs), FEATURE), len(model.states.values)
    features["type"][num_states:] = 1
    features["source"], features["target"] = pairs.T
    features["weight"] = np.concatenate([model.states.values, model.transitions.values])
    content = bytearray(HEADER.size)
    starts = []
    for chunk in (
        struct.pack("<4sII", b"FEAT", 12 + features.nbytes, len(features)) + features.tobytes(),
        _string_table(model.labels),
        _string_table(model.attributes),
    ):
        starts.append(len(content))
        content += chunk
    content += bytes(-len(content) % 4)
    for name, weights, count, first, unused in (
        (b"LFRF", model.transitions, len(model.labels), num_states, 2),
        (b"AFRF", model.states, len(model.attributes), 0, 0),
    ):
        starts.append(len(content))
        content += _index(name, np.bincount(weights.pairs[:, 0], minlength=count), first, unused, len(content))
    if len(content) > _MAX_BYTES:
        raise ValueError(f"it would take {len(content):,} bytes, and CRFsuite reads at most {_MAX_BYTES:,}")
    HEADER.pack_into(
        content, 0, MAGIC, len(content), b"FOMC", 100, 0, len(model.labels), len(model.attributes), *starts
    )
    return bytes(content)


def _index(name: bytes, lengths: NDArray[Any], first: int, unused: int, start: int) -> bytes:
    """The chunk at `start` for sources whose weights lie one run after another in FEAT, from number `first` on."""
    bounds = offsets_of(lengths)
    lists = np.insert(np.arange(first, first + bounds[-1]), bounds[:-1], lengths)
    count = len(lengths) + unused
    places = start + 12 + 4 * (count + bounds[:-1] + np.arange(len(lengths)))
    words = np.concatenate([[12 + 4 * (count + len(lists)), count], places, np.zeros(unused, np.int64), lists])
    return name + words.astype("<u4").tobytes()


def _string_table(names: list[str]) -> bytes:
    keys = list(map(_key, names))
    records = [struct.pack("<II", number, len(key)) + key for number, key in enumerate(keys)]
    bounds, hashes = _RECORDS_AT + bounds_of(records), _hashes(keys).astype(np.int64)
    tables = hashes % _TABLES
    sizes = 2 * np.bincount(tables, minlength=_TABLES)
    firsts = offsets_of(sizes)
    slots, taken = np.zeros((firsts[-1], 2), "<u4"), bytearray(int(firsts[-1]))
    chosen = []
    for first, size, home in zip(firsts[tables].tolist(), sizes[tables].tolist(), (hashes >> 8).tolist()):
        while taken[first + home % size]:
            home += 1
        chosen.append(first + home % size)
        taken[chosen[-1]] = True
    slots[np.array(chosen, np.int64)] = np.stack([hashes, bounds[:-1]], axis=1)
    references = np.stack([np.where(sizes, bounds[-1] + 8 * firsts[:-1], 0), sizes], axis=1)
    end = int(bounds[-1]) + slots.nbytes
    header = struct.pack("<4sIIIII", b"CQDB", end + 4 * len(keys), 0, BYTE_ORDER, len(keys), end if keys else 0)
    offsets = bounds[:-1].astype("<u4")
    return b"".join([header, references.astype("<u4").tobytes(), *records, slots.tobytes(), offsets.tobytes()])


def _key(name: str) -> bytes:
    try:
        return name.encode("utf-8", "surrogateescape") + b"\0"
    except UnicodeEncodeError:
        raise ValueError(f"the name {quote(name)} holds half of a surrogate pair, which UTF-8 cannot write") from None


def _hashes(keys: list[bytes]) -> NDArray[np.uint32]:
    """Jenkins's lookup3 hash (`hashlittle`, 2006) with seed 0. Keys of as many 12-byte blocks are hashed together."""
    lengths = np.diff(bounds_of(keys))
    blocks, hashes = -(-lengths // 12), np.empty(len(keys), np.uint32)
    for count in np.unique(blocks).tolist():
        chosen = np.flatnonzero(blocks == count)
        padded = b"".join(keys[number].ljust(12 * count, b"\0") for number in chosen.tolist())
        words = np.frombuffer(padded, "<u4").reshape(len(chosen), count, 3)
        state = np.tile(lengths[chosen].astype(np.uint32) + np.uint32(0xDEADBEEF), (3, 1))
        for block in range(count - 1):
            state += words[:, block].T
            for step, bits in enumerate((4, 6, 8, 16, 19, 4)):
                changed, following, earlier = (state[(step + place) % 3] for place in range(3))
                changed -= earlier
                changed ^= _rotated(earlier, bits)
                earlier += following
        state += words[:, -1].T
        for step, bits in enumerate((14, 11, 25, 16, 4, 14, 24)):
            changed, earlier = state[(step + 2) % 3], state[(step + 1) % 3]
            changed ^= earlier
            changed -= _rotated(earlier, bits)
        hashes[chosen] = state[2]
    return hashes


def _rotated(words: NDArray[np.uint32], bits: int) -> NDArray[np.uint32]:
    return words << np.uint32(bits) | words >> np.uint32(32 - bits)
