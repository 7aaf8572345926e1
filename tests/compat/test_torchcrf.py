import inspect

import pytest
import torch
from torch.testing import assert_close

from torchlinear.compat.torchcrf import CRF

torchcrf = pytest.importorskip("torchcrf")


def twins(batch_first):
    models = []
    for kind in (CRF, torchcrf.CRF):
        torch.manual_seed(0)
        models.append(kind(5, batch_first=batch_first))
    return models


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("reduction", ["none", "sum", "mean", "token_mean"])
@pytest.mark.parametrize("masked", [False, True])
def test_equals_pytorch_crf_on_prefix_masks(batch_first, reduction, masked):
    models, results = twins(batch_first), []
    inputs = torch.randn(7, 3, 5), torch.randint(5, (7, 3)), torch.arange(7)[:, None] < torch.tensor([7, 1, 4])
    emissions, tags, mask = (tensor.transpose(0, 1) if batch_first else tensor for tensor in inputs)
    mask = mask if masked else None
    for model in models:
        value = model(emissions.requires_grad_(), tags, mask=mask, reduction=reduction)
        results.append((value, torch.autograd.grad(value.square().sum(), [emissions, *model.parameters()])))
    assert_close(*results, rtol=1e-5, atol=1e-4)
    assert models[0].decode(emissions, mask) == models[1].decode(emissions, mask)


def test_has_the_same_surface_and_checkpoints():
    ours, theirs = twins(False)
    assert repr(ours) == repr(theirs)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    for name in ("__init__", "forward", "decode"):
        signatures = [inspect.signature(getattr(model, name)).parameters.values() for model in (ours, theirs)]
        assert [(p.name, p.default) for p in signatures[0]] == [(p.name, p.default) for p in signatures[1]]


@pytest.mark.parametrize(
    "call",
    [
        lambda crf: type(crf)(0),
        lambda crf: crf(torch.zeros(2, 5), torch.zeros(2, 5).long()),
        lambda crf: crf(torch.zeros(2, 3, 4), torch.zeros(2, 3).long()),
        lambda crf: crf(torch.zeros(2, 3, 5), torch.zeros(3, 2).long()),
        lambda crf: crf(torch.zeros(2, 3, 5), torch.zeros(2, 3).long(), reduction="max"),
        lambda crf: crf(torch.zeros(2, 3, 5), torch.full((2, 3), 5)),
        lambda crf: crf.decode(torch.zeros(2, 3, 5), torch.ones(3, 2).bool()),
    ],
)
def test_raises_what_pytorch_crf_raises(call):
    ours, theirs = twins(False)
    with pytest.raises((ValueError, IndexError)) as expected:
        call(theirs)
    with pytest.raises(expected.type):
        call(ours)


def test_holes_and_a_masked_first_token_are_as_if_removed():
    ours, theirs = twins(True)
    emissions, tags, mask = torch.randn(1, 6, 5), torch.randint(5, (1, 6)), torch.tensor([[0, 1, 0, 0, 1, 1]])
    kept = emissions[:, [1, 4, 5]]
    assert_close(ours(emissions, tags, mask), theirs(kept, tags[:, [1, 4, 5]]))
    assert_close(ours(emissions, tags.masked_fill(mask == 0, -100)), theirs(kept, tags[:, [1, 4, 5]]))
    assert ours.decode(emissions, mask) == theirs.decode(kept)


def test_turns_into_a_torchlinear_crf():
    ours, theirs = (model.double() for model in twins(True))
    emissions, tags = torch.randn(2, 6, 5).double(), torch.randint(5, (2, 6))
    assert_close(ours.to_torchlinear().loss(emissions, tags, reduction="sum"), -theirs(emissions, tags))


class Call(torch.nn.Module):
    def __init__(self, crf, call):
        super().__init__()
        self.crf, self.call = crf, call

    def forward(self, emissions):
        return self.call(self.crf, emissions)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_torchscript_traces_what_returns_tensors_and_refuses_the_rest_by_name():
    ours, theirs = twins(True)
    example, emissions, tags = torch.randn(2, 4, 5), torch.randn(3, 7, 5), torch.randint(5, (3, 7))
    traced = torch.jit.trace(ours, (example, tags[:2, :4]))
    results = [(model(emissions, tags), list(model.parameters())) for model in (traced, theirs)]
    assert_close(*[(value, torch.autograd.grad(value, weights)) for value, weights in results])
    traced = torch.jit.trace(Call(ours, lambda crf, scores: crf.chain(scores).viterbi()), example)
    assert traced(emissions).tolist() == theirs.decode(emissions)
    with pytest.raises(RuntimeError, match=r"torch\.jit\.trace .*viterbi"):
        torch.jit.trace(Call(ours, lambda crf, scores: torch.tensor(crf.decode(scores))), example)
    with pytest.raises(RuntimeError, match=r"torch\.jit\.script .*viterbi"):
        torch.jit.script(torch.nn.Sequential(ours))
