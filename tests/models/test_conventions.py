"""What PyTorch users expect of any module: compile, export, transforms, copies, the meta device, linear memory."""

import copy
import io
import math
import pickle
import subprocess
import sys

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import torchlinear as tl
from tests.oracle import gradient, random_case
from torchlinear.kernels import library, ops

both = pytest.mark.parametrize("kind", [tl.CRF, tl.MEMM])


def build(kind, **options):
    torch.manual_seed(0)
    allowed = torch.ones(4, 4, device="cpu").bool()
    allowed[0, 2] = False
    model = kind(3, constraints=allowed, **options)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    return model


def batch(size, length):
    return torch.randn(size, length, 3), torch.randint(2, (size, length)), torch.rand(size, length) < 0.8


class Tagging(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, scores, mask):
        chain = self.model(scores, mask)
        return chain.viterbi(), chain.marginals()


DYNAMIC = ({0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC},) * 2


@pytest.mark.parametrize(("kind", "compiler"), [(tl.CRF, "inductor"), (tl.CRF, "aot_eager"), (tl.MEMM, "aot_eager")])
@pytest.mark.heavy
def test_one_compiled_graph_serves_every_length(kind, compiler):
    torch._dynamo.reset()
    model, counter = build(kind), CompileCounterWithBackend(compiler)

    def step(scores, labels, mask):
        loss, best = model.loss(scores, labels, mask), model.decode(scores, mask)
        if compiler == "inductor":  # its C++ takes long to build, so it gets the calls of a training step only
            return loss, best
        chain = model(scores, mask)
        return loss + chain.entropy().sum() + chain.log_prob(labels).sum(), best

    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend=counter)
    for size, length in ((5, 7), (2, 2), (6, 19)):
        inputs = batch(size, length)
        wanted = [inputs[0].requires_grad_(), model.transitions.weight]
        actual, expected = compiled(*inputs), step(*inputs)
        assert_close(actual, expected)
        assert_close(torch.autograd.grad(actual[0], wanted), gradient(expected[0], wanted))
    assert counter.frame_count == 1


@both
def test_compiled_code_gives_an_infinite_loss_and_minus_100_and_check_says_why(kind):
    torch._dynamo.reset()
    model, scores = build(kind), torch.zeros(1, 2, 3)
    loss = torch.compile(model.loss, fullgraph=True, backend="eager")
    assert loss(scores, torch.tensor([[0, 2]])) == math.inf
    with pytest.raises(ValueError, match="position 1: label 2 cannot follow"):
        model(scores).check(torch.tensor([[0, 2]]))
    with pytest.raises((IndexError, RuntimeError, ValueError), match="out of"):
        loss(scores, torch.tensor([[0, 3]]))
    scores[0, 1] = -math.inf
    assert torch.compile(model.decode, fullgraph=True, backend="eager")(scores).tolist() == [[-100, -100]]


def test_the_operators_pass_opcheck():
    case = random_case(1, [3, 0, 2], 3)
    chain, mask = (case.scores, case.transitions, case.offsets, None), torch.tensor([1, 0, 1, 1, 1]).bool()
    tracked = (case.scores.clone().requires_grad_(), case.transitions.clone().requires_grad_(), case.offsets, mask)
    assert ops.library is library  # importing ops registers the derivatives
    for operator, arguments in (
        (library.forward_backward, (*tracked, None, None, 3, "none", True)),
        (library.forward_backward, (*tracked, case.labels, case.weights, 3, "mean", True)),
        (library.forward_backward, (*chain, None, None, 3, "none", False)),
        (library.hessian_product, (*chain, 3, case.scores * 2, torch.ones(3, 4, 4).double())),
        (library.viterbi, (*chain, 3)),
        (library.topk, (*chain, 3, 2)),
        (library.sample, (*chain, 3, torch.rand(2, 5).double())),
    ):
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


@both
def test_an_exported_program_runs_at_other_shapes(kind):
    module, stored = Tagging(build(kind)), io.BytesIO()
    torch.export.save(torch.export.export(module, batch(4, 6)[::2], dynamic_shapes=DYNAMIC), stored)
    stored.seek(0)
    inputs = batch(2, 11)[::2]
    assert_close(torch.export.load(stored).module()(*inputs), module(*inputs))


@pytest.mark.parametrize(("kind", "order"), [(tl.CRF, 1), (tl.MEMM, 2)])
@pytest.mark.heavy
def test_onnx_decoding_and_marginals_at_other_shapes(kind, order):
    runtime = pytest.importorskip("onnxruntime")
    module = Tagging(build(kind, order=order)).eval()
    torch.onnx.export(module, batch(5, 6)[::2], "tagger.onnx", dynamic_shapes=DYNAMIC, verbose=False)
    session = runtime.InferenceSession("tagger.onnx")
    for shape in ((1, 1), (3, 40), (9, 2)):
        scores, _, mask = batch(*shape)
        scores[~mask] = math.nan
        actual = session.run(None, {"scores": scores.numpy(), "mask": mask.numpy()})
        assert_close([torch.from_numpy(array) for array in actual], list(module(scores, mask)))


@both
def test_per_sample_gradients_with_torch_func(kind):
    model, (scores, labels, mask) = build(kind), batch(4, 5)

    def loss(parameters, scores, labels, mask):
        chain = torch.func.functional_call(model, parameters, (scores[None], mask[None]))
        return (chain.entropy() - chain.log_prob(labels[None])).sum()

    parameters = dict(model.named_parameters())
    actual = torch.vmap(torch.func.grad(loss), (None, 0, 0, 0))(parameters, scores, labels, mask)
    expected = [gradient(loss(parameters, *row), [model.transitions.weight])[0] for row in zip(scores, labels, mask)]
    assert_close(actual["transitions.weight"], torch.stack(expected))
    assert torch.vmap(model.decode)(scores[:, None], mask[:, None])[:, 0].equal(model.decode(scores, mask))
    by_func = torch.func.grad(model.loss)(scores, labels, mask)
    assert_close(by_func, gradient(model.loss(scores.requires_grad_(), labels, mask), [scores])[0])


def test_forward_mode_raises_rather_than_giving_zeros():
    model, (scores, labels, _) = build(tl.CRF).requires_grad_(False), batch(2, 3)
    with pytest.raises(NotImplementedError, match="jvp"):
        torch.func.jvp(lambda s: model.loss(s, labels), (scores,), (scores,))
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        model.loss(torch.autograd.forward_ad.make_dual(scores, scores), labels)


@both
def test_copies_and_a_model_built_on_the_meta_device_keep_weights_and_constraints(kind):
    model, (scores, labels, mask) = build(kind, order=2), batch(3, 5)
    with torch.device("meta"):
        hollow = build(kind, order=2)
    on_meta = [tensor.to("meta") for tensor in (scores, labels, mask)]
    assert hollow.loss(*on_meta).shape == () and hollow.decode(*on_meta[::2]).shape == (3, 5)
    hollow.to_empty(device="cpu").load_state_dict(model.state_dict())
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), hollow):
        assert other(scores, mask).marginals().equal(model(scores, mask).marginals())


@both
@pytest.mark.parametrize("order", [1, 2])
def test_every_parameter_gets_a_gradient_at_length_one(kind, order):
    model = build(kind, order=order)
    model.loss(*batch(1, 1)[:2]).backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


MEMORY = """
import resource, torch, torchlinear as tl
def work(size, length, labels):
    for kind in (tl.CRF, tl.MEMM):
        model, scores = kind(labels), torch.randn(size, length, labels, requires_grad=True)
        model.loss(scores, torch.randint(labels, (size, length))).backward()
        chain = model(scores.detach())
        chain.marginals(), chain.viterbi()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
work(1, 2, 9)
base = work(1, 2, 500)
print(work(4, 500, 500) - base, work(1, 100_000, 9) - base)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory in Linux's unit")
def test_memory_is_linear_in_tokens():
    # The scores take 4 MB in both cases; one [B,T,K,K] array would take 2,000 MB in the first.
    output = subprocess.run([sys.executable, "-c", MEMORY], capture_output=True, text=True, check=True).stdout
    assert max(map(float, output.split())) < 150
