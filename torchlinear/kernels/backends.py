"""Which kernels serve an input: Numba on the CPU, Triton on CUDA, and the reference for the rest."""

import contextlib
import functools
import importlib.util
from collections.abc import Iterator
from contextvars import ContextVar
from types import ModuleType
from typing import Any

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
    return importlib.util.find_spec("triton") is not None


def backend_for(scores: Tensor, transitions: Tensor) -> str:
    """Name the back end that serves packed `scores` [N,K] or [N,K+1,K] with this table of transitions."""
    name = forced.get()
    if name is not None:
        return name
    name = "numba" if scores.is_cpu else "triton" if scores.is_cuda and _has_triton() else "reference"
    return name if _module(name).supports(scores, transitions) else "reference"


def numba_serves(tensor: Tensor) -> bool:
    """Whether work on `tensor` that is not a chain's, such as a sparse product, may go to the CPU's own kernels."""
    return tensor.is_cpu and forced.get() != "reference"


def own_kernel(function: str, scores: Tensor, transitions: Tensor) -> Any:
    """Return the kernel `function` of the back end that serves this input, or None if it has none."""
    return getattr(_module(backend_for(scores, transitions)), function, None)


def run(function: str, scores: Tensor, transitions: Tensor, *rest: Any) -> Any:
    """Call the kernel `function` of the back end that serves this input, or the reference's if it has none."""
    name = backend_for(scores, transitions)
    if name == "numba" and not scores.is_cpu:
        raise ValueError(f"the numba back end needs tensors on the CPU, but the scores are on {scores.device}")
    kernel = getattr(_module(name), function, None)
    if scores.dtype != transitions.dtype and (name != "triton" or kernel is None):
        scores = scores.to(transitions.dtype)  # only the Triton kernels read half precision themselves
    arguments = [value.contiguous() if isinstance(value, Tensor) else value for value in rest]
    return (kernel or getattr(_module("reference"), function))(
        scores.contiguous(), transitions.contiguous(), *arguments
    )


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Force the back end "reference", "numba" (CPU tensors) or "triton" (CUDA tensors) in this block and thread."""
    if name not in _MODULES:
        raise ValueError(f"the back end must be one of {', '.join(_MODULES)}, not {name!r}")
    token = forced.set(name)
    try:
        yield
    finally:
        forced.reset(token)
