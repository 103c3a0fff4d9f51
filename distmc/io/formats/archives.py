"""Extract compressed files and archives to disk, so that DuckDB can read them in parallel."""

import bz2
import gzip
import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from distmc.errors import DistmcError
from distmc.io import limits
from distmc.io.formats.table import create_temp_path
from distmc.io.listing import is_data_file
from distmc.io.sources import File
from distmc.storage.filesystem import wrap_write_errors

BLOCK_BYTES = 1 << 20
_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"\x28\xb5\x2f\xfd|[P-_]\*M\x18": lambda packed: pa.CompressedInputStream(packed, "zstd"),
    rb"BZh\d1AY&SY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
}
_ZIP, _TAR = rb"PK(\x03\x04|\x05\x06)", rb"(?s).{257}ustar[\0 ]"
_WORKBOOK_MEMBERS = {"xl/workbook.xml", "xl/workbook.bin"}
_READ_ERRORS = (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError)

Members = Iterator[tuple[str, Any]]  # (member name, stream) pairs


def extract_archive(outer: File, temp_dir: Path) -> list[File]:
    """Extract `outer` recursively; return `[outer]` if it is uncompressed or a workbook."""
    unpacked_size = member_count = 0

    def check_limit(value: int, limit: int, description: str) -> None:
        if value > limit:
            raise DistmcError(f"{outer.name} exceeds the limit of {description}; extract it first")

    def extract_member(content: IO[bytes], get_packed_size: Callable[[], int]) -> Path:
        nonlocal unpacked_size, member_count
        member_count, ratio = member_count + 1, limits.UNPACKED_RATIO
        check_limit(member_count, limits.ARCHIVE_MEMBERS, f"{limits.ARCHIVE_MEMBERS:,} files")
        with (path := create_temp_path(temp_dir)).open("wb") as output:
            while block := content.read(BLOCK_BYTES):
                unpacked_size += len(block)
                max_size = limits.UNPACKED_ALLOWANCE + ratio * get_packed_size()
                check_limit(unpacked_size, max_size, f"{ratio} times its compressed size")
                with wrap_write_errors(temp_dir):
                    output.write(block)
        return path

    def expand_file(file: File, depth: int) -> list[File]:
        with file.path.open("rb") as packed:
            if (members := _open_members(file, packed)) is None:
                return [file]
            check_limit(depth, limits.ARCHIVE_DEPTH, f"{limits.ARCHIVE_DEPTH} nested archives")
            get_size = packed.tell if file is outer else lambda: outer.path.stat().st_size
            inner = sorted((name, extract_member(stream, get_size)) for name, stream in members)
        if not inner:
            raise DistmcError(f"{file.name} contains no {file.member or 'files'}")
        return [leaf for name, path in inner for leaf in expand_file(File(name, path), depth + 1)]

    try:
        return expand_file(outer, 1)
    except (*_READ_ERRORS, NotImplementedError) as error:
        cause = error if getattr(error, "errno", None) else f"truncated or corrupt ({error})"
        raise DistmcError(f"cannot read {outer.name}: {cause}") from None


def read_header_bytes(path: Path) -> bytes:
    """Return the first 4 KiB of `path`, for format detection."""
    with path.open("rb") as content:
        return content.read(4096)


def is_compressed(head: bytes) -> bool:
    return any(re.match(magic, head) for magic in (*_DECOMPRESSORS, _ZIP))


def _open_members(file: File, packed: IO[bytes]) -> Members | None:
    head = read_header_bytes(file.path)
    for magic, decompress in _DECOMPRESSORS.items():
        if re.match(magic, head):
            return iter([(file.name, decompress(packed))])
    if re.match(_ZIP, head) and not _WORKBOOK_MEMBERS & {*zipfile.ZipFile(packed).namelist()}:
        return _iterate_zip(file, zipfile.ZipFile(packed))
    return _iterate_tar(file, packed) if re.match(_TAR, head) else None


def _is_data_member(name: str) -> bool:
    if re.search(r"(^|/)(_delta_log|\.hoodie)/|\.metadata\.json$", name):
        raise DistmcError(f"{name} is part of a lake table; extract the archive first")
    return is_data_file(name)


def _iterate_tar(file: File, packed: IO[bytes]) -> Members:
    with tarfile.open(fileobj=packed) as tar:
        for entry in tar:
            if entry.isfile() and _is_data_member(entry.name.removeprefix("./")):
                yield f"{file.name}/{entry.name}", tar.extractfile(entry)
        packed.seek(tar.offset)
        if packed.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise EOFError("missing tar end-of-archive block")


def _iterate_zip(file: File, archive: zipfile.ZipFile) -> Members:
    for entry in archive.infolist():
        if _is_data_member(entry.filename) and file.member in (None, entry.filename):
            if entry.flag_bits & 1:
                raise DistmcError(f"{file.name} is password-protected; extract it first")
            yield f"{file.name}/{entry.filename}", archive.open(entry)
