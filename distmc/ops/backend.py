"""Selects the implementation of each op: Numba, Triton or PyTorch."""

import os
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, wraps
from importlib.util import find_spec
from typing import Any, Literal

import torch
from torch import Tensor

Backend = Literal["numba", "triton", "torch"]


class _Override(threading.local):
    """Thread-local, because `torch.compile` cannot read a context variable."""

    def __init__(self) -> None:
        self.backend: Backend | None = None


_override = _Override()


def use_backend(backend: Backend) -> AbstractContextManager[None]:
    """Override the result of `get_backend` in the calling thread."""
    return override_attribute(_override, "backend", backend)


@contextmanager
def override_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    """Set the attribute `name` of `owner` to `value`, and restore it on exit."""
    previous = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, previous)


def get_backend(tensor: Tensor) -> Backend:
    """Return the `use_backend` override if set, else "numba" on the CPU and "torch" elsewhere."""
    if torch.compiler.is_compiling():  # `torch.compile` fuses the PyTorch ops itself
        return "torch"
    if backend := _override.backend:
        return backend
    return "numba" if tensor.is_cpu else "torch"


def register_kernels[**P, Result](
    **kernels: Callable[..., Any],
) -> Callable[[Callable[P, Result]], Callable[P, Result]]:
    """Decorate an op's PyTorch implementation with its faster `kernels`, keyed by backend.

    A call runs the kernel for the backend of its first argument, if there is one.
    """

    def decorate_op(reference: Callable[..., Result]) -> Callable[..., Result]:
        @wraps(reference)
        def run_op(tensor: Tensor, /, *arguments: Any) -> Result:
            return kernels.get(get_backend(tensor), reference)(tensor, *arguments)

        return run_op

    return decorate_op


@cache
def has_triton() -> bool:
    """Return whether Triton is installed, with the C compiler that builds its kernel launcher."""
    compilers = (os.environ.get("CC", "gcc"), "clang")
    return find_spec("triton") is not None and any(map(shutil.which, compilers))


def uses_numba(tensor: Tensor) -> bool:
    return get_backend(tensor) == "numba"
