"""Reads requests from files and writes predictions or recommendations, in bounded memory."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from distmc.distributed.cluster import connect, has_cluster
from distmc.inference.engine import (
    RECOMMENDATION_SCHEMA,
    ROWS_PER_CHUNK,
    Engine,
    UserChunk,
    get_chunk_user_count,
)
from distmc.inference.request_reader import RequestReader
from distmc.io.part_directory import JOB_FILE, PartDirectory, open_output
from distmc.io.sources import Data
from distmc.io.writer import TableFile
from distmc.pipeline.dataset_predictor import MIN_CLUSTER_PAIRS, TASK_ROWS
from distmc.pipeline.launcher import create_cluster_executor
from distmc.pipeline.resolve_config import open_progress
from distmc.pipeline.shared_model import SharedModel
from distmc.runtime.device import select_device
from distmc.runtime.executor import Executor
from distmc.runtime.signals import InterruptHandler
from distmc.storage.filesystem import Location

MIN_CLUSTER_USERS = 10_000  # as MIN_CLUSTER_PAIRS
TARGET_TASK_COUNT = 256  # tasks grow beyond TASK_ROWS pairs once a job has this many

ItemLists = tuple[Data | None, Data | None]  # the allow list and the block list


class _Workload(NamedTuple):
    """The requests of a job, which are pairs or users, in chunks."""

    label: str
    compute_rows: Callable[[Engine, Any], pa.RecordBatch]  # the output rows of a chunk
    chunks: Iterable[Any]
    chunk_size: int
    request_count: int
    schema: pa.Schema
    max_rows: int
    is_distributed: bool


class _ChunkResult(NamedTuple):
    rows: pa.RecordBatch | None  # None if the task wrote them
    row_count: int
    unknown_count: int


@dataclass(frozen=True)
class _ChunkFunction:
    """Processes a numbered chunk, in this process or in a Ray task."""

    load_engine: Callable[[], Engine]
    compute_rows: Callable[[Engine, Any], pa.RecordBatch]
    parts: PartDirectory | None

    @cached_property
    def _engine(self) -> Engine:
        return self.load_engine()

    def __call__(self, task: tuple[int, Any]) -> _ChunkResult:
        index, chunk = task
        rows = self.compute_rows(self._engine, chunk)
        if self.parts:
            self.parts.write_part(index, rows)
        unknown_count = rows["known"].false_count if "known" in rows.schema.names else 0
        return _ChunkResult(None if self.parts else rows, len(rows), unknown_count)


@dataclass(frozen=True)
class BatchInferenceJob:
    """The arguments that `distmc.predict` and `distmc.recommend` have in common."""

    run: Location
    out: Location
    history: Data | None
    replace_graph: bool
    read_options: Mapping[str, Any]
    device: str
    allow_code: bool
    quiet: bool

    def predict(self, pairs: Data, with_probabilities: bool) -> None:
        """Write a prediction for each row of `pairs` to `out`, as in `distmc.predict`."""
        output = open_output(self.out)
        with self._open_requests() as (model, requests):
            engine, progress = requests.engine, requests.progress
            schema = engine.get_prediction_schema(with_probabilities)
            requests.read_pairs(pairs)
            output.require_distinct_inputs(file.name for file in requests.files)
            count, size = requests.reader.count_rows("pairs"), ROWS_PER_CHUNK
            if engine.uses_time:
                _log_time_warnings(requests)
            if is_distributed := has_cluster() and count >= MIN_CLUSTER_PAIRS:
                progress.log_message(f"Distributing {count:,} pairs over the cluster")
                size = int(np.clip(count // TARGET_TASK_COUNT, TASK_ROWS, size))
            predict = partial(Engine.predict_chunk, schema=schema)
            chunks = requests.iterate_pairs(size)
            workload = _Workload(
                "predicting", predict, chunks, size, count, schema, count, is_distributed
            )
            row_count, unknown_count = self._run_workload(workload, model, requests, output)
        summary = f"Wrote {row_count:,} predictions to {self.out}"
        if unknown_count:
            summary += f"; {unknown_count:,} have an unknown user or item (known = false)"
        progress.log_message(summary)

    def recommend(
        self, users: Data | None, top_k: int, time: float, item_lists: ItemLists, candidates: int
    ) -> None:
        """Write the `top_k` items for each of `users` (None: all users) to `out`.

        `time` is in epoch seconds. `candidates` and the exceptions are as in `distmc.recommend`.
        """
        output, schema = open_output(self.out), RECOMMENDATION_SCHEMA
        if users is None:
            schema = schema.remove(schema.get_field_index("known"))

        def recommend(engine: Engine, chunk: UserChunk) -> pa.RecordBatch:
            return engine.recommend_chunk(chunk, options).select(schema.names).cast(schema)

        with self._open_requests() as (model, requests):
            engine, progress = requests.engine, requests.progress
            ids = requests.read_ids(users, "user")
            allow, block = (requests.read_ids(items, "item") for items in item_lists)
            output.require_distinct_inputs(file.name for file in requests.files)
            for warning in engine.check_item_lists(allow, block):
                progress.log_message(f"--{warning}")
            options = engine.build_options(top_k, time, allow, block, candidates)
            count, top = len(engine.users if ids is None else ids), options.top
            if is_distributed := has_cluster() and count >= MIN_CLUSTER_USERS:
                progress.log_message(f"Distributing {count:,} users over the cluster")
            chunks, size = engine.split_users(ids, top), get_chunk_user_count(top)
            workload = _Workload(
                "recommending", recommend, chunks, size, count, schema, count * top, is_distributed
            )
            row_count, _ = self._run_workload(workload, model, requests, output)
        summary = f"Wrote {row_count:,} recommendations for {count:,} users to {self.out}"
        if ids and (unknown_count := (~engine.is_known(0, engine.users.encode_ids(ids))).sum()):
            summary += f"; {unknown_count:,} users are unknown (known = false)"
        progress.log_message(summary)

    @contextmanager
    def _open_requests(self) -> Iterator[tuple[SharedModel, RequestReader]]:
        """Connect to the cluster if there is one; yield the model and a reader with `history`."""
        cluster = connect() if has_cluster() else nullcontext()
        with open_progress(self.quiet) as progress, InterruptHandler(), cluster:
            device = select_device("cpu" if has_cluster() else self.device)
            model = SharedModel(self.run, device, self.allow_code)
            with RequestReader(model.engine, self.read_options, progress) as requests:
                requests.add_history(self.history, self.replace_graph)
                yield model, requests

    def _run_workload(
        self,
        workload: _Workload,
        model: SharedModel,
        requests: RequestReader,
        output: TableFile | PartDirectory,
    ) -> tuple[int, int]:
        """Write the rows of `workload`; return their count, and how many have `known` false."""
        parts = output if isinstance(output, PartDirectory) else None
        engine, progress, total = requests.engine, requests.progress, workload.request_count
        function = _ChunkFunction(lambda: engine, workload.compute_rows, parts)
        executor: Executor = map  # the scorer itself uses every core
        if workload.is_distributed:
            from distmc.distributed import nodes

            executor, device = create_cluster_executor(
                engine.config.recovery, self.device, progress
            )
            if parts:
                parts.create_job_file()
                nodes.require_shared_directory(parts.directory, JOB_FILE, "--out")
            function = replace(function, load_engine=model.create_loader(engine, device, progress))
        row_count = unknown_count = 0

        def iterate_rows() -> Iterator[pa.RecordBatch]:
            """Run every task, and yield the rows that the tasks did not write."""
            nonlocal row_count, unknown_count
            progress.update_task(workload.label, 0, total)
            for number, result in enumerate(executor(function, enumerate(workload.chunks)), 1):
                row_count += result.row_count
                unknown_count += result.unknown_count
                progress.update_task(workload.label, number * workload.chunk_size, total)
                if result.rows:
                    yield result.rows

        if isinstance(output, TableFile):
            output.write_batches(workload.schema, iterate_rows(), workload.max_rows)
        else:
            output.start_job(max(1, math.ceil(total / workload.chunk_size)))
            list(iterate_rows())
            if not total:  # readers need one part for the schema
                output.write_part(0, pa.RecordBatch.from_pylist([], workload.schema))
            output.finish_job()
        return row_count, unknown_count


def _log_time_warnings(requests: RequestReader) -> None:
    log_message = requests.progress.log_message
    if missing_count := requests.reader.count_rows("pairs WHERE time IS NULL"):
        log_message(f"{missing_count:,} pairs have no time, which reduces accuracy")
    for warning in requests.check_pair_times():
        log_message(warning)
