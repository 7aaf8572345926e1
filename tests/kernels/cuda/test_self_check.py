"""The check on first use, with the definitions standing in for kernels that work and for kernels that do not."""

import collections
import functools
import types
import warnings
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

from tests.kernels.cuda.checks import FUNCTIONS
from tests.kernels.test_reference import DEFINITIONS
from torchlinear.kernels import backends, lattice, local, ops, reference
from torchlinear.kernels.cuda import chain, self_check

SCORES = torch.empty(0, 3)
KERNELS = [*FUNCTIONS, "log_matmul", "log_matmul_backward"]


def stand_in(name):
    if name == "scale_gradients":
        return lambda *arguments: ops.scaled(*arguments[:-1])
    if name == "local_scores":
        return lambda *arguments: lattice.where_live(arguments[3], local.local_scores(*arguments), 0)
    function = getattr(DEFINITIONS, name, None) or getattr(reference, name)
    # The reference would take every step of a length that is overstated.
    return lambda *arguments: function(*(min(value, 40) if type(value) is int else value for value in arguments))


@pytest.fixture
def backend(monkeypatch):
    for name, fresh in ("_passed", set), ("_wrong", set), ("_warned", set), ("_calls_since_error", collections.Counter):
        monkeypatch.setattr(self_check, name, fresh())
    return types.SimpleNamespace(**{name: mock.Mock(wraps=stand_in(name)) for name in KERNELS})


def passes(backend, variant="a", function="viterbi", scores=SCORES):
    return self_check.passes(backend, function, scores, variant)


def test_each_variant_is_checked_once_and_the_random_state_is_kept(backend):
    state = torch.get_rng_state()
    assert all(passes(backend, variant) for variant in "aaba")
    assert backend.viterbi.call_count == 2 * 2 and not backend.topk.called and torch.get_rng_state().equal(state)


@pytest.mark.parametrize("name", KERNELS)
def test_a_wrong_answer_warns_once_and_rules_out_the_device(backend, name):
    right = getattr(backend, name)
    assert passes(backend, "sound", name)

    def faulty(*arguments):
        results = right(*arguments)
        return results * 2 if isinstance(results, torch.Tensor) else (*results[:-1], results[-1] * 2)

    setattr(backend, name, faulty)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert not any(passes(backend, variant, name) for variant in ("a", "a", "sound"))
    assert len(caught) == 1 and "reference will serve from now on" in str(caught[0].message)


def test_only_kernels_that_have_passed_are_open_to_the_direct_route(backend):
    assert not self_check.has_passed("viterbi", SCORES, "a")
    assert passes(backend) and self_check.has_passed("viterbi", SCORES, "a")
    assert not self_check.has_passed("viterbi", SCORES.half(), "a") and not self_check.has_passed("topk", SCORES, "a")
    self_check._wrong.add(SCORES.get_device())
    assert not self_check.has_passed("viterbi", SCORES, "a")


def test_a_kernel_that_only_another_back_end_has_is_not_checked(monkeypatch):
    monkeypatch.setattr(self_check, "passes", mock.Mock(return_value=True))
    inputs = torch.empty(5, 3, device="meta"), torch.empty(4, 4, device="meta")
    assert [chain.supports(*inputs, name) for name in ("entropy", "viterbi")] == [False, True]
    assert self_check.passes.call_count == 1


def test_after_an_error_the_check_is_tried_again_ever_more_rarely(backend):
    backend.viterbi.side_effect = RuntimeError("called a synchronizing CUDA operation")
    with pytest.warns(RuntimeWarning, match="until they pass.*synchronizing") as caught:
        assert not any(passes(backend) for _ in range(15))
    assert len(caught) == 1 and backend.viterbi.call_count == 4
    backend.viterbi.side_effect = None
    assert passes(backend) and passes(backend)


def test_the_check_is_put_off_during_graph_capture(backend):
    on_card = mock.Mock(is_cuda=True, device=SCORES.device)
    with mock.patch.multiple(torch.cuda, device=mock.MagicMock(), is_current_stream_capturing=lambda: True):
        assert passes(backend, scores=on_card) and not backend.viterbi.called
    assert passes(backend) and backend.viterbi.called


def test_the_check_is_put_off_under_vmap(backend):
    assert torch.vmap(lambda row: row + passes(backend))(torch.zeros(1)) == 1
    assert not backend.viterbi.called


@pytest.mark.parametrize("name", ["viterbi", "topk", "partial_loss"])
def test_the_callers_modes_do_not_upset_the_check(backend, name):
    right = getattr(backend, name)

    def on_the_cpu(*arguments):
        with torch.device("cpu"), torch.inference_mode(False):
            return right(*(value.clone() if isinstance(value, torch.Tensor) else value for value in arguments))

    setattr(backend, name, on_the_cpu)
    with torch.device("meta"), torch.inference_mode(), torch.autocast("cpu"):
        assert passes(backend, function=name)


def test_running_out_of_memory_is_no_verdict_on_the_kernels(backend):
    backend.viterbi.side_effect = [torch.OutOfMemoryError(), mock.DEFAULT, mock.DEFAULT]
    with pytest.raises(torch.OutOfMemoryError):
        passes(backend)
    assert passes(backend)


@pytest.mark.parametrize(
    ("error", "hip", "cause"),
    [
        (ModuleNotFoundError("No module named 'triton'"), None, "No module named 'triton'"),
        (OSError("libtriton.so: undefined symbol"), None, "undefined symbol"),
        (None, "6.2", "ROCm"),
    ],
)
def test_a_gpu_without_triton_warns_once_and_gets_the_reference(error, hip, cause, monkeypatch):
    monkeypatch.setattr(backends, "_has_triton", functools.cache(backends._has_triton.__wrapped__))
    monkeypatch.setattr(backends, "_module", mock.Mock(side_effect=error))
    monkeypatch.setattr(torch.version, "hip", hip)
    on_card = mock.Mock(is_cpu=False, is_cuda=True)
    with pytest.warns(RuntimeWarning, match=cause) as caught:
        assert [backends.backend_for(on_card, on_card) for _ in range(3)] == ["reference"] * 3
    assert len(caught) == 1
