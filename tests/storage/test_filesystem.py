"""Single-process training against a local S3 server with injected faults."""

import json
import sys

import psutil
import pytest

import distmc
from distmc import DistmcError
from distmc.errors import redact_secrets
from distmc.storage import filesystem
from distmc.storage.directory import StorageDirectory
from tests.store import SECRET, read_stored_files, remove_leases
from tests.support import (
    SMALL,
    read_curves,
    read_directory,
    run_cli,
    to_cli_options,
    train_small_model,
)

EPOCHS = 4


@pytest.fixture(scope="module")
def reference_run(ratings, tmp_path_factory):
    ratings.to_csv(file := tmp_path_factory.mktemp("source") / "ratings.csv", index=False)
    train_small_model(file, epochs=EPOCHS, out=(run := tmp_path_factory.mktemp("reference_run")))
    return run


@pytest.fixture
def source(ratings, bucket):
    StorageDirectory(bucket).write_bytes("ratings.csv", ratings.to_csv(index=False).encode())
    return f"{bucket}/ratings.csv"


def assert_same_run(run, reference_run):
    assert read_curves(run) == read_curves(reference_run)
    assert read_stored_files(f"{run}/model") == read_directory(reference_run / "model")
    assert not read_stored_files(f"{run}/checkpoints")


def test_training_tolerates_ten_percent_request_failures(source, bucket, s3, reference_run):
    s3.fail_every = 10
    train_small_model(source, epochs=EPOCHS, out=f"{bucket}/run")
    s3.fail_every = 0
    assert s3.failure_count > 15
    assert_same_run(f"{bucket}/run", reference_run)


def test_training_tolerates_ten_second_outage(source, bucket, s3, reference_run):
    s3.add_trigger(r"PUT .*\.safetensors", lambda: s3.start_outage(10))
    train_small_model(source, epochs=EPOCHS, out=f"{bucket}/run")
    assert s3.failure_count
    assert_same_run(f"{bucket}/run", reference_run)


def test_outage_is_not_reported_as_missing_file(source, s3, monkeypatch, caplog):
    fs, path = filesystem.open_filesystem(source)
    # Disable the client's retries, which would absorb a short outage before distmc sees it.
    fs = type(fs)(config_kwargs={"retries": {"max_attempts": 0}}, skip_instance_cache=True)
    fs.retries = 1
    s3.fail_every = 2
    assert [filesystem.get_entry_type(fs, path) for _ in range(4)] == ["file"] * 4
    assert "retrying" in caplog.text
    s3.start_outage(60)
    monkeypatch.setattr(filesystem, "RETRY_TIMEOUT_SECONDS", 0.5)
    with pytest.raises(DistmcError, match=f"cannot use {source}"):
        filesystem.get_entry_type(fs, path)


def test_training_resumes_after_sigkill_during_any_write(source, bucket, s3, reference_run):
    run, small = f"{bucket}/run", to_cli_options(SMALL["mccl-paper"])
    options = ["--config=mccl-paper", "--device=cpu", f"--epochs={EPOCHS}", f"--out={run}", *small]
    for trigger in (
        {"pattern": r"PUT .*shard-\d+", "skip": 30, "midway": True},
        {"pattern": r"PUT .*checkpoints/.*safetensors"},  # just after the first checkpoint
        {"pattern": r"PUT .*checkpoints/.*safetensors", "midway": True},
        {"pattern": r"PUT .*model/items", "midway": True},
    ):
        remove_leases(run)  # only the last command waits for a lease to expire
        driver = psutil.Popen([sys.executable, "-m", "distmc", "train", source, *options])
        s3.add_trigger(action=driver.kill, **trigger)
        assert driver.wait() == -9
    result = run_cli("train", source, *options)
    assert result.returncode == 0, result.stderr
    assert "Training" not in result.stderr
    shard_count = sum("-shard-" in name for name in read_stored_files(f"{run}/shards"))
    # Only the uploads that were in flight are repeated.
    assert shard_count < s3.count_requests(r"PUT .*shard-\d+") < shard_count + 5
    assert s3.count_requests(r"PUT .*epochs-000001-steps-0+\.") <= 1
    assert_same_run(run, reference_run)


def test_corrupt_remote_file_is_rebuilt_despite_valid_cached_copy(source, bucket):
    directory = StorageDirectory(distmc.prepare(source, config="bpmf", out=bucket, quiet=True))
    (name,) = (directory := directory / "train").list_names()
    original = directory.read_bytes(name)
    directory.write_bytes(name, original[:-1])
    distmc.prepare(source, config="bpmf", out=bucket, quiet=True)
    assert directory.read_bytes(name) == original


def test_credentials_in_url_are_rejected_and_redacted():
    with pytest.raises(DistmcError, match=r"^cannot open s3://\*\*\*@bucket/r.csv: set"):
        distmc.inspect("s3://key:top/secret@bucket/r.csv")


def test_invalid_credentials_fail_without_retry(source, s3, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    s3.reset()
    result = run_cli("inspect", source)
    assert result.returncode == 2
    assert len(s3.requests) == len(set(s3.requests)) == 2  # s3fs lists after a denied HEAD
    assert result.stderr.startswith(f"error: access to {source} was denied")


def test_doctor_reports_writability_and_leaves_no_files(bucket, tmp_path):
    (tmp_path / "file").touch()
    uris = [bucket, tmp_path / "new/run", tmp_path / "file/run"]
    result = run_cli("doctor", *uris, "--json")
    report = json.loads(result.stdout)
    assert [status == "can be written" for status in report["storage"].values()] == [1, 1, 0]
    assert (result.returncode, len(report["faults"])) == (2, 1)
    assert report["versions"]["torch"].startswith("2.")
    assert SECRET not in result.stdout + result.stderr
    assert (read_stored_files(bucket), [*tmp_path.iterdir()]) == ({}, [tmp_path / "file"])


def test_presigned_url_is_read_without_leaking_signature(source, tmp_path):
    url = StorageDirectory(source).fs.sign(source)
    options = ["--epochs=1", "--config=bpmf", "--set=model.sweeps=2"]
    result = run_cli("train", url, *options, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    signature = url.partition("Signature=")[2][:12]
    outputs = [result.stdout, result.stderr, *map(str, read_directory(tmp_path).items())]
    assert not [text for text in outputs if signature in text]
    with pytest.raises(DistmcError) as error:
        distmc.inspect(url.replace("ratings.csv", "other.csv"))
    assert signature not in str(error.value)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("no file sftp://me:p@ss@host/a.csv: gone", "no file sftp://***@host/a.csv: gone"),
        ("'https://h/a.csv?k=1&sig=a:b' x", "'https://h/a.csv?***' x"),
        ("https://h/a?sig=a: row 3", "https://h/a?***: row 3"),
        ("s3://b/part-?.csv abfs://box@account/x", "s3://b/part-?.csv abfs://box@account/x"),
        ("http://h:80/a@b.csv", "http://h:80/a@b.csv"),
        ("s3://b/day-?/part=1/x.csv", "s3://b/day-?/part=1/x.csv"),
    ],
)
def test_secrets_in_urls_are_redacted(text, expected):
    assert redact_secrets(text) == expected
