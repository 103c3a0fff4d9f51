import pytest

from distmc.storage.node_cache import FileCache


@pytest.mark.timeout(20)
def test_generating_a_file_can_download_one_with_the_same_hash(tmp_path):
    cache = FileCache(tmp_path, 1 << 20)

    def write_file(path):
        path.write_bytes(cache.map_bytes("key", lambda target: target.write_bytes(b"rows"), bool))

    assert cache.map_generated_file("key", write_file).to_pybytes().startswith(b"rows")
