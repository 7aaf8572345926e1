"""Label smoothing, soft targets, weights and margins: against enumeration, and against torch's own losses."""

import math
import re

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import torchlinear as tl
from tests.oracle import all_paths, gradient, index_of

ALLOWED = tl.allowed_transitions(["O", "B-X", "I-X"], "bio")
LABELS = torch.tensor([[1, 2, 0, 1], [0, -100, 1, -100], [-100] * 4])
LIVE = LABELS != -100
CLASSES = torch.tensor([0.5, 2.0, 1.25]).double()
TOKENS = torch.tensor([[1.0, 0.0, 3.0, 0.5], [2.0, math.nan, 1.0, 7.0], [1.0] * 4]).double()
SOFT = torch.randn(3, 4, 3, generator=torch.Generator().manual_seed(0)).double().softmax(-1) * LIVE[..., None]
SOFT[0, 0] = torch.tensor([0.0, 0.75, 0.25])
COSTS = torch.tensor([[0, 1.0, 2.0], [0.5, 0, 3.0], [1.5, 0.25, 0]]).double()
LOSSES = {
    "smoothing": (LABELS, {"label_smoothing": 0.2}),
    "weights": (LABELS, {"class_weights": CLASSES, "token_weights": TOKENS}),
    "smoothing and weights": (LABELS, {"label_smoothing": 0.2, "class_weights": CLASSES, "token_weights": TOKENS}),
    "soft": (SOFT, {}),
    "soft, smoothing and weights": (SOFT, {"label_smoothing": 0.1, "class_weights": CLASSES}),
}
KINDS = [tl.CRF, tl.MEMM, tl.Softmax, tl.LogLinear]
HINGE = LABELS, {"max_margin": True, "costs": COSTS}
models = pytest.mark.parametrize(
    ("kind", "order", "paired"), [(tl.CRF, 1, False), (tl.CRF, 1, True), (tl.CRF, 2, False), (tl.MEMM, 2, False)]
)


def build(kind, order, paired):
    torch.manual_seed(0)
    model = kind(3, order=order, constraints=ALLOWED).double()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    scores = torch.randn((3, 4, 4, 3) if paired else (3, 4, 3)).double()
    scores[~LIVE] = math.nan
    return model, scores.requires_grad_()


def legal_paths(model, scores, sequence):
    chain = model(scores, LIVE)
    paths, totals = all_paths(chain.scores.unflatten(0, (3, 4))[sequence, LIVE[sequence]], chain.transitions)
    return paths[totals.isfinite()], totals[totals.isfinite()]


def by_enumeration(model, scores, sequence, targets, label_smoothing=0, class_weights=None, token_weights=None):
    paths, totals = legal_paths(model, scores, sequence)
    targets = targets[sequence, LIVE[sequence]]
    targets = targets if targets.is_floating_point() else functional.one_hot(targets, 3).double()
    shares = ((1 - label_smoothing) * targets + label_smoothing / 3)[torch.arange(len(targets)), paths].prod(1)
    same_prefix = (paths[:, None] == paths).cumprod(2).double()  # [P,P,T]
    terms = -functional.pad(torch.einsum("pqt,q->pt", same_prefix, totals.softmax(0)).log(), (1, 0)).diff()
    terms = terms if class_weights is None else terms * class_weights[paths]
    terms = terms if token_weights is None else terms * token_weights[sequence, LIVE[sequence]]
    return shares / shares.sum() @ terms.sum(1)


@models
@pytest.mark.parametrize("name", LOSSES)
def test_losses_and_gradients_equal_enumeration(kind, order, paired, name):
    (model, scores), (targets, options) = build(kind, order, paired), LOSSES[name]
    actual = model.loss(scores, targets, reduction="none", **options)
    expected = torch.stack([by_enumeration(model, scores, sequence, targets, **options) for sequence in (0, 1)])
    assert_close(actual, functional.pad(expected, (0, 1)))
    inputs = [scores, *model.parameters()]
    assert_close(gradient(actual.sum(), inputs), gradient(expected.sum(), inputs))


@pytest.mark.parametrize(("order", "paired"), [(1, False), (1, True), (2, False)])
def test_the_max_margin_loss_equals_enumeration(order, paired):
    (model, scores), expected = build(tl.CRF, order, paired), 0
    for sequence in (0, 1):
        (paths, totals), gold = legal_paths(model, scores, sequence), LABELS[sequence, LIVE[sequence]]
        expected += (totals + COSTS[gold, paths].sum(1)).max() - totals[index_of(paths, gold)]
    actual, inputs = model.loss(scores, LABELS, reduction="sum", **HINGE[1]), [scores, *model.parameters()]
    assert expected > 0
    assert_close((actual, gradient(actual, inputs)), (expected, gradient(expected, inputs)))


def test_the_max_margin_loss_of_a_memm_is_that_of_each_step():
    model, scores = build(tl.MEMM, 1, False)
    logits = scores[0] + model.transitions()[[3, 1, 2, 0], :3]
    expected = (logits + COSTS[LABELS[0]]).amax(1) - logits[torch.arange(4), LABELS[0]]
    assert_close(model.loss(scores, LABELS, reduction="none", **HINGE[1])[0], expected.sum())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize(("smoothing", "classes"), [(0.0, CLASSES), (0.15, None), (0.15, CLASSES)])
def test_with_no_transitions_they_are_cross_entropy(kind, soft, smoothing, classes):
    scores, targets = torch.randn(3, 4, 3).double().requires_grad_(), SOFT if soft else LABELS
    inputs = (scores.flatten(0, 1), targets.flatten(0, 1)) if kind is tl.LogLinear else (scores, targets)
    for ours, theirs in [("sum", "sum"), ("mean" if kind is tl.LogLinear else "token_mean", "mean")]:
        actual = kind(3).loss(*inputs, reduction=ours, label_smoothing=smoothing, class_weights=classes)
        expected = functional.cross_entropy(
            scores[LIVE], targets[LIVE], classes, reduction=theirs, label_smoothing=smoothing
        )
        assert_close((actual, gradient(actual, [scores])), (expected, gradient(expected, [scores])))


@pytest.mark.parametrize("kind", [tl.CRF, tl.MEMM, tl.Softmax])
def test_with_no_transitions_token_weights_and_margins_are_torchs(kind):
    scores, model = torch.randn(3, 4, 3).double(), kind(3)
    expected = functional.cross_entropy(scores[LIVE], LABELS[LIVE], reduction="none") @ TOKENS[LIVE]
    assert_close(
        model.loss(scores, LABELS, token_weights=TOKENS, reduction="token_mean"), expected / TOKENS[LIVE].sum()
    )
    two, labels = scores[..., :2], LABELS.clamp(max=1)  # with two labels, torch's sum over rivals is their maximum
    expected = 2 * functional.multi_margin_loss(two[LIVE], labels[LIVE])
    assert_close(kind(2).loss(two, labels, max_margin=True, reduction="token_mean"), expected)
    assert_close(tl.LogLinear(2).loss(two[LIVE], labels[LIVE], max_margin=True), expected)


def test_smoothing_gives_nothing_to_a_label_that_is_no_candidate():
    scores, mask = torch.tensor([[0.5, math.nan, -1.0]]), torch.tensor([[1, 0, 1]])
    expected = functional.cross_entropy(scores[:, ::2], torch.tensor([[0.8, 0.1]]) / 0.9)
    assert_close(tl.LogLinear(3).loss(scores, torch.tensor([0]), mask, label_smoothing=0.3), expected)


def every_loss(model, scores, teacher):
    cases = [*LOSSES.values(), HINGE, (teacher.softmax(-1), {"class_weights": CLASSES}), (teacher.softmax(-1), {})]
    if isinstance(model, tl.LogLinear):
        cases = [(targets[0], options) for targets, options in cases if "token_weights" not in options]
        return torch.stack([model.loss(scores[0], targets, **options) for targets, options in cases])
    return torch.stack([model.loss(scores, targets, LIVE, **options) for targets, options in cases])


def model_and_inputs(kind):
    model = build(kind, 1, False)[0] if kind in (tl.CRF, tl.MEMM) else kind(3)
    return model, [torch.randn(3, 4, 3).double().requires_grad_() for _ in range(2)]


@pytest.mark.parametrize("kind", KINDS)
def test_every_loss_passes_gradcheck(kind):
    model, inputs = model_and_inputs(kind)
    assert torch.autograd.gradcheck(lambda *some: every_loss(model, *some), inputs, fast_mode=True)


@pytest.mark.parametrize(
    ("kind", "backend"),
    [(tl.CRF, "eager"), *(pytest.param(kind, "aot_eager", marks=pytest.mark.slow) for kind in KINDS)],
)
def test_every_loss_compiles_to_one_graph(kind, backend):
    model, inputs = model_and_inputs(kind)
    torch._dynamo.reset()
    compiled = torch.compile(every_loss, fullgraph=True, backend=backend)
    actual, expected = compiled(model, *inputs), every_loss(model, *inputs)
    assert_close((actual, gradient(actual.sum(), inputs)), (expected, gradient(expected.sum(), inputs)))


@pytest.mark.parametrize("kind", [tl.CRF, tl.MEMM])
@pytest.mark.parametrize("options", [{"label_smoothing": 0.1}, {"class_weights": CLASSES}, {"max_margin": True}])
def test_illegal_gold_labels_and_bad_scores_are_named_under_every_option(kind, options):
    model, scores = kind(3, constraints=ALLOWED), torch.zeros(1, 2, 3)
    with pytest.raises(ValueError, match="position 1: label 2 cannot follow label 0"):
        model.loss(scores, torch.tensor([[0, 2]]), **options)
    with pytest.raises(ValueError, match="label 3 at sequence 0, position 1"):
        model.loss(scores, torch.tensor([[0, 3]]), **options)
    scores[0, 1, 1] = math.nan
    with pytest.raises(ValueError, match="position 1 is nan"):
        model.loss(scores, torch.tensor([[0, 0]]), **options)


@pytest.mark.parametrize(
    ("targets", "options", "message"),
    [
        (LABELS, {"label_smoothing": 1.5}, "from 0 to 1"),
        (LABELS, {"class_weights": torch.ones(4)}, "class_weights must have shape [3]"),
        (LABELS, {"token_weights": -TOKENS}, "token_weights[0, 0] is -1"),
        (LABELS, {"max_margin": 2.0}, "True or False"),
        (LABELS, {"max_margin": True, "label_smoothing": 0.1}, "cannot go with label_smoothing"),
        (LABELS, {"max_margin": True, "class_weights": CLASSES}, "use costs or weights"),
        (SOFT * 3, {}, "those at [0, 0] sum to 3"),
        (SOFT, {"costs": COSTS}, "cannot go with soft targets"),
        (SOFT > 0, {"label_smoothing": 0.1}, "label_smoothing cannot go with partial labels"),
        (torch.eye(3)[2].expand(3, 4, 3), {}, "no legal path"),
    ],
)
def test_bad_options_are_refused_by_name(targets, options, message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        tl.CRF(3, constraints=ALLOWED).loss(torch.zeros(3, 4, 3), targets, **options)
