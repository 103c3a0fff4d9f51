import pytest

from distmc.io.formats.text import BLOCK_BYTES, TextFile


@pytest.mark.parametrize("start", range(BLOCK_BYTES - 4, BLOCK_BYTES + 1))
def test_substring_is_found_across_block_boundary(start, tmp_path):
    (path := tmp_path / "ratings.csv").write_bytes(b"x" * start + b',  "x')
    assert TextFile(path, "utf-8").find_substrings({b',  "', b',   "'}) == {b',  "'}
