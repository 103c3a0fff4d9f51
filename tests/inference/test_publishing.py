"""Atomic replacement of saved models, and loading of format 5."""

import shutil
from itertools import count

import pandas as pd
import pytest

import distmc
from distmc.inference.artifact import ModelArtifact
from distmc.storage.directory import StorageDirectory
from tests.support import (
    REPOSITORY,
    SHARED,
    needs_shared,
    read_directory,
    read_run_history,
    train_small_model,
)

FORMAT_5 = REPOSITORY / "tests/inference/format-5"


@pytest.fixture(scope="module")
def models(ratings):
    """Two models that have no file in common."""
    return [train_small_model(ratings[:size], "biases") for size in (1000, 2000)]


@pytest.fixture(params=["disk", "s3"])
def uri(request, tmp_path):
    return request.getfixturevalue("bucket") if request.param == "s3" else str(tmp_path)


def inject_interrupt(patch, index):
    """Raise KeyboardInterrupt instead of the write or removal with this `index`."""
    changes = count()
    for name in ("write_bytes", "write_checksummed_table", "remove_file"):

        def apply_change(*arguments, original=getattr(StorageDirectory, name)):  # noqa: B008
            if next(changes) == index:
                raise KeyboardInterrupt
            return original(*arguments)

        patch.setattr(StorageDirectory, name, apply_change)


def test_save_interrupted_at_any_write_leaves_complete_model(models, ratings, uri, monkeypatch):
    expected, loaded = [model.predict(ratings[:50]) for model in models], []
    for index in count():
        directory = f"{uri}/{index}"
        models[0].save(directory)
        try:
            with monkeypatch.context() as patch:
                inject_interrupt(patch, index)
                models[1].save(directory, overwrite=True)
            break
        except KeyboardInterrupt:
            actual = distmc.load(directory).predict(ratings[:50])
            loaded.append([actual.equals(each) for each in expected].index(True))
    assert loaded == [0] * 8 + [1] * 7  # seven files and the manifest; then seven removals
    assert len(StorageDirectory(directory).list_names()) == 8


def test_load_retries_when_model_is_replaced(models, tmp_path, monkeypatch):
    models[0].save(tmp_path)
    read_files, pending = ModelArtifact._read_files, [models[1]]

    def replace_model_and_read(*arguments):
        if pending:
            pending.pop().save(tmp_path, overwrite=True)
        return read_files(*arguments)

    monkeypatch.setattr(ModelArtifact, "_read_files", replace_model_and_read)
    assert distmc.load(tmp_path).metrics == models[1].metrics != models[0].metrics


def test_graph_of_another_model_is_rejected(models, tmp_path):
    for index, model in enumerate(models):
        model.save(tmp_path / str(index))
    (target,), (source,) = (tmp_path.glob(f"{index}/by_user.*") for index in (0, 1))
    shutil.copyfile(source, target)
    with pytest.raises(distmc.DistmcError, match=f"{target.name} is missing or corrupt"):
        distmc.load(tmp_path / "0")


def test_failed_save_preserves_existing_run(ratings, tmp_path, monkeypatch):
    train_small_model(ratings[:1000], "biases", out=tmp_path)
    before = read_directory(tmp_path)
    monkeypatch.setattr(
        StorageDirectory, "write_checksummed_table", lambda *_: (_ for _ in ()).throw(OSError)
    )
    with pytest.raises(OSError):
        train_small_model(ratings, "biases", out=tmp_path, overwrite=True)
    assert read_directory(tmp_path).items() >= before.items()


def assert_predictions_match(model_directory, pairs_file, expected_file):
    ids = {"user": str, "item": str}
    actual = distmc.load(model_directory, device="cpu").predict(pd.read_csv(pairs_file, dtype=ids))
    expected = pd.read_csv(expected_file, dtype=ids)
    pd.testing.assert_frame_equal(actual, expected, check_dtype=False, atol=1e-3)


def test_format_5_model_loads_and_is_fully_replaced(models, tmp_path):
    directory = shutil.copytree(FORMAT_5 / "model", tmp_path / "model")
    assert_predictions_match(directory, FORMAT_5 / "pairs.csv", FORMAT_5 / "expected.csv")
    (directory / "notes.txt").write_text("mine")
    models[0].save(directory, overwrite=True)
    models[0].save(tmp_path / "fresh")
    assert read_directory(directory) == read_directory(tmp_path / "fresh") | {"notes.txt": b"mine"}


@needs_shared
def test_all_released_samples_load_and_resume(tmp_path):
    samples = SHARED / "format-5"
    for directory in (samples / "models").iterdir():
        assert_predictions_match(
            directory, samples / "pairs.csv", samples / f"expected/{directory.name}.csv"
        )
    run = shutil.copytree(samples / "interrupted", tmp_path / "run")
    history, settings = read_run_history(run), {"training.patience": 40, "sampling.passes": 1}
    distmc.train(samples / "ratings.csv", epochs=40, settings=settings, out=run, quiet=True)
    assert read_run_history(run)[:3] == history
    assert read_run_history(run, "epoch") == list(range(1, 41))


@pytest.mark.parametrize("max_read_bytes", [0, 1 << 30], ids=["cached", "in memory"])
def test_loaded_model_is_unaffected_by_file_truncation(
    models, ratings, max_read_bytes, tmp_path, monkeypatch
):
    monkeypatch.setattr("distmc.storage.directory.CHUNK_BYTES", max_read_bytes)
    models[0].save(tmp_path)
    loaded = distmc.load(tmp_path)
    for file in tmp_path.iterdir():
        file.write_bytes(bytes(file.stat().st_size))  # in place, as `cp` does
    assert loaded.recommend().equals(models[0].recommend())
