"""List the data files in a directory or glob."""

import posixpath
import re
from contextlib import suppress
from pathlib import PurePosixPath

from fsspec import AbstractFileSystem

from distmc.errors import DistmcError
from distmc.io import lakes
from distmc.storage.filesystem import call_with_retry, format_uri, get_entry_type

_NON_DATA = r"(?i)(^|/)([._]|~\$|(readme|licen[cs]e|thumbs\.db|desktop\.ini)[^/]*$)|(/|\.md|\.pdf)$"
_RUN = "run"
# Directory types, each with the entries that must all be present.
_MARKERS = [
    (lakes.DELTA, {"_delta_log"}),
    ("Hudi", {".hoodie"}),
    (_RUN, {"config.yaml", "history.jsonl"}),
    (_RUN, {"config.yaml", "checkpoints"}),
    (_RUN, {"comparison.json", "runs"}),
]


def is_data_file(relative_path: str) -> bool:
    """Return False if `relative_path` is a hidden file, lock file, document or distmc shard."""
    return not re.search(rf"{_NON_DATA}|(ratings|subgraphs)-[0-9a-f]{{16}}/", relative_path)


def list_files(fs: AbstractFileSystem, path: str) -> tuple[list[str], str | None]:
    """Return `(data files, None)` for `path`, or `([path], format)` for a lake table."""
    if (path_type := get_entry_type(fs, path)) not in ("directory", None):
        return [path], lakes.ICEBERG if path.endswith(lakes.METADATA_SUFFIX) else None
    if path_type and (format := _detect_directory_type(fs, path)) in (lakes.DELTA, lakes.ICEBERG):
        return [path], format
    root = path if path_type else posixpath.dirname(re.split(r"[*?\[]", path)[0])
    matches, search = {}, fs.find if path_type else fs.glob
    with suppress(FileNotFoundError):
        matches = call_with_retry(fs, path, lambda: search(path, detail=True))
    files = [file for file, info in matches.items() if info["type"] != "directory"]
    if is_data_file(path[len(root) :]):  # otherwise the glob explicitly selects hidden files
        files = [file for file in files if is_data_file(file[len(root) :])]
    # The root may itself be a partition of a lake table.
    table_root = re.sub(r"(/data)?(/[^/]*=[^/]*)*$", "", root)
    parents = {str(parent) for file in files for parent in PurePosixPath(file).parents}
    for directory in sorted(parent for parent in parents if len(parent) >= len(table_root)):
        if (format := _detect_directory_type(fs, directory)) == _RUN and len(directory) > len(root):
            files = [file for file in files if not file.startswith(f"{directory}/")]
        elif format not in (None, _RUN):
            cause = f"{format_uri(fs, directory)} is in {format} format"
            advice = "export it as Parquet" if format == "Hudi" else "pass that directory"
            raise DistmcError(f"{cause}, whose files contain deleted rows; {advice}")
    return sorted(files), None


def _detect_directory_type(fs: AbstractFileSystem, directory: str) -> str | None:
    names = _list_names(fs, directory)
    metadata = _list_names(fs, f"{directory}/metadata") if "metadata" in names else ()
    if any(name.endswith(lakes.METADATA_SUFFIX) for name in metadata):
        return lakes.ICEBERG
    return next((name for name, markers in _MARKERS if markers <= names), None)


def _list_names(fs: AbstractFileSystem, path: str) -> set[str]:
    with suppress(FileNotFoundError, DistmcError):  # a parent directory may be unreadable
        entries = call_with_retry(fs, path, lambda: fs.ls(path, detail=False))
        return {PurePosixPath(entry).name for entry in entries}
    return set()
