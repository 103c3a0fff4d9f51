"""Infer the user, item, rating and time columns of a table."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from operator import itemgetter

from distmc.config import ReadOptions
from distmc.errors import DistmcError
from distmc.io.column_names import is_entity_id, match_names, may_be_event_time, normalize_name
from distmc.io.formats.table import Indices, Table, format_row
from distmc.io.timestamps import SERIAL_DAYS
from distmc.io.value_parsing import MISSING, is_number, is_time_column, parse_numbers

ROLES = ("user", "item", "rating", "time")
OPTIONAL_ROLES = ("time", "text")  # "text" is requested only by models that use reviews
NO_COLUMN = "none"
LARGEST_LEVEL = 100  # maximum magnitude of a plausible rating

Sample = Sequence[Sequence[str]]


@dataclass(frozen=True)
class ColumnSpec:
    """The column `roles` to read, explicit read `options`, and the training data's `defaults`."""

    roles: tuple[str, ...]
    options: ReadOptions
    defaults: ReadOptions = field(default_factory=ReadOptions)  # names used if in the header
    is_id: Callable[[str], bool] = lambda _: False  # True for a known user or item id
    header: list[str] | None = None  # applied to a headerless table
    rating_range: tuple[float, float] | None = None  # None for the training data itself
    has_counter_time: bool = False  # True if times are counters, not epoch seconds
    rejected: Mapping[str, str] = field(default_factory=dict)  # column label -> rejection reason

    @property
    def required_roles(self) -> tuple[str, ...]:
        return tuple(role for role in self.roles if role not in OPTIONAL_ROLES)

    @property
    def unrated(self) -> list[str]:
        return re.findall(r"[^,\s][^,]*", self.options.unrated or self.defaults.unrated or "")

    def score_header(self, cells: Sequence[str]) -> int:
        """Score `cells` as a header: 1 per matched role, and 2 per explicitly specified name."""
        cells = [cell.strip() for cell in cells]
        if len(self.required_roles) == len(cells) == 1 and self.is_id(cells[0]):
            return 0
        sources = self.options, self.defaults
        explicit = {getattr(source, role) for role in ROLES for source in sources}
        explicit_count = sum(cell in explicit and not cell.isdecimal() for cell in cells)
        return 2 * explicit_count + sum(bool(match_names(role, cells)) for role in ROLES)

    def is_data_row(self, cells: Sequence[str]) -> bool:
        """Return whether `cells` has enough values, including a number, for `required_roles`."""
        values, role_count = [*filter(None, map(str.strip, cells))], len(self.required_roles)
        return role_count == 1 or (len(values) >= role_count and any(map(is_number, values[1:])))

    def is_unrecognized_header(self, cells: Sequence[str]) -> bool:
        """Return whether the row `cells`, which matches no role's name, is a header.

        Raises `DistmcError` if the row could also be a pair of unknown ids.
        """
        if any(is_number(cell) or self.is_id(cell) for cell in cells if cell):
            return False
        if len(self.required_roles) == 1:
            return len(cells) == 1 and normalize_name(cells[0]) in ("id", "ids")
        if "rating" not in self.roles:  # a pair of unknown ids may be non-numeric
            row = f"the first row ({', '.join(cells)[:200]})"
            advice = "pass its column names as --user and --item, or add the header user,item"
            raise DistmcError(f"cannot infer whether {row} is a header or a pair; {advice}")
        return sum(map(bool, cells)) >= len(self.required_roles)

    def locate_columns(self, table: Table) -> Indices:
        """Return the column indices of `table` by role, from `options` or else by inference.

        Raises `DistmcError` if a required column is missing, or if a column is ambiguous.
        """
        columns = [[row[index] for row in table.sample] for index in range(table.width)]
        explicit = self._get_explicit_columns(table.names)
        indices = {
            role: [_resolve_column(role, column, table)]
            for role, column in explicit.items()
            if (role, column) != ("time", NO_COLUMN)
        }
        if len({index for (index,) in indices.values()}) < len(indices):
            raise DistmcError(f"{' and '.join(f'--{role}' for role in indices)} must all differ")
        rejected = {i for i in range(table.width) if table.get_label(i) in self.rejected}
        if table.names is None:
            inferred = _infer_by_position(columns, self.required_roles)
        elif table.width - len(table.partitions) == len(self.roles) == 1:
            inferred = {self.roles[0]: [0]}
        else:
            inferred = _infer_by_name(table, columns, self.roles, indices, rejected)
        for role in (role for role in self.roles if role not in explicit):
            used = rejected.union(*indices.values())
            matches = [index for index in inferred.get(role, []) if index not in used]
            is_split = role == "time" and len(matches) == 2 and _is_time_of_day(columns[matches[1]])
            if len(matches) > 1 and not is_split:
                matches = _drop_constant_columns(table.sample, matches, indices)
            if len(matches) == 1 or is_split:
                indices[role] = matches
            elif matches or role not in OPTIONAL_ROLES:
                used = used.union(inferred.get("time", ())) - rejected
                has_unused = any(i not in used and (any(c) or not c) for i, c in enumerate(columns))
                reasons = [*self.rejected.values(), _describe_missing_column(role, has_unused)]
                raise DistmcError(f"{'; '.join(reasons)}. {format_preview(table)}")
        return {role: indices[role] for role in self.roles if role in indices}

    def _get_explicit_columns(self, names: Sequence[str] | None) -> dict[str, str]:
        explicit = self.options.model_dump(include=set(self.roles), exclude_none=True)
        for role in (role for role in self.roles if role not in explicit):
            if (default := getattr(self.defaults, role)) in (names or ()):
                explicit[role] = default
            is_reordered = default and default.isdecimal() and int(default) != ROLES.index(role) + 1
            if is_reordered and names is None and role != "time" and len(self.required_roles) > 1:
                flags = " and ".join(f"--{role}" for role in self.required_roles)
                cause = "the training file has its columns in another order"
                raise DistmcError(f"{cause}, and this file has no header; pass {flags}")
        return explicit


def count_distinct(sample: Sample, *indices: int) -> int:
    """Return the number of distinct value combinations of the columns `indices` in `sample`."""
    return len(set(map(itemgetter(*indices), sample)))


def format_preview(table: Table) -> str:
    """Format the header and the first three rows of `table` for an error message."""
    rows = [*([table.names] if table.names else []), *table.sample[:3]]
    return "The first rows:" + "".join(f"\n  {format_row(row)}" for row in rows)


def _drop_constant_columns(sample: Sample, candidates: list[int], indices: Indices) -> list[int]:
    """Drop the `candidates` that are constant per user or item, unless none would remain."""
    for key in (indices[role][0] for role in ("user", "item") if role in indices):
        if (key_count := count_distinct(sample, key)) < len(sample) - 4:
            varying = [i for i in candidates if count_distinct(sample, key, i) > key_count]
            candidates = varying or candidates
    return candidates


def _infer_by_name(
    table: Table, columns: Sample, roles: Sequence[str], explicit: Indices, rejected: set[int]
) -> Indices:
    used, names = rejected.union(*explicit.values()), list(table.names or ())
    names = ["" if index in used else name for index, name in enumerate(names)]
    all_roles = (*ROLES[:3], *roles)
    matches = {role: explicit.get(role) or match_names(role, names) for role in all_roles}
    used.update(*(indices for role, indices in matches.items() if role != "time"))
    ids = [index for index, name in enumerate(names) if index not in used and is_entity_id(name)]
    unnamed = [role for role in ("user", "item") if not matches[role]]
    if len(unnamed) == 1 and len(roles) > 1:
        matches[unnamed[0]] = ids
    elif [normalize_name(names[i]) for i in matches["item"]] == ["title"]:  # may be a review title
        matches["item"] += ids

    times_of_day = [i for i in match_names("time", names) if _is_time_of_day(columns[i])]
    used.update(times_of_day)
    for excluded in (used.union(table.partitions), used):  # partition dates are a coarser fallback
        candidates = ["" if index in excluded else name for index, name in enumerate(names)]
        dates = match_names("time", candidates)
        if not any(is_time_column(columns[index]) for index in dates):  # e.g. "time" is a duration
            dated = [i for i, name in enumerate(candidates) if _has_event_times(name, columns[i])]
            dates = sorted({*dates, *dated})
        if dates:
            break
    return matches | {"time": dates + times_of_day}


def _has_event_times(name: str, cells: Sequence[str]) -> bool:
    if not may_be_event_time(name, any(map(is_number, cells[:9]))):
        return False
    numbers = parse_numbers(cells) or [0]
    return is_time_column(cells) or SERIAL_DAYS[0] <= min(numbers) <= max(numbers) < SERIAL_DAYS[1]


def _infer_by_position(columns: Sample, roles: Sequence[str]) -> Indices:
    """Assign `roles` to `columns` by position, omitting the roles that the values contradict."""
    nonempty = [index for index, column in enumerate(columns) if any(column)]
    nonempty[3:] = [index for index in nonempty[3:] if not MISSING.issuperset(columns[index])]
    if len(roles) == 1:
        return {roles[0]: nonempty} if len(nonempty) == 1 else {}
    has_time = len(nonempty) > 2 and is_time_column(columns[nonempty[-1]])
    indices = {"time": [nonempty.pop()]} if has_time else {}
    if len(nonempty) == 4:
        third, fourth = (parse_numbers(columns[index]) for index in nonempty[2:])
        if fourth and _is_row_number_column(columns[nonempty[0]]):
            nonempty = [] if third and max(third) <= 10 else nonempty[1:]
        elif not indices and max(map(abs, fourth), default=math.inf) > LARGEST_LEVEL:
            indices["time"] = [nonempty.pop()]
    # A non-numeric third column is ambiguous: an extra name column, or leading row numbers.
    if len(nonempty) > 3 or (len(nonempty) == 3 and not parse_numbers(columns[nonempty[2]])):
        return indices
    return indices | {role: [index] for role, index in zip(ROLES, nonempty, strict=False)}


def _is_row_number_column(cells: Sequence[str]) -> bool:
    are_integers = len(cells) > 2 and all(cell.isdecimal() and len(cell) < 12 for cell in cells)
    return are_integers and all(int(a) < int(b) for a, b in pairwise(cells))


def _is_time_of_day(cells: Sequence[str]) -> bool:
    return any(cells) and all(re.fullmatch(r"(\d\d?:\d\d.{0,16})?", cell) for cell in cells)


def _describe_missing_column(role: str, has_unused_columns: bool) -> str:
    explicit_only = "distmc requires explicit ratings, such as 1 to 5 stars, not only clicks"
    matrix = " (a matrix requires a first column named user, and a header of item ids)"
    if role == "rating" and not has_unused_columns:
        return f"the table has no rating column: {explicit_only}"
    suffix = {"rating": f" ({explicit_only})", "time": f", or {NO_COLUMN}"}.get(role, matrix)
    return f"cannot infer the {role} column; pass --{role} with its name or 1-based index{suffix}"


def _resolve_column(role: str, column: str, table: Table) -> int:
    names = table.names or []
    if names.count(column) == 1:
        return names.index(column)
    if column.isdecimal() and 1 <= int(column) <= table.width:
        return int(column) - 1
    similar = [i for i, name in enumerate(names) if normalize_name(name) == normalize_name(column)]
    if len(similar) == 1:
        return similar[0]
    cause = "ambiguous column name; pass a 1-based index" if similar else "no such column"
    raise DistmcError(f"--{role} {column}: {cause}. {format_preview(table)}")
