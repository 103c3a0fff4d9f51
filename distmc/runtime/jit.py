"""Numba compiler options, and decorators for kernels and the functions that they call."""

from collections.abc import Callable
from typing import Any

from numba.extending import register_jitable

from distmc.runtime.kernel_cache import compile_kernel

# Allow reassociation so that reductions vectorize, but preserve NaN and infinity semantics.
JIT_OPTIONS = {
    "fastmath": {"reassoc", "contract", "nsz"},
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
}
# Single-threaded and cached on disk. Releases the GIL, so that threads can run it in parallel.
kernel: Callable[..., Any] = compile_kernel(nogil=True, **JIT_OPTIONS)
exact_kernel: Callable[..., Any] = compile_kernel(nogil=True, **JIT_OPTIONS | {"fastmath": False})
parallel_kernel: Callable[..., Any] = compile_kernel(parallel=True, **JIT_OPTIONS)
# Compiled only within calling kernels, to save compile time. Python callers run them uncompiled.
jitable: Callable[..., Any] = register_jitable(**JIT_OPTIONS)
# These two decorators disable reference counting, on which threads would contend, so the decorated
# functions cannot allocate arrays.
jitable_no_alloc: Callable[..., Any] = register_jitable(_nrt=False, **JIT_OPTIONS)
jitable_inline: Callable[..., Any] = register_jitable(_nrt=False, forceinline=True, **JIT_OPTIONS)
