"""SGL (Wu et al., 2021) and SimGCL (Yu et al., 2022): LightGCN with BPR and contrastive losses.

The contrast is between two perturbed views of the interaction graph. Rating values are ignored.

Suffixes: N users followed by items, E ratings, L directed edges (two per rating), C candidates.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Self

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from torch import Tensor

from distmc.config import Config
from distmc.config.baselines import LightGCNSettings, SGLSettings, SimGCLSettings
from distmc.data.rating_scale import RatingScale
from distmc.dataset.batch_sampler import LocalBatch
from distmc.dataset.history_masking import find_edges
from distmc.dataset.prepared import PreparedDataset
from distmc.graph.csr import Graph
from distmc.models.baselines.bias_model import BiasModel
from distmc.models.batch import PairBatch, move_to_device
from distmc.models.biases import Biases
from distmc.models.context import InferenceContext
from distmc.models.network import Network, Output, create_uniform_parameter
from distmc.models.scorer import ItemScoreFunction, Scorer, Weights, get_pairs
from distmc.ops.losses import compute_info_nce
from distmc.ops.precision import use_inference_mode
from distmc.ops.random import apply_dropout
from distmc.ops.sparse import CsrIndex, sddmm, spmm
from distmc.runtime import collectives
from distmc.runtime.random import draw_pair_uniforms

NEGATIVE_COUNT = 31  # sampled negatives per validation rating


@dataclass(frozen=True)
class InteractionGraph:
    """The full bipartite graph, with an edge in each direction for every rating."""

    edges: CsrIndex
    rating_L: Tensor  # the index of each edge's rating

    @classmethod
    def from_graph(cls, graph: Graph) -> Self:
        by_user, by_item = graph.adjacencies
        indptr = np.concatenate([by_user.indptr, by_item.indptr[1:] + by_user.indptr[-1]])
        row_L = np.concatenate([by_user.neighbours + by_user.node_count, by_item.neighbours])
        by_item_E = np.argsort(by_user.neighbours, kind="stable")
        rating_L = np.concatenate([np.arange(len(by_item_E)), by_item_E])
        return cls(CsrIndex(*map(torch.from_numpy, (indptr, row_L))), torch.from_numpy(rating_L))

    def propagate_embeddings(
        self,
        x_ND: Tensor,
        settings: LightGCNSettings,
        mask_E: Tensor | None = None,
        perturb: Callable[[Tensor], Tensor] = torch.positive,
    ) -> Tensor:
        """Return the mean of the LightGCN layer outputs, including the input `x_ND` for SGL only.

        Ratings with a 0 in `mask_E` are excluded. `perturb` is applied after each layer.
        """
        edges = self.edges
        mask_L = x_ND.new_ones(len(self.rating_L)) if mask_E is None else mask_E[self.rating_L]
        degree_N = x_ND.new_zeros(len(x_ND)).index_add_(0, edges.row_E, mask_L)
        norm_N = degree_N.clamp(min=1).rsqrt()
        weight_L = mask_L * norm_N[edges.row_E] * norm_N[edges.group_E]
        layers = [x_ND] * isinstance(settings, SGLSettings)
        for _ in range(settings.layers):
            layers.append(x_ND := perturb(spmm(x_ND, weight_L, edges)))
        return sum(layers[1:], layers[0]) / len(layers)


@dataclass(frozen=True)
class RankingBatch(PairBatch):
    baseline_B: Tensor  # the bias model's predictions


@dataclass(frozen=True)
class ValidationBatch(RankingBatch):
    candidates: CsrIndex  # each pair's item, followed by its negatives
    rated_BC: Tensor  # mask of the candidates that the user rated in training


class LightGCN(Network):
    cpu_scoring_batch_size = 1 << 14
    node_type_by_weight: ClassVar = {"user_UD": 0, "item_ID": 1}

    def __init__(
        self, settings: LightGCNSettings, scale: RatingScale, user_count: int, item_count: int
    ) -> None:
        super().__init__(scale)
        self.settings = settings
        self.user_UD = create_uniform_parameter(0.05, user_count, settings.rank)
        self.item_ID = create_uniform_parameter(0.05, item_count, settings.rank)

    @classmethod
    def create_scorer(
        cls, config: Config, weights: Weights, context: InferenceContext, device: torch.device
    ) -> Scorer:
        return LightGCNScorer(config.model, weights, context)

    def initialize_from_data(self, data: PreparedDataset) -> None:
        self._graph = InteractionGraph.from_graph(data.graph)
        self._biases = Biases.fit(data.graph, self.scale)

    def collate(self, batch: LocalBatch, graph: Graph) -> RankingBatch:
        (user_B, item_B), count = get_pairs(batch.rows), NEGATIVE_COUNT + 1
        baseline_B = torch.from_numpy(self._biases.predict(user_B, item_B)[0])
        if self.training:
            return RankingBatch.from_rows(batch, self.scale, baseline_B=baseline_B)
        uniform_BC = draw_pair_uniforms(user_B, item_B, count)
        item_BC = (uniform_BC * graph.by_item.node_count).astype(np.int32)
        item_BC[:, 0] = item_B
        rated_BC = find_edges(graph.by_user, user_B.repeat(count), item_BC.ravel()) >= 0
        indptr = torch.arange(len(user_B) + 1) * count
        return ValidationBatch.from_rows(
            batch,
            self.scale,
            baseline_B=baseline_B,
            candidates=CsrIndex(indptr, torch.from_numpy(item_BC.ravel())),
            rated_BC=torch.from_numpy(rated_BC.reshape(item_BC.shape)),
        )

    def forward(self, batch: RankingBatch) -> Output:
        if self._graph.rating_L.device != self.device:
            self._graph = move_to_device(self._graph, self.device)
        user_count, x_ND = len(self.user_UD), torch.cat([self.user_UD, self.item_ID])
        propagated_ND = self._graph.propagate_embeddings(x_ND, self.settings)
        user_UD, item_ID = propagated_ND.tensor_split([user_count])
        user_BD = user_UD.index_select(0, batch.user_B)
        output = self.decode_ratings(batch.baseline_B)
        if isinstance(batch, ValidationBatch):
            score_BC = sddmm(user_BD, item_ID, batch.candidates).view(batch.rated_BC.shape)
            return output._replace(score_BC=score_BC.masked_fill(batch.rated_BC, -np.inf))
        negative_B = torch.randint_like(batch.item_B, len(item_ID))
        difference_BD = item_ID.index_select(0, batch.item_B) - item_ID.index_select(0, negative_B)
        node_2B = torch.stack([batch.user_B, user_count + batch.item_B])
        first, second = (F.embedding(node_2B, self._sample_view(x_ND)) for _ in range(2))
        second = collectives.all_gather_rows(
            second.transpose(0, 1), batch.offset, batch.global_size
        )
        contrast_B = compute_info_nce(first, second, self.settings.temperature, batch.offset)
        terms = {
            "ranking": F.softplus(-(user_BD * difference_BD).sum(1)).sum() / batch.total,
            "contrast": contrast_B.sum() / batch.total,
        }
        loss = terms["ranking"] + self.settings.contrast * terms["contrast"]
        return output._replace(loss=loss, terms=terms)

    def _sample_view(self, x_ND: Tensor) -> Tensor:
        """Propagate `x_ND` with edge dropout (SGL) or with embedding noise (SimGCL)."""
        if isinstance(settings := self.settings, SGLSettings):
            ones_1E = x_ND.new_ones(1, len(self._graph.rating_L) // 2)
            mask_E = apply_dropout(ones_1E, settings.edge_dropout)[0].sign()
            return self._graph.propagate_embeddings(x_ND, settings, mask_E)
        assert isinstance(settings, SimGCLSettings)

        def add_noise(x_ND: Tensor) -> Tensor:
            noise_ND = F.normalize(torch.rand_like(x_ND), dim=1)
            return x_ND.addcmul(x_ND.detach().sign(), noise_ND, value=settings.jitter)

        return self._graph.propagate_embeddings(x_ND, settings, perturb=add_noise)


class LightGCNScorer(BiasModel):
    def score_pairs(self, user_B: np.ndarray, item_B: np.ndarray, time_B: np.ndarray) -> np.ndarray:
        (user_UD, item_ID), graph = self._propagated_embeddings, self.context.graph
        user_BD = user_UD[graph.by_user.map_unknown_to_oov(user_B)]
        item_BD = item_ID[graph.by_item.map_unknown_to_oov(item_B)]
        return np.vecdot(user_BD, item_BD).astype(np.float64)

    def create_score_function(self, user_U: np.ndarray, time: float) -> ItemScoreFunction:
        user_UD, item_ID = self._propagated_embeddings
        return lambda item_I: torch.from_numpy(user_UD[user_U] @ item_ID[item_I].T)

    @cached_property
    @use_inference_mode()
    def _propagated_embeddings(self) -> list[np.ndarray]:
        tables = [self.weights[name] for name in LightGCN.node_type_by_weight]
        return compute_embeddings(self.settings, tables, self.context.graph, self.context.held_out)


def compute_embeddings(
    settings: LightGCNSettings, tables: list[Tensor], graph: Graph, held_out: pa.Table | None = None
) -> list[np.ndarray]:
    """Return the propagated user and item embeddings, each with a final mean row for unknown ids.

    `tables` holds the trained user and item embeddings. Nodes added to `graph` after training start
    at zero, so they depend only on their neighbors. The edges of the `held_out` pairs are masked,
    because a pair's own edge would inflate its score.
    """
    counts = [adjacency.node_count for adjacency in graph.adjacencies]
    x_ND = torch.cat([F.pad(t, (0, 0, 0, n - len(t))) for t, n in zip(tables, counts, strict=True)])
    mask_E = None
    if held_out:
        mask_E = torch.ones(len(graph.by_user.neighbours))
        mask_E[find_edges(graph.by_user, *get_pairs(held_out))] = 0
    x_ND = InteractionGraph.from_graph(graph).propagate_embeddings(x_ND, settings, mask_E)
    return [torch.cat([x, x.mean(0, keepdim=True)]).numpy() for x in x_ND.tensor_split(counts[:1])]
