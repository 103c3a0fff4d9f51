"""Compares captured and eager steps, with and without NCCL. Requires a GPU."""

from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from tests.support import (
    FAST_PATH,
    SHORT_EPOCHS,
    assert_same_curves,
    each_network,
    interrupt_at,
    needs_gpu,
    train_small_model,
)

pytestmark = needs_gpu


@pytest.fixture
def replays(monkeypatch):
    graphs, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: (graphs.append(id(g)), replay(g)))
    return graphs


def train_on_cuda(ratings, config, out, settings=None):
    """Train for three epochs with noise and dropout enabled."""
    settings = SHORT_EPOCHS | FAST_PATH | (settings or {})
    train_small_model(ratings, config, settings, epochs=3, out=out, device="cuda")


@each_network
def test_cuda_graphs_and_device_cache_preserve_curves(ratings, config, replays, tmp_path):
    with patch("distmc.runtime.collectives.can_capture_graph", return_value=False):
        train_on_cuda(ratings, config, tmp_path / "eager", {"gpu.cache_share": 0})
    assert not replays
    train_on_cuda(ratings, config, tmp_path / "captured")
    assert len(replays) + len(set(replays)) == 15  # each bucket's first step is eager
    assert_same_curves(tmp_path / "captured", tmp_path / "eager", 1e-4)


@each_network
def test_resumed_cuda_run_matches_uninterrupted_run(ratings, config, tmp_path):
    with interrupt_at(epoch=2, step_count=2):
        train_on_cuda(ratings, config, tmp_path / "resumed")
    train_on_cuda(ratings, config, tmp_path / "resumed")
    train_on_cuda(ratings, config, tmp_path / "uninterrupted")
    assert_same_curves(tmp_path / "resumed", tmp_path / "uninterrupted", 1e-4)


@each_network
def test_nccl_all_reduce_is_captured_in_cuda_graph(ratings, config, replays, tmp_path, monkeypatch):
    train_on_cuda(ratings, config, tmp_path / "local")
    replays.clear()
    captured, all_reduce = [], dist.all_reduce

    def record_all_reduce(*arguments, **options):
        captured.append(torch.cuda.is_current_stream_capturing())
        all_reduce(*arguments, **options)

    monkeypatch.setattr(dist, "all_reduce", record_all_reduce)
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", Path(tmp_path, "store").as_uri(), rank=0, world_size=1)
    try:
        train_on_cuda(ratings, config, tmp_path / "nccl")
    finally:
        dist.destroy_process_group()
    assert replays
    assert any(captured)
    assert_same_curves(tmp_path / "nccl", tmp_path / "local", 1e-4)
