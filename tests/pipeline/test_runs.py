"""Run directories and shards: overwriting, locking, resuming and reuse."""

import json
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event
from unittest.mock import patch

import numpy as np
import pandas as pd
import psutil
import pytest

import distmc
from distmc import DistmcError
from distmc.config import load_config
from distmc.pipeline.run_directory import RunDirectory
from distmc.storage.directory import StorageDirectory
from distmc.tuning.sweep_state import SweepState
from tests.support import (
    SMALL,
    each_model,
    each_network,
    interrupt_at,
    read_curves,
    read_directory,
    read_run_history,
    train_small_model,
)


@each_model
def test_run_directory_contains_documented_files(config, few_ratings, tmp_path):
    ranking = {"evaluation.ranking": True, "evaluation.catalogue_users": 3}
    model = train_small_model(few_ratings, config, ranking, out=tmp_path)
    assert StorageDirectory(tmp_path).list_names() == [
        *("config.yaml", "details.json", "history.jsonl", "metrics.json", "model"),
        *("report.html", "shards"),
    ]
    assert load_config(tmp_path / "config.yaml") == model.config
    assert read_run_history(tmp_path, "epoch") == [1, 2] * len(model.config.members)
    expected_keys = {"seconds", "train_rmse", "valid_rmse", "examples_per_s"}
    assert read_run_history(tmp_path)[0].keys() > expected_keys
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    ranking_metrics = {
        f"{m}@10-{variant}" for m in ("ndcg", "mrr") for variant in ("ranking", "rating")
    }
    assert metrics["test"].keys() - {"ece"} == {"rmse", "mae", "nmae"} | ranking_metrics
    assert 0 < metrics["test"]["ndcg@10-ranking"] < 1
    assert ("trending" in metrics) == (config in ("mccl", "best"))


def test_unfinished_run_rejects_changed_settings_or_data(few_ratings, tmp_path):
    with interrupt_at(epoch=2):
        train_small_model(few_ratings, out=tmp_path)
    with pytest.raises(DistmcError, match=r"model\.beta was 0\.001, not 0\.5"):
        train_small_model(few_ratings, settings={"model.beta": 0.5}, out=tmp_path)
    with pytest.raises(DistmcError, match="the ratings were different"):
        train_small_model(few_ratings[1:], out=tmp_path)
    train_small_model(few_ratings, epochs=1, out=tmp_path, overwrite=True)
    assert read_run_history(tmp_path, "epoch") == [1]


def test_finished_run_is_intact_after_rejected_or_interrupted_overwrite(few_ratings, tmp_path):
    train_small_model(few_ratings, epochs=1, out=tmp_path)
    original = read_directory(tmp_path)
    with pytest.raises(DistmcError, match="contains a finished run"):
        train_small_model(few_ratings, out=tmp_path)
    with interrupt_at(epoch=2):
        train_small_model(few_ratings, seed=1, out=tmp_path, overwrite=True)
    assert read_directory(tmp_path).items() >= original.items()
    train_small_model(few_ratings, seed=1, out=tmp_path, overwrite=True)
    assert (distmc.load(tmp_path).config.seed, read_run_history(tmp_path, "epoch")) == (1, [1, 2])


def test_overwrite_removes_sweep_files_but_not_user_files(few_ratings, tmp_path):
    train_small_model(few_ratings, epochs=1, out=tmp_path)
    (tmp_path / "best.yaml").write_text("custom")
    train_small_model(few_ratings, epochs=1, out=tmp_path, overwrite=True)
    assert (tmp_path / "best.yaml").read_text() == "custom"
    SweepState("mccl", "rmse", 1).save(StorageDirectory(tmp_path))
    train_small_model(few_ratings, epochs=1, out=tmp_path, overwrite=True)
    assert not {"best.yaml", "trials.json"} & set(StorageDirectory(tmp_path).list_names())


def test_validation_split_with_only_unknown_users_is_rejected(ratings):
    with pytest.raises(DistmcError, match="no validation rating has both"):
        train_small_model(ratings, valid=ratings.assign(user=ratings.user.str.upper()))


def test_concurrent_runs_cannot_share_output_directory(few_ratings, tmp_path):
    other_run = RunDirectory(tmp_path, overwrite=False)
    with (
        other_run.open_run(load_config(), "key"),
        pytest.raises(DistmcError, match="another run is training"),
    ):
        train_small_model(few_ratings, out=tmp_path)
    train_small_model(few_ratings, epochs=1, out=tmp_path)
    with (
        pytest.raises(DistmcError, match="a finished run"),
        other_run.open_run(load_config(), "key"),
    ):
        pass


def test_resumed_run_keeps_scaled_batch_size(tmp_path):
    base = load_config("mccl")
    scaled = base.replace_training(batch_size=1024)
    with RunDirectory(tmp_path, overwrite=False).open_run(base, "key", scaled):
        (tmp_path / f"checkpoints/{'0' * 16}-epochs-1-steps-0.01234567.safetensors").touch()
    with RunDirectory(tmp_path, overwrite=False).open_run(base, "key") as config:
        assert config == scaled != base


def test_saved_model_and_run_do_not_shadow_each_other(few_ratings, tmp_path):
    model = train_small_model(few_ratings, epochs=1)
    model.save(tmp_path)
    with pytest.raises(DistmcError, match="add --overwrite"):
        train_small_model(few_ratings, out=tmp_path)
    train_small_model(few_ratings, epochs=1, seed=5, out=tmp_path, overwrite=True)
    assert distmc.load(tmp_path).config.seed == 5
    with pytest.raises(DistmcError, match="contains model/, which `load` would read"):
        model.save(tmp_path, overwrite=True)


def test_user_files_are_not_overwritten(ratings, tmp_path):
    (tmp_path / "config.yaml").write_text("custom")
    with pytest.raises(DistmcError, match=r"contains config\.yaml"):
        train_small_model(ratings, out=tmp_path)
    assert read_directory(tmp_path) == {"config.yaml": b"custom"}


@each_network
def test_nan_loss_raises_and_retry_does_not_require_overwrite(config, few_ratings, tmp_path):
    with pytest.raises(DistmcError, match=r"NaN .* epoch 1; lower training\.learning_rate"):
        train_small_model(few_ratings, config, {"training.learning_rate": 1e30}, out=tmp_path)
    assert np.isfinite(train_small_model(few_ratings, config, out=tmp_path).metrics["test"]["rmse"])


def test_shards_are_keyed_by_data_seed_and_sampling_settings(few_ratings, tmp_path):
    def prepare_shards(data=few_ratings, **settings):
        settings = SMALL["mccl-paper"] | settings
        return distmc.prepare(
            data, config="mccl-paper", out=tmp_path, settings=settings, quiet=True
        )

    first = prepare_shards()
    mtimes = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    train_small_model(few_ratings, settings={"model.views": "vgae"}, shards=tmp_path / "shards")
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == mtimes
    one_changed = few_ratings.assign(rating=few_ratings.rating.where(few_ratings.index > 0, 0))
    others = [
        prepare_shards(one_changed),
        prepare_shards(seed=1),
        prepare_shards(**{"sampling.neighbours": 3}),
    ]
    assert len({first, *others}) == 4


def test_train_stores_required_shards_and_prepare_stores_all(ratings, tmp_path, monkeypatch):
    monkeypatch.setattr("distmc.dataset.batch_sampler.STREAM_COUNT", 4)
    monkeypatch.setattr("distmc.dataset.batch_sampler.ROUND_BYTES", 100_000)
    settings, shards = SMALL["mccl-paper"] | {"training.epoch_examples": 128}, tmp_path / "shards"

    def get_shard_mtimes():
        return {path: path.stat().st_mtime_ns for path in shards.glob("subgraphs-*/train/*")}

    train_small_model(ratings, settings=settings, epochs=1, shards=shards, out=tmp_path / "partial")
    assert len(initial := get_shard_mtimes()) == 4
    with pytest.raises(DistmcError, match="only the shards that a run trained on"):
        distmc.SubgraphDataset(shards)
    distmc.prepare(ratings, config="mccl-paper", out=tmp_path, settings=settings, quiet=True)
    assert get_shard_mtimes().items() > initial.items()
    assert sum(batch.num_graphs for batch in distmc.SubgraphDataset(shards)) == 2700
    train_small_model(ratings, settings=settings, epochs=1, shards=shards, out=tmp_path / "full")
    assert read_curves(tmp_path / "partial") == read_curves(tmp_path / "full")


def test_sampling_enough_setting_limits_pass_count(ratings, tmp_path):
    settings = {"sampling.passes": 9, "sampling.enough": 6000}
    root = StorageDirectory(distmc.prepare(ratings, settings=settings, out=tmp_path, quiet=True))
    assert {name.split("-")[1] for name in (root / "train").list_names()} == {"0", "1", "2"}


@pytest.mark.parametrize("config", ["mccl-paper", "mccl"])
def test_local_remote_and_on_the_fly_shards_give_equal_curves(
    config, few_ratings, tmp_path, capsys
):
    passes, remote = {"sampling.passes": 2}, f"memory://{tmp_path.name}"
    train_small_model(few_ratings, config, passes, epochs=3, out=tmp_path / "stored")
    train_small_model(few_ratings, config, passes, epochs=3, out=tmp_path / "remote", shards=remote)
    low_budget = passes | {"sampling.budget_gib": 1e-6}
    train_small_model(few_ratings, config, low_budget, epochs=3, out=tmp_path / "fly", quiet=False)
    assert "Sampling on the fly" in capsys.readouterr().err
    assert not list(tmp_path.glob("fly/shards/subgraphs-*"))
    assert (
        read_curves(tmp_path / "stored")
        == read_curves(tmp_path / "remote")
        == read_curves(tmp_path / "fly")
    )


def test_output_directory_can_be_remote(few_ratings, tmp_path):
    model = train_small_model(few_ratings, out=f"memory://{tmp_path.name}")
    loaded = distmc.load(f"memory://{tmp_path.name}", device="cpu")
    assert loaded.predict(few_ratings).equals(model.predict(few_ratings))
    retrained = distmc.train(
        few_ratings, config=f"memory://{tmp_path.name}/config.yaml", quiet=True
    )
    assert retrained.config == model.config


def test_capped_epoch_continues_from_previous_offset(ratings, tmp_path):
    halves = {"training.epoch_examples": 11 * 128, "model.noise": False}
    train_small_model(ratings, settings=halves, epochs=2, out=tmp_path / "halves")
    train_small_model(ratings, settings={"model.noise": False}, epochs=1, out=tmp_path / "full")
    expected = read_run_history(tmp_path / "full", "valid_rmse")
    assert read_run_history(tmp_path / "halves", "valid_rmse")[1:] == expected


@contextmanager
def limit_memory_growth(max_traced_bytes, max_rss_bytes):
    """Assert bounds on the peak memory that the enclosed block adds.

    `tracemalloc` misses torch, Arrow and Numba allocations, and RSS misses untouched pages.
    """
    process, is_finished = psutil.Process(), Event()
    initial_rss = process.memory_info().rss

    def poll_peak_rss():
        peak_rss = initial_rss
        while not is_finished.wait(0.01):
            peak_rss = max(peak_rss, process.memory_info().rss)
        return peak_rss

    with ThreadPoolExecutor(1) as pool:
        peak_rss = pool.submit(poll_peak_rss)
        tracemalloc.start()
        try:
            yield
            peak_traced_bytes = tracemalloc.get_traced_memory()[1]
        finally:
            is_finished.set()
            tracemalloc.stop()
    assert peak_traced_bytes < max_traced_bytes
    assert peak_rss.result() - initial_rss < max_rss_bytes


@each_model
def test_no_dense_user_item_matrix_is_allocated(config):
    ids = np.arange(80_000)  # a dense matrix would take 1.6 GB at one byte per entry
    frame = pd.DataFrame({"user": ids // 2, "item": (ids + 1) // 2, "rating": ids % 5})
    train_small_model(frame[:500], config, epochs=1)  # warm up, to exclude imports and compilation
    with limit_memory_growth(max_traced_bytes=200e6, max_rss_bytes=1e9):
        model = train_small_model(frame, config, {"training.epoch_examples": 512}, epochs=1)
    assert len(model.artifact.users) == 40_000


@each_model
@pytest.mark.parametrize("levels", [[0, 1], [-2.5, 0.1, 7], np.linspace(-50, 50, 3000)])
def test_predictions_use_training_rating_scale(config, levels, few_ratings):
    few_ratings = few_ratings.assign(
        rating=np.random.default_rng(0).choice(levels, len(few_ratings))
    )
    actual = train_small_model(few_ratings, config, epochs=1).predict(few_ratings)
    assert set(actual.level) <= set(few_ratings.rating)
    assert actual.prediction.between(min(levels), max(levels)).all()
    assert actual.prediction.mean() == pytest.approx(
        few_ratings.rating.mean(), abs=0.15 * np.ptp(levels)
    )


def test_refit_uses_all_input_files_regardless_of_name(ratings, tmp_path):
    ratings = ratings.sample(frac=1, random_state=0)
    ratings[300:].to_csv(tmp_path / "ratings.csv", index=False)
    ratings[:300].iloc[:, ::-1].to_csv(tmp_path / "valid.csv", index=False)
    model = train_small_model(
        tmp_path / "ratings.csv", "biases", valid=tmp_path / "valid.csv", refit=True
    )
    assert len(model.artifact.context.graph.by_user.levels) == len(ratings)


@pytest.mark.parametrize("name", ["config.yaml", "history.jsonl", "plan.json", "trials.json"])
@pytest.mark.parametrize("overwrite", [False, True])
def test_conflicting_user_file_in_checkpoints_directory_is_rejected(
    ratings, name, overwrite, tmp_path
):
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "checkpoints" / name).write_text("{}")
    with pytest.raises(DistmcError, match=f"checkpoints/{name} is not from a distmc run"):
        train_small_model(ratings, "biases", out=tmp_path, overwrite=overwrite)
    assert read_directory(tmp_path) == {f"checkpoints/{name}": b"{}"}


def test_unrelated_files_in_checkpoints_directory_are_preserved(ratings, tmp_path):
    (tmp_path / "checkpoints").mkdir()
    for name in ("lock", "epoch-3.pt"):
        (tmp_path / "checkpoints" / name).write_text("custom")
    train_small_model(ratings, "biases", out=tmp_path)
    assert read_directory(tmp_path / "checkpoints") == {"lock": b"custom", "epoch-3.pt": b"custom"}


def test_ease_refit_uses_penalty_selected_by_validation(ratings, tmp_path):
    settings = {"model.penalties": [100, 1e-3, 1e-4]}  # without validation, the middle one is used
    actual = train_small_model(ratings, "ease", settings, refit=True, out=tmp_path)
    assert read_run_history(tmp_path)[0]["penalty"] == 100
    expected = train_small_model(ratings, "ease", {"model.penalties": [100]}, refit=True)
    assert actual.predict(ratings).equals(expected.predict(ratings))


@pytest.mark.parametrize("negatives", [7, 31])
def test_mrr_at_10_ignores_ranks_above_10(ratings, negatives, tmp_path):
    settings = {"sampling.negatives": negatives, "training.monitor": "mrr@10"}
    train_small_model(ratings, "mccl", settings, epochs=1, out=tmp_path)
    (record,) = read_run_history(tmp_path)
    tail_mrr = record["valid_mrr"] - record["valid_mrr@10"]
    assert tail_mrr == pytest.approx(0) if negatives < 10 else 0 < tail_mrr < 1 / 11


def test_model_is_saved_before_final_evaluation(few_ratings, tmp_path):
    with (
        patch("distmc.pipeline.train.evaluate_model", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        train_small_model(few_ratings, out=tmp_path / "stopped")
    expected = train_small_model(few_ratings, out=tmp_path / "finished")
    assert (
        distmc.load(tmp_path / "stopped").predict(few_ratings).equals(expected.predict(few_ratings))
    )
    train_small_model(few_ratings, out=tmp_path / "stopped")
    assert read_directory(tmp_path / "stopped/model") == read_directory(tmp_path / "finished/model")
    assert distmc.load(tmp_path / "finished").metrics == expected.metrics
