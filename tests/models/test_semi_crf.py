import itertools
import math
import re

import pytest
import torch
from torch.testing import assert_close

import torchlinear as tl
from tests.oracle import gradient

MASK = torch.tensor([[1, 1, 1, 1], [1, 0, 1, 1], [0, 0, 1, 0]]).bool()


def build(max_length=3, constrained=True):
    torch.manual_seed(0)
    allowed = torch.ones(3, 3, dtype=torch.bool)
    allowed[0, 0] = not constrained
    model = tl.SemiCRF(2, max_length, constraints=allowed).double()
    torch.nn.init.normal_(model.transitions.weight)
    return model, torch.randn(3, 4, max_length, 2).double()


def segmentations(length, max_length, start=0):
    if start == length:
        yield []
    for end, label in itertools.product(range(start + 1, min(start + max_length, length) + 1), range(2)):
        yield from ([(start, end, label), *rest] for rest in segmentations(length, max_length, end))


def enumerated(model, scores):
    """Every segmentation of one sequence's `scores` [T,W,K] as labels [P,T], and its score [P]."""
    every, table = list(segmentations(len(scores), model.max_length)), model.transitions()
    totals = [
        sum(scores[start, end - start - 1, label] for start, end, label in segments)
        + sum(table[pair] for pair in itertools.pairwise([2, *(label for *_, label in segments), 2]))
        for segments in every
    ]
    labels = model.to_labels(every, len(scores))
    assert model.to_segments(labels) == every
    return labels, torch.stack(totals)


@pytest.mark.parametrize("max_length", [1, 2, 3, 6])
def test_every_answer_equals_enumeration(max_length):
    model, scores = build(max_length)
    for sequence, position in itertools.product(range(3), range(4)):  # what runs past the end is never read
        scores[sequence, position, int(MASK[sequence, position:].sum() * MASK[sequence, position]) :] = math.nan
    inputs, found = [scores.requires_grad_(), model.transitions.weight], model(scores, MASK)
    best, (top, top_log_probs), drawn = model.decode(scores, MASK), found.topk(3), found.sample(4000)
    assert_close(found.log_prob(top), top_log_probs)
    for sequence, live in enumerate(MASK):
        labels, totals = enumerated(model, scores[sequence, live])
        labels, totals = labels[totals.isfinite()], totals[totals.isfinite()]
        log_z, log_probs = totals.logsumexp(0), totals.log_softmax(0)
        assert_close(found.log_partition()[sequence], log_z)
        assert_close(found.marginals()[sequence], gradient(log_z, [scores])[0][sequence])
        assert_close(found.log_marginals().exp(), found.marginals())
        assert_close(found.entropy()[sequence], -(log_probs.exp() @ log_probs))
        assert best[sequence, live].equal(labels[totals.argmax()]) and (best[sequence, ~live] == -100).all()
        assert_close(found.score(best)[sequence], totals.max())
        assert_close(top_log_probs[sequence, : len(totals)], log_probs.sort(descending=True).values[:3])
        shares = (drawn[sequence][:, None, live] == labels).all(2).double().mean(0)
        assert shares.sum() == pytest.approx(1) and (shares - log_probs.exp()).abs().max() < 0.03
        gold = torch.full((3, 4), -100)
        gold[sequence, live] = labels[len(labels) // 2]
        actual, expected = model.loss(scores, gold), -log_probs[len(labels) // 2]
        assert_close((actual, gradient(actual, inputs)), (expected, gradient(expected, inputs)))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_log_z_and_marginals_equal_torch_struct():
    pytest.importorskip("torch_struct")
    from benchmarks.segments import struct_log_partition

    model, scores = tl.SemiCRF(3, 4), torch.randn(2, 9, 4, 3, requires_grad=True)
    torch.nn.init.normal_(model.transitions.weight)
    expected = struct_log_partition(scores, model.transitions())
    assert_close(model(scores).log_partition(), expected)
    assert_close(model(scores).marginals(), gradient(expected.sum(), [scores])[0])


def test_the_loss_passes_gradcheck_and_compiles_to_one_graph():
    model, scores = build()
    labels = model(scores, MASK).sample()
    assert torch.autograd.gradcheck(lambda scores: model.loss(scores, labels), scores.requires_grad_(), fast_mode=True)

    def step(scores):
        return model.loss(scores, labels), model.decode(scores, MASK), model(scores, MASK).marginals()

    torch._dynamo.reset()
    assert_close(torch.compile(step, fullgraph=True, backend="eager")(scores), step(scores))


def test_the_trainer_teaches_it_segments():
    torch.manual_seed(0)
    encoder = torch.nn.Sequential(torch.nn.Embedding(4, 6), torch.nn.Unflatten(-1, (3, 2)))
    model, words = tl.SemiCRF(2, 3, encoder=encoder), torch.tensor([[0, 1, 2, 3, 0], [1, 2, 3, 1, 2]])
    segments = [[(0, 1, 0), (1, 4, 1), (4, 5, 0)], [(0, 3, 1), (3, 5, 1)]]
    tl.Trainer(run_dir=None, max_iter=20).fit(model, [(words, model.to_labels(segments, 5))])
    assert model.to_segments(model.decode(words)) == segments


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, s: m.loss(s, torch.tensor([[1, 3, 3, 3]])), "at sequence 0, position 0 is longer than max_length=3"),
        (lambda m, s: m.loss(s, torch.tensor([[1, 2, 1, 1]])), "position 1 is at least 2, but continues no segment"),
        (lambda m, s: m.loss(s, torch.tensor([[3, 1, 1, 1]])), "position 0 is at least 2, but continues no segment"),
        (lambda m, s: m.loss(s, torch.tensor([[1, 4, 1, 1]])), "label 4 at sequence 0, position 1 is out of range"),
        (lambda m, s: m.loss(s, torch.tensor([[0, 2, 0, 1]])), "gold segment at sequence 0, position 2"),
        (lambda m, s: m.loss(s * math.nan, torch.tensor([[1, 1, 1, 1]])), "is nan"),
        (lambda m, s: m.decode(s[:, :, :2]), "scores must have shape [B,T,3,2]"),
        (lambda m, s: m.to_labels([[(0, 1, 0), (2, 3, 1)]], 4), "must start where the one before it ends"),
        (lambda m, s: tl.SemiCRF(2, 0), "max_length must be"),
    ],
)
def test_bad_input_is_refused_by_name(call, message):
    model, scores = build()
    with pytest.raises(ValueError, match=re.escape(message)):
        call(model, scores[:1])
