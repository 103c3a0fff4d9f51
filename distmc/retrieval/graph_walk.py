"""Retrieval by walks on the rating graph, backfilled with popular or highly rated items."""

from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import numpy as np

from distmc.graph.csr import Adjacency
from distmc.models.context import InferenceContext
from distmc.retrieval.base import Candidates
from distmc.retrieval.walk_kernels import compute_popularity, generate_candidates

WALK_FRACTION = 0.6  # maximum fraction of the candidates that come from walks


class WalkInputs(NamedTuple):
    """The arguments of `generate_candidates` that are the same for all users of a request."""

    cutoff: float
    allowed_I: np.ndarray
    prior_I: np.ndarray
    backfill: np.ndarray


@dataclass(frozen=True, eq=False)
class GraphWalkRetriever:
    """Retrieves items by walks, weighted by popularity if `by_popularity`, or else by item bias."""

    context: InferenceContext
    adjacencies: list[Adjacency]  # by user and by item, each with a row for unknown ids
    by_popularity: bool
    _priors: dict = field(default_factory=dict)  # cache for the most recently used cutoff
    is_exact: ClassVar = False

    def prepare_request(self, time: float, allowed_I: np.ndarray) -> WalkInputs:
        """Compute the item prior as of `time`, and the backfill order of the `allowed_I` items."""
        cutoff = float(np.fmin(time, np.inf))
        if (prior := self._priors.get(cutoff)) is None:
            self._priors.clear()
            self._priors[cutoff] = prior = self._compute_prior(cutoff)
        order_I, weight_I = prior
        backfill = order_I if allowed_I.all() else order_I[allowed_I[order_I]]
        # Copy the mask: an array from Ray's object store is read-only, which is another Numba type.
        return WalkInputs(cutoff, allowed_I.copy(), weight_I, backfill)

    def retrieve_candidates(
        self, request: WalkInputs, user_U: np.ndarray, count: int
    ) -> Candidates:
        """Return `count` unrated items per user; skip walks if `count` covers all allowed items."""
        walk_count = int(WALK_FRACTION * count) if count < len(request.backfill) else 0
        item_UC = generate_candidates(*self.adjacencies, user_U, *request, walk_count, count)
        return Candidates(item_UC)

    def _compute_prior(self, cutoff: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the items in backfill order, and the prior weight of each item."""
        graph, bias_I = self.context.graph, self.context.biases.item
        if not self.by_popularity:
            standardized_I = bias_I / self.context.scale.std
            order_I = np.argsort(-bias_I, kind="stable").astype(np.int32)
            return order_I, np.exp(4 * standardized_I.clip(-5, 5)).astype(np.float32)
        now = graph.clock[graph.clock < cutoff].max(initial=-np.inf)
        count_SI = compute_popularity(graph.by_item, cutoff, now)
        rank_I = np.argsort(-count_SI, kind="stable").argsort().min(0)
        return np.argsort(rank_I, kind="stable").astype(np.int32), np.sqrt(count_SI[1] + 0.1)
