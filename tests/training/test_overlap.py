"""Compares sampling shards during training, as on a GPU, with sampling them beforehand."""

from collections import Counter

import pytest

from distmc.dataset.shards import SampledShards
from distmc.pipeline.launcher import InProcessLauncher
from tests.support import interrupt_at, read_curves, read_directory, train_small_model


@pytest.fixture(scope="module")
def reference(ratings, tmp_path_factory):
    train_small_model(ratings, "mccl", epochs=3, out=(run := tmp_path_factory.mktemp("reference")))
    return run


@pytest.fixture
def sample_counts(reference, monkeypatch):
    """Enables sampling during training, and counts the reads of each shard."""
    counts, read_shard = Counter(), SampledShards.read_shard

    def count_read(shards, shard, data_pass):
        counts[len(shards.pairs), shard, data_pass % shards.pass_count] += 1
        return read_shard(shards, shard, data_pass)

    monkeypatch.setattr(SampledShards, "read_shard", count_read)
    monkeypatch.setattr(InProcessLauncher, "samples_during_training", True)
    return counts


def test_overlap_preserves_curves_and_shards(ratings, reference, sample_counts, tmp_path):
    with interrupt_at(epoch=1):
        train_small_model(ratings, "mccl", epochs=3, out=tmp_path)
    assert list(tmp_path.glob("shards/subgraphs-*/train/*.arrow"))
    assert not list(tmp_path.glob("shards/subgraphs-*/manifest.json"))
    train_small_model(ratings, "mccl", epochs=3, out=tmp_path)
    assert read_curves(tmp_path) == read_curves(reference)
    assert read_directory(tmp_path / "shards") == read_directory(reference / "shards")
    train_size = max(size for size, _, _ in sample_counts)
    assert {count for key, count in sample_counts.items() if key[0] == train_size} == {1}


def test_overlap_respects_storage_budget(ratings, reference, sample_counts, tmp_path):
    train_small_model(ratings, "mccl", {"sampling.budget_gib": 0}, epochs=3, out=tmp_path)
    assert read_curves(tmp_path) == read_curves(reference)
    assert not list(tmp_path.glob("shards/subgraphs-*/*/*"))


def test_later_cycles_store_no_shards_beyond_the_plan(ratings, sample_counts, tmp_path):
    settings = {"training.epoch_examples": 1024, "training.min_passes": 2}
    train_small_model(ratings, "mccl", settings, out=tmp_path)
    assert any(pass_index == 1 for _, _, pass_index in sample_counts)
    assert list(tmp_path.glob("shards/subgraphs-*/train/pass-0-*"))
    assert not list(tmp_path.glob("shards/subgraphs-*/train/pass-1-*"))
