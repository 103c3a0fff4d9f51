"""Builds CSR rows from unsorted ratings."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distmc.data.rating_scale import RatingScale
from distmc.graph.csr import Adjacency, Graph, make_readonly
from distmc.graph.timeline import count_by_hour, drop_late_outliers
from distmc.runtime.arrow import get_column, pack_pairs
from distmc.runtime.kernel_cache import compile_kernel

NODE_TYPES = ("user", "item")


def build_graph(
    ratings: pa.Table,
    user_count: int,
    item_count: int,
    scale: RatingScale,
    has_timestamps: bool | None = None,
) -> Graph:
    """Build, in memory, the graph of encoded `ratings`, whose (user, item) pairs must be distinct.

    `has_timestamps` defaults to whether `ratings` has at least two distinct timestamps.
    """
    if has_timestamps is None:
        has_timestamps = len(get_time_extremes(ratings)) > 1
    by_user, by_item = (
        build_adjacency(select_edges(ratings, role, scale), range(count), has_timestamps)
        for role, count in zip(NODE_TYPES, (user_count, item_count), strict=True)
    )
    return Graph(by_user, by_item, make_readonly(drop_late_outliers(*count_by_hour(by_user.times))))


def get_time_extremes(ratings: pa.Table) -> set[float]:
    return set(pc.min_max(ratings["time"]).as_py().values()) - {None}


def select_edges(ratings: pa.Table, role: str, scale: RatingScale) -> pa.Table:
    """Return `ratings` as edges from the node `role`, with columns named as in `Adjacency`."""
    columns = {"node": ratings[role], "neighbours": ratings[NODE_TYPES[role == "user"]]}
    levels = scale.find_levels(get_column(ratings, "rating"))
    return pa.table(columns | {"levels": levels, "times": ratings["time"].fill_null(-np.inf)})


def sort_edges(edges: pa.Table, first_node: int) -> tuple[np.ndarray, ...]:
    """Return the columns of `edges` sorted by node and neighbor; nodes count from `first_node`."""
    node_E, *others = (get_column(edges, name) for name in edges.column_names)
    order = pack_pairs(node_E, others[0]).argsort()
    return node_E[order] - first_node, *(column[order] for column in others)


def build_adjacency(edges: pa.Table, nodes: range, has_timestamps: bool) -> Adjacency:
    """Return the rows `nodes`, given all of their `edges`."""
    node_E, neighbor_E, level_E, time_E = sort_edges(edges, nodes.start)
    indptr, time_E = compute_indptr(node_E, len(nodes)), time_E if has_timestamps else np.empty(0)
    arrays = indptr, neighbor_E, level_E, time_E, _argsort_rows(indptr, time_E)
    return Adjacency(*map(make_readonly, arrays))


def compute_indptr(node_E: np.ndarray, node_count: int) -> np.ndarray:
    """Return the row offsets of `node_E`; raise `ValueError` if an index is out of range."""
    indptr = np.zeros(node_count + 1, np.int64)
    np.cumsum(np.bincount(node_E, minlength=node_count), out=indptr[1:])
    return indptr


@compile_kernel(nogil=True)
def _argsort_rows(indptr: np.ndarray, times: np.ndarray) -> np.ndarray:
    order = np.empty(len(times), np.int32)
    for node in range(len(indptr) - 1 if len(times) else 0):
        start, end = indptr[node], indptr[node + 1]
        for k, offset in enumerate(np.argsort(times[start:end], kind="mergesort")):
            order[start + k] = offset
    return order
