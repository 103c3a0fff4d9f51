"""Reads and writes history.jsonl: one line per epoch, grouped by member for a blend."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from distmc.models.base import EpochRecord
from distmc.storage.directory import StorageDirectory

HISTORY_FILE = "history.jsonl"


class History(NamedTuple):
    directory: StorageDirectory
    member: str | None = None  # the blend member that labels added records
    lines: tuple[dict[str, Any], ...] = ()

    def add_records(self, records: Sequence[EpochRecord]) -> "History":
        """Return a copy with `records` appended."""
        label = {} if self.member is None else {"member": self.member}
        return self._replace(lines=(*self.lines, *(label | record for record in records)))

    def write_file(self) -> None:
        text = "".join(json.dumps(line) + "\n" for line in self.lines)
        self.directory.write_bytes(HISTORY_FILE, text.encode())


def read_history(directory: StorageDirectory) -> list[dict[str, Any]]:
    return list(map(json.loads, directory.read_bytes(HISTORY_FILE).splitlines()))
