"""Every kind of `Tagger` and `Classifier`, from Python and from the command line."""

import json

import torchlinear as tl
from tests.cli.running import run
from tests.invariances.laws import CommandLineInvariance, Invariances, TrainingInvariance
from tests.pipeline.toy import entities

SENTENCES, LABELS = entities(30)
UNSEEN = [["Ada", "Bo", "met", "Zed", "in", "Rome"], ["Paris"], ["saw", "Cy", "."], ["Oslo", "Oslo"]]


class Predictor(Invariances, CommandLineInvariance):
    """A subclass gives `untrained`, `data` and `answers`."""

    max_iter = 8

    def trainer(self, **options):
        return tl.Trainer(**{"run_dir": None, "max_iter": self.max_iter, **options})

    def build(self):
        return self.untrained().fit(*self.data, trainer=self.trainer())

    def reloaded(self, subject, folder):
        subject.save(folder / "model")
        return tl.load(folder / "model")

    def json_lines(self, subject, rows, folder, flags):
        subject.save(folder / "model")
        (folder / "input.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        output = run(f"tag {folder / 'model'} {folder / 'input.jsonl'} --json {flags}").out
        return [json.loads(line) for line in output.splitlines()]


class Convex(TrainingInvariance):
    max_iter = 500

    def trainer(self, **options):
        return tl.Trainer(tl.LBFGS(tolerance=1e-9), **{"run_dir": None, "max_iter": self.max_iter, **options})

    def warm_started(self, folder):
        started = self.untrained().fit(*self.data, trainer=self.trainer(max_iter=3))
        return self.reloaded(started, folder).fit(*self.data, trainer=self.trainer(), warm_start=True)

    def resumed(self, folder):
        self.untrained().fit(*self.data, trainer=self.trainer(max_iter=3, run_dir=folder / "run"))
        return self.untrained().fit(*self.data, trainer=self.trainer(run_dir=folder / "run", resume=True))


class Tagger(Predictor):
    data = SENTENCES, LABELS
    kind, options = "crf", {}

    def untrained(self):
        return tl.Tagger(self.kind, **self.options)

    def examples(self):
        return UNSEEN

    def answers(self, subject, examples):
        questions = subject.predict(examples), subject.predict_confidence(examples), subject.predict_entities(examples)
        return [
            [labels, [share for _, share in pairs], [list(entity) for entity in found]]
            for labels, pairs, found in zip(*questions)
        ]

    def command_line_answers(self, subject, examples, folder):
        rows = self.json_lines(subject, [{"tokens": tokens} for tokens in examples], folder, "--confidence")
        fields = ("start", "end", "type", "probability")
        return [[row["labels"], row["confidences"], [[e[f] for f in fields] for e in row["entities"]]] for row in rows]


class Classifier(Predictor):
    data = [" ".join(sentence) for sentence in SENTENCES], [labels[0] for labels in LABELS]
    kind, options = "maxent", {}

    def untrained(self):
        return tl.Classifier(self.kind, **self.options)

    def examples(self):
        return [" ".join(sentence) for sentence in UNSEEN]

    def answers(self, subject, examples):
        best = [ranked[0] for ranked in subject.predict_nbest(examples, 1)]
        assert subject.predict(examples) == [label for label, _ in best]
        return best

    def command_line_answers(self, subject, examples, folder):
        rows = self.json_lines(subject, [{"text": text} for text in examples], folder, "")
        return [[row["label"], row["probability"]] for row in rows]


class TestPartlyLabelledCRF(Tagger):
    data = SENTENCES, [[*labels[:-1], None] if at % 2 else labels for at, labels in enumerate(LABELS)]


class TestWholeNumbersAsLabels(Classifier):
    data = Classifier.data[0], list(map(len, LABELS))


def add_case(name, base, kind, *, convex=False, **options):
    globals()[name] = type(name, (Convex, base) if convex else (base,), {"kind": kind, "options": options})


# Every row of the tables of kinds is here, so a new kind cannot be left out.
for _kind in tl.Tagger.KINDS:
    add_case(f"TestTagger_{_kind}", Tagger, _kind, convex=_kind in ("crf", "memm", "maxent", "ratnaparkhi"))
for _kind in tl.Classifier.KINDS:
    add_case(f"TestClassifier_{_kind}", Classifier, _kind, convex=_kind == "maxent")
add_case("TestWeightedClasses", Classifier, "maxent", convex=True, class_weights="balanced")
add_case("TestTnT", Tagger, "hmm", order=2)
add_case("TestSecondOrderCRF", Tagger, "crf", order=2, features="word")
add_case("TestHashedCRF", Tagger, "crf", hash_size=512, gazetteers={"towns": ["Oslo"]})
add_case("TestHistoryHMM", Tagger, "hmm", histories=12)
add_case("TestTnTWithHistories", Tagger, "hmm", histories=12, unknown="suffix", scheme="bioes")
add_case("TestCenteredLines", Tagger, "mccallum", features="lines+")
