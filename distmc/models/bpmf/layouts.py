"""The ratings by user and by item, in the memory layouts that the sampler's steps read.

Suffixes: E ratings, in the order of `graph.by_user`; N nodes of one type, M of the other; C chunks;
L slots per chunk.
"""

import warnings
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distmc.graph.csr import Adjacency, Graph

NODE_TYPE_NAMES = ("user", "item")
BATCH_SLOTS = 1 << 21  # bounds the temporary tensors: about 1.5 GB at rank 48


class ChunkBatch(NamedTuple):
    """The ratings of consecutive nodes, in chunks of equal length.

    Each node's ratings are padded to a multiple of the chunk length.
    """

    nodes: slice
    offsets: Tensor  # node n of the batch has the chunks from offsets[n] to offsets[n + 1]
    node_C: Tensor  # each chunk's node, relative to `nodes.start`
    rating_CL: Tensor
    neighbor_CL: Tensor
    mask_CL: Tensor  # false for padding, which repeats the node's last rating


class ImplicitDesign(NamedTuple):
    """The adjacency A with each row scaled to unit norm. AᵀA is roughly diag(d) + vvᵀ."""

    matrix_NM: Tensor  # CSR
    transpose_MN: Tensor  # CSR
    diagonal_M1: Tensor  # d
    leading_M1: Tensor  # v


@dataclass(frozen=True)
class RatingLayout:
    """The ratings grouped by one node type. Only the torch backend builds the cached properties."""

    name: str
    other: str
    rows: Adjacency
    columns: Adjacency
    rating_indices: np.ndarray  # for each entry of `rows`, its index among the E ratings
    node_E: Tensor
    neighbor_E: Tensor
    degree_N: Tensor

    @cached_property
    def chunk_batches(self) -> list[ChunkBatch]:
        # Chunks of about half the mean degree keep the padding near a quarter of the ratings.
        length = int(np.clip(8 * round(self.rows.degrees.mean() / 16), 8, 64))
        offsets = np.append(0, np.cumsum(-(-self.rows.degrees // length)))
        batch_starts = np.flatnonzero(np.diff(offsets[:-1] * length // BATCH_SLOTS, prepend=-1))
        return [
            self._build_batch(slice(first, end), offsets[first : end + 1] - offsets[first], length)
            for first, end in pairwise([*batch_starts.tolist(), self.rows.node_count])
        ]

    @cached_property
    def implicit_design(self) -> ImplicitDesign:
        rows, columns, device = self.rows, self.columns, self.node_E.device
        scale_N = (rows.degrees**-0.5).astype(np.float32)
        leading_M = columns.degrees / np.sqrt(len(rows.neighbours))
        diagonal_M = np.bincount(rows.neighbours, (1 / rows.degrees).repeat(rows.degrees))
        vectors = (diagonal_M - leading_M**2).clip(0), leading_M
        return ImplicitDesign(
            _build_csr(rows, scale_N.repeat(rows.degrees), columns.node_count, device),
            _build_csr(columns, scale_N[columns.neighbours], rows.node_count, device),
            *(torch.tensor(v[:, None], dtype=torch.float32, device=device) for v in vectors),
        )

    def _build_batch(self, nodes: slice, offsets: np.ndarray, length: int) -> ChunkBatch:
        indptr = self.rows.indptr[nodes.start : nodes.stop + 1]
        node_C = np.arange(len(offsets) - 1).repeat(np.diff(offsets))
        first_C = indptr[node_C] + (np.arange(len(node_C)) - offsets[node_C]) * length
        entry_CL, end_C1 = first_C[:, None] + np.arange(length), indptr[node_C + 1, None]
        mask_CL, entry_CL = entry_CL < end_C1, np.minimum(entry_CL, end_C1 - 1)
        rating_CL, neighbor_CL = self.rating_indices[entry_CL], self.rows.neighbours[entry_CL]
        arrays = offsets, node_C, rating_CL, neighbor_CL, mask_CL
        return ChunkBatch(nodes, *(torch.from_numpy(a).to(self.node_E.device) for a in arrays))


def build_layouts(graph: Graph, device: torch.device) -> tuple[RatingLayout, RatingLayout]:
    by_user, by_item = graph.adjacencies
    user_E = torch.from_numpy(np.arange(by_user.node_count, dtype=np.int32).repeat(by_user.degrees))
    user_E, item_E = user_E.to(device), torch.tensor(by_user.neighbours, device=device)
    degree_U, degree_I = (torch.tensor(rows.degrees, device=device) for rows in graph.adjacencies)
    user_order, item_order = np.arange(len(user_E)), np.argsort(by_user.neighbours, kind="stable")
    return (
        RatingLayout("user", "item", by_user, by_item, user_order, user_E, item_E, degree_U),
        RatingLayout("item", "user", by_item, by_user, item_order, item_E, user_E, degree_I),
    )


def _build_csr(
    rows: Adjacency, values: np.ndarray, column_count: int, device: torch.device
) -> Tensor:
    index_dtype = torch.int32 if len(values) < 2**31 else torch.int64
    indptr = torch.tensor(rows.indptr, dtype=index_dtype, device=device)
    indices = torch.tensor(rows.neighbours, dtype=index_dtype, device=device)
    data, shape = torch.from_numpy(values).to(device), (rows.node_count, column_count)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # "CSR is in beta"
        return torch.sparse_csr_tensor(
            indptr, indices, data, shape, device=device, check_invariants=False
        )
