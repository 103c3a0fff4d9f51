"""The Arrow format of subgraphs, and the encoding and decoding of their induced edges.

A row lists `users` and `items`, the target first and the rest ascending. Its edges are the
non-empty cells of the users-by-items block, run-length encoded in row-major order. In each entry of
`cells`, the high half of the bits counts the empty cells before an edge, and the low half is its
level. A count of all ones skips that many cells without an edge. One symbol per edge compresses
several times as fast as two columns would.

Suffixes: G subgraphs, E edges, I all items.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from distmc.graph.csr import Adjacency, Graph
from distmc.graph.lookup import find_edge, prefetch_row
from distmc.runtime.arrow import get_list_column, to_list_array
from distmc.runtime.jit import jitable_inline
from distmc.runtime.kernel_cache import compile_kernel

# A row longer than this multiple of the subgraph's item count is binary-searched, not scanned.
SEARCH_FACTOR = 8

ListColumn = tuple[np.ndarray, np.ndarray]  # offsets by subgraph, and values


def induce_subgraphs(
    graph: Graph, users: ListColumn, items: ListColumn, level_count: int
) -> dict[str, pa.Array]:
    """Return the `users`, `items` and `cells` columns of the subgraphs on `users` and `items`."""
    dtype = np.dtype(np.uint8 if level_count <= 16 else np.uint16)
    item_count, bits = graph.by_item.node_count, 4 * dtype.itemsize
    offsets, cells = _induce_edges(graph.by_user, item_count, users, items, bits)
    return {
        "users": to_list_array(*users),
        "items": to_list_array(*items),
        "cells": to_list_array(offsets, cells.astype(dtype)),
    }


class EdgeList(NamedTuple):
    offsets: np.ndarray
    user_E: np.ndarray
    item_E: np.ndarray
    level_E: np.ndarray


def decode_edges(
    subgraphs: pa.RecordBatch, first_user_G: np.ndarray, first_item_G: np.ndarray
) -> EdgeList:
    """Decode `cells`, numbering each subgraph's nodes from `first_user_G` and `first_item_G`."""
    width_G = np.diff(get_list_column(subgraphs, "items")[0])
    cell_lists = get_list_column(subgraphs, "cells")
    return _decode_cells(cell_lists, width_G, np.array(first_user_G), np.array(first_item_G))


@compile_kernel(nogil=True)
def _induce_edges(
    by_user: Adjacency, item_count: int, user_lists: ListColumn, item_lists: ListColumn, bits: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the offsets and `cells` of the subgraphs. Takes O(items · log degree) per user."""
    (user_offsets, users), (item_offsets, items) = user_lists, item_lists
    indptr, neighbors, levels = by_user.indptr, by_user.neighbours, by_user.levels
    offsets = np.zeros(len(user_offsets), np.int64)
    # Allocate for dense blocks; only the pages that are written become resident.
    capacity = size = 0
    for g in range(len(offsets) - 1):
        height = user_offsets[g + 1] - user_offsets[g]
        capacity += height * (item_offsets[g + 1] - item_offsets[g])
    cells = np.empty(capacity, np.uint16)
    column_I = np.zeros(item_count, np.uint16)  # an item's column in this subgraph, or 0
    hits = np.empty(len(items) + 1, np.uint64)
    for g in range(len(offsets) - 1):
        subgraph_users = users[user_offsets[g] : user_offsets[g + 1]]
        subgraph_items = items[item_offsets[g] : item_offsets[g + 1]]
        width = len(subgraph_items)
        for k in range(width):
            column_I[subgraph_items[k]] = k
        next_cell = 0
        for row, user in enumerate(subgraph_users):
            start, end = indptr[user], indptr[user + 1]
            count = np.uint64(0)
            prefetch_row(by_user, subgraph_users[min(row + 1, len(subgraph_users) - 1)])
            if end - start <= SEARCH_FACTOR * width:
                for edge in range(np.uint64(start), np.uint64(end)):
                    # Branchless: always write, and advance only on a hit.
                    hits[count] = edge
                    count += np.uint64(column_I[np.uint32(neighbors[edge])] != 0)
            else:
                count = _search_row(neighbors, start, end, subgraph_items[1:], hits)
            if row > 0:  # the target item is column 0; in row 0 that is the hidden edge
                level = levels[find_edge(by_user, user, subgraph_items[0])]
                size = _append_cell(cells, size, row * width - next_cell, level, bits)
                next_cell = row * width + 1
            for hit in range(count):
                cell = row * width + column_I[np.uint32(neighbors[hits[hit]])]
                size = _append_cell(cells, size, cell - next_cell, levels[hits[hit]], bits)
                next_cell = cell + 1
        for item in subgraph_items:
            column_I[item] = 0
        offsets[g + 1] = size
    return offsets, cells[:size]


@jitable_inline
def _search_row(
    neighbors: np.ndarray, start: int, end: int, items: np.ndarray, hits: np.ndarray
) -> np.uint64:
    """Write the indices of the `items` found in `neighbors[start:end]` to `hits`; return the count.

    The slice must not be empty, and the indices refer to `neighbors`. The binary searches are
    interleaved, so that their memory loads overlap.
    """
    for k in range(len(items)):
        hits[k] = start
    length, count = np.uint64(end - start), np.uint64(0)
    while length > 1:
        half = length >> np.uint64(1)
        for k in range(len(items)):
            hits[k] += half * np.uint64(neighbors[hits[k] + half] <= items[k])
        length -= half
    for k in range(len(items)):
        hits[count] = edge = hits[k]
        count += np.uint64(neighbors[edge] == items[k])
    return count


@jitable_inline
def _append_cell(cells: np.ndarray, size: int, gap: int, level: int, bits: int) -> int:
    max_gap = (1 << bits) - 1
    while gap >= max_gap:
        cells[np.uint64(size)] = max_gap << bits
        size, gap = size + 1, gap - max_gap
    cells[np.uint64(size)] = gap << bits | level
    return size + 1


@compile_kernel(nogil=True)
def _decode_cells(
    cell_lists: ListColumn, width_G: np.ndarray, first_user_G: np.ndarray, first_item_G: np.ndarray
) -> EdgeList:
    """Decode `cell_lists`. Every non-target user rated the target item, so no gap skips a row."""
    offsets, cells = cell_lists
    user_E, item_E = np.empty(len(cells), np.int32), np.empty(len(cells), np.int32)
    level_E, edge_offsets = np.empty(len(cells), np.uint8), np.zeros(len(offsets), np.int64)
    bits, e = 4 * cells.itemsize, np.uint64(0)
    max_gap = (1 << bits) - 1
    for g in range(len(width_G)):
        user, first_item, width, k = first_user_G[g], first_item_G[g], width_G[g], -1
        for index in range(np.uint64(offsets[g]), np.uint64(offsets[g + 1])):
            gap = cells[index] >> bits
            k += gap + (gap < max_gap)
            user, k = user + (k >= width), k - width if k >= width else k
            user_E[e], item_E[e], level_E[e] = user, first_item + k, cells[index] & max_gap
            e += np.uint64(gap < max_gap)
        edge_offsets[g + 1] = e
    return EdgeList(edge_offsets, user_E[:e], item_E[:e], level_E[:e])
