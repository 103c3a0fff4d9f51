import zlib

import numpy as np
import psutil

from distmc.storage import mmap


def test_checksum_releases_pages_and_mapping_stays_readable(tmp_path, monkeypatch):
    monkeypatch.setattr(mmap, "CHUNK_BYTES", 1 << 20)
    (path := tmp_path / "file").write_bytes(expected := np.random.default_rng(0).bytes(5_000_001))

    def get_resident_bytes():
        return sum(m.rss for m in psutil.Process().memory_maps() if m.path == str(path))

    content = mmap.map_file(path)
    assert mmap.compute_checksum(content) == f"{zlib.crc32(expected):08x}"
    assert get_resident_bytes() == 0
    assert content.to_pybytes() == expected
    assert get_resident_bytes() >= len(expected)


def test_small_mappings_keep_no_file_descriptors(tmp_path):
    (path := tmp_path / "file").write_bytes(b"ratings")
    buffers = [mmap.map_file(path) for _ in range(50)]
    assert buffers[-1].to_pybytes() == b"ratings"
    assert str(path) not in [file.path for file in psutil.Process().open_files()]
