"""KGMC: IGMC with an additional edge between any two nodes that share review keywords.

Suffixes: G subgraphs, N nodes, A keyword edges, K keyword occurrences.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from scipy.sparse import csr_array, triu, vstack
from torch import Tensor, nn

from distmc.config.baselines import KGMCSettings
from distmc.data.rating_scale import RatingScale
from distmc.dataset.batch_sampler import LocalBatch
from distmc.dataset.prepared import PreparedDataset
from distmc.graph.csr import Graph
from distmc.models.baselines.igmc import IGMC, LayerWeights
from distmc.models.batch import SubgraphBatch
from distmc.models.network import create_uniform_parameter
from distmc.ops.sparse import CsrIndex, spmm
from distmc.runtime.arrow import get_column, get_list_column, pack_pairs


@dataclass(frozen=True)
class KeywordBatch(SubgraphBatch):
    keyword_edges: CsrIndex  # from each node to the nodes that it shares keywords with
    weight_A: Tensor  # 1 / degree, so that `spmm` computes a mean


class KeywordCounts:
    """Sparse matrices of word counts per user, per item and per review.

    The last row of each matrix is empty, and represents an unknown user, item or review.
    """

    def __init__(self, entry_K3: np.ndarray, user_count: int, item_count: int) -> None:
        """Count the `user, item, word` rows of `entry_K3`."""
        self.entry_K3 = entry_K3
        user_K, item_K, word_K = entry_K3.T
        self._pairs, review_K = np.unique(pack_pairs(user_K, item_K), return_inverse=True)
        self._word_count = int(word_K.max(initial=0)) + 1
        rows = (user_K, user_count), (item_K, item_count), (review_K, len(self._pairs))
        self._by_user, self._by_item, self._by_review = (
            csr_array((np.ones(len(word_K), np.int32), (row_K, word_K)), (n + 1, self._word_count))
            for row_K, n in rows
        )

    def count_shared_words(self, subgraphs: pa.RecordBatch) -> csr_array:
        """Return nodes-by-nodes counts of shared words, excluding the target pair's review."""
        columns = [get_list_column(subgraphs, name) for name in ("users", "items")]
        pair_G = pack_pairs(*(node_N[offsets[:-1]] for offsets, node_N in columns))
        review_G, next_G = (self._pairs.searchsorted(key) for key in (pair_G, pair_G + 1))
        review_G[review_G == next_G] = -1
        blocks = []
        for (offsets, node_N), counts in zip(columns, (self._by_user, self._by_item), strict=True):
            review_N = np.full(len(node_N), -1)
            review_N[offsets[:-1]] = review_G
            mask = counts[np.minimum(node_N, counts.shape[0] - 1)] > self._by_review[review_N]
            # Each subgraph gets a disjoint range of columns, so the product is block-diagonal.
            graph_N = np.arange(len(pair_G)).repeat(np.diff(offsets))
            word_K = mask.indices + self._word_count * graph_N.repeat(np.diff(mask.indptr))
            shape = len(node_N), self._word_count * len(pair_G)
            blocks.append(csr_array((mask.data.astype(np.int32), word_K, mask.indptr), shape))
        incidence = vstack(blocks, format="csr")
        upper = triu(incidence @ incidence.T, k=1, format="csr")
        return upper + upper.T


class KGMC(IGMC):
    settings: KGMCSettings
    keywords: KeywordCounts

    def __init__(
        self, settings: KGMCSettings, scale: RatingScale, user_count: int, item_count: int
    ) -> None:
        super().__init__(settings, scale)
        self.node_counts = user_count, item_count
        self.keywords = KeywordCounts(np.empty((0, 3), np.int32), *self.node_counts)
        weights = (create_uniform_parameter(d**-0.5, d, settings.width) for d in self.input_sizes)
        self.alike = nn.ParameterList(weights)  # per layer, for the messages along keyword edges

    def initialize_from_data(self, data: PreparedDataset) -> None:
        table = data.ratings.get_table("keywords")
        entry_K3 = np.stack([get_column(table, name) for name in ("user", "item", "word")], axis=1)
        is_top_K = get_column(table, "place") <= self.settings.keywords
        self.keywords = KeywordCounts(entry_K3[is_top_K], *self.node_counts)

    def get_extra_state(self) -> Tensor:
        return torch.from_numpy(self.keywords.entry_K3)

    def set_extra_state(self, state: Tensor) -> None:
        self.keywords = KeywordCounts(state.cpu().numpy(), *self.node_counts)

    def collate(self, batch: LocalBatch, graph: Graph) -> KeywordBatch:
        adjacency = self.keywords.count_shared_words(batch.rows) >= self.settings.shared
        degree_N = np.diff(adjacency.indptr)
        indptr, indices = torch.from_numpy(adjacency.indptr), torch.from_numpy(adjacency.indices)
        return KeywordBatch(
            **vars(super().collate(batch, graph)),
            keyword_edges=CsrIndex(indptr.long(), indices.int()),
            weight_A=torch.from_numpy(1 / degree_N.repeat(degree_N)).float(),
        )

    def get_layer_inputs(
        self, depth: int, x_ND: Tensor, layer: LayerWeights, batch: SubgraphBatch
    ) -> tuple[Tensor, LayerWeights]:
        """Append to `x_ND` the mean features of each node's keyword neighbors.

        `layer` is extended so that only its root weights apply to the new columns.
        """
        assert isinstance(batch, KeywordBatch)
        extended = layer._replace(
            level_RDH=F.pad(layer.level_RDH, (0, 0, 0, len(layer.root_DH))),
            root_DH=torch.cat([layer.root_DH, self.alike[depth]]),
        )
        return torch.cat([x_ND, spmm(x_ND, batch.weight_A, batch.keyword_edges)], dim=1), extended
