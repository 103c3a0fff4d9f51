"""Scores requests with a network, in batches."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import batched
from typing import TYPE_CHECKING, Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from distmc.config import Config
from distmc.dataset.batch_sampler import LocalBatch
from distmc.dataset.prepared import create_sampler
from distmc.dataset.shards import SubgraphSampler
from distmc.models.context import InferenceContext
from distmc.models.factorization.scorer import Factors
from distmc.models.scorer import BiasScorer, Predictions, Scorer, is_pair_known
from distmc.ops.backend import uses_numba
from distmc.ops.precision import use_inference_mode
from distmc.runtime.arrow import get_column
from distmc.runtime.executor import get_thread_count, map_in_chunks, map_parallel

if TYPE_CHECKING:
    from distmc.models.network import Network

BATCHES_PER_CORE = 16  # batches that each thread samples before the network scores them


@dataclass(frozen=True)
class NetworkScorer(Scorer):
    config: Config
    network: "Network"
    context: InferenceContext
    factors: Factors | None = None

    @cached_property
    def sampler(self) -> SubgraphSampler | None:
        context = self.context
        return create_sampler(self.config, context.graph, context.scale, context.training_extent)

    @cached_property
    def _folded_network(self) -> "Network":
        users = self.context.history_users
        return self.network.fold_in_users(users, self.context.graph) if len(users) else self.network

    def with_context(self, context: InferenceContext) -> Self:
        factors = self.factors and replace(self.factors, context=context)
        return replace(self, context=context, factors=factors)

    def get_factors(self) -> Factors | None:
        return self.factors

    def compute_thresholds(self, user: int, item_E: np.ndarray) -> tuple[Tensor, Tensor] | None:
        result = super().compute_thresholds(user, item_E)
        return result or self.network.compute_thresholds(user, item_E)

    def predict(self, requests: pa.RecordBatch) -> Predictions:
        scale, model = self.context.scale, self.config.model
        known = is_pair_known(self.context, requests, model.inductive)
        if model.probabilistic:
            outputs = self._run_network(requests)
            score = outputs["score_BC"][:, 0].astype(np.float64) if model.has_ranker else None
            return Predictions.from_probabilities(outputs["probability_BR"], scale, known, score)
        predictions = BiasScorer(self.context).predict(requests)._replace(known=known)
        outputs = self._run_network(requests.filter(known))
        predictions.prediction[known] = outputs["prediction_B"].clip(scale.low, scale.high)
        predictions.level[known] = scale.values[outputs["level_B"]]
        return predictions

    @use_inference_mode()
    def _run_network(self, requests: pa.RecordBatch) -> dict[str, np.ndarray]:
        """Return the fields of `Output` that the network sets, in the order of `requests`."""
        network, sampler = self._folded_network, self.sampler
        batch_size = network.cpu_scoring_batch_size
        # Sort by user, since one user's requests share computation within a batch.
        order = np.argsort(get_column(requests, "user"), kind="stable")
        requests = requests.select(["user", "item", "time"]).take(order)

        def sample_batch(offset: int) -> pa.RecordBatch:
            rows = requests.slice(offset, batch_size)
            return sampler.extract_subgraphs(rows) if sampler else rows

        def score_batch(rows: pa.RecordBatch) -> dict[str, Tensor]:
            batch = network.collate(LocalBatch(rows, 0, len(rows)), self.context.graph)
            return network(batch.to(network.device))._asdict()

        if len(offsets := range(0, len(requests) or 1, batch_size)) == 1:
            outputs = [score_batch(sample_batch(0))]
        elif uses_numba(network.levels_R):
            chunk_size = BATCHES_PER_CORE * get_thread_count()
            batches = map_in_chunks(sample_batch, offsets, chunk_size, map_parallel)
            outputs = list(map(score_batch, batches))
        else:
            group_size = network.scoring_batch_size // batch_size
            groups = batched(map_parallel(sample_batch, offsets), group_size)
            outputs = [score_batch(pa.concat_batches(group)) for group in groups]
        names = [name for name, value in outputs[0].items() if value is not None]
        inverse_order = np.argsort(order)
        return {n: torch.cat([o[n] for o in outputs]).cpu().numpy()[inverse_order] for n in names}
