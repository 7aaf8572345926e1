"""Compare each function of the Triton back end with its definition on a tiny input, the first time a device needs it.

Masks, labels, weights, reductions and sizes are run-time arguments of the kernels, so the binaries checked here are
the very ones that later calls launch.
"""

import collections
import math
import threading
import warnings
from collections.abc import Callable, Hashable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

from torchlinear.kernels import backends, local, ops, partial, reference, rows
from torchlinear.kernels.cuda import plan

_TOLERANCE = 1e-3
_LENGTH = object()  # stands for the length among a call's arguments

_lock = threading.Lock()
_passed: set[Hashable] = set()
_wrong: set[int] = set()  # devices on which a kernel gave a wrong answer
_warned: set[int] = set()
_calls_since_error: collections.Counter[Hashable] = collections.Counter()


class WrongAnswerError(Exception):
    """A kernel ran, and disagrees with its definition."""


def passes(backend: ModuleType, function: str, scores: Tensor, variant: Hashable) -> bool:
    """Whether `function` can be trusted on the device of `scores`, with the `variant` of the kernels that they need.

    A wrong answer rules the device out for the rest of the process. An error may pass, as that of torch's sync-debug
    mode does, so the check is made again at the 2nd call, the 4th, the 8th and so on. A device warns once.
    """
    device = scores.get_device()
    key = function, device, variant, scores.dtype
    if device in _wrong:
        return False
    if key in _passed or _must_wait(scores):
        return True
    with _lock:
        _calls_since_error[key] += 1
        if key not in _passed and _calls_since_error[key].bit_count() == 1:
            try:
                compare(backend, function, scores)
            except torch.OutOfMemoryError:
                del _calls_since_error[key]
                raise
            except Exception as error:  # a compiler, a driver or a missing C toolchain can each raise anything
                _report(device, error)
            else:
                _passed.add(key)
    return key in _passed


def has_passed(function: str, scores: Tensor, variant: Hashable) -> bool:
    """Like `passes`, but it makes no check. Kernels that are forced need none."""
    device = scores.get_device()
    checked = (function, device, variant, scores.dtype) in _passed and device not in _wrong
    return checked or backends.forced.get() == "triton"


def _report(device: int, error: Exception) -> None:
    if isinstance(error, WrongAnswerError):
        _wrong.add(device)
    if device not in _warned:
        _warned.add(device)
        period = "from now on" if device in _wrong else "until they pass"
        warnings.warn(
            f"torchlinear's Triton kernels failed their check on GPU {device}, so the plain-torch reference will serve "
            f"{period}. Its results are right, but it is much slower. {type(error).__name__}: {error}",
            RuntimeWarning,
            stacklevel=3,
        )


def _must_wait(scores: Tensor) -> bool:
    """The check reads values back, so tracing, `torch.func` and graph capture leave it for a later call."""
    if isinstance(scores, FakeTensor) or torch._C._are_functorch_transforms_active():
        return True
    if not scores.is_cuda:
        return False
    with torch.cuda.device(scores.device):
        return torch.cuda.is_current_stream_capturing()


def compare(backend: ModuleType, function: str, like: Tensor) -> None:
    """Raise if `function` differs from its definition on scores with the device, dtype and row shape of `like`."""

    def move(value: object, dtype: torch.dtype = torch.float32) -> object:
        if not isinstance(value, Tensor):
            return value
        return value.to(like.device, dtype if value.is_floating_point() else value.dtype)

    # The second batch is one sequence that is said to be long, which brings in the scan.
    for offsets, length in ((0, 9, 9, 10, 14), 9), ((0, 40), plan.SCAN_LENGTH):
        with torch.inference_mode(False), torch.device("cpu"), backends.use_backend("reference"):
            calls = _calls(function, torch.tensor(offsets), like)
        for arguments, expected in calls:
            rest = [length if value is _LENGTH else move(value) for value in arguments[1:]]
            first = move(arguments[0], torch.float32 if function == "scale_gradients" else like.dtype)
            actual = getattr(backend, function)(first, *rest)
            actual, expected = _comparable(function, arguments, actual, expected)
            try:
                torch.testing.assert_close(
                    actual, expected, atol=_TOLERANCE, rtol=_TOLERANCE, check_device=False, check_dtype=False
                )
            except AssertionError as error:
                raise WrongAnswerError(f"{function} disagrees with the reference. {error}") from None


def _comparable(function: str, arguments: tuple[Any, ...], actual: Any, expected: Any) -> tuple[Any, Any]:
    """Take out of two results what may rightly differ."""
    if function == "messages":  # a row may lack any constant, and the entry of the start has no use
        return actual[:, :-1].softmax(1), expected[:, :-1].softmax(1)
    if function == "sample":  # a number that lies on a threshold may draw another path, but hardly twice
        return (actual.cpu() != expected).any(1).sum() <= 1, torch.ones((), dtype=torch.bool, device="cpu")
    if function == "topk":  # paths that tie may come in any order
        inputs = arguments[0], arguments[1], arguments[2], arguments[3]
        terms = (rows.path_terms(*inputs, paths.cpu().T.clamp(min=0)) for paths, _ in (actual, expected))
        totals = [rows.sum_by_sequence(each, arguments[2]) for each in terms]
        return (totals[0], actual[1]), (totals[1], expected[1])
    return actual, expected


def _calls(function: str, offsets: Tensor, like: Tensor) -> list[tuple[tuple[object, ...], Any]]:
    """Return the arguments of some calls, each with the right result, worked out on the CPU in float64."""
    generator = torch.Generator().manual_seed(0)  # our own, so that the caller's random numbers are not disturbed
    num_rows, size, batch = int(offsets[-1]), like.shape[-1], len(offsets) - 1

    def draw(*shape: int) -> Tensor:
        # Eighths are exact in every dtype and so are their sums: near ties cannot be settled in two ways.
        return torch.randint(-24, 25, shape, generator=generator, dtype=torch.float64) / 8

    def call(*arguments: object, definition: Callable[..., Any] | None = None) -> tuple[tuple[object, ...], Any]:
        exact = [num_rows if value is _LENGTH else value for value in arguments]
        return arguments, (definition or getattr(reference, function))(*exact)

    scores, transitions = draw(num_rows, *like.shape[1:]), draw(size + 1, size + 1)
    if function in ("log_matmul", "log_matmul_backward"):
        table = transitions[:, :-1].contiguous()
        more = () if function == "log_matmul" else (reference.log_matmul(scores, table), draw(num_rows, size + 1))
        return [call(scores, table, *more)]
    directions, weights = (draw(*scores.shape), draw(batch, size + 1, size + 1)), draw(batch).abs() + 1
    if function == "scale_gradients":
        by_row, by_table = ops.scaled(*directions, offsets, weights)
        return [((*directions, offsets, weights, like.dtype), (by_row.to(like.dtype), by_table))]

    mask = torch.arange(num_rows) % 13 != 0
    scores[~mask] = math.nan
    labels = torch.randint(max(1, size - 1), (num_rows,), generator=generator)
    allowed = (draw(num_rows, size) > 0).scatter(1, labels[:, None], True)
    labels[3] = -100
    if size > 1:
        transitions[0, size - 1] = -math.inf
    chain = scores, transitions, offsets, mask
    match function:
        case "forward_backward":
            return [
                call(*chain, labels, weights, _LENGTH, "token_mean", True),
                call(*chain, None, None, _LENGTH, "none", True),
            ]
        case "local_loss":
            return [call(*chain, labels, weights, _LENGTH, "mean", True, definition=_with_gradients(local.local_loss))]
        case "partial_loss":
            return [
                call(*chain, allowed, weights, _LENGTH, "sum", True, definition=_with_gradients(partial.partial_loss))
            ]
        case "local_scores":
            arguments, expected = call(*chain, _LENGTH, definition=local.local_scores)
            return [(arguments, expected.index_put((~mask,), expected.new_zeros(())))]
        case "topk":
            return [call(*chain, _LENGTH, 3)]
        case "sample":
            return [call(*chain, _LENGTH, (draw(3, num_rows) + 3.06) / 6.2)]
        case "hessian_product":
            return [call(*chain, _LENGTH, *directions)]
        case "messages":
            return [call(*chain, _LENGTH, backwards) for backwards in (False, True)]
        case "messages_backward":
            outer = torch.nn.functional.pad(draw(num_rows, size), (0, 1))
            return [
                call(*chain, _LENGTH, way, reference.messages(*chain, num_rows, way), outer) for way in (False, True)
            ]
    return [call(*chain, _LENGTH)]


def _with_gradients(definition: Callable[..., Tensor]) -> Callable[..., tuple[Tensor, ...]]:
    def kernel(scores: Tensor, transitions: Tensor, *rest: object) -> tuple[Tensor, ...]:
        inputs = scores.clone().requires_grad_(), transitions.clone().requires_grad_()
        with torch.enable_grad():
            value = definition(*inputs, *rest[:-1])
        return value.detach(), *torch.autograd.grad(value, inputs)

    return kernel
