"""The kernels in Triton's interpreter. test_isolated.py runs this file in a process of its own."""

import dataclasses
import math
import os

import pytest
import torch
import triton
from triton.runtime import interpreter

from tests.kernels.cuda.checks import Scanned, TritonLaws
from tests.kernels.laws import Laws
from tests.oracle import random_case
from torchlinear.kernels.cuda import chain, launch

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy remarks on log(0) and inf - inf
builder = interpreter.interpreter_builder


@pytest.fixture(autouse=True)
def _strict_interpreter(monkeypatch):
    """Turn device asserts on, poison fresh buffers, and refuse any access outside a kernel's own arguments."""
    assert launch.INTERPRETED
    monkeypatch.setattr(builder, "options", dataclasses.replace(builder.options, debug=True, sanitize_overflow=False))
    bounds, prepared = [], {}

    def bounded(access, mask_position):
        def checked(pointers, *rest):
            used = pointers.data[rest[mask_position].data.astype(bool)]
            if used.size:
                low, high = used.min(), used.max()
                assert any(start <= low and high < end for start, end in bounds), "access outside a buffer"
            return access(pointers, *rest)

        return checked

    def call(kernel, grid, *arguments, original=launch.Kernel.__call__, **options):
        tensors = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
        bounds[:] = [(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes) for tensor in tensors]
        prepared.clear()
        original(kernel, grid, *arguments, **options)

    def prepare(function, original=interpreter._patch_lang):
        # Most of the interpreter's time goes on patching the language again for each call. Once a launch will do.
        key = "tl" in function.__globals__
        if key not in prepared:
            prepared[key] = original(function)
        return prepared[key]

    def splat(shape, scalar, original=builder.create_splat):
        # The interpreter gives the result of a comparison the type of its operands, and would spread it as that.
        is_flag = scalar.data.dtype == bool
        return original(shape, interpreter.TensorHandle(scalar.data, triton.language.int1) if is_flag else scalar)

    def poisoned(original):
        def allocate(*arguments, **options):
            fresh = original(*arguments, **options)
            return fresh.fill_(math.nan if fresh.is_floating_point() else 30_000)

        return allocate

    monkeypatch.setattr(builder, "create_masked_load", bounded(builder.create_masked_load, 0))
    monkeypatch.setattr(builder, "create_masked_store", bounded(builder.create_masked_store, 1))
    monkeypatch.setattr(builder, "create_splat", splat)
    monkeypatch.setattr(interpreter, "_patch_lang", prepare)
    monkeypatch.setattr(launch.Kernel, "__call__", call)
    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned(torch.Tensor.new_empty))
    monkeypatch.setattr(torch, "empty_like", poisoned(torch.empty_like))
    monkeypatch.setattr(chain, "_DRAWS", 4096)  # the interpreter takes as long for many lanes as for one


THOROUGH = bool(os.environ.get("TORCHLINEAR_THOROUGH"))


class TestScanned(Scanned):
    examples = 20 if THOROUGH else 3
    long_length = 400 if THOROUGH else 50
    # No chunk plays a part in these.
    test_topk_equals_enumeration = test_the_local_loss_equals_a_softmax_at_each_token = None
    test_local_scores_give_each_path_its_log_probability = test_the_loss_of_a_sure_path_is_tiny_and_not_negative = None


class TestInterpreted(TritonLaws):
    examples = 40 if THOROUGH else 6
    long_length = 2000 if THOROUGH else 100
    widths = (*Laws.widths, 512) if THOROUGH else (1, 17, 130)

    @pytest.mark.parametrize("paired", [False, True])
    @pytest.mark.parametrize("label", [-1, 3, 2**32, -(2**62)])
    def test_a_bad_label_asserts_and_is_never_an_index(self, label, paired, monkeypatch):
        case = random_case(0, [3, 2], 3, paired=paired)
        case.labels[1] = label
        with pytest.raises(interpreter.InterpreterError, match="label is out of range"):
            self.sweep(case, torch.float32, True)
        monkeypatch.setattr(builder, "options", dataclasses.replace(builder.options, debug=False))
        assert self.sweep(case, torch.float32, True)[0].isnan().tolist() == [True, False]

    def test_a_planted_overrun_is_caught(self):
        case = random_case(0, [3], 3)
        case.offsets[1] = 400
        with pytest.raises(interpreter.InterpreterError, match="outside a buffer"):
            self.viterbi(case, torch.float32)
