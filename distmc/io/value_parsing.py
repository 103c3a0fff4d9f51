"""Parse cell values: SQL expressions for columns, and Python predicates for samples."""

import glob
import re
from collections.abc import Sequence
from pathlib import Path

MAX_RATING = 1e15  # its square must fit in float32
FIRST_EPOCH = 1e8  # 1973 in epoch seconds; smaller times are treated as counters
UNPARSED = "'nan'::DOUBLE"
REPEATED_HEADER = "-1e300::DOUBLE"  # sentinel rating for a header row in concatenated files
GROUPED_EPOCH = r"\d{1,3}([., \xa0]\d{3}){2,}"  # epoch time with thousands separators
MISSING = frozenset(("", r"\N", "NA", "N/A", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None"))
WHITESPACE = "' ' || chr(9) || chr(160)"

_GROUPED = r"[-+]?[1-9]\d{0,2},\d{3}"  # ambiguous: 4,500 is either 4.5 or 4500
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_DAY_OR_MONTH = r"(\d\d?([snrt][tdh])?|(jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec)[a-z]*)\W+"
_TIME = re.compile(
    rf"(?i)(\w+,? )?(\d{{4}}\W\d\d?\W\d\d?|({_DAY_OR_MONTH}){{2}}(\d\d){{1,2}})([ T:,].*)?"
    rf"|([6-9]|1\d)\d{{8}}(\d{{3}}){{0,3}}([.,]\d+)?|{GROUPED_EPOCH}"  # epoch times since 1989
    r"|(19|20)\d\d[01]\d[0-3]\d(T?\d{4,6}Z?)?|(19|20)\d\d-[01]\d"
)


def quote_literal(value: str) -> str:
    """Return `value` as a SQL string expression, with quotes and NUL characters escaped."""
    return "'" + value.replace("'", "''").replace("\0", "' || chr(0) || '") + "'"


def quote_path(path: Path) -> str:
    """Return `path` as a SQL string expression, with glob characters escaped."""
    return quote_literal(glob.escape(str(path)))  # DuckDB treats every path as a glob


def quote_identifier(name: str) -> str:
    """Return `name` as a quoted SQL identifier."""
    return '"' + name.replace('"', '""') + '"'


def build_rating_sql(text: str, sample: list[str], header: str | None, unrated: list[str]) -> str:
    """Return SQL that parses `text` as a rating: NULL if empty or in `unrated`, NaN if non-numeric.

    `sample` determines whether a comma is a decimal separator. A cell that equals `header` becomes
    REPEATED_HEADER.
    """
    comma_cells = [cell for cell in sample if "," in cell]
    are_decimal = not all(re.fullmatch(_GROUPED, cell) for cell in comma_cells)
    if len(comma_cells) == sum(map(bool, sample)):
        are_decimal |= any(re.fullmatch(r"\d,[05]00", cell) for cell in comma_cells)
    is_unambiguous = "true" if are_decimal else f"trim({text}) NOT SIMILAR TO '{_GROUPED}'"
    number = f"try_cast(translate({text}, ',' || chr(8722) || chr(160), '.-') AS DOUBLE)"
    rating = rf"""coalesce(try_cast({text} AS DOUBLE), CASE
        WHEN trim({text}) = {quote_literal(header) if header else "NULL"} THEN {REPEATED_HEADER}
        WHEN trim({text}, {WHITESPACE}) NOT IN ('', '\N')
        THEN coalesce(CASE WHEN {is_unambiguous} THEN {number} END, {UNPARSED}) END)"""
    template = "trim({0}) = {2} OR {1} = try_cast({2} AS DOUBLE)"
    is_unrated = " OR ".join(template.format(text, rating, quote_literal(v)) for v in unrated)
    return f"CASE WHEN {is_unrated} THEN NULL ELSE {rating} END" if unrated else rating


def describe_invalid_rating(text: str) -> str:
    """Return the reason that `text` is not a valid rating, for an error message."""
    if re.fullmatch(_GROUPED, text):
        return "may have a decimal comma or a thousands separator; export it without the comma"
    if text.isascii() and is_number(text):
        return "is too large"
    return 'is not a number; if it means "not rated", pass it as --unrated'


def is_number(cell: str) -> bool:
    """Return whether `cell` is a decimal number, with a decimal point or a decimal comma."""
    return len(cell) < 400 and bool(_NUMBER.fullmatch(cell))


def parse_numbers(cells: Sequence[str]) -> list[float]:
    """Return the numeric `cells` as floats, or [] unless most non-missing cells are numeric."""
    numbers = [float(cell.replace(",", ".")) for cell in cells if is_number(cell)]
    return numbers if 2 * len(numbers) > sum(cell not in MISSING for cell in cells) else []


def is_time_column(cells: Sequence[str]) -> bool:
    """Return whether most non-missing `cells` are dates or epoch times since 1989."""
    matches = [bool(_TIME.fullmatch(cell[:100])) for cell in cells if cell not in MISSING]
    return 2 * sum(matches) > len(matches)
