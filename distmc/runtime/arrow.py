"""Zero-copy conversion between Arrow columns and the flat NumPy arrays that kernels take."""

import math

import numpy as np
import pyarrow as pa

from distmc.runtime.kernel_cache import compile_kernel


def get_column(rows: pa.Table | pa.RecordBatch, name: str) -> np.ndarray:
    return rows[name].to_numpy(zero_copy_only=False)


def get_list_column(rows: pa.Table | pa.RecordBatch, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return `(offsets, values)`, where row r is `values[offsets[r]:offsets[r + 1]]`."""
    lists = rows[name]
    if isinstance(lists, pa.ChunkedArray):
        (lists,) = lists.chunks
    return lists.offsets.to_numpy(), lists.values.to_numpy()


def to_list_array(offsets: np.ndarray, values: np.ndarray) -> pa.LargeListArray:
    return pa.LargeListArray.from_arrays(offsets, values)


def to_fixed_size_list(values: np.ndarray) -> pa.FixedSizeListArray:
    """Flatten each `values[i]` into one fixed-size list."""
    return pa.FixedSizeListArray.from_arrays(values.ravel(), math.prod(values.shape[1:]))


def get_matrix_column(rows: pa.RecordBatch, name: str) -> np.ndarray:
    """Return a fixed-size list column as an array of shape (row count, list size)."""
    return _to_matrix(rows[name])


def _to_matrix(lists: pa.FixedSizeListArray) -> np.ndarray:
    return lists.flatten().to_numpy().reshape(len(lists), lists.type.list_size)


def pack_pairs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Pack pairs of 32-bit indices into int64 keys that sort in lexicographic order."""
    return first.astype(np.int64) << 32 | second


def to_record_batch(table: pa.Table) -> pa.RecordBatch:
    return pa.concat_batches(table.to_batches() or [pa.RecordBatch.from_pylist([], table.schema)])


def take_records(rows: pa.RecordBatch, indices: np.ndarray) -> pa.RecordBatch:
    """Equivalent to `rows.take(indices)`, which is several times slower on list columns."""
    if not any(pa.types.is_nested(dtype) for dtype in rows.schema.types):
        return rows.take(indices)
    columns = [_take_column(column, indices) for column in rows.columns]
    return pa.RecordBatch.from_arrays(columns, schema=rows.schema)


def _take_column(column: pa.Array, indices: np.ndarray) -> pa.Array:
    if isinstance(column, pa.FixedSizeListArray):
        return to_fixed_size_list(_to_matrix(column).take(indices, axis=0))
    if isinstance(column, pa.LargeListArray):
        offsets, values = column.offsets.to_numpy(), column.values.to_numpy()
        return to_list_array(*_take_lists(offsets, values, indices))
    return column.take(indices)


@compile_kernel(nogil=True)
def _take_lists(
    offsets: np.ndarray, values: np.ndarray, indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    out_offsets = np.zeros(len(indices) + 1, np.int64)
    for n, index in enumerate(indices):
        out_offsets[n + 1] = out_offsets[n] + offsets[index + 1] - offsets[index]
    output = np.empty(out_offsets[-1], values.dtype)
    for n, index in enumerate(indices):
        target, source = output[out_offsets[n] : out_offsets[n + 1]], values[offsets[index] :]
        for k in range(len(target)):
            target[k] = source[k]
    return out_offsets, output
