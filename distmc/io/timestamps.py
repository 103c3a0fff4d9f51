"""Parse timestamps into Unix epoch seconds."""

import time
from collections.abc import Callable

from duckdb import DuckDBPyConnection

from distmc.errors import DistmcError
from distmc.io.formats.table import format_row
from distmc.io.value_parsing import GROUPED_EPOCH, UNPARSED

FIRST_MILLISECOND = 1e11  # 1973 in milliseconds, and the year 5138 in seconds
UNITS = (1, 1e3, 1e6, 1e9)  # ticks per second
SERIAL_DAYS = (25_569, 73_051)  # 1970 and 2100 as spreadsheet serial dates
# %Y would also parse two digits, so %y comes first.
DATE_ORDERS = {
    "day-first": ["%d %m %y", "%d %m %Y"],
    "month-first": ["%m %d %y", "%m %d %Y"],
    "year-first": ["%y %m %d"],
}
# UTC offsets in hours. Ambiguous abbreviations, such as BST, are omitted.
UTC_OFFSETS = {"": 0, "z": 0, "utc": 0, "gmt": 0, "cet": 1, "cest": 2, "edt": -4, "est": -5}
UTC_OFFSETS |= {"cdt": -5, "cst": -6, "mdt": -6, "mst": -7, "pdt": -7, "pst": -8}

_MISSING = "('', 'NA', 'N/A', 'NAT', 'NULL', 'NONE', '\\N', '0000-00-00', '0000-00-00 00:00:00')"
_MONTH_FORMATS = ["%b %d %y", "%d %b %y", "%b %d %Y", "%d %b %Y", "%b %Y", "%m %Y", "%d%b%Y"]
_TIME_OF_DAY = (
    r"(?:t|\b)([01]?\d|2[0-3]):([0-5]\d)(?::([0-6]\d(?:[.,]\d+)?))?(?:\W?([ap]m))?"
    rf" ?({'|'.join(filter(None, UTC_OFFSETS))})?(?:([-+]\d\d):?(\d\d)?(?: [a-z]+$)?)?\b"
)
_FIELDS = ["hour", "minute", "second", "meridiem", "zone", "zone_hour", "zone_minute"]


def build_time_sql(text: str) -> str:
    """Return SQL that parses `text` as a number or ISO date, and gives NaN for other formats."""
    return rf"""coalesce(try_cast({text} AS DOUBLE), CASE
        WHEN regexp_full_match({text}, '\d{{4}}-\d\d-\d\d([ T][\d:.]+Z?)?') AND {text} >= '1'
        THEN coalesce(epoch(try_cast({text} AS TIMESTAMP)), {UNPARSED})
        WHEN regexp_full_match({text}, '{GROUPED_EPOCH}')
        THEN regexp_replace({text}, '\D', '', 'g')::DOUBLE
        WHEN upper(trim({text})) NOT IN {_MISSING}
        THEN coalesce(try_cast(replace({text}, ',', '.') AS DOUBLE), {UNPARSED}) END)"""


def convert_to_seconds(
    db: DuckDBPyConnection, table: str, rows: str, are_counters: bool
) -> str | None:
    """Convert the numeric times of `table` to epoch seconds where the condition `rows` is true.

    With `are_counters`, times are unchanged if all are below FIRST_MILLISECOND. Returns the SQL of
    the conversion, or None if the times are unchanged.
    """
    rows += " AND isfinite(time)"
    ((low, high),) = db.sql(f"SELECT min(time), max(time) FROM {table} WHERE {rows}").fetchall()
    if low is None or (are_counters and high < FIRST_MILLISECOND):
        return None
    seconds = None
    if SERIAL_DAYS[0] <= low and high < SERIAL_DAYS[1]:
        seconds = f"round((time - {SERIAL_DAYS[0]}) * 86400, 3)"
    for digits, format in ((8, "%Y%m%d"), (12, "%Y%m%d%H%M"), (14, "%Y%m%d%H%M%S")):
        if low / 10 ** (digits - 2) >= 19 and high / 10 ** (digits - 2) < 21:
            dates = f"epoch(try_strptime(time::BIGINT::VARCHAR, '{format}'))"
            if not db.sql(f"FROM {table} WHERE {rows} AND {dates} IS NULL LIMIT 1").fetchall():
                seconds = dates
    if seconds is None and max(-low, high) >= FIRST_MILLISECOND:
        units = (f"WHEN abs(time) < {FIRST_MILLISECOND * u} THEN {u}" for u in UNITS[:-1])
        seconds = f"time / CASE {' '.join(units)} ELSE {UNITS[-1]} END"
    if seconds:
        db.execute(f"UPDATE {table} SET time = {seconds} WHERE {rows}")
    return seconds


def parse_dates(
    db: DuckDBPyConnection, table: str, order: str | None, locate_row: Callable[[int], str]
) -> None:
    """Parse `unparsed_times` into `table.time`, inferring the date `order` if it is None."""
    orders = {name: f'"{name}"' for name in ([order] if order else DATE_ORDERS)}
    db.execute(_build_date_tables_sql([*orders]))

    def find_row(condition: str) -> list[tuple[int, str]]:
        rows = db.sql(f"SELECT row, text FROM dates WHERE {condition} ORDER BY row LIMIT 1")
        return [(row, f'"{format_row([text])}"') for row, text in rows.fetchall()]

    for row, text in find_row(f"coalesce({', '.join(orders.values())}) IS NULL"):
        cause = f"the time {text} is neither epoch time nor a {order or 'supported'} date"
        raise DistmcError(f"{locate_row(row)}: {cause}; --time none ignores the column")
    failures = {name: find_row(f"{column} IS NULL") for name, column in orders.items()}
    if not (valid := [name for name in orders if not failures[name]]):
        first_two = sorted(set().union(*failures.values()))[:2]
        examples = ", and ".join(f"{locate_row(row)} has {text}" for row, text in first_two)
        raise DistmcError(f"{examples}: inconsistent day-month order; use one date format")
    # Prefer orders that produce no future dates: 31/12/24 is not year-first.
    valid = [name for name in valid if not find_row(f'"{name}" > {time.time() + 86400}')] or valid
    for row, text in find_row(" OR ".join(f'"{name}" <> "{valid[0]}"' for name in valid)):
        options = " or ".join(f"--dates {name}" for name in valid)
        raise DistmcError(f"{locate_row(row)}: pass {options} for {text}, or --time none")
    db.execute(f"""UPDATE {table} SET time = "{valid[0]}" + seconds
        FROM split_times JOIN dates USING (date) WHERE {table}.rowid = split_times.row;
        DROP TABLE split_times""")


def _build_date_tables_sql(orders: list[str]) -> str:
    """Return SQL that splits off the time of day and parses distinct dates in all `orders`."""
    numbers = [f"coalesce(try_cast(replace(clock.{f}, ',', '.') AS DOUBLE), 0)" for f in _FIELDS]
    hour, minute, second, _, _, zone_hour, zone_minute = numbers
    zones = " ".join(f"WHEN '{name}' THEN {hours}" for name, hours in UTC_OFFSETS.items())
    compact = r"'^(\d{4})(\d\d)(\d\d)t(\d\d)(\d\d)(\d\d)', '\1-\2-\3 \4:\5:\6'"
    zoned = r"'^(\d{4}-\d\d-\d\d)(z|[-+]\d\d:\d\d)$', '\1 00:00\2'"
    words = r"'\b((mon|tue|wed|thu|fri|sat|sun)[a-z]*|at)\b|(\d)(st|nd|rd|th)\b|([a-z]{3})[a-z]*'"
    parsed = ", ".join(
        rf"""epoch(CASE WHEN tokens SIMILAR TO '[1-9]\d{{3}} .*'
            THEN try_strptime(tokens, ['%Y %m %d', '%Y %b %d', '%Y %m'])
            ELSE try_strptime(tokens, {DATE_ORDERS[name] + _MONTH_FORMATS}) END) AS "{name}" """
        for name in orders
    )
    return rf"""CREATE OR REPLACE TABLE split_times AS
        SELECT row, text, regexp_replace(lowered, '{_TIME_OF_DAY}', ' ') AS date,
            3600 * (CASE clock.meridiem WHEN '' THEN {hour} WHEN 'am' THEN {hour} % 12
                    ELSE {hour} % 12 + 12 END - CASE clock.zone {zones} END - {zone_hour})
            + 60 * ({minute} - sign({zone_hour}) * {zone_minute}) + {second} AS seconds
        FROM (SELECT *, regexp_replace(regexp_replace(lower(text), {compact}), {zoned}) AS lowered,
              regexp_extract(lowered, '{_TIME_OF_DAY}', {_FIELDS}) AS clock FROM unparsed_times);
        CREATE OR REPLACE TABLE dates AS SELECT *, {parsed} FROM (
            SELECT date, min(row) AS row, arg_min(text, row) AS text, trim(regexp_replace(
                regexp_replace(date, {words}, '\3\5', 'g'), '\W+', ' ', 'g')) AS tokens
            FROM split_times GROUP BY date)"""
