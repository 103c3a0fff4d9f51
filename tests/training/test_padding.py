"""Compares the padded batches of `DeviceLoader` with ragged batches collated on the host."""

from dataclasses import replace
from functools import partial
from itertools import count

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounterWithBackend

from distmc.dataset.batch_sampler import DistributedBatchSampler
from distmc.ops.backend import use_backend, uses_numba
from distmc.training.device_loader import DeviceLoader, round_capacity
from distmc.training.device_memory import DeviceMemory
from distmc.training.step import TrainStep
from tests.support import NOISELESS, SMALL, each_network, make_demo_frame, prepare_network

# Scales up MCCL's auxiliary loss terms, so that errors in them exceed the tolerance.
LARGE_WEIGHTS = dict.fromkeys(("model.alpha", "model.beta", "model.contrast"), 0.5)


def prepare_preset(ratings, preset, directory):
    settings = SMALL[preset] | NOISELESS[preset] | (LARGE_WEIGHTS if "mccl" in preset else {})
    return prepare_network(ratings, preset, settings, directory)


def create_loader(data, network, sampler, cache_bytes=0):
    collate = partial(network.collate, graph=data.graph)
    memory = DeviceMemory(network.device, cache_bytes)
    return DeviceLoader(sampler, collate, memory)


def compute_terms_and_gradients(network, batch):
    output = network(batch)
    gradients = torch.autograd.grad(output.loss, list(network.parameters()))
    return output.terms, dict(zip(dict(network.named_parameters()), gradients, strict=True))


@each_network
@pytest.mark.parametrize(
    ("batch_size", "rank", "world_size"),
    [(21, 0, 1), (21, 1, 3), (2, 2, 3)],
    ids=["single_worker", "uneven", "empty"],
)
def test_padding_preserves_losses_and_gradients(
    ratings, config, batch_size, rank, world_size, kernel_device, tmp_path
):
    if uses_numba(torch.empty(0, device=kernel_device)):
        pytest.skip("the Numba kernels do not support padded batches")
    data, network = prepare_preset(ratings[:170], config, tmp_path)
    for weight in network.parameters():  # zero-initialized layers would mask other gradients
        weight.data += 0.05 * torch.randn_like(weight)
    sampler = DistributedBatchSampler(data.get_shards("train"), batch_size, 0, rank, world_size)
    last = sampler.steps_per_pass - 1  # a partial batch, then the first of the next data pass
    steps = (0, 2) if batch_size == 2 else (last, last + 2)
    ragged = [
        network.collate(local_batch, data.graph) for local_batch in sampler.iterate_batches(*steps)
    ]
    assert (min(len(batch.rating_B) for batch in ragged) == 0) == (batch_size == 2)
    with use_backend("torch"):
        expected = [compute_terms_and_gradients(network, replace(b, offset=0)) for b in ragged]

    loader = create_loader(data, network.to(kernel_device), sampler)
    for packed, batch, result in zip(loader.iterate_batches(*steps), ragged, expected, strict=True):
        padded = replace(packed.unpack_tensors(), offset=0)  # there is no process group
        assert padded.mask_B.sum() == len(batch.rating_B) < len(padded.rating_B)
        assert padded.total == packed.total == batch.total
        actual = compute_terms_and_gradients(network, padded)
        torch.testing.assert_close(actual, result, rtol=1e-3, atol=2e-5, check_device=False)


@pytest.mark.parametrize("config", ["mccl", "deep-mmmf"])
def test_packed_batch_is_independent_of_start_step(ratings, config, tmp_path, monkeypatch):
    monkeypatch.setattr("distmc.training.device_loader.HISTORY_STEPS", 7)
    monkeypatch.setattr("distmc.training.device_loader.GATHER_ELEMENTS", 1 << 16)
    monkeypatch.setattr("distmc.dataset.batch_sampler.ROUND_BYTES", 1 << 19)
    data, network = prepare_preset(ratings, config, tmp_path)
    sampler = DistributedBatchSampler(data.get_shards("train"), 200, 0)
    stop = sampler.steps_per_pass + 12
    expected = list(create_loader(data, network, sampler).iterate_batches(0, stop))
    assert len(expected) == stop
    for start in (3, stop - 4):
        actual = create_loader(data, network, sampler).iterate_batches(start, stop - 1)
        for step, reference in zip(actual, expected[start:-1], strict=True):
            assert torch.equal(step.data, reference.data)


@pytest.mark.parametrize(("cache_bytes", "expected_passes"), [(1 << 30, 2), (0, 8)])
def test_cached_rounds_are_read_once(ratings, cache_bytes, expected_passes, tmp_path, monkeypatch):
    monkeypatch.setattr("distmc.training.device_loader.PREFETCH_SEGMENTS", 1)
    data, network = prepare_preset(ratings[:500], "mccl", tmp_path)
    shards, read_count = data.get_shards("train"), count()
    read_shard, sampler = shards.read_shard, DistributedBatchSampler(shards, 100, 0)
    steps = (0, 8 * sampler.steps_per_pass)
    expected = [
        local_batch.rows["rating"].to_pylist() for local_batch in sampler.iterate_batches(*steps)
    ]
    monkeypatch.setattr(
        shards, "read_shard", lambda *shard: (next(read_count), read_shard(*shard))[1]
    )
    loader = create_loader(data, network, sampler, cache_bytes)
    batches = [step.unpack_tensors() for step in loader.iterate_batches(*steps)]
    assert [batch.rating_B[batch.mask_B > 0].tolist() for batch in batches] == expected
    assert shards.pass_count == 2
    assert next(read_count) == expected_passes * len(shards.sizes)


def test_bucket_determines_node_capacity(tmp_path):
    """The bucket must determine `edges.node_count`, on which a captured CUDA graph depends.

    No tensor of an `mccl-paper` batch has a node dimension, so the shapes alone do not.
    """
    data, network = prepare_network(make_demo_frame(6000), "mccl-paper", {}, tmp_path)
    sampler = DistributedBatchSampler(data.get_shards("train"), 128, 0)
    steps = create_loader(data, network, sampler, 1 << 30).iterate_batches(0, 800)
    capacities = {(step.bucket, step.template.edges.node_count) for step in steps}
    assert len({node_count for _, node_count in capacities}) > 1
    assert len(capacities) == len({bucket for bucket, _ in capacities})


@given(st.integers(0, 1 << 30))
def test_round_capacity_bounds_padding(size):
    assert size <= round_capacity(size) <= max(1.25 * size, size + 16)
    assert round_capacity(size) % 16 == 0


@each_network
def test_step_compiles_to_one_graph_per_bucket(ratings, config, tmp_path):
    data, network = prepare_network(ratings, config, SMALL[config], tmp_path)
    sampler = DistributedBatchSampler(data.get_shards("train"), 100, 0)
    compiler = CompileCounterWithBackend("aot_eager")
    step = TrainStep(network, data.config.training, 100, 100, padded=True)
    torch.compiler.reset()
    step.forward = torch.compile(network, fullgraph=True, dynamic=False, backend=compiler)
    loader, buckets = create_loader(data, network, sampler), set()
    with use_backend("torch"):
        for packed in loader.iterate_batches(0, min(sampler.steps_per_pass, 100)):
            step(packed.unpack_tensors(), torch.tensor(0.01))
            buckets.add(packed.bucket)
    assert 1 <= compiler.frame_count == len(buckets) <= 2
    assert 0 < step.reduce_sums()["loss"] < torch.inf
