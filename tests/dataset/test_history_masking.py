import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from distmc.dataset.history_masking import (
    FOLD_COUNT,
    MAX_HISTORY_LENGTH,
    UserShards,
    factorize_indices,
    mask_target_folds,
    split_histories,
)
from distmc.graph.build import build_graph
from distmc.runtime.random import mix_bits
from tests.support import STARS, make_encoded_table


@pytest.mark.parametrize("user_count", [1, 7, 4096, 30_000])
def test_data_pass_covers_users_equally_with_unique_draws(user_count):
    shards = UserShards(user_count)
    rows = [
        shards.read_shard(shard, data_pass)
        for data_pass in (0, 1)
        for shard in range(len(shards.sizes))
    ]
    table = pa.Table.from_batches(rows).to_pandas()
    assert not table.duplicated().any()
    assert np.bincount(table.user).tolist() == [2 * shards.copy_count] * user_count


def test_inputs_and_targets_partition_the_history():
    triples = [(user, item, 1 + item % 5) for user in (0, 1) for item in range(user, 2000)]
    by_user = build_graph(make_encoded_table(triples), 2, 2000, STARS).by_user
    users, draws = np.array([1, 0, 1], np.int32), np.array([0, 0, 1])
    splits = split_histories(
        by_user, users, mix_bits(draws.astype(np.uint64)), np.zeros(3), 0.3, np.zeros(3)
    )
    inputs, targets = ([set(items) for items in np.split(p.items, p.indptr[1:-1])] for p in splits)
    for user, input_items, target_items in zip(users, inputs, targets, strict=True):
        assert input_items ^ target_items == set(range(user, 2000))
        assert len(target_items) == pytest.approx(600, abs=60)
    assert len(targets[0] & targets[2]) == pytest.approx(180, abs=40)
    assert all((split.levels == split.items % 5).all() for split in splits)


def test_masked_histories_exclude_the_target_and_have_bounded_size():
    triples = [(0, item, 3) for item in range(500)] + [(1, item, 3) for item in range(50_000)]
    by_user = build_graph(make_encoded_table(triples), 2, 50_000, STARS).by_user
    user, item = np.array([0] * 600 + [1], np.int32), np.arange(601, dtype=np.int32)
    inputs, history = mask_target_folds(by_user, user, item)
    histories = np.split(inputs.items, inputs.indptr[1:-1])
    assert len(histories) == FOLD_COUNT + 2
    assert not any(target in histories[h] for target, h in zip(item, history, strict=True))
    lengths = np.diff(inputs.indptr)[history]
    assert lengths[:500].min() > 440
    assert (lengths[500:600] == 500).all()
    assert lengths[600] == pytest.approx(MAX_HISTORY_LENGTH, rel=0.1)


@pytest.mark.parametrize(("size", "limit"), [(0, 1), (1, 1), (5000, 300), (5000, 2**31)])
def test_factorize_indices_matches_pandas(size, limit):
    indices = np.random.default_rng(0).integers(limit, size=size, dtype=np.int32)
    np.testing.assert_equal(factorize_indices(indices), pd.factorize(indices)[::-1])
