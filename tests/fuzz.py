"""Feed damaged files to the parsers. Each must give a result or a ValueError, and soon.

    python -m tests.fuzz [--seconds 60] [--seed 0] [corpus] [rows] [documents] [template] [model] [crfsuite]

A file that does anything else is kept as fuzz-TARGET-SEED. The tests run the first seeds of the corpus target.
"""

import argparse
import contextlib
import csv
import faulthandler
import functools
import gzip
import json
import random
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

from torchlinear.text.errors import InputError
from torchlinear.text.readers import Schema, read
from torchlinear.text.readers.formats import FORMATS

SECONDS_PER_CASE = 60
SENTENCES = [[("José", "N"), ("runs", "V"), ("home", "N")], [("Rome", "N"), ("sleeps", "V")]]
LABELS = [["B-PER", "O", "O"], ["B-LOC", "O"]]
CORPORA = [
    "-DOCSTART- -X- O\n\nJosé NNP B-PER\nruns VBZ O\n\n# note\n# # O\nend NN O\n",
    "word\ttag\nNew York\tB-LOC\n#tag\tO\n\t\nit\tO\n",
    'a,X,B-P\n",",Y,O\n,,\nb,X,O\n',
    "# text = x\n1-2\tdel\t_\t_\t_\t_\t_\t_\t_\t_\n1\tde\tde\tADP\tIN\t_\t0\troot\t_\t_\n"
    "2\tel\tel\tDET\tDT\t_\t1\td\t_\t_\n\n",
    'Title\n\nid;text;price;label\n1;"so ""good"" it\nis";1.250,5;a\n2;not at all bad;2,5;b\n',
    "1,2.5,red,a\n3,?,blue,b\n4,1e3,red,a\n",
    "text\tlabel\nit is good\ta\nit is not\tb\n",
    '{"tokens": ["a", "b"], "tags": ["O", "B-P"]}\n{"tokens": [{"w": 1.5}], "tags": [0]}\n',
    '{"text": "it is good", "n": 1.5, "k": {"a": [1]}, "label": "a"}\n{"text": null, "n": "2", "label": 1}\n',
    "+1 qid:1 1:0.5 3:2 # note\n-1 2:1e-3\n",
    "@weight:2\nB\tw=a\tn:0.5\nO\tw=\\:\tw=b\n\nO\tw=c\n",
    "A:x What is it ?\nB:y Who ?\nA:x Which one is that ?\nB:y Who said so , then ?\n",
    "Sentence #,Word,POS,Tag\nSentence: 1,a,X,B-P\n,b,Y,O\nSentence: 2,c,X,O\n,.,Y,O\n",
    "a/B-P 1/2/O ./O\nc/O d/B-P\n",
    "id,tokens,tags\n1,\"['a', 'it\\'s']\",['B-P' 'O']\n2,['c'],[0]\n",
    "words\ttags\na b c\tO B-P O\nd e\tO O\n",
    "# global.columns = ID FORM MISC\n1\ta\tname=B-P\n2\tb\t_\n",
    "<head>FAQ\n<head>\n<question>1. Why?\n<answer>  So.\n",
]
TEXT = "😀 José met\r\nAda."
BRAT = {".txt": TEXT, ".ann": "T1\tPER 2 6\tJosé\nT2\tX 2 6;12 15\tJosé Ada\nR1\tMet Arg1:T1 Arg2:T2\n"}
VALUE = {"start": 2, "end": 6, "text": "José", "labels": ["PER"]}
EXPORTS = [
    {"text": TEXT, "entities": [{"start": 2, "end": 15, "type": "X", "parts": [[2, 6], [12, 15]], "probability": 0.5}]},
    [TEXT, {"entities": [[2, 6, "PER"]]}],
    {"id": 1, "text": TEXT, "label": [[3, 7, "PER"]]},
    {"text": TEXT, "spans": [{"start": 2, "end": 6, "label": "PER"}], "answer": "accept"},
    {"data": {"text": TEXT}, "annotations": [{"was_cancelled": False, "result": [{"type": "labels", "value": VALUE}]}]},
    {"text": TEXT, "ner": [VALUE], "annotation_id": 1},
]
TEMPLATES = [
    "# words\nU00:%x[-1,0]/%x[0,1]\nU01:%x[0,0]\nB\nB01:%x[0,1]\n",
    '*:%X[0,0]\nu:%t[0,0,"^\\u"]\nb:%m[@1,0,"\\w\\w?$"]\nU:%f[1,0,"lower|suffix3"]\n',
]
PIECES = [
    *(piece.encode() for piece in " \t\n\r,;|:#\"'\\{}[]<>()%*+-.@0_\x00\xa0\ufeff\u0301²"),
    *(b"\n\n", b"\xff", b"\xff\xff\xff\x7f", b"\xfe\xff", b"-1", b"9" * 30, b"nan", b"null", b"label", b"-DOCSTART-"),
]
JSON_VALUES = [None, True, -1, 0, 1, 2, 2**31, 10**30, 0.5, "", "x", [], [0], ["x"], {}, {"x": 1}]


def mutate(data, generator):
    data = bytearray(data)
    for _ in range(generator.choice([0, 1, 1, 2, 3, 8])):
        start = generator.randint(0, len(data))
        stop = start + generator.choice([0, 1, 1, 4, 20, 10_000])
        piece = generator.choice([b"", data[start:stop] * generator.choice([2, 50]), *generator.sample(PIECES, 4)])
        data[start:stop] = piece
    return bytes(data)


def overwrite(data, generator):
    """Change bytes in place, so that the sizes in a binary file still fit and its deeper checks are reached."""
    data = bytearray(data)
    for _ in range(generator.choice([1, 2, 5])):
        start, piece = generator.randrange(len(data) - 4), generator.choice([generator.randbytes(1), *PIECES[-10:-6]])
        data[start : start + len(piece)] = piece
    return bytes(data)


def corpus(path, generator):
    original = generator.choice(CORPORA)
    data = mutate(original.encode(generator.choice(["utf-8"] * 8 + ["utf-16", "cp1252"])), generator)
    like = None
    if generator.random() < 0.4:
        path.write_text(generator.choice([original, generator.choice(CORPORA)]), "utf-8")
        like = Schema.from_dict(read(path).schema.to_dict())
    path.write_bytes(mutate(gzip.compress(data, mtime=0), generator) if generator.random() < 0.05 else data)
    labelled = generator.random() < 0.6
    found = read(
        path,
        format=generator.choice([None] * 20 + list(FORMATS)),
        label_column=generator.choice([None] * 12 + [0, -1, "label", "misc.name"]),
        sentence_column=generator.choice([None] * 20 + [0, -1]),
        feature_columns=generator.choice([None] * 12 + [[], [1]]),
        header=generator.choice([None] * 6 + [True, False]),
        sequences=generator.choice([None, None, True, False]),
        tokenize=generator.random() < 0.05,
        known_labels=generator.choice([(), ("O", "a")]),
        labelled=labelled,
        like=like,
    )
    for record in found.records():
        count = len(record.input) if found.sequences and record.input is not None else 1
        found.annotate(record, [["O"] * count] if record.input is not None else [], ["predicted"])
        if labelled and record.input is not None:
            labels = record.label if found.sequences else [record.label]
            assert len(labels) == count and all(isinstance(label, str) and label for label in labels)


def rows(path, generator):
    """A damaged table's rows, as the csv module gives them, for a model of the whole one."""
    from torchlinear.text.readers.rows import RowReader

    original = generator.choice(CORPORA[4:7])
    path.write_text(original, "utf-8")
    reader, text = RowReader(read(path).schema), mutate(original.encode(), generator).decode(errors="replace")
    lines, delimiter = text.splitlines()[2 * original.startswith("Title") :], next(d for d in ";\t," if d in original)
    with contextlib.suppress(csv.Error):
        for row in generator.choice([csv.reader, csv.DictReader])(lines, delimiter=delimiter):
            example = reader.example(row)
            assert reader.example(example) == example


def documents(path, generator):
    from torchlinear.text.documents import read_documents, write_documents
    from torchlinear.text.documents.alignment import labelled_examples
    from torchlinear.text.documents.notes import Notes
    from torchlinear.text.documents.reading import holds_documents, raw_documents

    if generator.random() < 0.3:
        for suffix, content in BRAT.items():
            path.with_suffix(suffix).write_bytes(mutate(content.encode(), generator))
        path = path.with_suffix(".ann")
    else:
        records = json.loads(json.dumps(generator.sample(EXPORTS, 2)))
        if generator.random() < 0.6:
            records[1] = damage_json(records[1], generator)
        content = generator.choice([json.dumps(records, indent=1), "\n".join(map(json.dumps, records))]).encode()
        path.write_bytes(mutate(content, generator) if generator.random() < 0.5 else content)
        holds_documents(path)
        list(raw_documents(path, "words"))
    found = read_documents(path)
    for document in found:
        assert all(entity.text == document.text[entity.start : entity.end] != "" for entity in document.entities)
        labelled_examples(document, "words", Notes())
    write_documents(found, path.with_suffix(".out"), generator.choice(["json", "prodigy", "label-studio", "html"]))


def template(path, generator):
    from torchlinear.text.features import Featurizer, Template

    path.write_bytes(mutate(generator.choice(TEMPLATES).encode(), generator))
    Featurizer(Template.read(path)).fit([SENTENCES])


@functools.cache
def saved_model(kind, folder):
    import torchlinear as tl

    tagger = tl.Tagger(kind).fit(SENTENCES, LABELS, trainer=tl.Trainer(max_iter=2, run_dir=None))
    tagger.save(folder / "whole")
    return (folder / "whole").read_bytes()


def damage_json(value, generator):
    """Replace one value somewhere in a JSON document, looking inside strings that hold JSON too."""
    if isinstance(value, str) and value.startswith("{"):
        return json.dumps(damage_json(json.loads(value), generator))
    if not isinstance(value, dict | list) or not value or generator.random() < 0.05:
        return generator.choice(JSON_VALUES)
    keys = list(value) if isinstance(value, dict) else range(len(value))
    key = "__metadata__" if "__metadata__" in keys and generator.random() < 0.8 else generator.choice(keys)
    value[key] = damage_json(value[key], generator)
    return value


def model(path, generator):
    import torchlinear as tl

    data = saved_model(generator.choice(["crf", "memm", "hmm", "ratnaparkhi"]), path.parent)
    if generator.random() < 0.5:
        end = 8 + int.from_bytes(data[:8], "little")
        header = json.dumps(damage_json(json.loads(data[8:end]), generator)).encode()
        data = len(header).to_bytes(8, "little") + header + data[end:]
    else:
        data = generator.choice([mutate, overwrite])(data, generator)
    path.write_bytes(data)
    tl.load(path).predict(SENTENCES)


@functools.cache
def saved_crfsuite_model(folder):
    import pycrfsuite

    trainer = pycrfsuite.Trainer(verbose=False)
    for sentence, labels in zip(SENTENCES, LABELS):
        trainer.append([list(token) for token in sentence], labels)
    trainer.train(str(folder / "whole"))
    return (folder / "whole").read_bytes()


def crfsuite(path, generator):
    from torchlinear.pipeline.loading import import_crfsuite

    path.write_bytes(generator.choice([mutate, overwrite])(saved_crfsuite_model(path.parent), generator))
    import_crfsuite(path).predict([[list(token) for token in sentence] for sentence in SENTENCES])


TARGETS = {target.__name__: target for target in (corpus, rows, documents, template, model, crfsuite)}


def run_case(name, seed, path):
    """Whether the file of this seed was accepted. Anything but a plain ValueError is raised."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            TARGETS[name](path, random.Random(seed))
        except ValueError as error:
            if type(error) not in (ValueError, InputError) or (
                name in ("corpus", "documents") and path.name not in str(error)
            ):
                raise
            return False
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("targets", nargs="*", default=list(TARGETS))
    parser.add_argument("--seconds", type=float, default=60, help="processor time for each target")
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    arguments = parser.parse_args()
    faults = set()
    for name in arguments.targets:
        seed, accepted, deadline = arguments.seed, 0, time.process_time() + arguments.seconds
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "input")
            while time.process_time() < deadline:
                faulthandler.dump_traceback_later(SECONDS_PER_CASE, exit=True)
                try:
                    accepted += run_case(name, seed, path)
                except Exception as error:
                    place = traceback.extract_tb(error.__traceback__)[-1]
                    if (place.filename, place.lineno) not in faults:
                        faults.add((place.filename, place.lineno))
                        print(f"{name}, seed {seed}: {error!r} at {place.filename}:{place.lineno}")
                        with contextlib.suppress(FileNotFoundError):
                            Path(f"fuzz-{name}-{seed}").write_bytes(path.read_bytes())
                seed += 1
        print(f"{name}: {seed - arguments.seed} files, {accepted} accepted")
    faulthandler.cancel_dump_traceback_later()
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
