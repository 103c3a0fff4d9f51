"""The rating graph and biases that a model predicts from."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import pyarrow as pa

from distmc.data.rating_scale import RatingScale
from distmc.graph.csr import Extent, Graph
from distmc.graph.update import add_ratings
from distmc.models.biases import Biases
from distmc.runtime.arrow import get_column


@dataclass(frozen=True)
class InferenceContext:
    """The rating graph and the biases that a scorer predicts from.

    `graph` has the training ratings, and may also have held-out ratings and a request's history.
    """

    graph: Graph
    biases: Biases
    training_extent: Extent  # of the training graph
    base_graph: Graph | None = None  # `graph` before any `with_history`
    history_users: np.ndarray = field(default_factory=lambda: np.empty(0, np.int32))
    held_out: pa.Table | None = None  # encoded pairs in `graph` that were not trained on

    @classmethod
    def from_graph(cls, graph: Graph, scale: RatingScale, training_extent: Extent) -> Self:
        return cls(graph, Biases.fit(graph, scale), training_extent)

    @property
    def scale(self) -> RatingScale:
        return self.biases.scale

    def with_history(self, ratings: pa.Table, sizes: tuple[int, int]) -> Self:
        """Return a copy with the encoded `ratings` added, whose pairs must be distinct.

        `sizes` is the user count and the item count, including any new ids in `ratings`.
        """
        names = "user", "item", "rating", "time"
        user, item, rating, time = (get_column(ratings, name) for name in names)
        graph = add_ratings(self.graph, sizes, user, item, self.scale.find_levels(rating), time)
        return replace(
            self,
            graph=graph,
            biases=self.biases.refit_nodes(graph, np.unique(user), np.unique(item)),
            base_graph=self.base_graph or self.graph,
            history_users=np.union1d(self.history_users, user),
        )

    def is_known(self, node_type: int, indices: np.ndarray, inductive: bool) -> np.ndarray:
        """Return which `indices` of `node_type` (0 for users, 1 for items) the model can score.

        These are the trained ids and `history_users`; if `inductive`, every id with ratings.
        """
        rows = self.graph.adjacencies[node_type]
        count = rows.node_count if inductive else self.training_extent[:2][node_type]
        known = indices.astype(np.uint32) < count
        has_history = node_type == 0 and len(self.history_users)
        return known | np.isin(indices, self.history_users) if has_history else known
