r"""EASE (Steck, 2019): a ridge regression of each item on the user's other items.

.. math:: P = (X^\top X + \lambda I)^{-1}, \quad B_{ij} = -P_{ij} / P_{jj}, \quad B_{jj} = 0

X is the binary interaction matrix; rating values are ignored.
"""

from typing import cast

import numpy as np
import scipy.linalg
import torch
from scipy.sparse import csr_array
from torch import Tensor

from distmc.config.baselines import EASESettings
from distmc.dataset.prepared import PreparedDataset
from distmc.errors import DistmcError
from distmc.evaluation.ranking import compute_discounts, compute_target_ranks
from distmc.graph.csr import Graph
from distmc.models.base import EpochRecord
from distmc.models.baselines.bias_model import BiasModel
from distmc.models.scorer import ItemScoreFunction, get_pairs
from distmc.runtime.arrow import to_record_batch

# The weight matrix B is dense: 0.9 GB at this size, and the inverse needs another 1.8 GB.
MAX_ITEMS = 15_000
USERS_PER_CHUNK = 512
VALID_SAMPLE_SIZE = 20_000  # validation ratings used to select the penalty
WEIGHT_KEY = "items"


class EASE(BiasModel):
    @classmethod
    def fit(cls, data: PreparedDataset) -> tuple[dict[str, Tensor], EpochRecord]:
        graph, penalties = data.graph, cast(EASESettings, data.config.model).penalties
        penalty = penalties[len(penalties) // 2]
        if "valid" in data.ratings.sizes and len(penalties) > 1:
            pairs = get_pairs(to_record_batch(data.get_pairs("valid").slice(0, VALID_SAMPLE_SIZE)))
            penalty = max(penalties, key=lambda p: compute_dcg(graph, p, *pairs))
        return {WEIGHT_KEY: torch.from_numpy(fit_weights(graph, penalty))}, {"penalty": penalty}

    def score_pairs(self, user_B: np.ndarray, item_B: np.ndarray, time_B: np.ndarray) -> np.ndarray:
        weight_II, graph = self.weights[WEIGHT_KEY].numpy(), self.context.graph
        user_U, row_B = np.unique(user_B, return_inverse=True)
        item_B = np.minimum(item_B.astype(np.uint32), len(weight_II))
        score_B = np.empty(len(user_B))
        for start in range(0, len(user_U), USERS_PER_CHUNK):
            in_chunk_B = (row_B >= start) & (row_B < start + USERS_PER_CHUNK)
            score_UI = score_all_items(weight_II, graph, user_U[start : start + USERS_PER_CHUNK])
            score_B[in_chunk_B] = score_UI[row_B[in_chunk_B] - start, item_B[in_chunk_B]]
        return score_B

    def create_score_function(self, user_U: np.ndarray, time: float) -> ItemScoreFunction:
        score_UI = score_all_items(self.weights[WEIGHT_KEY].numpy(), self.context.graph, user_U)
        return lambda item_I: torch.from_numpy(score_UI[:, item_I])


def fit_weights(graph: Graph, penalty: float) -> np.ndarray:
    """Return the weight matrix B for lambda = `penalty`.

    Raises `DistmcError` if `graph` has more than `MAX_ITEMS` items.
    """
    if (item_count := graph.by_item.node_count) > MAX_ITEMS:
        raise DistmcError(
            f"ease supports at most {MAX_ITEMS:,} items, because its weight matrix is dense, but "
            f"the data has {item_count:,}; increase data.core, or choose another model"
        )
    user_U = np.arange(graph.by_user.node_count)
    x_UI = _get_interactions(graph, user_U, item_count).astype(np.float64)
    gram_II = (x_UI.T @ x_UI).toarray()
    gram_II[np.diag_indices(item_count)] += penalty
    weight_II = scipy.linalg.inv(gram_II, overwrite_a=True, check_finite=False)
    weight_II /= -weight_II.diagonal().copy()
    np.fill_diagonal(weight_II, 0)
    return np.ascontiguousarray(weight_II, np.float32)


def score_all_items(weight_II: np.ndarray, graph: Graph, user_U: np.ndarray) -> np.ndarray:
    """Return a users-by-items score matrix, with a final zero column for unknown items.

    Popularity breaks ties, so it determines the ranking for an unknown user.
    """
    score_UI = _get_interactions(graph, user_U, len(weight_II)) @ weight_II
    score_UI += 1e-9 * graph.by_item.degrees[: len(weight_II)]
    return np.pad(score_UI, ((0, 0), (0, 1)))


def compute_dcg(graph: Graph, penalty: float, user_B: np.ndarray, item_B: np.ndarray) -> float:
    """Fit with `penalty`, and return the mean DCG of the pairs (`user_B`, `item_B`).

    Each item is ranked among the items that its user has not rated in `graph`.
    """
    weight_II, discounts = fit_weights(graph, penalty), []
    for rows in np.array_split(np.arange(len(user_B)), 1 + len(user_B) // USERS_PER_CHUNK):
        score_BI = score_all_items(weight_II, graph, user_B[rows])[:, :-1]
        score_BI[_get_interactions(graph, user_B[rows], len(weight_II)).nonzero()] = -np.inf
        target_B1 = np.take_along_axis(score_BI, item_B[rows, None], axis=1)
        rank_B = compute_target_ranks(torch.from_numpy(score_BI), torch.from_numpy(target_B1))
        discounts.append(compute_discounts(rank_B.double()))
    return float(torch.cat(discounts).mean())


def _get_interactions(graph: Graph, user_U: np.ndarray, item_count: int) -> csr_array:
    """Return the rows `user_U` of the interaction matrix X, truncated to `item_count` columns."""
    by_user = graph.by_user
    edge_E, indptr = by_user.add_oov_row().get_edge_indices(by_user.map_unknown_to_oov(user_U))
    item_E, shape = by_user.neighbours[edge_E], (len(user_U), graph.by_item.node_count)
    return csr_array((np.ones(len(item_E), "f4"), item_E, indptr), shape)[:, :item_count]
