"""Non-personalized baselines: an item's rating count, in total or with time decay."""

from dataclasses import dataclass, field

import numpy as np
import torch

from distmc.graph.csr import Adjacency, Graph
from distmc.graph.lookup import count_edges_before
from distmc.graph.timeline import DAY
from distmc.models.baselines.bias_model import BiasModel
from distmc.models.scorer import ItemScoreFunction
from distmc.runtime.jit import kernel
from distmc.runtime.random import draw_uniform_float

EPSILON = 1e-12  # decayed weights below this are treated as zero


@dataclass(frozen=True)
class Popularity(BiasModel):
    # The scores for the most recent `time` argument.
    _item_scores: dict = field(default_factory=dict, init=False)

    def score_pairs(self, user_B: np.ndarray, item_B: np.ndarray, time_B: np.ndarray) -> np.ndarray:
        return compute_popularity(self.context.graph, item_B)

    def create_score_function(self, user_U: np.ndarray, time: float) -> ItemScoreFunction:
        if (score_I := self._item_scores.get(key := repr(time))) is None:  # repr, since NaN != NaN
            all_I = np.arange(self.context.graph.by_item.node_count)
            score_I = self.score_pairs(all_I, all_I, np.full(len(all_I), time))
            self._item_scores.clear()
            self._item_scores[key] = score_I
        return lambda item_I: torch.from_numpy(score_I[item_I]).repeat(len(user_U), 1)


class Trending(Popularity):
    def score_pairs(self, user_B: np.ndarray, item_B: np.ndarray, time_B: np.ndarray) -> np.ndarray:
        return compute_trending_scores(self.context.graph, item_B, time_B, self.settings.days)


def compute_popularity(graph: Graph, item_B: np.ndarray) -> np.ndarray:
    """Return each item's rating count, plus a tie-breaker in [0, 1)."""
    item_B = graph.by_item.map_unknown_to_oov(item_B)
    return graph.by_item.get_degrees(item_B) + _draw_tie_breakers(item_B)


def compute_trending_scores(
    graph: Graph, item_B: np.ndarray, time_B: np.ndarray, days: float
) -> np.ndarray:
    """Return the log of the decayed count of each item's ratings before `time_B`.

    A rating's weight is exp(-age / `days`). Without timestamps, there is no decay.
    """
    if not len(graph.clock):
        return np.log(compute_popularity(graph, item_B))
    item_B, cutoff_B = graph.by_item.map_unknown_to_oov(item_B), np.fmin(time_B, np.inf)
    # Clamp to the last timestamp, or all weights would underflow for a much later `time_B`.
    now_B = np.minimum(cutoff_B, graph.clock[-1])
    count_B = _sum_decayed_weights(graph.by_item.add_oov_row(), item_B, cutoff_B, now_B, days * DAY)
    return np.log(count_B + EPSILON * _draw_tie_breakers(item_B))


def _draw_tie_breakers(item_B: np.ndarray) -> np.ndarray:
    """Return a pseudo-random number in [0, 1) that depends only on the item."""
    return draw_uniform_float(item_B.astype(np.uint64), 0)


@kernel
def _sum_decayed_weights(
    by_item: Adjacency, item_B: np.ndarray, cutoff_B: np.ndarray, now_B: np.ndarray, tau: float
) -> np.ndarray:
    """Sum exp(-age / `tau`) over the ratings of each of `item_B` before `cutoff_B`.

    Ages are measured at `now_B`.
    """
    total_B = np.zeros(len(item_B))
    for b, item in enumerate(item_B):
        start = by_item.indptr[item]
        for k in range(count_edges_before(by_item, item, cutoff_B[b]) - 1, -1, -1):
            time = by_item.times[start + by_item.order[start + k]]
            weight = np.exp(min(time - now_B[b], 0.0) / tau)
            if weight < EPSILON:
                break
            total_B[b] += weight
    return total_B
