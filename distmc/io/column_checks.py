"""Validate inferred columns against all rows of the source, not only the sample."""

from collections.abc import Iterator
from functools import partial

from duckdb import DuckDBPyConnection

from distmc.io.column_inference import ColumnSpec, count_distinct
from distmc.io.column_names import iterate_matches, match_names
from distmc.io.table_loader import LoadedFile
from distmc.io.value_parsing import is_time_column

MIN_REPEATS = 10  # minimum number of repeated keys for a constant column to be rejected


def find_constant_columns(
    db: DuckDBPyConnection, table: str, file: LoadedFile, spec: ColumnSpec
) -> tuple[dict[str, str], bool]:
    """Find the inferred rating and time columns that are constant per item or user.

    Returns the reason for rejecting each, by label, and whether all are known to vary.
    """
    unused = [[row[index] for row in file.table.sample] for index in file.unused_indices]
    rejected, is_conclusive = {}, True
    for role, label in file.columns.items():
        is_named_time = role == "time" and (not file.table.names or match_names(role, [label]))
        is_checked = role in ("rating", "time") and getattr(spec.options, role) is None
        if not is_checked or (is_named_time and not any(map(is_time_column, unused))):
            continue
        is_only_rating = role == "rating" and label in ("rating", "3") and not unused
        for key in ("item", "user"):
            is_constant = _is_constant_within(db, table, role, key)
            is_conclusive &= is_constant is False
            if is_constant:
                fractions = db.sql(f"FROM {table} WHERE rating % 1 <> 0 LIMIT 1").fetchall()
                if fractions or not is_only_rating:  # a join adds columns; an average has fractions
                    rejected[label] = f"column {label} is constant per {key}, so it is not a {role}"
    return rejected, is_conclusive


def find_alternative_ids(file: LoadedFile, role: str, has_many_repeats: bool) -> Iterator[str]:
    """Yield the labels of unused columns of `file` that may be a finer-grained id for `role`."""
    table, (user,), (item,) = file.table, file.indices["user"], file.indices["item"]
    count = partial(count_distinct, table.sample)
    named = set().union(*iterate_matches(role, table.names or ()))
    for index in file.unused_indices:
        is_candidate = index in named and (role == "item" or count(user, index) > count(user))
        if role == "item":  # each candidate value must map to one value of the item column
            is_shared = has_many_repeats or count(user, index) > 1.1 * count(index)
            is_nested = count(item) < count(item, index) <= 1.1 * count(index)
            is_candidate = is_nested and (is_candidate or is_shared)
        if is_candidate and not is_time_column([row[index] for row in table.sample]):
            yield table.get_label(index)


def _is_constant_within(db: DuckDBPyConnection, table: str, column: str, key: str) -> bool | None:
    """Return None if `column` is constant per `key`, but too few rows show that."""
    for limit in (1 << 14, 1 << 20, 1 << 60):  # exit early if a prefix of the rows varies
        ((varies_within, varies_between, repeats),) = db.sql(f"""
            SELECT bool_or(low < high), min(low) < max(high), sum(size - 1) FROM (
                SELECT min({column}) AS low, max({column}) AS high, count(*) AS size
                FROM (FROM {table} WHERE {column} IS NOT NULL LIMIT {limit}) GROUP BY "{key}")
            """).fetchall()
        if varies_within:
            return False
    return True if varies_between and repeats >= MIN_REPEATS else None
