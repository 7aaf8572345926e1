"""`annotate`, in Python and on the command line."""

import json

import torchlinear as tl
from tests.cli.running import run
from tests.invariances.laws import CommandLineInvariance, Invariances, TrainingInvariance
from tests.pipeline.texts import DOCUMENTS


class TestAnnotate(Invariances, CommandLineInvariance, TrainingInvariance):
    training_tolerance = 5e-3

    def fit(self, tagger=None, **options):
        trainer = tl.Trainer(tl.LBFGS(tolerance=1e-9), **{"run_dir": None, "max_iter": 200} | options)
        return (tagger or tl.Tagger(features="word")).fit(DOCUMENTS, trainer=trainer, warm_start=tagger is not None)

    def build(self):
        return self.fit()

    def examples(self):
        return ["Tom flew to New York.\r\nZoe\u0308 met Ada in Rome.", "😀 Ada met Tom", "", "Eve flew to Köln."]

    def answers(self, subject, examples):
        return [document.as_dict() for document in subject.annotate(examples)]

    def reloaded(self, subject, folder):
        subject.save(folder / "model")
        return tl.load(folder / "model")

    def command_line_answers(self, subject, examples, folder):
        subject.save(folder / "model")
        lines = "".join(json.dumps({"text": text}) + "\n" for text in examples)
        return [json.loads(line) for line in run(f"annotate {folder / 'model'}", lines).out.splitlines()]

    def warm_started(self, folder):
        return self.fit(self.fit(max_iter=2))

    def resumed(self, folder):
        self.fit(max_iter=2, run_dir=folder)
        return self.fit(run_dir=folder, resume=True)


class TestAcrossSentences(Invariances, CommandLineInvariance):
    reloaded, answers = TestAnnotate.reloaded, TestAnnotate.answers
    command_line_answers = TestAnnotate.command_line_answers

    def build(self):
        document = tl.Document("Ada met Tom. Tom met Ada.", [(start, start + 3, "PER") for start in (0, 8, 13, 21)])
        trainer = tl.Trainer(run_dir=None, max_iter=3)
        return tl.Tagger("non_markov", across_sentences=True).fit([document, *DOCUMENTS], trainer=trainer)

    def examples(self):
        return ["Tom met Eve. Eve flew to Rome. Ada met Eve.", "Eve met Tom.", "", "Ada flew. Tom met Ada."]
