"""Compiles the kernels once for a machine, and runs them on torch's own OpenMP threads.

Numba's `prange` needs the system's libgomp, or else starts a second team, which halves the speed of training. It also
ends any process that calls a kernel after a fork.
"""

import contextlib
import ctypes
import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, get_args

import numba
import numpy as np
import torch
import xxhash
from filelock import FileLock
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils, event
from numba.extending import intrinsic

from lockstep.support.console import log
from lockstep.support.tensors import find_openmp

# A kernel's annotations give its signature, with one type for each precision.
Activations = Annotated[np.ndarray, {torch.float32: types.float32[::1], torch.bfloat16: types.uint16[::1]}]
Floats = Annotated[np.ndarray, types.float32[::1]]
Rows = Annotated[np.ndarray, types.float32[:, ::1]]  # one for each image or part
Shape = Annotated[tuple[int, ...], types.UniTuple(types.intp, 9)]

inlined: Any = numba.njit(forceinline=True, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)

# Numba's cache watches only the file of the function that it stores. The names carry the state of the others.
_FILES = [Path(__file__).with_name(name) for name in ("kernels.py", "lanes.py")]
_SOURCES = xxhash.xxh3_64_hexdigest(b"".join(map(Path.read_bytes, _FILES)))
_loops: dict[str, Any] = {}
_launchers: dict[str, Any] = {}
_WORD = ir.IntType(32)

for _symbol in ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads"):
    binding.add_symbol(f"torch_{_symbol}", ctypes.cast(find_openmp(_symbol), ctypes.c_void_p).value)


def _call_openmp(builder: ir.IRBuilder, symbol: str, returned: ir.Type, *values: ir.Value) -> ir.Value:
    kind = ir.FunctionType(returned, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"torch_{symbol}"), values)


@intrinsic(prefer_literal=True)
def _run_on_team(_: Any, name: Any, threads: Any, count: Any, arguments: Any) -> Any:
    """Calls the loop `name` with each index below `count`. Returns whether a call failed."""
    loop = _loops[name.literal_value].get_compile_result(types.void(types.intp, *arguments))

    def generate(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> ir.Value:
        _, threads, count, packed = values
        context.add_linking_libs([loop.library])
        shared = cgutils.alloca_once_value(builder, cgutils.make_anonymous_struct(builder, [count, packed, _WORD(0)]))
        member = ir.Function(builder.module, ir.FunctionType(ir.VoidType(), [shared.type]), "member")
        member.linkage = "internal"
        own = ir.IRBuilder(member.append_basic_block())
        count, packed = (own.load(cgutils.gep_inbounds(own, member.args[0], 0, place)) for place in (0, 1))
        first, step = (
            own.sext(_call_openmp(own, symbol, _WORD), count.type)
            for symbol in ("omp_get_thread_num", "omp_get_num_threads")
        )
        with cgutils.for_range_slice(own, first, count, step) as (index, _):
            given = [index, *cgutils.unpack_tuple(own, packed)]
            status, _ = context.call_internal_no_propagate(own, loop.fndesc, loop.signature, given)
            with own.if_then(status.is_error):
                own.store(_WORD(1), cgutils.gep_inbounds(own, member.args[0], 0, 2))
        own.ret_void()
        _call_openmp(builder, "GOMP_parallel", ir.VoidType(), member, shared, builder.trunc(threads, _WORD), _WORD(0))
        return builder.load(cgutils.gep_inbounds(builder, shared, 0, 2))

    return types.int32(name, threads, count, arguments), generate


def kernel(loop: Callable[..., None]) -> Callable[..., None]:
    """Its first argument is an index. The caller gives the number of indices in its place."""
    name = f"{loop.__name__} {_SOURCES}"

    def launch(threads: int, count: int, arguments: tuple[Any, ...]) -> int:
        return _run_on_team(name, threads, count, arguments)

    launch.__qualname__ = loop.__name__  # which names its files in the cache
    launcher = numba.njit(launch, nogil=True)
    with contextlib.suppress(RuntimeError):  # neither the package nor the home folder can be written to
        launcher.enable_caching()
    _loops[name], _launchers[name] = inlined(loop), launcher

    def run(count: int, *arguments: Any) -> None:
        if launcher(torch.get_num_threads(), count, arguments):
            raise MemoryError  # allocating is all that can fail

    return run


def _type_of(annotation: Any, precision: torch.dtype) -> Any:
    kind = types.intp if annotation is int else get_args(annotation)[1]
    return kind[precision] if isinstance(kind, dict) else kind


class _Announcer(event.Listener):
    has_spoken = False

    def on_start(self, _: Any) -> None:
        if not self.has_spoken:
            log.info("Compiling the CPU kernels, once for this machine. --no-fused-kernels goes without them.")
        self.has_spoken = True

    def on_end(self, _: Any) -> None:
        pass


def compile_kernels(precisions: Sequence[torch.dtype]) -> None:
    """Or loads them. Of processes that start together, one compiles, and the others wait for its files."""
    folder = next(iter(_launchers.values())).stats.cache_path
    turn = FileLock(Path(folder, "kernels.lock")) if folder else contextlib.nullcontext()
    with turn, event.install_listener("numba:compile", _Announcer()):
        for name, launcher in _launchers.items():
            _, *annotations = (each.annotation for each in inspect.signature(_loops[name].py_func).parameters.values())
            for precision in precisions:
                arguments = types.Tuple([_type_of(annotation, precision) for annotation in annotations])
                launcher.compile((types.intp, types.intp, arguments))
