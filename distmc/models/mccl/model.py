"""MCCL on featurized subgraphs: a distribution over the rating levels, and a ranking score."""

from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from distmc.config import Config
from distmc.config.models import MCCLSettings
from distmc.data.rating_scale import RatingScale
from distmc.dataset.batch_sampler import LocalBatch
from distmc.features.neighbors import BIAS, MEAN, NODE_FEATURES, SUMMARY_FEATURES
from distmc.features.quantization import FEATURE_STEP
from distmc.features.walks import WALK_FEATURES
from distmc.graph.csr import Graph
from distmc.models.batch import SubgraphBatch, build_edges
from distmc.models.context import InferenceContext
from distmc.models.mccl.layers import AttentionLayer, LayerStack
from distmc.models.mccl.views import (
    LABEL_COUNT,
    TwoViewNetwork,
    VariationalView,
    encode_node_labels,
    select_targets,
)
from distmc.models.network import Dense, Output
from distmc.models.network_scorer import NetworkScorer
from distmc.models.scorer import Ranker, Scorer
from distmc.ops.cpu.activation import RELU
from distmc.ops.sparse import CsrIndex, spmm
from distmc.ops.subgraph_batch import Edges
from distmc.runtime.arrow import get_list_column, get_matrix_column
from distmc.sampling.featurized import CONTEXT_FEATURES, FeatureSubgraphSampler

# The context features that determine the bias model's prediction.
_BASELINE = [start + feature for start in (0, len(SUMMARY_FEATURES)) for feature in (MEAN, BIAS)]


@dataclass(frozen=True)
class FeatureSubgraphBatch(SubgraphBatch):
    """Subgraphs with their features, still quantized to bytes as in the shards."""

    node_NF: Tensor
    context_BF: Tensor
    walk_BCF: Tensor

    def select_features(self, index_SB: Tensor, node_SN: Tensor) -> dict[str, Tensor]:
        return {
            "node_NF": self.node_NF[node_SN],
            "context_BF": self.context_BF[index_SB],
            "walk_BCF": self.walk_BCF[index_SB],
        }


class MCCL(TwoViewNetwork):
    r"""Two graph encoders with a rating head, and a separate ranking head.

    Each view yields its two target embeddings and a gated mean of each node type. From these and
    the context features, the rating head adjusts the training frequencies π of the levels:

    .. math:: p(r) \propto \pi_r \exp(r b + f_r)

    where r is the standardized rating, f is an output of the rating head, and b is derived from the
    bias model's prediction, so an untrained model is close to that baseline. The ranking head is an
    MLP on the walk features, trained by a softmax over the target item and its negatives.
    """

    cpu_scoring_batch_size = 512

    log_frequency_R: Tensor
    basis_KR: Tensor
    baseline_F1: Tensor

    def __init__(self, settings: MCCLSettings, scale: RatingScale) -> None:
        bins = scale.relation_bins
        bin_frequencies = np.bincount(bins, scale.frequencies).clip(min=1e-12)  # a bin may be empty
        bin_means = np.bincount(bins, scale.frequencies * scale.means) / bin_frequencies
        super().__init__(settings, scale, bin_means)
        bin_count = len(bin_means)
        self.register_constants(log_frequency_R=np.log(scale.frequencies), basis_KR=scale.basis)
        is_baseline_F = np.isin(np.arange(CONTEXT_FEATURES), _BASELINE)
        self.register_constants(baseline_F1=is_baseline_F[:, None] / 2)
        width, hidden = settings.width, settings.head_width
        self.feature_step = FEATURE_STEP * settings.features
        self.embed = Dense(LABEL_COUNT + len(NODE_FEATURES), width, RELU)
        if settings.views != "vgae":
            layers = [AttentionLayer(width, bin_count) for _ in range(settings.attention_layers)]
            self.denoising = LayerStack([*layers], settings.dropout, residual=True)
        if settings.views != "denoising":
            self.vgae = VariationalView(settings, width, bin_count, residual=True)
        view_count = 2 if settings.views == "both" else 1
        self.gates = nn.ModuleList(nn.Linear(width, 1) for _ in range(view_count))
        self.head = nn.Sequential(
            nn.Linear(4 * view_count * width + CONTEXT_FEATURES, hidden),
            nn.SiLU(),
            nn.Linear(hidden, hidden),
            nn.SiLU(),
            nn.Linear(hidden, len(scale.basis) + 1),
        )
        self.ranker = nn.Sequential(
            Dense(WALK_FEATURES, hidden, RELU), Dense(hidden, width), nn.SiLU(), nn.Linear(width, 1)
        )

    def to_scorer(self, config: Config, context: InferenceContext) -> Scorer:
        return MCCLScorer(config, self, context)

    def collate(self, local_batch: LocalBatch, graph: Graph) -> FeatureSubgraphBatch:
        rows = local_batch.rows
        features = [get_list_column(rows, f"{name}_features")[1] for name in ("user", "item")]
        walk_BF = torch.from_numpy(get_matrix_column(rows, "walks").copy())
        return FeatureSubgraphBatch.from_local_batch(
            local_batch,
            self.scale,
            edges=build_edges(rows, self.scale.relation_bins),
            node_NF=torch.from_numpy(np.concatenate(features)).view(-1, len(NODE_FEATURES)),
            context_BF=torch.from_numpy(get_matrix_column(rows, "context").copy()),
            walk_BCF=walk_BF.unflatten(1, (-1, WALK_FEATURES)),
        )

    def forward(self, batch: FeatureSubgraphBatch) -> Output:
        edges, context_BF = batch.edges, batch.context_BF * self.feature_step
        inputs = [encode_node_labels(edges), batch.node_NF * self.feature_step]
        x_ND = self.embed(torch.cat(inputs, dim=1))
        norm_E, embeddings = _compute_degree_norm(edges), {}
        latents = self.sample_latents(x_ND, batch, norm_E)
        if self.denoising:
            embeddings["denoising"] = self.denoising(x_ND, edges, norm_E)
        if self.vgae and not latents:
            embeddings["vgae"] = self.vgae.compute_means(x_ND, edges, norm_E)
        views = {name: select_targets(rows, edges) for name, rows in embeddings.items()}
        if latents:
            embeddings["vgae"], views["vgae"] = latents.z_NH, latents.target_2BH
        node_N = torch.arange(edges.node_count, dtype=torch.int32, device=x_ND.device)
        groups = CsrIndex(edges.node_offsets, node_N)
        pairs = zip(embeddings.values(), self.gates, strict=True)
        pooled = [_compute_gated_mean(*pair, groups) for pair in pairs]
        head_BK = self.head(torch.cat([*torch.cat([*views.values(), *pooled]), context_BF], dim=1))
        slope_B1 = head_BK[:, :1] + context_BF @ self.baseline_F1
        linear_BR = self.log_frequency_R + slope_B1 * self.standardized_R
        logit_BR = linear_BR + head_BK[:, 1:] @ self.basis_KR
        probability_BR = logit_BR.softmax(1)
        score_BC = self.compute_ranking_scores(batch.walk_BCF)

        output = self.decode_probabilities(probability_BR)._replace(score_BC=score_BC.detach())
        if not self.training:
            return output
        losses = self.compute_level_losses(logit_BR, probability_BR, batch)
        losses["ranking"] = -score_BC.log_softmax(1)[:, 0]
        return self.add_loss(output, losses, views, latents, batch)

    def compute_ranking_scores(self, walk_BCF: Tensor) -> Tensor:
        return self.ranker(walk_BCF.flatten(0, 1) * FEATURE_STEP).view(walk_BCF.shape[:2])


class MCCLScorer(NetworkScorer):
    """Ranks candidates with the walk features alone, without sampling their subgraphs."""

    network: MCCL
    score_is_prediction = False

    def get_ranker(self) -> Ranker:
        return WalkRanker(cast(FeatureSubgraphSampler, self.sampler), self.network)


@dataclass(frozen=True)
class WalkRanker:
    sampler: FeatureSubgraphSampler
    network: MCCL

    def compute_features(self, user_U: np.ndarray, item_UC: np.ndarray, time: float) -> np.ndarray:
        return self.sampler.compute_ranker_features(user_U, item_UC, time)

    def score_candidates(self, features: np.ndarray) -> Tensor:
        return self.network.compute_ranking_scores(
            torch.from_numpy(features).to(self.network.device)
        ).double()


def _compute_degree_norm(edges: Edges) -> Tensor:
    """Return 1 / sqrt(user degree * item degree) for each edge, within its subgraph."""
    endpoints = torch.cat([edges.user_E, edges.item_E]).long()
    one = torch.ones((), device=endpoints.device)  # `bincount` would synchronize with a GPU
    ones = one.expand(len(endpoints))
    root_N = one.new_zeros(edges.node_count).scatter_add_(0, endpoints, ones).rsqrt()
    return root_N.index_select(0, edges.user_E) * root_N.index_select(0, edges.item_E)


def _compute_gated_mean(x_NH: Tensor, gate: nn.Module, groups: CsrIndex) -> Tensor:
    """Return each group's gate-weighted mean, shrunk towards zero if its total weight is small."""
    weight_N = gate(x_NH).squeeze(1).sigmoid()
    total_S = weight_N.new_ones(groups.group_count + 1).index_add(0, groups.group_E, weight_N)[:-1]
    mean_SH = spmm(x_NH, weight_N, groups) / total_S[:, None]
    return mean_SH.unflatten(0, (2, groups.group_count // 2))
