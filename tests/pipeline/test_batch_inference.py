import pickle

import duckdb
import pandas as pd
import pyarrow.parquet
import pytest
import torch

import distmc
from distmc.pipeline.shared_model import SharedModel
from distmc.runtime.progress import Progress


@pytest.fixture(scope="module")
def run(ratings, tmp_path_factory):
    distmc.train(ratings, config="biases", out=(out := tmp_path_factory.mktemp("run")), quiet=True)
    return out


def assert_parts_equal_file(directory, file, part_count):
    parts = [f"part-{index:05}.parquet" for index in range(part_count)]
    assert sorted(path.name for path in directory.iterdir()) == ["_SUCCESS", "_distmc.json", *parts]
    expected = pyarrow.parquet.read_table(file)
    assert pyarrow.parquet.read_table(directory).equals(expected)
    assert duckdb.sql(f"FROM '{directory}/*.parquet'").to_arrow_table().equals(expected)
    pd.testing.assert_frame_equal(pd.read_parquet(directory), pd.read_parquet(file))


def test_parts_equal_the_single_file(run, ratings, tmp_path, monkeypatch):
    monkeypatch.setattr("distmc.pipeline.batch_inference.ROWS_PER_CHUNK", 700)
    monkeypatch.setattr("distmc.inference.engine.USERS_PER_CHUNK", 2)
    directory, file = tmp_path / "out", tmp_path / "out.parquet"
    for pairs, part_count in ((ratings[:0], 1), (ratings, 5)):
        for out in (f"{directory}/", file):
            distmc.predict(run, pairs, out=out, quiet=True)
        assert_parts_equal_file(directory, file, part_count)
    with pytest.raises(distmc.DistmcError, match="would replace an input file"):
        distmc.predict(run, directory, out=directory, quiet=True)

    for users, part_count in ((["u1", "unknown", "u2"], 2), ([], 1)):
        for out in (directory, file):
            distmc.recommend(run, users, out=out, top=3, quiet=True)
        assert_parts_equal_file(directory, file, part_count)
        assert pd.read_parquet(directory).user.tolist() == [u for u in users for _ in range(3)]


def test_task_rejects_a_model_that_was_replaced(run, few_ratings, tmp_path, monkeypatch):
    monkeypatch.setattr("distmc.distributed.nodes.is_shared_directory", lambda *_: True)
    distmc.load(run).save(tmp_path)
    model = SharedModel(tmp_path, torch.device("cpu"), allow_code=False)
    load_engine = model.create_loader(model.engine, "cpu", Progress())
    assert load_engine().users == model.engine.users
    distmc.train(few_ratings, config="biases", quiet=True).save(tmp_path, overwrite=True)
    with pytest.raises(distmc.DistmcError, match="was replaced during the job"):
        load_engine()


def test_pickled_user_chunk_excludes_the_other_users(run):
    users = pyarrow.chunked_array([[f"user-{index}" for index in range(100_000)]])
    chunk = next(distmc.load(run).engine.split_users(users, top=10))
    assert len(pickle.dumps(chunk)) < 30 * len(chunk.indices) < users.nbytes
