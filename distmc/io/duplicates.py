"""Deduplicate user-item pairs by sorting hashes, which is much faster than `GROUP BY`."""

from collections.abc import Iterator

import numpy as np
from duckdb import DuckDBPyConnection

HASHES_PER_CHUNK = 1 << 26
_PAIR_HASH = 'hash("user", item)'


def drop_duplicates(db: DuckDBPyConnection, table: str, row_count: int) -> int:
    """Delete all but the latest row of each pair in `table`; return the deleted row count."""
    deleted_count = 0
    for repeated in iterate_repeated_hashes(db, table, row_count):
        db.register("repeated", {"pair": repeated})
        deleted_count += db.execute(f"""DELETE FROM {table} WHERE rowid IN (
            SELECT rowid FROM {table} WHERE {_PAIR_HASH} IN (FROM repeated)
            QUALIFY 1 < row_number() OVER (PARTITION BY "user", item
                ORDER BY time DESC NULLS LAST, rowid DESC))""").fetchall()[0][0]
    return deleted_count


def iterate_repeated_hashes(
    db: DuckDBPyConnection, table: str, row_count: int
) -> Iterator[np.ndarray]:
    """Yield non-empty arrays of the pair hashes that occur more than once in `table`."""
    chunk_count = 1 + row_count // HASHES_PER_CHUNK
    for chunk in range(chunk_count):
        where = f"WHERE {_PAIR_HASH} % {chunk_count} = {chunk}" * (chunk_count > 1)
        hashes, end = np.empty(row_count, np.uint64), 0  # twice as fast as `fetchnumpy`
        for batch in db.sql(f"SELECT {_PAIR_HASH} FROM {table} {where}").to_arrow_reader(1 << 20):
            hashes[end : (end := end + len(batch))] = np.from_dlpack(batch[0])
        (hashes := hashes[:end]).sort()
        if len(repeated := hashes[1:][hashes[1:] == hashes[:-1]]):
            yield repeated
