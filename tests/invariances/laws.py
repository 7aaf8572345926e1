"""What an answer must not depend on. Every kind of model and every entry point inherits these tests.

A test class inherits `Invariances`, and each other class here that has a meaning for it, and fills in their hooks.
The *subject* is whatever answers: a module, a tagger, the path of a model file.
"""

import copy
import math
import pickle
from collections.abc import Mapping

import numpy as np
import pytest
import torch


def assert_same(actual, expected, tolerance, place="answers"):
    """Compare nested lists and dicts: floats within `tolerance`, absolute and relative, and all else exactly."""
    actual, expected = (x.tolist() if isinstance(x, torch.Tensor | np.ndarray) else x for x in (actual, expected))
    if isinstance(expected, Mapping):
        assert actual.keys() == expected.keys(), place
        for key in expected:
            assert_same(actual[key], expected[key], tolerance, f"{place}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), place
        for index, pair in enumerate(zip(actual, expected)):
            assert_same(*pair, tolerance, f"{place}[{index}]")
    elif isinstance(expected, float):
        assert math.isclose(actual, expected, rel_tol=tolerance, abs_tol=tolerance), f"{place}: {actual} != {expected}"
    else:
        assert actual == expected, f"{place}: {actual!r} != {expected!r}"


class Invariances:
    """The other examples of a batch, their order and number, saving and loading, and pickling."""

    tolerance = 1e-5

    def build(self):
        """Return the subject, trained or with random weights. It is built once a class, so tests leave it unchanged."""
        raise NotImplementedError

    def examples(self):
        """Return a list of at least three inputs. Sequences should differ in length, so that a batch is padded."""
        raise NotImplementedError

    def answers(self, subject, examples):
        """Ask about `examples` as one batch. Return one answer for each: labels and probabilities, nested at will."""
        raise NotImplementedError

    def reloaded(self, subject, folder):
        """Save the subject in `folder` as the manual says, and return what loading gives."""
        raise NotImplementedError

    @pytest.fixture(scope="class")
    @classmethod
    def subject(cls, tmp_path_factory):
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(tmp_path_factory.mktemp("subject"))
            return cls().build()

    @pytest.fixture(scope="class")
    @classmethod
    def expected(cls, subject):
        """The answers for all the examples in one batch."""
        self = cls()
        answers = self.answers(subject, self.examples())
        assert len(answers) == len(self.examples()) >= 3
        with pytest.raises(AssertionError):  # a subject that always says the same would pass every test
            assert_same(answers, [answers[0]] * len(answers), self.tolerance)
        return answers

    def check(self, actual, expected):
        assert_same(actual, expected, self.tolerance)

    @pytest.mark.parametrize("size", [1, 2])
    def test_the_batch_size_changes_nothing(self, subject, expected, size):
        examples = self.examples()
        batches = [examples[first : first + size] for first in range(0, len(examples), size)]
        self.check([answer for batch in batches for answer in self.answers(subject, batch)], expected)

    def test_the_other_examples_of_the_batch_change_nothing(self, subject, expected):
        examples = self.examples()
        order = [*range(len(examples) - 1, 0, -1), 1]
        self.check(self.answers(subject, [examples[index] for index in order]), [expected[index] for index in order])

    def test_saving_and_loading_changes_nothing(self, subject, expected, tmp_path):
        self.check(self.answers(self.reloaded(subject, tmp_path), self.examples()), expected)

    def test_pickling_and_copying_change_nothing(self, subject, expected):
        for other in (pickle.loads(pickle.dumps(subject)), copy.deepcopy(subject)):
            self.check(self.answers(other, self.examples()), expected)


class PaddingInvariance:
    """For a subject whose caller does the padding."""

    paddings = ("more on the right", "on the left", "holes", "packed")

    def padded_answers(self, subject, examples, padding):
        """Like `answers`, for a batch that is laid out in one of the `paddings`."""
        raise NotImplementedError

    def test_padding_changes_nothing(self, subject, expected):
        for padding in self.paddings:
            actual = self.padded_answers(subject, self.examples(), padding)
            assert_same(actual, expected, self.tolerance, f"answers with padding {padding!r}")


class ShiftInvariance:
    """For a subject that takes scores: a constant added to all the scores of a token."""

    def shifted(self, example, constant):
        """Return `example` with `constant` added to all the scores of some token, with no rounding in float32."""
        raise NotImplementedError

    @pytest.mark.parametrize("constant", [-1e9, 1e9, -4096.0])
    def test_a_constant_added_to_the_scores_of_a_token_changes_nothing(self, subject, expected, constant):
        self.check(self.answers(subject, [self.shifted(example, constant) for example in self.examples()]), expected)


class CommandLineInvariance:
    """For a subject that the command line can load."""

    def command_line_answers(self, subject, examples, folder):
        """Like `answers`, from the command line, with its files in `folder`."""
        raise NotImplementedError

    def test_the_command_line_gives_the_same_answers(self, subject, expected, tmp_path):
        self.check(self.command_line_answers(subject, self.examples(), tmp_path), expected)


class UnitInvariance:
    """For a subject that is trained on a numeric feature."""

    def answers_in_unit(self, factor):
        """Train and answer as `build` and `answers` do, with that feature multiplied by `factor` throughout."""
        raise NotImplementedError

    @pytest.mark.parametrize("factor", [1e-3, 1e6])
    def test_the_unit_of_a_number_changes_nothing(self, expected, factor):
        self.check(self.answers_in_unit(factor), expected)


class TrainingInvariance:
    """For a convex model that `build` trains to its optimum."""

    training_tolerance = 1e-3

    def warm_started(self, folder):
        """Return a subject that was trained a little, and then to the end from those weights, on the same data."""
        raise NotImplementedError

    def resumed(self, folder):
        """Return a subject whose training was stopped early, and resumed from its checkpoint in `folder`."""
        raise NotImplementedError

    @pytest.mark.parametrize("way", ["warm_started", "resumed"])
    def test_the_way_to_the_optimum_changes_nothing(self, expected, way, tmp_path):
        assert_same(self.answers(getattr(self, way)(tmp_path), self.examples()), expected, self.training_tolerance)
