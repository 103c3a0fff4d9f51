"""The base class of models that represent each user and each item by one embedding row."""

from copy import deepcopy
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from distmc.config.baselines import EmbeddingSettings
from distmc.data.rating_scale import RatingScale
from distmc.dataset.batch_sampler import LocalBatch
from distmc.graph.csr import Graph
from distmc.models.batch import PairBatch
from distmc.models.network import Network, Output, create_uniform_parameter
from distmc.models.scorer import get_pairs

FOLD_IN_STEPS, FOLD_IN_LEARNING_RATE = 80, 0.15
RATINGS_PER_CHUNK = 1 << 12

Shape = tuple[int, int]


@dataclass(frozen=True)
class WeightedBatch(PairBatch):
    weight_2B: Tensor  # 1 / degree of each rating's user, and of its item


class EmbeddingNetwork(Network):
    r"""A network with an L2 penalty on its user embeddings P and item embeddings Q.

    Each rating adds the penalties of its user and item, weighted by 1 / degree, so the losses of
    one data pass sum to

    .. math:: \sum_{ui} \ell(p_u, q_i, r_{ui}) + \tfrac\lambda2 (\|P\|^2 + \|Q\|^2)
    """

    cpu_scoring_batch_size = 8192
    node_type_by_weight: ClassVar = {"user_UK": 0, "item_IK": 1}

    def __init__(
        self, settings: EmbeddingSettings, scale: RatingScale, user_shape: Shape, item_shape: Shape
    ) -> None:
        super().__init__(scale)
        self.penalty = settings.penalty
        self.user_UK = create_uniform_parameter(0.05, *user_shape)
        self.item_IK = create_uniform_parameter(0.05, *item_shape)

    def compute_logits(self, user_BK: Tensor, item_BK: Tensor) -> Tensor:
        """Return the raw model output for each pair, for `decode_logits` and `sum_losses`."""
        raise NotImplementedError

    def decode_logits(self, logits: Tensor) -> Output:
        return self.decode_z_scores(logits)

    def sum_losses(self, logits: Tensor, batch: WeightedBatch) -> Tensor:
        return self.compute_squared_error(logits, batch) / 2

    def collate(self, batch: LocalBatch, graph: Graph) -> WeightedBatch:
        user_B, item_B = get_pairs(batch.rows)
        degree_2B = np.stack([graph.by_user.get_degrees(user_B), graph.by_item.get_degrees(item_B)])
        weight_2B = torch.from_numpy(1 / degree_2B.clip(1)).float()
        return WeightedBatch.from_rows(batch, self.scale, weight_2B=weight_2B)

    def forward(self, batch: WeightedBatch) -> Output:
        user_BK = self.user_UK.index_select(0, batch.user_B)
        item_BK = self.item_IK.index_select(0, batch.item_B)
        output = self.decode_logits((logits := self.compute_logits(user_BK, item_BK)).detach())
        if not self.training:
            return output
        l2 = _compute_l2(user_BK, batch.weight_2B[0]) + _compute_l2(item_BK, batch.weight_2B[1])
        terms = {"fit": self.sum_losses(logits, batch) / batch.total, "size": l2 / batch.total}
        return output._replace(loss=terms["fit"] + self.penalty * terms["size"], terms=terms)

    def fold_in_users(self, user_N: np.ndarray, graph: Graph) -> Self:
        """Return a copy with the embeddings of users `user_N` refitted to their ratings in `graph`.

        Each user is fitted independently, with all other weights frozen.
        """
        network, trained_UK = deepcopy(self).requires_grad_(False), self.user_UK.detach()
        mean_UK = trained_UK.mean(0).expand(graph.by_user.node_count - len(trained_UK), -1)
        network.user_UK = nn.Parameter(torch.cat([trained_UK, mean_UK]), requires_grad=False)
        chunk_N = graph.by_user.get_degrees(user_N).cumsum() // RATINGS_PER_CHUNK
        for users in np.split(user_N, np.flatnonzero(np.diff(chunk_N)) + 1):
            network._fit_users(users, graph)
        return network

    @torch.enable_grad()
    def _fit_users(self, user_N: np.ndarray, graph: Graph) -> None:
        edge_E, indptr = graph.by_user.get_edge_indices(user_N)
        row_E = np.arange(len(user_N)).repeat(np.diff(indptr))
        item_E, level_E = graph.by_user.neighbours[edge_E], graph.by_user.levels[edge_E]
        columns = {"user": user_N[row_E], "item": item_E, "rating": self.scale.values[level_E]}
        rows = pa.record_batch(columns).filter(known_E := item_E < len(self.item_IK))
        batch = self.collate(LocalBatch(rows, 0, len(rows)), graph).to(self.device)
        row_B = torch.from_numpy(row_E[known_E]).to(self.device)
        user_NK, item_BK = self.user_UK[user_N].requires_grad_(), self.item_IK[batch.item_B]
        # The penalty is masked for users who rated no trained item, so their rows do not change.
        mask_N1 = row_B.bincount(minlength=len(user_N))[:, None] > 0
        optimizer = torch.optim.Adam([user_NK], betas=(0.8, 0.9))
        for remaining in range(FOLD_IN_STEPS, 0, -1):
            optimizer.param_groups[0]["lr"] = FOLD_IN_LEARNING_RATE * remaining / FOLD_IN_STEPS
            optimizer.zero_grad()
            logits = self.compute_logits(user_NK.index_select(0, row_B), item_BK)
            loss = self.sum_losses(logits, batch)
            (loss + self.penalty * (user_NK * mask_N1).square().sum() / 2).backward()
            optimizer.step()
        self.user_UK[user_N] = user_NK.detach()


def _compute_l2(row_BK: Tensor, weight_B: Tensor) -> Tensor:
    return row_BK.square().sum(1) @ weight_B / 2
