"""Memory-mapped files whose resident pages can be released after they are read."""

import io
import mmap
import zlib
from pathlib import Path
from threading import Lock
from typing import Any
from weakref import WeakSet

import pyarrow as pa

CHUNK_BYTES = 64 << 20  # bytes read between calls to `release_pages`

_mappings: WeakSet[mmap.mmap] = WeakSet()
_mappings_lock = Lock()


def map_file(path: Path) -> pa.Buffer:
    """Map `path` read-only. `release_pages` affects only files larger than `CHUNK_BYTES`."""
    if path.stat().st_size <= CHUNK_BYTES:
        with pa.memory_map(str(path)) as source:
            return source.read_buffer()
    # Unlike Arrow's mapping, `mmap.mmap` supports `madvise`, but it keeps a file descriptor open.
    with path.open("rb") as file:
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    with _mappings_lock:
        _mappings.add(content)
    return pa.py_buffer(content)


def release_pages() -> None:
    """Drop all large mappings from the resident set. Their pages stay in the OS page cache."""
    with _mappings_lock:
        for content in _mappings:
            content.madvise(mmap.MADV_DONTNEED)


class PageReleasingFile(io.FileIO):
    """An output file that copies a large mapped buffer without keeping it resident."""

    def write(self, content: Any) -> int:
        view = remaining = memoryview(content)
        while remaining:
            remaining = remaining[super().write(remaining[:CHUNK_BYTES]) :]
            if len(view) > CHUNK_BYTES:
                release_pages()
        return len(view)


def compute_checksum(content: bytes | memoryview | pa.Buffer) -> str:
    """Return the CRC-32 of `content` as 8 hex digits."""
    checksum, view = 0, memoryview(content)
    for start in range(0, len(view), CHUNK_BYTES):
        checksum = zlib.crc32(view[start : start + CHUNK_BYTES], checksum)
        if start and isinstance(content, pa.Buffer):
            release_pages()
    return f"{checksum:08x}"
