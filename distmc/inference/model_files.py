"""The files of a saved model, which are published atomically by writing the manifest.

Each file name contains the file's checksum, so the files of a new model coexist with those of the
model it replaces, and the manifest always lists a complete model.
"""

from contextlib import suppress
from typing import Any, NamedTuple

import pyarrow as pa

from distmc.errors import DistmcError
from distmc.graph import store
from distmc.graph.csr import Graph
from distmc.storage.directory import MANIFEST, ChecksummedFile, StorageDirectory

ARTIFACT_TYPE = "distmc-model"
FORMAT_VERSION = 6
WEIGHTS = "weights"
SUFFIXES = ("safetensors", "arrow")


class ModelFile(NamedTuple):
    """A manifest entry: a file's relative path and CRC-32 checksum."""

    name: str  # relative to the model's directory
    checksum: str


ModelFiles = dict[str, ModelFile]  # by role


def read_manifest(directory: StorageDirectory) -> tuple[dict[str, Any], ModelFiles] | None:
    """Return the manifest's fields and its files by role, or None if no model is published."""
    if (fields := directory.read_manifest(ARTIFACT_TYPE, versions=(5, FORMAT_VERSION))) is None:
        names = directory.list_names()
        if MANIFEST in names and any(n.startswith(WEIGHTS) and n.endswith(SUFFIXES) for n in names):
            raise directory.create_corruption_error(MANIFEST)
        return None
    if "checksums" in fields:
        return fields, _list_format_5_files(directory, fields["checksums"])
    files = (ChecksummedFile(*entry) for entry in fields["files"])
    return fields, {file.stem: ModelFile(file.name, file.checksum) for file in files}


def publish_model(
    directory: StorageDirectory, fields: dict[str, Any], weights: bytes, tables: dict[str, pa.Table]
) -> None:
    """Replace the model in `directory` atomically, and then remove the files of the old one."""
    files = [directory.write_checksummed_file(WEIGHTS, "safetensors", weights)]
    files += [directory.write_checksummed_table(stem, table) for stem, table in tables.items()]
    replaced = set()
    with suppress(DistmcError):  # if the manifest is corrupt, no files are removed
        if previous := read_manifest(directory):
            replaced = {file.name for file in previous[1].values()} - {file.name for file in files}
    directory.write_manifest(ARTIFACT_TYPE, fields | {"files": files}, version=FORMAT_VERSION)
    # Remove only entries of the directory, because a manifest could list any path.
    for name in replaced.intersection(directory.list_names()):
        directory.remove_file(name)
    if replaced >= {f"graph/{stem}.arrow" for stem in Graph._fields}:  # format 5
        for name in (*(f"{stem}.arrow" for stem in Graph._fields), MANIFEST):
            (directory / "graph").remove_file(name)
        (directory / "graph").remove_if_empty()


def update_manifest(directory: StorageDirectory, changes: dict[str, Any]) -> None:
    """Apply `changes` to the manifest fields of a published model, without rewriting its files."""
    if (manifest := read_manifest(directory)) is None:
        raise directory.create_corruption_error(MANIFEST)
    directory.write_manifest(ARTIFACT_TYPE, manifest[0] | changes, version=FORMAT_VERSION)


def _list_format_5_files(directory: StorageDirectory, checksums: dict[str, str]) -> ModelFiles:
    """List the files of format 5, which has fixed file names and a separate graph manifest."""
    if (manifest := (directory / "graph").read_manifest(store.ARTIFACT_TYPE)) is None:
        raise (directory / "graph").create_corruption_error(MANIFEST)
    files = {name.partition(".")[0]: ModelFile(name, crc) for name, crc in checksums.items()}
    return files | {
        stem: ModelFile(f"graph/{stem}.arrow", crc) for stem, crc in manifest["checksums"].items()
    }
