import uuid

import pyarrow as pa
import pytest

from distmc.errors import DistmcError
from distmc.io.part_directory import PartDirectory, open_output
from distmc.io.writer import TableFile
from distmc.storage.directory import StorageDirectory

ROWS = pa.record_batch({"user": ["a", "b"]})


@pytest.fixture(params=["local", "memory"])
def uri(request, tmp_path):
    return f"{tmp_path}/out/" if request.param == "local" else f"memory://{uuid.uuid4().hex}/out/"


def start_job(uri, part_count):
    (parts := open_output(uri)).start_job(part_count)
    return parts


def test_only_a_trailing_slash_or_an_existing_directory_selects_parts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "existing").mkdir()
    (tmp_path / "file.csv").touch()
    outputs = map(open_output, ("new/", tmp_path / "existing", "file.csv"))
    assert [*map(type, outputs)] == [PartDirectory, PartDirectory, TableFile]
    for name in ("out.cvs", "new", ""):
        with pytest.raises(DistmcError, match="the name must end in one of"):
            open_output(name)
    with pytest.raises(DistmcError, match="is a file, not a directory"):
        open_output("file.csv/")


def test_new_job_removes_only_the_previous_jobs_files(uri):
    directory, first = StorageDirectory(uri), start_job(uri, 3)
    directory.write_bytes("notes.parquet", b"kept")
    for index in (0, 1, 2, 1):  # with a retry
        first.write_part(index, ROWS)
    first.finish_job()
    parts = [f"part-0000{index}.parquet" for index in range(3)]
    assert directory.list_names() == ["_SUCCESS", "_distmc.json", "notes.parquet", *parts]

    start_job(uri, 2).write_part(1, ROWS)
    for continue_first_job in (lambda: first.write_part(0, ROWS), first.finish_job):
        with pytest.raises(DistmcError, match="another job is writing"):
            continue_first_job()
    assert directory.list_names() == ["_distmc.json", "notes.parquet", parts[1]]
    start_job(uri, 1)  # after an unfinished job
    assert directory.list_names() == ["_distmc.json", "notes.parquet"]


@pytest.mark.parametrize(
    ("name", "has_job"),
    [
        ("part-00000.parquet", False),
        ("_SUCCESS", False),
        ("_distmc.json", False),
        ("part-00001.parquet", True),
    ],
)
def test_files_of_another_program_are_not_replaced(uri, name, has_job):
    if has_job:
        start_job(uri, 1)
    StorageDirectory(uri).write_bytes(name, b"kept")
    with pytest.raises(DistmcError, match=f"{name} was not written by distmc"):
        open_output(uri)
    assert StorageDirectory(uri).read_bytes(name) == b"kept"


def test_suffix_selects_the_format_and_names_sort_beyond_five_digits(tmp_path):
    parts = start_job(f"{tmp_path}/out.csv/", 100_001)
    for index in (99_999, 100_000):
        parts.write_part(index, ROWS)
    files = sorted(tmp_path.glob("out.csv/part-*"))
    assert [file.name for file in files] == ["part-099999.csv", "part-100000.csv"]
    assert files[0].read_text().split() == ['"user"', '"a"', '"b"']
