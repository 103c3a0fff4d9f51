"""Small matrix multiplications for use inside Numba kernels, on cache-resident rows.

At these sizes BLAS gains little from packing its operands, and PyTorch's BLAS uses only half of the
vector width of AMD processors. Each output row is independent of the other rows.
"""

import numpy as np

from distmc.ops.cpu import simd
from distmc.ops.cpu.simd import VECTOR_SIZE, create_zeros, load_vector, store_vector
from distmc.runtime.jit import jitable_no_alloc

TILE_ROWS = 6  # the accumulators occupy twelve SIMD registers


@jitable_no_alloc
def add_product(into_MH: np.ndarray, left_MK: np.ndarray, right_KH: np.ndarray) -> None:
    _multiply_tiles(into_MH, left_MK, right_KH, into_MH)


@jitable_no_alloc
def _multiply_tiles(
    out_MH: np.ndarray, left_MK: np.ndarray, right_KH: np.ndarray, addend_MH: np.ndarray
) -> None:
    """Write `addend_MH + left_MK @ right_KH` to `out_MH`. A partial tile repeats its last row.

    `addend_MH` may have one row, which is broadcast, or none. Fusing the addition saves a pass over
    `out_MH`, whose cache misses would not overlap with any arithmetic.
    """
    last, stride = len(out_MH) - 1, np.int64(len(addend_MH) > 1)
    for a in range(0, last + 1, TILE_ROWS):
        b, c, d = min(a + 1, last), min(a + 2, last), min(a + 3, last)
        e, f = min(a + 4, last), min(a + 5, last)
        for h in range(0, out_MH.shape[1], VECTOR_SIZE):
            sum_a = sum_b = sum_c = sum_d = sum_e = sum_f = create_zeros()
            if len(addend_MH):
                sum_a = load_vector(addend_MH, a * stride, h)
                sum_b = load_vector(addend_MH, b * stride, h)
                sum_c = load_vector(addend_MH, c * stride, h)
                sum_d = load_vector(addend_MH, d * stride, h)
                sum_e = load_vector(addend_MH, e * stride, h)
                sum_f = load_vector(addend_MH, f * stride, h)
            for k in range(np.uint64(len(right_KH))):
                right = load_vector(right_KH, k, h)
                sum_a += left_MK[a, k] * right
                sum_b += left_MK[b, k] * right
                sum_c += left_MK[c, k] * right
                sum_d += left_MK[d, k] * right
                sum_e += left_MK[e, k] * right
                sum_f += left_MK[f, k] * right
            store_vector(out_MH, a, h, sum_a)
            store_vector(out_MH, b, h, sum_b)
            store_vector(out_MH, c, h, sum_c)
            store_vector(out_MH, d, h, sum_d)
            store_vector(out_MH, e, h, sum_e)
            store_vector(out_MH, f, h, sum_f)


@jitable_no_alloc
def fill_zeros(out_MH: np.ndarray) -> None:
    for m in range(len(out_MH)):
        for h in range(0, out_MH.shape[1], VECTOR_SIZE):
            store_vector(out_MH, m, h, create_zeros())


@jitable_no_alloc
def copy_matrix(out_MH: np.ndarray, x_MH: np.ndarray) -> None:
    for m in range(len(out_MH)):
        for h in range(0, out_MH.shape[1], VECTOR_SIZE):
            store_vector(out_MH, m, h, load_vector(x_MH, m, h))


@jitable_no_alloc
def sum_partials(out_MH: np.ndarray, partial_TMH: np.ndarray, row: int) -> None:
    for h in range(0, out_MH.shape[1], VECTOR_SIZE):
        sums = create_zeros()
        for t in range(len(partial_TMH)):
            sums += load_vector(partial_TMH[t], row, h)
        store_vector(out_MH, row, h, sums)


@jitable_no_alloc
def transpose_matrix(out_HM: np.ndarray, x_MH: np.ndarray) -> None:
    tiled_rows, tiled_columns = len(x_MH) // 8 * 8, len(out_HM) // 8 * 8
    for h in range(0, tiled_columns, 8):
        for m in range(0, tiled_rows, 8):
            simd.transpose_block(out_HM, x_MH, m, h)
    for h in range(len(out_HM)):
        for m in range(tiled_rows if h < tiled_columns else 0, len(x_MH)):
            out_HM[h, m] = x_MH[m, h]


@jitable_no_alloc
def compute_product(out_MH: np.ndarray, left_MK: np.ndarray, right_KH: np.ndarray) -> None:
    _multiply_tiles(out_MH, left_MK, right_KH, out_MH[:0])


@jitable_no_alloc
def apply_affine(
    out_NH: np.ndarray, x_ND: np.ndarray, weight_DH: np.ndarray, bias_1H: np.ndarray
) -> None:
    _multiply_tiles(out_NH, x_ND, weight_DH, bias_1H)


@jitable_no_alloc
def apply_affine_backward(
    grad_NH: np.ndarray,
    x_ND: np.ndarray,
    weight_HD: np.ndarray,
    grad_ND: np.ndarray,
    grad_KH: np.ndarray,
) -> None:
    """Fill `grad_ND` unless it is empty, and add the weight and bias gradients to `grad_KH`.

    The last row of `grad_KH` is the bias gradient.
    """
    in_width = x_ND.shape[1]
    compute_product(grad_ND, grad_NH, weight_HD)
    add_product(grad_KH[:in_width], x_ND.T, grad_NH)
    for h in range(0, grad_NH.shape[1], VECTOR_SIZE):
        grad_bias = load_vector(grad_KH, in_width, h)
        for n in range(len(grad_NH)):
            grad_bias += load_vector(grad_NH, n, h)
        store_vector(grad_KH, in_width, h, grad_bias)
