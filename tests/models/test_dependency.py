import itertools
import math

import pytest
import torch

import torchlinear as tl
from tests.oracle import index_of

K = 3


def network(**options):
    torch.manual_seed(0)
    model = tl.DependencyNetwork(K, **options).double()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    return model


def enumerated(model, scores):
    """Every path [P,T] and the sum [P] of its tokens' log-probabilities given their neighbours."""
    left, right, both = model.transitions.left.weight, model.transitions.right.weight, model.transitions.both
    paths, totals = list(itertools.product(range(K), repeat=len(scores))), []
    for path in paths:
        logs = [
            ((row if row.dim() == 1 else row[a]) + left[a, :K] + right[:K, c] + both[a, :, c]).log_softmax(0)[b]
            for row, a, b, c in zip(scores, (K, *path), path, (*path[1:], K))
        ]
        totals.append(sum(logs))
    return torch.tensor(paths), torch.stack(totals)


@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.parametrize("length", [1, 2, 4])
def test_every_answer_equals_enumeration(length, paired):
    allowed = torch.tensor(tl.allowed_transitions(["O", "B-X", "I-X"], "bio"))
    model = network(constraints=allowed)
    scores = torch.randn(1, length, *[K + 1] * paired, K, dtype=torch.float64, requires_grad=True)
    paths, totals = enumerated(model, scores[0])
    padded = torch.nn.functional.pad(paths, (1, 1), value=K)
    legal = allowed[padded[:, :-1], padded[:, 1:]].all(1)
    paths, padded, totals = paths[legal], padded[legal], totals[legal]
    logs, chain, gold = totals.log_softmax(0), model(scores), paths[-1:]
    shares, one_hot = logs.exp(), torch.nn.functional.one_hot(padded).double()
    marginals = torch.einsum("p,ptk->tk", shares, one_hot[:, 1:-1, :K])
    pairs = torch.einsum("p,ptj,ptk->tjk", shares, one_hot[:, :-2], one_hot[:, 1:-1, :K])
    gold_score, log_norm = model.terms(scores, gold)
    pins = torch.tensor([[-100] * (length - 1) + [1]])
    other = tl.CRF(K).double()(scores)
    for found, expected in [
        (model.decode(scores)[0], paths[totals.argmax()]),
        (chain.topk(2)[1][0], logs.topk(2).values),
        (chain.score(gold)[0], totals[-1]),
        (chain.log_prob(gold)[0], logs[-1]),
        (chain.marginals()[0], marginals),
        (chain.log_marginals()[0].exp(), marginals),
        (chain.pairwise_marginals()[0], pairs),
        (chain.entropy()[0], -(shares * logs).sum()),
        (chain.kl(other)[0], (shares * (logs - other.log_prob(paths[None])[0])).sum()),
        (chain.restrict(pins).log_partition()[0], totals[paths[:, -1] == 1].logsumexp(0)),
        (chain.span_log_prob([tl.Span(0, length - 1, [1])])[0].exp(), marginals[-1, 1]),
        (chain.span_log_prob([tl.Span(0, 0, gold[0].tolist())])[0], logs[-1]),
        (model.loss(scores, gold), -totals[-1]),
        ((log_norm - gold_score)[0], -totals[-1]),
    ]:
        torch.testing.assert_close(found, expected)
    inputs = [scores, *model.parameters()]
    for found, expected in [(model.loss(scores, gold), -totals[-1]), (chain.log_prob(gold)[0], logs[-1])]:
        gradients = (torch.autograd.grad(value, inputs, retain_graph=True) for value in (found, expected))
        torch.testing.assert_close(*gradients)
    drawn = chain.sample(2000, generator=torch.Generator().manual_seed(0))[0]
    assert (drawn == paths[totals.argmax()]).all(1).double().mean().item() == pytest.approx(
        shares.max().item(), abs=0.04
    )
    assert index_of(paths, chain.posterior_decode()[0]) >= 0


def test_without_weights_for_the_next_label_it_is_a_memm():
    model, memm, scores = network(), tl.MEMM(K).double(), torch.randn(2, 5, K, dtype=torch.float64)
    with torch.no_grad():
        model.transitions.right.weight.zero_()
        model.transitions.both.zero_()
        memm.transitions.weight.copy_(model.transitions.left.weight)
    torch.testing.assert_close(model(scores).marginals(), memm(scores).marginals())
    labels = memm.decode(scores)
    for options in ({}, {"token_weights": labels + 0.5}, {"costs": torch.ones(K)}):
        torch.testing.assert_close(model.loss(scores, labels, **options), memm.loss(scores, labels, **options))


def test_the_tagger_explains_each_token_by_its_two_neighbours():
    data = [(["a", "b", "c"], ["X", "Y", "Z"]), (["a", "c"], ["Z", "Z"])]
    tagger = tl.Tagger("bidirectional", features="word").fit(data, trainer=tl.Trainer(run_dir=None, max_iter=10))
    names = [
        [term.feature for term in token.contributions if "->" in term.feature]
        for token in tagger.explain(["a", "b", "c"])
    ]
    assert names == [["<start> -> X -> Y"], ["X -> Y -> Z"], ["Y -> Z -> <stop>"]]


def test_bad_input_is_refused():
    model, scores = network(), torch.zeros(1, 2, K)
    with pytest.raises(ValueError, match="at most 80 labels"):
        tl.DependencyNetwork(81)
    with pytest.raises(ValueError, match="no soft or partial labels"):
        model.loss(scores, torch.ones(1, 2, K, dtype=torch.bool))
    with pytest.raises(ValueError, match="label 3 at sequence 0, position 1"):
        model.loss(scores, torch.tensor([[0, 3]]))
    with pytest.raises(ValueError, match="a score at sequence 0, position 1 is nan"):
        model.decode(scores.index_fill(1, torch.tensor(1), math.nan))
    with pytest.raises(ValueError, match="leave out order"):
        tl.Tagger("bidirectional", order=1).fit([["a"]], [["X"]])


def test_the_terms_of_a_label_that_lost_sum_to_its_log_odds():
    data = [(["a", "b"], ["X", "Y"])] * 2 + [(["a", "c"], ["Y", "Y"])]
    tagger = tl.Tagger("bidirectional", features="word").fit(data, trainer=tl.Trainer(run_dir=None, max_iter=5))
    assert tagger.tag(["a", "b"]) == ["X", "Y"]
    explained = tagger.explain(["a", "b"], why_not={0: "Y"})
    lost, won = tagger.log_probability([["a", "b"]] * 2, [[token.label for token in explained], ["X", "Y"]])
    total = sum(term.value * term.weight for token in explained for term in token.contributions)
    assert total == pytest.approx(lost - won, abs=1e-5) and total < 0
