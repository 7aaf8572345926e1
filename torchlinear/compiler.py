"""How Python functions become machine code: `jit` for kernels, `helper` for the functions that kernels call.

Kernels are cached on disk, in the first writable place of `$NUMBA_CACHE_DIR`, the package's `__pycache__` and the
user's cache folder. Read-only places before that one are read too. With no place, each process compiles for itself.
A process says once that it is compiling.
"""

import contextlib
import functools
import gc
import hashlib
import logging
import os
import pickle
import re
import sys
import tempfile
import types
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import llvmlite.binding as llvm
import numba
import numpy as np
from numba.core import cgutils
from numba.core.caching import NullCache
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler, CompileResult
from numba.core.runtime import rtsys
from numba.core.serialize import dumps
from numba.extending import intrinsic
from numba.misc.appdirs import user_cache_dir
from numpy.typing import NDArray

Function = TypeVar("Function", bound=Callable[..., Any])

# Division by zero follows IEEE instead of raising. The default keeps infinities, NaN and the order of additions.
_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
# Kernels have no closures, comprehensions or array expressions, and looking for them takes a twentieth of the time.
_IDLE_PASSES = ("inline_closure_likes", "nopython_rewrites")
# Numba compiles a callee again for each integer type, and its own for each literal, so callers cast with this.
integer: Callable[[Any], int] = np.int64  # type: ignore[assignment]
# Why compiled code could not be saved. Only `torchlinear compile` treats that as an error.
failed_saves: list[str] = []


def jit(function: Function) -> Function:
    """Compile `function` on its first call with each set of argument types. It runs without the GIL."""
    return _cached(function, _OPTIONS)


def jit_reordering(function: Function) -> Function:
    """Like `jit`, but additions may be regrouped and fused, so that sums vectorise. Infinities and NaN still hold."""
    return _cached(function, {**_OPTIONS, "fastmath": {"reassoc", "contract", "nsz"}})


def jit_unexpanded(function: Function) -> Function:
    """Like `jit`, but loops are neither unrolled nor vectorised, so it compiles sooner. Most kernels use `lanes`."""
    return _cached(function, {**_OPTIONS, "pipeline_class": _UnexpandedCompiler})


def helper(function: Function) -> Function:
    """Compile a function that only kernels call, and inline it there. It may not allocate arrays or return one.

    In exchange its array arguments are not reference-counted, which would cost two atomic operations each.
    """
    return _helper(function, forceinline=True, _nrt=False)


def allocating_helper(function: Function) -> Function:
    """Compile a function that only kernels call, and that allocates arrays or returns some."""
    return _helper(function)


def _empty(_: Any, shape: Any, dtype: Any) -> Any:
    several = isinstance(shape, numba.types.BaseTuple)
    kinds = list(shape) if several else [shape]
    result = numba.types.Array(dtype.dtype, len(kinds), "C")

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        given = cgutils.unpack_tuple(builder, values[0]) if several else [values[0]]
        sizes = [context.cast(builder, size, kind, numba.types.intp) for size, kind in zip(given, kinds)]
        number_type = context.get_data_type(result.dtype)
        strides = [context.get_constant(numba.types.intp, context.get_abi_sizeof(number_type))]
        for size in reversed(sizes):
            strides.insert(0, builder.mul(strides[0], size))
        memory = context.nrt.meminfo_alloc_aligned(builder, strides[0], 64)
        array = context.make_array(result)(context, builder)
        data = builder.bitcast(context.nrt.meminfo_data(builder, memory), number_type.as_pointer())
        context.populate_array(array, data=data, shape=sizes, strides=strides[1:], itemsize=strides[-1], meminfo=memory)
        return array._getvalue()

    return result(shape, dtype), emit


# `np.empty(shape, dtype)` for kernels, where Numba would compile that again for each kind of call. The array starts
# on a cache line. No size may be negative.
empty: Callable[..., NDArray[Any]] = intrinsic(_empty)


def _helper(function: Function, **options: bool) -> Function:
    callee = numba.njit(function, **_OPTIONS, **options, no_cpython_wrapper=True, pipeline_class=_HelperCompiler)
    compile_for = callee.get_call_template
    # One variant serves all constants, such as the 0 that a counter starts from.
    callee.get_call_template = lambda kinds, named: compile_for(tuple(map(numba.types.unliteral, kinds)), named)
    return cast(Function, callee)


def _cached(function: Function, options: dict[str, Any]) -> Function:
    if numba.config.DISABLE_JIT:
        raise RuntimeError("torchlinear's CPU kernels cannot run as plain Python: unset NUMBA_DISABLE_JIT")
    kernel = numba.njit(function, **{"pipeline_class": _KernelCompiler, **options})
    # A zipped or frozen program has no source by which to tell that cached code is out of date.
    if os.path.isfile(function.__code__.co_filename):
        kernel._cache = _KernelCache(function)
    return cast(Function, kernel)


class _HelperLibrary(JITCodeLibrary):  # type: ignore[misc]
    """Keeps a helper as LLVM's source. Numba would optimise it and make machine code, and again in each caller."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        return 0

    @property
    def codegen(self) -> Any:
        return types.SimpleNamespace(set_env=lambda *_: None)


class _KernelLibrary(JITCodeLibrary):  # type: ignore[misc]
    """Optimises a kernel and its helpers in one round, where Numba would take three."""

    _optimize_functions = _HelperLibrary._optimize_functions

    def _optimize_final_module(self) -> None:
        builder = llvm.create_pass_builder(self._codegen._tm, llvm.create_pipeline_tuning_options(speed_level=3))
        passes = builder.getModulePassManager()
        passes.add_refprune_pass()
        passes.run(self._final_module, builder)


class _UnexpandedLibrary(_KernelLibrary):
    def add_ir_module(self, module: Any) -> None:
        for function in module.functions:
            if not function.is_declaration:
                function.attributes.add("optsize")
        super().add_ir_module(module)


class _KernelCompiler(Compiler):  # type: ignore[misc]
    """Numba makes a compiler only for code that is not in the cache."""

    library_class: type[JITCodeLibrary] = _KernelLibrary

    def define_pipelines(self) -> Any:
        [pipeline] = super().define_pipelines()
        pipeline.passes = [each for each in pipeline.passes if each[0].name() not in _IDLE_PASSES]
        pipeline.finalize()
        return [pipeline]

    def compile_extra(self, function: Any) -> Any:
        _announce()
        self.state.library = self.library_class(self.state.targetctx.codegen(), function.__qualname__)
        self.state.library.enable_object_caching()
        # Compiling makes so many objects that looking for garbage among them would take a tenth of its time.
        collecting = gc.isenabled()
        gc.disable()
        try:
            return super().compile_extra(function)
        finally:
            if collecting:
                gc.enable()


class _UnexpandedCompiler(_KernelCompiler):
    library_class = _UnexpandedLibrary


class _HelperCompiler(_KernelCompiler):
    library_class = _HelperLibrary


@functools.cache
def _announce() -> None:
    # With no logging set up, Python writes a warning's bare text to stderr.
    logging.getLogger(__name__).warning(
        "torchlinear: compiling for this machine. It takes some seconds, and later runs reuse the result."
    )


class _KernelCache(NullCache):  # type: ignore[misc]
    """One file per compiled variant, named by a hash of all that went into it.

    Numba's own cache misses edits to callees in other files, and ignores a folder that is read-only. Its shared index
    can pair a signature with the wrong code when processes compile at the same time, as a distributed job's ranks do.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._source = Path(function.__code__.co_filename).absolute()
        self._name = f"{self._source.stem}.{function.__name__}"
        self._origin = (function.__qualname__, _digest_sources(self._source), numba.__version__, sys.version)

    def _file_name(self, signature: Any, codegen: Any) -> str:
        digest = hashlib.sha256(repr((self._origin, signature, codegen.magic_tuple())).encode()).hexdigest()
        return f"{self._name}.{digest[:24]}.nbc"

    def load_overload(self, signature: Any, context: Any) -> Any:
        name = self._file_name(signature, context.codegen())
        for folder in _cache_folders(self._source.parent):
            try:
                code = pickle.loads((folder / name).read_bytes())
            except (OSError, EOFError, pickle.UnpicklingError):
                if _is_writable(folder):
                    break
            else:
                # Refreshing the context instead, as Numba does, would import all that compiling needs.
                rtsys.initialize(context)
                return CompileResult._rebuild(context, *code)
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        if (folder := cache_folder(self._source.parent)) is None or result.library.has_dynamic_globals:
            return
        draft = folder / f"{uuid.uuid4().hex}.tmp"
        try:
            draft.write_bytes(dumps(result._reduce()))
            os.replace(draft, folder / self._file_name(signature, result.codegen))
        except OSError as error:
            # A full disk costs the next process a compilation; this one has its code.
            failed_saves.append(f"{folder}: {error.strerror}")
            with contextlib.suppress(OSError):
                draft.unlink()


def cache_folder(sources: Path) -> Path | None:
    """Where the kernels of the modules in the folder `sources` are saved, or None if no place can be written."""
    return next(filter(_is_writable, _cache_folders(sources)), None)


def processor_name() -> str:
    """LLVM's name for the kind of processor that code is made for."""
    return str(numba.config.CPU_NAME or llvm.get_host_cpu_name())


def _cache_folders(sources: Path) -> list[Path]:
    own = f"{sources.name}_{hashlib.sha1(os.fsencode(sources), usedforsecurity=False).hexdigest()}"
    chosen = [Path(numba.config.CACHE_DIR, own)] if numba.config.CACHE_DIR else []
    return [*chosen, sources / "__pycache__", Path(user_cache_dir("numba", appauthor=False), own)]


def _is_writable(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True


@functools.cache
def _digest_sources(source: Path) -> str:
    """A hash of a module, of the modules beside it that it imports, directly or not, and of this one."""
    texts: dict[Path, bytes] = {}
    pending, beside = [source, Path(__file__)], set(os.listdir(source.parent))
    while pending:
        path = pending.pop()
        if path not in texts and path.is_file():
            texts[path] = path.read_bytes()
            statements = re.findall(rb"\n(?:from|import) (?:[^(\n]*\([^)]*|.*)", b"\n" + texts[path])
            names = {f"{word.decode()}.py" for word in re.findall(rb"\w+", b"".join(statements))}
            pending += map(source.with_name, names & beside)
    return hashlib.sha256(b"".join(texts[path] for path in sorted(texts, key=lambda path: path.name))).hexdigest()
