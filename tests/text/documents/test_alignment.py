import pickle

import numpy as np
import pytest

from torchlinear.text.documents import Document, alignment, read_documents
from torchlinear.text.documents.alignment import labelled_examples, mentions, unlabelled_examples
from torchlinear.text.documents.notes import Notes
from torchlinear.text.documents.scores import EntityScorer, keyed
from torchlinear.text.errors import InputError

CELLS = "Big rod and cone cells. Ada"
GAPPED = ([(4, 7), (17, 22)], "CELL")


def test_a_document_takes_entities_in_any_form_and_order():
    document = Document(CELLS, [{"start": 24, "end": 27, "label": "PER"}, (np.int64(12), 22, "CELL"), GAPPED, GAPPED])
    assert [tuple(entity) for entity in document.entities] == [
        (4, 22, "CELL", "rod and cone cells", None, ((4, 7), (17, 22))),
        (12, 22, "CELL", "cone cells", None, ()),
        (24, 27, "PER", "Ada", None, ()),
    ]
    assert Document(CELLS, document.as_dict()["entities"]) == pickle.loads(pickle.dumps(document)) == document
    assert eval(repr(document)) == document != Document(CELLS)


@pytest.mark.parametrize(
    ("entity", "message"),
    [
        ((24, 28, "PER"), "outside the text, which has 27 characters"),
        ((-3, 2, "PER"), "outside the text"),
        ((3, 3, "PER"), "is empty"),
        ((0.5, 3, "PER"), "whole numbers"),
        (("PER", 0, 3), "whole numbers"),
        ((0, 3), "as \\(start, end, type\\)"),
        ((0, 3, ""), "must be a name"),
    ],
)
def test_a_bad_entity_is_refused(entity, message):
    with pytest.raises(InputError, match=message):
        Document(CELLS, [entity])


def test_examples_have_every_span_and_the_labels_of_the_outermost():
    document, notes = Document(CELLS, [GAPPED, (12, 22, "CELL"), (12, 16, "SHAPE"), (23, 27, "PER")]), Notes()
    first, second = labelled_examples(document, "words", notes)
    assert first.input == ["Big", "rod", "and", "cone", "cells", "."]
    assert first.label == ["O", "O", "O", "B-CELL", "I-CELL", "O"]
    assert first.spans == [(((1, 2), (4, 5)), "CELL"), (((3, 5),), "CELL"), (((3, 4),), "SHAPE")]
    assert (second.label, second.spans, second.offsets) == (["B-PER"], [(((0, 1),), "PER")], [(24, 27)])
    assert not notes.counts
    back = [found for e in (first, second) for found in mentions(CELLS, e, [(span, None) for span in e.spans])]
    assert keyed(Document(CELLS, back)).keys() == keyed(document).keys()


def test_training_keeps_what_cuts_a_token_or_crosses_a_sentence_and_scoring_does_not_peek():
    document = Document("Yahoo! Japan won. proBerlin  x", [(0, 12, "ORG"), (21, 27, "LOC"), (27, 29, "BLANK")])
    notes = Notes()
    assert [(example.input, example.label) for example in labelled_examples(document, "words", notes, 7)] == [
        (
            ["Yahoo", "!", "Japan", "won", ".", "pro", "Berlin", "x"],
            ["B-ORG", "I-ORG", "I-ORG", "O", "O", "O", "B-LOC", "O"],
        )
    ]
    with pytest.warns(UserWarning) as caught:
        notes.tell()
    assert [str(warning.message) for warning in caught] == [
        f"{alignment.CUTS_TOKEN}: 1 (first: 'Berlin' at offset 21 of document 7)",
        f"{alignment.CROSSES_SENTENCES}: 1 (first: 'Yahoo! Japan' at offset 0 of document 7)",
        f"{alignment.HAS_NO_TOKEN}: 1 (first: '  ' at offset 27 of document 7)",
    ]
    scored = labelled_examples(document, "words")
    assert [example._replace(label=None, spans=None) for example in scored] == unlabelled_examples(document, "words")
    assert [example.spans for example in scored] == [[], []]


def test_entities_with_gaps_are_scored_whole_and_apart():
    gold = Document(CELLS, [GAPPED, (12, 22, "CELL"), (23, 27, "PER")])
    found = Document(CELLS, [([(4, 7), (12, 16)], "CELL"), ([(12, 16), (17, 22)], "CELL"), (24, 27, "LOC")])
    scorer = EntityScorer()
    scorer.add(keyed(gold), keyed(found))
    assert (scorer.total, scorer.with_gaps, scorer.parts) == ((1, 3, 3), (0, 1, 1), (2, 4, 4))
    assert scorer.by_type == {"CELL": (1, 2, 2), "LOC": (0, 1, 0), "PER": (0, 0, 1)}


@pytest.mark.slow
def test_few_of_crafts_mentions_are_lost_to_tokenising(data_root):
    for part, count in (("train", 3462), ("dev", 581), ("test", 1749)):
        documents = read_documents(data_root / "craft-cells" / part)
        kept = sum(len(example.spans) for document in documents for example in labelled_examples(document, "words"))
        print(f"{part}: {count - kept} of {count} lost")
        assert sum(len(document.entities) for document in documents) == count
        assert count - kept <= 0.005 * count
