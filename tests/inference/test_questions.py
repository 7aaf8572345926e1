"""Log marginals, temperatures, many paths, straight-through samples, indexing and a table for each sequence."""

import math
import pickle
import re

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from torch.testing import assert_close

import torchlinear as tl
from tests.inference.test_chain import assert_same_with_gradients, chain_of, enumerated, legal, tracked
from tests.oracle import all_paths, cases, gradient, index_of, log_sum, random_case
from torchlinear.text.errors import InputError, Origin

LEGAL = cases(forbidden=(0.0, 0.15), scales=(1.0, 400.0)).filter(legal)
few = settings(max_examples=25)
NAMES = ["O", "B-X", "I-X"]


@pytest.mark.parametrize("backend", ["numba", "reference"])
@few
@given(LEGAL)
def test_log_marginals_equal_enumeration_where_marginals_underflow(backend, case):
    inputs, size = tracked(case), case.scores.shape[-1]
    expected = torch.full((len(case.scores), size), -math.inf).double()
    for rows, paths, log_probs in enumerated(case):
        for position, row in enumerate(rows):
            expected[row] = torch.stack([log_sum(log_probs[paths[:, position] == label]) for label in range(size)])
    with tl.use_backend(backend):
        assert_same_with_gradients(chain_of(case).log_marginals(), expected, inputs)


@few
@given(LEGAL)
def test_spans_of_label_sets_and_their_gradients_equal_enumeration_in_log_space(case):
    inputs, queries, expected = tracked(case), [], [case.scores.new_zeros(0)]
    for sequence, (rows, paths, log_probs) in enumerate(enumerated(case)):
        for first in range(len(rows)):
            sets = [{0, case.scores.shape[-1] - 1}, 0][: len(rows) - first]
            queries.append(tl.Span(sequence, int(rows[first] - case.offsets[sequence]), sets))
            hit = torch.isin(paths[:, first], torch.tensor([*sets[0]])) & (paths[:, first + 1 : first + 2] == 0).all(1)
            expected.append(log_sum(log_probs[hit])[None])
    assert_same_with_gradients(chain_of(case).span_log_prob(queries), torch.cat(expected), inputs)


@pytest.mark.parametrize("order", [1, 2])
def test_an_improbable_span_has_its_value_and_gradient_in_float32(order):
    scores = torch.tensor([[[0.0, 0.0], [0.0, -95.0], [0.0, 0.0]]], requires_grad=True)
    value = tl.CRF(2, order=order)(scores).span_log_prob([tl.Span(0, 1, torch.tensor([1]))])
    assert_close(value, torch.tensor([-95.0]))
    assert_close(gradient(value.sum(), [scores])[0][0, 1], torch.tensor([-1.0, 1.0]))


@few
@given(LEGAL)
def test_a_temperature_equals_enumeration_and_has_a_gradient(case):
    temperature = torch.tensor(1.7, dtype=torch.float64)
    inputs, log_z, entropies = [*tracked(case), temperature.requires_grad_()], [], []
    for rows in case.rows():
        totals = all_paths(case.scores[rows], case.transitions)[1]
        totals = totals[totals.isfinite()] / temperature
        log_z.append(totals.logsumexp(0))
        entropies.append(-(totals.softmax(0) * totals.log_softmax(0)).sum())
    chain = chain_of(case).tempered(temperature)
    assert_same_with_gradients(chain.log_partition(), torch.stack(log_z), inputs)
    assert_same_with_gradients(chain.entropy(), torch.stack(entropies), inputs)
    best = chain.viterbi()
    assert_close(chain.tempered(2).detach()[[0]].log_partition(), chain_of(case).tempered(3.4).log_partition()[:1])
    assert_close(chain.restrict(best).log_partition(), chain_of(case).score(best) / temperature)
    assert_close(chain.score(best), chain_of(case).score(best) / temperature)


@few
@given(LEGAL)
def test_many_paths_equal_enumeration(case):
    inputs, chain = tracked(case), chain_of(case)
    drawn = torch.randint(chain.num_labels, (3, len(case.scores)), generator=torch.Generator().manual_seed(0))
    expected = torch.stack(
        [log_probs[[index_of(paths, path[rows]) for path in drawn]] for rows, paths, log_probs in enumerated(case)]
    )
    assert_same_with_gradients(chain.log_prob(drawn), expected, inputs)
    assert_close(chain.score(drawn) - chain.log_partition()[:, None], expected)


def test_log_prob_takes_what_sample_and_topk_give():
    torch.manual_seed(0)
    chain = tl.Chain(torch.randn(2, 3, 2), torch.randn(3, 3), torch.tensor([[1, 1, 1], [0, 1, 0]]))
    paths, log_probs = chain.topk(4)
    assert log_probs[1, 2] == -math.inf
    assert_close(chain.log_prob(paths), log_probs)
    drawn = chain.sample(5)
    assert_close(chain.log_prob(drawn), torch.stack([chain.log_prob(path) for path in drawn.unbind(1)], 1))
    drawn[0, 3, 1] = -100
    with pytest.raises(ValueError, match="label -100 at sequence 0, position 1"):
        chain.log_prob(drawn)


@pytest.mark.parametrize("count", [None, 4])
def test_rsample_is_a_one_hot_sample_with_the_gradient_of_the_marginals(count):
    torch.manual_seed(0)
    scores, mix = torch.randn(2, 5, 3, requires_grad=True), torch.randn(3)
    chain = tl.CRF(3, constraints=tl.allowed_transitions(NAMES, "bio"))(
        scores, torch.tensor([[1] * 5, [1, 1, 0, 1, 0]])
    )
    drawn, labels = (draw(count, generator=torch.Generator().manual_seed(1)) for draw in (chain.rsample, chain.sample))
    assert drawn.equal((labels[..., None] == torch.arange(3)).float())
    expected = gradient((chain.marginals() @ mix).sum() * (count or 1), [scores])
    assert_close(gradient((drawn @ mix).sum(), [scores]), expected)


@pytest.mark.parametrize("index", [1, -1, slice(1, None), [2, 0, 2], torch.tensor([True, False, True]), slice(0)])
def test_indexing_picks_sequences(index):
    case = random_case(0, [4, 2, 3], 3, masked=True)
    padded = tl.Chain(case.scores.view(3, 3, 3), case.transitions, case.mask.view(3, 3))
    for chain in (chain_of(case), padded):
        assert_close(chain[index].entropy(), chain.entropy()[index].reshape(-1))
        assert [part.log_partition().item() for part in chain] == pytest.approx(chain.log_partition().tolist())
    assert padded[index].viterbi().equal(padded.viterbi()[index].reshape(-1, 3))


def test_detach_keeps_the_values_and_drops_the_gradient():
    chain = tl.CRF(3)(torch.randn(2, 4, 3, requires_grad=True))
    assert chain.detach().marginals().equal(chain.marginals()) and not chain.detach().marginals().requires_grad


@few
@given(cases(orders=(1,), forbidden=(0.0, 0.1)))
def test_a_table_for_each_sequence_equals_enumeration(case):
    noise = torch.randn(len(case.rows()), *case.transitions.shape, generator=torch.Generator().manual_seed(0))
    inputs = [case.scores.requires_grad_(), tables := (case.transitions + noise).requires_grad_()]
    expected = [log_sum(all_paths(case.scores[rows], table)[1]) for rows, table in zip(case.rows(), tables)]
    chain = tl.Chain.per_sequence(case.scores, tables, tl.Layout(case.offsets, case.length, case.mask))
    assert_same_with_gradients(chain.log_partition(), torch.stack(expected), inputs)


def questions(scores, table, temperature, mask):
    chain = tl.Chain(scores, torch.where(torch.eye(4).roll(2, 1) == 1, -math.inf, table), mask)
    first = table if table.dim() == 2 else table[0]
    answers = [
        chain.log_marginals().clamp(min=-50),
        chain.tempered(temperature).log_partition(),
        chain.log_prob(chain.topk(2)[0]),
        chain[1:].entropy() + chain[0].log_partition(),
        tl.Chain.per_sequence(scores, torch.stack([first, first.T]), mask).log_partition(),
    ]
    return torch.cat([answer.flatten() for answer in answers])


def some_inputs(order):
    torch.manual_seed(0)
    values = torch.randn(2, 3, 3), torch.randn((4,) * (order + 1)), torch.tensor(1.3)
    return *(value.double().requires_grad_() for value in values), torch.tensor([[1, 1, 1], [1, 0, 1]])


@pytest.mark.parametrize("order", [1, 2])
def test_the_questions_pass_gradcheck_twice(order):
    assert torch.autograd.gradcheck(questions, some_inputs(order), fast_mode=True)
    assert torch.autograd.gradgradcheck(questions, some_inputs(order), fast_mode=True)


@pytest.mark.parametrize("backend", ["eager", pytest.param("aot_eager", marks=pytest.mark.slow)])
def test_the_questions_compile_to_one_graph(backend):
    def step(scores, table, temperature, mask):
        chain = tl.Chain(scores, table, mask)
        return questions(scores, table, temperature, mask), chain.rsample(2), chain.detach().marginals()

    torch._dynamo.reset()
    inputs = some_inputs(1)
    actual, drawn, marginals = torch.compile(step, fullgraph=True, backend=backend)(*inputs)
    assert_same_with_gradients(actual, questions(*inputs), inputs[:3])
    assert drawn.sum(-1).equal(inputs[3][:, None].expand(2, 2, 3).double()) and not marginals.requires_grad


def test_log_marginals_under_torch_func():
    scores, table, _, mask = some_inputs(1)

    def value(scores, mask):
        return tl.Chain(scores[None], table.detach(), mask[None]).log_marginals()[0, 0, 1]

    expected = gradient(tl.Chain(scores, table, mask).log_marginals()[:, 0, 1].sum(), [scores])[0]
    assert_close(torch.vmap(torch.func.grad(value))(scores, mask), expected)


def test_softmax_answers_with_no_table_of_label_pairs():
    torch.manual_seed(0)
    scores, model = torch.randn(1, 2, 1_000_000), tl.Softmax(1_000_000)  # such a table would take 4 TB
    assert model.decode(scores).equal(scores.argmax(-1))
    assert model.loss(scores, scores.argmax(-1), max_margin=True) < 2
    assert_close(model(scores).marginals(), scores.softmax(-1))
    assert_close(model(scores).log_marginals(), scores.log_softmax(-1))
    assert_close(model(scores).log_partition(), scores.logsumexp(-1).sum(1))


def test_the_length_of_a_layout_becomes_a_python_integer():
    for length in (np.int64(3), torch.tensor(3)):
        assert type(tl.Layout(torch.tensor([0, 3]), length).length) is int


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s, t: tl.Chain(s, t).tempered(0), "above 0"),
        (lambda s, t: tl.Chain(s, t).tempered(torch.tensor(math.nan)), "above 0"),
        (lambda s, t: tl.Chain(s, t).tempered(torch.ones(2)), "one number"),
        (lambda s, t: tl.Chain(s, t)[0, 1], "only the sequences"),
        (lambda s, t: tl.Chain(s, t.expand(2, 4, 4)), "Chain.per_sequence"),
        (lambda s, t: tl.Chain.per_sequence(s, t.expand(3, 4, 4)), "must have shape [2, 4, 4]"),
        (lambda s, t: tl.Chain(s, t).log_prob(torch.zeros(3, 2, 4).long()), "must have shape [2, 2, 4]"),
        (lambda s, t: tl.Chain(s, t - math.inf).log_marginals(), "no legal path"),
        (lambda s, t: tl.Chain(s, t - math.inf).span_log_prob([tl.Span(0, 0, [0])]), "no legal path"),
        (lambda s, t: tl.Chain(s * math.nan, t).log_marginals(), "is nan"),
    ],
)
def test_bad_arguments_are_refused_by_name(call, message):
    with pytest.raises((ValueError, IndexError), match=re.escape(message)):
        call(torch.zeros(2, 4, 3), torch.zeros(4, 4))


def test_an_error_carries_its_place_as_fields():
    scores = torch.zeros(2, 4, 3)
    scores[1, 2] = math.nan
    for call, place in [(lambda: tl.CRF(3).decode(scores), (1, 2)), (lambda: tl.LogLinear(3)(scores[1]), (2, None))]:
        with pytest.raises(InputError) as caught:
            call()
        error = pickle.loads(pickle.dumps(caught.value))
        assert (error.example, error.token) == place and str(error) == str(caught.value)
        error.origin = Origin("train.txt", 7)
        assert str(error) == "train.txt, line 7: a score is nan; only finite and -inf are allowed"
