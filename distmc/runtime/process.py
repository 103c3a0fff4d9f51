"""Process-wide state: the garbage collector, glibc's allocator, and OpenMP fork safety."""

import ctypes
import gc
import os
import platform
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from importlib import import_module

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4
KEEP_MEMORY = {M_MMAP_MAX: 0, M_TRIM_THRESHOLD: 2**31 - 1}
# Any `mallopt` call disables glibc's adaptive thresholds, so restore the values they converge to.
RETURN_MEMORY = {M_MMAP_MAX: 65536, M_MMAP_THRESHOLD: 32 << 20, M_TRIM_THRESHOLD: 64 << 20}
OMP_PAUSE_SOFT = 1
GC_THRESHOLD = 50_000  # net allocations between collections; the default is 2,000

_lock, _ref_count = threading.Lock(), 0


def reduce_garbage_collection() -> None:
    """Raise the GC threshold. Call only in a CLI process or Ray worker, never from the Python API.

    Importing torch and Numba creates many long-lived objects, which each full collection traverses.
    """
    gc.set_threshold(GC_THRESHOLD)


@contextmanager
def keep_freed_memory() -> Iterator[None]:
    """Make glibc retain freed memory, and return it to the OS when the last active block exits.

    By default glibc uses `mmap` for each large tensor, and the page faults halve throughput.
    """
    _update_ref_count(1)
    try:
        yield
    finally:
        _update_ref_count(-1)


def _update_ref_count(delta: int) -> None:
    global _ref_count
    with _lock:
        was_active, _ref_count = _ref_count > 0, _ref_count + delta
        if (libc := _load_glibc()) and was_active != (_ref_count > 0):
            for parameter, value in (RETURN_MEMORY if was_active else KEEP_MEMORY).items():
                libc.mallopt(parameter, value)
            if was_active:
                libc.malloc_trim(0)


@cache
def _load_glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


@cache
def make_openmp_fork_safe() -> None:
    """Let forked children (gunicorn, Celery) run kernels. Call after Numba's threads have started.

    A child would deadlock on its parent's GNU OpenMP threads, so Numba terminates the child. The
    fork hooks pause those threads before the fork and relaunch Numba's thread pool in the child.
    """
    if sys.platform != "linux":
        return
    import numba
    import torch

    files = [torch._C.__file__]
    if numba.threading_layer() == "omp":
        omppool = import_module("numba.np.ufunc.omppool")
        files.append(str(omppool.__file__))
        launch_threads = ctypes.CFUNCTYPE(None, ctypes.c_int)(omppool.launch_threads)
        os.register_at_fork(after_in_child=lambda: launch_threads(numba.config.NUMBA_NUM_THREADS))
    for file in files:  # each library resolves the symbol in its own OpenMP runtime
        if pause := getattr(ctypes.CDLL(file), "omp_pause_resource_all", None):
            os.register_at_fork(before=partial(pause, OMP_PAUSE_SOFT))
