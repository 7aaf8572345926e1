import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adagrad, Adam, AdamW, SparseAdam, lr_scheduler

import torchlinear as tl
from tests.training.problems import classification, flat, objective_of, quiet, tagging


def decay(optimizer, steps):
    return lr_scheduler.LinearLR(optimizer, 1, 0, steps)


def test_it_equals_the_loop_that_a_user_would_write():
    model, batches = tagging()
    by_hand = copy.deepcopy(model)
    optimizer = AdamW(by_hand.parameters(), lr=0.1)
    scheduler = lr_scheduler.StepLR(optimizer, 4, 0.5)
    losses = []
    for batch in batches * 3:
        optimizer.zero_grad()
        losses.append(by_hand.loss(*batch))
        losses[-1].backward()
        nn.utils.clip_grad_norm_(by_hand.parameters(), 0.5)
        optimizer.step()
        scheduler.step()

    optimizer = AdamW(model.parameters(), lr=0.1)
    solver = tl.MiniBatch(optimizer, scheduler=lr_scheduler.StepLR(optimizer, 4, 0.5), clip=0.5, shuffle=False)
    result = quiet(solver, max_iter=3).fit(model, batches)
    torch.testing.assert_close(flat(model), flat(by_hand), atol=1e-5, rtol=1e-4)
    assert result.objective == pytest.approx(4 * sum(losses[-5:]).item(), rel=1e-5)


@pytest.mark.parametrize("optimizer", [partial(SGD, lr=1.0), partial(Adam, lr=0.05), partial(Adagrad, lr=0.7)])
@pytest.mark.parametrize("l1", [0, 4])
def test_uneven_batches_reach_the_full_batch_optimum_and_its_zeros(optimizer, l1):
    exact, batches = classification(batch_size=[50, 5, 40, 25])
    model = copy.deepcopy(exact)
    optimum = quiet(l1=l1, l2=2).fit(exact, batches).objective
    result = quiet(tl.MiniBatch(optimizer, scheduler=decay), l1=l1, l2=2, max_iter=80).fit(model, batches)
    assert result.objective == pytest.approx(optimum, rel=1e-3)
    assert not model.encoder.weight[exact.encoder.weight == 0].any()
    # A weight that only just passes the threshold builds up pressure slowly, and may still be at zero.
    assert model.encoder.weight[exact.encoder.weight.abs() > 0.05].all()
    assert (model.encoder.weight == 0).any() == (l1 > 0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_runs_the_encoder_in_half_precision_and_still_learns(dtype):
    model, batches = classification()
    start, seen = objective_of(model, batches), set()
    model.encoder.register_forward_hook(lambda module, inputs, output: seen.add(output.dtype))
    result = quiet(tl.MiniBatch(partial(Adam, lr=0.1), autocast=dtype), l1=1, max_iter=5).fit(model, batches)
    assert dtype in seen and result.objective < 0.7 * start


def test_sparse_gradients_are_clipped_and_used():
    model = tl.LogLinear(3, encoder=nn.Embedding(3, 3, sparse=True))
    quiet(tl.MiniBatch(partial(SparseAdam, lr=0.5), clip=0.1), max_iter=20).fit(model, [(torch.arange(3),) * 2])
    assert model.decode(torch.arange(3)).equal(torch.arange(3))


def test_a_plateau_scheduler_follows_the_objective():
    model, batches = classification()
    optimizer = SGD(model.parameters(), lr=0.1)
    scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.9)
    result = quiet(tl.MiniBatch(optimizer, scheduler=scheduler), max_iter=4).fit(model, batches)
    assert [row["learning_rate"] for row in result.history] == [0.1, 0.1, 0.05, 0.025]


def test_an_optimiser_of_another_model_is_refused():
    model, batches = classification()
    with pytest.raises(ValueError, match="not the model's"):
        quiet(tl.MiniBatch(Adam(nn.Linear(2, 2).parameters()))).fit(model, batches)
    with pytest.raises(TypeError, match=r"MiniBatch\(optimizer\)"):
        tl.Trainer(Adam(model.parameters()))
