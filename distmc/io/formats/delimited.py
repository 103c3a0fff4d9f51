"""Open delimited text with DuckDB, falling back to Python's `csv` for irregular files.

DuckDB's sniffer is disabled because it may drop rows, for example by treating `#` as a comment.
"""

import csv
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, Self

from distmc.errors import DistmcError
from distmc.io import limits
from distmc.io.column_inference import ColumnSpec
from distmc.io.formats import header_detection
from distmc.io.formats.table import Column, Indices, Row, Rows, Table, format_row
from distmc.io.formats.text import TextFile
from distmc.io.value_parsing import quote_literal, quote_path

DELIMITERS = ("\t", "::", ";", "|", ",", " ")
_LABELS = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas", " ": "spaces", "::": "::"}
NO_DELIMITER = "\x1f"  # also substituted for `::`, since `csv` delimiters are one character
# Quoting conventions: RFC 4180, MySQL backslash escapes, and no quoting.
QUOTINGS: list[dict[str, Any]] = [{}, {"escapechar": "\\"}, {"quoting": csv.QUOTE_NONE}]
HEAD_BYTES = 1 << 17

csv.field_size_limit(max(csv.field_size_limit(), limits.LINE))


class QuotingError(DistmcError):
    """A parse error that another quoting convention may avoid."""


@dataclass(frozen=True, kw_only=True)
class DelimitedTable(Table):
    """A `Table` of delimited text, such as CSV or TSV."""

    text: TextFile
    start: int  # 1-based number of the first line after the header
    quotings: list[dict[str, Any]]  # candidate `csv.reader` options

    def locate_row(self, row: int, row_count: int) -> str:
        """Return the location of the 0-based `row`; parses the file only if rows are not lines."""
        if self.text.count_lines() == self.start - 1 + row_count:  # each line is a row
            return f"line {self.start + row}"
        return super().locate_row(row, row_count)

    def iterate_scans(self, indices: Indices, temp_dir: Path) -> Iterator[Self]:
        """Like `Table.iterate_scans`, but first try to read ratings and times as DOUBLE."""
        numeric = {*indices.get("rating", ()), *indices.get("time", ())} - {*self.partitions}
        cells = (row[index] for row in self.sample for index in numeric)
        if (scan := self.scan) and numeric and all(re.fullmatch(r"-?[\d.]*", c) for c in cells):
            for index in numeric:
                scan = scan.replace(f"c{index}: 'VARCHAR'", f"c{index}: 'DOUBLE'")
            columns = {index: Column(f"c{index}::VARCHAR", f"c{index}") for index in numeric}
            yield replace(self, scan=scan, columns=columns)
        yield from super().iterate_scans(indices, temp_dir)

    def copy_rows(self, indices: Collection[int], temp_dir: Path) -> Self:
        """Copy the columns `indices` to Parquet, with the first of `quotings` that parses."""
        errors = []
        for quoting in self.quotings:
            try:
                table = replace(self, iterate_rows=partial(self.iterate_rows, quoting=quoting))
                return Table.copy_rows(table, indices, temp_dir)
            except DistmcError as error:
                errors.append(error)
                if "end of data" in str(error) or not isinstance(errors[0], QuotingError):
                    break
        if self.may_be_truncated and "end of data" in str(errors[-1]):
            raise _build_truncation_error(self.text)
        raise errors[0]


def open_delimited_file(text: TextFile, spec: ColumnSpec) -> Table:
    """Detect the delimiter, header and quoting of `text`, and return its table.

    Raises `EmptyError` if `text` has no rows, and `DistmcError` if its last row is truncated.
    """
    lines, tail = list(_iterate_head_lines(text)), text.read_tail()
    delimiter, head = _detect_delimiter(lines, spec)
    start, layout = header_detection.detect_layout(head, spec)
    width = len(layout["names"]) if layout["names"] else header_detection.get_modal_width(head)[0]
    if layout["names"] and delimiter in " \t" and _has_row_names(layout["sample"], width):
        layout["names"], width = ["", *layout["names"]], width + 1

    last_line = _get_last_line(tail)
    min_width = min([width, *(len(cells) for line, cells in head[:-1] if line >= start)])
    _, last_cells = next(_parse_rows([last_line], delimiter, strict=False), (0, []))
    if last_line.strip() and '"' not in last_line and len(last_cells) < min_width:
        raise _build_truncation_error(text)

    # \xa0 is the last byte of a no-break space.
    special = {b" ", b"\t", b"\xa0", b'"', b".", b",", b"+"} - {delimiter.encode()}
    special = text.find_substrings(special, offset=sum(map(len, lines[: start - 1])))
    has_literal_quotes = b'"' in special and _has_literal_quotes(text, delimiter, start, width)
    quotings = QUOTINGS[-1:] if has_literal_quotes else QUOTINGS

    def iterate_rows(quoting: dict[str, Any] = quotings[0]) -> Rows:
        body = islice(text.iterate_lines(), start - 1, None)
        for line, cells in _parse_rows(body, delimiter, start, **quoting):
            if len(cells) > width and any(map(str.strip, cells[width:])):
                cause = f"expected {width} columns, found {len(cells)}"
                raise DistmcError(f"line {line}: {cause} in {format_row(cells)}")
            yield line, cells

    types = ", ".join(f"c{index}: 'VARCHAR'" for index in range(width))
    scan = f"""read_csv({quote_path(text.path)}, auto_detect = false, header = false,
        skip = {start - 1}, delim = {quote_literal(delimiter)}, quote = '"', escape = '"',
        compression = 'none', columns = {{{types}}})"""
    is_irregular = has_literal_quotes or _has_padding(text, lines, delimiter, special)
    return DelimitedTable(
        format=f"text separated by {_LABELS.get(delimiter, 'lines')}",
        scan=None if is_irregular or _is_misparsed(lines, start, width, tail) else scan,
        **layout,
        iterate_rows=iterate_rows,
        unit="line",
        is_grid=True,
        is_padded=bool(special & {b" ", b"\t", b"\xa0"}),
        float_characters=[char for char in ".,+" if special & {char.encode(), b'"'}],
        may_escape_formulas=True,
        may_be_truncated=bool(last_line),
        text=text,
        start=start,
        quotings=quotings,
    )


def _parse_rows(lines: Iterable[str], delimiter: str, start: int = 1, **options: Any) -> Rows:
    """Yield `(line number, cells)` for non-empty `lines`; raise `QuotingError` if invalid."""
    separator = NO_DELIMITER if delimiter == "::" else delimiter
    if delimiter in ("::", " "):
        lines = (line.replace("::" if delimiter == "::" else "\t", separator) for line in lines)
    if "escapechar" in options:  # prevent unescaping MySQL's NULL marker to "N"
        lines = (line.replace(r"\N", r"\\N") for line in lines)
    options.setdefault("strict", True)
    reader, line = csv.reader(lines, delimiter=separator, skipinitialspace=True, **options), start
    try:
        for cells in reader:
            if "quoting" in options:
                cells = list(map(_unquote_cell, cells))
            if delimiter == "::" and NO_DELIMITER in "".join(cells):  # restore a quoted `::`
                cells = [cell.replace(NO_DELIMITER, "::") for cell in cells]
            if cells:
                yield line, cells
            line = start + reader.line_num
    except csv.Error as error:
        raise QuotingError(f"line {line}: unterminated or invalid quote ({error})") from None


def _iterate_head_lines(text: TextFile) -> Iterator[str]:
    size = 0
    for index, line in enumerate(text.iterate_lines()):
        yield line
        size += len(line) * bool(line.strip())
        if size > HEAD_BYTES and (index > 20 or size > limits.LINE):
            return


def _detect_delimiter(lines: list[str], spec: ColumnSpec) -> tuple[str, list[Row]]:
    """Return the delimiter that best splits `lines` into a table, and the parsed rows."""

    def score_delimiter(candidate: tuple[str, list[Row]]) -> tuple[float, ...]:
        delimiter, head = candidate
        if not head:
            return ()
        width, fraction = header_detection.get_modal_width(head)
        has_header = width > 1 and header_detection.find_named_header(head, spec) is not None
        useful_width = min(width, max(2, role_count)) if fraction >= 0.5 or has_header else 0
        return has_header, useful_width, delimiter != " ", fraction

    delimiters = [each for each in DELIMITERS if any(each in line for line in lines)]
    if (role_count := len(spec.required_roles)) == 1:  # a single id may contain spaces and commas
        has_ids = any(spec.is_id(line.strip()) for line in lines[:20])
        delimiters = [each for each in delimiters if each != " " and not has_ids]
    parsed = {d: _parse_rows(lines, d, strict=False) for d in (*delimiters, NO_DELIMITER)}
    heads = {delimiter: header_detection.take_head(rows) for delimiter, rows in parsed.items()}
    return max(heads.items(), key=score_delimiter)


def _has_literal_quotes(text: TextFile, delimiter: str, start: int, width: int) -> bool:
    """Return whether the quotes in `text` are ordinary characters.

    They are if a line has an unbalanced quote, but every line from `start` has `width` cells.
    """
    in_quote, is_unbalanced = False, False
    lines = filter(str.strip, islice(text.iterate_lines(), start - 1, None))
    if (first := next(lines, "")).startswith('"') and first.count('"') % 2 == 0:
        return False  # the file uses regular quoting
    for line in chain([first], lines):
        if line.count(delimiter) != width - 1 or '\\"' in line:
            return False
        is_unbalanced, in_quote = in_quote, in_quote or line.count('"') % 2 == 1
    return is_unbalanced  # an unbalanced quote in only the last line indicates truncation


def _has_padding(text: TextFile, lines: list[str], delimiter: str, special: set[bytes]) -> bool:
    """Return whether the file mixes spaces and tabs or pads quotes, which DuckDB misparses."""
    if delimiter == " " and b"\t" in special:
        return True
    if b'"' not in special or not (delimiter == " " or b" " in special):
        return False
    padded_quotes = {f'{delimiter}{" " * count}"'.encode() for count in range(2, 5)}
    return any('  "' in line for line in lines) or bool(text.find_substrings(padded_quotes))


def _is_misparsed(lines: list[str], start: int, width: int, tail: str) -> bool:
    """Return whether DuckDB would silently return incorrect rows for this file."""
    line_ends = {line[len(line.rstrip("\r\n")) :] for line in lines} - {""}
    miscounts_title = len(line_ends) > 1 or any(line.count('"') % 2 for line in lines[: start - 1])
    drops_last_line = len(_get_last_line(tail.rstrip())) > max(len(tail) // 2, 4096)
    keeps_empty_lines = width == 1
    return (miscounts_title and start > 1) or drops_last_line or keeps_empty_lines


def _get_last_line(text: str) -> str:
    return text[max(text.rfind("\n"), text.rfind("\r")) + 1 :]


def _build_truncation_error(text: TextFile) -> DistmcError:
    row = format_row([_get_last_line(text.read_tail())])
    return DistmcError(f"line {text.count_lines()}: the file is truncated within a row, at {row}")


def _has_row_names(sample: list[list[str]], width: int) -> bool:
    """Return whether `sample` has an unnamed row number column, as from R's `write.table`."""
    numbers = {row[0] for row in sample if len(row) == width + 1 and row[-1] and row[0].isdecimal()}
    return 0 < len(numbers) == len(sample)


def _unquote_cell(cell: str) -> str:
    match = re.fullmatch(r'"((?:[^"]|"")*+)"\s*', cell) if cell.startswith('"') else None
    return match[1].replace('""', '"') if match else cell
