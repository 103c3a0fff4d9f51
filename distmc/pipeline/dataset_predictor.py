"""Predicts from the training graph of a prepared dataset, in this process or in Ray tasks.

Both run the same chunks, so the result does not depend on where they run.
"""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa

from distmc.config import Config
from distmc.dataset.prepared import PreparedDataset
from distmc.inference.engine import load_scorer
from distmc.models.biases import Biases
from distmc.models.context import InferenceContext
from distmc.models.registry import build_scorer
from distmc.models.scorer import Predictions, Scorer, Weights
from distmc.pipeline.launcher import create_cluster_executor
from distmc.runtime.arrow import get_column
from distmc.runtime.device import select_device
from distmc.runtime.executor import Executor
from distmc.runtime.progress import Progress

TASK_ROWS = 1 << 14
# Smaller jobs finish locally before a cluster's workers would have started.
MIN_CLUSTER_PAIRS = 100_000
MIN_CLUSTER_PAIRS_WITHOUT_SUBGRAPHS = 5_000_000


@dataclass
class DatasetPredictor:
    """The model with `config` and `weights`. `context` must have the training graph of `data`."""

    data: PreparedDataset
    context: InferenceContext
    device: str  # as requested; a cluster's driver may have no GPU even though its workers do
    has_cluster: bool  # whether large requests may run on the connected cluster
    progress: Progress
    config: Config
    weights: Weights
    _pair_count: int = field(default=0, init=False)  # of all calls, which share the tasks' startup

    @cached_property
    def scorer(self) -> Scorer:
        """The scorer in this process."""
        device = select_device("cpu" if self.device == "cpu" else "auto")
        return build_scorer(self.config, self.weights, self.context, device)

    def predict(self, requests: pa.RecordBatch) -> Predictions:
        """Return a prediction for each row of `requests`, in order."""
        # Sort by user, since one user's requests share computation within a chunk.
        order = np.argsort(get_column(requests, "user"), kind="stable")
        columns = requests.select(["user", "item", "time"])
        chunks = map(columns.take, np.split(order, range(TASK_ROWS, len(order), TASK_ROWS)))
        self._pair_count += len(order)
        if self._should_distribute():
            executor, function = self._cluster_tasks
            iterator = executor(function, chunks)
        else:
            iterator = map(self.scorer.predict, chunks)
        results = []
        self.progress.update_task("evaluating", 0, len(order))
        for result in iterator:
            results.append(result)
            self.progress.update_task("evaluating", len(results) * TASK_ROWS, len(order))
        inverse_order, fields = np.argsort(order), zip(*results, strict=True)
        return Predictions(*(np.concatenate(f)[inverse_order] for f in fields if f[0] is not None))

    def _should_distribute(self) -> bool:
        uses_subgraphs = any(
            "subgraphs" in m.model.input_type for m in self.config.members.values()
        )
        minimum = MIN_CLUSTER_PAIRS if uses_subgraphs else MIN_CLUSTER_PAIRS_WITHOUT_SUBGRAPHS
        return self.has_cluster and self._pair_count >= minimum

    @cached_property
    def _cluster_tasks(self) -> tuple[Executor, "_PredictFunction"]:
        self.progress.log_message(f"Evaluating {self.config.model.name} on the cluster")
        recovery, biases = self.data.config.recovery, self.context.biases
        executor, device = create_cluster_executor(recovery, self.device, self.progress)
        arrays = {name: tensor.numpy() for name, tensor in self.weights.items()}
        return executor, _PredictFunction(self.data, biases, self.config, arrays, device)


@dataclass(frozen=True)
class _PredictFunction:
    """The function of a Ray task. It has no ratings: each process memory-maps the graph."""

    data: PreparedDataset
    biases: Biases  # fitting them again would take twenty passes over the graph
    config: Config
    weights: dict[str, np.ndarray]  # unlike tensors, arrays are shared by the processes of a node
    device: str

    @cached_property
    def _scorer(self) -> Scorer:
        context = InferenceContext(self.data.graph, self.biases, self.data.graph.extent)
        return load_scorer(self.config, self.weights, context, select_device(self.device))

    def __call__(self, requests: pa.RecordBatch) -> Predictions:
        return self._scorer.predict(requests)
