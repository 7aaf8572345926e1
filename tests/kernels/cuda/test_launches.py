"""The device path through the public calls, on meta tensors: no waits, no stray tensors, and few launches."""

import functools
import itertools

import pytest
import torch

pytest.importorskip("triton")

import torchlinear as tl
from benchmarks import gpu_counts
from tests.kernels.cuda.scenarios import QUESTIONS, on_meta
from tests.kernels.cuda.watch import watching

K = 5


def batch(length, dtype=torch.float32, mask=torch.bool, paired=False, num_labels=K):
    shape = (3, length, num_labels + 1, num_labels) if paired else (3, length, num_labels)
    scores = torch.empty(shape, dtype=dtype, device="meta", requires_grad=True)
    labels = torch.empty(3, length, dtype=torch.long, device="meta")
    return scores, labels, None if mask is None else torch.empty_like(labels, dtype=mask)


def count(model, scores, labels, mask, **options):
    """Return the launches of loss + backward, and those of decoding."""
    model.zero_grad()
    with tl.use_backend("triton"):
        with watching() as training:
            loss = model.loss(scores, labels, mask, **options)
            loss.backward(torch.ones_like(loss))
        with watching() as decoding:
            model.decode(scores, mask)
    assert scores.grad.dtype == scores.dtype and model.transitions.weight.grad is not None
    return training, decoding


@pytest.mark.parametrize("reduction", ["mean", "token_mean", "sum", "none"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_crf_takes_at_most_12_and_4_launches(dtype, reduction):
    masks, weightings = [None, torch.bool, torch.long], [None, torch.empty(3, device="meta")]
    for dressed, mask, weights in itertools.product([False, True], masks, weightings):
        model = on_meta(constrained=dressed, dtype=dtype if dressed or mask == torch.bool else torch.float32)
        short, long = (count(model, *batch(T, dtype, mask), reduction=reduction, weights=weights) for T in (1, 1000))
        assert short == long
        assert len(long[0]) <= 12 and len(long[1]) <= 4, long
        assert "sweep_chunks" in long[0] and "decode_chunks" in long[1]


@pytest.mark.parametrize(("num_labels", "paired"), [(K, True), (256, False)])
def test_paired_scores_and_many_labels_add_a_conversion_and_a_transpose(num_labels, paired):
    model = on_meta(dtype=torch.bfloat16, num_labels=num_labels)
    training, decoding = count(model, *batch(64, torch.bfloat16, torch.long, paired, num_labels))
    assert len(training) <= 12 + 2 and len(decoding) <= 4 + 1


def test_a_packed_batch_keeps_to_the_budget():
    scores, labels, _ = batch(4, torch.float16)
    layout = tl.Layout.from_lengths([5, 0, 7]).to("meta")
    training, decoding = count(on_meta(), scores.detach().flatten(0, 1).requires_grad_(), labels.flatten(), layout)
    assert len(training) <= 12 and len(decoding) <= 4


@pytest.mark.parametrize(
    ("length", "mask", "paired"), [(2, torch.long, False), (900, torch.long, True), (100_000, torch.bool, False)]
)
def test_a_memm_takes_at_most_16_and_8_launches(length, mask, paired):
    training, decoding = count(on_meta(tl.MEMM), *batch(length, torch.bfloat16, mask, paired))
    assert len(training) <= 16 and len(decoding) <= 8, (training, decoding)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"scores": torch.empty(3, 4, K + 1, device="meta")}, ValueError, "scores must have shape"),
        ({"scores": torch.empty(3, 4, K, device="meta").long()}, TypeError, "floating-point"),
        ({"mask": torch.empty(4, 3, device="meta")}, ValueError, "mask must have shape"),
        ({"mask": torch.empty(3, 4)}, ValueError, "mask must be on meta"),
        ({"mask": [4, 4, 4]}, TypeError, "mask must be a tensor"),
        ({"labels": torch.empty(3, 5, device="meta").long()}, ValueError, "labels must have shape"),
        ({"labels": torch.zeros(3, 4).long()}, ValueError, "labels must be on meta"),
        ({"labels": torch.empty(3, 4, device="meta")}, TypeError, "labels must be integers"),
        ({"reduction": "average"}, ValueError, "reduction must be one of"),
        ({"model": tl.CRF(K)}, ValueError, "the model must be on meta"),
    ],
)
def test_bad_input_is_refused_on_the_direct_route_as_on_any_other(change, error, message):
    usual = dict(zip(("scores", "labels", "mask"), batch(4)), model=on_meta(), reduction="mean")
    scores, labels, mask, model, reduction = (usual | change).values()
    with tl.use_backend("triton"):
        with pytest.raises(error, match=message):
            model.loss(scores, labels, mask, reduction=reduction)
        if not change.keys() & {"labels", "reduction"}:
            with pytest.raises(error, match=message):
                model.decode(scores, mask)


@pytest.mark.parametrize("way", ["hook", "global hook", "subclass", "attribute", "encoder"])
def test_the_direct_route_skips_nothing_that_a_user_added(way, request):
    model, calls = on_meta(), []

    def forward(self, *inputs):
        calls.append(self)
        return tl.CRF.forward(self, *inputs)

    if way == "hook":
        model.register_forward_hook(lambda module, *_: calls.append(module))
    elif way == "global hook":
        hook = torch.nn.modules.module.register_module_forward_hook(lambda module, *_: calls.append(module))
        request.addfinalizer(hook.remove)
    elif way == "subclass":
        model.__class__ = type("Mine", (tl.CRF,), {"forward": forward})
    elif way == "attribute":
        model.forward = functools.partial(forward, model)
    else:
        model.encoder = torch.nn.Identity()
        model.encoder.register_forward_hook(lambda *_: calls.append(model))
    count(model, *batch(4))
    assert calls.count(model) == 2


def _summed(value):
    value.sum().backward()


def _soft(labels):
    return torch.empty(*labels.shape, K, device="meta")


MORE_QUESTIONS = {
    "log Z": lambda model, scores, labels, mask: _summed(model(scores, mask).restrict(labels).log_partition()),
    "log_prob": lambda model, scores, labels, mask: _summed(model(scores, mask).log_prob(labels)),
    "many paths": lambda model, scores, labels, mask: _summed(model(scores, mask).log_prob(labels[:, None])),
    "pairs": lambda model, scores, labels, mask: _summed(model(scores, mask).pairwise_marginals().square()),
    "posterior": lambda model, scores, labels, mask: model(scores, mask).posterior_decode(),
    "rsample": lambda model, scores, labels, mask: _summed(model(scores, mask).rsample(2).square()),
    "tempered": lambda model, scores, labels, mask: _summed(model(scores, mask).tempered(2.0)[1:].entropy()),
    "own tables": lambda model, scores, labels, mask: _summed(
        tl.Chain.per_sequence(scores, model.transitions().expand(3, -1, -1), mask).log_prob(labels)
    ),
    "smoothing": lambda model, scores, labels, mask: _summed(model.loss(scores, labels, mask, label_smoothing=0.1)),
    "margin": lambda model, scores, labels, mask: _summed(model.loss(scores, labels, mask, max_margin=True)),
    "weighted": lambda model, scores, labels, mask: _summed(model.loss(scores, labels, mask, token_weights=1.0 * mask)),
    "soft": lambda model, scores, labels, mask: _summed(
        model.loss(scores, _soft(labels), mask, class_weights=torch.empty(K, device="meta"))
    ),
}


def launches_of(ask, model, *inputs):
    model.zero_grad()
    with tl.use_backend("triton"), watching() as launches:
        ask(model, *inputs)
    return launches


@pytest.mark.parametrize("kind", [tl.CRF, tl.MEMM])
@pytest.mark.parametrize("question", QUESTIONS | MORE_QUESTIONS)
def test_no_question_waits_or_launches_more_for_a_longer_sequence(question, kind):
    ask = (QUESTIONS | MORE_QUESTIONS)[question]
    short, long = (launches_of(ask, on_meta(kind), *batch(length, torch.bfloat16)) for length in (3, 100_000))
    scan = ("list_sequences", "cross_chunks", "trace_chunks")  # which a long sequence adds to each sweep
    assert [name for name in long if name not in scan] == [name for name in short if name not in scan]
    assert len(long) - len(short) <= long.count("sweep_chunks") + 3 * long.count("decode_chunks")


@pytest.mark.parametrize("question", ["loss", "decode", "entropy", "top 5", "5 samples"])
def test_a_semi_markov_crf_neither_waits_nor_launches_more(question):
    def launches(length):
        scores, labels, mask = batch(length)
        segments = scores.detach()[:, :, None].repeat(1, 1, 3, 1).requires_grad_()
        return launches_of(QUESTIONS[question], on_meta(tl.SemiCRF, False, max_length=3), segments, labels, mask)

    assert launches(4) == launches(900)


@pytest.mark.parametrize(("num_labels", "paired"), [(9, False), (128, False), (17, True), (64, True)])
def test_no_program_takes_over_2000_steps_on_a_sequence_of_100_000(num_labels, paired):
    assert all(gpu_counts.longest_program(work, num_labels, 100_000, paired) <= 2000 for work in ("loss", "decode"))
    assert gpu_counts.longest_program("5 samples", num_labels, 100_000, paired) == 100_000


@pytest.mark.heavy
@pytest.mark.parametrize(("order", "paired", "num_labels"), [(1, False, 9), (2, True, 64)])
def test_without_triton_a_loss_takes_at_most_17_operations_a_step(order, paired, num_labels):
    assert 5 < gpu_counts.reference_operations("loss", order, paired, num_labels) <= 17


@pytest.mark.parametrize("kind", [tl.CRF, tl.MEMM])
@pytest.mark.parametrize(
    ("backend", "order", "dtype", "paired"),
    [
        ("reference", 2, torch.float32, True),
        ("reference", 1, torch.float64, False),
    ],
)
def test_no_inference_waits_for_the_device(kind, backend, order, dtype, paired):
    model = on_meta(kind, order=order)
    scores, labels, mask = batch(2, dtype, paired=paired)
    with tl.use_backend(backend), watching() as launches:
        chain = model(scores, mask)
        results = model.loss(scores, labels, mask), chain.log_prob(labels), chain.marginals(), chain.entropy()
        sum(result.sum() for result in (*results, chain.restrict(labels).log_partition())).backward()
        paths = chain.viterbi(), chain.posterior_decode(), chain.sample(), chain.topk(2)[0]
    assert launches and all(tensor.is_meta for tensor in (*results, *paths, scores.grad))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda scores: scores.sum().item(), "host sync"),
        (lambda scores: scores[scores > 0], "host sync"),
        (lambda scores: scores.cpu(), "host sync"),
        (lambda scores: torch.ones(2).to(scores.device), "host sync"),
        (lambda scores: scores @ torch.ones(K, K), "mixes devices"),
    ],
)
def test_a_planted_fault_is_caught(fault, message):
    model = on_meta()
    model.register_forward_pre_hook(lambda module, inputs: fault(inputs[0]) and None)
    with pytest.raises(AssertionError, match=message):
        count(model, *batch(4))


@pytest.mark.parametrize(
    ("shape", "dtype", "device", "message"),
    [
        ((4, 4, 4), torch.float32, "meta", "first-order"),
        ((4, 4), torch.float64, "meta", "not torch.float64"),
        ((514, 514), torch.float32, "meta", "1 to 512 labels"),
        ((4, 4), torch.float32, "cpu", "CUDA device"),
    ],
)
def test_forcing_triton_on_what_it_cannot_serve_is_refused(shape, dtype, device, message):
    chain = tl.Chain(torch.zeros(1, 2, shape[0] - 1, device=device), torch.zeros(shape, dtype=dtype, device=device))
    for call in (chain.log_partition, chain.viterbi):
        with tl.use_backend("triton"), pytest.raises(ValueError, match=message):
            call()
