"""Context managers for the floating-point precision of the ops."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

from distmc.ops.backend import override_attribute
from distmc.runtime.threads import configure_process


class _Options(threading.local):
    def __init__(self) -> None:
        self.bfloat16 = False


_options = _Options()


def is_bfloat16_enabled() -> bool:
    return _options.bfloat16


def cpu_has_bfloat16() -> bool:
    """Return whether the CPU has native bfloat16. Emulation is slower than float32."""
    return any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))


def use_bfloat16_matmul(enabled: bool) -> AbstractContextManager[None]:
    """Allow large dense layers to multiply in bfloat16. Their outputs remain float32."""
    return override_attribute(_options, "bfloat16", enabled)


def use_tf32_matmul() -> AbstractContextManager[None]:
    """Allow cuBLAS to run float32 matmuls on tensor cores, with a 10-bit mantissa."""
    return override_attribute(torch.backends.cuda.matmul, "fp32_precision", "tf32")


@contextmanager
def use_float32() -> Iterator[None]:
    """Set torch's default dtype to float32, the only floating-point type of the kernels."""
    previous = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)


@contextmanager
def use_inference_mode() -> Iterator[None]:
    """Configure the process for the kernels, and disable autograd."""
    with configure_process(), torch.no_grad(), use_float32():
        yield
