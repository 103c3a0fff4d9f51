"""Single-process recovery from signals, corrupt files and a full disk, with unchanged results."""

import os
import signal
import subprocess
import sys
import threading

import pytest

import distmc
from distmc import DistmcError
from distmc.runtime.signals import InterruptHandler
from distmc.storage.directory import StorageDirectory
from distmc.training.checkpoint import CheckpointStore
from distmc.training.checkpoint_manager import CheckpointManager
from tests.store import read_stored_files
from tests.support import (
    SMALL,
    each_model,
    interrupt_at,
    read_curves,
    read_directory,
    read_run_history,
    to_cli_options,
    train_small_model,
)


@pytest.fixture(scope="module")
def uninterrupted(few_ratings, tmp_path_factory):
    train_small_model(few_ratings, epochs=3, out=(run := tmp_path_factory.mktemp("uninterrupted")))
    return run


def assert_same_run(first, second):
    assert read_curves(first) == read_curves(second)
    assert read_directory(first / "model") == read_directory(second / "model")
    assert not (first / "checkpoints").exists()


def list_checkpoint_files(run):
    return sorted(run.glob("checkpoints/*.safetensors"))


@each_model
def test_run_resumed_mid_epoch_matches_uninterrupted_run(config, few_ratings, tmp_path, capsys):
    with interrupt_at(epoch=2, step_count=2):
        train_small_model(few_ratings, config, epochs=3, out=tmp_path / "resumed")
    assert read_run_history(tmp_path / "resumed", "epoch") == [1]
    with pytest.raises(DistmcError, match="no finished model"):
        distmc.load(tmp_path / "resumed")
    train_small_model(few_ratings, config, epochs=3, out=tmp_path / "resumed", quiet=False)
    position = "epoch 1" if config == "bpmf" else "step 3 of epoch 2"
    assert f"Resuming after {position}\n" in capsys.readouterr().err
    train_small_model(few_ratings, config, epochs=3, out=tmp_path / "uninterrupted")
    assert_same_run(tmp_path / "resumed", tmp_path / "uninterrupted")


def test_resume_after_interrupts_in_first_step_and_validation(
    few_ratings, uninterrupted, tmp_path, capsys
):
    # An epoch has 8 steps.
    for stop in (interrupt_at(epoch=1), interrupt_at(epoch=2, step_count=8)):
        with stop:
            train_small_model(few_ratings, epochs=3, out=tmp_path, quiet=False)
    train_small_model(few_ratings, epochs=3, out=tmp_path, quiet=False)
    log = capsys.readouterr().err
    assert "Resuming after step 1 of epoch 1" in log
    assert "Resuming after step 8 of epoch 2" in log
    assert_same_run(tmp_path, uninterrupted)


def test_periodic_checkpoints_do_not_block_training(few_ratings, tmp_path, monkeypatch):
    write_checkpoint = CheckpointStore.write_checkpoint
    save_checkpoint = CheckpointManager.save_checkpoint
    saved, stored, trained = [], [], threading.Event()

    def record_save(manager):
        save_checkpoint(manager)
        saved.append(str(manager._state))
        if saved[-1] == "epoch 2":
            trained.set()

    def write_after_training(store, stem, content):
        assert trained.wait(60)
        stored.append(stem.split("-", 1)[1])
        write_checkpoint(store, stem, content)

    monkeypatch.setattr(CheckpointManager, "save_checkpoint", record_save)
    monkeypatch.setattr(CheckpointStore, "write_checkpoint", write_after_training)
    train_small_model(few_ratings, settings={"recovery.checkpoint_seconds": 0}, out=tmp_path)
    assert saved[0] == "step 1 of epoch 1"
    assert len(stored) == 2 < len(saved)  # the upload in progress, and the latest
    assert stored[1] == "epochs-000002-steps-000000000"


@pytest.mark.parametrize(("corrupt_count", "is_resumed"), [(1, True), (2, False)])
def test_corrupt_checkpoint_falls_back_to_previous(
    corrupt_count, is_resumed, few_ratings, uninterrupted, tmp_path, capsys, caplog
):
    with interrupt_at(epoch=3, step_count=4):
        train_small_model(few_ratings, epochs=3, out=tmp_path)
    older, latest = list_checkpoint_files(tmp_path)
    latest.write_bytes(latest.read_bytes()[:-100])
    if corrupt_count == 2:
        content = bytearray(older.read_bytes())
        content[len(content) // 2] ^= 1
        older.write_bytes(content)
        (tmp_path / "checkpoints/plan.json").write_text('{"ki')
    (tmp_path / f"checkpoints/.{'0' * 32}.part").write_text("left by a killed writer")
    train_small_model(few_ratings, epochs=3, out=tmp_path, quiet=False)
    assert caplog.text.count("is missing or corrupt") == corrupt_count
    assert ("Resuming after" in capsys.readouterr().err) == is_resumed
    assert_same_run(tmp_path, uninterrupted)


def test_sharded_checkpoint_on_object_store_falls_back_and_resumes(
    few_ratings, bucket, tmp_path, monkeypatch, capsys
):
    train_small_model(few_ratings, "deep-mmmf", epochs=3, out=tmp_path)
    for module in ("checkpoint_shards", "checkpoint_manager"):
        monkeypatch.setattr(f"distmc.training.{module}.MAX_SHARD_ROWS", 100)
    options = {"epochs": 3, "out": bucket, "shards": tmp_path / "shards", "quiet": False}
    with interrupt_at(epoch=2, step_count=2):
        train_small_model(few_ratings, "deep-mmmf", **options)
    checkpoints = StorageDirectory(bucket) / "checkpoints"
    (name,) = (n for n in checkpoints.list_names() if "steps-000000003-memory-100." in n)
    checkpoints.remove_file(name)
    train_small_model(few_ratings, "deep-mmmf", **options)
    assert "Resuming after epoch 1\n" in capsys.readouterr().err
    assert read_stored_files(f"{bucket}/model") == read_directory(tmp_path / "model")
    assert not read_stored_files(checkpoints)


def test_resume_allows_changed_recovery_settings(few_ratings, uninterrupted, tmp_path, capsys):
    with interrupt_at(epoch=2):
        train_small_model(few_ratings, epochs=3, out=tmp_path)
    train_small_model(
        few_ratings, settings={"recovery.retries": 9}, epochs=3, out=tmp_path, quiet=False
    )
    assert "Resuming after" in capsys.readouterr().err
    assert read_curves(tmp_path) == read_curves(uninterrupted)


@pytest.mark.parametrize(
    "pattern",
    [
        "subgraphs-*/train/*-00003.*",
        "subgraphs-*/valid/*",
        "ratings-*/train/*",
        "*/graph/by_item/*",
    ],
)
@pytest.mark.parametrize("corruption", ["flipped", "missing"])
def test_corrupt_data_is_regenerated_before_training(
    pattern, corruption, few_ratings, uninterrupted, tmp_path
):
    distmc.prepare(
        few_ratings, config="mccl-paper", out=tmp_path, settings=SMALL["mccl-paper"], quiet=True
    )
    before, file = read_directory(tmp_path / "shards"), next((tmp_path / "shards").glob(pattern))
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.unlink() if corruption == "missing" else file.write_bytes(content)
    if pattern.startswith("subgraphs"):
        with pytest.raises(DistmcError, match=f"{file.name} is missing or corrupt"):
            list(distmc.SubgraphDataset(tmp_path, file.parent.name))
    train_small_model(few_ratings, epochs=3, out=tmp_path)
    assert_same_run(tmp_path, uninterrupted)
    assert read_directory(tmp_path / "shards") == before


def test_sigterm_checkpoints_current_step(ratings, tmp_path):
    ratings.to_parquet(tmp_path / "ratings.parquet")
    options = ["ratings.parquet", "--config=mccl-paper", "--out=run", "--epochs=999"]
    options += to_cli_options(SMALL["mccl-paper"])
    command = [sys.executable, "-m", "distmc", "train", *options]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("epoch 1 "))
        process.terminate()
        last_line = process.stderr.read().splitlines()[-1]
    assert process.returncode == 143
    step, epoch = (int(word) for word in last_line.split() if word.isdigit())
    assert (
        f"epochs-{epoch - 1:06d}-steps-{step:09d}"
        in list_checkpoint_files(tmp_path / "run")[-1].name
    )


def test_deferred_signal_does_not_mask_save_error():
    with pytest.raises(DistmcError), InterruptHandler() as stop, stop.defer_signals():
        signal.raise_signal(signal.SIGTERM)
        raise DistmcError("no space left")


def test_custom_signal_handler_is_called_and_restored():
    events = []
    previous = signal.signal(
        signal.SIGTERM, custom_handler := lambda number, _: events.append(number)
    )
    try:
        with pytest.raises(KeyboardInterrupt), InterruptHandler() as stop, stop.defer_signals():
            signal.raise_signal(signal.SIGTERM)
            events.append(stop.is_requested())
            signal.raise_signal(signal.SIGTERM)
            events.append("the second signal did not raise KeyboardInterrupt")
        assert events == [True, signal.SIGTERM]
        assert signal.getsignal(signal.SIGTERM) is custom_handler
    finally:
        signal.signal(signal.SIGTERM, previous)


@pytest.fixture
def small_disk(tmp_path):
    """Mounts a tmpfs at `tmp_path`, and yields a function that sets its size in KiB."""
    mounted = subprocess.run(["mount", "-t", "tmpfs", "small", tmp_path], capture_output=True)
    if mounted.returncode:
        pytest.skip("mounting a tmpfs requires root")
    yield lambda size: subprocess.run(
        ["mount", "-o", f"remount,size={size}k", tmp_path], check=True
    )
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_full_disk_error_names_path_and_run_resumes(
    few_ratings, uninterrupted, small_disk, tmp_path, capsys
):
    messages = ""
    for size in range(16, 4000, 48):
        small_disk(size)
        try:
            train_small_model(few_ratings, epochs=3, out=tmp_path, quiet=False)
            break
        except DistmcError as error:
            assert str(error).startswith(f"no space left for {tmp_path}")
            messages += str(error)
    assert all(f"/{stage}" in messages for stage in ("ratings-", "subgraphs-", "checkpoints/"))
    log = capsys.readouterr().err
    assert "Resuming from" in log
    assert "Resuming after" in log
    assert_same_run(tmp_path, uninterrupted)


def test_full_temporary_directory_error_names_path(small_disk, tmp_path, monkeypatch):
    small_disk(4)
    monkeypatch.setattr("tempfile.tempdir", os.fspath(tmp_path))
    with pytest.raises(DistmcError, match=f"no space left for {tmp_path}"):
        distmc.inspect("demo")
