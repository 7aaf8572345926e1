import io
import warnings

import pytest

from tests.text.readers.reading import corpus_of, pairs_of
from torchlinear.text.readers import ReadingNotice, Schema, read

pytestmark = pytest.mark.filterwarnings("error")


def test_json_lines_of_sentences():
    text = '{"id": 1, "tokens": ["a", "b"], "pos": ["X", "Y"], "ner_tags": [0, 3]}\n\n'
    with pytest.warns(ReadingNotice, match="the labels are numbers, so they get accuracy but no entities or F1"):
        assert pairs_of(text) == [(["a", "b"], ["0", "3"])]
    assert pairs_of(text, label_column="pos") == [(["a", "b"], ["X", "Y"])]
    assert corpus_of(text.replace("0, 3", '"O", "O"'), feature_columns=["pos"]).inputs == [[("a", "X"), ("b", "Y")]]
    assert corpus_of('{"tokens": [{"w": "a", "n": 2}], "tags": ["O"]}').inputs == [[{"w": "a", "n": 2}]]


def test_json_lines_of_examples():
    assert pairs_of('{"text": "so good", "label": 1}\n{"Text": "bad", "label": true}\n') == [
        ("so good", "1"),
        ("bad", "true"),
    ]
    text = '{"size": 1.5, "new": true, "features": {"A": 1}, "label": "x"}\n{"size": null, "kind": "b", "label": "y"}\n'
    assert corpus_of(text).inputs == [
        {"size": 1.5, "new": "true", "features": {"A": 1}},
        {"size": "missing", "kind": "b"},
    ]


def test_svmlight_equals_scikit_learns_reader():
    from sklearn.datasets import load_svmlight_file

    text = b"# made up\n+1 qid:3 1:0.5 3:-2e-1 # note\n-1\t02:1  3:4\n-1\n"
    matrix, labels = load_svmlight_file(io.BytesIO(text), zero_based=True)
    corpus = corpus_of(text)
    assert corpus.inputs == [{str(column): value for column, value in zip(row.indices, row.data)} for row in matrix]
    assert list(map(float, corpus.labels)) == labels.tolist()


def test_crfsuite_data():
    corpus = corpus_of("@weight:2.5\nB\tw=a\tlength:0.5\tw=a\nO\tw=\\:\\\\:-1\tp=x\\y\n\nO\tw=b\nO\n")
    assert corpus.inputs == [[{"w=a": 2.0, "length": 0.5}, {"w=:\\": -1.0, "p=x\\y": 1.0}], [{"w=b": 1.0}, {}]]
    assert (corpus.labels, corpus.weights) == ([["B", "O"], ["O", "O"]], [2.5, 1.0])


def test_a_label_before_each_text():
    text = "LOC:city Where is it ?\nHUM:ind Who ?\n\nLOC:city Which town , then ?\nHUM:ind Who said so ?\n"
    assert pairs_of(text)[1:3] == [("Who ?", "HUM:ind"), ("Which town , then ?", "LOC:city")]
    assert pairs_of("__label__a one two\n__label__b three four\n") == [("one two", "a"), ("three four", "b")]


def test_a_label_before_each_line():
    assert pairs_of("<head>FAQ\n<head>\n<answer>  <b>Yes</b> \n") == [
        (["FAQ", "", "  <b>Yes</b>"], ["head", "head", "answer"])
    ]
    assert corpus_of("FAQ\n\n  Yes\n", like=Schema("lines"), labelled=False).inputs == [["FAQ", "", "  Yes"]]


def test_plain_text():
    options = {"labelled": False, "sequences": True, "like": Schema("conll", 2, (0,), 1)}
    with pytest.warns(ReadingNotice, match="plain text"):
        assert corpus_of("It is 1\xa0000  km .\n\n# of it left\n", **options).inputs == [
            ["It", "is", "1\xa0000", "km", "."],
            ["#", "of", "it", "left"],
        ]
    assert corpus_of("\"Dr. Li's U.S. team (3.5%) didn't win...\" -- Oslo.", tokenize=True, **options).inputs == [
        "\" Dr. Li 's U.S. team ( 3.5% ) did n't win ... \" -- Oslo .".split()  # noqa: SIM905
    ]


def test_texts_for_a_classifier_are_not_cut_at_their_commas():
    options = {"labelled": False, "sequences": False, "like": Schema("label-first"), "known_labels": ["a", "b"]}
    assert corpus_of("well, no\nyes, sure\n", **options).inputs == ["well, no", "yes, sure"]
    assert corpus_of("a well, no\nb yes, sure\n", **options).inputs == ["well, no", "yes, sure"]
    assert corpus_of('text\n"well, no"\nyes\n', **options).inputs == ["well, no", "yes"]


@pytest.mark.parametrize(
    ("format", "text", "message"),
    [
        ("jsonl", '{"tokens": ["a"], "tags": ["O"]}\n{"tokens": ["a"], "tags": []}', "line 2: 1 tokens, but 0 labels"),
        ("jsonl", '{"tokens": ["a"], "tags": ["O"]}\n{"tokens": "a", "tags": ["O"]}', "line 2: expected a list under"),
        ("jsonl", '{"tokens": ["a"], "tags": ["O"]}\n{"tokens": ["a"', "line 2: expected one whole JSON object"),
        ("jsonl", '{"tokens": ["a"], "pos": ["X"], "chunk": ["O"]}', "give --label-column"),
        ("jsonl", '{"x": NaN, "label": "a"}', "line 1: .*NaN is not a finite number"),
        ("jsonl", '{"x": 1e999, "label": "a"}', "line 1: .*not a finite number"),
        ("jsonl", '{"x": 1, "x": 2, "label": "a"}', "line 1: .*a key occurs twice"),
        ("jsonl", '{"x": 1, "label": "a"}\n{"x": 2}', "line 2: the label 'label' is missing"),
        ("jsonl", '{"x": 1, "label": ["a", "b"]}', "line 1: expected a string or a number"),
        ("jsonl", '{"text": "\\ud800", "label": "a"}', "line 1: .*surrogate"),
        ("jsonl", '{"x":' * 5000, "line 1: expected one whole JSON object"),
        ("jsonl", '[{"x": 1, "label": "a"}]', "line 1: .*got an array"),
        ("svmlight", "1 1:1\n1 1:nan\n", "line 2: expected index:value with a finite value, got '1:nan'"),
        ("svmlight", "1 1:1 01:2\n", "line 1: feature '1' occurs twice"),
        ("svmlight", "1,2 1:1\n", "line 1: expected one label"),
        ("crfsuite", "O\tw=a\nO\tw=http://a\n", r"line 2: expected a finite number .* as \\:"),
        ("crfsuite", "@weight:-1\nO\tw=a\n", "line 1: a weight cannot be negative"),
        ("crfsuite", "O w=a w=b\n", "line 1: expected a label, a tab and attributes"),
        ("label-first", "a one\nb\n", "line 2: expected one label and then a text"),
        ("label-first", "__label__a __label__b one\n", "line 1: expected one label"),
        ("lines", "<head>a\nb\n", "line 2: expected <label>"),
        ("text", "a b\n", "plain text has no labels"),
        ("xml", "a b\n", "unknown format 'xml'; choose from conll"),
    ],
    ids=lambda value: value[:25],
)
def test_bad_lines_are_refused_by_number(format, text, message):
    with pytest.raises(ValueError, match=message):
        pairs_of(text, format=format)


@pytest.mark.parametrize(
    ("path", "options", "format", "count", "labels"),
    [
        ("conll2000/test.txt.gz", {}, "conll", 2012, 19),
        ("conlleval-sample/output.txt", {}, "conll", 40, 9),
        ("ud-english-ewt/en_ewt-ud-dev.conllu.gz", {}, "conllu", 2001, 17),
        ("wnut17/wnut17train.conll", {}, "conll", 3394, 13),
        ("wnut17/system-output-uh_ritual.txt", {}, "conll", 1287, 13),
        ("uner-danish-ddt/da_ddt-ud-dev.iob2", {"word_column": 1, "label_column": 2}, "conll", 564, 7),
        ("faq/labelled/perl/part1.txt", {}, "lines", 1, 4),
        ("trec-qc/train.txt", {}, "label-first", 5452, 50),
        ("ppattach/test", {"format": "csv"}, "csv", 3097, 2),
        ("uci/adult/adult-test.csv.gz", {}, "csv", 16281, 2),
        ("uci/breast-cancer/breast-cancer.csv", {}, "csv", 286, 2),
        ("uci/breast-cancer-wisconsin/breast-cancer-wisconsin.data", {}, "csv", 699, 2),
        ("uci/ionosphere/ionosphere.csv", {}, "csv", 351, 2),
        ("uci/lenses/lenses.data", {}, "csv", 24, 3),
        ("uci/liver/bupa.data", {}, "csv", 345, 2),
        ("uci/pima/pima-indians-diabetes.csv", {}, "csv", 768, 2),
        ("uci/promoters/promoters.data", {"label_column": 0}, "csv", 106, 2),
        ("uci/sonar/sonar.csv", {}, "csv", 208, 2),
        ("uci/voting/house-votes-84.data", {"label_column": 0}, "csv", 435, 2),
    ],
)
def test_real_files_load_as_they_are(data_root, path, options, format, count, labels):
    warnings.simplefilter("ignore", ReadingNotice)
    corpus = read(data_root / path, **options)
    found = {label for row in corpus.labels for label in (row if corpus.sequences else [row])}
    assert (corpus.schema.format, len(corpus.inputs), len(found)) == (format, count, labels)
