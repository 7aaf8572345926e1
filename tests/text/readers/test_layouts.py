"""The many layouts in which people keep sentences, and the options that a model remembers."""

import csv
import io
import json
import re
import warnings

import numpy as np
import pytest

from tests.text.readers.reading import FILES, corpus_of, pairs_of
from torchlinear.cli.sources import examples_of
from torchlinear.text.readers import ReadingNotice, Schema, read

pytestmark = pytest.mark.filterwarnings("ignore::torchlinear.text.readers.ReadingNotice")

WORDS = [
    ["Ana", "Ruiz", "left", "Oslo", "."],
    ["We", "saw", "New", "Delhi", "today", "."],
    ["Tom", "met", "Li", "Wei", "."],
]
NAMES = [
    ["B-PER", "I-PER", "O", "B-LOC", "O"],
    ["O", "O", "B-LOC", "I-LOC", "O", "O"],
    ["B-PER", "O", "B-PER", "I-PER", "O"],
]
TAGS = [["N", "N", "V", "N", "."], ["P", "V", "N", "N", "A", "."], ["N", "V", "N", "N", "."]]


def table(rows, delimiter=","):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, lineterminator="\n").writerows(rows)
    return file.getvalue()


def token_rows(labels):
    return [[n, word, label] for n, pairs in enumerate(map(zip, WORDS, labels), 1) for word, label in pairs]


def tagged(corpus, label="X"):
    records = list(corpus.records())
    answers = [[] if record.input is None else [[label] * len(record.rows and record.input)] for record in records]
    return "".join(corpus.annotate(record, answer, ["predicted"]) for record, answer in zip(records, answers))


@pytest.mark.parametrize(
    ("name", "options", "copies"),
    [
        ("sentence-numbers.csv", {"feature_columns": []}, 1),
        ("comments-with-tabs.tsv", {"word_column": 1, "label_column": 2}, 1),
        ("word-slash-tag.txt", {}, 2),
        ("lists-in-cells.csv", {}, 2),
        ("names-in-misc.conllu", {"label_column": "misc.name"}, 1),
        ("columns.conllup", {}, 1),
        ("columns.conllup", {"word_column": "FORM", "label_column": "NE"}, 1),
        ("unusual-header.tsv", {}, 1),
    ],
)
def test_each_layout_gives_the_sentences(name, options, copies):
    corpus = read(FILES / name, **options)
    assert corpus.inputs[: 3 * copies] == WORDS * copies
    assert corpus.labels == NAMES * (len(corpus.labels) // 3)
    again = read(FILES / name, like=Schema.from_dict(corpus.schema.to_dict()), sequences=True)
    assert list(again) == list(corpus)


@pytest.mark.parametrize("labels", [NAMES, TAGS])
@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.csv", ";"), ("a.tsv", "\t"), ("a.txt", ",")])
@pytest.mark.parametrize("numbers", ["{}", "Sentence: {}"])
def test_a_column_of_sentence_numbers(labels, name, delimiter, numbers):
    rows = [[numbers.format(number), *cells] for number, *cells in token_rows(labels)]
    assert pairs_of(table([["sentence_id", "word", "label"], *rows], delimiter), name) == list(zip(WORDS, labels))


def test_a_sentence_column_can_be_named_and_is_remembered():
    text = table([word, label, number] for number, word, label in token_rows(TAGS))
    corpus = corpus_of(text, "a.csv", sentence_column=2)
    assert list(corpus) == list(zip(WORDS, TAGS)) == pairs_of(text, "b.csv", like=corpus.schema, sequences=True)


def test_unnamed_sentence_numbers_before_the_words_get_a_notice():
    with pytest.warns(ReadingNotice, match="column 0 is taken to number the sentences"):
        assert pairs_of(table(token_rows(NAMES), " "), word_column=1, label_column=2) == list(zip(WORDS, NAMES))


def test_numbered_sentences_are_written_back_as_they_came():
    lines = (FILES / "sentence-numbers.csv").read_text().splitlines()
    expected = [f"{lines[0]},predicted", *(f"{line},X" for line in lines[1:])]
    assert tagged(read(FILES / "sentence-numbers.csv")).splitlines() == expected


@pytest.mark.parametrize(
    "rows",
    [
        token_rows(TAGS),
        [["id", "word", "tag"], *(row for row in token_rows(TAGS) if row[1] != ".")],
        [["word", "tag"], *(row[1:] for row in token_rows(TAGS))],
        [row[1:] if row[1] != "." else [] for row in token_rows(TAGS) * 2],
    ],
)
def test_a_table_that_may_hold_tokens_is_asked_about(rows):
    with pytest.raises(ValueError, match=r"looks like the words of sentences.*--format conll.*--format csv"):
        corpus_of(table(rows), "a.csv")
    assert not corpus_of(table(rows), "a.csv", format="csv").sequences


def test_a_table_of_single_words_is_still_examples():
    rows = [["word", "label"], *([word, "long" if len(word) > 3 else "short"] for row in WORDS for word in row[:-1])]
    assert not corpus_of(table(rows), "a.csv").sequences
    assert not corpus_of("city,label\nNew York,very good\nSan Jose,very bad\n", "a.csv").sequences


def test_numbered_tokens_ask_for_their_columns():
    with pytest.raises(ValueError, match=r"column 0 only numbers the lines.*--word-column"):
        read(FILES / "numbered-tokens.txt")
    assert read(FILES / "numbered-tokens.txt", word_column=1, label_column=4, feature_columns=[]).inputs == WORDS * 2


@pytest.mark.parametrize("separator", "/_|")
def test_words_joined_to_their_tags(separator):
    words, labels = [*WORDS, [f"1{separator}2", separator]], [*TAGS, ["N", "."]]
    text = "".join(" ".join(map(separator.join, zip(*pair))) + "\n\n" for pair in zip(words, labels))
    assert pairs_of(text) == list(zip(words, labels))
    with pytest.raises(ValueError, match=f"line 9: expected word{re.escape(separator)}TAG, got 'bare'"):
        pairs_of(text + "bare\n")


def test_a_model_of_joined_tags_takes_plain_text():
    like = read(FILES / "word-slash-tag.txt").schema
    assert corpus_of("We left\nThey came\n", like=like, labelled=False, sequences=True).inputs[1] == ["They", "came"]
    assert tagged(corpus_of("We/O left/O\n", like=like, labelled=False, sequences=True)) == "We\tO\tX\nleft\tO\tX\n\n"


@pytest.mark.parametrize("delimiter", [",", "\t"])
@pytest.mark.parametrize("write", [repr, json.dumps, " ".join, lambda items: str(np.array(items))])
def test_lists_in_cells(write, delimiter):
    words, labels = [*WORDS, ["it's", '"', "\\", "é😀", ","] * 6], [*TAGS, ["N", ".", ".", "N", "."] * 6]
    rows = [["id", "tokens", "tags"], *([n, write(a), write(b)] for n, (a, b) in enumerate(zip(words, labels)))]
    corpus = corpus_of(table(rows, delimiter), "a.csv")
    assert list(corpus) == list(zip(words, labels))
    new = corpus_of(table([["tokens"], [write(WORDS[0])]]), "b.csv", like=corpus.schema, labelled=False, sequences=True)
    assert new.inputs == WORDS[:1]
    assert pairs_of(tagged(new), "c.csv", label_column="predicted") == [(WORDS[0], ["X"] * 5)]


@pytest.mark.parametrize(
    ("row", "message"),
    [("['a' ... 'b'],['O']", "line 8: expected a whole list"), ("['a' 'b'],['O']", "line 8: 2 tokens, but 1 labels")],
)
def test_a_bad_list_is_refused_by_line(row, message):
    with pytest.raises(ValueError, match=message):
        pairs_of((FILES / "lists-in-cells.csv").read_text() + row, "a.csv")


def test_conllu_forms_may_all_hold_spaces():
    assert list(read(FILES / "spaced-forms.conllu")) == [(["hoc sinh", "lam viec"], ["NOUN", "VERB"])]


def test_a_missing_key_is_outside_every_span():
    text = re.sub(r"\|name=O", "", (FILES / "names-in-misc.conllu").read_text()).replace("name=O", "_")
    assert corpus_of(text, label_column="misc.name").labels[:3] == NAMES
    with pytest.raises(ValueError, match="has the key 'ner'"):
        corpus_of(text, label_column="misc.ner")


def test_filling_a_column_changes_nothing_else():
    text = (FILES / "names-in-misc.conllu").read_text()
    for column, expected in (
        ("upos", text.replace("\tX\t", "\tY\t")),
        ("misc.name", re.sub(r"name=\S+", "name=Y", text)),
    ):
        corpus = corpus_of(text, label_column=column)
        assert "".join(corpus.fill(record, "Y" * len(record.input)) for record in corpus.records()) == expected


def test_a_second_layer_of_labels_gets_a_notice():
    with pytest.warns(ReadingNotice, match="columns 1, 2 are taken as layers"):
        assert read(FILES / "two-layers.tsv").labels[1] == ["O", "O", "B-LOC", "I-LOC|B-LOC", "O", "O"]
    with pytest.warns(ReadingNotice, match="column 1 holds span labels but is read as a feature"):
        read(FILES / "two-layers.tsv", label_column=2)
    warnings.simplefilter("error")
    read(FILES / "two-layers.tsv", feature_columns=[1])


def test_webanno_is_refused_by_name():
    with pytest.raises(ValueError, match="WebAnno TSV is not read"):
        read(FILES / "webanno.tsv")


def test_text_without_spaces_is_text():
    assert read(FILES / "chinese-comments.csv").schema.kinds == ("text",)
    assert corpus_of("city,label\n北京市,a\n上海市,b\n", "a.csv").schema.kinds == ("categorical",)


@pytest.mark.parametrize("known_labels", [(), ("ham", "spam")])
def test_the_format_is_remembered(known_labels):
    trained = read(FILES / "label-then-text.txt", format="label-first")
    again = read(FILES / "label-then-text.txt", like=trained.schema, sequences=False, known_labels=known_labels)
    assert list(again) == list(trained)


def test_the_encoding_is_remembered_for_files_that_are_not_unicode():
    like = Schema.from_dict(corpus_of("Москва B-LOC\n".encode("cp1251"), encoding="cp1251").schema.to_dict())
    for encoding in ("cp1251", "utf-8"):
        assert corpus_of("Тула B-LOC\n".encode(encoding), like=like).inputs == [["Тула"]]


def test_the_decimal_mark_and_the_lack_of_a_header_are_remembered():
    like = corpus_of("1.234;red;a\n2;blue;b\n", "a.csv", decimal=",", header=False).schema
    assert corpus_of("1.234;red;a\n", "b.csv", like=like).inputs[0]["column_0"] == 1234
    assert len(pairs_of("?;green;c\n" + "1;red;a\n2;blue;b\n" * 20, "b.csv", like=like)) == 41


@pytest.mark.parametrize(("label", "written"), [("=1+1", "'=1+1"), ("@a", "'@a"), ("-1", "-1"), ("+", "+")])
def test_a_label_stays_text_in_a_spreadsheet(label, written):
    corpus = corpus_of("text,label\nso good,a\n", "a.csv")
    header, row = corpus.records()
    text = corpus.annotate(header, [], ["predicted"]) + corpus.annotate(row, [[label]], ["predicted"])
    assert text.endswith(f"so good,a,{written}\n")
    assert corpus_of(text, "b.csv", label_column="predicted").labels == [label]
    assert tagged(corpus_of("a,B-P\nb,O\n", "c.csv"), label).startswith(f"a,B-P,{written}\n")


def test_a_crfsuite_weight_may_stand_before_a_token():
    corpus = corpus_of("@weight:2\tB\tw=a\nO\tw=b\n")
    assert (list(corpus), corpus.weights) == ([([{"w=a": 1.0}, {"w=b": 1.0}], ["B", "O"])], [2.0])


def test_joined_files_repeat_their_header():
    assert corpus_of((FILES / "unusual-header.tsv").read_text() * 2).inputs[3:6] == WORDS


def test_an_empty_row_does_not_cut_a_numbered_sentence():
    text = (FILES / "sentence-numbers.csv").read_text().replace(",Ruiz", ",,,\n\n,Ruiz")
    assert corpus_of(text, "a.csv", feature_columns=[]).inputs[:3] == WORDS


def test_blank_lines_part_sentences_whose_numbers_repeat():
    assert corpus_of("sent_id word tag\n1 a O\n1 b B-P\n\n1 c O\n\n2 d O\n").inputs == [["a", "b"], ["c"], ["d"]]


def test_lists_may_have_a_title_above_them():
    assert corpus_of("Names,\n\n" + (FILES / "lists-in-cells.csv").read_text(), "a.csv").inputs == WORDS * 2


def test_lists_of_span_labels_are_never_a_classifiers_labels():
    rows = [["tokens", "tags"], *zip(["Ana", "We", WORDS[2]], NAMES)]
    with pytest.raises(ValueError, match="line 2: "):
        pairs_of(table(rows), name="data.csv")


def test_sentences_that_nothing_parts_get_a_notice():
    with pytest.warns(ReadingNotice, match="several full stops and no blank line"):
        assert len(pairs_of(table([row[1:] for row in token_rows(NAMES)], " "))) == 1
    rows = [["sentence_id", "word", "tag"], *(["", *row[1:]] for row in token_rows(NAMES))]
    with pytest.warns(ReadingNotice, match="several full stops and no blank line"):
        assert len(pairs_of(table(rows), "a.csv")) == 1


def test_a_new_document_starts_a_sentence_though_the_number_is_the_same():
    text = "doc_id,sent_id,word,tag\n1,1,Tom,B-PER\n1,1,ran,O\n2,1,Ann,B-PER\n2,1,sat,O\n2,2,Bob,B-PER\n2,2,left,O\n"
    assert [words for words, _ in pairs_of(text, "data.csv")] == [["Tom", "ran"], ["Ann", "sat"], ["Bob", "left"]]


@pytest.mark.parametrize("name", ["a.csv", "a.txt"])
@pytest.mark.parametrize(
    "header", ["tokens,tags", "id,tokens,pos_tags,chunk_tags", "word;pos", "sep=;\ntokens;tags", "tokens,tags\n,"]
)
def test_a_header_alone_is_an_empty_file(header, name):
    with pytest.raises(ValueError, match="is empty"):
        list(examples_of(corpus_of(header + "\n", name)))


def test_a_lone_row_that_may_be_a_header_gets_a_notice():
    with pytest.warns(ReadingNotice, match="line 1: its only row is taken as an example"):
        assert corpus_of("petal,species\n", "a.csv").labels == ["species"]


def test_a_first_row_whose_label_comes_again_is_no_header():
    assert corpus_of("word,pos\ngood,pos\nbad,neg\n", "a.csv").labels == ["pos", "pos", "neg"]


def test_sentence_numbers_and_words_name_a_header():
    rows = [["sentence_id", "word", "NE"], *token_rows(TAGS)]
    assert pairs_of(table(rows), "a.csv") == list(zip(WORDS, TAGS))
    with pytest.raises(ValueError, match="cannot be both the label and an input"):
        pairs_of(table(row[:2] for row in rows), "a.csv")


TITLES = [[["Names"]], [["Our own names"], []], [["Names, 2024", "", ""], ["", "", ""], ["By", "Ann", ""]]]


@pytest.mark.parametrize("title", TITLES)
@pytest.mark.parametrize("labels", [NAMES, TAGS])
@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.csv", ";"), ("a.tsv", "\t")])
@pytest.mark.parametrize("layout", ["numbered", "parted", "lists"])
def test_a_title_above_sentences(title, labels, name, delimiter, layout):
    rows = [["sentence_id", "word", "label"], *token_rows(labels)]
    if layout == "parted":
        rows = [line for row in rows for line in ([row, []] if row[1] == "." else [row])]
    elif layout == "lists":
        rows = [["id", "tokens", "tags"], *zip("abc", map(" ".join, WORDS), map(" ".join, labels))]
    with pytest.warns(ReadingNotice, match=f"starts on line {len(title) + 1}; what is above is taken as a title"):
        corpus = corpus_of(table(title + rows, delimiter), name)
    assert list(corpus) == list(zip(WORDS, labels))
    written, clean = tagged(corpus), tagged(corpus_of(table(rows, delimiter), name))
    assert title[0][0] in written.splitlines()[0]
    assert written.endswith(clean)


def test_excels_separator_line_above_tokens():
    rows = [["sentence_id", "word", "label"], *token_rows(TAGS)]
    assert pairs_of("sep=;\n" + table(rows, ";"), "a.csv") == list(zip(WORDS, TAGS))


def test_tokens_above_a_header_are_no_title():
    assert corpus_of("Ana\tB-PER\n\nword\ttag\nOslo\tB-LOC\n").inputs[0] == ["Ana"]


def test_a_title_with_no_header_below_it_is_named_as_the_cause():
    with pytest.raises(ValueError, match=r"line 1: .*if this line is a title, remove it"):
        pairs_of("Names\n" + table(token_rows(NAMES)), "a.csv", sentence_column=0)
    with pytest.raises(ValueError, match="looks like the words of sentences"):
        pairs_of("Names\n" + table(token_rows(TAGS)), "a.csv")


def test_a_title_above_crfsuite_data_gets_a_notice():
    with pytest.warns(ReadingNotice, match="line 1: 'Names' is taken as a token"):
        pairs_of("Names\nB\tw=a\nO\tw=b\n")


def test_spaced_span_labels_are_never_a_classifiers_labels():
    with pytest.raises(ValueError, match="line 2: 1 tokens, but 2 labels"):
        pairs_of("tokens,label\nAna,B-PER O\nWe left,O O\n", "a.csv")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("separator", "/_|")
def test_tags_between_the_word_and_its_label_are_columns(separator):
    text = "Tom/NNP/B-PER ate/VBD/O 1/2/CD/O\n//SYM/O ././O\n".replace("/", separator)
    tokens = [[("Tom", "NNP"), ("ate", "VBD"), (f"1{separator}2", "CD")], [(separator, "SYM"), (".", ".")]]
    assert pairs_of(text) == list(zip(tokens, [["B-PER", "O", "O"], ["O", "O"]]))
    assert corpus_of(text, feature_columns=[]).inputs[0] == ["Tom", "ate", f"1{separator}2"]
    with pytest.raises(ValueError, match=r"line 11: expected word.TAG.TAG, got 'Ann.O'"):
        pairs_of(text * 5 + f"Ann{separator}O\n")


@pytest.mark.parametrize("words", [["1/2", "3/4"], ["Tom/tom", "lives/live"], ["Tom/NNP", "lives"]])
def test_doubtful_columns_stay_in_the_word_with_a_notice(words):
    with pytest.warns(ReadingNotice, match=f"'{words[0]}' and many like it are each taken as one word"):
        assert pairs_of(" ".join(f"{word}/X" for word in words)) == [(words, ["X", "X"])]


def test_joined_columns_are_read_as_the_model_was_trained():
    text, tokens = "Tom/NNP/B-PER lives/VBZ/O\n", [("Tom", "NNP"), ("lives", "VBZ")]
    for trained in (text, "Tom NNP B-PER\nlives VBZ O\n"):
        model = {"like": corpus_of(trained).schema, "sequences": True, "known_labels": ["B-PER", "O"]}
        assert pairs_of(text, **model) == [(tokens, ["B-PER", "O"])]
        assert corpus_of("Tom/NNP lives/VBZ\n", labelled=False, **model).inputs == [tokens]
        assert tagged(corpus_of(text, labelled=False, **model)) == "Tom\tNNP\tB-PER\tX\nlives\tVBZ\tO\tX\n\n"
        for labelled in (True, False):
            with pytest.raises(ValueError, match="its tokens have 2 columns"):
                corpus_of("Tom/B-PER lives/O\n", labelled=labelled, **model)
    assert corpus_of(text, like=corpus_of("a/O b/O\n").schema, sequences=True).inputs == [["Tom", "lives"]]
