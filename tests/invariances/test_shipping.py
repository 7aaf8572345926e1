"""The python-crfsuite drop-in, and a model that was shrunk."""

import torchlinear as tl
from tests.compat.dicts import X_TEST, X, Y
from tests.invariances import test_predictors
from tests.invariances.laws import Invariances
from torchlinear.compat import pycrfsuite


class TestPycrfsuite(Invariances):
    def build(self):
        trainer, tagger = pycrfsuite.Trainer(params={"max_iterations": 5}, verbose=False), pycrfsuite.Tagger()
        for sequence, labels in zip(X, Y):
            trainer.append(sequence, labels)
        trainer.train("model.crfsuite")
        tagger.open("model.crfsuite")
        self.__class__.trained = tl.load("model.crfsuite")
        return tagger

    def examples(self):
        return X_TEST[:4]

    def answers(self, subject, examples):
        return [
            [labels, subject.probability(labels), subject.marginal("O", 0)] for labels in map(subject.tag, examples)
        ]

    def reloaded(self, subject, folder):
        tl.export_crfsuite(self.trained, folder / "model")
        return pycrfsuite.Tagger().open_inmemory((folder / "model").read_bytes()).thing


class TestShrunkTagger(test_predictors.Tagger):
    def build(self):
        tagger = super().build()
        tagger.shrink("small", tagger.shrink("half")["after"]["bytes"] * 3 // 4)
        return tl.load("small")
