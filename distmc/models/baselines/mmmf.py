"""Linear factorizations with the smooth hinge loss. Suffixes: M ensemble members, T thresholds."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from distmc.config.baselines import EnsembleMMMFSettings, HMFSettings, MMMFSettings
from distmc.data.rating_scale import RatingScale
from distmc.dataset.batch_sampler import LocalBatch
from distmc.graph.csr import Graph
from distmc.models.baselines.embedding_model import EmbeddingNetwork, WeightedBatch
from distmc.models.deep_mmmf.paper import decode_margins
from distmc.models.network import Output
from distmc.ops.losses import compute_smooth_hinge
from distmc.runtime.random import draw_pair_uniforms

# Multiplies a user's threshold offsets, so that the L2 penalty on them is weaker than on the
# factors.
OFFSET_SCALE = 3.0


def _create_global_thresholds(scale: RatingScale) -> nn.Parameter:
    """Create unpenalized thresholds that all users share.

    For a user with few ratings, predictions then default to the global rating distribution.
    """
    return nn.Parameter(torch.from_numpy((scale.midpoints - scale.mean) / scale.std).float())


@dataclass(frozen=True)
class BaggedBatch(WeightedBatch):
    excluded_BM: Tensor  # whether a member excludes the rating; constant across epochs


class MMMF(EmbeddingNetwork):
    """Maximum-margin matrix factorization (Rennie and Srebro, 2005), or an ensemble of them.

    Members of the ensemble (DeCoste, 2006) are initialized independently and exclude different
    ratings, and their margins are averaged.
    """

    def __init__(
        self,
        settings: MMMFSettings | EnsembleMMMFSettings,
        scale: RatingScale,
        user_count: int,
        item_count: int,
    ) -> None:
        self.rank, self.member_count, self.exclusion_rate = settings.rank, 1, 0.0
        if isinstance(settings, EnsembleMMMFSettings):
            self.member_count, self.exclusion_rate = settings.size, settings.left_out
        user_shape = user_count, self.member_count * (self.rank + len(scale) - 1)
        super().__init__(settings, scale, user_shape, (item_count, self.member_count * self.rank))
        self.usual_T = _create_global_thresholds(scale)

    def collate(self, batch: LocalBatch, graph: Graph) -> WeightedBatch:
        pairs = super().collate(batch, graph)
        if not (self.exclusion_rate and self.training):  # fold-in uses all of a user's ratings
            return pairs
        draw_BM = draw_pair_uniforms(pairs.user_B.numpy(), pairs.item_B.numpy(), self.member_count)
        excluded_BM = torch.from_numpy(draw_BM < self.exclusion_rate)
        return BaggedBatch(**vars(pairs), excluded_BM=excluded_BM)

    def _score_members(self, user_BK: Tensor, item_BK: Tensor) -> tuple[Tensor, Tensor]:
        """Return each member's score and thresholds for each pair."""
        shape = self.member_count, -1
        vector_BMD, offset_BMT = user_BK.unflatten(1, shape).tensor_split([self.rank], 2)
        score_BM1 = (vector_BMD * item_BK.unflatten(1, shape)).sum(2, keepdim=True)
        return score_BM1, self.usual_T.add(offset_BMT, alpha=OFFSET_SCALE)

    def compute_thresholds(self, user: int, item_E: np.ndarray) -> tuple[Tensor, Tensor]:
        rows = self.user_UK[[user]], self.item_IK[item_E.tolist()]
        score_EM1, threshold_1MT = self._score_members(*rows)
        return score_EM1.mean(1).flatten(), threshold_1MT.mean(1).flatten()

    def compute_logits(self, user_BK: Tensor, item_BK: Tensor) -> Tensor:
        score_BM1, threshold_BMT = self._score_members(user_BK, item_BK)
        return threshold_BMT - score_BM1

    def decode_logits(self, logits: Tensor) -> Output:
        return decode_margins(self, logits.mean(1))

    def sum_losses(self, logits: Tensor, batch: WeightedBatch) -> Tensor:
        level_BM = batch.level_B[:, None].expand(-1, self.member_count)
        if isinstance(batch, BaggedBatch):  # level 0 with margins of 1 has zero loss
            mask_BM = batch.excluded_BM
            logits, level_BM = logits.masked_fill(mask_BM[..., None], 1), level_BM * ~mask_BM
        return compute_smooth_hinge(logits.flatten(0, 1), level_BM.flatten())


class HMF(EmbeddingNetwork):
    """Hierarchical matrix factorization (Kumar et al., 2017): one binary MMMF per threshold.

    The predicted level is the first stage whose threshold exceeds the pair's score.
    """

    def __init__(
        self, settings: HMFSettings, scale: RatingScale, user_count: int, item_count: int
    ) -> None:
        self.rank, stage_count = settings.rank, len(scale) - 1
        user_shape = user_count, stage_count * (self.rank + 1)
        super().__init__(settings, scale, user_shape, (item_count, stage_count * self.rank))
        self.usual_T = _create_global_thresholds(scale)

    def compute_logits(self, user_BK: Tensor, item_BK: Tensor) -> Tensor:
        vector_BK, offset_BT = user_BK.tensor_split([item_BK.shape[1]], 1)
        score_BT = (vector_BK * item_BK).unflatten(1, (-1, self.rank)).sum(2)
        return self.usual_T.add(offset_BT, alpha=OFFSET_SCALE) - score_BT

    def decode_logits(self, logits: Tensor) -> Output:
        return decode_margins(self, logits)._replace(level_B=(logits <= 0).cumprod(1).sum(1))

    def sum_losses(self, logits: Tensor, batch: WeightedBatch) -> Tensor:
        return compute_smooth_hinge(logits, batch.level_B)
