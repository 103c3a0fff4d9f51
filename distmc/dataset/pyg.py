"""Stored subgraphs as PyTorch Geometric batches, for custom models."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import torch
from torch.utils.data import IterableDataset, get_worker_info
from torch_geometric.data import Batch

from distmc.dataset.batch_sampler import DistributedBatchSampler
from distmc.dataset.shard_store import ARTIFACT_TYPE, open_shards
from distmc.errors import DistmcError
from distmc.features.neighbors import NODE_FEATURES
from distmc.features.quantization import FEATURE_STEP
from distmc.runtime.arrow import get_column, get_list_column, get_matrix_column
from distmc.sampling.subgraph_format import decode_edges
from distmc.storage.directory import StorageDirectory
from distmc.storage.filesystem import Location


class SubgraphDataset(IterableDataset[Batch]):
    """Streams one split of stored subgraphs as PyTorch Geometric batches.

    Each iteration is an epoch of `Batch` objects with these attributes:

    - `x`: one-hot labels for the target user, the target item, other users and other items
    - `n_id`: each node's index among the users or the items
    - `edge_index`, `edge_type`: every rating in both directions, with its index in `levels`
    - `y`: the target ratings, on their original scale
    - `features`, `context`: one row per node and per subgraph, if the shards have them

    Under a `DataLoader`, pass `batch_size=None`; each of its workers then yields a subset of every
    batch.

    Args:
        uri: A run directory, its `shards` directory, or one `subgraphs-*` directory in that.
        part: The split: "train", "valid" or "test".
        batch_size: The maximum number of subgraphs per batch.
        shuffle: Whether to shuffle the subgraphs in each epoch.
        seed: The seed of the shuffle.

    Raises:
        DistmcError: If `uri` has no shard set or several, or `part` has no complete pass.
    """

    def __init__(
        self,
        uri: Location,
        part: str = "train",
        batch_size: int = 128,
        shuffle: bool = True,
        seed: int = 0,
    ) -> None:
        directory, manifest = _find_shard_directory(StorageDirectory(uri))
        splits = open_shards(directory) or {}
        if part not in splits:
            raise DistmcError(
                f"{directory} has no split {part!r}; part must be one of {', '.join(splits)}"
            )
        self.levels: list[float] = manifest["levels"]
        shards = splits[part].select_complete_passes()
        self._sampler = DistributedBatchSampler(shards, batch_size, seed if shuffle else None)
        self._epoch = 0

    def set_epoch(self, epoch: int) -> None:
        """Select the shuffle order and the sampling pass of `epoch` for the next iteration."""
        self._epoch = epoch

    def __len__(self) -> int:
        return self._sampler.steps_per_pass

    def __iter__(self) -> Iterator[Batch]:
        worker = get_worker_info()
        rank, world_size = (worker.id, worker.num_workers) if worker else (0, 1)
        start = self._epoch * len(self)
        sampler = replace(self._sampler, rank=rank, world_size=world_size)
        batches = sampler.iterate_batches(start, start + len(self))
        return (to_pyg(batch.rows) for batch in batches if len(batch.rows))


def _find_shard_directory(root: StorageDirectory) -> tuple[StorageDirectory, dict]:
    """Return the only shard directory at or under `root`, and its manifest."""
    paths = [(p, name) for p in (root, root / "shards") for name in p.list_names()]
    nested = [parent / name for parent, name in paths if name.startswith("subgraphs-")]
    matches = [(d, m) for d in [root, *nested] if (m := d.read_manifest(ARTIFACT_TYPE))]
    if not matches:
        raise DistmcError(
            f"{root} contains no shards; `distmc prepare` writes them for an MCCL config, "
            "if they fit in sampling.budget_gib"
        )
    if len(matches) > 1:
        choices = "".join(f"\n  {directory}" for directory, _ in matches)
        raise DistmcError(f"{root} contains multiple shard sets; set uri to one of:{choices}")
    return matches[0]


def to_pyg(subgraphs: pa.RecordBatch) -> Batch:
    """Convert Arrow subgraph rows to a `Batch` with the layout of `Batch.from_data_list`."""
    user_offsets, users = get_list_column(subgraphs, "users")
    item_offsets, items = get_list_column(subgraphs, "items")
    node_offsets = user_offsets + item_offsets
    first_user, first_item = node_offsets[:-1], user_offsets[1:] + item_offsets[:-1]
    graph = np.repeat(np.arange(len(subgraphs)), np.diff(node_offsets))
    is_item = np.arange(len(graph)) >= first_item[graph]
    label, node_id = 2 + is_item, np.empty(len(graph), np.int64)
    label[first_user], label[first_item] = 0, 1
    node_id[~is_item], node_id[is_item] = users, items
    edge_offsets, user_E, item_E, levels = decode_edges(subgraphs, first_user, first_item)
    endpoints = np.stack([user_E, item_E], axis=1).astype(np.int64)

    ptr, edge_ptr = torch.from_numpy(node_offsets), torch.from_numpy(2 * edge_offsets)
    batch = Batch(
        x=torch.eye(4)[label],
        n_id=torch.from_numpy(node_id),
        edge_index=torch.from_numpy(np.stack([endpoints.ravel(), endpoints[:, ::-1].ravel()])),
        edge_type=torch.from_numpy(levels.repeat(2).astype(np.int64)),
        batch=torch.from_numpy(graph),
        ptr=ptr,
    )
    # `to_data_list` and indexing need these private attributes to split the batch.
    slices = {"x": ptr, "n_id": ptr, "edge_index": edge_ptr, "edge_type": edge_ptr}
    batch._slice_dict, graph_ptr = slices, torch.arange(len(ptr))
    if "rating" in subgraphs.schema.names:
        batch.y = torch.from_numpy(get_column(subgraphs, "rating").astype(np.float32))
        batch._slice_dict["y"] = graph_ptr
    if "context" in subgraphs.schema.names:
        features = np.empty((len(graph), len(NODE_FEATURES)), np.int8)
        for node_type, mask in (("user", ~is_item), ("item", is_item)):
            values = get_list_column(subgraphs, f"{node_type}_features")[1]
            features[mask] = values.reshape(-1, features.shape[1])
        batch.features = FEATURE_STEP * torch.from_numpy(features)
        batch.context = FEATURE_STEP * torch.tensor(get_matrix_column(subgraphs, "context"))
        batch._slice_dict |= {"features": ptr, "context": graph_ptr}
    batch._inc_dict = dict.fromkeys(batch._slice_dict) | {"edge_index": ptr[:-1]}
    batch._num_graphs = len(subgraphs)
    return batch
