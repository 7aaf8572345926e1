"""Taggers and classifiers with an encoder or vectors."""

import pytest

import torchlinear as tl
from tests.invariances import test_predictors as predictors
from tests.pipeline import networks


class WithEncoding:
    max_iter = 2

    def untrained(self):
        return self.predictor(self.kind, **networks.ENCODINGS[self.encoding]())

    def reloaded(self, subject, folder):
        subject.save(folder / "model")
        return networks.load(folder / "model", self.encoding)

    def test_the_command_line_gives_the_same_answers(self, subject, expected, tmp_path):
        if not self.encoding.startswith("module"):
            return super().test_the_command_line_gives_the_same_answers(subject, expected, tmp_path)
        with pytest.raises(AssertionError, match="holds no code"):
            self.command_line_answers(subject, self.examples(), tmp_path)


def add_case(base, kind, encoding, *, convex=False):
    name, predictor = f"Test{base.__name__}_{kind}_{encoding}", getattr(tl, base.__name__)
    bases = (predictors.Convex, WithEncoding, base) if convex else (WithEncoding, base)
    globals()[name] = type(name, bases, {"kind": kind, "encoding": encoding, "predictor": predictor})


for _encoding in networks.ENCODINGS:
    add_case(predictors.Tagger, "crf", _encoding, convex=_encoding in ("frozen", "vectors-file"))
for _encoding in ("fine-tuned", "frozen", "vectors-pieces", "bilstm"):
    add_case(predictors.Classifier, "maxent", _encoding)
add_case(predictors.Tagger, "memm", "frozen")
add_case(predictors.Tagger, "maxent", "fine-tuned")
