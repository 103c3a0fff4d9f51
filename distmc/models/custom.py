"""Wraps a user-defined PyTorch Geometric module as a `Network`."""

import inspect
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from distmc.config import Config, SamplingSettings
from distmc.config.import_paths import SIZE_PARAMETERS, import_class
from distmc.config.models import CustomSettings
from distmc.data.rating_scale import RatingScale
from distmc.dataset.batch_sampler import LocalBatch
from distmc.dataset.pyg import to_pyg
from distmc.errors import DistmcError
from distmc.features.neighbors import NODE_FEATURES
from distmc.graph.build import build_graph
from distmc.graph.csr import Graph
from distmc.models.batch import Batch
from distmc.models.network import Network, Output
from distmc.sampling.featurized import CONTEXT_FEATURES, FeatureSubgraphSampler

if TYPE_CHECKING:
    from torch_geometric.data import Batch as Graphs


@dataclass(frozen=True)
class PyGBatch(Batch):
    graphs: "Graphs | None"  # None if the local batch is empty

    def to(self, device: torch.device) -> Self:
        graphs = None if self.graphs is None else self.graphs.to(device)
        return replace(super().to(device), graphs=graphs)


class Custom(Network):
    r"""A `Network` around the user-defined module `settings.module`.

    The module returns a logit f per rating level, or one slope b on the standardized rating r:

    .. math:: p(r) \propto \pi_r \exp(f_r) \quad \text{or} \quad \pi_r \exp(r b)

    where π is the frequency of each level in the training data.
    """

    cpu_scoring_batch_size = 512
    uses_every_weight = False

    log_frequency_R: Tensor

    def __init__(self, settings: CustomSettings, scale: RatingScale) -> None:
        super().__init__(scale)
        self.register_constants(log_frequency_R=np.log(scale.frequencies))
        self.name, module_class = settings.module, import_class(settings.module)
        if not issubclass(module_class, nn.Module):
            raise DistmcError(f"{self.name} is not a torch.nn.Module")
        values = len(scale), len(NODE_FEATURES), CONTEXT_FEATURES
        sizes = dict(zip(SIZE_PARAMETERS, values, strict=True))
        signature = inspect.signature(module_class)
        arguments = {name: size for name, size in sizes.items() if name in signature.parameters}
        try:
            signature.bind(**arguments | settings.options)
        except TypeError as error:
            raise DistmcError(f"{self.name}: {error}; check model.options") from None
        self.module = module_class(**arguments | settings.options)
        self._example = _build_example(scale)
        with torch.no_grad():  # initializes lazy layers, and raises errors before training starts
            self.eval()._compute_logits(self._example.clone())

    def state_dict(self, *args: Any, **options: Any) -> Any:
        """Return contiguous copies, since safetensors rejects tied and strided tensors."""
        weights = super().state_dict(*args, **options).items()
        return {name: t.clone(memory_format=torch.contiguous_format) for name, t in weights}

    @classmethod
    def from_config(
        cls, config: Config, scale: RatingScale, user_count: int, item_count: int
    ) -> Self:
        return cls(cast(Any, config.model), scale)

    def collate(self, local_batch: LocalBatch, graph: Graph) -> PyGBatch:
        rows = local_batch.rows.drop_columns({"rating"} & set(local_batch.rows.schema.names))
        graphs = to_pyg(rows) if len(rows) else None
        return PyGBatch.from_local_batch(local_batch, self.scale, graphs=graphs)

    def forward(self, batch: PyGBatch) -> Output:
        if batch.graphs is None:  # DDP needs a backward pass from every worker
            logit_BR = self._compute_logits(self._example.clone().to(self.device))[:0]
        else:
            logit_BR = self._compute_logits(batch.graphs)
        output = self.decode_probabilities(probability_BR := logit_BR.softmax(1))
        if not self.training:
            return output
        terms = batch.average_losses(self.compute_level_losses(logit_BR, probability_BR, batch))
        return output._replace(loss=terms["final"] + terms["levels"], terms=terms)

    def _compute_logits(self, graphs: "Graphs") -> Tensor:
        output, count, level_count = self.module(graphs), graphs.num_graphs, len(self.scale)
        shape = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        if shape == (count, level_count):
            return self.log_frequency_R + output
        if shape in ((count,), (count, 1)) or (shape == () and count == 1):
            return self.log_frequency_R + output.reshape(count, 1) * self.standardized_R
        raise DistmcError(
            f"{self.name}.forward returned {shape} for {count} subgraphs; expected a tensor of "
            f"shape ({count},), or ({count}, {level_count}) with a logit for each rating level"
        )


def _build_example(scale: RatingScale) -> "Graphs":
    """Return a batch of three subgraphs, sampled from a graph of three ratings."""
    user, item = np.array([[0, 0, 1], [0, 1, 1]], np.int32)
    pairs = pa.table({"user": user, "item": item, "time": pa.nulls(3, pa.float64())})
    graph = build_graph(pairs.append_column("rating", [[scale.low] * 3]), 2, 2, scale)
    sampler = FeatureSubgraphSampler(graph, scale, SamplingSettings(), 0, graph.extent)
    return to_pyg(sampler.extract_subgraphs(pairs.to_batches()[0]))
