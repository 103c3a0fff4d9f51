"""Functions on 8-lane float32 and int32 SIMD vectors, for the feature kernels.

LLVM's loop vectorizer leaves a scalar remainder loop, which dominates on short rows, and cannot
assign a different feature to each lane. No function here checks bounds. Kernels call these
intrinsics without the `builder` argument.
"""

import math
from typing import Any

from llvmlite import ir
from numba import float32, int32, intp, types, void
from numba.core import cgutils

from distmc.runtime import intrinsics
from distmc.runtime.intrinsics import INT32, ArrayValue, define_intrinsic, emit_llvm_call
from distmc.runtime.jit import jitable_inline

WIDTH = 8

_FLOAT_VECTOR, _INT_VECTOR = (intrinsics.VectorType(dtype, WIDTH) for dtype in (float32, int32))
_FLOATS, _INTS, _INT64 = _FLOAT_VECTOR.llvm_type, _INT_VECTOR.llvm_type, ir.IntType(64)
_CACHE_LINE_BYTES = 64
_LOG_2, _SQRT_HALF_BITS = math.log(2), 0x3F3504F3


def _get_vector_type(array_type: Any) -> intrinsics.VectorType:
    return _INT_VECTOR if array_type.dtype == int32 else _FLOAT_VECTOR


@define_intrinsic(_FLOAT_VECTOR(float32))
def broadcast_scalar(builder: Any, scalar: Any) -> Any:
    return intrinsics.emit_broadcast(builder, scalar, WIDTH)


@define_intrinsic(lambda scalars: _FLOAT_VECTOR(types.UniTuple(float32, len(scalars))))
def pack_scalars(builder: Any, scalars: Any) -> Any:
    """Build a zero-padded float32 vector from a tuple of up to WIDTH `scalars`."""
    return _insert_lanes(builder, cgutils.unpack_tuple(builder, scalars))


@define_intrinsic(lambda array, start, count: _get_vector_type(array)(array, intp, intp))
def load_slice(builder: Any, array: ArrayValue, start: Any, count: Any) -> Any:
    """Load `count` elements of `array` from flat index `start` into a zero-padded vector."""
    vector_type = _get_vector_type(array.numba_type)
    mask = intrinsics.emit_prefix_mask(builder, count, WIDTH)
    address = array.emit_address(builder, start, vector_type.dtype)
    return intrinsics.emit_masked_load(builder, address, mask, vector_type.llvm_type)


@define_intrinsic(lambda array, start, vector: void(array, intp, vector))
def store_slice(builder: Any, array: ArrayValue, start: Any, vector: Any) -> None:
    """Store all lanes of `vector` in `array` at flat index `start`."""
    address = array.emit_address(builder, start, int32 if vector.type == _INTS else float32)
    builder.store(vector, builder.bitcast(address, vector.type.as_pointer()), align=4)


@jitable_inline
def load_row(matrix: Any, row: int) -> Any:
    """Load `matrix[row]`, where `matrix` has WIDTH columns."""
    return load_slice(matrix, row * WIDTH, WIDTH)


@jitable_inline
def add_to_row(matrix: Any, row: int, vector: Any) -> None:
    """Add `vector` to `matrix[row]` in place.

    In a loop, load several `row` indices before the first call: with speculative store bypass
    disabled, a load waits for the address of every earlier store.
    """
    store_slice(matrix, row * WIDTH, load_row(matrix, row) + vector)


@define_intrinsic(lambda table, indices, start: _FLOAT_VECTOR(table, indices, intp))
def gather_vector(builder: Any, table: ArrayValue, indices: ArrayValue, start: Any) -> Any:
    """Return `table[indices[start : start + WIDTH]]`, for non-negative int32 `indices`."""
    # Scalar loads are faster than the gather instruction on many CPUs. Indices load in pairs.
    pairs = builder.bitcast(indices.emit_address(builder, start, int32), _INT64.as_pointer())
    lanes = []
    for pair_index in range(WIDTH // 2):
        pair = builder.load(builder.gep(pairs, [_INT64(pair_index)]), align=4)
        for index in (builder.and_(pair, _INT64(2**32 - 1)), builder.lshr(pair, _INT64(32))):
            lanes.append(builder.load(table.emit_address(builder, index, float32)))
    return _insert_lanes(builder, lanes)


@define_intrinsic(lambda table, indices, start, count: _FLOAT_VECTOR(table, indices, intp, intp))
def gather_prefix(builder: Any, table: Any, indices: Any, start: Any, count: Any) -> Any:
    """Return `table[indices[start : start + count]]`, padded with zeros; `count` is at least 1."""
    last, lanes = builder.sub(count, _INT64(1)), []
    for lane in map(_INT64, range(WIDTH)):
        offset = builder.select(builder.icmp_signed("<", lane, count), lane, last)
        address = indices.emit_address(builder, builder.add(start, offset), int32)
        index = builder.zext(builder.load(address), _INT64)
        lanes.append(builder.load(table.emit_address(builder, index, float32)))
    mask = intrinsics.emit_prefix_mask(builder, count, WIDTH)
    return builder.select(mask, _insert_lanes(builder, lanes), _FLOATS(None))


@define_intrinsic(lambda array, index: void(array, intp))
def prefetch_element(builder: Any, array: ArrayValue, index: Any) -> None:
    """Prefetch the cache line of `array` at flat `index`, which may be out of bounds."""
    address = array.emit_address(builder, index, array.numba_type.dtype)
    arguments = builder.bitcast(address, cgutils.voidptr_t), *map(INT32, (0, 3, 1))
    emit_llvm_call(builder, "prefetch.p0", ir.VoidType(), *arguments)


@jitable_inline
def prefetch_range(array: Any, start: int, end: int) -> None:
    for index in range(start, end, _CACHE_LINE_BYTES // array.itemsize):
        prefetch_element(array, index)


@define_intrinsic(lambda vectors: vectors.dtype(vectors))
def sum_lanes(builder: Any, vectors: Any) -> Any:
    """Reduce a tuple of WIDTH `vectors` to one, whose lane n is the sum of `vectors[n]`."""
    sums = cgutils.unpack_tuple(builder, vectors, WIDTH)
    add = builder.add if sums[0].type == _INTS else builder.fadd
    adjacent = [0, 2, 8, 10, 4, 6, 12, 14], [1, 3, 9, 11, 5, 7, 13, 15]
    halves = [0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]
    for masks in (adjacent, adjacent, halves):
        sums = [
            add(*(builder.shuffle_vector(*pair, _INTS(mask)) for mask in masks))
            for pair in zip(sums[::2], sums[1::2], strict=True)
        ]
    return sums[0]


@define_intrinsic(_FLOAT_VECTOR(_FLOAT_VECTOR))
def compute_sqrt(builder: Any, vector: Any) -> Any:
    return emit_llvm_call(builder, "sqrt.v8f32", _FLOATS, vector)


@define_intrinsic(_INT_VECTOR(_FLOAT_VECTOR))
def round_to_integers(builder: Any, vector: Any) -> Any:
    return builder.fptosi(emit_llvm_call(builder, "rint.v8f32", _FLOATS, vector), _INTS)


@define_intrinsic(_FLOAT_VECTOR(_INT_VECTOR))
def convert_to_floats(builder: Any, vector: Any) -> Any:
    return builder.sitofp(vector, _FLOATS)


@intrinsics.define_binary_op
def select_nonzero_lanes(builder: Any, condition: Any, value: Any) -> Any:
    """Return `value` in the lanes where `condition` is neither 0 nor NaN, and 0 in the others."""
    zeros = _FLOATS(None)
    return builder.select(builder.fcmp_ordered("!=", condition, zeros), value, zeros)


@intrinsics.define_binary_op
def copy_sign(builder: Any, magnitude: Any, sign: Any) -> Any:
    return emit_llvm_call(builder, "copysign.v8f32", _FLOATS, magnitude, sign)


@jitable_inline
def compute_log(vector: Any) -> Any:
    """Return the natural logarithm of positive, normal floats, accurate to a few float32 ULPs."""
    mantissa, exponent = _split_exponent(vector)
    ratio = (mantissa - 1) / (mantissa + 1)  # log(mantissa) = 2 artanh(ratio)
    square = ratio * ratio
    series = 2 + square * (2 / 3 + square * (2 / 5 + square * (2 / 7 + square * (2 / 9))))
    return exponent * _LOG_2 + ratio * series


@define_intrinsic(types.UniTuple(_FLOAT_VECTOR, 2)(_FLOAT_VECTOR))
def _split_exponent(builder: Any, vector: Any) -> Any:
    """Like `math.frexp`, but with the mantissa in [sqrt(1/2), sqrt(2))."""
    bits, shift = builder.bitcast(vector, _INTS), _INTS([23] * WIDTH)
    exponent = builder.ashr(builder.sub(bits, _INTS([_SQRT_HALF_BITS] * WIDTH)), shift)
    mantissa = builder.bitcast(builder.sub(bits, builder.shl(exponent, shift)), _FLOATS)
    return cgutils.pack_array(builder, [mantissa, builder.sitofp(exponent, _FLOATS)])


def _insert_lanes(builder: Any, scalars: list[Any]) -> Any:
    vector = _FLOATS(None)
    for lane, scalar in enumerate(scalars):
        vector = builder.insert_element(vector, scalar, INT32(lane))
    return vector
