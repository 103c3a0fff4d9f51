"""A custom model: `distmc train demo --config examples.own_model:Net`."""

import torch
from torch import Tensor, nn
from torch_geometric.data import Batch
from torch_geometric.nn import RGCNConv


class Net(nn.Module):
    """An R-GCN that predicts a rating from the embeddings of the target user and item."""

    def __init__(
        self, levels: int, node_features: int, context_features: int, width: int = 32
    ) -> None:
        super().__init__()
        self.embed = nn.Linear(4 + node_features, width)
        self.layers = nn.ModuleList(RGCNConv(width, width, levels, aggr="mean") for _ in range(2))
        self.head = nn.Sequential(
            nn.Linear(2 * width + context_features, width), nn.SiLU(), nn.Linear(width, levels)
        )

    def forward(self, batch: Batch) -> Tensor:
        """Return logits of shape (subgraph count, `levels`) for the subgraphs in `batch`."""
        x = self.embed(torch.cat([batch.x, batch.features], dim=1))
        for layer in self.layers:
            x = x + layer(x, batch.edge_index, batch.edge_type).tanh()
        user, item = x[batch.x[:, 0] == 1], x[batch.x[:, 1] == 1]
        return self.head(torch.cat([user, item, batch.context], dim=1))
