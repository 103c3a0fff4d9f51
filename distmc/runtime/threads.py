"""The thread counts of Arrow, torch and Numba."""

from collections.abc import Iterator
from contextlib import contextmanager

import numba
import pyarrow as pa
import torch

from distmc.runtime.process import keep_freed_memory, make_openmp_fork_safe


def set_thread_count(count: int) -> None:
    """Set the Arrow and torch thread counts, overriding the node's environment variables."""
    pa.set_cpu_count(count)
    torch.set_num_threads(count)


@contextmanager
def configure_process() -> Iterator[None]:
    """Match Numba's thread count to torch's, and make the allocator retain freed memory."""
    thread_count = torch.get_num_threads()  # Numba's count is thread-local: set it on each entry
    numba.set_num_threads(min(thread_count, numba.config.NUMBA_NUM_THREADS))
    torch.set_num_threads(thread_count)  # Numba's startup resets the shared OpenMP pool
    make_openmp_fork_safe()
    with keep_freed_memory():
        yield
