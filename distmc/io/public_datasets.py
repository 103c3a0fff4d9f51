"""Download and cache public datasets by name."""

import gzip
import os
import posixpath
import zipfile
import zlib
from functools import partial
from pathlib import Path
from typing import NamedTuple

import filelock
import platformdirs

from distmc.errors import ResourceError
from distmc.storage.filesystem import call_with_retry, open_filesystem, wrap_write_errors

_GROUPLENS = "https://files.grouplens.org/datasets/movielens"
_AMAZON_2014 = "https://snap.stanford.edu/data/amazon/productGraph/categoryFiles"
_AMAZON_2018 = "https://mcauleylab.ucsd.edu/public_datasets/data/amazon_v2"


class PublicDataset(NamedTuple):
    """The download URL of a dataset's archive, and the ratings file within it."""

    url: str
    member: str | None = None  # zip member that contains the ratings


DATASETS = {
    "movielens-100k": PublicDataset(f"{_GROUPLENS}/ml-100k.zip", "ml-100k/u.data"),
    "movielens-1m": PublicDataset(f"{_GROUPLENS}/ml-1m.zip", "ml-1m/ratings.dat"),
    "movielens-25m": PublicDataset(f"{_GROUPLENS}/ml-25m.zip", "ml-25m/ratings.csv"),
    "amazon-office": PublicDataset(f"{_AMAZON_2014}/reviews_Office_Products_5.json.gz"),
    "amazon-tools": PublicDataset(f"{_AMAZON_2014}/reviews_Tools_and_Home_Improvement_5.json.gz"),
    "amazon-movies": PublicDataset(f"{_AMAZON_2014}/reviews_Movies_and_TV_5.json.gz"),
    "amazon-music": PublicDataset(
        f"{_AMAZON_2018}/categoryFilesSmall/Musical_Instruments_5.json.gz"
    ),
    "amazon-prime-pantry": PublicDataset(f"{_AMAZON_2018}/categoryFiles/Prime_Pantry.json.gz"),
}


def fetch_dataset(name: str) -> Path:
    """Return the path of the cached archive of dataset `name`, downloading it if missing."""
    url, file = DATASETS[name].url, posixpath.basename(DATASETS[name].url)
    if mirror := os.environ.get("DISTMC_MIRROR"):
        url = f"{mirror.rstrip('/')}/{file}"
    directory = Path(os.environ.get("DISTMC_DATA") or platformdirs.user_cache_dir("distmc"))
    if (path := directory / file).exists():
        return path
    with wrap_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(directory / f"{file}.lock"):
            if not path.exists():
                _download_archive(url, path)
    return path


def _download_archive(url: str, path: Path) -> None:
    fs, remote = open_filesystem(url)
    temporary = path.with_suffix(".partial")
    advice = f"or download it manually to {path}"
    try:
        call_with_retry(fs, remote, partial(fs.get_file, remote, str(temporary)))
        if not _is_valid_archive(temporary, path.suffix):
            raise ResourceError(f"{url} returned an invalid archive; retry, {advice}")
        temporary.replace(path)
    except FileNotFoundError:
        raise ResourceError(f"{url} was not found; set DISTMC_MIRROR, {advice}") from None
    finally:
        temporary.unlink(missing_ok=True)


def _is_valid_archive(path: Path, suffix: str) -> bool:
    """Return whether the checksums of the zip or gzip file at `path` are valid."""
    try:
        if suffix == ".zip":
            with zipfile.ZipFile(path) as archive:
                return archive.testzip() is None
        with gzip.open(path) as content:
            return content.seek(0, os.SEEK_END) > 0
    except (EOFError, gzip.BadGzipFile, zipfile.BadZipFile, zlib.error):
        return False
