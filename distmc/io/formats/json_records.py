"""Open JSON files: JSON Lines and arrays are streamed, and a single object is parsed in memory."""

import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any

from distmc.errors import DistmcError
from distmc.io import limits
from distmc.io.column_inference import ColumnSpec
from distmc.io.formats.header_detection import open_grid
from distmc.io.formats.table import SAMPLE_ROWS, Column, EmptyError, Row, Table
from distmc.io.formats.text import BLOCK_BYTES, TextFile
from distmc.io.value_parsing import quote_identifier, quote_literal, quote_path

# The last alternative matches JSON Lines after a text preamble, so the error reports its line.
START = re.compile(r'\s*(\{\s*["}]|\[\s*[\[{\]"]|\[\s*\d+\s*,)|(([#/].*|[\w :]*)\n){1,9}\{"\w+":')
_ARRAY = re.compile(r"\s*\[(?=\s*[\[{\]])")
_SEPARATORS = re.compile(r"[\s,]*")
# Decode integers as strings to preserve their digits; floats are formatted as in DuckDB.
_DECODER = json.JSONDecoder(parse_int=str, parse_constant=str)

KeyPath = tuple[str, ...]  # path of a top-level or nested field
Values = Iterator[tuple[int, Any]]  # (line number, decoded value) pairs


def open_json(text: TextFile, start: str, spec: ColumnSpec) -> Table:
    """Open the JSON or JSON Lines file `text`, whose first characters are `start`.

    Raises `EmptyError` if it has no records, and `DistmcError` if it is invalid or exceeds a size
    limit.
    """
    is_array = bool(_ARRAY.match(start))
    iterate_values: Callable[[], Values] = partial(_decode_values, text, is_array)
    head = _take_records(iterate_values())
    # DuckDB accepts an array that is truncated after a comma.
    unit, can_scan = "line", not is_array or text.read_tail().rstrip().endswith("]")
    if len(head) == 1 and (rows := _extract_rows(head[0], spec, is_array)) is not None:
        iterate_values, unit, can_scan = partial(enumerate, rows, 1), "row", False
        head = _take_records(iterate_values())

    def iterate_cells() -> Iterator[Row]:
        for line, value in iterate_values():
            yield line, list(map(_to_text, value if isinstance(value, list) else [value]))

    if head and not isinstance(head[0], dict):
        return open_grid(iterate_cells, spec, format="JSON", unit=unit)
    if not (keys := list({key: None for record in head for key in _iterate_keys(record)})):
        raise EmptyError("the file contains no records")
    if len(keys) > limits.COLUMNS:
        raise DistmcError(f"the table exceeds the limit of {limits.COLUMNS:,} columns")

    def iterate_rows() -> Iterator[Row]:
        for line, record in iterate_values():
            if not isinstance(record, dict | None):
                raise DistmcError(f"{unit} {line}: expected an object, like the other records")
            yield line, [_get_field(record, key) for key in keys]

    types = {key[0]: "VARCHAR" for key in keys} | {key[0]: "JSON" for key in keys if key[1:]}
    # DuckDB column names are case-insensitive and must be non-empty.
    can_scan &= len({name.lower() for name in types if name.isprintable()} - {""}) == len(types)
    columns_sql = ", ".join(f"{quote_literal(key)}: '{dtype}'" for key, dtype in types.items())
    scan = f"""read_json({quote_path(text.path)}, compression = 'uncompressed', records = true,
        format = '{"array" if is_array else "auto"}', columns = {{{columns_sql}}})"""
    return Table(
        format="JSON",
        names=[".".join(key) for key in keys],
        sample=[[_get_field(record, key) for key in keys] for record in head],
        scan=scan if can_scan else None,
        columns={index: _build_column(key, types) for index, key in enumerate(keys)},
        iterate_rows=iterate_rows,
        unit=unit,
    )


def _decode_values(text: TextFile, has_arrays: bool) -> Values:
    """Yield `(line number, value)` per top-level value, or per element if `has_arrays`."""
    with text.open_stream() as content:
        buffer, offset, line, counted_offset = "", 0, 1, 0
        in_array = at_end = False
        max_size = limits.LINE if has_arrays else limits.JSON_DOCUMENT
        while True:
            offset = _SEPARATORS.match(buffer, offset).end()  # type: ignore[union-attr]
            line, counted_offset = line + buffer.count("\n", counted_offset, offset), offset
            if has_arrays and buffer.startswith("]" if in_array else "[", offset):
                in_array, offset = not in_array, offset + 1
                continue
            if at_end and offset == len(buffer) and not in_array:
                return
            try:
                value, offset = _DECODER.raw_decode(buffer, offset)
            except json.JSONDecodeError as error:
                rest = buffer[error.pos : error.pos + 9]
                is_incomplete = "Unterminated" in error.msg or re.fullmatch(r"[-+.\\\w]{0,8}", rest)
                if at_end or not is_incomplete:
                    cause = "truncated JSON" if is_incomplete else f"invalid JSON ({error.msg})"
                    line += buffer.count("\n", offset, error.pos)
                    raise DistmcError(f"line {line}: {cause}") from None
                if (size := len(buffer) - offset) > max_size:
                    cause = f"exceeds the limit of {max_size >> 20} MiB per JSON value"
                    raise DistmcError(f"line {line} {cause}") from None
                block = content.read(min(BLOCK_BYTES + 3 * size, max_size + 1 - size))
                buffer, offset, counted_offset, at_end = buffer[offset:] + block, 0, 0, not block
                continue
            if not isinstance(value, dict | list | None):
                raise DistmcError(f"line {line}: expected a record, found {str(value)[:40]!r}")
            yield line, value
            max_size = limits.LINE


def _extract_rows(value: Any, spec: ColumnSpec, in_array: bool, depth: int = 3) -> list | None:
    """Return the table rows nested up to `depth` levels in `value`, or None if not found."""
    if isinstance(value, list) or in_array:
        return value if isinstance(value, list) and len(spec.required_roles) == 1 else None
    fields = list(value.values())
    lists = {key: field for key, field in value.items() if field and isinstance(field, list)}
    grids = [field for field in lists.values() if isinstance(field[0], list)]
    if "columns" in lists and len(grids) == 1:
        names = [_to_text(c.get("name") if isinstance(c, dict) else c) for c in lists["columns"]]
        return [dict(zip(names, r, strict=False)) if isinstance(r, list) else r for r in grids[0]]
    if tables := [key for key, field in lists.items() if _is_record(field[0], spec)]:
        if len(tables) > 1:
            raise DistmcError(f"found multiple tables ({', '.join(tables[:10])}); export only one")
        return lists[tables[0]]
    if _is_record(dict.fromkeys(value), spec):  # column-oriented, or a single record
        if all(isinstance(field, dict) and field.keys() == fields[0].keys() for field in fields):
            fields = [[field[key] for key in fields[0]] for field in fields]
        if all(isinstance(field, list) and len(field) == len(fields[0]) for field in fields):
            return [dict(zip(value, row, strict=True)) for row in zip(*fields, strict=True)]
        return None
    if len(fields) > 1 and all(_is_record(field, spec) for field in fields[:SAMPLE_ROWS]):
        return fields
    unnamed = [field for field in lists.values() if isinstance(field[0], dict | list)]
    if len(unnamed) != 1 and depth:
        objects = (field for field in fields[:SAMPLE_ROWS] if isinstance(field, dict))
        unnamed = [*filter(None, (_extract_rows(o, spec, False, depth - 1) for o in objects))]
    return unnamed[0] if len(unnamed) == 1 else None


def _is_record(value: Any, spec: ColumnSpec) -> bool:
    names = [".".join(key) for key in _iterate_keys(value)]
    return spec.score_header(names) >= min(2, len(spec.required_roles))


def _take_records(values: Values) -> list[Any]:
    """Return a sample of non-null `values` for column inference: at least two, if available."""
    head, size = [], 0
    for _, value in islice(values, SAMPLE_ROWS):
        head += [value] * (value is not None)
        if len(head) > 1 and (size := size + len(str(value))) > 4 * BLOCK_BYTES:
            break
    return head


def _iterate_keys(record: Any) -> Iterator[KeyPath]:
    for key, value in record.items() if isinstance(record, dict) else ():
        yield from ((key, inner) for inner in value) if isinstance(value, dict) else [(key,)]


def _get_field(record: Any, key: KeyPath) -> str:
    for name in key:
        record = record.get(name) if isinstance(record, dict) else None
    return _to_text(record)


def _to_text(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is None else json.dumps(value)


def _build_column(key: KeyPath, types: dict[str, str]) -> Column:
    if types[key[0]] != "JSON":
        return Column(f"nullif({quote_identifier(key[0])}, '')")
    pointer = "".join("/" + name.replace("~", "~0").replace("/", "~1") for name in key[1:])
    return Column(f"nullif({quote_identifier(key[0])} ->> {quote_literal(pointer or '$')}, '')")
