"""An `Executor` that runs Ray tasks. Ray retries a task whose worker or node dies."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import ray

from distmc.config import RecoverySettings
from distmc.distributed import nodes
from distmc.distributed.resources import WorkerResources
from distmc.errors import DistmcError
from distmc.runtime.process import reduce_garbage_collection
from distmc.runtime.progress import Progress

TASKS_PER_SLOT = 4  # in flight, so that one slow task does not idle the other slots
POLL_INTERVAL_SECONDS = 60
MIN_TASK_TIMEOUT_SECONDS = 600  # far above any task's duration, JIT compilation included
_TASK_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}


@dataclass(frozen=True)
class RayExecutor:
    recovery: RecoverySettings
    progress: Progress
    gpu: bool = False
    has_timeout: bool = True  # False for tasks of unbounded duration, such as training runs
    # The last function and its reference. Workers keep its state if the next call passes it again.
    _last_function: list[Any] = field(default_factory=list, init=False, repr=False, compare=False)

    def __call__[Task, Result](
        self, function: Callable[[Task], Result], tasks: Iterable[Task]
    ) -> Iterator[Result]:
        """Yield `function(task)` for each task, in order."""
        (worker := WorkerResources(1, self.gpu)).require_capacity(nodes.get_max_resources())
        nodes.wait_for_resources(worker, self.recovery.wait_seconds, self.progress)
        slot_count = worker.count_slots(nodes.get_max_resources())
        # Results are ordered, so a bounded queue would idle the cluster behind one long task.
        max_pending = TASKS_PER_SLOT * slot_count if self.has_timeout else math.inf
        remote = _run_task.options(num_gpus=int(self.gpu), max_retries=self.recovery.retries)
        if not self._last_function or self._last_function[0] is not function:
            self._last_function[:] = function, ray.put(function)
        refs = self._last_function[1:]  # in a list, so that Ray does not deserialize it per task
        pending: deque[ray.ObjectRef] = deque()
        try:
            for task in tasks:
                pending.append(remote.remote(refs, task))
                if len(pending) > max_pending:
                    yield self._pop_result(pending)
            while pending:
                yield self._pop_result(pending)
        finally:
            for ref in pending:
                ray.cancel(ref)

    def _pop_result(self, pending: deque[ray.ObjectRef]) -> Any:
        timeout, elapsed = max(self.recovery.wait_seconds, MIN_TASK_TIMEOUT_SECONDS), 0
        while not ray.wait([pending[0]], timeout=POLL_INTERVAL_SECONDS)[0]:
            if (elapsed := elapsed + POLL_INTERVAL_SECONDS) >= timeout and self.has_timeout:
                raise DistmcError(
                    f"a Ray task timed out after {elapsed} s: the cluster is busy or has lost its "
                    "nodes. Rerun the command later, or raise recovery.wait_seconds"
                )
            self.progress.log_message(f"Waiting for a Ray task ({elapsed} s elapsed)")
        try:
            return ray.get(pending.popleft())
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, DistmcError | OSError):
                raise error.cause from None
            raise
        except ray.exceptions.RayError as error:
            raise DistmcError(f"a Ray task failed on every retry: {format_error(error)}") from error


def format_error(error: BaseException) -> str:
    """Return the exception's type and the first line of its message."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:300]}"


# Without `max_calls=0`, Ray ends a GPU worker process after each task. A process that is reused
# may get another GPU, but CUDA reads CUDA_VISIBLE_DEVICES only once, so all must stay visible.
@ray.remote(max_calls=0, runtime_env={"env_vars": _TASK_ENVIRONMENT})
def _run_task(refs: list[ray.ObjectRef], task: Any) -> Any:
    return get_cached_object(refs[0], _select_assigned_gpu())(task)


def _select_assigned_gpu() -> int | None:
    """Make the task's GPU, if it has one, the current CUDA device, and return its index."""
    if not (gpu_ids := ray.get_gpu_ids()):
        return None
    import torch  # slow, and sampling tasks do not need it

    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    index = visible.split(",").index(str(gpu_ids[0])) if visible else int(gpu_ids[0])
    torch.cuda.set_device(index)
    return index


@lru_cache(maxsize=1)
def get_cached_object(ref: ray.ObjectRef, gpu_index: int | None = None) -> Any:
    """Deserialize `ref` once per worker process, and again when `gpu_index` changes."""
    reduce_garbage_collection()
    return ray.get(ref)
