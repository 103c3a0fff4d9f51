"""Featurized subgraphs: the rows of `subgraph_format.py`, with features and ranking candidates.

A row has these additional columns:

- `user_features`, `item_features`: the NODE_FEATURES of each node.
- `context`: the SUMMARY_FEATURES of both targets, a timestamp flag and the normalized time.
- `walks`: WALK_FEATURES values for the pair's item, and then for each negative.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from distmc.config import SamplingSettings
from distmc.data.rating_scale import RatingScale
from distmc.features import neighbors, targets
from distmc.features.neighbors import NODE_FEATURES, SUMMARY_FEATURES, SubgraphNodes
from distmc.features.node_statistics import NodeTable, build_node_tables
from distmc.features.quantization import quantize_features
from distmc.features.similarity_cache import SimilarityCache
from distmc.features.targets import TargetBatch, TargetBuffers
from distmc.features.walks import WalkRequests, compute_walk_features
from distmc.graph.csr import Extent, Graph
from distmc.runtime.arrow import get_column, to_fixed_size_list, to_list_array
from distmc.runtime.jit import jitable_no_alloc, kernel
from distmc.runtime.random import draw_uniform_float, seed_stream
from distmc.sampling.negatives import compute_oov_weight, sample_negatives
from distmc.sampling.subgraph_format import induce_subgraphs

CONTEXT_FEATURES = 2 * len(SUMMARY_FEATURES) + 2
COLD_START_FRACTION = 0.01  # probability of hiding the user's ratings, and likewise the item's
MAX_LEAD_FRACTION = 0.15  # of the timeline, from a simulated end of the data to a later request

_AUGMENT, _NEGATIVES, _USERS, _ITEMS = (np.uint64(salt << 40) for salt in range(4))


class _RequestTimes(NamedTuple):
    time_G: np.ndarray  # the request time for the rating head, or NaN
    # The rating head reads the user's and the item's ratings before these two cutoffs, and the
    # ranker reads all ratings before the third.
    user_cutoff_G: np.ndarray
    item_cutoff_G: np.ndarray
    ranker_cutoff_G: np.ndarray


@dataclass(frozen=True)
class FeatureSubgraphSampler:
    """Samples featurized subgraphs. An index outside the graph is a node without ratings."""

    graph: Graph
    scale: RatingScale
    settings: SamplingSettings
    seed: int
    extent: Extent  # the training graph's extent; `graph` may have ratings that were added later

    def extract_subgraphs(
        self, pairs: pa.RecordBatch, pass_index: int = 0, training: bool = False
    ) -> pa.RecordBatch:
        """Return one row per pair, with sampled negatives if `pairs` has a `rating` column.

        With `training`, some pairs are augmented to simulate a missing timestamp, a request after
        the end of the data, or a cold start.
        """
        timeline, has_ratings = self.graph.clock, "rating" in pairs.schema.names
        user_G = self.graph.by_user.map_unknown_to_oov(get_column(pairs, "user"))
        item_G = self.graph.by_item.map_unknown_to_oov(get_column(pairs, "item"))
        time_G = np.full(len(pairs), np.nan)
        if len(timeline):
            time_G = np.array(get_column(pairs, "time"))
        seeds = self.extent.get_seed_indices(user_G, item_G)
        state_G = seed_stream(np.full(len(pairs), self.seed << 32 | pass_index, np.uint64), *seeds)
        times = _build_times(time_G)
        if training:
            times = _augment_times(timeline, time_G, state_G, self.settings)
        columns = self._build_columns(user_G, item_G, state_G, times)

        candidate_GC = item_G[:, None].repeat(1 + self.settings.negatives * has_ratings, axis=1)
        if has_ratings:
            graph, oov_weight = self._oov_graph, self._oov_weight
            sample_negatives(graph, oov_weight, user_G, state_G + _NEGATIVES, candidate_GC)
        walks_GCF = self._compute_walks(user_G, times.ranker_cutoff_G, time_G, candidate_GC)
        columns["walks"] = to_fixed_size_list(walks_GCF)
        return pa.record_batch(columns | ({"rating": pairs["rating"]} if has_ratings else {}))

    def compute_ranker_features(
        self, user_G: np.ndarray, candidate_GC: np.ndarray, time: float
    ) -> np.ndarray:
        """Return the walk features at `time` of candidates that the users have not rated."""
        user_G, time_G = self.graph.by_user.map_unknown_to_oov(user_G), np.full(len(user_G), time)
        candidate_GC = self.graph.by_item.map_unknown_to_oov(candidate_GC)
        cutoff_G = _build_times(time_G).ranker_cutoff_G
        return self._compute_walks(user_G, cutoff_G, time_G, candidate_GC)

    def _compute_walks(
        self, user_G: np.ndarray, cutoff_G: np.ndarray, time_G: np.ndarray, candidate_GC: np.ndarray
    ) -> np.ndarray:
        normalized_G = self._normalize_time(cutoff_G)
        requests = WalkRequests(user_G, cutoff_G, time_G, normalized_G, candidate_GC)
        return compute_walk_features(self._oov_graph, self._node_tables[0].values, requests)

    def _build_columns(
        self, user_G: np.ndarray, item_G: np.ndarray, state_G: np.ndarray, times: _RequestTimes
    ) -> dict[str, pa.Array]:
        (users, items), (time_G, user_cutoff_G, item_cutoff_G, _) = self._node_tables, times
        user_cache, item_cache = self._similarity_cache.get_node_caches(len(user_G))
        user_nodes, item_nodes, context_GF = _featurize_pairs(
            TargetBatch(users, user_cache, user_G, time_G, user_cutoff_G, state_G + _USERS),
            TargetBatch(items, item_cache, item_G, time_G, item_cutoff_G, state_G + _ITEMS),
            self._normalize_time(time_G),
            self.settings.neighbours,
            self.settings.considered,
        )
        user_lists = user_nodes.offsets, user_nodes.indices[: user_nodes.offsets[-1]]
        item_lists = item_nodes.offsets, item_nodes.indices[: item_nodes.offsets[-1]]
        columns = induce_subgraphs(self._oov_graph, user_lists, item_lists, len(self.scale))
        for node_type, nodes in (("user", user_nodes), ("item", item_nodes)):
            offsets = nodes.offsets * len(NODE_FEATURES)
            columns[f"{node_type}_features"] = to_list_array(offsets, nodes.features[: offsets[-1]])
        return columns | {"context": to_fixed_size_list(context_GF)}

    def _normalize_time(self, time_G: np.ndarray) -> np.ndarray:
        """Map times to [-2, 2] by their quantile in the training data, and NaN to 0."""
        quantiles = self.extent.time_quantiles or [0]
        normalized_G = np.interp(time_G, quantiles, np.linspace(-2, 2, len(quantiles)))
        return np.where(np.isnan(time_G), 0, normalized_G)

    @cached_property
    def _node_tables(self) -> list[NodeTable]:
        return build_node_tables(self.graph, self.scale)

    @cached_property
    def _similarity_cache(self) -> SimilarityCache:
        return SimilarityCache(*self._node_tables)

    @cached_property
    def _oov_graph(self) -> Graph:
        """The graph with an empty row for unknown users, and one for unknown items."""
        return Graph(self._node_tables[0].rows, self._node_tables[1].rows, self.graph.clock)

    @cached_property
    def _oov_weight(self) -> int:
        return compute_oov_weight(self.graph.by_item)


def _build_times(time_G: np.ndarray) -> _RequestTimes:
    """Return the request times `time_G` and their cutoffs, without augmentation.

    The user and item cutoffs are infinite, and the ranker's cutoff is the request time.
    """
    infinity_G = np.full(len(time_G), np.inf)
    return _RequestTimes(time_G, infinity_G, infinity_G, np.fmin(time_G, infinity_G))


def _augment_times(
    timeline: np.ndarray, time_G: np.ndarray, state_G: np.ndarray, settings: SamplingSettings
) -> _RequestTimes:
    """Randomly drop request times, move cutoffs earlier, and hide a user's or item's ratings."""
    mode_G, lead_G, cold_start_G = (draw_uniform_float(state_G + _AUGMENT, n) for n in range(3))
    cutoff_G = np.full(len(time_G), np.inf)
    # No rating precedes the first timestamp, which a bulk import may share: use no cutoff there.
    has_past_G = time_G > timeline.min(initial=np.inf)
    if (is_future_G := has_past_G & (mode_G < settings.ahead)).any():
        lead_G = (MAX_LEAD_FRACTION * len(timeline) * lead_G**2).astype(int)
        hour_G = (timeline.searchsorted(time_G) - lead_G).clip(0, len(timeline) - 1)
        cutoff_G[is_future_G] = np.minimum(time_G, timeline[hour_G])[is_future_G]
    return _RequestTimes(
        time_G=np.where(mode_G >= 1 - settings.untimed, np.nan, time_G),
        user_cutoff_G=np.where(cold_start_G < COLD_START_FRACTION, -np.inf, cutoff_G),
        item_cutoff_G=np.where(cold_start_G >= 1 - COLD_START_FRACTION, -np.inf, cutoff_G),
        ranker_cutoff_G=np.where(has_past_G, np.minimum(time_G, cutoff_G), np.inf),
    )


@kernel
def _featurize_pairs(
    users: TargetBatch, items: TargetBatch, normalized_G: np.ndarray, limit: int, pool_size: int
) -> tuple[SubgraphNodes, SubgraphNodes, np.ndarray]:
    """Return the subgraphs' users, items and context features, with up to `limit` neighbors."""
    outputs = (
        neighbors.allocate_nodes(len(normalized_G), limit),
        neighbors.allocate_nodes(len(normalized_G), limit),
        np.empty((len(normalized_G), CONTEXT_FEATURES), np.int8),
    )
    buffers = (
        targets.allocate_buffers(users, items.table),
        targets.allocate_buffers(items, users.table),
        neighbors.allocate_workspace(limit, pool_size),
        np.empty(2, np.float32),
    )
    _write_pair_features(users, items, normalized_G, buffers, outputs)
    return outputs


@jitable_no_alloc
def _write_pair_features(
    users: TargetBatch,
    items: TargetBatch,
    normalized_G: np.ndarray,
    buffers: tuple[TargetBuffers, TargetBuffers, neighbors.Workspace, np.ndarray],
    outputs: tuple[SubgraphNodes, SubgraphNodes, np.ndarray],
) -> None:
    user_buffers, item_buffers, workspace, request_F = buffers
    user_nodes, item_nodes, context_GF = outputs
    width = len(SUMMARY_FEATURES)
    for g, time in enumerate(users.time_G):
        user = targets.load_target(users, items, g, user_buffers)
        item = targets.load_target(items, users, g, item_buffers)
        neighbors.featurize_neighbors(user, item, workspace, item_nodes, g)
        quantize_features(workspace.summary_F, context_GF[g, :width])
        neighbors.featurize_neighbors(item, user, workspace, user_nodes, g)
        quantize_features(workspace.summary_F, context_GF[g, width : 2 * width])
        request_F[0], request_F[1] = not np.isnan(time), normalized_G[g]
        quantize_features(request_F, context_GF[g, 2 * width :])
        targets.clear_marks(user)
        targets.clear_marks(item)
