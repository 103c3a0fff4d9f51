"""Compiles each Triton kernel, since the interpreter accepts code that the compiler rejects."""

import os
import subprocess
import sys

import pytest

pytest.importorskip("triton")

SCRIPT = """
import triton
from triton.backends.compiler import GPUTarget
from distmc.ops.triton import attention, sparse

def get_type(name):
    if name.isupper():
        return "constexpr"
    if name in ("edge_count", "edge_offsets"):
        return "*i64"
    return "*i32" if name.removesuffix("_E") in INDEX_NAMES and name.endswith("_E") else "*fp32"

INDEX_NAMES = ("to", "from", "left", "right", "user", "item")
CONSTANTS = {"WIDTH": 65, "ROWS": 16, "COLUMNS": 128, "TOLERANCE": 1e-4}
for kernel in (
    *(sparse.add_rows, sparse.add_dots, attention._score_edges, attention._score_edges_backward),
    *(attention._normalize_scores, attention._normalize_scores_backward),
):
    signature = {name: get_type(name) for name in kernel.arg_names}
    constants = {name: value for name, value in CONSTANTS.items() if name in signature}
    source = triton.compiler.ASTSource(kernel, signature, constants)
    print(len(triton.compile(source, GPUTarget("cuda", 90, 32)).asm["cubin"]))
"""


def test_all_kernels_compile_for_h100(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], env=environment)
    assert [int(size) > 0 for size in output.split()] == [True] * 6
