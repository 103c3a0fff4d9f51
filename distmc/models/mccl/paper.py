"""MCCL as published: the only node feature is a role label, and the head outputs a scalar."""

import torch
import torch.nn.functional as F
from torch import nn

from distmc.config.models import PaperMCCLSettings
from distmc.data.rating_scale import RatingScale
from distmc.dataset.batch_sampler import LocalBatch
from distmc.graph.csr import Graph
from distmc.models.batch import SubgraphBatch
from distmc.models.mccl.layers import AttentionLayer, LayerStack, RelationalLayer
from distmc.models.mccl.views import (
    LABEL_COUNT,
    TwoViewNetwork,
    VariationalView,
    encode_node_labels,
)
from distmc.models.network import Output


class PaperMCCL(TwoViewNetwork):
    cpu_scoring_batch_size = 192

    def __init__(self, settings: PaperMCCLSettings, scale: RatingScale) -> None:
        super().__init__(settings, scale, scale.values)
        width, level_count = settings.width, len(scale)
        if settings.views != "vgae":
            first = RelationalLayer(LABEL_COUNT, width, level_count)
            rest = [AttentionLayer(width, level_count) for _ in range(settings.attention_layers)]
            self.denoising = LayerStack([first, *rest], settings.dropout, residual=False)
        if settings.views != "denoising":
            self.vgae = VariationalView(settings, LABEL_COUNT, level_count, residual=False)
        view_count = 2 if settings.views == "both" else 1
        self.head = nn.Sequential(
            nn.Linear(2 * view_count * width, width), nn.ReLU(), nn.Linear(width, 1), nn.Sigmoid()
        )

    def collate(self, local_batch: LocalBatch, graph: Graph) -> SubgraphBatch:
        return SubgraphBatch.from_rows(local_batch, self.scale)

    def forward(self, batch: SubgraphBatch) -> Output:
        edges = batch.edges
        x_ND = encode_node_labels(edges)
        latents = self.sample_latents(x_ND, batch)
        targets = {}  # by view: the embeddings of the target users, then of the target items
        if self.denoising:
            targets["denoising"] = self.denoising(x_ND, edges, targets_only=True)
        if self.vgae and not latents:
            targets["vgae"] = self.vgae.compute_means(x_ND, edges, targets_only=True)
        views = {name: rows.unflatten(0, (2, edges.graph_count)) for name, rows in targets.items()}
        if latents:
            views["vgae"] = latents.target_2BH
        input_BH = torch.cat([*torch.cat([*views.values()], dim=2)], dim=1)
        normalized_B = self.head(input_BH).squeeze(1)

        output = self.decode_normalized_ratings(normalized_B)
        if not self.training:
            return output
        target_B = self.normalize_ratings(batch.rating_B)
        final_B = F.mse_loss(normalized_B, target_B, reduction="none")
        return self.add_loss(output, {"final": final_B}, views, latents, batch)
