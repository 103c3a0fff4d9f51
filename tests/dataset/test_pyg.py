import pytest
import torch
from torch.utils.data import DataLoader
from torch_geometric.data import Batch
from torch_geometric.nn import RGCNConv

import distmc
from distmc.features.neighbors import NODE_FEATURES


@pytest.fixture(scope="module", params=["mccl-paper", "mccl"])
def run_directory(request, ratings, tmp_path_factory):
    directory = tmp_path_factory.mktemp("prepared")
    settings = {"sampling.neighbours": 6, "sampling.passes": 1}
    distmc.prepare(ratings, config=request.param, out=directory, settings=settings, quiet=True)
    return directory


def list_target_pairs(batches):
    return [
        pair
        for b in batches
        for pair in zip(*(b.n_id[b.x[:, label] == 1].tolist() for label in (0, 1)), strict=True)
    ]


def test_batches_match_pyg_collation(run_directory):
    batch = next(iter(distmc.SubgraphDataset(run_directory, batch_size=20)))
    graphs = batch.to_data_list()
    assert isinstance(batch, Batch)
    assert len(graphs) == batch.num_graphs == 20
    assert all(graph.validate() and graph.is_undirected() for graph in graphs)
    assert all(graph.x.sum(0)[:2].tolist() == [1, 1] for graph in graphs)
    for name, value in Batch.from_data_list(graphs):
        assert torch.equal(batch[name], value), name
    out = RGCNConv(4, 8, 5)(batch.x, batch.edge_index, batch.edge_type)
    assert out.shape == (batch.num_nodes, 8)


def test_edges_are_the_training_ratings(run_directory):
    train = distmc.SubgraphDataset(run_directory / "shards")
    rated = dict(
        zip(list_target_pairs(train), torch.cat([b.y for b in train]).tolist(), strict=True)
    )
    assert len(rated) == 2700
    for split in ("train", "valid", "test"):
        batch = next(iter(distmc.SubgraphDataset(run_directory, split)))
        pairs = map(tuple, batch.n_id[batch.edge_index[:, ::2]].T.tolist())
        assert [rated[p] for p in pairs] == [train.levels[k] for k in batch.edge_type[::2]]


@pytest.mark.parametrize("run_directory", ["mccl"], indirect=True)
def test_feature_rows_are_aligned_with_nodes(run_directory):
    batch = next(iter(distmc.SubgraphDataset(run_directory)))
    levels = torch.zeros(batch.num_nodes, dtype=torch.long)
    node, other = batch.edge_index
    to_target = batch.x[other, :2].any(1)
    levels[node[to_target]] = batch.edge_type[to_target]
    rating = batch.features[:, NODE_FEATURES.index("rating")]
    assert torch.corrcoef(torch.stack([rating, levels])[:, node[to_target]])[0, 1] > 0.999


# One preset suffices: sharding ignores the columns, and each worker takes seconds to import PyG.
@pytest.mark.parametrize("run_directory", ["mccl"], indirect=True)
def test_epochs_and_loader_workers_cover_the_same_examples(run_directory):
    dataset = distmc.SubgraphDataset(run_directory)
    first = list_target_pairs(dataset)
    dataset.set_epoch(1)
    second = list_target_pairs(dataset)
    loaded = list_target_pairs(
        DataLoader(dataset, None, num_workers=2, multiprocessing_context="spawn")
    )
    assert first != second
    assert sorted(first) == sorted(second) == sorted(loaded)
    assert len(dataset) == 22


def test_missing_split_or_shards_raise_descriptive_errors(run_directory, tmp_path):
    with pytest.raises(
        distmc.DistmcError, match="no split 'dev'; part must be one of train, valid, test"
    ):
        distmc.SubgraphDataset(run_directory, "dev")
    with pytest.raises(distmc.DistmcError, match="contains no shards"):
        distmc.SubgraphDataset(tmp_path)
