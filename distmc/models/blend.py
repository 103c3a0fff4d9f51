"""A weighted mixture of several models' rating distributions."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import scipy  # imports `optimize` lazily, and only blends need it
import torch
from torch import Tensor

from distmc.config import Config
from distmc.models.context import InferenceContext
from distmc.models.registry import build_scorer
from distmc.models.scorer import CatalogScorer, Predictions, Ranker, Scorer, Weights

BLEND_WEIGHTS = "weights"
# Standard deviation of the prior on each member's weight, centered on uniform weights.
PRIOR_STD = 0.15
CONSTRAINT_WEIGHT = 1e4  # relative weight of the sum-to-one row in the least-squares system


@dataclass(frozen=True)
class Blend(Scorer):
    """A scorer that mixes the rating distributions of its members.

    It ranks by the first member that has a separate ranking score, or else by the prediction.
    """

    members: dict[str, Scorer]
    weight_M: np.ndarray
    context: InferenceContext

    @classmethod
    def create_scorer(
        cls, config: Config, weights: Weights, context: InferenceContext, device: torch.device
    ) -> Self:
        members = {
            name: build_scorer(member, get_member_weights(weights, name), context, device)
            for name, member in config.members.items()
        }
        return cls(members, weights[BLEND_WEIGHTS].numpy(), context)

    @property
    def score_is_prediction(self) -> bool:
        return self._ranking_member is None

    def with_context(self, context: InferenceContext) -> Self:
        members = {name: member.with_context(context) for name, member in self.members.items()}
        return replace(self, members=members, context=context)

    def predict(self, requests: pa.RecordBatch) -> Predictions:
        by_member = {name: member.predict(requests) for name, member in self.members.items()}
        probability_MBR = np.array([p.probabilities for p in by_member.values()])
        probabilities = np.tensordot(self.weight_M, probability_MBR, axes=1)
        score = by_member[self._ranking_member].score if self._ranking_member else None
        known = np.any([p.known for p in by_member.values()], axis=0)
        return Predictions.from_probabilities(probabilities, self.context.scale, known, score)

    def get_catalog_scorers(self) -> list[tuple[float, CatalogScorer]]:
        factors = [f for member in self.members.values() if (f := member.get_factors())]
        is_linear = len(factors) == len(self.members)
        return [*zip(self.weight_M.tolist(), factors, strict=True)] if is_linear else []

    def get_ranker(self) -> Ranker:
        name = self._ranking_member
        return self.members[name].get_ranker() if name else super().get_ranker()

    def compute_thresholds(self, user: int, item_E: np.ndarray) -> tuple[Tensor, Tensor] | None:
        results = (member.compute_thresholds(user, item_E) for member in self.members.values())
        return next(filter(None, results), None)

    def get_member(self, name: str) -> Scorer:
        return self.members[name]

    @property
    def _ranking_member(self) -> str | None:
        return next((name for name, m in self.members.items() if not m.score_is_prediction), None)


def get_member_weights(weights: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Return the entries of `weights` under the prefix `name/`, with that prefix removed."""
    prefix = f"{name}/"
    return {k.removeprefix(prefix): v for k, v in weights.items() if k.startswith(prefix)}


def fit_blend_weights(prediction_BM: np.ndarray, rating_B: np.ndarray) -> np.ndarray:
    """Return non-negative least-squares weights for the M members, which sum to 1.

    A Gaussian prior shrinks them towards uniform weights when there are few ratings.
    """
    error_BM, member_count = prediction_BM - rating_B[:, None], prediction_BM.shape[1]
    rmse = np.sqrt(np.mean(error_BM.mean(1) ** 2)) or 1.0
    # The weights sum to 1, so the blend's error is the weighted sum of the members' errors, and
    # shrinking the weights towards zero shrinks them towards each other.
    rows = np.vstack([error_BM / rmse, np.eye(member_count) / PRIOR_STD])
    rows = np.vstack([rows, np.full(member_count, CONSTRAINT_WEIGHT * len(rows) ** 0.5)])
    weight_M, _ = scipy.optimize.nnls(rows, np.append(np.zeros(len(rows) - 1), rows[-1, 0]))
    return weight_M / weight_M.sum()
