import types

import pytest
import torch

import torchlinear as tl
from tests.kernels.fused_laws import FusedLaws, random_allowed
from tests.kernels.laws import InferenceLaws, Laws
from tests.oracle import gradient, random_case
from torchlinear.kernels import backends, fused, local, partial, reference, steps


def as_kernel(definition):
    """What a fused kernel of this definition must return."""

    def kernel(scores, transitions, *rest):
        *rest, _ = rest
        with torch.enable_grad(), tl.use_backend("reference"):
            inputs = [scores.detach().requires_grad_(), transitions.detach().requires_grad_()]
            value = definition(*inputs, *rest)
            parts = [gradient(part, inputs) for part in value.reshape(-1)]
        by_row, by_table = (torch.stack(each) for each in zip(*parts))
        return value.detach(), by_row.sum(0), by_table if value.dim() else by_table[0]

    return kernel


DEFINITIONS = types.SimpleNamespace(
    local_loss=as_kernel(local.local_loss),
    partial_loss=as_kernel(partial.partial_loss),
    local_scores=local.local_scores,
)


class TestReference(InferenceLaws):
    backend = reference

    @pytest.fixture(autouse=True)
    def _short_blocks(self, monkeypatch, request):
        """Sequences that can be enumerated must still cross from one block of steps to the next."""
        if "great_length" not in request.node.name:
            monkeypatch.setattr(steps, "_MOST_STEPS", 2)


class TestDefinitions(FusedLaws):
    backend = DEFINITIONS
    device, dtypes, orders, examples = Laws.device, Laws.dtypes, Laws.orders, 30
    for_all, put, inputs, close = Laws.for_all, Laws.put, Laws.inputs, staticmethod(Laws.close)


@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize("definition", [local.local_loss, partial.partial_loss])
def test_a_fused_loss_has_first_and_second_derivatives(definition, reduction, monkeypatch):
    monkeypatch.setattr(reference, definition.__name__, as_kernel(definition), raising=False)
    case = random_case(1, [3, 2], 2)
    targets = case.labels if definition is local.local_loss else random_allowed(case) | (torch.arange(2) == 0)

    def loss(*both):
        with tl.use_backend("reference"):
            return fused.loss(definition, *both, case.offsets, None, 3, targets, case.weights, reduction)

    inputs = case.scores.requires_grad_(), case.transitions.requires_grad_()
    assert "_Loss" in loss(*inputs).grad_fn.name()
    assert torch.autograd.gradcheck(loss, inputs) and torch.autograd.gradgradcheck(loss, inputs, fast_mode=True)


def test_the_backward_pass_uses_the_back_end_of_its_forward_pass(monkeypatch):
    seen, product = [], reference.hessian_product
    monkeypatch.setattr(reference, "hessian_product", lambda *inputs: seen.append(True) or product(*inputs))
    scores = torch.randn(1, 3, 2, requires_grad=True)
    with tl.use_backend("reference"):
        entropy = tl.CRF(2)(scores).entropy()
    entropy.backward()
    assert seen and backends.forced.get() is None
