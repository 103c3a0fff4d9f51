"""The global mean plus user and item biases: the baseline, and the fallback for unknown ids."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from distmc.data.rating_scale import RatingScale
from distmc.graph.assembly import RANGE_EDGES, iterate_node_ranges
from distmc.graph.csr import Adjacency, Graph
from distmc.runtime.executor import map_parallel
from distmc.runtime.kernel_cache import compile_kernel

SHRINKAGE = 5.0  # the ridge penalty, equal to this many extra ratings with zero residual
ITERATION_COUNT = 10


@dataclass(frozen=True)
class Biases:
    scale: RatingScale
    mean: float
    user: np.ndarray
    item: np.ndarray

    @classmethod
    def fit(cls, graph: Graph, scale: RatingScale) -> "Biases":
        """Fit the biases to `graph` by ridge regression, solved with alternating least squares."""
        rows, count_R = graph.by_user, np.zeros(len(scale))
        for nodes in iterate_node_ranges(rows):
            count_R += np.bincount(rows.slice_rows(nodes).levels, minlength=len(scale))
        mean = float(count_R @ scale.values) / len(rows.levels)
        all_nodes = (np.arange(rows.node_count, dtype=np.int32) for rows in graph.adjacencies)
        return cls(scale, mean, np.empty(0), np.empty(0)).refit_nodes(graph, *all_nodes)

    def refit_nodes(self, graph: Graph, users: np.ndarray, items: np.ndarray) -> "Biases":
        """Return a copy with `users` and `items` refitted on `graph`, which may have new nodes."""
        user = np.pad(self.user, (0, graph.by_user.node_count - len(self.user)))
        item = np.pad(self.item, (0, graph.by_item.node_count - len(self.item)))
        for _ in range(ITERATION_COUNT):
            _update_in_chunks(item, items, graph.by_item, self.scale.values - self.mean, user)
            _update_in_chunks(user, users, graph.by_user, self.scale.values - self.mean, item)
        return replace(self, user=user, item=item)

    def predict(self, user: np.ndarray, item: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return expected ratings and level indices. An out-of-range index has zero bias."""
        prediction = np.full(len(user), self.mean)
        for indices, bias in ((user, self.user), (item, self.item)):
            in_range = (indices >= 0) & (indices < len(bias))
            prediction[in_range] += bias[indices[in_range]]
        return prediction.clip(self.scale.low, self.scale.high), self.scale.find_levels(prediction)


def _update_in_chunks(bias: np.ndarray, nodes: np.ndarray, rows: Adjacency, *others: Any) -> None:
    """Update `bias` for the sorted `nodes`, without keeping a mapped graph resident."""

    def update_chunk(chunk: range) -> None:
        _update_biases(bias, nodes[chunk.start : chunk.stop], rows, *others)

    if len(nodes) == rows.node_count and len(rows.levels) > RANGE_EDGES:
        list(map_parallel(update_chunk, iterate_node_ranges(rows)))
    else:
        update_chunk(range(len(nodes)))


@compile_kernel(nogil=True)
def _update_biases(
    bias: np.ndarray,
    nodes: np.ndarray,
    rows: Adjacency,
    centered_R: np.ndarray,
    other_bias: np.ndarray,
) -> None:
    for node in nodes:
        start, end = rows.indptr[node], rows.indptr[node + 1]
        total = 0.0
        for edge in range(np.uint64(start), np.uint64(end)):
            total += centered_R[rows.levels[edge]] - other_bias[np.uint32(rows.neighbours[edge])]
        bias[node] = total / (end - start + SHRINKAGE)
