"""An output directory of numbered part files, which separate processes write.

`_distmc.json` is written first. It names the parts, so a later job can remove them without
touching other files. `_SUCCESS` is written last. Dataset readers skip both, by their underscore.
"""

import uuid
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import PurePath

import pyarrow as pa

from distmc.errors import DistmcError
from distmc.io.writer import SUFFIXES, TableFile
from distmc.runtime.executor import map_parallel
from distmc.storage.directory import StorageDirectory
from distmc.storage.filesystem import Location, get_entry_type

ARTIFACT_TYPE, JOB_FILE, SUCCESS_FILE = "distmc-parts", "_distmc.json", "_SUCCESS"
PART_PREFIX, MIN_DIGIT_COUNT = "part-", 5
FORMAT_VERSION = 1


def open_output(uri: Location) -> "TableFile | PartDirectory":
    """Return a directory if `uri` ends in a slash or is an existing directory, or else a file."""
    if str(uri).endswith("/"):
        return PartDirectory(uri)
    target = StorageDirectory(uri)
    # Writing an object does not require the permission to list or read its name.
    is_object = not target.is_local and PurePath(target.path).suffix.lower() in SUFFIXES
    is_directory = uri and not is_object and get_entry_type(target.fs, target.path) == "directory"
    return PartDirectory(uri) if is_directory else TableFile(uri)


@dataclass(frozen=True)
class _PartJob:
    """The content of JOB_FILE."""

    job_id: str
    suffix: str
    part_count: int

    def get_name(self, index: int) -> str:
        digit_count = max(MIN_DIGIT_COUNT, len(str(self.part_count - 1)))
        return f"{PART_PREFIX}{index:0{digit_count}}{self.suffix}"


class PartDirectory:
    """A directory of Parquet parts, or of the format that its own suffix selects.

    The constructor raises `DistmcError` if `uri` is a file, or has parts from another program.
    """

    def __init__(self, uri: Location) -> None:
        self.directory = directory = StorageDirectory(uri)
        suffix = PurePath(directory.path).suffix.lower()
        self._job = _PartJob(uuid.uuid4().hex, suffix if suffix in SUFFIXES else ".parquet", 0)
        if directory.is_local and get_entry_type(directory.fs, directory.path) == "file":
            raise DistmcError(f"--out {uri}: {directory} is a file, not a directory")
        self._list_previous_files()

    def require_distinct_inputs(self, input_uris: Iterable[Location]) -> None:
        """Raise `DistmcError` if one of `input_uris` is a part that this job would remove."""
        previous = set(self._list_previous_files())
        for uri in input_uris:
            if (name := PurePath(uri).name) in previous:
                TableFile(self.directory / name).require_distinct_inputs([uri])

    def create_job_file(self) -> None:
        """Write JOB_FILE unless it exists, so that other nodes can check that they see it."""
        if not self.directory.has_entry(JOB_FILE):
            self._write_job()

    def start_job(self, part_count: int) -> None:
        """Remove the previous job's output, and record the names of `part_count` new parts."""
        names = self._list_previous_files()
        self.directory.remove_file(SUCCESS_FILE)
        list(map_parallel(self.directory.remove_file, names))
        self.directory.remove_temporary_files()
        self._job = replace(self._job, part_count=part_count)
        self._write_job()

    def write_part(self, index: int, rows: pa.RecordBatch) -> None:
        """Write part `index` atomically. A retry replaces it with the same rows."""
        self._require_ownership()
        file = TableFile(self.directory / self._job.get_name(index))
        file.write_batches(rows.schema, [rows], len(rows))

    def finish_job(self) -> None:
        self._require_ownership()
        self.directory.write_bytes(SUCCESS_FILE, b"")

    def _require_ownership(self) -> None:
        if self._read_job() != self._job:
            raise DistmcError(
                f"--out {self.directory}: {JOB_FILE} is not this job's; another job is writing to "
                "the directory, or a node of the cluster cannot access it"
            )

    def _list_previous_files(self) -> list[str]:
        """Return the previous job's parts and marker; raise `DistmcError` if there are others."""
        owned = set()
        if job := self._read_job():
            owned = {JOB_FILE, SUCCESS_FILE, *map(job.get_name, range(job.part_count))}
        names = self.directory.list_names()
        reserved = {n for n in names if n in (JOB_FILE, SUCCESS_FILE) or n.startswith(PART_PREFIX)}
        if foreign := reserved - owned:
            raise DistmcError(
                f"--out {self.directory}: {min(foreign)} was not written by distmc; move it, or "
                "choose another directory"
            )
        return sorted(reserved - {JOB_FILE})

    def _read_job(self) -> _PartJob | None:
        fields = self.directory.read_manifest(ARTIFACT_TYPE, JOB_FILE, versions=(FORMAT_VERSION,))
        return _PartJob(**fields) if fields else None

    def _write_job(self) -> None:
        self.directory.write_manifest(ARTIFACT_TYPE, asdict(self._job), JOB_FILE, FORMAT_VERSION)
