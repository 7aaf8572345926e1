"""Span labels as people write them: in other spellings and schemes, with strays and mistakes."""

import warnings

import pytest

import torchlinear as tl
from tests.text.readers.reading import corpus_of
from torchlinear.text import schemes
from torchlinear.text.readers import ReadingNotice

WORDS = [["Ana", "Ruiz", "left", "Oslo"], ["We", "saw", "Rome", "Oslo"]] * 3
LABELS = [["B-PER", "I-PER", "O", "B-LOC"], ["O", "O", "B-LOC", "B-LOC"]] * 3
SPELLINGS = {
    "underscores": lambda labels: [label.replace("-", "_") for label in labels],
    "lower case": lambda labels: [label.lower() for label in labels],
    "type first": lambda labels: ["-".join(label.split("-")[::-1]) for label in labels],
    **{name: lambda labels, name=name: schemes.convert(labels, name) for name in ("bmewo", "ioe1", "ioe2")},
}


def trained(*data, **options):
    return tl.Tagger(**options).fit(*data, trainer=tl.Trainer(max_iter=20, l2=0.01, run_dir=None))


def file_of(labels):
    sentences = ("".join(f"{word} {label}\n" for word, label in zip(*pair)) for pair in zip(WORDS, labels))
    return corpus_of("\n".join(sentences)).records()


@pytest.mark.parametrize("options", [{}, {"scheme": "bioes"}, {"constraints": False}], ids=str)
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_labels_are_scored_and_written_as_they_were_spelt(spelling, options):
    labels = list(map(SPELLINGS[spelling], LABELS))
    warnings.simplefilter("error", ReadingNotice)
    trained(WORDS, labels, **options).save("model")
    tagger = tl.load("model")
    assert tagger.predict(WORDS) == labels
    assert tagger.evaluate(WORDS, labels)["f1"] == 1
    assert [[label for label, _ in pairs] for pairs in tagger.predict_confidence(WORDS)] == labels
    assert all(share > 0.5 for pairs in tagger.predict_confidence(WORDS) for _, share in pairs)
    found = [(entity.start, entity.end, entity.type.upper()) for entity in tagger.predict_entities(WORDS)[0]]
    assert found == [(0, 2, "PER"), (3, 4, "LOC")]


@pytest.mark.parametrize("options", [{}, {"scheme": "bilou"}, {"constraints": False}], ids=str)
def test_a_stray_label_leaves_spans_on(options):
    labels = [*LABELS[:5], ["O", "0", "B-LOC", "B-LOC"]]
    with pytest.warns(ReadingNotice, match=r"data.txt, line 27: '0' is not a span label.*\(1 in all\)"):
        tagger = trained(file_of(labels), **options)
    assert len(tagger.predict_entities(WORDS)[1]) == 2
    with pytest.warns(ReadingNotice, match="data.txt, line 27: '0' is not a span label"):
        assert tagger.evaluate(file_of(labels))["f1"] == 1


def test_repairs_are_counted_with_the_first_place():
    labels = [LABELS[0], ["O", "O", "I-LOC", "B-LOC"], ["B-PER", "I-ORG", "O", "B-LOC"], *LABELS[3:]]
    with pytest.warns(ReadingNotice, match=r"data.txt, line 8: a span of type 'LOC' .* repaired \(2 in all\)"):
        trained(file_of(labels))
