"""Functions on float32 vectors that are two SIMD registers wide, for the matrix kernels.

Numba vectorizes one loop at a time, so it would accumulate an outer loop's sum in memory. Kernels
call these intrinsics without the `builder` argument.
"""

from typing import Any

import numba
from llvmlite import ir
from numba import float32, intp, void
from numba.core import cgutils, codegen

from distmc.runtime import intrinsics
from distmc.runtime.intrinsics import INT32, ArrayValue, define_intrinsic, emit_llvm_call

_CPU_FEATURES = numba.config.CPU_FEATURES or codegen.get_host_cpu_features()
VECTOR_SIZE = 32 if "+avx512f" in _CPU_FEATURES else 16

_VECTOR = intrinsics.VectorType(float32, VECTOR_SIZE)
_FLOAT, _FLOATS = ir.FloatType(), _VECTOR.llvm_type


@define_intrinsic(_VECTOR())
def create_zeros(builder: Any) -> Any:
    return _FLOATS(None)


@define_intrinsic(lambda matrix, row, column: _VECTOR(matrix, intp, intp))
def load_vector(builder: Any, matrix: ArrayValue, row: Any, column: Any) -> Any:
    """Load `matrix[row, column : column + VECTOR_SIZE]`, zero-filled past the end of the row."""
    address, is_full, mask = _locate_vector(builder, matrix, row, column)
    result = cgutils.alloca_once(builder, _FLOATS)
    with builder.if_else(is_full, likely=True) as (full, partial):
        with full:
            builder.store(builder.load(address, align=4), result)
        with partial:
            builder.store(intrinsics.emit_masked_load(builder, address, mask, _FLOATS), result)
    return builder.load(result)


@define_intrinsic(lambda matrix, row, column, vector: void(matrix, intp, intp, _VECTOR))
def store_vector(builder: Any, matrix: ArrayValue, row: Any, column: Any, vector: Any) -> None:
    """Store `vector` in `matrix[row, column : column + VECTOR_SIZE]`, up to the end of the row."""
    address, is_full, mask = _locate_vector(builder, matrix, row, column)
    with builder.if_else(is_full, likely=True) as (full, partial):
        with full:
            builder.store(vector, address, align=4)
        with partial:
            name = f"masked.store.v{VECTOR_SIZE}f32"
            emit_llvm_call(builder, name, ir.VoidType(), vector, address, INT32(4), mask)


@define_intrinsic(float32(_VECTOR))
def sum_vector(builder: Any, vector: Any) -> Any:
    name = f"vector.reduce.fadd.v{VECTOR_SIZE}f32"
    total = emit_llvm_call(builder, name, _FLOAT, _FLOAT(-0.0), vector)
    total.fastmath.add("reassoc")
    return total


@intrinsics.define_binary_op
def select_positive_lanes(builder: Any, condition: Any, value: Any) -> Any:
    """Return `value` in the lanes where `condition` is positive or NaN, and 0 in the others."""
    zeros = _FLOATS(None)
    return builder.select(builder.fcmp_unordered(">", condition, zeros), value, zeros)


@define_intrinsic(lambda out, matrix, row, column: void(out, matrix, intp, intp))
def transpose_block(builder: Any, out: Any, matrix: Any, row: Any, column: Any) -> None:
    """Transpose the 8 by 8 block of `matrix` at `row, column` into `out`, in registers."""

    def locate_rows(array: ArrayValue, first: Any, column: Any) -> list[Any]:
        rows = (builder.add(first, first.type(n)) for n in range(8))
        addresses = (_locate_vector(builder, array, r, column)[0] for r in rows)
        return [builder.bitcast(a, ir.VectorType(_FLOAT, 8).as_pointer()) for a in addresses]

    rows = [builder.load(address, align=4) for address in locate_rows(matrix, row, column)]
    for distance in (1, 2, 4):  # swap the off-diagonal blocks of size `distance`
        low = [n + (8 - distance if n & distance else 0) for n in range(8)]
        masks = [ir.VectorType(INT32, 8)([n + k for n in low]) for k in (0, distance)]
        pairs = [(rows[n & ~distance], rows[n | distance]) for n in range(8)]
        rows = [builder.shuffle_vector(*pairs[n], masks[bool(n & distance)]) for n in range(8)]
    for vector, address in zip(rows, locate_rows(out, column, row), strict=True):
        builder.store(vector, address, align=4)


def _locate_vector(builder: Any, matrix: ArrayValue, row: Any, column: Any) -> Any:
    """Return the vector's address, whether it lies fully within the row, and its lane mask."""
    _, width = cgutils.unpack_tuple(builder, matrix.struct.shape)
    address = matrix.emit_address(builder, builder.add(builder.mul(row, width), column), float32)
    remaining = builder.trunc(builder.sub(width, column), INT32)
    return (
        builder.bitcast(address, _FLOATS.as_pointer()),
        builder.icmp_signed(">=", remaining, INT32(VECTOR_SIZE)),
        intrinsics.emit_prefix_mask(builder, remaining, VECTOR_SIZE),
    )
