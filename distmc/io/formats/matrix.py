"""Detect user-by-item matrices, such as pivot tables, and convert them to long format."""

from collections import Counter
from collections.abc import Iterator, Sequence

from distmc.errors import DistmcError
from distmc.io.column_inference import LARGEST_LEVEL, ColumnSpec, Sample, count_distinct
from distmc.io.column_names import get_matrix_role, match_names
from distmc.io.formats.table import Row, Table, take_sample
from distmc.io.value_parsing import MISSING, is_number, parse_numbers

MAX_NAMED_WIDTH = 30  # in a wider table, a header such as `Game` or `Score` is an item title
TOTALS = frozenset(("All", "Total", "Grand Total"))  # pivot table margin labels
_EMPTY = MISSING | {"0", "0.0"}


def find_id_column(names: Sequence[str], sample: Sample, spec: ColumnSpec) -> int | None:
    """Return the index of the row id column, which is the first or the last of `names`.

    Returns None if the header `names` and the rows `sample` are not a matrix.
    """
    ends = [index for index in (0, len(names) - 1) if names and get_matrix_role(names[index])]
    rows = [row for row in sample if len(row) == len(names)]
    if not (ends and rows) or len(names) < 3 or spec.options.rating or len(spec.required_roles) < 2:
        return None
    index = max(ends, key=lambda index: get_matrix_role(names[index]) != "index")
    headers = [*names[:index], *names[index + 1 :]]
    has_role_names = len(names) <= MAX_NAMED_WIDTH and spec.score_header(headers)
    has_other_options = {spec.options.user, spec.options.item} - {None, "1", names[index]}
    if has_role_names or has_other_options or count_distinct(rows, index) < len(rows):
        return None
    has_numeric_headers = all(is_number(name) or name in TOTALS for name in headers)
    signal_count = has_numeric_headers + (get_matrix_role(names[index]) != "index")
    columns = [[row[i] for row in rows[:100]] for i in range(len(names)) if i != index]
    numbers = parse_numbers([cell for c in columns for cell in c if cell not in spec.unrated])
    empty = _EMPTY.union(spec.unrated)
    is_sparse = 2 * sum(not empty.isdisjoint(column) for column in columns) > len(columns)
    has_ratings = numbers and max(map(abs, numbers)) <= LARGEST_LEVEL
    is_plausible = has_ratings and (is_sparse or (signal_count and len(names) > 5))
    return index if signal_count == 2 or is_plausible else None


def melt_matrix(table: Table, spec: ColumnSpec) -> Table:
    """Return the matrix `table` with one row per non-empty cell; other tables are unchanged."""
    names, iterate_rows = table.names or [], table.iterate_rows
    if (id_index := find_id_column(names, table.sample, spec)) is None:
        return table
    counts = Counter(c for row in table.sample for c in (*row[:id_index], *row[id_index + 1 :]))
    if counts["0"] + counts["0.0"] > sum(counts[cell] for cell in MISSING) and not spec.unrated:
        advice = 'pass --unrated 0 if 0 means "not rated", or --unrated none if it is a rating'
        raise DistmcError(f"the user-by-item matrix has more zeros than empty cells; {advice}")
    indices = [i for i, name in enumerate(names) if i != id_index and name not in TOTALS]

    def iterate_cells() -> Iterator[Row]:
        for line, row in iterate_rows():
            for index in indices if TOTALS.isdisjoint(row[id_index : id_index + 1]) else ():
                if index < len(row) and row[index].strip() not in MISSING:
                    yield line, (row[id_index], names[index], row[index])

    # With MultiIndex columns, pandas writes the index name in a separate row.
    label, *rest = table.sample[0]
    id_name = label if label and get_matrix_role(label) and not any(rest) else names[id_index]
    has_user_headers = get_matrix_role(names[indices[0]].rstrip("0123456789")) == "user"
    has_item_rows = has_user_headers or get_matrix_role(id_name) == "item" or spec.options.item
    row_role, column_role = ("item", "user") if has_item_rows else ("user", "item")
    return Table(
        name=table.name,
        format=f"{row_role}-by-{column_role} matrix in {table.format}",
        encoding=table.encoding,
        names=[id_name if match_names(row_role, [id_name]) else row_role, column_role, "rating"],
        sample=[row for _, row in take_sample(iterate_cells())],
        iterate_rows=iterate_cells,
        unit=table.unit,
        is_padded=table.is_padded,
    )
