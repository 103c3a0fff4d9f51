"""IGMC (Zhang and Chen, 2020): an R-GCN on a pair's subgraph, read out at the two target nodes."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from distmc.config.baselines import RelationalSettings
from distmc.data.rating_scale import RatingScale
from distmc.dataset.batch_sampler import LocalBatch
from distmc.graph.csr import Graph
from distmc.models.batch import SubgraphBatch
from distmc.models.mccl.views import LABEL_COUNT, encode_node_labels
from distmc.models.network import Dense, Network, Output, create_uniform_parameter
from distmc.ops.cpu.activation import RELU
from distmc.ops.random import apply_dropout
from distmc.ops.relational_conv import apply_relational_conv

HEAD_WIDTH = 128
# A target node's one-hot label is only one of about a hundred messages that a node sums, so it is
# scaled up. Scaling the labels is equivalent to scaling the first layer's weights: the model is
# unchanged, but converges in far fewer steps.
TARGET_LABEL, OTHER_LABEL = 20.0, 0.3


class LayerWeights(NamedTuple):
    level_RDH: Tensor
    root_DH: Tensor
    bias_H: Tensor


class BasisLayer(nn.Module):
    """The weights of an R-GCN layer, with each level's matrix a mixture of shared bases."""

    def __init__(self, input_size: int, width: int, level_count: int, basis_count: int) -> None:
        super().__init__()
        bound = (basis_count * input_size) ** -0.5
        self.basis = create_uniform_parameter(bound, basis_count, input_size, width)
        self.mixture = create_uniform_parameter(bound, level_count, basis_count)
        self.root = create_uniform_parameter(bound, input_size, width)
        self.bias = create_uniform_parameter(bound, width)

    def forward(self) -> LayerWeights:
        return LayerWeights(torch.tensordot(self.mixture, self.basis, dims=1), self.root, self.bias)


class IGMC(Network):
    cpu_scoring_batch_size = 256

    label_D: Tensor

    def __init__(self, settings: RelationalSettings, scale: RatingScale, *node_counts: int) -> None:
        """Create the layers. `node_counts` is ignored, since no weight belongs to a node."""
        super().__init__(scale)
        self.settings, width = settings, settings.width
        self.register_constants(label_D=np.repeat([TARGET_LABEL, OTHER_LABEL], 2))
        self.input_sizes = [LABEL_COUNT] + [width] * (settings.layers - 1)
        self.layers = nn.ModuleList(
            BasisLayer(size, width, len(scale), settings.bases) for size in self.input_sizes
        )
        self.hidden = Dense(2 * settings.layers * width, HEAD_WIDTH, RELU)
        self.out = Dense(HEAD_WIDTH, 1)

    def collate(self, batch: LocalBatch, graph: Graph) -> SubgraphBatch:
        return SubgraphBatch.from_rows(batch, self.scale)

    def forward(self, batch: SubgraphBatch) -> Output:
        weights = [layer() for layer in self.layers]
        user_BK, item_BK = torch.cat([*self._run_layers(weights, batch)], dim=1).tensor_split(2)
        hidden_BH = self.hidden(torch.cat([user_BK, item_BK], dim=1))
        standardized_B = self.out(hidden_BH, self.settings.dropout)[:, 0]
        output = self.decode_z_scores(standardized_B)
        if not self.training:
            return output
        mse = self.compute_squared_error(standardized_B, batch) / batch.total
        roughness = torch.stack([layer.level_RDH.diff(dim=0).square().sum() for layer in weights])
        terms = {"final": mse, "roughness": roughness.sum() * len(standardized_B) / batch.total}
        loss = mse + self.settings.smoothing * terms["roughness"]
        return output._replace(loss=loss, terms=terms)

    def get_layer_inputs(
        self, depth: int, x_ND: Tensor, layer: LayerWeights, batch: SubgraphBatch
    ) -> tuple[Tensor, LayerWeights]:
        """Return the features and weights of layer `depth`. A subclass may add messages here."""
        return x_ND, layer

    def _run_layers(self, weights: list[LayerWeights], batch: SubgraphBatch) -> Iterator[Tensor]:
        """Yield the states of the target nodes after each layer."""
        edges, mask_E = batch.edges, None
        x_ND = encode_node_labels(edges) * self.label_D
        if self.training and self.settings.edge_dropout:
            ones_1E = x_ND.new_ones(1, len(edges.level_E))
            mask_E = apply_dropout(ones_1E, self.settings.edge_dropout)[0]
        for depth, layer in enumerate(weights):
            x_ND, layer = self.get_layer_inputs(depth, x_ND, layer, batch)
            is_last = depth == len(weights) - 1
            x_ND = apply_relational_conv(x_ND, edges, *layer, mask_E, targets_only=is_last)
            yield x_ND if is_last else x_ND.index_select(0, edges.targets)
