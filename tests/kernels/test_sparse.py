"""Both back ends of the sparse product against a dense matrix product in float64."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from torchlinear.kernels import sparse, sparse_reference
from torchlinear.kernels.backends import use_backend
from torchlinear.kernels.cpu import sparse as compiled
from torchlinear.models.sparse import SparseFeatures, SparseLinear


def make(rows, outputs, *, listed, valued, dtype=torch.float64, attributes=60):
    """An encoder whose attributes have from no pairs to all, and rows that may be empty or repeat an attribute."""
    torch.manual_seed(rows + outputs)
    offsets = torch.nn.functional.pad(torch.randint(0, 14, (rows,)).cumsum(0), (1, 0))
    indices = torch.randint(0, attributes, (int(offsets[-1]),))
    values = torch.randn(len(indices), dtype=dtype) if valued else None
    pairs = (torch.rand(attributes, outputs) < torch.linspace(0, 1, attributes)[:, None] ** 2).nonzero()
    encoder = SparseLinear(attributes, outputs, pairs=pairs if listed else None).to(dtype)
    torch.nn.init.normal_(encoder.weight)
    return encoder, SparseFeatures(offsets, indices, values, num_attributes=attributes)


def check(back_end, encoder, features, **options):
    weight, pattern, matrix = encoder.weight.detach(), encoder.pattern(features), features.to_dense().double()
    scores = torch.randn(features.num_rows, encoder.num_outputs, dtype=weight.dtype)
    gradient = matrix.T @ scores.double()
    if encoder.pairs is not None:
        gradient = gradient[encoder.pairs.unbind(1)]
    tolerance = {"rtol": 0, "atol": 1e-10 if weight.dtype == torch.float64 else 2e-4}
    expected = matrix @ encoder.to_dense().double()
    torch.testing.assert_close(back_end.product(weight, *pattern, **options).double(), expected, **tolerance)
    torch.testing.assert_close(back_end.transposed(scores, *pattern, **options).double(), gradient, **tolerance)


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("back_end", [sparse_reference, compiled])
@pytest.mark.parametrize(("dtype", "valued"), [(torch.float32, False), (torch.float64, True)])
@pytest.mark.parametrize("listed", [False, True])
def test_equals_the_dense_product(back_end, dtype, valued, listed):
    for rows in 0, 1, 30, 1000:
        for outputs in 1, 3, 16, 17, 33, 150:
            check(back_end, *make(rows, outputs, listed=listed, valued=valued, dtype=dtype))


@pytest.mark.parametrize("listed", [False, True])
def test_the_reference_works_in_bands(listed, monkeypatch):
    monkeypatch.setattr(sparse_reference, "_BAND_ELEMENTS", 400)
    check(sparse_reference, *make(12, 17, listed=listed, valued=True))


@pytest.mark.parametrize(("listed", "attributes"), [(False, 60), (True, 60), (False, 20_000)])
def test_threads_give_right_and_repeatable_results(listed, attributes, threads):
    encoder, features = make(30_000, 22, listed=listed, valued=True, attributes=attributes)
    weight, pattern = encoder.weight.detach(), encoder.pattern(features)
    scores, memo = sparse_reference.product(weight, *pattern), {}
    gradient = sparse_reference.transposed(scores, *pattern)
    for count in 3, 1, 2:
        threads(count)
        torch.testing.assert_close(compiled.product(weight, *pattern, memo=memo), scores)
        first = compiled.transposed(scores, *pattern, memo=memo)
        torch.testing.assert_close(first, gradient)
        assert compiled.transposed(scores, *pattern).equal(first)


@pytest.mark.parametrize(("back_end", "kept"), [(compiled, "plans"), (sparse_reference, "transpose in torch.float64")])
def test_what_is_kept_is_not_used_for_other_pairs(back_end, kept):
    encoder, features = make(1000, 9, listed=True, valued=True)
    memo = {}
    check(back_end, encoder, features, memo=memo)
    plans = memo[kept]
    check(back_end, encoder, features, memo=memo)
    assert memo[kept] is plans
    mirrored = SparseLinear(60, 9, pairs=torch.tensor([59, 8]) - encoder.pairs).double()
    torch.nn.init.normal_(mirrored.weight)
    encoder.load_state_dict(mirrored.state_dict())
    check(back_end, encoder, features, memo=memo)
    if back_end is compiled:
        check(back_end, make(1001, 9, listed=True, valued=True)[0], features, memo=memo)


@pytest.mark.parametrize("listed", [False, True])
def test_training_on_the_reference_sorts_and_builds_its_table_once(listed):
    encoder, features = make(3000, 5, listed=listed, valued=True)
    chunks, counts = [features[:2000], features[2000:]], []
    for _ in range(2):
        torch.nn.init.normal_(encoder.weight)
        encoder.zero_grad()
        with use_backend("reference"), torch.profiler.profile() as profile:
            sum(encoder(chunk).square().sum() for chunk in chunks).backward()
        counts.append(
            sum(event.name in ("aten::sort", "aten::searchsorted", "aten::where") for event in profile.events())
        )
        dense = (features.to_dense() @ encoder.to_dense()).square().sum()
        torch.testing.assert_close(encoder.weight.grad, *torch.autograd.grad(dense, encoder.weight))
    assert counts[0] > 0 and counts[1] == 0


@pytest.mark.parametrize("listed", [False, True])
def test_derivatives_and_transforms(listed):
    encoder, features = make(5, 3, listed=listed, valued=True, attributes=6)
    pattern, weight = encoder.pattern(features), encoder.weight

    def cubed(weight):
        return sparse.product(weight, pattern) ** 3

    assert torch.autograd.gradcheck(cubed, weight)
    assert torch.autograd.gradgradcheck(cubed, weight)
    stack = torch.stack([weight, 2 * weight]).detach()
    mapped = torch.func.vmap(torch.func.grad(lambda one: cubed(one).sum()))(stack)
    (gradient,) = torch.autograd.grad(cubed(weight).sum(), weight)
    torch.testing.assert_close(mapped, torch.stack([gradient, 4 * gradient]))
    with pytest.raises(NotImplementedError):
        torch.func.jvp(cubed, (stack[0],), (stack[1],))
    torch.library.opcheck(torch.ops.torchlinear.sparse_product, (weight, *pattern))
    torch.library.opcheck(torch.ops.torchlinear.sparse_transposed, (cubed(weight).detach().requires_grad_(), *pattern))


def test_compiles_to_one_graph():
    encoder, features = make(40, 5, listed=True, valued=True)
    traced = torch.compile(encoder, backend="aot_eager", fullgraph=True, dynamic=True)
    for rows in features, features[3:20]:
        results = [function(rows).square().sum() for function in (traced, encoder)]
        torch.testing.assert_close(*(torch.autograd.grad(result, encoder.weight) for result in results))


@pytest.mark.parametrize("listed", [False, True])
def test_the_reference_reads_no_value_and_stays_on_its_device(listed):
    class OneDevice(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            assert all(value.is_meta for value in arguments if isinstance(value, torch.Tensor)), function
            return function(*arguments, **(options or {}))

    encoder, features = make(20, 5, listed=listed, valued=True)
    pattern = encoder.to("meta").pattern(features.to("meta"))
    with OneDevice():
        scores = sparse_reference.product(encoder.weight.detach(), *pattern)
        assert sparse_reference.transposed(scores, *pattern).shape == encoder.weight.shape
