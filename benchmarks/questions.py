"""Each model and question against a simpler one on the same tensors, and the layer's rows without AVX-512."""

import math
import time
from unittest import mock

import torch
from torch.nn import functional

import torchlinear as tl
from benchmarks import layer
from benchmarks.corpora import _load
from benchmarks.layer import DECODE, LOSS, Problem, Size
from benchmarks.measuring import Figure, duration, medians

SIZES = [size for size in layer.TARGETS if size.batch > 1]
# The most that the CRF's loss should take, in times `cross_entropy`, by the number of labels.
BESIDE_SOFTMAX = {9: 1.3, 17: 1.3, 45: 2}


def _ratio(what, call, baseline, seconds, limit):
    call(), baseline()
    ours, theirs = medians([call, baseline], seconds)
    value = f"{ours / theirs:.2f}x its time ({duration(ours)} against {duration(theirs)})"
    return Figure("questions", what, value, f"within {limit:g}x" if limit else "", not limit or ours <= limit * theirs)


def _speedup(what, ours, theirs, target):
    value = f"{theirs / ours:.1f}x as fast ({duration(ours)} against {duration(theirs)})"
    return Figure("questions", what, value, f"{target:g}x as fast", theirs >= target * ours)


def _models(size, seconds):
    problem = Problem(size)
    crf, scores, labels, mask, backward = problem.crf, problem.scores, problem.labels, problem.mask, problem.backward
    memm, softmax, padded = tl.MEMM(size.labels), tl.Softmax(size.labels), labels.masked_fill(~mask, -100)
    memm.transitions.weight.data.copy_(crf.transitions.weight)
    # A third of the tokens have no label.
    allowed = functional.one_hot(labels, size.labels).bool() | (torch.rand(*size[:2], 1) < 1 / 3)
    constant = scores.detach()
    with torch.no_grad():
        chain = tl.Chain(constant, crf.transitions().clone(), mask)

    def cross_entropy():
        backward(functional.cross_entropy(scores.flatten(0, 1), padded.flatten()))

    def loss_of(model, targets=labels):
        return lambda: backward(model.loss(scores, targets, mask))

    for name, call, baseline, limit in [
        ("CRF loss against `cross_entropy`", loss_of(crf), cross_entropy, BESIDE_SOFTMAX.get(size.labels)),
        ("MEMM loss against the CRF's", loss_of(memm), loss_of(crf), 1),
        ("MEMM decode against the CRF's", lambda: memm.decode(constant, mask), problem.ours(DECODE), 2),
        ("`Softmax` loss against `cross_entropy`", loss_of(softmax), cross_entropy, 1.3),
        ("`sample` against `marginals`", chain.sample, chain.marginals, 2),
        ("entropy against the loss", lambda: backward(crf(scores, mask).entropy().sum()), loss_of(crf), 5),
        ("partial labels against the loss", loss_of(crf, allowed), loss_of(crf), 2.5),
    ]:
        yield _ratio(size.work(name), call, baseline, seconds, limit)


def _forbidden(name, legal, size, seconds, target):
    problem = Problem(size)
    scores, mask, constant = problem.scores, problem.mask, problem.scores.detach()
    constrained = tl.CRF(size.labels, constraints=legal)
    constrained.transitions.weight.data.copy_(problem.crf.transitions.weight)
    labels = constrained.decode(torch.randn(size), mask)
    for task, call in {
        LOSS: lambda crf: problem.backward(crf.loss(scores, labels, mask)),
        "marginals": torch.no_grad()(lambda crf: crf(constant, mask).marginals()),
        DECODE: lambda crf: crf.decode(constant, mask),
    }.items():
        calls = [lambda crf=crf, call=call: call(crf) for crf in (constrained, problem.crf)]
        medians(calls, 0, rounds=1)
        yield _speedup(size.work(f"{name}, against no constraints: {task}"), *medians(calls, seconds), target)


def questions(quick):
    seconds = 0.02 if quick else 0.6
    for size in [Size(2, 5, 9)] if quick else SIZES:
        yield from _models(size, seconds)
    batch, length, types, states = (2, 5, 2, 9) if quick else (32, 128, 66, 295)
    names = ["O", *(f"{prefix}-{number}" for number in range(types) for prefix in "BIES")]
    yield from _forbidden(
        "BIOES", tl.allowed_transitions(names, "bioes"), Size(batch, length, len(names)), seconds, 2.5
    )
    # As with nested names, a state may follow one that leaves open what it continues.
    leaves, continues = torch.randint(20, (2, states + 1))
    # A random pattern is the hardest kind: no two states have the same neighbours.
    patterns = {
        "5% legal in blocks": leaves[:, None] == continues,
        "a random 5% legal": torch.rand(states + 1, states + 1) < 0.05,
    }
    for name, legal in patterns.items():
        legal[0, 0] = legal[-1, 0] = legal[0, -1] = True
        yield from _forbidden(name, legal, Size(batch, length, states), seconds, 6)


def second_order_crf(quick):
    """Training with the kernel that is chosen, against the one that takes a sentence at a time."""
    from torchlinear.kernels.cpu import planning

    sentences, labels = _load("ud-english-ewt", "train", quick, label_column="xpos")

    def processor_seconds(iterations):
        started, trainer = time.process_time(), tl.Trainer(run_dir=None, progress=False, max_iter=iterations)
        tl.Tagger("crf", order=2).fit(sentences, labels, trainer=trainer)
        return time.process_time() - started

    def per_iteration():
        processor_seconds(1)
        return abs(processor_seconds(4) - processor_seconds(1)) / 3

    ours = per_iteration()
    with mock.patch.object(planning, "_OVERHEAD", math.inf):
        theirs = per_iteration()
    what = "second-order CRF on EWT XPOS, processor time of an early iteration, against one sentence at a time"
    yield _speedup(what, ours, theirs, 3)


def avx2(quick):
    """The layer against pytorch-crf, with the code of a processor that has only AVX2. `groups` sets that up."""
    for size in list(layer.TARGETS)[: 1 if quick else None]:
        problem = Problem(size)
        for task in LOSS, DECODE:
            ours, theirs = problem.compare(task, problem.pytorch_crf(task), 0.02 if quick else 0.6)
            value = f"{theirs / ours:.0f}x as fast ({duration(ours)} against {duration(theirs)})"
            yield Figure("avx2", size.work(task), value)
