"""The python-crfsuite drop-in on usaddress's model, and the size of the Spanish model's file."""

import itertools
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.measuring import Figure, duration, medians, require

ROOT = Path(__file__).parents[1]
_STREETS = ["Main", "Oak", "Lake Shore", "42nd", "Martin Luther King", "Cottage Grove", "Elm", "Old Mill", "5th"]
_TOWNS = ["Chicago, IL", "New York, NY", "Austin TX", "Salt Lake City, Utah", "Boston, MA", "Española, NM"]


def addresses(count):
    """Made-up US addresses of about eight tokens."""
    rng = random.Random(0)

    def address():
        street = [rng.choice(["", "", "N", "W.", "South"]), rng.choice(_STREETS), rng.choice(["St.", "Ave", "Road,"])]
        unit = rng.choice(["", "", "", f"Suite {rng.randrange(1, 900)}", f"#{rng.randrange(1, 30)}B", "PO Box 7"])
        parts = [str(rng.randrange(1, 9999)), *street, unit, rng.choice(_TOWNS), f"{rng.randrange(1000, 99999):05}"]
        return " ".join(filter(None, parts))

    return [address() for _ in range(count)]


def usaddress(quick):
    import usaddress as peer

    from torchlinear.compat import pycrfsuite

    tagger = pycrfsuite.Tagger()
    tagger.open(peer.MODEL_PATH)
    whole = [peer.tokenize(text) for text in addresses(20 if quick else 1000)]
    for what, texts, target in ("an address", whole, 1.2), ("its first three tokens", [t[:3] for t in whole], None):
        dicts = list(map(peer.tokens2features, texts))
        require(list(map(tagger.tag, dicts)) == list(map(peer.TAGGER.tag, dicts)), "the labels of an address")
        calls = [map(each.tag, itertools.cycle(dicts)).__next__ for each in (tagger, peer.TAGGER)]
        ours, theirs = medians(calls, 0.02 if quick else 1, rounds=20)
        value = f"{duration(ours)}, against {duration(theirs)} for python-crfsuite: {ours / theirs:.2f} times its time"
        goal = (f"{target} times", ours <= target * theirs) if target else ()
        yield Figure("shipping", f"`pycrfsuite.Tagger.tag` with usaddress's model, on {what}", value, *goal)


def _command(*arguments):
    command = [sys.executable, "-m", "torchlinear", *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout)


def sizes(quick):
    corpus, dev, size = ("sample", "sample:test", "50kB") if quick else ("conll2002", "conll2002", "3MB")
    with tempfile.TemporaryDirectory() as folder:
        model, small = Path(folder, "model"), Path(folder, "small")
        _command("train", corpus, "-o", model, "--no-run-dir")
        for flags in [], ["--max-size", size], ["--max-size", "30kB" if quick else "1MB"]:
            before, after = _command("shrink", model, "-o", small, "--dev", dev, *flags).values()
            if not flags:
                what = f"the model of `torchlinear train {corpus}`"
                yield Figure("shipping", what, _size(before), "25 MB", before["bytes"] <= 25e6)
            met = after["bytes"] <= 3e6 and after["f1"] >= before["f1"] - 0.005
            goal = ("3 MB, within 0.5 F1", met) if size in flags else ()
            yield Figure("shipping", f"after `{' '.join(['torchlinear shrink', *flags])}`", _size(after), *goal)


def _size(figures):
    return f"{figures['bytes'] / 1e6:.2f} MB, {figures['nonzero_weights']:,} weights; dev F1 {100 * figures['f1']:.2f}"
