"""The graph layers of both views."""

import torch
from torch import Tensor, nn

from distmc.models.network import create_uniform_parameter
from distmc.ops.attention import compute_edge_attention
from distmc.ops.random import apply_dropout
from distmc.ops.relational_conv import apply_relational_conv
from distmc.ops.subgraph_batch import Edges


class RelationalLayer(nn.Module):
    def __init__(self, input_width: int, width: int, level_count: int) -> None:
        super().__init__()
        glorot = (6 / (input_width + width)) ** 0.5
        self.weight = create_uniform_parameter(glorot, level_count, input_width, width)
        self.root = create_uniform_parameter(glorot, input_width, width)
        self.bias = nn.Parameter(torch.zeros(width))

    def compute_edge_weights(
        self, x_ND: Tensor, edges: Edges, norm_E: Tensor | None
    ) -> Tensor | None:
        return norm_E

    def forward(
        self, x_ND: Tensor, edges: Edges, norm_E: Tensor | None, targets_only: bool
    ) -> Tensor:
        weights = (self.weight, self.root, self.bias)
        weight_E = self.compute_edge_weights(x_ND, edges, norm_E)
        return apply_relational_conv(x_ND, edges, *weights, weight_E, targets_only)


class AttentionLayer(RelationalLayer):
    """A relational layer whose attention down-weights noisy edges (MCCL paper, equation 3)."""

    def __init__(self, width: int, level_count: int) -> None:
        super().__init__(width, width, level_count)
        # Initialized like `nn.Linear` layers.
        self.root = create_uniform_parameter(width**-0.5, width, width)
        self.hidden = create_uniform_parameter((2 * width) ** -0.5, 2, width, width)
        self.hidden_bias = create_uniform_parameter((2 * width) ** -0.5, width)
        self.score = create_uniform_parameter(width**-0.5, width)

    def compute_edge_weights(self, x_ND: Tensor, edges: Edges, norm_E: Tensor | None) -> Tensor:
        attention_E = compute_edge_attention(x_ND, edges, self.hidden, self.hidden_bias, self.score)
        return attention_E if norm_E is None else attention_E * norm_E


class LayerStack(nn.Module):
    def __init__(self, layers: list[RelationalLayer], dropout: float, residual: bool) -> None:
        super().__init__()
        self.layers, self.dropout, self.residual = nn.ModuleList(layers), dropout, residual

    def forward(
        self, x_ND: Tensor, edges: Edges, norm_E: Tensor | None = None, targets_only: bool = False
    ) -> Tensor:
        for layer in self.layers:
            out_ND = layer(x_ND, edges, norm_E, targets_only and layer is self.layers[-1])
            if self.training:
                out_ND = apply_dropout(out_ND, self.dropout)
            x_ND = x_ND + out_ND if self.residual else out_ND
        return x_ND
