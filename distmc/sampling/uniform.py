"""Enclosing subgraphs (Zhang and Chen, 2020), extracted from the graph into Arrow rows.

The subgraph of a pair has the target user and a sample of the item's other raters, the target item
and a sample of the user's other items, and every rating between them except the pair's own.

`subgraph_format.py` describes the rows. Suffix G is subgraphs.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from distmc.graph.csr import Adjacency, Extent, Graph
from distmc.graph.lookup import find_edge, find_lower_bound
from distmc.runtime.arrow import get_column
from distmc.runtime.jit import jitable_inline
from distmc.runtime.kernel_cache import compile_kernel
from distmc.runtime.random import mix_bits
from distmc.sampling.subgraph_format import induce_subgraphs

# In a row up to this multiple of `max_neighbors`, sampled offsets are marked in a mask and scanned.
SCAN_FACTOR = 32


class UniformSubgraphSampler(NamedTuple):
    """Samples neighbors uniformly. A subgraph does not depend on its batch or thread."""

    graph: Graph
    level_count: int
    max_neighbors: int
    seed: int
    extent: Extent  # the training graph's extent

    def extract_subgraphs(
        self, pairs: pa.RecordBatch, pass_index: int = 0, training: bool = False
    ) -> pa.RecordBatch:
        """Return the subgraphs of `pairs` in pass `pass_index`, with their `rating` if present.

        Raises `IndexError` if a user or item index is outside the graph.
        """
        user_G, item_G = (get_column(pairs, name).astype(np.int32) for name in ("user", "item"))
        for indices, rows in zip((user_G, item_G), self.graph.adjacencies, strict=True):
            if (indices.view(np.uint32) >= rows.node_count).any():
                raise IndexError(f"a pair's user or item index is not in [0, {rows.node_count})")
        seed = np.full(1, self.seed << 32 | pass_index, np.uint64)
        by_user, by_item = self.graph.adjacencies
        keys = self.extent.get_seed_indices(user_G, item_G)
        user_key, item_key = (key.astype(np.uint64) for key in keys)
        user_state_G = mix_bits(mix_bits(seed) ^ (item_key << 33 | user_key << 1))
        item_state_G = mix_bits(mix_bits(seed) ^ (user_key << 33 | item_key << 1 | 1))
        users = _sample_neighbors(by_item, item_G, user_G, self.max_neighbors, user_state_G)
        items = _sample_neighbors(by_user, user_G, item_G, self.max_neighbors, item_state_G)
        columns = induce_subgraphs(self.graph, users, items, self.level_count)
        if "rating" in pairs.schema.names:
            columns["rating"] = pairs["rating"]
        return pa.record_batch(columns)


@jitable_inline
def _sample_indices(sample: np.ndarray, bound: int, state: np.uint64, mask: np.ndarray) -> None:
    """Fill `sample` with distinct sorted integers below `bound`, by Floyd's algorithm.

    If `mask` is long enough, marking draws in it replaces the slower sorted insertion.
    """
    use_mask = bound <= len(mask)
    for count in range(len(sample)):
        upper = bound - len(sample) + count
        draw = int(np.int64(mix_bits(state + np.uint64(count)) % np.uint64(upper + 1)))
        if use_mask:
            mask[np.uint64(upper if mask[np.uint64(draw)] else draw)] = 1
            continue
        index = find_lower_bound(sample, 0, count, draw)
        if index < count and sample[index] == draw:
            draw, index = upper, count
        for k in range(count, index, -1):
            sample[k] = sample[k - 1]
        sample[index] = draw
    value = size = np.uint64(0)
    while use_mask and size < len(sample):
        sample[size] = value
        size += mask[value]
        mask[value] = 0
        value += np.uint64(1)


@compile_kernel(nogil=True)
def _sample_neighbors(
    rows: Adjacency, node_G: np.ndarray, target_G: np.ndarray, limit: int, state_G: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return a list per subgraph, as offsets and nodes: `target_G`, then neighbors of `node_G`.

    Up to `limit` neighbors are sampled. The edge to the target is skipped, so the sample is the
    same as in a graph without that edge, and training subgraphs have the same distribution as test
    subgraphs.
    """
    capacity = 0
    for node in node_G:
        capacity += 1 + min(limit, rows.indptr[node + 1] - rows.indptr[node])
    offsets, nodes = np.zeros(len(node_G) + 1, np.int64), np.empty(capacity, np.int32)
    mask = np.zeros(SCAN_FACTOR * limit, np.uint8)
    for g in range(len(node_G)):
        node, target = node_G[g], target_G[g]
        start, end = rows.indptr[node], rows.indptr[node + 1]
        target_edge = find_edge(rows, node, target)
        other_count = end - start - (target_edge >= 0)
        offsets[g + 1] = offsets[g] + 1 + min(limit, other_count)
        nodes[offsets[g]] = target
        sample = nodes[offsets[g] + 1 : offsets[g + 1]]
        if other_count > limit:
            _sample_indices(sample, other_count, state_G[g], mask)
        for k in range(len(sample)):
            edge = start + (sample[k] if other_count > limit else k)
            sample[k] = rows.neighbours[edge + (0 <= target_edge <= edge)]
    return offsets, nodes[: offsets[-1]]
