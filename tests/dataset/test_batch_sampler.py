import weakref

import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from distmc.dataset.batch_sampler import (
    ROUND_BYTES,
    STREAM_COUNT,
    DistributedBatchSampler,
    compute_shard_sizes,
)


class RecordingShards:
    """Shards of consecutive integers that record each read."""

    def __init__(self, sizes):
        self.sizes, self.reads, self.arrays = sizes, [], []

    def read_shard(self, shard, data_pass):
        self.reads.append(shard)
        numbers = np.arange(self.sizes[shard]) + sum(self.sizes[:shard])
        self.arrays.append(weakref.ref(numbers))
        return pa.record_batch({"n": numbers})


def collect_batches(sampler, start, stop):
    return [local.rows["n"].to_pylist() for local in sampler.iterate_batches(start, stop)]


uneven_sizes = st.builds(
    lambda count, seed: np.random.default_rng(seed).integers(1, 6, count).tolist(),
    st.sampled_from([1, 2, 5, STREAM_COUNT, STREAM_COUNT + 1, 2 * STREAM_COUNT + 30]),
    st.integers(0, 99),
)


@given(uneven_sizes, st.integers(3, 70), st.sampled_from([2, 3, 7]))
def test_global_batches_do_not_depend_on_world_size(sizes, batch_size, world_size):
    single_worker = DistributedBatchSampler(RecordingShards(sizes), batch_size, 1)
    steps = (0, single_worker.steps_per_pass + 2)
    samplers = [
        DistributedBatchSampler(RecordingShards(sizes), batch_size, 1, r, world_size)
        for r in range(world_size)
    ]
    for expected, *local_batches in zip(
        collect_batches(single_worker, *steps),
        *(r.iterate_batches(*steps) for r in samplers),
        strict=True,
    ):
        assert sorted(n for local in local_batches for n in local.rows["n"].to_pylist()) == sorted(
            expected
        )
        assert {local.global_size for local in local_batches} == {len(expected)}
        offsets = np.cumsum([0] + [len(local.rows) for local in local_batches[:-1]])
        assert [local.offset for local in local_batches] == offsets.tolist()


@given(uneven_sizes, st.integers(3, 70), st.data())
def test_data_pass_has_each_example_once_and_resumes_at_any_step(sizes, batch_size, data):
    sampler = DistributedBatchSampler(RecordingShards(sizes), batch_size, 1)
    steps = sampler.steps_per_pass
    batches = collect_batches(sampler, 0, 2 * steps)
    for data_pass in (batches[:steps], batches[steps:]):
        assert sorted(n for batch in data_pass for n in batch) == list(range(sum(sizes)))
    start, stop = sorted(data.draw(st.integers(0, 2 * steps)) for _ in range(2))
    assert collect_batches(sampler, start, stop) == batches[start:stop]
    assert sampler.count_examples(start, stop) == sum(map(len, batches[start:stop]))


def test_order_depends_on_seed_and_data_pass():
    def get_batch(seed, step):
        return collect_batches(
            DistributedBatchSampler(RecordingShards([100] * 4), 400, seed), step, step + 1
        )

    assert get_batch(1, 0) == get_batch(1, 0)
    assert get_batch(1, 0) != get_batch(2, 0)
    assert get_batch(1, 0) != get_batch(1, 1)


def test_rank_reads_only_local_shards_and_releases_them():
    shards = RecordingShards([3] * 20 * STREAM_COUNT)
    sampler = DistributedBatchSampler(shards, 64, 0, rank=1, world_size=2)
    for _ in sampler.iterate_batches(0, sampler.steps_per_pass):
        assert sum(array() is not None for array in list(shards.arrays)) <= STREAM_COUNT + 1
    assert sorted(shards.reads) == list(range(1, len(shards.sizes), 2))


@given(st.integers(0, 10**8), st.floats(1, 3e4))
def test_round_fits_in_round_bytes_for_any_row_count(row_count, bytes_per_row):
    row_count = min(row_count, int(2**36 / bytes_per_row))
    sizes = compute_shard_sizes(row_count, bytes_per_row)
    assert sum(sizes) == row_count
    assert (max(sizes) - 1) * STREAM_COUNT * bytes_per_row <= ROUND_BYTES
