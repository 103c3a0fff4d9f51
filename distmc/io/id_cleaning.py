"""Normalize export artifacts in ids: padding, formula escapes, floats and NULL markers."""

from duckdb import DuckDBPyConnection

from distmc.io import limits
from distmc.io.column_inference import ColumnSpec
from distmc.io.value_parsing import MISSING, WHITESPACE, quote_literal

# CSV output prefixes an apostrophe to a non-numeric id that starts like a spreadsheet formula.
FORMULA_START, SIGNED_NUMBER = r"^'*[-=+@\t\r]", r"^'*[-+](\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
# Float formats of pandas, spreadsheets, R, Java and C. `_ROUNDED` matches those that lose digits.
_FLOAT = r"-?((0|[1-9]\d*)(\.0+|,0)|\de\+\d\d|\d\.\d+E\d+|\d\.\d+[eE]\+\d\d)"
_ROUNDED = r"-?\d(\.\d+)?[eE]\+(0[7-9]|[1-9]\d)|\d\.\d{1,5}e\+06"
MIN_INTEGER_IDS = 10  # minimum number of distinct integer ids for `NA` to be treated as NULL


def build_id_sql(text: str, is_padded: bool) -> str:
    """Return SQL that maps MySQL's NULL marker in `text` to NULL, and trims it if `is_padded`."""
    if is_padded:  # checking both ends first is several times faster than trimming
        text = f"""CASE WHEN {text} >= '!' AND {text} < chr(160) AND NOT suffix({text}, ' ')
            AND NOT suffix({text}, chr(160)) THEN {text}
            ELSE nullif(trim({text}, {WHITESPACE}), '') END"""
    return rf"nullif({text}, '\N')"


def unescape_formulas(db: DuckDBPyConnection, table: str, column: str, rows: str) -> None:
    """Remove the formula-escaping apostrophe from `column`, where the condition `rows` is true."""
    # As a range, the test for the apostrophe lets DuckDB skip row groups by their statistics.
    db.execute(f"""UPDATE {table} SET {column} = {column}[2:] WHERE {rows}
        AND {column} >= chr(39) AND {column} < chr(40)
        AND regexp_matches({column}, {quote_literal(FORMULA_START)})
        AND NOT regexp_matches({column}, {quote_literal(SIGNED_NUMBER)})""")


def restore_integer_ids(
    db: DuckDBPyConnection, table: str, column: str, characters: set[str], spec: ColumnSpec
) -> bool:
    """Convert ids in `column` such as `7.0` to `7`, and NULL markers such as `NA` to NULL.

    A conversion is skipped if the other ids make it ambiguous, or if `spec.is_id` accepts one of
    the ids to convert. Only the ids that contain one of `characters` are tested for a float format.
    Returns whether `column` had any such id.
    """
    number = f"try_cast(replace({column}, ',', '.') AS DOUBLE)"
    has_point = f"(contains({column}, '.') OR contains({column}, ','))"
    has_character = " OR ".join(f"contains({column}, '{char}')" for char in characters) or "false"
    is_float = f"""{column} < ':' AND CASE WHEN {has_character}
        THEN {column} SIMILAR TO '{_FLOAT}' AND {number} % 1 = 0 AND abs({number}) < CASE
            WHEN {has_point} AND contains({column}, '+') THEN
            pow(10, least(strlen({column}) - 5, 15)) ELSE 1e15 END ELSE false END"""
    is_marker = f"{column} IN {tuple(MISSING)}"
    is_text = rf"bool_or({column} NOT SIMILAR TO '-?\d+') OR count(*) < {MIN_INTEGER_IDS}"
    has_examples = False
    for condition, has_conflict, value in (
        (is_float, f"bool_or{has_point}", f"{number}::BIGINT"),
        (is_marker, is_text, "NULL"),
    ):
        ids = f"SELECT DISTINCT {column} FROM {table} WHERE"
        examples = db.sql(f"{ids} {condition} LIMIT 10").fetchall()
        has_examples |= bool(examples)
        if examples and not any(spec.is_id(text) for (text,) in examples):
            others = f"SELECT {has_conflict} FROM ({ids} NOT ({condition}))"
            if not db.sql(others).fetchall()[0][0]:
                db.execute(f"UPDATE {table} SET {column} = {value} WHERE {condition}")
    return has_examples


def find_invalid_id(db: DuckDBPyConnection, table: str, column: str) -> tuple[int, str] | None:
    """Return `(rowid, reason)` for the first oversized or rounded id in `column`, or None."""
    # The length check short-circuits for most ids: a rounded number has at least 7 characters.
    ((row, length),) = db.sql(f"""SELECT min(rowid), arg_min(strlen({column}), rowid) FROM {table}
        WHERE strlen({column}) > 6 AND (strlen({column}) > {limits.ID}
            OR (contains({column}, '+') AND {column} SIMILAR TO '{_ROUNDED}'))""").fetchall()
    if row is not None and length > limits.ID:
        return row, f"exceeds the limit of {limits.ID:,} bytes per id"
    return None if row is None else (row, "was rounded as a float; export the ids as text")
