"""Deep MMMF as published: each tower's input is an id embedding."""

from collections.abc import Sequence
from itertools import pairwise
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from distmc.config import Config
from distmc.config.models import PaperMMMFSettings
from distmc.data.rating_scale import RatingScale
from distmc.dataset.batch_sampler import LocalBatch
from distmc.graph.csr import Graph
from distmc.models.batch import PairBatch
from distmc.models.context import InferenceContext
from distmc.models.factorization.ordinal import ItemFactors, UserFactors
from distmc.models.factorization.scorer import FactorScorer
from distmc.models.network import Dense, Network, Output
from distmc.models.scorer import Scorer
from distmc.ops.cpu.tower import TowerInputs
from distmc.ops.cpu.tower_hinge import compute_tower_hinge
from distmc.ops.losses import compute_smooth_hinge
from distmc.ops.tower import apply_tower

# The smooth hinge is minimal at the z = score - threshold for which P(rating > threshold) = 1 / (2
# - z). A logistic curve of this slope approximates that probability but never saturates, so it
# preserves the order of the scores.
LOGIT_PER_MARGIN = 2.0


class Tower(nn.Module):
    """An embedding, then linear layers with LeakyReLU between them and dropout before each."""

    def __init__(self, id_count: int, widths: Sequence[int], dropout: float) -> None:
        super().__init__()
        self.embedding = nn.Embedding(id_count, widths[0])
        nn.init.uniform_(self.embedding.weight, -0.05, 0.05)
        self.layers = nn.ModuleList(Dense(*shape) for shape in pairwise(widths))
        self.dropout = dropout

    def forward(self, id_B: Tensor) -> Tensor:
        return apply_tower(self.get_inputs(id_B))

    def get_inputs(self, id_B: Tensor) -> TowerInputs:
        parameters: list = [t for layer in self.layers for t in (layer.weight, layer.bias)]
        return TowerInputs(id_B, self.embedding.weight, parameters, self.dropout * self.training)

    def encode_indices(self, indices: np.ndarray) -> Tensor:
        """Return the outputs for `indices`. The OOV index gets the mean output over sampled ids."""
        weight = self.embedding.weight
        unique_N, row_B = (
            torch.from_numpy(a).to(weight.device) for a in np.unique(indices, return_inverse=True)
        )
        out_ND = self(unique_N.clamp(max=len(weight) - 1))
        if indices.max(initial=0) == len(weight):
            sample = torch.arange(0, len(weight), 1 + len(weight) // 1024, device=weight.device)
            out_ND[-1] = self(sample).mean(0)
        return out_ND.index_select(0, row_B)


def decode_margins(network: Network, margin_BT: Tensor) -> Output:
    """Return the output for `margin_BT`, which is each threshold minus the score."""
    exceeds_BT = (-LOGIT_PER_MARGIN * margin_BT.detach()).sigmoid()
    prediction_B = network.scale.low + exceeds_BT.double() @ network.levels_R.diff()
    return Output(prediction_B, (margin_BT <= 0).sum(1))


class PaperMMMF(Network):
    r"""A pair's level is the number of the user's thresholds that its score reaches.

    .. math:: x_{ij} = f_U(U_i) \cdot f_V(V_j), \quad \theta_i = f_\theta(\Theta_i)
    """

    cpu_scoring_batch_size = 8192
    supports_padding = True
    node_type_by_weight: ClassVar = {
        "user.embedding.weight": 0,
        "thresholds.embedding.weight": 0,
        "item.embedding.weight": 1,
    }

    def __init__(
        self, settings: PaperMMMFSettings, scale: RatingScale, user_count: int, item_count: int
    ) -> None:
        super().__init__(scale)
        self.user = Tower(user_count, settings.tower, settings.dropout)
        self.item = Tower(item_count, settings.tower, settings.dropout)
        widths = (*settings.threshold_tower, len(scale) - 1)
        self.thresholds = Tower(user_count, widths, settings.dropout)

    def to_scorer(self, config: Config, context: InferenceContext) -> Scorer:
        return FactorScorer.from_model(self, config.model, context)

    def collate(self, local_batch: LocalBatch, graph: Graph) -> PairBatch:
        return PairBatch.from_rows(local_batch, self.scale)

    def compute_user_factors(
        self, user_U: np.ndarray, time_U: np.ndarray, graph: Graph
    ) -> UserFactors:
        vector_UD = self.user.encode_indices(user_U)
        variance_U1 = vector_UD.new_full((len(user_U), 1), LOGIT_PER_MARGIN**-2)
        return UserFactors(vector_UD, self.thresholds.encode_indices(user_U), variance_U1)

    def compute_item_factors(self, item_I: np.ndarray) -> ItemFactors:
        vector_ID = self.item.encode_indices(item_I)
        return ItemFactors(vector_ID, vector_ID.new_ones(len(item_I), 1))

    def forward(self, batch: PairBatch) -> Output:
        towers = (
            self.user.get_inputs(batch.user_B),
            self.item.get_inputs(batch.item_B),
            self.thresholds.get_inputs(batch.user_B),
        )
        if self.training and batch.mask_B is None and all(t.fits_kernels() for t in towers):
            hinge, prediction_B, level_B = compute_tower_hinge(
                towers, batch.level_B, self.levels_R, LOGIT_PER_MARGIN, int(batch.total)
            )
            return Output(prediction_B, level_B, loss=hinge, terms={"hinge": hinge})
        user_BD, item_BD, threshold_BT = map(apply_tower, towers)
        margin_BT = threshold_BT - (user_BD * item_BD).sum(1, keepdim=True)
        output = decode_margins(self, margin_BT)
        if not self.training:
            return output
        hinge = compute_smooth_hinge(margin_BT, batch.level_B, batch.mask_B) / batch.total
        return output._replace(loss=hinge, terms={"hinge": hinge})
