"""Compares complete runs on each device and backend with a Numba reference run on the CPU."""

from functools import partial
from itertools import product

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import distmc
from distmc.dataset.batch_sampler import DistributedBatchSampler
from distmc.ops.backend import use_backend
from distmc.training.cuda_graphs import StepRunner
from distmc.training.device_loader import DeviceLoader
from distmc.training.device_memory import DeviceMemory
from distmc.training.step import TrainStep
from tests.support import (
    NOISELESS,
    SMALL,
    TRAINED_BASELINES,
    add_reviews,
    assert_same_curves,
    each_network,
    prepare_network,
    read_curves,
    train_small_model,
)


@pytest.fixture(scope="module")
def reference(ratings, tmp_path_factory):
    directory = tmp_path_factory.mktemp("reference")
    for config, settings in NOISELESS.items():
        train_small_model(ratings, config, settings, out=directory / config)
    return directory


@each_network
@pytest.mark.parametrize("fast_path", [False, True])
def test_curves_and_predictions_match_cpu_reference(
    ratings, reference, config, device, fast_path, tmp_path
):
    settings = NOISELESS[config] | {"gpu.fast_path": fast_path}
    model = train_small_model(ratings, config, settings, out=tmp_path, device=device.type)
    assert_same_curves(tmp_path, reference / config, 1e-4)
    pairs = ratings[::4]
    on_cpu = distmc.load(tmp_path, device="cpu").predict(pairs).prediction
    assert model.predict(pairs).prediction.to_numpy() == pytest.approx(on_cpu, abs=1e-4)


@each_network
def test_bfloat16_loss_is_close_to_float32(ratings, reference, config, tmp_path):
    with use_backend("torch"):
        settings = NOISELESS[config] | {"training.precision": "bfloat16"}
        train_small_model(ratings, config, settings, out=tmp_path, device="auto")
    actual, expected = (read_curves(run)["train_loss"] for run in (tmp_path, reference / config))
    assert actual == pytest.approx(expected, rel=0.01)
    assert actual != pytest.approx(expected, rel=1e-6)


class MixedDeviceRecorder(TorchDispatchMode):
    """Records ops with both host and device operands, each of which causes a blocking copy."""

    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        tensors = [t for t in tree_leaves((args, kwargs)) if torch.is_tensor(t) and t.dim()]
        if len({tensor.device for tensor in tensors}) > 1:
            self.ops.append(op)
        if op.__name__ in ("_fused_adam_.tensor_lr", "_fused_adamw_.tensor_lr"):  # no `meta` kernel
            return None
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("config", "padded"), [*product(NOISELESS, [False, True]), *product(TRAINED_BASELINES, [False])]
)
def test_step_does_not_synchronize_with_device(ratings, config, padded, tmp_path):
    """`meta` tensors have no data, so any op that reads a value on the host raises."""
    settings = (SMALL | TRAINED_BASELINES)[config] | {"training.precision": "bfloat16"}
    data, network = prepare_network(add_reviews(ratings), config, settings, tmp_path)
    sampler = DistributedBatchSampler(data.get_shards("train"), 64, 0)
    step = TrainStep(network.to("meta"), data.config.training, 2, 2, padded)
    collate = partial(network.collate, graph=data.graph)
    with MixedDeviceRecorder() as recorder:
        if padded:
            loader = DeviceLoader(sampler, collate, DeviceMemory(network.device, 0))
            for packed in loader.iterate_batches(0, 2):
                StepRunner(step)(packed, 0.01)
        else:
            for local_batch in sampler.iterate_batches(0, 2):
                step(collate(local_batch).to(network.device), 0.01)
    assert not recorder.ops
    with pytest.raises(NotImplementedError, match="meta"):
        step.reduce_sums()


@each_network
def test_default_dtype_does_not_affect_training(ratings, reference, config, tmp_path):
    torch.set_default_dtype(torch.float64)
    try:
        train_small_model(ratings, config, NOISELESS[config], out=tmp_path)
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    assert read_curves(tmp_path) == read_curves(reference / config)
