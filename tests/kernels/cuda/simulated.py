"""Whole training runs on a simulated accelerator. test_isolated.py runs this file in a process of its own.

Training needs values, which meta tensors lack. A tensor here says that it is on the device "simulated" and keeps its
values in a CPU tensor, so the library takes its device paths, and each wait for the device can be counted.
"""

import collections
import functools
import traceback
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

import torchlinear as tl
from tests.kernels.cuda import scenarios
from tests.kernels.cuda.watch import Watch, aten, tensors_in
from tests.training import tables
from tests.training.problems import tagging
from torchlinear.kernels import rows
from torchlinear.training.checkpoint import load_checkpoint
from torchlinear.training.randomness import Randomness

_setup_privateuseone_for_python_backend("simulated")
torch.simulated.get_amp_supported_dtype = lambda: [torch.bfloat16]
DEVICE = torch.device("simulated", 0)


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host):
        tensor = cls._make_wrapper_subclass(
            cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=DEVICE
        )
        tensor.host = host
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, arguments=(), keywords=None):
        return simulate(operation, arguments, keywords or {})

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, *, force=False):
        assert force, "a tensor on a device has no numpy array"
        return self.detach().cpu().numpy()

    def new_tensor(self, data, dtype=None):
        return torch.tensor(data, dtype=dtype or self.dtype, device=DEVICE)


def simulate(operation, arguments, keywords):
    originals = {id(tensor.host): tensor for tensor in tensors_in(arguments, keywords) if isinstance(tensor, Remote)}
    leaving = keywords.get("device") is not None and keywords["device"].type == "cpu"
    arguments, keywords = tree_map_only(Remote, lambda tensor: tensor.host, (arguments, keywords))
    results = operation(
        *arguments, **(keywords | {"device": torch.device("cpu")} if "device" in keywords else keywords)
    )
    if leaving or (operation is aten.copy_.default and id(results) not in originals):
        return results
    if operation.is_view:  # a view is an inference tensor only if its base is
        with torch.inference_mode(any(map(torch.is_inference, originals.values()))):
            return tree_map_only(torch.Tensor, Remote, results)
    return tree_map_only(
        torch.Tensor, lambda host: originals[id(host)] if id(host) in originals else Remote(host), results
    )


class Simulation(Watch):
    """Runs the device's operations on the host, and counts the waits by the line of the library that caused them."""

    def __init__(self):
        super().__init__()
        self.waits = collections.Counter()

    def on_wait(self, operation):
        frames = [frame for frame in traceback.extract_stack() if "/torchlinear/" in frame.filename]
        self.waits[f"{frames[-1].filename}:{frames[-1].lineno}" if frames else str(operation)] += 1

    def run(self, operation, arguments, keywords):
        if operation.namespace != "torchlinear":
            return simulate(operation, arguments, keywords)
        with self:  # one of our own operators: its body must be watched too
            return operation._op_dk(torch.DispatchKey.CompositeExplicitAutograd, *arguments, **keywords)


@pytest.fixture(autouse=True)
def _literals_come_from_the_host(monkeypatch):
    """`torch.tensor` reaches a device without passing through the dispatch mode."""

    def literal(original, data, dtype=None, device=None, **options):
        tensor = original(data, dtype=dtype, **options)
        return tensor if device is None else tensor.to(device)

    for name in ("tensor", "as_tensor"):
        monkeypatch.setattr(torch, name, functools.partial(literal, getattr(torch, name)))


@pytest.fixture(autouse=True)
def _random_numbers_come_from_the_host(monkeypatch):
    """A device that is defined in Python can have no generator."""
    create = Randomness.__init__
    monkeypatch.setattr(Randomness, "__init__", lambda self, device, *rest: create(self, torch.device("cpu"), *rest))


@pytest.mark.parametrize(
    "options", [{}, {"l1": 0.01, "pairs": "all"}, {"kind": "memm"}], ids=["lbfgs", "owlqn", "memm"]
)
def test_a_feature_tagger_trains_on_the_device_with_few_waits(options):
    runs = []
    for iterations in (3, 8):
        with Simulation() as simulation:
            tagger = scenarios.train_tagger(DEVICE, iterations=iterations, **options)
        assert tagger.result.iterations == iterations
        runs.append(simulation.waits)
    assert (runs[1] - runs[0]).total() <= 6 * 5, str(runs[1] - runs[0])
    assert {"_embedding_bag_forward_only", "_embedding_bag"} & set(simulation.launches), "the sparse product was unseen"
    assert all(parameter.device == DEVICE for parameter in tagger.model.parameters())

    # Rounding can send L-BFGS along another path, so only the first step and the optimum must agree.
    on_host = scenarios.train_tagger("cpu", iterations=100, **options).result
    assert tagger.result.history[0]["objective"] == pytest.approx(on_host.history[0]["objective"], rel=1e-5)
    with Simulation():
        tagger = scenarios.train_tagger(DEVICE, iterations=100, **options)
        assert tagger.result.objective == pytest.approx(on_host.objective, rel=1e-4)
        assert tagger.predict(scenarios.SENTENCES) == scenarios.LABELS
        tagger.save("tagger.model")
    assert tl.load("tagger.model").predict(scenarios.SENTENCES) == scenarios.LABELS


def test_the_questions_that_wait_do_so_as_often_at_any_length():
    def waits(length):
        crf, scores, _, mask = scenarios.problem(3, "cpu", batch=2, length=length)
        with Simulation() as simulation:
            crf.to(DEVICE)
            padded = crf(scores.detach().to(DEVICE), mask.fill_(True).to(DEVICE))
            packed = crf(padded.scores, tl.Layout.from_lengths([length] * 2).to(DEVICE))
            simulation.waits.clear()
            padded.span_log_prob([tl.Span(0, 1, [2, 0])]), packed[1]
        return simulation.waits

    assert waits(4) == waits(9) and 0 < waits(4).total() <= 8


def test_a_large_column_is_rescaled_on_the_device():
    inputs, labels = tables.table(1, 1e7, 2e7)
    model, batches = (
        tl.LogLinear(3, encoder=torch.nn.Linear(3, 3)),
        [(torch.tensor(inputs).float(), torch.tensor(labels))],
    )
    with Simulation():
        result = tl.Trainer(l2=0.1, run_dir=None).fit(model.to(DEVICE), batches)
    assert result.objective == pytest.approx(tables.optimum(inputs, labels, 0, 0.1), rel=1e-3)


def test_mini_batches_wait_for_the_device_only_to_log():
    def train(steps, log_steps):
        model, batches = tagging([4] * 40)
        solver = tl.MiniBatch(functools.partial(torch.optim.SGD, lr=0.1, foreach=False), clip=1.0, accumulate=2)
        with Simulation() as simulation:
            model.to(DEVICE)
            tl.Trainer(solver, max_steps=steps, log_steps=log_steps, run_dir=None).fit(model, batches)
        # Sending a batch need not wait if it is in pinned memory, which this device cannot have.
        return collections.Counter(
            {line: count for line, count in simulation.waits.items() if "batches.py" not in line}
        )

    few = train(2, 100)
    assert train(7, 100) == few and 0 < (train(7, 3) - few).total() <= 2 * 2


def test_a_loss_that_is_not_finite_on_the_device_names_its_batch_before_a_checkpoint_is_spoilt():
    model, batches = tagging()
    batches[3][0][2, 0, 1] = torch.nan
    solver = tl.MiniBatch(functools.partial(torch.optim.SGD, lr=0.1, foreach=False), shuffle=False)
    with Simulation(), pytest.raises(ValueError, match=r"in batch 3 \(step 4\): the loss is nan"):
        tl.Trainer(solver, checkpoint_steps=2, run_dir="run").fit(model.to(DEVICE), batches)
    assert all(
        value.isfinite().all() for value in load_checkpoint(Path("run/checkpoint.safetensors"))["model"].values()
    )


class WithoutFloat64(Simulation):
    """Refuses float64 on the device, as Apple's GPUs do."""

    def run(self, operation, arguments, keywords):
        results = super().run(operation, arguments, keywords)
        assert not any(tensor.dtype == torch.float64 for tensor in tensors_in(results) if not tensor.is_cpu), operation
        return results


def test_counting_and_iterative_scaling_need_no_float64_on_the_device(monkeypatch):
    monkeypatch.setattr(rows, "WITHOUT_FLOAT64", {DEVICE.type})
    torch.manual_seed(0)
    labels, columns = torch.randint(2, (4, 5)), ["gaussian", "gaussian", "bernoulli"]
    table = torch.stack([torch.randn(4, 5) + labels, torch.zeros(4, 5), torch.randint(2, (4, 5))], -1)
    unusual = table + torch.tensor([0.0, 1.0, 0.0])  # in a column that never varied, this adds -1e9 to every label

    def answers(device):
        hmm, bayes = tl.HMM(2, columns).to(device), tl.NaiveBayes(2, columns).to(device)
        maxent = tl.LogLinear(2, encoder=torch.nn.Linear(3, 2, bias=False)).to(device)
        torch.nn.init.zeros_(maxent.encoder.weight)
        examples, asked, gold = (table.flatten(0, 1), labels.flatten()), unusual.to(device), labels.to(device)
        tl.Trainer(tl.Counting(), run_dir=None).fit(hmm, [(table, labels, None, torch.ones(4))])
        tl.Trainer(tl.Counting(), run_dir=None).fit(bayes, [examples])
        tl.Trainer(tl.GIS(), max_iter=3, run_dir=None).fit(maxent, [(examples[0].abs(), examples[1])])
        taggers = [tl.Tagger("hmm", order=order, device=device) for order in (1, 2)]
        found = [hmm(asked).marginals(), hmm.log_joint(asked, gold), bayes(asked[0]).probs, maxent(asked[0]).probs]
        found += [bayes.log_joint(asked[0], gold[0]), bayes.to_log_linear().decode(table[0].to(device))]
        for tagger in taggers:
            tagger.fit(scenarios.SENTENCES, scenarios.LABELS, trainer=tl.Trainer(run_dir=None))
            found.append(tagger.chain(scenarios.SENTENCES).marginals())
        return [values.detach().cpu().float() for values in found]

    with WithoutFloat64():
        actual = answers(DEVICE)
    torch.testing.assert_close(actual, answers("cpu"), rtol=1e-4, atol=1e-4)
