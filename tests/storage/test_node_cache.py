import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from distmc.errors import DistmcError
from distmc.storage.node_cache import FileCache


@pytest.fixture
def fetch_file(tmp_path):
    """A function that memory-maps `letter` * 1000 through a cache that fits five such files."""
    cache = FileCache(tmp_path / "cache", max_bytes=5500)

    def fetch_file(letter, source=None):
        expected = letter.encode() * 1000

        def download_file(path):
            fetch_file.downloads += letter
            time.sleep(0.01)
            path.write_bytes(source or expected)

        return cache.map_bytes(
            letter, download_file, lambda buffer: buffer.to_pybytes() == expected
        )

    fetch_file.downloads = ""
    return fetch_file


def test_concurrent_requests_share_one_download(fetch_file):
    with ThreadPoolExecutor(8) as pool:
        assert {buffer.to_pybytes() for buffer in pool.map(fetch_file, "a" * 8)} == {b"a" * 1000}
    assert fetch_file.downloads == "a"


def test_lru_eviction_keeps_existing_mappings_valid(fetch_file, tmp_path):
    evicted = fetch_file("b")
    for letter in "acadaeafagab":
        fetch_file(letter)
    assert fetch_file.downloads == "bacdefgb"
    assert sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()) == 5000
    assert evicted.to_pybytes() == b"b" * 1000


def test_corrupt_copy_is_replaced_and_corrupt_download_is_not_cached(fetch_file, tmp_path):
    assert fetch_file("a", source=b"wrong") is None
    fetch_file("a")
    (copy,) = tmp_path.glob("cache/files/*")
    copy.write_bytes(b"")
    assert fetch_file("a").to_pybytes() == b"a" * 1000
    assert fetch_file.downloads == "aaa"


def test_cache_directory_is_restricted_to_its_owner(fetch_file, tmp_path, monkeypatch):
    fetch_file("a")
    assert (tmp_path / "cache").stat().st_mode & 0o077 == 0
    other_uid = os.getuid() + 1
    monkeypatch.setattr(os, "getuid", lambda: other_uid)
    with pytest.raises(DistmcError, match="belongs to another user"):
        fetch_file("a")
