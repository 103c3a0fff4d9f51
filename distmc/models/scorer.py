"""The inference interface. A request is an encoded `user, item, time` row; ids may be unknown."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from distmc.data.rating_scale import RatingScale
from distmc.evaluation.ratings import sum_errors
from distmc.models.context import InferenceContext
from distmc.runtime.arrow import get_column

if TYPE_CHECKING:
    from distmc.models.factorization.scorer import Factors

Weights = Mapping[str, Tensor]
ItemScoreFunction = Callable[[np.ndarray], Tensor]  # item indices to a users-by-items matrix


class Predictions(NamedTuple):
    prediction: np.ndarray
    level: np.ndarray  # the predicted level's rating value, not its index
    score: np.ndarray
    known: np.ndarray
    probabilities: np.ndarray | None = None  # shape (requests, levels)

    @classmethod
    def from_probabilities(
        cls,
        probabilities: np.ndarray,
        scale: RatingScale,
        known: np.ndarray,
        score: np.ndarray | None = None,
    ) -> Self:
        """Build predictions from the mean and the median of each row of `probabilities`.

        `score` defaults to the mean.
        """
        deviation = probabilities @ (np.array(scale.means) - scale.mean)
        prediction = (scale.mean + deviation).clip(scale.low, scale.high)
        median = scale.values[(probabilities[:, :-1].cumsum(1) < 0.5).sum(1)]
        return cls(prediction, median, prediction if score is None else score, known, probabilities)

    def compute_error_sums(self, ratings: pa.Table) -> Tensor:
        return sum_errors(get_column(ratings, "rating"), self.prediction, self.level)


class CatalogScorer(Protocol):
    """Scores every item for a group of users, at far less than the cost of separate pairs."""

    @property
    def offset(self) -> float:
        """The constant to add to the results of a score function."""

    def create_score_function(self, user_U: np.ndarray, time: float) -> ItemScoreFunction:
        """Return a function that scores item indices for all of `user_U` at `time`."""


class Ranker(Protocol):
    """Scores the candidates that a retriever selected."""

    def compute_features(self, user_U: np.ndarray, item_UC: np.ndarray, time: float) -> Any:
        """Return the input of `score_candidates` for the candidates `item_UC`.

        Called from worker threads.
        """

    def score_candidates(self, features: Any) -> Tensor:
        """Return a float64 score for each candidate, in row-major order."""


class Scorer(ABC):
    """A trained model, ready for inference.

    A subclass is a dataclass that implements `predict`; the other methods are optional.
    """

    context: InferenceContext

    @abstractmethod
    def predict(self, requests: pa.RecordBatch) -> Predictions:
        """Return a prediction for each row of `requests`, in order."""

    @property
    def score_is_prediction(self) -> bool:
        return True

    def with_context(self, context: InferenceContext) -> Self:
        """Return a scorer with the same weights that predicts from `context`."""
        return replace(self, context=context)  # type: ignore[type-var]

    def get_factors(self) -> "Factors | None":
        """Return the user and item vectors, or None if this is not a factor model."""
        return None

    def get_catalog_scorers(self) -> list[tuple[float, CatalogScorer]]:
        """Return (weight, scorer) pairs whose weighted sum is the ranking score.

        The list is empty if the model cannot score the whole catalog cheaply.
        """
        return [(1.0, factors)] if (factors := self.get_factors()) else []

    def get_ranker(self) -> Ranker:
        return PairRanker(self)

    def compute_thresholds(self, user: int, item_E: np.ndarray) -> tuple[Tensor, Tensor] | None:
        """Return the scores of `item_E` and the user's thresholds, for a maximum-margin model."""
        factors = self.get_factors()
        return factors.compute_thresholds(user, item_E) if factors else None

    def get_member(self, name: str) -> "Scorer":
        """Return the scorer of a blend's member."""
        raise KeyError(name)


@dataclass(frozen=True)
class PairRanker:
    """The default `Ranker`, which scores each candidate with `Scorer.predict`."""

    scorer: Scorer

    def compute_features(self, user_U: np.ndarray, item_UC: np.ndarray, time: float) -> Any:
        return build_requests(user_U.repeat(item_UC.shape[1]), item_UC.ravel(), time)

    def score_candidates(self, features: pa.RecordBatch) -> Tensor:
        return torch.from_numpy(self.scorer.predict(features).score)


@dataclass(frozen=True)
class BiasScorer(Scorer):
    context: InferenceContext

    def predict(self, requests: pa.RecordBatch) -> Predictions:
        prediction, level = self.context.biases.predict(*get_pairs(requests))
        known = is_pair_known(self.context, requests, (True, True))
        return Predictions(prediction, self.context.scale.values[level], prediction, known)


def get_pairs(requests: pa.RecordBatch) -> tuple[np.ndarray, np.ndarray]:
    return get_column(requests, "user"), get_column(requests, "item")


def build_requests(user: np.ndarray, item: np.ndarray, time: float) -> pa.RecordBatch:
    indices = {"user": user.astype(np.int32), "item": item.astype(np.int32)}
    return pa.record_batch(indices | {"time": np.full(len(user), time)})


def is_pair_known(
    context: InferenceContext, requests: pa.RecordBatch, inductive: tuple[bool, bool]
) -> np.ndarray:
    """Return a mask of the `requests` whose user and item are both known.

    `inductive` has one flag for users and one for items; see `InferenceContext.is_known`.
    """
    return np.logical_and(*map(context.is_known, (0, 1), get_pairs(requests), inductive))
