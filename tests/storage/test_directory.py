import pickle

import pytest

from distmc.errors import DistmcError
from distmc.storage import filesystem
from distmc.storage.directory import StorageDirectory


@pytest.fixture(params=["local", "memory"])
def directory(request, tmp_path):
    uri = tmp_path if request.param == "local" else f"memory://{tmp_path.name}"
    return StorageDirectory(uri) / "sub"


def test_failed_write_keeps_old_file_and_removes_temporary_file(directory):
    directory.write_bytes("file", b"old")
    with pytest.raises(RuntimeError), directory.write_atomically("file") as path:
        path.write_bytes(b"partial")
        raise RuntimeError
    assert (directory.list_names(), directory.read_bytes("file")) == (["file"], b"old")


def test_read_manifest_checks_artifact_type_and_version(directory):
    assert directory.read_manifest("model") is None
    directory.write_manifest("model", {"size": 3})
    assert pickle.loads(pickle.dumps(directory)).read_manifest("model") == {"size": 3}
    assert directory.read_manifest("other") is None
    directory.write_manifest("model", {"format": 99})
    with pytest.raises(DistmcError, match="format version 99"):
        directory.read_manifest("model")


def test_unknown_protocol_is_named_in_error():
    with pytest.raises(DistmcError, match="nowhere"):
        StorageDirectory("nowhere://bucket")


def test_only_unlocked_temporary_files_are_removed(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / f"sub/.{'0' * 32}.part").touch()
    with (StorageDirectory(tmp_path) / "sub").write_atomically("file") as temporary:
        temporary.write_text("kept")
        StorageDirectory(tmp_path).remove_temporary_files("**/")
    assert [path.read_text() for path in tmp_path.glob("sub/*")] == ["kept"]


def test_pickled_directory_preserves_retry_timeout():
    (directory := StorageDirectory("memory://anywhere")).has_entry("file")
    pickled = pickle.dumps(directory)
    filesystem.reachable_types.clear()
    assert type(pickle.loads(pickled).fs) in filesystem.reachable_types
