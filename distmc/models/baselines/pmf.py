"""Factorizations trained with the squared error of standardized ratings."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from distmc.config.baselines import NCFSettings, PMFSettings
from distmc.data.rating_scale import RatingScale
from distmc.models.baselines.embedding_model import EmbeddingNetwork
from distmc.models.network import Dense
from distmc.ops.cpu.activation import RELU


class PMF(EmbeddingNetwork):
    """Probabilistic matrix factorization (Salakhutdinov and Mnih, 2007)."""

    def __init__(
        self, settings: PMFSettings, scale: RatingScale, user_count: int, item_count: int
    ) -> None:
        super().__init__(settings, scale, (user_count, settings.rank), (item_count, settings.rank))

    def compute_logits(self, user_BK: Tensor, item_BK: Tensor) -> Tensor:
        return (user_BK * item_BK).sum(1)


class NCF(EmbeddingNetwork):
    """NeuMF (He et al., 2017): half of each embedding feeds a product, and half feeds an MLP."""

    def __init__(
        self, settings: NCFSettings, scale: RatingScale, user_count: int, item_count: int
    ) -> None:
        rank, self.dropout = settings.rank, settings.dropout
        super().__init__(settings, scale, (user_count, 2 * rank), (item_count, 2 * rank))
        widths = pairwise((2 * rank, *settings.tower))
        self.layers = nn.ModuleList(Dense(*shape, RELU) for shape in widths)
        self.out = Dense(rank + settings.tower[-1], 1)
        nn.init.ones_(self.out.weight[:rank])  # the product starts as a dot product

    def compute_logits(self, user_BK: Tensor, item_BK: Tensor) -> Tensor:
        user_BD, user_mlp_BD = user_BK.tensor_split(2, 1)
        item_BD, item_mlp_BD = item_BK.tensor_split(2, 1)
        hidden_BH = torch.cat([user_mlp_BD, item_mlp_BD], dim=1)
        for layer in self.layers:
            hidden_BH = layer(hidden_BH, self.dropout)
        return self.out(torch.cat([user_BD * item_BD, hidden_BH], dim=1))[:, 0]
