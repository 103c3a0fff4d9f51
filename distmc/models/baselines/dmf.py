"""DMF (Xue et al., 2017): the cosine similarity of two towers, over user and item ratings.

Suffixes: N distinct nodes of one type, E their ratings, C trained nodes of the other type.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distmc.config.baselines import DMFSettings
from distmc.data.rating_scale import RatingScale
from distmc.dataset.batch_sampler import LocalBatch
from distmc.dataset.history_masking import find_edges
from distmc.graph.csr import Adjacency, Graph
from distmc.models.batch import Batch
from distmc.models.network import Dense, Network, Output, create_uniform_parameter
from distmc.models.scorer import get_pairs
from distmc.ops.cpu.activation import RELU
from distmc.ops.sparse import CsrIndex, spmm

EPSILON = 1e-4  # keeps the logarithms of the cross-entropy finite


@dataclass(frozen=True)
class TowerInput:
    """The rating matrix rows of a batch's users, or the columns of its items, in CSR form."""

    index: CsrIndex
    value_E: Tensor
    row_B: Tensor  # each pair's row in `index`
    column_B: Tensor  # each pair's node of the other type
    target_B: Tensor  # the pair's standardized rating, which the tower subtracts; 0 if unrated
    count_B: Tensor  # the number of other ratings in the row

    @classmethod
    def from_pairs(
        cls, csr: Adjacency, node_B: np.ndarray, column_B: np.ndarray, size: int, scale: RatingScale
    ) -> Self:
        """Gather the rows `node_B` of `csr`, ignoring untrained columns (index >= `size`)."""
        node_N, row_B = np.unique(node_B, return_inverse=True)
        edge_E, indptr = csr.get_edge_indices(node_N)
        column_E, edge_B = csr.neighbours[edge_E], find_edges(csr, node_B, column_B)
        valid_E, valid_B = column_E < size, (edge_B >= 0) & (column_B < size)
        value_E = scale.z_scores[csr.levels[edge_E]] * valid_E
        target_B = scale.z_scores[csr.levels[edge_B]] * valid_B
        count_N = np.diff(indptr - np.flatnonzero(~valid_E).searchsorted(indptr))
        count_B = (count_N[row_B] - valid_B).astype(np.float32)
        index = CsrIndex(torch.from_numpy(indptr), torch.from_numpy(column_E.clip(max=size - 1)))
        arrays = (value_E, row_B, column_B.clip(max=size - 1), target_B, count_B)
        return cls(index, *map(torch.from_numpy, arrays))


@dataclass(frozen=True)
class TwoTowerBatch(Batch):
    users: TowerInput
    items: TowerInput


class Tower(nn.Module):
    def __init__(self, input_size: int, settings: DMFSettings) -> None:
        super().__init__()
        self.dropout = settings.dropout
        self.first_CH = create_uniform_parameter(0.05, input_size, settings.tower[0])
        self.bias_H = create_uniform_parameter(0.3, settings.tower[0])
        self.layers = nn.ModuleList(Dense(*shape, RELU) for shape in pairwise(settings.tower))

    def forward(self, inputs: TowerInput) -> Tensor:
        sum_BH = spmm(self.first_CH, inputs.value_E, inputs.index).index_select(0, inputs.row_B)
        sum_BH = sum_BH - inputs.target_B[:, None] * self.first_CH.index_select(0, inputs.column_B)
        x_BH = self.bias_H + sum_BH * (1 + inputs.count_B[:, None]).rsqrt()
        for layer in self.layers:
            x_BH = layer(x_BH, self.dropout)
        return F.normalize(x_BH, dim=1)


class DMF(Network):
    cpu_scoring_batch_size = 1 << 15
    node_type_by_weight: ClassVar = {"user.first_CH": 1, "item.first_CH": 0}

    def __init__(
        self, settings: DMFSettings, scale: RatingScale, user_count: int, item_count: int
    ) -> None:
        super().__init__(scale)
        self.user, self.item = Tower(item_count, settings), Tower(user_count, settings)

    def collate(self, batch: LocalBatch, graph: Graph) -> TwoTowerBatch:
        (user_B, item_B), scale = get_pairs(batch.rows), self.scale
        users = TowerInput.from_pairs(graph.by_user, user_B, item_B, len(self.user.first_CH), scale)
        items = TowerInput.from_pairs(graph.by_item, item_B, user_B, len(self.item.first_CH), scale)
        return TwoTowerBatch.from_local_batch(batch, scale, users=users, items=items)

    def forward(self, batch: TwoTowerBatch) -> Output:
        cosine_B = (self.user(batch.users) * self.item(batch.items)).sum(1)
        output = self.decode_normalized_ratings(cosine_B := cosine_B.clamp(EPSILON, 1 - EPSILON))
        if not self.training:
            return output
        target_B = self.normalize_ratings(batch.rating_B)
        loss = F.binary_cross_entropy(cosine_B, target_B, reduction="sum") / batch.total
        return output._replace(loss=loss, terms={"final": loss})
