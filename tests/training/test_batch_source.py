from types import SimpleNamespace

import pytest
import torch

from distmc.models.batch import Batch
from distmc.training.batch_source import CachedLoader
from distmc.training.device_memory import DeviceMemory

BATCH_BYTES = 8


@pytest.mark.parametrize("capacity", [0, 2, 5])
def test_cached_loader_reloads_only_batches_that_do_not_fit(capacity):
    loaded_steps = []

    def iterate_batches(start, stop):
        for step in range(start, stop):
            loaded_steps.append(step)
            yield Batch(0, 1, torch.tensor([float(step)]), torch.zeros(1))

    memory = DeviceMemory(torch.device("cpu"), capacity * BATCH_BYTES)
    loader = CachedLoader(SimpleNamespace(iterate_batches=iterate_batches), memory)
    for start in (0, 0, 3):
        ratings = [batch.rating_B.item() for batch in loader.iterate_batches(start, 5)]
        assert ratings == [*range(start, 5)]
    assert loaded_steps == [*range(5), *range(capacity, 5), *range(max(capacity, 3), 5)]
