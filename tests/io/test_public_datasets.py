import gzip
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

import distmc
from tests.io.reading import read_rows, save_file
from tests.io.test_formats import FILES, ROWS, build_zip


@pytest.fixture
def mirror_directory(tmp_path, monkeypatch):
    """Serve a temporary directory as `DISTMC_MIRROR` on localhost, and yield its path."""
    (directory := tmp_path / "served").mkdir()
    handler = partial(SimpleHTTPRequestHandler, directory=directory)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("DISTMC_MIRROR", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("DISTMC_DATA", str(tmp_path / "cache"))
        monkeypatch.chdir(tmp_path)
        yield directory
        server.shutdown()


def test_public_dataset_is_downloaded_once(mirror_directory):
    members = {"ml-1m/ratings.dat": FILES["colons.dat"], "ml-1m/other.dat": "1::2::3"}
    files = [
        save_file(mirror_directory, build_zip(**members), "ml-1m.zip"),
        save_file(
            mirror_directory, gzip.compress(FILES["lines.jsonl"].encode()), "Prime_Pantry.json.gz"
        ),
    ]
    for _ in range(2):
        assert read_rows("movielens-1m") == read_rows("amazon-prime-pantry") == ROWS
        for file in files:
            file.unlink(missing_ok=True)


def test_invalid_download_is_not_cached(mirror_directory):
    with pytest.raises(distmc.DistmcError, match=r"ml-100k\.zip was not found"):
        read_rows("movielens-100k")
    valid_archive = build_zip(**{"ml-100k/u.data": FILES["u.data"]})
    for content in (b"<html>Busy</html>", valid_archive[:-20]):
        save_file(mirror_directory, content, "ml-100k.zip")
        with pytest.raises(distmc.DistmcError, match="returned an invalid archive"):
            read_rows("movielens-100k")
    save_file(mirror_directory, valid_archive, "ml-100k.zip")
    assert read_rows("movielens-100k") == ROWS


def test_local_file_takes_precedence_over_dataset_name(mirror_directory):
    save_file(mirror_directory.parent, FILES["plain.csv"], "amazon-office")
    assert read_rows("amazon-office") == ROWS
