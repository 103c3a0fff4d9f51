"""`distmc inspect`: reports how a source of ratings is parsed, with summary statistics."""

from datetime import UTC, datetime, timedelta
from typing import Any

from distmc.config import ReadOptions
from distmc.data.rating_scale import RatingScale
from distmc.errors import DistmcError, redact_secrets
from distmc.io.column_inference import ROLES, ColumnSpec
from distmc.io.reader import Reader, open_reader
from distmc.io.sources import Data
from distmc.io.value_parsing import FIRST_EPOCH


def inspect(ratings: Data, read_options: ReadOptions) -> dict[str, Any]:
    """Read `ratings` with `read_options`, and return the summary described in `distmc.inspect`."""
    with open_reader() as reader:
        files = reader.fetch_source(ratings).files
        result = reader.read_ratings("ratings", files, ColumnSpec(ROLES, read_options))
        scale = RatingScale.from_histogram(*reader.count_ratings("ratings"))
        degrees = {role: _summarize_degrees(reader, role) for role in ("user", "item")}
        time_summary = _summarize_times(reader)
    warnings = [*result.warnings, *filter(None, [result.outliers])]
    try:
        scale.require_levels()
    except DistmcError as error:
        warnings.append(str(error))
    tables = [file.table for file in result.files]
    return {
        "files": len(tables),
        "format": ", ".join(dict.fromkeys(table.format for table in tables)),
        "encoding": ", ".join(dict.fromkeys(t.encoding for t in tables if t.encoding)) or None,
        **result.describe_columns(),
        "ratings": result.rating_count,
        "users": degrees["user"].pop("count"),
        "items": degrees["item"].pop("count"),
        "duplicates": result.duplicate_count,
        "incomplete": result.incomplete_count,
        "mean": scale.mean,
        "levels": list(scale.levels),
        "histogram": list(scale.counts),
        "degrees": degrees,
        "time": time_summary,
        "remarks": list(map(redact_secrets, warnings)),
    }


def _summarize_degrees(reader: Reader, role: str) -> dict[str, Any]:
    values = reader.fetch_row(f"""SELECT count(*), min(n), quantile_disc(n, 0.5), avg(n), max(n)
        FROM (SELECT count(*) AS n FROM ratings GROUP BY "{role}")""")
    return dict(zip(("count", "min", "median", "mean", "max"), values, strict=True))


def _summarize_times(reader: Reader) -> dict[str, Any] | None:
    count, first, last = reader.fetch_row("SELECT count(time), min(time), max(time) FROM ratings")
    if not count:
        return None
    return {"ratings": count, "first": _format_time(first), "last": _format_time(last)}


def _format_time(seconds: float) -> str:
    """Return an ISO 8601 date, or the number itself if it is implausible as a Unix time."""
    if not FIRST_EPOCH <= abs(seconds) < 1e11 or seconds < -6e10:
        return f"{seconds:.15g}"
    return f"{datetime.fromtimestamp(0, UTC) + timedelta(seconds=seconds):%Y-%m-%dT%H:%M:%SZ}"
