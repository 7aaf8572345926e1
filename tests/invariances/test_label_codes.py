"""Nested entities, entities with gaps, and labels with parts, from Python and from the command line."""

import torchlinear as tl
from tests.invariances import test_documents
from tests.invariances.test_predictors import Convex, Tagger
from tests.pipeline.nesting import DOCUMENTS, GAPPED, LAYERED, NESTED, WITH_PARTS


class TestLayers(Convex, Tagger):
    data, options = LAYERED, {"features": "word"}

    def examples(self):
        return [["New", "and", "Bank", "fell"], ["York"], ["Bank", "York", "fell"], ["York", "Bank"]]


class TestParts(Convex, Tagger):
    data, options = WITH_PARTS, {"features": "word", "label_parts": True}

    def examples(self):
        return [["cats", "and", "cat"], ["cats"], ["and", "dog", "runs", "cats"]]

    def answers(self, subject, examples):
        return [list(map(list, zip(*pairs))) for pairs in subject.predict_confidence(examples)]

    def command_line_answers(self, subject, examples, folder):
        rows = self.json_lines(subject, [{"tokens": tokens} for tokens in examples], folder, "--confidence")
        return [[row["labels"], row["confidences"]] for row in rows]


class TestNestedDocuments(test_documents.TestAnnotate):
    def fit(self, tagger=None, **options):
        trainer = tl.Trainer(tl.LBFGS(tolerance=1e-9), **{"run_dir": None, "max_iter": 200} | options)
        return (tagger or tl.Tagger(features="word")).fit(DOCUMENTS * 3, trainer=trainer, warm_start=tagger is not None)

    def examples(self):
        return [NESTED, f"{GAPPED}\r\n\r\n{NESTED}", "", "Chicago fell."]
