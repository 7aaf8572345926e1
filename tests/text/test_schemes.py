from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchlinear.text.schemes import SCHEMES, Span, allowed_transitions, convert, detect, encode, repair, spans

SPANS = [Span(0, 3, "PER"), Span(3, 4, "PER"), Span(5, 6, "LOC"), Span(6, 8, "A-B")]
WRITTEN = {
    "io": "I-PER I-PER I-PER I-PER O I-LOC I-A-B I-A-B",
    "iob1": "I-PER I-PER I-PER B-PER O I-LOC I-A-B I-A-B",
    "bio": "B-PER I-PER I-PER B-PER O B-LOC B-A-B I-A-B",
    "bioes": "B-PER I-PER E-PER S-PER O S-LOC B-A-B E-A-B",
    "bilou": "B-PER I-PER L-PER U-PER O U-LOC B-A-B L-A-B",
    "bmes": "B-PER M-PER E-PER S-PER O S-LOC B-A-B E-A-B",
    "bmewo": "B-PER M-PER E-PER W-PER O W-LOC B-A-B E-A-B",
    "biewo": "B-PER I-PER E-PER W-PER O W-LOC B-A-B E-A-B",
    "ioe1": "I-PER I-PER E-PER I-PER O I-LOC I-A-B I-A-B",
    "ioe2": "I-PER I-PER E-PER E-PER O E-LOC I-A-B E-A-B",
}
PREFIXES = {scheme: sorted({label[0] for label in labels.split()} - {"O"}) for scheme, labels in WRITTEN.items()}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_scheme_is_written_detected_and_converted(scheme):
    labels = WRITTEN[scheme].split()
    assert encode(SPANS, 8, scheme) == labels
    assert detect([labels, [], ["O"]]) == scheme
    if scheme != "io":
        assert spans(labels) == spans(labels, scheme, strict=True) == SPANS
        for target in SCHEMES:
            assert convert(labels, target) == WRITTEN[target].split()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_allowed_transitions_admit_exactly_the_sequences_that_repair_keeps(scheme):
    names = ["O", *(f"{prefix}-{kind}" for prefix in PREFIXES[scheme] for kind in "xy")]
    allowed = allowed_transitions(names, scheme)
    edge = len(names)
    assert allowed.shape == (edge + 1, edge + 1)
    for length in (1, 2, 3):
        for path in product(range(edge), repeat=length):
            labels = [names[label] for label in path]
            legal = all(allowed[a, b] for a, b in zip((edge, *path), (*path, edge)))
            assert legal == (repair(labels, scheme) == labels), labels


@given(st.sampled_from(SCHEMES), st.lists(st.sampled_from(["O", *(f"{p}-{t}" for p in "BIESLUMW" for t in "xy")])))
def test_repair_gives_legal_labels_and_keeps_the_spans(scheme, labels):
    repaired = repair(labels, scheme)
    assert spans(repaired) == spans(repaired, scheme, strict=True)
    assert scheme == "io" or spans(repaired) == spans(labels)


@pytest.mark.parametrize("form", ["{0}_{1}", "{1}-{0}", "{1}_{0}", "{2}-{3}"])
def test_labels_keep_the_way_they_are_written(form):
    def written(prefixes):
        pairs = zip(prefixes, ["PER", "PER", "", "LOC"])
        return [form.format(prefix, kind, prefix.lower(), kind.lower()) if kind else "O" for prefix, kind in pairs]

    assert detect([written("BIOB")]) == "bio"
    assert [(start, end, kind.upper()) for start, end, kind in spans(written("BIOB"))] == [(0, 2, "PER"), (3, 4, "LOC")]
    assert convert(written("BIOB"), "bioes") == written("BEOS")
    assert repair(written("IIOI"), "bio") == written("BIOB")


def test_plain_labels_can_be_ignored():
    labels = ["B-x", "0", "I-x"]
    assert spans(labels, ignore_plain=True) == [(0, 1, "x"), (2, 3, "x")]
    assert convert(labels, "bioes", ignore_plain=True) == ["S-x", "0", "S-x"]
    assert (
        allowed_transitions(labels, "bio", ignore_plain=True) == allowed_transitions(["B-x", "O", "I-x"], "bio")
    ).all()


def test_strict_repair_drops_what_lenient_repair_mends():
    labels = ["I-PER", "I-PER", "B-LOC", "I-PER"]
    assert repair(labels, "BIO") == ["B-PER", "I-PER", "B-LOC", "B-PER"]
    assert repair(labels, "iob2", strict=True) == ["O", "O", "B-LOC", "O"]


@pytest.mark.parametrize(
    ("labels", "scheme"),
    [
        ("DT NN IN", None),
        ("B-NP NN", None),
        ("O O", None),
        ("B M M B", None),
        ("S O S", None),
        ("I-x E-x", "ioe2"),
        ("B-x I-x O 0 B-y", "bio"),
        ("B-x I-x _ _ _ _", "bio"),
        ("PER PER B-PER O LOC", None),
        ("e-mail phone letter", None),
        ("B-x E-x U-x", None),
        ("B E S B M E", "bmes"),
        ("B I O B", "bio"),
        ("B-x O B-y O I-x", "bio"),
        ("I-x O I-y B-y O B-x", "iob1"),
        ("S-x O", "bioes"),
    ],
)
def test_detection(labels, scheme):
    assert detect([labels.split()]) == scheme


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: spans(["O", "NN"]), "token 1: 'NN' is not a span label"),
        (lambda: spans(["O"], strict=True), "needs a scheme"),
        (lambda: spans("BIO"), "list of labels"),
        (lambda: convert(["O"], "iob"), "unknown scheme 'iob'"),
        (lambda: encode([(0, 2, "x"), (1, 3, "y")], 3, "bio"), "overlaps"),
        (lambda: encode([(2, 4, "x")], 3, "bio"), "outside the 3 tokens"),
        (lambda: allowed_transitions(["O", "S-x"], "bio"), "'S-x' is not of the scheme bio"),
    ],
)
def test_errors(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_labels_that_no_path_can_have_are_pointed_out():
    with pytest.raises(ValueError, match=r"no legal path has the labels .*B-X.*I-X.*no entity could be found"):
        allowed_transitions(["O", "B-X", "I-X"], "bioes")
    with pytest.warns(UserWarning, match=r"\['I-Y'\], so they will never be predicted"):
        allowed_transitions(["O", "B-X", "I-X", "I-Y"], "bio")
