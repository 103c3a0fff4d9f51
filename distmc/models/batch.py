"""Collates Arrow rows into the tensor batches that networks take."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from distmc.data.rating_scale import RatingScale
from distmc.dataset.batch_sampler import LocalBatch
from distmc.ops.subgraph_batch import Edges
from distmc.runtime import collectives
from distmc.runtime.arrow import get_column, get_list_column
from distmc.sampling.subgraph_format import decode_edges


@dataclass(frozen=True)
class Batch:
    """One worker's slice of a global batch, with the target ratings if they are known.

    `offset` is the index of the slice's first example in the global batch, and `total` is the
    global batch size. A *padded* batch has static shapes: `mask_B` is 1 for a rating and 0 for
    padding, `total` is a tensor, and every worker has the same number of examples, padding
    included.
    """

    offset: int
    total: int | Tensor
    rating_B: Tensor
    level_B: Tensor
    mask_B: Tensor | None = field(default=None, kw_only=True)

    @classmethod
    def from_local_batch(cls, local_batch: LocalBatch, scale: RatingScale, **inputs: Any) -> Self:
        """Build a batch from `local_batch`, with targets from its `rating` column, if any.

        `inputs` are the additional fields of a subclass.
        """
        rows = local_batch.rows
        ratings = get_column(rows, "rating") if "rating" in rows.schema.names else np.empty(0)
        targets = map(torch.from_numpy, (ratings.astype(np.float64), scale.find_levels(ratings)))
        return cls(local_batch.offset, local_batch.global_size, *targets, **inputs)

    def to(self, device: torch.device) -> Self:
        return move_to_device(self, device)

    @property
    def global_size(self) -> int:
        """The row count summed over all workers, padding included."""
        if self.mask_B is None:
            return int(self.total)
        return collectives.get_world_size() * len(self.mask_B)

    def average_losses(self, losses: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return this worker's contribution to the global batch mean of each of `losses`.

        Each tensor in `losses` has one value per rating.
        """
        sum_K = compute_masked_sum(torch.stack([*losses.values()]), self.mask_B)
        return dict(zip(losses, (sum_K / self.total).unbind(), strict=True))

    def get_example_sizes(self) -> Tensor:
        """Return the length of each example in each ragged dimension.

        The shape is (examples, ragged dimensions).
        """
        return torch.empty(len(self.rating_B), 0, dtype=torch.int64)

    def select_examples(self, index_SB: Tensor, mask_SB: Tensor, capacities: Sequence[int]) -> Self:
        """Gather the examples `index_SB` into a padded batch for each of S steps.

        `mask_SB` is false for padding. `capacities` gives the padded length of each ragged
        dimension; each must exceed that dimension's unpadded length in every step. Every tensor of
        the result has a leading dimension S. The caller sets `total`.
        """
        ratings = {name: getattr(self, name)[index_SB] for name in ("rating_B", "level_B")}
        return replace(self, **ratings, mask_B=mask_SB.float())


@dataclass(frozen=True)
class PairBatch(Batch):
    user_B: Tensor
    item_B: Tensor

    @classmethod
    def from_rows(cls, local_batch: LocalBatch, scale: RatingScale, **inputs: Any) -> Self:
        user_B, item_B = (torch.tensor(get_column(local_batch.rows, n)) for n in ("user", "item"))
        return cls.from_local_batch(local_batch, scale, user_B=user_B, item_B=item_B, **inputs)

    def select_examples(self, index_SB: Tensor, mask_SB: Tensor, capacities: Sequence[int]) -> Self:
        batch = super().select_examples(index_SB, mask_SB, capacities)
        return replace(batch, user_B=self.user_B[index_SB], item_B=self.item_B[index_SB])


@dataclass(frozen=True)
class SubgraphBatch(Batch):
    edges: Edges

    @classmethod
    def from_rows(cls, local_batch: LocalBatch, scale: RatingScale) -> Self:
        """Collate subgraph rows, with one relation per rating level."""
        edges = build_edges(local_batch.rows, np.arange(len(scale)))
        return cls.from_local_batch(local_batch, scale, edges=edges)

    def get_example_sizes(self) -> Tensor:
        return self.edges.sizes

    def select_examples(self, index_SB: Tensor, mask_SB: Tensor, capacities: Sequence[int]) -> Self:
        edges, node_SN = self.edges.select_subgraphs(index_SB, mask_SB, *capacities)
        features = self.select_features(index_SB, node_SN)
        return replace(
            super().select_examples(index_SB, mask_SB, capacities), edges=edges, **features
        )

    def select_features(self, index_SB: Tensor, node_SN: Tensor) -> dict[str, Any]:
        """Return a subclass's additional fields for subgraphs `index_SB` and nodes `node_SN`."""
        return {}


@dataclass(frozen=True)
class TableBatch(Batch):
    """A batch for a network with a sparsely updated embedding table, `Network.table`.

    `TrainStep` sets `gathered_ID` to the table's rows `index_I`.
    """

    # The distinct table row indices: a NumPy array, or a device tensor in a padded batch, where
    # padding points to the table's last row, which must receive no gradient.
    index_I: np.ndarray | Tensor
    gathered_ID: Tensor | None = field(default=None, kw_only=True)


def compute_masked_sum(values: Tensor, mask: Tensor | None) -> Tensor:
    """Sum `values` over the last dimension, without the entries where `mask` is zero."""
    return (values if mask is None else values * mask).sum(-1)


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Copy `value`, applying `function` to each tensor of its nested dataclasses in field order."""
    if isinstance(value, Tensor):
        return function(value)
    if is_dataclass(value) and not isinstance(value, type):
        names = (attribute.name for attribute in fields(value))
        return replace(value, **{n: map_tensors(function, getattr(value, n)) for n in names})
    return value


def list_tensors(value: Any) -> list[Tensor]:
    tensors: list[Tensor] = []
    map_tensors(tensors.append, value)
    return tensors


def move_to_device(value: Any, device: torch.device) -> Any:
    """Move the tensors in `value` to `device`; for CUDA, asynchronously through pinned memory."""
    if device.type == "cpu":
        return value
    if device.type != "cuda":
        return map_tensors(lambda tensor: tensor.to(device), value)
    with torch.cuda.device(device):  # otherwise a loader thread pins memory through GPU 0
        return map_tensors(lambda tensor: tensor.pin_memory().to(device, non_blocking=True), value)


def build_edges(subgraphs: pa.RecordBatch, relation_R: np.ndarray) -> Edges:
    """Decode the edges of `subgraphs`, mapping rating level r to relation `relation_R[r]`."""
    user_offsets, item_offsets = (get_list_column(subgraphs, n)[0] for n in ("users", "items"))
    item_offsets = item_offsets + user_offsets[-1]
    node_offsets = np.concatenate([user_offsets[:-1], item_offsets])
    edge_offsets, user_E, item_E, level_E = decode_edges(subgraphs, user_offsets, item_offsets)
    if (relation_R != np.arange(len(relation_R))).any():
        level_E = relation_R.astype(np.uint8).take(level_E)
    return Edges(
        user_E=torch.from_numpy(user_E),
        item_E=torch.from_numpy(item_E),
        level_E=torch.from_numpy(level_E),
        edge_offsets=torch.from_numpy(edge_offsets),
        node_offsets=torch.from_numpy(node_offsets),
        node_count=int(node_offsets[-1]),
        level_count=int(relation_R[-1]) + 1,
    )
