"""Lease acquisition and expiry for concurrent runs, against a local S3 server."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from distmc.config import load_config
from distmc.pipeline.run_directory import RunDirectory
from distmc.storage.directory import StorageDirectory
from distmc.storage.lease import LEASE_PREFIX, Lease, LeaseError
from tests.store import read_stored_files
from tests.support import interrupt_at, train_small_model


@pytest.fixture(autouse=True)
def short_timeouts(monkeypatch):
    monkeypatch.setattr("distmc.storage.lease.RENEWAL_SECONDS", 0.1)
    monkeypatch.setattr("distmc.storage.lease.TIMEOUT_SECONDS", 3)


def test_exactly_one_of_several_conditional_writes_succeeds(bucket):
    directory, contents = StorageDirectory(bucket), [bytes([index]) for index in range(8)]
    with ThreadPoolExecutor(8) as pool:
        created = list(pool.map(lambda content: directory.create_file("file", content), contents))
    assert created == [content == directory.read_bytes("file") for content in contents]
    assert directory.create_file("file", directory.read_bytes("file"))  # an idempotent retry


def test_concurrent_run_is_rejected_and_removes_no_checkpoint(ratings, bucket):
    with interrupt_at(epoch=2):
        train_small_model(ratings, "deep-mmmf-paper", out=bucket)
    checkpoints = read_stored_files(f"{bucket}/checkpoints")
    with (
        Lease(StorageDirectory(bucket) / "checkpoints", "held"),
        pytest.raises(LeaseError, match="another run is training"),
        RunDirectory(bucket, overwrite=True).open_run(load_config("bpmf"), "key"),
    ):
        pass
    assert any(name.endswith(".safetensors") for name in checkpoints)
    assert read_stored_files(f"{bucket}/checkpoints") == checkpoints


def test_unrenewed_lease_expires(bucket):
    (directory := StorageDirectory(bucket)).write_bytes(f"{LEASE_PREFIX}4", b"never renewed")
    with Lease(directory, "held") as lease:
        assert directory.list_names() == [f"{LEASE_PREFIX}5"]
        lease.require_ownership()
        directory.write_bytes(f"{LEASE_PREFIX}6", b"taken during an outage")
        with pytest.raises(LeaseError):
            lease.require_ownership()
    assert directory.list_names() == [f"{LEASE_PREFIX}6"]
