"""Compile kernels on first use, and cache them on disk if a cache directory is writable."""

import sys
import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import NullCache
from numba.core.compiler_lock import global_compiler_lock

from speakerver.mlp.kernels.disk_cache import KernelCache
from speakerver.mlp.kernels.simd import HAS_AVX512

# Kernels allocate nothing, so reference counting is disabled. fastmath would reorder sums.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def compile_inline(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a function that only kernels call. It is inlined into them."""
    options: dict[str, Any] = {**_OPTIONS, "forceinline": True, "no_cpython_wrapper": True}
    return numba.njit(function, **options)


def compile_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a function that Python calls, always with arguments of the same types."""
    # numba's cache key covers only the function's own file, and would miss a change to an inlined function.
    function.__qualname__ += f"_{_compute_source_checksum():08x}"
    compiled = None

    def call_kernel(*arguments: Any) -> Any:
        nonlocal compiled
        if compiled is None:
            with global_compiler_lock:
                compiled = compiled or _load_or_compile(function, tuple(map(numba.typeof, arguments)))
        return compiled.entry_point(*arguments)

    return call_kernel


def _load_or_compile(function: Callable[..., Any], signature: tuple[Any, ...]) -> Any:
    """Return numba's CompileResult of `function` for the argument types in `signature`."""
    dispatcher: Any = numba.njit(function, **_OPTIONS)
    disk_cache: KernelCache | NullCache
    try:
        disk_cache = KernelCache(function)
    except RuntimeError:  # no cache directory is writable
        disk_cache = NullCache()
    if cached := disk_cache.load_overload(signature, dispatcher.targetctx):
        return cached
    _print_compile_notice()
    dispatcher.compile(signature)
    disk_cache.save_overload(signature, compiled := dispatcher.overloads[signature])
    return compiled


@cache
def _compute_source_checksum() -> int:
    package = Path(__file__).parent
    sources = [*sorted(package.glob("*.py")), package.parent / "network.py"]
    return zlib.crc32(b"".join(path.read_bytes() for path in sources), HAS_AVX512)  # AVX-512 changes the layout


@cache
def _print_compile_notice() -> None:
    print("Compiling the training kernels, which takes a few seconds on first use.", file=sys.stderr, flush=True)
