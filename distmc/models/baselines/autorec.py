"""User-based AutoRec (Sedhain et al., 2015): a one-hidden-layer autoencoder of a user's ratings.

It predicts a masked subset of each history from the rest, so that no target is among the inputs.
"""

from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import nn

from distmc.config.baselines import AutoRecSettings
from distmc.data.rating_scale import RatingScale
from distmc.dataset.batch_sampler import LocalBatch
from distmc.dataset.prepared import PreparedDataset
from distmc.graph.csr import Graph
from distmc.models.history_batch import HistoryBatch
from distmc.models.network import Network, Output, create_uniform_parameter
from distmc.ops.sparse import sddmm, spmm


class AutoRec(Network):
    cpu_scoring_batch_size = 1 << 16
    node_type_by_weight: ClassVar = {"encoder_CH": 1, "decoder_CH": 1}
    seed = 0  # seeds the target masks, which are drawn only in training

    def __init__(
        self, settings: AutoRecSettings, scale: RatingScale, user_count: int, item_count: int
    ) -> None:
        super().__init__(scale)
        self.mask_rate, self.item_count = settings.asked, item_count
        self.encoder_CH = create_uniform_parameter(0.02, item_count + 1, settings.width)
        # The extra column is the item's bias.
        self.decoder_CH = create_uniform_parameter(0.02, item_count + 1, settings.width + 1)
        self.bias_H = nn.Parameter(torch.zeros(settings.width))

    def initialize_from_data(self, data: PreparedDataset) -> None:
        self.ratings_per_user = data.ratings.sizes["train"] / data.ratings.users
        self.seed = data.config.seed

    def collate(self, batch: LocalBatch, graph: Graph) -> HistoryBatch:
        options = self.item_count, self.seed, self.mask_rate
        return HistoryBatch.from_rows(batch, graph, self.scale, *options)

    def forward(self, batch: HistoryBatch) -> Output:
        trained_I1 = batch.item_I[:, None] < self.item_count
        encoder_IH = self.encoder_CH.index_select(0, batch.item_I) * trained_I1
        keep_rate = 1 - self.mask_rate * self.training
        value_E = self.standardized_R.index_select(0, batch.level_E) / keep_rate
        # Centering the sigmoid lets the bias alone model an item's mean rating.
        hidden_UH = (spmm(encoder_IH, value_E, batch.inputs) + self.bias_H).sigmoid() - 0.5
        decoder_IH = self.decoder_CH.index_select(0, batch.item_I)
        decoded = sddmm(F.pad(hidden_UH, (0, 1), value=1), decoder_IH, batch.targets)
        output = self.decode_z_scores(standardized_B := decoded[batch.target_index_B])
        if not self.training:
            return output
        expected_target_count = batch.total * self.ratings_per_user * self.mask_rate
        loss = self.compute_squared_error(standardized_B, batch) / expected_target_count
        return output._replace(loss=loss, terms={"final": loss})
