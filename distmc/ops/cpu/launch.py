"""The arguments of a parallel kernel, and the division of its tasks among threads."""

import numba
import numpy as np
from torch import Tensor

from distmc.runtime.jit import jitable_inline

# Python literals would promote float32 arithmetic to float64.
ZERO, HALF, ONE = np.float32(0), np.float32(0.5), np.float32(1)


def choose_thread_count(task_count: int) -> int:
    """Return Numba's thread count, clamped to at most `task_count` and at least 1."""
    return max(1, min(task_count, numba.get_num_threads()))


@jitable_inline
def get_thread_range(thread: int, thread_count: int, task_count: int) -> range:
    """Return the contiguous range of tasks assigned to `thread`."""
    return range(thread * task_count // thread_count, (thread + 1) * task_count // thread_count)


def to_numpy(tensor: Tensor) -> np.ndarray:
    return tensor.contiguous().numpy(force=True)
