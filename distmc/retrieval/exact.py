"""Exact retrieval, which scores the whole catalog one tile at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from distmc.graph.csr import Adjacency
from distmc.models.scorer import CatalogScorer
from distmc.retrieval.base import Candidates, select_top_items

TILE_USERS, TILE_ITEMS = 128, 4096
MAX_PENDING_TILES = 16  # merge the per-tile top items after this many tiles


@dataclass(frozen=True)
class ExactRetriever:
    """Ranks all allowed items by the weighted sum of the scores of `scorers`."""

    scorers: Sequence[tuple[float, CatalogScorer]]
    by_user: Adjacency
    is_exact: ClassVar = True

    def prepare_request(self, time: float, allowed_I: np.ndarray) -> tuple[float, np.ndarray]:
        """Return `time` and the sorted indices of the items in the mask `allowed_I`."""
        return time, np.flatnonzero(allowed_I)

    def retrieve_candidates(self, request: tuple, user_U: np.ndarray, count: int) -> Candidates:
        """Return the `count` highest-scoring unrated items of each user, with their scores."""
        time, item_I = request
        groups = np.split(user_U, range(TILE_USERS, len(user_U), TILE_USERS))
        tops = [self._search_tiles(users, item_I, count, time) for users in groups]
        item_UK, score_UK = (torch.cat(tensors).numpy() for tensors in zip(*tops, strict=True))
        return Candidates(item_UK, score_UK.astype(np.float64) + self.scorers[0][1].offset)

    def _search_tiles(
        self, user_U: np.ndarray, item_I: np.ndarray, count: int, time: float
    ) -> tuple[Tensor, Tensor]:
        functions = [(weight, s.create_score_function(user_U, time)) for weight, s in self.scorers]
        row_E, column_E = self._find_rated_pairs(user_U, item_I)
        tops = []
        for start in range(0, len(item_I), TILE_ITEMS):
            tile = item_I[start : start + TILE_ITEMS]
            terms = [score(tile).mul_(weight) for weight, score in functions]
            score_UI = sum(terms[1:], terms[0])
            in_tile_E = (column_E >= start) & (column_E < start + len(tile))
            score_UI[row_E[in_tile_E], column_E[in_tile_E] - start] = -np.inf
            item_UI = torch.from_numpy(tile).expand_as(score_UI)
            tops.append(select_top_items(item_UI, score_UI, count))
            if len(tops) > MAX_PENDING_TILES:
                tops = [_merge_top_items(tops, count)]
        return _merge_top_items(tops, count)

    def _find_rated_pairs(self, user_U: np.ndarray, item_I: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the coordinates of rated pairs in the matrix of `user_U` by sorted `item_I`."""
        edge_E, offsets = self.by_user.get_edge_indices(user_U)
        row_E = np.arange(len(user_U)).repeat(np.diff(offsets))
        item_E = self.by_user.neighbours[edge_E]
        column_E = item_I.searchsorted(item_E).clip(max=len(item_I) - 1)
        is_allowed_E = item_I[column_E] == item_E
        return row_E[is_allowed_E], column_E[is_allowed_E]


def _merge_top_items(tops: list[tuple[Tensor, Tensor]], count: int) -> tuple[Tensor, Tensor]:
    if len(tops) == 1:
        return tops[0]
    item_UC, score_UC = (torch.cat(tensors, dim=1) for tensors in zip(*tops, strict=True))
    return select_top_items(item_UC, score_UC, count)
