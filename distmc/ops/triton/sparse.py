"""Triton kernels for `add_rows` and `add_dots`, and the tiling common to all edge kernels."""

import triton
import triton.language as tl
from torch import Tensor

TILE_SIZE = 2048  # matrix elements per program


def launch_over_edges(
    kernel: triton.JITFunction, edge_count: int, width: int, *tensors: Tensor | None
) -> None:
    """Launch `kernel` over tiles of consecutive edges, each spanning all `width` columns.

    Output tensors among `tensors` must be contiguous.
    """
    columns = triton.next_power_of_2(width)
    rows = min(max(TILE_SIZE // columns, 1), 256)
    if edge_count:
        operands = (tensor if tensor is None else tensor.contiguous() for tensor in tensors)
        kernel[(triton.cdiv(edge_count, rows),)](*operands, width, rows, columns)


@triton.jit
def get_tile(edge_count, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Return this program's edge indices, and the non-padding masks per edge and per element."""
    edge = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    is_edge = edge < tl.load(edge_count)
    return edge, is_edge, is_edge[:, None] & (tl.arange(0, COLUMNS) < WIDTH)[None, :]


@triton.jit
def get_row_offsets(row_E, edge, is_edge, STRIDE: tl.constexpr, COLUMNS: tl.constexpr):
    """Return the element offsets of the rows `row_E[edge]` in a row-major matrix."""
    row = tl.load(row_E + edge, is_edge, other=0).to(tl.int64)
    return row[:, None] * STRIDE + tl.arange(0, COLUMNS)[None, :]


@triton.jit(do_not_specialize_on_alignment=["to_E", "from_E", "edge_count"])
def add_rows(
    into,
    to_E,
    source,
    from_E,
    weight_E,
    edge_count,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    edge, is_edge, mask = get_tile(edge_count, WIDTH, ROWS, COLUMNS)
    rows = tl.load(source + get_row_offsets(from_E, edge, is_edge, WIDTH, COLUMNS), mask)
    if weight_E is not None:
        rows *= tl.load(weight_E + edge, is_edge)[:, None]
    destination = get_row_offsets(to_E, edge, is_edge, WIDTH, COLUMNS)
    tl.atomic_add(into + destination, rows, mask, sem="relaxed")


@triton.jit(do_not_specialize_on_alignment=["left_E", "right_E", "edge_count"])
def add_dots(
    into_E,
    left,
    left_E,
    right,
    right_E,
    edge_count,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    edge, is_edge, mask = get_tile(edge_count, WIDTH, ROWS, COLUMNS)
    products = tl.load(left + get_row_offsets(left_E, edge, is_edge, WIDTH, COLUMNS), mask, 0.0)
    products *= tl.load(right + get_row_offsets(right_E, edge, is_edge, WIDTH, COLUMNS), mask, 0.0)
    tl.store(into_E + edge, tl.load(into_E + edge, is_edge) + tl.sum(products, 1), is_edge)
