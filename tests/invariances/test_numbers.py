"""The models that are trained on a numeric feature. They have no penalty, since a penalty depends on the unit."""

import pickle

import pytest
import torch
from torch import nn

import torchlinear as tl
from tests.invariances.laws import Invariances, TrainingInvariance, UnitInvariance, assert_same
from tests.training import tables
from torchlinear.compat import sklearn_crfsuite
from torchlinear.estimators import LogLinearClassifier

INPUTS, LABELS = tables.table(1, 1.0, 2.0, rows=200)
NAMES = [f"c{label}" for label in LABELS]


def exact_trainer():
    return tl.Trainer(tl.LBFGS(tolerance=0), l2=0, run_dir=None)


def as_dicts(inputs):
    return [dict(zip("abc", row)) for row in inputs.tolist()]


def in_sentences(items):
    return [items[first : first + 4] for first in range(0, len(items), 4)]


class TrainedOnNumbers(Invariances, UnitInvariance):
    """`train` takes the table of inputs, and `as_examples` turns a table into what `answers` takes."""

    as_examples = staticmethod(as_dicts)

    def build(self):
        return self.train(INPUTS)

    def examples(self):
        return self.as_examples(INPUTS[:14])

    def reloaded(self, subject, folder):
        subject.save(folder / "model")
        return tl.load(folder / "model")

    def answers_in_unit(self, factor):
        inputs = INPUTS * [factor, 1, 1]
        return self.answers(self.train(inputs), self.as_examples(inputs[:14]))

    @pytest.mark.parametrize("factor", [1e-6, 1e-3, 1e6, 1e10])
    def test_the_unit_of_a_number_changes_nothing(self, expected, factor):
        # Two trainings agree only as far as a float32 objective can tell their weights apart.
        assert_same(self.answers_in_unit(factor), expected, TrainingInvariance.training_tolerance)


class TestClassifier(TrainedOnNumbers):
    def train(self, inputs):
        return tl.Classifier().fit(as_dicts(inputs), NAMES, trainer=exact_trainer())

    def answers(self, subject, examples):
        return [dict(sorted(row.items())) for row in subject.predict_proba(examples)]


class TestTagger(TrainedOnNumbers):
    def as_examples(self, inputs):
        return in_sentences(as_dicts(inputs))

    def train(self, inputs):
        return tl.Tagger("crf").fit(self.as_examples(inputs), in_sentences(NAMES), trainer=exact_trainer())

    def answers(self, subject, examples):
        return subject.predict_marginals(examples)


class TestDropIn(TestTagger):
    def train(self, inputs):
        model = sklearn_crfsuite.CRF(c2=0, min_freq=-1e30, delta=0, epsilon=0)
        return model.fit(self.as_examples(inputs), in_sentences(NAMES))

    def reloaded(self, subject, folder):
        return pickle.loads(pickle.dumps(subject))


class TestEstimator(TrainedOnNumbers):
    as_examples = staticmethod(list)
    reloaded = TestDropIn.reloaded

    def train(self, inputs):
        return LogLinearClassifier(l2=0, tol=0).fit(inputs, LABELS)

    def answers(self, subject, examples):
        return subject.predict_proba(examples)


class TestLinearLayer(TrainedOnNumbers):
    def as_examples(self, inputs):
        return list(torch.tensor(inputs).float())

    def train(self, inputs):
        torch.manual_seed(0)
        model = tl.LogLinear(3, encoder=nn.Linear(3, 3))
        exact_trainer().fit(model, [(torch.tensor(inputs).float(), torch.tensor(LABELS))])
        return model

    def answers(self, subject, examples):
        return subject(torch.stack(examples)).probs.tolist()

    def reloaded(self, subject, folder):
        model = tl.LogLinear(3, encoder=nn.Linear(3, 3))
        model.load_state_dict(subject.state_dict())
        return model
