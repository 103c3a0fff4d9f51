"""Test Hive partitions, Delta Lake, Iceberg, and file filtering in directories and globs."""

import sys

import deltalake
import pandas as pd
import pyarrow as pa
import pytest
from pyiceberg.catalog.sql import SqlCatalog

import distmc
from distmc.io.sources import fetch_source
from tests.io.reading import (
    generate_ratings,
    read_rows,
    read_triples,
    save_csv,
    save_file,
    to_triples,
)

RATINGS = generate_ratings()
DATED = RATINGS.assign(date=[f"2024-09-{13 + row % 3}" for row in RATINGS.index])
LIVE = DATED[DATED.user_id != 1].assign(rating=lambda d: d.rating.mask(d.user_id == 2, 5))


def to_rows(frame):
    times = [pd.Timestamp(date).timestamp() for date in frame.date]
    return sorted(
        zip(frame.user_id.map(str), frame.item_id.map(str), frame.rating, times, strict=True)
    )


def write_delta(uri, **options):
    for rows in (DATED[:200], DATED[200:]):
        deltalake.write_deltalake(
            uri, pa.table(rows), mode="append", partition_by="date", **options
        )
    table = deltalake.DeltaTable(uri)
    table.delete("user_id = 1")
    table.update({"rating": "5"}, predicate="user_id = 2")
    return uri


def write_iceberg(uri, catalog_directory):
    properties = {"py-io-impl": "pyiceberg.io.fsspec.FsspecFileIO"}
    catalog = SqlCatalog("test", uri=f"sqlite:///{catalog_directory}/catalog.db", **properties)
    catalog.create_namespace("shop")
    rows = pa.table(DATED).replace_schema_metadata()
    table = catalog.create_table("shop.ratings", rows.schema, location=str(uri))
    table.append(rows)
    table.delete("user_id == 1")
    table.overwrite(
        pa.Table.from_pandas(LIVE[LIVE.user_id == 2], preserve_index=False), "user_id == 2"
    )
    return table


@pytest.mark.parametrize("keys", [["date"], ["date", "item_id"], ["rating"]])
def test_partition_directories_become_columns(keys, tmp_path):
    DATED[:40].to_parquet(tmp_path, partition_cols=keys)
    assert sorted(read_rows(tmp_path)) == to_rows(DATED[:40])
    assert sorted(read_rows(f"{tmp_path}/**/*.parquet", time="date")) == to_rows(DATED[:40])


@pytest.mark.parametrize(
    ("directory", "content", "expected"),
    [
        ("year=2024/month=9/day=13", "user,item,rating\na,x,1\n", ("a", "x", 1, 1726185600)),
        ("dt=20240913", "user,item,rating\na,x,1\n", ("a", "x", 1, 1726185600)),
        ("country=US/dt=2024-09-13", "a,x,1\n", ("a", "x", 1, 1726185600)),
        ("date=2024-09-13", "user,item,rating,seen\na,x,1,1726185677\n", ("a", "x", 1, 1726185677)),
        ("date=2024-09-13", "user,item,rating,time\na,x,1,00:01\n", ("a", "x", 1, 1726185660)),
        ("date=__HIVE_DEFAULT_PARTITION__", "user,item,rating\na,x,1\n", ("a", "x", 1, None)),
        ("item=a%2Fb%27", "user,rating\na,1\n", ("a", "a/b'", 1, None)),
        ("date=2024-09-13/exports", "user,item,rating\na,x,1\n", ("a", "x", 1, None)),
    ],
)
def test_partition_values_are_parsed(directory, content, expected, tmp_path):
    (tmp_path / directory).mkdir(parents=True)
    save_file(tmp_path / directory, content)
    assert read_rows(tmp_path) == [expected]


def compute_digests(data, temp_dir):
    return [file.compute_digest() for file in fetch_source(data, temp_dir).files]


def test_renaming_partition_changes_fingerprint(tmp_path):
    DATED[:1].to_parquet(tmp_path / "table", partition_cols=["date"])
    before = compute_digests(tmp_path / "table", tmp_path)
    (tmp_path / "table/date=2024-09-13").rename(tmp_path / "table/date=2024-09-14")
    assert compute_digests(tmp_path / "table", tmp_path) != before


@pytest.mark.parametrize("configuration", [None, {"delta.enableDeletionVectors": "true"}])
def test_delta_returns_live_rows_in_deterministic_order(configuration, tmp_path):
    rows = read_rows(table := write_delta(tmp_path / "table", configuration=configuration))
    assert sorted(rows) == to_rows(LIVE)
    assert read_rows(table) == rows
    assert distmc.inspect(table)["format"] == "Delta Lake"
    before = compute_digests(table, tmp_path)
    deltalake.DeltaTable(table).delete("user_id = 3")
    assert compute_digests(table, tmp_path) != before


def test_iceberg_reads_latest_or_specified_metadata_version(tmp_path):
    table = write_iceberg(tmp_path / "table", tmp_path)
    assert sorted(read_rows(tmp_path / "table")) == to_rows(LIVE)
    assert sorted(read_rows(table.metadata.metadata_log[1].metadata_file)) == to_rows(DATED)


def test_lake_tables_are_read_from_s3(bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_ALLOW_HTTP", "true")
    write_iceberg(f"{bucket}/iceberg", tmp_path)
    for uri in (write_delta(f"{bucket}/delta"), f"{bucket}/iceberg"):
        assert sorted(read_rows(uri)) == to_rows(LIVE)


def test_paths_inside_lake_table_are_rejected(tmp_path):
    write_delta(tmp_path / "a/delta")
    write_iceberg(tmp_path / "b/iceberg", tmp_path)
    partition = "a/delta/date=2024-09-13"
    for path in ("a", partition, "a/delta/*/*.parquet", "b", "b/iceberg/data", "b/**/*.parquet"):
        with pytest.raises(
            distmc.DistmcError, match=r"(delta|iceberg) is in .* pass that directory"
        ):
            read_rows(tmp_path / path)


def test_missing_library_error_names_extra(tmp_path, monkeypatch):
    write_delta(tmp_path / "delta")
    write_iceberg(tmp_path / "iceberg", tmp_path)
    for module, extra in (("deltalake", "delta"), ("pyiceberg", "iceberg")):
        monkeypatch.setitem(sys.modules, module, None)
        with pytest.raises(distmc.DistmcError, match=rf"pip install 'distmc\[{extra}\]'"):
            read_rows(tmp_path / extra)


def test_corrupt_lake_table_raises_input_error(tmp_path):
    next(write_delta(tmp_path).glob("_delta_log/*1.json")).write_text("{")
    with pytest.raises(distmc.DistmcError, match="cannot read the Delta Lake table"):
        read_rows(tmp_path)


@pytest.mark.parametrize("pattern", ["", "/*", "/**", "/**/*.csv"])
def test_globs_and_directories_skip_same_files(pattern, tmp_path):
    (output := tmp_path / ".exports/out").joinpath("_temporary/0").mkdir(parents=True)
    save_csv(output, RATINGS[:100], "part-0.csv")
    save_csv(output / "_temporary/0", RATINGS[100:], "part-1.csv")
    save_file(output, b"crc\0\0\0\2", ".part-0.csv.crc")
    save_file(output, "", "_SUCCESS")
    assert read_triples(f"{output}{pattern}") == to_triples(RATINGS[:100])


def test_runs_within_data_directory_are_skipped(tmp_path):
    (tmp_path / "shards").mkdir()
    save_csv(tmp_path / "shards", RATINGS, "part-0.csv")
    save_file(tmp_path / "shards", "", "config.yaml")
    options = {"config": "biases", "quiet": True}
    distmc.train(tmp_path, out=tmp_path / "run", refit=True, **options)
    distmc.prepare(tmp_path, out=tmp_path / "prepared", **options)
    save_csv(tmp_path / "run", RATINGS.assign(user_id=0), "predictions.csv")
    for data in (tmp_path, f"{tmp_path}/*/*.csv"):
        assert read_triples(data) == to_triples(RATINGS)
