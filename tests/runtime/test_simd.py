"""Compares the SIMD intrinsics with NumPy."""

import numpy as np
import pytest
from numba import njit

from distmc.runtime import simd
from distmc.runtime.simd import WIDTH


def test_log_is_accurate_over_the_float32_range():
    @njit
    def compute_logs(values):
        logs = np.empty_like(values)
        for start in range(0, len(values), WIDTH):
            simd.store_slice(logs, start, simd.compute_log(simd.load_slice(values, start, WIDTH)))
        return logs

    values = np.r_[np.geomspace(1e-37, 1e38, 4000), np.linspace(0.5, 2, 3999), 1].astype("f4")
    assert compute_logs(values) == pytest.approx(np.log(values.astype(float)), rel=4e-7, abs=0)


def test_partial_loads_are_zero_padded_and_sum_lanes_preserves_order():
    @njit
    def read_prefixes(table, indices, count):
        output = np.empty((4, WIDTH), np.float32)
        full, prefix = simd.gather_vector(table, indices, 1), simd.load_slice(table, 1, count)
        gathered = simd.gather_prefix(table, indices, 1, count)
        terms = full, prefix, gathered, full * 2, prefix * 2, gathered * 2, full + 1, prefix + 1
        for row, vector in enumerate((full, prefix, gathered, simd.sum_lanes(terms))):
            simd.store_slice(output, row * WIDTH, vector)
        return output

    table, indices = np.arange(1, 21, dtype="f4"), np.array([0, 9, 3, 19, 4, 4, 0, 7, 12], "i4")
    for count in range(1, WIDTH + 1):
        full, mask = table[indices[1:]], np.arange(WIDTH) < count
        expected = np.array([full, table[1:9] * mask, full * mask])
        sums = np.vstack([expected, 2 * expected, expected[:2] + 1]).sum(axis=1)
        assert read_prefixes(table, indices, count).tolist() == [*expected.tolist(), sums.tolist()]
