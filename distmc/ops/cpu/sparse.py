"""Numba kernels for `add_rows` and `add_dots`. They skip edges with a row index of -1."""

import numpy as np
from numba import prange

from distmc.ops.cpu.launch import ONE, ZERO
from distmc.runtime.jit import parallel_kernel


@parallel_kernel
def add_rows(
    edge_offsets: np.ndarray,
    into: np.ndarray,
    to_E: np.ndarray,
    source: np.ndarray,
    from_E: np.ndarray,
    weight_E: np.ndarray,
) -> None:
    for g in prange(len(edge_offsets) - 1):
        for e in range(np.uint64(edge_offsets[g]), np.uint64(edge_offsets[g + 1])):
            if to_E[e] | from_E[e] >= 0:
                # Unsigned indices skip Numba's negative-index wraparound check.
                to_row, from_row = np.uint32(to_E[e]), np.uint32(from_E[e])
                weight = weight_E[e] if len(weight_E) else ONE
                for d in range(into.shape[1]):
                    into[to_row, d] += weight * source[from_row, d]


@parallel_kernel
def add_dots(
    edge_offsets: np.ndarray,
    into_E: np.ndarray,
    left: np.ndarray,
    left_E: np.ndarray,
    right: np.ndarray,
    right_E: np.ndarray,
) -> None:
    for e in prange(edge_offsets[-1]):
        if left_E[e] | right_E[e] >= 0:
            i, j, dot = np.uint32(left_E[e]), np.uint32(right_E[e]), ZERO
            for d in range(left.shape[1]):
                dot += left[i, d] * right[j, d]
            into_E[e] += dot
