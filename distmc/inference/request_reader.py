"""Reading of pairs, histories and id lists, with the column conventions of the training data."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import cached_property
from typing import Any

import pyarrow as pa

from distmc.config import ReadOptions, load_read_options
from distmc.errors import DistmcError
from distmc.inference import conversion
from distmc.inference.engine import ROWS_PER_CHUNK, Engine
from distmc.io import dataframes
from distmc.io.column_inference import LARGEST_LEVEL, NO_COLUMN, ROLES, ColumnSpec
from distmc.io.formats.table import EmptyError
from distmc.io.read_log import log_columns, log_ratings
from distmc.io.reader import Reader, open_reader
from distmc.io.sources import Data, File, is_location
from distmc.io.table_loader import LoadedFile
from distmc.io.value_parsing import FIRST_EPOCH
from distmc.runtime.progress import Progress


def to_pair_table(frame: Data) -> pa.Table:
    """Convert `frame` to Arrow. Tuple rows are read as user, item and optionally time."""
    return dataframes.to_arrow(frame, ("user", "item", "time"))


class RequestReader(ExitStack):
    """A context manager that reads the inputs of one inference call.

    `read_options` applies to the pairs, and to any other table that has the columns it names.
    """

    def __init__(
        self, engine: Engine, read_options: Mapping[str, Any], progress: Progress | None = None
    ) -> None:
        super().__init__()
        self.engine, self.progress = engine, progress or Progress()
        self.read_options = load_read_options(read_options)
        self.files: list[File] = []  # every input file read so far
        self.id_types: dict[str, str] = {}  # Arrow type of each in-memory id list, by role

    @cached_property
    def reader(self) -> Reader:
        """The DuckDB reader, opened lazily because opening is slower than one recommendation."""
        return self.enter_context(open_reader())

    def add_history(self, history: Data | None, replace_graph: bool = False) -> None:
        """Read `history`, and replace `self.engine` with an engine that includes it.

        `replace_graph` is as in `Engine.with_history`. Raises `DistmcError` if `history` is
        invalid, or is None although `replace_graph` is set.
        """
        if history is None:
            if replace_graph:
                raise DistmcError("--alone requires --history")
            return
        source, ratings = self.reader.fetch_source(history), pa.table({role: [] for role in ROLES})
        self.files += source.files
        with suppress(EmptyError):
            spec, outliers = self._build_secondary_spec(ROLES), self.engine.config.data.strays
            result = self.reader.read_ratings("history", source.files, spec, outliers == "drop")
            log_ratings(source.name, result, outliers, self.progress)
            ratings = self.reader.db.sql("FROM history").to_arrow_table()
        previous, self.engine = self.engine, self.engine.with_history(ratings, replace_graph)
        if not replace_graph:
            added = f"{len(self.engine.users) - len(previous.users):,} new users, "
            added += f"{len(self.engine.items) - len(previous.items):,} new items"
            self.progress.log_message(f"History: {len(ratings):,} ratings; {added}")

    def read_pairs(self, pairs: Data) -> dict[str, str]:
        """Load `pairs` for `iterate_pairs`, and return the column header of each role."""
        roles = ("user", "item", "time") if self.engine.uses_time else ("user", "item")
        spec = self._build_spec(roles, self.read_options, self.engine.config.data.read)
        data = pairs if is_location(pairs) else to_pair_table(pairs)
        columns = self._read_table("pairs", data, spec).columns
        (max_time,) = self.reader.fetch_row("SELECT max(abs(time)) FROM pairs")
        if max_time is not None and max_time <= LARGEST_LEVEL and not spec.has_counter_time:
            raise DistmcError(
                f"the time column of the pairs is at most {max_time:g}, but the training data has "
                "epoch times; a pair is user, item and optionally time, without a rating, and "
                "--time none ignores the column"
            )
        return columns

    def check_pair_times(self) -> Iterator[str]:
        """Yield a warning if any loaded pair has a time before the first rating."""
        return self.engine.check_times(lambda t: self.reader.count_rows(f"pairs WHERE time < {t}"))

    def iterate_pairs(self, batch_size: int = ROWS_PER_CHUNK) -> Iterator[pa.RecordBatch]:
        """Return an iterator over batches of the pairs that `read_pairs` loaded, in input order."""
        return iter(self.reader.db.sql("FROM pairs").to_arrow_reader(batch_size))

    def read_ids(self, id_list: Data | None, role: str) -> pa.ChunkedArray | None:
        """Return the distinct "user" or "item" ids of `id_list`, as strings in input order."""
        if id_list is None:
            return None
        if (array := conversion.to_id_array(id_list)) is not None:
            self.id_types[role] = conversion.get_id_dtype(array.type)
            return conversion.to_unique_strings(array)
        data = id_list if is_location(id_list) else dataframes.to_arrow(id_list, (role,))
        self.reader.db.execute("DROP TABLE IF EXISTS id_list")
        try:
            file = self._read_table("id_list", data, self._build_secondary_spec((role,)))
        except EmptyError:
            return pa.chunked_array([], pa.string())
        if not is_location(id_list):
            self.id_types[role] = file.get_dtype(role)
        ids = self.reader.db.sql(f'SELECT "{role}" FROM id_list').to_arrow_table()[0]
        return pa.chunked_array([ids.drop_null().unique()], pa.string())

    def _read_table(self, table: str, data: Data, spec: ColumnSpec) -> LoadedFile:
        self.files += (source := self.reader.fetch_source(data)).files
        result = self.reader.read_requests(table, source.files, spec)
        log_columns(source.name, result, self.progress)
        return result.files[0]

    def _build_secondary_spec(self, roles: tuple[str, ...]) -> ColumnSpec:
        """Build the spec of a history or id list, which may lack the columns in `read_options`."""
        explicit = {role: name for role in ROLES if (name := getattr(self.read_options, role))}
        defaults = self.engine.config.data.read.model_copy(update=explicit)
        # Column positions refer to a full ratings table, so they do not apply to an id list.
        required = {r: name for r, name in explicit.items() if name.isdecimal() and len(roles) > 1}
        required |= {"time": NO_COLUMN} if defaults.time == NO_COLUMN else {}
        options = self.read_options.model_copy(update=dict.fromkeys(ROLES) | required)
        return self._build_spec(roles, options, defaults)

    def _build_spec(
        self, roles: tuple[str, ...], options: ReadOptions, defaults: ReadOptions
    ) -> ColumnSpec:
        scale, times = self.engine.context.scale, self.engine.context.graph.clock
        return ColumnSpec(
            roles,
            options,
            defaults.fill_columns(self.engine.training_columns),
            is_id=self._is_id,
            rating_range=(scale.low, scale.high),
            has_counter_time=len(times) > 0 and times[0] < FIRST_EPOCH,
        )

    def _is_id(self, text: str) -> bool:
        return text in self.engine.users or text in self.engine.items
