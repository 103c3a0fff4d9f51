from concurrent.futures import ThreadPoolExecutor

import numba
import torch

from distmc.runtime.executor import get_thread_count
from distmc.runtime.threads import configure_process, set_thread_count


def test_thread_limit_applies_in_each_new_thread():
    """The limit must apply in new threads, since Ray Tune starts one for each trial."""

    def run_trial():
        set_thread_count(1)
        with configure_process():
            return torch.get_num_threads(), numba.get_num_threads(), get_thread_count()

    original_count = torch.get_num_threads()
    try:
        for _ in range(2):
            with ThreadPoolExecutor(1) as executor:
                assert executor.submit(run_trial).result() == (1, 1, 1)
    finally:
        set_thread_count(original_count)
