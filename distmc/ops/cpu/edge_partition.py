"""Partitions a batch's edges to reduce the matrix multiplications of message passing.

A message can be multiplied by its level's weight before or after aggregation. Multiplying both
directions' messages at the same endpoint of each edge, its *aggregator*, costs two multiplications
per aggregating (node, level) and none at the other endpoint, the *neighbor*. A *block* is a range
of subgraphs that fits in a core's cache.
"""

from typing import NamedTuple

import numpy as np
from numba import prange

from distmc.ops.cpu.launch import choose_thread_count
from distmc.runtime.jit import jitable, parallel_kernel

# The size of a block, and the cost of one node, both measured in edges.
BLOCK_SIZE, NODE_SIZE = 2048, 4


class EdgePartition(NamedTuple):
    """Edges grouped by block, level and aggregator.

    Shape suffixes: B blocks, S aggregators, P edges sorted by aggregator.
    """

    node_range_B22: np.ndarray  # (start, stop) of each block's users and of its items
    level_offsets_BR: np.ndarray  # aggregator offsets, R + 1 per block
    node_S: np.ndarray
    neighbor_offsets_S: np.ndarray
    neighbor_P: np.ndarray
    edge_P: np.ndarray
    # For layers with `targets_only`. A target node is the aggregator of all of its edges.
    target_row_E: np.ndarray  # target * level_count + level, or -1 if the edge has no target
    neighbor_E: np.ndarray
    max_aggregator_count: int


def partition_edges(
    level_count: int,
    user_E: np.ndarray,
    item_E: np.ndarray,
    level_E: np.ndarray,
    edge_offsets: np.ndarray,
    node_offsets: np.ndarray,
) -> EdgePartition:
    graph_count, edge_count = len(edge_offsets) - 1, len(level_E)
    node_count_G = np.diff(node_offsets).reshape(2, graph_count).sum(0)
    size_G = edge_offsets[1:] + NODE_SIZE * node_count_G.cumsum()  # cumulative
    size, thread_count = size_G.max(initial=0), choose_thread_count(graph_count)
    # Every thread gets the same number of blocks, some of which may be empty.
    block_count = thread_count * -(-size // (thread_count * BLOCK_SIZE))
    start_B = size_G.searchsorted(np.arange(block_count) * size // max(block_count, 1))
    bounds = np.append(start_B, graph_count)
    graphs_B12 = np.stack([bounds[:-1], bounds[1:]], axis=1)[:, None]
    capacity = edge_count + block_count  # at most one aggregator per edge, plus block end offsets
    partition = EdgePartition(
        node_offsets[graphs_B12 + np.array([[0], [graph_count]])],
        np.empty((block_count, level_count + 1), np.int64),
        node_S=np.empty(capacity, np.uint32),
        neighbor_offsets_S=np.empty(capacity, np.uint32),
        neighbor_P=np.empty(edge_count, np.uint32),
        edge_P=np.empty(edge_count, np.uint32),
        target_row_E=np.empty(edge_count, np.int32),
        neighbor_E=np.empty(edge_count, np.int32),
        max_aggregator_count=0,
    )
    _fill_partition(tuple(partition), bounds, (user_E, item_E, level_E, edge_offsets, node_offsets))
    max_count = int(np.diff(partition.level_offsets_BR).max(initial=0))
    return partition._replace(max_aggregator_count=max_count)


@parallel_kernel
def _fill_partition(partition: tuple, bounds: np.ndarray, edges: tuple) -> None:
    for block in prange(len(bounds) - 1):
        start, stop = bounds[block], bounds[block + 1]
        _fill_block(EdgePartition(*partition), np.int64(block), start, stop, edges)


@jitable
def _fill_block(
    partition: EdgePartition, block: int, first_graph: int, end_graph: int, edges: tuple
) -> None:
    """Assign each level's non-target edges to the node type that needs fewer aggregators."""
    user_E, item_E, level_E, edge_offsets, node_offsets = edges
    graph_count, level_count = len(edge_offsets) - 1, partition.level_offsets_BR.shape[1] - 1
    first_user = partition.node_range_B22[block, 0, 0]
    first_item = partition.node_range_B22[block, 1, 0]
    user_count = partition.node_range_B22[block, 0, 1] - first_user
    node_count = user_count + partition.node_range_B22[block, 1, 1] - first_item
    first, end = edge_offsets[first_graph], edge_offsets[end_graph]
    # Indexed by (level, node). `count` first holds edge counts, then write offsets.
    used = np.zeros(level_count * node_count, np.int32)
    count = np.zeros(level_count * node_count, np.int32)
    cell_E, surplus_R = np.empty(end - first, np.uint32), np.zeros(level_count, np.int32)
    for g in range(first_graph, end_graph):
        target_user, target_item = node_offsets[g], node_offsets[graph_count + g]
        for e in range(np.uint64(edge_offsets[g]), np.uint64(edge_offsets[g + 1])):
            row = level_E[e] * node_count
            is_inner = (user_E[e] != target_user) & (item_E[e] != target_item)
            used[np.uint32(row + user_E[e] - first_user)] |= is_inner
            used[np.uint32(row + item_E[e] - first_item + user_count)] |= is_inner
        for level in range(level_count):
            surplus = 0
            for user in range(target_user, node_offsets[g + 1]):
                surplus += used[np.uint32(level * node_count + user - first_user)]
            for item in range(target_item, node_offsets[graph_count + g + 1]):
                surplus -= used[np.uint32(level * node_count + item - first_item + user_count)]
            surplus_R[level] = surplus
        for e in range(np.uint64(edge_offsets[g]), np.uint64(edge_offsets[g + 1])):
            user, item, level = user_E[e], item_E[e], level_E[e]
            on_user = (user == target_user) | ((item != target_item) & (surplus_R[level] <= 0))
            column = user - first_user if on_user else item - first_item + user_count
            cell = level * node_count + column
            cell_E[np.uint32(e - first)] = cell
            partition.neighbor_E[e] = item if on_user else user
            count[np.uint32(cell)] += 1
            target = g if user == target_user else graph_count + g if item == target_item else -1
            partition.target_row_E[e] = target * level_count + level if target >= 0 else -1
    aggregator, offset = first + block, first
    for level in range(level_count):
        partition.level_offsets_BR[block, level] = aggregator
        # Branch-free: every node is written, and overwritten unless it is an aggregator.
        for node in range(node_count):
            cell, index = np.uint32(level * node_count + node), np.uint32(aggregator)
            shift = first_user if node < user_count else first_item - user_count
            partition.node_S[index] = node + shift
            partition.neighbor_offsets_S[index] = offset
            degree, count[cell] = count[cell], offset
            aggregator += degree > 0
            offset += degree
    partition.level_offsets_BR[block, level_count] = aggregator
    partition.neighbor_offsets_S[aggregator] = offset
    for e in range(np.uint64(first), np.uint64(end)):
        cell = cell_E[np.uint32(e - first)]
        index = np.uint32(count[cell])
        count[cell] += 1
        partition.neighbor_P[index], partition.edge_P[index] = partition.neighbor_E[e], e
