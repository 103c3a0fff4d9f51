"""The base class of baselines that predict ratings from biases and may override the ranking."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from distmc.config import Config
from distmc.dataset.prepared import PreparedDataset
from distmc.evaluation.ratings import compute_error_metrics
from distmc.models.base import EpochRecord, Trainer
from distmc.models.context import InferenceContext
from distmc.models.initial_weights import InitialWeights
from distmc.models.scorer import (
    BiasScorer,
    CatalogScorer,
    ItemScoreFunction,
    Predictions,
    Scorer,
    Weights,
    get_pairs,
    is_pair_known,
)
from distmc.runtime.arrow import get_column, to_record_batch
from distmc.runtime.progress import Progress

TRAIN_SAMPLE_SIZE = 20_000  # training ratings over which `train_rmse` is computed


@dataclass(frozen=True)
class BiasModel(Scorer):
    """The `biases` model. A closed-form ranking model overrides `fit` and the scoring methods."""

    settings: Any
    weights: Weights
    context: InferenceContext

    offset = 0.0
    score_is_prediction = False

    @classmethod
    def fit(cls, data: PreparedDataset) -> tuple[dict[str, Tensor], EpochRecord]:
        """Return the weights, and any hyperparameters that validation selected.

        The hyperparameters are written to history.jsonl.
        """
        return {}, {}

    @classmethod
    def create_trainer(
        cls,
        data: PreparedDataset,
        initial_weights: InitialWeights | None,
        device: torch.device,
        progress: Progress,
    ) -> Trainer:
        return ClosedFormTrainer(data, cls)

    @classmethod
    def create_scorer(
        cls, config: Config, weights: Weights, context: InferenceContext, device: torch.device
    ) -> Self:
        return cls(config.model, weights, context)

    def score_pairs(self, user_B: np.ndarray, item_B: np.ndarray, time_B: np.ndarray) -> np.ndarray:
        """Return the ranking score of each pair. Any index may be unknown."""
        return self.context.biases.predict(user_B, item_B)[0]

    def create_score_function(self, user_U: np.ndarray, time: float) -> ItemScoreFunction:
        def score_items(item_I: np.ndarray) -> Tensor:
            user_B, item_B = user_U.repeat(len(item_I)), np.tile(item_I, len(user_U))
            score_B = self.score_pairs(user_B, item_B, np.full(len(user_B), time))
            return torch.from_numpy(score_B).view(len(user_U), -1)

        return score_items

    def get_catalog_scorers(self) -> list[tuple[float, CatalogScorer]]:
        return [(1.0, self)]

    def predict(self, requests: pa.RecordBatch) -> Predictions:
        predictions = BiasScorer(self.context).predict(requests)
        known = is_pair_known(self.context, requests, self.settings.inductive)
        score = self.score_pairs(*get_pairs(requests), get_column(requests, "time"))
        return predictions._replace(known=known, score=score)


class ClosedFormTrainer:
    """A trainer that calls `model.fit` in the first epoch, and reports the bias model's metrics."""

    def __init__(self, data: PreparedDataset, model: type[BiasModel]) -> None:
        self._data, self._model = data, model
        context = InferenceContext.from_graph(data.graph, data.ratings.scale, data.graph.extent)
        self._biases = BiasScorer(context)
        self._weights: dict[str, Tensor] = {}

    def train_epoch(
        self, epoch: int, start_step: int, on_step_end: Callable[[int], None]
    ) -> EpochRecord:
        record: EpochRecord = {"examples": self._data.ratings.sizes["train"]}
        record["train_rmse"] = self._compute_errors("train", TRAIN_SAMPLE_SIZE)["rmse"]
        if not self._weights:
            self._weights, selected = self._model.fit(self._data)
            record |= selected
        return record

    def run_validation(self, on_step_end: Callable[[], None]) -> EpochRecord:
        return self._compute_errors("valid") if "valid" in self._data.ratings.sizes else {}

    def get_weights(self) -> dict[str, Tensor]:
        return self._weights

    def get_optimizer_state(self) -> dict[str, Tensor]:
        return {}

    def restore_state(self, weights: dict[str, Tensor], optimizer_state: dict[str, Tensor]) -> None:
        self._weights = weights

    def _compute_errors(self, split: str, max_rows: int | None = None) -> EpochRecord:
        rows = self._data.ratings.get_rows(split)
        table = rows.slice(0, max_rows or len(rows))
        sums = self._biases.predict(to_record_batch(table)).compute_error_sums(table)
        return compute_error_metrics(sums, self._data.ratings.scale)
