"""After a call to distmc, the process still releases freed memory and can fork."""

import os
import platform
import subprocess
import sys

import pytest

from tests.support import train_small_model

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="not glibc")

PRELUDE = """
import os, sys, numpy, psutil, distmc
model, pairs = distmc.load(sys.argv[1], device="cpu"), [("u1", f"i{n}") for n in range(3000)]
expected = model.predict(pairs)
"""
FREE_MEMORY = """
before = psutil.Process().memory_info().rss
arrays = [numpy.ones(1 << 23) for _ in range(12)]
del arrays
print((psutil.Process().memory_info().rss - before) >> 20)
"""
FORK = """
if os.fork() == 0:
    os._exit(7 if model.predict(pairs).equals(expected) else 1)
assert model.predict(pairs).equals(expected)
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""


@pytest.fixture(scope="module")
def run_after_predict(ratings, tmp_path_factory):
    train_small_model(ratings, "mccl", epochs=1, out=(run := tmp_path_factory.mktemp("run")))
    environment = os.environ | {"OMP_NUM_THREADS": "2", "NUMBA_NUM_THREADS": "2"}

    def run_script(script):
        command = [sys.executable, "-c", PRELUDE + script, run]
        return int(subprocess.check_output(command, env=environment, timeout=200))

    return run_script


def test_freed_memory_is_returned_to_os_after_predict(run_after_predict):
    assert run_after_predict(FREE_MEMORY) < 100  # MiB retained, of 768 allocated


def test_parent_and_child_can_predict_after_fork(run_after_predict):
    assert run_after_predict(FORK) == 7
