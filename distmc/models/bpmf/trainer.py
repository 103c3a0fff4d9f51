"""Trains BPMF. An epoch is `model.sweeps` Gibbs iterations; the model is their running mean."""

from collections.abc import Callable, Iterator
from typing import cast

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from distmc.config import Config
from distmc.config.models import BPMFSettings
from distmc.dataset.prepared import PreparedDataset
from distmc.evaluation.ratings import compute_error_metrics
from distmc.models.base import EpochRecord
from distmc.models.bpmf.gibbs import GibbsSampler, State, compute_rank, move_state
from distmc.models.bpmf.posterior import Posterior, merge_summaries, summarize_iterations
from distmc.models.bpmf.randomness import RandomSource
from distmc.models.context import InferenceContext
from distmc.models.factorization.scorer import FactorScorer
from distmc.models.initial_weights import InitialWeights
from distmc.models.scorer import Weights
from distmc.runtime.arrow import to_record_batch
from distmc.runtime.progress import Progress

TRAIN_SAMPLE_SIZE = 10_000  # the ratings used to compute `train_rmse`


class GibbsTrainer:
    def __init__(
        self,
        data: PreparedDataset,
        initial_weights: InitialWeights | None,
        device: torch.device,
        progress: Progress,
    ) -> None:
        settings, graph, ratings = cast(BPMFSettings, data.config.model), data.graph, data.ratings
        self._data, self._iteration_count, self._progress = data, settings.sweeps, progress
        rank = compute_rank(graph, settings.max_rank)
        rng = np.random.default_rng([data.config.seed, 0])
        self._sampler = GibbsSampler(graph, ratings.scale, rank, rng, device)
        if initial_weights:
            self._sampler.load_initial_weights(initial_weights)
        self._context = InferenceContext.from_graph(graph, ratings.scale, graph.extent)
        self._posterior: State = {}

    def train_epoch(
        self, epoch: int, start_step: int, on_step_end: Callable[[int], None]
    ) -> EpochRecord:
        ratings = self._data.ratings
        summary = summarize_iterations(self._sampler, self._iterate_draws(epoch, on_step_end))
        # Epoch e has weight e - 1, so the weight of the burn-in draws decays.
        if epoch > 2:
            summary = merge_summaries(self._posterior, summary, 2 / epoch)
        self._posterior = summary
        errors = self._compute_errors(ratings.get_rows("train").slice(0, TRAIN_SAMPLE_SIZE))
        example_count = ratings.sizes["train"] * self._iteration_count
        return {"examples": example_count, "train_rmse": errors["rmse"]}

    def run_validation(self, on_step_end: Callable[[], None]) -> EpochRecord:
        ratings = self._data.ratings
        return self._compute_errors(ratings.get_table("valid")) if "valid" in ratings.sizes else {}

    def get_weights(self) -> dict[str, Tensor]:
        return move_state(self._posterior, "cpu")

    def get_optimizer_state(self) -> dict[str, Tensor]:
        return move_state(self._sampler.state, "cpu")

    def restore_state(self, weights: dict[str, Tensor], optimizer_state: dict[str, Tensor]) -> None:
        self._posterior = move_state(weights, self._sampler.device)
        self._sampler.state = move_state(optimizer_state, self._sampler.device)

    def _iterate_draws(self, epoch: int, on_step_end: Callable[[int], None]) -> Iterator[State]:
        rng = RandomSource([self._data.config.seed, epoch], self._sampler.device)
        size = self._data.ratings.sizes["train"]
        total = self._iteration_count * size
        self._progress.update_task(f"epoch {epoch}", 0, total)
        for iteration in range(1, self._iteration_count + 1):
            yield self._sampler.run_iteration(rng)
            self._progress.update_task(f"epoch {epoch}", iteration * size, total)
            on_step_end(0)  # epochs are short, so an interrupted one restarts from step 0

    def _compute_errors(self, ratings: pa.Table) -> EpochRecord:
        config, device = self._data.config, self._sampler.device
        scorer = BPMF.create_scorer(config, self.get_weights(), self._context, device)
        predictions = scorer.predict(to_record_batch(ratings))
        return compute_error_metrics(predictions.compute_error_sums(ratings), self._context.scale)


class BPMF:
    """The `Model` of the `bpmf` preset."""

    create_trainer = GibbsTrainer

    @classmethod
    def create_scorer(
        cls, config: Config, weights: Weights, context: InferenceContext, device: torch.device
    ) -> FactorScorer:
        posterior = Posterior({name: tensor.numpy() for name, tensor in weights.items()}, device)
        return FactorScorer.from_model(posterior, config.model, context)
