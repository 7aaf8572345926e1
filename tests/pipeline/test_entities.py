import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import torchlinear as tl
from tests.oracle import all_paths
from torchlinear.text import schemes

NAMES = {
    "io": ["O", "I-A", "I-B"],
    "iob1": ["O", "I-A", "B-A", "I-B"],
    "bio": ["O", "B-A", "I-A", "B-B", "I-B"],
    "bioes": ["O", "B-A", "I-A", "E-A", "S-A"],
    "bmes": ["B", "M", "E", "S"],
}


@pytest.mark.parametrize("scheme", NAMES)
@pytest.mark.parametrize(("kind", "order", "constrained"), [(tl.CRF, 1, False), (tl.CRF, 2, True), (tl.MEMM, 1, True)])
def test_entity_probabilities_equal_enumeration(scheme, kind, order, constrained):
    torch.manual_seed(1)
    names, positions = NAMES[scheme], [1, 2, 4, 5]
    constraints = tl.allowed_transitions(names, scheme) if constrained else None
    model = kind(len(names), order=order, constraints=constraints).double()
    torch.nn.init.normal_(model.transitions.weight)
    chain = model(torch.randn(6, 6, len(names)).double(), torch.tensor([[0, 1, 1, 0, 1, 1]] * 6))
    found = tl.find_entities(chain, names)
    assert any(found)
    for scores, entities in zip(chain.scores.unflatten(0, (6, 6)), found):
        paths, totals = all_paths(scores[positions], chain.transitions)
        readings = [schemes.spans([names[label] for label in path]) for path in paths.tolist()]
        best = readings[totals.argmax()]
        assert [entity[:3] for entity in entities] == [(positions[s], positions[e - 1] + 1, t) for s, e, t in best]
        expected = [totals.softmax(0)[[span in reading for reading in readings]].sum().item() for span in best]
        assert [entity.probability for entity in entities] == pytest.approx(expected)
        if constrained:
            labels = [names[label] for label in paths[totals.argmax()]]
            assert schemes.repair(labels, scheme) == labels


def test_a_name_may_stand_for_several_states():
    torch.manual_seed(0)
    names, scores = NAMES["bio"], torch.randn(3, 6, 5).double()
    halves = tl.Chain(scores.repeat(1, 1, 2), torch.zeros(11, 11))
    found, expected = tl.find_entities(halves, names * 2), tl.find_entities(tl.Softmax(5)(scores), names)
    assert [entity for some in found for entity in some] == [pytest.approx(e) for some in expected for e in some]


class Allocations(TorchDispatchMode):
    """Counts the numbers in all the tensors that torch makes."""

    total = 0

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        result = operation(*arguments, **keywords or {})
        self.total += result.numel() if isinstance(result, torch.Tensor) and not operation.is_view else 0
        return result


def numbers_made(types, length, order):
    torch.manual_seed(0)
    names = ["O", *(f"{prefix}-{kind}" for kind in range(types) for prefix in "BI")]
    chain = tl.CRF(len(names), order=order)(torch.randn(1, length, len(names)))
    with tl.use_backend("numba"), Allocations() as allocations:
        assert len(tl.find_entities(chain, names)[0]) > length / 3
    return allocations.total


def test_the_work_is_linear_in_tokens_at_second_order_and_in_labels_at_first():
    assert numbers_made(2, 400, order=2) < 5 * numbers_made(2, 100, order=2)
    assert numbers_made(40, 200, order=1) < 5 * numbers_made(10, 200, order=1)
