"""Scores requests with a factor model's user and item vectors."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from distmc.config.models import ModelSettings
from distmc.graph.csr import Adjacency
from distmc.models.context import InferenceContext
from distmc.models.factorization import ordinal
from distmc.models.factorization.fold_in import FoldIn
from distmc.models.factorization.ordinal import FactorModel, ItemFactors, UserFactors
from distmc.models.scorer import (
    BiasScorer,
    ItemScoreFunction,
    Predictions,
    Scorer,
    get_pairs,
    is_pair_known,
)
from distmc.ops.precision import use_inference_mode
from distmc.runtime.arrow import get_column

CHUNK_SIZE = 1 << 13  # rows whose factors are computed at a time
PRIOR_USER_COUNT = 4096  # users sampled to estimate the fold-in prior
VARIANCE_MIDPOINT = 10  # rating count at which a new user's variance is halfway to a trained user's


@dataclass(frozen=True)
class Factors:
    """A `CatalogScorer` that looks up the factors of `model` for the ids in `context`."""

    model: FactorModel
    settings: ModelSettings
    context: InferenceContext
    _cache: dict = field(default_factory=dict)  # depends only on `model`, so contexts share it

    @property
    def offset(self) -> float:
        """The highest rating level, which score functions omit to preserve float32 precision."""
        return self.context.scale.means[-1]

    def get_user_factors(self, user_U: np.ndarray, time_U: np.ndarray) -> UserFactors:
        """Return the factors of `user_U` at `time_U`.

        Users in `context.history_users` are folded in, unless the model is inductive for users.
        """
        context = self.context
        if self.settings.inductive[0]:
            return self.model.compute_user_factors(user_U, time_U, context.graph)
        index_U = self._map_to_oov(0, user_U)
        factors = self.model.compute_user_factors(index_U, time_U, context.graph)
        history_U = np.isin(user_U, context.history_users)
        return self._fold_in_users(factors, user_U, history_U) if history_U.any() else factors

    def get_item_factors(self, item_I: np.ndarray) -> ItemFactors:
        item_count = self.context.training_extent.item_count
        # For a small subset of a large catalog, skip computing the full table.
        if "items" not in self._cache and 4 * len(item_I) < item_count > CHUNK_SIZE:
            return self.model.compute_item_factors(self._map_to_oov(1, item_I))
        all_items = self._get_all_item_factors()
        rows = torch.from_numpy(self._map_to_oov(1, item_I)).to(all_items.vector_ID.device)
        return ItemFactors(*(table.index_select(0, rows) for table in all_items))

    def create_score_function(self, user_U: np.ndarray, time: float) -> ItemScoreFunction:
        context, means = self.context, self.context.scale.means
        users = self.get_user_factors(user_U, np.full(len(user_U), time))
        gaps = np.diff(means).tolist()
        uses_biases = not self.settings.probabilistic
        unknown_rows = np.flatnonzero(uses_biases & ~context.is_known(0, user_U, False))
        self._get_all_item_factors()  # fill the cache, or each tile would recompute its items

        def score_items(item_I: np.ndarray) -> Tensor:
            items = self.get_item_factors(item_I)
            score_UI = ordinal.compute_gaps_to_max(users, items, gaps).neg_()
            for row in unknown_rows:
                fallback, _ = context.biases.predict(user_U[row].repeat(len(item_I)), item_I)
                score_UI[row] = torch.from_numpy(fallback - self.offset)
            return score_UI

        return score_items

    def compute_thresholds(self, user: int, item_E: np.ndarray) -> tuple[Tensor, Tensor] | None:
        if not self.settings.max_margin:
            return None
        users = self.get_user_factors(np.array([user]), np.array([np.nan]))
        return self.get_item_factors(item_E).vector_ID @ users.vector_UD[0], users.threshold_UT[0]

    def _get_all_item_factors(self) -> ItemFactors:
        if "items" not in self._cache:
            all_items = np.arange(self.context.training_extent.item_count + 1)
            chunks = np.array_split(all_items, 1 + len(all_items) // CHUNK_SIZE)
            parts = map(self.model.compute_item_factors, chunks)
            self._cache["items"] = ItemFactors(*map(torch.cat, zip(*parts, strict=True)))
        return self._cache["items"]

    def _map_to_oov(self, node_type: int, indices: np.ndarray) -> np.ndarray:
        count = self.context.training_extent[:2][node_type]
        return np.minimum(indices.astype(np.uint32), count).astype(np.int64)

    def _fold_in_users(
        self, factors: UserFactors, user_U: np.ndarray, history_U: np.ndarray
    ) -> UserFactors:
        """Shift the rows `history_U` of `factors` by the fitted effect of the request's history.

        A trained user's shift is the fit on `context.graph` minus the fit on `context.base_graph`.
        """
        context, fold_in = self.context, self._get_fold_in()
        assert context.base_graph is not None
        user_N, row_U = np.unique(user_U[history_U], return_inverse=True)
        is_new_N = user_N >= context.training_extent.user_count
        latent_NK = np.array([self._fit_user(context.graph.by_user, user) for user in user_N])
        for n in np.flatnonzero(~is_new_N):
            latent_NK[n] -= self._fit_user(context.base_graph.by_user, user_N[n])
        degree_N = context.graph.by_user.get_degrees(user_N)
        weight_U1 = (is_new_N * degree_N / (degree_N + VARIANCE_MIDPOINT))[row_U, None]
        vector_UD, threshold_UT, variance_US = (t.cpu().numpy().copy() for t in factors)
        vector_UD[history_U] += latent_NK[row_U] @ fold_in.vector_KD
        threshold_UT[history_U] += latent_NK[row_U] @ fold_in.threshold_KT
        variance_US[history_U] += weight_U1 * (fold_in.variance_S - variance_US[history_U])
        device, parts = factors.vector_UD.device, (vector_UD, threshold_UT, variance_US)
        return UserFactors(*(torch.from_numpy(part).to(device) for part in parts))

    def _fit_user(self, by_user: Adjacency, user: int) -> np.ndarray:
        row = by_user.get_row_slice(user)
        items = self.get_item_factors(by_user.neighbours[row])
        return self._get_fold_in().fit_coefficients(items, by_user.levels[row])

    def _get_fold_in(self) -> FoldIn:
        if "fold-in" not in self._cache:
            count, graph = self.context.training_extent.user_count, self.context.graph
            groups = np.arange(0, count, 1 + count // PRIOR_USER_COUNT), np.array([count])
            compute_factors = self.model.compute_user_factors
            factors = (compute_factors(u, np.full(len(u), np.nan), graph) for u in groups)
            self._cache["fold-in"] = FoldIn.from_users(*factors)
        return self._cache["fold-in"]


@dataclass(frozen=True)
class FactorScorer(Scorer):
    """The scorer of the factor models that have per-user embeddings."""

    factors: Factors
    context: InferenceContext

    @classmethod
    def from_model(
        cls, model: FactorModel, settings: ModelSettings, context: InferenceContext
    ) -> Self:
        return cls(Factors(model, settings, context), context)

    def with_context(self, context: InferenceContext) -> Self:
        return replace(self, factors=replace(self.factors, context=context), context=context)

    def get_factors(self) -> Factors:
        return self.factors

    @use_inference_mode()
    def predict(self, requests: pa.RecordBatch) -> Predictions:
        (user_B, item_B), time_B = get_pairs(requests), get_column(requests, "time")
        probability_BR = np.empty((len(requests), len(self.context.scale)), np.float32)
        # Sort by user, since one user's requests share computation within a chunk.
        order_B = np.argsort(user_B, kind="stable")
        for rows in np.array_split(order_B, 1 + len(user_B) // CHUNK_SIZE):
            users = self.factors.get_user_factors(user_B[rows], time_B[rows])
            items = self.factors.get_item_factors(item_B[rows])
            probability_BR[rows] = ordinal.compute_probabilities(users, items).cpu().numpy()
        known = is_pair_known(self.context, requests, self.factors.settings.inductive)
        predictions = Predictions.from_probabilities(probability_BR, self.context.scale, known)
        if self.factors.settings.probabilistic:
            return predictions
        fallback = BiasScorer(self.context).predict(requests)
        prediction = np.where(known, predictions.prediction, fallback.prediction)
        level = np.where(known, predictions.level, fallback.level)
        return Predictions(prediction, level, prediction, known)
