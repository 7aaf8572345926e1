import math

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import torchlinear as tl


def test_the_loss_is_cross_entropy():
    torch.manual_seed(0)
    model, inputs = tl.LogLinear(3, encoder=torch.nn.Linear(5, 3)), torch.randn(4, 5)
    labels, scores = torch.tensor([0, 2, -100, 1]), model.encoder(inputs)
    for reduction in ("none", "sum", "mean"):
        assert_close(
            model.loss(inputs, labels, reduction=reduction),
            functional.cross_entropy(scores, labels, reduction=reduction),
        )
    gold, log_norm = model.terms(inputs, labels)
    assert_close(log_norm - gold, model.loss(inputs, labels, reduction="none"))
    assert_close(model(inputs).probs, scores.softmax(1))
    assert model.decode(inputs).equal(scores.argmax(1))
    twice = [0, 0, 1]
    assert_close(
        model.loss(inputs, labels, weights=torch.tensor([2, 1, 3, 0])), model.loss(inputs[twice], labels[twice])
    )


def test_labels_that_are_not_candidates_are_never_read():
    scores = torch.tensor([[0.0, math.nan, math.log(3)]], requires_grad=True)
    model, mask = tl.LogLinear(3), torch.tensor([[1, 0, 1]])
    model.loss(scores, torch.tensor([0]), mask).backward()
    assert_close(scores.grad, torch.tensor([[-0.75, 0, 0.75]]))
    assert_close(model(scores, mask).probs, torch.tensor([[0.25, 0, 0.75]]))
    assert model.decode(scores, mask).tolist() == [2]


def test_a_reference_class_scores_zero():
    assert_close(tl.LogLinear(2, reference=0)(torch.tensor([[9.0, 1.5]])).probs[0, 1], torch.tensor(1.5).sigmoid())


@pytest.mark.parametrize(
    ("row", "label", "message"),
    [
        ([0, 0], 2, "label 2 of example 1 is out of range"),
        ([0, math.nan], 0, "score of example 1 is nan"),
        ([0, -math.inf], 1, "gold label of example 1 is not among"),
        ([-math.inf, -math.inf], 1, "no candidate label of example 1"),
    ],
)
def test_bad_values_are_reported_with_their_example(row, label, message):
    with pytest.raises(ValueError, match=message):
        tl.LogLinear(2).loss(torch.tensor([[0.0, 0.0], row]), torch.tensor([0, label]))
