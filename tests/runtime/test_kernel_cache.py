"""The kernel cache is invalidated by a change to any module that a kernel imports."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support import REPOSITORY

KERNEL = """
from distmc import helpers
from distmc.runtime.kernel_cache import compile_kernel

@compile_kernel()
def get_value():
    return helpers.add_offset(1)
"""
HELPERS = """
from distmc.constants import (
    OFFSET,
)
from distmc.runtime.jit import jitable_inline

@jitable_inline
def add_offset(value):
    return value + OFFSET
"""
SCRIPT = "from distmc.kernels import get_value as f; print(f(), sum(f.stats.cache_hits.values()))"


@pytest.fixture
def package(tmp_path):
    ((package := tmp_path / "distmc") / "runtime").mkdir(parents=True)
    for name in ("jit.py", "kernel_cache.py"):
        shutil.copy(REPOSITORY / "distmc/runtime" / name, package / "runtime")
    sources = {"__init__": "", "kernels": KERNEL, "helpers": HELPERS, "constants": "OFFSET = 1"}
    for name, source in sources.items():
        (package / f"{name}.py").write_text(source)
    return package


def run_kernel(package, **variables):
    """Run the kernel in a subprocess, and return its result and cache hit count."""
    environment = os.environ | {"NUMBA_CACHE_DIR": ""} | variables
    command = [sys.executable, "-B", "-c", SCRIPT]
    output = subprocess.check_output(command, cwd=package.parent, env=environment, text=True)
    return tuple(map(int, output.split()))


def test_transitive_import_change_invalidates_cache_and_unrelated_change_does_not(package):
    assert run_kernel(package) == (2, 0)
    (package / "unrelated.py").write_text("OFFSET = 9")
    assert run_kernel(package) == (2, 1)
    (package / "constants.py").write_text("OFFSET = 5")
    assert run_kernel(package) == (6, 0)


def test_cache_that_refers_to_a_removed_module_is_ignored(package):
    (package / "pairs.py").write_text("import typing\nclass Pair(typing.NamedTuple): first: int")
    source = KERNEL.replace("get_value()", "get_value(pair=Pair(1))")
    for module in ("pairs", "moved"):
        (package / "kernels.py").write_text(f"from distmc.{module} import Pair{source}")
        assert run_kernel(package) == (2, 0)
        (package / f"{module}.py").rename(package / "moved.py")


def test_kernel_runs_without_writable_cache_directory(package):
    # Block the directory with a regular file, because root ignores permissions.
    (blocked := package / "__pycache__").touch()
    variables = {"HOME": str(blocked), "XDG_CACHE_HOME": str(blocked)}
    assert [run_kernel(package, **variables) for _ in range(2)] == [(2, 0)] * 2
