"""Detect the title rows, the header and the first data row of a table."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import dropwhile
from typing import Any

from distmc.errors import DistmcError
from distmc.io import limits
from distmc.io.column_inference import ColumnSpec
from distmc.io.formats.matrix import find_id_column
from distmc.io.formats.table import EmptyError, Row, Table, take_sample
from distmc.io.value_parsing import is_number

MAX_TITLE_ROWS, MAX_DATA_LIKE_ROWS = 100, 2  # header search limits: rows, and data-like rows


def open_grid(rows: Callable[[], Iterator[Row]], spec: ColumnSpec, **fields: Any) -> Table:
    """Return a `Table` of the cells from `rows()`, with a detected header.

    `fields` are passed to the `Table` constructor.
    """
    start, layout = detect_layout(take_head(rows()), spec)
    fields |= layout
    return Table(iterate_rows=lambda: dropwhile(lambda row: row[0] < start, rows()), **fields)


def take_head(rows: Iterator[Row]) -> list[Row]:
    """Return a sample of the first non-blank `rows`, for layout detection."""
    return take_sample(row for row in rows if any(map(str.strip, row[1])))


def get_modal_width(head: Sequence[Row]) -> tuple[int, float]:
    """Return the most common cell count in `head`, and the fraction of rows that have it."""
    counts = Counter(len(cells) for _, cells in reversed(head))  # later rows win ties
    width, count = counts.most_common(1)[0]
    return width, count / len(head)


def find_named_header(head: Sequence[Row], spec: ColumnSpec) -> int | None:
    """Return the index of the row of `head` that matches the most roles; None if too few match."""
    width, role_count = get_modal_width(head)[0], len(spec.required_roles)
    scores, data_row_count = [], 0
    for _, cells in head[:MAX_TITLE_ROWS]:
        is_wide = min(width - 1, 3) <= len(cells) <= limits.COLUMNS
        scores.append(spec.score_header(cells) if is_wide else 0)
        data_row_count += len(cells) >= width and spec.is_data_row(cells[: limits.COLUMNS])
        # Allow a few title rows that resemble data, such as `Exported, March 3, 2024`.
        if data_row_count > MAX_DATA_LIKE_ROWS * (role_count > 2 and max(scores) < 3):
            break
    return scores.index(max(scores)) if max(scores) >= min(2, role_count) else None


def detect_layout(head: Sequence[Row], spec: ColumnSpec) -> tuple[int, dict[str, Any]]:
    """Return the number of the first data line, and the `Table` fields detected from `head`.

    The fields are `names`, `sample` and `warnings`. Raises `EmptyError` if `head` is empty.
    """
    if not head:
        raise EmptyError("the file is empty")
    rows = [[cell.strip() for cell in cells] for _, cells in head]
    if max(map(len, rows)) > limits.COLUMNS:
        raise DistmcError(f"the table exceeds the limit of {limits.COLUMNS:,} columns")
    width, top = get_modal_width(head)[0], find_named_header(head, spec)
    has_header = top is not None
    if top is None:
        top = _count_title_rows(rows, width)
        matrices = [i for i in (0, top) if find_id_column(rows[i], rows[i + 1 :], spec) is not None]
        top = min([top, *matrices])
        has_header = bool(matrices) or spec.is_unrecognized_header(rows[top])
    names = rows[top] if has_header else None
    if names and names[0] == "#" and len(names) == width + 1:  # NumPy's header prefix
        del names[0]
    width = len(names) if names else width
    sample = [[*cells, *[""] * (width - len(cells))] for cells in rows[top + has_header :]]
    warnings = [f"skipped {top} line{'s' * (top > 1)} above the table"] if top else []
    return head[top][0] + has_header, {"names": names, "sample": sample, "warnings": warnings}


def _count_title_rows(rows: list[list[str]], width: int) -> int:
    """Count the leading `rows` that are comments, or are non-numeric and narrower than `width`."""
    # Skip pandas' default header (0, 1, 2, ...); a real user 0 would occur in other rows.
    numbered = [cell for cell in rows[0] if cell]
    if width > 2 and numbered == list(map(str, range(len(numbered)))) and len(rows) > 1:
        index = rows[0].index("0")
        if width > 3 or all(cells[index : index + 1] != ["0"] for cells in rows[1:]):
            return 1
    max_filled = max(sum(map(bool, cells)) for cells in rows)
    for index, cells in enumerate(rows[:MAX_TITLE_ROWS]):
        is_narrow = sum(map(bool, cells)) == 1 < max_filled or len(cells) < width
        is_comment = re.match(r"[#%]( |$)|%%|//", cells[0])
        if not (is_comment or (is_narrow and not any(map(is_number, cells)))):
            has_size_line = rows[0][0].startswith("%%MatrixMarket")
            return min(index + has_size_line, len(rows) - 1)
    return 0
