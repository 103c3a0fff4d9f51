"""The rating graph as memory-mapped CSR arrays, in both directions."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

TIME_QUANTILE_COUNT = 65


class Adjacency(NamedTuple):
    """CSR rows: `neighbours[indptr[n]:indptr[n + 1]]` are the sorted neighbors of node n.

    The names of all fields but `indptr` are the column names of a stored graph.
    """

    indptr: np.ndarray  # int64
    neighbours: np.ndarray  # int32
    levels: np.ndarray  # uint8 rating level of each edge
    # `times` and `order` are empty unless the ratings have at least two distinct timestamps.
    times: np.ndarray  # float64 timestamp of each edge; -inf if it is missing
    order: np.ndarray  # int32 offsets within each row, sorted by timestamp

    @property
    def node_count(self) -> int:
        return len(self.indptr) - 1

    @property
    def degrees(self) -> np.ndarray:
        return np.diff(self.indptr)

    def get_degrees(self, nodes: np.ndarray) -> np.ndarray:
        """Return the degree of each of `nodes`, or 0 for an out-of-range index."""
        nodes = self.map_unknown_to_oov(nodes)
        return self.indptr[np.minimum(nodes + 1, self.node_count)] - self.indptr[nodes]

    def get_row_slice(self, node: int) -> slice:
        return slice(self.indptr[node], self.indptr[node + 1])

    def get_neighbors(self, node: int) -> np.ndarray:
        return self.neighbours[self.get_row_slice(node)]

    def get_edge_indices(self, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the concatenated edge indices of the rows `nodes`, and each row's offset."""
        degrees = self.indptr[nodes + 1] - self.indptr[nodes]
        indptr = np.concatenate([[0], degrees.cumsum()])
        return np.arange(indptr[-1]) + (self.indptr[nodes] - indptr[:-1]).repeat(degrees), indptr

    def slice_rows(self, nodes: range) -> "Adjacency":
        """Return the rows `nodes`, renumbered from 0, without copying their edges."""
        indptr = self.indptr[nodes.start : nodes.stop + 1]
        edges = (array[indptr[0] : indptr[-1]] for array in self[1:])
        return Adjacency(make_readonly(indptr - indptr[0]), *edges)

    def add_oov_row(self) -> "Adjacency":
        """Return an adjacency with one more, empty row, which represents every unknown id."""
        return self._replace(indptr=make_readonly(np.append(self.indptr, self.indptr[-1])))

    def map_unknown_to_oov(self, nodes: np.ndarray) -> np.ndarray:
        """Replace out-of-range `nodes` with the out-of-vocabulary (OOV) index, `node_count`."""
        is_known = (nodes >= 0) & (nodes < self.node_count)
        return np.where(is_known, nodes, self.node_count).astype(np.int32)


class Extent(NamedTuple):
    """The node counts and time range of a graph. A model artifact stores it positionally."""

    user_count: int
    item_count: int
    time_quantiles: Sequence[float]  # quantiles of the timeline; empty without timestamps

    def get_seed_indices(self, user: np.ndarray, item: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices that seed each pair's random stream.

        They are `user` and `item` clamped to the node counts, because the index of an id that was
        added after training depends on which other ids were added.
        """
        return np.minimum(user, self.user_count), np.minimum(item, self.item_count)


class Graph(NamedTuple):
    by_user: Adjacency
    by_item: Adjacency
    clock: np.ndarray  # the timeline (see `timeline.py`); empty without timestamps

    @property
    def adjacencies(self) -> tuple[Adjacency, Adjacency]:
        return self.by_user, self.by_item

    @property
    def extent(self) -> Extent:
        fractions = np.linspace(0, 1, TIME_QUANTILE_COUNT)
        quantiles = np.quantile(self.clock, fractions).tolist() if len(self.clock) else []
        return Extent(self.by_user.node_count, self.by_item.node_count, quantiles)


def make_readonly(array: np.ndarray) -> np.ndarray:
    array.flags.writeable = False  # like a mapped array, so Numba compiles one specialization
    return array
