"""An `Executor` that maps the partitions of a preparation stage on Ray Data."""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import ray.data
from ray import cloudpickle
from ray.data.exceptions import ExecutionTimeoutError

from distmc.config import RecoverySettings
from distmc.distributed import nodes
from distmc.distributed.ray_executor import format_error
from distmc.distributed.resources import WorkerResources
from distmc.errors import DistmcError
from distmc.runtime.progress import Progress

MIN_TIMEOUT_SECONDS = 6 * 3600  # one task may read a whole source


@dataclass(frozen=True)
class RayDataExecutor:
    recovery: RecoverySettings
    progress: Progress

    def __call__[Task, Result](
        self, function: Callable[[Task], Result], tasks: Iterable[Task]
    ) -> Iterator[Result]:
        """Yield `function(task)` for each task, in order. Ray retries a task whose node dies."""
        nodes.wait_for_resources(WorkerResources(1, 0), self.recovery.wait_seconds, self.progress)
        rows = [{"task": cloudpickle.dumps(task)} for task in tasks]
        dataset = ray.data.from_items(rows, override_num_blocks=len(rows))
        context = dataset.context
        context.execution_options.preserve_order, context.enable_progress_bars = True, False
        context.execution_no_progress_timeout_s = max(
            self.recovery.wait_seconds, MIN_TIMEOUT_SECONDS
        )
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        results = dataset.map(partial(_run_task, function), max_retries=self.recovery.retries)
        try:
            for row in results.iter_rows():
                if isinstance(result := cloudpickle.loads(row["result"]), Exception):
                    raise result
                yield result
        except (ray.exceptions.RayError, ExecutionTimeoutError) as error:
            raise DistmcError(f"a Ray Data task failed: {format_error(error)}") from error


def _run_task(function: Callable[[Any], Any], row: dict[str, bytes]) -> dict[str, bytes]:
    try:
        result = function(cloudpickle.loads(row["task"]))
    except (DistmcError, OSError) as error:  # Ray Data would wrap it, and log a traceback
        result = error
    return {"result": cloudpickle.dumps(result)}
