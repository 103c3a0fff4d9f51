import hashlib
import pickle
import time

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

import distmc
from distmc.config import load_config
from distmc.errors import DistmcError
from distmc.graph.assembly import extend_graph
from distmc.graph.build import build_graph
from distmc.pipeline.prepare import Inputs, prepare_dataset
from distmc.pipeline.warm_start import WarmStart
from distmc.runtime.progress import Progress
from distmc.storage.directory import StorageDirectory
from distmc.storage.exchange import STALE_SECONDS, create_staging_directory
from distmc.training.job import Job
from distmc.training.loop import fit
from tests.data.test_encoding import decode_split
from tests.support import SMALL, add_reviews, make_demo_frame, prepare_network

ONE_TASK = "Reading again in one task: the parts of the input are not independent"


class Log(list, Progress):
    log_message = list.append


@pytest.fixture
def prepare(tmp_path_factory, monkeypatch):
    def prepare(inputs, settings=None, partition_rows=10**6, preset="mccl"):
        """Return the prepared dataset or the error message, and the log."""
        monkeypatch.setattr("distmc.storage.exchange.PARTITION_ROWS", partition_rows)
        monkeypatch.setattr("distmc.storage.parts.ROW_GROUP_SIZE", 100)
        root, log = StorageDirectory(tmp_path_factory.mktemp("shards")), Log()
        try:
            return prepare_dataset(
                inputs, load_config(preset, {"data": settings or {}}), root, log
            ), log
        except DistmcError as error:
            return str(error), log

    return prepare


def describe_dataset(data):
    if isinstance(data, str):
        return data
    ratings = data.ratings
    tables = {name: ratings.get_table(name).to_pydict() for name in ["train", *ratings.checksums]}
    fields = [getattr(ratings, name) for name in ("key", "scale", "sizes", "origin", "columns")]
    return tables, fields, data.graph


def assert_independent_of_partitioning(prepare, inputs, settings=None, is_parallel=True, **options):
    expected, expected_log = prepare(inputs, settings, **options)
    actual, log = prepare(inputs, settings, partition_rows=1200, **options)
    np.testing.assert_equal(describe_dataset(actual), describe_dataset(expected))
    assert log == [ONE_TASK] * (not is_parallel) + expected_log
    assert isinstance(actual, str) or len(actual.ratings.parts) > 1
    return actual


def write_parquet(frame, path):
    frame.to_parquet(path, row_group_size=250, index=False)
    return path


@pytest.fixture
def repeated(ratings):
    """The ratings in random order, then duplicates with an equal, an earlier and no timestamp."""
    frame = ratings.sample(frac=1, random_state=0)
    earlier = frame[10:15].assign(timestamp=frame.timestamp[10:15] - 1)
    duplicates = pd.concat([frame[:10], earlier, frame[15:20].assign(timestamp=np.nan)])
    return pd.concat([frame, duplicates.assign(rating=6 - duplicates.rating)])


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"split": "time"},
        {"split": "per-user", "core": 5},
        {"split": "one-per-user", "new_users": 0.2},
    ],
)
def test_splits_do_not_depend_on_partitioning(prepare, repeated, settings, tmp_path):
    inputs = Inputs(write_parquet(repeated, tmp_path / "a.parquet"))
    assert_independent_of_partitioning(prepare, inputs, settings)


def test_overlaps_and_warm_start_do_not_depend_on_partitioning(prepare, ratings, tmp_path):
    frame = ratings.sample(frac=1, random_state=0)
    model = distmc.train(frame[:1500], config="biases", quiet=True)
    parts = {"a": frame[900:2500], "b": frame[2400:], "c": frame[:1000]}
    paths = [write_parquet(part, tmp_path / name) for name, part in parts.items()]
    assert_independent_of_partitioning(prepare, Inputs(*paths, WarmStart(model.artifact)))


def test_keywords_and_quantiles_do_not_depend_on_partitioning(prepare, ratings, tmp_path):
    frame = add_reviews(ratings).assign(rating=np.random.default_rng(0).normal(size=len(ratings)))
    inputs = Inputs(write_parquet(frame, tmp_path / "a.parquet"))
    assert_independent_of_partitioning(prepare, inputs, preset="kgmc")


def test_int96_timestamps_and_empty_parts_do_not_depend_on_partitioning(prepare, ratings, tmp_path):
    times = np.where(ratings.index % 9, ratings.timestamp, 253_402_214_400).astype("datetime64[s]")
    frame, path = ratings.assign(timestamp=times), tmp_path / "a.parquet"
    frame.to_parquet(path, row_group_size=250, use_deprecated_int96_timestamps=True)
    data = assert_independent_of_partitioning(prepare, Inputs(path), {"valid": 0.5, "test": 0.4986})
    assert 0 in [part.row_count for part in data.ratings.parts]


def format_dates(frame):
    """Only the last rows show that the day comes first."""
    days = np.where(np.arange(len(frame)) < 2900, 1 + frame.timestamp % 12, 25)
    return frame.assign(timestamp=[f"{day}/03/2021" for day in days])


def replace_tail(frame, column, values):
    return frame.assign(**{column: [*frame[column][:2000], *values[2000:]]})


IRREGULAR_SOURCES = {
    "date order": format_dates,
    # As whole days from 1900, these would be spreadsheet dates.
    "time unit": lambda f: replace_tail(f, "timestamp", 40_000 + f.timestamp % 1000),
    "float ids": lambda f: replace_tail(
        f.assign(user=f.user.str[1:] + ".0"), "user", f.index * 0.5 // 9 + 0.5
    ).astype({"user": str}),
    # Constant within each read task, and per user.
    "signup date": lambda f: (
        f.drop(columns="timestamp")
        .assign(day=np.where(f.user < "u3", "2020-01-01", "2021-01-01"))
        .sort_values("day")
    ),
    "outliers": lambda f: replace_tail(f, "rating", np.full(len(f), 99)),
    "invalid rating": lambda f: replace_tail(f.astype({"rating": str}), "rating", ["x"] * len(f)),
}


@pytest.mark.parametrize("case", IRREGULAR_SOURCES)
def test_rules_inferred_from_all_rows_do_not_depend_on_partitioning(
    prepare, ratings, case, tmp_path
):
    inputs = Inputs(write_parquet(IRREGULAR_SOURCES[case](ratings), tmp_path / "a.parquet"))
    assert_independent_of_partitioning(prepare, inputs, is_parallel=False)


@pytest.mark.parametrize("has_headers", [True, False])
def test_text_files_are_read_in_parallel_if_each_has_a_header(
    prepare, repeated, has_headers, tmp_path
):
    for index, start in enumerate(range(0, len(repeated), 400)):
        header = has_headers or not index
        repeated[start : start + 400].fillna(0).convert_dtypes().to_csv(
            tmp_path / f"{index}.csv", index=False, header=header
        )
    assert_independent_of_partitioning(prepare, Inputs(tmp_path), is_parallel=has_headers)


def test_split_and_order_follow_the_released_hashes(prepare, ratings):
    def hash_ids(*ids):
        return int.from_bytes(hashlib.md5("\x1f".join(["0", *ids]).encode()).digest()[8:], "little")

    data, _ = prepare(Inputs(ratings), partition_rows=1200)
    pairs = sorted(zip(ratings.user, ratings.item, strict=True), key=lambda pair: hash_ids(*pair))
    for name, selected in {
        "test": pairs[:150],
        "valid": pairs[150:300],
        "train": pairs[300:],
    }.items():
        expected = sorted(selected, key=lambda pair: hash_ids(*pair[::-1]))
        assert [
            *decode_split(data.ratings, name)[["user", "item"]].itertuples(index=False)
        ] == expected
    train, rows = data.ratings.get_table("train"), data.ratings.get_rows("train")
    for offset, length in [(0, 1), (99, 2), (850, 1000), (2690, 50)]:
        assert rows.slice(offset, length).to_pylist() == train.slice(offset, length).to_pylist()


def test_graphs_assembled_in_files_match_those_built_in_memory(
    prepare, ratings, monkeypatch, tmp_path
):
    monkeypatch.setattr("distmc.graph.assembly.RANGE_EDGES", 500)
    monkeypatch.setattr("distmc.graph.assembly.MAX_IN_MEMORY_BYTES", 0)
    monkeypatch.setenv("DISTMC_CACHE", str(tmp_path))
    monkeypatch.setenv("DISTMC_CACHE_GIB", "0")
    data, _ = prepare(Inputs(ratings), {"new_users": 0.2}, partition_rows=1200)
    encoded, graph = data.ratings, data.graph
    train = encoded.get_table("train")
    np.testing.assert_equal(graph, build_graph(train, encoded.users, encoded.items, encoded.scale))
    held_out = pa.concat_tables(map(encoded.get_table, encoded.held_out))
    counts = len(encoded.get_ids("user")), len(encoded.get_ids("item"))
    expected = build_graph(pa.concat_tables([train, held_out]), *counts, encoded.scale)
    np.testing.assert_equal(extend_graph(graph, held_out, counts, encoded.scale), expected)

    # The graph exceeds the cache's limit, so its file exists only while it is in use.
    assert len([*tmp_path.glob("*/files/*")]) == 1
    del data, graph
    assert not [*tmp_path.glob("*/files/*")]


@pytest.mark.parametrize(("columns", "limit"), [([], 36), (["timestamp"], 24)])
def test_prepared_data_is_within_its_bytes_per_rating(columns, limit, tmp_path):
    frame = make_demo_frame(50_000)
    frame.timestamp += np.random.default_rng(0).integers(10**6, size=len(frame)) / 1e6
    distmc.prepare(frame.drop(columns=columns), config="deep-mmmf", out=tmp_path, quiet=True)
    assert sum(file.stat().st_size for file in tmp_path.rglob("*.*")) < limit * len(frame)


def test_only_stale_staging_directories_are_removed(tmp_path):
    ages = {"stale": STALE_SECONDS + 1, "running": 60}
    names = {k: f".distmc-staging-{time.time() - age:.0f}-{'0' * 32}" for k, age in ages.items()}
    for name in [*names.values(), "other"]:
        (tmp_path / name).mkdir()
    with create_staging_directory(StorageDirectory(tmp_path)) as directory:
        directory.write_bytes("block", b"rows")
    assert StorageDirectory(tmp_path).list_names() == [names["running"], "other"]


def test_training_from_stored_shards_does_not_load_the_graph(few_ratings, tmp_path, monkeypatch):
    data, _ = prepare_network(
        few_ratings,
        "mccl",
        SMALL["mccl"] | {"training.epochs": 1, "training.min_passes": 0},
        tmp_path,
    )
    data.store_shards(Progress())
    job = Job(pickle.loads(pickle.dumps(data)), StorageDirectory(tmp_path / "checkpoints"), None)
    monkeypatch.delattr("distmc.graph.store.StoredGraph.load_graph")
    fit(job, torch.device("cpu"), Progress())
    assert job.checkpoint_store.load_latest_checkpoint().history
