"""Compile a Triton kernel once for each variant, and launch it with little work on the host.

Calling a `triton.jit` function inspects every argument and compiles afresh when an integer becomes 1 or a multiple of
16, or a pointer loses its alignment. Here the annotations give the compiler the signature outright, so a variant
depends only on the first argument's dtype and on the `tl.constexpr` arguments: no length, batch size or address ever
recompiles. A pointer may be a tensor, or a plain address, which lets one allocation hold all working space.
"""

import functools
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.compiler import ASTSource

INTERPRETED: bool = triton.knobs.runtime.interpret
ABSENT = 0
"""The address of an optional argument that is not given."""

if TYPE_CHECKING:
    Flags: TypeAlias = tl.tensor
    Shorts: TypeAlias = tl.tensor
    Ints: TypeAlias = tl.tensor
    Longs: TypeAlias = tl.tensor
    Floats: TypeAlias = tl.tensor
    Doubles: TypeAlias = tl.tensor
else:
    Flags, Shorts, Ints, Longs = map(tl.pointer_type, (tl.int8, tl.int16, tl.int32, tl.int64))
    Floats, Doubles = map(tl.pointer_type, (tl.float32, tl.float64))

_DTYPES = {
    "int8": torch.bool,
    "int16": torch.int16,
    "int32": torch.int32,
    "int64": torch.int64,
    "fp32": torch.float32,
    "fp64": torch.float64,
}
_FIRST_ARGUMENTS = {torch.float16: "*fp16", torch.bfloat16: "*bf16", torch.float32: "*fp32"}
_REGISTERS = 65_536  # for one program, on every card that Triton supports

Pointer = Tensor | int
Launch = tuple[Callable[..., None], object, object]


def device_function(function: Callable[..., Any]) -> Any:
    """Mark a function that kernels call."""
    return triton.jit(function)


def workspace(like: Tensor, *sizes: int) -> list[Pointer]:
    """Allocate working space beside the float32 tensor `like`, in parts of so many 4-byte words.

    Returns the memory, which the caller must hold until its launches are made, and then a pointer to each part.
    """
    if INTERPRETED:  # it takes no addresses, and tests can then see one part overrun into another
        return [like, *(like.new_empty(size + size % 2) for size in sizes)]
    total, places = _places(sizes)
    memory = like.new_empty(total)
    address = memory.data_ptr()
    return [memory, *[ABSENT if place is None else address + place for place in places]]


@functools.lru_cache(maxsize=1024)
def _places(sizes: tuple[int, ...]) -> tuple[int, list[int | None]]:
    """The words in all, and the byte at which each part starts. Sizes are made even, so any part can hold float64."""
    starts = [0, *itertools.accumulate(size + size % 2 for size in sizes)]
    return starts[-1], [4 * start if size else None for start, size in zip(starts, sizes)]


class Kernel:
    """Decorator for a Triton kernel whose `tl.constexpr` arguments come last.

    The first argument is a tensor, annotated `tl.tensor` if its dtype varies. Any other has its type as its annotation.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = triton.jit(function)
        self.name, self._annotations = function.__name__, function.__annotations__
        self._launches: dict[tuple[object, ...], Launch] = {}

    def __call__(self, grid: tuple[int, int], *arguments: Any, constants: tuple[int, ...], warps: int) -> None:
        """Launch `grid` programs of `warps` warps on the current stream of the first argument's device."""
        first = arguments[0]
        if 0 in grid or first.is_meta:
            return
        if INTERPRETED:
            self.function[grid](*map(_as_tensor, arguments, self._annotations.values()), *constants)
            return
        device = first.get_device()
        key = device, first.dtype, constants, warps
        # Triton compiles for, loads onto and launches on the current device, wherever the tensors are.
        current = torch.cuda._exchange_device(device)
        try:
            if (launch := self._launches.get(key)) is None:
                binary = self.compile(first.dtype, constants, warps)
                launch = self._launches[key] = binary.run, binary.function, binary.packed_metadata
            run, function, metadata = launch
            stream = torch._C._cuda_getCurrentRawStream(device)
            run(*grid, 1, stream, function, metadata, None, None, None, *arguments, *constants)
        finally:
            if current != device:
                torch.cuda._maybe_exchange_device(current)

    def compile(self, dtype: torch.dtype, constants: tuple[int, ...], warps: int, target: Any = None) -> Any:
        """Compile a variant, for a `GPUTarget` or else the current device."""
        parameters = self.function.params
        names = [parameter.name for parameter in parameters if parameter.is_constexpr]
        signature = {parameter.name: parameter.annotation for parameter in parameters}
        signature[parameters[0].name] = _FIRST_ARGUMENTS[dtype]
        source = ASTSource(
            self.function, signature | dict.fromkeys(names, "constexpr"), dict(zip(names, constants, strict=True))
        )
        # Without `debug` Triton drops device asserts; with it, it would also check every integer sum for overflow.
        options = {"num_warps": warps, "debug": True, "sanitize_overflow": False, "enable_fp_fusion": True}
        # Left to itself the assembler spills a few values to stay under a round number of registers.
        options["maxnreg"] = min(255, _REGISTERS // (32 * warps))
        return triton.compile(source, target=target, options=options)


def _as_tensor(argument: Pointer, annotation: Any) -> Pointer:
    """The interpreter takes a pointer's type from its tensor."""
    if not isinstance(annotation, tl.pointer_type):
        return argument
    dtype = _DTYPES[annotation.element_ty.name]
    return argument.view(dtype) if isinstance(argument, Tensor) and argument.numel() else torch.empty(0, dtype=dtype)
