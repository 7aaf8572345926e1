"""Taggers on raw text with character offsets."""

import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import torchlinear as tl
from tests.cli.running import run
from tests.pipeline.texts import DOCUMENTS, QUIET, as_document, as_text
from torchlinear.text.documents import read_documents, write_documents
from torchlinear.text.errors import InputError
from torchlinear.text.readers import read


@pytest.fixture(scope="module")
def tagger():
    return tl.Tagger().fit(DOCUMENTS, trainer=QUIET)


def triples(document):
    return [(entity.start, entity.end, entity.type) for entity in document.entities]


@pytest.mark.parametrize("kind", [kind for kind in tl.Tagger.KINDS if kind not in ("mccallum", "feature_hmm")])
def test_documents_train_the_model_that_their_sentences_do(kind):
    sentences = [["Ada", "flew", "to", "New", "York", "."], ["So", "did", "Tom", "!"], ["Rome", "slept", "."]]
    labels = [["B-PER", "O", "O", "B-LOC", "I-LOC", "O"], ["O", "O", "B-PER", "O"], ["B-LOC", "O", "O"]]
    document, trainer = as_document(sentences, labels), QUIET.replace(max_iter=5)
    by_text, by_columns = (
        tl.Tagger(kind).fit([document], trainer=trainer),
        tl.Tagger(kind).fit(sentences, labels, trainer=trainer),
    )
    empty, found = by_text.annotate(["", document.text])
    assert empty == tl.Document("")
    assert [
        (unicodedata.normalize("NFC", e.text), e.type, pytest.approx(e.probability, abs=1e-5)) for e in found.entities
    ] == [
        (as_text(words[entity.start : entity.end]), entity.type, entity.probability)
        for words, entities in zip(sentences, by_columns.predict_entities(sentences))
        for entity in entities
    ]
    assert by_text.evaluate([document])["f1"] == by_columns.evaluate(sentences, labels)["f1"]


@settings(max_examples=60)
@given(st.lists(st.text() | st.sampled_from(["Ada", "Zoe\u0308", " flew to ", "New\r\nYork", ". ", "😀", "北京", " "])))
def test_for_any_text_every_entitys_offsets_slice_out_its_text(tagger, pieces):
    text = "Ada flew to Rome. " + "".join(pieces)
    [found] = tagger.annotate([text])
    assert found.text == text and found.entities
    for entity in found.entities:
        assert text[entity.start : entity.end] == entity.text == entity.text.strip() and 0 < entity.probability <= 1


def test_accents_and_line_ends_change_the_offsets_and_nothing_else(tagger):
    text = "😀 Zoë flew to Köln.\nTom met Zoë in New York."
    plain, saved = tagger.annotate([text, unicodedata.normalize("NFD", text).replace("\n", "\r\n")])
    assert triples(plain) == [(2, 5, "PER"), (14, 18, "LOC"), (20, 23, "PER"), (28, 31, "PER"), (35, 43, "LOC")]
    assert triples(saved) == [(2, 6, "PER"), (15, 20, "LOC"), (23, 26, "PER"), (31, 35, "PER"), (39, 47, "LOC")]
    assert [e.probability for e in saved.entities] == pytest.approx([e.probability for e in plain.entities])


def test_entities_that_the_model_cannot_give_count_in_every_score(tagger):
    text = "Ada flew to New York. Tom met Zoë."
    right = [(0, 4, "PER"), (12, 20, "LOC"), (22, 25, "PER")]
    hard = [
        tl.Document(text, [*right, (30, 32, "PER"), (16, 25, "LOC"), (12, 15, "NEW")]),
        tl.Document(" ", [(0, 1, "X")]),
    ]
    scores = tagger.evaluate(hard)
    assert (scores["precision"], scores["recall"]) == (3 / 4, 3 / 7)
    assert tl.Tagger().fit(DOCUMENTS, dev=hard, trainer=QUIET).result.dev_scores["f1"] == scores["f1"]


def test_a_stream_is_read_once_and_its_notices_name_the_first_place():
    documents = [*DOCUMENTS, tl.Document("Tom met proAda.", [(11, 14, "PER")])]
    with pytest.warns(
        UserWarning, match=f"inside a token.*: 1 .first: 'Ada' at offset 11 of document {len(DOCUMENTS)}"
    ) as told:
        tl.Tagger().fit(iter(documents), trainer=QUIET.replace(max_iter=1))
    assert len(told) == 1


def test_a_weight_repeats_a_whole_document():
    weighted = tl.Tagger(features="word").fit(DOCUMENTS[:2], weights=[2, 1], trainer=QUIET)
    repeated = tl.Tagger(features="word").fit([DOCUMENTS[0], *DOCUMENTS[:2]], trainer=QUIET)
    assert weighted.result.objective == pytest.approx(repeated.result.objective, rel=1e-4)


def test_the_model_file_keeps_the_tokenizer(tmp_path):
    documents = [tl.Document("xAAy xAAAy", [(1, 3, "A"), (6, 9, "A")])] * 3
    tl.Tagger(tokenizer="characters").fit(documents, trainer=QUIET).save(tmp_path / "model")
    assert triples(tl.load(tmp_path / "model").annotate(["yxAAy"])[0]) == [(2, 4, "A")]
    assert tl.Tagger().fit(DOCUMENTS, trainer=QUIET.replace(max_iter=1)).describe()["options"]["tokenizer"] == "words"


def test_many_entities_across_stops_make_the_model_read_paragraphs():
    documents = [tl.Document("We use Yahoo! Mail. It works!\nMail came.", [(7, 18, "APP")])] * 3
    with pytest.warns(UserWarning, match="of the first 3 entities, 3 cross the end of a sentence"):
        chosen = tl.Tagger().fit(iter(documents), trainer=QUIET)
    with pytest.warns(UserWarning, match="whose sentences are joined for training: 3"):
        named = tl.Tagger(tokenizer="words").fit(documents, trainer=QUIET)
    assert [(each.tokenizer, each.evaluate(documents)["f1"]) for each in (chosen, named)] == [
        ("paragraphs", 1),
        ("words", 0),
    ]


@pytest.mark.filterwarnings("ignore")
def test_compounds_stay_whole_unless_entities_part_them():
    whole, parted = tl.Document("At Coca-Cola.", [(3, 12, "ORG")]), tl.Document("Rome-based", [(0, 4, "LOC")])
    for documents, tokenizer in (
        ([whole] * 30, "compounds"),
        ([whole] * 29, "words"),
        ([whole] * 30 + [parted], "words"),
    ):
        tagger = tl.Tagger().fit(documents, trainer=QUIET)
        assert (tagger.tokenizer, tagger.evaluate(documents)["f1"]) == (tokenizer, 1)


def test_gazetteers_match_where_the_tokenizer_cuts_their_entries(tmp_path):
    documents = [
        tl.Document("我在北京住", [(2, 4, "LOC")]),
        tl.Document("我在家里住"),
        tl.Document("in Baden-Baden", [(3, 14, "LOC")]),
    ]
    places = {"places": ["北京", "上海", "Baden-Baden", "Saint-Malo"]}
    tl.Tagger(features="word", gazetteers=places).fit(documents * 5, trainer=QUIET).save(tmp_path / "model")
    found = tl.load(tmp_path / "model").annotate(["我在上海住", "我在学校住", "in Saint-Malo"])
    assert [[entity.text for entity in document.entities] for document in found] == [["上海"], [], ["Saint-Malo"]]


def test_a_tagger_of_plain_labels_makes_each_token_an_entity():
    tagger = tl.Tagger().fit([["dogs", "bark"]], [["N", "V"]], trainer=QUIET)
    [found] = tagger.annotate(["dogs  bark"])
    assert triples(found) == [(0, 4, "N"), (6, 10, "V")]
    assert [(e.type, pytest.approx(e.probability)) for e in found.entities] == tagger.predict_confidence(
        [["dogs", "bark"]]
    )[0]


def test_cross_validation_keeps_a_document_in_one_fold():
    # Each document has a type of its own, which can be learnt only from its own other sentences.
    documents = [
        tl.Document(f"{name} ran. {name} ran.", [(0, 3, name), (9, 12, name)]) for name in ("Ada", "Tom", "Eve")
    ]
    assert [fold["f1"] for fold in tl.cross_validate(tl.Tagger(), documents, folds=3)] == [0, 0, 0]


def test_what_cannot_work_is_refused_by_name(tagger):
    columns = tl.Tagger().fit([[("Ada", "N"), ("ran", "V")]], [["B-PER", "O"]], trainer=QUIET)
    dicts = tl.Tagger().fit([[{"w": "Ada"}, {"w": "ran"}]], [["B-PER", "O"]], trainer=QUIET)
    for model in (columns, dicts):
        for call in (model.annotate, model.evaluate):
            with pytest.raises(ValueError, match="raw text gives only words"):
                call(DOCUMENTS)
    for call, message in [
        (lambda: tagger.annotate("Ada ran."), "a list of strings or documents"),
        (lambda: tagger.annotate(["Ada", ["ran"]]), "document 1: .*must be a string"),
        (lambda: tagger.predict(DOCUMENTS), "annotate"),
        (lambda: tl.Tagger().fit(DOCUMENTS[:1], [["O"]]), "holds its own entities"),
        (lambda: tl.Tagger().fit([tl.Document("Ada ran.")]), "no entity"),
        (lambda: tl.Classifier().fit(DOCUMENTS), "for a Tagger"),
        (lambda: tl.Tagger(tokenizer="spacy"), "one of 'words'"),
    ]:
        with pytest.raises(InputError, match=message):
            call()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "between",
    [
        pytest.param("\n", id="lines"),
        pytest.param(" ", id="paragraphs", marks=pytest.mark.xfail(reason="0.87 behind: see docs/documents.md")),
    ],
)
def test_spanish_as_running_text_scores_as_its_columns_do(data_root, tmp_path, between):
    train, test = (tl.datasets.load("conll2002", split, feature_columns=[]) for split in ("train", "test"))
    written = [
        [
            as_document(part.inputs[at : at + 20], part.labels[at : at + 20], between)
            for at in range(0, len(part.inputs), 20)
        ]
        for part in (train, test)
    ]
    for number, document in enumerate(written[0]):
        document.data["id"] = f"{number:04}"
    for to in ("brat", "doccano", "prodigy", "spacy", "label-studio"):
        write_documents(written[0], tmp_path / to, to)
        assert read_documents(tmp_path / to) == written[0]  # So all of them train the same model.
    by_text = tl.Tagger().fit(read_documents(tmp_path / "brat"), trainer=QUIET).evaluate(written[1])["f1"]
    by_columns = tl.Tagger().fit(train.inputs, train.labels, trainer=QUIET).evaluate(test.inputs, test.labels)["f1"]
    print(f"F1 {by_text:.2%} as text, {by_columns:.2%} as columns")
    assert by_text > by_columns - 0.007


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_cell_types_from_a_brat_folder(data_root):
    folder = data_root / "craft-cells"
    run(f"train {folder / 'train'} -o model --no-run-dir")
    scores = run(f"evaluate model {folder / 'test'} --json").json()
    print(f"F1 {scores['f1']:.2%}")
    assert sum(row["gold"] for row in scores["by_type"].values()) == 1749
    assert scores["f1"] >= 0.665


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_chinese_word_segmentation(data_root):
    def documents(part):
        sentences = read(data_root / "ud-chinese-gsdsimp" / f"zh_gsdsimp-ud-{part}.conllu.gz").records()
        for sentence in sentences:
            [text] = (line.removeprefix("# text = ") for line in sentence.lines if line.startswith("# text = "))
            [words] = tl.Document(text, tokens=[sentence.input]).sentences
            yield tl.Document(text, [(*offsets, "word") for offsets in words.offsets])

    f1 = tl.Tagger().fit(documents("dev"), trainer=QUIET).evaluate(documents("test"))["f1"]
    print(f"F1 {f1:.2%}")
    assert f1 >= 0.85
