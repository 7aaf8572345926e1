"""Which kernels serve an input: Numba on the CPU, Triton on CUDA, and the reference for the rest."""

import contextlib
import functools
import importlib
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

_MODULES = {
    "reference": "torchlinear.kernels.reference",
    "numba": "torchlinear.kernels.cpu.chain",
    "triton": "torchlinear.kernels.cuda.chain",
}
forced: ContextVar[str | None] = ContextVar("torchlinear_backend", default=None)


@functools.cache
def _module(name: str) -> ModuleType:
    return importlib.import_module(_MODULES[name])


@functools.cache
def _has_triton() -> bool:
    """Whether the Triton kernels can be loaded. If not, say once why a GPU is slower than it could be."""
    if torch.version.hip is not None:  # ROCm devices also call themselves "cuda"
        cause = "its Triton kernels are made for NVIDIA cards, and this is a ROCm build of torch"
    else:
        try:
            _module("triton")
        except Exception as error:  # a broken install can raise anything
            cause = f"Triton cannot be imported ({type(error).__name__}: {error})"
        else:
            return True
    warnings.warn(
        f"torchlinear will use its plain-torch reference on this GPU, because {cause}. The results are right, but it "
        'is much slower. Under torchlinear.use_backend("reference") there is no warning.',
        RuntimeWarning,
        stacklevel=2,
    )
    return False


def backend_for(scores: Tensor, transitions: Tensor, function: str = "forward_backward") -> str:
    """Name the back end that serves packed `scores` [N,K] or [N,K+1,K] with this table of transitions."""
    name = "reference" if scores.dim() == 4 else forced.get()  # no other has scores that see two earlier labels
    if name is not None:
        return name
    if scores.is_cpu:
        return "numba" if _module("numba").supports(scores, transitions) else "reference"
    served = scores.is_cuda and _has_triton() and _module("triton").supports(scores, transitions, function)
    return "triton" if served else "reference"


def direct_route(scores: Tensor) -> ModuleType | None:
    """Return `cuda.direct`, if `scores` are where the Triton kernels serve."""
    name = forced.get()
    return _direct() if name == "triton" or (name is None and scores.is_cuda and _has_triton()) else None


@functools.cache
def _direct() -> ModuleType:
    return importlib.import_module("torchlinear.kernels.cuda.direct")


def numba_serves(tensor: Tensor) -> bool:
    """Whether work on `tensor` that is not a chain's, such as a sparse product, may go to the CPU's own kernels."""
    return tensor.is_cpu and forced.get() != "reference"


def own_kernel(function: str, scores: Tensor, transitions: Tensor) -> Any:
    """Return the kernel `function` of the back end that serves this input, or None if it has none."""
    return getattr(_module(backend_for(scores, transitions, function)), function, None)


def run(function: str, scores: Tensor, transitions: Tensor, *rest: Any) -> Any:
    """Call the kernel `function` of the back end that serves this input, or the reference's if it has none."""
    name = backend_for(scores, transitions, function)
    return _call(name if hasattr(_module(name), function) else "reference", function, scores, transitions, rest)


def run_fused(function: str, scores: Tensor, transitions: Tensor, *rest: Any) -> Any:
    """Call a kernel that a back end need not have, and return None if the one that serves this input has none."""
    name = backend_for(scores, transitions, function)
    return _call(name, function, scores, transitions, rest) if hasattr(_module(name), function) else None


def _call(name: str, function: str, scores: Tensor, transitions: Tensor, rest: tuple[Any, ...]) -> Any:
    if name == "numba" and not scores.is_cpu:
        raise ValueError(f"the numba back end needs tensors on the CPU, but the scores are on {scores.device}")
    if name != "triton" and scores.dtype != transitions.dtype:
        scores = scores.to(transitions.dtype)  # only the Triton kernels read half precision themselves
    arguments = [value.contiguous() if isinstance(value, Tensor) else value for value in rest]
    return getattr(_module(name), function)(scores.contiguous(), transitions.contiguous(), *arguments)


def as_in_forward(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Run a backward pass under `ctx.backend`, the back end that was forced in its forward pass, or None.

    On a GPU it runs on another thread, and anywhere it may run after the block of `use_backend` has ended.
    """

    @functools.wraps(backward)
    def run_backward(ctx: Any, *gradients: Tensor | None) -> Any:
        if torch.compiler.is_compiling():
            return backward(ctx, *gradients)
        token = forced.set(ctx.backend)
        try:
            return backward(ctx, *gradients)
        finally:
            forced.reset(token)

    return run_backward


def forced_now() -> str | None:
    """Return the back end that is forced, for a forward pass to keep. Compiled code chooses when it runs."""
    return None if torch.compiler.is_compiling() else forced.get()


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Force the back end "reference", "numba" (CPU tensors) or "triton" (CUDA tensors) in this block and thread.

    It also holds for the backward pass of what is computed in the block.
    """
    if name not in _MODULES:
        raise ValueError(f"the back end must be one of {', '.join(_MODULES)}, not {name!r}")
    token = forced.set(name)
    try:
        yield
    finally:
        forced.reset(token)
