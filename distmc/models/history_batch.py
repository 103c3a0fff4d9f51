"""Batches of users, each with input ratings (a history) and target items to predict."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from distmc.data.rating_scale import RatingScale
from distmc.dataset.batch_sampler import LocalBatch
from distmc.dataset.history_masking import (
    CsrRatings,
    draw_skips,
    factorize_indices,
    mask_target_folds,
    split_histories,
)
from distmc.graph.csr import Graph
from distmc.models.batch import TableBatch
from distmc.ops.ragged import build_ragged_index, find_distinct_values, take_rows
from distmc.ops.sparse import CsrIndex
from distmc.runtime.arrow import get_column
from distmc.runtime.random import seed_stream


@dataclass(frozen=True)
class HistoryBatch(TableBatch):
    """A batch of users, each with input ratings and target items.

    Suffixes: U distinct users, I distinct items, E input ratings, B target ratings.
    """

    item_I: Tensor
    unknown_item: int  # the OOV index, which follows the last trained item
    inputs: CsrIndex
    level_E: Tensor
    targets: CsrIndex
    target_index_B: Tensor  # each output row's index in `targets`

    @classmethod
    def from_rows(
        cls,
        local_batch: LocalBatch,
        graph: Graph,
        scale: RatingScale,
        item_count: int,
        seed: int,
        target_fraction: float,
        short_fraction: float = 0,
    ) -> Self:
        """Collate `local_batch`, whose rows are user-item pairs or, in training, users.

        In training, `target_fraction` of each history is masked as targets, and the rest is the
        input. `short_fraction` of the histories are truncated to resemble those of new users.
        """
        if "item" in local_batch.rows.schema.names:
            return cls.from_pairs(local_batch, graph, scale, item_count)
        user_U, draw_U = (np.array(get_column(local_batch.rows, name)) for name in ("user", "draw"))
        state_U = seed_stream(np.full(len(user_U), seed, np.uint64), user_U, draw_U)
        by_user = graph.by_user
        skip_U = draw_skips(by_user.get_degrees(user_U), state_U, target_fraction, short_fraction)
        zero_U = np.zeros(len(user_U))
        inputs, targets = split_histories(by_user, user_U, state_U, zero_U, target_fraction, skip_U)
        fields = _index_items(inputs, targets.indptr, targets.items, item_count)
        rating_B = np.array(scale.means, np.float64)[targets.levels]
        return cls(
            offset=local_batch.offset,
            total=local_batch.global_size,
            rating_B=torch.from_numpy(rating_B),
            level_B=torch.from_numpy(targets.levels),
            level_E=torch.from_numpy(inputs.levels).int(),
            target_index_B=torch.arange(len(rating_B)),
            **fields,
        )

    @classmethod
    def from_full_histories(cls, user_U: np.ndarray, graph: Graph, item_count: int) -> Self:
        """Use each user's full history as the input, with no targets."""
        user_U, empty = graph.by_user.map_unknown_to_oov(user_U), torch.empty(0)
        by_user, zero_U = graph.by_user.add_oov_row(), np.zeros(len(user_U))
        state_U = zero_U.astype(np.uint64)
        inputs, targets = split_histories(by_user, user_U, state_U, zero_U, 0.0, zero_U)
        fields = _index_items(inputs, targets.indptr, targets.items, item_count)
        level_E = torch.from_numpy(inputs.levels).int()
        return cls(0, len(user_U), empty, empty, level_E=level_E, target_index_B=empty, **fields)

    @classmethod
    def from_pairs(
        cls, local_batch: LocalBatch, graph: Graph, scale: RatingScale, item_count: int
    ) -> Self:
        """Collate pairs for scoring. A user's unrated items share one copy of the history."""
        user_B = graph.by_user.map_unknown_to_oov(get_column(local_batch.rows, "user"))
        item_B = graph.by_item.map_unknown_to_oov(get_column(local_batch.rows, "item"))
        inputs, history_B = mask_target_folds(graph.by_user.add_oov_row(), user_B, item_B)
        order_B = np.argsort(history_B)
        target_indptr = np.concatenate([[0], np.bincount(history_B).cumsum()])
        return cls.from_local_batch(
            local_batch,
            scale,
            level_E=torch.from_numpy(inputs.levels).int(),
            target_index_B=torch.from_numpy(np.argsort(order_B)),
            **_index_items(inputs, target_indptr, item_B[order_B], item_count),
        )

    def get_example_sizes(self) -> Tensor:
        return torch.stack([self.inputs.indptr.diff(), self.targets.indptr.diff()], dim=1)

    def select_examples(self, index_SB: Tensor, mask_SB: Tensor, capacities: Sequence[int]) -> Self:
        """See `Batch.select_examples`. An example is one user.

        `rating_B` and `level_B` must be in the order of `targets`.
        """
        csr_indices = self.inputs, self.targets
        inputs, targets = (
            build_ragged_index(csr.indptr, index_SB, mask_SB, capacity)
            for csr, capacity in zip(csr_indices, capacities, strict=True)
        )
        items = [
            take_rows(self.item_I, take_rows(csr.row_E, index.source_SE))
            .where(index.mask_SE, self.unknown_item)
            .int()
            for csr, index in zip(csr_indices, (inputs, targets), strict=True)
        ]
        item_capacity = min(sum(capacities), self.unknown_item + 1)
        item_SI, row_SE = find_distinct_values(
            torch.cat(items, dim=1), item_capacity, self.unknown_item
        )
        input_row_SE, target_row_SE = row_SE.int().split_with_sizes(capacities, dim=1)
        index_B = torch.arange(capacities[1], device=row_SE.device)
        return replace(
            self,
            rating_B=take_rows(self.rating_B, targets.source_SE),
            level_B=take_rows(self.level_B, targets.source_SE),
            mask_B=targets.mask_SE.float(),
            index_I=item_SI.long(),
            item_I=item_SI,
            inputs=CsrIndex(inputs.indptr, input_row_SE),
            level_E=take_rows(self.level_E, inputs.source_SE),
            targets=CsrIndex(targets.indptr, target_row_SE),
            target_index_B=index_B.expand(len(row_SE), -1),
        )


def _index_items(
    inputs: CsrRatings, target_indptr: np.ndarray, target_B: np.ndarray, item_count: int
) -> dict:
    """Return the batch fields that index distinct items, so that each item is encoded once."""
    input_E = inputs.items
    index_I, row_E = factorize_indices(np.minimum(np.concatenate([input_E, target_B]), item_count))
    row = torch.from_numpy(row_E)
    return {
        "index_I": index_I,
        "item_I": torch.from_numpy(index_I),
        "unknown_item": item_count,
        "inputs": CsrIndex(torch.from_numpy(inputs.indptr), row[: len(input_E)]),
        "targets": CsrIndex(torch.from_numpy(target_indptr), row[len(input_E) :]),
    }
