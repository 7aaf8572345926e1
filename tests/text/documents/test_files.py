import gzip
import io
import json
import random
import warnings

import pytest

from tests.fuzz import run_case
from torchlinear.text.documents import Document, read_documents, reading, write_documents
from torchlinear.text.documents.reading import holds_documents, raw_documents
from torchlinear.text.documents.tokenizer import split
from torchlinear.text.documents.writing import OUTPUT_FORMATS, write
from torchlinear.text.errors import InputError

TEXT = "😀 Zoe\u0308 saw\r\nNew York."
ENTITIES = [(2, 6, "PER"), (12, 20, "LOC")]
GOLD = Document(TEXT, ENTITIES)
READABLE = [name for name in OUTPUT_FORMATS if name != "html"]


def spans(shift=0, **more):
    return [{"start": start + shift, "end": end + shift, "label": kind, **more} for start, end, kind in ENTITIES]


def values(shift=0):
    return [{"start": s + shift, "end": e + shift, "text": TEXT[s:e], "labels": [kind]} for s, e, kind in ENTITIES]


def answer(shift=0, **more):
    results = [{"type": "labels", "value": value} for value in values(shift)]
    return {"result": [*results, {"type": "choices", "value": {"choices": ["x"]}}, {"type": "relation"}], **more}


def lines(tmp_path, *records):
    (tmp_path / "export.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return tmp_path / "export.jsonl"


def pair(tmp_path, text, annotations):
    (tmp_path / "a.txt").write_bytes(text.encode())
    (tmp_path / "a.ann").write_bytes(annotations.encode())
    return tmp_path


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "record",
    [
        {"text": TEXT, "entities": ENTITIES},
        [TEXT, {"entities": ENTITIES}],
        {"text": TEXT, "ents": spans()[:1], "spans": {"sc": spans()[1:]}},
        {
            "text": TEXT,
            "spans": [*spans(), {"start": 7, "end": 10, "label": "X", "answer": "reject"}],
            "answer": "accept",
        },
        {"id": 1, "text": TEXT, "label": [[3, 7, "PER"], [13, 21, "LOC"]], "Comments": []},
        {"data": TEXT, "label": [[3, 7, "PER"], [13, 21, "LOC"]]},
        {"text": TEXT, "entities": [{"start_offset": s + 1, "end_offset": e + 1, "label": k} for s, e, k in ENTITIES]},
        {
            "data": {"body": TEXT, "by": "x"},
            "annotations": [answer(), answer(5, was_cancelled=True)],
            "predictions": [3],
        },
        {"body": TEXT, "ner": values(), "annotation_id": 4, "created_at": "2024-01-01T00:00:00.000000Z"},
    ],
)
def test_each_tools_records_as_lines_and_as_a_list(tmp_path, record):
    assert read_documents(lines(tmp_path, record, record)) == [GOLD, GOLD]
    assert holds_documents(tmp_path / "export.jsonl")
    listed = json.dumps([record, record], indent=2, ensure_ascii=False).replace("\n", "\r\n")
    assert read_documents(io.BytesIO(gzip.compress(listed.encode("utf-16")))) == [GOLD, GOLD]


@pytest.mark.parametrize(
    "content",
    [
        '{"text": "a", "label": "b", "entities": []}',
        '{"text": "a", "tokens": ["a"], "tags": ["B-X"], "entities": [[0, 1, "X"]]}',
        '{"text": "a", "labels": ["b"]}',
        '{"tokens": ["a"], "tags": ["O"]}',
        "a O\n",
        "1 O\n",
    ],
)
def test_other_corpora_are_not_taken_for_documents(tmp_path, content):
    (tmp_path / "file").write_text(content)
    assert not holds_documents(tmp_path / "file")


@pytest.mark.parametrize(
    ("record", "unit"),
    [
        ({"text": TEXT, "label": ENTITIES}, "code points"),
        ({"text": TEXT, "label": [[3, 7, "PER"], [12, 20, "LOC"]]}, "UTF-16 units, with CR LF as one"),
        ({"text": TEXT, "entities": [[2.0, 5, "PER "], [11, 19, "LOC"]]}, "code points, with accents composed"),
        ({"data": {"text": TEXT}, "annotations": [answer(1)]}, "UTF-16 units"),
    ],
)
def test_another_unit_is_taken_only_on_evidence_and_with_a_notice(tmp_path, record, unit):
    with pytest.warns(UserWarning, match=f"fit only as {unit}, and are read so: 1 .*line 1"):
        assert read_documents(lines(tmp_path, record)) == [GOLD]


def test_offsets_that_fit_no_unit_are_kept_with_a_notice(tmp_path):
    with pytest.warns(UserWarning, match="half the entities or more start or end inside a word.*line 1"):
        [document] = read_documents(lines(tmp_path, {"text": "<b>Ada</b> ran", "label": [[0, 4, "PER"]]}))
    assert document.entities[0].text == "<b>A"


def test_what_was_rejected_skipped_or_only_predicted_is_not_gold(tmp_path):
    path = lines(
        tmp_path,
        {"data": {"text": TEXT}, "predictions": [answer()]},
        {"text": TEXT, "spans": spans(), "answer": "reject"},
        {"text": TEXT, "spans": spans(), "answer": "ignore"},
        {"text": TEXT, "spans": spans()[:1], "answer": "accept", "_view_id": "ner"},
        {"data": {"text": TEXT}, "annotations": [answer(was_cancelled=True)]},
        {"data": {"text": TEXT}, "annotations": [], "predictions": [answer()]},
        {"data": {"text": TEXT}, "annotations": [answer(ground_truth=True), {"result": []}]},
        {"text": "Nothing.", "answer": "accept"},
    )
    with pytest.warns(UserWarning) as caught:
        assert read_documents(path) == [GOLD, Document("Nothing.")]
    told = "\n".join(str(warning.message) for warning in caught)
    assert f"rejected or skipped, which are left out: 3 (first: {path}, line 2)" in told
    assert "nobody has annotated, which are left out: 2" in told and "several annotations" in told


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (json.dumps({"text": "Ada", "label": [[0, 4, "PER"]]}), "outside the text"),
        (json.dumps({"text": TEXT, "spans": spans(text="Bob")}), "but the annotation quotes 'Bob'"),
        (json.dumps({"text": "Ada", "entities": [[0, 3]]}), "a start, an end and a label"),
        (json.dumps({"text": "Ada", "entities": [0, 3, "PER"]}), "expected a list of entities"),
        (json.dumps({"text": TEXT, "label": ENTITIES, "spans": spans()}), "two tools' entities"),
        (json.dumps({"body": "Ada", "entities": []}), "under the key 'text'"),
        ('{"text": "Ada", "entities": [}', "not valid JSON"),
        ('{"text": "Ada', "not valid JSON"),
        ("[" * 5000, "nested too deeply"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_record_is_refused_with_its_file_and_line(tmp_path, line, message):
    (tmp_path / "x.jsonl").write_text(f'{{"text": "", "entities": []}}\n\n{line}\n')
    with pytest.raises(InputError, match=f"x.jsonl, line 3: .*{message}"):
        read_documents(tmp_path / "x.jsonl")


def test_a_record_that_reads_cut_anywhere(tmp_path):
    class Trickle(io.BytesIO):
        def read1(self, size=-1):
            return super().read1(7)

    record = {"text": TEXT, "n": [-1.5e10, False, None], "entities": ENTITIES}
    assert read_documents(Trickle(json.dumps([record] * 9).encode())) == [GOLD] * 9


def test_brat(tmp_path):
    annotations = "T1\tPER 2 6\tZoë\r\nR1\tSees Arg1:T1 Arg2:T2\nT2\tLOC 12 20\tNew York\n#1\tAnnotatorNotes T1\tx\n"
    assert read_documents(pair(tmp_path, TEXT, annotations)) == read_documents(tmp_path / "a.txt") == [GOLD]
    with pytest.warns(UserWarning, match="with CR LF as one"):
        assert read_documents(pair(tmp_path, TEXT, annotations.replace("12 20", "11 19"))) == [GOLD]
    with pytest.warns(UserWarning, match="byte-order mark"):
        assert read_documents(pair(tmp_path, "\ufeffAda", "T1\tPER 1 4\tAda")) == [Document("Ada", [(0, 3, "PER")])]
    [document] = read_documents(pair(tmp_path, TEXT, "T1\tA 2 6;16 20\tZoë York\nT2\tB 7 10;12 15\tsaw New\n"))
    assert [entity.ranges for entity in document.entities] == [((2, 6), (16, 20)), ((7, 15),)]
    for wrong, message in [("T2\tLOC 5 13\tNew York", "quotes 'New York'"), ("T2\tLOC 12\tNew", "expected a brat")]:
        with pytest.raises(InputError, match=f"a.ann, line 2: .*{message}"):
            read_documents(pair(tmp_path, TEXT, f"T1\tPER 2 6\tZoë\n{wrong}"))


def test_a_folder_of_splits_is_not_read_as_one(tmp_path):
    for name in ("train", "test"):
        write_documents([GOLD], tmp_path / name, "brat")
    assert holds_documents(tmp_path)
    with pytest.raises(InputError, match="name one of its folders: test, train"):
        read_documents(tmp_path)
    (tmp_path / "train" / "new.txt").write_text("Not yet annotated.")
    with pytest.warns(UserWarning, match="no .ann file, which are left out: 1"):
        assert read_documents(tmp_path / "train") == [GOLD]


def test_brat_files_stay_in_their_folder_and_replace_nobodys_work(tmp_path):
    documents = [Document(TEXT, ENTITIES, data={"id": name}) for name in ("../up", "A", "a")]
    write_documents(documents, tmp_path / "out", "brat")
    assert sorted(path.name for path in tmp_path.rglob("*.ann")) == ["A.ann", "_up.ann", "a-3.ann"]
    with pytest.raises(FileExistsError, match="choose an empty folder"):
        write_documents([Document("Other", data={"id": "A"})], tmp_path / "out", "brat")
    assert read_documents(tmp_path / "out") == [GOLD] * 3


def random_document(generator, gaps):
    text = "".join(
        generator.choices(["Ada", " ", " ", "😀", "e\u0301", "\r\n", "\n", ". ", "中", '"', "\\n", "\u2028"], k=30)
    )
    tokens = [token for sentence in split(text) for token in sentence.offsets]
    entities = []
    for _ in range(generator.randrange(5)):
        a, b, c, d, e = sorted(generator.sample(tokens, 5))
        entities.append(([(a[0], b[1]), (d[0], e[1])] if gaps and generator.random() < 0.5 else [(a[0], c[1])], "A"))
    return Document(text, entities, data={"id": generator.randrange(10**9)})


@pytest.mark.filterwarnings("ignore:tasks that have only")
@pytest.mark.parametrize("to", READABLE)
def test_nested_and_crossing_entities_make_the_round_trip(tmp_path, to):
    generator = random.Random(0)
    documents = sorted(
        (random_document(generator, to in ("json", "brat")) for _ in range(40)), key=lambda d: str(d.data)
    )
    write_documents(documents, tmp_path / "out", to)
    again = read_documents(tmp_path / "out")
    assert again == documents
    assert to == "brat" or len((tmp_path / "out").read_text("utf-8").splitlines()) == len(documents)
    assert to == "brat" or [each.data["id"] for each in again] == [each.data["id"] for each in documents]


def test_what_each_tool_is_given(tmp_path):
    def written(to):
        write_documents(
            [Document("😀 proAda!", [{"start": 5, "end": 8, "type": "P", "probability": 0.5}])], tmp_path / to, to
        )
        return json.loads((tmp_path / to).read_text("utf-8"))

    assert written("doccano")["label"] == [[6, 9, "P"]]
    assert written("spacy")["entities"] == [[5, 8, "P"]]
    task = written("prodigy")
    assert task["spans"] == [{"start": 5, "end": 8, "label": "P", "score": 0.5, "token_start": 2, "token_end": 2}]
    assert [(token["text"], token["ws"]) for token in task["tokens"]][:3] == [
        ("😀", True),
        ("pro", False),
        ("Ada", False),
    ]
    [result] = written("label-studio")[0]["predictions"][0]["result"]
    assert (result["value"], result["score"]) == ({"start": 5, "end": 8, "text": "Ada", "labels": ["P"]}, 0.5)
    with pytest.warns(UserWarning, match="entities with gaps, which doccano gets from start to end: 1"):
        write_documents([Document("a b c", [([(0, 1), (4, 5)], "X")])], tmp_path / "gaps", "doccano")


@pytest.mark.parametrize("to", OUTPUT_FORMATS)
def test_a_text_in_passages_is_written_as_the_whole_is(tmp_path, monkeypatch, to):
    def annotated(size):
        monkeypatch.setattr(reading, "PASSAGE_CHARACTERS", size)
        passages = list(raw_documents(tmp_path / "in.txt", "words"))
        assert (len(passages) > 20) == (size < 100)
        found = [(p.with_entities((*s.offsets[1], "X") for s in p.sentences), first) for p, first in passages]
        with warnings.catch_warnings(action="error"):
            write(found, tmp_path / str(size), to)
        return (tmp_path / str(size) / "in.ann" if to == "brat" else tmp_path / str(size)).read_bytes()

    (tmp_path / "in.txt").write_bytes((f" {TEXT}  " * 30).encode())
    assert annotated(20) == annotated(10**6)


def test_texts_to_annotate_keep_their_other_keys_and_lose_old_annotations(tmp_path):
    path = lines(tmp_path, {"id": 3, "text": TEXT, "label": "news", "spans": spans(), "answer": "reject"})
    [(document, _)] = raw_documents(path, "words")
    assert (document, document.data) == (Document(TEXT), {"id": 3, "label": "news"})
    [(document, _)] = raw_documents(io.BytesIO(b"[1] A note."), "words")
    assert document.text == "[1] A note."


def test_damaged_files_give_documents_or_an_error_that_names_the_file(tmp_path):
    assert 50 < sum(run_case("documents", seed, tmp_path / "input") for seed in range(300)) < 250


def test_a_brat_pair_may_be_named_in_capitals(tmp_path):
    (tmp_path / "A.TXT").write_text("Ada ran")
    (tmp_path / "A.ANN").write_text("T1\tPER 0 3\tAda\n")
    assert read_documents(tmp_path) == read_documents(tmp_path / "A.TXT") == [Document("Ada ran", [(0, 3, "PER")])]


def test_no_span_of_label_studio_is_dropped_in_silence(tmp_path):
    results = [
        {"type": "Labels", "value": {"start": 0, "end": 3, "labels": ["PER"]}},
        {"type": "taxonomy", "value": {"start": 4, "end": 7, "taxonomy": [["verb"]]}},
    ]
    with pytest.warns(UserWarning, match="results for a span that give no labels.*: 1 .*line 1"):
        found = read_documents(lines(tmp_path, {"data": {"text": "Ada ran"}, "annotations": [{"result": results}]}))
    assert found == [Document("Ada ran", [(0, 3, "PER")])]


def test_a_unit_that_one_document_shows_settles_the_doubt_of_later_ones(tmp_path):
    clear = {"text": "😀 Tom met Ann", "label": [[2, 5, "X"], [10, 13, "X"]]}
    doubtful = {"text": "😀我在北京住了", "label": [[3, 5, "LOC"]]}
    with pytest.warns(UserWarning, match="fit only as code points, and are read so: 2"):
        assert read_documents(lines(tmp_path, clear, doubtful))[1].entities[0].text == "北京"
    with pytest.warns(UserWarning, match="read as UTF-16 units, but would also fit as code points: 1"):
        assert read_documents(lines(tmp_path, doubtful))[0].entities[0].text == "在北"


def test_a_task_keeps_its_id_and_an_answer_may_have_capitals(tmp_path):
    task = {"id": 7, "data": {"text": TEXT}, "annotations": [answer()]}
    with pytest.warns(UserWarning, match="rejected or skipped"):
        [document] = read_documents(lines(tmp_path, task, {"text": TEXT, "spans": spans(), "answer": "Reject"}))
    assert document.data == {"task_id": 7}
