"""Transcode text files to UTF-8, the only encoding that DuckDB reads quickly."""

import codecs
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self, TextIO

import chardet

from distmc.errors import DistmcError
from distmc.io import limits
from distmc.io.formats.table import create_temp_path

UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le")
# cp1250 is omitted: tables contain few words, so chardet often misdetects cp1252 as cp1250.
CODE_PAGES = (*(f"cp{page}" for page in range(1251, 1257)), "cp932", "cp949", "gb18030", "big5")
BLOCK_BYTES = 1 << 18


@dataclass(frozen=True)
class TextFile:
    """A text file in UTF-8, which may be a transcoded copy of the input."""

    path: Path  # UTF-8 content
    encoding: str  # encoding of the original file

    @classmethod
    def from_path(cls, path: Path, encoding: str | None, temp_dir: Path) -> Self:
        """Open `path`, transcoding it into `temp_dir` unless it is UTF-8.

        If `encoding` is None, it is detected. Raises `DistmcError` if the file is not text.
        """
        if (encoding := encoding or _detect_encoding(path)) is None:
            raise DistmcError("unknown format: expected text, Parquet, Arrow, xlsx or an archive")
        if (encoding := codecs.lookup(encoding).name) in UNICODE[:3]:
            return cls(path, "utf-8")
        with (
            path.open(encoding=encoding, newline="") as original,
            (copy := create_temp_path(temp_dir)).open("w", encoding="utf-8", newline="") as recoded,
        ):
            shutil.copyfileobj(original, recoded)
        return cls(copy, encoding)

    def open_stream(self) -> TextIO:
        """Return a text stream of `path` that strips the BOM and preserves line endings."""
        # Invalid bytes are escaped here, and rejected later only if they are in a selected column.
        return self.path.open(encoding="utf-8-sig", errors="surrogateescape", newline="")

    def iterate_lines(self) -> Iterator[str]:
        """Yield each line with its ending; raise `DistmcError` if one exceeds `limits.LINE`."""
        with self.open_stream() as text:
            for number, line in enumerate(iter(partial(text.readline, limits.LINE + 1), ""), 1):
                if len(line) > limits.LINE:
                    raise DistmcError(f"line {number} exceeds the limit of {limits.LINE >> 20} MiB")
                yield line

    def count_lines(self) -> int:
        """Return the number of lines, including a last line that has no newline."""
        line_ends = sum(block.count(b"\n") for block in _iterate_blocks(self.path))
        return line_ends + (not self.read_tail().endswith("\n"))

    def find_substrings(self, substrings: set[bytes], offset: int = 0) -> set[bytes]:
        """Return the `substrings` that occur in the file after the byte `offset`."""
        absent, overlap, window = substrings, max(map(len, substrings)) - 1, b""
        for block in _iterate_blocks(self.path, offset):
            window = window[len(window) - overlap :] + block
            absent = {substring for substring in absent if substring not in window}
        return substrings - absent

    def read_tail(self) -> str:
        """Return the last `BLOCK_BYTES` bytes of the file, decoded as UTF-8."""
        offset = max(0, self.path.stat().st_size - BLOCK_BYTES)
        return next(_iterate_blocks(self.path, offset), b"").decode(errors="replace")


def _iterate_blocks(path: Path, offset: int = 0) -> Iterator[bytes]:
    with path.open("rb") as content:
        content.seek(offset)
        yield from iter(partial(content.read, BLOCK_BYTES), b"")


def _detect_encoding(path: Path) -> str | None:
    if b"\0" not in (sample := next(_iterate_blocks(path), b"")):  # use only non-ASCII lines
        block = next((block for block in _iterate_blocks(path) if not block.isascii()), b"")
        sample = b"".join(line for line in block.splitlines(True) if not line.isascii())
    return chardet.detect(sample, include_encodings=UNICODE + CODE_PAGES)["encoding"]
