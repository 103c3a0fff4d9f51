"""Log how a source was read: its selected columns, outliers and dropped rows."""

from collections.abc import Mapping

from distmc.errors import DistmcError
from distmc.io.reader import ReadResult
from distmc.runtime.progress import Progress

MAX_LISTED = 20  # ignored columns named in a log line


def log_ratings(name: str, result: ReadResult, policy: str, progress: Progress) -> None:
    """Log the selected columns and the dropped rows of the source `name`.

    `policy` is the value of `data.strays`. With "stop", outlier ratings raise `DistmcError`.
    """
    log_columns(name, result, progress)
    if result.outliers and policy == "stop":
        raise DistmcError(f"{result.outliers}, and --set data.strays=drop (or keep) applies to all")
    if result.outliers:
        progress.log_message(f"{result.outliers}; {'dropped' if policy == 'drop' else 'kept'}")
    if result.duplicate_count or result.incomplete_count:
        progress.log_message(
            f"{name}: dropped {result.duplicate_count:,} earlier ratings of duplicate "
            f"pairs and {result.incomplete_count:,} rows with an empty id or rating"
        )


def log_columns(name: str, result: ReadResult, progress: Progress) -> None:
    """Log the selected and ignored columns of the source `name`, and the warnings in `result`."""
    for line in (format_columns(name, **result.describe_columns()), *result.warnings):
        progress.log_message(line)


def format_columns(name: str, columns: Mapping[str, str], ignored: list[str]) -> str:
    """Format the log line of the source `name`. `columns` maps each role to its column label."""
    selected = ", ".join(f"{role} = {label}" for role, label in columns.items())
    suffix = f" and {len(ignored) - MAX_LISTED:,} more" * (len(ignored) > MAX_LISTED)
    return f"{name}: {selected}; ignored: {', '.join(ignored[:MAX_LISTED]) or 'none'}{suffix}"
