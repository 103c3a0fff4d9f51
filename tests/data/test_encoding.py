import networkx as nx
import numpy as np
import pandas as pd
import pytest

from distmc.config import load_config
from distmc.errors import DistmcError
from distmc.pipeline.prepare import Inputs, prepare_dataset
from distmc.runtime.progress import Progress
from distmc.storage.directory import StorageDirectory


@pytest.fixture
def encode_data(tmp_path):
    def encode_data(*data, seed=0, **settings):
        config = load_config("mccl", {"data": settings, "seed": seed})
        return prepare_dataset(
            Inputs(*data), config, StorageDirectory(tmp_path), Progress()
        ).ratings

    return encode_data


def decode_split(encoded, name):
    """Return the split `name` as a DataFrame with raw ids."""
    frame = encoded.get_table(name).to_pandas()
    for role in ("user", "item"):
        frame[role] = encoded.get_ids(role).take(frame[role].to_numpy()).to_pylist()
    return frame


def to_triples(frame):
    return set(zip(frame.user, frame.item, frame.rating, strict=True))


@pytest.mark.parametrize("split", ["random", "per-user", "time"])
def test_splits_partition_ratings_with_configured_sizes(encode_data, ratings, split):
    encoded = encode_data(ratings, split=split, valid=0.2, test=0.1)
    assert encoded.sizes == {"train": 2100, "valid": 600, "test": 300}
    splits = [decode_split(encoded, name) for name in encoded.sizes]
    assert set().union(*map(to_triples, splits)) == to_triples(ratings)


@pytest.mark.parametrize("split", ["random", "per-user"])
def test_split_depends_on_seed_and_not_on_row_order(encode_data, ratings, split):
    first = encode_data(ratings, split=split)
    reordered = encode_data(ratings[::-1], split=split)
    assert reordered.get_table("train").equals(first.get_table("train"))
    other = encode_data(ratings, split=split, seed=1)
    first_test, other_test = (
        to_triples(decode_split(encoded, "test")) for encoded in (first, other)
    )
    assert len(first_test & other_test) < 25


def test_time_split_holds_out_latest_ratings(encode_data, ratings):
    encoded = encode_data(ratings, split="time")
    train, valid, test = (decode_split(encoded, name).time for name in ("train", "valid", "test"))
    assert train.max() <= valid.min() <= valid.max() <= test.min()
    with pytest.raises(DistmcError, match="3,000 of 3,000 ratings have no time"):
        encode_data(ratings.drop(columns="timestamp"), split="time")


def test_per_user_split_holds_out_same_fraction_of_each_user(encode_data, ratings):
    single_rating = pd.DataFrame(
        {"user": list("abcdefghij"), "item": "i0", "rating": 3, "timestamp": 0}
    )
    combined = pd.concat([ratings, single_rating])
    encoded = encode_data(combined, split="per-user", valid=0.2, test=0.2)
    train_degree = decode_split(encoded, "train").user.value_counts()
    degree = combined.user.value_counts()
    assert len(train_degree) == len(degree)
    assert ((train_degree[degree.index] - 0.6 * degree).abs() <= 1 + 0.01 * degree).all()


def test_one_per_user_split_keeps_training_rating_for_each_user(encode_data, ratings):
    low_degree = pd.DataFrame({"user": list("abb"), "item": ["i0", "i0", "i1"], "rating": 3})
    combined = pd.concat([ratings, low_degree])
    encoded = encode_data(combined, split="one-per-user")
    degree = combined.user.value_counts()
    for name, min_degree in (("test", 2), ("valid", 3)):
        assert sorted(decode_split(encoded, name).user) == sorted(
            degree.index[degree >= min_degree]
        )
    assert set(decode_split(encoded, "train").user) == set(degree.index)
    assert encode_data(ratings, split="one-per-user", max_held_out=9).sizes["test"] == 9
    with pytest.raises(DistmcError, match="no user has a second rating to hold out"):
        encode_data(ratings.drop_duplicates("user"), split="one-per-user")


@pytest.mark.parametrize("split", ["random", "one-per-user"])
def test_cold_start_users_are_excluded_from_other_splits(encode_data, ratings, split):
    encoded = encode_data(ratings, split=split, new_users=0.2)
    splits = {name: decode_split(encoded, name) for name in encoded.sizes}
    assert set().union(*map(to_triples, splits.values())) == to_triples(ratings)
    assert sum(encoded.sizes.values()) == len(ratings)
    new_users = set(splits.pop("history").user)
    assert len(new_users) == int(0.2 * ratings.user.nunique())
    assert sorted(splits.pop("new_users").user) == sorted(new_users)
    assert not new_users & set(pd.concat(splits.values()).user)
    reordered = encode_data(ratings[::-1], split=split, new_users=0.2)
    assert reordered.get_table("new_users").equals(encoded.get_table("new_users"))
    with pytest.raises(DistmcError, match="too few users"):
        encode_data(ratings, new_users=0.001)
    with pytest.raises(DistmcError, match="no --valid or --test"):
        encode_data(ratings[:2000], ratings[2000:], new_users=0.2)


def test_max_held_out_limits_split_sizes(encode_data, ratings):
    assert encode_data(ratings, max_held_out=40).sizes == {"train": 2920, "valid": 40, "test": 40}


def test_k_core_matches_networkx(encode_data, ratings):
    core = nx.k_core(nx.from_pandas_edgelist(ratings, "user", "item"), 8)
    encoded = encode_data(ratings, core=8)
    assert 0 < sum(encoded.sizes.values()) == core.number_of_edges() < len(ratings)
    assert {*encoded.get_ids("user").to_pylist(), *encoded.get_ids("item").to_pylist()} == set(core)
    with pytest.raises(DistmcError, match=r"data\.core = 99"):
        encode_data(ratings, core=99)


def test_vocabulary_and_scale_depend_only_on_training_file(encode_data, ratings):
    valid = pd.DataFrame({"user": ["new", "u0"], "item": ["i0", "new"], "rating": [9, 3]})
    encoded = encode_data(ratings, valid)
    assert encoded.scale.levels == (1, 2, 3, 4, 5)
    assert len(encoded.get_ids("user")) == encoded.users == ratings.user.nunique()
    assert sorted(encoded.get_table("valid")["user"].to_pylist()) == [-1, 0]


def test_training_pairs_are_dropped_from_validation_file(encode_data, ratings):
    assert encode_data(ratings[:2000], ratings[1900:]).sizes == {"train": 2000, "valid": 1000}
    with pytest.raises(DistmcError, match="every pair in it"):
        encode_data(ratings, ratings[:50])


def test_continuous_scale_is_binned_at_observed_ratings(encode_data, ratings):
    ratings = ratings.assign(rating=np.random.default_rng(0).normal(size=len(ratings)))
    encoded = encode_data(ratings)
    train = decode_split(encoded, "train").rating
    assert len(encoded.scale) == 32
    assert set(encoded.scale.levels) <= set(train)
    assert (encoded.scale.low, encoded.scale.high) == (train.min(), train.max())
    level = encoded.scale.find_levels(np.asarray(train))
    assert encoded.scale.counts == tuple(np.bincount(level))
    assert encoded.scale.means == pytest.approx(np.bincount(level, train) / np.bincount(level))


def test_insufficient_data_raises_with_cause(encode_data, ratings):
    with pytest.raises(DistmcError, match="every rating is 1"):
        encode_data(ratings.assign(rating=1))
    with pytest.raises(DistmcError, match="5 ratings are too few"):
        encode_data(ratings[:5])
    with pytest.raises(DistmcError, match="too few users have several ratings"):
        encode_data(ratings.drop_duplicates("user"), split="per-user")
