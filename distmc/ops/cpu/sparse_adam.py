"""Numba kernels for `gather_updated_rows` and `scatter_rows`."""

from collections.abc import Sequence

import numpy as np
from numba import prange
from torch import Tensor

from distmc.ops.cpu.launch import to_numpy
from distmc.runtime.jit import parallel_kernel


def gather_updated_rows(
    index_U: Tensor, state: Sequence[Tensor], factor_U4: Tensor, epsilon: float
) -> list[Tensor]:
    rows = [table_CD.new_empty(len(index_U), table_CD.shape[1]) for table_CD in state]
    _gather_rows(*map(to_numpy, (*rows, *state, index_U, factor_U4)), np.float32(epsilon))
    return rows


def scatter_rows(index_U: Tensor, state: Sequence[Tensor], rows: Sequence[Tensor]) -> None:
    for table_CD, rows_UD in zip(state, rows, strict=True):
        _scatter_rows(*map(to_numpy, (table_CD, index_U, rows_UD)))


@parallel_kernel
def _gather_rows(
    weight_UD: np.ndarray,
    first_UD: np.ndarray,
    second_UD: np.ndarray,
    weight_CD: np.ndarray,
    first_CD: np.ndarray,
    second_CD: np.ndarray,
    index_U: np.ndarray,
    factor_U4: np.ndarray,
    epsilon: np.float32,
) -> None:
    for u in prange(len(index_U)):
        c, step_size, decay = np.uint64(index_U[u]), factor_U4[u, 0], factor_U4[u, 1]
        for d in range(weight_CD.shape[1]):
            direction = first_CD[c, d] / (np.sqrt(second_CD[c, d]) + epsilon)
            weight_UD[u, d] = (weight_CD[c, d] - step_size * direction) * decay
        for d in range(weight_CD.shape[1]):
            first_UD[u, d] = first_CD[c, d] * factor_U4[u, 2]
        for d in range(weight_CD.shape[1]):
            second_UD[u, d] = second_CD[c, d] * factor_U4[u, 3]


@parallel_kernel
def _scatter_rows(table_CD: np.ndarray, index_U: np.ndarray, rows_UD: np.ndarray) -> None:
    for u in prange(len(index_U)):
        c = np.uint64(index_U[u])
        for d in range(table_CD.shape[1]):
            table_CD[c, d] = rows_UD[u, d]
